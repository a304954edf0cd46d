"""Guides and tool calls: end to end on the stand-in for TensorRT-LLM, and each model's form alone."""

import json

import openai
import pytest

from router.chat.conversation import render
from router.chat.request import Chat
from router.chat.templates import ChatTemplates
from router.chat.tool_calls import CallFinder, Style, style_of
from router.model.tokenizer import find_tokenizer
from tests.openai_api.support import HELLO, SCHEMA, WEATHER

NAMED = {"type": "function", "function": {"name": "weather"}}
# Each token is likeliest until it has been used: the three of a call, and then the end.
WRITES_A_CALL = {"logit_bias": {3: 100, 4: 99.5, 5: 99, 2: 98.5}, "frequency_penalty": 2, "temperature": 0}


def ask(client, streamed, **asked):
    asked = {"model": "tools", "messages": HELLO, "max_tokens": 200} | asked
    if not streamed:
        return client.chat.completions.create(**asked).choices[0]
    with client.chat.completions.stream(**asked) as stream:
        return stream.get_final_completion().choices[0]


@pytest.mark.parametrize("streamed", [False, True])
def test_response_format_guides_the_answer(client, streamed):
    schema = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
    assert json.loads(ask(client, streamed, response_format=schema).message.content) == {"city": "a", "days": 1}
    assert ask(client, streamed, response_format={"type": "json_object"}).message.content == "{}"


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("asked", "arguments"),
    [
        (WRITES_A_CALL, {"city": "Oslo"}),
        ({"tool_choice": NAMED}, {"city": "a", "days": 1}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"city": "a", "days": 1}),
    ],
)
def test_a_call_is_made_and_can_be_answered(client, streamed, asked, arguments):
    choice = ask(client, streamed, tools=[WEATHER], **asked)
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", arguments)
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    after = ask(client, False, tools=[WEATHER], messages=messages, max_tokens=4, temperature=0)
    assert after.message.content and not after.message.tool_calls


def test_tool_choice_none_calls_nothing(client):
    assert not ask(client, False, tools=[WEATHER], tool_choice="none", **WRITES_A_CALL).message.tool_calls


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "'other'"),
        ({"tools": [], "tool_choice": "required"}, "needs 'tools'"),
        ({"tools": [{"type": "custom"}]}, "'custom'"),
        ({"tools": [{"type": "function", "function": {"name": "a", "strict": True}}]}, "'strict'"),
        ({"response_format": {"type": "json_object"}}, "'response_format'"),
    ],
)
def test_tools_that_cannot_be_honoured_are_refused(client, asked, named):
    with pytest.raises(openai.BadRequestError) as refused:
        ask(client, False, **{"tools": [WEATHER]} | asked)
    assert named in refused.value.body["message"]


def test_references_still_resolve_inside_the_guide_for_required(tool_model):
    schema = {"properties": {"at": {"$ref": "#/$defs/Place"}}, "$defs": {"Place": SCHEMA}}
    tools = [WEATHER, {"type": "function", "function": {"name": "go", "parameters": schema}}]
    fields = Chat(messages=HELLO, tools=tools, tool_choice="required")
    guide = json.loads(render(ChatTemplates(find_tokenizer(tool_model, False)), fields).tools.guide.source)
    for key in guide["items"]["anyOf"][1]["properties"]["arguments"]["properties"]["at"]["$ref"].split("/")[1:]:
        guide = guide[key]
    assert guide == SCHEMA


F, G = '{"name": "f", "arguments": {"a": "</tool_call>"}}', '{"name": "g", "parameters": {}}'
BOTH = [("f", {"a": "</tool_call>"}), ("g", {})]


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("style", "answer", "content", "calls"),
    [
        (Style.HERMES, f"Sure.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "Sure.", BOTH),
        (Style.HERMES, f"<tool_call>{F}</tool_call> Done", "Done", BOTH[:1]),
        (Style.HERMES, "a <b and <tool ", None, []),
        (Style.HERMES, 'Cut <tool_call>{"name": "f", "argu', None, []),
        (Style.HERMES, "Cut <tool_call>", None, []),
        (Style.MISTRAL, f"[TOOL_CALLS] [{F}, {G}]", "", BOTH),
        (Style.MISTRAL, 'Hm[TOOL_CALLS]f[ARGS]{"a": "</tool_call>"}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{}', "Hm", BOTH),
        (Style.JSON, f"\n{F}; {G}", "", BOTH),
        (Style.JSON, f"[{F}, {G}]", "", BOTH),
        (Style.JSON, '{"name": "Ada", "parameters": {}}', None, []),
        (Style.JSON, f" Write {G}", None, []),
        (Style.JSON, "[]", None, []),
    ],
)
def test_calls_are_found_however_the_text_is_cut(style, answer, content, calls, size):
    finder = CallFinder(style, {"f", "g"}, parallel=True)
    pieces = [finder.add(answer[at : at + size], at + size >= len(answer)) for at in range(0, len(answer), size)]
    found = [call["function"] for _, made in pieces for call in made]
    assert [(call["name"], json.loads(call["arguments"])) for call in found] == calls
    said = "".join(text for text, _ in pieces)
    assert said == answer if content is None else said.strip() == content


def test_text_is_not_held_back_and_one_call_can_be_the_limit():
    finder = CallFinder(Style.HERMES, {"f", "g"}, parallel=False)
    assert finder.add("Let me see <tool", False) == ("Let me see", [])
    assert len(finder.add(f"_call>{F}</tool_call><tool_call>{G}</tool_call>", True)[1]) == 1


def test_a_form_that_cannot_be_read_has_no_style():
    templates = ["[TOOL_CALLS]", "<tool_call>", 'ipython "parameters"', "<tool_call><function=", "tools"]
    assert list(map(style_of, templates)) == [Style.MISTRAL, Style.HERMES, Style.JSON, None, None]
