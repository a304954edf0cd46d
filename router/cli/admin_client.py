"""Calls a running router's admin API."""

import functools
import json
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlencode, urlsplit

import click

from router.config.state import ADMIN_TOKEN_VARIABLE, admin_file
from router.core.errors import SetupError


class AdminClient:
    def __init__(self, metrics_port: int, url: str | None) -> None:
        path = admin_file(metrics_port)
        # A local router's token is never sent to an address that the user typed.
        local = json.loads(path.read_bytes()) if url is None and os.access(path, os.R_OK) else {}
        self.url: str = url or local.get("url") or f"http://127.0.0.1:{metrics_port}"
        self.token: str | None = local.get("token") or os.environ.get(ADMIN_TOKEN_VARIABLE)
        self._cert: str | None = local.get("cert")

    def call(self, method: str, path: str, body: object = None, **query: str | None) -> Any:
        """Only reading has a time limit, since a restart may take as long as its models take to load."""
        import http.client

        target = f"/admin/{path}?{urlencode({key: value for key, value in query.items() if value is not None})}"
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        try:
            parts, timeout_s = (
                urlsplit(self.url if "//" in self.url else f"//{self.url}"),
                10 if method == "GET" else None,
            )
            if parts.scheme == "https":
                connection: Any = http.client.HTTPSConnection(parts.netloc, timeout=timeout_s, context=self._trust())
            else:
                connection = http.client.HTTPConnection(parts.netloc, timeout=timeout_s)
            connection.request(method, target, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            answer = json.load(response)
        except (OSError, ValueError, http.client.HTTPException) as error:
            fix = "Is it running? --metrics-port or --url says where it is"
            raise SetupError(f"no router answered at {self.url} ({error}). {fix}") from error
        if response.status != 200:
            raise SetupError(answer.get("error", f"the router answered {response.status}"))
        return answer

    def _trust(self) -> Any:
        """The local router is known by its very certificate, whatever name that is for."""
        import ssl

        context = ssl.create_default_context(cafile=self._cert)
        if self._cert:
            context.check_hostname = False
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return context


def with_admin(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options that say where the router is, and an AdminClient as its first argument."""

    @click.option(
        "--metrics-port", type=click.IntRange(1, 65535), default=8002, show_default=True, help="The router's."
    )
    @click.option("--url", help=f"Of another host's metrics port; its token comes from {ADMIN_TOKEN_VARIABLE}.")
    @functools.wraps(command)
    def wrapped(metrics_port: int, url: str | None, **arguments: Any) -> None:
        command(AdminClient(metrics_port, url), **arguments)

    return wrapped
