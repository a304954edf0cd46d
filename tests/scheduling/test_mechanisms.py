"""The default policy beside itself without one mechanism, and beside the simple policies, in virtual time."""

import pytest

from scripts import ablate, sweep


@pytest.mark.parametrize("name", ["pace", "overload", "wait", "hold", "host-tier"])
def test_a_mechanism_earns_its_place(name):
    scene, changes = ablate.MECHANISMS[name]
    assert ablate.score(scene, 1, {}) > 1.08 * ablate.score(scene, 1, changes)


def test_the_default_is_not_behind_least_requests_or_sticky_sessions():
    assert not sweep.sweep(seed=1, numbers=range(2, 6), requests=1500)
