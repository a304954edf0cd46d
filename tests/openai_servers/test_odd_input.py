"""Input that is odd, or that must change nothing for other clients."""

from unittest.mock import Mock

import pytest
from tritonclient.grpc import service_pb2 as pb

from router.api.admit import Size, admit
from router.api.kserve.endpoint import _asks_to_stop
from router.core.request import Caller
from router.dispatch.service import Target
from router.protocols.tensors import add_input
from tests.openai_servers.conftest import complete, servers
from tests.support.router import free_port, serving, sim, wait_for


def test_a_header_that_is_not_utf_8_can_be_a_salt(router, mocks):
    for salt in ("\xfe", "\xff"):
        assert complete(router, {"x-router-cache-salt": salt}).status == 200
    assert len({seen["body"]["cache_salt"] for mock in mocks for seen in mock.state["seen"]}) == 2


def test_half_an_emoji_is_refused_as_such(router):
    assert "surrogate" in complete(router, prompt="a\ud83d").json["error"]["message"]
    assert "surrogate" not in router.post("/v1/completions", rb'{"prompt": "\ud83d\ude00').json["error"]["message"]


def test_a_truncated_prompt_does_not_spoil_other_estimates():
    target = Target(Mock())

    def admitted():
        return admit(target, Caller(), Mock(), None, Size(["word " * 3000], cached=False))

    before = admitted().prompt_tokens
    admitted().on_count(10)
    assert admitted().prompt_tokens >= before / 2


@pytest.mark.parametrize(("values", "stops"), [(b"\1", True), (b"\0", False), (b"\0\1", False)])
def test_only_what_a_server_takes_for_a_stop_skips_the_queue_and_the_keys_limits(values, stops):
    add_input(request := pb.ModelInferRequest(), "stop", "BOOL", [len(values), 1], values)
    assert _asks_to_stop(request) is stops


def test_a_key_learns_nothing_of_another_model_and_cannot_detokenise_past_its_limit(tiny_model):
    models = {"mine": sim(tiny_model, 1), "secret": servers(Mock(url=f"http://127.0.0.1:{free_port()}"))}
    keys = [{"key": "key-of-a", "tenant": "a", "models": ["mine"], "requests_per_s": 0.001}]
    with serving(models, keys=keys, wait=False) as router:
        wait_for(lambda: "serving HTTP" in router.log or "mine-0 is ready" in router.log)
        key = {"authorization": "Bearer key-of-a"}
        response = router.generate(model="typo", headers=key)
        assert response.status != 503 and b"secret" not in response.body
        statuses = [router.post("/detokenize", {"tokens": [5]}, key).status for _ in range(2)]
        assert statuses == [200, 429]
