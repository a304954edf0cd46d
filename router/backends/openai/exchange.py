"""One attempt on one OpenAI server: its answer, and what each kind of error leads to."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from router.backends.base import Attempt
from router.backends.openai.counts import Counts
from router.backends.openai.dialects import translate
from router.backends.openai.events import Relay, ServerError
from router.backends.openai.health import Health
from router.backends.openai.loader import Loader
from router.backends.openai.other_streams import OtherRelay
from router.backends.openai.resume import CannotContinue, Continuation
from router.backends.openai.transcript import Transcript
from router.backends.server import Exchange
from router.backends.watchdog import Phase
from router.core.errors import Lost, RequestError
from router.core.json import to_json
from router.core.passthrough import Head, end_to_end
from router.protocols.multipart import write_form
from router.protocols.openai_routes import OPENAI_STREAMS
from router.protocols.statuses import code_of
from router.transport.http_client import Connection, Unreachable
from router.transport.http_wire import Wire

_HEALTH_S = 2.0


class Server(NamedTuple):
    connection: Connection
    health: Health
    loader: Loader
    counts: Counts


class OpenAiExchange(Exchange):
    def __init__(self, attempt: Attempt, server: Server) -> None:
        super().__init__(attempt, server.health)
        self.phase = Phase.PREFILL if attempt.request.watched else Phase.UNSEEN
        self._server = server
        self._wire: Wire | None = None

    async def run(self) -> None:
        await self.relay(self.attempt, self.attempt.progress)

    async def relay(self, attempt: Attempt, transcript: Transcript) -> None:
        """Sends the transcript's call, and gives `attempt` the answer."""
        server = self._server
        *starts, last_start = transcript.starts()
        try:
            for start in starts:
                with suppress(CannotContinue):
                    return await self._ask(attempt, transcript, start)
            await self._ask(attempt, transcript, last_start)
        except Lost as lost:
            server.health.failed(str(lost), isinstance(lost, Unreachable))
            if lost.suspect:
                server.counts.forget()
            raise
        except ServerError as error:
            await self._blame(transcript, error)
            raise
        finally:
            self._hang_up()

    def cancel(self, lost: Lost | None = None) -> None:
        self._hang_up()
        super().cancel(lost)

    def _hang_up(self) -> None:
        """This is what stops the server's work."""
        if self._wire:
            self._wire.close()
            self._wire = None

    async def _ask(self, attempt: Attempt, transcript: Transcript, start: int) -> None:
        (connection, health, loader, counts), call, request = self._server, transcript.call, attempt.request
        adapter, offer = request.adapter, health.offer
        given = translate(call, adapter, request.caller, offer)
        headers = [*call.headers, ("x-request-id", request.caller.request_id)]
        to_load = adapter if adapter and adapter.weights and offer.kind == "vllm" else None
        del transcript.ids[transcript.sent_ids :]
        call.ending = None
        for again in (False, True):
            if to_load:
                await loader.load(to_load)
            fields = given | counts.ask(transcript, offer)
            if rest := Continuation(transcript, fields, start) if transcript.begun else None:
                fields = await rest.request(connection)
            self._hang_up()
            body = write_form(fields) if call.form else (to_json(fields) if call.unread is None else call.unread,)
            path = call.route + call.query
            wire = self._wire = await connection.send(call.method, path, headers, *body, once=not request.movable)
            if again or not to_load or wire.status != 404:
                break
            loader.forget(fields["model"])  # it has restarted, and lost the adapter
        kind = Relay if call.route in OPENAI_STREAMS else OtherRelay
        await self._answer(attempt, transcript, wire, kind(attempt, transcript, fields, rest))

    async def _answer(self, attempt: Attempt, transcript: Transcript, wire: Wire, relay: Relay) -> None:
        (connection, health, _, counts), call, status = self._server, transcript.call, wire.status
        health.answered(status)
        if status in (502, 503) or (status == 429 and attempt.move_on()):
            raise Lost(f"it answered {status}", suspect=status != 429)
        kind = wire.header("content-type").lower().partition(";")[0].strip()
        streamed, opaque = kind == "text/event-stream", False
        if isinstance(relay, OtherRelay) and not streamed and kind != "application/json":  # such as audio
            opaque = relay.opaque = True
            streamed, relay.rename = not wire.header("content-length"), None
        streamed &= status == 200
        if transcript.begun and not streamed:
            refusal = CannotContinue(f"the next server answered {status}")
            raise ServerError(refusal.code, refusal.message) if status in (500, 504) else refusal
        if not (transcript.begun or transcript.pinged):
            call.head = Head(status, end_to_end(wire.headers, "x-request-id"), streamed)
        if streamed:
            await self._stream(transcript, wire, relay)
        else:
            body = await wire.read()
            call.ending = relay.rename(body) if relay.rename else body
            if transcript.pinged:  # the client already has a stream's status and headers
                call.ending = b"data: %b\n\n" % call.ending.replace(b"\n", b" ")
        # After a stop string that the router found, the server is still at work.
        wire.close() if relay.rest and relay.rest.stopped else connection.release(wire)
        self._wire = None
        if not streamed:
            if status >= 300:
                failure = ServerError if status in (500, 504) else RequestError
                raise failure(code_of(status), f"the server answered {status}")
            if b'"finish_reason":"abort"' in body and not opaque:
                call.ending = None
                raise Lost("it aborted the request")
            if call.light:  # it is no sign of progress: a server whose engine hangs can still tokenise
                return
            health.progressed = True
            transcript.usage = relay.usage_of(body)
        if usage := transcript.usage:
            if usage.prompt_tokens:
                attempt.count_prompt(usage.prompt_tokens, usage.cached_tokens)
            if usage.completion_tokens:
                counts.answers.learn(transcript.characters, usage.completion_tokens)
                attempt.output(None, usage.completion_tokens - transcript.tokens)
        elif relay.hides_ids and transcript.extendable and transcript.events and not transcript.ids:
            counts.gives_ids = False

    async def _stream(self, transcript: Transcript, wire: Wire, relay: Relay) -> None:
        health, reader = self._server.health, transcript.call.reader

        def feed(data: bytes) -> bool:
            if relay.feed(data) and relay.flowing:
                health.progressed = True
                self.phase = Phase.DECODE
            return relay.done or reader.full

        while await wire.stream(feed) and not relay.done:
            self.phase = Phase.UNSEEN
            wire.hold(True)
            await reader.room()
            wire.hold(False)
            self.phase = Phase.DECODE
        if not relay.done:
            relay.end(clean=wire.ended)

    async def _blame(self, transcript: Transcript, error: ServerError) -> None:
        """A status cannot tell a dying server from a request that provokes errors, so other servers have a say."""
        overflowed = self._server.health.overflowed(transcript.call.ending or b"")
        if not transcript.can_resume():
            return
        if overflowed:
            # Its estimate may have been too low, so it next waits for half the cache. That is no count to learn from.
            request, half = self.attempt.request, (self._server.health.offer.max_seq_len or 0) // 2
            on_count, request.on_count = request.on_count, None
            self.attempt.count_prompt(max(half, request.prompt_tokens))
            request.on_count, transcript.call.ending = on_count, None
            raise Lost("its KV cache was full", suspect=False)
        try:
            status, _ = await asyncio.wait_for(self._server.connection.fetch("/health"), _HEALTH_S)
        except Lost:
            status = 503
        except TimeoutError:
            status = 200
        if status < 500 and (transcript.failed_once or not self.attempt.move_on()):
            return
        self._server.health.failed(error.message, status >= 500)
        transcript.failed_once |= status < 500
        transcript.call.ending = None
        raise Lost(error.message, suspect=status >= 500)
