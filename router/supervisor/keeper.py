"""python keeper.py RUN_FOLDER COMMAND...: runs one command, and ends only when every process under it has.

A supervisor that gets SIGKILL cannot clean up, and MPI ranks leave their process group. So each command runs under a
keeper, which adopts orphans and watches its standard input: a byte means stop, and the end means that the supervisor
is gone. It prints the command's pid, passes on the command's output as its standard error, and exits as a shell would.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

_TERM_TO_KILL_S = 2.0
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def main(run_folder: str, *command: str) -> int:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGTERM, lambda *_: None)  # a signal to everything must not strand the processes under us
    try:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=2, preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        )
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
