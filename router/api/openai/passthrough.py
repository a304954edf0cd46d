"""Passes a call on to OpenAI servers."""

from functools import partial
from typing import Any

from aiohttp import web

from router.api.access import REQUEST_ID_HEADER, WORKER_HEADER, Client
from router.api.admit import admit, choose_adapter
from router.api.openai.errors import error_event
from router.api.openai.passthrough_fields import check_fields, take_adapter_name, take_priority
from router.api.openai.passthrough_size import answers_of, size_of
from router.api.outbox import Outbox
from router.api.web import EventResponse, stream
from router.core.errors import RequestError
from router.core.passthrough import CHAT, COMPLETIONS, RESPONSES, OpenAiCall
from router.dispatch.service import Target

# The POST routes that pass through. None of them changes a server.
ROUTES = (COMPLETIONS, CHAT, RESPONSES, "/v1/embeddings", "/v1/rerank", "/v1/score", "/tokenize", "/detokenize")


class _Answer:
    __slots__ = ("_call", "_outbox")

    def __init__(self, call: OpenAiCall, outbox: Outbox) -> None:
        self._call = call
        self._outbox = outbox

    def output(self, item: bytes, worker: str) -> None:
        self._outbox.put(item)

    def end(self, error: RequestError | None) -> None:
        if (ending := self._call.ending) is not None:
            self._outbox.put(ending)
        self._outbox.close(error if ending is None else None)


async def forward(http: web.Request, client: Client, target: Target, body: dict[str, Any]) -> web.StreamResponse:
    pool, route, outbox = target.pool, http.path, Outbox()
    caller = client.caller(priority=take_priority(client, body))
    check_fields(body)
    caller.cache_salt = body.get("cache_salt") or caller.cache_salt
    name = take_adapter_name(target, body)
    adapter = await choose_adapter(client, target, {"lora_name": name}) if name or target.adapter else None
    size = size_of(route, body, http.content.total_bytes)
    call = OpenAiCall(
        route=route,
        fields=body,
        model=body.get("model") or pool.name,
        reader=outbox,
        query=f"?{query}" if (query := http.rel_url.raw_query_string) else "",
        headers=client.passed_headers(REQUEST_ID_HEADER),
        answers=answers_of(body, size),
        exact=bool(target.model),
        check_adapter=partial(client.check, pool.name),
    )
    live = pool.submit(admit(target, caller, call, adapter, size), _Answer(call, outbox))
    try:
        try:
            first = await outbox.next()
        finally:
            if live.workers:
                client.response_headers[WORKER_HEADER] = live.workers[-1]
        assert call.head
        headers = [*call.head.headers, *client.response_headers.items()]
        if not call.head.streamed:
            return web.Response(status=call.head.status, headers=headers, body=first)
        events = EventResponse(headers=headers)
        events.headers["X-Accel-Buffering"] = "no"  # or an NGINX in front holds tokens back
        return await stream(http, events, first, outbox, error_event)
    finally:
        live.cancel()
