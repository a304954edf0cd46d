"""Prints the catalogue's figures in docs/adapters.md: `python -m tests.adapters.measure`."""

import asyncio
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import uvloop

from router.adapters import peft_format
from router.adapters.catalogue import Catalogue
from router.config.schema import Adapters
from tests.adapters.conftest import spec_of
from tests.support.files import module_path

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_8B |= {"num_key_value_heads": 8, "vocab_size": 128256, "torch_dtype": "bfloat16"}


async def timed(label, call):
    """The stall is the most by which a 1 ms timer in the same event loop came late."""
    before, start, stall = psutil.Process().memory_info().rss, time.perf_counter(), 0
    task = asyncio.ensure_future(call)
    while not task.done():
        tick = time.perf_counter()
        await asyncio.sleep(0.001)
        stall = max(stall, time.perf_counter() - tick - 0.001)
    grown = (psutil.Process().memory_info().rss - before) / 2**20
    print(f"{label}: {time.perf_counter() - start:.2f} s, stall {stall * 1e3:.0f} ms, memory {grown:+.0f} MiB")
    return task.result()


async def main(folder):
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    spec, root = spec_of(folder, max_rank=64), folder / "adapters"
    for number in range(10_000):
        (root / f"a{number}").mkdir(parents=True)
    values = np.random.default_rng(0).normal(size=64 * 14336).astype("f2")
    pairs = {
        module_path(layer, module): (values[: 64 * inputs].reshape(64, -1), values[: 64 * outputs].reshape(-1, 64))
        for layer in range(32)
        for module, (inputs, outputs) in spec.shape.linears().items()
    }
    peft_format.write(root / "a0", pairs)
    print(f"the adapter has {(root / 'a0/adapter_model.safetensors').stat().st_size / 2**20:.0f} MiB")

    catalogue = Catalogue(Adapters(dir=str(root)), folder / "store", spec)
    await timed("start-up with 10,000 folders", catalogue.open())
    watching, cpu_s = asyncio.create_task(catalogue.watch()), time.process_time()
    await asyncio.sleep(10)
    print(f"watching them: {(time.process_time() - cpu_s) / 10:.1%} of a core")
    adapter = await timed("first use of the folder", catalogue.by_name("a0"))
    weights, config = await timed("conversion for Triton", catalogue.triton_tensors(adapter))
    await timed(f"inline, {weights.nbytes / 2**20:.0f} MiB with padding", catalogue.put_inline("", 1, weights, config))
    await timed("the same again", catalogue.put_inline("", 1, weights, config))
    watching.cancel()
    catalogue.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        uvloop.run(main(Path(name)))
