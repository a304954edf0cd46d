"""The scheduler on our own workers, live, beside what `simulate` foretells."""

import asyncio
import tempfile
import time
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from router.simulation import sizing
from router.simulation.replay import Host, Served
from router.simulation.traffic import Mix
from scripts.benchmark.tools import Client, router_on, words
from tests.support.files import write_adapter

WORKERS, ADAPTERS, SECONDS, WARM_UP_S = 8, 200, 42, 7


def _traffic(rate):
    return (replace(one, max_tokens=one.output_tokens) for one in Mix(adapters=ADAPTERS).at(rate))


async def capacity(model):
    """gRPC to 8 sim workers with 8 slots each and 200 Zipf adapters, just under and over the simulated capacity"""
    with tempfile.TemporaryDirectory() as root:
        for number in range(ADAPTERS):
            write_adapter(Path(root, str(number)), model, number)
        for policy in ("cost", "least_requests"):
            host = Host(WORKERS, policy=policy)
            foretold = sizing.capacity(host, _traffic, 40, SECONDS)
            print(f"  {policy}: `simulate` gives a capacity of {foretold:.1f} a second", flush=True)
            for rate in (0.91 * foretold, 1.1 * foretold):
                settings = {"policy": policy, "adapters": {"dir": root, "gpu_slots": host.slots}}
                with router_on(model, WORKERS, {}, settings) as router:
                    async with Client.of(router, "grpc") as client:
                        served = await _offer(client, rate)
                met = sum(one.met(host.targets) for one in served) / len(served)
                simulated, longest_s = (
                    sizing.score(host, _traffic, rate, SECONDS).met,
                    max(one.wait_s for one in served),
                )
                print(
                    f"    {rate:5.1f} a second: {met:.1%} met ({simulated:.1%} simulated), worst wait {longest_s:.0f} s"
                )


async def _offer(client, rate):
    """Load goes on until the counted requests have ended."""
    started_s, counted, tasks = time.monotonic(), {}, []
    for arrival in takewhile(lambda one: one.at_s < SECONDS + sizing.LONGEST_WAIT, _traffic(rate)):
        await asyncio.sleep(started_s + arrival.at_s - time.monotonic())
        if arrival.at_s > SECONDS and all(task.done() for task in counted):
            break
        ask = client.ask(words(arrival.prompt_tokens), arrival.output_tokens, model=arrival.adapter)
        tasks.append(asyncio.create_task(ask))
        if WARM_UP_S <= arrival.at_s < SECONDS:
            counted[tasks[-1]] = arrival
    answers = await asyncio.gather(*counted)
    for task in tasks:
        task.cancel()
    assert all(answer.whole for answer in answers)
    return [
        Served(arrival, None, one.times_s[0] - started_s, one.times_s[-1] - started_s, max(one.gaps_s, default=0))
        for arrival, one in zip(counted.values(), answers, strict=True)
    ]
