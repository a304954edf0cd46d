"""Agents, closed loops and batches, and the policy and backends that they are compared on."""

from dataclasses import replace
from itertools import islice, pairwise, repeat

import pytest

from router.core.errors import SetupError
from router.simulation.agents import Agents, Session, Turn
from router.simulation.replay import Host, Replay
from router.simulation.sizing import most_agents, score_agents, score_batch
from router.simulation.timing import Timing
from router.simulation.traffic import Arrival, Mix

SESSION = Session(128, [Turn(640, 20, 0, 0), Turn(1000, 5, 576, 3), Turn(3000, 30, 960, 90), Turn(900, 5, 64, 1)])
# It makes a token every 10 ms, for one request at a time.
SERIAL = Host(1, max_batch_size=1, timing=Timing(step_s=0.01, sequence_s=0, context_token_s=0, prefill_token_s=0))


def whole_session(agents, number):
    """The first that it begins at the first turn."""
    turns = list(islice(agents.client(number), 12))
    return [turn for turn in turns if turn.session == turns[4].session]


def common_tokens(one, other):
    return 64 * len(set(one.blocks) & set(other.blocks))


def test_a_turn_shares_what_was_recorded_and_agents_share_only_the_system_prompt():
    ours, theirs = (whole_session(Agents([SESSION], 10_000), number) for number in (0, 1))
    assert [(one.prompt_tokens, one.at_s) for one in ours] == [(640, 0), (1000, 3), (3000, 90), (900, 1)]
    assert [common_tokens(*pair) for pair in pairwise(ours)] == [576, 960, 64]
    assert common_tokens(ours[2], theirs[2]) == 128


def test_sessions_end_at_the_context_limit_and_gaps_are_cut():
    turns = whole_session(Agents([SESSION], 3029, max_gap_s=2), 0)
    assert [(one.prompt_tokens, one.at_s) for one in turns] == [(640, 0), (1000, 2)]
    with pytest.raises(SetupError, match="raise --context-tokens"):
        Agents([SESSION, Session(0, [])], 600)


def test_each_prompt_of_a_generated_conversation_begins_with_the_last():
    pairs = list(pairwise(islice(Mix(turns=5).client(0), 50)))
    assert 5 < sum(one.session != following.session for one, following in pairs) < 15
    for one, following in pairs:
        assert common_tokens(one, following) == (64 * len(one.blocks) if one.session == following.session else 0)


def test_an_agent_waits_for_its_answer_and_then_for_the_gap():
    result = score_agents(SERIAL, lambda _: repeat(Arrival(1.5, 10, 50)), 1, 80)
    assert (result.turns_per_minute, result.met, result.first_token_max_s) == pytest.approx((30, 1, 0.01))


def test_a_turn_that_is_still_waiting_at_the_end_counts():
    result = score_agents(SERIAL, lambda _: repeat(Arrival(0.0, 10, 5000)), 2, 16)
    assert (result.met, result.holds, result.first_token_max_s) == (0.5, False, pytest.approx(35))


def test_the_most_agents_are_those_whose_queue_is_within_the_first_token_target():
    host = replace(SERIAL, policy="least_requests")
    assert [most_agents(host, lambda _: repeat(Arrival(0.0, 10, 30)), guess, 20) for guess in (1, 50)] == [4, 4]


def test_a_batch_takes_until_its_last_answer():
    result = score_batch(replace(SERIAL, policy="round_robin"), [Arrival(9.0 * n, 10, 60) for n in range(4)])
    assert (result.batch_s, result.turns_per_minute, result.met) == pytest.approx((2.4, 100, 0.5))


def test_sticky_sessions_are_pinned_in_turn():
    arrivals = [Arrival(at, 10, 5, session=name) for at, name in enumerate("aabcbda")]
    assert [one.worker for one in Replay(Host(3, policy="sticky")).run(arrivals)] == [0, 0, 1, 2, 1, 0, 0]


@pytest.mark.parametrize("sliced", [True, False])
def test_only_a_backend_that_can_pause_does(sliced):
    served = Replay(Host(1, slots=2, sliced=sliced)).run(Mix(adapters=20).at(4), 20)
    assert any(one.pause_s for one in served) == sliced
