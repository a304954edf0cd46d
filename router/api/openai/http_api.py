"""The routes under /v1/, and /health."""

from aiohttp import web

from router.api.access import Client, Gate
from router.api.openai import own, servers
from router.api.openai.conversation import Conversations
from router.api.openai.errors import error_body
from router.api.openai.models import find_model, list_models, unknown_model
from router.api.web import error_response, json_response, parse_json, read_body
from router.errors import Code, RequestError, invalid, quote

_MODELS = "/v1/models"


class OpenAiApi:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._conversations = Conversations()

    def routes(self) -> list[web.RouteDef]:
        others = [web.post(path, self._handle) for path in servers.ROUTES if not path.startswith("/v1/")]
        return [web.get("/health", self._health), web.route("*", "/v1/{path:.*}", self._handle), *others]

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self._gate.service.ready else 503)

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        try:
            return await self._route(http)
        except RequestError as error:
            self._gate.refused(error)
            return error_response(error, error_body(error))

    async def _route(self, http: web.Request) -> web.StreamResponse:
        client, path = self._gate.admit(http.headers), http.path
        if path == _MODELS or path.startswith(_MODELS + "/"):
            if http.method not in ("GET", "HEAD"):
                return _wrong_method(http, client, "GET")
            return _describe(client, path[len(_MODELS) + 1 :])
        if path not in servers.ROUTES:
            routes = ", ".join((_MODELS, *servers.ROUTES))
            raise RequestError(Code.NOT_FOUND, f"the route {quote(path)} is not served; these are: {routes}")
        if http.method != "POST":
            return _wrong_method(http, client, "POST")
        body = parse_json(await read_body(http))
        target = find_model(client, body.get("model"))
        if target.pool.plan.engine == "openai":
            return await servers.forward(http, client, target, body)
        if path == "/detokenize":
            return await own.detokenize(target, body)
        if path not in own.ROUTES:
            message = f"model {target.pool.name!r} only generates text, on {' and '.join(own.ROUTES)}, not {path}"
            raise RequestError(Code.UNIMPLEMENTED, message)
        try:
            return await own.Call(client, target, self._conversations).serve(http, body)
        except RecursionError as error:
            raise invalid("the request is nested too deeply") from error


def _describe(client: Client, name: str) -> web.Response:
    cards = list_models(client)
    if name and name not in cards:
        raise unknown_model(client, name)
    return json_response(cards[name] if name else {"object": "list", "data": list(cards.values())})


def _wrong_method(http: web.Request, client: Client, allowed: str) -> web.Response:
    error = invalid(f"{quote(http.path)} takes {allowed}, not {quote(http.method)}")
    client.refused(error)
    return json_response(error_body(error), 405, {"Allow": allowed})
