"""Follows the DNS names in `urls`, such as a headless Service's, as their addresses come and go."""

import asyncio
import logging
import socket
from collections.abc import Callable
from urllib.parse import urlsplit

log = logging.getLogger(__name__)

_LOOKUP_S = 1.0


async def follow_names(urls: list[str], on_servers: Callable[[list[str]], None]) -> None:
    """A name that stops resolving keeps its addresses: DNS may be what failed, and health checks cover the rest."""
    servers: dict[str, list[str]] = {}
    failing: set[str] = set()
    while True:
        for url in urls:
            try:
                found = await _resolve(url)
            except (OSError, UnicodeError) as error:  # the second is for a name such as a..b
                if url not in failing:
                    log.warning("%s does not resolve: %s", url, error)
                failing.add(url)
                continue
            failing.discard(url)
            if found != servers.get(url):
                log.info("%s is now %s", url, ", ".join(found))
            servers[url] = found
        if servers:
            on_servers(list(dict.fromkeys(server for found in servers.values() for server in found)))
        await asyncio.sleep(_LOOKUP_S)


async def _resolve(url: str) -> list[str]:
    parts = urlsplit(url if "//" in url else f"//{url}")
    entries = await asyncio.get_running_loop().getaddrinfo(parts.hostname, None, type=socket.SOCK_STREAM)
    family = min(entry[0] for entry in entries)  # a server with both kinds of address is still one server
    hosts = {f"[{at[0]}]" if family == socket.AF_INET6 else str(at[0]) for kind, *_, at in entries if kind == family}
    port = f":{parts.port}" if parts.port else ""
    return [parts._replace(netloc=host + port).geturl().removeprefix("//") for host in sorted(hosts)]
