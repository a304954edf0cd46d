"""The last quarter of an hour, kept here so that the dashboard has its charts as soon as it opens."""

import time
from collections import defaultdict, deque
from typing import Any

from router.dispatch.pool import Pool
from router.dispatch.service import Service
from router.observe.record import FAULTS, Record

STEP_S = 2.0
_POINTS = 450
_MOST_EVENTS = 100
_LEVELS = {"ready": "good", "starting": "note", "draining": "warn", "backoff": "bad", "failed": "bad"}


class History:
    def __init__(self) -> None:
        self._points: dict[str, deque[dict[str, Any]]] = {}
        self._ended: dict[str, list[Record]] = defaultdict(list)  # since the last point
        self._stepped_s = time.monotonic()

    def add(self, record: Record) -> None:
        self._ended[record.model].append(record)

    def step(self, pools: dict[str, Pool]) -> None:
        now = time.monotonic()
        self._points = {name: self._points.get(name) or deque(maxlen=_POINTS) for name in pools}
        for name, pool in pools.items():
            self._points[name].append(_point(pool, self._ended[name], now - self._stepped_s))
        self._ended.clear()
        self._stepped_s = now

    def since(self, unix_s: float) -> dict[str, list[dict[str, Any]]]:
        return {name: [point for point in points if point["time"] > unix_s] for name, points in self._points.items()}


def _point(pool: Pool, ended: list[Record], span_s: float) -> dict[str, Any]:
    verdicts = [one.within_target for one in ended if one.within_target is not None]
    tiers = [one.adapter_tier for one in ended if one.adapter_tier]
    queued = len(pool.scheduler.waiting)
    return {
        "time": time.time(),
        "span_s": span_s,
        "queued": queued,
        "in_flight": len(pool.requests) - queued,
        "requests": len(ended),
        "faults": sum(one.outcome in FAULTS for one in ended),
        "output_tokens": sum(one.output_tokens for one in ended),
        "judged": len(verdicts),
        "within_target": sum(verdicts),
        "adapter_requests": len(tiers),
        "adapter_hits": tiers.count("gpu"),
        "first_token_s": _spread([one.first_token_s for one in ended if one.first_token_s is not None]),
        "output_token_s": _spread([one.output_token_s for one in ended if one.output_token_s is not None]),
    }


def _spread(values: list[float]) -> dict[str, float] | None:
    values.sort()
    return {"p50": values[len(values) // 2], "p95": values[len(values) * 95 // 100]} if values else None


class Events:
    """Found by comparing the service with how it last looked, so nothing that it does has to report here."""

    def __init__(self, service: Service) -> None:
        self.recent: deque[dict[str, Any]] = deque(maxlen=_MOST_EVENTS)  # the latest first
        self._service = service
        self._workers: dict[str, tuple[str, int]] | None = None
        self._closed: str | None = None

    def note(self, text: str, level: str = "note") -> None:
        self.recent.appendleft({"time": time.time(), "level": level, "text": text[:300]})

    def look(self) -> None:
        service, workers, before = self._service, self._service.workers, self._workers
        self._workers = {name: (w.state, w.process.restarts if w.process else 0) for name, w in workers.items()}
        if service.closed != self._closed:
            self._closed = service.closed
            self.note(f"The router is {service.closed or 'back in service'}", "warn" if service.closed else "good")
        if before is None:
            return
        for name in sorted(before.keys() - workers.keys()):
            self.note(f"{name} was removed")
        for name, (state, restarts) in self._workers.items():
            old_state, old_restarts = before.get(name, (None, restarts))
            if state != old_state and _LEVELS[state] == "bad":
                error = (workers[name].error or "no reason is known").partition("\n")[0]
                self.note(f"{name} {'has failed' if state == 'failed' else 'is down'}: {error}", "bad")
            elif state != old_state:
                self.note(f"{name} is {state}", _LEVELS[state])
            if restarts > old_restarts:
                self.note(f"{name} was restarted (restart {restarts})", "warn")
