"""Streams that go on from their token ids, and the counts that come with them."""

import asyncio

import pytest

from router.backends.openai.connection import Connection
from router.backends.openai.counts import Counts
from router.backends.openai.dialects import Offer
from router.backends.openai.transcript import Transcript, is_resumable
from router.core.passthrough import CHAT, COMPLETIONS, OpenAiCall
from tests.openai_servers.conftest import counts_of, servers
from tests.support.openai_server import BASE, MockServer, answer, encode, readable
from tests.support.router import serving, sim

TEXT = answer("Once", 12)
USAGE = {"stream_options": {"include_usage": True}}
PROMPTS = {COMPLETIONS: {"prompt": "Once"}, CHAT: {"messages": [{"role": "user", "content": "Once"}]}}


@pytest.fixture(scope="module")
def own(tiny_model):
    with serving({"m": sim(tiny_model, 1)}) as router:
        yield router


def ask(router, route, headers=None, **fields):
    return router.post(route, {"model": "m", "max_tokens": 12, "stream": True} | PROMPTS[route] | fields, headers)


def choices_of(response):
    return [choice for event in response.events for choice in event.get("choices", ())]


def text_of(response):
    return "".join(
        choice["delta"]["content"] if "delta" in choice else choice["text"] for choice in choices_of(response)
    )


def cut_after(mocks, tokens, **mode):
    """Every attempt is cut, so a long answer goes back and forth."""
    for mock in mocks:
        mock.set(after=tokens, **mode)


@pytest.mark.parametrize("route", PROMPTS)
def test_a_resumed_stream_has_the_events_of_an_undisturbed_one(router, mocks, route):
    def events():
        response = ask(router, route, logprobs=1, **USAGE)
        assert len({event["id"] for event in response.events}) == 1
        assert b'token_ids": [' not in response.body and b'token_ids":[' not in response.body
        return [(event["choices"], event.get("usage")) for event in response.events]

    undisturbed = events()
    cut_after(mocks, 5)
    assert events() == undisturbed
    assert sorted(seen["body"]["max_tokens"] for mock in mocks for seen in mock.state["seen"]) == [2, 7, 12, 12]


@pytest.mark.parametrize("route", PROMPTS)
def test_a_router_gives_and_takes_ids_as_vllm_does(own, route):
    def ids_of(response):
        return [token for choice in choices_of(response) for token in choice["token_ids"]]

    fields = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    whole = ask(own, route, **fields)
    prompt = (whole.events[0] if route == CHAT else choices_of(whole)[0])["prompt_token_ids"]
    ids = prompt + ids_of(whole)[:5]
    given = {"kv_transfer_params": {"prompt_token_ids": ids}} if route == CHAT else {"prompt": ids}
    assert ids_of(ask(own, route, max_tokens=7, **fields, **given)) == ids_of(whole)[5:]
    texts = [
        own.post("/detokenize", {"model": "m", "tokens": ids}).json["prompt"]
        for ids in (prompt, prompt + ids_of(whole))
    ]
    assert "Once" in texts[0] and texts[1] == texts[0] + text_of(whole)
    assert own.post("/detokenize", {"model": "m", "tokens": [-1]}).status == 400


def test_a_router_that_is_too_old_to_give_ids_is_asked_for_usage(router, mocks):
    with serving({"m": servers(mocks[0])}) as front:
        mocks[0].set(refuses_ids=True)
        responses = [ask(front, COMPLETIONS) for _ in range(2)]
        assert [(text_of(one), counts_of(front, one)) for one in responses] == [(TEXT, (1, 12))] * 2
    assert ["return_token_ids" in seen["body"] for seen in mocks[0].state["seen"]] == [True, False, False]


def test_a_client_that_asks_for_ids_gets_each_once(router, mocks):
    cut_after(mocks, 5)
    choices = choices_of(ask(router, COMPLETIONS, return_token_ids=True))
    assert [token for choice in choices for token in choice["token_ids"]] == encode(TEXT)
    assert [ids for choice in choices if (ids := choice.get("prompt_token_ids"))] == [encode("Once")]


