"""A key's priority holds on the servers too."""

from contextlib import ExitStack

import pytest

from tests.openai_servers.conftest import complete, servers
from tests.support.openai_server import MockServer
from tests.support.router import serving

KEY = {"x-api-key": "key-of-batch"}


@pytest.fixture(scope="module")
def seen():
    """What a server of that kind gets from a key whose priority is 9."""
    with ExitStack() as stack:
        mocks = {kind: stack.enter_context(MockServer(kind)) for kind in ("vllm", "sglang", "trtllm-serve")}
        keys = [{"key": KEY["x-api-key"], "tenant": "batch", "priority": 9}]
        router = stack.enter_context(serving({kind: servers(mock) for kind, mock in mocks.items()}, keys=keys))

        def ask(kind, headers=None, **fields):
            assert complete(router, KEY | (headers or {}), model=kind, **fields).status == 200
            return mocks[kind].set()["seen"][-1]

        yield ask


def test_vllm_gets_no_better_priority_than_the_keys(seen):
    claims = (1, 0, -5, "1", 1.0, True, None)
    assert [seen("vllm", priority=claim)["body"]["priority"] for claim in claims] == [9] * len(claims)
    assert seen("vllm")["body"]["priority"] == seen("vllm", {"x-router-priority": "1"})["body"]["priority"] == 9
    assert seen("vllm", priority=20)["body"]["priority"] == 20


@pytest.mark.parametrize(("kind", "best"), [("sglang", 1000), ("trtllm-serve", 1.0)])
def test_a_server_that_runs_the_highest_number_first_gets_none(seen, kind, best):
    assert "priority" not in seen(kind, priority=best)["body"]


def test_a_servers_own_header_is_no_way_past_the_key(seen):
    headers = {"X-Vllm-Priority": "-1", "x-override-priority": "1000"}
    assert not [name for name in seen("vllm", headers)["headers"] if "priority" in name]


def test_without_keys_the_priority_is_the_servers_business(router, mocks):
    assert complete(router, {"x-vllm-priority": "-2"}, model="a", priority=-1).status == 200
    last = mocks[0].set()["seen"][-1]
    assert (last["body"]["priority"], last["headers"]["x-vllm-priority"]) == (-1, "-2")
