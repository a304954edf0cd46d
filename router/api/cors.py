"""Tells browsers which pages may call the HTTP port, in place of whatever a server says."""

from router.api.access import REQUEST_ID_HEADER, WORKER_HEADER
from router.core.errors import Code, RequestError, quote
from router.transport.http_server import Handler, HttpRequest, Response
from router.transport.web import error_response

PREFIX = "access-control-"

_EXPOSED = f"{REQUEST_ID_HEADER}, {WORKER_HEADER}, retry-after, inference-header-content-length"


def allow_origins(handler: Handler, origins: list[str]) -> Handler:
    async def handle(http: HttpRequest) -> Response | None:
        origin, ours = http.headers.get("origin"), [("vary", "Origin")]
        if allowed := origin and ("*" in origins or origin in origins):
            ours += [(f"{PREFIX}allow-origin", str(origin)), (f"{PREFIX}expose-headers", _EXPOSED)]
        http.edit_headers = lambda headers: [pair for pair in headers if not pair[0].startswith(PREFIX)] + ours
        if http.method != "OPTIONS":
            return await handler(http)
        if not allowed:
            message = f"the origin {quote(origin)} is not in `listen.allowed_origins`"
            return error_response(RequestError(Code.PERMISSION_DENIED, message))
        method, headers = (http.headers.get(f"{PREFIX}request-{what}", "") for what in ("method", "headers"))
        ours += [(f"{PREFIX}allow-methods", method), (f"{PREFIX}allow-headers", headers), (f"{PREFIX}max-age", "600")]
        return Response(status=204)

    return handle if origins else handler
