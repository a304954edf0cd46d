"""Dead workers, a dead router, and too much load."""

import asyncio
import gc
import os
import random
import signal
import time
from contextlib import ExitStack, suppress
from statistics import median

from scripts.benchmark.tools import Client, nginx, percentile, router_on, show, words
from tests.support.router import http

PROMPT_TOKENS, ANSWER_TOKENS = 1000, 200
SMALL = {"max_batch_size": 32}  # so that two cores can overload four workers


async def _offer(client, rate, seconds):
    """Open loop. Returns the tasks."""
    tasks, due_s, rng = [], time.monotonic(), random.Random(1)
    while len(tasks) < rate * seconds:
        await asyncio.sleep((due_s := due_s + rng.expovariate(rate)) - time.monotonic())
        tasks.append(asyncio.create_task(client.ask(words(PROMPT_TOKENS), ANSWER_TOKENS)))
    return tasks


async def _killing(client, victims):
    """At half of four workers' capacity. Returns every answer, and those that were streaming at a kill."""
    offering, kills_s = asyncio.create_task(_offer(client, 22, 4 + 4 * len(victims))), []
    for victim in victims:
        await asyncio.sleep(4)
        os.kill(victim(), signal.SIGKILL)
        kills_s.append(time.monotonic())
    answers = await asyncio.gather(*await offering)
    return answers, [
        a for a in answers if a.times_s and any(a.times_s[0] < kill_s < a.times_s[-1] for kill_s in kills_s)
    ]


async def failover(model):
    """four workers with an H100's timing at half their capacity; 1,000-token prompts, whose prefill takes 33 ms"""
    with router_on(model, 4, {}, SMALL) as router:
        async with Client.of(router, "generate_stream") as client:
            answers, running = await _killing(client, [lambda n=n: router.workers[n]["pid"] for n in range(4)])
        show(f"ours: requests lost of {len(answers)}, over 4 kills", sum(not answer.whole for answer in answers), "")
        pauses_ms = [max(answer.gaps_s) * 1e3 for answer in running]
        show("ours: longest pause of a stream that was running at a kill, p99", percentile(pauses_ms, 0.99), "ms")
        show(
            "ours: service back after the router's own SIGKILL",
            median([await _revival_s(router) for _ in range(3)]),
            "s",
        )
    with ExitStack() as stack:
        servers = [stack.enter_context(router_on(model, 1, {}, SMALL)) for _ in range(4)]
        proxy = stack.enter_context(nginx([server.url[7:] for server in servers]))
        async with Client("generate_stream", proxy.port) as client:
            answers, _ = await _killing(client, [lambda one=one: one.status()["router_pid"] for one in servers])
        show(
            f"NGINX over four servers: requests lost of {len(answers)}, over 4 kills",
            sum(not a.whole for a in answers),
            "",
        )


async def _revival_s(router):
    os.kill(router.status()["router_pid"], signal.SIGKILL)
    killed_s = time.monotonic()
    while True:
        await asyncio.sleep(0.02)
        with suppress(OSError):
            if router.generate(max_tokens=1).status == 200:
                return time.monotonic() - killed_s


async def overload(model):
    """answers completed each second by four workers, as the offered load rises far past their capacity"""
    with router_on(model, 4, {}, SMALL) as router, ExitStack() as stack:
        gc.disable()  # the client's own collections would be timed as slow health checks
        stack.callback(gc.enable)
        for rate in (44, 55, 132):
            async with Client.of(router, "generate") as client:
                client.ask = lambda *arguments, ask=client.ask: ask(*arguments, stream=False)
                started_s, checks_ms = time.monotonic(), []
                offering = asyncio.create_task(_offer(client, rate, 25))
                while not offering.done():
                    checks_ms.append(await asyncio.to_thread(_health_check_ms, router))
                    await asyncio.sleep(0.1)
                ends_s = [
                    t.result().times_s[-1] - started_s for t in offering.result() if t.done() and t.result().whole
                ]
                show(f"{rate} a second offered: completed", sum(8 < end_s < 23 for end_s in ends_s) / 15, "a second")
                show(f"{rate} a second offered: slowest health check", max(checks_ms), "ms")
                for task in offering.result():
                    task.cancel()
                await asyncio.wait(offering.result())
            await asyncio.sleep(0.2)
            router.wait_idle()


def _health_check_ms(router):
    started_s = time.monotonic()
    assert http(f"{router.url}/v2/health/ready").status == 200
    return (time.monotonic() - started_s) * 1e3
