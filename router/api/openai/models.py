"""The names that a client may give as `model`."""

import time
from typing import Any

from router.api.access import Client
from router.config.schema import TRITON_NAMES
from router.core.errors import Code, RequestError, invalid, quote
from router.dispatch.pool import Pool
from router.dispatch.service import Target

_STARTED_UNIX_S = int(time.time())


def list_models(client: Client) -> dict[str, dict[str, Any]]:
    """By name. Models come before adapters, since tools take the first for the model."""
    pools = client.pools()
    cards = {name: _card(name, pool, None) for pool in pools for name in _model_names(client, pool)}
    for pool in pools:
        offered = {name for worker in pool.workers.values() for name in worker.adapters}
        for name in sorted(offered.union(pool.catalogue.names())):
            if name not in cards and client.may_use(pool.name, name):
                cards[name] = _card(name, pool, pool.name)
    return cards


def find_model(client: Client, name: object) -> Target:
    if name is None or name == "":
        pools = client.pools()
        if len([pool for pool in pools if pool.plan.engine != "triton"] or pools) != 1:
            raise invalid("'model' is missing; GET /v1/models lists the names")
        return Target(pools[0])
    if not isinstance(name, str):
        raise invalid(f"'model' must be a string, not {quote(name)}")
    if (target := client.find(name, "openai")) is None:
        raise unknown_model(client, name)
    return target


def unknown_model(client: Client, name: str) -> RequestError:
    for pool in client.pools():
        if pool.plan.engine == "openai" and not pool.ready and not any(w.models for w in pool.workers.values()):
            return pool.unavailable()  # its servers may yet turn out to have the name
    advice = "GET /v1/models lists those that do, and a model's `aliases` in the config add more"
    return RequestError(Code.NOT_FOUND, f"the model {quote(name)} does not exist; {advice}")


def _model_names(client: Client, pool: Pool) -> list[str]:
    aliases = [name for name, owner in client.service.names.items() if owner is pool and name not in TRITON_NAMES]
    theirs = {name for worker in pool.workers.values() for name in worker.models}
    if pool.plan.engine == "triton":  # its other models need not be language models
        return [pool.name, *aliases, *(name for name in TRITON_NAMES if name in theirs)]
    return [*sorted(theirs), pool.name, *aliases]


def _card(name: str, pool: Pool, parent: str | None) -> dict[str, Any]:
    card = {"id": name, "object": "model", "created": _STARTED_UNIX_S, "owned_by": "trtllm-router", "parent": parent}
    # A router in front asks for token ids only if this is true, since some servers would refuse its request.
    card["gives_token_ids"] = all(w.limits or w.server_limits.gives_ids for w in pool.workers.values() if w.load)
    return card | {"max_model_len": min(filter(None, (w.max_seq_len for w in pool.workers.values())), default=None)}
