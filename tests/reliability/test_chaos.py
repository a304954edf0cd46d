from scripts import chaos


def test_a_short_chaos_run():
    counts = chaos.run(seconds=25, requests=1000, seed=1, fault_every_s=1.5).counts
    assert counts["right"] + counts["cancelled"] == 1000 and counts["cancelled"] > 0
    assert sum(counts[fault] for fault in chaos.FAULTS) >= 2
