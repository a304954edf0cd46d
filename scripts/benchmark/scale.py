"""Many streams, many waiting requests, many adapters."""

import asyncio
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from router.config.schema import LatencyTargets
from router.scheduling.load import Capacity
from router.scheduling.scheduler import Scheduler
from router.scheduling.ticket import Ticket
from scripts.benchmark.tools import (
    INSTANT,
    STREAMED,
    TOKENS_50_A_SECOND,
    Client,
    cpu_s,
    percentile,
    router_on,
    rss_mb,
    show,
    words,
)
from tests.support.files import write_adapter
from tests.support.router import COMMAND


async def throughput(model):
    """2,048 streams of 1,000 tokens from 8 workers with an H100's timing, tokens sharing messages"""
    with router_on(model, 8, {}) as router:
        pid = router.status()["router_pid"]
        for api in STREAMED:
            async with Client.of(router, api) as client:
                started_s, before = time.monotonic(), cpu_s(pid)
                answers = await client.many(2048, 32, 1000, over_s=2)
                used_s, took_s = cpu_s(pid) - before, time.monotonic() - started_s
            show(f"{api}: tokens for each second of router CPU", 2048 * 1000 / used_s, "")
            show(f"{api}: tokens a second", 2048 * 1000 / took_s, "")
            show(
                f"{api}: gap at p99", percentile([gap for answer in answers for gap in answer.gaps_s], 0.99) * 1e3, "ms"
            )


async def memory(model):
    """the router's process, idle and with 10,000 streams open, each with a 200-token prompt"""
    settings = {"policy": "least_requests", "max_batch_size": 5000, "kv_cache_tokens": 10**8}
    for api in ("generate_stream", "chat", "grpc"):
        with router_on(model, 2, TOKENS_50_A_SECOND | {"step_s": 2}, settings) as router:
            idle_mb = rss_mb(pid := router.status()["router_pid"])
            async with Client.of(router, api) as client:
                streams = asyncio.create_task(client.many(10_000, 200, 1000, over_s=8))
                await asyncio.sleep(12)
                assert sum(worker["in_flight"] for worker in router.workers) == 10_000
                show(f"{api}: for each stream", (rss_mb(pid) - idle_mb) / 10, "kB")
                streams.cancel()
                await asyncio.wait([streams])
    show("idle", idle_mb, "MB")


async def scheduler(_):
    """64 full workers and 10,000 waiting over 500 adapters; a request ends before each pass"""
    rng, now, running = random.Random(1), 0.0, []
    under_test = Scheduler(LatencyTargets(), "cost")
    for worker in range(64):
        under_test.add_worker(str(worker), Capacity(64, 400_000, gpu_slots=8, host_slots=32)).open = True
    passes_ms = []
    for turn in range(6000):
        while len(under_test.waiting) < 10_000:
            adapter = str(int(500 ** rng.random()))
            ticket = Ticket(now, rng.randrange(20, 2000), 512, adapter=adapter, may_pause=lambda: True)
            ticket.blocks = [rng.getrandbits(60) for _ in range(8)]
            under_test.submit(ticket)
        now += 0.002
        if turn > 100:
            ended = running.pop(rng.randrange(len(running)))
            ended.made = 200
            under_test.release(ended, now, True)
        cut_short = True
        while cut_short:
            started_s = time.perf_counter()
            moves = under_test.assign(now)
            passes_ms.append((time.perf_counter() - started_s) * 1e3)
            for ticket in moves.resumed + moves.started:
                ticket.made, ticket.last_s = ticket.made + 1, now
                under_test.first_token(ticket, now)
            running += moves.started
            cut_short = moves.cut_short
        if turn == 1000:  # the workers are full by now
            passes_ms.clear()
    show("one pass, p50", median(passes_ms), "ms")
    show("one pass, p99", percentile(passes_ms, 0.99), "ms")


async def commands(model):
    """wall time, the median of five"""

    def median_s(action):
        times_s = []
        for _ in range(5):
            started_s = time.monotonic()
            action()
            times_s.append(time.monotonic() - started_s)
        return median(times_s)

    show("--help", median_s(lambda: subprocess.run([*COMMAND, "--help"], capture_output=True, check=True)), "s")
    with router_on(model, 2, {}) as router:
        show("status", median_s(lambda: router.cli("status")), "s")
    show("serve until ready, 2 sim workers", median(_start_s(model, 2) for _ in range(5)), "s")
    show("serve until ready, 8 sim workers", median(_start_s(model, 8) for _ in range(5)), "s")


def _start_s(model, replicas, **settings):
    started_s = time.monotonic()
    with router_on(model, replicas, INSTANT, settings):
        return time.monotonic() - started_s


async def catalogue(model):
    """an adapter folder of 10, and one of 10,000"""
    for count in (10, 10_000):
        with tempfile.TemporaryDirectory() as root:
            originals = [write_adapter(Path(root, str(n)), model, n) for n in range(10)]
            for n in range(10, count):
                Path(root, str(n)).mkdir()
                for file in originals[n % 10].iterdir():
                    os.link(file, Path(root, str(n), file.name))
            adapters = {"adapters": {"dir": root}}
            show(
                f"{count:,} adapters: serve until ready", median(_start_s(model, 2, **adapters) for _ in range(3)), "s"
            )
            with router_on(model, 2, INSTANT, adapters) as router:
                async with Client.of(router, "generate") as client:
                    answers = [await client.ask(words(20), 1, False, str(n % 10)) for n in range(3000)]
                assert all(answer.whole for answer in answers)
                show(
                    f"{count:,} adapters: a request for one, p50", median(a.first_s for a in answers[100:]) * 1e3, "ms"
                )
