"""Runs traffic through the scheduler that serves, in front of simulated workers, in virtual time."""

import heapq
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Literal

from router.config.schema import LatencyTargets, Policy
from router.core.errors import SetupError
from router.scheduling.load import Capacity
from router.scheduling.prefixes import BLOCK_TOKENS
from router.scheduling.residency import Residency
from router.scheduling.scheduler import Scheduler
from router.scheduling.slices import SLICE_TOKENS
from router.scheduling.ticket import Ticket
from router.scheduling.tuning import TICK_S
from router.simulation.batcher import Batcher, Work
from router.simulation.timing import Timing
from router.simulation.traffic import Arrival

_ARRIVAL, _TICK = -1, -2  # any other event is the end of that worker's step
_COUNTING_STEPS = 8  # `Ticket.made` is brought up to date this often


@dataclass(frozen=True)
class Host:
    gpus: int  # a worker on each
    slots: int = 8
    policy: Policy | Literal["sticky"] = "cost"  # sticky sessions are only for comparison
    max_batch_size: int = 256
    kv_cache_tokens: int = 400_000
    host_kv_cache_tokens: int = 0
    reserves_max_tokens: bool = True
    sliced: bool = True  # where it reserves: our own workers ask for answers in slices, and other servers do not
    max_tokens: int = 2048  # of requests that have none recorded
    timing: Timing = field(default_factory=Timing)
    speeds: tuple[float, ...] = ()  # of the first workers, over `timing`'s
    targets: LatencyTargets = field(default_factory=LatencyTargets)

    @property
    def pauses(self) -> bool:
        """Whether an answer can be stopped and taken up again, which a server that reserves all of it cannot do."""
        return self.sliced or not self.reserves_max_tokens


@dataclass(slots=True)
class Served:
    arrival: Arrival
    worker: int | None = None
    first_s: float = math.inf  # this and the next: infinite if it had not come when the replay stopped
    last_s: float = math.inf
    pause_s: float = 0.0  # the longest
    number: int = 0
    client: Iterator[Arrival] | None = None  # that waits for the answer

    @property
    def wait_s(self) -> float:
        return self.first_s - self.arrival.at_s

    def met(self, targets: LatencyTargets) -> bool:
        return (
            self.wait_s <= targets.first_s(self.arrival.prompt_tokens)
            and self.last_s - self.first_s <= targets.rest_s(self.arrival.output_tokens)
            and self.pause_s <= targets.pause_s
        )


