"""`trtllm-router simulate`."""

import math
from pathlib import Path
from typing import Any

import click

_SECONDS = 60.0
_RATE = 20.0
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
_POLICIES = _List(click.Choice(["cost", "least_requests", "round_robin"]))
_KV = click.Choice(["slices", "reserve", "grow"])
_CACHE = click.Choice(["answers", "prompts", "nothing"])
_POSITIVE = _Number(1e-3, 1e6)


@click.command(context_settings={"show_default": True})
@click.argument("trace", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--gpus", type=_COUNTS, default="1,2,4,8", help="GPU counts to try, with a worker on each GPU.")
@click.option("--slots", type=_COUNTS, default="8,16,32", help="Adapter slots a worker to try.")
@click.option("--policy", type=_POLICIES, default="cost", help="Of cost, least_requests and round_robin.")
@click.option("--rate", type=_POSITIVE, help=f"Requests a second.  [default: the trace's own, or {_RATE:g}]")
@click.option("--seconds", type=_Number(1, 1e6), help=f"Of traffic.  [default: the whole trace, or {_SECONDS:g}]")
@click.option("--capacity", "search", is_flag=True, help="Also find the highest rate that each holds.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Write a plot: .png, .svg or .pdf.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@click.option("--model", help="The model to replay, of a request log that has several.")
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
@click.option("--pause-s", type=_Number(0, 1e6), default=2.0)
@click.option("--adapters", type=click.IntRange(0, 1_000_000), default=0, help="This and the rest: with no TRACE.")
@click.option("--prefixes", type=click.IntRange(1, 1_000_000), default=1, help="Shared prefixes, if no adapters.")
@click.option("--prefix-tokens", type=click.IntRange(0, 1_000_000), default=0, help="Each adapter has its own prefix.")
@click.option("--skew", type=_Number(0, 10), default=1.0, help="Zipf's exponent, of adapters and prefixes.")
@click.option("--prompt-tokens", type=click.IntRange(1, 1_000_000), default=1000, help="The mean, after the prefix.")
@click.option("--output-tokens", type=click.IntRange(1, 100_000), default=200, help="The mean.")
@click.option("--spread", type=_Number(0, 10), default=0.8, help="Of lengths: standard deviation over mean.")
@click.option("--burstiness", type=_Number(0, 10), default=1.0, help="The same, of gaps: 0 is even, 1 is Poisson.")
@click.option("--seed", type=int, default=1)
def simulate(trace: Path | None, rate: float | None, seconds: float | None, **options: Any) -> None:
    """Find how many GPUs and adapter slots some traffic needs.

    Replays TRACE (in Azure's or Mooncake's format, or the router's request log) or generated traffic through the
    scheduler that serves, in front of simulated GPUs.
    """
    from dataclasses import replace
    from itertools import product

    import msgspec
    from rich.console import Console
    from rich.progress import track

    from router.config.schema import LatencyTargets
    from router.simulation import report, sizing
    from router.simulation.replay import Host
    from router.simulation.timing import Timing
    from router.simulation.traces import read_trace
    from router.simulation.traffic import Mix

    shape = {name: options[name] for name in Mix.__dataclass_fields__}
    traffic: sizing.Traffic
    if trace:
        _refuse_given(list(shape), "shapes generated traffic; leave it out, or leave out TRACE")
        recorded = read_trace(trace, options["model"])
        traffic, rate, adapters = recorded.at, rate or recorded.rate, any(one.adapter for one in recorded.arrivals)
        counted_s = seconds or len(recorded.arrivals) / rate
    else:
        _refuse_given(["model"], "chooses from a request log; give one as TRACE")
        traffic, rate, adapters, counted_s = Mix(**shape).at, rate or _RATE, shape["adapters"] > 0, seconds or _SECONDS
    if rate * (counted_s + sizing.LONGEST_WAIT * options["first_token_s"]) > _MOST_REQUESTS:
        raise click.UsageError(f"that is over {_MOST_REQUESTS:,} requests; lower --rate or --seconds")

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
        host = replace(host, gpus=gpus, slots=slots, policy=policy)
        found = sizing.capacity(host, traffic, rate, seconds or _SECONDS) if options["search"] else None
        scores.append(replace(sizing.score(host, traffic, rate, counted_s), capacity=found))

    verdict = sizing.verdict(scores, adapters)
    if options["as_json"]:
        click.echo(msgspec.json.format(msgspec.json.encode({"simulated": True, "verdict": verdict, "results": scores})))
    else:
        Console(highlight=False).print(report.table(scores, adapters), verdict)
    if options["plot"]:
        report.plot(scores, adapters, options["plot"])


def _refuse_given(names: list[str], why: str) -> None:
    for name in names:
        if click.get_current_context().get_parameter_source(name) != click.core.ParameterSource.DEFAULT:
            raise click.UsageError(f"--{name.replace('_', '-')} {why}")
