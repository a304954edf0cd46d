"""Real MPI launchers, installed from PyPI into .peers/ on first use, so that tests need no root."""

import fcntl
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

PEERS = Path(__file__).parents[2] / ".peers"

# Each launcher's package and program. Both mpiruns listen on every interface while they run, whatever their options
# say. gforker, MPICH's launcher for a single host, listens on none.
LAUNCHERS = {"openmpi": ("openmpi", "mpirun"), "mpich": ("mpich", "mpirun"), "gforker": ("mpich", "mpiexec.gforker")}
_OPEN_MPI_ENV = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


@dataclass
class Launcher:
    path: Path
    env: dict[str, str]  # to add to os.environ; its PATH finds this launcher's package first

    def command(self, ranks):
        return [str(self.path), "-n", str(ranks)]


def mpi_launcher(name):
    package, program = LAUNCHERS[name]
    prefix = PEERS / package
    PEERS.mkdir(exist_ok=True)
    with open(PEERS / f"{package}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tests may run in parallel
        if not (prefix / "installed").exists():
            # `--target` would leave out the package's lib folder.
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--ignore-installed", "--prefix", prefix, package]
            subprocess.run(pip, check=True)
            (prefix / "installed").touch()
    env = {"PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    return Launcher(prefix / "bin" / program, env | (_OPEN_MPI_ENV if package == "openmpi" else {}))


def launcher_settings(name, folder):
    """A model's `mpirun` and `env`. A real mpirun gets a network of its own; workers are reached by Unix socket."""
    launcher = mpi_launcher(name)
    library = "libmpi.so.40" if name == "openmpi" else "libmpi.so.12"
    env = {"PATH": launcher.env["PATH"], "MPI4PY_LIBMPI": str(launcher.path.parents[1] / "lib" / library)}
    if name == "gforker":
        return {"mpirun": str(launcher.path), "env": env | {"UCX_TLS": "self,sm"}}
    private = f"""unshare {"-rn" if os.getuid() else "-n"} sh -c 'ip link set lo up && exec "$@"' sh"""
    if (trial := subprocess.run(f"{private} true", shell=True, capture_output=True, text=True)).returncode:
        pytest.skip(f"mpirun listens on every interface, and there is no private network for it: {trial.stderr}")
    script = write_launcher(folder, name, f'exec {private} {shlex.quote(str(launcher.path))} "$@"')
    return {"mpirun": script, "env": env}


def write_launcher(folder, name, body):
    path = Path(folder, name)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)
