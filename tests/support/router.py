"""A real `trtllm-router serve`, and plain ways to call it."""

import fcntl
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

COMMAND = [sys.executable, "-m", "router"]
FAST = {"step_s": 0.001, "disk_load_s": 0.002}  # a sim engine's arguments
LENDING = {"first_token_s": 600, "output_token_s": 10, "pause_s": 60}  # targets that every answer is far ahead of

_port_locks = []


def free_port():
    """Below the ephemeral range, and locked against other test processes for as long as this one runs."""
    locks = Path(tempfile.gettempdir(), f"trtllm-router-test-ports-{os.getuid()}")
    locks.mkdir(exist_ok=True)
    while True:
        port = random.SystemRandom().randrange(24_000, 32_000)
        lock = os.open(locks / str(port), os.O_CREAT | os.O_RDWR)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            os.close(lock)
            continue
        _port_locks.append(lock)
        return port


def wait_for(condition, what="the condition", timeout_s=90):
    """Returns its first true value."""
    give_up = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < give_up, f"waited {timeout_s} s for {what}"
        time.sleep(0.02)
    return value


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def sim(folder, replicas=2, **settings):
    return {"engine": "sim", "model": str(folder), "replicas": replicas, "engine_args": FAST} | settings


@dataclass
class Response:
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def worker(self):
        return self.headers["x-router-worker"]

    @property
    def events(self):
        lines = self.body.decode().split("\n\n")
        return [json.loads(line[6:]) for line in lines if line.startswith("data: ") and line != "data: [DONE]"]


def http(url, body=None, headers=None, method=None, context=None):
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"content-type": "application/json"} | (headers or {}), method=method)
    try:
        response = urllib.request.urlopen(request, timeout=240, context=context)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return Response(response.status, response.headers, response.read())


class Router:
    def __init__(self, folder, config, env=None, arguments=None):
        """`arguments` stand in place of --config."""
        self.folder = Path(folder)
        self.listen = {name: free_port() for name in ("http_port", "grpc_port", "metrics_port")}
        self.url = f"http://127.0.0.1:{self.listen['http_port']}"
        self.metrics_url = f"http://127.0.0.1:{self.listen['metrics_port']}"
        self.grpc = f"127.0.0.1:{self.listen['grpc_port']}"
        self.env = os.environ | {"XDG_STATE_HOME": str(self.folder / "state"), "COLUMNS": "160"} | (env or {})
        self._arguments = ["--config", self.folder / "router.yaml"]
        if arguments:
            self._arguments = [
                *arguments,
                *(f"--{name.replace('_', '-')}={port}" for name, port in self.listen.items()),
            ]
        else:
            self.write_config(config)

    def write_config(self, config):
        listen = self.listen | config.get("listen", {})
        (self.folder / "router.yaml").write_text(yaml.safe_dump(config | {"listen": listen}, sort_keys=False))

    def start(self):
        with (self.folder / "log").open("w") as log:
            command = [*COMMAND, "serve", *map(str, self._arguments)]
            self.process = subprocess.Popen(command, env=self.env, stdout=log, stderr=log)

    def stop(self):
        processes = self.descendants() if self.process.poll() is None else []
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
        wait_for(lambda: not any(map(alive, processes)), "every process to end")

    def wait_ready(self):
        """Until every worker is."""

        def ready():
            assert self.process.poll() is None, self.log
            with suppress(OSError):
                return all(worker["state"] == "ready" for worker in self.workers) and self.status()["ready"]

        wait_for(ready, "the workers to be ready", 240)

    def wait_idle(self):
        wait_for(lambda: not self.status()["queued"] and not any(w["in_flight"] for w in self.workers), "no load")

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def workers(self):
        return self.status()["workers"]

    def worker(self, name):
        return next(worker for worker in self.workers if worker["id"] == name)

    def status(self):
        return http(f"{self.metrics_url}/admin/status").json

    def why(self, request_id):
        """The records of the requests that have this id."""
        return http(f"{self.metrics_url}/admin/requests/{request_id}").json.get("requests", [])

    def pauses(self):
        lines = http(f"{self.metrics_url}/metrics").body.decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("router_pauses_total"))

    def refusals(self):
        lines = http(f"{self.metrics_url}/metrics").body.decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("router_refusals_total"))

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def cli(self, *arguments, check=True):
        command = [*COMMAND, *map(str, arguments), "--metrics-port", str(self.listen["metrics_port"])]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=240)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def get(self, path, headers=None):
        return http(self.url + path, headers=headers)

    def post(self, path, body, headers=None):
        return http(self.url + path, body, headers)

    def generate(self, prompt="Machine learning is", model="ensemble", headers=None, route="generate", **inputs):
        return self.post(f"/v2/models/{model}/{route}", {"text_input": prompt, "max_tokens": 8} | inputs, headers)

    def text(self, *arguments, **inputs):
        """An answer without its prompt."""
        response = self.generate(*arguments, exclude_input_in_output=True, **inputs)
        assert response.status == 200, response.body
        return response.json["text_output"]


@contextmanager
def serving(models=None, env=None, arguments=None, wait=True, echo_log=True, **settings):
    """`models` and `settings` are the config's. Whatever happens, no process is left."""
    with tempfile.TemporaryDirectory(prefix="router-test-") as folder:
        router = Router(folder, {"models": models, **settings}, env, arguments)
        router.start()
        try:
            if wait:
                router.wait_ready()
            yield router
            assert "a background task failed" not in router.log and "Exception in callback" not in router.log
        finally:
            if echo_log:  # pytest shows it if the test fails
                print(router.log[-6000:])
            router.stop()
