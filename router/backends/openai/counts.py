"""Gets a server to tell a stream's token ids or counts, whether or not its client asks."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec

from router.backends.openai.dialects import Offer
from router.backends.openai.transcript import Transcript
from router.core.errors import Lost
from router.core.passthrough import CHAT, COMPLETIONS
from router.model.token_ratio import TokenRatio
from router.transport.http_client import Connection

_GIVE_USAGE = ("vllm", "trtllm-router", "sglang", "trtllm-serve")  # llama.cpp gives `timings` unasked
_DETOKENIZE = "/detokenize"
_TRIAL_IDS = [1, 2, 3]
_TRIALS: dict[str, dict[str, Any]] = {
    CHAT: {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1, "return_token_ids": True}
    | {"kv_transfer_params": {"prompt_token_ids": _TRIAL_IDS}},
    _DETOKENIZE: {"tokens": _TRIAL_IDS},
}


class Counts:
    """What one server has shown that it can do, since that depends on its version."""

    def __init__(self, connection: Connection) -> None:
        self.gives_ids = True
        self.answers = TokenRatio()
        self._connection = connection
        self._proven: set[str] = set()  # the routes that are known to take token ids
        self._trials: dict[str, asyncio.Task[None]] = {}

    def forget(self) -> None:
        """The server has failed, and may come back as another version."""
        while self._trials:
            self._trials.popitem()[1].cancel()
        self.gives_ids, self._proven = True, set()

    def ask(self, transcript: Transcript, offer: Offer) -> dict[str, Any]:
        """The fields to add to a request."""
        call, transcript.tokens_per_character = transcript.call, self.answers.value
        if transcript.resumable and self.gives_ids and offer.gives_ids:
            needed = _TRIALS.keys() & {call.route, _DETOKENIZE if transcript.stops else ""}
            for route in needed - self._trials.keys():
                self._trials[route] = asyncio.create_task(self._try(route, next(iter(offer.models), "")))
            transcript.takes_ids = lambda: needed <= self._proven
            return {"return_token_ids": True}
        transcript.takes_ids = lambda: False
        added: dict[str, Any] = {}
        # SGLang gives ids only in a completion, and its repetition penalty passes over the prompt.
        if transcript.resumable and offer.kind == "sglang" and call.route == COMPLETIONS:
            added["return_token_ids"] = transcript.parsed = True  # its text can stop short of a token's end
            transcript.extendable &= "repetition_penalty" not in call.fields
        options = call.fields.get("stream_options") or {}
        streamed = call.fields.get("stream") and call.route in (COMPLETIONS, CHAT)
        if streamed and offer.kind in _GIVE_USAGE and isinstance(options, dict) and not transcript.wants_usage:
            # Some servers would otherwise add counts to every event, which the client would see.
            added["stream_options"] = options | {"include_usage": True, "continuous_usage_stats": False}
        return added

    async def _try(self, route: str, model: str) -> None:
        """An older vLLM gives ids but ignores those in a chat request, and a proxy may not pass /detokenize."""
        with suppress(Lost, ValueError):
            status, answer = await self._connection.fetch(route, {"model": model} | _TRIALS[route])
            if status == 429 or status >= 500:
                del self._trials[route]
            fields = msgspec.json.decode(answer, type=dict[str, Any])
            if status == 200 and (fields.get("prompt_token_ids") == _TRIAL_IDS or route == _DETOKENIZE):
                self._proven.add(route)
