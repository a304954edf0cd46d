"""Real programs: scripts/install_vllm; AIPERF=/path/to/aiperf pytest -m optin tests/openai_servers"""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest

from tests.openai_servers.conftest import complete, counts_of, sdk, servers, text_of
from tests.support.cutting import cutting, gist_of
from tests.support.files import smol_folder, write_adapter, write_tiny_model
from tests.support.peers import PEERS
from tests.support.router import LENDING, free_port, http, serving, wait_for
from tests.support.scripted_model import STEPS, TOOLS, as_greedy, write_scripted_model

pytestmark = [pytest.mark.optin, pytest.mark.timeout(900)]

VLLM_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
}


def program(variable):
    return os.environ.get(variable) or pytest.skip(f"set {variable} to the program's path")


def vllm_program():
    installed = PEERS / "vllm/bin/vllm"
    return str(installed) if installed.exists() and "VLLM" not in os.environ else program("VLLM")


@contextmanager
def vllm(*options, model=None):
    """SmolLM2, which may not be ready yet. In float32, its greedy text does not depend on what shares the batch."""
    port = free_port()
    usual = f"--host 127.0.0.1 --port {port} --dtype float32 --max-model-len 512 --max-num-seqs 16 --enforce-eager"
    command = [
        vllm_program(),
        "serve",
        model or smol_folder(weights=True),
        "--served-model-name",
        "m",
        *usual.split(),
        *options,
    ]
    process = subprocess.Popen(command, env=os.environ | VLLM_ENV, start_new_session=True)
    try:
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", process=process)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until_up(server):
    def healthy():
        assert server.process.poll() is None, "vLLM has exited"
        with suppress(OSError):
            return http(f"{server.url}/health").status == 200
        time.sleep(1)

    wait_for(healthy, "vLLM", 600)


@pytest.fixture(scope="module")
def survivor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    names = ("lender", "borrower")
    adapters = [
        f"{n}={write_adapter(folder / n, smol_folder(), seed, 8, strength=0.01)}" for seed, n in enumerate(names)
    ]
    with vllm("--enable-lora", "--max-loras", "2", "--max-lora-rank", "8", "--lora-modules", *adapters) as server:
        yield server


PATTERNS = ("你好世界，", "😀🎉 ", "# Title\n\n\n\n", "龘靐 \t", "👩‍👩‍👧\n \n")  # noqa: RUF001
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def repeating(number, tokens, **fields):
    """A greedy request whose answer goes on with whitespace, or with characters of several tokens."""
    text = f"{number}. " + PATTERNS[number % len(PATTERNS)] * 4
    messages = [{"role": "user", "content": "Repeat this for ever."}, {"role": "assistant", "content": text}]
    chat = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    body = {"model": "m", "temperature": 0, "max_tokens": tokens, "stream": True, "ignore_eos": True} | fields
    return (CHAT, body | chat) if number % 4 < 3 else (COMPLETIONS, body | {"prompt": text})


def gist(response):
    """The text, the tokens that have logprobs, the finish and the usage."""
    bodies = response.events or [response.json]
    assert response.status == 200 and "error" not in bodies[-1], response.body[-500:]
    choices = [choice for body in bodies for choice in body["choices"]]
    text = "".join(c.get("text") or (c.get("delta") or c.get("message") or {}).get("content") or "" for c in choices)
    logprobs = [choice["logprobs"] for choice in choices if choice["logprobs"]]
    tokens = sum(len(entry.get("content") or entry["tokens"]) for entry in logprobs)
    usage = bodies[-1].get("usage") or {}
    return text, tokens, choices[-1]["finish_reason"], usage.get("prompt_tokens"), usage.get("completion_tokens")


def total(url, metric):
    lines = http(f"{url}/metrics").body.decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(metric))


def direct_gists(server, calls):
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(lambda call: gist(http(server.url + call[0], call[1])), calls))


def test_vllms_answers_and_counts_pass_unchanged(survivor):
    wait_until_up(survivor)
    with serving({"m": servers(survivor)}) as router:
        for number in (0, 3):
            route, body = repeating(number, 12)
            prompt_tokens = direct_gists(survivor, [(route, body | {"stream": False})])[0][3]
            response = router.post(route, body)
            ours, theirs = response.events, http(survivor.url + route, body).events
            assert {key for event in ours for key in event} == {key for event in theirs for key in event}
            assert [event["choices"] for event in ours] == [event["choices"] for event in theirs]
            assert counts_of(router, response) == (prompt_tokens, 12)


