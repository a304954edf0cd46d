"""python keeper.py RUN_FOLDER COMMAND...: runs one command, and ends only when every process under it has.

A supervisor that gets SIGKILL cannot clean up, and MPI ranks leave their process group. So each command runs under a
keeper, which adopts orphans and watches its standard input: a byte means stop, and the end means that the supervisor
is gone. It prints the command's pid, passes on the command's output as its standard error, and exits as a shell would.

Two variables are for a command that uses MPI. TRTLLM_ROUTER_MPI_FOLDER names a folder that lasts as long as the
command's processes, and TRTLLM_ROUTER_LOOPBACK=1 keeps their ports on loopback.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress

import psutil

_TERM_TO_KILL_S = 2.0
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def main(run_folder: str, *command: str) -> int:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGTERM, lambda *_: None)  # a signal to everything must not strand the processes under us
    if os.environ.get("TRTLLM_ROUTER_LOOPBACK") == "1":
        _keep_to_loopback()
    with ExitStack() as stack:
        if mpi_folder := os.environ.get("TRTLLM_ROUTER_MPI_FOLDER"):
            os.mkdir(mpi_folder, 0o700)
            stack.callback(shutil.rmtree, mpi_folder, ignore_errors=True)
        return _run(run_folder, command)


def _keep_to_loopback() -> None:
    from router.supervisor.loopback import confine_children  # only our own workers have this package on their path

    # CUDA runs this setuid program when its driver's module is not loaded yet, which it could not under the filter.
    with suppress(OSError):
        subprocess.run(["nvidia-modprobe", "-u", "-c=0"], stdin=subprocess.DEVNULL, capture_output=True)
    try:
        confine_children()
    except OSError as error:
        print(f"warning: MPI may listen on every interface ({error})", file=sys.stderr)


def _run(run_folder: str, command: tuple[str, ...]) -> int:
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, preexec_fn=_prepare_child)
    except OSError as error:
        print(f"error: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    threading.Thread(target=_await_order, args=(psutil.Process(child.pid), run_folder), daemon=True).start()
    with suppress(OSError):
        os.write(1, b"%d\n" % child.pid)
    while (ended := os.wait())[0] != child.pid:
        pass
    _kill_descendants()
    code = os.waitstatus_to_exitcode(ended[1])
    return code if code >= 0 else 128 - code


def _prepare_child() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.setpgid(0, 0)  # when a rank dies, MPICH kills the whole process group of the process that spawned it


def _await_order(child: psutil.Process, run_folder: str) -> None:
    if not os.read(0, 1):
        shutil.rmtree(run_folder, ignore_errors=True)
    with suppress(psutil.Error):
        child.terminate()
        child.resume()
        time.sleep(_TERM_TO_KILL_S)
        child.kill()


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
