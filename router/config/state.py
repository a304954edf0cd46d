"""Where the router keeps what outlasts it. Folders are by port, so that two routers on a host never share one."""

import os
from pathlib import Path
from urllib.parse import quote

from router.config.schema import Adapters

ADMIN_TOKEN_VARIABLE = "TRTLLM_ROUTER_ADMIN_TOKEN"


def admin_file(metrics_port: int) -> Path:
    """While a router serves, this tells the commands on its host how to reach it: `url`, `token` and `cert`."""
    return _root() / f"admin-{metrics_port}.json"


def store_folder(grpc_port: int, model: str, adapters: Adapters | None = None) -> Path:
    if adapters and adapters.store:
        return Path(adapters.store)
    return _root() / str(grpc_port) / "adapters" / quote(model, safe="")


def _root() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "trtllm-router"
