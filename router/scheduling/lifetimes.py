"""Some engines never free an adapter, so a process can load only so many. Their budgets are spent as one.

An adapter's first copy may go wherever it fits. A further copy only spreads the load, so it must not take the room
that the rest of the catalogue needs: a worker would have to be replaced to get that room back.
"""

from typing import Protocol

from router.scheduling.ticket import Ticket

_KEPT_SHARE = 0.2  # of each budget takes no copies, for adapters that the catalogue does not have yet
_LOW_SHARE = 0.1


class Budget(Protocol):
    """One worker's."""

    lifetime: int  # in slots; 0 where there is no limit
    lifetime_left: int
    adapters_seen: dict[str, int]

    def serves(self, ticket: Ticket) -> bool: ...
    def lifetime_slots(self, ticket: Ticket) -> int: ...


class Lifetimes:
    def __init__(self) -> None:
        self.catalogue_size = 0  # the caller keeps it up to date
        self._holders: dict[str, list[Budget]] = {}  # by adapter
        self._total = self._left = 0  # slots, on all workers
        self._distinct = 0  # slots, for one copy of each adapter that they hold

    @property
    def running_out(self) -> bool:
        """Whether little is left, and too little for the rest of the catalogue."""
        return self._left < min(_LOW_SHARE * self._total, self._unseen)

    def is_new(self, adapter: str) -> bool:
        return self._total > 0 and adapter not in self._holders

    def add(self, load: Budget) -> None:
        self._total += load.lifetime
        self._left += load.lifetime_left

    def remove(self, load: Budget) -> None:
        self._total -= load.lifetime
        self._left -= load.lifetime_left
        for adapter, slots in load.adapters_seen.items():
            self._holders[adapter].remove(load)
            if not self._holders[adapter]:
                del self._holders[adapter]
                self._distinct -= slots

    def spend(self, load: Budget, adapter: str, slots: int) -> None:
        if load.lifetime and adapter not in load.adapters_seen:
            load.adapters_seen[adapter] = slots
            load.lifetime_left -= slots
            self._left -= slots
            self._distinct += 0 if adapter in self._holders else slots
            self._holders.setdefault(adapter, []).append(load)

    def allows(self, load: Budget, ticket: Ticket) -> bool:
        """Whether a worker that has not seen the ticket's adapter should take it."""
        slots = load.lifetime_slots(ticket)
        if slots > load.lifetime_left:
            return False
        if ticket.overdue or not any(holder.serves(ticket) for holder in self._holders.get(ticket.adapter, ())):
            return True
        if self._distinct + self._unseen <= self._total and self._left - slots < self._unseen:
            return False
        return load.lifetime_left - slots >= _KEPT_SHARE * load.lifetime

    @property
    def _unseen(self) -> float:
        """The slots that the rest of the catalogue needs. A rank is read at first use, so this goes by those seen."""
        seen = len(self._holders)
        return (self.catalogue_size - seen) * (self._distinct / seen if seen else 1)
