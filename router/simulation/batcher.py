"""A continuous-batching engine that computes nothing but the time it would take."""

from collections.abc import Sequence
from dataclasses import dataclass

from router.scheduling.prefixes import BLOCK_TOKENS
from router.scheduling.residency import Residency, Tier
from router.simulation.kv_pool import KvPool, Node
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
    held_blocks: int = 0  # how many of `blocks` are in the pool for others to share,
    nodes: Sequence[Node] = ()  # and where they end in each tier


class Batcher:
    """Admits in arrival order, but like TensorRT-LLM passes over work whose adapter has no slot.

    A reservation keeps other work out, but cached blocks are evicted only as tokens come to fill it.
    """

    def __init__(
        self, timing: Timing, max_batch_size: int, kv_cache_tokens: int, adapters: Residency, host_kv_cache_tokens: int
    ) -> None:
        self._timing = timing
        self._max_batch_size = max_batch_size
        self._kv_cache_tokens = kv_cache_tokens
        # Both drop what was used longest ago, so the second holds all of the first and what the host tier adds to it.
        self._tiers = {tokens: KvPool() for tokens in (kv_cache_tokens, kv_cache_tokens + host_kv_cache_tokens)}
        self._gpu, self._gpu_and_host = self._tiers[kv_cache_tokens], self._tiers[max(self._tiers)]
        self._load_s = {Tier.GPU: 0.0, Tier.HOST: timing.host_load_s, Tier.DISK: timing.disk_load_s}
        self._waiting: dict[Work, None] = {}
        self._prefilling: dict[Work, int] = {}  # -> prompt tokens to go
        self._last_steps: dict[int, list[Work]] = {}
        self._context_tokens = 0  # of the work that decodes
        self._reserved_tokens = 0  # this and the next: summed over running work, as if it shared nothing
        self._held_blocks = 0
        self._may_admit = False  # spares a long queue from being looked through when nothing has changed
        self.adapters = adapters
        self.decoding: dict[Work, int] = {}  # -> the steps done before its first token
        self.steps = 0

    @property
    def busy(self) -> bool:
        return bool(self.decoding or self._prefilling or self._waiting)

    @property
    def kv_used_tokens(self) -> int:
        return self._reserved_tokens - BLOCK_TOKENS * (self._held_blocks - self._gpu.held_blocks)

    def add(self, work: Work) -> None:
        # Hashes of text can outnumber the blocks of its tokens.
        work.blocks = () if self._timing.cache == "nothing" else work.blocks[: work.prompt_tokens // BLOCK_TOKENS]
        self._waiting[work] = None
        self._may_admit = True

    def made(self, work: Work) -> int:
        return self.steps - self.decoding.get(work, self.steps)

    def remove(self, work: Work) -> None:
        self._may_admit = True
        if work in self._waiting:
            del self._waiting[work]
            return
        self._evict()
        if self._prefilling.pop(work, None) is None:
            self._context_tokens -= work.prompt_tokens + self.made(work)
            del self.decoding[work]
        self._hold(work, 0)
        self._reserved_tokens -= work.kv_tokens
        if work.adapter:
            self.adapters.release(work.adapter)

    def keep_answer(self, blocks: Sequence[int]) -> None:
        """Cache the prompt and the answer of work that has left."""
        if self._timing.cache == "answers":
            for pool in self._tiers.values():
                pool.release(pool.hold(blocks))

    def start_step(self) -> float:
        """Return the seconds until `finish_step`."""
        timing = self._timing
        seconds = self._admit() if self._may_admit else 0.0
        seconds += self._prefill() if self._prefilling else timing.step_s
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
        self.steps += 1
        self._context_tokens += len(self.decoding)
        last = [work for work in self._last_steps.pop(self.steps, ()) if work in self.decoding]
        for work in last:
            self.remove(work)
        return first, last

    def _admit(self) -> float:
        """Return the seconds that it takes to bring adapters and cached tokens to the GPU."""
        load_s, wide_waits, self._may_admit = 0.0, False, False
        for work in list(self._waiting):
            if (
                len(self.decoding) + len(self._prefilling) >= self._max_batch_size
                or sum(self._prefilling.values()) >= self._timing.step_tokens
            ):
                break
            self._evict()
            shared, on_gpu = self._gpu.find(work.blocks)
            if self.kv_used_tokens + work.kv_tokens - BLOCK_TOKENS * shared > self._kv_cache_tokens:
                break
            if work.adapter:
                if wide_waits or not self.adapters.admits(work.adapter, work.slots):
                    wide_waits |= work.slots > 1  # it would never fit if narrow adapters took each slot that freed
                    continue
                load_s += self._load_s[self.adapters.tier(work.adapter)]
                self.adapters.acquire(work.adapter, work.slots)
            del self._waiting[work]
            cached = on_gpu if self._gpu_and_host is self._gpu else self._gpu_and_host.find(work.blocks)[1]
            load_s += self._timing.host_token_s * BLOCK_TOKENS * (cached - on_gpu)
            self._hold(work, cached)
            work.cached_tokens = min(BLOCK_TOKENS * cached, work.prompt_tokens - 1)
            self._prefilling[work] = work.prompt_tokens - work.cached_tokens
            self._reserved_tokens += work.kv_tokens
        return load_s

    def _prefill(self) -> float:
        """Take the next chunk of the prompts, and return the seconds that it and the weights take."""
        step_tokens, tokens, attended_tokens = self._timing.step_tokens, 0, 0.0
        for work, to_go in self._prefilling.items():
            done, chunk = work.prompt_tokens - to_go, min(to_go, step_tokens - tokens)
            self._prefilling[work] = to_go - chunk
            self._hold(work, min(len(work.blocks), (done + chunk) // BLOCK_TOKENS))
            tokens += chunk
            attended_tokens += chunk * (done + chunk / 2)
        self._may_admit = True
        return self._timing.compute_s(tokens, attended_tokens)

    def _hold(self, work: Work, blocks: int) -> None:
        """Keep that many of its leading blocks from eviction, in place of those that it held."""
        if blocks > work.held_blocks or blocks == 0:
            pools, before = self._tiers.values(), work.nodes
            work.nodes = [pool.hold(work.blocks[:blocks]) for pool in pools]
            for pool, node in zip(pools, before, strict=False):
                pool.release(node)
            self._held_blocks += blocks - work.held_blocks
            work.held_blocks = blocks

    def _evict(self) -> None:
        """Make room for what running work has grown to. It is enough to do so before a look-up or a departure."""
        running_tokens = self._context_tokens + sum([work.prompt_tokens for work in self._prefilling])
        unshared_tokens = running_tokens - BLOCK_TOKENS * self._held_blocks
        for tokens, pool in self._tiers.items():
            pool.evict_to((tokens - unshared_tokens) // BLOCK_TOKENS)
