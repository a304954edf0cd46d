"""Opens the router's three ports."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.log import server_logger

from router.config.schema import Config, Tls
from router.core.errors import SetupError
from router.rpc.server import Methods, Server
from router.transport.http_server import Handler, HttpServer

_BACKLOG = 8192


@asynccontextmanager
async def listening(config: Config, http: Handler, rpc: Methods, admin: list[web.RouteDef]) -> AsyncIterator[None]:
    listen, tls = config.listen, config.tls
    server_logger.addFilter(_is_our_fault)
    async with AsyncExitStack() as stack:

        async def open_port(
            port: int, accept: Callable[[], asyncio.BaseProtocol], context: ssl.SSLContext | None
        ) -> None:
            try:
                site = await asyncio.get_running_loop().create_server(
                    accept, listen.host, port, backlog=_BACKLOG, ssl=context
                )
            except OSError as error:
                raise SetupError(f"cannot listen on {listen.host} port {port}: {error.strerror}") from error
            stack.callback(site.close)

        inference = HttpServer(http, listen.max_connections)
        stack.push_async_callback(inference.close, 1)
        await open_port(listen.http_port, inference.accept, _ssl_context(tls, "http/1.1", True) if tls else None)
        app = web.Application()
        app.add_routes(admin)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)  # an operator who leaves cancels nothing
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        accept = partial(_accept, runner.server, listen.max_connections)
        await open_port(listen.metrics_port, accept, _ssl_context(tls, "http/1.1", False) if tls else None)
        server = Server(rpc, listen.max_connections)
        stack.push_async_callback(server.stop, 1)
        await open_port(listen.grpc_port, server.accept, _ssl_context(tls, "h2", check_clients=True) if tls else None)
        yield


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for each malformed request, with the client's bytes in it."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


def _accept(server: web.Server | None, most_connections: int) -> asyncio.BaseProtocol:
    assert server
    return server() if len(server.connections) < most_connections else _TurnAway()


class _TurnAway(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        transport.write(b"HTTP/1.1 503 Too Many Connections\r\nRetry-After: 1\r\nContent-Length: 0\r\n\r\n")
        transport.close()


def _ssl_context(tls: Tls, protocol: str, check_clients: bool) -> ssl.SSLContext:
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols([protocol])
        context.load_cert_chain(tls.cert, tls.key, password="")
        if tls.client_ca and check_clients:
            context.load_verify_locations(tls.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        files = ", ".join(filter(None, (tls.cert, tls.key, tls.client_ca)))
        raise SetupError(f"tls: {files} must be readable PEM files, with an unencrypted key ({error})") from error
    return context
