"""Which addresses a process gets under a keeper that holds it to loopback."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from router.supervisor import keeper, loopback
from tests.support.mpi import private_python

BINDS = """
import socket
for host, port in [("0.0.0.0", 0), ("::", 0), ("0.0.0.0", 5557), ("127.0.0.3", 0)]:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as server:
        server.bind((host, port))
        print(server.getsockname()[0])
"""


@pytest.mark.parametrize(("switch", "wildcards"), [("1", "127.0.0.1 ::1"), ("0", "0.0.0.0 ::")])
def test_only_a_wildcard_with_any_port_moves_and_no_privilege_is_needed(tmp_path, switch, wildcards):
    env = os.environ | {"TRTLLM_ROUTER_LOOPBACK": switch, "PYTHONPATH": str(Path(keeper.__file__).parents[2])}
    command = [private_python(root=False), keeper.__file__, tmp_path, sys.executable, "-c", BINDS]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.read().split() == [*wildcards.split(), "0.0.0.0", "127.0.0.3"]


def test_an_old_kernel_gets_a_warning(monkeypatch, capsys):
    monkeypatch.setattr(platform, "release", lambda: "5.4.0-200-generic")
    monkeypatch.setattr(loopback, "_install_filter", pytest.fail)
    keeper._keep_to_loopback()
    assert "may listen on every interface (it takes Linux 5.5" in capsys.readouterr().err
