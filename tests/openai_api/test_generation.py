"""Completions and chats through the official SDK."""

import json

import openai
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from router.api.openai.fields import FIELD_NAMES, ChatFields, CompletionFields
from router.model.tokenizer import find_tokenizer, load_tokenizer
from tests.openai_api.support import HELLO, WEATHER, sdk

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on /v1/completions

PROMPT = "Machine learning is"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BODIES = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": PROMPT}}


def complete(client, model="tiny", prompt=PROMPT, **extra):
    return client.completions.create(model=model, prompt=prompt, extra_body=extra)


def text(client, **extra):
    return complete(client, **extra).choices[0].text


def test_a_completion_is_tritons_answer_without_the_prompt(router, client):
    raw = client.completions.with_raw_response.create(
        model="gpt-4", prompt=PROMPT, extra_headers={"x-request-id": "a1"}
    )
    answer = raw.parse()
    assert answer.choices[0].text == router.text(PROMPT, "tiny", max_tokens=16)
    assert (answer.model, answer.choices[0].finish_reason) == ("gpt-4", "length")
    assert answer.usage.to_dict() == {"prompt_tokens": 3, "completion_tokens": 16, "total_tokens": 19}
    assert (raw.headers["x-request-id"], raw.headers["x-router-worker"]) == ("a1", router.workers[0]["id"])
    assert text(client, echo=True) == PROMPT + answer.choices[0].text


def test_each_prompt_has_n_choices_in_order(client, tiny_model):
    tokenizer, prompts = load_tokenizer(find_tokenizer(tiny_model, False)), [PROMPT, "Rain"]
    alone, ids = [text(client, prompt=one) for one in prompts], [tokenizer.encode(one, True) for one in prompts]
    assert alone[0] != alone[1] == text(client, prompt=ids[1])
    for batch in (prompts, ids):
        answer = complete(client, prompt=batch, n=2)
        assert [(one.index, one.text) for one in answer.choices] == list(enumerate(2 * alone[:1] + 2 * alone[1:]))
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (sum(map(len, ids)), 64)


def test_a_streamed_completion_joins_to_the_whole_one(router, client):
    body = {"model": "tiny", "prompt": ["100%", 'say ""'], "echo": True, "max_tokens": 40}
    response = router.post(COMPLETIONS, body | {"stream": True, "stream_options": {"include_usage": True}})
    *pieces, last = response.events
    whole = complete(client, **body)
    for choice in whole.choices:
        own = [event["choices"][0] for event in pieces if event["choices"][0]["index"] == choice.index]
        assert "".join(piece["text"] for piece in own) == choice.text
        assert [piece["finish_reason"] for piece in own] == [None] * (len(own) - 1) + ["length"]
    assert all(event["usage"] is None for event in pieces)
    assert (last["choices"], last["usage"]) == ([], whole.usage.to_dict())
    assert response.body.endswith(b"data: [DONE]\n\n") and response.body.count(b"[DONE]") == 1
    assert response.worker and response.headers["x-accel-buffering"] == "no"


async def test_a_streamed_chat_joins_to_the_whole_one(router):
    asked = {"model": "tiny", "messages": HELLO, "max_completion_tokens": 30, "n": 2, "logprobs": True}
    async with sdk(router, kind=openai.AsyncOpenAI) as client:
        whole = await client.chat.completions.create(**asked)
        stream = await client.chat.completions.create(**asked, stream=True)
        pieces = [chunk.choices[0] async for chunk in stream if chunk.choices[0].index == 1]
    assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
    assert "".join(piece.delta.content for piece in pieces) == whole.choices[1].message.content
    assert [entry for piece in pieces for entry in piece.logprobs.content] == whole.choices[1].logprobs.content
    assert len(whole.choices[1].logprobs.content) == 30


def test_a_chat_may_fill_the_room_that_is_left(client):
    answer = client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": " word" * 1980}])
    assert answer.usage.total_tokens == 2048


def test_stops_are_left_out_unless_asked_for(client, tiny_model):
    plain = complete(client, logprobs=0).choices[0]
    at, token = plain.logprobs.text_offset[5], plain.logprobs.tokens[5]
    stop = plain.text[at : at + 8]
    ids = load_tokenizer(find_tokenizer(tiny_model, False)).encode(token, False)
    for asked, kept in (({"stop": stop}, stop), ({"stop": ["\0", stop]}, stop), ({"stop_token_ids": ids}, token)):
        choice = complete(client, **asked).choices[0]
        assert (choice.text, choice.finish_reason) == (plain.text[:at], "stop")
        assert text(client, **asked, include_stop_str_in_output=True) == plain.text[:at] + kept
    assert token not in complete(client, bad_words=[token], logprobs=0).choices[0].logprobs.tokens


def test_sampling_is_on_by_default_and_a_seed_repeats_it(client):
    def answer(**extra):
        return text(client, model="tools", **extra)

    assert answer(seed=-5) == answer(seed=-5, top_k=-1) != answer(seed=6)
    assert answer(temperature=0) == answer(top_k=1) != answer(seed=6)


