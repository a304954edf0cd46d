"""Ends the worker when a rank that the library spawned has ended. On 1.2 its requests would only go silent."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from router.worker.ranks import under_launcher

_POLL_S = 0.1
_LAST_WORDS_S = 1.0  # ranks that cannot load end just before the constructor raises their error


@contextmanager
def watching_ranks(count: int) -> Iterator[None]:
    """Goes around the constructor. Unless that raises, the watch lasts as long as the process."""
    failed, returned = threading.Event(), threading.Event()

    def watch() -> None:
        ranks: list[psutil.Process] = []
        while all(map(_alive, ranks)):
            if len(ranks) < count:
                loaded = returned.is_set()
                ranks += [rank for rank in _find_ranks() if rank not in ranks]
                if loaded and not ranks:  # the library runs in this process, if at all
                    return
            time.sleep(_POLL_S)
        ended = next(rank.pid for rank in ranks if not _alive(rank))
        returned.wait(_LAST_WORDS_S)
        if not failed.is_set():
            print(f"error: a rank of TensorRT-LLM has ended (pid {ended})", file=sys.stderr, flush=True)
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except BaseException:
        failed.set()
        raise
    finally:
        returned.set()


def _find_ranks() -> list[psutil.Process]:
    """MPI's daemon starts them. That is this process's child, or under mpirun its parent."""
    parents = {}
    for process in psutil.Process(os.getppid() if under_launcher() else None).children(recursive=True):
        with suppress(psutil.Error):
            if "mpi4py.futures.server" in process.cmdline():
                parents[process] = process.parent()
    return [process for process, parent in parents.items() if parent not in parents]  # a rank's forks are no ranks


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
