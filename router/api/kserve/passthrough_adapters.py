"""Puts an id that stands for the weights themselves in place of a client's choice of adapter."""

from dataclasses import replace
from typing import Any

from tritonclient.grpc import service_pb2 as pb

from router.api.admit import choose_adapter
from router.api.kserve.base import Inference, adapter_parameters
from router.core.adapter import Adapter
from router.core.errors import Code, RequestError, invalid, quote
from router.dispatch.service import Target
from router.protocols.tensors import add_input, pack, raw_inputs, unpack
from router.protocols.triton_signature import Signature

_RANKS = {"lora_name": 0, "lora_task_id": 0, "lora_weights": 2, "lora_config": 2}


def batch_of(request: pb.ModelInferRequest, signature: Signature) -> tuple[int, ...]:
    rows = next((tensor.shape[0] for tensor in request.inputs if tensor.shape), 1)
    return (rows,) if signature.batched else ()


async def settle_adapter(inference: Inference, signature: Signature, renamed: dict[str, str]) -> Adapter | None:
    """Changes the request, and notes the client's id in `renamed`. An adapter without weights is the servers' own."""
    request, client, (pool, named, _) = inference.request, inference.client, inference.target
    _check_parameters(inference, signature)
    if client.has_adapter_list and any(tensor.name in ("lora_id", "lora_path") for tensor in request.inputs):
        # The llmapi backend takes the weights by these two, whatever `lora_name` says.
        problem = "this API key may use only some adapters, and 'lora_id' and 'lora_path' can choose any"
        raise RequestError(Code.PERMISSION_DENIED, problem)
    has_inputs = any(tensor.name in _RANKS for tensor in request.inputs)
    if named and named not in pool.catalogue:
        if not has_inputs:
            return Adapter(named, named)
        # Another router's alias looks like an adapter from here, and must be no way past the checks below.
        inference, named = replace(inference, target=Target(pool)), None
    if "lora_task_id" not in signature.inputs and "lora_name" not in signature.inputs:
        if named:
            raise invalid(f"adapter {quote(named)} cannot be used, as the servers' model has no `lora_task_id` input")
        return None
    if not named and not has_inputs:
        return None
    given = _read(request)
    name, task_id = given.get("lora_name", ""), given.get("lora_task_id")
    ours = "lora_task_id" in signature.inputs and (named or name in pool.catalogue)
    if name and not ours and "lora_name" in signature.inputs and len(given) == 1:
        client.check(pool.name, name)
        return Adapter(name, name)
    adapter = await choose_adapter(client, inference.target, given)
    if adapter and not adapter.weights:
        return adapter
    _replace(request, signature, adapter)
    if adapter and adapter.weights:
        renamed[str(adapter.weights.id)] = adapter.name if task_id is None else str(task_id)
    return adapter


def _check_parameters(inference: Inference, signature: Signature) -> None:
    """TensorRT-LLM's models ignore parameters. Another may choose one of its own adapters by one, but none of ours."""
    pool = inference.target.pool
    for name, value in adapter_parameters(inference).items():
        inference.client.check(pool.name, value)
        if signature.is_tensorrt_llm or value in pool.catalogue or (signature.is_llm and name != "lora_name"):
            problem = f"the servers' model would ignore the parameter {quote(name)}"
            raise invalid(f"{problem}; give the adapter as an input, to a model that has one for it")


def _read(request: pb.ModelInferRequest) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for tensor, raw in raw_inputs(request):
        if (name := tensor.name) not in _RANKS:
            continue
        if name in given:
            raise invalid(f"the input '{name}' is given twice")
        array, rank = unpack(tensor, raw), _RANKS[name]
        wanted = {"lora_name": "BYTES", "lora_task_id": "INT"}.get(name, "")
        if wanted not in tensor.datatype or not array.size or not rank <= array.ndim <= max(2, rank + 1):
            raise invalid(f"'{name}' cannot be {tensor.datatype} {list(array.shape)}; see the model's metadata")
        rows = array.reshape(-1, *array.shape[array.ndim - rank :])
        if not (rows[1:] == rows[:1]).all():
            raise invalid(f"the rows of '{name}' differ; send a request for each adapter")
        given[name] = rows[0] if rank else rows[0].decode(errors="replace") if wanted == "BYTES" else int(rows[0])
    return given


def _replace(request: pb.ModelInferRequest, signature: Signature, adapter: Adapter | None) -> None:
    if not request.raw_input_contents:  # weights are attached as raw bytes, and the two forms cannot be mixed
        request.raw_input_contents.extend([raw for _, raw in raw_inputs(request)])
        for tensor in request.inputs:
            tensor.ClearField("contents")
    batch = batch_of(request, signature)
    for index in reversed(range(len(request.inputs))):
        if request.inputs[index].name in _RANKS:
            del request.inputs[index], request.raw_input_contents[index]
    if adapter and adapter.weights:
        if "lora_task_id" not in signature.inputs or not 0 < (rows := batch[0] if batch else 1) <= signature.most_rows:
            raise invalid(f"the model cannot take adapter {quote(adapter.name)} with inputs of this shape")
        add_input(request, "lora_task_id", "UINT64", (*batch, 1), pack("UINT64", [adapter.weights.id] * rows))
