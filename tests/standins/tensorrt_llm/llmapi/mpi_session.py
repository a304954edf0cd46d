import os
import socket
import sys


class MpiPoolSession:
    """Real MPI: it spawns each rank as a new interpreter."""

    def __init__(self, n_workers):
        from mpi4py import MPI
        from mpi4py.futures import MPIPoolExecutor

        assert [name for _, name in socket.if_nameindex()] == ["lo"], "tests spawn ranks only in a private network"
        if rank := MPI.COMM_WORLD.Get_rank():
            raise RuntimeError(f"only rank 0 can start multi-node session, got {rank}")
        self.n_workers = n_workers
        env = {name: value for name, value in os.environ.items() if name.startswith(("TRTLLM", "TLLM"))}
        self._pool = MPIPoolExecutor(max_workers=n_workers, path=sys.path, env=env)

    def submit(self, task, *args, **kwargs):
        return [self._pool.submit(task, *args, **kwargs) for _ in range(self.n_workers)]

    def shutdown(self):
        self._pool.shutdown()

    def __reduce__(self):
        raise TypeError("cannot pickle MPI session")
