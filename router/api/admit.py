"""Makes the Request for a call: its adapter, its size, and the workers that may take it. Every API comes here."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from router.api.access import Client
from router.core.adapter import Adapter
from router.core.errors import Code, RequestError, invalid, quote
from router.core.passthrough import Passthrough
from router.core.request import MOST_SEQUENCES, Caller, Generate, Request, slot_key
from router.dispatch.pool import Pool
from router.dispatch.service import Target
from router.model.token_ratio import TokenRatio
from router.scheduling.prefixes import hash_blocks

# Servers ignore a field that they do not know, so one with such a name would be answered by the base model.
ADAPTER_FIELD = re.compile(r"(^|[_.-])(lora|adapter|peft)s?($|[_.-]|id|name|path)", re.IGNORECASE)

_MOST_TOKENS = 1 << 17  # of an unchecked call, so that an absurd one goes on to be refused, and does not wait
_MOST_HASHED = 1 << 22  # characters or tokens
_MOST_CHARACTERS_LEARNT = 8  # to a token, so that a prompt which the server truncates cannot spoil every estimate

_ratios: WeakKeyDictionary[Pool, defaultdict[str, TokenRatio]] = WeakKeyDictionary()


@dataclass(slots=True)
class Size:
    """What a codec can tell of a call's work."""

    prompts: Sequence[str | bytes | Sequence[int]] = ()  # text or token ids; none if it is not a language model's work
    max_tokens: int = 0
    rows: int = 1  # how many prompts there are, which may be packed into one
    sequences: int = 1
    watched: bool = False  # the router will see the answer's tokens as they are made
    cached: bool = True  # a worker may keep the prompt in its prefix cache
    size_bytes: int = 0
    route: str = ""  # each has its own tokens to a character, since a chat's template adds some


def admit(target: Target, caller: Caller, body: Generate | Passthrough, adapter: Adapter | None, size: Size) -> Request:
    pool = target.pool
    request = Request(body, caller, adapter, watched=size.watched, size_bytes=size.size_bytes)
    if adapter or target.model:
        request.workers = _able_workers(target, caller, adapter)
    if not size.prompts:
        return request
    characters = sum([len(prompt) for prompt in size.prompts if isinstance(prompt, (str, bytes))])
    tokens: float = sum(map(len, size.prompts)) - characters
    if characters:
        ratio = (_ratios.get(pool) or _ratios.setdefault(pool, defaultdict(TokenRatio)))[size.route]
        tokens += ratio.estimate(characters)
        request.on_count = lambda counted: ratio.learn(characters, max(counted, characters // _MOST_CHARACTERS_LEARNT))
    request.prompt_tokens = max(1, round(tokens / size.rows))
    request.max_tokens = size.max_tokens if isinstance(body, Generate) else min(size.max_tokens, _MOST_TOKENS)
    request.sequences = min(size.sequences, MOST_SEQUENCES)
    if size.cached:
        request.blocks = hash_blocks(size.prompts[0][:_MOST_HASHED], (caller.cache_scope, slot_key(adapter)))
    return request


async def choose_adapter(client: Client, target: Target, given: Mapping[str, Any]) -> Adapter | None:
    """From the model's name, or from `lora_name`, `lora_task_id`, `lora_weights` and `lora_config` without a batch.

    An adapter without weights is one that existing servers have of their own.
    """
    pool, named = target.pool, target.adapter
    name, task_id = given.get("lora_name") or named, given.get("lora_task_id")
    weights, config = given.get("lora_weights"), given.get("lora_config")
    if not name and (given.get("lora_path") or "lora_id" in given):
        raise invalid("'lora_id' and 'lora_path' cannot choose an adapter alone; give its name as 'lora_name'")
    if (weights is None) != (config is None):
        raise invalid("Request for LoRA inference must have both lora_weights and lora_keys ('lora_config')")
    if weights is not None and task_id is None:
        raise invalid("'lora_weights' needs a 'lora_task_id' to keep them under")
    if name and (task_id is not None or name != (named or name)):
        raise invalid("the model's name, 'lora_name' and 'lora_task_id' each choose an adapter; use one of them")
    if name:
        client.check(pool.name, name)
        if name not in pool.catalogue and any(name in worker.adapters for worker in pool.workers.values()):
            return Adapter(name, name)
        return await pool.catalogue.by_name(name)
    if task_id is None:
        return None
    if task_id < 0:
        raise invalid(f"'lora_task_id' must be at least 0, not {task_id}")
    if weights is not None and config is not None:
        client.check(pool.name, f"task-{task_id}")
        return await pool.catalogue.put_inline(client.tenant, task_id, weights, config)
    try:
        adapter = await pool.catalogue.by_task_id(client.tenant, task_id)
    except RequestError as error:
        # Triton servers may have had it before we came. But they know no tenants, so with keys it could be anyone's.
        theirs = pool.plan.engine == "triton" and not (client.has_key or pool.catalogue.has_seen("", task_id))
        if error.code is not Code.NOT_FOUND or not theirs:
            raise
        return Adapter(f"task-{task_id}", f"task-{task_id}", task_id=task_id)
    client.check(pool.name, adapter.name)
    return adapter


def _able_workers(target: Target, caller: Caller, adapter: Adapter | None) -> frozenset[str] | None:
    """Those that have the model, and have or can load the adapter. None is all of them."""
    pool = target.pool
    able = pool.offering(target.model) if target.model else frozenset(pool.workers)
    if adapter and not adapter.weights:
        able = able & pool.offering(adapter.name) or able  # Triton does not list its own
    elif adapter and adapter.weights:
        reasons = {name: why for name, why in pool.refusals(adapter.weights).items() if caller.worker in (None, name)}
        if reasons and all(reasons.values()):
            raise invalid(f"adapter {quote(adapter.name)} cannot be served: {next(iter(reasons.values()))}")
        if any(reasons.values()):
            able = frozenset(name for name, why in reasons.items() if not why)
    return None if len(able) == len(pool.workers) else able
