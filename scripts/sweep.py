"""python -m scripts.sweep [--cases 36] [--seed 1] [--case N ...] [--requests 4000]

Compares the default policy with least requests and sticky sessions, on random hosts and traffic in virtual time.
It exits with 1 if the default is ever over 3% behind in throughput, or 3 points in the share within the targets.
"""

import argparse
import random
import sys
from dataclasses import dataclass, replace
from itertools import islice

from router.config.schema import LatencyTargets
from router.simulation import sizing
from router.simulation.replay import Host
from router.simulation.timing import Timing
from router.simulation.traffic import Mix

BASELINES = ("least_requests", "sticky")
TOLERANCE = 0.03
REQUESTS = 4000  # in one run of a case

STEPS_S = (0.005, 0.01, 0.033, 0.1, 0.3, 1.0)
WORKERS = (1, 2, 4, 8, 16, 32, 64)
# Open loops: the rate over the better baseline's throughput. Closed loops: the clients over what can run at once.
LOADS = (("open", 0.6), ("open", 0.9), ("open", 1.5), ("closed", 0.5), ("closed", 2.0), ("batch", 1.0))
SHARING = ("nothing", "nothing", "prefixes", "conversations", "conversations", "adapters")


@dataclass(frozen=True)
class Case:
    number: int
    host: Host
    mix: Mix
    sharing: str
    loop: str
    load: float

    @property
    def context_tokens(self):
        mix = self.mix
        return mix.prefix_tokens + (2 * mix.turns + 1) / 3 * (mix.prompt_tokens + mix.output_tokens)

    @property
    def batch(self):
        """About how many requests a busy worker runs at once."""
        host = self.host
        reserved = host.max_tokens if host.reserves_max_tokens else 0
        return max(1, min(host.max_batch_size, int(host.kv_cache_tokens / (self.context_tokens + reserved))))

    @property
    def running(self):
        return self.host.gpus * self.batch

    @property
    def guessed_rate(self):
        """The host's throughput, if every shared token were cached."""
        timing, mix = self.host.timing, self.mix
        token_s = timing.step_s / self.batch + timing.sequence_s + timing.context_token_s * self.context_tokens
        request_s = mix.prompt_tokens * timing.prefill_token_s + mix.output_tokens * token_s
        return self.host.gpus * timing.speed / request_s

    def __str__(self):
        host, mix = self.host, self.mix
        kv = "grow" if not host.reserves_max_tokens else "slices" if host.sliced else "reserve"
        parts = [
            f"{self.loop} {self.load:g}" + " in bursts" * (mix.burstiness > 1) + " with gaps" * (mix.gap_s > 0),
            f"{host.gpus} x {1000 * host.timing.step_s / host.timing.speed:.0f} ms",
            f"batch {host.max_batch_size}",
            f"KV {host.kv_cache_tokens // 1000}k {kv}" + " and host tier" * (host.host_kv_cache_tokens > 0),
            f"{mix.prefix_tokens}+{mix.prompt_tokens} in, {mix.output_tokens} out",
            f"sharing {self.sharing}",
            f"{'default' if host.targets == LatencyTargets() else 'scaled'} targets",
        ]
        return ", ".join(parts)


def draw_case(seed, number):
    """A case depends on nothing else, so one can be run again alone. Any six in a row have every load."""
    rng = random.Random(f"{seed} {number}")
    step_s, workers, sharing = rng.choice(STEPS_S), rng.choice(WORKERS), rng.choice(SHARING)
    loop, load = LOADS[number % len(LOADS)]
    while True:
        mix = _draw_mix(rng, sharing, workers)
        case = Case(number, _draw_host(rng, step_s, workers, mix), mix, sharing, loop, load)
        if _is_measurable(case):
            break
    if loop == "batch":  # else chance decides when the longest answer starts, and with that when the batch ends
        mix = replace(mix, spread=0.3)
    gap_s = rng.choice((0, case.running / case.guessed_rate)) if loop == "closed" else 0
    burstiness = rng.choice((1, 3)) if loop == "open" else 1
    return replace(case, mix=replace(mix, gap_s=gap_s, burstiness=burstiness, conversations=2 * case.running))


def _draw_mix(rng, sharing, workers):
    mix = Mix(
        prompt_tokens=rng.choice((30, 300, 1000, 4000)),
        output_tokens=rng.choice((10, 50, 200, 800)),
        spread=rng.choice((0.3, 1.0)),
        skew=rng.choice((0.5, 1.0)),
        seed=rng.randrange(1 << 30),
    )
    applications = workers * rng.choice((1, 4, 24))
    return {
        "nothing": mix,
        "prefixes": replace(mix, prefixes=applications, prefix_tokens=rng.choice((1000, 8000))),
        "conversations": replace(mix, turns=rng.choice((3, 8)), prefix_tokens=rng.choice((0, 2000))),
        "adapters": replace(mix, adapters=applications),
    }[sharing]


