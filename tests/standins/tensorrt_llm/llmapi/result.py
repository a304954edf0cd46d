import asyncio
import queue
from dataclasses import dataclass, field
from typing import Any


class RequestError(RuntimeError):
    pass


def running_loop():
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: Any = None
    prompt_logprobs: Any = None
    finish_reason: str | None = None
    stop_reason: Any = None
    generation_logits: Any = None
    additional_context_outputs: Any = None
    additional_generation_outputs: Any = None
    disaggregated_params: Any = None
    request_perf_metrics: Any = None


class RequestOutput:
    """Iterating gives this same object, changed, once for each response."""

    def __init__(self, request_id, prompt_token_ids, n, abort):
        self.request_id, self.prompt_token_ids = request_id, prompt_token_ids
        self.outputs = [CompletionOutput(index) for index in range(n)]
        self.finished = False
        self.cached_tokens = 0
        self._abort, self._aborted = abort, False
        self._loop = running_loop()
        self._queue = asyncio.Queue() if self._loop else queue.Queue()

    def abort(self):
        self._aborted = True
        self._abort(self.request_id)

    def aborted(self):
        return self._aborted

    def _handle(self, response):
        if response.error:
            raise RequestError(response.error) if isinstance(response.error, str) else response.error
        self.finished, self.cached_tokens = response.finished, response.cached_tokens
        for output, (_, tokens, reason) in zip(self.outputs, response.beams, strict=False):
            output.token_ids[:], output.logprobs = tokens, response.logprobs
            output.request_perf_metrics = response.perf_metrics
            output.finish_reason = reason if self.finished else None

    def result(self, timeout=None):
        assert not self._loop, "this would block the event loop that brings its responses"
        while not self.finished:
            self._handle(self._queue.get())
        return self

    async def aresult(self):
        async for _ in self:
            pass
        return self

    def __await__(self):
        return self.aresult().__await__()

    def __aiter__(self):
        return self

    async def __anext__(self):
        assert self._loop, "The asyncio event loop was not present during initialization"
        if self.finished:
            raise StopAsyncIteration
        self._handle(await self._queue.get())
        return self


def deliver(results, responses):
    """One iteration's responses reach an event loop together."""
    by_loop = {}
    for response in responses:
        result = results.pop(response.id) if response.finished or response.error else results[response.id]
        by_loop.setdefault(result._loop, []).append((result._queue, response))

    def put(items):
        for waiting, response in items:
            waiting.put_nowait(response)

    for loop, items in by_loop.items():
        if loop is None:
            put(items)
        elif not loop.is_closed():
            loop.call_soon_threadsafe(put, items)
