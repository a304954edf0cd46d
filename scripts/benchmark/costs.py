"""What a token, an event and a request cost."""

import asyncio
import random
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from functools import partial
from statistics import median

from scripts.benchmark.tools import (
    INSTANT,
    STREAMED,
    TOKENS_50_A_SECOND,
    Client,
    bare_grpcio,
    cpu_s,
    nginx,
    percentile,
    router_on,
    show,
    words,
)
from tests.support.router import serving
from tests.support.tritonserver import triton_servers
from tests.support.worker import connect, engine_spec, worker_process


async def _for_each_token_us(client, groups, streams=128):
    """The CPU time of each group of processes, over four seconds in which every stream runs."""
    async with client:
        running = asyncio.create_task(client.many(streams, 32, 320))
        await asyncio.sleep(1.5)
        started_s, before = time.monotonic(), [cpu_s(*pids) for pids in groups]
        await asyncio.sleep(4)
        ended_s, after = time.monotonic(), [cpu_s(*pids) for pids in groups]
        answers = await running
    assert all(answer.messages >= 320 for answer in answers), "tokens shared messages"
    tokens = sum(answer.messages_between(started_s, ended_s) for answer in answers)
    return [(later - earlier) / tokens * 1e6 for earlier, later in zip(before, after, strict=True)]


async def _for_each_request_us(client, groups):
    """At 300 a second, with 200 tokens in and one out."""
    async with client:
        await client.many(50, 200, 1, stream=False)
        before = cpu_s(*groups[0])
        await client.many(1200, 200, 1, over_s=4, stream=False)
        return [(cpu_s(*groups[0]) - before) / 1200 * 1e6]


async def _beside_nginx(title, measure, api, router, proxy):
    port = router.listen["grpc_port" if api.startswith("grpc") else "http_port"]
    await _in_turns(title, measure, api, port, router.status()["router_pid"], proxy)


async def _in_turns(title, measure, api, port, pid, proxy):
    """The medians of three turns each, since a shared machine's speed drifts."""
    ours, theirs = [], []
    for _ in range(3):
        ours += await measure(Client(api, port), [[pid]])
        theirs += await measure(Client(api, proxy.port), [[proxy.pid]])
    show(title, median(ours), "µs", median(theirs))


async def events(model):
    """128 streams at 50 tokens a second, one token an event; NGINX relays the same events to the same client"""
    with router_on(model, 2, TOKENS_50_A_SECOND, share_messages=False) as router, nginx([router.url[7:]]) as proxy:
        for api in STREAMED[:3]:
            await _beside_nginx(f"router CPU for each token, {api}", _for_each_token_us, api, router, proxy)


async def grpc_messages(model):
    """64 gRPC streams at 50 tokens a second, one token a message; Triton's figure leaves out its model's process"""
    with triton_servers(1, models=["ensemble"], token_s=0.02) as [triton], nginx([triton.grpc], "grpc") as proxy:
        [theirs] = await _for_each_token_us(
            Client("grpc", proxy.port, "ensemble"), [[triton.process.pid, proxy.pid]], 64
        )
    with router_on(model, 1, TOKENS_50_A_SECOND, share_messages=False) as router:
        groups = [router.status()["router_pid"]], [router.workers[0]["pid"]]
        ours, worker = await _for_each_token_us(Client.of(router, "grpc"), groups, 64)
    show("router CPU for each token", ours, "µs")
    show("router and worker CPU for each token", ours + worker, "µs", theirs, "NGINX and Triton")


async def relay(model):
    """in front of an existing server (another router, on sim), beside NGINX in front of the same one"""
    with router_on(model, 2, TOKENS_50_A_SECOND, share_messages=False) as server:
        for api, engine, address in (("completions", "openai", server.url), ("grpc", "triton", server.grpc)):
            with (
                serving({"front": {"engine": engine, "urls": [address]}}, echo_log=False) as front,
                nginx([address.removeprefix("http://")], "grpc" if api == "grpc" else "http") as proxy,
            ):
                streams = partial(_for_each_token_us, streams=64 if api == "grpc" else 128)
                for unit, measure in (("event", streams), ("request", _for_each_request_us)):
                    await _beside_nginx(f"CPU for each {unit}, {api}", measure, api, front, proxy)
                for way in ("grpc-unary", "grpc-open") if api == "grpc" else ():
                    await _beside_nginx(f"CPU for each request, {way}", _for_each_request_us, way, front, proxy)
        with bare_grpcio(server.grpc) as bare, nginx([server.grpc], "grpc") as proxy:
            title = "CPU for each request, grpcio alone"
            await _in_turns(title, _for_each_request_us, "grpc", bare.port, bare.pid, proxy)


async def first_token(model):
    """100 requests a second to an engine that takes no time, less the time to ask a worker over its own link"""
    times_ms = defaultdict(list)

    async def directly():
        started_s = time.monotonic()
        await worker.next_output(worker.start(random.sample(range(4000), 20), max_tokens=1))
        return time.monotonic() - started_s

    async def through(client):
        answer = await client.ask(words(20), 1)
        assert answer.whole
        return answer.first_s

    async with AsyncExitStack() as stack:
        process = stack.enter_context(worker_process(engine_spec("sim", model, engine_args=INSTANT)))
        worker = await stack.enter_async_context(connect(process))
        router = stack.enter_context(router_on(model, 1, INSTANT))
        ways = {"": directly}
        for api in (*STREAMED, "grpc-open"):
            ways[api] = partial(through, await stack.enter_async_context(Client.of(router, api)))
        for api, way in [*ways.items()] * 10:  # in turns, since a shared machine's speed drifts
            for _ in range(60):
                await asyncio.sleep(0.01)
                times_ms[api].append(await way() * 1e3)
    show("a worker alone, given token ids, p50", floor_ms := median(times_ms.pop("")), "ms")
    for api, taken_ms in times_ms.items():
        show(f"added to the first token, {api}, p50", median(taken_ms) - floor_ms, "ms")
        show(f"added to the first token, {api}, p99", percentile(taken_ms, 0.99) - floor_ms, "ms")


async def interfaces(model):
    """whole calls, one at a time, on an engine that takes no time: ms for prompt/answer sizes 20/20, 1k/200, 10k/2k"""
    calls = [(api, False) for api in ("grpc-unary", "infer", "generate", "completions", "chat")] + [
        (a, True) for a in STREAMED
    ]
    with router_on(model, 1, INSTANT) as own:
        await _time_calls("our workers", own, calls)
        with serving({"front": {"engine": "openai", "urls": [own.url]}}, echo_log=False) as front:
            await _time_calls(
                "through a second router", front, [call for call in calls if call[0] in ("completions", "chat")]
            )
        with serving({"front": {"engine": "triton", "urls": [own.grpc]}}, echo_log=False) as front:
            await _time_calls(
                "through a second router", front, [call for call in calls if call[0] not in ("completions", "chat")]
            )


async def _time_calls(title, router, calls):
    for api, stream in calls:
        times_ms = []
        async with Client.of(router, api) as client:
            for prompt_tokens, max_tokens in ((20, 20), (1000, 200), (10_000, 2000)):
                answers = [await client.ask(words(prompt_tokens), max_tokens, stream) for _ in range(7)]
                assert all(answer.whole for answer in answers), api
                times_ms.append(median(answer.times_s[-1] - answer.sent_s for answer in answers) * 1e3)
                await asyncio.sleep(0)
        print(
            f"  {f'{title}, {api}' + ', streamed' * stream:56}" + "".join(f"{ms:9.1f}" for ms in times_ms), flush=True
        )
