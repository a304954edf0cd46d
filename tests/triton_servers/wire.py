"""Triton's gRPC messages as they are, since tritonclient hides an error's id and fields."""

import queue
from contextlib import contextmanager

import grpc
import numpy as np
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from router.protocols.tensors import add_input, unpack
from tests.support.triton import tensors

FINAL, EMPTY_FINAL = "triton_final_response", "triton_enable_empty_final_response"
_KINDS = {bool: "bool_param", int: "int64_param", str: "string_param"}


def request(model, request_id="", parameters=None, version="", **values):
    typed = {name: {_KINDS[type(value)]: value} for name, value in (parameters or {}).items()}
    message = pb.ModelInferRequest(model_name=model, model_version=version, id=request_id, parameters=typed)
    for one in tensors(**values):
        add_input(message, one.name(), one.datatype(), one.shape(), one._get_content())
    return message


def llm(request_id="", prompt="hi", tokens=3, model="ensemble", parameters=None, **values):
    values = {"text_input": prompt, "max_tokens": tokens, "stream": True} | values
    return request(model, request_id, {EMPTY_FINAL: True} | (parameters or {}), **values)


def echo(request_id="", size=4, **parameters):
    return request("echo", request_id, parameters, data=np.arange(size, dtype="uint32").astype("uint8"))


def inline(task_id, value):
    weights, config = np.full((1, 1, 16), value, "float16"), np.array([[[1, 0, 2]]], "int32")
    return {"lora_task_id": task_id, "lora_weights": weights, "lora_config": config}


def output(response, name="text_output"):
    for tensor, raw in zip(response.outputs, response.raw_output_contents, strict=True):
        if tensor.name == name:
            return unpack(tensor, raw).ravel().tolist()
    return []


def text(messages):
    return b"".join(part for message in messages for part in output(message.infer_response)).decode()


def worker(message):
    return getattr(message, "infer_response", message).parameters["router_worker"].string_param


@contextmanager
def connect(address, **options):
    options = {"max_receive_message_length": -1, "use_local_subchannel_pool": 1} | options
    with grpc.insecure_channel(address, [(f"grpc.{name}", value) for name, value in options.items()]) as channel:
        yield GRPCInferenceServiceStub(channel)


class Stream:
    def __init__(self, stub, metadata=None):
        self.requests = queue.Queue()
        self.call = stub.ModelStreamInfer(iter(self.requests.get, None), metadata=metadata, timeout=280)
        self.got = {}

    def send(self, *messages):
        for message in messages:
            self.requests.put(message)

    def read(self):
        message = next(self.call)
        self.got.setdefault(message.infer_response.id, []).append(message)
        return message

    def read_until(self, *begun):
        while not all(request_id in self.got for request_id in begun):
            self.read()

    def finish(self):
        """Everything that came, by id."""
        self.requests.put(None)
        for message in self.call:
            self.got.setdefault(message.infer_response.id, []).append(message)
        return self.got


@contextmanager
def stream(address, metadata=None, **options):
    with connect(address, **options) as stub:
        opened = Stream(stub, metadata)
        try:
            yield opened
        finally:
            opened.requests.put(None)
            opened.call.cancel()


def run(address, *messages, metadata=None):
    with stream(address, metadata) as opened:
        opened.send(*messages)
        return opened.finish()


def tokens(count, mark="t"):
    return "".join(f"{mark}{index} " for index in range(count))
