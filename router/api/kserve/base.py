"""What the KServe API needs of a model, whether its requests become Generates or pass through to Triton servers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tritonclient.grpc import service_pb2 as pb

from router.api.access import Client
from router.api.admit import ADAPTER_FIELD
from router.api.answers import Answers
from router.api.kserve.relay import Relay
from router.api.kserve.reply import Reply
from router.core.errors import Code, RequestError, quote
from router.core.request import Caller
from router.dispatch.service import Target

Running = Answers | Relay


@dataclass(slots=True)
class Inference:
    request: pb.ModelInferRequest
    target: Target
    client: Client
    caller: Caller
    reply: Reply


class KServeModel(Protocol):
    """Made anew for each call, from the Target and the Client. A name may be the model's, an alias or an adapter's."""

    async def ready(self, name: str, version: str) -> bool: ...

    async def metadata(self, name: str, version: str) -> pb.ModelMetadataResponse: ...

    async def config(self, name: str, version: str) -> pb.ModelConfigResponse: ...

    async def statistics(self, name: str, version: str) -> list[pb.ModelStatistics]:
        """With no name, of everything that it serves."""

    async def index(self) -> list[pb.RepositoryIndexResponse.ModelIndex]: ...

    async def input_types(self, name: str, version: str) -> Mapping[str, tuple[str, Sequence[int]]]:
        """The datatype and wire shape of each input, by which `generate` makes tensors of JSON."""

    async def start(self, inference: Inference) -> Running:
        """Either raises, or sends the responses to the reply and then ends it.

        It must not wait for anything after submitting, and until it returns it may be cancelled.
        """

    async def stop(self, inference: Inference, running: Running | None) -> Running | None:
        """Like `start`, for a request whose `stop` input is true. `running` is the request that has its id, if any."""


def adapter_parameters(inference: Inference) -> dict[str, str]:
    """The parameters that ask for an adapter. `generate` makes a parameter of every key that is not an input."""
    found, target = {}, inference.target
    for name, parameter in inference.request.parameters.items():
        value = getattr(parameter, parameter.WhichOneof("parameter_choice") or "string_param")
        if (
            (ADAPTER_FIELD.search(name) and value != "" and value is not False)
            or (name == "model" and value != target.adapter and str(value) in target.pool.catalogue)
            or (name == "sampling_parameters" and '"lora_name"' in str(value))  # JSON, for Triton's vLLM backend
        ):
            found[name] = str(value)
    return found


def unknown_model(name: str, version: str = "") -> RequestError:
    which = f" version {quote(version)[1:-1]}" if version else ""
    return RequestError(Code.NOT_FOUND, f"Request for unknown model: {quote(name)}{which} is not found")
