"""What the router makes of the limits that its workers tell of."""

from unittest.mock import Mock

import pytest

from router.adapters.adapter import Adapter
from router.api.generation import Generator
from router.config.schema import LatencyTargets
from router.dispatch.warmth import Warmth
from router.dispatch.worker import Worker
from router.errors import Code, RequestError
from router.messages import Hello, Limits, Report, Sampling, Weights
from router.plan import WorkerPlan
from router.request import Caller
from router.scheduling.scheduler import Scheduler

ADAPTER = Adapter("legal", "key", Weights(1, "", 8, ("attention", "MLP")))
NO_MLP = {"refused_parts": {"MLP": "its weights changed nothing"}}


def pool_of(*changes):
    pool = Mock(scheduler=Scheduler(LatencyTargets(), "cost"), workers={})
    pool.config.latency_targets = LatencyTargets()
    for number, change in enumerate(changes):
        sizes = {"max_batch_size": 8, "max_seq_len": 64, "max_prompt_tokens": 63, "vocab_size": 9, "gpu_slots": 2}
        worker = pool.workers[f"w{number}"] = Worker(pool, WorkerPlan(id=f"w{number}"))
        worker.up(Hello(limits=Limits(**sizes | change), end_ids=[], adapters_seen={}, report=Report()))
    return pool


def workers_for(pool, **caller):
    generator = Generator(pool, {})
    generator.check_adapters_are_on()
    return generator.requests([1], Sampling(max_tokens=2), 1, False, ADAPTER, Caller(**caller))[0].workers


def test_an_adapter_goes_only_to_workers_that_do_not_refuse_it():
    assert workers_for(pool_of({}, {})) is None
    assert workers_for(pool_of(NO_MLP, {}, {"gpu_slots": 0})) == {"w1"}


@pytest.mark.parametrize(("other", "caller"), [(NO_MLP, {}), ({}, {"worker": "w0"})])
def test_an_adapter_that_no_worker_could_serve_is_refused_with_the_reason(other, caller):
    with pytest.raises(RequestError, match=r"'legal'.*MLP.*its weights changed nothing") as refusal:
        workers_for(pool_of(NO_MLP, other), **caller)
    assert refusal.value.code is Code.INVALID_ARGUMENT


@pytest.mark.parametrize(("change", "tried"), [({}, True), (NO_MLP, False), ({"max_rank": 4}, False)])
async def test_warming_leaves_out_what_a_worker_cannot_load(change, tried):
    pool = pool_of(change)
    pool.submit.side_effect = RequestError(Code.UNAVAILABLE, "")
    await Warmth(pool)._touch(pool.workers["w0"], ADAPTER)
    assert pool.submit.called == tried


def test_what_a_worker_has_measured_reaches_the_scheduler():
    measured = {"prefix_cache": False, "answer_cache": False, "adapter_load_s": 0.6, "host_kv_cache_tokens": 5000}
    capacity = pool_of(measured).workers["w0"].load.capacity
    assert {name: getattr(capacity, name) for name in measured} == measured
