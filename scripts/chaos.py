"""python -m scripts.chaos [--minutes 20] [--requests N] [--seed 1]

Sends requests through every API to sim workers while killing and freezing workers and ranks, reloading, restarting and
disconnecting. Every request that was not cancelled must get exactly its undisturbed text, and nothing may be left over.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
import grpc
import psutil
import uvloop
from tritonclient.grpc import service_pb2 as pb

from scripts.benchmark.tools import grpc_request, rss_mb, words
from tests.support.files import write_adapter, write_tiny_model
from tests.support.mpi import private_launcher
from tests.support.router import alive, serving, sim, wait_for

APIS = ("grpc", "grpc-unary", "generate", "generate_stream", "completions", "chat")
FAULTS = ("kill a worker", "kill a rank", "freeze a worker", "freeze a rank", "reload", "restart")
REQUESTS_PER_MINUTE = 5500
MOST_GROWTH_MB = 15  # from the end of the first quarter of the run to its end


class Clients:
    def __init__(self, router):
        self._http = aiohttp.ClientSession(router.url, connector=aiohttp.TCPConnector(limit=0))
        self._channel = grpc.aio.insecure_channel(router.grpc)

    async def close(self):
        await self._http.close()
        await self._channel.close()

    async def ask(self, api, model, prompt, max_tokens):
        if api.startswith("grpc"):
            return await self._grpc(grpc_request(prompt, max_tokens, api == "grpc", model).SerializeToString(), api)
        body = {"max_tokens": max_tokens, "stream": api != "generate"}
        if api == "completions":
            path, body = "/v1/completions", body | {"model": model, "prompt": prompt}
        elif api == "chat":
            path, body = (
                "/v1/chat/completions",
                body | {"model": model, "messages": [{"role": "user", "content": prompt}]},
            )
        else:
            path, body = f"/v2/models/{model}/{api}", body | {"text_input": prompt}
        async with self._http.post(path, json=body) as response:
            lines = (await response.text()).removesuffix("data: [DONE]\n\n").split("\n\n")
        return "".join(_text(json.loads(line.removeprefix("data: "))) for line in lines if line)

    async def _grpc(self, request, api):
        if api == "grpc-unary":
            reply = await self._channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(request)
            return pb.ModelInferResponse.FromString(reply).raw_output_contents[0][4:].decode()
        call, text = (
            self._channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")(iter([request])),
            "",
        )
        try:
            async for message in call:
                reply = pb.ModelStreamInferResponse.FromString(message)
                text += reply.error_message or reply.infer_response.raw_output_contents[0][4:].decode()
        finally:
            call.cancel()
        return text


def _text(event):
    if "choices" not in event:
        return event.get("text_output", str(event))
    [choice] = event["choices"]
    return choice["text"] if "text" in choice else choice["delta"].get("content") or ""


class Chaos:
    def __init__(self, router, config, seed):
        self.router, self.config, self.rng = router, config, random.Random(seed)
        self.counts, self.wrong, self.memory_mb = Counter(), [], []

    async def run(self, seconds, requests, adapters, fault_every_s):
        rng, clients = self.rng, Clients(self.router)
        random.seed(rng.random())
        cases = [
            (rng.choice(APIS), rng.choice(["m", *adapters]), words(rng.randrange(1, 300)), rng.randrange(1, 60))
            for _ in range(240)
        ]
        expected = dict(zip(cases, await asyncio.gather(*(clients.ask(*case) for case in cases)), strict=True))
        assert len(set(expected.values())) > 200, expected
        faults, tasks = asyncio.create_task(self._make_faults(fault_every_s)), set()
        started_s, pid = time.monotonic(), self.router.status()["router_pid"]
        for index in range(requests):
            await asyncio.sleep(started_s + seconds * index / requests - time.monotonic())
            case, leaves_s = rng.choice(cases), rng.uniform(0, 0.2) if rng.random() < 0.05 else None
            tasks.add(task := asyncio.create_task(self._one(clients, case, expected[case], leaves_s)))
            task.add_done_callback(tasks.discard)
            if index % (requests // 20) == 0:
                self.memory_mb.append(round(rss_mb(pid)))
        self.over = True
        await asyncio.gather(faults, *tasks)
        await clients.close()
        assert self.router.status()["router_pid"] == pid, "the router died"

    async def _one(self, clients, case, expected, leaves_s):
        try:
            text = await asyncio.wait_for(clients.ask(*case), leaves_s or 240)
        except Exception as error:
            text = None if leaves_s and isinstance(error, TimeoutError) else repr(error)
        self.counts["cancelled" if text is None else "right" if text == expected else "wrong"] += 1
        if text not in (None, expected):
            self.wrong.append((case[0], text[-300:]))

    async def _make_faults(self, every_s):
        self.over, deck = False, []
        while not self.over:
            deck = deck or self.rng.sample(FAULTS, len(FAULTS))
            await asyncio.sleep(self.rng.uniform(0.5, 1.5) * every_s)
            if await asyncio.to_thread(self._fault, deck[-1]):
                self.counts[deck.pop()] += 1

    def _fault(self, kind):
        ready = [worker for worker in self.router.workers if worker["state"] == "ready"]
        if len(ready) < 2:
            return False
        victim = self.rng.choice(ready)
        if kind == "reload":
            self.config["models"]["m"]["replicas"] = 7 - self.config["models"]["m"]["replicas"]
            self.router.write_config(self.config)
            return self.router.cli("reload", check=False).returncode == 0
        if kind == "restart":
            return self.router.cli("restart", victim["id"], check=False).returncode == 0
        with suppress(psutil.Error, IndexError):
            ranks = psutil.Process(victim["pid"]).children()
            for process in [self.rng.choice(ranks)] if "rank" in kind else [psutil.Process(victim["pid"]), *ranks]:
                process.send_signal(signal.SIGKILL if "kill" in kind else signal.SIGSTOP)
            return True


def run(seconds, requests, seed, fault_every_s=4.0):
    with tempfile.TemporaryDirectory() as folder:
        model, temporary = write_tiny_model(Path(folder, "model")), Path(folder, "t")
        temporary.mkdir()
        adapters = [write_adapter(Path(folder, "adapters", f"lora-{n}"), model, n).name for n in range(24)]
        settings = {
            "tensor_parallel": 2,
            "mpirun": private_launcher("mpich", "mpiexec.gforker"),
            "engine_args": {"disk_load_s": 0.005},
        }
        settings |= {"stall_s": 2, "prefill_stall_s": 3, "adapters": {"dir": f"{folder}/adapters", "gpu_slots": 8}}
        config = {"models": {"m": sim(model, 4, **settings)}}
        with serving(**config, env={"TMPDIR": str(temporary)}, echo_log=False) as router:
            chaos = Chaos(router, config, seed)
            uvloop.run(chaos.run(seconds, requests, adapters, fault_every_s))
            print(dict(chaos.counts), f"\nthe router's memory through the run, in MB: {chaos.memory_mb}")
            assert not chaos.wrong, f"{chaos.wrong[:10]}\n{router.log[-3000:]}"
            _check_nothing_is_left(router, temporary)
            return chaos


def _check_nothing_is_left(router, temporary):
    router.wait_ready()
    router.wait_idle()
    assert not any(worker["adapter_tiers"]["running"] or worker["kv_used_tokens"] for worker in router.workers)
    wait_for(lambda: len(router.descendants()) == 2 + 4 * len(router.workers), "only the processes in use to be left")
    processes = router.descendants()
    router.process.terminate()
    assert router.process.wait(60) == 0 and not any(map(alive, processes)) and not os.listdir(temporary)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--requests", type=int, help=f"default: {REQUESTS_PER_MINUTE} for each minute")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    requests = arguments.requests or round(REQUESTS_PER_MINUTE * arguments.minutes)
    memory_mb = run(60 * arguments.minutes, requests, arguments.seed).memory_mb
    assert memory_mb[-1] - memory_mb[len(memory_mb) // 4] <= MOST_GROWTH_MB, "the router's memory grew"
    print("Every request that was not cancelled got its undisturbed text, and nothing was left.")
