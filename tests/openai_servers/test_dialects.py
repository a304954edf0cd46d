"""Each kind of server gets its adapter in its own way, or the request is refused."""

import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from tests.openai_servers.conftest import complete, servers, text_of
from tests.support.files import write_adapter, write_tiny_model
from tests.support.openai_server import BASE, MockServer, answer, weights_of
from tests.support.router import http, serving, sim, wait_for

ALL, FEW = ({"authorization": f"Bearer key-of-{tenant}"} for tenant in ("all", "few"))
KINDS = {"v": "vllm", "s": "sglang", "l": "llama.cpp", "t": "trtllm-serve", "o": "other"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A model for each kind, named by its initial. `v` has the servers' adapters `v1` and `v2`, and so on."""
    folder = tmp_path_factory.mktemp("dialects")
    model = write_tiny_model(folder / "model")
    with ExitStack() as stack:
        mocks = {n: stack.enter_context(MockServer(kind, [f"{n}1", f"{n}2"], "upstream")) for n, kind in KINDS.items()}
        models = {name: servers(mock, api_key="upstream") for name, mock in mocks.items()}
        for name in "vtl":
            write_adapter(folder / name / f"{name}-ours", model, seed=1)
            models[name]["adapters"] = {"dir": str(folder / name)}
        (triton := folder / "v" / "7").mkdir()
        np.save(triton / "model.lora_weights.npy", np.ones((1, 1, 8), "float16"))
        np.save(triton / "model.lora_config.npy", np.array([[[1, 0, 1]]], "int32"))
        keys = [
            {"key": "key-of-all", "tenant": "all"},
            {"key": "key-of-few", "tenant": "few", "adapters": ["?1", "se*"]},
        ]
        router = stack.enter_context(serving(models, keys=keys))
        yield SimpleNamespace(router=router, mocks=mocks, folder=folder, model=model)


@pytest.mark.parametrize(
    ("fields", "adapter"),
    [
        *(({"model": name}, "") for name in KINDS),
        *(({"model": name}, name) for name in ("v2", "s2", "l1", "l2")),
        ({"model": f"{BASE}:s2"}, "s2"),
        ({"model": "s", "lora_path": "s2"}, "s2"),
        ({"model": "v", "lora_path": "v2"}, "v2"),
        ({"model": "l", "lora": [{"id": 1, "scale": 0.5}]}, "l2"),
        ({"model": "l", "lora": []}, ""),
    ],
)
def test_the_answer_is_that_of_the_adapter_asked_for(site, fields, adapter):
    response = complete(site.router, ALL, stream=True, **fields)
    assert text_of(response) == answer("Once", 8, adapter)
    assert {event["model"] for event in response.events} == {fields["model"]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": "o1"}, "set `server`"),
        ({"model": "l-ours"}, "vLLM and trtllm-serve only"),
        ({"model": "l", "lora": [{"id": 5, "scale": 1}]}, "the id 5"),
        ({"model": "l", "lora": "l1"}, "must be a list"),
        ({"model": "7"}, "Triton's format"),
    ],
)
def test_what_a_server_would_ignore_is_refused(site, fields, message):
    response = complete(site.router, ALL, **fields)
    assert response.status == 400 and message in response.json["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"model": "v2"},
        {"model": "v", "lora_name": "v2"},
        {"model": "s", "lora_path": "s2"},
        {"model": f"{BASE}:s2"},
        {"model": "l", "lora": [{"id": 0, "scale": 1}, {"id": 1, "scale": 1}]},
    ],
)
def test_no_field_gets_round_a_keys_adapters(site, fields):
    assert complete(site.router, FEW, **fields).status == 403
    assert complete(site.router, FEW, model="l", lora=[{"id": 0, "scale": 1}, {"id": 1, "scale": 0}]).status == 200


@pytest.mark.parametrize("name", ["v", "s"])
def test_tenants_have_their_own_salts_and_their_keys_stay_in_the_router(site, name):
    for headers in (ALL, ALL, FEW, {"x-api-key": "key-of-few"}):
        complete(site.router, headers, model=name, cache_salt="same")
    seen = site.mocks[name].state["seen"][-4:]
    salts = [request["body"]["cache_salt"] for request in seen]
    assert salts[0] == salts[1] != salts[2] == salts[3]
    assert "key-of" not in str(seen) and seen[0]["headers"]["authorization"] == "Bearer upstream"


def test_trtllm_serve_is_given_the_folder_of_a_catalogue_adapter(site):
    expected = answer("Once", 8, weights_of(site.folder / "t" / "t-ours"))
    assert text_of(complete(site.router, ALL, model="t-ours")) == expected


def test_vllm_loads_a_version_once_and_again_after_a_restart_and_unloads_a_stale_one(site):
    mock, folder = site.mocks["v"], site.folder / "v" / "v-ours"

    def is_right():
        response = complete(site.router, ALL, model="v-ours")
        assert response.json["model"] == "v-ours"
        return text_of(response) == answer("Once", 8, weights_of(folder))

    assert is_right() and is_right() and mock.state["loads"] == 1
    mock.set(adapters=["v1", "v2"])  # as a restart leaves it
    assert is_right() and mock.state["loads"] == 2
    old = mock.state["adapters"][-1]
    newer = write_adapter(site.folder / "newer", site.model, seed=2) / "adapter_model.safetensors"
    shutil.move(newer, folder / newer.name)
    wait_for(is_right, "the new version")
    wait_for(lambda: old not in mock.state["adapters"], "the old version to be unloaded", 20)
    assert complete(site.router, ALL, model=mock.state["adapters"][-1]).status == 404


def test_tenants_share_no_prefix_behind_a_second_router(tiny_model):
    keys = [{"key": f"key-of-{tenant}", "tenant": tenant} for tenant in ("all", "few")]
    with serving({"llama": sim(tiny_model, 1)}, wait=False) as host, serving({"m": servers(host)}, keys=keys) as front:

        def cached_tokens(headers):
            assert complete(front, headers, prompt=list(range(10, 210))).status == 200
            lines = http(f"{host.metrics_url}/metrics").body.decode().splitlines()
            return sum(float(line.split()[-1]) for line in lines if "cached_prompt_tokens_total{" in line)

        assert [cached_tokens(headers) > 0 for headers in (ALL, FEW, FEW)] == [False, False, True]


@pytest.mark.parametrize("field", ["adapter_id", "adapters", "lora_int_id", "lora_config"])
def test_a_field_that_servers_would_ignore_cannot_name_an_adapter(site, field):
    response = complete(site.router, ALL, model="v", **{field: "v1"})
    assert response.status == 400 and field in response.json["error"]["message"]
