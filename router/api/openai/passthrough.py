"""Passes a call on to OpenAI servers."""

from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

from router.api.access import REQUEST_ID_HEADER, WORKER_HEADER, Client
from router.api.admit import Size, admit, choose_adapter
from router.api.openai.errors import error_event
from router.api.openai.passthrough_fields import check_fields, take_adapter_name, take_priority
from router.api.openai.passthrough_size import answers_of, size_of
from router.core.errors import RequestError
from router.core.passthrough import OpenAiCall
from router.dispatch.service import Target
from router.protocols.openai_fields import ADAPTER_HEADER
from router.protocols.openai_routes import MESSAGES, METHODS, NO_GPU
from router.transport.http_server import HttpRequest, Response
from router.transport.outbox import Outbox
from router.transport.web import stream


@dataclass(slots=True)
class _Answer:
    _call: OpenAiCall
    _outbox: Outbox

    def output(self, item: bytes, worker: str) -> None:
        self._outbox.put(item)

    def end(self, error: RequestError | None) -> None:
        if (ending := self._call.ending) is not None:
            self._outbox.put(ending)
        self._outbox.close(error if ending is None else None)


async def forward(
    http: HttpRequest, client: Client, target: Target, route: str, given: dict[str, Any] | bytes, form: bool = False
) -> Response | None:
    """A body that is given as bytes goes on unread."""
    body, unread = ({}, given) if isinstance(given, bytes) else (given, None)
    pool, outbox, query = target.pool, Outbox(), http.query
    caller = client.caller(priority=take_priority(client, body))
    name = take_adapter_name(target, body, client.headers.get(ADAPTER_HEADER))
    check_fields(body, dict(parse_qsl(query)) if query else {})
    caller.cache_salt = body.get("cache_salt") or caller.cache_salt
    adapter = await choose_adapter(client, target, {"lora_name": name}) if name or target.adapter else None
    # On a route that we do not know, a call that names no model is taken to be about the server itself.
    light = unread is not None or route in NO_GPU or not (route in METHODS or adapter or "model" in body)
    size = Size() if light else size_of(route, body)
    size.size_bytes = http.size_bytes
    call = OpenAiCall(
        route=route,
        fields=body,
        model=body.get("model") or pool.name,
        reader=outbox,
        query=query and f"?{query}",
        headers=client.passed_headers(REQUEST_ID_HEADER, ADAPTER_HEADER),
        answers=answers_of(body, size),
        exact=bool(target.model),
        check_adapter=partial(client.check, pool.name),
        method=http.method.replace("HEAD", "GET"),
        unread=unread,
        form=form,
        light=light,
    )
    request = admit(target, caller, call, None if light else adapter, size)  # an adapter has its model's tokenizer
    request.light, request.internal = light, http.method == "OPTIONS"
    request.movable = route in METHODS or not light  # what may change one server must not go on to the next
    live = pool.submit(request, _Answer(call, outbox))
    try:
        try:
            first = await outbox.next()
        finally:
            if live.workers:
                client.response_headers[WORKER_HEADER] = live.workers[-1]
        assert call.head
        status, headers, streamed = call.head
        headers = [*headers, *client.response_headers.items()]
        if not streamed:
            return Response(first or b"", status, headers)
        return await stream(http, headers, first, outbox, partial(_tell_error, http, call))
    finally:
        live.cancel()


def _tell_error(http: HttpRequest, call: OpenAiCall, error: RequestError) -> bytes:
    assert call.head
    if not dict(call.head.headers).get("content-type", "").lower().startswith("text/event-stream"):
        http.transport.close()  # audio has no place for an error, so its client must see the body cut
    return (b"event: error\n" if call.route == MESSAGES else b"") + error_event(error)  # Anthropic's SDK needs it
