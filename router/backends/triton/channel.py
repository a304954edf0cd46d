"""Triton's gRPC calls to one server."""

import re
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as pb

from router.backends.triton.tls import credentials
from router.config.schema import Model
from router.core.errors import Code, RequestError
from router.protocols.triton import ServerError
from router.rpc.client import Client

RESTRICTED = re.compile(r"This protocol is restricted, expecting header '(triton-grpc-protocol-[\w.-]+)'", re.ASCII)

Headers = Iterable[tuple[str, str | bytes]]

# Those that are left out describe a body, and gRPC sets its own.
_NAME = re.compile(r"(?!content-|grpc-|proxy-|user-agent$|inference-header-content-length$)[0-9a-z_.-]+")
_VALUE = re.compile(r"[ -~]*")
_SERVICE = "/inference.GRPCInferenceService/"
_NOT_TRITON = "the server's answer is not in Triton's protocol"


class Channel:
    """Every failure is a ServerError."""

    def __init__(self, address: str, settings: Model) -> None:
        tls = credentials(settings.server_tls) if address.startswith("https://") else None
        self._client = Client(address.removeprefix("https://"), tls)
        self._api_key = settings.api_key
        self._key = {"authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        self._unlocking: dict[str, str] = {}  # the headers that the server's restricted calls have asked for

    async def reopen(self) -> None:
        """Connections to a host that vanished would otherwise be tried one by one."""
        self._client.close_idle()

    async def close(self) -> None:
        self._client.close()

    async def ask(self, method: str, timeout_s: float, **fields: Any) -> Any:
        """Triton names the header that a restricted call needs, so `api_key` is then sent in it."""
        request = getattr(pb, f"{method}Request")(**fields).SerializeToString()
        parse, sent = getattr(pb, f"{method}Response").FromString, dict(self._unlocking)
        try:
            replies = [one async for one in self._call(method, request, (self._key | sent).items(), timeout_s, parse)]
            if len(replies) == 1:
                return replies[0]
            refusal = ServerError(Code.INTERNAL, _NOT_TRITON)
        except ServerError as error:
            refusal = error
        if not (restricted := RESTRICTED.fullmatch(refusal.message)):
            raise refusal
        if not self._api_key or (header := restricted[1].lower()) in sent:
            problem = f"the server restricts {method}; set `api_key` to the value of its header {restricted[1]}"
            raise ServerError(Code.PERMISSION_DENIED, problem)
        self._unlocking[header] = self._api_key
        return await self.ask(method, timeout_s, **fields)

    def infer(
        self, message: bytes, headers: Headers, own: dict[str, str], unary: bool, timeout_s: float | None = None
    ) -> AsyncGenerator[pb.ModelStreamInferResponse, None]:
        """Each request has a call of its own, so it can be cancelled or held back alone, and its end is plain.

        `headers` are the client's, and give way to the router's `own`.
        """
        own = own | self._key
        dropped = (*own, "x-api-key") if self._key else own
        metadata = [*(entry for entry in headers if entry[0] not in dropped and _can_carry(*entry)), *own.items()]
        if unary:
            return self._call("ModelInfer", message, metadata, timeout_s, _as_streamed)
        return self._call("ModelStreamInfer", message, metadata, timeout_s, pb.ModelStreamInferResponse.FromString)

    async def _call(
        self, method: str, message: bytes, metadata: Headers, timeout_s: float | None, parse: Callable[[bytes], Any]
    ) -> AsyncGenerator[Any, None]:
        call = self._client.call(_SERVICE + method, message, metadata, timeout_s)
        del message  # which may hold an adapter's weights
        try:
            while (data := await call.read()) is not None:
                yield parse(data)
        except RequestError as error:
            raise ServerError(error.code, error.message) from None
        except DecodeError:
            raise ServerError(Code.INTERNAL, _NOT_TRITON) from None
        finally:
            self._client.release(call)


def _can_carry(name: str, value: str | bytes) -> bool:
    readable = isinstance(value, str) and not name.endswith("-bin") and _VALUE.fullmatch(value)
    return bool(_NAME.fullmatch(name) and (readable or isinstance(value, bytes)))


def _as_streamed(response: bytes) -> pb.ModelStreamInferResponse:
    message = pb.ModelStreamInferResponse()
    message.infer_response.MergeFromString(response)
    return message
