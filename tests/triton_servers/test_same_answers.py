"""The same calls, good and bad, sent to a real Triton server and through the router."""

import json

import grpc
import numpy as np
import pytest
import tritonclient.http as httpclient
from tritonclient.grpc import service_pb2 as pb

from tests.support.router import http
from tests.triton_servers.wire import EMPTY_FINAL, connect, echo, llm, output, request, run, stream, worker

DATA = np.arange(4, dtype="uint8")
TYPED = pb.ModelInferRequest(
    model_name="echo",
    inputs=[{"name": "data", "datatype": "UINT8", "shape": [2], "contents": {"uint_contents": [1, 2]}}],
)


def with_output(message, name):
    message.outputs.add(name=name)
    return message


MESSAGES = {
    "echo": echo("r1", colour="red", count=3, flag=True),
    "no id": echo(),
    "typed contents": TYPED,
    "one output": with_output(echo("r1"), "seen"),
    "unknown output": with_output(echo("r1"), "nope"),
    "model error": echo("r1", error="bad day"),
    "wrong type": request("echo", "r1", data=DATA.astype("float32")),
    "wrong type and no id": request("echo", data=DATA.astype("float32")),
    "wrong shape": request("echo", "r1", data=DATA.reshape(2, 2)),  # its error ends in a space
    "unknown input": request("echo", "r1", bogus=DATA),
    "unknown version": request("echo", "r1", version="9", data=DATA),
    "missing input": request("ensemble", "r1", text_input="hi"),
    "sequence without a start": request("total", "r1", {"sequence_id": 99}, value=1),
    "streamed": llm("r1"),
    "no empty final": llm("r1", parameters={EMPTY_FINAL: False}),
    "no response": llm("r1", tokens=0, parameters={EMPTY_FINAL: False}),
    "unstreamed": llm("r1", stream=False),
    "late error": llm("r1", "fail"),
    "early error": llm("r1", "refuse"),
    "stop of nothing": llm("r1", stop=True),
    "unknown adapter id": llm("r1", lora_task_id=404),
}


def plain(message):
    parameters = getattr(message, "infer_response", message).parameters
    if "router_worker" in parameters:
        del parameters["router_worker"]
    return message


def outcome(call):
    results = []
    try:
        results.extend(call())
    except grpc.RpcError as error:
        results.append((error.code(), error.details()))
    return results


@pytest.mark.parametrize("case", MESSAGES)
@pytest.mark.parametrize("route", ["unary", "stream", "stream with statuses"])
def test_grpc_inference(servers, router, route, case):
    def answers(address):
        metadata = [("x-note", "kept")] + [("triton_grpc_error", "true")] * (route == "stream with statuses")
        with connect(address) as stub:
            if route == "unary":
                return outcome(lambda: [plain(stub.ModelInfer(MESSAGES[case], metadata=metadata, timeout=60))])
            messages = iter([MESSAGES[case]])
            return outcome(lambda: map(plain, stub.ModelStreamInfer(messages, metadata=metadata, timeout=60)))

    assert answers(router.grpc) == answers(servers[0].grpc)


def test_an_error_that_is_not_the_end(servers, router):
    through, direct = (run(address, llm("r1", "warn"))["r1"] for address in (router.grpc, servers[0].grpc))
    assert list(map(plain, through)) == direct
    assert [message.error_message for message in direct] == ["", "careful", "", "", ""]


@pytest.mark.parametrize("method", ["ModelMetadata", "ModelConfig", "ModelReady"])
@pytest.mark.parametrize(("name", "version"), [("ensemble", ""), ("echo", "1"), ("echo", "9"), ("nope", "")])
def test_grpc_descriptions(servers, router, method, name, version):
    def answers(address):
        with connect(address) as stub:
            return outcome(lambda: [getattr(stub, method)(getattr(pb, f"{method}Request")(name=name, version=version))])

    assert answers(router.grpc) == answers(servers[0].grpc)


