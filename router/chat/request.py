"""A chat, whichever API it came in. Messages and tools have the form that chat templates expect, which is OpenAI's."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

_MOST_MESSAGES = 16_384
_MOST_TOOLS = 1024


class Chat(Struct, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=_MOST_MESSAGES)]
    tools: Annotated[list[dict[str, Any]], Meta(max_length=_MOST_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    documents: list[dict[str, Any]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    response_format: dict[str, Any] | None = None
