import os

import msgspec
import pytest

from router.core.errors import SetupError
from router.plan import Plan
from tests.planning.models import groups, plan_models


def test_running_workers_stay_as_they_are_while_replicas_change(gpus, llama):
    model = {"model": llama, "tensor_parallel": 2, "adapters": {}}
    two = plan_models(m=model | {"replicas": 2})
    assert msgspec.json.decode(msgspec.json.encode(two), type=Plan) == two
    gpus(used=dict.fromkeys(range(4), 75))
    three = plan_models(two, m=model | {"replicas": 3, "aliases": ["x"], "policy": "round_robin"})
    assert three.models[0].workers[:2] == two.models[0].workers
    added = three.models[0].workers[2]
    assert (added.id, added.gpus, added.spec) == ("m-2", [4, 5], two.models[0].spec)
    assert plan_models(three, m=model | {"replicas": 1}).models[0].workers == two.models[0].workers[:1]


def test_memory_held_by_our_workers_is_free_for_their_replacements_but_others_is_not(gpus, llama):
    gpus(1, used={0: 20})
    running = plan_models(m={"model": llama})
    gpus(1, used={0: 70})
    changed = plan_models(running, m={"model": llama, "max_batch_size": 64})
    assert changed.models[0].spec.gpu_memory_bytes == running.models[0].spec.gpu_memory_bytes


def test_a_new_replica_cannot_take_a_running_workers_memory(gpus, llama):
    gpus(1)
    with pytest.raises(SetupError, match="running workers keep"):
        plan_models(plan_models(m={"model": llama}), m={"model": llama, "replicas": 2})
    model = {"model": llama, "gpu_memory_gib": 30}
    running = plan_models(m=model)
    gpus(1, used={0: 29})
    assert groups(plan_models(running, m=model | {"replicas": 2}).models[0]) == [[0], [0]]
    with pytest.raises(SetupError, match=r"add up to 90\.0"):
        plan_models(running, m=model | {"replicas": 3})


def test_a_new_model_keeps_off_running_workers_gpus(llama):
    old = {"model": llama, "replicas": 6}
    running = plan_models(old=old)
    new, kept = plan_models(running, new={"model": llama}, old=old).models
    assert (groups(new), kept.workers) == ([[6], [7]], running.models[0].workers)


def test_cpu_workers_keep_their_threads(gpus, llama, monkeypatch):
    gpus(0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)))
    grown = plan_models(plan_models(m={"model": llama}), m={"model": llama, "replicas": 3})
    assert [(w.id, w.spec.threads) for w in grown.models[0].workers] == [("m-0", 6), ("m-1", 6), ("m-2", 4)]


def test_a_server_keeps_its_id_when_others_come_and_go():
    running = plan_models(m={"engine": "triton", "urls": ["a:1", "b:1"]})
    workers = plan_models(running, m={"engine": "triton", "urls": ["c:1", "b:1"]}).models[0].workers
    assert [(worker.id, worker.url) for worker in workers] == [("m-2", "c:1"), ("m-1", "b:1")]
