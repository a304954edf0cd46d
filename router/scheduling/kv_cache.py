"""The model of one worker's KV cache, which running requests share with the contexts that finished ones left."""

import math
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from router.scheduling.ticket import Ticket


@dataclass(eq=False, slots=True)
class Context:
    """The blocks from `start` to `end` of a finished request's prompt. Later requests took over those before them."""

    prefix: Sequence[int]
    block_tokens: int
    start: int
    end: int
    idle_since_s: float
    priority: int


class KvCache:
    """Like an engine, it evicts the context that has been idle longest, from its end."""

    def __init__(self) -> None:
        self.tokens = 0
        self.used_tokens = 0.0  # by running requests
        self.running: Counter[int] = Counter()  # block -> the requests that share it
        self._idle: dict[int, Context] = {}  # by block
        self._contexts: OrderedDict[Context, None] = OrderedDict()
        self._idle_tokens = self._reserved_tokens = self._prefix_tokens = self._prefix_blocks = 0

    def find(self, prefix: Sequence[int]) -> tuple[int, int]:
        """How many of these blocks running requests have, and how many are here at all."""
        running, idle = self.running, self._idle
        if not prefix or (prefix[0] not in running and prefix[0] not in idle):
            return 0, 0
        shared = bisect_left(prefix, True, key=lambda block: block not in running)
        return shared, bisect_left(prefix, True, shared, key=lambda block: block not in idle)

    def victims(self, prefix: Sequence[int], cached: int, new_tokens: float) -> Iterator[tuple[Context, float]]:
        """The contexts that would lose tokens to a request, each with how many."""
        excess = self.used_tokens + self._idle_tokens + new_tokens - self.tokens
        for context in self._contexts:
            if excess <= 0:
                return
            own = context.start < cached and context.prefix[context.start] == prefix[context.start]
            tokens = min(excess, max(0, context.end - (cached if own else context.start)) * context.block_tokens)
            excess -= tokens
            yield context, tokens

    def acquire(self, prefix: Sequence[int], block_tokens: int, tokens: int) -> None:
        if prefix:
            shared, cached = self.find(prefix)
            for context, count in Counter(map(self._idle.pop, prefix[shared:cached])).items():
                context.start += count
                self._shrink(context, count)
            self.running.update(prefix)
        self.reserve(tokens, len(prefix), block_tokens)

    def release(self, ticket: Ticket, prefix: Sequence[int], tokens: int, now: float) -> None:
        running, start = self.running, 0
        for block in prefix:
            if (sharers := running.pop(block)) > 1:
                running[block], start = sharers - 1, start + 1
        if start < len(
            prefix
        ):  # even if it was cancelled in prefill, or the contexts after its blocks would be cut off
            context = Context(prefix, ticket.block_tokens, start, len(prefix), now, ticket.priority)
            self._contexts[context] = None
            self._idle.update(dict.fromkeys(prefix[start:], context))
            self._idle_tokens += (len(prefix) - start) * ticket.block_tokens
        self.reserve(-tokens, -len(prefix), ticket.block_tokens)

    def reserve(self, tokens: int, blocks: int = 0, block_tokens: int = 0) -> None:
        """Of these tokens, those in `blocks` count once however many requests share them."""
        self._reserved_tokens += tokens
        self._prefix_blocks += blocks
        self._prefix_tokens += blocks * block_tokens
        repeated = 1 - len(self.running) / (self._prefix_blocks or 1)
        self.used_tokens = self._reserved_tokens - self._prefix_tokens * repeated
        while self._contexts and (excess := self.used_tokens + self._idle_tokens - self.tokens) > 0:
            context = next(iter(self._contexts))
            count = min(context.end - context.start, math.ceil(excess / context.block_tokens))
            context.end -= count
            for block in context.prefix[context.end : context.end + count]:
                self._idle.pop(block, None)
            self._shrink(context, count)

    def abandon(self, prefix: Sequence[int]) -> None:
        """The conversation has moved or is held, so its context here is not worth keeping."""
        shared, cached = self.find(prefix)
        if cached > shared and (context := self._idle[prefix[cached - 1]]).end - cached < cached - context.start:
            context.idle_since_s = -math.inf

    def _shrink(self, context: Context, count: int) -> None:
        self._idle_tokens -= count * context.block_tokens
        if context.start >= context.end:
            del self._contexts[context]
