"""A model's chat templates, rendered as transformers renders them."""

import json
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from router.core.errors import Code, RequestError, SetupError, invalid, quote
from router.model.shape import read_json
from router.model.tokenizer import TokenizerSource, named_tokens

Message = dict[str, Any]

_MOST_INDENTED_CHARACTERS = 32 << 20
_CUT = "ROUTER_CUTS_THE_PROMPT_HERE"


class ChatTemplate:
    def __init__(self, source: str, tokens: dict[str, str]) -> None:
        self.source = source
        self.variables = meta.find_undeclared_variables(_SANDBOX.parse(source))
        self._compiled = _SANDBOX.from_string(source)
        self._defaults = tokens | {"tools": None, "documents": None}

    def render(self, messages: list[Message], variables: dict[str, Any], continue_last: bool = False) -> str:
        """With `continue_last`, the text ends inside the last message."""
        messages = [_with_reasoning(message) for message in messages]
        if continue_last:
            messages[-1] = messages[-1] | {"content": f"{messages[-1]['content']}{_CUT} "}
        try:
            text = self._compiled.render(self._defaults | variables | {"messages": messages})
        except Exception as error:  # a template is a program, and odd messages can make it raise anything
            raise invalid(f"the model's chat template refused the request: {str(error)[:300]}") from error
        if not continue_last:
            return text
        text, found, rest = text.rpartition(_CUT)
        if not found:
            raise invalid("'continue_final_message' cannot be honoured: the chat template leaves that message out")
        return text if rest.startswith(" ") else text.rstrip()  # a template that trims took our space too


class ChatTemplates:
    """Making one reads files and compiles them, so it is for a thread."""

    def __init__(self, tokenizer: TokenizerSource) -> None:
        try:
            tokens, sources = named_tokens(tokenizer), _read_sources(Path(tokenizer.folder))
            self._by_name = {name: ChatTemplate(source, tokens) for name, source in sources.items()}
        except (OSError, ValueError, LookupError, TypeError, TemplateError, SetupError) as error:
            raise RequestError(Code.INTERNAL, f"the model's chat template cannot be loaded: {error}") from error

    def choose(self, name: str | None, has_tools: bool) -> ChatTemplate:
        if not self._by_name:
            raise invalid("this model has no chat template; use /v1/completions, or a `tokenizer` that has one")
        name = name or ("tool_use" if has_tools and "tool_use" in self._by_name else "default")
        if name not in self._by_name:
            raise invalid(
                f"'chat_template' must name one of the model's ({', '.join(self._by_name)}), not {quote(name)}"
            )
        return self._by_name[name]


def _read_sources(folder: Path) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return {name: path.read_text("utf-8-sig") for name, path in files.items()}
    given = read_json(folder / "tokenizer_config.json").get("chat_template") or []
    return {"default": given} if isinstance(given, str) else {entry["name"]: entry["template"] for entry in given}


def _with_reasoning(message: Message) -> Message:
    """Clients and templates each have their own name for it."""
    for name in ("reasoning_content", "thinking", "reasoning"):
        if name in message:
            return {"thinking": message[name]} | message | {"reasoning_content": message[name]}
    return message


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_unchanged"), [], [], body)

    def _unchanged(self, caller: Callable[[], str]) -> str:
        return caller()


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if not indent:
        return encoder.encode(value)
    parts, size = [], 0
    for part in encoder.iterencode(value):  # indenting can make a deep value a thousand times larger
        parts.append(part)
        if (size := size + len(part)) > _MOST_INDENTED_CHARACTERS:
            _refuse("a value is too large to write as JSON")
    return "".join(parts)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals |= {"raise_exception": _refuse, "strftime_now": lambda format: datetime.now().strftime(format)}
