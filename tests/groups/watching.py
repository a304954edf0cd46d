import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from tests.support.router import wait_for

# What a router inherits when Slurm or mpirun started it.
LEFTOVERS = {"SLURM_JOBID": "7", "SLURM_NTASKS": "64", "SLURM_NODELIST": "localhost", "PMI_RANK": "9", "PMI_SIZE": "64"}
LEFTOVERS |= {"OMPI_COMM_WORLD_RANK": "9", "OMPI_COMM_WORLD_SIZE": "64", "PMIX_NAMESPACE": "outer", "PMI_FD": "99"}


def states(router):
    """Empty until the router listens."""
    assert router.process.poll() is None, router.log
    with suppress(OSError):
        return {worker["id"]: worker["state"] for worker in router.workers}
    return {}


@contextmanager
def answering(router, worker="m-0"):
    """Starts once this worker is busy. Until the end, every answer must be whole and right."""
    expected, done = router.text(max_tokens=40), threading.Event()

    def keep_asking():
        while not done.is_set():
            assert router.text(max_tokens=40) == expected

    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(keep_asking) for _ in range(4)]
        try:
            wait_for(lambda: router.worker(worker)["in_flight"], "a request")
            yield
        finally:
            done.set()
    for client in clients:
        client.result()
