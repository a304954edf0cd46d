"""The real tritonclient, in each of its four forms."""

import asyncio

import grpc
import numpy as np
import pytest
import tritonclient.grpc as grpcclient
import tritonclient.grpc.aio as grpc_aio
import tritonclient.http as httpclient
import tritonclient.http.aio as http_aio
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from tests.support.triton import parameter, tensors, texts

ASK = {"text_input": "Machine learning is", "max_tokens": 8}


@pytest.fixture(params=["grpc", "http"])
def either(request, router):
    module = grpcclient if request.param == "grpc" else httpclient
    with module.InferenceServerClient(router.grpc if module is grpcclient else router.url[7:]) as client:
        client.module, client.json = module, {"as_json": True} if module is grpcclient else {}
        yield client


def test_health_and_metadata(either):
    assert either.is_server_live() and either.is_server_ready()
    assert all(either.is_model_ready(name) for name in ("tiny", "ensemble", "tensorrt_llm_bls", "tensorrt_llm", "poet"))
    assert not either.is_model_ready("nope") and not either.is_model_ready("tiny", "9")
    assert {"binary_tensor_data", "statistics"} <= set(either.get_server_metadata(**either.json)["extensions"])
    inputs = {one["name"]: one for one in either.get_model_metadata("ensemble", **either.json)["inputs"]}
    assert (inputs["text_input"]["datatype"], list(map(int, inputs["text_input"]["shape"]))) == ("BYTES", [-1, 1])
    assert {"min_length", "min_tokens", "random_seed", "seed", "exclude_input_in_output"} <= set(inputs)
    assert either.get_model_metadata("tensorrt_llm", **either.json)["inputs"][0]["name"] == "input_ids"
    with pytest.raises(InferenceServerException, match="Request for unknown model: 'nope' is not found"):
        either.get_model_metadata("nope")


def test_config_and_index(either):
    config = either.get_model_config("ensemble", **either.json)
    config = config.get("config", config)
    assert config["model_transaction_policy"]["decoupled"]
    assert {one["name"] for one in config["input"] if not one.get("optional")} == {"text_input", "max_tokens"}
    index = either.get_model_repository_index(**either.json)
    assert {"name": "poet", "version": "1", "state": "READY"} in (index["models"] if either.json else index)


def test_http_config_has_numbers_as_numbers(router):
    first = router.get("/v2/models/ensemble/config").json["input"][0]
    assert (first["data_type"], first["dims"]) == ("TYPE_STRING", [1])


def test_infer_and_its_statistics(either, router):
    def successes():
        [entry] = either.get_inference_statistics("ensemble", **either.json)["model_stats"]
        assert entry["name"] == "ensemble"
        return int(entry["inference_stats"]["success"].get("count", 0))

    expected, before = ASK["text_input"] + router.text(), successes()
    assert texts(either.infer("ensemble", tensors(either.module, **ASK))) == [expected]
    assert successes() == before + 1


def test_calls_that_change_a_server_are_refused(either):
    with pytest.raises(InferenceServerException, match="does not offer"):
        either.load_model("tiny")
    with pytest.raises(InferenceServerException, match="does not offer"):
        either.get_system_shared_memory_status()


def test_http_json_tensors_and_compression(router):
    inputs = [
        httpclient.InferInput("text_input", [1, 1], "BYTES"),
        httpclient.InferInput("max_tokens", [1, 1], "INT32"),
    ]
    inputs[0].set_data_from_numpy(np.array([["日本語 🙂"]], object), binary_data=False)
    inputs[1].set_data_from_numpy(np.array([[8]], "int32"))
    outputs = [httpclient.InferRequestedOutput("text_output", binary_data=False)]
    with httpclient.InferenceServerClient(router.url[7:]) as client:
        result = client.infer(
            "ensemble", inputs, outputs=outputs, request_id="r1", request_compression_algorithm="gzip"
        )
    assert result.get_response()["id"] == "r1"
    assert result.get_output("text_output")["data"] == ["日本語 🙂" + router.text("日本語 🙂")]


async def test_asyncio_clients(router):
    expected = ASK["text_input"] + router.text()

    async def requests():
        for number in range(3):
            yield {"model_name": "ensemble", "inputs": tensors(**ASK), "request_id": str(number)}

    async with (
        grpc_aio.InferenceServerClient(router.grpc) as rpc,
        http_aio.InferenceServerClient(router.url[7:]) as web,
    ):
        calls = rpc.infer("ensemble", tensors(**ASK)), web.infer("ensemble", tensors(httpclient, **ASK))
        results = [*await asyncio.gather(*calls), *[result async for result, _ in rpc.stream_infer(requests())]]
    assert [texts(result) for result in results] == [[expected]] * 5
    assert parameter(results[0], "router_worker").startswith("tiny-")


def test_typed_contents_and_a_message_that_cannot_be_parsed(router):
    request = service_pb2.ModelInferRequest(model_name="ensemble")
    request.inputs.add(name="text_input", datatype="BYTES", shape=[1, 1], contents={"bytes_contents": [b"Hi"]})
    request.inputs.add(name="max_tokens", datatype="UINT32", shape=[1, 1], contents={"uint_contents": [8]})
    with grpc.insecure_channel(router.grpc) as channel:
        response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
        call = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        replies = [
            service_pb2.ModelStreamInferResponse.FromString(m)
            for m in call(iter([b"\xff", request.SerializeToString()]))
        ]
    assert response.raw_output_contents[0][4:].decode() == "Hi" + router.text("Hi")
    assert "not a valid ModelInferRequest" in replies[0].error_message
    assert replies[1].infer_response.raw_output_contents == response.raw_output_contents
