"""The official SDK, and a model whose template has tools."""

import json

import openai

from tests.support.files import write_tiny_model

HELLO = [{"role": "user", "content": "Hello there"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "<b>é</b>", "parameters": SCHEMA}}
TOOL_TEMPLATE = """\
{% if tools %}
    {% for tool in tools %}
{{ tool | tojson(indent=2) }}
    {% endfor %}
{% endif %}
{% for message in messages %}
    {% if message.content == "raise" %}{{ raise_exception("told to raise") }}{% endif %}
    {% if message.content == "skip" %}{% continue %}{% endif %}
{{ bos_token }}{{ message.role }}{{ message.reasoning_content }}
{% generation %}{{ message.content | trim }}{% endgeneration %}
    {% for call in message.tool_calls %}
<tool_call>{{ call.function | tojson }}</tool_call>
    {% endfor %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}assistant {{ mood }} {{ strftime_now("%%") }}{% endif %}
"""
# Three special tokens are renamed, so that a bias on them can make a model write a call.
CALL_TOKENS = {3: "<tool_call>", 4: '{"name": "weather", "arguments": {"city": "Oslo"}}', 5: "</tool_call>"}


def sdk(router, key="none", kind=openai.OpenAI):
    return kind(base_url=f"{router.url}/v1", api_key=key, max_retries=0)


def write_tool_model(folder):
    """Its tokenizer also adds a start token, as Llama's does."""
    write_tiny_model(folder)
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        if text := CALL_TOKENS.get(token["id"]):
            tokenizer["model"]["vocab"][text] = tokenizer["model"]["vocab"].pop(token["content"])
            token["content"] = text
    start, first = "<|im_start|>", {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": start, "type_id": 0}}, first],
        "pair": [first, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {start: {"id": start, "ids": [1], "tokens": [start]}},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
