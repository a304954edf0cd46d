"""One server that speaks OpenAI's protocol."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

from router.adapters.adapter import Adapter
from router.adapters.catalogue import Catalogue
from router.backends.base import Attempt, Watcher
from router.backends.openai.call import Call, Head, Lost, ServerError, Unable
from router.backends.openai.connection import Connection, Unreachable, end_to_end
from router.backends.openai.counts import IDS_REFUSED, Counts
from router.backends.openai.dialects import translate
from router.backends.openai.events import Relay, usage_of
from router.backends.openai.health import Health, Phase
from router.backends.openai.loader import Loader
from router.backends.openai.resume import CannotContinue, Continuation
from router.backends.openai.wire import Wire
from router.config.schema import Model
from router.errors import Code, RequestError

log = logging.getLogger(__name__)

_HEALTH_S = 2.0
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
    wire: Wire | None = None

    def hang_up(self) -> None:
        """This is what stops the server's work."""
        if self.wire:
            self.wire.close()
            self.wire = None


class OpenAiBackend:
    def __init__(self, address: str, watcher: Watcher, settings: Model, catalogue: Catalogue) -> None:
        self._connection = Connection(address, settings.api_key)
        self._exchanges: dict[int, _Exchange] = {}
        self._loader = Loader(self._connection)
        self._counts = Counts(self._connection)
        self._health = Health(self._connection, watcher, settings, self._loader, self._phases)

    async def run(self) -> None:
        try:
            await self._health.run()
        finally:
            self._counts.forget()
            self._connection.close()

    def start(self, attempt: Attempt) -> None:
        request = attempt.request
        exchange = _Exchange(attempt, cast(Call, request.body), Phase.PREFILL if request.watched else Phase.UNSEEN)
        self._exchanges[attempt.id] = exchange
        exchange.task = asyncio.create_task(self._serve(exchange))

    def cancel(self, attempt: Attempt) -> None:
        if (exchange := self._exchanges.pop(attempt.id, None)) and exchange.task:
            exchange.hang_up()
            exchange.task.cancel()

    async def try_adapter(self, adapter: Adapter) -> bool:
        if self._health.offer.kind == "vllm" and adapter.is_peft:
            with suppress(Lost):
                await self._loader.load(adapter)
                return True
        return False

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
            if lost.suspect:
                self._counts.forget()
        except ServerError as error:
            outcome = await self._blame(exchange.call, error)
        except Unable as unable:
            outcome = Lost(unable.message, suspect=False) if exchange.call.move_on() else unable
        except RequestError as error:
            outcome = error
        except Exception:  # its lease must end, whatever happened
            log.exception("a request could not be relayed")
            outcome = RequestError(Code.INTERNAL, "the router could not relay the request; its log says why")
        finally:
            exchange.hang_up()
        exchange.task = None
        if self._exchanges.pop(attempt.id, None):
            attempt.lost(str(outcome), outcome.suspect) if isinstance(outcome, Lost) else attempt.finish(outcome)

    async def _exchange(self, exchange: _Exchange) -> None:
        attempt, call = exchange.attempt, exchange.call
        adapter, offer, transcript = attempt.request.adapter, self._health.offer, call.transcript
        given = translate(call, adapter, attempt.request.caller, offer)
        to_load = adapter if adapter and adapter.weights and offer.kind == "vllm" else None
        del transcript.ids[transcript.sent_ids :]
        for again in (False, True):
            call.ending = None
            if to_load:
                await self._loader.load(to_load)
            fields = given | self._counts.ask(call, offer)
            if rest := Continuation(call, fields) if transcript.begun else None:
                fields = await rest.request(self._connection)
            wire = await self._send(exchange, fields)
            if wire.status == 404 and to_load and not again:
                self._loader.forget(fields["model"])  # it has restarted, and lost the adapter
                continue
            try:
                return await self._answer(exchange, wire, Relay(attempt, call, fields, rest))
            except RequestError:
                if again or not (call.ending or b"").startswith(IDS_REFUSED):
                    raise
                self._counts.gives_ids = False

    async def _blame(self, call: Call, error: ServerError) -> Lost | RequestError:
        """A status cannot tell a dying server from a request that provokes errors, so other servers have a say."""
        if call.transcript.begun and not call.transcript.can_resume():
            return error
        try:
            status, _ = await asyncio.wait_for(self._connection.fetch("/health"), _HEALTH_S)
        except Lost:
            status = 503
        except asyncio.TimeoutError:
            status = 200
        if status < 500 and (call.failed_once or not call.move_on()):
            return error
        self._health.failed(error.message, status >= 500)
        call.failed_once, call.ending = call.failed_once or status < 500, None
        return Lost(error.message, suspect=status >= 500)

    async def _send(self, exchange: _Exchange, fields: dict[str, Any]) -> Wire:
        exchange.hang_up()
        call = exchange.call
        headers = [*call.headers, ("x-request-id", exchange.attempt.request.caller.request_id)]
        exchange.wire = await self._connection.send(call.route + call.query, fields, headers)
        return exchange.wire

    async def _answer(self, exchange: _Exchange, wire: Wire, relay: Relay) -> None:
        call, status = exchange.call, wire.status
        transcript = call.transcript
        self._health.answered(status)
        if status in (502, 503) or (status == 429 and call.move_on()):
            raise Lost(f"it answered {status}", suspect=status != 429)
        streamed = status == 200 and wire.header("content-type").lower().startswith("text/event-stream")
        if not transcript.begun:
            call.head = Head(status, end_to_end(wire.headers), streamed)
        elif not streamed:
            refusal = CannotContinue(f"the next server answered {status}")
            raise ServerError(refusal.code, refusal.message) if status in (500, 504) else refusal
        if streamed:
            await self._relay(exchange, wire, relay)
        else:
            body = await wire.read()
            call.ending = relay.rename(body) if relay.rename else body
        # After a stop string that the router found, the server is still at work.
        wire.close() if relay.stopped else self._connection.release(wire)
        exchange.wire = None
        if not streamed:
            if status >= 300:
                code = _CODES.get(status, Code.INVALID_ARGUMENT if status < 500 else Code.INTERNAL)
                raise (ServerError if status in (500, 504) else RequestError)(code, f"the server answered {status}")
            if b'"finish_reason":"abort"' in body:
                call.ending = None
                raise Lost("it aborted the request")
            self._health.progressed = True
            transcript.usage = usage_of(body)
        if usage := transcript.usage:
            if usage.prompt_tokens:
                exchange.attempt.count_prompt(usage.prompt_tokens)
            if usage.completion_tokens:
                exchange.attempt.output(None, usage.completion_tokens - transcript.tokens)
        elif relay.hides_ids and transcript.events and not transcript.ids:
            self._counts.gives_ids = False

    async def _relay(self, exchange: _Exchange, wire: Wire, relay: Relay) -> None:
        health, reader = self._health, exchange.call.reader

        def feed(data: bytes) -> bool:
            if relay.feed(data) and relay.flowing:
                health.progressed = True
                exchange.phase = Phase.DECODE
            return relay.done or reader.full

        while await wire.stream(feed) and not relay.done:
            exchange.phase = Phase.UNSEEN
            wire.hold(True)
            await reader.room()
            wire.hold(False)
            exchange.phase = Phase.DECODE
        if not relay.done:
            relay.end(clean=wire.ended)
