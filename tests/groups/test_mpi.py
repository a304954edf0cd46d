"""Groups that a real MPI launcher starts: a group lives and dies as one."""

import os
import re
from pathlib import Path

import psutil
import pytest

from router.config.schema import Model
from router.supervisor.launch import _find_mpirun, python_env
from tests.groups.watching import LEFTOVERS, answering, states
from tests.support.files import smol_folder
from tests.support.gpus import gpu_environment, host
from tests.support.mpi import LOOPBACK, listening, mpi_env, private_launcher, write_launcher
from tests.support.router import alive, serving, sim, wait_for
from tests.support.trtllm import standin_model


@pytest.mark.parametrize(
    ("mpi", "program"),
    [("openmpi4", "mpirun"), ("openmpi", "mpirun"), ("mpich", "mpirun"), ("mpich", "mpiexec.gforker")],
)
def test_a_group_keeps_to_loopback_and_is_replaced_whole_when_a_rank_dies(tiny_model, mpi, program):
    model = sim(tiny_model, tensor_parallel=2, mpirun=private_launcher(mpi, program))
    with serving({"m": model}, LEFTOVERS) as router:
        launcher = psutil.Process(router.worker("m-0")["pid"])
        ranks = [each for each in launcher.children(True) if "router.worker" in each.cmdline()]
        assert len(ranks) == 2 and not any(rank.environ().items() & LEFTOVERS.items() for rank in ranks)
        assert listening(launcher.pid) <= LOOPBACK
        with answering(router):
            ranks[1].kill()
            wait_for(lambda: router.worker("m-0")["pid"] not in (launcher.pid, None), "a new group")
        assert not any(map(alive, ranks))


def test_a_launcher_that_exits_or_hangs_fails_its_group_alone(tiny_model, tmp_path):
    exits = write_launcher(tmp_path, "exits", "echo 'not enough slots available'; exit 7")
    hangs = write_launcher(tmp_path, "hangs", f"sleep 600 & echo $! >> {tmp_path}/pids; wait")
    group = {"tensor_parallel": 2, "replicas": 1}
    models = {
        "exits": standin_model(tiny_model, mpirun=exits, **group),
        "hangs": standin_model(tiny_model, mpirun=hangs, start_timeout_s=0.5, **group),
        "sound": sim(tiny_model, 1),
    }
    with serving(models, gpu_environment(host()), wait=False) as router:
        wait_for(lambda: states(router) == {"exits-0": "failed", "hangs-0": "failed", "sound-0": "ready"})
        assert router.worker("exits-0")["error"] == "it exited with status 7: not enough slots available"
        assert "start_timeout_s" in router.worker("hangs-0")["error"]
        pids = list(map(int, (tmp_path / "pids").read_text().split()))
        assert pids and not any(map(psutil.pid_exists, pids))
        assert router.text(model="sound") and router.generate(model="exits").status == 503


def test_smollm2_on_three_ranks_gives_the_text_of_one():
    model = {"engine": "torch", "model": str(smol_folder(weights=True)), "gpus": [], "replicas": 1}
    models = {"one": model, "three": model | {"tensor_parallel": 3} | {"mpirun": private_launcher("openmpi")}}
    with serving(models, LEFTOVERS) as router:
        for prompt in ("Machine learning is", "The capital of France is"):
            text = router.text(prompt, "three", max_tokens=12)
            assert text == router.text(prompt, "one", max_tokens=12) and len(re.findall(r"\w+", text)) > 3
        assert len(psutil.Process(router.worker("three-0")["pid"]).children()) == 3


def test_mpich_s_default_launcher_is_the_one_that_listens_on_no_port():
    found = {name: _find_mpirun(Model(python="python", env=mpi_env(name))) for name in ("mpich", "openmpi")}
    assert {name: Path(path).name for name, path in found.items()} == {"mpich": "mpiexec.gforker", "openmpi": "mpirun"}


def test_a_model_s_own_python_path_does_not_hide_the_worker(tmp_path):
    path = python_env(tmp_path, {"PYTHONPATH": "/opt/more"})["PYTHONPATH"]
    assert path.split(os.pathsep) == [str(tmp_path / "python"), "/opt/more"]