INFER = {"id": "r1", "inputs": [{"name": "data", "datatype": "UINT8", "shape": [2], "data": [1, 2]}]}
GENERATE = {"id": "r1", "text_input": "hi", "max_tokens": 2}
# The path, the body, and the router's status where Triton's is wrong.
HTTP = [
    ("models/echo", None, None),
    ("models/nope", None, None),
    ("models/nope/ready", None, None),
    ("models/nope/stats", None, None),
    ("models/echo/versions/1/ready", None, None),
    ("models/ensemble/generate", None, None),
    ("repository/index", {}, None),
    ("models/echo/infer", INFER, None),
    ("models/echo/infer", INFER | {"parameters": {"colour": "red"}, "outputs": [{"name": "seen"}]}, None),
    ("models/echo/infer", INFER | {"parameters": {"error": "bad day"}}, None),
    ("models/echo/versions/9/infer", INFER, None),
    ("models/nope/infer", INFER, None),
    ("models/total/infer", INFER, None),
    ("models/ensemble/infer", INFER, None),
    ("models/echo/generate", {"data": [1, 2], "colour": "red"}, None),
    ("models/echo/generate_stream", {"data": [1, 2]}, None),
    ("models/ensemble/generate", GENERATE, None),
    ("models/ensemble/generate", {"text_input": "hi"}, None),
    ("models/ensemble/generate", GENERATE | {"text_input": "refuse"}, None),
    ("models/ensemble/generate", GENERATE | {"text_input": "fail"}, 500),
    ("models/ensemble/generate", GENERATE | {"stream": True}, 400),
    ("models/ensemble/generate_stream", GENERATE | {"parameters": {"stream": True}}, None),
    ("models/ensemble/generate_stream", GENERATE | {"stream": True, "max_tokens": 0}, None),
    ("models/ensemble/generate_stream", GENERATE | {"stream": True, "text_input": "fail"}, None),
    ("models/ensemble/generate_stream", GENERATE | {"stream": True, "text_input": "refuse"}, None),
]


@pytest.mark.parametrize(("path", "body", "status"), HTTP)
def test_http(servers, router, path, body, status):
    def content(response):
        parts = response.events or ([response.json] if response.body else [])
        for part in parts:
            if "outputs" in part:
                part["outputs"].sort(key=lambda tensor: tensor["name"])  # Triton's order is a hash table's
        return parts

    through, direct = (http(f"{url}/v2/{path}", body) for url in (router.url, servers[0].url))
    assert (through.status, content(through)) == (status or direct.status, content(direct))


@pytest.mark.parametrize("model", ["ensemble", "total"])
def test_http_config_has_all_of_the_servers(servers, router, model):
    def within(small, large):
        if isinstance(small, dict):
            return all(key in large and within(value, large[key]) for key, value in small.items())
        if isinstance(small, list):
            return len(small) == len(large) and all(map(within, small, large, strict=False))
        return small == large

    through, direct = (http(f"{url}/v2/models/{model}/config").json for url in (router.url, servers[0].url))
    assert within(direct, through), (direct, through)


def test_binary_tensors_and_headers_over_http(router):
    tensor = httpclient.InferInput("data", [4], "UINT8").set_data_from_numpy(DATA)
    headers = {
        "X-Note": "kept",
        "x-router-priority": "2",
        "Authorization": "theirs",
        "Connection": "x-hop",
        "x-hop": "1",
    }
    with httpclient.InferenceServerClient(router.url.removeprefix("http://")) as client:
        result = client.infer("echo", [tensor], headers=headers)
    assert result.as_numpy("data_out").tolist() == DATA.tolist()
    assert json.loads(result.as_numpy("seen")[0]) == {"x-note": "kept", "authorization": "theirs"}


def test_responses_of_a_plain_model_keep_their_order(router):
    with stream(router.grpc) as opened:
        opened.send(echo("0", sleep_ms=300), *(echo(str(index)) for index in range(1, 10)), llm("tokens"))
        got = opened.finish()
    assert [name for name in got if name != "tokens"] == list("0123456789")
    assert len({worker(messages[0]) for messages in got.values()}) == 2


def test_statistics_are_summed(servers, router):
    run(router.grpc, *(echo(str(index), sleep_ms=20) for index in range(6)))

    def counts(url):
        (entry,) = http(f"{url}/v2/models/echo/stats").json["model_stats"]
        (batch,) = entry["batch_stats"]
        return np.array(
            [entry["inference_count"], entry["inference_stats"]["success"]["ns"], batch["compute_infer"]["ns"]]
        )

    assert (counts(router.url) == counts(servers[0].url) + counts(servers[1].url)).all()
    assert len(router.get("/v2/models/stats").json["model_stats"]) == 3


def test_64_mib_messages(router):
    message = echo("big", 64 << 20)
    with connect(router.grpc) as stub:
        for response in (stub.ModelInfer(message), next(stub.ModelStreamInfer(iter([message]))).infer_response):
            assert message.raw_input_contents[0] in list(response.raw_output_contents)


def test_what_belongs_to_one_server_is_refused(router):
    message = with_output(echo(), "seen")
    message.outputs[0].parameters["shared_memory_region"].string_param = "region"
    with connect(router.grpc) as stub:
        ((code, details),) = outcome(lambda: [stub.ModelInfer(message)])
        assert code == grpc.StatusCode.UNIMPLEMENTED and "shared memory" in details
        assert output(stub.ModelInfer(echo()), "data_out") == [0, 1, 2, 3]
    assert router.post("/v2/repository/models/echo/unload", {}).status == 501


def test_the_configs_name_is_refused_where_it_is_ambiguous(router):
    response = router.generate(model="pool")
    assert response.status == 404 and "echo, ensemble, total" in response.json["error"]
