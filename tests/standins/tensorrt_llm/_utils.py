import os


def _world():
    """MPI is slow to start, so it is left alone where no launcher is in sight."""
    if "OMPI_COMM_WORLD_SIZE" not in os.environ and "PMI_SIZE" not in os.environ:
        return None
    from mpi4py import MPI

    return MPI.COMM_WORLD


def global_mpi_rank():
    return world.Get_rank() if (world := _world()) else 0


def global_mpi_size():
    return world.Get_size() if (world := _world()) else 1
