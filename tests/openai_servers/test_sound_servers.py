"""Nothing that a client sends takes a sound server out of service."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.openai_servers.conftest import complete, servers, text_of
from tests.support.openai_server import answer
from tests.support.reporting_server import ReportingServer
from tests.support.router import serving, wait_for

_SEVERAL = [{"id": name, "owned_by": "llamacpp", "status": {"value": name}} for name in ("unloaded", "loaded")]


@pytest.fixture(scope="module")
def site():
    mocks = {
        "embeddings": ReportingServer("llama.cpp", pages={"/v1/completions": 500}),
        "several": ReportingServer("llama.cpp", pages={"/v1/models": {"data": _SEVERAL}, "/lora-adapters": 400}),
        "slow": ReportingServer("llama.cpp", ["sql"]),
    }
    with ExitStack() as stack:
        models = {name: servers(stack.enter_context(mock)) for name, mock in mocks.items()}
        models["slow"] |= {"stall_s": 3, "prefill_stall_s": 3}
        yield stack.enter_context(serving(models)), mocks


def test_a_server_of_embeddings_proves_itself_with_an_embedding(site):
    router, mock = site[0], site[1]["embeddings"]
    for _ in range(5):
        assert router.post("/v1/embeddings", {"model": "embeddings", "input": "", "user": "provoke-500"}).status == 500
    wait_for(lambda: mock.state["seen"][-1]["body"]["input"] == "Hello", timeout_s=30)
    assert router.post("/v1/embeddings", {"model": "embeddings", "input": "a"}).status == 200
    assert "embeddings-0 is out of service: it answered" not in router.log


def test_a_server_of_several_models_proves_itself_with_one_that_it_has_loaded(site):
    router, mock = site[0], site[1]["several"]
    assert {complete(router, model="unloaded", user="provoke-500").status for _ in range(5)} == {500}
    trials = wait_for(lambda: [seen["body"] for seen in mock.state["seen"] if seen["body"]["prompt"] == "Hello"])
    assert {body["model"] for body in trials} == {"loaded"}


@pytest.mark.parametrize(("stream", "pages"), [(False, {"/lora-adapters": "wait"}), (True, {})])
def test_llama_cpp_stays_in_service_through_a_long_prefill(site, stream, pages):
    """A batch that never ends holds up its list of adapters, and one prompt of many batches holds up other requests."""
    router, mock = site[0], site[1]["slow"]
    mock.set(hang=True)
    before = len(mock.tell(pages=pages))
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(complete, router, model="sql", stream=stream)
        try:
            wait_for(lambda: mock.tell()[before:].count("/health") > 4)  # so more than `stall_s` has passed
        finally:
            mock.tell(pages={})
            mock.set(hang=False)
        assert text_of(call.result()) == answer("Once", 8, "sql")
    assert "slow-0 is out of service: it " not in router.log
