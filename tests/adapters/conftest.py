import asyncio
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from router.adapters import catalogue, directory, folders
from router.adapters.catalogue import Catalogue
from router.config.schema import Adapters
from router.core.errors import Code, RequestError
from router.model.shape import read_json, read_shape
from router.model.tokenizer import TokenizerSource
from router.plan import EngineSpec, Slots
from tests.support.files import write_tiny_model


def spec_of(model, max_rank=8, modules=(), **changes):
    slots = Slots(gpu=2, host=2, rank=max_rank, max_rank=max_rank, modules=list(modules))
    settings = {"engine": "sim", "folder": str(model), "shape": read_shape(model), "slots": slots} | changes
    return EngineSpec(tokenizer=TokenizerSource(str(model)), **settings)


def inline(seed, dtype="f2", rank=2):
    """`attn_q` of the tiny model's two layers."""
    weights = np.random.default_rng(seed).normal(0, 0.1, (2, rank * 96)).astype(dtype)
    return weights, np.array([[1, 0, rank], [1, 1, rank]], np.int32)


def deltas(folder):
    """What a PEFT folder adds to each module's weights."""
    config = read_json(Path(folder) / "adapter_config.json")
    scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
    tensors = {name: values.astype("f8") for name, values in load_file(f"{folder}/adapter_model.safetensors").items()}
    return {
        name.removeprefix("base_model.model.").removesuffix(".lora_A.weight"): scale
        * tensors[name.replace("lora_A", "lora_B")]
        @ a
        for name, a in tensors.items()
        if "lora_A" in name
    }


def assert_same_maths(one, other, atol=1e-12):
    one, other = deltas(one), deltas(other)
    assert one.keys() == other.keys()
    for path in one:
        np.testing.assert_allclose(one[path], other[path], rtol=0, atol=atol)


async def refusal(call, code=Code.INVALID_ARGUMENT):
    with pytest.raises(RequestError) as caught:
        await call
    assert caught.value.code is code, caught.value
    return caught.value.message


async def until(condition):
    async def poll():
        while not condition():
            await asyncio.sleep(0.005)

    await asyncio.wait_for(poll(), 30)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def root(tmp_path):
    (tmp_path / "adapters").mkdir()
    return tmp_path / "adapters"


@pytest.fixture
async def start(model, root, tmp_path, monkeypatch):
    """Opens a catalogue that watches quickly. Each call closes the one before, as a restart would."""
    monkeypatch.setattr(catalogue, "SCAN_S", 0.01)
    monkeypatch.setattr(folders, "SETTLE_S", 0.02)
    monkeypatch.setattr(folders, "LONE_SETTLE_S", 0.02)
    monkeypatch.setattr(directory, "RELIST_S", 0.1)
    running = []

    def stop():
        for opened, watching in running:
            assert not watching.done(), watching.exception()
            watching.cancel()
            opened.close()
        running.clear()

    async def start(spec="tiny", **settings):
        stop()
        spec = spec_of(model) if spec == "tiny" else spec
        opened = Catalogue(Adapters(**{"dir": str(root)} | settings), tmp_path / "store", spec)
        try:
            await opened.open()
        except BaseException:
            opened.close()
            raise
        running.append((opened, asyncio.create_task(opened.watch())))
        return opened

    yield start
    stop()
