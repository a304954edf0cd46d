"""Who a client is, what it may use, and on what terms it asks."""

import hashlib
import math
import random
import re
import time
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from router.config.schema import Config, Key
from router.core.errors import Code, RequestError, invalid, quote
from router.core.passthrough import end_to_end
from router.core.request import DEFAULT_PRIORITY, SALT_HEADER, Caller
from router.dispatch.pool import Pool
from router.dispatch.service import Service, Target
from router.protocols.openai_fields import PRIORITY_HEADERS

WORKER_HEADER = "x-router-worker"
REQUEST_ID_HEADER = "x-request-id"
PRIORITY_HEADER = "x-router-priority"
TIMEOUT_HEADER = "x-router-timeout"

_KEY_HEADERS = ("authorization", "x-api-key")
_LAST_PRIORITY = 100
_SAFE_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)


class Allowance:
    """One key's rights, and its rate limit: a bucket that holds a second's worth."""

    def __init__(self, key: Key, ranked: bool) -> None:
        self.key = key
        self.ranked = ranked  # some key of the config has a priority
        self._requests, self._counted_s = math.inf, time.monotonic()

    def spend(self) -> None:
        if rate := self.key.requests_per_s:
            now = time.monotonic()
            self._requests = min(max(1, rate), self._requests + rate * (now - self._counted_s))
            self._counted_s = now
            if self._requests < 1:
                raise RequestError(Code.RESOURCE_EXHAUSTED, f"this API key is limited to {rate:g} requests a second")
            self._requests -= 1


class Client:
    def __init__(self, gate: Gate, allowance: Allowance | None, headers: Mapping[str, str]) -> None:
        self.service = gate.service
        self.refused = gate.refused  # for code that answers a refusal itself, and does not raise it
        self.headers = headers  # by lower-case name
        self.response_headers: dict[str, str] = {}  # for its HTTP response, even an error
        self._allowance = allowance
        key = self._key = allowance.key if allowance else None
        self.tenant, self.has_key = key.tenant if key else "", key is not None
        self.has_adapter_list = key is not None and key.adapters is not None
        self._called = ""

    def passed_headers(self, *also_dropped: str) -> list[tuple[str, Any]]:
        """For a server, which must get neither the router's key nor a priority that the key does not allow."""
        withheld = _KEY_HEADERS + PRIORITY_HEADERS if self._key else ()
        return end_to_end(self.headers.items(), "content-encoding", *withheld, *also_dropped)

    def may_use(self, model: str, adapter: str | None = None) -> bool:
        if self._key is None:
            return True
        if self._key.models is not None and model not in self._key.models:
            return False
        patterns = self._key.adapters
        return adapter is None or patterns is None or any(fnmatchcase(adapter, pattern) for pattern in patterns)

    def pools(self) -> list[Pool]:
        """Those that it may use. Triton servers come last, since their models need not be language models."""
        pools = [pool for pool in self.service.pools.values() if self.may_use(pool.name)]
        return sorted(pools, key=lambda pool: pool.plan.engine == "triton")

    def check(self, model: str, adapter: str | None = None) -> None:
        if not self.may_use(model, adapter):
            what = f"adapter {quote(adapter)}" if self.may_use(model) else f"model {model!r}"
            raise RequestError(Code.PERMISSION_DENIED, f"this API key may not use {what}")

    def find(self, name: str, protocol: str | None = None) -> Target | None:
        if target := self.service.find(name, protocol, self.may_use):
            self.check(target.pool.name, target.adapter)
            self._called = name
        return target

    def caller(self, request_id: str = "", priority: int = 0, timeout_s: float = math.inf) -> Caller:
        """Admit one request. The arguments are what its own protocol says; the headers can say the same."""
        self.service.check_open()
        headers = self.headers
        if PRIORITY_HEADER in headers:
            priority = priority or int(_positive(headers, PRIORITY_HEADER, "a whole number from 1", whole=True))
        if TIMEOUT_HEADER in headers:
            timeout_s = min(timeout_s, _positive(headers, TIMEOUT_HEADER, "seconds above 0"))
        best = (self._key.priority or DEFAULT_PRIORITY) if self._key else 1
        default = best if self._key else DEFAULT_PRIORITY
        if self._allowance:
            self._allowance.spend()
        # A server's own default may be its best, so where keys are ranked it is told even of a priority not asked for.
        tells_server = bool(self._allowance and (priority or self._allowance.ranked))
        request_id = request_id or headers.get(REQUEST_ID_HEADER, "")
        if not _SAFE_ID.fullmatch(request_id):
            request_id = f"{random.getrandbits(64):016x}"
        self.response_headers[REQUEST_ID_HEADER] = request_id
        return Caller(
            request_id=request_id,
            tenant=self.tenant,
            priority=min(_LAST_PRIORITY, max(best, priority or default)),
            passes_priority=tells_server,
            deadline_s=time.monotonic() + timeout_s,
            worker=headers.get(WORKER_HEADER),
            traceparent=headers.get("traceparent"),
            model=self._called,
            cache_salt=headers.get(SALT_HEADER, ""),
        )


class Gate:
    def __init__(self, service: Service, refused: Callable[[RequestError], None] = lambda _: None) -> None:
        self.service = service
        self.refused = refused  # may be told of an error twice, or of one that a request ended with
        self._config: Config | None = None
        self._allowances: dict[bytes, Allowance] = {}  # by digest, so that a lookup's timing tells nothing of a key

    def client(self, headers: Mapping[str, str]) -> Client:
        if self._config is not self.service.config:
            self._config = self.service.config
            ranked = any(key.priority for key in self._config.keys)
            self._allowances = {_digest(key.key): Allowance(key, ranked) for key in self._config.keys}
        if not self._allowances:
            return Client(self, None, headers)
        if allowance := self._allowances.get(_digest(headers.get("x-api-key") or bearer(headers))):
            return Client(self, allowance, headers)
        raise RequestError(Code.UNAUTHENTICATED, "a valid API key is needed: send `authorization: Bearer KEY`")


def bearer(headers: Mapping[str, str]) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _positive(headers: Mapping[str, str], name: str, wanted: str, whole: bool = False) -> float:
    text = headers[name]
    if not re.fullmatch(r"[0-9]{1,9}" if whole else r"[0-9]{1,9}(\.[0-9]{1,20})?", text) or not float(text):
        raise invalid(f"the header {name} must be {wanted}, not {quote(text)}")
    return float(text)
