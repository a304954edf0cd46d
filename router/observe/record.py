"""What is remembered of a request. It holds no prompt, answer, key or error text, so it is safe to show."""

import math
import time

from msgspec import Struct

from router.config.schema import LatencyTargets
from router.core.errors import Code
from router.dispatch.live import LiveRequest

OUTCOMES = {code: code.name.lower() for code in Code}
# The failures that an operator can do something about. The rest are the client's own doing.
FAULTS = frozenset(
    OUTCOMES[code]
    for code in (Code.UNKNOWN, Code.INTERNAL, Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED, Code.DEADLINE_EXCEEDED)
)
TIERS = ("gpu", "host", "disk")  # by Tier

_MOST_NAME_CHARS = 200


class Record(Struct, gc=False):
    id: str
    time: float  # of its arrival, in Unix seconds
    model: str
    tenant: str
    adapter: str
    priority: int
    prompt_tokens: int
    max_tokens: int
    output_tokens: int
    outcome: str  # "ok" or an error's code; before it ends, "queued" or "running"
    worker: str | None
    attempts: list[str]  # the worker of each
    resumes: int
    pauses: int
    pause_s: float  # the longest
    wait_s: float  # this and the next two: from its arrival
    first_token_s: float | None
    total_s: float
    output_token_s: float | None  # the mean, after the first
    within_target: bool | None  # None: there is nothing to judge it by
    adapter_tier: str | None
    cached_tokens: int
    policy: str
    costs_s: dict[str, float] | None


def record_of(live: LiveRequest) -> Record:
    ticket, request, pool, now = live.ticket, live.request, live.pool, time.monotonic()
    arrived_s, until_s, tier = ticket.arrived_s, live.ended_s or now, ticket.tier
    if live.ended_s is None:
        outcome = "running" if live.worker else "queued"
    else:
        outcome = OUTCOMES[live.error.code] if live.error else "ok"
    first_token_s = output_token_s = None
    if ticket.first_s < math.inf and ticket.made:
        first_token_s = ticket.first_s - arrived_s
        if ticket.made > 1 and outcome == "ok":
            output_token_s = (until_s - ticket.first_s) / (ticket.made - 1)
    record = Record(  # by position, which takes half the time
        request.caller.request_id,
        time.time() - (now - arrived_s),
        pool.name,
        ticket.tenant,
        request.adapter.name[:_MOST_NAME_CHARS] if request.adapter else "",
        ticket.priority,
        ticket.prompt_tokens or live.request.prompt_tokens,
        ticket.max_tokens,
        ticket.made,
        outcome,
        live.workers[-1] if live.workers else None,
        live.workers,
        live.resumes,
        live.pauses,
        live.pause_s,
        (live.leased_s or until_s) - arrived_s,
        first_token_s,
        until_s - arrived_s,
        output_token_s,
        None,
        TIERS[tier] if request.adapter and tier is not None else None,
        ticket.cached_tokens,
        pool.plan.settings.policy,
        ticket.costs_s,
    )
    record.within_target = _judge(record, pool.config.latency_targets)
    return record


def _judge(record: Record, targets: LatencyTargets) -> bool | None:
    first_s = targets.first_s(record.prompt_tokens)
    if record.outcome != "ok":
        # A client that gives up on a late first token is a miss too, or an overload would look healthy.
        gave_up = record.outcome == "cancelled" and (record.first_token_s or record.wait_s) > first_s
        return False if gave_up or record.outcome in FAULTS else None
    if record.first_token_s is not None:
        rest_s = record.total_s - record.first_token_s
        in_time = record.first_token_s <= first_s and rest_s <= targets.rest_s(record.output_tokens)
        return in_time and record.pause_s <= targets.pause_s
    if record.output_tokens:  # it came all at once
        return record.total_s <= first_s + targets.rest_s(record.output_tokens)
    return None
