"""Which request goes next."""

import pytest

from tests.scheduling.bench import Bench


def one_place():
    bench = Bench(max_batch_size=1)
    return bench, bench.send()


def test_equal_requests_go_in_the_order_that_they_came():
    bench, running = one_place()
    tickets = [bench.send() for _ in range(300)]
    assert bench.order(running) == tickets


def test_priority_goes_first_however_long_the_queue():
    bench, running = one_place()
    for _ in range(500):
        bench.send()
    bench.wait(60)
    urgent = bench.send(priority=1)
    assert bench.cancel(running) == [urgent]


def test_the_nearer_deadline_goes_first():
    bench, running = one_place()
    tickets = [bench.send(), bench.send(deadline_s=bench.now + 12), bench.send(deadline_s=bench.now + 8)]
    assert bench.order(running) == tickets[::-1]


@pytest.mark.parametrize(("passed_over_s", "late_goes_first"), [(10, False), (4, True)])
def test_a_late_request_yields_to_a_timely_one_until_it_is_overdue(passed_over_s, late_goes_first):
    bench = Bench(max_batch_size=1, targets={"passed_over_s": passed_over_s})
    running, late = bench.send(), bench.send()
    bench.wait(5)
    timely = bench.send()
    assert bench.cancel(running) == [late if late_goes_first else timely]


def test_of_timely_requests_the_least_work_goes_first():
    bench, running = one_place()
    tickets = [bench.send(prompt_tokens) for prompt_tokens in (3000, 10, 500)]
    assert bench.order(running) == sorted(tickets, key=lambda ticket: ticket.prompt_tokens)


def test_a_resumed_answer_goes_before_new_requests():
    bench, running = one_place()
    bench.wait(5)
    bench.send()
    bench.scheduler.release(running, bench.now, False)
    running.made = 10
    bench.scheduler.submit(running)
    assert bench.wait(0) == [running]


def test_hardware_too_slow_for_any_target_is_first_come_first_served():
    bench = Bench(max_batch_size=1)
    for _ in range(10):
        bench.serve(token_s=0.1)
    running, tickets = bench.send(), []
    for prompt_tokens in (3000, 10, 9000, 500, 10):
        tickets.append(bench.send(prompt_tokens))
        bench.wait(0.5)
    assert bench.order(running) == tickets


def test_hardware_too_slow_for_any_target_is_kept_full():
    bench = Bench(2, max_batch_size=8)
    for _ in range(10):
        bench.serve(token_s=0.1)
    assert sum(bool(bench.send(5000).worker) for _ in range(20)) == 16


def test_a_light_tenant_passes_a_flood():
    bench, running = one_place()
    for _ in range(500):
        bench.send()
    light = bench.send(tenant="light")
    assert bench.cancel(running) == [light]


def test_tenants_get_equal_tokens_and_not_equal_requests():
    bench, running = one_place()
    for _ in range(200):
        bench.send(4000, tenant="long")
        bench.send(1000, tenant="short")
    first = bench.order(running)[:150]
    long, short = (sum(one.prompt_tokens for one in first if one.tenant == tenant) for tenant in ("long", "short"))
    assert 0.8 < long / short < 1.25


def test_a_big_request_is_not_starved_by_small_ones():
    bench = Bench(kv_cache_tokens=2000)
    small = [bench.send() for _ in range(5)]
    big = bench.send(1700)
    while not big.worker:
        assert bench.now - big.arrived_s < 11
        small.append(bench.send())
        bench.cancel(small.pop(0))
        bench.wait(0.1)


def test_a_slot_that_never_empties_is_drained_for_a_waiting_adapter():
    bench = Bench(gpu_slots=1)
    hot = [bench.send(adapter="hot") for _ in range(5)]
    cold = bench.send(adapter="cold")
    while not cold.worker:
        assert bench.now - cold.arrived_s < 11
        hot.append(bench.send(adapter="hot"))
        bench.cancel(hot.pop(0))
        bench.wait(0.1)


def test_a_slot_is_drained_at_once_for_a_higher_priority():
    bench = Bench(gpu_slots=1)
    running = bench.send(adapter="hot")
    urgent = bench.send(adapter="cold", priority=1)
    assert not bench.send(adapter="hot").worker
    assert bench.cancel(running) == [urgent]


def test_a_freed_slot_goes_to_the_adapter_with_the_most_requests():
    bench = Bench(gpu_slots=1)
    running = bench.send(adapter="a")
    bench.send(adapter="lone")
    many = [bench.send(adapter="many") for _ in range(4)]
    assert bench.cancel(running) == many


def test_requests_that_need_no_slot_pass_those_that_do():
    bench = Bench(gpu_slots=1)
    for n in range(500):
        bench.send(adapter=str(n))
    assert bench.send().worker and bench.send(adapter="0").worker
