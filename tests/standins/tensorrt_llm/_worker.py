"""What each spawned rank runs. Rank 0 has the engine loop, and talks to the caller over loopback."""

import dataclasses
import json
import os
import pickle
import socket
import threading
import time
import traceback
from array import array
from contextlib import suppress
from pathlib import Path

from . import _settings
from ._executor import Executor, Request


class Channel:
    """Pickled messages, as over upstream's ZeroMQ sockets."""

    def __init__(self, connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._reader, self._sending = connection, connection.makefile("rb"), threading.Lock()

    def put(self, message):
        with self._sending, suppress(ConnectionError):  # ZeroMQ does not say that its peer has gone
            self._socket.sendall(pickle.dumps(message))

    def get(self):
        """None at the end."""
        with suppress(EOFError, ConnectionError, pickle.UnpicklingError):
            return pickle.load(self._reader)


def load_weights(args, rank, mpi=None):
    if _settings.RECORD:
        record = {
            "rank": rank,
            "mpi": mpi,
            "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "args": args.given,
        }
        draft = Path(_settings.RECORD, f"{os.getpid()}.draft")
        draft.write_text(json.dumps(record, default=dataclasses.asdict))
        draft.rename(draft.with_suffix(".json"))
    print(f"[TensorRT-LLM][INFO] Loading the weights of rank {rank}", flush=True)
    time.sleep(_settings.LOAD_S)
    if _settings.ON_DEAD_GPU:
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")


def worker_main(address, args, tokenizer):
    from mpi4py import MPI

    MPI.COMM_WORLD.barrier()  # so that each rank takes one task
    rank = MPI.COMM_WORLD.Get_rank()
    caller, stats = (None, None) if rank else (Channel(socket.create_connection(address)) for _ in range(2))
    try:
        load_weights(args, rank, MPI.get_vendor())
        executor, error = None if rank else Executor(args, tokenizer, caller.put, _all_reduce), None
    except Exception as caught:
        print(f"Failed to initialize executor on rank {rank}: {caught}\n{traceback.format_exc()}", flush=True)
        executor, error = None, caught
    if not rank:
        caller.put(error or "READY")
    if _all_reduce(stop=bool(error)):
        return
    if rank:
        while not _all_reduce():
            pass
        return
    threading.Thread(target=_answer_stats, args=(stats, executor), daemon=True).start()
    try:
        while (message := caller.get()) is not None:
            executor.submit(message) if isinstance(message, Request) else executor.abort(message)
    finally:
        executor.stop()
        executor.thread.join()
        _all_reduce(stop=True)


def _answer_stats(channel, executor):
    while (timeout := channel.get()) is not None:
        channel.put(executor.take_stats(timeout))


def _all_reduce(stop=False):
    """Returns whether any rank says to stop. It sleeps where MPI would spin, as tests share few cores."""
    from mpi4py import MPI

    flag, start = array("i", [stop]), time.monotonic()
    request = MPI.COMM_WORLD.Iallreduce(MPI.IN_PLACE, flag, MPI.MAX)
    while not request.Test():
        time.sleep(min(0.02, 0.0002 + (time.monotonic() - start) / 8))
    return bool(flag[0])
