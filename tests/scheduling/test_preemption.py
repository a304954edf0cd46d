"""Answers that are ahead of their target lend their slots."""

from itertools import takewhile

import pytest

from router.config.schema import LatencyTargets
from router.simulation.replay import Host, Replay
from router.simulation.traffic import Mix
from tests.scheduling.bench import Bench


def send(bench, **fields):
    return bench.send(**{"may_pause": lambda: True} | fields)


def make(bench, ticket, tokens):
    """Quickly, so that it is ahead of the target."""
    bench.now += 0.01
    ticket.made += 1
    bench.scheduler.first_token(ticket, bench.now)
    bench.now += 0.005 * tokens
    ticket.made, ticket.last_s = ticket.made + tokens, bench.now


def running_ahead(tokens=100, capacity=None, **fields):
    """A worker whose one slot is held by an adapter whose answer is ahead of its target."""
    bench = Bench(gpu_slots=1, **capacity or {})
    for _ in range(12):
        bench.serve(adapter="warm", token_s=0.005)
        bench.wait(1)
    ticket = send(bench, **{"max_tokens": 900, "adapter": "warm"} | fields)
    make(bench, ticket, tokens)
    return bench, ticket


def test_an_answer_lends_its_slot_and_goes_on_when_that_is_free():
    bench, lender = running_ahead()
    kv_tokens = bench.loads["w0"].cache.used_tokens
    borrower = send(bench, max_tokens=10, adapter="cold")
    assert (bench.moves.paused, bench.moves.started) == ([lender], [borrower])
    assert bench.scheduler.pending and bench.loads["w0"].cache.used_tokens == kv_tokens + 110
    bench.finish(borrower)
    assert (bench.moves.resumed, lender.worker) == ([lender], "w0")
    assert not bench.scheduler.pending and bench.loads["w0"].cache.used_tokens == kv_tokens


def test_a_pause_ends_within_its_limit_though_the_borrower_is_not_ahead():
    bench, lender = running_ahead()
    borrower = send(bench, adapter="cold")
    make(bench, borrower, 0)
    while not bench.moves.resumed:
        borrower.last_s = bench.now
        bench.wait(0.02)
        assert bench.now - lender.last_s < 2
    assert bench.moves.paused == [borrower] and bench.now - lender.last_s > 1


def test_a_request_for_a_paused_adapter_shares_its_next_turn():
    bench, lender = running_ahead()
    borrower = send(bench, max_tokens=10, adapter="cold")
    follower = send(bench, adapter="warm")
    assert follower.worker is None
    assert bench.finish(borrower) == [] and bench.moves.resumed == [lender]
    assert bench.wait(0.02) == [follower]


@pytest.mark.parametrize(
    "why_not",
    [
        {"may_pause": lambda: False},
        {"deadline_s": 150},
        {"priority": 1},
        {"tokens": 2},
        {"capacity": {"prefix_cache": False}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_some_answers_are_not_paused(why_not):
    bench, _ = running_ahead(**why_not)
    assert send(bench, adapter="cold").worker is None and not bench.moves.paused


def test_an_answer_that_could_not_give_the_slot_back_neither_borrows_nor_joins():
    bench, _ = running_ahead()
    assert bench.send(adapter="cold").worker is None and not bench.moves.paused
    assert send(bench, adapter="cold").worker and bench.loads["w0"].paused
    assert bench.send(adapter="cold").worker is None


def test_new_requests_wait_once_a_pause_is_past_its_limit():
    bench, lender = running_ahead()
    borrower = send(bench, adapter="cold")  # it cannot be paused before its first token
    bench.wait(2.1)
    assert send(bench, adapter="cold").worker is None
    make(bench, borrower, 1)
    bench.wait(0)
    assert bench.moves.resumed == [lender]


def test_a_limit_of_zero_turns_pauses_off():
    bench, _ = running_ahead()
    bench.scheduler.targets = LatencyTargets(pause_s=0)
    assert send(bench, adapter="cold").worker is None


def test_nothing_is_paused_while_a_slot_is_free():
    bench, _ = running_ahead()
    bench.scheduler.add_worker("w1", bench.loads["w0"].capacity).open = True
    assert send(bench, adapter="cold").worker == "w1" and not bench.moves.paused


def test_an_answer_that_ends_while_paused_leaves_nothing():
    bench, lender = running_ahead()
    borrower = send(bench, adapter="cold")
    bench.cancel(lender)
    bench.cancel(borrower)
    load = bench.loads["w0"]
    assert not (bench.moves.resumed or load.paused or load.sequences or load.cache.used_tokens)


def test_taking_turns_serves_a_rate_that_is_otherwise_too_high():
    shares = {}
    for pause_s in (0, 2):
        host = Host(4, targets=LatencyTargets(pause_s=pause_s))
        replay = Replay(host)
        served = replay.run(takewhile(lambda one: one.at_s < 60, Mix(adapters=100, seed=5).at(45)))
        counted = [one for one in served if one.arrival.at_s > 20]
        shares[pause_s] = sum(one.met(host.targets) for one in counted) / len(counted)
        assert max(one.pause_s for one in served) <= pause_s
        assert not any(
            load.sequences or load.cache.used_tokens or load.paused for load in replay.scheduler.loads.values()
        )
    assert shares[0] < 0.9 and shares[2] > 0.95


@pytest.mark.parametrize("answer_cache", [True, False])
def test_a_long_answer_is_not_paused_where_going_on_would_prefill_it_again(answer_cache):
    bench, lender = running_ahead(capacity={"answer_cache": answer_cache}, tokens=100_000, max_tokens=120_000)
    send(bench, max_tokens=10, adapter="cold")
    assert bench.moves.paused == [lender] * answer_cache


def test_a_pause_ends_though_the_borrower_can_no_longer_be_paused():
    bench, lender = running_ahead()
    borrower = send(bench, adapter="cold")
    make(bench, borrower, 1)
    borrower.may_pause = lambda: False
    bench.wait(4)
    assert (bench.moves.paused, bench.moves.resumed) == ([], [lender])