@pytest.mark.parametrize("how", ["engine", "tree", "sigterm"])
def test_no_request_is_lost_with_a_vllm(survivor, how):
    usage = {"stream_options": {"include_usage": True}}
    kinds = [usage, usage | {"stop": ["never said"]}, {"stream": False}, {"logprobs": True}, {}, {"stream": False}]
    calls = [repeating(number, 48, **kinds[number % 6]) for number in range(12)]
    with vllm() as victim, ThreadPoolExecutor(len(calls)) as threads:
        wait_until_up(survivor)
        expected = direct_gists(survivor, calls)
        wait_until_up(victim)
        with serving({"m": servers(victim, survivor, stall_s=120)}) as router:
            router.cli("drain", "m-1")
            answers = [threads.submit(router.post, *call) for call in calls]
            wait_for(lambda: total(victim.url, "vllm:generation_tokens_total") > 8 * len(calls), "tokens")
            router.cli("drain", "m-1", "--undo")
            if how == "engine":
                family = psutil.Process(victim.process.pid).children(recursive=True)
                next(one for one in family if "EngineCor" in one.name()).kill()
            else:
                os.killpg(victim.process.pid, signal.SIGKILL) if how == "tree" else victim.process.terminate()
            assert [gist(answer.result()) for answer in answers] == expected
            assert total(router.metrics_url, "router_resumes_total") >= 4


def test_paused_answers_on_vllm_equal_undisturbed_ones(survivor):
    count = int(os.environ.get("PAUSED_ANSWERS", "100"))
    calls = [repeating(number, 16, model="lender") for number in range(count)]
    wait_until_up(survivor)
    expected = direct_gists(survivor, calls)
    model = servers(survivor, max_batch_size=16, adapters={"gpu_slots": 1}, stall_s=120)
    with serving({"m": model}, latency_targets=LENDING) as router, ThreadPoolExecutor(4) as threads:
        gist(router.post(*calls[0]))
        time.sleep(1)  # so that the adapter counts as one that returns
        for start in range(0, len(calls), 4):
            answers = [threads.submit(router.post, *call) for call in calls[start : start + 4]]
            while not all(answer.done() for answer in answers):
                time.sleep(0.6)  # any point in an answer will do
                complete(router, model="borrower", max_tokens=1, stream=True)
            assert [gist(answer.result()) for answer in answers] == expected[start : start + 4]
        assert router.pauses() >= len(calls)


@pytest.fixture(scope="module")
def parsing(tmp_path_factory):
    """A vLLM that reasons, says a few words and calls two tools."""
    parsers = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3")
    with vllm(*parsers, model=write_scripted_model(tmp_path_factory.mktemp("scripted"))) as server:
        wait_until_up(server)
        yield server


def scripted(**fields):
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS, "temperature": 0}
    return body | {"stream": True, "stream_options": {"include_usage": True}} | fields


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"logprobs": True, "top_logprobs": 1, "return_token_ids": True},
        {"max_tokens": 30},
        {"stop": ["Paris"]},
        {"frequency_penalty": 0.1, "seed": 1, "temperature": 1},
        {"tools": None},
    ],
    ids=str,
)
def test_vllms_reasoning_and_calls_go_on_wherever_they_are_cut(parsing, fields):
    direct = http(parsing.url + CHAT, scripted(**fields))
    undisturbed = gist_of(direct)
    assert undisturbed["reasoning"] and undisturbed["content"] and (undisturbed["calls"] or "tools" in fields)
    with cutting(parsing.url) as proxy, serving({"m": servers(proxy)}) as router:
        for events in range(1, undisturbed["usage"][1]):
            proxy.cut_after = events
            assert gist_of(router.post(CHAT, scripted(**fields))) == undisturbed, events
        assert total(router.metrics_url, "router_resumes_total") > len(STEPS) / 3


def test_sampled_reasoning_and_calls_go_on_through_a_second_router(parsing):
    undisturbed = gist_of(http(parsing.url + CHAT, scripted()))
    with (
        serving({"m": servers(parsing)}) as second,
        cutting(second.url) as proxy,
        serving({"m": servers(proxy)}) as router,
    ):
        for events in range(1, len(STEPS)):
            proxy.cut_after = events
            response = router.post(CHAT, scripted(temperature=1))
            if "error" in response.events[-1]:  # where the next token has no text, one chosen by chance must come again
                assert events in (5, 6) and "did not repeat" in response.events[-1]["error"]["message"]
            else:
                gist = gist_of(response)
                assert gist | {kind: as_greedy(gist[kind]) for kind in ("reasoning", "content")} == undisturbed


def test_text_that_vllms_parser_holds_in_a_chat_without_tools_is_not_lost(tmp_path):
    body = scripted(tools=None, max_tokens=17, chat_template_kwargs={"enable_thinking": False})
    parsers = ("--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder", "--reasoning-parser", "qwen3")
    with vllm(*parsers, model=write_scripted_model(tmp_path)) as server, cutting(server.url) as proxy:
        wait_until_up(server)
        direct = http(server.url + CHAT, body | {"return_token_ids": True})
        assert direct.events[-2]["choices"][0]["delta"]["content"] == "<b>"  # its token is "b>"
        with serving({"m": servers(proxy)}) as router:
            proxy.cut_after = len(direct.events) - 2
            assert gist_of(router.post(CHAT, body)) == gist_of(direct) | {"ids": []}


