"""Past capacity: bounded queues, deadlines, slow readers and very many streams."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import aiohttp
import grpc
import psutil
import pytest
import tritonclient.grpc as grpcclient
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from tests.support.router import serving, sim, wait_for
from tests.support.streams import Reader
from tests.support.triton import open_stream, tensors

ENDLESS = 100_000


@pytest.fixture(scope="module")
def one_place(tiny_model):
    model = sim(tiny_model, 1, max_batch_size=1, max_seq_len=200_000)
    with serving({"tiny": model}, queue={"max_requests": 3, "max_mib": 0.1, "timeout_s": 4}) as router:
        yield router


@pytest.fixture(scope="module")
def roomy(tiny_model):
    quick = {"step_s": 0.001, "context_token_s": 0, "sequence_s": 0}
    model = sim(tiny_model, 2, max_batch_size=1024, max_seq_len=200_000, engine_args=quick)
    with serving({"tiny": model}, listen={"max_connections": 1300}) as router:
        yield router


@contextmanager
def full(router):
    """Its one place is taken. Nothing that is queued meanwhile may start, unless the test waits for it afterwards."""
    with open_stream(router.grpc) as stream:
        stream.send("hog", text_input="Hi", max_tokens=ENDLESS)
        served = wait_for(lambda: router.workers[0]["in_flight"] and router.workers[0]["served"])
        yield stream
        assert router.workers[0]["served"] == served
    router.wait_idle()


def test_past_the_queues_count_a_request_is_refused(one_place):
    with full(one_place) as stream, grpcclient.InferenceServerClient(one_place.grpc) as client:
        for number in range(3):
            stream.send(str(number), text_input="Hi", max_tokens=1)
        wait_for(lambda: one_place.status()["queued"] == 3)
        refusal = one_place.generate()
        assert (refusal.status, refusal.headers["retry-after"]) == (429, "1") and "is full" in refusal.json["error"]
        with pytest.raises(InferenceServerException, match=r"RESOURCE_EXHAUSTED.*is full"):
            client.infer("tiny", tensors(text_input="Hi", max_tokens=1))


def test_past_the_queues_bytes_or_its_time_a_request_is_refused(one_place):
    with full(one_place):
        assert "is full" in one_place.generate("word " * 30_000).json["error"]
        late = one_place.generate()
        assert late.status == 429 and "within 4 s" in late.json["error"]


def test_a_deadline_ends_a_wait_or_a_run(one_place):
    with full(one_place) as stream:
        assert one_place.generate(headers={"x-router-timeout": "0.2"}).status == 504
        stream.send("late", options={"timeout": 200_000}, text_input="Hi", max_tokens=1)
        assert "deadline" in str(stream.next()) and one_place.status()["queued"] == 0
    events = one_place.generate(
        route="generate_stream", headers={"x-router-timeout": "1"}, stream=True, max_tokens=ENDLESS
    ).events
    assert "deadline" in events[-1]["error"]
    assert one_place.text()  # the one place is free, so the engine has stopped


def test_priority_orders_the_queue(one_place):
    with open_stream(one_place.grpc) as stream:
        with full(one_place):
            for name, priority in (("low", 9), ("default", 0), ("high", 1)):
                stream.send(name, options={"priority": priority}, text_input="Hi", max_tokens=5)
            wait_for(lambda: one_place.status()["queued"] == 3)
        assert list(stream.collect(3)) == ["high", "default", "low"]


async def test_over_a_thousand_streams_at_once_beside_a_long_prompt(roomy):
    async with aiohttp.ClientSession(roomy.url, connector=aiohttp.TCPConnector(limit=0)) as http:

        async def open_one(prompt, max_tokens):
            body = {"text_input": prompt, "max_tokens": max_tokens}
            async with http.post("/v2/models/tiny/generate", json=body) as response:
                return response.status

        held = [asyncio.create_task(open_one(f"Prompt {n}", 500)) for n in range(1200)]
        assert await open_one("word " * 128_000, 1) == 200 and (await http.get("/v2/health/ready")).status == 200
        assert set(await asyncio.gather(*held)) == {200}


def test_connections_past_the_limit_are_turned_away(roomy):
    def connect():
        return socket.create_connection(("127.0.0.1", roomy.listen["http_port"]))

    held = [connect() for _ in range(1300)]
    try:
        with connect() as extra:
            assert extra.recv(4096).startswith(b"HTTP/1.1 503")
    finally:
        for connection in held:
            connection.close()
    wait_for(lambda: psutil.Process(roomy.status()["router_pid"]).num_fds() < 100)
    assert roomy.text()


def test_a_client_that_stops_reading_slows_nobody_and_loses_nothing(roomy):
    """Its tokens wait as one growing message, so it costs no more than its answer's text."""
    # A long id makes each message large, so that the sockets' buffers fill early.
    request = service_pb2.ModelInferRequest(model_name="tiny", id="x" * 100_000)
    for tensor in tensors(text_input="Hi", max_tokens=1500, stream=True):
        request.inputs.append(tensor._get_tensor())
        request.raw_input_contents.append(tensor._get_content())
    body = json.dumps({"text_input": "Hi", "max_tokens": 1500, "stream": True, "id": request.id}).encode()
    with (
        grpc.insecure_channel(roomy.grpc) as channel,
        socket.create_connection(("127.0.0.1", roomy.listen["http_port"])) as http,
    ):
        call = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")(
            iter([request.SerializeToString()])
        )
        http.sendall(
            b"POST /v2/models/tiny/generate_stream HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        expected = Reader(roomy, "grpc", max_tokens=1500).text
        roomy.wait_idle()
        messages = [service_pb2.ModelStreamInferResponse.FromString(message).infer_response for message in call]
        events = [json.loads(line[6:]) for line in http.makefile("rb") if line.startswith(b"data: ")]
    assert "".join(message.raw_output_contents[0][4:].decode() for message in messages) == expected
    assert "".join(event["text_output"] for event in events) == expected
    assert len(messages) < 500 and len(events) < 500


def test_5000_calls_on_one_channel_leave_its_stream_alone(roomy):
    with open_stream(roomy.grpc) as stream, ThreadPoolExecutor(16) as pool:
        stream.send("1", text_input="Hi", max_tokens=1)
        assert list(stream.collect()) == ["1"]
        inputs = tensors(text_input="Hi", max_tokens=1)
        assert all(pool.map(lambda _: stream.client.infer("tiny", inputs), range(5000)))
        stream.send("2", text_input="Hi", max_tokens=1)
        assert list(stream.collect()) == ["2"]
