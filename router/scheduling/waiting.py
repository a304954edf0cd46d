"""The waiting tickets, indexed so that a pass looks at few of them, however many there are."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice

from router.scheduling.ticket import Ticket

_TURN_TOKENS = 4096  # tenants whose use differs by less count as level
_LINES = 8  # this and the next four: how many a pass looks at
_OLDEST = 32
_TIMELY = 96
_JOINERS = 32
_STRAYS = 2

_Account = tuple[int, str]  # a priority and a tenant


@dataclass(slots=True)
class _Line:
    """Tickets of one account that are limited to the same workers."""

    by_age: list[tuple[float, int, Ticket]] = field(default_factory=list)  # sorted by `overdue_s`
    timely: dict[Ticket, None] = field(default_factory=dict)  # those not yet found to be late, oldest first


class Waiting:
    def __init__(self) -> None:
        self.serials: dict[Ticket, int] = {}
        self.by_adapter: dict[str, dict[Ticket, None]] = {}
        self._lines: dict[tuple[_Account, frozenset[str] | None], _Line] = {}
        self._used: dict[_Account, float] = {}  # tokens
        self._floors: dict[int, float] = {}  # for each priority, the least that a waiting tenant has lately used
        self._count = count()

    def __len__(self) -> int:
        return len(self.serials)

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self.serials)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self.serials

    def add(self, ticket: Ticket) -> None:
        key = _key(ticket)
        if not (line := self._lines.get(key)):
            self._catch_up(key[0])
            line = self._lines[key] = _Line()
        serial = self.serials[ticket] = next(self._count)
        insort(line.by_age, (ticket.overdue_s, serial, ticket))
        line.timely[ticket] = None
        self.by_adapter.setdefault(ticket.adapter, {})[ticket] = None

    def remove(self, ticket: Ticket) -> None:
        key = _key(ticket)
        line, peers = self._lines[key], self.by_adapter[ticket.adapter]
        del line.by_age[bisect_left(line.by_age, (ticket.overdue_s, self.serials.pop(ticket)))]
        line.timely.pop(ticket, None)
        del peers[ticket]
        if not peers:
            del self.by_adapter[ticket.adapter]
        if not line.by_age:
            del self._lines[key]
            if not self._lines:
                self._floors[ticket.priority] = self._used[key[0]]

    def skip(self, ticket: Ticket) -> None:
        """It starts without waiting, while no other waits. Its tenant's account is kept as if it had come and gone."""
        account, floor = (ticket.priority, ticket.tenant), self._floors.get(ticket.priority, 0.0)
        used = max(self._used.get(account, -math.inf), floor - 2 * _TURN_TOKENS)
        self._floors[ticket.priority] = self._used[account] = used

    def charge(self, ticket: Ticket, tokens: float) -> bool:
        """Count tokens against its tenant, and return whether that may have changed whose turn it is."""
        before = self.turn(ticket)
        self._used[ticket.priority, ticket.tenant] += tokens
        return self.contested and self.turn(ticket) != before

    def turn(self, ticket: Ticket) -> int:
        """Within a priority, the tenant with the lowest goes first."""
        return int(self._used[ticket.priority, ticket.tenant] // _TURN_TOKENS)

    @property
    def contested(self) -> bool:
        """Whether one ticket may have a right to go before another, other than by waiting."""
        return len(self._lines) > 1

    def has_timely(self, now: float, many: int) -> bool:
        """Whether at least so many, roughly, can still meet the target."""
        return any(ticket.start_by_s >= now for ticket in islice(reversed(self.serials), many, many + 1))

    def front(self, now: float, workers: set[str], adapters: set[str], timely: bool) -> set[Ticket]:
        """The tickets worth a look, given the workers that have room and the adapters that are running on them."""
        keys = [key for key in self._lines if key[1] is None or not workers.isdisjoint(key[1])]
        if len(keys) > _LINES:
            keys.sort(key=lambda key: (key[0][0], self._used[key[0]]))
            keys[_LINES:] = [key for key in keys[_LINES:] if key[1]][:_LINES]
        found: set[Ticket] = set()
        for line in map(self._lines.__getitem__, keys):
            found.update([entry[2] for entry in line.by_age[: _OLDEST // len(keys)]])
            for ticket in list(islice(line.timely, _TIMELY // len(keys) if timely else 0)):
                found.add(ticket)
                if ticket.start_by_s < now:
                    del line.timely[ticket]
        # A ticket that needs no new slot must not be hidden by those that do.
        joinable = sorted(self.by_adapter.keys() & adapters)[:_JOINERS]
        for adapter in joinable:
            peers, most = self.by_adapter[adapter], max(1, _JOINERS // 2 // len(joinable))
            found.update(islice(peers, most), islice(reversed(peers), most))
        return found

    def strays(self) -> set[Ticket]:
        """A few others each time, so that none is hidden for good behind tickets that no worker may run."""
        adapters = list(islice(self.by_adapter, _STRAYS))
        for adapter in adapters:
            self.by_adapter[adapter] = self.by_adapter.pop(adapter)
        return {next(iter(self.by_adapter[adapter])) for adapter in adapters}

    def _catch_up(self, account: _Account) -> None:
        """A tenant that comes back goes first, but cannot save up more than two turns by staying away."""
        priority = account[0]
        rivals = (self._used[other] for other, _ in self._lines if other[0] == priority)
        floor = self._floors[priority] = min(rivals, default=self._floors.get(priority, 0.0))
        self._used[account] = max(self._used.get(account, -math.inf), floor - 2 * _TURN_TOKENS)


def _key(ticket: Ticket) -> tuple[_Account, frozenset[str] | None]:
    return (ticket.priority, ticket.tenant), frozenset([ticket.pinned]) if ticket.pinned else ticket.workers
