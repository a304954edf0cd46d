import pytest

from router.plan import HostMemory
from router.supervisor import planning
from tests.planning.models import install_trtllm, write_checkpoint
from tests.support.gpus import GIB, host, use_gpus


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    return {version: install_trtllm(tmp_path_factory.mktemp("site"), version) for version in ("1.2.1", "1.3.0")}


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def ram(monkeypatch):
    """Call it with the GiB that are free on the host."""

    def use(free):
        monkeypatch.setattr(
            planning, "find_host_memory", lambda: HostMemory(total_bytes=2048 * GIB, free_bytes=free * GIB)
        )

    return use


@pytest.fixture(autouse=True)
def gpus(monkeypatch, libraries, ram, tmp_path_factory):
    """Eight H100s on an NVSwitch, with TensorRT-LLM 1.2.1. Call it for another layout."""
    monkeypatch.setenv("PYTHONPATH", libraries["1.2.1"])
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    ram(2048)
    use_gpus(monkeypatch, host())
    return lambda *args, **layout: use_gpus(monkeypatch, host(*args, **layout))
