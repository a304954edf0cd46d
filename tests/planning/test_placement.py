import os

import pytest

from router.core.errors import SetupError
from tests.planning.models import groups, plan, plan_models, refusal, write_checkpoint, write_engine
from tests.support.gpus import GIB, uuid

BRIDGES = [(0, 2), (1, 3), (4, 6), (5, 7)]


@pytest.mark.parametrize("replicas", [None, 2, 8])
def test_report_1_each_instance_gets_a_gpu_of_its_own(llama, replicas):
    workers = plan(llama, replicas=replicas).workers
    assert [(w.gpus, w.visible_devices) for w in workers] == [([n], uuid(n)) for n in range(replicas or 8)]


def test_report_1_the_environment_cannot_undo_the_placement(llama):
    assert "use `gpus`" in refusal(llama, env={"CUDA_VISIBLE_DEVICES": "0"})


def test_report_2_instances_on_one_gpu_get_equal_budgets_that_fit_together(tmp_path):
    gemma = write_checkpoint(tmp_path, 16, num_attention_heads=16, num_key_value_heads=16, head_dim=256)
    greedy = {"kv_cache_config": {"free_gpu_memory_fraction": 0.9, "max_tokens": 10**9}}
    workers = plan(gemma, replicas=16, engine_args=greedy).workers
    for number in range(8):
        first, second = (worker for worker in workers if worker.gpus == [number])
        assert 35 * GIB < first.spec.gpu_memory_bytes == second.spec.gpu_memory_bytes <= 40 * GIB
        kv_bytes = first.spec.kv_cache_tokens * 2 * 32 * 16 * 256 * 2
        assert 16 * GIB + first.memory.runtime_bytes + kv_bytes < first.spec.gpu_memory_bytes
        assert "max_tokens" not in first.spec.engine_args["kv_cache_config"]


def test_report_2_a_second_instance_that_cannot_fit_is_refused(gpus, llama):
    gpus(gib=24)
    assert len(plan(llama).workers) == 8
    assert "for 2 workers. Lower `replicas`" in refusal(llama, replicas=9)


def test_report_2_servers_that_we_start_do_not_share_a_gpu_unasked():
    server = {"engine": "openai", "command": "serve --port {port}"}
    assert groups(plan(None, tensor_parallel=4, **server)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert "gpu_memory_gib" in refusal(None, replicas=9, **server)
    workers = plan(None, replicas=9, gpu_memory_gib=30, **server).workers
    assert (workers[8].gpus, workers[8].command, workers[8].memory) == ([0], ["serve", "--port", "{port}"], None)


def test_report_3_groups_without_nvlink_use_nccl(gpus, llama, tmp_path):
    gpus(4, nvlink=[(0, 1)])
    workers = plan(llama, tensor_parallel=2, host_kv_cache_gib=0).workers
    assert [w.spec.engine_args for w in workers] == [{}, {"allreduce_strategy": "NCCL"}]
    chosen = {"allreduce_strategy": "AUTO"}
    assert plan(llama, tensor_parallel=2, engine_args=chosen).workers[1].spec.engine_args.items() >= chosen.items()
    built = plan(write_engine(tmp_path, tensor_parallel=2))
    assert built.workers[1].spec.engine_args == {}
    assert "verify" in built.notes[0]


def test_groups_follow_nvlink_then_numa(gpus, llama):
    gpus(nvlink=BRIDGES)
    assert groups(plan(llama, tensor_parallel=2)) == [[0, 2], [1, 3], [4, 6], [5, 7]]
    gpus(nvlink=[], numa=[0, 1] * 4)
    assert groups(plan(llama, tensor_parallel=2, pipeline_parallel=2)) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_only_visible_gpus_are_used(llama, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,2,7")
    whole = plan_models(m={"model": llama, "tensor_parallel": 2})
    assert [worker.visible_devices for worker in whole.models[0].workers] == [f"{uuid(2)},{uuid(3)}"]
    assert "without a worker: 7" in whole.notes[0]
    assert "GPU 0, but the visible ones are 3,2,7" in refusal(llama, gpus=[0])


def test_written_groups_are_kept(gpus, llama):
    gpus(nvlink=BRIDGES)
    model = plan(llama, gpus=[1, 0, 3, 2], tensor_parallel=2)
    assert groups(model) == [[1, 0], [3, 2]]
    assert "NVLink between GPUs 0,2" in model.notes[0]


def test_busy_gpus_are_taken_last(gpus, llama):
    gpus(used={0: 70, 2: 70})
    assert groups(plan(llama, replicas=2)) == [[1], [3]]
    assert "GPU 0 has 10.0 of 80.0 GiB free. Set `gpus`" in refusal(llama)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"gpus": [0, 1, 1, 2], "tensor_parallel": 2}, "0,1 and 1,2 overlap on GPU 1"),
        ({"gpus": [0, 0], "tensor_parallel": 2}, "a GPU of its own"),
        ({"gpus": [0, 1, 2], "tensor_parallel": 2}, "a multiple of 2"),
        ({"tensor_parallel": 16}, "takes 16 GPUs"),
        ({"replicas": 10**9}, "the most on one host"),
    ],
)
def test_impossible_groups_are_refused(llama, settings, cause):
    assert cause in refusal(llama, **settings)


