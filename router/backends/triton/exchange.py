"""One attempt on one Triton server: its responses, and what each kind of error leads to."""

from contextlib import aclosing
from typing import cast

from tritonclient.grpc import service_pb2 as pb

from router.backends.base import Attempt
from router.backends.server import Exchange
from router.backends.triton.health import DEAD_STUB, Health
from router.backends.triton.lora import LoraCache
from router.backends.watchdog import Phase
from router.core.adapter import Adapter
from router.core.errors import Code, Lost, invalid
from router.core.passthrough import TritonCall
from router.core.request import SALT_HEADER
from router.model.token_ratio import CHARACTERS_PER_TOKEN
from router.protocols.triton import STATUS_HEADER, ServerError, error_in, is_final
from router.transport.grpc_channel import Channel

_NOT_CACHED = "not found in cache"
_CACHE_FULL = "Cache is full"
_TRIES_WHEN_IDLE = 4  # an adapter that does not fit a cache which nothing of ours is using probably never will
_NOT_ONE = (
    "generate expects model to produce exactly 1 response, "
    "use generate stream for model that generates various number of responses"
)
# What a server that is going away gives. A request can earn each of them too.
_DOUBTFUL = (Code.UNAVAILABLE, Code.NOT_FOUND, Code.CANCELLED, Code.UNKNOWN, Code.INTERNAL)


class TritonExchange(Exchange):
    def __init__(self, attempt: Attempt, channel: Channel, health: Health, lora: LoraCache) -> None:
        super().__init__(attempt, health)
        self._channel, self._health, self._lora = channel, health, lora
        self._answering = False  # a response has been passed on, so the call cannot be sent again

    async def run(self) -> None:
        call = cast(TritonCall, self.attempt.request.body)
        if self.attempt.progress and self.attempt.progress.ids:  # a stop has no progress
            call.rest = self.attempt.progress.rest()
        await self.relay(call)

    async def relay(self, call: TritonCall) -> None:
        self.model = call.model
        try:
            adapter = self.attempt.request.adapter
            await (self._send_with(call, adapter) if adapter else self._send(call))
        except ServerError as error:
            self.phase, call.sent = Phase.UNSEEN, False
            await self._blame(call, error)
            raise

    def deliver(self, message: pb.ModelStreamInferResponse, final: bool) -> None:
        request = self.attempt.request
        tokens = _count_tokens(message.infer_response, request.watched) if request.prompt_tokens else 0
        if request.watched:
            self.attempt.progress.note(message.infer_response)
        self.attempt.output(message, tokens)
        if final:
            self.end()

    async def _send(self, call: TritonCall, attached: Adapter | None = None) -> None:
        request, is_router = self.attempt.request, self._health.is_router
        data = call.rest or call.message
        data = await self._lora.attach(data, attached, call.batch) if attached else data
        own = {SALT_HEADER: request.caller.cache_scope} if is_router else {}
        if is_router or call.wants_status:  # only a status tells that a router is full or draining
            own[STATUS_HEADER] = "true"
        held, call.sent = None, True
        async with aclosing(self._channel.infer(data, call.headers, own, call.unary)) as messages:
            del data
            async for message in messages:
                if self.over:
                    continue  # read to the end, as leaving now would look like a cancellation
                final = is_final(message.infer_response)
                if message.error_message and (final or call.single):
                    raise error_in(message)
                self._health.progressed |= request.prompt_tokens > 0
                if call.single:
                    if held:
                        raise invalid(_NOT_ONE)
                    held = message
                    continue
                self._answering = True
                self.deliver(message, final)
                if call.reader and call.reader.full and not self.over:
                    self.phase = Phase.UNSEEN
                    await call.reader.room()
                self.phase = Phase.DECODE if request.watched else Phase.UNSEEN
        if call.single:
            if held is None:
                raise invalid(_NOT_ONE)
            self.deliver(held, final=True)

    async def _send_with(self, call: TritonCall, adapter: Adapter) -> None:
        cache = self._lora
        await cache.give_way()
        attach, idle_tries = adapter.weights is not None and not cache.note_use(adapter), 0
        while True:
            try:
                with cache.using(adapter):
                    await self._send(call, adapter if attach else None)
                return cache.ended(adapter)
            except ServerError as error:
                missing, full = _NOT_CACHED in error.message, _CACHE_FULL in error.message
                if self._answering or call.stopped or not (missing or full):
                    cache.ended(adapter)
                    raise
                call.sent = False
                if missing and adapter.weights and not attach:
                    attach = True
                    continue
                if self.attempt.move_on():
                    raise Lost(error.message, suspect=False) from None
                idle_tries = 0 if cache.in_use else idle_tries + 1
                if missing or idle_tries >= _TRIES_WHEN_IDLE:
                    raise
            await cache.wait_for_slot()

    async def _blame(self, call: TritonCall, error: ServerError) -> None:
        """Raises Lost if the server is at fault, or if another may do what it would not."""
        health = self._health
        if DEAD_STUB.fullmatch(error.message) and not health.is_router:
            health.model_failed(call.model, error.message)
            raise Lost(error.message)
        from_model = error.response is not None and error.code is Code.INTERNAL
        if error.code in _DOUBTFUL and not from_model and (fault := await health.fault()):
            # Only a request that was there when the connection broke can have been the cause.
            broke = error.code is fault.code is Code.UNAVAILABLE and "failed to connect" not in error.message
            raise Lost(error.message, suspect=broke)
        elsewhere = error.code in (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED) or (
            error.code is Code.NOT_FOUND and await health.lacks(call.model, call.version)
        )
        if elsewhere and self.attempt.move_on():
            raise Lost(error.message, suspect=False)


def _count_tokens(response: pb.ModelInferResponse, streamed: bool) -> int:
    for index, tensor in enumerate(response.outputs):
        if tensor.name == "output_ids" and tensor.shape:
            return int(tensor.shape[-1])
        if tensor.name == "text_output" and index < len(response.raw_output_contents):
            return 1 if streamed else len(response.raw_output_contents[index]) // CHARACTERS_PER_TOKEN
    return 0
