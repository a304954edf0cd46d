"""A model whose requests become Generates, as Triton's clients see it. Any backend but Triton's runs it."""

from collections.abc import Mapping, Sequence

from tritonclient.grpc import service_pb2 as pb

from router.api.access import Client
from router.api.answers import Answers
from router.api.generation import Generator
from router.api.kserve import outputs
from router.api.kserve.base import Inference, Running, adapter_parameters, unknown_model
from router.api.kserve.inputs import Inputs, Row, read_prompt, read_sampling
from router.api.kserve.reply import mark
from router.core.errors import Code, RequestError, invalid, quote
from router.core.request import MOST_SEQUENCES
from router.dispatch.pool import Pool
from router.protocols import triton_schemas
from router.protocols.triton_schemas import IDS, INPUTS, VERSION

_INPUT_TYPES = {name: (one.datatype, (-1, *one.dims)) for name, one in INPUTS.items()}
_ADAPTER_FIELDS = ("lora_name", "lora_task_id", "lora_weights", "lora_config")


class GenerateModel:
    def __init__(self, pool: Pool, client: Client) -> None:
        self._pool = pool
        self._client = client

    async def ready(self, name: str, version: str) -> bool:
        return version in ("", VERSION) and self._pool.ready

    async def metadata(self, name: str, version: str) -> pb.ModelMetadataResponse:
        _check_version(name, version)
        return triton_schemas.metadata(name)

    async def config(self, name: str, version: str) -> pb.ModelConfigResponse:
        _check_version(name, version)
        return pb.ModelConfigResponse(config=triton_schemas.config(name))

    async def statistics(self, name: str, version: str) -> list[pb.ModelStatistics]:
        """Every name of a model gives the whole model's."""
        _check_version(name, version)
        totals = self._pool.totals

        def of_successes(seconds: float) -> dict[str, int]:
            return {"count": totals.successes, "ns": int(seconds * 1e9)}

        durations = {
            "success": of_successes(totals.success_s),
            "fail": {"count": totals.failures, "ns": int(totals.failure_s * 1e9)},
            "queue": of_successes(totals.queue_s),
            "compute_input": of_successes(0),
            "compute_infer": of_successes(max(0, totals.success_s - totals.queue_s)),
            "compute_output": of_successes(0),
            "cache_hit": {},
            "cache_miss": {},
        }
        counts = {"inference_count": totals.successes, "execution_count": totals.successes}
        counts["last_inference"] = int(totals.last_request_unix_s * 1000)
        return [pb.ModelStatistics(name=name or self._pool.name, version=VERSION, inference_stats=durations, **counts)]

    async def index(self) -> list[pb.RepositoryIndexResponse.ModelIndex]:
        pool, client = self._pool, self._client
        names = [name for name, owner in client.service.names.items() if owner is pool]
        names += sorted({name for worker in pool.workers.values() for name in worker.models} - {*names})
        adapters = {*pool.catalogue.names(), *(name for worker in pool.workers.values() for name in worker.adapters)}
        names += sorted(name for name in adapters - {*names} if client.may_use(pool.name, name))
        state = {"state": "READY"} if pool.ready else {"state": "UNAVAILABLE", "reason": "no worker is ready"}
        return [pb.RepositoryIndexResponse.ModelIndex(name=name, version=VERSION, **state) for name in names]

    async def input_types(self, name: str, version: str) -> Mapping[str, tuple[str, Sequence[int]]]:
        return _INPUT_TYPES

    async def start(self, inference: Inference) -> Answers:
        request, reply, pool = inference.request, inference.reply, self._pool
        _check_version(request.model_name, request.model_version)
        for name in adapter_parameters(inference):
            raise invalid(f"the parameter {quote(name)} cannot choose an adapter; give it as the input 'lora_name'")
        inputs, sequences = Inputs(request), []
        names = _names_for_messages(inputs.names)
        async with Generator(self._client, inference.target, inference.caller, names) as generator:
            if inputs.schema == IDS:
                generator.need_ids("prompt")
            # Before anything else that waits, so that weights and a later request for their id keep their order.
            adapters = [await generator.adapter(row) for row in inputs.rows]
            for index, (row, adapter) in enumerate(zip(inputs.rows, adapters, strict=True)):
                streamed = row.get("stream", False)
                if streamed and reply.single:
                    generator.refuse("stream", f"asks for many responses, and {reply.route} gives one; use a stream")
                prompt = await read_prompt(row, generator, pool.plan.settings.add_special_tokens)
                sampling = generator.check(prompt, await read_sampling(row, inputs.schema, generator))
                count, by_beams = row.get("n", 1), sampling.beam_width > 1
                most = sampling.beam_width if by_beams else MOST_SEQUENCES // len(inputs.rows)
                if not 1 <= count <= most:
                    generator.refuse("n", f"must be from 1 to {most}, not {count}")
                count = 1 if by_beams else count
                await generator.add(prompt, sampling, count, streamed, adapter)
                sequences += [self._sequence(index, n, row, prompt, inputs.schema, by_beams) for n in range(count)]
            form = outputs.Outputs(request, inputs.schema, sequences, reply)
            return Answers(pool, generator.requests, reply.outbox, form, whole=reply.single)

    async def stop(self, inference: Inference, running: Running | None) -> None:
        request, reply = inference.request, inference.reply
        if not request.id:
            raise invalid("Trying to stop a request but request ID is not provided")
        if isinstance(running, Answers):
            running.stop()
        if request.model_name == "tensorrt_llm" and any(tensor.name == "text_input" for tensor in request.inputs):
            raise RequestError(Code.CANCELLED, "Request cancelled by client")  # the llmapi backend's way to say yes
        response = pb.ModelInferResponse(model_name=request.model_name, model_version=VERSION, id=request.id)
        reply.outbox.put(reply.encode(mark(response, "", final=True)))
        reply.end(None)

    def _sequence(
        self, index: int, n: int, row: Row, prompt: list[int], schema: str, by_beams: bool
    ) -> outputs.Sequence:
        settings, streamed = self._pool.plan.settings, row.get("stream", False)
        start = prompt if schema == IDS else row["prompt"]
        if streamed or row.get("exclude_input_in_output", settings.exclude_input_in_output):
            start = start[:0]
        accumulates = streamed and settings.accumulate_tokens and schema != IDS
        beams = row.get("n") if by_beams else None
        extras = frozenset(filter(row.get, outputs.EXTRAS))
        return outputs.Sequence(index, n, len(prompt), extras, start, beams, accumulates)


def _check_version(name: str, version: str) -> None:
    if version not in ("", VERSION):
        raise unknown_model(name, version)


def _names_for_messages(names: dict[str, str]) -> dict[str, str]:
    """Some of our fields come from inputs that have a field of their own."""
    defaults = {"bad_ids": "bad_words", "logit_bias": "embedding_bias_words", "logprobs": "return_cumulative_logprob"}
    return defaults | {"adapter": next((field for field in _ADAPTER_FIELDS if field in names), "model")} | names
