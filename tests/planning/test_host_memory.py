from types import SimpleNamespace

import pytest

from router.core.errors import SetupError
from router.supervisor import host_memory
from tests.planning.models import plan, plan_models, refusal, write_checkpoint, write_engine
from tests.support.gpus import GIB


def tiers_gib(*models):
    return [round(worker.memory.host_kv_cache_bytes / GIB) for model in models for worker in model.workers]


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max"}, (100, 80)),
        (
            "0::/a/b",
            {"a/memory.max": 40 * GIB, "a/memory.current": 30 * GIB, "a/memory.stat": f"inactive_file {20 * GIB}"},
            (40, 30),
        ),
        (
            "4:memory:/docker/unseen\n0::/",
            {
                "memory/memory.limit_in_bytes": 16 * GIB,
                "memory/memory.usage_in_bytes": 6 * GIB,
                "memory/memory.stat": f"total_active_file {GIB}\ntotal_rss {5 * GIB}",
            },
            (16, 11),
        ),
        ("0::/", {"memory.max": 8 * GIB}, (8, 8)),
    ],
)
def test_free_memory_is_within_the_limit_of_every_cgroup_above_us(monkeypatch, tmp_path, groups, files, expected):
    memory = SimpleNamespace(total=100 * GIB, available=80 * GIB)
    monkeypatch.setattr(host_memory.psutil, "virtual_memory", lambda: memory)
    for name, text in (
        {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    found = host_memory.find_host_memory(tmp_path)
    assert (found.total_bytes / GIB, found.free_bytes / GIB) == expected


def test_the_default_tier_is_a_fair_share_of_half_of_what_is_left(llama, ram):
    ram(900)
    models = {
        "asks": {"model": llama, "gpus": [0], "host_kv_cache_gib": 200},
        "single": {"model": llama, "gpus": [1, 2, 3]},
        "pair": {"model": llama, "gpus": [4, 5, 6, 7], "tensor_parallel": 2},
    }
    assert tiers_gib(*plan_models(**models).models) == [200, 50, 50, 50, 100, 100]
    worker = plan(llama, adapters={}).workers[0]
    assert worker.memory.host_kv_cache_bytes == pytest.approx((900 / 8 * GIB - worker.memory.host_adapters_bytes) / 2)


def test_the_default_tier_is_bounded_on_large_hosts_and_absent_on_small_ones(llama, ram):
    spec = plan(llama, replicas=1).spec
    assert spec.host_kv_cache_tokens == 3 * spec.kv_cache_tokens
    ram(32)
    assert plan(llama).spec.host_kv_cache_tokens == 0


def test_tritons_size_for_each_rank_is_counted(llama):
    args = {"kv_cache_config": {"host_cache_size": 10 * GIB}}
    assert tiers_gib(plan(llama, tensor_parallel=4, engine_args=args)) == [40, 40]
    assert "keep one" in refusal(llama, host_kv_cache_gib=1, engine_args=args)


def test_a_tier_that_cannot_be_had_is_refused(llama):
    assert "come to 2400.0 GiB" in refusal(llama, host_kv_cache_gib=300)
    assert "the torch engine has no prefix cache" in refusal(llama, engine="torch", host_kv_cache_gib=1)
    assert plan(llama, engine="torch").spec.host_kv_cache_tokens == 0


def test_there_is_no_tier_where_no_block_is_reused(llama, tmp_path):
    hybrid = write_checkpoint(tmp_path / "hybrid", layer_types=["mamba", "full_attention"] * 16)
    for model, args, cause in [
        (llama, {"kv_cache_config": {"enable_block_reuse": False}}, "enable_block_reuse"),
        (llama, {"attn_backend": "FLASHINFER"}, "FlashInfer"),
        (hybrid, {}, "recurrent layers"),
        (write_engine(tmp_path / "engine"), {}, "use_paged_context_fmha"),
    ]:
        assert set(tiers_gib(plan(model, engine_args=args))) == {0}
        assert cause in refusal(model, engine_args=args, host_kv_cache_gib=1)


def test_before_1_3_the_tier_and_the_overlap_scheduler_are_not_both_on_by_default(llama, libraries):
    model = plan(llama)
    assert model.spec.engine_args == {"disable_overlap_scheduler": True}
    assert "`host_kv_cache_gib: 0`" in model.notes[0]
    assert plan(llama, host_kv_cache_gib=0).spec.engine_args == {}
    assert plan(llama, env={"PYTHONPATH": libraries["1.3.0"]}).spec.engine_args == {}
    overlap = {"disable_overlap_scheduler": False}
    assert plan(llama, engine_args=overlap).spec.host_kv_cache_tokens == 0
    assert plan(llama, engine_args=overlap, host_kv_cache_gib=1).spec.engine_args == overlap


def test_sims_tier_takes_no_memory(llama, ram):
    def tokens(**settings):
        return plan(llama, engine="sim", **settings).spec.host_kv_cache_tokens

    ram(1)
    assert (tokens(), tokens(kv_cache_tokens=1000)) == (819_200, 3000)
    assert (tokens(host_kv_cache_gib=2), tokens(host_kv_cache_gib=0)) == (16_384, 0)


@pytest.mark.parametrize("settings", [{"adapters": {}}, {"host_kv_cache_gib": 90}])
def test_a_reload_counts_what_our_workers_hold_as_free(llama, ram, settings):
    ram(800)
    running = plan_models(m={"model": llama, **settings})
    ram(800 - sum(tiers_gib(*running.models)) - 40)
    again = plan_models(running, m={"model": llama, "stall_s": 20, **settings})
    assert [worker.memory for worker in again.models[0].workers] == [w.memory for w in running.models[0].workers]


def test_a_new_replica_cannot_take_a_running_workers_tier(llama, ram):
    ram(250)
    model = {"model": llama, "host_kv_cache_gib": 100}
    running = plan_models(m=model | {"replicas": 2})
    ram(45)
    with pytest.raises(SetupError, match=r"leave 50\.0 of the 250\.0"):
        plan_models(running, m=model | {"replicas": 3})
