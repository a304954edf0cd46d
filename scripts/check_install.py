#!/usr/bin/env python3
"""Installs the project as a user would, in fresh environments outside the checkout. It takes several minutes."""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PORTS = ("http-port", "grpc-port", "metrics-port")
TESTS = ("tests/kserve", "tests/supervision", "tests/config", "tests/openai_api")
TEST_TOOLS = ("hypothesis", "pytest", "pytest-asyncio", "pytest-timeout", "openai", "regex", "tritonclient[http]")

# What TensorRT-LLM 1.2.1 requires that is, or limits, a dependency of ours. protobuf is held at its lowest,
# as the Dockerfile does not raise it.
TRTLLM_PINS = """
aiohttp>=3.13.3
click
datasets==3.1.0
etcd-sdk-python==0.0.7
matplotlib
mistral-common==1.8.6
numpy<2
nvidia-ml-py>=13
onnx>=1.18.0,<1.20.0
prometheus-client
protobuf==6.33.5
psutil
transformers==4.57.3
urllib3>=2.6.3
"""


TRITON_CLIENT = """
import sys, numpy, tritonclient.grpc as triton

inputs = [triton.InferInput("text_input", [1, 1], "BYTES"), triton.InferInput("max_tokens", [1, 1], "INT32")]
inputs[0].set_data_from_numpy(numpy.array([["Machine learning is"]], dtype=object))
inputs[1].set_data_from_numpy(numpy.array([[8]], dtype="int32"))
print(triton.InferenceServerClient(sys.argv[1]).infer("ensemble", inputs).as_numpy("text_output").item().decode())
"""


def run(*command, **options):
    return subprocess.run([str(word) for word in command], check=True, **options)


def output(*command, **options):
    return run(*command, stdout=subprocess.PIPE, text=True, **options).stdout.strip()


def private(tools, program):
    """A script that gives the program a network of its own, as MPI opens ports. Workers are reached by Unix socket."""
    script, unshare = tools / f"private-{program}", "unshare -rn" if os.getuid() else "unshare -n"
    script.write_text(
        f"""#!/bin/sh\nexec {unshare} sh -c 'ip link set lo up && exec "$@"' sh {tools / program} "$@"\n"""
    )
    script.chmod(0o755)
    return str(script)


def environment(folder):
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


def install(tools, *arguments):
    run(tools / "pip", "install", "--quiet", "--no-compile", *arguments)


def fetch(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"content-type": "application/json"})
    with urllib.request.urlopen(request, timeout=120) as response:
        return response.read()


@contextmanager
def serving(tools, *arguments, env=None):
    """Yields the URLs of its HTTP, gRPC and metrics ports, once every worker is ready."""
    with ExitStack() as held:
        ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in PORTS]
    http, grpc, metrics = (f"http://127.0.0.1:{port}" for port in ports)
    options = [f"--{name}={port}" for name, port in zip(PORTS, ports, strict=True)]
    command = [tools / "trtllm-router", "serve", *arguments, *options]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | (env or {}))
    try:
        give_up, states = time.monotonic() + 600, set()
        while states != {"ready"}:
            assert process.poll() is None and time.monotonic() < give_up, "the router did not get ready"
            time.sleep(0.5)
            with suppress(OSError):
                states = {worker["state"] for worker in json.loads(fetch(f"{metrics}/admin/status"))["workers"]}
        yield http, grpc, metrics
    finally:
        process.terminate()
        status = process.wait()
    assert status == 0, f"the router stopped with status {status}"


def complete(url):
    body = {"model": "smol", "prompt": "The capital of France is", "max_tokens": 8, "temperature": 0}
    return json.loads(fetch(f"{url}/v1/completions", body))["choices"][0]["text"]


def check_install(name, url):
    tools = environment(Path(name).resolve())
    install(tools, f"trtllm-router @ {url}")
    assert not list(tools.parent.glob("lib/*/site-packages/torch")), "the base install brought torch"
    with serving(tools, MODEL, "--name=smol", "--engine=sim", "--replicas=1") as (server, _, dashboard):
        for file in (CHECKOUT / "router/observe/static").iterdir():
            assert fetch(dashboard + ("/" if file.name == "index.html" else f"/static/{file.name}"))
        Path("front.yaml").write_text(json.dumps({"models": {"front": {"engine": "openai", "urls": [server]}}}))
        with serving(tools, "--config=front.yaml") as (front, _, _):
            assert complete(front) == complete(server) != ""
    install(tools, "--constraint", CHECKOUT / "scripts/constraints.txt", f"trtllm-router[torch] @ {url}")
    with serving(tools, MODEL, "--name=smol", "--engine=torch", "--replicas=2") as (server, _, _):
        assert "Paris" in (text := complete(server)), text
    group = {"engine": "torch", "model": MODEL, "gpus": [], "replicas": 1, "tensor_parallel": 3}
    launcher = private(tools, "mpiexec.gforker")  # the extra brings it
    Path("group.yaml").write_text(json.dumps({"models": {"smol": group | {"mpirun": launcher}}}))
    with serving(tools, "--config=group.yaml") as (server, _, _):
        assert complete(server) == text