@pytest.mark.parametrize(("size", "fields"), [(1, {}), (1, {"logprobs": 1}), (3, {})])
def test_a_cut_within_a_character_neither_loses_it_nor_leaks_the_prompt(router, mocks, size, fields):
    cut_after(mocks, 9, wide=True, tokens_per_event=size)
    response = ask(router, CHAT, **fields, **USAGE)
    assert text_of(response) == readable(answer("Once", 12, wide=True))
    assert response.events[-1]["usage"]["completion_tokens"] == 12
    if fields:
        assert sum(len(choice["logprobs"]["tokens"]) for choice in choices_of(response)[1:]) == 12


@pytest.mark.parametrize(
    ("mode", "fields"),
    [
        ({"without": ["kv_transfer_params"]}, {}),
        ({"without": ["detokenize"], "wide": True, "tokens_per_event": 3}, {}),
        ({"without": ["detokenize"]}, {"stop": ["never"]}),
        ({"wide": True, "tokens_per_event": 3}, {"logprobs": True}),
    ],
)
def test_a_stream_that_cannot_go_on_exactly_ends_with_an_error(router, mocks, mode, fields):
    cut_after(mocks, 9, **mode)
    response = ask(router, CHAT, **fields)
    assert "cannot be continued exactly" in response.events[-1]["error"]["message"]
    assert readable(answer("Once", 12, wide="wide" in mode)).startswith(text_of(response))


@pytest.mark.parametrize("stop", [TEXT[25:31], TEXT[37:42], "never"], ids=["across the cut", "after it", "never"])
def test_stop_strings_end_a_resumed_stream_where_they_would_have(router, mocks, stop):
    def ending():
        response = ask(router, CHAT, stop=[stop], **USAGE)
        assert text_of(response) == TEXT.partition(stop)[0] and response.body.endswith(b"[DONE]\n\n")
        return choices_of(response)[-1]["finish_reason"], response.events[-1]["usage"]

    undisturbed = ending()
    cut_after(mocks, 7)
    assert ending() == undisturbed


@pytest.mark.parametrize(
    ("fields", "resumable"),
    [
        ({"temperature": 0.7, "n": 1, "presence_penalty": 0.0, "seed": None, "stop": "xyz", "logprobs": 0}, True),
        ({"seed": 1, "temperature": 0}, True),
        ({"messages": [{"content": [{"type": "text", "text": "Hi"}]}], "max_tokens": None}, True),
        *(({name: 2}, False) for name in ("n", "seed", "frequency_penalty", "min_tokens", "novel")),
        ({"seed": 0}, False),
        ({"echo": True}, False),
        ({"response_format": {"type": "json_object"}}, False),
        ({"tools": [{"type": "function"}]}, False),
        ({"messages": [{"content": [{"type": "image_url"}]}]}, False),
        ({"max_tokens": None}, False),
    ],
)
def test_which_requests_can_be_resumed(fields, resumable):
    assert is_resumable({"stream": True, "max_tokens": 9} | fields) is resumable


@pytest.mark.parametrize(("without", "pausable"), [([], True), (["kv_transfer_params"], False)])
def test_a_chat_may_pause_only_where_the_server_takes_its_ids(router, mocks, without, pausable):
    async def takes_ids():
        connection = Connection(mocks[0].url, None)
        call = Transcript(OpenAiCall(CHAT, {"messages": [], "stream": True}, BASE, None))
        Counts(connection).ask(call, Offer("vllm", [BASE]))
        assert not call.takes_ids()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        connection.close()
        return call.takes_ids()

    mocks[0].set(without=without)
    assert asyncio.run(takes_ids()) is pausable


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "llama.cpp"])
def test_the_log_has_the_servers_counts_and_the_client_gets_no_usage_unasked(dialect):
    with MockServer(dialect) as mock, serving({"m": servers(mock)}) as router:
        mock.set(tokens_per_event=4, wide=True)
        messages = [{"role": "user", "content": "漢字" * 20}]
        for fields in ({}, {"seed": 1}, {"stream": False}):
            response = ask(router, CHAT, messages=messages, **fields)
            assert all(event["choices"] and not event.get("usage") for event in response.events)
            assert counts_of(router, response) == (30, 12)
