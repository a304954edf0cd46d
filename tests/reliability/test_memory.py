"""When the router collects garbage in full."""

import pytest

from router.cli.gc_policy import collection_due


@pytest.mark.parametrize(
    ("blocks", "requests", "due"),
    [(310_000, 0, False), (400_000, 0, True), (900_000, 2000, False), (2_000_000, 2000, True)],
    ids=["idle and steady", "idle after growing", "grown by its queue", "grown by a leak under load"],
)
def test_a_full_collection_waits_for_quiet_unless_memory_runs_away(blocks, requests, due):
    assert collection_due(blocks, 300_000, requests) is due
