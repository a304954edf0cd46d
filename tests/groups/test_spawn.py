"""The trtllm engine on the stand-in, whose ranks are spawned by real MPI as upstream's are."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.groups.watching import LEFTOVERS, answering, states
from tests.support.files import write_tiny_model
from tests.support.gpus import gpu_environment, host
from tests.support.mpi import LOOPBACK, MPIS, listening, mpi_env, private_launcher, private_python
from tests.support.router import alive, serving, wait_for
from tests.support.trtllm import read_records, standin_env, standin_model, write_engine

# The rank is killed as soon as the watchdog has seen it, and the constructor never returns.
KILLED_WHILE_LOADING = """
import subprocess, sys, threading
from router.worker.engines.trtllm import watchdog

find = watchdog._find_ranks
watchdog._find_ranks = lambda: [rank.kill() or rank for rank in find()]
with watchdog.watching_ranks(1):
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", "mpi4py.futures.server"])
    threading.Event().wait()
"""


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """With heads that three ranks can divide."""
    return write_tiny_model(tmp_path_factory.mktemp("odd-model"))


def processes_of(router, worker):
    top = psutil.Process(router.worker(worker)["pid"])
    return [top, *top.children(recursive=True)]


def ranks_of(router, worker, folder):
    records = read_records(folder)
    ranks = [each for each in processes_of(router, worker) if each.pid in records]
    return sorted(ranks, key=lambda rank: records[rank.pid]["rank"])


def files_of(processes):
    """Those that they have mapped from the places for shared memory and sessions."""
    paths = {Path(each.path) for process in processes for each in process.memory_maps()}
    return {path for path in paths if re.match(r"/dev/shm/|/tmp/(ompi|prte|pmix)", str(path)) and path.exists()}


def without_ssh(path, folder):
    """As in a slim container."""
    folder.mkdir(exist_ok=True)
    parts = [Path(part) for part in path.split(os.pathsep) if os.path.isdir(part)]
    with_ssh = [part for part in parts if (part / "ssh").exists() or (part / "rsh").exists()]
    for program in (program for part in with_ssh for program in part.iterdir()):
        if program.name not in ("ssh", "rsh") and not (folder / program.name).is_symlink():
            (folder / program.name).symlink_to(program)
    return os.pathsep.join(str(folder if part in with_ssh else part) for part in parts)


@pytest.mark.parametrize("mpi", MPIS)
def test_one_rank_and_three_answer_as_root_and_as_a_user_on_loopback_and_leave_nothing(tiny_model, tmp_path, mpi):
    models = {
        f"{user}{ranks}": standin_model(
            tiny_model, "1.2", {"record": tmp_path}, mpi, python=private_python(user == "root"), tensor_parallel=ranks
        )
        | {"replicas": 1}
        for user in ("root", "user")
        for ranks in (1, 3)
    }
    for model in models.values():
        model["env"]["PATH"] = without_ssh(model["env"]["PATH"], tmp_path / "bin")
    with serving(models, gpu_environment(host()) | LEFTOVERS) as router:
        assert len({router.text(model=name) for name in models}) == 1
        for name, model in models.items():
            ranks = ranks_of(router, f"{name}-0", tmp_path)
            assert len(ranks) == model["tensor_parallel"] and ranks[0].pid != router.worker(f"{name}-0")["pid"]
            assert not any(rank.environ().items() & LEFTOVERS.items() for rank in ranks)
            assert {"127.0.0.1"} <= listening(ranks[0].pid) <= LOOPBACK
        assert router.log.count("Loading the weights of rank 2") == 2
        processes = [process for name in models for process in processes_of(router, f"{name}-0")]
        files = files_of(processes)
        folders = {Path(process.environ()["TRTLLM_ROUTER_MPI_FOLDER"]) for process in processes}
        ranks[1].suspend()
        router.process.kill()
        wait_for(lambda: not any(map(alive, processes)), "every process to end", 30)
        # MPICH has no setting for where its shared memory goes.
        wait_for(
            lambda: not any(path.exists() for path in files | folders if "mpich" not in path.name),
            "MPI's files to go",
            30,
        )


@pytest.mark.parametrize(
    ("mpi", "ranks", "launched"), [("openmpi4", 1, False), ("openmpi", 3, True), ("mpich", 3, False)]
)
def test_a_worker_is_replaced_whole_when_it_or_a_rank_is_killed(tiny_model, tmp_path, mpi, ranks, launched):
    settings = {"mpirun": private_launcher(mpi)} if launched else {}
    settings |= {"tensor_parallel": ranks, "stall_s": 3600, "prefill_stall_s": 3600}
    model = standin_model(tiny_model, "1.2", {"record": tmp_path}, mpi, **settings)
    with serving({"m": model}, gpu_environment(host(2 * ranks))) as router:

        def kill(victim):
            processes = processes_of(router, "m-0")
            folder = Path(victim.environ()["TRTLLM_ROUTER_MPI_FOLDER"])
            victim.kill()
            wait_for(lambda: router.worker("m-0")["pid"] not in (processes[0].pid, None), "a new worker")
            assert not any(map(alive, processes)) and not folder.exists()
            router.wait_ready()

        kill(ranks_of(router, "m-0", tmp_path)[-1])
        if mpi == "openmpi4":  # the others may end the worker before it notices
            assert re.search(r"m-0 failed.*a rank of TensorRT-LLM has ended", router.log)
        with answering(router):
            kill(ranks_of(router, "m-0", tmp_path)[0])
            kill(next(each for each in processes_of(router, "m-0") if each.cmdline()[1:3] == ["-m", "router.worker"]))
        assert [worker["restarts"] for worker in router.workers] == [3, 0]


def test_a_rank_that_hangs_stalls_its_whole_worker(tiny_model, tmp_path):
    model = standin_model(tiny_model, "1.3", {"record": tmp_path}, tensor_parallel=3, stall_s=3, prefill_stall_s=3)
    with serving({"m": model}, gpu_environment(host(6))) as router, answering(router):
        ranks = ranks_of(router, "m-0", tmp_path)
        ranks[2].send_signal(signal.SIGSTOP)
        wait_for(lambda: not any(map(alive, ranks)), "every rank to end")


def test_ranks_that_cannot_load_give_their_reason(tiny_model):
    model = standin_model(tiny_model, standin={"free_tokens": 1}, tensor_parallel=3)
    with serving({"m": model}, gpu_environment(host(3)), wait=False) as router:
        error = wait_for(lambda: states(router) and router.worker("m-0")["error"])
        assert "Executor worker returned error: MemoryError('no room for the KV cache')" in error


def test_a_rank_s_error_at_start_switches_off_its_cause(tiny_model):
    model = standin_model(tiny_model, standin={"guides_fail": 1}, tensor_parallel=3)
    with serving({"m": model}, gpu_environment(host(3))) as router:
        assert router.text() and "vocab_size_padded" in router.log and router.worker("m-0")["restarts"] == 0


def test_a_rank_that_is_killed_while_it_loads_ends_the_worker():
    done = subprocess.run([sys.executable, "-c", KILLED_WHILE_LOADING], capture_output=True, text=True)
    assert done.returncode == 1 and "a rank of TensorRT-LLM has ended" in done.stderr


def test_a_built_engine_s_ranks_are_spawned_too(tiny_model, tmp_path):
    engine = write_engine(tmp_path / "engine", tiny_model, 3)
    model = standin_model(engine, standin={"record": tmp_path}, mpi="openmpi", tokenizer=str(tiny_model))
    with serving({"m": model}, gpu_environment(host(3))) as router:
        assert router.text() and len(ranks_of(router, "m-0", tmp_path)) == 3


@pytest.mark.parametrize("flavour", ["1.2", "1.3"])
def test_speculation_is_passed_in_each_version_s_form_and_usage_is_reported_only_on_request(
    tiny_model, tmp_path, flavour
):
    models = {}
    for name, env in {"plain": {}, "asked": {"TRTLLM_NO_USAGE_STATS": "0"}}.items():
        (tmp_path / name).mkdir()
        args = {"speculative_config": {"decoding_type": "NGram", "max_draft_len": 3}}
        models[name] = standin_model(tiny_model, flavour, {"record": tmp_path / name}, replicas=1, engine_args=args)
        models[name]["env"] |= env | {"DO_NOT_TRACK": "", "TELEMETRY_DISABLED": ""}
    with serving(models, gpu_environment(host(2))):
        (record,) = read_records(tmp_path / "plain").values()
    assert record["args"]["speculative_config"]["max_draft_len"] == 3
    assert [path.parent.name for path in tmp_path.glob("*/usage")] == ["asked"] * (flavour == "1.3")


def test_the_stand_in_refuses_to_pickle_a_session_as_1_2_does(tiny_model):
    program = (
        "from tensorrt_llm import LLM; from tensorrt_llm.llmapi.mpi_session import MpiPoolSession\n"
        f"LLM({str(tiny_model)!r}, _mpi_session=MpiPoolSession(1))"
    )
    env = os.environ | standin_env(spawn=True) | mpi_env("mpich")
    done = subprocess.run([private_python(), "-c", program], env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "Executor worker died during initialization" in done.stderr
