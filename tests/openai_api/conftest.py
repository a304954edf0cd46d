import os

import pytest

from tests.openai_api.support import sdk, write_tool_model
from tests.support.files import write_adapter
from tests.support.gpus import gpu_environment, host
from tests.support.router import serving, sim
from tests.support.trtllm import standin_env


@pytest.fixture(scope="package")
def tool_model(tmp_path_factory):
    return write_tool_model(tmp_path_factory.mktemp("tool-model"))


@pytest.fixture(scope="package")
def router(tiny_model, tool_model, tmp_path_factory):
    adapters = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(("legal", "7")):
        write_adapter(adapters / name, tiny_model, seed)
    gpus, standin = gpu_environment(host(1)), standin_env("1.3")
    env = gpus | standin | {"PYTHONPATH": os.pathsep.join([gpus["PYTHONPATH"], standin["PYTHONPATH"]])}
    models = {
        "tiny": sim(tiny_model, 1, aliases=["gpt-4"], adapters={"dir": str(adapters)}),
        "tools": {"engine": "trtllm", "model": str(tool_model), "replicas": 1},
    }
    with serving(models, env) as router:
        yield router


@pytest.fixture(scope="package")
def client(router):
    with sdk(router) as client:
        yield client