def test_models_divide_the_gpus_that_are_not_named(llama):
    free = {"model": llama}
    models = plan_models(a=free, b=free | {"tensor_parallel": 2, "replicas": 1}, c=free | {"gpus": [0, 1]}).models
    assert sorted(gpu for model in models for group in groups(model) for gpu in group) == list(range(8))
    assert [len(model.workers) for model in models] == [4, 1, 2]


def test_models_share_a_gpu_only_with_budgets_that_fit(gpus, llama):
    gpus(1)
    one = {"model": llama, "gpus": [0]}
    for a, b, cause in [
        ({"model": llama}, {"model": llama}, "leave it no GPU"),
        (one, one | {"gpu_memory_gib": 30}, "also given to the model 'a'"),
        (one | {"gpu_memory_gib": 60}, one | {"gpu_memory_gib": 30}, "add up to 90.0 GiB on GPU 0"),
    ]:
        with pytest.raises(SetupError, match=cause):
            plan_models(a=a, b=b)
    models = plan_models(a=one | {"gpu_memory_gib": 50}, b={"model": llama, "gpu_memory_gib": 30}).models
    assert [model.spec.gpu_memory_bytes for model in models] == [50 * GIB, 30 * GIB]


def test_mig_devices_take_a_worker_each_and_form_no_group(gpus, llama):
    gpus(1, mig={0: 2})
    workers = plan(llama).workers
    assert [(w.gpus, w.visible_devices) for w in workers] == [([0], uuid(0, 0)), ([0], uuid(0, 1))]
    assert workers[0].spec.gpu_memory_bytes <= 40 * GIB
    assert "MIG devices cannot" in refusal(llama, tensor_parallel=2)
    assert "MIG devices cannot" in refusal(llama, tensor_parallel=2, gpus=[0])


def test_cpu_workers_share_the_cores(gpus, llama, monkeypatch):
    gpus(0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)))
    a, b = plan_models(a={"model": llama}, b={"model": llama, "tensor_parallel": 2}).models
    assert (a.engine, groups(a), groups(b)) == ("torch", [[], []], [[], []])
    assert (a.spec.threads, b.spec.threads, a.spec.gpu_memory_bytes) == (2, 2, None)


def test_sim_is_placed_but_needs_no_memory(gpus, llama):
    gpus(gib=1)
    model = plan(llama, engine="sim", tensor_parallel=4, replicas=4)
    assert groups(model) == [[0, 1, 2, 3], [4, 5, 6, 7]] * 2
    assert (model.spec.slots.gpu, model.spec.slots.host, model.spec.gpu_memory_bytes) == (48, 192, None)
    gpus(0)
    assert groups(plan(llama, engine="sim", gpus=[2, 5])) == [[2], [5]]


def test_other_peoples_servers_need_no_driver(gpus):
    gpus(init_error=18)
    assert [w.url for w in plan(None, engine="openai", urls=["http://a", "http://b"]).workers] == [
        "http://a",
        "http://b",
    ]
