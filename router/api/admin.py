"""`/admin/*`, on the metrics port."""

import hmac
import ipaddress
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from msgspec import Struct

from router.api.access import bearer
from router.core.errors import Code, RequestError, invalid, quote, suggest
from router.dispatch.pool import Pool
from router.dispatch.service import Service
from router.transport.web import error_response, json_response, parse_json
from router.verify.check import Options, verify

Handler = Callable[[web.Request], Awaitable[Any]]


class _Workers(Struct, forbid_unknown_fields=True):
    workers: list[str] = []
    undo: bool = False


class _NewAdapter(Struct, forbid_unknown_fields=True):
    name: str
    source: str


class Admin:
    def __init__(self, service: Service, token: str, reload: Callable[[], Awaitable[None]]) -> None:
        self._service = service
        self._token = token
        self._reload = reload

    def routes(self) -> list[web.RouteDef]:
        return [
            self.route("POST", "/admin/drain", self._drain),
            self.route("POST", "/admin/restart", self._restart),
            self.route("POST", "/admin/reload", lambda _: self._reload()),
            self.route("POST", "/admin/verify", self._verify),
            self.route("GET", "/admin/adapters", self._list_adapters),
            self.route("POST", "/admin/adapters", self._add_adapter),
            self.route("DELETE", "/admin/adapters/{name}", self._remove_adapter),
        ]

    def route(self, method: str, path: str, handler: Handler) -> web.RouteDef:
        """Guarded by the token. The handler returns what goes in the JSON body."""

        async def guarded(request: web.Request) -> web.Response:
            try:
                self._authorise(request)
                body = await handler(request)
                response = json_response({} if body is None else body)
            except RequestError as error:
                response = error_response(error)
            return web.Response(body=response.body, status=response.status, headers=dict(response.headers))

        return web.route(method, path, guarded)

    def pool(self, request: web.Request) -> Pool:
        """The one that `?model=` names, which may be left out where there is only one."""
        pools, name = self._service.pools, request.query.get("model")
        if name is None and len(pools) > 1:
            raise invalid(f"there are several models, so say which (--model): {', '.join(pools)}")
        if name is not None and name not in self._service.names:
            raise RequestError(Code.NOT_FOUND, f"there is no model {quote(name)}; {suggest(name, pools)}")
        return next(iter(pools.values())) if name is None else self._service.names[name]

    def _authorise(self, request: web.Request) -> None:
        # The Host header counts too, or a web page could read from us under a name that it points at loopback.
        try:
            host = request.url.host or ""
        except ValueError as error:
            raise invalid(f"the Host header {quote(request.host)} is not a host and a port") from error
        local = _is_loopback(self._service.config.listen.host) and _is_loopback(host)
        if local and request.method in ("GET", "HEAD"):
            return
        if not hmac.compare_digest(bearer(request.headers).encode(errors="replace"), self._token.encode()):
            message = "this needs the admin token, as `authorization: Bearer TOKEN`; `trtllm-router token` prints it"
            raise RequestError(Code.UNAUTHENTICATED, message)

    async def _drain(self, request: web.Request) -> None:
        order: _Workers = parse_json(await request.read() or b"{}", _Workers)
        if order.undo:
            self._service.undrain(order.workers)
        else:
            await self._service.drain(order.workers)

    async def _restart(self, request: web.Request) -> None:
        await self._service.restart(parse_json(await request.read() or b"{}", _Workers).workers)

    async def _verify(self, request: web.Request) -> object:
        return await verify(self.pool(request), parse_json(await request.read() or b"{}", Options))

    async def _list_adapters(self, request: web.Request) -> object:
        pools = [self.pool(request)] if "model" in request.query else self._service.pools.values()
        return {pool.name: pool.catalogue.describe(pool.refusal) for pool in pools}

    async def _add_adapter(self, request: web.Request) -> object:
        order: _NewAdapter = parse_json(await request.read(), _NewAdapter)
        if order.name in self._service.names:
            raise RequestError(Code.ALREADY_EXISTS, f"{quote(order.name)} names a model; choose another name")
        pool = self.pool(request)
        adapter = await pool.catalogue.add(order.name, order.source, pool.try_adapter)
        return {"name": adapter.name, "version": adapter.key}

    async def _remove_adapter(self, request: web.Request) -> None:
        await self.pool(request).catalogue.remove(request.match_info["name"])


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
