"""Which adapter a request asks for."""

import re
from collections.abc import Mapping
from typing import Any

from tritonclient.grpc import service_pb2 as pb

from router.adapters.adapter import Adapter
from router.api.access import Client
from router.dispatch.service import Target
from router.errors import invalid

# Servers ignore a field that they do not know, so one with such a name would be answered by the base model.
ADAPTER_FIELD = re.compile(r"(^|[_.-])(lora|adapter|peft)s?($|[_.-]|id|name|path)", re.IGNORECASE)


def adapter_parameters(request: pb.ModelInferRequest, target: Target) -> dict[str, str]:
    """The parameters that ask for an adapter. `generate` makes a parameter of every key that is not an input."""
    found = {}
    for name, parameter in request.parameters.items():
        value = getattr(parameter, parameter.WhichOneof("parameter_choice") or "string_param")
        if (
            (ADAPTER_FIELD.search(name) and value != "" and value is not False)
            or (name == "model" and value != target.adapter and str(value) in target.pool.catalogue)
            or (name == "sampling_parameters" and '"lora_name"' in str(value))  # JSON, for Triton's vLLM backend
        ):
            found[name] = str(value)
    return found


async def choose_adapter(target: Target, client: Client, given: Mapping[str, Any]) -> Adapter | None:
    """From the model's name, or from `lora_name`, `lora_task_id`, `lora_weights` and `lora_config` without a batch."""
    pool, named = target
    name, task_id = given.get("lora_name") or named, given.get("lora_task_id")
    weights, config = given.get("lora_weights"), given.get("lora_config")
    if not name and (given.get("lora_path") or "lora_id" in given):
        raise invalid("'lora_id' and 'lora_path' cannot choose an adapter alone; give its name as 'lora_name'")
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
