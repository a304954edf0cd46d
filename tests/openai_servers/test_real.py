"""Real programs: VLLM=/path/to/vllm AIPERF=/path/to/aiperf pytest -m optin tests/openai_servers"""

import json
import os
import subprocess

import pytest

from tests.openai_servers.conftest import complete, sdk, text_of
from tests.support.files import smol_folder, write_adapter, write_tiny_model
from tests.support.router import http, serving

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
    command = [program("VLLM"), "serve", str(model), "--served-model-name", "tiny", *options.split(), *lora.split()]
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
