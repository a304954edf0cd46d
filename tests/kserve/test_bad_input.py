"""Bad input is refused by name, before dispatch, and disturbs nobody."""

import json
import struct

import grpc
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from router.protocols.tensors import DTYPES
from router.protocols.triton_schemas import INPUTS
from tests.support.router import http
from tests.support.triton import joined, open_stream, tensors

BAD = {
    "max_tokens": [0, -5, 10**6, 2**40, "five", 1.5, True, None, [1, 2]],
    "text_input": ["", 7, "word " * 210_000, "x" * 7_000_000, []],
    "top_k": [-1],
    "top_p": [2, -0.1],
    "temperature": [-1, 1e300],
    "repetition_penalty": [0],
    "min_length": [9],
    "seed": [-1],
    "end_id": [10**6, -2],
    "beam_width": [0, 3],
    "num_return_sequences": [0, 5000],
    "stop_words": [["x"] * 2000, ["x" * 2000], [1]],
    "stream": [True, "yes"],
    "return_context_logits": [True],
    "return_perf_metrics": [True],
    "num_draft_tokens": [4],
    "guided_decoding_guide_type": ["json", "yaml"],
    "lora_weights": [[0.5]],
    "priority": [-1, "high"],
    "extra": [[1], {}, None],
}


def served(router):
    return sum(worker["served"] for worker in router.workers)


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_is_named(router, name):
    before = served(router)
    for value in BAD[name]:
        response = router.post("/v2/models/ensemble/generate", {"text_input": "Hi", "max_tokens": 8, name: value})
        assert response.status == 400 and name in response.json["error"], (repr(value)[:50], response.body)
        assert len(response.body) < 400
    assert served(router) == before


@pytest.mark.parametrize(
    ("path", "body", "status", "said"),
    [
        ("ensemble/generate", b"{not json", 400, "not valid JSON"),
        ("ensemble/generate", b"[1]", 400, "object"),
        ("ensemble/generate", b"[" * 100_000, 400, "valid"),
        ("ensemble/generate", b'{"a":' * 100_000, 400, "valid"),
        ("ensemble/generate", b'{"text_input": "\xff", "max_tokens": 1}', 400, "valid"),
        ("ensemble/generate", {"text_input": "Hi"}, 400, "max_tokens"),
        ("ensemble/generate_stream", {"max_tokens": 1}, 400, "text_input"),
        ("ensemble/generate", {"text_input": "Hi", "max_tokens": 1, "lora_name": "../poet"}, 404, "../poet"),
        ("poet/generate", {"text_input": "Hi", "max_tokens": 1, "lora_name": "legal"}, 400, "lora_name"),
        ("nope/generate", {}, 404, "unknown model: 'nope'"),
        ("ensemble/versions/9/generate", {}, 404, "version 9"),
        ("ensemble/generate", None, 405, "Method Not Allowed"),
        (
            "ensemble/infer",
            {"inputs": [{"name": "max_tokens", "datatype": "INT32", "shape": [2], "data": [1]}]},
            400,
            "max_tokens",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_call_is_explained(router, path, body, status, said):
    response = http(f"{router.url}/v2/models/{path}", body)
    assert (response.status, said in response.json["error"]) == (status, True), response.body


def test_rows_and_answers_cannot_multiply_a_list_without_bound(router):
    words = [f"word {number}" for number in range(1000)]
    for many in ({"text_input": ["Hi"] * 64}, {"num_return_sequences": 500}):
        response = router.generate(bad_words=words, **many)
        assert response.status == 400 and "'bad_words' is too long" in response.json["error"]
    assert router.generate(bad_words=words).status == 200
    assert router.generate(input_ids=[1] * 1_100_000).status == 413


def test_a_body_past_the_limit_is_refused_unread(router):
    response = router.post("/v2/models/ensemble/generate", b"{}", {"content-length": str(65 << 20)})
    assert (response.status, "64 MiB" in response.json["error"]) == (413, True)


@pytest.mark.parametrize(
    ("inputs", "said"),
    [
        ({"max_tokens": 4.0}, "'max_tokens' data-type is 'FP32'"),
        ({"bogus": 1}, "unexpected inference input 'bogus'"),
        ({"text_input": ["a", "b"]}, "unexpected shape for input 'text_input'"),
        ({"text_input": np.array([[b"\xff"]], object)}, "'text_input' is not valid UTF-8"),
        ({"top_k": np.ones((3, 1), "int32")}, "'top_k' has a batch of 3"),
        ({"seed": 1, "random_seed": 2}, "'seed' and 'random_seed'"),
        ({"temperature": float("nan")}, "'temperature'"),
        ({"stop_words_list": np.array([[[5, 6], [2, 1]]], "int32")}, "'stop_words_list'"),
        ({"bad_words_list": np.array([[[10**6], [1]]], "int32")}, "'bad_words_list'"),
    ],
)
def test_a_bad_tensor_is_named(client, inputs, said):
    with pytest.raises(InferenceServerException, match=said) as caught:
        client.infer("ensemble", tensors(**{"text_input": "Hi", "max_tokens": 4} | inputs))
    assert caught.value.status() == "StatusCode.INVALID_ARGUMENT"


def test_errors_on_a_stream_touch_only_their_own_request(router, stream):
    stream.send("good", text_input="Hi", max_tokens=200, stream=True)
    stream.send("bad", text_input="Hi", max_tokens=8, top_k=-1)
    stream.send("worse", "tensorrt_llm", input_ids=[10**6], input_lengths=1, request_output_len=1)
    stream.send("lost", "nope", text_input="Hi", max_tokens=8)
    results = stream.collect(4)
    assert joined(results["good"]) == router.text("Hi", max_tokens=200)
    assert all(any(said in str(error) for error in results[None]) for said in ("top_k", "input_ids", "nope"))


def test_a_client_can_ask_for_errors_to_end_the_stream(router):
    with open_stream(router.grpc, {"triton_grpc_error": "true"}) as stream:
        stream.send("bad", text_input="Hi", max_tokens=0)
        assert stream.next().status() == "StatusCode.INVALID_ARGUMENT"


FUZZ = settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
NAMES = st.sampled_from(sorted(name for name in INPUTS if "max_tokens" not in name and name != "request_output_len"))
SCALARS = (
    st.none() | st.booleans() | st.integers(-2, 9) | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4)
)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=4), max_leaves=6)
SHAPES = st.lists(st.integers(-1, 3) | st.just(2**62), max_size=4)
DATATYPES = st.sampled_from([*DTYPES, "BOGUS"])


