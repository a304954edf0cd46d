"""What every policy promises."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.scheduling.prefixes import hash_blocks
from tests.scheduling.bench import POLICIES, Bench, spread

pytestmark = pytest.mark.parametrize("policy", POLICIES)


@pytest.mark.parametrize("prompt", [[], [7] * 200])
def test_a_burst_of_equal_requests_spreads_evenly(policy, prompt):
    bench = Bench(4, policy)
    assert spread([bench.send(200, blocks=hash_blocks(prompt, "")) for _ in range(64)]) == [16] * 4


def test_requests_one_after_another_use_every_worker_despite_noise(policy):
    bench = Bench(4, policy)
    workers = [bench.serve(token_s=0.01 * (1 + n % 4)) for n in range(40)]
    assert len(set(workers[-4:])) == 4


def test_a_closed_worker_takes_only_what_is_pinned_to_it(policy):
    bench = Bench(1, policy)
    bench.loads["w0"].open = False
    ordinary = [bench.send() for _ in range(200)]
    assert bench.send(pinned="w0").worker == "w0"
    assert list(bench.scheduler.waiting) == ordinary
    bench.loads["w0"].open = True
    assert ordinary[0] in bench.wait(0)


def test_a_request_goes_only_where_its_adapter_exists(policy):
    bench = Bench(3, policy)
    assert {bench.send(adapter="a", workers=frozenset({"w1"})).worker for _ in range(5)} == {"w1"}


def test_a_spent_worker_still_serves_the_adapters_that_it_has_seen(policy):
    bench = Bench(1, policy, gpu_slots=4, adapter_lifetime=1)
    known = bench.send(adapter="known")
    bench.cancel(known)
    bench.loads["w0"].open = False
    unknown = [bench.send(adapter=f"new-{n}") for n in range(150)]
    hidden = bench.send(adapter="known")
    unknown += [bench.send(adapter=f"new-{n}") for n in range(150)]
    bench.loads["w0"].open = True
    assert [ticket for _ in range(301) for ticket in bench.wait(0.02)] == [hidden]


def test_a_request_cancelled_while_it_waits_never_starts(policy):
    bench = Bench(1, policy)
    bench.loads["w0"].open = False
    bench.cancel(bench.send())
    bench.loads["w0"].open = True
    assert not bench.wait(1) and not bench.scheduler.waiting


_TICKETS = st.fixed_dictionaries(
    {
        "prompt_tokens": st.sampled_from([0, 10, 700, 3000]),
        "max_tokens": st.sampled_from([2, 50, 900]),
        "sequences": st.sampled_from([1, 1, 2]),
        "adapter": st.sampled_from(["", *"abcde"]),
        "tenant": st.sampled_from("xy"),
        "priority": st.sampled_from([1, 5, 5]),
        "watched": st.booleans(),
        "blocks": st.sampled_from([(), range(40), range(100, 140), [*range(20), *range(200, 220)]]),
        "workers": st.sampled_from([None, None, frozenset({"w0"})]),
    }
)
_EVENTS = st.one_of(
    _TICKETS, _TICKETS, st.tuples(st.sampled_from(["finish", "cancel", "retry", "wait", "toggle"]), st.integers(0, 30))
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(events=st.lists(_EVENTS, min_size=20, max_size=60), reserves=st.booleans(), lifetime=st.sampled_from([None, 3]))
def test_limits_hold_and_nothing_leaks_whatever_happens(policy, events, reserves, lifetime):
    limits = {"max_batch_size": 4, "kv_cache_tokens": 8000, "gpu_slots": 2, "adapter_lifetime": lifetime}
    bench, alive = Bench(2, policy, reserves_max_tokens=reserves, **limits), []
    given_adapters = {worker: set() for worker in bench.loads}

    def check():
        assert set(bench.scheduler.waiting) == {ticket for ticket in alive if not ticket.worker}
        for worker, load in bench.loads.items():
            here = [ticket for ticket in alive if ticket.worker == worker]
            adapters = {ticket.adapter for ticket in here} - {""}
            given_adapters[worker] |= adapters
            assert set(load.tickets) == set(here) and set(load.adapters.running) == adapters
            assert all(worker in (ticket.workers or bench.loads) for ticket in here)
            assert len(given_adapters[worker]) <= (lifetime or 5)
            if policy == "cost":
                answers = sum(
                    ticket.sequences * ticket.max_tokens * reserves for ticket in here if ticket.prompt_tokens
                )
                shared = sum(ticket.prompt_tokens for ticket in here if ticket.blocks)
                assert sum(ticket.sequences * ticket.prompt_tokens for ticket in here) + answers - shared <= 8000
                assert len(adapters) <= 2 and sum(ticket.sequences for ticket in here) <= 4

    for event in events:
        if isinstance(event, dict):
            alive.append(bench.send(**event))
        elif event[0] == "wait":
            bench.wait(event[1])
        elif event[0] == "toggle":
            bench.loads[f"w{event[1] % 2}"].open ^= True
        elif alive:
            ticket = alive.pop(event[1] % len(alive))
            (bench.finish if event[0] == "finish" and ticket.worker else bench.cancel)(ticket)
            if event[0] == "retry":
                ticket.made = 1
                bench.scheduler.submit(ticket)
                alive.append(ticket)
        check()

    for load in bench.loads.values():
        load.open = True
    bench.wait(1000)
    while running := [ticket for ticket in alive if ticket.worker]:
        alive.remove(running[0])
        bench.finish(running[0])
        check()
    assert all(lifetime and ticket.adapter for ticket in alive)
    assert not any(load.sequences or load.cache.used_tokens or load.pace.prefilling for load in bench.loads.values())


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    events=st.lists(st.one_of(_TICKETS, st.integers(0, 30)), min_size=20, max_size=60), slots=st.sampled_from([2, 9])
)
def test_starting_at_once_makes_the_choices_that_a_pass_would(policy, events, slots):
    def play(at_once):
        bench, tickets = Bench(3, policy, max_batch_size=6, kv_cache_tokens=20_000, gpu_slots=slots), []
        if at_once:
            bench.scheduler.submit = lambda ticket: bench.scheduler.start_or_submit(ticket, bench.now)
        for event in events:
            if isinstance(event, dict):
                tickets.append(bench.send(**event))
            elif running := [ticket for ticket in tickets if ticket.worker]:
                bench.finish(running[event % len(running)])
            yield [(ticket.worker, ticket.costs_s) for ticket in tickets]

    assert list(play(at_once=True)) == list(play(at_once=False))
