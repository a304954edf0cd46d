"""An answer that lends its slot is still the same answer."""

import time

import psutil

from tests.support.files import write_adapter
from tests.support.router import LENDING, serving, sim, wait_for
from tests.support.streams import APIS, Reader


def test_paused_answers_go_on_exactly_through_every_api(tiny_model, tmp_path):
    for seed, name in enumerate(("lender", "borrower")):
        write_adapter(tmp_path / name, tiny_model, seed)
    model = sim(
        tiny_model,
        1,
        adapters={"dir": str(tmp_path), "gpu_slots": 1},
        engine_args={"step_s": 0.01},
        stall_s=600,
        prefill_stall_s=600,
    )
    with serving({"tiny": model}, latency_targets=LENDING) as router:
        expected = router.text("Hi", "lender", max_tokens=400)
        time.sleep(1)  # so that the adapter counts as one that returns
        worker = psutil.Process(router.workers[0]["pid"])
        worker.suspend()  # so that they start together, however slow their clients are
        readers = [Reader(router, api, model="lender") for api in APIS]
        wait_for(lambda: router.workers[0]["in_flight"] == 4, "all to be sent")
        worker.resume()
        wait_for(lambda: all(one.pieces for one in readers[:3]), "tokens")
        for _ in range(5):
            assert router.text("Hi", "borrower", max_tokens=2)
        assert [reader.text for reader in readers] == [expected] * 4
        assert router.pauses() >= 4
        router.wait_idle()
