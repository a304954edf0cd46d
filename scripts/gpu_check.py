"""Checks the router on one real GPU, with the torch engine and generated weights. docs/gpus.md has results."""

import argparse
import asyncio
import gc
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import numpy as np
import peft
import psutil
import pynvml
import torch
import transformers
import tritonclient.grpc as triton
import yaml
from safetensors.torch import load_file, save_file
from tritonclient.utils import np_to_triton_dtype

from router.supervisor.gpus import find_gpus

GIB = 2**30
WORKERS, SLOTS, RANK = 3, 4, 16
TOLERANCE = 1.0  # in log probability; the reference rounds to bfloat16 too, and in other kernels
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
LLAMA_1B, LLAMA_8B, TINY = (2048, 8192, 16, 32, 8), (4096, 14336, 32, 32, 8), (64, 128, 2, 4, 2)
CATALOGUE, CHATS, LONG_TOKENS = 48, 40, 2200  # the last is more than one slice
failures = []


def check(passed, message):
    print(f"{'ok    ' if passed else 'FAILED'} {message}", flush=True)
    if not passed:
        failures.append(message)


def wait_for(condition, timeout_s):
    give_up = time.monotonic() + timeout_s
    while not (met := condition()) and time.monotonic() < give_up:
        time.sleep(0.05)
    return met


def generate_weights(folder, options, adapters, layers=LLAMA_1B, positions=4096):
    """Returns peft's model with the first few adapters, which is the reference."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
    sizes = dict(zip(SIZES, TINY if options.cpu else layers, strict=True))
    spread = 3 * sizes["hidden_size"] ** -0.5  # gives logits a spread of 3, near a trained model's
    config = transformers.LlamaConfig(**sizes, vocab_size=len(tokenizer), max_position_embeddings=positions)
    config.bos_token_id = config.eos_token_id = tokenizer.eos_token_id
    torch.manual_seed(0)
    with torch.device("cpu" if options.cpu else "cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype="float32" if options.cpu else "bfloat16")
    torch.nn.init.normal_(model.lm_head.weight, std=spread)
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    lora = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear", init_lora_weights=False)
    with torch.device(model.device):
        model = peft.get_peft_model(model, lora)
        for number in range(adapters):
            model.add_adapter(name := f"a{number}", lora)
            model.save_pretrained(folder / "adapters", selected_adapters=[name], save_embedding_layers=False)
            if number >= 3 * SLOTS:
                model.delete_adapter(name)
    return model.eval()


class Router:
    def __init__(self, folder, options, gpu):
        self.folder = folder
        sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
        self.http, self.grpc, self.metrics = (each.getsockname()[1] for each in sockets)
        for each in sockets:
            each.close()
        self.model = {"engine": "torch", "model": str(folder / "model"), "replicas": WORKERS, "max_batch_size": 64}
        self.model |= {"gpus": [gpu.index], "gpu_memory_gib": options.budget_gib} if gpu else {"gpus": []}
        self.model["adapters"] = {"dir": str(folder / "adapters"), "gpu_slots": SLOTS, "max_rank": RANK}
        self.env = os.environ | {"XDG_STATE_HOME": str(folder / "state"), "COLUMNS": "110"}

    def configure(self, **changes):
        listen = {"http_port": self.http, "grpc_port": self.grpc, "metrics_port": self.metrics}
        path = self.folder / "router.yaml"
        path.write_text(yaml.safe_dump({"listen": listen, "models": {"m": self.model | changes}}))
        return ["--config", str(path)]

    def run(self, *arguments):
        command = [sys.executable, "-m", "router", *arguments, "--metrics-port", str(self.metrics)]
        return subprocess.run(command, env=self.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def workers(self):
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{self.metrics}/admin/status") as response:
            return json.load(response)["workers"]
        return []

    @contextmanager
    def serving(self):
        def settled():
            states = {worker["state"] for worker in self.workers()}
            return process.poll() is not None or states == {"ready"} or "backoff" in states

        start_s, log = time.monotonic(), self.folder / "log"
        with log.open("w") as output:
            command = [sys.executable, "-m", "router", "serve", *self.configure()]
            process = subprocess.Popen(command, env=self.env, stdout=output, stderr=output)
        try:
            wait_for(settled, 600)
            if {worker["state"] for worker in self.workers()} != {"ready"}:
                raise SystemExit("the workers did not start")
            print(f"{len(self.workers())} worker(s) were ready in {time.monotonic() - start_s:.0f} s", flush=True)
            for worker in self.workers():
                test = worker["self_test"]
                sound = len(test["passed"]) == 2 and not test["switched_off"] and test["seconds"] <= 10
                found = f"{test['seconds']:.1f} s; an adapter's first use took {test['adapter_load_s']:.3f} s"
                check(sound, f"{worker['id']} passed its self-test in {found} {test['switched_off'] or ''}")
            yield process
        except BaseException:
            print(log.read_text()[-5000:])
            raise
        finally:
            processes = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            process.kill()
            process.wait()
            psutil.wait_procs(processes, 30)  # they hold the GPU's memory


def ask(router, prompt, adapter, tokens=32):
    """Through tritonclient: the worker that answered, and its tokens."""
    values = {"input_ids": np.array([prompt], "int32"), "request_output_len": np.array([[tokens]], "int32")}
    values |= {"end_id": np.array([[-1]], "int32"), "exclude_input_in_output": np.array([[True]])}
    values |= {"lora_name": np.array([[adapter]], object)} if adapter else {}
    inputs = [
        triton.InferInput(name, list(value.shape), np_to_triton_dtype(value.dtype)).set_data_from_numpy(value)
        for name, value in values.items()
    ]
    with triton.InferenceServerClient(f"127.0.0.1:{router.grpc}") as client:
        result = client.infer("tensorrt_llm", inputs)
    return result.get_response().parameters["router_worker"].string_param, result.as_numpy(
        "output_ids"
    ).ravel().tolist()


@torch.no_grad()
def shortfalls(model, prompt, tokens, adapter):
    """How far each token is behind peft's own choice after the same tokens, in log probability."""
    ids = torch.tensor([prompt + tokens], device=model.device)
    logits = model(input_ids=ids, adapter_names=[adapter or "__base__"]).logits[0, len(prompt) - 1 : -1].float()
    return (logits.max(-1).values - logits[range(len(tokens)), tokens]).cpu().numpy()


