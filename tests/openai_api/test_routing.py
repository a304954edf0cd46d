"""Names, keys and failures."""

import os
import signal
from contextlib import suppress

import openai
import pytest

from tests.openai_api.support import HELLO, sdk
from tests.support.files import write_adapter
from tests.support.router import free_port, serving, sim, wait_for

KEY = "a-tenants-key"


def test_models_aliases_and_adapters_are_listed(router, client):
    listed = [(model.id, model.parent) for model in client.models.list()]
    assert listed == [("tiny", None), ("gpt-4", None), ("tools", None), ("7", "tiny"), ("legal", "tiny")]
    assert client.models.retrieve("legal").owned_by == "trtllm-router"
    assert router.get("/health").status == 200
    with pytest.raises(openai.NotFoundError, match="absent"):
        client.models.retrieve("absent")
    with pytest.raises(openai.NotFoundError, match="absent"):
        client.chat.completions.create(model="absent", messages=HELLO)


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", {"prompt": "which model?"}, 400),
        ("/v1/completions", b"{", 400),
        ("/v1/completions", None, 405),
        ("/v1/models", {}, 405),
        ("/v1/load_lora_adapter", {"model": "tiny"}, 404),
        ("/v1/embeddings", {"model": "tiny", "input": "a"}, 501),
    ],
)
def test_other_calls_get_openais_error(router, path, body, status):
    response = router.post(path, body)
    assert response.status == status and response.json["error"]["message"]


@pytest.fixture(scope="module")
def slow(tiny_model, tmp_path_factory):
    """One worker, whose chats last for minutes, behind an API key."""
    adapters = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(("mine", "theirs")):
        write_adapter(adapters / name, tiny_model, seed)
    models = {"tiny": sim(tiny_model, 1, adapters={"dir": str(adapters)}, engine_args={"step_s": 0.1})}
    with serving(models, keys=[{"key": KEY, "tenant": "a", "adapters": ["mine"]}]) as router:
        yield router


def test_a_key_limits_what_is_seen_and_used(slow):
    assert slow.get("/health").status == 200
    assert [model.id for model in sdk(slow, KEY).models.list()] == ["tiny", "mine"]
    with pytest.raises(openai.AuthenticationError):
        sdk(slow).chat.completions.create(model="tiny", messages=HELLO)
    with pytest.raises(openai.PermissionDeniedError):
        sdk(slow, KEY).chat.completions.create(model="theirs", messages=HELLO)


def test_a_lone_model_need_not_be_named(slow):
    assert slow.post("/v1/completions", {"prompt": "a", "max_tokens": 1}, {"x-api-key": KEY}).json["model"] == "tiny"


def test_a_client_that_leaves_frees_its_worker(slow):
    with sdk(slow, KEY).chat.completions.create(model="tiny", messages=HELLO, n=3, stream=True) as stream:
        next(stream)
        assert slow.workers[0]["in_flight"]
    slow.wait_idle()


def test_a_cut_stream_raises_and_is_not_done(slow):
    (worker,), chats = slow.workers, sdk(slow, KEY).chat.completions
    # A request that names its worker cannot go on at another.
    asked = {"model": "tiny", "messages": HELLO, "stream": True, "extra_headers": {"x-router-worker": worker["id"]}}
    chunks = chats.create(**asked)
    with chats.with_streaming_response.create(**asked) as raw:
        assert next(chunks).choices[0].delta.content
        os.kill(worker["pid"], signal.SIGKILL)
        with pytest.raises(openai.APIError, match="failed"):
            list(chunks)
        assert raw.read().split(b"\n\n")[-2].startswith(b'data: {"error"')
    slow.wait_ready()


def test_names_on_other_servers():
    models = {
        "unreached": {"engine": "openai", "urls": [f"http://127.0.0.1:{free_port()}"]},
        "vision": {"engine": "triton", "urls": [f"127.0.0.1:{free_port()}"]},
    }

    def health():
        assert router.process.poll() is None, router.log
        with suppress(OSError):
            return router.get("/health").status

    with serving(models, wait=False) as router:
        assert wait_for(health) == 503
        assert [model.id for model in sdk(router).models.list()] == ["unreached", "vision"]
        assert router.post("/v1/completions", {"model": "absent"}).status == 503


def test_a_name_that_a_host_offers_in_both_protocols_is_not_ambiguous(router):
    models = {"http": {"engine": "openai", "urls": [router.url]}, "grpc": {"engine": "triton", "urls": [router.grpc]}}
    with serving(models) as front:
        for name in ("tiny", "legal"):
            assert front.post("/v1/completions", {"model": name, "prompt": "a", "max_tokens": 1}).worker == "http-0"
            assert front.generate(model=name, max_tokens=1).worker == "grpc-0"


def test_a_name_is_not_ambiguous_for_a_key_that_may_use_one_of_its_models(router):
    models = {name: {"engine": "openai", "urls": [router.url]} for name in ("mine", "theirs")}
    with serving(models, keys=[{"key": KEY, "tenant": "a", "models": ["mine"]}]) as front:
        body, headers = {"model": "tiny", "prompt": "a", "max_tokens": 1}, {"authorization": f"Bearer {KEY}"}
        assert front.post("/v1/completions", body, headers).worker == "mine-0"
