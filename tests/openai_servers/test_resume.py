"""Streams that go on from their token ids, and the counts that come with them."""

import asyncio

import pytest

from router.backends.openai.counts import Counts
from router.backends.openai.dialects import Offer
from router.backends.openai.transcript import Transcript
from router.core.passthrough import CHAT, COMPLETIONS, OpenAiCall
from router.protocols.openai_requests import is_extendable, is_repeatable
from router.transport.http_client import Connection
from tests.openai_servers.conftest import counts_of, servers
from tests.support.cutting import gist_of
from tests.support.openai_server import BASE, SPECIAL, MockServer, answer, encode, readable
from tests.support.router import serving, sim

TEXT = answer("Once", 12)
USAGE = {"stream_options": {"include_usage": True}}
PROMPTS = {COMPLETIONS: {"prompt": "Once"}, CHAT: {"messages": [{"role": "user", "content": "Once"}]}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "auto"}
# Reasoning, content and two calls. The prompt is one token, and a parser holds back the end of "ab.\n".
MARKS = {1: "[th]", 4: "ab.\n", 7: "[/t]", 9: "cd.\n", 12: "[cl]", 16: "[/c]", 17: "[cl]", 20: "[/c]"}
PARSED = {"marks": MARKS, "stops_at": 22}


@pytest.fixture(scope="module")
def own(tiny_model):
    with serving({"m": sim(tiny_model, 1)}) as router:
        yield router


@pytest.fixture(scope="module")
def _lone():
    with MockServer() as mock, serving({"m": servers(mock)}) as router:
        yield router, mock


@pytest.fixture
def lone(_lone):
    _lone[1].set(reset=True)
    return _lone


def cut_once(mock, tokens, **afterwards):
    mock.set(after=tokens, afterwards={"after": None} | afterwards)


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


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "trtllm-serve"])
def test_a_router_is_asked_for_ids_only_if_its_servers_give_them(dialect):
    """SGLang and trtllm-serve would refuse the request."""
    with MockServer(dialect) as mock, serving({"m": servers(mock)}) as back, serving({"m": servers(back)}) as front:
        response = ask(front, CHAT)
        assert response.status == 200, response.body
        assert (text_of(response), counts_of(front, response)) == (TEXT, (1, 12))
        assert [("return_token_ids" in seen["body"]) for seen in mock.state["seen"]] == [dialect == "vllm"]


def test_a_minimum_that_has_been_reached_is_not_asked_for_again(router, mocks):
    cut_after(mocks, 7)
    assert text_of(ask(router, COMPLETIONS, min_tokens=1)) == TEXT
    bodies = [seen["body"] for mock in mocks for seen in mock.state["seen"]]
    assert {body["max_tokens"]: body.get("min_tokens") for body in bodies} == {12: 1, 5: None}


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
def test_a_stream_that_cannot_go_on_from_its_ids_is_replayed_if_greedy_or_else_ends(lone, mode, fields):
    router, mock = lone
    mock.set(**mode)
    cut_once(mock, 9)
    assert text_of(ask(router, CHAT, temperature=0, **fields)) == readable(answer("Once", 12, wide="wide" in mode))
    cut_once(mock, 9)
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


def test_text_held_for_a_stop_string_is_found_after_a_special_token(router, mocks):
    cut_after(mocks, 7, marks={2: SPECIAL})
    assert text_of(ask(router, CHAT, stop="never")) == answer("Once", 12, marks={"2": SPECIAL}).replace(SPECIAL, "")
    cut_after(mocks, 7, marks={6: SPECIAL})
    response = ask(router, CHAT, stop="never")
    assert "is not known" in response.events[-1]["error"]["message"] and "|" not in text_of(response)


@pytest.mark.parametrize("fields", [{}, {"stop": "xyz"}])
def test_text_that_a_parser_held_back_in_a_plain_chat_is_not_lost(lone, fields):
    router, mock = lone
    mock.set(marks=(marks := {"5": "a\n\n\n", "99": "[th]"}))
    cut_once(mock, 5)
    assert gist_of(ask(router, CHAT, **fields))["content"] == answer("Once", 12, marks=marks)


def test_a_special_token_at_the_cut_is_not_taken_for_held_text(lone):
    router, mock = lone
    mock.set(marks={"6": SPECIAL}, tokens_per_event=2)
    cut_once(mock, 6)
    assert text_of(ask(router, CHAT)) == answer("Once", 12, marks={"6": SPECIAL}).replace(SPECIAL, "")


@pytest.mark.parametrize(
    ("mode", "fields"),
    [
        ({}, TOOLS),
        ({}, TOOLS | {"logprobs": True, "return_token_ids": True}),
        ({"without": ["detokenize"]}, TOOLS),
        ({"parser_reads_prompt": False}, TOOLS | {"temperature": 0}),
        ({}, TOOLS | {"stop": "z"}),
    ],
)
def test_reasoning_and_calls_go_on_wherever_they_are_cut(lone, mode, fields):
    router, mock = lone
    mock.set(**PARSED, **mode)
    undisturbed = gist_of(ask(router, CHAT, max_tokens=30, **fields, **USAGE))
    assert undisturbed["finishes"] == ["tool_calls"] and undisturbed["reasoning"] and len(undisturbed["calls"]) == 2
    for tokens in range(1, 21):
        cut_once(mock, tokens)
        assert gist_of(ask(router, CHAT, max_tokens=30, **fields, **USAGE)) == undisturbed, tokens


