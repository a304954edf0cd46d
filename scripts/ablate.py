"""Says what each of the scheduler's mechanisms earns, by switching it off in virtual time.

python -m scripts.ablate [MECHANISM...] [--seeds 3]

Each runs on generated traffic of the kind that it is for, near that host's capacity.
"""

import argparse
import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from statistics import fmean
from unittest.mock import patch

from router.config.schema import LatencyTargets
from router.scheduling import tuning
from router.simulation import sizing
from router.simulation.replay import Host
from router.simulation.timing import Timing
from router.simulation.traffic import Mix


@dataclass(frozen=True)
class Scene:
    """An open loop at `rate`, or a closed one. Its score is the share within the targets, unless it is overloaded."""

    title: str
    host: Host
    mix: Mix
    seconds: float
    rate: float = 0
    clients: int = 0
    overloaded: bool = False  # then its score is its throughput

    def score(self, seed, targets):
        host, mix = replace(self.host, targets=targets), replace(self.mix, seed=seed)
        if self.rate:
            return 100 * sizing.score(host, mix.at, self.rate, self.seconds, after_s=10).met
        result = sizing.score_agents(host, mix.client, self.clients, self.seconds, 0)
        return result.turns_per_minute if self.overloaded else 100 * result.met


def vllm(gpus, **settings):
    return Host(gpus, reserves_max_tokens=False, **settings)


SLOW = vllm(1, timing=Timing(speed=0.2))
LONG_TALKS = Mix(prompt_tokens=3000, output_tokens=150, turns=12, gap_s=1)
CHAT = Scene("bursts of chats", vllm(2), Mix(prompt_tokens=1500, burstiness=3), 40, rate=35)
SLOW_STEPS = Scene("90 clients, 33 ms steps", SLOW, Mix(prompt_tokens=300), 120, clients=90, overloaded=True)
PREFIXES = Scene("128 long prefixes", vllm(4), Mix(prefixes=128, skew=0.6, prefix_tokens=6000), 40, rate=38)
ADAPTERS = Scene("200 adapters", vllm(8), Mix(adapters=200, spread=1), 40, rate=118)
AGENTS = Scene("24 agents that just fit", vllm(4), replace(LONG_TALKS, prompt_tokens=8000, gap_s=15), 600, clients=24)
CROWD = Scene("16 agents that do not fit", vllm(2, kv_cache_tokens=100_000), LONG_TALKS, 200, 0, 16, overloaded=True)
TIERED = replace(CROWD, title="16 agents and a host tier", host=replace(CROWD.host, host_kv_cache_tokens=800_000))

# A mechanism, where it matters, and the constants or settings that switch it off
MECHANISMS = {
    "pace": (CHAT, {"PACE": math.inf, "BACKLOG": math.inf}),
    "timely-first": (ADAPTERS, {"passed_over_s": 0}),
    "least-work": (ADAPTERS, {"LEAST_WORK": 0}),
    "overload": (SLOW_STEPS, {"OVERLOAD": math.inf}),
    "strain": (CHAT, {"STRAIN": 0}),
    "copy": (AGENTS, {"COPY": 0}),
    "eviction": (AGENTS, {"EVICTION": 0}),
    "slot-price": (ADAPTERS, {"SLOT_PRICE": 0}),
    "wait": (PREFIXES, {"WAIT": 0}),
    "hold": (CROWD, {"hold_s": 0}),
    "host-tier": (TIERED, {"HOST_COPY": 0.999}),
    "preempt": (ADAPTERS, {"pause_s": 0}),
    "gather": (ADAPTERS, {"GATHER": math.inf}),
}


def score(scene, seeds, changes):
    targets = LatencyTargets(**{name: value for name, value in changes.items() if name.islower()})
    with ExitStack() as stack:
        for name in filter(str.isupper, changes):
            stack.enter_context(patch.object(tuning, name, changes[name]))
        return fmean(scene.score(seed, targets) for seed in range(1, seeds + 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mechanisms", nargs="*", choices=MECHANISMS)
    parser.add_argument("--seeds", type=int, default=3)
    options, whole = parser.parse_args(), {}
    for name in options.mechanisms or MECHANISMS:
        scene, changes = MECHANISMS[name]
        whole[scene.title] = whole.get(scene.title) or score(scene, options.seeds, {})
        without, unit = (
            score(scene, options.seeds, changes),
            " a minute" if scene.overloaded else "% within the targets",
        )
        print(f"{name:13} {scene.title}: {whole[scene.title]:.1f}{unit}, and {without:.1f} without it", flush=True)


if __name__ == "__main__":
    main()
