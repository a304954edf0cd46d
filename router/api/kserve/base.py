"""What the KServe API needs of a model, whether our own workers run it or Triton servers do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tritonclient.grpc import service_pb2 as pb

from router.adapters.adapter import Adapter
from router.api.access import Client
from router.api.kserve.reply import Reply
from router.dispatch.service import Target
from router.errors import Code, RequestError, invalid, quote
from router.request import Caller


@dataclass(slots=True)
class Inference:
    request: pb.ModelInferRequest
    target: Target
    client: Client
    caller: Caller
    reply: Reply


class Running(Protocol):
    def cancel(self) -> None:
        """Its client is gone."""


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


def unknown_model(name: str, version: str = "") -> RequestError:
    which = f" version {quote(version)[1:-1]}" if version else ""
    return RequestError(Code.NOT_FOUND, f"Request for unknown model: {quote(name)}{which} is not found")


async def choose_adapter(inference: Inference, given: Mapping[str, Any]) -> Adapter | None:
    """From the model's name, or from `lora_name`, `lora_task_id`, `lora_weights` and `lora_config` without a batch."""
    (pool, named), client = inference.target, inference.client
    name, task_id = given.get("lora_name") or named, given.get("lora_task_id")
    weights, config = given.get("lora_weights"), given.get("lora_config")
    if (weights is None) != (config is None):
        raise invalid("Request for LoRA inference must have both lora_weights and lora_keys ('lora_config')")
    if weights is not None and task_id is None:
        raise invalid("'lora_weights' needs a 'lora_task_id' to keep them under")
    if name and (task_id is not None or name != (named or name)):
        raise invalid("the model's name, 'lora_name' and 'lora_task_id' each choose an adapter; use one of them")
    if name:
        client.check(pool.name, name)
        return await pool.catalogue.by_name(name)
    if task_id is None:
        return None
    if task_id < 0:
        raise invalid(f"'lora_task_id' must be at least 0, not {task_id}")
    if weights is None or config is None:
        adapter = await pool.catalogue.by_task_id(client.tenant, task_id)
        client.check(pool.name, adapter.name)
        return adapter
    client.check(pool.name, f"task-{task_id}")
    return await pool.catalogue.put_inline(client.tenant, task_id, weights, config)
