"""One server that speaks OpenAI's protocol."""

import asyncio
import logging
from dataclasses import dataclass
from typing import Any, cast

from aiohttp import ClientResponse

from router.adapters.catalogue import Catalogue
from router.backends.base import Attempt, Watcher
from router.backends.openai.call import Call, Head, Lost, Unable
from router.backends.openai.connection import NETWORK_ERRORS, Connection, Unreachable, end_to_end, read_all
from router.backends.openai.dialects import translate
from router.backends.openai.events import Relay, Rewrite, renaming, usage_of
from router.backends.openai.health import Health, Phase
from router.backends.openai.loader import Loader
from router.backends.openai.resume import Continuation, cannot_continue
from router.config.schema import Model
from router.errors import Code, RequestError

log = logging.getLogger(__name__)

_LINGER_S = 1.0
_CODES = {  # for the counts and the log; the client gets the server's own answer
    401: Code.UNAUTHENTICATED,
    403: Code.PERMISSION_DENIED,
    404: Code.NOT_FOUND,
    429: Code.RESOURCE_EXHAUSTED,
}


@dataclass(slots=True)
class _Exchange:
    attempt: Attempt
    call: Call
    phase: Phase
    task: "asyncio.Task[None] | None" = None


class OpenAiBackend:
    def __init__(self, address: str, watcher: Watcher, settings: Model, catalogue: Catalogue) -> None:
        self._connection = Connection(address, settings.api_key)
        self._exchanges: dict[int, _Exchange] = {}
        self._loader = Loader(self._connection)
        self._health = Health(self._connection, watcher, settings, self._loader, self._phases)

    async def run(self) -> None:
        try:
            await self._health.run()
        finally:
            await self._connection.close()

    def start(self, attempt: Attempt) -> None:
        request = attempt.request
        exchange = _Exchange(attempt, cast(Call, request.body), Phase.PREFILL if request.watched else Phase.UNSEEN)
        self._exchanges[attempt.id] = exchange
        exchange.task = asyncio.create_task(self._serve(exchange))

    def cancel(self, attempt: Attempt) -> None:
        """Closing its connection is what stops the work."""
        if (exchange := self._exchanges.pop(attempt.id, None)) and exchange.task:
            exchange.task.cancel()

    def _phases(self) -> list[Phase]:
        return [exchange.phase for exchange in self._exchanges.values()]

    async def _serve(self, exchange: _Exchange) -> None:
        attempt = exchange.attempt
        outcome: Lost | RequestError | None = None
        try:
            await self._exchange(exchange)
        except Lost as lost:
            outcome = lost
            self._health.failed(str(lost), isinstance(lost, Unreachable))
        except Unable as unable:
            outcome = Lost(unable.message, suspect=False) if exchange.call.move_on() else unable
        except RequestError as error:
            outcome = error
        except Exception:  # its lease must end, whatever happened
            log.exception("a request could not be relayed")
            outcome = RequestError(Code.INTERNAL, "the router could not relay the request; its log says why")
        exchange.task = None
        if self._exchanges.pop(attempt.id, None):
            attempt.lost(str(outcome), outcome.suspect) if isinstance(outcome, Lost) else attempt.finish(outcome)

    async def _exchange(self, exchange: _Exchange) -> None:
        attempt, call = exchange.attempt, exchange.call
        adapter, offer = attempt.request.adapter, self._health.offer
        fields = translate(call, adapter, attempt.request.caller, offer)
        to_load = adapter if adapter and adapter.weights and offer.kind == "vllm" else None
        rewrite, made_before = renaming(fields["model"], call.model), 0
        if call.transcript.begun:
            if to_load:
                self._loader.forget(fields["model"])  # it may have restarted
                await self._loader.load(to_load)
            continuation = Continuation(call, fields)
            await continuation.count(self._connection)
            fields, rewrite, made_before = continuation.fields, continuation.rewrite, continuation.made
            if fields["max_tokens"] <= 0:
                return attempt.output(rewrite(continuation.last_events()), 0)
        for again in (False, True):
            if to_load:
                await self._loader.load(to_load)
            async with await self._send(exchange, fields) as response:
                if response.status != 404 or not to_load or again:
                    return await self._answer(exchange, response, rewrite, made_before)
            self._loader.forget(fields["model"])  # it has restarted, and lost the adapter

    async def _send(self, exchange: _Exchange, fields: dict[str, Any]) -> ClientResponse:
        call = exchange.call
        headers = [*call.headers, ("x-request-id", exchange.attempt.request.caller.request_id)]
        return await self._connection.send(call.route + call.query, fields, headers)

    async def _answer(
        self, exchange: _Exchange, response: ClientResponse, rewrite: Rewrite | None, made_before: int
    ) -> None:
        attempt, call, status = exchange.attempt, exchange.call, response.status
        transcript = call.transcript
        self._health.answered(status)
        if status in (502, 503) or (status == 429 and call.move_on()):
            raise Lost(f"it answered {status}", suspect=status != 429)
        streamed = status == 200 and response.content_type == "text/event-stream"
        if not transcript.begun:
            call.head = Head(status, end_to_end(response.headers), streamed)
        elif not streamed:
            raise cannot_continue(f"answered {status}")
        if streamed:
            await self._relay(exchange, response, Relay(attempt, call, rewrite))
        else:
            body = await read_all(response)
            call.ending = rewrite(body) if rewrite else body
            if status >= 300:
                code = _CODES.get(status, Code.INVALID_ARGUMENT if status < 500 else Code.INTERNAL)
                raise RequestError(code, f"the server answered {status}")
            self._health.progressed = True
            transcript.usage = usage_of(body)
        if transcript.usage and transcript.usage.completion_tokens:
            attempt.output(None, made_before + transcript.usage.completion_tokens - transcript.tokens)
        # Before the linger, or a client that hangs up at [DONE] would count as having cancelled.
        del self._exchanges[attempt.id]
        attempt.finish()
        if response.connection:
            await _linger(response)

    async def _relay(self, exchange: _Exchange, response: ClientResponse, relay: Relay) -> None:
        health, reader, read = self._health, exchange.call.reader, response.content.readany
        while not relay.done:
            try:
                data = await read()
            except NETWORK_ERRORS:
                return relay.end(clean=False)
            if not data:
                return relay.end(clean=True)
            if relay.feed(data) and relay.flowing:
                health.progressed = True
                exchange.phase = Phase.DECODE
            if reader.full:
                exchange.phase = Phase.UNSEEN
                await reader.room()
                exchange.phase = Phase.DECODE


async def _linger(response: ClientResponse) -> None:
    """The end of the body follows [DONE] at once, and only then can the connection be used again."""
    timer = asyncio.get_running_loop().call_later(_LINGER_S, response.close)
    try:
        await response.content.readany()
    except NETWORK_ERRORS:
        pass
    finally:
        timer.cancel()
