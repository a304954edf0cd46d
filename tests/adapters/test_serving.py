"""Adapters through a running router."""

import os
import shutil
import signal

import numpy as np
import psutil
import pytest

from tests.support.files import write_adapter
from tests.support.router import serving, sim, wait_for
from tests.support.streams import Reader
from tests.support.triton import joined, open_stream, parameter

INLINE = {"lora_weights": np.full((1, 1, 96), 0.5, "float16"), "lora_config": np.array([[[1, 0, 1]]], "int32")}


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for n in range(8):
        write_adapter(root / f"lora-{n}", tiny_model, n)
    return root


@pytest.fixture(scope="module")
def router(tiny_model, folder):
    adapters = {"dir": str(folder), "gpu_slots": 2, "host_slots": 3, "pinned": ["lora-0"], "max_rank": 8}
    with serving({"tiny": sim(tiny_model, adapters=adapters, max_seq_len=50_000)}) as router:
        yield router


def on_each_worker(router, **inputs):
    return {router.text("Hi", headers={"x-router-worker": worker["id"]}, **inputs) for worker in router.workers}


def restart_router(router):
    os.kill(old := router.status()["router_pid"], signal.SIGKILL)
    wait_for(lambda: not psutil.pid_exists(old))
    router.wait_ready()


def test_weights_sent_once_work_everywhere_and_after_any_restart(router):
    with open_stream(router.grpc) as stream:
        for number in range(100):  # the id-only requests do not wait for the first to be answered
            weights = {} if number else INLINE
            stream.send(
                str(number), text_input="Hi", max_tokens=200, lora_task_id=9, exclude_input_in_output=True, **weights
            )
        results = stream.collect(100)
    [expected] = {joined(responses) for responses in results.values()}
    assert len({parameter(responses[0], "router_worker") for responses in results.values()}) == 2
    assert expected != router.text("Hi", max_tokens=200)
    for name in range(1, 8):
        on_each_worker(router, model=f"lora-{name}")
    router.cli("restart", "tiny-0")
    restart_router(router)
    assert on_each_worker(router, lora_task_id=9, max_tokens=200) == {expected}


def test_more_adapters_at_once_than_slots_all_finish(router):
    expected = {f"lora-{n}": router.text("Hi", f"lora-{n}", max_tokens=100) for n in range(8)}
    readers = [Reader(router, "generate", model=name, max_tokens=100) for name in 3 * [*expected]]
    assert all(reader.text == expected[reader.model] for reader in readers) and len({*expected.values()}) == 8


def test_status_shows_tiers_and_a_pinned_adapter_stays_warm(router):
    for n in range(1, 7):
        on_each_worker(router, model=f"lora-{n}")
    for worker in router.workers:
        tiers = worker["adapter_tiers"]
        assert (tiers["gpu"], tiers["host"], tiers["disk"][:2]) == (
            ["lora-6", "lora-5"],
            ["lora-0"],
            ["lora-4", "lora-3"],
        )
    assert "gpu: lora-6, lora-5" in router.cli("status").stdout


def test_a_restarted_worker_is_warm_before_it_is_ready(router):
    router.text(model="lora-3")
    router.cli("restart", "tiny-1")
    assert sorted(router.worker("tiny-1")["adapters"]) == ["lora-0", "lora-3"]


def test_new_weights_are_a_new_version_and_running_requests_keep_the_old(router, tiny_model, folder):
    write_adapter(folder / "fresh", tiny_model, 20)
    wait_for(lambda: router.generate(model="fresh").status == 200, timeout_s=30)
    old = router.text("Hi", "fresh", max_tokens=200)
    with open_stream(router.grpc) as stream:
        stream.send("1", "fresh", text_input="Hi", max_tokens=40_000, stream=True)
        worker = parameter(first := stream.next(), "router_worker")
        write_adapter(folder / "fresh", tiny_model, 21)
        wait_for(lambda: not old.startswith(router.text("Hi", "fresh")), timeout_s=30)
        assert len(on_each_worker(router, model="fresh")) == 1
        assert router.worker(worker)["adapter_tiers"]["running"] == ["fresh"]
        stream.send("1", text_input="", max_tokens=0, stop=True)
        results = [result for result in stream.collect(2)["1"] if result.get_response().outputs]
    streamed = joined([first, *results])
    write_adapter(folder / "fresh", tiny_model, 20)
    wait_for(lambda: old.startswith(router.text("Hi", "fresh")), timeout_s=30)
    assert streamed.startswith(old) and streamed.startswith(router.text("Hi", "fresh", max_tokens=len(results) // 2))


def test_add_list_and_remove(router, tiny_model, tmp_path):
    router.cli("adapters", "add", "mine", write_adapter(tmp_path / "a", tiny_model, 30))
    shutil.rmtree(tmp_path / "a")
    expected = router.text(model="mine")
    restart_router(router)
    assert router.text(model="mine") == expected != router.text()
    assert any("mine" in line and "added" in line for line in router.cli("adapters", "list").stdout.splitlines())
    router.cli("adapters", "remove", "mine")
    assert router.generate(model="mine").status == 404
    refusal = router.cli("adapters", "add", "big", write_adapter(tmp_path / "b", tiny_model, 31, rank=16), check=False)
    assert refusal.returncode == 1 and "16" in refusal.stderr and "max_rank" in refusal.stderr


def test_an_unusable_adapter_is_an_error_before_any_worker_sees_it(router, tiny_model, folder):
    write_adapter(folder / "dora", tiny_model, 40, use_dora=True)
    response = wait_for(lambda: (one := router.generate(model="dora")).status != 404 and one, timeout_s=30)
    assert response.status == 400 and "use_dora" in response.json["error"]
    assert not any("dora" in worker["adapters"] for worker in router.workers)
