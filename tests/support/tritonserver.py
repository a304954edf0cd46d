"""Real Triton servers, from the nvidia-pytriton wheel, with the Python models in triton_model.py."""

import os
import platform
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import pytest

from tests.support.peers import python_environment
from tests.support.router import alive, free_port, http, wait_for

PYTHON = "3.12"  # the latest that the wheel has a Python backend for


@cache
def triton_packages():
    """The site-packages folder that holds the server and its libraries."""
    libc, version = platform.libc_ver()
    if libc != "glibc" or tuple(map(int, version.split("."))) < (2, 35):
        pytest.skip(f"nvidia-pytriton 0.7.0 needs glibc 2.35, not {libc} {version}")
    home = python_environment("pytriton", PYTHON, "nvidia-pytriton==0.7.0", "tokenizers<1")
    packages = home / f"lib/python{PYTHON}/site-packages"
    server = packages / "pytriton/tritonserver"
    stub = server / f"python_backend_stubs/{PYTHON}/triton_python_backend_stub"
    with suppress(FileExistsError):
        os.link(stub, server / "backends/python" / stub.name)
    return packages


def declare(kind, optional=False, **tensors):
    flag = " optional: true" if optional else ""
    return "".join(f'{kind} {{ name: "{n}" data_type: TYPE_{t} dims: {d}{flag} }}\n' for n, (t, d) in tensors.items())


MODELS = {
    "ensemble": "max_batch_size: 8 model_transaction_policy { decoupled: true }\n"
    + declare("input", text_input=("STRING", [1]), max_tokens=("INT32", [1]))
    + declare("input", True, stream=("BOOL", [1]), stop=("BOOL", [1]), exclude_input_in_output=("BOOL", [1]))
    + declare("input", True, lora_task_id=("UINT64", [1]))
    + declare("input", True, lora_weights=("FP16", [-1, -1]), lora_config=("INT32", [-1, 3]))
    + declare("output", text_output=("STRING", [-1])),
    "echo": declare("input", data=("UINT8", [-1])) + declare("output", data_out=("UINT8", [-1]), seen=("STRING", [1])),
    "total": "max_batch_size: 1 sequence_batching { max_sequence_idle_microseconds: 60000000 oldest { "
    + "max_candidate_sequences: 64 } }\n"
    + declare("input", value=("INT32", [1]))
    + declare("output", values=("INT32", [-1])),
}


class Triton:
    """It listens on loopback only. `token_s` is the time between the tokens of `ensemble`."""

    def __init__(self, folder, models=tuple(MODELS), token_s=0.005, lora_slots=2, flags=()):
        self.folder, packages = Path(folder), triton_packages()
        for name in models:
            self.add_model(name, MODELS[name], "triton_model.py")
        self._home = packages / "pytriton/tritonserver"
        self._shm_prefix = f"trtllm_router_test_{uuid.uuid4().hex[:12]}_"
        self._ports = free_port(), free_port()
        self.grpc, self.url = f"127.0.0.1:{self._ports[0]}", f"http://127.0.0.1:{self._ports[1]}"
        self.process, self._flags = None, flags
        self.env = {
            "PATH": f"{packages.parents[2] / 'bin'}{os.pathsep}{os.environ['PATH']}",  # how the backend finds Python
            "LD_LIBRARY_PATH": f"{packages.parents[1]}:{packages / 'nvidia_pytriton.libs'}",
            "OPENBLAS_NUM_THREADS": "1",
            "MODEL_TOKEN_S": str(token_s),
            "MODEL_LORA_SLOTS": str(lora_slots),
            "MODEL_FOLDER": str(self.folder),
        }

    def add_model(self, name, config, program):
        """Returns the folder of its one version."""
        version = self.folder / "models" / name / "1"
        version.mkdir(parents=True)
        if "ensemble_scheduling" not in config:
            config = f'backend: "python"\ninstance_group {{ kind: KIND_CPU }}\n{config}'
            shutil.copyfile(Path(__file__).with_name(program), version / "model.py")
        (version.parent / "config.pbtxt").write_text(config)
        return version

    def command(self, grpc_port, http_port):
        return [
            str(self._home / "bin/tritonserver"),
            f"--model-repository={self.folder / 'models'}",
            f"--backend-directory={self._home / 'backends'}",
            f"--backend-config=python,shm-region-prefix-name={self._shm_prefix}{grpc_port}_",
            *("--grpc-address=127.0.0.1", f"--grpc-port={grpc_port}", "--grpc-header-forward-pattern=^(x-|auth).*"),
            *("--http-address=127.0.0.1", f"--http-port={http_port}", "--http-header-forward-pattern=^(x-|auth).*"),
            *("--allow-metrics=false", "--exit-timeout-secs=20", *self._flags),
        ]

    def start(self):
        with (self.folder / "log").open("w") as log:
            command, env = self.command(*self._ports), os.environ | self.env
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)

    def wait_ready(self):
        def ready():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            with suppress(OSError):
                return http(f"{self.url}/v2/health/ready").status == 200

        wait_for(ready, "Triton to be ready")

    def stubs(self):
        """The processes that run its models."""
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def kill(self):
        """The models' processes and their shared memory would outlive the server."""
        if self.process:
            stubs = self.stubs() if self.process.poll() is None else []
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            wait_for(lambda: not any(map(alive, stubs)), "the models' processes to end")
            self.process = None
        for file in Path("/dev/shm").glob(f"{self._shm_prefix}*"):
            file.unlink(missing_ok=True)

    def restart(self):
        self.kill()
        self.start()
        self.wait_ready()

    def events(self):
        """What `ensemble` has noted, such as `cancelled PROMPT` and `weights ID`."""
        file = self.folder / "events"
        return file.read_text().splitlines() if file.exists() else []


@contextmanager
def triton_servers(count=2, start=True, kind=Triton, **settings):
    with tempfile.TemporaryDirectory(prefix="triton-test-") as folder:
        servers = [kind(Path(folder, str(index)), **settings) for index in range(count)]
        try:
            for server in servers if start else ():
                server.start()
            for server in servers if start else ():
                server.wait_ready()
            yield servers
        finally:
            for server in servers:
                server.kill()


def existing(servers, **settings):
    """A model's section of the config."""
    return {"engine": "triton", "urls": [server.grpc for server in servers]} | settings
