"""The ways in which real servers frame their answers."""

import asyncio
import ssl
from contextlib import asynccontextmanager

import pytest
import trustme
import uvloop

from router.core.errors import Lost
from router.transport.http_client import Connection, Unreachable

SIZED = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nh\r\n1\r\ni\r\n0\r\n\r\n"


@asynccontextmanager
async def answering(answer, closes=False, step=1000, context=None):
    """Yields a connection to it, and a list of the requests that each of its sockets has carried."""
    sockets = []

    async def serve(reader, writer):
        sockets.append(requests := [])
        while request := await reader.read(1 << 16):
            requests.append(request)
            for at in range(0, len(answer), step):
                writer.write(answer[at : at + step])
                await asyncio.sleep(0)
            if closes:
                break
        writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=context)
    port = server.sockets[0].getsockname()[1]
    connection = Connection(f"{'https' if context else 'http'}://127.0.0.1:{port}/llm/v1", None)
    try:
        yield connection, sockets
    finally:
        connection.close()
        server.close()


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize("answer", [SIZED, CHUNKED, b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + SIZED])
async def test_one_socket_carries_one_answer_after_another(answer, step):
    async with answering(answer, step=step) as (connection, sockets):
        assert [await connection.fetch("/health") for _ in range(3)] == [(200, b"hi")] * 3
        [requests] = sockets
        assert requests[0].startswith(b"GET /llm/health HTTP/1.1\r\nhost: 127.0.0.1:")


@pytest.mark.parametrize("answer", [b"HTTP/1.0 200 OK\r\n\r\nhi", SIZED, SIZED + SIZED.replace(b"hi", b"no")])
async def test_a_server_may_close_after_each_answer(answer):
    async with answering(answer, closes=True) as (connection, _):
        assert [await connection.fetch("/health") for _ in range(3)] == [(200, b"hi")] * 3


@pytest.mark.parametrize("answer", [b"", b"SSH-2.0\r\n", SIZED[:-1], CHUNKED[:-5]])
async def test_less_than_an_answer_is_a_loss(answer):
    async with answering(answer, closes=True) as (connection, _):
        with pytest.raises(Lost):
            await connection.fetch("/health")


def test_a_server_that_accepts_and_closes_at_once_is_a_loss():
    class Closing(asyncio.Protocol):
        def connection_made(self, transport):
            transport.close()

    async def main():
        async with await asyncio.get_running_loop().create_server(Closing, "127.0.0.1", 0) as server:
            connection = Connection(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", None)
            for _ in range(20):
                with pytest.raises(Lost):
                    await connection.fetch("/health")

    uvloop.run(main())  # the router's loop, which refuses a write to a closed socket


async def test_a_request_that_a_new_connection_lost_is_not_sent_again():
    async with answering(b"", closes=True) as (connection, sockets):
        with pytest.raises(Lost):
            await connection.fetch("/health")
        assert len(sockets) == 1


async def test_a_request_that_must_not_be_repeated_gets_a_new_connection():
    async with answering(SIZED) as (connection, sockets):
        await connection.fetch("/health")
        (await connection.send("POST", "/sleep", (), b"", once=True)).close()
        assert list(map(len, sockets)) == [1, 1]


async def test_a_header_keeps_bytes_that_are_not_utf_8():
    async with answering(SIZED.replace(b"OK\r\n", b"OK\r\nX-Name: caf\xe9\r\n")) as (connection, _):
        wire = await connection.send("GET", "/", (), b"")
        wire.close()
        assert wire.header("x-name").encode(errors="surrogateescape") == b"caf\xe9"


@pytest.mark.parametrize("turns", range(1, 12))
async def test_a_cancel_is_heeded_at_any_moment_of_connecting(turns):
    async with answering(b"") as (connection, _):
        asking = asyncio.create_task(connection.fetch("/health"))
        for _ in range(turns):
            await asyncio.sleep(0)
        asking.cancel()
        await asyncio.wait([asking], timeout=30)
        assert asking.cancelled()


async def test_a_certificate_must_be_trusted(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    async with answering(SIZED, context=context) as (connection, _):
        with pytest.raises(Unreachable, match="SSLCertVerificationError"):
            await connection.fetch("/health")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    async with answering(SIZED, context=context) as (connection, _):
        assert await connection.fetch("/health") == (200, b"hi")
