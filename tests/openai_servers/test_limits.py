"""With only `urls`, the router learns each server's limits from the server, and keeps to them."""

import socket
from contextlib import ExitStack, contextmanager
from json import dumps
from types import SimpleNamespace

import pytest

from router.backends.openai.limits import _from_vllm
from tests.openai_servers.conftest import complete, servers, text_of
from tests.support.files import write_adapter, write_tiny_model
from tests.support.openai_server import answer, weights_of
from tests.support.reporting_server import ReportingServer, vllm_metrics
from tests.support.router import serving, wait_for

SHOWN = ("max_batch_size", "kv_cache_tokens", "max_seq_len", "gpu_slots", "max_rank", "prefix_cache")
CARD = {"max_model_len": 4096}
SGLANG = {
    "version": "1.0.1",
    "max_running_requests": None,
    "max_total_num_tokens": 9000,
    "internal_states": [{"effective_max_running_requests_per_dp": 24}] * 2,
    "disable_radix_cache": True,
    "enable_lora": True,
    "max_loras_per_batch": 8,
    "max_lora_rank": 32,
}
OLD_SGLANG = {"version": "0.4.6.post1", "max_running_requests": 7, "max_loras_per_batch": 8}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    model = write_tiny_model(folder / "model")
    vllm = {"card": CARD | {"root": str(model)}, "pages": {"/metrics": vllm_metrics(500, max_lora=2)}, "max_rank": 8}
    mocks = {
        "vllm": ReportingServer(**vllm),
        "changing": ReportingServer("vllm", ["c1"], card=CARD, pages={"/metrics": vllm_metrics(500)}),
        "sglang": ReportingServer("sglang", ["s1"], card=CARD, pages={"/server_info": SGLANG, "/ready": 200}),
        "old": ReportingServer("sglang", ["o1"], pages={"/get_server_info": OLD_SGLANG}),
        "trtllm": ReportingServer("trtllm-serve", pages={"/server_info": {"max_batch_size": 2}}),
        "odd": ReportingServer("sglang", card={"max_model_len": "long", "meta": 1}, pages={"/server_info": "<html>"}),
    }
    with ExitStack() as stack:
        models = {name: servers(stack.enter_context(mock)) for name, mock in mocks.items()}
        models["vllm"]["adapters"] = {"store": str(folder / "store")}
        models["set"] = servers(mocks["vllm"], max_batch_size=3, kv_cache_tokens=5000, adapters={"gpu_slots": 1})
        router = stack.enter_context(serving(models))
        yield SimpleNamespace(router=router, mocks=mocks, folder=folder, model=model)


def limits(router, name):
    return tuple(map(router.worker(f"{name}-0").get, SHOWN))


@contextmanager
def held_streams(router, mock, count, **fields):
    """They stay on the server, or in the queue, until the block ends."""
    mock.set(after=1, then="wait")
    body = dumps({"prompt": "Once", "max_tokens": 8, "stream": True} | fields)
    with ExitStack() as stack:
        for _ in range(count):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", router.listen["http_port"])))
            client.sendall(f"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n".encode())
            client.sendall(body.encode())
        yield
    mock.set(after=None)
    router.wait_idle()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vllm", (None, 8000, 4096, 2, None, True)),
        ("set", (3, 5000, 4096, 1, None, True)),
        ("sglang", (48, 18000, 4096, 16, 32, False)),
        ("old", (7, None, None, None, None, None)),
        ("trtllm", (2, None, None, None, None, None)),
        ("odd", (None,) * 6),
    ],
)
def test_each_kind_tells_its_limits_and_the_config_wins(site, name, expected):
    assert limits(site.router, name) == expected


def test_people_and_clients_see_them(site):
    line = "Limits of vllm-0: KV cache of 8,000 tokens, context of 4,096 tokens, 2 adapter slots, prefix cache on"
    assert line in site.router.cli("status").stdout
    assert site.router.get("/v1/models/vllm").json["max_model_len"] == 4096


