"""Order: the waiting tickets, indexed so that a pass looks at few of them, however many there are."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count, islice

from router.scheduling import tuning
from router.scheduling.ticket import Ticket

type Account = tuple[int, str]  # a priority and a tenant
type Line = tuple[Account, frozenset[str] | None, bool]  # with the workers that it is limited to, and if it is held
type Rank = tuple[float, ...]  # the priority, the tenant's turn, one of the next three, and what orders that class
_OVERDUE, _TIMELY, _LATE = range(3)


class Waiting:
    def __init__(self) -> None:
        self.serials: dict[Ticket, int] = {}
        self.by_adapter: dict[str, dict[Ticket, None]] = {}
        self.lines: dict[Line, list[tuple[float, int, Ticket]]] = {}  # each sorted by `overdue_s`
        self.overloaded: set[Account] = set()  # those whose targets are no longer protected
        self._used: dict[Account, float] = {}  # tokens
        self._floors: dict[int, float] = {}  # for each priority, the least that an active tenant has used
        self._count = count()

    def __len__(self) -> int:
        return len(self.serials)

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self.serials)

    def add(self, ticket: Ticket) -> None:
        if (key := _line(ticket)) not in self.lines:
            self.charge(ticket, 0)
        serial = self.serials[ticket] = next(self._count)
        insort(self.lines.setdefault(key, []), (ticket.overdue_s, serial, ticket))
        self.by_adapter.setdefault(ticket.adapter, {})[ticket] = None

    def remove(self, ticket: Ticket) -> None:
        line, peers = self.lines[key := _line(ticket)], self.by_adapter[ticket.adapter]
        del line[bisect_left(line, (ticket.overdue_s, self.serials.pop(ticket)))], peers[ticket]
        if not peers:
            del self.by_adapter[ticket.adapter]
        if not line:
            del self.lines[key]

    def hold(self, ticket: Ticket) -> None:
        self.remove(ticket)
        ticket.held, ticket.overdue_s = True, ticket.hold_until_s
        self.add(ticket)

    def charge(self, ticket: Ticket, tokens: float, starts: bool = False) -> bool:
        """Count tokens against its tenant, and return whether that may have changed whose turn it is.

        A tenant that comes back goes first, but cannot save up more than two turns by staying away.
        """
        account, turn = (ticket.priority, ticket.tenant), tuning.TURN_TOKENS
        least = self._floors.get(ticket.priority, 0.0) - 2 * turn
        before = max(self._used.get(account, least), least)
        self._used[account] = before + tokens
        if starts:
            self._floors[ticket.priority] = max(before, self._floors.get(ticket.priority, before))
        return len(self.lines) > 1 and (before + tokens) // turn != before // turn

    def rank(self, ticket: Ticket, now: float, step_s: float) -> Rank:
        ticket.overdue = now >= ticket.overdue_s
        standing, order_s = _OVERDUE if ticket.overdue else _LATE, ticket.arrived_s if ticket.held else ticket.overdue_s
        if now <= ticket.start_by_s and not ticket.overdue:
            standing, order_s = _TIMELY, ticket.order_s
            if ticket.adapter:  # those that wait for one adapter will share its slot
                order_s += tuning.LEAST_WORK * ticket.expected_tokens * step_s / len(self.by_adapter[ticket.adapter])
        turn = self._used[ticket.priority, ticket.tenant] // tuning.TURN_TOKENS
        return ticket.priority, turn, standing, order_s, ticket.overdue_s, self.serials[ticket]

    def front(self, workers: set[str], adapters: set[str]) -> set[Ticket]:
        """The tickets worth a look, given the workers that have room and the adapters that are running on them."""
        few = tuning.LOOKS // 4
        keys = [key for key in self.lines if key[1] is None or not workers.isdisjoint(key[1])]
        if len(self.serials) <= few:
            return {entry[2] for key in keys for entry in self.lines[key]}
        keys.sort(key=lambda key: (key[2], key[0][0], self._used[key[0]]))
        keys[few // 4 :] = [key for key in keys[few // 4 :] if key[1] or key[2]][: few // 4]
        most = few // (len(keys) or 1)
        found = {entry[2] for key in keys for entry in self.lines[key][:most]}
        found.update([entry[2] for key in keys if not key[2] for entry in self.lines[key][-most:]])
        # A ticket that needs no new slot must not be hidden by those that do.
        joinable = sorted(self.by_adapter.keys() & adapters)[:few]
        return found.union(*[islice(self.by_adapter[one], 1 + few // 2 // len(joinable)) for one in joinable])

    def stray(self) -> Ticket:
        """Another each time, so that none is hidden for good behind tickets that no worker may run."""
        adapter = next(iter(self.by_adapter))
        peers = self.by_adapter[adapter] = self.by_adapter.pop(adapter)
        ticket = next(iter(peers))
        peers[ticket] = peers.pop(ticket)
        return ticket


def _line(ticket: Ticket) -> Line:
    workers = frozenset([ticket.pinned]) if ticket.pinned else ticket.workers
    return (ticket.priority, ticket.tenant), workers, ticket.held
