"""When the router runs short of time, it has its workers gather several tokens into each message.

A message costs far more than a token, so this is what keeps the router from limiting the GPUs. Gathering in the
worker also saves the worker most of its own cost. First and last tokens are never held.
"""

import asyncio
import time
from collections.abc import Callable, Collection

from router.core.messages import Pace
from router.dispatch.pool import Pool

_CHECK_S = 0.1
_SHORTEST_HOLD_S, _LONGEST_HOLD_S = 0.015, 0.125
_BUSY, _EASY = 0.6, 0.3  # shares of a core
_LATE_S = 0.02  # shows a shortage of time even where others have the cores
_FEW_STREAMS = 64  # under this, streaming is not what takes the time


def next_hold_s(hold_s: float, busy: float, late_s: float) -> float:
    if busy > _BUSY or (late_s > _LATE_S and busy > _EASY / 2):
        return min(_LONGEST_HOLD_S, max(_SHORTEST_HOLD_S, 2 * hold_s))
    if busy < _EASY:
        return 0.0 if hold_s <= _SHORTEST_HOLD_S else 0.9 * hold_s
    return hold_s


async def keep_pace(pools: Callable[[], Collection[Pool]]) -> None:
    hold_s = 0.0
    while True:
        started_s, cpu_s = time.monotonic(), time.process_time()
        await asyncio.sleep(_CHECK_S)
        elapsed_s = time.monotonic() - started_s
        hold_s = next_hold_s(hold_s, (time.process_time() - cpu_s) / elapsed_s, elapsed_s - _CHECK_S)
        share = all(pool.config.share_messages for pool in pools())
        if not share or sum(len(pool.requests) - len(pool.scheduler.waiting) for pool in pools()) < _FEW_STREAMS:
            hold_s = 0.0
        for pool in pools():
            for backend in pool.backends() if pool.encoder else ():
                backend.advise(Pace(hold_s, share))
