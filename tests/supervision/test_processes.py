"""Processes start, come back, and never outlive the supervisor."""

import os
import signal
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.router import COMMAND, alive, serving, sim, wait_for
from tests.support.triton import open_stream


@pytest.fixture(scope="module")
def router(tiny_model):
    with serving({"tiny": sim(tiny_model)}) as router:
        yield router


def test_start_up_ends_with_a_table_and_a_request_that_works(router):
    example = wait_for(lambda: [line for line in router.log.splitlines() if "curl" in line])[0]
    assert all(f"{worker['id']}   ready   {worker['pid']}" in router.log for worker in router.workers)
    assert b"Machine learning is" in subprocess.run(example, shell=True, capture_output=True, check=True).stdout


def test_status_shows_each_worker(router):
    status = router.status()
    assert status["queued"] == 0 and psutil.Process(status["router_pid"]) in router.descendants()
    assert {"id", "model", "state", "pid", "gpus", "in_flight", "adapters", "restarts"} <= set(status["workers"][0])
    assert all(str(worker["pid"]) in router.cli("status").stdout for worker in status["workers"])


def test_the_router_loads_no_engine(router):
    router.text()
    mapped = Path(f"/proc/{router.status()['router_pid']}/maps").read_text()
    assert "grpc" in mapped and not any(name in mapped for name in ("libtorch", "mpi4py", "tensorrt"))


def test_a_dead_worker_is_replaced_after_a_growing_pause(router):
    for restarts in (1, 2, 3):
        os.kill(router.worker("tiny-0")["pid"], signal.SIGKILL)
        assert router.text()
        wait_for(lambda count=restarts: (w := router.worker("tiny-0"))["restarts"] == count and w["state"] == "ready")
    assert "tiny-0 failed, it was killed by SIGKILL; starting again in 0.1 s" in router.log
    assert "starting again in 0.2 s" in router.log


def test_a_dead_router_is_replaced_and_its_work_dropped_but_no_model_reloaded(tiny_model):
    with serving({"tiny": sim(tiny_model, 1, max_batch_size=1, max_seq_len=300_000)}) as router:
        before, expected = router.status(), router.text()
        with open_stream(router.grpc) as stream:
            stream.send("1", text_input="Hi", max_tokens=290_000, stream=True)
            stream.next()
            os.kill(before["router_pid"], signal.SIGKILL)
            wait_for(lambda: not psutil.pid_exists(before["router_pid"]))
        router.wait_ready()
        assert router.text() == expected  # the one place in the batch is free again
        assert router.workers[0]["pid"] == before["workers"][0]["pid"]


def test_nothing_outlives_a_killed_supervisor_and_a_restart_works_at_once(tiny_model, tmp_path):
    # An interpreter that leaves a grandchild in a session of its own, as MPI does.
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\n(setsid sleep 600 &)\nexec {COMMAND[0]} "$@"\n')
    python.chmod(0o755)
    with serving({"tiny": sim(tiny_model, python=str(python))}) as router:
        processes, worker = router.descendants(), psutil.Process(router.workers[0]["pid"])
        run_folder = Path(worker.cmdline()[-1]).parent
        assert [process.name() for process in processes].count("sleep") == 2
        worker.suspend()
        router.process.kill()
        router.process.wait()
        wait_for(lambda: not any(map(alive, processes)), "every process to end", 10)
        assert not run_folder.exists()
        router.start()
        router.wait_ready()


@pytest.mark.parametrize("port", ["http_port", "grpc_port", "metrics_port"])
def test_a_taken_port_is_an_error(router, tiny_model, port):
    with serving({"tiny": sim(tiny_model)}, listen={port: router.listen[port]}, wait=False) as second:
        assert second.process.wait(60) != 0
        assert f"port {router.listen[port]}" in second.log and "Traceback" not in second.log
    assert router.text()


def test_the_grpc_port_cannot_be_shared(router):
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", router.listen["grpc_port"]), reuse_port=True)


def test_eight_workers_start_while_loopback_ports_come_and_go(tiny_model):
    done = threading.Event()

    def churn():
        while not done.wait(0.001):
            with suppress(OSError):
                socket.create_server(("127.0.0.1", 0)).close()

    threading.Thread(target=churn, daemon=True).start()
    try:
        with serving({"tiny": sim(tiny_model, 8)}) as router:
            assert not any(worker["restarts"] for worker in router.workers)
            assert not any(psutil.Process(worker["pid"]).net_connections("inet") for worker in router.workers)
    finally:
        done.set()


def test_when_no_worker_can_start_the_command_says_why_and_ends(tiny_model):
    with serving({"tiny": sim(tiny_model, 1, engine_args={"sped": 2})}, wait=False) as router:
        assert router.process.wait(120) == 1
        assert "sped" in router.log.splitlines()[-1] and router.log.count("is starting") == 3


def test_a_setting_that_the_router_refuses_starts_no_worker(tiny_model):
    with serving({"tiny": sim(tiny_model, adapters={"pinned": ["absent"]})}, wait=False) as router:
        assert router.process.wait(60) == 1
        assert "no adapter 'absent'" in router.log and "is starting" not in router.log


def test_several_models_share_the_endpoint_and_each_has_its_readiness(tiny_model):
    models = {"a": sim(tiny_model, 1, aliases=["ensemble"]), "b": sim(tiny_model, 1, engine_args={"sped": 2})}
    with serving(models, wait=False) as router:
        wait_for(lambda: "Try it" in router.log)
        assert router.generate().worker == "a-0" and router.generate(model="tensorrt_llm").status == 404
        assert [router.get(f"/v2/{path}/ready").status for path in ("models/a", "models/b", "health")] == [
            200,
            400,
            503,
        ]
        assert router.generate(model="b").status == 503
        assert router.worker("b-0")["state"] == "failed" and "sped" in router.worker("b-0")["error"]


def test_a_start_that_the_system_refuses_is_tried_again(router):
    run_folder = Path(psutil.Process(pid := router.worker("tiny-1")["pid"]).cmdline()[-1]).parent
    away = run_folder.rename(run_folder.with_suffix(".away"))
    try:
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: "could not be started" in (router.worker("tiny-1")["error"] or ""))
    finally:
        away.rename(run_folder)
    router.wait_ready()


def test_the_run_folder_is_locked_against_cleaners_of_old_files(router):
    run_folder = Path(psutil.Process(router.workers[0]["pid"]).cmdline()[-1]).parent
    assert subprocess.run(["flock", "--nonblock", run_folder, "true"]).returncode == 1


def test_a_temporary_folder_too_long_for_a_socket_is_an_error(tiny_model, tmp_path):
    (long := tmp_path / ("x" * 100)).mkdir()
    with serving({"tiny": sim(tiny_model)}, env={"TMPDIR": str(long)}, wait=False) as router:
        assert router.process.wait(60) == 1
        assert "set TMPDIR" in router.log and "Traceback" not in router.log
