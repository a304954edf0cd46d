"""A model that Triton servers run. Requests pass through, under the servers' own model names."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from tritonclient.grpc import service_pb2 as pb

from router.api.access import Client
from router.api.admit import admit
from router.api.kserve.base import Inference, Running
from router.api.kserve.fleet import Fleet
from router.api.kserve.passthrough_adapters import batch_of, settle_adapter
from router.api.kserve.passthrough_size import size_of
from router.api.kserve.relay import Relay, Stop, set_sequence_id
from router.api.kserve.reply import WORKER
from router.config.schema import TRITON_NAMES
from router.core.errors import Code, RequestError, quote
from router.core.passthrough import TritonCall
from router.core.request import Request
from router.dispatch.pool import Pool
from router.dispatch.service import Target
from router.protocols.triton_schemas import VERSION
from router.protocols.triton_signature import Signature

_EMPTY_FINAL = "triton_enable_empty_final_response"


class PassthroughModel:
    def __init__(self, pool: Pool, client: Client) -> None:
        self._pool = pool
        self._client = client
        self._fleet = Fleet(pool)

    async def ready(self, name: str, version: str) -> bool:
        with suppress(RequestError):
            model = self._resolve(name)
            if any(self._pool.workers[worker].state == "ready" for worker in self._pool.offering(model)):
                return not version or any(one.ready for one in await self._fleet.ask_all("ModelReady", model, version))
        return False

    async def metadata(self, name: str, version: str) -> pb.ModelMetadataResponse:
        response = await self._fleet.ask("ModelMetadata", self._resolve(name), version)
        response.name = name
        return response

    async def config(self, name: str, version: str) -> pb.ModelConfigResponse:
        response = await self._fleet.ask("ModelConfig", self._resolve(name), version)
        response.config.name = name
        return response

    async def statistics(self, name: str, version: str) -> list[pb.ModelStatistics]:
        if not name and not self._fleet.servers():
            return []
        entries = await self._fleet.statistics(name and self._resolve(name), version)
        for entry in entries:
            entry.name = name or entry.name
        return entries

    async def index(self) -> list[pb.RepositoryIndexResponse.ModelIndex]:
        pool, models = self._pool, self._models()
        state = "READY" if pool.ready else "UNAVAILABLE"
        entries = [entry for entry in self._fleet.index() if entry.name in models or entry.name not in pool.catalogue]
        ours = (name for name in pool.catalogue.names() if name not in models)
        entries += [pb.RepositoryIndexResponse.ModelIndex(name=name, version=VERSION, state=state) for name in ours]
        return [entry for entry in entries if entry.name in models or self._client.may_use(pool.name, entry.name)]

    async def input_types(self, name: str, version: str) -> Mapping[str, tuple[str, Sequence[int]]]:
        inputs = (await self._signature(self._resolve(name))).inputs
        # Or `generate` would make a parameter of it, and the base model would answer.
        return {"lora_name": ("BYTES", [1]), **inputs} if "lora_task_id" in inputs else inputs

    async def start(self, inference: Inference) -> Relay:
        model = self._resolve(inference.request.model_name, inference.request.inputs)
        relay = Relay(inference.request, inference.reply)
        try:
            await self._submit(inference, model, relay)
        except RequestError as error:
            self._client.refused(error)
            relay.end(error)  # in its turn, where the stream keeps an order
        except BaseException:
            relay.cancel()
            raise
        return relay

    async def stop(self, inference: Inference, running: Running | None) -> Running:
        request = inference.request
        model = self._resolve(request.model_name, request.inputs)
        signature = await self._signature(model)
        live = running.live if isinstance(running, Relay) else None
        if not (live and live.pool is self._pool and signature.is_llm and "stop" in signature.inputs):
            # It stops nothing, so the server's own answer is the right one.
            return await self.start(replace(inference, caller=self._client.caller(request.id)))
        assert isinstance(running, Relay)
        _refuse_shared_memory(request)
        relay, victim = Relay(request, inference.reply), cast(TritonCall, live.request.body)
        relay.leave_line()
        if live.worker and live.worker.backend and victim.sent:
            victim.stopped, live.request.movable = True, False
            relay.upstream_id = running.upstream_id
            stop = Request(self._call(inference, model, relay), inference.caller, watched=False)
            live.worker.backend.start(Stop(stop, relay, running, live.worker.id))
        else:
            running.end_empty()
            relay.end_empty()
        return relay

    async def _submit(self, inference: Inference, model: str, relay: Relay) -> None:
        message, pool = inference.request, self._pool
        _refuse_shared_memory(message)
        pinned = None
        if step := self._fleet.sequences.step(self._client.tenant, model, message):
            relay.step = step
            pinned = await step.wait(pool.config.queue)
            if step.starts and not (pinned in pool.workers and pool.workers[pinned].state == "ready"):
                pinned = None
            if step.upstream_id != step.client_id:
                set_sequence_id(message, step.upstream_id)
                relay.renamed[str(step.upstream_id)] = str(step.client_id)
        signature = await self._signature(model)
        if signature.decoupled:
            relay.leave_line()
        adapter = await settle_adapter(inference, signature, relay.renamed)
        if inference.caller.passes_priority:
            message.parameters["priority"].int64_param = signature.priority_level(inference.caller.priority)
        call, size = self._call(inference, model, relay), size_of(message)
        call.batch, size.size_bytes = batch_of(message, signature), len(call.message)
        size.watched &= signature.decoupled and not call.single
        request = admit(Target(pool, model="" if pinned else model), inference.caller, call, adapter, size)
        request.pinned, request.movable = pinned, step is None
        relay.live = pool.submit(request, relay)
        if step:
            step.idle_s = signature.sequence_idle_s
            step.submitted(relay.live, signature.decoupled)

    def _call(self, inference: Inference, model: str, relay: Relay) -> TritonCall:
        message, reply = inference.request, inference.reply
        message.model_name, message.id = model, relay.upstream_id
        generates = reply.route.startswith("generate")
        for name in (WORKER, _EMPTY_FINAL) if generates else (WORKER,):
            message.parameters.pop(name, None)
        return TritonCall(
            message=message.SerializeToString(),
            model=model,
            reader=reply.outbox,
            version=message.model_version,
            headers=self._client.passed_headers(),
            unary=reply.route in ("ModelInfer", "infer"),
            single=reply.single,
            wants_status=generates,
        )

    async def _signature(self, model: str) -> Signature:
        return await self._fleet.signature(model, not any(model in w.models for w in self._pool.workers.values()))

    def _models(self) -> set[str]:
        return {name for worker in self._pool.workers.values() for name in worker.models}

    def _resolve(self, name: str, inputs: Iterable[Any] = ()) -> str:
        """The servers' name for the config's name, for an alias or for an adapter of ours."""
        pool = self._pool
        if any(name in w.models or (name in w.adapters and name not in pool.catalogue) for w in pool.workers.values()):
            return name
        if not (models := self._models()):
            raise pool.unavailable()
        choices = [models, models & {pool.name, *pool.plan.settings.aliases}]
        if name in pool.catalogue:
            by_ids = any(tensor.name == "input_ids" for tensor in inputs)
            choices += [models & {usual} for usual in (TRITON_NAMES[-1:] if by_ids else TRITON_NAMES)]
        if all(server.is_router for server in self._fleet.servers()):
            choices.append(models - set(TRITON_NAMES))  # those are more names for a router's lone model
        if only := next((choice for choice in choices if len(choice) == 1), None):
            return only.pop()
        listed = ", ".join(sorted(models)[:20])
        raise RequestError(Code.NOT_FOUND, f"the servers of {quote(name)} have several models; use one of: {listed}")


def _refuse_shared_memory(request: pb.ModelInferRequest) -> None:
    for tensor in (*request.inputs, *request.outputs):
        if "shared_memory_region" in tensor.parameters:
            problem = f"tensor {quote(tensor.name)} names shared memory, which belongs to one server"
            raise RequestError(Code.UNIMPLEMENTED, f"{problem}; send its data in the request")
