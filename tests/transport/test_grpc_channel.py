"""A channel that the router closes, as when a reload removes its server."""

import asyncio
import socket

import pytest

from router.config.schema import Model
from router.core.errors import Code
from router.protocols.triton import ServerError
from router.transport.grpc_channel import Channel

CALLS = {
    "ask": lambda channel: channel.ask("ModelConfig", 60, name="m"),
    "unary": lambda channel: anext(channel.infer(b"", [], {}, unary=True)),
    "stream": lambda channel: anext(channel.infer(b"", [], {}, unary=False)),
}


@pytest.fixture
def silent_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
async def test_its_calls_fail_as_unavailable_and_do_not_cancel_their_callers(silent_server, call):
    channel = Channel(silent_server, Model())
    running = asyncio.ensure_future(call(channel))
    await asyncio.sleep(0.05)
    await channel.close()
    for outcome in await asyncio.gather(running, call(channel), return_exceptions=True):
        assert isinstance(outcome, ServerError) and outcome.code is Code.UNAVAILABLE


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
async def test_a_caller_can_still_be_cancelled(silent_server, call):
    channel = Channel(silent_server, Model())
    running = asyncio.ensure_future(call(channel))
    await asyncio.sleep(0.05)
    running.cancel()
    await asyncio.wait([running])
    await channel.close()
    assert running.cancelled()
