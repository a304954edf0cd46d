"""Passes a call on to OpenAI servers."""

import asyncio
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from aiohttp import web

from router.api.access import REQUEST_ID_HEADER, WORKER_HEADER, Client
from router.api.openai.errors import error_body, error_event
from router.api.openai.servers_fields import check_fields, find_adapter, take_adapter_name, take_priority
from router.api.openai.servers_sizes import Ratios, Size
from router.api.outlet import Outlet
from router.api.steering import move_on
from router.api.web import EventResponse, error_response, stream
from router.backends.openai.call import CHAT, COMPLETIONS, RESPONSES, Call
from router.backends.openai.connection import end_to_end
from router.backends.openai.transcript import Transcript, is_resumable
from router.dispatch.flight import Flight
from router.dispatch.pool import Pool
from router.dispatch.service import Target
from router.errors import RequestError
from router.request import Request, slot_key
from router.scheduling.prefixes import hash_blocks

# The POST routes that pass through. None of them changes a server.
ROUTES = (COMPLETIONS, CHAT, RESPONSES, "/v1/embeddings", "/v1/rerank", "/v1/score", "/tokenize", "/detokenize")

_ratios: WeakKeyDictionary[Pool, Ratios] = WeakKeyDictionary()


class _Answer:
    __slots__ = ("_call", "_outlet", "begun")

    def __init__(self, call: Call, outlet: Outlet) -> None:
        self.begun = asyncio.Event()
        self._call = call
        self._outlet = outlet

    def output(self, item: bytes, worker: str) -> None:
        if not self._outlet.socket:
            self.begun.set()
        self._outlet.put(item)

    def end(self, error: RequestError | None) -> None:
        call = self._call
        if call.ending and call.head and call.head.streamed:
            self._outlet.put(call.ending)
        self._outlet.close(None if call.ending else error)
        self.begun.set()


async def forward(http: web.Request, client: Client, target: Target, body: dict[str, Any]) -> web.StreamResponse:
    """Raises RequestError for what the router itself refuses."""
    pool, route, model = target.pool, http.path, body.get("model") or target.pool.name
    caller = client.caller(priority=take_priority(client, body))
    check_fields(body)
    caller.cache_salt = body.get("cache_salt") or caller.cache_salt
    name = take_adapter_name(client, target, body)
    adapter = await find_adapter(pool, name) if name is not None else None
    ratios = _ratios.get(pool) or _ratios.setdefault(pool, Ratios())
    size, outlet = Size(route, body, ratios.prompt[route]), Outlet()
    resumable = route in (COMPLETIONS, CHAT) and size.answers == 1 and is_resumable(body)
    transcript = Transcript(body, size.answers, ratios.answer.value, resumable)
    call = Call(
        route=route,
        query=f"?{query}" if (query := http.rel_url.raw_query_string) else "",
        headers=end_to_end(http.headers.items(), "content-encoding", *client.withheld_headers),
        fields=body,
        model=model,
        exact=not target.adapter and model not in client.service.names,
        check_adapter=partial(client.check, pool.name),
        reader=outlet,
        transcript=transcript,
    )
    own_name = name if adapter and not adapter.weights else model if call.exact else None
    request = Request(
        body=call,
        caller=caller,
        adapter=adapter,
        prompt_tokens=size.prompt_tokens,
        max_tokens=size.max_tokens,
        sequences=size.sequences,
        blocks=hash_blocks(size.prefix, (caller.cache_scope, slot_key(adapter))),
        watched=bool(body.get("stream")),
        workers=pool.offering(own_name) if own_name else None,
        size_bytes=http.content.total_bytes,
    )
    answer = _Answer(call, outlet)
    flight = pool.submit(request, answer)
    call.move_on = partial(move_on, flight)
    try:
        await answer.begun.wait()
        return await _respond(http, flight, call, outlet)
    finally:
        flight.cancel()
        del call.move_on  # leaves no cycle to collect
        if not flight.error and (transcript.usage or transcript.prompt_ids):  # so the counts are the server's
            ratios.prompt[route].learn(size.characters, flight.ticket.prompt_tokens)
            ratios.answer.learn(transcript.characters, flight.ticket.made)


async def _respond(http: web.Request, flight: Flight, call: Call, outlet: Outlet) -> web.StreamResponse:
    ours = [(REQUEST_ID_HEADER, flight.request.caller.request_id), *((WORKER_HEADER, w) for w in flight.workers[-1:])]
    if flight.error and call.ending is None and not call.transcript.begun:
        response = error_response(flight.error, error_body(flight.error))
        response.headers.extend(ours)
        return response
    assert call.head
    status, headers, streamed = call.head
    if not streamed:
        return web.Response(status=status, headers=headers + ours, body=call.ending)
    events = EventResponse(headers=headers + ours)
    events.headers["X-Accel-Buffering"] = "no"  # or an NGINX in front holds tokens back
    return await stream(http, outlet, lambda: events, error_event)
