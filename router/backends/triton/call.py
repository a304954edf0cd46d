"""One attempt on one server: its responses, and what each kind of error leads to."""

from contextlib import aclosing
from typing import TYPE_CHECKING, cast

from tritonclient.grpc import service_pb2 as pb

from router.adapters.adapter import Adapter
from router.backends.base import Attempt
from router.backends.triton.body import STATUS_HEADER, Forward, ServerError, error_in, is_final
from router.backends.triton.health import DEAD_STUB
from router.errors import Code, RequestError, invalid
from router.request import SALT_HEADER
from router.scheduling.prefixes import CHARACTERS_PER_TOKEN

if TYPE_CHECKING:
    from router.backends.triton.backend import TritonBackend

_NOT_CACHED = "not found in cache"
_CACHE_FULL = "Cache is full"
_TRIES_WHEN_IDLE = 4  # an adapter that does not fit a cache which nothing of ours is using probably never will
_NOT_ONE = (
    "generate expects model to produce exactly 1 response, "
    "use generate stream for model that generates various number of responses"
)
# What a server that is going away gives. A request can earn each of them too.
_DOUBTFUL = (Code.UNAVAILABLE, Code.NOT_FOUND, Code.CANCELLED, Code.UNKNOWN, Code.INTERNAL)


class Call:
    def __init__(self, backend: "TritonBackend", attempt: Attempt) -> None:
        self.attempt = attempt
        self.body = cast(Forward, attempt.request.body)
        self.producing = False  # a stream of tokens has begun, and we are waiting for more
        self.over = False
        self._backend = backend

    async def run(self) -> None:
        try:
            if adapter := self.attempt.request.adapter:
                await self._send_with(adapter)
            else:
                await self._send()
        except ServerError as error:
            self.producing = False
            await self._failed(error)
        except RequestError as error:
            self.finish(error)

    def finish(self, error: RequestError | None = None) -> None:
        if self._backend.forget(self):
            self.attempt.finish(error)

    def lose(self, reason: str, suspect: bool) -> None:
        if self._backend.forget(self):
            self.attempt.lost(reason, suspect)

    async def _send(self, attached: Adapter | None = None) -> None:
        backend, body, attempt = self._backend, self.body, self.attempt
        request = await backend.lora.attach(body.message, attached, body.batch) if attached else body.message
        metadata = body.metadata
        if backend.health.is_router:  # only a status tells that it is full or draining
            metadata = [*(entry for entry in metadata if entry[0] != STATUS_HEADER), (STATUS_HEADER, "true")]
            metadata.append((SALT_HEADER, attempt.request.caller.cache_scope))
        is_llm, watched, held = attempt.request.prompt_tokens > 0, attempt.request.watched, None
        body.sent = True
        async with aclosing(backend.channel.infer(request, metadata, body.unary)) as messages:
            del request
            async for message in messages:
                if self.over:
                    continue  # read to the end, as leaving now would look like a cancellation
                final = is_final(message.infer_response)
                if message.error_message and (final or body.single):
                    raise error_in(message)
                tokens = _count_tokens(message.infer_response, watched) if is_llm else 0
                if is_llm:
                    backend.stalled_s = 0.0
                if body.single:
                    if held:
                        raise invalid(_NOT_ONE)
                    held = message
                    attempt.output(None, tokens)
                    continue
                body.delivered = True
                attempt.output(message, tokens)
                if final:
                    self.finish()
                elif body.reader.full:
                    self.producing = False
                    await body.reader.room()
                self.producing = watched
        if body.single and not self.over:
            if held is None:
                raise invalid(_NOT_ONE)
            attempt.output(held, 0)
        self.finish()

    async def _send_with(self, adapter: Adapter) -> None:
        cache, body = self._backend.lora, self.body
        await cache.give_way()
        attach, idle_tries = adapter.weights is not None and not cache.note_use(adapter), 0
        while True:
            try:
                with cache.using(adapter):
                    await self._send(adapter if attach else None)
                return cache.ended(adapter)
            except ServerError as error:
                missing, full = _NOT_CACHED in error.message, _CACHE_FULL in error.message
                if body.delivered or body.stopped or not (missing or full):
                    cache.ended(adapter)
                    raise
                body.sent = False
                if missing and adapter.weights and not attach:
                    attach = True
                    continue
                if self._move(error):
                    return
                idle_tries = 0 if cache.in_use else idle_tries + 1
                if missing or idle_tries >= _TRIES_WHEN_IDLE:
                    raise
            await cache.wait_for_slot()

    async def _failed(self, error: ServerError) -> None:
        health, body = self._backend.health, self.body
        if DEAD_STUB.fullmatch(error.message) and not health.is_router:
            health.model_failed(body.model, error.message, certain=False)
            return self.lose(error.message, suspect=True)
        from_model = error.response is not None and error.code is Code.INTERNAL
        if error.code in _DOUBTFUL and not from_model and (fault := await health.fault()):
            # Only a request that was there when the connection broke can have been the cause.
            broke = error.code is fault.code is Code.UNAVAILABLE and "failed to connect" not in error.message
            return self.lose(error.message, suspect=broke)
        elsewhere = error.code in (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED) or (
            error.code is Code.NOT_FOUND and await health.lacks(body.model, body.version)
        )
        if not (elsewhere and self._move(error)):
            self.finish(error)

    def _move(self, error: ServerError) -> bool:
        """The server is well, but another may do what it would not."""
        if moved := self.body.movable and not self.body.delivered and self.body.move_on():
            self.lose(error.message, suspect=False)
        return moved


def _count_tokens(response: pb.ModelInferResponse, streamed: bool) -> int:
    for index, tensor in enumerate(response.outputs):
        if tensor.name == "output_ids" and tensor.shape:
            return int(tensor.shape[-1])
        if tensor.name == "text_output" and index < len(response.raw_output_contents):
            return 1 if streamed else len(response.raw_output_contents[index]) // CHARACTERS_PER_TOKEN
    return 0
