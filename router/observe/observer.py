"""Takes each request as it ends, and passes it to everything that counts, keeps or writes it."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from router.dispatch.live import LiveRequest
from router.dispatch.service import Service
from router.observe.gpus import GpuMeter
from router.observe.metrics import Metrics
from router.observe.record import Record, record_of
from router.observe.request_log import RequestFile, RequestLines
from router.observe.timeline import STEP_S, Events, History
from router.observe.traces import Traces, wants_traces
from router.plan import Plan
from router.tasks import Tasks

MOST_REMEMBERED = 10_000
_MOST_MATCHES = 10
_BATCH, _BATCH_S = 32, 0.1


class Observer:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.metrics = Metrics(service)
        self.history = History()
        self.events = Events(service)
        self.gpus = GpuMeter()
        self._recent: deque[Record] = deque(maxlen=MOST_REMEMBERED)
        self._ended: list[LiveRequest] = []  # not yet counted
        self._lines = RequestLines()
        self._file: RequestFile | None = None
        self._traces: Traces | None = None

    @asynccontextmanager
    async def running(self, plan: Plan) -> AsyncIterator[None]:
        settings, tasks = plan.config.log, Tasks()
        self.gpus.gpus = plan.gpus
        self._file = RequestFile(settings.requests) if settings.requests else None
        self._traces = Traces(settings.otlp_endpoint) if wants_traces(settings.otlp_endpoint) else None
        self.events.note("The router started")
        tasks.spawn(self._keep_timeline())
        try:
            yield
        finally:
            tasks.cancel()
            self.catch_up()
            if self._file:
                await asyncio.to_thread(self._file.spool.close)
            if self._traces:
                await asyncio.to_thread(self._traces.close)

    def observe(self, live: LiveRequest) -> None:
        """Requests are counted in batches, which is far quicker, since the code is then in the CPU's cache."""
        self._ended.append(live)
        if live.error or len(self._ended) >= _BATCH:  # an error must be counted before the API reports it as a refusal
            self.catch_up()
        elif len(self._ended) == 1:
            asyncio.get_running_loop().call_later(_BATCH_S, self.catch_up)

    def catch_up(self) -> None:
        """Called before any count is read."""
        ended, self._ended = self._ended, []
        for live in ended:
            record = record_of(live)
            self._recent.append(record)
            self.metrics.add(live, record)
            self.history.add(record)
            self._lines.add(record)
            if self._file:
                self._file.spool.put((record, live.request.blocks))
            if self._traces:
                self._traces.spool.put((record, live.request.caller.traceparent))

    def find(self, request_id: str) -> list[Record]:
        """Clients choose ids, so several requests may have the same. The latest is first."""
        self.catch_up()
        requests = (live for pool in self.service.pools.values() for live in pool.requests)
        running = [live for live in requests if live.request.caller.request_id == request_id]
        running.sort(key=lambda live: live.ticket.arrived_s)
        found = [*map(record_of, running[-_MOST_MATCHES:]), *(one for one in self._recent if one.id == request_id)]
        return sorted(found, key=lambda record: -record.time)[:_MOST_MATCHES]

    async def _keep_timeline(self) -> None:
        while True:
            for _ in range(4):
                self.events.look()
                await asyncio.sleep(STEP_S / 4)
            self.history.step(self.service.pools)
