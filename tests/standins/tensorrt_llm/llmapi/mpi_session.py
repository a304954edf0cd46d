from concurrent.futures import ThreadPoolExecutor


class MpiCommSession:
    """Real MPI: it works only if the other ranks wait in MPICommExecutor."""

    def __init__(self, comm=None, n_workers=1):
        from mpi4py import MPI
        from mpi4py.futures import MPICommExecutor

        comm = comm or MPI.COMM_WORLD
        if comm.Get_rank() != 0:
            raise RuntimeError("only rank 0 can start multi-node session")
        if comm.Get_size() != n_workers:
            raise ValueError("n_workers must be equal to the number of processes in MPI")
        self.n_workers = n_workers
        self._executor = MPICommExecutor(comm)
        self._pools = [ThreadPoolExecutor(1)] + [self._executor.__enter__()] * (n_workers - 1)

    def submit_sync(self, task, *args, **kwargs):
        return [future.result() for future in [pool.submit(task, *args, **kwargs) for pool in self._pools]]
