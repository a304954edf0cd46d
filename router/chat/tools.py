"""What `tools` and `tool_choice` ask of an answer: a guide to steer it, and a way to read it."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from router.chat.request import Chat
from router.chat.templates import ChatTemplate
from router.chat.tool_calls import CallFinder, NamedCall, Reader, Style, style_of
from router.core.errors import invalid, quote
from router.core.json import convert, to_json
from router.core.messages import Guide


class ToolUse(NamedTuple):
    reader: Callable[[], Reader]  # makes one for each answer
    guide: Guide | None = None
    needs_special_tokens: bool = False


class _Function(Struct):
    name: str
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def schema(self) -> dict[str, Any]:
        return self.parameters or {"type": "object", "properties": {}}


class _Tool(Struct):
    type: Literal["function"]
    function: _Function


def plan_tools(chat: Chat, template: ChatTemplate) -> ToolUse | None:
    """None if the answer is to call nothing."""
    choice, parallel = chat.tool_choice, chat.parallel_tool_calls
    if choice == "none" or (choice == "auto" and not chat.tools):
        return None
    functions = {tool.function.name: tool.function for tool in convert(chat.tools, list[_Tool], "'tools'")}
    if not functions:
        raise invalid("'tool_choice' needs 'tools'")
    if "tools" not in template.variables:
        raise invalid("'tools' cannot be honoured: this model's chat template has no place for them")
    if isinstance(choice, dict):
        name = convert(choice, _Tool, "'tool_choice'").function.name
        if name not in functions:
            raise invalid(f"'tool_choice' names {quote(name)}, which is not in 'tools'")
        return ToolUse(partial(NamedCall, name), _guide(functions[name].schema))
    if choice == "required":
        schema = _calls_schema(list(functions.values()), parallel)
        return ToolUse(partial(CallFinder, Style.JSON, functions, parallel), _guide(schema))
    style = style_of(template.source)
    guided = bool(chat.response_format and chat.response_format.get("type") != "text")
    obstacles = {
        "this model writes calls in a form that the router cannot read": style is None,
        "'response_format' would leave the model no way to call a tool": guided,
        "no guide holds the model to a tool that is 'strict'": any(one.strict for one in functions.values()),
    }
    for obstacle, found in obstacles.items():
        if found:
            raise invalid(f"'tool_choice' cannot be auto, as {obstacle}; name a function, or use 'required'")
    assert style
    return ToolUse(partial(CallFinder, style, functions, parallel), needs_special_tokens=style is not Style.JSON)


def _guide(schema: dict[str, Any]) -> Guide:
    return Guide("json_schema", to_json(schema).decode())


def _calls_schema(functions: list[_Function], parallel: bool) -> dict[str, Any]:
    calls, definitions = [], {}
    for index, function in enumerate(functions):
        arguments = _moved(function.schema, f"#/$defs/tool{index}")
        if arguments != function.schema:
            definitions[f"tool{index}"] = arguments
        properties = {"name": {"type": "string", "enum": [function.name]}, "arguments": arguments}
        calls.append(
            {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
        )
    call: dict[str, Any] = {"anyOf": calls} if len(calls) > 1 else calls[0]
    return ({"type": "array", "items": call, "minItems": 1} if parallel else call) | {"$defs": definitions}


def _moved(schema: Any, root: str) -> Any:
    """References start from the top of a schema, so those of one that is put inside another must follow it."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = root + target[1:]
    return moved
