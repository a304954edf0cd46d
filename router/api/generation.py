"""Checks what a client asks a model to generate, and makes the Requests for it. Every API comes through here."""

import asyncio
import dataclasses
import math
from array import array
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from msgspec.structs import replace

from router.api.access import REQUEST_ID_HEADER, Client
from router.api.admit import Size, admit, choose_adapter
from router.core.adapter import Adapter
from router.core.errors import invalid, quote
from router.core.messages import Sampling
from router.core.request import Caller, Generate, Request
from router.dispatch.service import Target
from router.scheduling.slices import SLICE_TOKENS

MOST_WORDS = 1024  # stop words, or bad words
MOST_WORD_LENGTH = 1024
_MOST_ENTRIES = 1 << 19  # characters and tokens in the word lists and biases of all of a call's answers
_WORD_ENTRIES, _ENTRY_BYTES = 32, 40
_MOST_CHARACTERS_PER_TOKEN = 32  # no real prompt comes near, so a longer one is refused without tokenising it

_RANGES = {
    "max_tokens": (1, math.inf),
    "min_tokens": (0, math.inf),
    "temperature": (0, 1e6),
    "top_k": (0, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "seed": (0, 2**64 - 1),
    "repetition_penalty": (1e-6, 1e6),
    "presence_penalty": (-1e6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
    "length_penalty": (-1e6, 1e6),
    "beam_width": (1, math.inf),
}


class Generator:
    """Used with `async with`, which keeps the files of its adapters until its requests have been submitted.

    `names` gives the client's own name for `prompt`, `n` and each field of Sampling, for messages.
    """

    def __init__(self, client: Client, target: Target, caller: Caller, names: Mapping[str, str]) -> None:
        self.requests: list[Request] = []
        self._client, self._target, self._pool, self._caller = client, target, target.pool, caller
        self._names = names
        self._needs_ids = False
        self._entries_left = _MOST_ENTRIES
        self._held: list[Adapter] = []

    async def __aenter__(self) -> Generator:
        self.language = await self._pool.language_model(self._target.model)
        self.limits, self.end_ids = self.language.limits, self.language.end_ids
        return self

    async def __aexit__(self, *_: object) -> None:
        for adapter in self._held:
            self._pool.catalogue.release(adapter)

    def refuse(self, field: str, problem: str) -> NoReturn:
        raise invalid(f"'{self._names.get(field, field)}' {problem}")

    def need_ids(self, field: str) -> None:
        self._needs_ids = True
        if not self.language.gives_ids:
            self.refuse(field, "needs the answer's token ids, which this model's servers do not give")

    async def adapter(self, given: Mapping[str, Any]) -> Adapter | None:
        if self._target.adapter or given.get("lora_name") or given.get("lora_task_id") is not None:
            limits = [worker.limits for worker in self._pool.workers.values() if worker.limits]
            # An engine that has switched its adapters off says why when it is asked for one.
            if limits and not any(each.gpu_slots or each.refused_parts for each in limits):
                self.refuse("adapter", f"cannot be honoured: model {self._pool.name!r} is served without adapters")
        adapter = await choose_adapter(self._client, self._target, given)
        if adapter and adapter.weights:
            self._pool.catalogue.hold(adapter)
            self._held.append(adapter)
        return adapter

    async def tokenize(self, prompt: str, add_special_tokens: bool = True) -> list[int]:
        if len(prompt) > _MOST_CHARACTERS_PER_TOKEN * (most := self.limits.max_prompt_tokens):
            self.refuse("prompt", f"has {len(prompt)} characters, which is too long for the limit of {most} tokens")
        return await self.language.encode(prompt, add_special_tokens)

    async def word_ids(self, field: str, words: list[str]) -> list[list[int]]:
        """A word has other tokens after a space, so both forms are given."""
        forms = [form for word in self.words(field, words) for form in dict.fromkeys((word, " " + word.lstrip(" ")))]
        return [ids for ids in await self.tokenize_each(forms) if ids]

    async def tokenize_each(self, words: list[str]) -> list[list[int]]:
        found = []
        for word in words:
            found.append(await self.language.encode(word, False))
            if len(found) % 8 == 0:
                await asyncio.sleep(0)  # other clients' turn
        return found

    def words(self, field: str, words: list[str]) -> list[str]:
        """Triton's clients send an empty word to mean none."""
        if len(words) > MOST_WORDS or any(len(word) > MOST_WORD_LENGTH for word in words):
            self.refuse(field, f"is over the limit of {MOST_WORDS} words of {MOST_WORD_LENGTH} characters")
        self._spend(field, sum(_WORD_ENTRIES + len(word) for word in words))
        return [word for word in words if word]

    def check(self, prompt: list[int], sampling: Sampling) -> Sampling:
        """Return it with whatever has no effect taken out, so that engines agree and refuse only what matters."""
        for field, (least, most) in _RANGES.items():
            if (value := getattr(sampling, field)) is not None and not least <= value <= most:
                allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
                self.refuse(field, f"must be {allowed}, not {quote(value)}")
        if sampling.temperature == 0 or sampling.top_k == 1 or sampling.top_p == 0:
            sampling = replace(sampling, temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, seed=None)
        if sampling.beam_width == 1:
            sampling = replace(sampling, length_penalty=None, early_stopping=None)
        elif sampling.temperature:
            self.refuse("beam_width", "cannot be used with sampling; leave out temperature, top_k and top_p")
        self._check_lengths(prompt, sampling)
        self._check_tokens(prompt, sampling)
        self._check_features(sampling)
        return sampling

    async def add(self, prompt: list[int], sampling: Sampling, n: int, streamed: bool, adapter: Adapter | None) -> None:
        """A request for each of `n` answers, from a checked prompt and sampling."""
        if self.requests:
            await asyncio.sleep(0)  # a large batch takes turns with other clients
        limits, pool, tokens = self.limits, self._pool, array("I", prompt)
        restarts = sampling.beam_width > 1 or sampling.guide or sampling.features(limits.restart_only)
        resumable_tokens = 0 if restarts else limits.max_prompt_tokens - len(prompt)
        resumable_tokens = resumable_tokens if self.language.gives_ids else -1
        body = Generate(tokens, sampling, streamed, resumable_tokens, self._target.model, self.language.fingerprint)
        entries = 0
        for field in ("stop", "stop_ids", "bad_ids"):
            if words := getattr(sampling, field):
                entries += self._spend(field, n * sum(map(len, words)))
        entries += self._spend("logit_bias", n * len(sampling.logit_bias))
        width = sampling.beam_width
        watched = width == 1 and self.language.streams
        size = Size([tokens], sampling.max_tokens, sequences=width, watched=watched, cached=limits.prefix_cache)
        size.size_bytes = tokens.itemsize * len(tokens) + _ENTRY_BYTES * entries // n
        request = admit(self._target, self._caller, body, adapter, size)
        if not pool.encoder:
            body.headers = self._client.passed_headers(REQUEST_ID_HEADER)
            body.needs_ids, body.names = self._needs_ids, self._names
            body.check_adapter = partial(self._client.check, pool.name)
        # Our workers cut all of an answer into slices, and Triton's backend as much of it as can be resumed.
        least = sampling.max_tokens - 1 if pool.encoder else SLICE_TOKENS if pool.plan.engine == "triton" else math.inf
        # An answer may have to wait between slices, which a `pause_s` of 0 forbids.
        if resumable_tokens >= least and pool.config.latency_targets.pause_s > 0:
            request.slice_tokens = SLICE_TOKENS
        self.requests.append(request)
        for index in range(1, n):
            seed = None if sampling.seed is None else (sampling.seed + index) % 2**64
            other = dataclasses.replace(body, sampling=replace(sampling, seed=seed))
            self.requests.append(dataclasses.replace(request, body=other))

    def _spend(self, field: str, entries: int) -> int:
        """Rows and answers multiply a list, so a small request could otherwise cost seconds and gigabytes."""
        self._entries_left -= entries
        if self._entries_left < 0:
            self.refuse(field, "is too long for so many prompts and answers; split the call, or shorten the list")
        return entries

    def _check_lengths(self, prompt: list[int], sampling: Sampling) -> None:
        limits, total = self.limits, len(prompt) + sampling.max_tokens
        if not 1 <= len(prompt) <= limits.max_prompt_tokens:
            self.refuse("prompt", f"has {len(prompt)} tokens, and must have from 1 to {limits.max_prompt_tokens}")
        most = min(limits.max_seq_len, (limits.kv_cache_tokens or 1 << 60) // sampling.beam_width)
        if total > most:
            problem = (
                f"is {quote(sampling.max_tokens)}, and with the prompt's {len(prompt)} tokens that is over the limit"
            )
            self.refuse("max_tokens", f"{problem} of {most}; ask for {max(0, most - len(prompt))} at most")
        if sampling.min_tokens > sampling.max_tokens:
            self.refuse("min_tokens", f"is {quote(sampling.min_tokens)}, above the most tokens ({sampling.max_tokens})")

    def _check_tokens(self, prompt: list[int], sampling: Sampling) -> None:
        end_ids = [] if sampling.end_ids == self.end_ids else sampling.end_ids  # the model's own need no check
        lists = {"prompt": [prompt], "end_ids": [end_ids], "logit_bias": [list(sampling.logit_bias)]}
        size = self.limits.vocab_size
        for field, words in (lists | {"stop_ids": sampling.stop_ids, "bad_ids": sampling.bad_ids}).items():
            for ids in words:
                if ids and not (min(ids) >= 0 and max(ids) < size):
                    wrong = next(token for token in ids if not 0 <= token < size)
                    self.refuse(field, f"holds the token {quote(wrong)}, and the model's tokens are 0 to {size - 1}")
        if not all(map(math.isfinite, sampling.logit_bias.values())):
            self.refuse("logit_bias", "must hold finite numbers")

    def _check_features(self, sampling: Sampling) -> None:
        limits, engine = self.limits, self._pool.plan.engine
        for feature in sampling.features(limits.refused):
            self.refuse(feature, f"cannot be honoured by the {engine} engine: {limits.refused[feature]}")
        if sampling.beam_width not in limits.beam_widths:
            widths = ", ".join(map(str, limits.beam_widths))
            self.refuse("beam_width", f"is {sampling.beam_width}, and this model's {engine} engine takes {widths}")
        if not 0 <= (sampling.logprobs or 0) <= limits.max_logprobs:
            allowed = f"from 0 to {limits.max_logprobs}" if limits.max_logprobs else "0, as no alternatives can be had"
            self.refuse("logprobs", f"must be {allowed}, not {quote(sampling.logprobs)}")
