"""How much of a worker's KV cache, slots and lifetime budget a request is taken to need."""

import random

import pytest

from router.scheduling.prefixes import hash_blocks
from router.scheduling.residency import Residency
from tests.scheduling.bench import Bench

CHAT = {"prompt_tokens": 1000, "max_tokens": 100_000, "slice_tokens": 1000}


def grow(bench, ticket, made):
    ticket.made = made
    bench.scheduler.next_slice(ticket, bench.now)


def started(bench, **fields):
    ticket = bench.send(**fields)
    if ticket.worker:
        bench.scheduler.first_token(ticket, bench.now)
    return ticket


def test_new_requests_leave_running_answers_room_to_grow():
    bench = Bench(kv_cache_tokens=20_000)
    assert sum(bool(started(bench, **CHAT).worker) for _ in range(12)) == 9


def test_nothing_starts_while_slices_overbook_the_kv_cache_and_nothing_leaks():
    bench = Bench(kv_cache_tokens=10_000)
    tickets, load = [started(bench, **CHAT) for _ in range(4)], bench.loads["w0"]
    for ticket in tickets:
        grow(bench, ticket, 2100)  # two slices' ends in one message
    assert load.cache.used_tokens == 4 * (1000 + 3000)
    small = bench.send()
    assert [bench.cancel(ticket) for ticket in tickets] == [[], [small], [], []]
    bench.cancel(small)
    assert all(started(bench, max_tokens=4900).worker for _ in range(2))


def test_an_engine_that_does_not_cache_answers_gets_longer_slices_and_is_stalled_by_each():
    ends, stalls_s = [], []
    for answer_cache in (True, False):
        bench = Bench(answer_cache=answer_cache)
        ticket = started(bench, **CHAT | {"prompt_tokens": 4000})
        ends.append(ticket.slice_end)
        grow(bench, ticket, ticket.slice_end)
        stalls_s.append(bench.loads["w0"].pace.prefilled_s - bench.now)
    assert ends == [1000, 2000] and stalls_s[0] == 0 < stalls_s[1]


def test_an_adapter_takes_slots_by_its_rank():
    bench = Bench(gpu_slots=6, slot_rank=16)
    tickets = [started(bench, adapter=str(n), rank=rank) for n, rank in enumerate((64, 8, 16, 16))]
    assert [bool(ticket.worker) for ticket in tickets] == [True, True, True, False]
    assert bench.cancel(tickets[0]) == [tickets[3]] and bench.loads["w0"].adapters.free_slots == 3


def test_a_wide_adapter_starts_on_one_free_slot_and_keeps_those_that_free_next():
    bench = Bench(gpu_slots=4, slot_rank=16)
    narrow = [started(bench, adapter=str(n), rank=16) for n in range(3)]
    wide, later = started(bench, adapter="wide", rank=48, may_pause=lambda: True), bench.send(adapter="later", rank=16)
    assert wide.worker and not wide.pausable
    assert [bench.cancel(ticket) for ticket in narrow] == [[], [], [later]]


def test_a_wide_adapter_evicts_as_many_idle_ones_as_it_must():
    adapters = Residency(4, 5)
    for name, slots in (("a", 1), ("b", 2), ("c", 1), ("d", 3)):
        adapters.acquire(name, slots)
        adapters.release(name)
    assert list(adapters.gpu) == list(adapters.host) == ["c", "d"] and adapters.free_slots == 4


def test_an_adapter_goes_to_no_worker_whose_slots_are_too_narrow():
    bench = Bench(gpu_slots=4, slot_rank=16, max_rank=16)
    assert not bench.send(adapter="wide", rank=17).worker and bench.send(adapter="narrow", rank=16).worker


@pytest.mark.parametrize(("lifetime", "rank"), [(50, 16), (64, 16), (100, 16), (128, 32)])
def test_a_catalogue_that_fits_the_workers_together_never_runs_them_out(lifetime, rank):
    bench, rng = Bench(4, max_batch_size=2, gpu_slots=16, slot_rank=16, adapter_lifetime=lifetime), random.Random(1)
    lifetimes, names = bench.scheduler.lifetimes, [str(n) for n in range(200)]
    lifetimes.catalogue_size = len(names)
    for name in [*rng.choices(names[:60], k=100), *names]:
        burst = [started(bench, adapter=name, rank=rank) for _ in range(8)]
        assert burst[0].worker and not lifetimes.running_out
        for ticket in burst:
            bench.cancel(ticket)
    copies = sum(len(load.adapters_seen) for load in bench.loads.values()) - len(names)
    assert (copies > 0) == (lifetime > 50)


def test_a_hot_adapter_spreads_when_its_requests_are_overdue_whatever_the_budget():
    bench = Bench(2, max_batch_size=1, gpu_slots=2, adapter_lifetime=2)
    bench.scheduler.lifetimes.catalogue_size = 4
    first, second = started(bench, adapter="hot"), bench.send(adapter="hot")
    assert not second.worker
    assert bench.wait(20) + bench.wait(0.02) == [second] and second.worker != first.worker


def test_a_catalogue_that_cannot_fit_is_copied_and_warned_of_before_the_budget_is_gone():
    bench = Bench(2, gpu_slots=4, adapter_lifetime=20)
    lifetimes = bench.scheduler.lifetimes
    lifetimes.catalogue_size = 1000
    assert len({bench.serve(adapter="hot", pinned=worker) for worker in bench.loads}) == 2
    served = 0
    while not lifetimes.running_out:
        served += bool(bench.serve(adapter=str(served)))
    assert served == 35


def test_the_host_tier_counts_as_prefix_cache():
    cached = []
    for host_tokens in (0, 10_000):
        bench = Bench(kv_cache_tokens=1500, host_kv_cache_tokens=host_tokens)
        for token in (1, 2, 3, 1):
            ticket = bench.send(1024, blocks=hash_blocks([token] * 1024, ""))
            expected = ticket.cached_tokens
            bench.finish(ticket)
            bench.wait(1)
        cached.append(expected)
    assert cached[0] == 0 and cached[1] > 950


def test_a_measured_adapter_load_is_where_learning_starts():
    bench = Bench(gpu_slots=2, adapter_load_s=0.7)
    bench.send(adapter="a")
    assert bench.loads["w0"].pace.prefilled_s - bench.now == pytest.approx(0.7, abs=0.01)


def test_requests_that_share_a_prefix_share_its_kv_cache():
    bench, prompt = Bench(kv_cache_tokens=6000), {"prompt_tokens": 4096, "blocks": range(64)}
    assert sum(bool(started(bench, **prompt).worker) for _ in range(30)) == (6000 - 4096) // 100
