"""Prompts and answers are those of transformers."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from router.chat.conversation import render
from router.chat.request import Chat
from router.chat.templates import ChatTemplates
from router.core.errors import RequestError
from router.model.tokenizer import TokenizerSource
from tests.openai_api.support import HELLO, TOOL_TEMPLATE, WEATHER, sdk
from tests.support.reference import reference_tokens
from tests.support.router import serving

BEGUN = [*HELLO, {"role": "assistant", "content": "Well, ", "reasoning": "hm"}]


def ours(folder, messages, **fields):
    return render(ChatTemplates(TokenizerSource(str(folder))), Chat(messages=messages, **fields)).text


def called(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "skip"}]


@pytest.fixture(scope="module")
def tokenizers(tiny_model, tool_model):
    return {folder: AutoTokenizer.from_pretrained(folder) for folder in (tiny_model, tool_model)}


def test_templates_render_as_in_transformers(tokenizers):
    for folder, tokenizer in tokenizers.items():

        def theirs(messages, tokenizer=tokenizer, **options):
            return tokenizer.apply_chat_template(messages, tokenize=False, **options)

        assert ours(folder, HELLO, chat_template_kwargs={"mood": "<é>"}) == theirs(
            HELLO, add_generation_prompt=True, mood="<é>"
        )
        assert ours(folder, BEGUN, add_generation_prompt=False) == theirs(BEGUN)
        assert ours(folder, BEGUN, continue_final_message=True) == theirs(BEGUN, continue_final_message=True)
        parts = [{"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
        assert ours(folder, parts, add_generation_prompt=False) == theirs([{"role": "system", "content": "a\nb"}])


def test_tools_and_calls_render_as_in_transformers(tokenizers, tool_model):
    expected = tokenizers[tool_model].apply_chat_template(
        called({"z": "<é>", "a": 1}), tools=[WEATHER], tokenize=False, add_generation_prompt=True
    )
    assert ours(tool_model, called('{"z": "<é>", "a": 1}'), tools=[WEATHER]) == expected


def test_named_templates_are_chosen_and_files_win(tmp_path):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": TOOL_TEMPLATE}]
    with pytest.raises(RequestError, match="no chat template"):
        ours(tmp_path, HELLO)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert ours(tmp_path, HELLO) == "plain"
    assert "weather" in ours(tmp_path, HELLO, tools=[WEATHER])
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    (tmp_path / "additional_chat_templates").mkdir()
    shutil.copy(tmp_path / "chat_template.jinja", tmp_path / "additional_chat_templates/rag.jinja")
    assert ours(tmp_path, HELLO) == ours(tmp_path, HELLO, chat_template="rag") == "a\nb"


def test_a_template_runs_in_the_sandbox(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__name__ }}")
    with pytest.raises(RequestError, match="unsafe"):
        ours(tmp_path, HELLO)


def test_a_real_chat_is_that_of_transformers(tokenizers, tool_model):
    tokenizer = tokenizers[tool_model]
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    with serving({"real": {"engine": "torch", "model": str(tool_model), "replicas": 1}}, wait=False) as router:
        tokens = reference_tokens(tool_model, prompt, 12, end_ids=(2,))
        router.wait_ready()
        with sdk(router) as client:
            assert [model.id for model in client.models.list()] == ["real"]
            answer = client.chat.completions.create(
                model="real", messages=HELLO, max_tokens=12, temperature=0, logprobs=True, top_logprobs=3
            )
    assert prompt[:2].count(1) == 1 and answer.usage.prompt_tokens == len(prompt)
    assert answer.choices[0].message.content == tokenizer.decode(tokens, skip_special_tokens=True)
    for entry in answer.choices[0].logprobs.content:
        assert len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob == entry.logprob < 0
