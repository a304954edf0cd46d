import os

import numpy as np
import pytest

from router.config.schema import Adapters
from router.supervisor.adapter_ranks import read_ranks
from tests.planning.models import plan, write_catalogue
from tests.support.gpus import GIB

MIB = 2**20


@pytest.fixture
def worker(gpus, llama, libraries, tmp_path_factory):
    """The first worker for a catalogue of these ranks, by default on one H100; and the model's notes."""
    gpus(1, 79.2)

    def make(ranks, version="1.2.1", adapters=(), **settings):
        adapters = {"dir": write_catalogue(tmp_path_factory.mktemp("adapters"), ranks), **dict(adapters)}
        model = plan(llama, adapters=adapters, env={"PYTHONPATH": libraries[version]}, host_kv_cache_gib=0, **settings)
        return model.workers[0], " ".join(model.notes)

    return make


def test_ranks_are_read_from_every_source_and_broken_folders_are_left_out(tmp_path):
    folder = tmp_path / "dir"
    write_catalogue(folder, [8, "many", None, -1, [4]])
    for name in ("triton", "cut", "empty", "pipe", "text"):
        (folder / name).mkdir()
    np.save(folder / "triton/model.lora_config.npy", np.array([[[1, 0, 4], [3, 0, 12]]]))
    (folder / "cut/model.lora_config.npy").write_bytes(b"\x93NUMPY\x01\x00\x10\x00{'descr': ")
    (folder / "text/adapter_config.json").write_text("{")
    os.mkfifo(folder / "pipe/adapter_config.json")
    write_catalogue(tmp_path / "store/kept", [32])
    hub = {"a": write_catalogue(tmp_path / "hub", [64]) + "/0", "absent": "/no/such/folder"}
    assert sorted(read_ranks(Adapters(dir=str(folder), hub=hub), tmp_path / "store")) == [8, 12, 32, 64]
    assert read_ranks(Adapters(dir=str(tmp_path / "absent")), tmp_path / "absent") == []


def test_the_store_counts_as_part_of_the_catalogue(worker, tmp_path):
    write_catalogue(tmp_path / "kept", [32] * 3)
    assert worker([], adapters={"store": str(tmp_path)})[0].spec.slots.rank == 32


@pytest.mark.parametrize(
    ("ranks", "adapters", "spread", "graphs"),
    [
        ([], {}, 16, 64),
        ([4, 12, 12, 40], {}, 16, 40),
        ([8, 8, 256], {}, 8, 8),  # the last cannot be served
        ([16], {"max_rank": 32}, 16, 32),
        ([12], {"max_rank": 12}, 12, 12),
        ([16], {"gpu_slots": 2}, 64, 64),
        ([16], {"host_slots": 2}, 64, 64),
        ([16], {"lifetime": 2}, 64, 64),
    ],
)
def test_a_slot_holds_the_typical_rank_or_under_graphs_the_largest(worker, ranks, adapters, spread, graphs):
    def rank(*args, **settings):
        return worker(ranks, *args, adapters=adapters, **settings)[0].spec.slots.rank

    assert rank("1.3.0") == graphs
    without_graphs = rank("1.3.0", engine_args={"cuda_graph_config": None})
    assert {rank(), rank(engine="torch"), rank(engine="sim"), without_graphs} == {spread}


@pytest.mark.parametrize(
    ("version", "count", "pool_gib", "copies_mib"), [("1.2.1", 50, 4.39, 80), ("1.3.0", 48, 6.59, 0)]
)
def test_200_adapters_of_rank_16_get_48_slots_and_never_wear_a_worker_out(worker, version, count, pool_gib, copies_mib):
    planned, notes = worker([16] * 200, version)
    slots, memory = planned.spec.slots, planned.memory
    assert (slots.gpu, slots.rank, slots.max_rank, notes) == (count, 16, 64, "")
    assert slots.lifetime >= 200 + slots.largest
    copies = (slots.lifetime + 1) * copies_mib * MIB  # one more for the self-test
    assert (memory.adapters_bytes - copies) / GIB == pytest.approx(pool_gib, abs=0.01)
    assert memory.host_adapters_bytes > slots.lifetime * 126 * MIB + slots.host * 80 * MIB


