"""What a token, an event and a request cost."""

import asyncio
from statistics import median

from scripts.benchmark.tools import (
    INSTANT,
    STREAMED,
    TOKENS_50_A_SECOND,
    Client,
    cpu_s,
    nginx,
    percentile,
    router_on,
    show,
    words,
)
from tests.support.router import serving
from tests.support.tritonserver import triton_servers

STREAMS, TOKENS = 128, 250


async def _cost_us(client, groups, work):
    """The CPU time of each group of processes, for each unit of the work, after a short warm-up."""
    async with client:
        await client.many(8, 8, 2, over_s=0)
        before = [cpu_s(*pids) for pids in groups]
        units = await work(client)
        return [(cpu_s(*pids) - earlier) / units * 1e6 for pids, earlier in zip(groups, before, strict=True)]


def _streaming(streams=STREAMS):
    async def work(client):
        answers = await client.many(streams, 32, TOKENS)
        assert all(answer.messages >= TOKENS for answer in answers), "tokens shared messages"
        return streams * TOKENS

    return work


async def events(model):
    """128 streams at 50 tokens a second, one token an event; NGINX relays the same events in the same run"""
    with router_on(model, 2, TOKENS_50_A_SECOND, share_messages=False) as router:
        with nginx([f"127.0.0.1:{router.listen['http_port']}"]) as proxy:
            for api in STREAMED[:3]:
                groups = [router.status()["router_pid"]], [proxy.pid]
                ours, theirs = await _cost_us(Client(api, proxy.port), groups, _streaming())
                show(f"router CPU for each token, {api}", ours, "µs", theirs)


async def grpc_messages(model):
    """64 gRPC streams at 50 tokens a second, one token a message; Triton's figure leaves out its model's process"""
    with triton_servers(1, models=["ensemble"], token_s=0.02) as [triton], nginx([triton.grpc], "grpc") as proxy:
        [theirs] = await _cost_us(
            Client("grpc", proxy.port, "ensemble"), [[triton.process.pid, proxy.pid]], _streaming(64)
        )
    with router_on(model, 1, TOKENS_50_A_SECOND, share_messages=False) as router:
        groups = [router.status()["router_pid"]], [router.workers[0]["pid"]]
        ours, worker = await _cost_us(Client.of(router, "grpc"), groups, _streaming(64))
    show("router CPU for each token", ours, "µs")
    show("router and worker CPU for each token", ours + worker, "µs", theirs, "NGINX and Triton")


async def relay(model):
    """in front of an existing server (another router, on sim), beside NGINX in front of the same one"""

    async def requests(client):
        return len(await client.many(1500, 200, 1, over_s=5, stream=False))

    with router_on(model, 2, TOKENS_50_A_SECOND, share_messages=False) as server:
        for api, engine, address in (("completions", "openai", server.url), ("grpc", "triton", server.grpc)):
            with (
                serving({"front": {"engine": engine, "urls": [address]}}, echo_log=False) as front,
                nginx([address.removeprefix("http://")], "grpc" if api == "grpc" else "http") as proxy,
            ):
                for unit, work in (("event", _streaming()), ("request", requests)):
                    [ours] = await _cost_us(Client.of(front, api), [[front.status()["router_pid"]]], work)
                    [theirs] = await _cost_us(Client(api, proxy.port), [[proxy.pid]], work)
                    show(f"CPU for each {unit}, {api}", ours, "µs", theirs)


async def first_token(model):
    """100 requests a second to an engine that takes no time, so all of it is added by the client, router and link"""
    with router_on(model, 2, INSTANT) as router:
        for api in STREAMED:
            async with Client.of(router, api) as client:
                waits_ms = [answer.first_s * 1e3 for answer in await client.many(500, 20, 1, over_s=5)][20:]
            show(f"first token, {api}, p50", median(waits_ms), "ms")
            show(f"first token, {api}, p99", percentile(waits_ms, 0.99), "ms")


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
