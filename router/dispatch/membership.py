"""Adds, restarts and retires a pool's workers without losing a request."""

import asyncio
import itertools
import logging

from router.core.errors import Code, RequestError
from router.dispatch.dns import follow_names
from router.dispatch.pool import Pool
from router.dispatch.prefetch import Prefetcher
from router.dispatch.restarts import next_restart
from router.dispatch.worker import Worker
from router.plan import WorkerPlan

log = logging.getLogger(__name__)


class Membership:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._prefetcher = Prefetcher(pool)
        self._restarts_due = False
        self._following: asyncio.Task[None] | None = None
        self._server_numbers = itertools.count()
        pool.on_change = self._restart_if_needed

    def follow_plan(self) -> None:
        if self._following:
            self._following.cancel()
        if self._pool.plan.settings.follow_dns:
            self._following = self._pool.tasks.spawn(follow_names(self._pool.plan.settings.urls, self._set_urls))
        else:
            self._set_workers(self._pool.plan.workers)

    def _set_urls(self, urls: list[str]) -> None:
        self._set_workers([WorkerPlan(id="", url=url) for url in urls])

    def _set_workers(self, plans: list[WorkerPlan]) -> None:
        """Make these the pool's workers. An existing server is known by its URL, wherever it stands in the list."""
        pool = self._pool
        staying = [worker for worker in pool.workers.values() if "leaving" not in worker.cordons]
        others = {worker.plan.url or worker.id: worker for worker in staying}
        for plan in plans:
            if worker := others.pop(plan.url or plan.id, None):
                worker.plan = worker.plan if plan.url else plan
                continue
            if plan.url:
                plan = WorkerPlan(id=f"{pool.name}-{next(self._server_numbers)}", url=plan.url)
            pool.workers[plan.id] = Worker(pool, plan)
        for worker in others.values():
            worker.cordon("leaving")
            pool.tasks.spawn(self._retire(worker))

    async def restart(self, worker: Worker, afresh: bool = False) -> None:
        """Drain it, and return once a new process has taken its place. `afresh` forgets what earlier ones learnt."""
        async with self._pool.restarting:
            if "leaving" in worker.cordons or worker.process is None:
                return
            try:
                await worker.drain("restart")
                before = worker.process
                if afresh:
                    self._pool.widest_rank = max((live.ticket.rank for live in self._pool.requests), default=0)
                worker.replace(afresh=afresh)
                while worker.process.restarts == before.restarts or worker.load is None or "warming" in worker.cordons:
                    await worker.next_change()
                    if "leaving" in worker.cordons:
                        return
                    if worker.process is not before and worker.state == "failed":
                        raise RequestError(Code.INTERNAL, f"{worker.id} did not start again: {worker.error}")
            finally:
                worker.cordon("restart", False)

    def _restart_if_needed(self) -> None:
        if not self._restarts_due and next_restart(self._pool, self._prefetcher):
            self._restarts_due = True
            self._pool.tasks.spawn(self._restart_while_needed())

    async def _restart_while_needed(self) -> None:
        try:
            while needed := next_restart(self._pool, self._prefetcher):
                worker, why = needed
                log.info("replacing %s: %s", worker.id, why)
                await self.restart(worker)
        except RequestError as error:
            log.error("%s", error)
        finally:
            self._restarts_due = False

    async def _retire(self, worker: Worker) -> None:
        await worker.drain("leaving")
        worker.replace()
        del self._pool.workers[worker.id]
        self._pool.workers_changed()
