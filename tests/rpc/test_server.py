"""Our gRPC server, called by grpcio and, for what grpcio would never send, by a bare HTTP/2 client."""

import asyncio
import gc
import gzip
import random
from contextlib import asynccontextmanager

import grpc
import ngh2
import pytest

from router.core.errors import Code, RequestError
from router.rpc.server import Call, Server
from tests.support.router import free_port

MIB = 1 << 20
LARGE = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]


async def echo(call):
    while (message := await call.read()) is not None:
        await call.write(message)


@asynccontextmanager
async def served(most_connections=10, **handlers):
    """Yields a channel, which has the `port` and the `server`."""
    server, port = (
        Server({f"/t/{name}": one for name, one in {"echo": echo, **handlers}.items()}, most_connections),
        free_port(),
    )
    site = await asyncio.get_running_loop().create_server(server.accept, "127.0.0.1", port)
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", LARGE) as channel:
        channel.port, channel.server = port, server
        yield channel
    site.close()
    await server.stop(0)


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value.code().name, caught.value.details()


async def settled(count):
    """The count, once it has stopped rising."""
    while True:
        before = count()
        await asyncio.sleep(0.1)
        if count() == before > 0:
            return before


@pytest.mark.parametrize("compression", list(grpc.Compression), ids=lambda one: one.name)
async def test_messages_of_any_size_arrive_whole_and_in_order(compression):
    sizes = [0, 1, 16_379, 16_384, MIB - 5, MIB, 0, 5 * MIB, *range(100)]
    messages = [(random.randbytes(99) * (size // 99 + 1))[:size] for size in sizes]
    async with served() as channel:
        assert [
            one async for one in channel.stream_stream("/t/echo")(iter(messages), compression=compression)
        ] == messages


@pytest.mark.optin
async def test_the_largest_message_passes():
    message = bytes(2**31 - 100)
    async with served() as channel:
        assert len(await channel.unary_unary("/t/echo")(message)) == len(message)


@pytest.mark.parametrize("text", ["plain", " 100% of\n模型 🙂 ", "%41", "模" * 5000])
@pytest.mark.parametrize("sent", [[], [b"first"]])
async def test_an_error_keeps_its_code_and_text_and_follows_the_messages(text, sent):
    async def fail(call):
        for message in sent:
            call.send(message)
        raise RequestError(Code.NOT_FOUND, text)

    async with served(fail=fail) as channel:
        call = channel.stream_stream("/t/fail")()  # its own half stays open
        assert [await call.read() for _ in sent] == sent
        assert await failure(call.read()) == ("NOT_FOUND", text[:666])


async def test_an_unknown_method_and_a_fault_of_ours_end_only_their_call(caplog):
    async def broken(call):
        raise KeyError("secret")

    async with served(broken=broken) as channel:
        assert await failure(channel.unary_unary("/t/no")(b"")) == ("UNIMPLEMENTED", "there is no gRPC method '/t/no'")
        code, text = await failure(channel.unary_unary("/t/broken")(b""))
        assert code == "INTERNAL" and "secret" not in text and "secret" in caplog.text
        assert await channel.unary_unary("/t/echo")(b"x") == b"x"


async def test_a_handler_sees_the_metadata_and_the_deadline():
    seen = []

    async def look(call):
        seen.append((call.metadata.get("x-a"), call.metadata.get("x-b-bin"), call.time_left_s()))
        call.send(b"")

    async with served(look=look) as channel:
        await channel.unary_unary("/t/look")(b"", metadata=[("x-a", "1 2"), ("x-b-bin", b"\0\xff")], timeout=1000)
        await channel.unary_unary("/t/look")(b"")
    assert seen == [("1 2", b"\0\xff", pytest.approx(1000, rel=0.1)), (None, None, float("inf"))]


async def test_thousands_of_cancelled_calls_end_their_handlers_and_nothing_else():
    ended = asyncio.Queue()

    async def wait(call):
        call.send(b"")
        try:
            await asyncio.Future()
        finally:
            ended.put_nowait(None)

    async with served(wait=wait) as channel:
        other = channel.stream_stream("/t/echo")()
        calls = [channel.unary_stream("/t/wait")(b"") for _ in range(1500)]
        await asyncio.gather(*(call.read() for call in calls))
        for call in calls:
            call.cancel()
        for _ in calls:
            await ended.get()
        await other.write(b"x")
        assert await other.read() == b"x"


async def test_a_handler_that_does_not_read_holds_back_its_own_sender_only():
    go, sent = asyncio.Event(), []

    async def count(call):
        await go.wait()
        total = 0
        while await call.read():
            total += 1
        call.send(b"%d" % total)

    def messages():
        for index in range(300):
            sent.append(index)
            yield bytes(100_000)

    async with served(count=count) as channel:
        call = channel.stream_unary("/t/count")(messages())
        assert await settled(sent.__len__) < 30
        assert await channel.unary_unary("/t/echo")(bytes(3 * MIB)) == bytes(3 * MIB)
        go.set()
        assert await call == b"300"


async def test_a_client_that_does_not_read_holds_back_its_own_handler_only():
    sent = []

    async def flood(call):
        for index in range(600):
            sent.append(index)
            await call.write(bytes(100_000))

    async with served(flood=flood) as channel:
        call = channel.unary_stream("/t/flood")(b"")
        assert await settled(sent.__len__) < 300
        assert await channel.unary_unary("/t/echo")(b"x") == b"x"
        assert sum([1 async for _ in call]) == 600


async def test_a_stop_lets_running_calls_finish():
    async with served() as channel:
        call = channel.stream_stream("/t/echo")()
        await call.write(b"1")
        assert await call.read() == b"1"
        stopping = asyncio.create_task(channel.server.stop(100))
        await call.write(b"2")
        await call.done_writing()
        assert await call.read() == b"2" and await call.code() is grpc.StatusCode.OK
        await stopping


async def test_a_connection_past_the_limit_is_closed():
    async with served(most_connections=1) as channel:
        assert await channel.unary_unary("/t/echo")(b"x") == b"x"
        reader, writer = await asyncio.open_connection("127.0.0.1", channel.port)
        assert await reader.read() == b""
        writer.close()


async def test_a_call_leaves_no_reference_cycle():
    async with served() as channel:
        gc.collect()
        gc.disable()
        try:
            await channel.unary_unary("/t/echo")(b"x", timeout=100)
            await failure(channel.unary_unary("/t/no")(b"x"))
            assert await status_of(channel.port, b"", [(b"grpc-timeout", b"1m")], end=False) == b"4"
            await asyncio.sleep(0)
            assert not [one for one in gc.get_objects() if type(one) is Call]
        finally:
            gc.enable()


async def status_of(port, body, headers=(), end=True):
    h2 = ngh2.Connection(ngh2.Role.CLIENT)
    h2.initiate_connection()
    start = {b":method": b"POST", b":scheme": b"http", b":authority": b"t", b":path": b"/t/echo"}
    h2.send_data(h2.send_request([*start.items(), *headers]), body, end_stream=end)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(h2.data_to_send())
        while data := await reader.read(MIB):
            h2.receive_data(data)
            for event in h2.events():
                if status := dict(getattr(event, "headers", ())).get(b"grpc-status"):
                    return status
    finally:
        writer.close()


@pytest.mark.parametrize(
    ("body", "headers", "end", "code"),
    [
        (b"\0\0\0", [], True, Code.INTERNAL),
        (b"\0\0\0\0\2x", [], True, Code.INTERNAL),
        (b"\0\x80\0\0\0", [], False, Code.RESOURCE_EXHAUSTED),
        (b"\1\0\0\0\1x", [], True, Code.INTERNAL),
        (b"\1\0\0\0\x0f" + gzip.compress(b"x")[:15], [], True, Code.INTERNAL),
        (b"", [(b"grpc-timeout", b"soon")], True, Code.INVALID_ARGUMENT),
        (b"", [(b"x-bin", b"A")], True, Code.INVALID_ARGUMENT),
        (b"", [(b"grpc-timeout", b"1m")], False, Code.DEADLINE_EXCEEDED),
    ],
    ids=[
        "cut prefix",
        "cut message",
        "too large",
        "not gzip",
        "cut gzip",
        "bad timeout",
        "bad base64",
        "past deadline",
    ],
)
async def test_a_call_that_cannot_be_read_gets_a_status(body, headers, end, code):
    async with served() as channel:
        assert await status_of(channel.port, body, headers, end) == b"%d" % code.value


async def test_a_client_that_speaks_http_1_is_hung_up_on_without_a_traceback(caplog):
    async with served() as channel:
        reader, writer = await asyncio.open_connection("127.0.0.1", channel.port)
        writer.write(b"GET /v2/health/ready HTTP/1.1\r\nHost: t\r\n\r\n")
        await reader.read()
        writer.close()
        assert await channel.unary_unary("/t/echo")(b"x") == b"x" and not caplog.records
