"""A continuous-batching engine that computes nothing but the time it would take."""

from collections.abc import Sequence
from dataclasses import dataclass

from router.scheduling.prefixes import PrefixCache
from router.scheduling.residency import Residency, Tier
from router.simulation.timing import Timing


@dataclass(eq=False, slots=True)
class Work:
    id: int
    prompt_tokens: int
    answer_tokens: int
    kv_tokens: int  # reserved from its admission to its end
    adapter: str = ""
    blocks: Sequence[int] = ()
    slots: int = 1  # that its adapter takes
    cached_tokens: int = 0  # set at its admission


class Batcher:
    """Admits in arrival order, but like TensorRT-LLM passes over work whose adapter has no slot."""

    def __init__(
        self, timing: Timing, max_batch_size: int, kv_cache_tokens: int, adapters: Residency, host_kv_cache_tokens: int
    ) -> None:
        self._timing = timing
        self._max_batch_size = max_batch_size
        self._kv_cache_tokens = kv_cache_tokens
        # Both drop what was used longest ago, so the second holds all of the first and what the host tier adds to it.
        sizes = dict.fromkeys([kv_cache_tokens, kv_cache_tokens + host_kv_cache_tokens])
        self._caches = [PrefixCache(tokens) for tokens in ([0] if timing.cache == "nothing" else sizes)]
        self._load_s = {Tier.GPU: 0.0, Tier.HOST: timing.host_load_s, Tier.DISK: timing.disk_load_s}
        self._waiting: dict[Work, None] = {}
        self._prefilling: dict[Work, int] = {}  # -> prompt tokens to go
        self._last_steps: dict[int, list[Work]] = {}
        self._context_tokens = 0
        self.adapters = adapters
        self.decoding: dict[Work, int] = {}  # -> the steps done before its first token
        self.kv_used_tokens = 0
        self.steps = 0

    @property
    def busy(self) -> bool:
        return bool(self.decoding or self._prefilling or self._waiting)

    def add(self, work: Work) -> None:
        self._waiting[work] = None

    def made(self, work: Work) -> int:
        return self.steps - self.decoding.get(work, self.steps)

    def remove(self, work: Work) -> None:
        if work in self._waiting:
            del self._waiting[work]
            return
        if self._prefilling.pop(work, None) is None:
            self._context_tokens -= work.prompt_tokens + self.made(work)
            del self.decoding[work]
        self.kv_used_tokens -= work.kv_tokens
        if work.adapter:
            self.adapters.release(work.adapter)

    def keep_answer(self, blocks: Sequence[int]) -> None:
        """Cache the prompt and the answer of work that has left."""
        if self._timing.cache == "answers":
            self._keep(blocks)

    def start_step(self) -> float:
        """Return the seconds until `finish_step`."""
        timing = self._timing
        seconds = self._admit() if self._waiting else 0.0
        room = timing.step_tokens
        for work, to_go in self._prefilling.items():
            self._prefilling[work] = max(0, to_go - room)
            room = max(0, room - to_go)
        seconds += timing.step_s + timing.prefill_token_s * (timing.step_tokens - room)
        seconds += timing.sequence_s * len(self.decoding) + timing.context_token_s * self._context_tokens
        return (seconds + timing.adapter_s * len(self.adapters.running)) / timing.speed

    def finish_step(self) -> tuple[list[Work], list[Work]]:
        """Return the work that made its first token, and the work that made its last and has left."""
        first = [work for work, to_go in self._prefilling.items() if not to_go]
        for work in first:
            del self._prefilling[work]
            self.decoding[work] = self.steps
            self._context_tokens += work.prompt_tokens
            self._last_steps.setdefault(self.steps + work.answer_tokens, []).append(work)
            self._keep(work.blocks)
        self.steps += 1
        self._context_tokens += len(self.decoding)
        last = [work for work in self._last_steps.pop(self.steps, ()) if work in self.decoding]
        for work in last:
            self.remove(work)
        return first, last

    def _keep(self, blocks: Sequence[int]) -> None:
        for cache in self._caches:
            cache.add(blocks)

    def _admit(self) -> float:
        """Return the seconds that it takes to bring adapters and cached tokens to the GPU."""
        load_s, wide_waits = 0.0, False
        for work in list(self._waiting):
            if (
                len(self.decoding) + len(self._prefilling) >= self._max_batch_size
                or sum(self._prefilling.values()) >= self._timing.step_tokens
                or self.kv_used_tokens + work.kv_tokens > self._kv_cache_tokens
            ):
                break
            if work.adapter:
                if wide_waits or not self.adapters.admits(work.adapter, work.slots):
                    wide_waits |= work.slots > 1  # it would never fit if narrow adapters took each slot that freed
                    continue
                load_s += self._load_s[self.adapters.tier(work.adapter)]
                self.adapters.acquire(work.adapter, work.slots)
            del self._waiting[work]
            cached = [cache.cached_tokens(work.blocks) for cache in self._caches]
            load_s += self._timing.host_token_s * (cached[-1] - cached[0])
            work.cached_tokens = min(cached[-1], work.prompt_tokens - 1)
            self._prefilling[work] = work.prompt_tokens - work.cached_tokens
            self.kv_used_tokens += work.kv_tokens
        return load_s
