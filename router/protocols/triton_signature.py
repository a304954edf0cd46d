"""What a model's config says of the requests that it takes."""

import math
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
from tritonclient.grpc import model_config_pb2
from tritonclient.grpc import service_pb2 as pb

from router.config.pbtxt import is_set
from router.core.messages import OPTIONAL_FEATURES
from router.protocols.tensors import DTYPES, add_input, pack
from router.protocols.triton_schemas import INPUTS, PLATFORM


class Signature:
    def __init__(self, config: model_config_pb2.ModelConfig) -> None:
        self._config = config
        self.decoupled: bool = config.model_transaction_policy.decoupled
        self.batched: bool = config.max_batch_size > 0
        self.most_rows: int = max(1, config.max_batch_size)
        self.sequence_idle_s: float = config.sequence_batching.max_sequence_idle_microseconds / 1e6
        self.inputs: dict[str, tuple[str, list[int]]] = {  # the datatype and the shape on the wire
            one.name: (_datatype(one.data_type), [-1] * self.batched + list(one.dims)) for one in config.input
        }
        self.is_llm = "text_input" in self.inputs or "input_ids" in self.inputs
        self.is_tensorrt_llm = not self.inputs.keys().isdisjoint(
            ("lora_task_id", "end_id", "sampling_param_max_tokens")
        )
        self.is_routers_own = config.platform == PLATFORM  # and not a Triton model behind that router
        self.instances: int = sum(group.count for group in config.instance_group) or 1
        self.parameters: dict[str, str] = {  # those that are filled in
            key: value.string_value for key, value in config.parameters.items() if is_set(value.string_value)
        }
        # Each input by what it means, which unlike its name is the same in every release.
        self.fields: dict[str, str] = {(name in INPUTS and INPUTS[name].field) or name: name for name in self.inputs}
        # An encoder-decoder model's answer cannot be continued by adding it to `input_ids`.
        self.takes_ids = "request_output_len" in self.inputs and "encoder_model_path" not in self.parameters
        # The models that it calls: an ensemble lists them, and a BLS model has them in its code.
        self.steps: list[str] = [step.model_name for step in config.ensemble_scheduling.step]
        if "tensorrt_llm_model_name" in config.parameters or "accumulate_tokens" in config.parameters:
            self.steps = ["preprocessing", self.parameters.get("tensorrt_llm_model_name", "tensorrt_llm")]

    def flag(self, parameter: str) -> bool | None:
        """None if it is left to the release's default."""
        return {"true": True, "1": True, "false": False, "0": False}.get(self.parameters.get(parameter, "").lower())

    def number(self, parameter: str) -> int | None:
        return int(text) if (text := self.parameters.get(parameter, "")).isdecimal() else None

    def refused(self, knows_vocabulary: bool) -> dict[str, str]:
        """The fields of Sampling that a TensorRT-LLM model with this config cannot honour, and why."""
        refused = {}
        if not self.takes_ids:
            needs_ids = "logprobs", "min_tokens", "stop_ids", "skip_special_tokens"
            refused = dict.fromkeys(needs_ids, "its servers give only text, without the special tokens of a tool call")
            if "sampling_param_max_tokens" in self.inputs:
                ignored = "seed", "presence_penalty", "frequency_penalty"
                refused |= dict.fromkeys(ignored, "the llmapi backend's default sampler ignores it")
        elif not self.is_routers_own:
            if "guided_decoding_backend" not in self.parameters:
                refused["guide"] = "set `guided_decoding_backend` in the servers' model config"
            if not knows_vocabulary:  # a bias of the wrong length fails every request of the batch
                refused["logit_bias"] = "the router must be able to read config.json in the servers' `gpt_model_path`"
            if "top_p" not in self.parameters.get("decoding_mode", "top_p"):
                refused["logprobs"] = "the servers' `decoding_mode` must allow top_p"
        absent = [name for name in OPTIONAL_FEATURES if name not in self.fields]
        return refused | dict.fromkeys(absent, "the servers' model has no input for it")

    def request(self, model: str, values: Mapping[str, Any]) -> pb.ModelInferRequest:
        """A request of one row, from values by field. Those that are None or have no input are left out."""
        request = pb.ModelInferRequest(model_name=model)
        for field, value in values.items():
            if value is not None and (name := self.fields.get(field)):
                datatype, dims = self.inputs[name]
                array = np.array(value, DTYPES[datatype], ndmin=len(dims))
                raw = pack(datatype, array.ravel().tolist()) if datatype == "BYTES" else array.tobytes()
                add_input(request, name, datatype, array.shape, raw)
        return request

    def priority_level(self, priority: int) -> int:
        """Triton runs a priority past the model's last level at the default level, which may be the first."""
        return min(priority, int(self._config.dynamic_batching.priority_levels) or priority)

    def smallest_request(self, model: str) -> pb.ModelInferRequest:
        """Ones in every required input: for a language model, one token in and one out."""
        request = pb.ModelInferRequest(model_name=model, id=f"{random.getrandbits(62)}-router-health-check")
        for one in self._config.input:
            if not one.optional or one.name == "input_ids":
                datatype, dims = self.inputs[one.name]
                shape = [abs(size) for size in dims]
                raw = pack(datatype, ["1" if datatype == "BYTES" else 1]) * math.prod(shape)
                add_input(request, one.name, datatype, shape, raw)
        if self._config.HasField("sequence_batching"):
            request.parameters["sequence_id"].int64_param = random.randrange(2**30, 2**31)
            request.parameters["sequence_start"].bool_param = request.parameters["sequence_end"].bool_param = True
        return request


def _datatype(number: int) -> str:
    return str(model_config_pb2.DataType.Name(number)).removeprefix("TYPE_").replace("STRING", "BYTES")
