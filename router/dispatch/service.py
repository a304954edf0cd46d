"""All the models that the router serves, by every name that they answer to."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from router.config.schema import SERVER_ENGINES, TRITON_NAMES, Config
from router.control import Drained, ProcessState, Replace, Setup, ToSupervisor
from router.core.errors import Code, RequestError, SetupError, invalid, quote, suggest
from router.dispatch.membership import Membership
from router.dispatch.pace import keep_pace
from router.dispatch.pool import Pool
from router.dispatch.worker import Worker
from router.plan import ModelPlan, Plan
from router.tasks import Tasks

DRAINED = "drained"

OpenPool = Callable[[ModelPlan, Config, Path], Awaitable[Pool]]


class Target(NamedTuple):
    pool: Pool
    adapter: str | None = None  # where the name was an adapter's
    model: str = ""  # where it was one that existing servers have for a model


class Service:
    def __init__(self, open_pool: OpenPool, tell: Callable[[ToSupervisor], None]) -> None:
        self.config: Config
        self.pools: dict[str, Pool] = {}
        self.names: dict[str, Pool] = {}  # with aliases
        self.closed: str | None = None  # why it takes no new requests
        self._leaving: dict[str, Pool] = {}
        self._members: dict[str, Membership] = {}
        self._open_pool = open_pool
        self._tell = tell
        self._tasks = Tasks()
        self._pacing: asyncio.Task[None] | None = None

    @property
    def ready(self) -> bool:
        return not self.closed and all(pool.ready for pool in self.pools.values())

    @property
    def workers(self) -> dict[str, Worker]:
        pools = (*self.pools.values(), *self._leaving.values())
        return {name: worker for pool in pools for name, worker in pool.workers.items()}

    def pool_of(self, worker: Worker) -> Pool:
        return (self.pools | self._leaving)[worker.pool.name]

    def find(self, name: str, protocol: str | None, may_use: Callable[[str], bool]) -> Target | None:
        """Hosts that speak both protocols offer each name twice; the caller's, "triton" or "openai", settles it."""
        if pool := self.names.get(name):
            return Target(pool)
        found = []
        for pool in self.pools.values():
            workers = () if pool.encoder else pool.workers.values()
            if any(name in worker.models for worker in workers):
                found.append(Target(pool, model=name))
            elif name in pool.catalogue or any(name in worker.adapters for worker in workers):
                found.append(Target(pool, name))
        found = [target for target in found if may_use(target.pool.name)] or found[:1]
        if len(found) > 1 and protocol:
            others = set(SERVER_ENGINES) - {protocol}
            found = [target for target in found if target.pool.plan.engine not in others] or found
        if len(found) > 1:
            models = " and ".join(repr(target.pool.name) for target in found)
            raise invalid(f"{quote(name)} is ambiguous, as {models} each have it; name the model, and give `lora_name`")
        return found[0] if found else None

    def check_open(self) -> None:
        if self.closed:
            raise RequestError(Code.UNAVAILABLE, f"this router is {self.closed}; send the request to another")

    async def apply(self, setup: Setup) -> None:
        """Changes nothing if it raises."""
        plan = setup.plan
        added = await self._open_new(plan, Path(setup.run_folder))
        for name in self.pools.keys() - {model.name for model in plan.models}:
            self._leaving[name] = self.pools[name]
            self._tasks.spawn(self._retire(self.pools[name]))
        self.config = plan.config
        self._pacing = self._pacing or self._tasks.spawn(keep_pace(lambda: self.pools.values()))
        self.pools = {model.name: (self.pools | added)[model.name] for model in plan.models}
        self._members |= {name: Membership(pool) for name, pool in added.items()}
        self.names = dict(self.pools)
        for model in plan.models:
            pool = self.pools[model.name]
            pool.plan, pool.config = model, plan.config
            pool.scheduler.targets, pool.scheduler.policy = plan.config.targets, model.settings.policy
            self._members[model.name].follow_plan()
            lone = len(plan.models) == 1 and model.engine != "triton"  # Triton servers have those names themselves
            self.names |= dict.fromkeys([*model.settings.aliases, *(TRITON_NAMES if lone else ())], pool)
        for process in setup.processes:
            self.follow(process)
        for worker in self.workers.values():
            worker.cordon("operator", (worker.plan.url or worker.id) in setup.drained.workers)
        self.closed = self.closed or (DRAINED if setup.drained.router else None)

    def follow(self, process: ProcessState) -> None:
        if worker := self.workers.get(process.worker):
            worker.follow(process)
        elif process.leaving:  # an earlier router was draining it
            self._tell(Replace(process.worker, process.address))

    async def finish(self, why: str) -> None:
        """Take no more requests, and return when none is left."""
        self.closed = why
        while self.closed and any(pool.requests for pool in (*self.pools.values(), *self._leaving.values())):
            await asyncio.sleep(0.02)

    def close(self, error: RequestError) -> None:
        """Requests that are left end with `error`."""
        for pool in (*self.pools.values(), *self._leaving.values()):
            for live in list(pool.requests):
                live.fail(error)
            pool.close()

    async def drain(self, names: list[str]) -> None:
        """With no names, the whole router."""
        if not names:
            self.closed = self.closed or DRAINED
            self._remember_drained()
            return await self.finish(self.closed)
        workers = self._named(names)
        for pool in {self.pool_of(worker) for worker in workers}:
            if not any(other.state == "ready" and other not in workers for other in pool.workers.values()):
                raise invalid(
                    f"that would leave {pool.name!r} with no ready worker; name none to drain the whole router"
                )
        for worker in workers:
            worker.cordon("operator")
        self._remember_drained()
        await asyncio.gather(*(worker.drain("operator") for worker in workers))

    def undrain(self, names: list[str]) -> None:
        for worker in self._named(names):
            worker.cordon("operator", False)
        if not names and self.closed == DRAINED:
            self.closed = None
        self._remember_drained()

    async def restart(self, names: list[str]) -> None:
        """One at a time, and no further than the first that fails to start."""
        workers = self._named(names)
        if foreign := [worker.id for worker in workers if worker.process is None]:
            if names or len(foreign) == len(workers):
                raise invalid(f"{foreign[0]} is an existing server, which the router did not start; drain it instead")
        for worker in workers:
            await self._members[worker.pool.name].restart(worker, afresh=True)
            worker.cordon("operator", False)
            self._remember_drained()

    def _named(self, names: list[str]) -> list[Worker]:
        """A model's name stands for all its workers, and no name for every worker."""
        workers = self.workers
        for name in names:
            if name not in workers and name not in self.pools:
                raise RequestError(Code.NOT_FOUND, f"there is no worker {quote(name)}; {suggest(name, workers)}")
        return [w for w in workers.values() if not names or w.id in names or w.pool.name in names]

    def _remember_drained(self) -> None:
        workers = [worker.plan.url or worker.id for worker in self.workers.values() if "operator" in worker.cordons]
        self._tell(Drained(workers, router=self.closed == DRAINED))

    async def _open_new(self, plan: Plan, run_folder: Path) -> dict[str, Pool]:
        leaving = {name for name, worker in self.workers.items() if "leaving" in worker.cordons and worker.process}
        added: dict[str, Pool] = {}
        try:
            for model in plan.models:
                if model.name in self._leaving or any(worker.id in leaving for worker in model.workers):
                    raise SetupError(
                        f"{model.name!r} is still draining after the last reload; reload again when it ends"
                    )
                if model.name not in self.pools:
                    added[model.name] = await self._open_pool(model, plan.config, run_folder)
        except BaseException:
            for pool in added.values():
                pool.close()
            raise
        return added

    async def _retire(self, pool: Pool) -> None:
        while pool.requests:
            await asyncio.sleep(0.02)
        for worker in pool.workers.values():
            worker.cordon("leaving")
            worker.replace()
        pool.close()
        del self._leaving[pool.name], self._members[pool.name]
