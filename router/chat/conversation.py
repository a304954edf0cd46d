"""From a chat request to its prompt's text."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from router.chat.request import Chat
from router.chat.templates import ChatTemplate, ChatTemplates, Message
from router.chat.tools import ToolUse, plan_tools
from router.core.errors import invalid, quote
from router.core.json import convert
from router.model.tokenizer import TokenizerSource

_LARGEST_INLINE_BYTES = 4096
_ROLES = ("system", "developer", "user", "assistant", "tool")

# By identity, so that a model which is loaded again from the same folder has its files read again.
_templates: dict[int, tuple[TokenizerSource, asyncio.Future[ChatTemplates]]] = {}
# Rendering holds the interpreter's lock, so more threads would only take more turns from the event loop.
_thread = ThreadPoolExecutor(1, "chat")


class Conversation(NamedTuple):
    text: str
    tools: ToolUse | None


class _Part(Struct):
    type: str
    text: str | None = None


class _Called(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    function: _Called


class _Message(Struct):
    role: str
    content: str | list[_Part] = ""
    tool_calls: list[_Call] = []


async def render_for(tokenizer: TokenizerSource, chat: Chat, size_bytes: int) -> Conversation:
    loop = asyncio.get_running_loop()
    if (loading := _templates.get(id(tokenizer))) is None:
        loading = _templates[id(tokenizer)] = tokenizer, loop.run_in_executor(None, ChatTemplates, tokenizer)
    templates = await asyncio.shield(loading[1])
    if size_bytes <= _LARGEST_INLINE_BYTES:
        return render(templates, chat)
    return await loop.run_in_executor(_thread, render, templates, chat)


def render(templates: ChatTemplates, chat: Chat) -> Conversation:
    template = templates.choose(chat.chat_template, bool(chat.tools) and chat.tool_choice != "none")
    tools = plan_tools(chat, template)
    messages = [_message(given, f"'messages[{index}]'", template) for index, given in enumerate(chat.messages)]
    variables = _variables(chat, template) | ({"tools": chat.tools} if tools else {})
    return Conversation(template.render(messages, variables, chat.continue_final_message), tools)


def _variables(chat: Chat, template: ChatTemplate) -> dict[str, Any]:
    for name in ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"):
        if name in chat.chat_template_kwargs:
            raise invalid(f"'chat_template_kwargs' may not set '{name}'; it is a field of the request")
    if chat.add_generation_prompt and chat.continue_final_message:
        raise invalid("'add_generation_prompt' starts a new message, so 'continue_final_message' cannot be true too")
    starts = chat.add_generation_prompt is not False and not chat.continue_final_message
    variables = chat.chat_template_kwargs | {"add_generation_prompt": starts}
    for name in ("reasoning_effort", "documents"):
        if value := getattr(chat, name):
            if name not in template.variables:
                raise invalid(f"'{name}' cannot be honoured: this model's chat template has no place for it")
            variables[name] = value
    return variables


def _message(given: Message, where: str, template: ChatTemplate) -> Message:
    """As templates expect it: no nulls, text as one string, and a call's arguments as an object."""
    message = {key: value for key, value in given.items() if value is not None and value != []}
    read = convert(message, _Message, where)
    for name in ("audio", "function_call"):
        if name in message:
            raise invalid(f"{where} has '{name}', which this server cannot honour")
    # Many templates drop a message whose role they do not know.
    if f"'{read.role}'" not in template.source and f'"{read.role}"' not in template.source:
        if read.role not in _ROLES:
            raise invalid(f"{where} has the role {quote(read.role)}; use one of: {', '.join(_ROLES)}")
        message["role"] = "system" if read.role == "developer" else read.role
    message["content"] = read.content if isinstance(read.content, str) else _text(read.content, where)
    if read.tool_calls:
        if "tool_calls" not in template.source:
            raise invalid(f"{where} has 'tool_calls', and this model's chat template has no place for them")
        message["tool_calls"] = [
            call | {"function": {"name": one.function.name, "arguments": _arguments(one.function.arguments, where)}}
            for call, one in zip(message["tool_calls"], read.tool_calls, strict=True)
        ]
    return message


def _text(parts: list[_Part], where: str) -> str:
    for part in parts:
        if part.type != "text" or part.text is None:
            raise invalid(f"{where} has a part of type {quote(part.type)}; only parts with 'text' can be read")
    return "\n".join(part.text or "" for part in parts)


def _arguments(given: str | dict[str, Any] | None, where: str) -> object:
    try:
        return msgspec.json.decode(given) if given and isinstance(given, str) else given or {}
    except ValueError as error:
        raise invalid(f"{where} has a tool call whose 'arguments' are not JSON: {quote(given)}") from error
