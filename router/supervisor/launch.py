"""The command line and the environment of each process that the supervisor starts."""

import os
import random
import re
import secrets
import shutil
import socket
import sys
from pathlib import Path

import msgspec

from router.config.schema import Model
from router.core.errors import SetupError
from router.plan import EngineSpec, ModelPlan, Plan, WorkerPlan
from router.supervisor.tree import Command
from router.worker.ranks import launched_processes

# Under these, a nested mpirun takes its rank and its size from the job that started us.
_INHERITED = (
    *("OMPI_", "PMIX_", "PMI_", "PRTE_", "SLURM_", "MPI_", "UCX_", "I_MPI_", "HYDRA_", "KMP_", "MPICH_", "MV2_"),
    *("CRAY_", "TLLM_SPAWN_PROXY_PROCESS", "tllm_mpi_size"),
)

# As variables and not flags, so that one command line suits Open MPI 4, Open MPI 5 and MPICH, and so that they also
# reach the ranks that TensorRT-LLM spawns itself. Binding would put every group on the same cores.
_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_ALLOW_RUN_AS_ROOT": "1",
    "PRTE_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    # Ranks share memory with each other, but only TCP reaches the process that spawned them.
    "OMPI_MCA_btl_tcp_if_include": "lo",
}

_NO_TELEMETRY = {"TRTLLM_NO_USAGE_STATS": "1"}  # from 1.3, TensorRT-LLM reports its use to NVIDIA

# All the ranks of one of our own workers are on this host, so none needs a network.
_ONE_HOST = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader,tcp",
    "OMPI_MCA_coll_hcoll_enable": "0",  # it is for InfiniBand; NVIDIA's images set this too
    # Open MPI will not start without a program for logging in to other hosts, and many containers have no ssh.
    **dict.fromkeys(("OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"), "false"),
    **dict.fromkeys(("HYDRA_IFACE", "UCX_NET_DEVICES", "FI_TCP_IFACE", "FI_SOCKETS_IFACE"), "lo"),
    **dict.fromkeys(("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"), "lo"),
    # The keeper moves a listener to loopback only if it leaves the port to the kernel.
    "TRTLLM_ROUTER_LOOPBACK": "1",
    "OMPI_MCA_btl_tcp_port_min_v4": "0",
    "OMPI_MCA_btl_tcp_port_min_v6": "0",
}

# Where Open MPI 4 and 5 keep their shared memory and session files, which a killed worker would leave behind.
_MPI_FOLDER_VARIABLES = (
    *("OMPI_MCA_btl_vader_backing_directory", "OMPI_MCA_orte_tmpdir_base"),
    *("OMPI_MCA_btl_sm_backing_directory", "PRTE_MCA_prte_tmpdir_base"),
    "TRTLLM_ROUTER_MPI_FOLDER",
)

# Below the range from which Linux gives ports to outgoing connections, which could take one before its server binds it.
_SERVER_PORTS = range(10_000, 20_000)
_next_port = random.choice(_SERVER_PORTS)


def share_package(run_folder: Path) -> None:
    """Lets another interpreter import this package, and nothing else of our environment."""
    (run_folder / "python").mkdir()
    (run_folder / "python" / "router").symlink_to(Path(__file__).parents[1])


def python_env(run_folder: Path, own: dict[str, str] | None = None) -> dict[str, str]:
    """`own` wins, except that its PYTHONPATH cannot hide this package."""
    env = _clean_env() | {"PYTHONSAFEPATH": "1", "TOKENIZERS_PARALLELISM": "false"} | (own or {})
    path = os.pathsep.join(filter(None, [str(run_folder / "python"), env.get("PYTHONPATH")]))
    return env | {"PYTHONPATH": path}


