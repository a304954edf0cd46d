"""Runs jobs on a loaded LLM: a task follows each one, and `step` hands over what they have gathered."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from router.core.messages import Failure, Job, Limits, Report, Warm
from router.model.answer import Tokens
from router.sizing.linears import Linears, read_linears
from router.worker.engines.base import Fault
from router.worker.engines.trtllm import params
from router.worker.engines.trtllm.bad_words import BadWords, as_text
from router.worker.engines.trtllm.gate import Gate
from router.worker.engines.trtllm.library import free_kv_tokens
from router.worker.engines.trtllm.setup import CUDA_GRAPHS, PREFIX_CACHE, Setup

STATS_EVERY_S = 0.5
REVIVAL_S = 5.0  # silence for this long after an error means that the library's loop has ended
# How long an aborted job keeps its place at the gate. On PyTorch, one that was still waiting never answers.
TORCH_ABORT_S, BUILT_ABORT_S = 1.0, 10.0


class TrtllmEngine:
    def __init__(self, llm: Any, setup: Setup, limits: Limits) -> None:
        self.limits = limits
        self._llm = llm
        self._setup = setup
        self._gate = Gate(limits)
        self._tasks: set[asyncio.Task[None]] = set()
        self._jobs: dict[int, asyncio.Task[None]] = {}
        self._outputs: list[Tokens | Failure] = []
        self._news = asyncio.Event()
        self._responses = 0
        self._fatal: BaseException | None = None
        self._kv_used_tokens: int | None = None
        self._spawn(self._read_stats())

    def linears(self) -> Linears:
        return read_linears(self._setup.spec)

    def known_cause(self, fault: Fault) -> str | None:
        if fault == "cancelled prefill":
            return PREFIX_CACHE
        return CUDA_GRAPHS if self._setup.cuda_graphs else None

    def start(self, job: Job) -> None:
        if reason := params.conflict(job.sampling, self._setup):
            self._emit(Failure(job.id, reason, client_fault=True))
        else:
            self._jobs[job.id] = task = self._spawn(self._run(job))
            task.add_done_callback(lambda _: self._jobs.pop(job.id, None))

    def cancel(self, job_id: int) -> None:
        if task := self._jobs.pop(job_id, None):
            task.cancel()

    def warm(self, command: Warm) -> None:
        """Only a request loads an adapter. That takes a GPU slot, and on 1.2 memory that never comes back."""

    async def step(self) -> list[Tokens | Failure]:
        await self._news.wait()
        if self._fatal:
            raise self._fatal
        self._news.clear()
        outputs, self._outputs = self._outputs, []
        return outputs

    def report(self) -> Report:
        busy = any(not task.done() for task in self._jobs.values())
        return Report(kv_used_tokens=self._kv_used_tokens if busy else 0)  # an idle library's last record is stale

    def _spawn(self, work: Coroutine[None, None, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: "asyncio.Task[None]") -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._fatal = self._fatal or error
            self._news.set()

    def _emit(self, output: Tokens | Failure) -> None:
        if output.id != params.TRIAL_ID:
            self._outputs.append(output)
            self._news.set()

    async def _run(self, job: Job) -> None:
        from tensorrt_llm.llmapi import RequestError

        guide = job.sampling.guide
        checkable = self._setup.args["guided_decoding_backend"] == "xgrammar"
        if guide and checkable and (fault := await asyncio.to_thread(params.guide_fault, guide)):
            return self._emit(Failure(job.id, fault, client_fault=True))
        try:
            bad_texts = as_text(job, self._llm.tokenizer)
        except ValueError as error:
            return self._emit(Failure(job.id, str(error), client_fault=True))
        try:
            async with self._gate.enter(job):
                await self._generate(job, bad_texts)
        except (RequestError, ValueError) as error:  # anything else is the end of the library
            if job.id == params.TRIAL_ID:
                raise
            # An error in a forward pass fails the whole batch. If the library has died too, a retry must not come back.
            if in_library := isinstance(error, RequestError):
                await asyncio.shield(self._check_alive(error))
            self._emit(Failure(job.id, f"TensorRT-LLM: {error}", retry=in_library))
        return None

    async def _generate(self, job: Job, bad_texts: list[str] | None) -> None:
        """One request to the library, unless a bad word cuts it short."""
        bad_words, banned = BadWords(job), list[int]()
        while (made := await self._request(job, bad_words, banned, bad_texts)) is not None:
            job, banned = replace(job, generated=job.generated + made), bad_words.banned()

    async def _request(
        self, job: Job, bad_words: BadWords, banned: list[int], bad_texts: list[str] | None
    ) -> list[int] | None:
        """Returns the tokens that it made, if the answer is to go on from them."""
        from tensorrt_llm.llmapi import LoRARequest

        adapter, plain, made = job.adapter, job.sampling.beam_width == 1, list[int]()
        guide_end_id = self._llm.tokenizer.eos_token_id if job.sampling.guide else None
        result = self._llm.generate_async(
            job.prompt + job.generated,
            sampling_params=params.sampling_params(job, self._setup, guide_end_id, banned, bad_texts),
            lora_request=LoRARequest(str(adapter.id), adapter.id, adapter.folder) if adapter else None,
            streaming=True,
            cache_salt=job.cache_salt or None,
        )
        try:
            async for _ in result:
                self._responses += 1
                if not (plain or result.finished):
                    self._news.set()  # beams are replaced at every step, so until the last there is only progress
                    continue
                output = result.outputs[0]
                left = job.sampling.max_tokens - len(job.generated) - len(output.token_ids)
                short = plain and left > 0 and output.finish_reason == "length"
                if output.finish_reason in ("cancelled", "timeout") or (short and not banned):
                    self._emit(Failure(job.id, f"TensorRT-LLM cut the answer short ({output.finish_reason})"))
                    break
                tokens = params.new_tokens(job, result, len(made), guide_end_id)
                tokens.cached_tokens = None if made else params.cached_tokens(result, self._setup)
                dropped = tokens.ids[(kept := bad_words.accept(tokens.ids)) :]
                del tokens.ids[kept:]
                tokens.finished &= not (dropped or short)
                made += tokens.ids
                self._emit(tokens)
                if dropped or short:
                    await self._abort(result)
                    return made
        except asyncio.CancelledError:
            await self._abort(result)
            raise
        return None

    async def _abort(self, result: Any) -> None:
        if not result.finished:
            result.abort()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(result.aresult(), BUILT_ABORT_S if self._setup.built else TORCH_ABORT_S)

    def _check_alive(self, error: Exception) -> "asyncio.Task[None]":
        """An error in a forward pass looks like a request's own, but can leave a loop that answers nothing."""

        async def expect_response(before: int) -> None:
            await asyncio.sleep(REVIVAL_S)
            if self._responses == before:
                raise RuntimeError(f"TensorRT-LLM has answered nothing since this error: {error}")

        async def after_other_errors() -> None:
            await asyncio.sleep(2 * STATS_EVERY_S)  # what the library sent before it failed proves nothing
            self._spawn(expect_response(self._responses))
            await self._run(params.trial_job(self._setup))

        if params.TRIAL_ID not in self._jobs:
            self._jobs[params.TRIAL_ID] = task = self._spawn(after_other_errors())
            task.add_done_callback(lambda _: self._jobs.pop(params.TRIAL_ID))
        return self._jobs[params.TRIAL_ID]

    async def _read_stats(self) -> None:
        """They pile up until read, and every way to read them blocks."""
        while True:
            before = self._responses
            await asyncio.sleep(STATS_EVERY_S)
            if records := await asyncio.to_thread(self._llm.get_stats, timeout=0.05):
                if (free := free_kv_tokens(records)) is not None and (size := self.limits.kv_cache_tokens):
                    self._kv_used_tokens = max(0, size - free * self._setup.caches)
                prefilled = any((record.get("inflightBatchingStats") or {}).get("numCtxTokens") for record in records)
                if prefilled and self._responses == before:  # a long prompt's chunks are progress with no response
                    self._responses += 1
                    self._news.set()
