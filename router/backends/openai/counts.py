"""Gets a server to tell a stream's token ids or counts, whether or not its client asks."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec

from router.backends.openai.connection import Connection
from router.backends.openai.dialects import Offer
from router.backends.openai.transcript import Transcript
from router.backends.server import Lost
from router.core.passthrough import CHAT, COMPLETIONS
from router.model.token_ratio import TokenRatio

_GIVE_IDS = ("vllm", "trtllm-router")
_GIVE_USAGE = (*_GIVE_IDS, "sglang", "trtllm-serve")  # llama.cpp gives `timings` unasked
IDS_REFUSED = b'{"error":{"message":"\'return_token_ids\' cannot be honoured'  # by an older router
_TRIAL_IDS = [1, 2, 3]


class Counts:
    """What one server has shown that it can do, since that depends on its version."""

    def __init__(self, connection: Connection) -> None:
        self.gives_ids = True
        self.answers = TokenRatio()
        self._connection = connection
        self._chat_takes_ids = False
        self._trial: asyncio.Task[None] | None = None

    def forget(self) -> None:
        """The server has failed, and may come back as another version."""
        if self._trial:
            self._trial.cancel()
        self.gives_ids, self._chat_takes_ids, self._trial = True, False, None

    def ask(self, transcript: Transcript, offer: Offer) -> dict[str, Any]:
        """The fields to add to a request."""
        call, transcript.tokens_per_character = transcript.call, self.answers.value
        if transcript.resumable and self.gives_ids and offer.kind in _GIVE_IDS:
            if call.route == CHAT and not self._trial:
                self._trial = asyncio.create_task(self._try_chat(next(iter(offer.models), "")))
            transcript.takes_ids = lambda: call.route == COMPLETIONS or self._chat_takes_ids
            return {"return_token_ids": True}
        transcript.takes_ids = lambda: False
        options = call.fields.get("stream_options") or {}
        streamed = call.fields.get("stream") and call.route in (COMPLETIONS, CHAT)
        if streamed and offer.kind in _GIVE_USAGE and isinstance(options, dict) and not transcript.wants_usage:
            # Some servers would otherwise add counts to every event, which the client would see.
            return {"stream_options": options | {"include_usage": True, "continuous_usage_stats": False}}
        return {}

    async def _try_chat(self, model: str) -> None:
        """An older vLLM gives ids but ignores those in a chat request, so a paused chat could not go on."""
        body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        body |= {"return_token_ids": True, "kv_transfer_params": {"prompt_token_ids": _TRIAL_IDS}}
        with suppress(Lost, ValueError):
            status, answer = await self._connection.fetch(CHAT, body)
            echoed = msgspec.json.decode(answer, type=dict[str, Any]).get("prompt_token_ids")
            self._chat_takes_ids = echoed == _TRIAL_IDS
            if status == 429 or status >= 500:
                self._trial = None
