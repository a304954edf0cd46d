"""What both kinds of model share: one whose requests become Generates, and one whose requests pass through."""

from dataclasses import dataclass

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
