"""Workers and the tokenizer's process also run under TensorRT-LLM's interpreter, which can be Python 3.10."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.groups.test_hosts import add_tokenizer_code, host_env
from tests.support.files import write_adapter
from tests.support.gpus import gpu_environment, host
from tests.support.peers import python_environment
from tests.support.router import serving, sim
from tests.support.trtllm import LIBRARIES, standin_model

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def python():
    return str(python_environment("trtllm-python", "3.10", *LIBRARIES) / "bin/python")


def modules_under(router, python):
    commands = [process.cmdline() for process in router.descendants()]
    return sorted(command[2] for command in commands if command[:2] == [python, "-m"])


def test_every_module_of_a_worker_can_be_imported(python):
    """Some are imported only for a feature that the other tests here do not use."""
    files = [*ROOT.glob("router/worker/**/*.py"), *ROOT.glob("router/core/*.py"), *ROOT.glob("router/model/*.py")]
    paths = [file.relative_to(ROOT).with_suffix("") for file in files]
    names = [".".join(path.parts) for path in paths if "torch" not in path.parts and not path.name.startswith("__")]
    done = subprocess.run([python, "-c", f"import {', '.join(names)}"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("engine", ["sim", "trtllm"])
def test_a_worker_answers_as_on_the_routers_python(python, tiny_model, tmp_path, engine):
    write_adapter(tmp_path / "legal", tiny_model, 1)
    model = (sim if engine == "sim" else standin_model)(tiny_model, replicas=1, adapters={"dir": str(tmp_path)})
    models = {"own": model | {"gpus": [0]}, "older": model | {"gpus": [1], "python": python}}
    with serving(models, gpu_environment(host(2))) as router:
        assert modules_under(router, python) == ["router.worker"]
        base, tuned = ({router.text(model=name, **more) for name in models} for more in ({}, {"lora_name": "legal"}))
        assert len(base) == len(tuned) == 1 and base != tuned


def test_the_python_option_also_runs_a_tokenizer_that_is_not_plain(python, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    add_tokenizer_code(folder)
    arguments = [folder, "--python", python, "--trust-remote-code"]
    env = host_env(host(1)) | {"RAN_IN": str(tmp_path / "ran-in"), "HF_MODULES_CACHE": str(tmp_path / "modules")}
    with serving(env=env, arguments=arguments) as router:
        assert router.text()
        assert modules_under(router, python) == ["router.model.tokenizer_process", "router.worker"]