@FUZZ
@given(body=st.dictionaries(NAMES | st.sampled_from(["id", "parameters", "timeout"]), VALUES, max_size=3))
def test_any_generate_body_gets_a_result_or_a_client_error(router, body):
    response = router.post("/v2/models/ensemble/generate", {"text_input": "Hi", "max_tokens": 2} | body)
    assert response.status in ((200, 400, 404, 504) if "timeout" in body else (200, 400, 404, 499)), response.body


@FUZZ
@given(name=NAMES, datatype=DATATYPES, shape=SHAPES, data=VALUES, size=VALUES, binary=st.binary(max_size=16))
def test_any_infer_body_gets_a_result_or_a_client_error(router, name, datatype, shape, data, size, binary):
    tensor = {
        "name": name,
        "datatype": datatype,
        "shape": shape,
        "data": data,
        "parameters": {"binary_data_size": size},
    }
    header = json.dumps({"inputs": [tensor]}).encode()
    response = router.post(
        "/v2/models/ensemble/infer", header + binary, {"Inference-Header-Content-Length": str(len(header))}
    )
    assert response.status == 400, response.body


@FUZZ
@given(data=st.data())
def test_any_tensor_gets_a_result_or_a_client_error(router, data):
    request = service_pb2.ModelInferRequest(
        model_name="ensemble", raw_input_contents=[b"\2\0\0\0Hi", struct.pack("<i", 2)]
    )
    request.inputs.add(name="text_input", datatype="BYTES", shape=[1, 1])
    request.inputs.add(name="max_tokens", datatype="INT32", shape=[1, 1])
    for name in data.draw(st.lists(NAMES, min_size=1, max_size=3)):
        datatype = data.draw(st.just(INPUTS[name].datatype) | DATATYPES)
        shape = data.draw(st.just([1, *(abs(size) for size in INPUTS[name].dims)]) | SHAPES)
        size = min(64, abs(int(np.prod(shape, dtype=object)))) * DTYPES.get(datatype, np.dtype("u1")).itemsize
        request.inputs.add(name=name, datatype=datatype, shape=shape)
        request.raw_input_contents.append(data.draw(st.binary(min_size=size, max_size=size) | st.just(b"\1\0\0\0a")))
    with grpc.insecure_channel(router.grpc) as channel:
        try:
            assert service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request).raw_output_contents
        except grpc.RpcError as error:
            assert error.code().name in ("INVALID_ARGUMENT", "NOT_FOUND"), error.details()
