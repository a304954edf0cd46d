"""Long conversations stay where their contexts are, and in overload some are held."""

import pytest

from router.config.schema import Config, Model, Queue
from tests.scheduling.bench import Bench

TOKENS = 40_960
TOKEN_S = 0.01


def turn(number, **fields):
    return {"prompt_tokens": TOKENS, "blocks": range(1000 * number, 1000 * number + TOKENS // 64)} | fields


def serve(bench, number, **fields):
    """One turn, which takes as long as the scheduler expects."""
    ticket = bench.send(**turn(number, **fields))
    worker = ticket.worker
    bench.now = bench.loads[worker].pace.prefilled_s
    bench.finish(ticket, TOKEN_S)
    return worker


def talking(conversations, workers=1, **settings):
    """Each worker has KV cache for two conversations, and these have had some turns."""
    bench = Bench(workers, **{"kv_cache_tokens": 90_000} | settings)
    homes = [serve(bench, number) for _ in range(5) for number in range(conversations)]
    return bench, homes[-conversations:]


def test_a_turn_stays_with_its_context_though_another_worker_has_nothing_running():
    bench, homes = talking(4, workers=2)
    for _ in range(3):
        bench.send(pinned=homes[0])
    assert bench.send(**turn(0)).worker == homes[0]


def test_a_new_conversation_goes_where_it_evicts_least():
    bench, homes = talking(3, workers=2, targets={"hold_s": 0})
    roomy = min(homes, key=homes.count)
    bench.send(pinned=roomy)
    assert bench.send(**turn(9)).worker == roomy


def test_a_conversation_that_would_evict_active_ones_is_held_until_one_has_gone_quiet():
    bench, _ = talking(2)
    new = bench.send(**turn(9))
    for _ in range(20):
        assert serve(bench, 0) and serve(bench, 1) and not new.worker
    while not new.worker:
        serve(bench, 0)
    assert bench.now - new.arrived_s < 100


def test_a_held_conversation_gets_its_turn_in_time():
    bench, _ = talking(2, targets={"hold_s": 30})
    new = bench.send(**turn(9))
    while not new.worker:
        assert serve(bench, 0) and bench.now - new.arrived_s < 33
        new.worker or serve(bench, 1)
    assert bench.now - new.arrived_s > 29


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({"targets": {"hold_s": 0}}, {}),
        ({"host_kv_cache_tokens": 1_000_000}, {}),
        ({"kv_cache_tokens": None}, {}),
        ({}, {"priority": 1}),
        ({}, {"made": 5}),
        ({}, {"deadline_s": 130}),
    ],
    ids=str,
)
def test_some_requests_are_not_held(settings, fields):
    bench, _ = talking(2, **settings)
    bench.now = max(bench.now, fields.get("deadline_s", 0) - 3)
    assert bench.send(**turn(9, **fields)).worker


def test_long_prompts_that_never_come_back_are_not_protected():
    bench = Bench(kv_cache_tokens=90_000)
    assert all(serve(bench, number) for number in range(10))


def test_a_hold_ends_well_before_the_queue_times_out():
    assert Config(models={"m": Model()}, queue=Queue(timeout_s=60)).targets.hold_s == 30


@pytest.mark.parametrize("told", [True, False])
def test_a_tier_in_host_memory_is_noticed_from_counts_or_from_times(told):
    bench = Bench(kv_cache_tokens=90_000, targets={"hold_s": 0})
    for number in range(3):
        serve(bench, number)
    ticket = bench.send(**turn(0))
    assert ticket.cached_tokens < TOKENS / 2
    if told:
        bench.scheduler.report_cached(ticket, TOKENS)
    bench.finish(ticket, TOKEN_S)
    assert bench.send(**turn(1)).cached_tokens > 0.9 * TOKENS


def test_a_prefix_cache_that_is_off_is_noticed_from_counts():
    bench, _ = talking(1)
    ticket = bench.send(**turn(0))
    assert ticket.cached_tokens == TOKENS
    bench.scheduler.report_cached(ticket, 0)
    assert bench.send(**turn(0)).cached_tokens == 0


def test_a_small_request_is_not_held_and_a_middling_one_not_for_long():
    bench, _ = talking(2, kv_cache_tokens=2 * TOKENS + 200)
    small = bench.send(500)
    assert small.worker
    bench.finish(small)
    middling = bench.send(8000)
    assert middling.held and middling.hold_until_s - bench.now < 100


def test_a_cancel_in_prefill_leaves_the_context_that_it_shared():
    bench = Bench()
    bench.serve(prompt_tokens=5120, blocks=range(80))
    bench.cancel(bench.send(1280, blocks=range(20)))
    bench.serve(prompt_tokens=512, blocks=range(8))
    assert bench.send(5120, blocks=range(80)).cached_tokens == 5120


def test_held_tenants_hide_no_other():
    bench, _ = talking(2)
    assert not any(bench.send(**turn(10 + n, tenant=str(n % 8))).worker for n in range(40))
    assert bench.send(tenant="small").worker
