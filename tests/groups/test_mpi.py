"""Groups under real MPI launchers: a group lives and dies as one."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from router.config.schema import Model
from router.supervisor.launch import _find_mpirun, python_env
from tests.groups.watching import states
from tests.support.files import smol_folder
from tests.support.gpus import gpu_environment, host
from tests.support.mpi import launcher_settings, mpi_launcher, write_launcher
from tests.support.router import alive, serving, sim, wait_for
from tests.support.trtllm import read_records, standin_model

LEFTOVERS = {"SLURM_JOBID": "7", "SLURM_NTASKS": "64", "SLURM_NODELIST": "localhost", "PMI_RANK": "9", "PMI_SIZE": "64"}
LEFTOVERS |= {"OMPI_COMM_WORLD_RANK": "9", "OMPI_COMM_WORLD_SIZE": "64", "PMIX_NAMESPACE": "outer", "PMI_FD": "99"}


def ranks_of(router, name, folder):
    records = read_records(folder)
    ranks = [each for each in psutil.Process(router.worker(name)["pid"]).children(True) if each.pid in records]
    return sorted(ranks, key=lambda rank: records[rank.pid]["rank"])


@pytest.mark.parametrize("launcher", ["openmpi", "mpich", "gforker"])
def test_a_group_is_replaced_whole_when_a_rank_dies_or_hangs(tiny_model, tmp_path, launcher):
    settings = {"tensor_parallel": 2, "stall_s": 3, "prefill_stall_s": 3}
    standin = {"record": tmp_path, "lockstep": 1}
    model = standin_model(tiny_model, "1.2", standin, launcher_settings(launcher, tmp_path), **settings)
    with serving({"m": model}, gpu_environment(host(4)) | LEFTOVERS) as router, ThreadPoolExecutor(4) as threads:
        expected = router.text(max_tokens=40)
        for fault in (signal.SIGKILL, signal.SIGSTOP):
            before, ranks = router.worker("m-0")["pid"], ranks_of(router, "m-0", tmp_path)
            assert len(ranks) == 2 and not any(rank.environ().items() & LEFTOVERS.items() for rank in ranks)
            ranks[1].send_signal(fault)

            def replaced(before=before):
                return router.worker("m-0")["pid"] not in (before, None)

            def keep_asking(replaced=replaced):
                while not replaced():
                    assert router.text(max_tokens=40) == expected

            clients = [threads.submit(keep_asking) for _ in range(4)]
            wait_for(replaced, "a new group")
            assert not any(map(alive, ranks))
            for client in clients:
                client.result()
            router.wait_ready()
        assert [worker["restarts"] for worker in router.workers] == [2, 0]

        ranks = ranks_of(router, "m-0", tmp_path) + ranks_of(router, "m-1", tmp_path)
        ranks[1].suspend()
        router.process.kill()
        wait_for(lambda: not any(map(alive, ranks)), "every rank to end", 30)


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


def test_smollm2_on_three_ranks_gives_the_text_of_one(tmp_path):
    model = {"engine": "torch", "model": str(smol_folder(weights=True)), "gpus": [], "replicas": 1}
    models = {"one": model, "three": model | {"tensor_parallel": 3} | launcher_settings("openmpi", tmp_path)}
    with serving(models, LEFTOVERS) as router:
        for prompt in ("Machine learning is", "The capital of France is"):
            text = router.text(prompt, "three", max_tokens=12)
            assert text == router.text(prompt, "one", max_tokens=12) and len(re.findall(r"\w+", text)) > 3
        assert len(psutil.Process(router.worker("three-0")["pid"]).children()) == 3


def test_mpich_s_default_launcher_is_the_one_that_listens_on_no_port():
    found = {name: _find_mpirun(Model(env=mpi_launcher(name).env)) for name in ("mpich", "openmpi")}
    assert {name: Path(path).name for name, path in found.items()} == {"mpich": "mpiexec.gforker", "openmpi": "mpirun"}


def test_a_model_s_own_python_path_does_not_hide_the_worker(tmp_path):
    path = python_env(tmp_path, {"PYTHONPATH": "/opt/more"})["PYTHONPATH"]
    assert path.split(os.pathsep) == [str(tmp_path / "python"), "/opt/more"]
