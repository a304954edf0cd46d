import pytest

from router.supervisor import memory
from tests.planning.models import install_trtllm, write_checkpoint
from tests.support.gpus import GIB, host, use_gpus


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    return {version: install_trtllm(tmp_path_factory.mktemp("site"), version) for version in ("1.2.1", "1.3.0")}


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(autouse=True)
def gpus(monkeypatch, libraries):
    """Eight H100s on an NVSwitch, with TensorRT-LLM 1.2.1. Call it for another layout."""
    monkeypatch.setenv("PYTHONPATH", libraries["1.2.1"])
    monkeypatch.setattr(memory, "host_memory_bytes", lambda: 2048 * GIB)
    use_gpus(monkeypatch, host())
    return lambda *args, **layout: use_gpus(monkeypatch, host(*args, **layout))
