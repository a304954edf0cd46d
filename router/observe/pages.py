"""What the metrics port serves to those who watch: `/metrics`, the dashboard, and the admin calls behind it."""

from functools import partial
from importlib.resources import files

import msgspec
from aiohttp import web

from router import __version__
from router.api.admin import Admin
from router.core.errors import Code, RequestError, invalid, quote
from router.observe.metrics import CONTENT_TYPE
from router.observe.observer import MOST_REMEMBERED, Observer
from router.observe.status import describe

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class Pages:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def routes(self, admin: Admin) -> list[web.RouteDef]:
        """The page's own files hold no data, and scrapers expect `/metrics` to be open, as Triton's is."""
        routes = [
            web.get("/metrics", self._metrics),
            admin.route("GET", "/admin/status", self._status),
            admin.route("GET", "/admin/overview", self._overview),
            admin.route("GET", "/admin/requests/{id:.+}", self._why),
        ]
        for file in files(__package__).joinpath("static").iterdir():
            if kind := _TYPES.get(file.name.rpartition(".")[2]):
                path = "/" if file.name == "index.html" else f"/static/{file.name}"
                routes.append(web.get(path, partial(_static, file.read_bytes(), kind)))
        return routes

    async def _status(self, _: web.Request) -> object:
        return describe(self._observer.service)

    async def _metrics(self, _: web.Request) -> web.Response:
        gpus = await self._observer.gpus.read()
        self._observer.catch_up()
        body = await self._observer.metrics.render(gpus)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})

    async def _overview(self, request: web.Request) -> object:
        observer, since = self._observer, request.query.get("since", "0")
        try:
            history = observer.history.since(float(since))
        except ValueError as error:
            raise invalid(f"`since` must be a time in Unix seconds, not {quote(since)}") from error
        gpus = await observer.gpus.read()
        observer.events.look()
        return describe(observer.service) | {
            "version": __version__,
            "targets": msgspec.structs.asdict(observer.service.config.latency_targets),
            "gpus": gpus,
            "history": history,
            "events": list(observer.events.recent),
        }

    async def _why(self, request: web.Request) -> object:
        request_id = request.match_info["id"]
        if records := self._observer.find(request_id):
            return {"requests": records}
        raise RequestError(
            Code.NOT_FOUND,
            f"no request {quote(request_id)} is running, queued or among the last {MOST_REMEMBERED:,}; "
            "one that was refused before the queue is not kept",
        )


async def _static(body: bytes, kind: str, _: web.Request) -> web.Response:
    return web.Response(body=body, content_type=kind, charset="utf-8", headers=_PAGE_HEADERS)
