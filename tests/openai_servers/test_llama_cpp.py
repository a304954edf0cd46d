"""Real llama.cpp servers, in each of their modes."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.openai_servers.conftest import complete, counts_of, sdk, servers, text_of
from tests.support.llama_cpp import LlamaServer, write_adapter, write_model
from tests.support.router import http, serving, wait_for

# Without `cache_prompt`, no answer depends on how an earlier request's prompt was batched.
GREEDY = {"prompt": "once upon a time", "max_tokens": 12, "temperature": 0, "cache_prompt": False}
SCALES = {"m": (0, 0), "sql": (1, 0), "poems": (0, 1)}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (several := folder / "several").mkdir()
    model = write_model(folder / "tiny.gguf")
    for name in ("first", "second"):
        shutil.copy(model, several / f"{name}.gguf")
    sql, poems, nap = (write_adapter(folder / f"{name}.gguf", n) for n, name in enumerate(("sql", "poems", "nap")))
    pair = [LlamaServer(folder, "-m", model, "--lora", f"{sql},{poems}", "-np", 2, "-c", 1024) for _ in range(2)]
    modes = {
        "embeddings": LlamaServer(folder, "-m", model, "--embeddings", "--pooling", "mean"),
        "sleepy": LlamaServer(folder, "-m", model, "--lora", nap, "--sleep-idle-seconds", 4),
        "several": LlamaServer(folder, "--models-dir", several),
    }
    with ExitStack() as stack:
        for server in (*pair, *modes.values()):
            stack.enter_context(server)
        models = {"m": servers(*pair)} | {name: servers(server) for name, server in modes.items()}
        router = stack.enter_context(serving(models))
        yield SimpleNamespace(router=router, pair=pair, modes=modes, model=model, swapped=f"{poems},{sql}")


def direct(server, name, route="/v1/completions", **fields):
    lora = [{"id": number, "scale": scale} for number, scale in enumerate(SCALES[name])]
    return http(server.url + route, GREEDY | {"lora": lora} | fields)


def test_answers_equal_direct_calls_on_both_servers(site):
    expected = {name: text_of(direct(site.pair[0], name)) for name in SCALES}
    assert len(set(expected.values())) == 3
    for name, text in expected.items():
        for worker, stream in (("m-0", False), ("m-1", True)):
            assert (
                text_of(complete(site.router, {"x-router-worker": worker}, model=name, stream=stream, **GREEDY)) == text
            )


def test_a_streamed_chat_equals_a_direct_one(site):
    messages = [{"role": "user", "content": "hello"}]
    expected = direct(site.pair[0], "sql", "/v1/chat/completions", messages=messages).json["choices"][0]["message"]
    chunks = sdk(site.router).chat.completions.create(
        model="sql", messages=messages, stream=True, max_tokens=12, temperature=0, extra_body={"cache_prompt": False}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected["content"] != ""


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
@pytest.mark.parametrize("fields", [{}, {"stream_options": {"include_usage": True}, "timings_per_token": True}])
def test_a_stream_of_several_answers_counts_them_all(site, route, fields):
    asked = {"model": "m", "n": 2, "stream": True, "ignore_eos": True, "messages": [{"role": "user", "content": "a"}]}
    assert counts_of(site.router, site.router.post(route, GREEDY | asked | fields))[1] == 24


def test_health_reads_as_a_servers_own(site):
    assert site.router.get("/health").json == http(f"{site.pair[0].url}/health").json


def test_requests_that_overflow_a_shared_cache_together_are_all_served(site, tmp_path):
    """Without -np, four slots share one cache. This model's tokens are also four times as many as are estimated."""
    with LlamaServer(tmp_path, "-m", site.model, "-c", 1024, "--alias", "first,second") as server:
        with serving({"m": servers(server)}) as router, ThreadPoolExecutor(4) as threads:
            asked = GREEDY | {"model": "second", "max_tokens": 300, "ignore_eos": True}
            calls = [threads.submit(complete, router, **asked | {"prompt": letter * 600}) for letter in "abcd"]
            assert [call.result().json["usage"]["completion_tokens"] for call in calls] == [300] * 4


def test_a_server_that_needs_a_key_says_which_setting(site, tmp_path):
    with LlamaServer(tmp_path, "-m", site.model, "--api-key", "secret") as server:
        with serving({"m": servers(server)}, wait=False) as router:
            wait_for(lambda: "serving HTTP" in router.log or "out of service" in router.log)
            assert wait_for(lambda: "401; set `api_key`" in str(router.workers))


def test_more_requests_than_slots_are_all_served(site):
    with ThreadPoolExecutor(12) as threads:
        responses = list(threads.map(lambda name: complete(site.router, model=name, **GREEDY), [*SCALES] * 4))
    assert [response.json["usage"]["completion_tokens"] for response in responses] == [12] * 12
    assert {response.worker for response in responses} == {"m-0", "m-1"}


def test_a_prompt_beyond_the_context_gets_the_servers_own_refusal(site):
    long = GREEDY | {"prompt": "a" * 20_000}
    response, expected = complete(site.router, **long), direct(site.pair[0], "m", **long)
    assert (response.status, response.json) == (400, expected.json)


def test_an_embedding_server_serves_on_after_inputs_that_it_fails(site):
    def embed(text):
        return site.router.post("/v1/embeddings", {"model": "embeddings", "input": text})

    assert {embed("word " * 200).status for _ in range(12)} == {500}
    expected = http(f"{site.modes['embeddings'].url}/v1/embeddings", {"input": "hello"})
    assert embed("hello").json["data"] == expected.json["data"]


def test_a_server_of_several_models_loads_only_the_one_asked_for(site):
    assert text_of(complete(site.router, model="second", **GREEDY)) == text_of(direct(site.pair[0], "m"))
    cards = http(f"{site.modes['several'].url}/v1/models").json["data"]
    assert [card["id"] for card in cards if card["status"]["value"] == "loaded"] == ["second"]


def test_probes_let_a_server_sleep_and_a_request_wakes_it(site):
    wait_for(lambda: http(f"{site.modes['sleepy'].url}/props").json["is_sleeping"], "it to sleep", 30)
    assert text_of(complete(site.router, model="nap", **GREEDY))


def test_limits_and_adapter_numbers_are_read_again_after_a_restart(site):
    def limits():
        worker = site.router.worker("m-1")
        return worker["state"], worker["max_batch_size"], worker["max_seq_len"]

    assert limits() == ("ready", 2, 512)
    site.pair[1].stop()
    site.pair[1].start("-m", site.model, "--lora", site.swapped, "-np", 4, "-c", 1024)
    wait_for(lambda: limits() == ("ready", 4, 256))
    response = complete(site.router, {"x-router-worker": "m-1"}, model="sql", **GREEDY)
    assert text_of(response) == text_of(direct(site.pair[0], "sql"))
