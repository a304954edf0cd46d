"""The HTTP server, spoken to byte by byte."""

import asyncio
import gc
import ssl
import weakref
from contextlib import asynccontextmanager

import pytest
import trustme
import uvloop

from router.core.errors import RequestError, invalid
from router.transport.http_server import HttpRequest, HttpServer, Response
from router.transport.outbox import Outbox
from router.transport.web import error_response, read_body, stream


class App:
    def __init__(self):
        self.seen, self.cancelled, self.go_on = [], asyncio.Event(), asyncio.Event()

    async def handle(self, http):
        self.seen.append((http.method, http.path, http.query, http.headers))
        if http.path == "/unread":
            return Response(b"no", 401)
        if http.path == "/fault":
            raise KeyError("a bug")
        if http.path == "/wait":
            try:
                await self.go_on.wait()
            except asyncio.CancelledError:
                self.cancelled.set()
                raise
        if http.path == "/stream":
            outbox = Outbox()
            outbox.put(b"two")
            outbox.close(invalid("three"))
            return await stream(http, [], b"one", outbox, lambda error: error.message.encode())
        try:
            return Response(await read_body(http, 1 << 20) or http.path.encode())
        except RequestError as error:
            return error_response(error)


@asynccontextmanager
async def connected(most_connections=9):
    app = App()
    server = HttpServer(app.handle, most_connections)
    async with await asyncio.get_running_loop().create_server(server.accept, "127.0.0.1", 0) as site:
        app.address = site.sockets[0].getsockname()
        reader, writer = await asyncio.open_connection(*app.address)
        try:
            yield app, reader, writer
        finally:
            writer.close()
            await server.close(0)


def on_uvloop(test):
    """As in the router, since its transports differ from asyncio's."""

    def run():
        uvloop.run(asyncio.wait_for(test(), 60))

    return run


async def answer(reader):
    """Its status, its head and its body."""
    head = (await reader.readuntil(b"\r\n\r\n")).decode()
    length = int(head.partition("content-length: ")[2].partition("\r")[0] or 0)
    return int(head.split()[1]), head, await reader.readexactly(length)


def post(body, path="/", headers=""):
    return f"POST {path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n{headers}\r\n".encode() + body


def exchange(sent, byte_by_byte=False):
    """All that comes back, until the server closes the connection or the client's next request is answered."""

    async def run():
        async with connected() as (app, reader, writer):
            for piece in [bytes([byte]) for byte in sent] if byte_by_byte else [sent]:
                writer.write(piece)
                await asyncio.sleep(0)
            writer.write(b"GET /last HTTP/1.1\r\nConnection: close\r\n\r\n")
            return await reader.read(), app.seen

    return uvloop.run(asyncio.wait_for(run(), 60))


@pytest.mark.parametrize("byte_by_byte", [False, True])
def test_pipelined_requests_are_answered_in_order_however_they_are_framed(byte_by_byte):
    chunked = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nse\r\n4;x=y\r\ncond\r\n0\r\nX-Late: 1\r\n\r\n"
    got, seen = exchange(post(b"first") + chunked + b"HEAD /third HTTP/1.1\r\n\r\n", byte_by_byte)
    bodies = [part.partition(b"\r\n\r\n")[2] for part in got.split(b"HTTP/1.1 200 OK")[1:]]
    assert bodies == [b"first", b"second", b"", b"/last"]
    assert not any("x-late" in headers for *_, headers in seen)


@pytest.mark.parametrize("byte_by_byte", [False, True])
def test_an_offer_of_http_2_is_declined_and_the_body_is_kept(byte_by_byte):
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    got, _ = exchange(post(b"from java", headers=offer), byte_by_byte)
    assert b"\r\n\r\nfrom java" in got and got.endswith(b"/last")


def test_the_path_is_decoded_and_repeated_headers_are_joined():
    _, [seen, _] = exchange(b"GET http://host:1/a%20b/c?d=%20 HTTP/1.1\r\nX-One: 1 \r\nx-one: \xff\r\n\r\n")
    assert seen == ("GET", "/a b/c", "d=%20", {"x-one": "1, \udcff"})


def test_a_stream_is_chunked_and_ends_with_its_error():
    got, _ = exchange(b"GET /stream HTTP/1.1\r\n\r\n")
    assert b"\r\n\r\n3\r\none\r\n3\r\ntwo\r\n5\r\nthree\r\n0\r\n\r\nHTTP/1.1 200" in got


