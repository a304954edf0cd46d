"""What passes through, and what does not."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from router.api.admit import admit
from router.api.openai.passthrough_size import size_of
from router.core.passthrough import CHAT, COMPLETIONS
from router.core.request import Caller
from router.dispatch.service import Target
from tests.openai_servers.conftest import complete, sdk, servers, text_of
from tests.support.openai_server import BASE, answer
from tests.support.router import serving, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK, of /v1/completions

FIRST = {"x-router-worker": "m-0"}


def test_the_sdk_gets_completions_chat_and_embeddings_under_the_name_that_it_gave(router):
    client = sdk(router)
    assert {model.id for model in client.models.list()} == {"m", BASE, "a", "both"}
    for name in ("m", BASE):
        whole = client.completions.create(model=name, prompt="Once", max_tokens=5)
        assert (whole.model, whole.choices[0].text) == (name, answer("Once", 5))
        messages = [{"role": "user", "content": "Hi"}]
        chunks = list(client.chat.completions.create(model=name, messages=messages, max_tokens=5, stream=True))
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == answer("Hi", 5)
        assert len(chunks) == 6 and {chunk.model for chunk in chunks} == {name}
    assert client.embeddings.create(model="m", input="Hi").data[0].embedding == [0.5, 0.25]


def test_unknown_fields_and_end_to_end_headers_pass_both_ways(router, mocks):
    headers = FIRST | {"x-mine": "1", "authorization": "Bearer theirs", "x-request-id": "r1", "te": "trailers"}
    headers["x-latin"] = "caf\xe9"  # not UTF-8
    for stream in (False, True):
        response = complete(router, headers, novel={"deep": [2**70]}, stream=stream)
        assert (response.headers["x-mock"], response.headers["x-request-id"], response.worker) == ("yes", "r1", "m-0")
    assert response.headers["x-accel-buffering"] == "no"
    seen = mocks[0].state["seen"][-1]
    assert seen["body"] == {
        "model": BASE,
        "prompt": "Once",
        "max_tokens": 8,
        "novel": {"deep": [2**70]},
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": False},
    }
    assert (seen["headers"]["x-mine"], seen["headers"]["authorization"]) == ("1", "Bearer theirs")
    assert not {"te", "x-router-worker", "cookie"} & seen["headers"].keys()


@pytest.mark.parametrize("status", [307, 400, 422, 501])
def test_a_status_passes_through_and_is_not_retried(router, mocks, status):
    for mock in mocks:
        mock.set(status=status)
    response = complete(router, stream=True)
    assert (response.status, response.json) == (status, {"error": {"message": "as told", "code": status}})
    assert sum(len(mock.state["seen"]) for mock in mocks) == 1


def picture(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@pytest.mark.parametrize(
    ("path", "fields", "status"),
    [
        ("/v1/load_lora_adapter", {"lora_name": "x", "lora_path": "x"}, 404),
        ("/v1/completions", {"lora_request": {"lora_path": "x"}}, 400),
        ("/v1/completions", {"lora_path": "some/folder"}, 404),
        ("/v1/completions", {"lora_path": ["a"]}, 400),
        ("/v1/completions", {"lora": [{"id": 0, "scale": 1}]}, 400),
        ("/v1/completions", {"model": "a", "lora_name": "both"}, 400),
        ("/v1/completions", {"model": "nobody"}, 404),
        ("/v1/chat/completions", picture("file:///pictures/cat.png"), 400),
        ("/v1/chat/completions", picture("cat.png"), 400),
        ("/v1/responses", {"previous_response_id": "r"}, 400),
    ],
)
def test_what_changes_a_server_or_names_its_files_never_reaches_it(router, mocks, path, fields, status):
    response = router.post(path, {"model": "m", "prompt": "Once"} | fields)
    assert response.status == status and response.json["error"]["message"]
    assert not any(mock.state["seen"] for mock in mocks)


@pytest.mark.parametrize("prompt", [[1, 2], [[1], [2]], ["a", "b"], [-1], [1, "a"], [[]], [], {"a": 1}, None, 1.5])
def test_the_server_is_the_judge_of_an_odd_prompt(router, prompt):
    assert text_of(complete(router, prompt=prompt, n="two")) == answer(prompt, 8)


def test_events_that_end_in_crlf_are_relayed(router, mocks):
    mocks[0].set(newline="\r\n")
    assert text_of(complete(router, FIRST, stream=True)) == answer("Once", 8)


def test_an_adapter_goes_only_to_servers_that_have_it_and_new_ones_are_noticed(router, mocks):
    with ThreadPoolExecutor(8) as threads:
        responses = list(threads.map(lambda _: complete(router, model="a"), range(16)))
    assert {(text_of(response), response.worker) for response in responses} == {(answer("Once", 8, "a"), "m-0")}
    mocks[1].set(adapters=["both", "new"])
    wait_for(lambda: complete(router, model="new").status == 200)
    assert text_of(complete(router, lora_name="new")) == answer("Once", 8, "new")
    mocks[1].set(adapters=["both"])
    assert complete(router, model="new").status == 404


def open_call(router, **fields):
    body = json.dumps({"model": "m", "prompt": "Once", "max_tokens": 8} | fields).encode()
    client = socket.create_connection(("127.0.0.1", router.listen["http_port"]))
    client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
    return client


def test_a_client_that_stops_reading_holds_its_server_back_and_does_not_count_against_it(router, mocks):
    mocks[0].set(padding=100_000)
    stalls = router.log.count("no progress")
    with open_call(router, model="a", max_tokens=5000, stream=True):
        counts = []
        wait_for(lambda: counts.append(mocks[0].state["sent"]) or (counts[-1] and counts[-100:] == counts[-1:] * 100))
        assert counts[-1] < 1000 and mocks[0].state["running"] == 1
        assert router.log.count("no progress") == stalls
        assert text_of(complete(router, model="a")) == answer("Once", 8, "a")


def test_two_routers_with_only_urls_balance_as_least_connections_would(router, mocks):
    for mock in mocks:
        mock.set(step_s=0.05)
    with serving({"m": servers(*mocks)}) as second:
        clients = []
        for count in range(1, 41):
            prompt = "a shared system prompt " * 40 + str(count)
            clients.append(open_call([router, second][count % 2], prompt=prompt, max_tokens=10_000, stream=True))
            assert clients[-1].recv(1)
        running = [mock.state["running"] for mock in mocks]
        for client in clients:
            client.close()
    assert sum(running) == 40 and abs(running[0] - running[1]) <= 2  # each router may be one out


def test_sizes_follow_the_text_and_learn_from_the_servers_counts():
    target = Target(Mock())

    def sized(route, **body):
        return admit(target, Caller(), Mock(), None, size_of(route, body))

    request = sized(COMPLETIONS, prompt=["x" * 400] * 3, n=2, max_tokens=9)
    assert (request.prompt_tokens, request.sequences, request.max_tokens) == (100, 6, 9)
    for _ in range(100):
        sized(COMPLETIONS, prompt="x" * 400).on_count(200)
    assert sized(COMPLETIONS, prompt="x" * 400).prompt_tokens == pytest.approx(200, abs=2)
    for _ in range(200):
        sized(COMPLETIONS, prompt="x" * 6).on_count(31)
    sizes = [sized(COMPLETIONS, prompt="x" * count).prompt_tokens for count in (6, 28_000)]
    assert sizes == [pytest.approx(31, abs=2), pytest.approx(14_000, rel=0.02)]
    turn = picture("data:image/png;base64," + "A" * 10**6)
    first = sized(CHAT, **turn)
    second = sized(CHAT, messages=[*turn["messages"], {"role": "assistant", "content": "A cat." * 99}])
    assert first.prompt_tokens < 1000 and second.blocks[: len(first.blocks)] == first.blocks != []
