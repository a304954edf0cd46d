"""The plan as TensorRT-LLM is given it."""

from itertools import product

import pytest
from msgspec.structs import replace

from router.core.errors import SetupError
from router.model.shape import TRTLLM_MODULES
from router.plan import Slots
from router.sizing.lora_pool import LoraPool
from router.worker.engines.trtllm import sizes
from tests.planning.models import plan, write_catalogue, write_checkpoint
from tests.support.gpus import GIB

QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}


def slots(rank, max_rank=64, gpu=48, modules=TRTLLM_MODULES):
    return Slots(gpu=gpu, host=2 * gpu, rank=rank, max_rank=max_rank, modules=list(modules), lifetime=300)


def given(spec, cuda_graphs):
    args = sizes.memory_args(spec, cuda_graphs)
    sizes.check_lora(spec, args)
    lora = args["lora_config"]
    limits = sizes.slot_limits(spec, args, cuda_graphs)
    assert limits.pop("lifetime_rank") == spec.slots.lifetime_rank
    return (lora["max_lora_rank"], lora["max_loras"], lora["max_cpu_loras"]), limits


@pytest.mark.parametrize(
    ("changes", "settings", "gib", "fit"),
    [
        ({}, {}, 4.4, [12, 25, 50, 100]),
        ({}, {"pipeline_parallel": 2}, 4.4, [25, 50, 100, 200]),
        (QWEN_7B | {"num_key_value_heads": 4}, {}, 4.6, [14, 28, 56, 112]),
        (LLAMA_70B, {"tensor_parallel": 4}, 9.1, [10, 18, 37, 75]),
    ],
)
def test_a_pool_of_eight_loras_of_rank_64(tmp_path, changes, settings, gib, fit):
    pool = LoraPool(plan(write_checkpoint(tmp_path, **changes), **settings).spec, list(TRTLLM_MODULES.values()), 64)
    assert round(pool.size_bytes(8) / GIB, 1) == gib
    held = [pool.slots_in(8, slots(rank, rank)) for rank in (64, 32, 16, 8)]
    assert held == fit


def test_without_graphs_the_pools_are_the_smallest_that_hold_the_slots(llama):
    lora, limits = given(replace(plan(llama).spec, slots=slots(16)), cuda_graphs=False)
    assert lora == (64, 8, 16)
    assert limits == {"gpu_slots": 48, "host_slots": 96, "slot_rank": 16, "max_rank": 64, "adapter_lifetime": 300}


def test_with_graphs_each_slot_is_one_lora_and_larger_adapters_need_another_process(llama):
    lora, limits = given(replace(plan(llama).spec, slots=slots(16)), cuda_graphs=True)
    assert lora[:2] == (16, 48)
    assert limits == {"gpu_slots": 48, "host_slots": 96, "slot_rank": 16, "max_rank": 16, "adapter_lifetime": 300}


def test_slots_that_were_widened_for_graphs_still_hold_the_largest_adapter_without_them(llama):
    assert given(replace(plan(llama).spec, slots=slots(48, gpu=1)), cuda_graphs=False)[1]["gpu_slots"] == 2


def test_pages_that_modules_leave_unused_are_allowed_for(llama):
    # A page has 512 rows, so it holds 21 modules of rank 24, and an adapter's 64 modules take 4 pages, not 3.
    spec = replace(plan(llama).spec, slots=slots(24, 24, gpu=6, modules=["q_proj", "o_proj"]))
    assert LoraPool(spec, ["attn_dense"], 24).slots_in(8, spec.slots) == 6
    assert all(given(spec, graphs)[1]["gpu_slots"] == 6 for graphs in (False, True))


def test_either_pool_stays_within_the_plan(llama, libraries, tmp_path):
    for rank, modules in product((8, 24, 64), (None, ["o_proj"])):
        adapters = {"dir": write_catalogue(tmp_path / str(rank), [rank] * 3), "modules": modules}
        worker = plan(llama, adapters=adapters, env={"PYTHONPATH": libraries["1.3.0"]}).workers[0]
        for graphs in (False, True):
            lora = sizes.memory_args(worker.spec, graphs)["lora_config"]
            pool = LoraPool(worker.spec, lora["lora_target_modules"], lora["max_lora_rank"])
            assert pool.size_bytes(lora["max_loras"]) <= worker.memory.adapters_bytes
            assert given(worker.spec, graphs)[1]["gpu_slots"] == worker.spec.slots.gpu


def test_the_users_own_lora_config_is_planned_for(llama):
    own = {"max_loras": 8, "max_cpu_loras": 9, "max_lora_rank": 32, "lora_target_modules": ["attn_dense"]}
    worker = plan(llama, adapters={"lifetime": 20}, engine_args={"lora_config": own}).workers[0]
    lora, limits = given(worker.spec, cuda_graphs=False)
    assert (lora, worker.spec.slots.modules) == ((32, 8, 9), ["o_proj"])
    assert limits == {"gpu_slots": 8, "host_slots": 9, "slot_rank": 32, "max_rank": 32, "adapter_lifetime": 20}
    assert worker.memory.adapters_bytes == (8 + 20.5) * 16 * 2**20  # the half is the self-test's


def test_a_pool_too_small_for_one_adapter_is_refused(llama):
    spec = replace(
        plan(llama).spec, slots=slots(24, 24, modules=["o_proj"]), engine_args={"lora_config": {"max_loras": 1}}
    )
    with pytest.raises(SetupError, match="holds no adapter of rank 24"):
        given(spec, cuda_graphs=False)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"free_gpu_memory_fraction": 0.9}),
        ({"kv_cache_tokens": 9000}, {"max_tokens": 9000, "free_gpu_memory_fraction": 0.99}),
        (
            {"kv_cache_tokens": 8192, "engine_args": {"kv_cache_config": {"max_attention_window": [4096, 8192]}}},
            {"max_gpu_total_bytes": 768 * 2**20, "free_gpu_memory_fraction": 0.99},
        ),
    ],
)
def test_the_cache_is_measured_or_capped_in_tokens_or_in_bytes(llama, settings, expected):
    spec = plan(llama, host_kv_cache_gib=0, **settings).spec
    assert sizes.memory_args(spec, True) == {"kv_cache_config": expected | {"host_cache_size": 0}}


def test_each_rank_gets_its_part_of_the_host_tier(llama):
    spec = plan(llama, tensor_parallel=4, host_kv_cache_gib=100).spec
    assert spec.host_kv_cache_tokens == 819_200
    assert sizes.memory_args(spec, True)["kv_cache_config"]["host_cache_size"] == 25 * GIB