def test_an_http_1_0_client_gets_a_plain_stream_that_ends_with_the_connection():
    got, _ = exchange(b"GET /stream HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
    assert got.endswith(b"connection: close\r\n\r\nonetwothree")
    got, _ = exchange(b"GET /kept HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
    assert b"connection: keep-alive" in got and got.endswith(b"/last")


def test_a_fault_of_the_handler_is_a_500_and_the_connection_lives_on(caplog):
    got, _ = exchange(b"GET /fault HTTP/1.1\r\n\r\n")
    assert got.startswith(b"HTTP/1.1 500") and got.endswith(b"/last") and "a bug" in caplog.text


def test_a_request_is_answered_though_garbage_follows_it():
    got, _ = exchange(post(b"whole") + b"\0\0")
    assert got.endswith(b"connection: close\r\ncontent-length: 5\r\n\r\nwhole")


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"\x16\x03\x01 a TLS handshake", 400),
        (b"POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab", 400),
        (b"POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", 400),
        (b"GET / HTTP/1.1\r\nX: " + b"x" * 400_000, 431),
        (b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: " + b"x" * 800_000, 431),
        (b"POST / HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 413),
        (b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nffffff\r\n" + b"x" * (3 << 20), 413),
        (post(b"x" * (8 << 20), "/unread"), 401),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_client_that_is_still_sending_gets_its_refusal(sent, status):
    @on_uvloop
    async def run():
        async with connected() as (_, reader, writer):
            writer.write(sent)
            await writer.drain()
            got, head, _ = await answer(reader)
            assert got == status and "connection: close" in head

    run()


@on_uvloop
async def test_a_client_that_waits_for_leave_to_send_gets_it_only_if_its_body_is_wanted():
    head = "POST {} HTTP/1.1\r\nContent-Length: 2\r\nExpect: 100-continue\r\n\r\n"
    async with connected() as (_, reader, writer):
        writer.write(head.format("/").encode())
        assert (await answer(reader))[0] == 100
        writer.write(b"ok" + head.format("/unread").encode())
        assert [(await answer(reader))[::2] for _ in range(2)] == [(200, b"ok"), (401, b"no")]


@on_uvloop
async def test_a_body_is_not_taken_in_until_it_is_asked_for():
    async with connected() as (app, reader, writer):
        writer.write(post(body := b"x" * (1 << 20), "/wait"))
        while not app.seen:
            await asyncio.sleep(0.01)
        for _ in range(100):
            await asyncio.sleep(0)
        [request] = [one for one in gc.get_objects() if type(one) is HttpRequest and one.path == "/wait"]
        assert request.size_bytes < len(body) / 2
        app.go_on.set()
        assert (await answer(reader))[2] == body


@pytest.mark.parametrize(
    "sent",
    [post(b"", "/wait"), post(b"x" * 70_000, "/wait"), post(b"", "/wait") + post(b"next")],
    ids=["small", "a large body in one read", "pipelined"],
)
def test_a_client_that_leaves_cancels_its_handler(sent):
    @on_uvloop
    async def run():
        async with connected() as (app, _, writer):
            writer.write(sent)
            while not app.seen:
                await asyncio.sleep(0.01)
            writer.close()
            await asyncio.wait_for(app.cancelled.wait(), 10)
            assert len(app.seen) == 1

    run()


@on_uvloop
async def test_a_long_pipeline_is_answered_in_full():
    async with connected() as (_, reader, writer):
        bodies = [b"%d" % number * 3000 for number in range(200)]
        writer.write(b"".join(map(post, bodies)))
        assert [(await answer(reader))[2] for _ in bodies] == bodies


@on_uvloop
async def test_a_failed_tls_handshake_leaves_nothing_behind():
    """A balancer's TCP check is one."""
    context, made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)

    def accept():
        made.append(weakref.ref(connection := HttpServer(App().handle, 9).accept()))
        return connection

    async with await asyncio.get_running_loop().create_server(accept, "127.0.0.1", 0, ssl=context) as site:
        reader, writer = await asyncio.open_connection(*site.sockets[0].getsockname())
        writer.write_eof()
        await reader.read()
        writer.close()
        for _ in range(10):
            await asyncio.sleep(0)
        gc.collect()
        assert [connection() for connection in made] == [None]


@on_uvloop
async def test_a_connection_past_the_limit_is_turned_away():
    async with connected(most_connections=1) as (app, reader, writer):
        writer.write(post(b"first"))
        assert (await answer(reader))[0] == 200
        other, closing = await asyncio.open_connection(*app.address)
        assert (await answer(other))[0] == 503
        closing.close()
