"""What the router makes of the limits that its workers tell of."""

from unittest.mock import Mock

import pytest

from router.api.admit import Size, admit
from router.api.generation import Generator
from router.backends.local import LocalBackend
from router.config.schema import Config, Model
from router.core.adapter import Adapter
from router.core.errors import Code, RequestError
from router.core.messages import Hello, Limits, Report, Sampling, Weights
from router.core.request import Caller
from router.dispatch.pool import Pool
from router.dispatch.prefetch import Prefetcher
from router.dispatch.service import Target
from router.dispatch.worker import Worker
from router.plan import ModelPlan, WorkerPlan

ADAPTER = Adapter("legal", "key", Weights(1, "", 8, ("attention", "MLP")))
NO_MLP = {"refused_parts": {"MLP": "its weights changed nothing"}}


def pool_of(*changes):
    plan = ModelPlan(name="m", settings=Model(), engine="sim", workers=[])
    pool = Pool(plan, Config(models={"m": Model()}), Mock(), Mock(), LocalBackend, Mock(), Mock())
    for number, change in enumerate(changes):
        sizes = {"max_batch_size": 8, "max_seq_len": 64, "max_prompt_tokens": 63, "vocab_size": 9, "gpu_slots": 2}
        worker = pool.workers[f"w{number}"] = Worker(pool, WorkerPlan(id=f"w{number}"))
        worker.up(Hello(limits=Limits(**sizes | change), end_ids=[], adapters_seen={}, report=Report()))
    return pool


def workers_for(pool, **caller):
    return admit(Target(pool), Caller(**caller), Mock(), ADAPTER, Size()).workers


async def test_an_adapter_goes_only_to_workers_that_do_not_refuse_it():
    assert workers_for(pool_of({}, {})) is None
    assert workers_for(pool_of(NO_MLP, {}, {"gpu_slots": 0})) == {"w1"}


@pytest.mark.parametrize(("other", "caller"), [(NO_MLP, {}), ({}, {"worker": "w0"})])
async def test_an_adapter_that_no_worker_could_serve_is_refused_with_the_reason(other, caller):
    with pytest.raises(RequestError, match=r"'legal'.*MLP.*its weights changed nothing") as refusal:
        workers_for(pool_of(NO_MLP, other), **caller)
    assert refusal.value.code is Code.INVALID_ARGUMENT


@pytest.mark.parametrize(("change", "tried"), [({}, True), (NO_MLP, False), ({"max_rank": 4}, False)])
async def test_warming_leaves_out_what_a_worker_cannot_load(change, tried):
    pool = pool_of(change)
    pool.submit = Mock(side_effect=RequestError(Code.UNAVAILABLE, ""))
    await Prefetcher(pool)._touch(pool.workers["w0"], ADAPTER)
    assert pool.submit.called == tried


async def test_what_a_worker_has_measured_reaches_the_scheduler():
    measured = {"prefix_cache": False, "answer_cache": False, "adapter_load_s": 0.6, "host_kv_cache_tokens": 5000}
    capacity = pool_of(measured).workers["w0"].load.capacity
    assert {name: getattr(capacity, name) for name in measured} == measured


async def test_a_request_must_fit_the_worker_with_the_shortest_context():
    target = Target(pool_of({"max_seq_len": 10}, {"max_seq_len": 99}))
    async with Generator(Mock(), target, Caller(), {}) as generator:
        with pytest.raises(RequestError, match="ask for 9 at most"):
            generator.check([1], Sampling(max_tokens=50))
