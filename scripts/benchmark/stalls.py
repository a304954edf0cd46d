"""How long large inputs hold up other streams."""

import asyncio
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient

from scripts.benchmark.tools import TOKENS_50_A_SECOND, Client, router_on, rss_mb, show, words
from tests.support.files import ALL_MODULES, write_adapter, write_tiny_model
from tests.support.router import http
from tests.support.triton import tensors

STEP_S = 0.005
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


def _post(url, body):
    assert http(url, body).status == 200


def _inline(module_name, address, task_id, layers, module_ids, width, rank):
    module = grpcclient if module_name == "grpc" else httpclient
    config = np.array([[[number, layer, rank] for layer in range(layers) for number in module_ids]], "int32")
    weights = np.full((1, config.shape[1], width), task_id / 1024, "float16")
    inputs = tensors(
        module, text_input="Hi", max_tokens=1, lora_task_id=task_id, lora_weights=weights, lora_config=config
    )
    with module.InferenceServerClient(address) as client:
        client.infer("m", inputs)


async def stalls(_):
    """the longest extra gap in a stream of 200 tokens a second, while another client does one thing"""
    with (
        tempfile.TemporaryDirectory() as root,
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as other_client,
    ):
        other_client.submit(int).result()  # forked before this process has any gRPC in it
        model = _shape_of_llama_8b(Path(root, "model"))
        write_adapter(Path(root, "adapters", "large"), model, 1, rank=32, modules=ALL_MODULES)  # 320 MiB, in fp32
        timing = TOKENS_50_A_SECOND | {"step_s": STEP_S, "disk_load_s": 0, "host_load_s": 0}
        with router_on(model, 2, timing, {"adapters": {"dir": f"{root}/adapters", "max_rank": 128}}) as router:
            generate, pid = f"{router.url}/v2/models/m/generate", router.status()["router_pid"]
            long = {"max_tokens": 1, "exclude_input_in_output": True, "text_input": words(128_000)}
            chat = {"max_tokens": 1, "model": "m", "messages": [{"role": "user", "content": words(128_000)}]}
            deeds = {
                "nothing": (time.sleep, 1),
                "a 128,000-token prompt, generate": (_post, generate, long),
                "a 128,000-token prompt, chat": (_post, f"{router.url}/v1/chat/completions", chat),
                "a metrics scrape": (_post, f"{router.metrics_url}/metrics", None),
                "a 16 MiB tensor, gRPC": (_inline, "grpc", router.grpc, 1, 16, [1], 64 * 8192, 64),
                "a 16 MiB tensor, HTTP": (_inline, "http", router.url[7:], 2, 16, [1], 64 * 8192, 64),
                "a 320 MiB adapter folder": (
                    _post,
                    generate,
                    {"text_input": "Hi", "max_tokens": 1, "lora_name": "large"},
                ),
                "a 320 MiB inline adapter, gRPC": (_inline, "grpc", router.grpc, 3, 32, [5, 6, 7], 95 * 18432, 95),
            }
            for name, deed in deeds.items():
                before_mb = rss_mb(pid)
                show(name, await _longest_gap_ms(router, other_client, deed), "ms")
                if "320" in name:
                    await asyncio.sleep(6)
                    show("  and the router's memory afterwards, over its level before", rss_mb(pid) - before_mb, "MB")


async def _longest_gap_ms(router, other_client, deed):
    async with Client.of(router, "generate_stream") as client:
        await client.ask("Hi", 2)
        probe = asyncio.create_task(client.ask("Hi", 100_000))
        [connection] = client._idle
        await asyncio.sleep(0.3)
        await asyncio.wrap_future(other_client.submit(*deed))
        await asyncio.sleep(0.2)
        answer = connection.answer
        probe.cancel()
        await asyncio.wait([probe])
    return max(0, max(answer.gaps_s) - STEP_S) * 1e3


def _shape_of_llama_8b(folder):
    """Without weights, which sim does not read."""
    write_tiny_model(folder)
    (folder / "model.safetensors").unlink()
    config = json.loads((folder / "config.json").read_text())
    config |= LLAMA_8B | {"num_hidden_layers": 32, "max_position_embeddings": 200_000}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
