"""`trtllm-router simulate`."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from router.simulation.replay import Host
    from router.simulation.sizing import Clients, Score, Traffic

type _Trial = Callable[[Host], Score]

_SECONDS = 60.0
_RATE = 20.0
_AGENTS = 20
_AGENT_SECONDS = 600.0
_MOST_REQUESTS = 2_000_000


class _List(click.ParamType):  # type: ignore[type-arg,unused-ignore]  # generic only in newer versions of click
    name = "list"

    def __init__(self, item: Any) -> None:
        self._item = item

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[Any]:
        return list(dict.fromkeys(self._item.convert(part.strip(), param, ctx) for part in value.split(",")))


class _Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return self.fail(f"{value} is not a number.", param, ctx) if math.isnan(number) else number


_COUNT = click.IntRange(1, 10_000_000)
_COUNTS = _List(click.IntRange(1, 1024))
_POLICIES = _List(click.Choice(["cost", "least_requests", "round_robin", "sticky"]))
_KV = click.Choice(["slices", "reserve", "grow"])
_CACHE = click.Choice(["answers", "prompts", "nothing"])
_POSITIVE = _Number(1e-3, 1e6)


@click.command(context_settings={"show_default": True})
@click.argument("trace", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--gpus", type=_COUNTS, default="1,2,4,8", help="GPU counts to try, with a worker on each GPU.")
@click.option("--slots", type=_COUNTS, default="8,16,32", help="Adapter slots a worker to try.")
@click.option("--policy", type=_POLICIES, default="cost", help="Of cost, least_requests, round_robin and sticky.")
@click.option("--rate", type=_POSITIVE, help=f"Requests a second.  [default: the trace's own, or {_RATE:g}]")
@click.option("--agents", type=click.IntRange(1, 100_000), help="So many clients, each waiting for its answers.")
@click.option("--batch", type=click.IntRange(1, _MOST_REQUESTS), help="So many requests, all at once.")
@click.option("--seconds", type=_Number(1, 1e6), help="Of traffic.  [default: the whole trace, 600 of sessions, or 60]")
@click.option("--capacity", "search", is_flag=True, help="Also find the highest rate, or the most agents, that holds.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Write a plot: .png, .svg or .pdf.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@click.option("--model", help="The model to replay, of a request log that has several.")
@click.option("--max-gap-s", type=_Number(0, 1e9), help="Cut the gaps between recorded sessions' turns to this.")
@click.option("--context-tokens", type=_COUNT, default=128_000, help="End a recorded session where it outgrows this.")
@click.option("--speed", type=_POSITIVE, default=1.0, help="A worker's speed, where an 8B model on an H100 is 1.")
@click.option("--max-batch-size", type=_COUNT, default=256)
@click.option("--kv-cache-tokens", type=_COUNT, default=400_000)
@click.option("--host-kv-cache-tokens", type=click.IntRange(0, 100_000_000), default=0, help="The tier in host memory.")
@click.option("--kv", type=_KV, default="slices", help="As our own workers, as TensorRT-LLM servers, or as vLLM.")
@click.option("--cache", type=_CACHE, default="answers", help="What an engine keeps for reuse.")
@click.option("--max-tokens", type=_COUNT, default=2048, help="Of requests that have none recorded.")
@click.option("--first-token-s", type=_POSITIVE, default=1.0, help="This and the next three: the latency targets.")
@click.option("--prompt-token-s", type=_Number(0, 1e6), default=0.00005)
@click.option("--output-token-s", type=_POSITIVE, default=0.05)
@click.option("--passed-over-s", type=_Number(0, 1e6), default=10.0, help="For how long later requests may go first.")
@click.option("--hold-s", type=_Number(0, 1e6), default=200.0, help="The longest that a conversation is held.")
@click.option("--pause-s", type=_Number(0, 1e6), default=2.0)
@click.option("--adapters", type=click.IntRange(0, 1_000_000), default=0, help="This and the rest: with no TRACE.")
@click.option("--prefixes", type=click.IntRange(1, 1_000_000), default=1, help="Shared prefixes, if no adapters.")
@click.option("--prefix-tokens", type=click.IntRange(0, 1_000_000), default=0, help="Each adapter has its own prefix.")
@click.option("--skew", type=_Number(0, 10), default=1.0, help="Zipf's exponent, of adapters and prefixes.")
@click.option("--prompt-tokens", type=click.IntRange(1, 1_000_000), default=1000, help="The mean, after the prefix.")
@click.option("--output-tokens", type=click.IntRange(1, 100_000), default=200, help="The mean.")
@click.option("--spread", type=_Number(0, 10), default=0.8, help="Of lengths: standard deviation over mean.")
@click.option("--burstiness", type=_Number(0, 10), default=1.0, help="The same, of gaps: 0 is even, 1 is Poisson.")
@click.option("--turns", type=click.IntRange(1, 10_000), default=1, help="Of a conversation, on average.")
@click.option("--conversations", type=click.IntRange(1, 100_000), default=100, help="At once, without --agents.")
@click.option("--gap-s", type=_Number(0, 1e6), default=0.0, help="With --agents: the mean gap after an answer.")
@click.option("--seed", type=int, default=1)
def simulate(trace: Path | None, **options: Any) -> None:
    """Find how many GPUs and adapter slots some traffic needs, or how many agents a host can serve.

    Replays TRACE (coding agents' sessions, Azure's or Mooncake's format, or the router's request log) or generated
    traffic through the scheduler that serves, in front of simulated GPUs.
    """
    import msgspec
    from rich.console import Console
    from rich.progress import track

    from router.config.schema import LatencyTargets
    from router.simulation import report, sizing
    from router.simulation.replay import Host
    from router.simulation.timing import Timing

    trial, adapters = _choose_trial(trace, options)
    host = Host(
        1,
        **{name: options[name] for name in ("max_batch_size", "kv_cache_tokens", "host_kv_cache_tokens", "max_tokens")},
        reserves_max_tokens=options["kv"] != "grow",
        sliced=options["kv"] == "slices",
        timing=Timing(speed=options["speed"], cache=options["cache"]),
        targets=LatencyTargets(**{name: options[name] for name in LatencyTargets.__struct_fields__}),
    )
    trials = list(
        product(sorted(options["gpus"]), sorted(options["slots"])[: None if adapters else 1], options["policy"])
    )
    scores, errors = [], Console(stderr=True)
    for gpus, slots, policy in track(
        trials, "Simulating", console=errors, transient=True, disable=not errors.is_terminal
    ):
        scores.append(trial(replace(host, gpus=gpus, slots=slots, policy=policy)))

    verdict = sizing.verdict(scores, adapters)
    if options["as_json"]:
        click.echo(msgspec.json.format(msgspec.json.encode({"simulated": True, "verdict": verdict, "results": scores})))
    else:
        Console(highlight=False).print(report.table(scores, adapters), verdict)
    if options["plot"]:
        report.plot(scores, adapters, options["plot"])


def _choose_trial(trace: Path | None, options: dict[str, Any]) -> tuple[_Trial, bool]:
    """Return what scores a host, and whether the traffic has adapters."""
    from router.simulation.agents import Agents
    from router.simulation.traces import read_trace
    from router.simulation.traffic import Mix

    shape = {name: options[name] for name in Mix.__dataclass_fields__}
    generated_only = "shapes generated traffic; leave it out, or leave out TRACE"
    if trace:
        _refuse_given([name for name in shape if name != "seed"], generated_only)
    recorded = read_trace(trace, options["model"]) if trace else None
    if isinstance(recorded, list):
        _refuse_given(["rate", "batch", "model"], "does not apply to agents' sessions; set the load with --agents")
        max_gap_s = math.inf if options["max_gap_s"] is None else options["max_gap_s"]
        agents = Agents(recorded, options["context_tokens"], max_gap_s, options["seed"])
        return _closed_loop(agents.client, _AGENT_SECONDS, options), False
    _refuse_given(["max_gap_s", "context_tokens"], "cuts agents' sessions; give a file of them as TRACE")
    if recorded:
        _refuse_given(["seed"], generated_only)
        _refuse_given(["agents"], "needs agents' sessions as TRACE, or no TRACE; this one has the times of requests")
        rate = options["rate"] or recorded.rate
        trial = _open_loop(recorded.at, rate, len(recorded.arrivals) / rate, options)
        return trial, any(one.adapter for one in recorded.arrivals)
    _refuse_given(["model"], "chooses from a request log; give one as TRACE")
    mix = Mix(**shape)
    if options["agents"]:
        _refuse_given(["rate", "batch", "conversations"], "and --agents both set the load; leave one out")
        return _closed_loop(mix.client, _SECONDS, options), mix.adapters > 0
    _refuse_given(["gap_s"], "is for clients that wait for their answers; give --agents too")
    return _open_loop(mix.at, options["rate"] or _RATE, _SECONDS, options), mix.adapters > 0


def _open_loop(traffic: Traffic, rate: float, usual_s: float, options: dict[str, Any]) -> _Trial:
    from router.simulation import sizing

    if options["batch"]:
        _refuse_given(["rate", "seconds", "search"], "does not apply to a --batch, which comes all at once")
        return lambda host: sizing.score_batch(host, islice(traffic(rate), options["batch"]))
    seconds = options["seconds"] or usual_s
    if rate * (seconds + sizing.LONGEST_WAIT * options["first_token_s"]) > _MOST_REQUESTS:
        raise click.UsageError(f"that is over {_MOST_REQUESTS:,} requests; lower --rate or --seconds")

    def trial(host: Host) -> Score:
        found = sizing.capacity(host, traffic, rate, options["seconds"] or _SECONDS) if options["search"] else None
        return replace(sizing.score(host, traffic, rate, seconds), capacity=found)

    return trial


def _closed_loop(clients: Clients, usual_s: float, options: dict[str, Any]) -> _Trial:
    from router.simulation import sizing

    agents, seconds = options["agents"] or _AGENTS, options["seconds"] or usual_s

    def trial(host: Host) -> Score:
        found = sizing.most_agents(host, clients, agents, seconds) if options["search"] else None
        return replace(sizing.score_agents(host, clients, agents, seconds), capacity=found)

    return trial


def _refuse_given(names: list[str], why: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in names and context.get_parameter_source(option.name) != click.core.ParameterSource.DEFAULT:
            raise click.UsageError(f"{option.opts[0]} {why}")
