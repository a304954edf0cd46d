"""The fields of a call that may not reach a server as they are."""

from collections.abc import Iterator
from typing import Any

from router.api.access import Client
from router.api.admit import ADAPTER_FIELD
from router.core.errors import invalid, quote
from router.dispatch.service import Target
from router.protocols import openai_fields as names

_BY_NAME = "give the adapter's name as 'model'"
_ONE_SERVER = "what one server stores, the next does not have; send the whole conversation"
_NAMING = ("lora_name", "lora_path")  # SGLang takes a name in the second


def check_fields(body: dict[str, Any], query: dict[str, str]) -> None:
    """Comes after `take_adapter_name`, so any other field that is named for an adapter would be ignored."""
    if not isinstance(body.get("stream"), bool | None):
        raise invalid(f"'stream' must be true or false, not {quote(body['stream'])}")
    if not isinstance(body.get("cache_salt"), str | None):
        raise invalid(f"'cache_salt' must be a string, not {quote(body['cache_salt'])}")
    for options in _objects([body, query] if query else [body], names.OPTIONS):
        for name in options.keys() - names.USUAL:
            if (value := options[name]) is None or value is False or (name == "lora" and options is body):
                continue
            if name in names.STORED and value not in names.PICTURE_BACKGROUNDS:
                raise invalid(f"'{name}' is not passed on to servers: {_ONE_SERVER}")
            if (adapter := ADAPTER_FIELD.search(name)) or name.endswith("_path"):
                why = _BY_NAME if adapter else "it names a file on the server"
                raise invalid(f"{quote(name)} is not passed on to servers: {why}")
            if name in names.MEDIA:
                _check_media(name, value)
            elif name in names.HOLDING_MEDIA:
                for part in _objects([value], names.INNER_PARTS):
                    for kind in names.MEDIA.intersection(part):
                        _check_media(kind, part[kind])
                    if part.get("type") in names.URL_PARTS:
                        _check_media("url", part.get("url"))


def _objects(left: list[Any], within: frozenset[str]) -> Iterator[dict[str, Any]]:
    """The objects in a list, which is used up, and those in their fields of these names, to any depth."""
    while left:
        if isinstance(item := left.pop(), dict):
            yield item
            left += map(item.get, within.intersection(item))
        elif isinstance(item, list):
            left += [each for each in item if isinstance(each, list | dict)]


def _check_media(name: str, value: object) -> None:
    """SGLang and trtllm-serve open anything else as a file of their own."""
    left = [value]
    while left:
        if isinstance(item := left.pop(), list):
            left += item
        elif isinstance(item, dict):
            left += (item.get("url"), item.get("content") if item.get("format") in ("path", "url") else None)
            left += [data] if isinstance(data := item.get("data"), str) and data.startswith("file:") else []
        elif isinstance(item, str) and not item.startswith(("http://", "https://", "data:")):
            raise invalid(f"'{name}' must be an http, https or data URL, not {quote(item)}")


def take_priority(client: Client, body: dict[str, Any]) -> int:
    """With a key the field is the router's, and 0 is unset. Without one it is the server's, on the server's scale."""
    if not client.has_key:
        return 0
    priority = body.get("priority")
    for options in _objects([body], names.OPTIONS):
        for name in names.PRIORITIES:
            options.pop(name, None)
    return priority if isinstance(priority, int) and priority > 0 else 0


def take_adapter_name(target: Target, body: dict[str, Any], name: str | None) -> str | None:
    """Removes the fields that give it, since each server is told in its own way. `name` is from a header."""
    for field in _NAMING:
        if (given := body.pop(field, None)) is not None:
            if not isinstance(given, str) or given != (name or given):
                raise invalid(f"'{field}' must be the name of the request's one adapter, not {quote(given)}")
            name = given
    if not body.get("lora"):
        body.pop("lora", None)
    elif name or target.adapter:
        raise invalid(f"the request chooses its adapter in more than one way; {_BY_NAME}")
    return name
