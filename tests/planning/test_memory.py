import msgspec
import pytest

from router.supervisor import memory
from tests.planning.models import ADAPTER_BYTES, KV_TOKEN_BYTES, plan, refusal, write_checkpoint
from tests.support.gpus import GIB


@pytest.mark.parametrize("settings", [{}, {"adapters": {}}, {"engine": "torch"}, {"replicas": 24, "adapters": {}}])
def test_the_parts_nearly_fill_the_budget_and_never_exceed_it(llama, settings):
    worker = plan(llama, **settings).workers[0]
    assert 0.85 < sum(msgspec.structs.astuple(worker.memory)) / worker.spec.gpu_memory_bytes <= 1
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
    model = plan(long)
    assert 8192 < model.spec.max_seq_len == model.spec.kv_cache_tokens < 131072
    assert "lowered from 131,072" in model.notes[0]
    assert "lower `max_seq_len`" in refusal(long, max_seq_len=131072)


def test_a_busier_gpu_gets_a_smaller_cache_and_the_same_limits(gpus, llama):
    gpus(2, used={1: 30})
    roomy, tight = (worker.spec for worker in plan(llama, adapters={}).workers)
    assert roomy.kv_cache_tokens > tight.kv_cache_tokens
    assert roomy.slots == tight.slots


def test_memory_is_kept_for_every_adapter_only_where_the_library_leaks(llama, libraries):
    old = plan(llama, adapters={}).workers[0]
    assert old.spec.slots.gpu < old.spec.slots.host <= old.spec.slots.lifetime
    assert old.memory.adapters_bytes == (old.spec.slots.gpu + old.spec.slots.lifetime) * ADAPTER_BYTES
    new = plan(llama, adapters={}, env={"PYTHONPATH": libraries["1.3.0"]}).workers[0]
    assert new.spec.slots.lifetime is None
    assert new.memory.adapters_bytes == new.spec.slots.gpu * ADAPTER_BYTES
    assert new.spec.slots.gpu >= 32


def test_default_slots_yield_to_an_explicit_cache_and_to_host_ram(llama, monkeypatch):
    assert plan(llama, engine="torch", kv_cache_tokens=450_000).spec.slots.gpu < 8
    monkeypatch.setattr(memory, "host_memory_bytes", lambda: 100 * GIB)
    slots = plan(llama, engine="torch").spec.slots
    assert slots.gpu <= slots.host
    assert 8 * slots.host * ADAPTER_BYTES <= 25 * GIB


def test_the_user_is_told_when_more_slots_would_help(llama, tmp_path):
    for n in range(40):
        (tmp_path / f"adapter-{n}").mkdir()
    settings = {"engine": "torch", "adapters": {"dir": str(tmp_path), "gpu_slots": 2}}
    assert (
        "40 adapters compete for 16 GPU slots. There is memory for `adapters.gpu_slots: 40`"
        in plan(llama, **settings).notes[0]
    )
    settings["adapters"]["gpu_slots"] = 40
    assert plan(llama, **settings).notes == []
