"""Runs a Generate as a streamed completion of token ids, and turns its events into Deltas."""

from typing import NoReturn, cast

from router.backends.base import Attempt
from router.backends.openai.exchange import OpenAiExchange, Server
from router.backends.openai.transcript import Transcript
from router.backends.server import ServerBackend
from router.core.errors import Lost, RequestError, invalid
from router.core.messages import Delta, Finish, Logprob
from router.core.passthrough import COMPLETIONS, NO_READER, OpenAiCall
from router.core.request import Generate
from router.model.text_answer import TextAnswer
from router.protocols.completions import Choice, Unsupported, completion_fields, decode_event, error_in


class Completion(Transcript):
    """The progress of a Generate. Its call has no fields until a server is chosen, since each kind takes its own."""

    def __init__(self, body: Generate) -> None:
        headers = [(name, value) for name, value in body.headers if isinstance(value, str) and value.isprintable()]
        super().__init__(OpenAiCall(COMPLETIONS, {}, body.model, NO_READER, headers=headers, exact=bool(body.model)))
        self.call.check_adapter = body.check_adapter
        self.answer = TextAnswer(body.sampling)


class _Stopped(Exception):
    """The router has found a stop, and hangs up on the server."""


class GenerateExchange(OpenAiExchange):
    """It stands between the relay and the request, so the relay takes it for the Attempt."""

    def __init__(self, attempt: Attempt, backend: ServerBackend, server: Server) -> None:
        super().__init__(attempt, server)
        self.request, self.count_prompt, self.move_on = attempt.request, attempt.count_prompt, attempt.move_on
        self._backend, self._body = backend, cast(Generate, attempt.request.body)
        self._answer_so_far: TextAnswer = attempt.progress.answer
        self._last: Delta | None = None  # it waits for the server's final count

    async def run(self) -> None:
        await self._prepare(transcript := self.attempt.progress)
        try:
            await self.relay(cast(Attempt, self), transcript)
        except _Stopped:
            pass
        except RequestError as error:
            if said := error_in(transcript.call.ending or b"").get("message"):
                error.message += f": {said}"
            raise
        if not self._last:
            raise Lost("its stream ended before the answer did")
        self.attempt.output(self._last, len(self._last.tokens))

    def output(self, events: bytes | None, _: int) -> None:
        for line in (events or b"").splitlines():
            if line.startswith(b"data:") and not line.endswith(b"[DONE]"):
                event = decode_event(line[5:])
                self._add(event.choices[0] if event.choices else Choice(), event.tokens)

    async def _prepare(self, transcript: Transcript) -> None:
        body, sampling = self._body, self._body.sampling
        language, kind = await self._backend.language_model_for(body), self._server.health.offer.kind or ""
        for field in sampling.features(language.limits.refused):  # the API may have asked another kind of server
            self._refuse(field, language.limits.refused[field])
        try:
            own_end = sampling.end_ids == language.end_ids
            transcript.call.fields = completion_fields(kind, body.prompt.tolist(), sampling, own_end, body.needs_ids)
        except Unsupported as error:
            self._refuse(*error.args)
        if not transcript.begun:
            transcript.read_fields()

    def _add(self, choice: Choice, count: int | None) -> None:
        if choice.finish_reason not in (None, "stop", "length"):
            raise Lost(f"it ended the answer as {choice.finish_reason!r}")
        if choice.text and self._body.needs_ids and not choice.token_ids:
            self._refuse("prompt", "the server gives no token ids")
        if choice.text and self._body.sampling.logprobs is not None and not choice.logprobs:
            self._refuse("logprobs", "the server gives none in a stream")
        new = choice.token_ids or [] if self._body.needs_ids else count
        given = choice.logprobs
        logprobs = list(map(Logprob, given.tokens, given.token_logprobs, strict=False)) if given else None
        delta = self._answer_so_far.add(choice.text, new, logprobs, cast(Finish | None, choice.finish_reason))
        if self._last:
            self._last.tokens += delta.tokens
        elif delta.finish:
            self._last = delta
            if not choice.finish_reason:
                raise _Stopped
        elif delta.tokens or delta.text:
            self.attempt.output(delta, len(delta.tokens))

    def _refuse(self, field: str, why: str) -> NoReturn:
        raise invalid(f"'{self._body.names.get(field, field)}' cannot be honoured: {why}")
