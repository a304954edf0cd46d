"""This process's place in a group that mpirun started."""

import os
import socket

from router.core.errors import SetupError
from router.plan import EngineSpec

_LAUNCHER_VARIABLES = (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"))  # Open MPI, MPICH


def launched_processes(spec: EngineSpec) -> int:
    """How many processes run the worker's own code. TensorRT-LLM spawns its ranks from one."""
    return 1 if spec.engine == "trtllm" else spec.ranks


def under_launcher() -> bool:
    return any(rank_name in os.environ for rank_name, _ in _LAUNCHER_VARIABLES)


def launched_rank(size: int) -> int:
    launched = 1
    for rank_name, size_name in _LAUNCHER_VARIABLES:
        if rank_name in os.environ and (launched := int(os.environ.get(size_name, 1))) == size:
            return int(os.environ[rank_name])
    raise SetupError(
        f"the group has {size} ranks, but this process is in an MPI world of {launched}; "
        "the launcher must be Open MPI's or MPICH's mpirun"
    )


def send_output_to(socket_path: str, rank: int) -> None:
    """mpirun would mix the ranks' lines, and each launcher has its own way to label them."""
    with socket.socket(socket.AF_UNIX) as supervisor:
        supervisor.connect(socket_path)
        supervisor.sendall(b"%d\n" % rank)
        os.dup2(supervisor.fileno(), 1)
        os.dup2(supervisor.fileno(), 2)
