"""Our gRPC client, calling grpcio's server, whose core is also Triton's."""

import asyncio
import gc
import shutil
import socket
from contextlib import asynccontextmanager, closing

import grpc
import pytest

from router.core.errors import Code, RequestError
from router.rpc.client import NOT_CONNECTED, Call, Client
from scripts.benchmark.tools import nginx
from tests.rpc.test_server import LARGE, MIB, settled
from tests.support.router import free_port


async def echo(message, context):
    await context.write(message)


async def peer(_, context):
    await context.write(context.peer().encode())


async def fail(message, context):
    await context.write(b"first")
    await context.abort(grpc.StatusCode.NOT_FOUND, message.decode())


@asynccontextmanager
async def served(port=None, compression=None, **handlers):
    """Yields a client, which has the `address`."""
    handlers |= {"echo": echo, "peer": peer, "fail": fail}
    methods = {name: grpc.unary_stream_rpc_method_handler(one) for name, one in handlers.items()}
    server = grpc.aio.server(None, [grpc.method_handlers_generic_handler("t", methods)], None, LARGE, None, compression)
    server.add_insecure_port(address := f"127.0.0.1:{port or free_port()}")
    await server.start()
    try:
        with closing(Client(address, None)) as client:
            client.address = address
            yield client
    finally:
        await server.stop(None)


async def ask(client, method, message=b"", metadata=(), timeout_s=None):
    """The answers, and then the error's code and text if there is one."""
    call, answers = client.call(f"/t/{method}", message, metadata, timeout_s), []
    try:
        while (answer := await call.read()) is not None:
            answers.append(answer)
    except RequestError as error:
        answers += [error.code, error.message]
    finally:
        client.release(call)
    return answers


@pytest.mark.parametrize("compression", list(grpc.Compression), ids=lambda one: one.name)
async def test_messages_of_any_size_arrive_whole(compression):
    async with served(compression=compression) as client:
        for size in (0, 1, 70_000, 9 * MIB):
            assert await ask(client, "echo", b"x" * size) == [b"x" * size]


async def test_the_server_sees_the_metadata_and_the_deadline():
    async def look(_, context):
        headers = dict(context.invocation_metadata())
        await context.write(headers["x-a"].encode() + headers["x-b-bin"] + b"%d" % round(context.time_remaining(), -3))

    async with served(look=look) as client:
        assert await ask(client, "look", b"", [("x-a", "1 2"), ("x-b-bin", b"\0\xff")], 1000) == [b"1 2\0\xff1000"]


async def test_an_error_keeps_its_code_and_text_and_the_connection_is_used_again():
    async with served() as client:
        before = await ask(client, "peer")
        for text in ("100% of\n模型 🙂", "x" * 50_000):
            assert await ask(client, "fail", text.encode()) == [b"first", Code.NOT_FOUND, text]
        assert (await ask(client, "no"))[0] is Code.UNIMPLEMENTED
        assert await ask(client, "peer") == before


async def test_an_error_may_end_in_a_space():
    async with served() as client:
        for text in ("got [1,2]. ", " x", "x" * 9000 + " "):
            assert await ask(client, "fail", text.encode()) == [b"first", Code.NOT_FOUND, text]


async def test_an_error_that_is_too_long_to_read_ends_only_its_own_call():
    go = asyncio.Event()

    async def slow(_, context):
        await go.wait()
        await context.write(b"done")

    async with served(slow=slow) as client:
        other = asyncio.create_task(ask(client, "slow"))
        *_, code, problem = await ask(client, "fail", b"x" * 200_000)
        assert code is Code.INTERNAL and "could not be read" in problem
        go.set()
        assert await other == [b"done"] and await ask(client, "echo", b"x") == [b"x"]


async def test_a_call_that_is_released_early_is_cancelled_on_the_server():
    cancelled = asyncio.Event()

    async def wait(_, context):
        try:
            await context.write(b"begun")
            await asyncio.Future()
        finally:
            cancelled.set()

    async with served(wait=wait) as client:
        call = client.call("/t/wait", b"", [], None)
        assert await call.read() == b"begun"
        client.release(call)
        await cancelled.wait()


async def test_a_reader_that_is_behind_holds_the_server_back():
    sent = []

    async def flood(_, context):
        for index in range(300):
            sent.append(index)
            await context.write(bytes(100_000))

    async with served(flood=flood) as client:
        call = client.call("/t/flood", b"", [], None)
        assert await settled(sent.__len__) < 30
        assert [len(await call.read()) for _ in range(300)] == [100_000] * 300 and await call.read() is None
        client.release(call)


async def test_a_server_is_unavailable_only_while_it_is_away():
    port = free_port()
    with closing(Client(f"127.0.0.1:{port}", None)) as client:
        assert await ask(client, "echo") == [Code.UNAVAILABLE, f"{NOT_CONNECTED}: ConnectionRefusedError"]
        for _ in range(2):
            async with served(port):
                assert await ask(client, "echo", b"x") == [b"x"]


async def test_a_server_that_is_slow_to_accept_is_waited_for(monkeypatch):
    monkeypatch.setattr("router.rpc.client._CONNECT_S", 1)
    with socket.create_server(("127.0.0.1", port := free_port())):
        code, _ = await ask(Client(f"127.0.0.1:{port}", None), "echo", timeout_s=1.2)
    assert code is Code.DEADLINE_EXCEEDED


async def test_an_http_1_port_is_no_server():
    def refuse(_, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    async with await asyncio.start_server(refuse, "127.0.0.1", port := free_port()):
        code, problem = await ask(Client(f"127.0.0.1:{port}", None), "echo")
    assert code is Code.UNAVAILABLE and problem.startswith(NOT_CONNECTED)


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs NGINX on PATH")
async def test_through_nginx_a_missing_server_is_unavailable():
    port = free_port()
    with nginx([f"127.0.0.1:{port}"], "grpc") as proxy, closing(Client(f"127.0.0.1:{proxy.port}", None)) as client:
        async with served(port):
            assert await ask(client, "fail", b"no") == [b"first", Code.NOT_FOUND, "no"]
        assert await ask(client, "echo") == [
            Code.UNAVAILABLE,
            "the server's answer has the HTTP status 502, and no gRPC status",
        ]


async def test_a_call_leaves_no_reference_cycle():
    async with served() as client:
        gc.collect()
        gc.disable()
        try:
            await ask(client, "echo", timeout_s=100)
            await ask(client, "fail")
            for _ in range(2):  # on the idle connection, and then on one that is still being made
                call = client.call("/t/echo", b"", [], None)
                await asyncio.sleep(0)
                client.release(call)
            del call
            await ask(Client(f"127.0.0.1:{free_port()}", None), "echo")
            await asyncio.sleep(0)
            assert not [
                one for one in gc.get_objects() if type(one).__module__ == Call.__module__ and one is not client
            ]
        finally:
            gc.enable()
