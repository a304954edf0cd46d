"""What slices and the host tier gain, in virtual time."""

import heapq
import random
from dataclasses import replace
from functools import partial
from itertools import count

from router.scheduling.prefixes import BLOCK_TOKENS
from router.simulation import sizing
from router.simulation.replay import Host
from router.simulation.timing import Timing
from router.simulation.traffic import Arrival, Mix

SEEDS, SECONDS = (1, 2, 3), 300
TURNS, FIRST_TOKENS, TURN_TOKENS, ANSWER_TOKENS, GAP_S = 20, 40_000, 1000, 200, 30


async def slices(_):
    """Simulated capacity of one GPU, with a limit of 32,768 tokens and answers that average 1,500"""
    host = Host(1, max_tokens=32_768)
    hosts = {"the whole limit reserved": replace(host, sliced=False)}
    hosts |= {f"slices, caching {c}": replace(host, timing=Timing(cache=c)) for c in ("answers", "prompts", "nothing")}
    for name, host in hosts.items():
        _show(name, host, lambda seed: Mix(output_tokens=1500, seed=seed).at)


async def host_cache(_):
    """Simulated capacity of two GPUs, for conversations of 20 turns that grow from 40,000 tokens, 30 s apart"""
    for tokens in (0, 800_000, 1_600_000):
        _show(
            f"{tokens:,} tokens in host memory",
            Host(2, host_kv_cache_tokens=tokens),
            lambda seed: partial(_turns, seed),
        )


def _show(name, host, traffic):
    rates = [sizing.capacity(host, traffic(seed), 2, SECONDS) for seed in SEEDS]
    print(f"  {name}: {', '.join(f'{rate:.2f}' for rate in rates)} requests a second", flush=True)


def _turns(seed, rate):
    """Turns before time 0 are not counted. They bring the rate and the caches to a steady state."""
    rng, began_s, due = random.Random(seed), -1.0 * TURNS * GAP_S, []
    for conversation in count():
        began_s += rng.expovariate(rate / TURNS)
        while due and due[0][0] < began_s:
            at_s, first_block, tokens = heapq.heappop(due)
            blocks = range(first_block, first_block + tokens // BLOCK_TOKENS)
            yield Arrival(at_s, tokens, ANSWER_TOKENS, blocks=blocks)
        at_s = began_s
        for turn in range(TURNS):
            heapq.heappush(due, (at_s, conversation << 20, FIRST_TOKENS + turn * TURN_TOKENS))
            at_s += rng.uniform(0.5, 1.5) * GAP_S