def test_the_next_server_may_put_its_tokens_in_other_events(lone):
    router, mock = lone
    mock.set(**PARSED)
    undisturbed = gist_of(ask(router, CHAT, max_tokens=30, logprobs=True, **TOOLS))
    for tokens in (6, 14, 18):
        mock.set(tokens_per_event=1)
        cut_once(mock, tokens, tokens_per_event=4)
        assert gist_of(ask(router, CHAT, max_tokens=30, logprobs=True, **TOOLS)) == undisturbed


@pytest.mark.parametrize(
    ("tokens", "goes_on"), [(5, True), (10, True), (14, False)], ids=["reasoning", "content", "call"]
)
def test_a_sampled_answer_goes_on_except_within_a_call_that_is_not_repeated(lone, tokens, goes_on):
    router, mock = lone
    marks = {1: "[th]", 7: "[/t]"} | ({} if goes_on else {12: "[cl]"})
    mock.set(sampled=True, marks=marks)
    cut_once(mock, tokens)
    response = ask(router, CHAT, max_tokens=tokens + 4, **TOOLS)
    if goes_on:
        gist = gist_of(response)
        assert (len(gist["reasoning"]), len(gist["content"])) == (4 * 5, 4 * (tokens - 3))
    else:
        assert "did not repeat" in response.events[-1]["error"]["message"]
        assert sum(len(choice["delta"].get("tool_calls", ())) for choice in choices_of(response)) == 2


@pytest.mark.parametrize("route", PROMPTS)
def test_a_request_that_cannot_take_its_ids_as_a_prompt_is_replayed_and_checked(lone, route):
    router, mock = lone
    fields = {"seed": 1, "frequency_penalty": 1, "logprobs": 1} | USAGE
    undisturbed = ask(router, route, **fields)
    cut_once(mock, 5)
    replayed = ask(router, route, **fields)
    assert (choices_of(replayed), replayed.events[-1]["usage"]) == (
        choices_of(undisturbed),
        undisturbed.events[-1]["usage"],
    )
    assert {seen["body"]["max_tokens"] for seen in mock.state["seen"]} == {12}
    cut_once(mock, 5, sampled=True)
    differing = ask(router, route, **fields)
    assert "did not repeat" in differing.events[-1]["error"]["message"] and len(text_of(differing)) == 4 * 5


def test_sglang_goes_on_with_a_completion_but_not_with_a_chat():
    with MockServer("sglang") as mock, serving({"m": servers(mock)}) as router:
        mock.set(after=7)
        response = ask(router, COMPLETIONS)
        assert (text_of(response), counts_of(router, response)) == (TEXT, (1, 12))
        assert mock.state["seen"][-1]["body"]["prompt"] == encode("Once" + TEXT[:28])
        assert "cannot be continued" in ask(router, CHAT).events[-1]["error"]["message"]
        mock.set(without=["return_token_ids"])
        assert "cannot be continued" in ask(router, COMPLETIONS).events[-1]["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "repeatable"),
    [
        *((fields, True) for fields in ({"temperature": 0}, {"top_k": 1}, {"seed": 0})),
        ({"temperature": 0.7}, False),
        ({"seed": 1, "echo": True}, False),
        ({"seed": 1, "include_reasoning": False}, False),
    ],
)
def test_which_requests_can_be_replayed(fields, repeatable):
    assert is_repeatable(fields) is repeatable


@pytest.mark.parametrize(
    ("fields", "resumable"),
    [
        ({"temperature": 0.7, "n": 1, "presence_penalty": 0.0, "seed": None, "stop": "xyz", "logprobs": 0}, True),
        ({"seed": 1, "temperature": 0}, True),
        ({"messages": [{"content": [{"type": "text", "text": "Hi"}]}], "max_tokens": None}, True),
        *(({name: 2}, False) for name in ("n", "seed", "frequency_penalty", "min_tokens", "novel")),
        ({"service_tier": "auto", "bad_words": [], "modalities": ["text"], "min_tokens": 1}, True),
        ({"json_schema": {}}, False),
        ({"seed": 0}, False),
        ({"echo": True}, False),
        ({"response_format": {"type": "json_object"}}, False),
        (TOOLS, True),
        (TOOLS | {"tool_choice": "required"}, False),
        ({"messages": [{"content": [{"type": "image_url"}]}]}, False),
        ({"max_tokens": None}, False),
    ],
)
def test_which_requests_can_be_resumed(fields, resumable):
    assert is_extendable({"max_tokens": 9} | fields) is resumable


@pytest.mark.parametrize(
    ("without", "fields", "pausable"),
    [
        (["detokenize"], {}, True),
        (["kv_transfer_params"], {}, False),
        ([], {"stop": "x"}, True),
        (["detokenize"], {"stop": "x"}, False),
        ([], TOOLS, False),
        ([], {"seed": 1}, False),
    ],
)
def test_a_chat_may_pause_only_where_it_is_sure_to_go_on(router, mocks, without, fields, pausable):
    async def takes_ids():
        connection = Connection(mocks[0].url, None)
        call = Transcript(OpenAiCall(CHAT, {"messages": [], "stream": True} | fields, BASE, None))
        Counts(connection).ask(call, Offer("vllm", [BASE], gives_ids=True))
        assert not call.can_pause()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        connection.close()
        return call.can_pause()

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
