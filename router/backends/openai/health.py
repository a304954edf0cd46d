"""Judges one server by its probes and by the progress of its streams."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from router.backends.base import Watcher
from router.backends.openai.dialects import Offer, read_offer
from router.backends.openai.limits import read_limits
from router.backends.openai.loader import Loader
from router.backends.server import ServerHealth
from router.backends.watchdog import CHECK_S, Phase
from router.config.schema import Model
from router.core.errors import Lost
from router.core.passthrough import COMPLETIONS
from router.protocols.openai_routes import EMBEDDINGS
from router.transport.http_client import Connection

_PROBE_S = 1.0
_PROBES_PER_LISTING = 3
_ERRORS_IN_A_ROW = 5
_LIMITS_S = 5.0
_DRAINING_STALLS = 20
_LLAMA_KV_FULL = b'"message":"Context size has been exceeded'


class Health(ServerHealth):
    def __init__(self, connection: Connection, watcher: Watcher, settings: Model, loader: Loader) -> None:
        super().__init__(watcher, settings)
        self.offer = Offer()
        self._connection = connection
        self._loader = loader
        self._doubted = False  # its probe is not enough: it must make a token
        self._errors = 0
        self._probe_now = asyncio.Event()
        self._limits_due = True

    def answered(self, status: int) -> None:
        """A client can provoke a 500, so a run of them only makes us try a request of our own."""
        self._errors = self._errors + 1 if status >= 500 else 0
        if self._errors >= _ERRORS_IN_A_ROW:
            self._start(self._try_a_token)

    def failed(self, reason: str, unreachable: bool) -> None:
        if unreachable:
            self.pause(reason)
        self._probe_now.set()

    def overflowed(self, error: bytes) -> bool:
        """Whether llama.cpp's KV cache ran out. Only that tells that its slots share one, of one context's size."""
        if overflowed := self.offer.kind == "llama.cpp" and _LLAMA_KV_FULL in error:
            limits = self.offer.limits
            self.offer.limits = replace(limits, kv_cache_tokens=limits.max_seq_len, reserves_max_tokens=True)
            self._watcher.sized(self.offer.limits)
        return overflowed

    async def _keep_probing(self) -> None:
        probes = 0
        while True:
            self._probe_now.clear()
            try:
                # llama.cpp knows adapters by number, and a quick restart may have changed the numbers.
                due = bool(self.offer.numbered) or probes % _PROBES_PER_LISTING == 0
                await asyncio.wait_for(self._probe(due), self._settings.stall_s)
            except TimeoutError:
                pass  # the watchdog judges silence
            except Lost as error:
                self.heard()
                self.pause(str(error))
            probes += 1
            await asyncio.sleep(CHECK_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._probe_now.wait(), _PROBE_S - CHECK_S if self.state == "up" else 0)

    async def _probe(self, listing_due: bool) -> None:
        # Once SGLang has marked itself unhealthy, only a call to /health clears the mark.
        path = self._passive_path if self.state == "up" else "/health"
        status, _ = await self._connection.fetch(path)
        self.heard()
        if status >= 500:
            raise Lost(f"it answered {path} with {status}")
        if listing_due or status != 200 or self.state != "up":
            await self._read_offer(healthy=status == 200)
        if self._doubted:
            self._start(self._try_a_token)
        else:
            self.up()

    @property
    def _passive_path(self) -> str:
        return "/ready" if self.offer.kind == "sglang" else "/health"  # SGLang's /health generates a token

    async def _read_offer(self, healthy: bool) -> None:
        before, returning = self.offer, self.state != "up"
        offer = await read_offer(self._connection, self._settings.server, None if returning else before, healthy)
        offer.limits, self.offer = before.limits, offer
        self._watcher.offers(frozenset(offer.models), frozenset(offer.adapters))
        if returning or offer.process != before.process:
            self._limits_due = True
            self._loader.runs(offer.source)
        # vLLM shows its adapter slots only once it has run a request.
        lacks_slots = offer.kind == "vllm" and not offer.limits.gpu_slots and (offer.adapters or offer.loaded)
        if self._limits_due or lacks_slots or offer.max_seq_len != before.max_seq_len:
            with suppress(Lost, TimeoutError):  # it can serve meanwhile, and the next listing asks again
                reading = read_limits(self._connection, offer.kind, offer.max_seq_len)
                offer.limits = await asyncio.wait_for(reading, min(_LIMITS_S, self._settings.stall_s / 2))
                self._limits_due = False
                self._watcher.sized(offer.limits)
        await self._loader.tidy(offer.loaded)

    def _stall_limit_s(self, phases: list[Phase]) -> float | None:
        limit_s, is_llama = super()._stall_limit_s(phases), self.offer.kind == "llama.cpp"
        if self.state == "paused" and phases:
            # After SIGTERM, llama.cpp keeps its connections and does nothing. Others may be finishing their work.
            return self._settings.stall_s if is_llama else limit_s or _DRAINING_STALLS * self._settings.stall_s
        # llama.cpp's streams all wait while it works through a batch of another request's prompt.
        waits = is_llama and Phase.DECODE in phases and set(phases) != {Phase.DECODE}
        return self._settings.prefill_stall_s if waits else limit_s

    def _on_quiet(self) -> None:
        self._start(self._ping)

    def _on_slow(self) -> None:
        self._start(self._look_for_progress)  # a sound server is silent too while it holds back a tool call

    def _on_stalled(self, reason: str) -> None:
        self._doubted = True
        self.down(reason)

    async def _fetch(self, path: str, body: object = None) -> int:
        """For checks that run beside the probes. Returns the status."""
        return (await asyncio.wait_for(self._connection.fetch(path, body), self._settings.prefill_stall_s))[0]

    async def _ping(self) -> None:
        """A probe can be held up by a page that waits for the running batch, and that is not silence."""
        await self._fetch(self._passive_path)
        self.heard()

    async def _look_for_progress(self) -> None:
        # llama.cpp answers this between two batches, whereas a request would wait for the whole of a long prompt.
        if self.offer.kind == "llama.cpp" and await self._fetch("/lora-adapters") == 200:
            self.progressed = True
        else:
            await self._try_a_token()

    async def _try_a_token(self) -> None:
        status = await self._smallest_request()
        self._errors, self._doubted = 0, status in (500, 502, 503, 504)
        if self._doubted:
            self.pause(f"it answered a one-token request with {status}")
        else:
            self.progressed = True

    async def _smallest_request(self) -> int:
        """Returns the status."""
        offer = self.offer
        if offer.models and not offer.in_memory:
            return 200  # a request would make it load a model, and might choose the one that cannot be loaded
        model = {"model": next(iter(offer.in_memory), "")}
        status = await self._fetch(COMPLETIONS, model | {"prompt": "Hello", "max_tokens": 1})
        if status == 500:  # which is also how a server of embeddings refuses a completion
            embedded = await self._fetch(EMBEDDINGS, model | {"input": "Hello"})
            if embedded == 200 or (embedded == 400 and offer.kind == "llama.cpp"):  # 400: it runs without pooling
                return 200
        return status
