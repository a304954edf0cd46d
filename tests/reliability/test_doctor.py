"""`doctor` on the stand-in: sound, faulty, and unable to start."""

import os
import subprocess

import pytest
import yaml

from tests.support.files import write_adapter, write_tiny_model
from tests.support.gpus import gpu_environment, host, uuid
from tests.support.router import COMMAND
from tests.support.trtllm import standin_model


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("long-model"), max_position_embeddings=4096)


def doctor(tmp_path, model):
    keys = [{"key": "a-secret-key", "tenant": "t"}]
    (tmp_path / "router.yaml").write_text(yaml.safe_dump({"models": {"m": model}, "keys": keys}))
    command, env = [*COMMAND, "doctor", "--config", tmp_path / "router.yaml"], os.environ | gpu_environment(host(2))
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "a-secret-key" not in done.stdout and not done.stderr
    return done.returncode, [(line[:10].strip(), line[10:]) for line in done.stdout.splitlines()], done.stdout


def test_a_sound_install_passes_every_check(long_model, tmp_path):
    status, lines, report = doctor(tmp_path, standin_model(long_model, gpus=[0, 1], standin={"step_s": 0.0005}))
    assert (status, [label for label, _ in lines].count("ok")) == (0, 10), report
    assert "passed: adapters' MLP weights" in report and len(lines) < 25


def test_adapters_that_are_refused_or_broken_fail_nothing_but_are_named(tmp_path):
    model = write_tiny_model(tmp_path / "model", model_type="mistral", max_position_embeddings=256)
    write_adapter(tmp_path / "adapters/mlp", model, 1, modules=("down_proj",))
    (write_adapter(tmp_path / "adapters/broken", model, 2) / "adapter_config.json").write_text('{"r": "four"}')
    settings = {
        "adapters": {"dir": str(tmp_path / "adapters")},
        "engine_args": {"env_overrides": {"A_KEY": "a-secret-key"}},
    }
    status, lines, report = doctor(tmp_path, standin_model(model, **settings))
    assert (status, [label for label, _ in lines].count("ok")) == (0, 10), report
    assert "'broken' cannot be used" in report and report.endswith("but it runs without MLP adapters.\n")


def test_a_fault_fails_and_what_the_engine_refuses_does_not(long_model, tmp_path):
    settings = {"engine_args": {"sampler_type": "TorchSampler"}, "max_seq_len": 1024}
    status, lines, report = doctor(tmp_path, standin_model(long_model, standin={"rounding": 4.0}, **settings))
    assert status == 1 and [text.split(":")[0] for label, text in lines if label == "FAILED"] == [
        "answers under load equal those alone"
    ]
    assert "refused   seeds repeat" in report


def test_a_worker_that_cannot_start_is_reported_with_its_cause(long_model, tmp_path):
    status, _, report = doctor(tmp_path, standin_model(long_model, gpus=[0], standin={"dead_gpu": uuid(0)}))
    assert status == 1 and "FAILED    the worker did not start" in report and "uncorrectable ECC error" in report