def worker_command(model: ModelPlan, worker: WorkerPlan, run_folder: Path, start: int) -> tuple[Command, str]:
    """Also returns the address at which the process will listen. `start` is different each time."""
    settings = model.settings
    own_env = _OPEN_MPI | _NO_TELEMETRY | {"CUDA_VISIBLE_DEVICES": worker.visible_devices} | settings.env
    if worker.spec is None:
        argv, port = _fill_template(worker)
        address = f"http://127.0.0.1:{port}" if model.engine == "openai" else f"127.0.0.1:{port}"
        return Command(argv, _clean_env() | own_env), address
    spec_file, address = run_folder / f"{start}.json", str(run_folder / f"{start}.sock")
    spec_file.write_bytes(msgspec.json.encode(worker.spec))
    argv = [settings.python or sys.executable, "-m", "router.worker", str(spec_file), address]
    env = {"OMP_NUM_THREADS": str(worker.spec.threads)}
    if worker.spec.ranks > 1 or worker.spec.engine == "trtllm":
        env |= _mpi_env(run_folder)
        own_env["PATH"] = _mpi_path(settings)
    return Command([*_launcher(settings, worker.spec), *argv], python_env(run_folder, env | own_env)), address


def check_launchers(plan: Plan) -> None:
    for model in plan.models:
        if model.spec:
            _launcher(model.settings, model.spec)


def _launcher(settings: Model, spec: EngineSpec) -> list[str]:
    """TensorRT-LLM needs none, but its documentation suggests `mpirun -n 1` where a plain process cannot spawn."""
    processes = launched_processes(spec)
    wanted = processes > 1 or (spec.engine == "trtllm" and settings.mpirun)
    return [_find_mpirun(settings), "-n", str(processes)] if wanted else []


def _mpi_env(run_folder: Path) -> dict[str, str]:
    parent = Path("/dev/shm") if os.access("/dev/shm", os.W_OK) else run_folder
    return _ONE_HOST | dict.fromkeys(_MPI_FOLDER_VARIABLES, str(parent / f"trtllm-router-{secrets.token_hex(8)}"))


def _mpi_path(settings: Model) -> str:
    """An MPI that pip installed beside the worker's interpreter comes first, as that is the one its mpi4py loads."""
    beside = str(Path(settings.python or sys.executable).parent)
    path = (os.environ | settings.env).get("PATH", os.defpath).split(os.pathsep)
    return os.pathsep.join(path if beside in (".", *path) else [beside, *path])


def _find_mpirun(settings: Model) -> str:
    if found := shutil.which(settings.mpirun or "mpirun", path=_mpi_path(settings)):
        # MPICH's launcher for one host opens no port at all.
        forker = Path(found).resolve().with_name("mpiexec.gforker")
        is_mpich = forker.exists() and not forker.with_name("ompi_info").exists()
        return str(forker) if is_mpich and not settings.mpirun else found
    raise SetupError(
        f"a parallel group needs MPI, and {settings.mpirun or 'mpirun'} was not found. Install Open MPI or MPICH "
        "(for example `pip install mpich`), or set `mpirun` to its path"
    )


def check_port(host: str, port: int, setting: str) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise SetupError(f"cannot listen on {host} port {port}: {cause}. Free it, or change {setting}") from error


def _clean_env() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith((*_INHERITED, "TRTLLM_ROUTER_"))}
    return kept | {"PYTHONUNBUFFERED": "1"}


def _fill_template(worker: WorkerPlan) -> tuple[list[str], str]:
    """Other braces, as in a JSON argument, stay as they are."""
    values = {"worker": worker.id, "gpus": ",".join(map(str, worker.gpus))}

    def fill(match: re.Match[str]) -> str:
        if match[1] not in values:
            values[match[1]] = str(_free_port())
        return values[match[1]]

    argv = [re.sub(r"\{(worker|gpus|port|\w+_port)\}", fill, word) for word in worker.command or []]
    return argv, values["port"]


def _free_port() -> int:
    """Counts upwards, so that a port is not given again while its server is still loading."""
    global _next_port
    for _ in _SERVER_PORTS:
        _next_port = _next_port + 1 if _next_port + 1 in _SERVER_PORTS else _SERVER_PORTS[0]
        try:
            check_port("0.0.0.0", _next_port, "")
        except SetupError:
            continue
        return _next_port
    raise SetupError(f"no port from {_SERVER_PORTS[0]} to {_SERVER_PORTS[-1]} is free")
