"""Where requests go, and how they are stopped."""

import random
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.router import wait_for
from tests.support.triton import joined, open_stream, parameter, tensors

ENDLESS = 90_000


def in_flight(router):
    return sum(worker["in_flight"] for worker in router.workers)


def test_64_requests_on_one_stream_spread_over_4_workers(router, stream):
    for number in range(64):
        stream.send(str(number), text_input=f"Prompt {number}", max_tokens=ENDLESS // 8, stream=False)
    wait_for(lambda: in_flight(router) == 64)
    assert all(14 <= worker["in_flight"] <= 18 for worker in router.workers), router.workers


def test_responses_find_their_requests(router, stream):
    for number in range(40):
        stream.send(str(number), text_input=f"Prompt {number}", max_tokens=20, stream=True)
    results = stream.collect(40)
    assert len({parameter(responses[0], "router_worker") for responses in results.values()}) == 4
    assert all(joined(results[str(n)]) == router.text(f"Prompt {n}", max_tokens=20) for n in range(40))


def test_at_light_load_an_adapter_stays_on_one_worker(router):
    workers = Counter(router.generate(f"Prompt {number}", model="quiet").worker for number in range(12))
    assert len(workers) == 1
    assert [w["id"] for w in router.workers if "quiet" in w["adapters"]] == list(workers)


def test_a_hot_adapter_spreads(stream):
    for number in range(128):
        stream.send(str(number), "hot", text_input=f"Prompt {number}", max_tokens=600)
    assert len({parameter(result, "router_worker") for [result] in stream.collect(128).values()}) == 4


def test_a_request_can_name_its_worker(router):
    assert router.generate(headers={"x-router-worker": "tiny-2"}).worker == "tiny-2"
    assert "has no worker 'tiny-9'" in router.generate(headers={"x-router-worker": "tiny-9"}).json["error"]


def test_a_stop_tensor_ends_the_request_from_any_connection(router, client, stream):
    filler = {"input_ids": [0], "input_lengths": 0, "request_output_len": 0, "stop": True}
    stream.send("7", "tensorrt_llm", input_ids=[5, 6], input_lengths=2, request_output_len=ENDLESS, streaming=True)
    stream.next()
    assert not client.infer("tensorrt_llm", tensors(**filler), request_id="7").get_response().outputs
    assert None not in stream.collect()
    assert not client.infer("tensorrt_llm", tensors(**filler), request_id="unknown").get_response().outputs
    with pytest.raises(InferenceServerException, match="request ID is not provided"):
        client.infer("tensorrt_llm", tensors(**filler))


def test_a_stop_takes_its_own_streams_request_when_ids_collide(router, stream):
    ask = {"text_input": np.array(["Hi"], object), "sampling_param_max_tokens": ENDLESS}
    with open_stream(router.grpc) as other:
        stream.send("1", "tensorrt_llm", **ask)
        wait_for(lambda: in_flight(router) == 1)
        other.send("1", "tensorrt_llm", **ask)
        wait_for(lambda: in_flight(router) == 2)
        stream.send("1", "tensorrt_llm", **ask, stop=True)
        results = stream.collect(2)
        assert joined(results["1"]).startswith("Hi") and "cancelled by client" in str(results[None][0])
        assert in_flight(router) == 1


def test_a_stop_straight_after_its_request_is_not_missed(stream):
    stream.send("1", text_input="word " * 20_000, max_tokens=ENDLESS, stream=True)
    stream.send("1", text_input="", max_tokens=0, stop=True)
    assert None not in stream.collect(2)


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
def test_clients_that_leave_at_any_moment_leave_no_work(router, route):
    body = b'{"text_input": "Hi", "max_tokens": %d, "stream": %s}' % (ENDLESS, b"true" if "_" in route else b"false")
    head = f"POST /v2/models/ensemble/{route} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    expected, order = router.text(max_tokens=300), random.Random(1)
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(router.text, max_tokens=300)
        connections = []
        for _ in range(200):  # more than the workers hold, so some leave from the queue
            connections.append(socket.create_connection(("127.0.0.1", router.listen["http_port"])))
            connections[-1].sendall(head.encode() + body)
        wait_for(lambda: router.status()["queued"])
        for connection in order.sample(connections, len(connections)):
            connection.close()
        assert neighbour.result() == expected
    router.wait_idle()


def test_cancelling_a_grpc_call_stops_its_work(router, client):
    with open_stream(router.grpc) as stream:
        stream.send("1", text_input="Hi", max_tokens=ENDLESS, stream=True)
        stream.next()
    router.wait_idle()
    with pytest.raises(InferenceServerException, match=r"(?i)deadline"):
        client.infer("ensemble", tensors(text_input="Hi", max_tokens=ENDLESS), client_timeout=0.2)
    router.wait_idle()