class Replay:
    def __init__(self, host: Host) -> None:
        self.scheduler = Scheduler(host.targets, "round_robin" if host.policy == "sticky" else host.policy)
        self.served: list[Served] = []
        self._host = host
        self._batchers: list[Batcher] = []
        self._tickets: dict[Work, Ticket] = {}
        self._works: dict[Ticket, Work] = {}
        # As the router counts: a longer gap before a ticket's next token is a pause.
        self._pause_over_s: dict[Ticket, float] = {}
        self._homes: dict[Hashable, str] = {}  # of sticky sessions
        self._coming: list[tuple[float, int, Served]] = []
        self._serials = count()
        self._events: list[tuple[float, int]] = []
        self._due: set[int] = set()  # the workers, and the tick, that have an event to come
        self._stepping: set[int] = set()
        self._stepped_s = [0.0] * host.gpus
        batch, kv_tokens, host_slots = host.max_batch_size, host.kv_cache_tokens, 4 * host.slots
        capacity = Capacity(
            max_batch_size=batch,
            kv_cache_tokens=kv_tokens,
            reserves_max_tokens=host.reserves_max_tokens,
            prefix_cache=host.timing.cache != "nothing",
            gpu_slots=host.slots,
            host_slots=host_slots,
            answer_cache=host.timing.cache == "answers",
            host_kv_cache_tokens=host.host_kv_cache_tokens,
        )
        for worker in range(host.gpus):
            adapters = Residency(host.slots, host_slots)
            self._batchers.append(Batcher(host.timing, batch, kv_tokens, adapters, host.host_kv_cache_tokens))
            self.scheduler.add_worker(str(worker), capacity).open = True

    def run(self, arrivals: Iterable[Arrival], until_s: float = math.inf) -> list[Served]:
        """After `until_s` nothing more arrives or starts, and what has started runs to its end."""
        arrivals, events, scheduler = iter(arrivals), self._events, self.scheduler
        # A slow engine admits only between its steps, so more ticks than steps would only slow the replay.
        tick_s = max(TICK_S, self._host.timing.step_s / self._host.timing.speed)
        self._expect(next(arrivals, None))
        while events:
            now, event = heapq.heappop(events)
            self._due.discard(event)
            if event == _ARRIVAL and now <= until_s:
                self._submit(served := heapq.heappop(self._coming)[-1])
                if not served.client:
                    self._expect(next(arrivals, None))
            elif event >= 0 and not self._step(event, now):
                continue
            if now > until_s:
                for ticket in list(scheduler.waiting):
                    scheduler.release(ticket, now, False)
            while self._schedule(now):
                pass
            if scheduler.pending:
                self._wake(_TICK, now + tick_s)
        return self.served

    def run_clients(self, clients: Sequence[Iterator[Arrival]], ramp_s: float, until_s: float) -> list[Served]:
        """A closed loop. The clients begin one by one over `ramp_s`, and each waits for its answers."""
        for number, client in enumerate(clients):
            self._expect(replace(next(client), at_s=ramp_s * number / len(clients)), client)
        return self.run((), until_s)

    def _expect(self, arrival: Arrival | None, client: Iterator[Arrival] | None = None) -> None:
        if arrival:
            heapq.heappush(self._coming, (arrival.at_s, next(self._serials), Served(arrival, client=client)))
            heapq.heappush(self._events, (arrival.at_s, _ARRIVAL))

    def _schedule(self, now: float) -> bool:
        moves = self.scheduler.assign(now)
        for ticket in moves.paused:
            self._pause(ticket)
        for ticket in moves.resumed + moves.started:
            self._start(ticket, now)
        return moves.cut_short

    def _wake(self, event: int, at_s: float) -> None:
        if event not in self._due:
            self._due.add(event)
            heapq.heappush(self._events, (at_s, event))

    def _submit(self, served: Served) -> None:
        arrival, served.number = served.arrival, len(self.served)
        self.served.append(served)
        max_tokens = max(arrival.max_tokens or self._host.max_tokens, arrival.output_tokens)
        ticket = Ticket(arrival.at_s, arrival.prompt_tokens, max_tokens, adapter=arrival.adapter, blocks=arrival.blocks)
        ticket.tenant, ticket.priority, ticket.owner = arrival.tenant, arrival.priority, served
        ticket.may_pause = lambda: self._host.pauses
        sliced = self._host.sliced and self._host.reserves_max_tokens and self._host.targets.pause_s > 0
        ticket.slice_tokens = SLICE_TOKENS if sliced else 0
        if self._host.policy == "sticky" and arrival.session is not None:
            ticket.pinned = self._homes.setdefault(arrival.session, str(len(self._homes) % self._host.gpus))
        self.scheduler.submit(ticket)

    def _finish(self, ticket: Ticket, now: float) -> None:
        served = ticket.owner
        served.last_s = now
        self.scheduler.release(ticket, now, True)
        if served.client:
            served.arrival = replace(served.arrival, blocks=())  # a long run of agents would keep gigabytes of them
            following = next(served.client)
            self._expect(replace(following, at_s=now + following.at_s), served.client)

    def _start(self, ticket: Ticket, now: float) -> None:
        assert ticket.worker
        host, output_tokens = self._host, ticket.owner.arrival.output_tokens
        asked = int(min(ticket.max_tokens, ticket.slice_end))
        kv_tokens = ticket.prompt_tokens + (asked if host.reserves_max_tokens else output_tokens)
        if kv_tokens > host.kv_cache_tokens:
            raise SetupError(
                f"a request needs {kv_tokens} tokens of KV cache, and a worker has {host.kv_cache_tokens}; "
                "raise --kv-cache-tokens"
            )
        worker = ticket.owner.worker = int(ticket.worker)
        made, end = ticket.made, min(asked, output_tokens)
        work = Work(0, ticket.prompt_tokens + made, end - made, kv_tokens, ticket.adapter, _blocks(ticket))
        self._tickets[work], self._works[ticket] = ticket, work
        self._batchers[worker].add(work)
        if worker not in self._stepping:
            self._wake(worker, now)

    def _pause(self, ticket: Ticket) -> None:
        work = self._works.pop(ticket)
        del self._tickets[work]
        batcher = self._batchers[ticket.owner.worker]
        if made := batcher.made(work):
            self._count(ticket, work, made, self._stepped_s[ticket.owner.worker])
        self._pause_over_s[ticket] = 0.0
        batcher.remove(work)
        batcher.keep_answer(_blocks(ticket))

    def _count(self, ticket: Ticket, work: Work, made: int, now: float) -> None:
        ticket.made, ticket.last_s = work.prompt_tokens - ticket.prompt_tokens + made, now

    def _step(self, worker: int, now: float) -> bool:
        """End one step and begin the next. Return whether the scheduler was told anything."""
        batcher, tickets, speeds = self._batchers[worker], self._tickets, self._host.speeds
        first, last = batcher.finish_step() if worker in self._stepping else ([], [])
        self._stepped_s[worker] = now
        for work in first:
            ticket = tickets[work]
            if ticket.owner.first_s > now:
                ticket.owner.first_s = now
                self.scheduler.report_cached(ticket, work.cached_tokens)
            if now - ticket.last_s > self._pause_over_s.pop(ticket, math.inf):
                ticket.owner.pause_s = max(ticket.owner.pause_s, now - ticket.last_s)
            self._count(ticket, work, 1, now)
            self.scheduler.first_token(ticket, now)
        for work in last:
            ticket = tickets.pop(work)
            del self._works[ticket]
            self._count(ticket, work, work.answer_tokens, now)
            batcher.keep_answer(_blocks(ticket))
            if ticket.made < ticket.owner.arrival.output_tokens:
                self._pause_over_s[ticket] = self._host.targets.first_token_s
                self.scheduler.next_slice(ticket, now)
                self._start(ticket, now)
            else:
                self._finish(ticket, now)
        if batcher.steps % _COUNTING_STEPS == 0:
            for work in batcher.decoding:
                self._count(tickets[work], work, batcher.made(work), now)
        if batcher.busy:
            self._stepping.add(worker)
            self._wake(worker, now + batcher.start_step() / (speeds[worker] if worker < len(speeds) else 1))
        else:
            self._stepping.discard(worker)
        return bool(first or last)


def _blocks(ticket: Ticket) -> list[int]:
    """Of its prompt and its answer so far. Those that the traffic does not name are its own."""
    named, whole = ticket.blocks, (ticket.prompt_tokens + ticket.made - 1) // BLOCK_TOKENS if ticket.made else 0
    return [*named, *(hash((ticket.owner.number, at, 0)) for at in range(len(named), whole))]