def test_the_engine_leaves_unmeasured_memory_for_copies_and_for_a_second_pool(worker):
    for version in ("1.2.1", "1.3.0"):
        planned, _ = worker([16] * 200, version)
        spec, memory = planned.spec, planned.memory
        pool = {"1.2.1": 4.39, "1.3.0": 6.59}[version] * GIB
        free = spec.gpu_memory_bytes - memory.weights_bytes - memory.runtime_bytes - pool
        assert free * spec.kv_cache_fraction == pytest.approx(memory.kv_cache_bytes, rel=0.002)
        assert free - memory.kv_cache_bytes >= 0.999 * max(pool, memory.adapters_bytes - pool)


def test_a_small_catalogue_leaves_the_memory_to_the_cache_but_has_room_to_grow(worker):
    small, large = worker([16] * 3)[0], worker([16] * 200)[0]
    assert 3 + 16 <= small.spec.slots.gpu < 30 < small.spec.slots.lifetime
    assert small.memory.kv_cache_bytes > large.memory.kv_cache_bytes + 10 * GIB


def test_workers_that_divide_a_catalogue_keep_less_for_copies(worker, gpus):
    gpus(8, 79.2)
    assert 50 < worker([16] * 200)[0].spec.slots.lifetime < 100


@pytest.mark.parametrize("engine", ["trtllm", "torch", "sim"])
def test_the_largest_adapter_always_fits(worker, ram, engine):
    ram(1)
    slots = worker([8] * 10, adapters={"max_rank": 1024}, engine=engine, max_batch_size=1)[0].spec.slots
    assert min(slots.gpu, slots.host, slots.lifetime or slots.gpu) * slots.rank >= 1024


def test_default_slots_yield_to_an_explicit_cache_and_to_host_memory(worker, ram, gpus):
    assert worker([], engine="torch", kv_cache_tokens=450_000)[0].spec.slots.gpu < 16
    gpus(8)
    ram(80)
    planned, _ = worker([16] * 200)
    assert planned.spec.slots.gpu <= planned.spec.slots.host <= planned.spec.slots.lifetime
    assert 6 * GIB < planned.memory.host_adapters_bytes <= 7.5 * GIB


def test_the_user_is_told_what_costs_slots(worker):
    assert (
        "a slot holds 64: CUDA graphs need slots of one size. Serve the larger ones (2)"
        in worker([8] * 60 + [64] * 2, "1.3.0")[1]
    )
    assert "Leave them out" in worker([16] * 40, adapters={"gpu_slots": 2})[1]
    crowded = worker([64] * 40, adapters={"gpu_slots": 2}, engine="torch")[1]
    assert "40 adapters compete for 2 GPU slots. There is memory for `adapters.gpu_slots: 40`" in crowded
    assert worker([64] * 40, adapters={"gpu_slots": 40}, engine="torch")[1] == ""
    assert "The 100 adapters take 100 slots, and a worker is replaced" in worker([64] * 100)[1]


@pytest.mark.parametrize("version", ["1.2.1", "1.3.0"])
def test_wide_slots_do_not_shorten_the_lifetime(worker, version):
    slots = worker([16] * 200, version, adapters={"gpu_slots": 8, "host_slots": 32})[0].spec.slots
    assert (slots.rank, slots.lifetime_rank) == (64, 16) and slots.lifetime > 200


def test_under_graphs_an_empty_catalogue_gets_a_note_on_its_few_slots(worker):
    assert "Set `adapters.max_rank`" in worker([], "1.3.0")[1] and not worker([], "1.2.1")[1]
