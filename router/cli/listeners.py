"""Opens the router's three ports."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import grpc
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.log import server_logger

from router.config.schema import Config, Tls
from router.core.errors import SetupError
from router.transport.http_server import Handler, HttpServer, TurnAway

_BACKLOG = 8192
_GRPC_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second router would silently share the port
    "grpc.max_receive_message_length": 2**31 - 1,
    "grpc.max_send_message_length": 2**31 - 1,
    # Clients may ping as often as they like, on an idle connection too.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_ping_strikes": 0,
    # By default grpc cancels calls at random once 1,000 wait to be accepted. Our own queue does the refusing.
    "grpc.server.max_pending_requests": 100_000,
    "grpc.server.max_pending_requests_hard_limit": 100_000,
}


@asynccontextmanager
async def listening(
    config: Config, http: Handler, rpc: list[grpc.GenericRpcHandler], admin: list[web.RouteDef]
) -> AsyncIterator[None]:
    listen, tls = config.listen, config.tls
    server_logger.addFilter(_is_our_fault)
    async with AsyncExitStack() as stack:

        async def open_port(port: int, accept: Callable[[], asyncio.BaseProtocol], check_clients: bool) -> None:
            context = _ssl_context(tls, check_clients) if tls else None
            try:
                loop = asyncio.get_running_loop()
                site = await loop.create_server(accept, listen.host, port, backlog=_BACKLOG, ssl=context)
            except OSError as error:
                raise SetupError(f"cannot listen on {listen.host} port {port}: {error.strerror}") from error
            stack.callback(site.close)

        inference = HttpServer(http, listen.max_connections)
        stack.push_async_callback(inference.close, 1)
        await open_port(listen.http_port, inference.accept, check_clients=True)
        app = web.Application()
        app.add_routes(admin)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)  # an operator who leaves cancels no restart
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await open_port(listen.metrics_port, partial(_accept, runner.server, listen.max_connections), False)
        options = _GRPC_OPTIONS | {"grpc.max_allowed_incoming_connections": listen.max_connections}
        server = grpc.aio.server(handlers=rpc, options=list(options.items()))
        address = listen.address(listen.grpc_port)
        try:
            server.add_secure_port(address, _credentials(tls)) if tls else server.add_insecure_port(address)
        except RuntimeError as error:
            raise SetupError(f"cannot listen on {listen.host} port {listen.grpc_port} for gRPC") from error
        await server.start()
        stack.push_async_callback(server.stop, 1)
        yield


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for each malformed request, with the client's bytes in it."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


def _accept(server: web.Server | None, most_connections: int) -> asyncio.BaseProtocol:
    assert server
    return server() if len(server.connections) < most_connections else TurnAway()


def _ssl_context(tls: Tls, check_clients: bool) -> ssl.SSLContext:
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tls.cert, tls.key, password="")
        if tls.client_ca and check_clients:
            context.load_verify_locations(tls.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        files = ", ".join(filter(None, (tls.cert, tls.key, tls.client_ca)))
        raise SetupError(f"tls: {files} must be readable PEM files, with an unencrypted key ({error})") from error
    return context


def _credentials(tls: Tls) -> grpc.ServerCredentials:
    pair = Path(tls.key).read_bytes(), Path(tls.cert).read_bytes()
    client_ca = Path(tls.client_ca).read_bytes() if tls.client_ca else None
    return grpc.ssl_server_credentials([pair], client_ca, require_client_auth=client_ca is not None)
