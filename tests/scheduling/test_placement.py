"""Which worker a request goes to."""

import pytest

from router.scheduling.prefixes import hash_blocks
from tests.scheduling.bench import Bench, spread

LONG_PROMPT = {"prompt_tokens": 4000, "blocks": hash_blocks([1] * 4000, "")}


def test_round_robin_ignores_load_and_least_requests_follows_it():
    for policy, expected in ("round_robin", "w0"), ("least_requests", "w1"):
        bench = Bench(2, policy)
        bench.send()
        bench.cancel(bench.send())
        assert bench.send().worker == expected


def test_at_light_load_an_adapter_stays_on_one_worker_and_nothing_waits():
    bench = Bench(4, gpu_slots=4, host_slots=8)
    homes = {(adapter, bench.serve(adapter=adapter)) for _ in range(10) for adapter in "abc"}
    assert len(homes) == 3 and all(worker for _, worker in homes)


def test_a_request_joins_a_running_slot_before_it_opens_one():
    bench = Bench(2, gpu_slots=2)
    assert bench.send(adapter="a").worker == bench.send(adapter="a").worker


def test_a_hot_adapter_spreads():
    bench = Bench(4, gpu_slots=4)
    tickets = [bench.send(adapter="hot") for _ in range(200)]
    for _ in range(20):
        bench.wait(0.02)
    assert len(spread(tickets)) == 4 and not bench.scheduler.waiting


def test_a_long_prompt_returns_to_the_worker_that_has_it_cached():
    bench = Bench(4)
    assert len({bench.serve(**LONG_PROMPT) for _ in range(6)}) == 1
    assert bench.send(**LONG_PROMPT).cached_tokens == 3840


def test_an_engine_with_no_prefix_cache_draws_no_prompt_back():
    bench = Bench(4, prefix_cache=False)
    assert len({bench.serve(**LONG_PROMPT) for _ in range(4)}) == 4


@pytest.mark.parametrize("unknown", [{"max_batch_size": None}, {}])
def test_unknown_capacity_or_cost_means_the_fewest_requests(unknown):
    bench = Bench(4, **unknown)
    fields = LONG_PROMPT if unknown else {"prompt_tokens": 0, "watched": False}
    assert spread([bench.send(**fields) for _ in range(400)]) == [100] * 4


@pytest.mark.parametrize(("reserves", "running"), [(True, 4), (False, 20)])
def test_kv_is_counted_as_the_engine_counts_it(reserves, running):
    bench = Bench(kv_cache_tokens=10_000, reserves_max_tokens=reserves)
    assert sum(bool(bench.send(100, 2048).worker) for _ in range(20)) == running


def test_prefetch_reads_an_adapter_once_and_only_where_it_may_run():
    bench = Bench(2, gpu_slots=1, host_slots=4)
    for worker in bench.loads:
        bench.send(adapter="busy", pinned=worker)
    ticket = bench.send(adapter="cold", workers=frozenset({"w1"}))
    assert [bench.scheduler.prefetch(ticket) for _ in range(2)] == ["w1", None]


def test_a_request_waits_briefly_for_the_worker_that_has_its_prefix():
    bench = Bench(2, max_batch_size=20)
    home = bench.serve(**LONG_PROMPT)
    [other] = set(bench.loads) - {home}
    running = [bench.send(pinned=worker) for worker in [home] * 20 + [other] * 15]
    patient, impatient = bench.send(**LONG_PROMPT), bench.send(**LONG_PROMPT)
    assert bench.cancel(running[0]) == [patient] and patient.worker == home
    assert bench.wait(0.5) == []
    assert bench.wait(4) == [impatient] and impatient.worker == other


def test_a_report_that_names_a_running_adapter_keeps_the_idle_one():
    bench = Bench(gpu_slots=2)
    bench.send(adapter="running")
    bench.loads["w0"].adapters.correct(["idle", "running"], ["idle", "running"])
    assert list(bench.loads["w0"].adapters.gpu) == ["idle", "running"]


def test_a_request_does_not_wait_while_its_own_worker_is_idle():
    bench = Bench(2, max_batch_size=1, gpu_slots=2)
    bench.serve(adapter="a", pinned="w1", **LONG_PROMPT)
    bench.send(adapter="a", pinned="w0")
    assert bench.send(adapter="a", **LONG_PROMPT).worker == "w1"


def test_requests_that_only_a_full_worker_can_take_leave_the_others_free():
    bench = Bench(2, max_batch_size=1)
    for _ in range(15):
        bench.send(workers=frozenset({"w0"}))
    bench.wait(20)
    assert bench.send().worker == "w1"