def check_ranks(url):
    """The trtllm engine, with the stand-ins for TensorRT-LLM and NVML, and each real MPI in turn."""
    tools = environment(Path("ranks").resolve())
    install(tools, f"trtllm-router @ {url}", "mpi4py", "regex")
    python = private(tools, "python")
    standins = Path("source/tests/standins").resolve()
    gpus = "import json; from tests.support.gpus import host; print(json.dumps(host(3)))"
    env = {
        "NVML_STANDIN": output(tools / "python", "-c", gpus, cwd="source"),
        "PYTHONPATH": f"{standins}:{standins}/nvml",
    }
    texts = set()
    for package in [None] * bool(shutil.which("ompi_info")) + ["openmpi", "mpich"]:
        if package:  # mpi4py then prefers it to the system's
            install(tools, package)
        for ranks in (1, 3):
            model = {"engine": "trtllm", "model": MODEL, "python": python, "tensor_parallel": ranks, "replicas": 1}
            Path("ranks.yaml").write_text(json.dumps({"models": {"smol": model}}))
            with tempfile.TemporaryDirectory() as records:
                with serving(tools, "--config=ranks.yaml", env=env | {"TRTLLM_STANDIN_RECORD": records}) as (
                    _,
                    grpc,
                    _,
                ):
                    texts.add(text := output(tools / "python", "-c", TRITON_CLIENT, grpc.removeprefix("http://")))
                started = [json.loads(path.read_text()) for path in Path(records).glob("*.json")]
            assert sorted(record["rank"] for record in started) == list(range(ranks)), started
            print(f"{ranks} rank(s) on {started[0]['mpi']}: {text!r}", flush=True)
        if package:
            run(tools / "pip", "uninstall", "--quiet", "--yes", package)
    assert len(texts) == 1 and texts != {"Machine learning is"}, texts


def run_tests(uv, name, python, *arguments):
    """The tests are copied out, so that they import the installed package."""
    folder = Path(name).resolve()
    run(uv, "venv", "--quiet", "--python", python, folder)
    pip = [uv, "pip", "install", "--quiet", "--python", folder]
    run(*pip, "--requirement", "source/pyproject.toml", *arguments)
    run(*pip, "--no-deps", "./source")
    with open(f"{name}.txt", "w") as versions:
        run(uv, "pip", "freeze", "--python", folder, stdout=versions)
    print(*Path(f"{name}.txt").read_text().split())
    run(*pip, "--constraint", f"{name}.txt", *TEST_TOOLS)
    for part in ("tests", "configs"):
        shutil.copytree(f"source/{part}", folder / part)
    shutil.copy("source/pyproject.toml", folder)
    skip = "--ignore=tests/openai_api/test_transformers.py"  # needs torch
    run(folder / "bin/python", "-m", "pytest", "--quiet", "--tb=short", skip, *TESTS, cwd=folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    steps = ("wheel", "ranks", "git", "oldest", "newest", "trtllm")
    parser.add_argument("--only", nargs="+", choices=steps, default=steps)
    parser.add_argument("--oldest", default="3.10", help="a Python version, or an interpreter's path")
    parser.add_argument("--newest", default="3.14", help="likewise")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="check-install-") as folder:
        os.chdir(folder)
        os.environ.pop("PYTHONPATH", None)
        os.environ["XDG_STATE_HOME"] = folder
        shutil.copytree(CHECKOUT, "source", ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build"))
        tools = environment(Path("tools").resolve())
        install(tools, "uv")
        uv = tools / "uv"
        for step in options.only:
            if step in ("wheel", "ranks"):
                run(uv, "build", "--quiet", "--out-dir", "dist", "source")  # by way of the source distribution
                wheel = next(Path("dist").resolve().glob("*.whl")).as_uri()
                check_install(step, wheel) if step == "wheel" else check_ranks(wheel)
            elif step == "git":
                check_install(
                    step, CHECKOUT.as_uri().replace("file://", "git+file://localhost", 1)
                )  # old pip needs a host
            elif step == "oldest":
                run_tests(uv, step, options.oldest, "--resolution=lowest-direct", "--only-binary=:all:")
            elif step == "newest":
                run_tests(uv, step, options.newest)
            else:
                Path("pins.txt").write_text(TRTLLM_PINS)
                run_tests(uv, step, options.oldest, "--requirement=pins.txt")
            print(f"{step}: passed", flush=True)


if __name__ == "__main__":
    main()
