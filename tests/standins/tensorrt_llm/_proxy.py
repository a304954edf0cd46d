"""The caller's side of an executor whose ranks are spawned."""

import select
import socket
import threading

from . import _settings
from ._worker import Channel, worker_main
from .llmapi.mpi_session import MpiPoolSession


class EngineDeadError(RuntimeError):
    pass


class Proxy:
    def __init__(self, args, tokenizer, respond, on_death):
        self._session = args._mpi_session or MpiPoolSession(args.tensor_parallel_size * args.pipeline_parallel_size)
        self._asking, self._stopping = threading.Lock(), False
        with socket.create_server(("127.0.0.1", 0)) as server:
            self._futures = self._session.submit(worker_main, server.getsockname(), args, tokenizer)
            while not select.select([server], [], [], 0.1)[0]:
                if any(future.done() for future in self._futures):
                    raise RuntimeError("Executor worker died during initialization")
            self._rank_0, self._stats = (Channel(server.accept()[0]) for _ in range(2))
        if (status := self._rank_0.get()) is None:
            threading.Event().wait()  # a killed rank's future never completes
        if status != "READY":
            self._session.shutdown()
            raise RuntimeError("Executor worker returned error") from status
        threading.Thread(target=self._dispatch, args=(respond, on_death), daemon=True).start()

    def submit(self, request):
        """A rank's exception is noticed only here."""
        if error := next((future.exception() for future in self._futures if future.done()), None):
            raise error
        self._rank_0.put(request)

    def abort(self, request_id):
        self._rank_0.put(request_id)

    def take_stats(self, timeout):
        with self._asking:
            self._stats.put(timeout)
            return self._stats.get() or []

    def stop(self):
        self._stopping = True
        self._rank_0.put(None)
        self._session.shutdown()

    def _dispatch(self, respond, on_death):
        while (responses := self._rank_0.get()) is not None:
            respond(responses)
        if _settings.WATCHES_RANKS and not self._stopping:
            on_death(EngineDeadError("MPI worker rank 0 lost process liveness"))