def test_calls_go_on_at_a_second_router_with_workers_of_its_own(tmp_path):
    with (
        serving({"m": {"engine": "torch", "model": str(write_scripted_model(tmp_path)), "replicas": 1}}) as second,
        cutting(second.url) as proxy,
        serving({"m": servers(proxy)}) as router,
    ):
        undisturbed = gist_of(second.post(CHAT, scripted()))
        assert len(undisturbed["calls"]) == 2
        for events in range(1, undisturbed["usage"][1]):
            proxy.cut_after = events
            assert gist_of(router.post(CHAT, scripted())) == undisturbed, events


def test_vllms_answers_with_stop_strings_are_paused(survivor):
    wait_until_up(survivor)
    body = {"model": "lender", "prompt": "Count: one, two, three,", "temperature": 0, "max_tokens": 40, "stream": True}
    text = gist(http(survivor.url + COMPLETIONS, body))[0]
    body["stop"] = [text[-12:-6]]
    model = servers(survivor, max_batch_size=16, adapters={"gpu_slots": 1}, stall_s=120)
    with serving({"m": model}, latency_targets=LENDING) as router, ThreadPoolExecutor(1) as threads:
        undisturbed = gist(router.post(COMPLETIONS, body))
        time.sleep(1)  # so that the adapter counts as one that returns
        answer = threads.submit(router.post, COMPLETIONS, body)
        while not answer.done():
            time.sleep(0.6)
            complete(router, model="borrower", max_tokens=1, stream=True)
        assert gist(answer.result()) == undisturbed and undisturbed[2] == "stop" and router.pauses()


def test_aiperf_completes_every_request(router, tmp_path):
    options = "--endpoint-type chat --streaming --concurrency 4 --request-count 20 --isl 16 --osl 8 --ui-type none"
    command = [program("AIPERF"), "profile", "-m", "both", "--tokenizer", smol_folder(), "--url", router.url]
    quiet = ["--no-gpu-telemetry", "--no-server-metrics", "--artifact-dir", tmp_path]
    subprocess.run([*command, *options.split(), *quiet], cwd=tmp_path, check=True, timeout=600)
    report = json.loads((tmp_path / "profile_export_aiperf.json").read_text())
    assert report["request_count"]["avg"] == 20 and not report.get("error_summary")


def test_vllm_with_an_adapter_of_its_own_and_two_from_the_catalogue(tmp_path):
    model = write_tiny_model(tmp_path / "model", hidden_size=192, intermediate_size=256)
    for folder, seed in (("theirs", 1), ("ours/same", 1), ("ours/other", 2)):
        write_adapter(tmp_path / folder, model, seed, rank=8, strength=2)
    options = "--host 127.0.0.1 --port {port} --dtype float32 --max-model-len 512 --max-num-seqs 8 --enforce-eager"
    lora = f"--enable-lora --max-loras 2 --max-lora-rank 8 --lora-modules theirs={tmp_path}/theirs"
    command = [vllm_program(), "serve", str(model), "--served-model-name", "tiny", *options.split(), *lora.split()]
    settings = {"engine": "openai", "command": command, "replicas": 1, "env": VLLM_ENV, "stall_s": 120}
    key = {"authorization": "Bearer a-long-key"}
    models = {"m": settings | {"adapters": {"dir": str(tmp_path / "ours")}}}
    with serving(models, keys=[{"key": "a-long-key", "tenant": "t"}]) as router:
        words = next(p.cmdline() for p in router.descendants() if "--lora-modules" in p.cmdline())
        direct = f"http://127.0.0.1:{words[words.index('--port') + 1]}/v1/completions"
        greedy = {"prompt": "Once upon a time", "max_tokens": 8, "temperature": 0}
        texts = {}
        for name in ("m", "theirs", "same", "other"):
            response = complete(router, key, model=name, stream=True, **greedy)
            texts[name] = text_of(response)
            assert {event["model"] for event in response.events} == {name}
        assert texts["m"] == text_of(http(direct, greedy | {"model": "tiny"}))
        assert texts["same"] == texts["theirs"] == text_of(http(direct, greedy | {"model": "theirs"}))
        assert len(set(texts.values())) == 3
        client, messages = sdk(router, "a-long-key"), [{"role": "user", "content": "Hi"}]
        chunks = client.chat.completions.create(
            model="other", messages=messages, max_tokens=4, stream=True, stream_options={"include_usage": True}
        )
        assert list(chunks)[-1].usage.completion_tokens == 4
        events = list(client.responses.create(model="other", input="Hi", max_output_tokens=4, stream=True))
        assert events[-1].response.model == "other"
        assert complete(router, key, max_tokens=10_000).status == 400