def test_adapters_are_chosen_by_name_or_number(router, client):
    assert text(client, model="legal") == text(client, lora_name="legal") == router.text(PROMPT, "legal", max_tokens=16)
    assert len({text(client), text(client, model="legal"), text(client, lora_task_id=7)}) == 3
    with pytest.raises(openai.NotFoundError):
        text(client, lora_name="absent")


def test_nulls_labels_and_features_that_are_off_change_nothing(client):
    nulls = dict.fromkeys({*CompletionFields.__struct_fields__, "unknown"} - {"model", "prompt"})
    assert text(client, **nulls, user="u", metadata={"a": "b"}, best_of=1, store=False) == text(client)


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        (COMPLETIONS, {"suffix": "x"}, "'suffix'"),
        (COMPLETIONS, {"cache_salt": 1}, "cache_salt"),
        (COMPLETIONS, {"top_p": 2}, "'top_p'"),
        (COMPLETIONS, {"max_tokens": 0}, "'max_tokens'"),
        (COMPLETIONS, {"temperature": "hot"}, "temperature"),
        (COMPLETIONS, {"temperature": 10**400}, "temperature"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "'prompt'"),
        (COMPLETIONS, {"prompt": [10**30]}, "'prompt'"),
        (COMPLETIONS, {"prompt": ["a"] * 600, "n": 2}, "'n'"),
        (COMPLETIONS, {"echo": True, "logprobs": 1}, "'echo'"),
        (COMPLETIONS, {"logit_bias": {"5": 1}}, "'logit_bias'"),
        (COMPLETIONS, {"stop_token_ids": [-1]}, "'stop_token_ids'"),
        (COMPLETIONS, {"model": "legal", "lora_task_id": 7}, "'lora_task_id'"),
        (COMPLETIONS, {"model": "tools", "lora_name": "legal"}, "'lora_name'"),
        (CHAT, {"max_completion_tokens": 5000}, "'max_completion_tokens'"),
        (CHAT, {"response_format": {"type": "json_object"}}, "'response_format'"),
        (CHAT, {"tools": [WEATHER]}, "'tools'"),
        (CHAT, {"reasoning_effort": "low"}, "'reasoning_effort'"),
        (CHAT, {"top_logprobs": 2}, "'top_logprobs'"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "'chat_template'"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "'chat_template_kwargs'"),
        (CHAT, {"messages": [{"role": "usr", "content": "a"}]}, "'usr'"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url'"),
        (CHAT, {"messages": HELLO * 16_000}, "'messages'"),
        (CHAT, {"model": "tools", "messages": [{"role": "user", "content": "raise"}]}, "told to raise"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_honoured_is_refused_by_name(router, route, fields, named, stream):
    response = router.post(route, {"model": "tiny", "stream": stream} | BODIES[route] | fields)
    assert (response.status, response.json["error"]["type"]) == (400, "invalid_request_error")
    assert named in response.json["error"]["message"]


def test_a_deep_tool_is_served_or_refused(router):
    for depth in (100, 900, 5000):
        body = json.dumps({"model": "tools", "messages": HELLO, "tools": [WEATHER], "tool_choice": "required"})
        response = router.post(CHAT, body.replace('"integer"', "[" * depth + "]" * depth).encode())
        assert response.status == (200 if depth == 100 else 400), response.body


WORDS = st.sampled_from(["role", "content", "type", "text", "user", "function", "name", "tool_calls", "required", "1"])
SCALARS = st.none() | st.booleans() | st.integers(-2, 4) | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(SCALARS | WORDS, lambda v: st.lists(v, max_size=3) | st.dictionaries(WORDS, v), max_leaves=6)
MESSAGES = st.lists(st.dictionaries(WORDS, VALUES, max_size=2).map(HELLO[0].__or__), min_size=1, max_size=2)


@pytest.mark.parametrize(("route", "kind"), [(CHAT, ChatFields), (COMPLETIONS, CompletionFields)])
@seed(1)
@settings(max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_json_gives_a_result_or_a_clean_refusal(router, route, kind, data):
    bases = [{"model": "tiny"}, {"model": "tools"} | ({"tools": [WEATHER]} if route == CHAT else {})]
    body = data.draw(st.sampled_from(bases)) | BODIES[route] | {"max_tokens": 2}
    if route == CHAT:
        body["messages"] = data.draw(st.just(HELLO) | MESSAGES)
    changes = st.dictionaries(st.sampled_from(sorted(FIELD_NAMES[kind])), SCALARS | VALUES, min_size=1, max_size=2)
    body = data.draw(VALUES) if data.draw(st.integers(0, 9)) == 9 else body | data.draw(changes)
    response = router.post(route, json.dumps(body).encode())
    if response.status != 200:
        assert response.status in (400, 404) and response.json["error"]["message"], response.body
    else:
        assert response.body.endswith(b"[DONE]\n\n") if body.get("stream") else response.json["choices"]
