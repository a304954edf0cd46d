"""Tells browsers which pages may call the HTTP port, in place of whatever a server says."""

from aiohttp import web
from aiohttp.typedefs import Handler

from router.api.access import REQUEST_ID_HEADER, WORKER_HEADER
from router.api.web import error_response
from router.core.errors import Code, RequestError, quote

PREFIX = "access-control-"

_EXPOSED = f"{REQUEST_ID_HEADER}, {WORKER_HEADER}, retry-after, inference-header-content-length"


def allow_origins(app: web.Application, origins: list[str]) -> None:
    def allowed(request: web.Request) -> str | None:
        return request.headers.get("origin") if "*" in origins or request.headers.get("origin") in origins else None

    @web.middleware
    async def answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "OPTIONS":
            return await handler(request)
        if not allowed(request):
            message = f"the origin {quote(request.headers.get('origin'))} is not in `listen.allowed_origins`"
            return error_response(RequestError(Code.PERMISSION_DENIED, message))
        method, headers = (request.headers.get(f"{PREFIX}request-{what}", "") for what in ("method", "headers"))
        granted = {f"{PREFIX}allow-methods": method, f"{PREFIX}allow-headers": headers, f"{PREFIX}max-age": "600"}
        return web.Response(status=204, headers=granted)

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        if request.method != "OPTIONS":
            for name in [name for name in response.headers if name.lower().startswith(PREFIX)]:
                response.headers.popall(name, None)
        response.headers.add("Vary", "Origin")
        if origin := allowed(request):
            response.headers.update({f"{PREFIX}allow-origin": origin, f"{PREFIX}expose-headers": _EXPOSED})

    app.middlewares.append(answer_preflight)
    app.on_response_prepare.append(add_headers)
