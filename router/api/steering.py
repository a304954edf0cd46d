"""Where a request goes after one of another's servers has failed it or refused it."""

from router.dispatch.flight import MOST_ATTEMPTS, Flight


def move_on(flight: Flight | None) -> bool:
    """Keeps its next attempt to the servers that it has not tried, and says whether it can have one on any of them."""
    if flight is None:
        return False
    able, workers = flight.request.workers, flight.pool.workers
    untried = {name for name in able or workers if name in workers and workers[name].state == "ready"}
    untried.difference_update(flight.workers)
    flight.ticket.workers = frozenset(untried) or able
    return bool(untried) and not flight.ticket.pinned and len(flight.workers) < MOST_ATTEMPTS
