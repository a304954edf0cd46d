"""HTTP to one server."""

from base64 import b64encode
from collections.abc import Mapping

import aiohttp
import msgspec
from yarl import URL

from router.backends.openai.call import Headers, Lost

_CONNECT_S = 5.0
_IDLE_S = 4.0  # uvicorn and llama.cpp close an idle connection after 5 s
_NOT_PASSED_ON = {
    *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"),
    *("te", "trailer", "transfer-encoding", "upgrade"),
    *("host", "expect", "accept-encoding", "content-encoding", "content-length", "x-request-id"),  # we set our own
}

NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_NOT_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)


class Unreachable(Lost):
    pass


def end_to_end(headers: Mapping[str, str], *also_dropped: str) -> Headers:
    named = headers.get("connection", "").lower().replace(" ", "").split(",")
    dropped = _NOT_PASSED_ON.union(named, also_dropped)
    return [
        (name, value)
        for name, value in headers.items()
        if (lower := name.lower()) not in dropped and not lower.startswith("x-router-")
    ]


def describe(error: BaseException) -> str:
    """For clients too, so it holds no address."""
    return getattr(error, "strerror", None) or type(error).__name__


class Connection:
    def __init__(self, address: str, api_key: str | None) -> None:
        url = URL(address)
        self._root = str(url.with_user(None)).rstrip("/").removesuffix("/v1")
        self._own_headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if api_key:
            self._own_headers["Authorization"] = f"Bearer {api_key}"
        elif url.user:
            login = b64encode(f"{url.user}:{url.password or ''}".encode())
            self._own_headers["Authorization"] = f"Basic {login.decode()}"
        self._replaced = {name.lower() for name in self._own_headers}
        self._kept_alive = _session(aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_S))
        self._fresh = _session(aiohttp.TCPConnector(limit=0, force_close=True))

    async def close(self) -> None:
        await self._kept_alive.close()
        await self._fresh.close()

    async def send(self, path: str, body: object = None, headers: Headers | None = None) -> aiohttp.ClientResponse:
        """A POST if it has a body. Raises Lost if no answer begins."""
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        url = URL(self._root + path, encoded=True)
        sent = [*(pair for pair in headers or () if pair[0].lower() not in self._replaced), *self._own_headers.items()]
        reached = False
        # The server may have closed an idle connection just as we used it.
        for session in (self._kept_alive, self._fresh):
            try:
                return await session.request(method, url, data=data, headers=sent, allow_redirects=False)
            except _NOT_CONNECTED as error:
                cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
                raise Unreachable(f"no connection: {describe(cause)}", suspect=reached) from error
            except NETWORK_ERRORS as error:
                reached, reason = True, describe(error)
        raise Lost(f"it gave no answer: {reason}")

    async def fetch(self, path: str, body: object = None, headers: Headers | None = None) -> tuple[int, bytes]:
        async with await self.send(path, body, headers) as response:
            return response.status, await read_all(response)


async def read_all(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.read()
    except NETWORK_ERRORS as error:
        raise Lost(f"its answer was cut: {describe(error)}") from error


def _session(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),  # or one client's cookie would go out with another's request
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S),
        skip_auto_headers=("Accept", "User-Agent"),
    )
