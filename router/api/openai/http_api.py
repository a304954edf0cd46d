"""Every route of the HTTP port but Triton's."""

import re
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import parse_qsl

from router.api import cors
from router.api.access import Client, Gate
from router.api.openai import generate
from router.api.openai.errors import error_body
from router.api.openai.models import find_model, list_models, unknown_model
from router.api.openai.passthrough import forward
from router.core.errors import Code, RequestError, quote
from router.dispatch.service import Target
from router.protocols.multipart import FORM, read_form
from router.protocols.openai_routes import LISTINGS, LOADING, MEDIA, METHODS, MODELS, PROBES
from router.transport.http_server import HttpRequest, Response
from router.transport.web import check_method, error_response, json_response, parse_json, read_body

_PLAIN_PATH = re.compile(r"(/(?!\.)[\w.:@+-]*)+", re.ASCII)  # no server can take it for another path


class OpenAiApi:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    async def handle(self, http: HttpRequest) -> Response | None:
        client, path = None, http.path.rstrip("/") or "/"
        if path in PROBES:
            ready = self._gate.service.ready  # the body is llama.cpp's, as other servers give none
            return json_response({"status": "ok" if ready else "unavailable"}, 200 if ready else 503)
        path, name = (MODELS, path[len(MODELS) + 1 :]) if path.startswith(f"{MODELS}/") else (path, "")
        try:
            if http.method == "OPTIONS":
                return await self._ask_about_origin(http, path)
            client = self._gate.client(http.headers)
            if path in METHODS:
                check_method(http, *METHODS[path])
            return await (self._describe(http, client, name) if path in LISTINGS else _serve(http, client, path))
        except RequestError as error:
            self._gate.refused(error)
            return error_response(error, error_body(error), client.response_headers if client else {})

    async def _describe(self, http: HttpRequest, client: Client, name: str) -> Response:
        cards = list_models(client)
        if name and name not in cards:
            raise unknown_model(client, name)
        headers = {}
        if "origin" in http.headers and not client.service.config.listen.allowed_origins:
            with suppress(RequestError):  # a page that may read a server's list may read ours
                theirs = await self._ask_about_origin(http, MODELS) or Response()
                headers = {name: value for name, value in theirs.headers if name.startswith(cors.PREFIX)}
        return json_response(cards[name] if name else {"object": "list", "data": list(cards.values())}, 200, headers)

    async def _ask_about_origin(self, http: HttpRequest, path: str) -> Response | None:
        """A browser's preflight has no key, so nothing but its question goes to a server."""
        asked = {name: value for name, value in http.headers.items() if name.startswith(("origin", cors.PREFIX))}
        client = Client(self._gate, None, asked)
        targets = _servers_with(client, http.headers.get(f"{cors.PREFIX}request-method", "GET"), path)
        if not (targets and targets[0].pool.ready):
            raise RequestError(Code.PERMISSION_DENIED, "no server can allow this origin; set `listen.allowed_origins`")
        return await forward(http, client, targets[0], path, b"")


async def _serve(http: HttpRequest, client: Client, path: str) -> Response | None:
    known, reads = path in METHODS, http.method in ("GET", "HEAD")
    targets = [] if known and not reads else _servers_with(client, http.method, path)
    data = b"" if reads else await read_body(http)
    unread = reads or path in LOADING or not (known or data)
    form = (path in MEDIA or not known) and http.headers.get("content-type", "").lower().startswith(FORM)
    body: dict[str, Any] = {} if unread else read_form(data, http.headers["content-type"]) if form else parse_json(data)
    name = body.get("model", dict(parse_qsl(http.query)).get("model") if http.query else None)
    target = targets[0] if targets and name is None else find_model(client, name)
    if not known and not any(target.pool is other.pool for other in targets):
        raise _closed(http.method, path)
    if path in LOADING and client.has_adapter_list:
        raise RequestError(Code.PERMISSION_DENIED, f"this API key may use only some adapters, and so not {path}")
    if target.pool.plan.engine == "openai":
        return await forward(http, client, target, path, data if unread else body, form)
    if path == "/tokenize":
        return await generate.tokenize(client, target, body)
    if path == "/detokenize":
        return await generate.detokenize(client, target, body)
    if path not in generate.ROUTES:
        message = f"model {target.pool.name!r} only generates text, on {' and '.join(generate.ROUTES)}, not {path}"
        raise RequestError(Code.UNIMPLEMENTED, message)
    return await generate.generate(http, client, target, body)


def _servers_with(client: Client, method: str, path: str) -> list[Target]:
    """The client's models on OpenAI servers that have the route open, the ready ones first."""
    pools = [pool for pool in client.pools() if pool.plan.engine == "openai"]
    if path not in METHODS:
        forms = (path, f"{method} {path}") if _PLAIN_PATH.fullmatch(path) else ()
        pools = [p for p in pools if any(fnmatchcase(f, route) for route in p.plan.settings.open_routes for f in forms)]
        if not pools:
            raise _closed(method, path)
    return [Target(pool) for pool in sorted(pools, key=lambda pool: not pool.ready)]


def _closed(method: str, path: str) -> RequestError:
    why = "it is not a known inference route. To pass it to a model's servers, add it to that model's `open_routes`"
    return RequestError(Code.NOT_FOUND, f"{quote(f'{method} {path}')} is closed: {why}")
