"""The sweep's own workings. Whether the scheduler passes it is tested with the scheduler."""

import pytest

from router.simulation.replay import Host
from router.simulation.traffic import Mix
from scripts import sweep


def test_cases_repeat_and_cover_every_range():
    cases = [sweep.draw_case(1, number) for number in range(120)]
    assert cases[17] == sweep.draw_case(1, 17) != sweep.draw_case(2, 17)
    assert {round(case.host.timing.step_s / case.host.timing.speed, 3) for case in cases} == set(sweep.STEPS_S)
    assert {case.host.gpus for case in cases} == set(sweep.WORKERS)
    assert {(case.loop, case.load) for case in cases} == set(sweep.LOADS)
    assert {case.sharing for case in cases} == set(sweep.SHARING)


@pytest.mark.parametrize(("policy", "behind"), [("least_requests", []), ("round_robin", [7])])
@pytest.mark.parametrize("loop", ["open", "closed"])
def test_it_notices_a_policy_that_is_behind(monkeypatch, capsys, loop, policy, behind):
    host = Host(2, policy=policy, max_batch_size=2, speeds=(0.2,))  # round robin gives the slow worker half
    case = sweep.Case(7, host, Mix(prompt_tokens=30, output_tokens=10, conversations=4), "nothing", loop, 1.0)
    monkeypatch.setattr(sweep, "draw_case", lambda *_: case)
    assert sweep.sweep(1, [7], 200) == behind
    assert ("BEHIND" in capsys.readouterr().out) == bool(behind)
