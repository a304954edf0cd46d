"""HTTP to one server."""

import asyncio
import ssl
import time
from base64 import b64encode
from collections.abc import Sequence

import msgspec
from yarl import URL

from router.core.errors import Lost
from router.transport.http_wire import Wire

_CONNECT_S = 5.0
_IDLE_S = 4.0  # uvicorn and llama.cpp close an idle connection after 5 s


class Unreachable(Lost):
    pass


class Connection:
    def __init__(self, address: str, api_key: str | None) -> None:
        url = self._url = URL(address)
        self._root = url.raw_path.rstrip("/").removesuffix("/v1")
        own = {"host": url.host_port_subcomponent, "accept-encoding": "identity"}
        if api_key:
            own["authorization"] = f"Bearer {api_key}"
        elif url.user:
            login = b64encode(f"{url.user}:{url.password or ''}".encode())
            own["authorization"] = f"Basic {login.decode()}"
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._replaced = {*own, "content-type"}
        self._own_headers = "".join(f"{name}: {value}\r\n" for name, value in own.items())
        self._idle: dict[Wire, float] = {}  # -> since when; the latest is last

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[0].close()

    async def send(
        self,
        method: str,
        path: str,
        headers: Sequence[tuple[str, str]],
        data: bytes,
        kind: str = "application/json",
        *,
        once: bool = False,
    ) -> Wire:
        """Raises Lost if no answer begins. The caller releases or closes the wire.

        A server may close an idle connection just as we use it, and the request is then sent again on a new one.
        With `once`, it is sent only on a new one.
        """
        passed = "".join([f"{name}: {value}\r\n" for name, value in headers if name not in self._replaced])
        head = f"{method} {self._root}{path} HTTP/1.1\r\n{self._own_headers}{passed}content-type: {kind}\r\n"
        request = b"%bcontent-length: %d\r\n\r\n%b" % (head.encode(errors="surrogateescape"), len(data), data)
        if (idle := None if once else self._reuse()) and await idle.ask(request):
            return idle
        wire = await self._connect(suspect=idle is not None)
        if not await wire.ask(request):
            raise Lost("it gave no answer")
        return wire

    async def fetch(self, path: str, body: object = None, headers: Sequence[tuple[str, str]] = ()) -> tuple[int, bytes]:
        """A POST if it has a body."""
        method, data = ("GET", b"") if body is None else ("POST", msgspec.json.encode(body))
        wire = await self.send(method, path, headers, data)
        try:
            return wire.status, await wire.read()
        finally:
            self.release(wire) if wire.ended else wire.close()

    def release(self, wire: Wire) -> None:
        """The end of its body may be still to come: it follows [DONE], but not always in one packet."""
        if wire.ended and not wire.reusable:
            return wire.close()
        self._idle[wire] = time.monotonic()

    def _reuse(self) -> Wire | None:
        idle, stale_s = self._idle, time.monotonic() - _IDLE_S
        while idle and idle[oldest := next(iter(idle))] < stale_s:
            del idle[oldest]
            oldest.close()
        for wire in reversed(idle):
            if wire.reusable:
                del idle[wire]
                return wire
        return None

    async def _connect(self, suspect: bool) -> Wire:
        url, loop = self._url, asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_CONNECT_S):
                return (await loop.create_connection(Wire, url.raw_host or "", url.port or 80, ssl=self._tls))[1]
        except Exception as error:
            raise Unreachable(f"no connection: {type(error).__name__}", suspect) from error  # clients see no address