def _draw_host(rng, step_s, workers, mix):
    usual, targets = Timing(), LatencyTargets()
    slowness = step_s / usual.step_s
    if rng.random() < 0.5:  # otherwise its owner has left them alone, though a slow engine can never meet them
        targets = LatencyTargets(**{name: slowness * getattr(targets, name) for name in targets.__struct_fields__})
    max_tokens = 4 * mix.output_tokens
    longest = mix.prefix_tokens + (2 * mix.turns + 20) * (mix.prompt_tokens + mix.output_tokens)
    kv_tokens, kv = max(longest, rng.choice((30_000, 100_000, 400_000))), rng.choice(("grow", "slices", "reserve"))
    return Host(
        workers,
        max_batch_size=rng.choice((4, 8, 16, 64, 256)),
        kv_cache_tokens=kv_tokens,
        host_kv_cache_tokens=kv_tokens * rng.choice((0, 0, 0, 3)),
        reserves_max_tokens=kv != "grow",
        sliced=kv == "slices",
        max_tokens=max_tokens,
        timing=Timing(speed=1 / slowness, prefill_token_s=usual.prefill_token_s * rng.choice((0.2, 1, 1, 3))),
        targets=targets,
    )


def _is_measurable(case):
    """Whether a run reaches a steady state, outlasts the targets and takes only seconds."""
    return (
        7 * case.running <= REQUESTS
        and REQUESTS / case.guessed_rate >= 10 * case.host.targets.first_token_s
        and REQUESTS * case.mix.output_tokens / (case.batch * min(1, case.load)) <= 200_000  # steps
    )


def compare(case, requests=REQUESTS):
    """The scores of the default policy and then the baselines, on the same requests."""
    hosts = [replace(case.host, policy=policy) for policy in (case.host.policy, *BASELINES)]
    mix = case.mix
    if case.loop == "batch":
        return [sizing.score_batch(host, islice(mix.at(1), requests)) for host in hosts]
    if case.loop == "closed":
        clients = max(1, round(case.load * case.running))
        seconds = requests / _throughput(case, clients)
        return [sizing.score_agents(host, mix.client, clients, seconds, seconds / 4) for host in hosts]
    rate = case.load * _throughput(replace(case, mix=replace(mix, burstiness=1)), mix.conversations)
    seconds = requests / rate
    return [sizing.score(host, mix.at, rate, seconds, seconds / 6, seconds / 4) for host in hosts]


def _throughput(case, clients):
    """Of the better baseline, from a short closed loop. The default has no say, so a change to it moves no case."""
    seconds = max(REQUESTS / 8, 3 * clients) / case.guessed_rate
    hosts = [replace(case.host, policy=policy) for policy in BASELINES[: 1 + (case.sharing != "nothing")]]
    return max(sizing.score_agents(host, case.mix.client, clients, seconds, 0).rate for host in hosts)


def shortfalls(scores):
    """How far the first is behind the best of the others, in throughput and in the share within the targets."""
    ours, *others = scores
    throughput = 1 - ours.turns_per_minute / max(one.turns_per_minute for one in others)
    return throughput, max(one.met for one in others) - ours.met


def sweep(seed, numbers, requests=REQUESTS):
    """Print each case, and return the numbers of those in which the default is behind."""
    behind = []
    for number in numbers:
        scores = compare(case := draw_case(seed, number), requests)
        if TOLERANCE < max(shortfalls(scores)) < 3 * TOLERANCE:  # a longer run tells whether that was chance
            scores = compare(case, 3 * requests)
        throughput, share = shortfalls(scores)
        if failed := max(throughput, share) > TOLERANCE:
            behind.append(number)
        cells = [f"{one.policy} {one.turns_per_minute:,.1f} a minute, {one.met:.1%}" for one in scores]
        verdict = f"{'BEHIND' if failed else 'ok':6} {-throughput:+6.1%} {-100 * share:+5.1f} points"
        print(f"{number:3} {case}\n    {verdict} | {' | '.join(cells)}", flush=True)
    return behind


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=36, help="how many (default: %(default)s)")
    parser.add_argument("--case", type=int, nargs="+", help="run only these")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--requests", type=int, default=REQUESTS, help="in each run (default: %(default)s)")
    options = parser.parse_args()
    if options.cases < 1 or options.requests < 100:
        parser.error("give at least 1 for --cases, and 100 for --requests")
    numbers = options.case or range(options.cases)
    if behind := sweep(options.seed, numbers, options.requests):
        again = f"--seed {options.seed} --case {' '.join(map(str, behind))}"
        sys.exit(f"The default is behind in {len(behind)} of {len(numbers)} cases: {again}")
    print("The default is behind in no case.")


if __name__ == "__main__":
    main()
