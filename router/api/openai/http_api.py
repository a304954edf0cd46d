"""The routes under /v1/, and /health."""

from aiohttp import web

from router.api.access import Client, Gate
from router.api.openai import generate, passthrough
from router.api.openai.errors import error_body
from router.api.openai.models import find_model, list_models, unknown_model
from router.api.web import check_method, error_response, json_response, parse_json, read_body
from router.core.errors import Code, RequestError, quote

_MODELS = "/v1/models"


class OpenAiApi:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    def routes(self) -> list[web.RouteDef]:
        others = [web.post(path, self._handle) for path in passthrough.ROUTES if not path.startswith("/v1/")]
        return [web.get("/health", self._health), web.route("*", "/v1/{path:.*}", self._handle), *others]

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(status=200 if self._gate.service.ready else 503)

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        client = None
        try:
            client = self._gate.client(http.headers)
            return await self._route(http, client)
        except RequestError as error:
            self._gate.refused(error)
            response = error_response(error, error_body(error))
            response.headers.update(client.response_headers if client else {})
            return response

    async def _route(self, http: web.Request, client: Client) -> web.StreamResponse:
        path = http.path
        if path == _MODELS or path.startswith(_MODELS + "/"):
            check_method(http, "GET")
            return _describe(client, path[len(_MODELS) + 1 :])
        if path not in passthrough.ROUTES:
            routes = ", ".join((_MODELS, *passthrough.ROUTES))
            raise RequestError(Code.NOT_FOUND, f"the route {quote(path)} is not served; these are: {routes}")
        check_method(http, "POST")
        body = parse_json(await read_body(http))
        target = find_model(client, body.get("model"))
        if target.pool.plan.engine == "openai":
            return await passthrough.forward(http, client, target, body)
        if path == "/detokenize":
            return await generate.detokenize(target, body)
        if path not in generate.ROUTES:
            message = f"model {target.pool.name!r} only generates text, on {' and '.join(generate.ROUTES)}, not {path}"
            raise RequestError(Code.UNIMPLEMENTED, message)
        return await generate.generate(http, client, target, body)


def _describe(client: Client, name: str) -> web.Response:
    cards = list_models(client)
    if name and name not in cards:
        raise unknown_model(client, name)
    return json_response(cards[name] if name else {"object": "list", "data": list(cards.values())})