def check_answers(model, asked, answers):
    own = [shortfalls(model, p, tokens, adapter) for (p, adapter), (_, tokens) in zip(asked, answers, strict=True)]
    own = np.concatenate(own)
    message = (
        f"{len(own)} tokens: {np.mean(own == 0):.1%} are peft's own choice, and the worst is {own.max():.3f} behind"
    )
    check(len(own) == 32 * len(asked) and own.max() <= TOLERANCE, message)
    wrong = min(
        shortfalls(model, prompt, tokens, "a1" if adapter == "a0" else "a0").max()
        for (prompt, adapter), (_, tokens) in zip(asked, answers, strict=True)
    )
    check(wrong > TOLERANCE, f"against the wrong adapter every answer fails that test, by {wrong:.1f} or more")


def check_plans(router, gpu):
    plan = router.run("check", *router.configure())
    print(plan.stdout)
    check(plan.returncode == 0, "`check` accepts three workers")
    if gpu:
        refusal = router.run("check", *router.configure(gpu_memory_gib=gpu.total_bytes / GIB / 2))
        refused = refusal.returncode == 1 and "gpu_memory_gib" in refusal.stdout
        check(refused, f"`check` refuses three halves of the GPU: {refusal.stdout.strip()}")


def check_serving(router, model, gpu, options):
    handle = gpu and pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)

    def used_gib():
        return pynvml.nvmlDeviceGetMemoryInfo(handle).used / GIB if gpu else 0

    def held_gib():
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle) if gpu else []
        return {each.pid: (each.usedGpuMemory or 0) / GIB for each in processes}

    rng, names = random.Random(0), [None, *(f"a{n}" for n in range(3 * SLOTS))]
    lengths = (8, 100) if options.cpu else (8, 100, 700, 3000)
    asked = [([rng.randrange(100, 30_000) for _ in range(n)], name) for n in lengths * 2 for name in names]
    before, others = used_gib(), held_gib()
    with router.serving() as supervisor:
        with ThreadPoolExecutor(48) as threads:
            answers = list(threads.map(lambda each: ask(router, *each), asked))
        served = [sum(worker == each["id"] for worker, _ in answers) for each in router.workers()]
        check(all(served), f"tritonclient got {len(answers)} answers on {len(names) - 1} adapters; by worker, {served}")
        start_s, verified = time.monotonic(), router.run("verify")
        print(verified.stdout)
        check(verified.returncode == 0, f"`verify` ran for {time.monotonic() - start_s:.0f} s")
        check(not any(worker["restarts"] for worker in router.workers()), "no worker was restarted")
        taken = used_gib() - before
        if gpu:  # torch keeps what it has allocated, so these are the peaks
            each = [round(size, 2) for pid, size in held_gib().items() if pid not in others]
            within = 0 < taken <= WORKERS * options.budget_gib and max(each, default=0) <= options.budget_gib
            check(within, f"workers with {options.budget_gib:g} GiB each hold {taken:.2f} GiB; by process, {each}")
        processes, start_s = psutil.Process(supervisor.pid).children(recursive=True), time.monotonic()
        supervisor.kill()
        freed = wait_for(lambda: used_gib() - before < 0.05 and not any(map(running, processes)), 30)
        left = (
            f"{sum(map(running, processes))} of {len(processes)} processes and {used_gib() - before:.2f} GiB are left"
        )
        check(freed, f"{time.monotonic() - start_s:.1f} s after SIGKILL of the supervisor, {left}")
    check_answers(model, asked, answers)


