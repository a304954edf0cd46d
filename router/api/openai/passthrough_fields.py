"""The fields of a call that may not reach a server as they are."""

from typing import Any

from router.api.access import Client
from router.api.admit import ADAPTER_FIELD
from router.core.errors import invalid, quote
from router.dispatch.service import Target

_BY_NAME = "give the adapter's name as 'model'"
_ONE_SERVER = "what one server stores, the next does not have; send the whole conversation"
_REFUSED = {
    "lora_request": f"it names a path on the server; {_BY_NAME}",
    "prompt_adapter_request": "it names a path on the server",
    "previous_response_id": _ONE_SERVER,
    "background": _ONE_SERVER,
}
_NAMING = ("lora_name", "lora_path")  # SGLang takes a name in the second
_MEDIA = ("image_url", "video_url", "audio_url", "file_url", "image", "video", "audio")
_HOLDING_MEDIA = ("messages", "input", "query", "documents", "text_1", "text_2", "data_1", "data_2", "queries")


def check_fields(body: dict[str, Any]) -> None:
    for name, value in body.items():
        refused = name in _REFUSED or (ADAPTER_FIELD.search(name) and name not in ("lora", *_NAMING))
        if refused and value is not None and value is not False:
            raise invalid(f"{quote(name)} is not passed on to servers: {_REFUSED.get(name, _BY_NAME)}")
    if not isinstance(body.get("stream"), bool | None):
        raise invalid(f"'stream' must be true or false, not {quote(body['stream'])}")
    if not isinstance(body.get("cache_salt"), str | None):
        raise invalid(f"'cache_salt' must be a string, not {quote(body['cache_salt'])}")
    parts = [body[name] for name in _HOLDING_MEDIA if name in body]
    while parts:
        if isinstance(part := parts.pop(), list):
            parts += (item for item in part if isinstance(item, list | dict))
        elif isinstance(part, dict):
            parts += (part[name] for name in ("content", "output") if name in part)
            for name in part.keys() & _MEDIA:
                _check_media(name, part[name])


def _check_media(name: str, value: object) -> None:
    """SGLang and trtllm-serve open anything else as a file of their own."""
    for item in value if isinstance(value, list) else [value]:
        url = item.get("url") if isinstance(item, dict) else item
        if url is not None and not (isinstance(url, str) and url.startswith(("http://", "https://", "data:"))):
            raise invalid(f"'{name}' must be an http, https or data URL, not {quote(url)}")


def take_priority(client: Client, body: dict[str, Any]) -> int:
    """With a key the field is the router's, and 0 is unset. Without one it is the server's, on the server's scale."""
    priority = body.pop("priority", None) if client.has_key else None
    return priority if isinstance(priority, int) and priority > 0 else 0


def take_adapter_name(target: Target, body: dict[str, Any]) -> str | None:
    """Removes the fields that give it, since each server is told in its own way."""
    name = None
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
