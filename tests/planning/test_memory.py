import pytest

from tests.planning.models import KV_TOKEN_BYTES, plan, refusal, write_checkpoint
from tests.support.gpus import GIB


@pytest.mark.parametrize("settings", [{}, {"adapters": {}}, {"engine": "torch"}, {"replicas": 24, "adapters": {}}])
def test_the_parts_nearly_fill_the_budget_and_never_exceed_it(llama, settings):
    worker = plan(llama, **settings).workers[0]
    memory = worker.memory
    parts = memory.weights_bytes + memory.runtime_bytes + memory.adapters_bytes + memory.kv_cache_bytes
    assert 0.85 < parts / worker.spec.gpu_memory_bytes <= 1
    assert worker.memory.kv_cache_bytes == worker.spec.kv_cache_tokens * KV_TOKEN_BYTES


def test_weights_follow_the_dtype_and_the_ranks(llama, tmp_path):
    def weights_gib(model, **settings):
        return round(plan(model, **settings).workers[0].memory.weights_bytes / GIB, 1)

    assert (weights_gib(llama), weights_gib(llama, dtype="float32"), weights_gib(llama, tensor_parallel=2)) == (
        15,
        30,
        8,
    )
    quantised = write_checkpoint(tmp_path, 4, "I32")
    (tmp_path / "consolidated.safetensors").hardlink_to(tmp_path / "model.safetensors")
    assert weights_gib(quantised, dtype="float16") == 4
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert "missing or damaged" in refusal(quantised)


def test_a_model_too_large_for_one_gpu_fits_on_several(tmp_path):
    large = write_checkpoint(tmp_path, 132)
    assert "raise `tensor_parallel`" in refusal(large)
    assert len(plan(large, tensor_parallel=4).workers) == 2


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"kv_cache_tokens": 600_000}, "lower `kv_cache_tokens`"),
        ({"adapters": {"gpu_slots": 256}}, "lower `adapters.gpu_slots`"),
        ({"adapters": {"lifetime": 1000}}, "`adapters.lifetime`"),
        ({"gpu_memory_gib": 16}, "its `gpu_memory_gib`"),
        ({"gpu_memory_gib": 81}, "Lower `gpu_memory_gib`"),
        ({"kv_cache_tokens": 1000, "max_seq_len": 2000}, "too few for one request"),
        ({"engine_args": {"kv_cache_config": {"max_tokens": "many"}}}, "kv_cache_config.max_tokens"),
    ],
)
def test_a_refusal_names_the_setting(llama, settings, advice):
    assert advice in refusal(llama, **settings)


def test_only_the_default_max_seq_len_is_lowered_to_fit(gpus, tmp_path):
    gpus(gib=24)
    long = write_checkpoint(tmp_path, max_position_embeddings=131072)
    measured = plan(long)
    assert measured.spec.kv_cache_tokens < measured.spec.max_seq_len == 131072
    assert "what its engine measures" in measured.notes[0]
    model = plan(long, gpu_memory_gib=23)
    assert 8192 < model.spec.max_seq_len == model.spec.kv_cache_tokens < 131072
    assert "lowered from 131,072" in model.notes[0]
    assert "lower `max_seq_len`" in refusal(long, max_seq_len=131072)


def test_a_busier_gpu_gets_a_smaller_cache_and_the_same_limits(gpus, llama):
    gpus(2, used={1: 30})
    roomy, tight = (worker.spec for worker in plan(llama, adapters={}).workers)
    assert roomy.kv_cache_tokens > tight.kv_cache_tokens
    assert roomy.slots == tight.slots


@pytest.mark.parametrize(
    "settings",
    [
        {"replicas": 16},
        {"gpu_memory_gib": 70},
        {"engine": "torch"},
        {"kv_cache_tokens": 9000},
        {"engine_args": {"kv_cache_config": {"max_gpu_total_bytes": GIB}}},
        {"adapters": {}, "engine_args": {"kv_cache_config": {"free_gpu_memory_fraction": 0.95}}},
    ],
)
def test_the_engine_measures_its_cache_only_on_gpus_of_its_own_and_with_no_size_set(llama, settings):
    assert plan(llama).spec.kv_cache_fraction == 0.9
    assert plan(llama, **settings).spec.kv_cache_fraction is None
