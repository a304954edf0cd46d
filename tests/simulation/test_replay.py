"""The scheduler under traffic, in virtual time."""

import heapq
from dataclasses import replace

import pytest

from router.simulation.replay import Host, Replay
from router.simulation.sizing import capacity, score
from router.simulation.timing import Timing
from router.simulation.traffic import Arrival, Mix

ADAPTERS = Mix(adapters=60)


def test_a_lone_request_takes_what_the_timing_says():
    timing = Timing(step_s=0.01, sequence_s=0, context_token_s=0, prefill_token_s=0)
    [served] = Replay(Host(1, timing=timing)).run([Arrival(5.0, 1000, 11)])
    assert (served.first_s, served.last_s) == pytest.approx((5.01, 5.11))


@pytest.mark.parametrize(
    ("mix", "rate"), [(ADAPTERS, 12), (Mix(prefixes=80, skew=0.5, prefix_tokens=6000, prompt_tokens=500), 18)]
)
def test_cost_meets_the_targets_where_least_requests_does_not(mix, rate):
    host = Host(2, reserves_max_tokens=False)
    assert score(host, mix.at, rate, 40).met > 0.9 > score(replace(host, policy="least_requests"), mix.at, rate, 40).met


def test_advice_is_given_only_when_slots_are_what_is_short():
    assert score(Host(2, slots=4), ADAPTERS.at, 12, 20).short_of_slots
    assert not score(Host(2, slots=64), ADAPTERS.at, 12, 20).short_of_slots
    assert not score(Host(1), Mix().at, 40, 10).short_of_slots


@pytest.mark.parametrize("speed", [0.5, 3])
def test_rates_are_learnt(speed):
    replay, timing = Replay(Host(2, timing=Timing(speed=speed))), Timing()
    replay.run(Mix().at(16 * speed), 30 / speed)
    rates = replay.scheduler.estimates.rates
    assert rates.step_s == pytest.approx(timing.step_s / speed, rel=0.3)
    assert rates.prefill_s(0, 2000) == pytest.approx(2000 * timing.prefill_token_s / speed, rel=0.3)


def test_a_slow_worker_gets_a_small_share():
    served = Replay(Host(3, speeds=(1 / 3,))).run(Mix().at(30), 30)
    assert 0.02 < sum(one.worker == 0 for one in served) / len(served) < 0.17
    assert sum(one.met(Host(3).targets) for one in served) / len(served) > 0.95


def test_a_flood_leaves_a_light_tenant_within_its_targets():
    light = (replace(arrival, tenant="light") for arrival in Mix(seed=2).at(3))
    arrivals = heapq.merge(Mix().at(100), light, key=lambda arrival: arrival.at_s)
    served = Replay(Host(2)).run(arrivals, 30)
    met = [one.met(Host(2).targets) for one in served if one.arrival.tenant and 5 < one.arrival.at_s < 28]
    assert sum(met) / len(met) > 0.9


def test_capacity_is_the_edge_of_what_holds():
    host, mix = Host(1, max_batch_size=4), Mix(prompt_tokens=100, output_tokens=50)
    rate = capacity(host, mix.at, 5, 20)
    assert score(host, mix.at, rate, 20).holds and not score(host, mix.at, 1.2 * rate, 20).holds


@pytest.mark.parametrize("cache", ["answers", "prompts", "nothing"])
def test_slices_hold_three_times_the_rate_that_reserving_the_whole_limit_does_not(cache):
    host, mix = Host(1, max_tokens=32_768, timing=Timing(cache=cache)), Mix(output_tokens=1500)
    assert score(host, mix.at, 3.2, 100).holds and not score(replace(host, sliced=False), mix.at, 1.05, 100).holds


def test_answers_that_outgrow_the_kv_cache_together_all_end():
    host = Host(1, kv_cache_tokens=12_000, max_tokens=10_000)
    served = Replay(host).run([Arrival(0.0, 100, 6000)] * 8)
    assert all(one.wait_s < 1 and one.last_s < 400 for one in served)
    assert max(one.pause_s for one in served) > 1  # they had to take turns


def test_a_prefix_comes_back_from_the_host_tier_in_the_time_that_its_copy_takes():
    arrivals = [Arrival(10.0 * at, 49_153, 1, blocks=range(n, n + 768)) for at, n in enumerate((0, 1000, 2000, 0))]
    cold, warm = (
        Replay(Host(1, kv_cache_tokens=60_000, host_kv_cache_tokens=tokens)).run(arrivals)[-1].wait_s
        for tokens in (0, 200_000)
    )
    assert cold > 1 and warm == pytest.approx(0.14 + Timing().step_s, abs=0.002)


def test_the_end_of_a_slice_is_no_pause():
    [served] = Replay(Host(1, max_tokens=10_000)).run([Arrival(0.0, 100, 3000)])
    assert served.last_s < 30 and served.pause_s == 0
