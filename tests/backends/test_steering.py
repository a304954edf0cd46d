from concurrent.futures import ThreadPoolExecutor

from tests.openai_servers.conftest import complete, servers, text_of
from tests.support.openai_server import MockServer, answer
from tests.support.router import serving, wait_for


def test_a_request_that_waits_for_an_untried_server_does_not_fail_with_it():
    with (
        MockServer() as first,
        MockServer() as second,
        serving({"m": servers(first, second, max_batch_size=1)}, queue={"no_worker_s": 2}) as router,
        ThreadPoolExecutor(2) as threads,
    ):
        first.set(status=429)
        second.set(hang=True)
        threads.submit(complete, router, {"x-router-worker": "m-1"})
        wait_for(lambda: second.state["running"])
        moved = threads.submit(complete, router)
        wait_for(lambda: first.state["seen"] and router.status()["queued"])
        first.set(status=200)
        second.set(health=503)
        response = moved.result()
        second.set(hang=False)
        assert text_of(response) == answer("Once", 8)