def test_vllms_cache_is_counted_once_for_each_rank_and_not_where_it_is_a_placeholder():
    rank = 'vllm:cache_config_info{block_size="16",kv_cache_size_tokens="5000",num_gpu_blocks="900"} 1.0\n'
    both = _from_vllm(rank * 2 + 'vllm:lora_requests_info{max_lora="4"} 1.8e+09\n', 4096)
    assert (both.kv_cache_tokens, both.gpu_slots) == (10_000, 8)
    assert _from_vllm(vllm_metrics(1), 512).kv_cache_tokens is None


def test_they_are_read_again_when_slots_first_show_and_when_the_server_returns(site):
    router, mock = site.router, site.mocks["changing"]
    with held_streams(router, mock, 1, model="c1"):
        wait_for(lambda: mock.state["running"])
        mock.tell(pages={"/metrics": vllm_metrics(500, max_lora=1)})
        wait_for(lambda: limits(router, "changing") == (None, 8000, 4096, 1, None, True))
    mock.tell(pages={"/health": 503})
    wait_for(lambda: router.worker("changing-0")["state"] != "ready")
    mock.tell(pages={"/metrics": vllm_metrics(300, max_lora=4, prefix_cache=False)})
    router.wait_ready()
    assert limits(router, "changing") == (None, 4800, 4096, 4, None, False)
    assert text_of(complete(router, model="c1")) == answer("Once", 8, "c1")


def test_requests_wait_in_the_router_for_a_batch_that_the_server_said_is_full(site):
    with held_streams(site.router, site.mocks["trtllm"], 3, model="trtllm"):
        wait_for(lambda: site.router.status()["queued"] == 1 and site.mocks["trtllm"].state["running"] == 2)


@pytest.mark.parametrize("fields", [{"prompt": "x" * 40_000}, {"prompt": "x" * 4000, "n": 20}])
def test_what_no_server_could_hold_is_passed_on_without_waiting_for_an_idle_one(site, fields):
    router, mock = site.router, site.mocks["vllm"]
    with held_streams(router, mock, 1, model="vllm"):
        wait_for(lambda: mock.state["running"])
        assert complete(router, {"x-router-timeout": "30"}, model="vllm", **fields).status == 200
        assert mock.state["running"] == 1


def test_sglang_is_not_made_to_generate_by_probes_while_it_serves(site):
    mock = site.mocks["sglang"]
    before = len(mock.tell())
    wait_for(lambda: mock.tell()[before:].count("/ready") >= 2)
    assert not {"/health", "/server_info"} & set(mock.tell()[before:])
    mock.tell(pages={"/server_info": SGLANG, "/ready": 503, "/health": 503})
    wait_for(lambda: site.router.worker("sglang-0")["state"] != "ready")
    mock.tell(pages={"/server_info": SGLANG, "/ready": 200})
    site.router.wait_ready()


def test_sglangs_embeddings_take_an_adapter_unless_the_release_would_ignore_it(site):
    assert site.router.post("/v1/embeddings", {"model": "sglang", "lora_path": "s1", "input": "a"}).status == 200
    assert site.mocks["sglang"].state["seen"][-1]["body"]["lora_path"] == "s1"
    assert site.router.post("/v1/embeddings", {"model": "o1", "input": "a"}).status == 400


def test_an_adapter_that_the_server_cannot_run_is_not_added_and_the_old_version_stays(site):
    router, folder = site.router, site.folder
    good = write_adapter(folder / "good", site.model, seed=1, rank=8)
    router.cli("adapters", "add", "sql", good, "--model", "vllm")
    other = write_tiny_model(folder / "other", hidden_size=32)
    for source, why in (
        (write_adapter(folder / "wide", site.model, seed=2, rank=16), "--max-lora-rank of at least 16"),
        (write_adapter(folder / "foreign", other, seed=3, rank=8), "another model"),
    ):
        done = router.cli("adapters", "add", "sql", source, "--model", "vllm", check=False)
        assert done.returncode and why in " ".join(done.stderr.split())
        assert text_of(complete(router, model="sql")) == answer("Once", 8, weights_of(good))
