"""Adds, renews and retires a pool's workers without losing a request."""

import asyncio
import itertools
import logging
from typing import TYPE_CHECKING

from router.dispatch.names import follow_names
from router.dispatch.wear import next_worn
from router.dispatch.worker import Worker
from router.errors import Code, RequestError
from router.plan import WorkerPlan

if TYPE_CHECKING:
    from router.dispatch.pool import Pool

log = logging.getLogger(__name__)


class Roster:
    def __init__(self, pool: "Pool") -> None:
        self.rank = 0  # the highest among the adapters that requests have asked for
        self._pool = pool
        self._one_at_a_time = asyncio.Lock()
        self._renewing_worn = False
        self._following: asyncio.Task[None] | None = None
        self._server_numbers = itertools.count()

    @property
    def renewing(self) -> bool:
        return self._one_at_a_time.locked()

    def follow_plan(self) -> None:
        if self._following:
            self._following.cancel()
        if self._pool.plan.settings.follow_dns:
            self._following = self._pool.spawn(follow_names(self._pool.plan.settings.urls, self._enrol_urls))
        else:
            self._enrol(self._pool.plan.workers)

    def _enrol_urls(self, urls: list[str]) -> None:
        self._enrol([WorkerPlan(id="", url=url) for url in urls])

    def _enrol(self, plans: list[WorkerPlan]) -> None:
        """Make these the pool's workers. An existing server is known by its URL, wherever it stands in the list."""
        pool = self._pool
        staying = [worker for worker in pool.workers.values() if "leaving" not in worker.holds]
        others = {worker.plan.url or worker.id: worker for worker in staying}
        for plan in plans:
            if worker := others.pop(plan.url or plan.id, None):
                worker.plan = worker.plan if plan.url else plan
                continue
            if plan.url:
                plan = WorkerPlan(id=f"{pool.name}-{next(self._server_numbers)}", url=plan.url)
            pool.workers[plan.id] = Worker(pool, plan)
        for worker in others.values():
            worker.hold("leaving")
            pool.spawn(self._retire(worker))

    async def renew(self, worker: Worker, afresh: bool = False) -> None:
        """Drain it, and return once a new process has taken its place. `afresh` forgets what earlier ones learnt."""
        async with self._one_at_a_time:
            if "leaving" in worker.holds or worker.process is None:
                return
            try:
                await worker.drain("renewal")
                before = worker.process
                if afresh:
                    self.rank = max((flight.ticket.rank for flight in self._pool.flights), default=0)
                worker.replace(afresh=afresh)
                while worker.process.restarts == before.restarts or worker.load is None or "warming" in worker.holds:
                    await worker.next_change()
                    if "leaving" in worker.holds:
                        return
                    if worker.process is not before and worker.state == "failed":
                        raise RequestError(Code.INTERNAL, f"{worker.id} did not start again: {worker.error}")
            finally:
                worker.hold("renewal", False)

    def expect_rank(self, rank: int) -> None:
        if rank > self.rank:
            self.rank = rank
            self.renew_worn()

    def renew_worn(self) -> None:
        if not self._renewing_worn and next_worn(self._pool):
            self._renewing_worn = True
            self._pool.spawn(self._renew_worn())

    async def _renew_worn(self) -> None:
        try:
            while worn := next_worn(self._pool):
                worker, why = worn
                log.info("replacing %s: %s", worker.id, why)
                await self.renew(worker)
        except RequestError as error:
            log.error("%s", error)
        finally:
            self._renewing_worn = False

    async def _retire(self, worker: Worker) -> None:
        await worker.drain("leaving")
        worker.replace()
        del self._pool.workers[worker.id]
        self._pool.workers_changed()
