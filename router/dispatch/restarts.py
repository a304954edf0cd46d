"""Which worker needs a new process, and why."""

from router.dispatch.pool import Pool
from router.dispatch.prefetch import Prefetcher
from router.dispatch.worker import Worker
from router.scheduling.load import Load


def next_restart(pool: Pool, prefetcher: Prefetcher) -> tuple[Worker, str] | None:
    workers = [worker for worker in pool.workers.values() if worker.process and "leaving" not in worker.cordons]
    down, rank = [worker for worker in workers if worker.load is None], pool.widest_rank
    # A worker that is down may be failing on what has changed, which must not take the others too.
    for worker in workers:
        if worker.process and worker.process.stale and not down:
            return worker, "new settings"
        if worker.load and worker.needs_rank(rank) and all(other.asked_rank < rank for other in down):
            return worker, f"an adapter of rank {rank} is wider than its slots, which are fixed when it starts"
    if pool.restarting.locked() or any(worker.state in ("starting", "backoff") for worker in workers):
        return None  # a whole budget is on its way
    if spent := _most_spent(pool, workers, prefetcher):
        return pool.workers[spent.worker], "its adapter budget is running out (`adapters.lifetime`)"
    return None


def _most_spent(pool: Pool, workers: list[Worker], prefetcher: Prefetcher) -> Load | None:
    """The worker whose lifetime budget should be won back now, if any."""
    fresh = {  # what a new process would have left
        load: load.lifetime - prefetcher.pinned_slots(worker)
        for worker in workers
        if (load := worker.load) and load.open and load.lifetime
    }
    spent = sorted([load for load in fresh if fresh[load] > load.lifetime_left], key=lambda load: load.lifetime_left)
    if not spent:
        return None
    scheduler = pool.scheduler
    if scheduler.lifetimes.running_out and len(fresh) > 1:  # early, while the others can still take new adapters
        return spent[0]
    for tickets in scheduler.waiting.by_adapter.values():
        ticket = next(iter(tickets))
        if ticket.adapter and not any(load.may_run(ticket) for load in scheduler.loads.values()):
            for load in spent:
                if load.serves(ticket) and load.lifetime_left < load.lifetime_slots(ticket) <= fresh[load]:
                    return load
    return None
