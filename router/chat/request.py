"""A chat, whichever API it came in. Messages and tools have the form that chat templates expect, which is OpenAI's."""

from typing import Any, Literal

from msgspec import Struct


class Chat(Struct, kw_only=True):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    documents: list[dict[str, Any]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    guided: bool = False  # the answer must have a format of its own, such as JSON