def add_adapter(folder, name, rank):
    """With a0's modules and spread. peft would take seconds over each on a large model."""
    config = json.loads((folder / "a0/adapter_config.json").read_text()) | {"r": rank, "lora_alpha": rank}
    tensors = {}
    for key, values in load_file(folder / "a0/adapter_model.safetensors").items():
        shape = (rank, values.shape[1]) if "lora_A" in key else (values.shape[0], rank)
        spread = float(values[:64, :64].std()) * (RANK / rank) ** 0.25
        tensors[key] = (torch.randn(shape, device=torch.accelerator.current_accelerator(True)) * spread).bfloat16()
    (hidden := folder / f".{name}").mkdir()
    save_file(tensors, hidden / "adapter_model.safetensors")
    (hidden / "adapter_config.json").write_text(json.dumps(config))
    hidden.rename(folder / name)


def most_at_once(router, work, count):
    """What `work` returns, and the highest `count` of the worker meanwhile."""
    with ThreadPoolExecutor(1) as thread:
        done, most = thread.submit(work), 0
        while not done.done():
            most = max(most, count(router.workers()[0]))
            time.sleep(0.05)
        return done.result(), most


def open_chat(router):
    """With no limit on its length. It is left after 100 events, as random weights seldom end an answer."""
    body = {"messages": [{"role": "user", "content": "Hello"}], "stream": True, "ignore_eos": True}
    url, headers = f"http://127.0.0.1:{router.http}/v1/chat/completions", {"content-type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
        for _ in itertools.islice(response, 200):
            pass


def check_defaults(folder, options, gpu):
    """One worker with Llama-3.1-8B's layers and context, and no setting but where its adapters are."""
    generate_weights(folder, options, 1, LLAMA_8B, 131072)
    for number in range(1, CATALOGUE):
        add_adapter(folder / "adapters", f"a{number}", RANK)
    gc.collect()
    torch.cuda.empty_cache()
    router = Router(folder, options, gpu)
    router.model = {"engine": "torch", "model": str(folder / "model"), "gpus": [gpu.index] if gpu else []}
    router.model |= {"replicas": 1, "adapters": {"dir": str(folder / "adapters")}}
    if gpu:
        memory = json.loads(router.run("check", "--json", *router.configure()).stdout)["models"][0]["workers"][0][
            "memory"
        ]
        share = memory["adapters_bytes"] / memory["kv_cache_bytes"]
        check(
            share <= 0.1,
            f"the default slots take {memory['adapters_bytes'] / GIB:.1f} GiB, {share:.1%} of the KV cache",
        )
    rng = random.Random(1)
    asked = [([rng.randrange(100, 30_000) for _ in range(20)], f"a{n}") for n in range(CATALOGUE)]
    with router.serving(), ThreadPoolExecutor(CATALOGUE + 1) as threads:

        def ask_all(cases):
            return list(threads.map(lambda each: ask(router, *each), cases))

        ask_all([(prompt, name, 1) for prompt, name in asked])  # reads them in
        answers, most = most_at_once(router, lambda: ask_all(asked), lambda w: len(w["adapter_tiers"]["running"]))
        check(most == CATALOGUE, f"{most} adapters ran at once, in {router.workers()[0]['gpu_slots']} slots")
        add_adapter(folder / "adapters", "large", 64)
        asked += [(asked[0][0], "large")]
        answers += ask_all(asked)[-1:]
        _, most = most_at_once(router, lambda: list(threads.map(open_chat, CHATS * [router])), lambda w: w["in_flight"])
        kv_tokens = router.workers()[0]["kv_cache_tokens"]
        check(most == CHATS, f"{most} chats with no `max_tokens` ran at once in {kv_tokens:,} KV tokens")
        _, long = ask(router, asked[0][0], None, LONG_TOKENS)
        check(not router.workers()[0]["restarts"], "a rank-64 adapter that came later was served with no restart")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", device_map="cuda" if gpu else "cpu")
    model, kept = peft.PeftModel.from_pretrained(model, folder / "adapters/a0", "a0"), (0, 1, CATALOGUE - 1, CATALOGUE)
    for at in kept[1:]:
        model.load_adapter(folder / "adapters" / asked[at][1], asked[at][1])
    check_answers(model.eval(), [asked[at] for at in kept], [answers[at] for at in kept])
    behind = shortfalls(model, asked[0][0], long, None)
    whole = len(long) == LONG_TOKENS and behind.max() <= TOLERANCE
    found = f"{np.mean(behind == 0):.1%} are the model's own choice, and the worst is {behind.max():.3f} behind"
    check(whole, f"of {len(long)} tokens made in slices, {found}")


def running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


async def offer(router, rate, seconds, adapters, seed):
    """Open loop: Poisson arrivals, Zipf adapters. Returns each request's seconds to its first token and its last."""
    rng, arrivals, at_s = random.Random(seed), [], 0.0
    while (at_s := at_s + rng.expovariate(rate)) < seconds:
        (adapter,) = rng.choices(range(adapters), [1 / (n + 1) for n in range(adapters)])
        prompt = " ".join(rng.choices(["sea", "hill", "road", "tree", "town"], k=rng.randint(50, 300)))
        body = {"text_input": prompt, "max_tokens": rng.randint(16, 48), "lora_name": f"a{adapter}"}
        arrivals.append((at_s, body | {"end_id": -1, "stream": True}))

    async def send(session, at_s, body):
        await asyncio.sleep(start_s + at_s - time.monotonic())
        url, times_s = f"http://127.0.0.1:{router.http}/v2/models/ensemble/generate_stream", []
        async with session.post(url, json=body) as response:
            async for line in response.content:
                if line.strip():
                    if response.status != 200 or "error" in json.loads(line.removeprefix(b"data: ")):
                        raise SystemExit(f"a request failed: {line!r}")
                    times_s.append(time.monotonic() - start_s - at_s)
        return times_s[0], times_s[-1]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        start_s = time.monotonic()
        return np.array(await asyncio.gather(*(send(session, *arrival) for arrival in arrivals)))


def compare_policies(router, options):
    policies = ["cost", "least_requests"]
    with router.serving():
        print(f"{WORKERS} workers with {SLOTS} slots each, {options.adapters} adapters, {options.seconds:g} s a run")
        print("| Requests/s | Policy | Requests | First within 1 s | First token p50, p95 (s) | Whole p50, p95 (s) |")
        asyncio.run(offer(router, min(options.rates), options.seconds / 2, options.adapters, seed=-1))  # a warm-up
        for seed, rate in enumerate(options.rates):
            for policy in policies:
                router.configure(policy=policy)
                router.run("reload").check_returncode()
                first, whole = asyncio.run(offer(router, rate, options.seconds, options.adapters, seed)).T
                spreads = " | ".join("{:.2f}, {:.2f}".format(*np.percentile(each, [50, 95])) for each in (first, whole))
                print(f"| {rate:g} | {policy} | {len(first)} | {np.mean(first <= 1):.0%} | {spreads} |", flush=True)
            policies.reverse()  # so that neither always inherits the other's slots


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--budget-gib", type=float, default=6, help="GPU memory for each of the three workers")
    parser.add_argument("--cpu", action="store_true", help="rehearse with a tiny model and no GPU")
    parser.add_argument("--policies", action="store_true", help="compare routing policies, in place of the checks")
    parser.add_argument("--rates", type=float, nargs="+", default=[4, 8, 12], help="requests a second, for --policies")
    parser.add_argument("--seconds", type=float, default=20, help="of each run, for --policies")
    parser.add_argument("--adapters", type=int, default=48, help="for --policies")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # so that the router is stopped too
    transformers.logging.disable_progress_bar()
    gpus = [] if options.cpu else find_gpus()
    if not gpus and not options.cpu:
        raise SystemExit("NVML finds no GPU; --cpu rehearses without one")
    gpu = gpus[0] if gpus else None
    print(f"torch {torch.__version__}, transformers {transformers.__version__}, peft {peft.__version__}")
    if gpu:
        seen = {f"GPU-{torch.cuda.get_device_properties(n).uuid}" for n in range(torch.cuda.device_count())}
        check(seen == {each.uuid for each in gpus}, f"NVML and CUDA find the same {len(gpus)} GPU(s); using {gpu.name}")
    with tempfile.TemporaryDirectory() as name:
        model = generate_weights(Path(name), options, options.adapters if options.policies else 3 * SLOTS)
        router = Router(Path(name), options, gpu)
        if options.policies:
            compare_policies(router, options)
        else:
            check_plans(router, gpu)
            check_serving(router, model, gpu, options)
            del model
            check_defaults(Path(name, "defaults"), options, gpu)
    sys.exit(f"{len(failures)} check(s) failed" if failures else 0)


if __name__ == "__main__":
    main()
