"""Many adapters over few slots on the real torch engine, while they change and a worker dies."""

import os
import random
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpcclient
from safetensors.numpy import load_file

from tests.support.files import ALL_MODULES, module_path, write_adapter
from tests.support.reference import reference_text
from tests.support.router import serving, wait_for
from tests.support.streams import Reader
from tests.support.triton import tensors, texts

PROMPT = "Machine learning is"
MODULE_IDS = {"q_proj": 1, "k_proj": 2, "v_proj": 3, "o_proj": 4, "gate_proj": 5, "down_proj": 6, "up_proj": 7}


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for n in range(12):
        write_adapter(
            root / f"lora-{n}", tiny_model, n, rank=(2, 5, 8, 16)[n % 4], modules=ALL_MODULES[n % 3 :: 1 + n % 2]
        )
    return root


@pytest.fixture(scope="module")
def router(tiny_model, folder):
    adapters = {"dir": str(folder), "gpu_slots": 2, "host_slots": 4}
    model = {"engine": "torch", "model": str(tiny_model), "gpus": [], "replicas": 2, "adapters": adapters}
    with serving({"tiny": model}) as router:
        yield router


def inline_tensors(adapter, modules):
    """Laid out from Triton's description, and not by the router's own converter."""
    weights, rows, config = load_file(adapter / "adapter_model.safetensors"), [], []
    for layer in range(2):
        for module in modules:
            a, b = (weights[f"base_model.model.{module_path(layer, module)}.lora_{side}.weight"] for side in "AB")
            rows.append(np.concatenate([a.ravel(), 2 * b.ravel()]))  # alpha / rank is 2
            config.append([MODULE_IDS[module], layer, len(a)])
    padded = [np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows]
    return {"lora_weights": np.array([padded], "float16"), "lora_config": np.array([config], "int32")}


@pytest.mark.parametrize("modules", [ALL_MODULES[:4], ALL_MODULES[4:]], ids=["attention", "mlp"])
def test_inline_tensors_give_their_folders_text_on_every_worker(router, tiny_model, tmp_path, modules):
    expected = reference_text(tiny_model, PROMPT, 8, write_adapter(tmp_path, tiny_model, 99, modules=modules))
    assert expected != router.text(PROMPT)
    inputs = tensors(text_input=PROMPT, max_tokens=8, lora_task_id=5, **inline_tensors(tmp_path, modules))
    with grpcclient.InferenceServerClient(router.grpc) as client:
        assert texts(client.infer("ensemble", inputs)) == [PROMPT + expected]
    for worker in ("tiny-0", "tiny-1"):
        assert router.text(PROMPT, headers={"x-router-worker": worker}, lora_task_id=5) == expected


def test_twelve_adapters_over_four_slots_through_replacements_and_a_crash(router, tiny_model, folder, tmp_path):
    names = [f"lora-{n}" for n in range(12)]
    old = {
        name: reference_text(tiny_model, PROMPT, 12, shutil.copytree(folder / name, tmp_path / name)) for name in names
    }
    replacements = {
        name: write_adapter(tmp_path / f"new-{name}", tiny_model, 50 + n, rank=3) for n, name in enumerate(names[:3])
    }
    new = old | {name: reference_text(tiny_model, PROMPT, 12, source) for name, source in replacements.items()}
    assert len({*old.values(), *new.values()}) == 15
    seen_new, answered, done = set(), set(), threading.Event()

    def client(seed):
        order = random.Random(seed)
        while not done.wait(0.05):
            name = order.choice(names)
            allowed = {new[name]} if name in seen_new else {old[name], new[name]}
            text = router.text(PROMPT, name, max_tokens=12)
            assert text in allowed
            answered.add(name)
            if text == new[name]:
                seen_new.add(name)

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client, seed) for seed in range(8)]

        def until(condition):
            wait_for(lambda: condition() or any(one.done() for one in clients), timeout_s=200)

        try:
            until(lambda: len(answered) == 12)
            for name, source in replacements.items():
                shutil.copytree(source, folder / name, dirs_exist_ok=True)
            os.kill(router.worker("tiny-0")["pid"], signal.SIGKILL)
            until(lambda: (w := router.worker("tiny-0"))["restarts"] == 1 and w["state"] == "ready" and w["in_flight"])
            until(lambda: len(seen_new) == 12)
        finally:
            done.set()
        for one in clients:
            one.result()
    assert all(len(worker["adapter_tiers"]["gpu"]) <= 2 for worker in router.workers)


def test_a_greedy_answer_resumes_exactly_when_its_worker_dies(router, tiny_model, folder):
    expected = reference_text(tiny_model, PROMPT, 600, folder / "lora-7", end_ids=())
    reader = Reader(router, "grpc", PROMPT, 600, "lora-7", end_id=-1)
    wait_for(lambda: reader.pieces)
    os.kill(router.worker(first := reader.worker)["pid"], signal.SIGKILL)
    assert reader.text == expected and reader.worker != first
