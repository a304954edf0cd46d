"""What a model's config says of the requests that it takes."""

import math
import random

from tritonclient.grpc import model_config_pb2
from tritonclient.grpc import service_pb2 as pb

from router.protocols.tensors import add_input, pack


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
