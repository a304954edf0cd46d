"""NVIDIA's load generators, unchanged, against the router on simulated workers and on a mock vLLM."""

import csv
import json
import os
import subprocess

import pytest

from tests.openai_servers.conftest import servers
from tests.support.completion_server import CompletionServer
from tests.support.peers import python_environment
from tests.support.router import serving, sim
from tests.support.tritonserver import PYTHON, triton_packages

pytestmark = [pytest.mark.optin, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    """Later builds of perf_analyzer need glibc 2.38. This one needs two libraries that the Triton wheel has."""
    folder, libraries = tmp_path_factory.mktemp("perf"), triton_packages() / "nvidia_pytriton.libs"
    (folder / "perf_analyzer").symlink_to(
        python_environment("perf-analyzer", PYTHON, "tritonclient==2.51.0") / "bin/perf_analyzer"
    )
    (folder / "libb64.so.0d").symlink_to(next(libraries.glob("libb64-*")))
    (folder / "libcudart.so.12").symlink_to(next(libraries.glob("libcudart-*")))
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path, "LD_LIBRARY_PATH": str(folder), "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module", params=["sim", "openai"])
def router(tiny_model, request):
    with CompletionServer("vllm", tiny_model) as server:
        with serving({"llama": sim(tiny_model) if request.param == "sim" else servers(server)}) as router:
            yield router


def run(command, env, folder):
    done = subprocess.run(list(map(str, command)), env=env, cwd=folder, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        ("ensemble", {"text_input": ["hi"], "max_tokens": [4], "stream": [True]}),
        (
            "tensorrt_llm",
            {"input_ids": {"content": [5, 6], "shape": [2]}, "input_lengths": [2], "request_output_len": [4]},
        ),
    ],
)
def test_perf_analyzer(router, env, tmp_path, model, inputs):
    (tmp_path / "in.json").write_text(json.dumps({"data": [inputs]}))
    options = "-i grpc --async --streaming --input-data in.json --concurrency-range 4 --request-count 40 -f out.csv"
    report = run(["perf_analyzer", "-m", model, "-u", router.grpc, *options.split()], env, tmp_path)
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0 and "Successful request count: 40" in report, report


def test_genai_perf(router, env, tiny_model, tmp_path):
    program = python_environment("genai-perf", PYTHON, "genai-perf==0.0.16") / "bin/genai-perf"
    options = "--backend tensorrtllm --streaming --synthetic-input-tokens-mean 16 --output-tokens-mean 8"
    options += " --output-tokens-mean-deterministic --num-dataset-entries 4 --concurrency 2 --request-count 10"
    # Without a metrics address, it polls a port that is not ours.
    places = ["-u", router.grpc, "--tokenizer", tiny_model, "--server-metrics-url", f"{router.metrics_url}/metrics"]
    run([program, "profile", "-m", "ensemble", *places, *options.split()], env, tmp_path)
    report = json.loads(next(tmp_path.rglob("*_genai_perf.json")).read_text())
    assert report["request_count"]["avg"] == 10 and report["output_sequence_length"]["avg"] >= 4
