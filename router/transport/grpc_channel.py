"""The gRPC connection to one server."""

import asyncio
import re
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as pb

from router.config.schema import Model
from router.core.errors import Code
from router.protocols.triton import ServerError
from router.transport.grpc_tls import credentials

MOST_MESSAGE_BYTES = 2**31 - 1

RESTRICTED = re.compile(r"This protocol is restricted, expecting header '(triton-grpc-protocol-[\w.-]+)'", re.ASCII)

Headers = Sequence[tuple[str, str | bytes]]

# Those that are left out describe a body, and gRPC sets its own.
_NAME = re.compile(r"(?!content-|grpc-|proxy-|user-agent$|inference-header-content-length$)[0-9a-z_.-]+")
_VALUE = re.compile(r"[ -~]*")
_SERVICE = "/inference.GRPCInferenceService/"
# On a channel that we close, a running call raises CancelledError, and a new one UsageError.
_FAILURES = grpc.aio.AioRpcError, DecodeError, asyncio.CancelledError, grpc.aio.UsageError
# No keepalive pings: by default Triton closes a connection that sends them.
_OPTIONS = {
    "grpc.max_receive_message_length": MOST_MESSAGE_BYTES,
    "grpc.max_send_message_length": MOST_MESSAGE_BYTES,
    "grpc.max_metadata_size": 1 << 20,  # an error's text travels there
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.min_reconnect_backoff_ms": 5000,  # despite its name, the time that connecting may take
    "grpc.dns_min_time_between_resolutions_ms": 1000,
}


class Channel:
    """Every failure is a ServerError."""

    def __init__(self, address: str, settings: Model) -> None:
        self._target = f"dns:///{address.removeprefix('https://')}"
        self._credentials = credentials(settings.server_tls) if address.startswith("https://") else None
        self._api_key = settings.api_key
        self._key = {"authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        self._unlocking: dict[str, str] = {}  # the headers that the server's restricted calls have asked for
        self._open()

    async def reopen(self) -> None:
        """A connection to a host that vanished would otherwise be kept for many minutes."""
        old = self._channel
        self._open()
        await old.close(grace=1)

    async def close(self) -> None:
        await self._channel.close()

    async def ask(self, method: str, timeout_s: float, **fields: Any) -> Any:
        """Triton names the header that a restricted call needs, so `api_key` is then sent in it."""
        request = getattr(pb, f"{method}Request")(**fields).SerializeToString()
        sent = dict(self._unlocking)
        try:
            call: Any = self._channel.unary_unary(_SERVICE + method)
            reply = await call(request, timeout=timeout_s, metadata=[*(self._key | sent).items()])
            return getattr(pb, f"{method}Response").FromString(reply)
        except _FAILURES as error:
            refusal = _translated(error)
        if not (restricted := RESTRICTED.fullmatch(refusal.message)):
            raise refusal
        if not self._api_key or (header := restricted[1].lower()) in sent:
            problem = f"the server restricts {method}; set `api_key` to the value of its header {restricted[1]}"
            raise ServerError(Code.PERMISSION_DENIED, problem)
        self._unlocking[header] = self._api_key
        return await self.ask(method, timeout_s, **fields)

    async def infer(
        self, message: bytes, headers: Headers, own: dict[str, str], unary: bool, timeout_s: float | None = None
    ) -> AsyncGenerator[pb.ModelStreamInferResponse]:
        """Each request has a call of its own, so it can be cancelled or held back alone, and its end is plain.

        `headers` are the client's, and give way to the router's `own`.
        """
        own = own | self._key
        dropped = (*own, "x-api-key") if self._key else own
        metadata = [*(entry for entry in headers if entry[0] not in dropped and _can_carry(*entry)), *own.items()]
        call = None
        try:
            call = (self._unary if unary else self._stream)(message, metadata=metadata, timeout=timeout_s)
            del message
            if unary:
                whole = pb.ModelStreamInferResponse()
                whole.infer_response.MergeFromString(await call)
                yield whole
            else:
                while (data := await call.read()) is not grpc.aio.EOF:
                    yield pb.ModelStreamInferResponse.FromString(data)
        except _FAILURES as error:
            raise _translated(error) from None
        finally:
            if call:
                call.cancel()

    def _open(self) -> None:
        if self._credentials:
            self._channel = grpc.aio.secure_channel(self._target, self._credentials, list(_OPTIONS.items()))
        else:
            self._channel = grpc.aio.insecure_channel(self._target, list(_OPTIONS.items()))
        self._unary: Any = self._channel.unary_unary(_SERVICE + "ModelInfer")
        # On the wire, this is a stream whose client sends one message and closes its half.
        self._stream: Any = self._channel.unary_stream(_SERVICE + "ModelStreamInfer")


def _can_carry(name: str, value: str | bytes) -> bool:
    readable = isinstance(value, str) and not name.endswith("-bin") and _VALUE.fullmatch(value)
    return bool(_NAME.fullmatch(name) and (readable or isinstance(value, bytes)))


def _translated(error: BaseException) -> ServerError:
    if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
        raise error
    if isinstance(error, DecodeError):
        return ServerError(Code.INTERNAL, "the server's answer is not in Triton's protocol")
    if not isinstance(error, grpc.aio.AioRpcError):
        return ServerError(Code.UNAVAILABLE, "the connection to the server was closed")
    return ServerError(Code.__members__.get(error.code().name, Code.UNKNOWN), error.details() or error.code().name)
