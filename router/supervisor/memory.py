"""Divides a worker's memory budget among weights, runtime, adapter slots and KV cache, or refuses."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil
from msgspec import Struct, field
from msgspec.structs import replace

from router.config.schema import Adapters, Count, Model, Positive
from router.errors import SetupError
from router.plan import EngineSpec, Memory, Slots
from router.supervisor import footprint
from router.supervisor.footprint import gib
from router.supervisor.specs import HOST_SLOTS_PER_GPU_SLOT

# Shares of the room that the weights and the runtime leave.
SLOTS_SHARE = 0.2
LEAKING_SLOTS_SHARE = 0.1
LIFETIME_SHARE = 0.25
KV_SHARE = 0.9  # of what is left after those; the rest covers errors in our estimates
HOST_SHARE = 0.25  # of the host's RAM, for the host slots of all workers

MOST_GPU_SLOTS = 64
MOST_LIFETIME = 4096
FEWEST_KV_TOKENS = 512
KV_BLOCK_TOKENS = 64


class _KvCache(Struct):
    max_tokens: Count | None = None
    free_gpu_memory_fraction: Positive | None = None


class _PeftCache(Struct):
    device_cache_percent: Positive | None = None
    host_cache_size: Count | None = None


class _Sizes(Struct):
    """TensorRT-LLM's own memory settings. They apply within the budget, so that they cannot break it."""

    kv_cache_config: _KvCache = field(default_factory=_KvCache)
    peft_cache_config: _PeftCache = field(default_factory=_PeftCache)
    max_num_tokens: Count | None = None


class Budget(Struct):
    size_bytes: int
    origin: str  # why it is this size, and how to raise it


class Planner:
    """One model's memory plan. Its workers get the same slots and `max_seq_len`, and KV caches of their own size."""

    def __init__(self, spec: EngineSpec, settings: Model, leaks: bool) -> None:
        try:
            self._sizes = msgspec.convert(settings.engine_args, _Sizes)
        except msgspec.ValidationError as error:
            raise SetupError(f"engine_args: {error}") from error
        self.spec, self._settings, self._leaks = spec, settings, leaks
        self._weights, self._runtime = footprint.weights_bytes(spec), footprint.runtime_bytes(spec)
        self._token = footprint.kv_token_bytes(spec)

    def settle(self, smallest: Budget, host_workers: int) -> list[str]:
        """Fixes what the workers have in common, from the one with the least memory. Returns notes."""
        spec, settings = self.spec, self._settings
        if spec.slots:
            asked = settings.kv_cache_tokens or settings.max_seq_len or 0
            room = max(0, smallest.size_bytes - self._weights - self._runtime - asked * self._token)
            spec.slots = self._size_slots(spec.slots, room, host_workers)
        spec.engine_args = _without_sizes(spec.engine_args)
        tokens = self._kv_tokens(smallest, settings.max_seq_len or min(spec.max_seq_len, FEWEST_KV_TOKENS))
        if tokens >= spec.max_seq_len:
            return []
        note = f"`max_seq_len` is lowered from {spec.max_seq_len:,} to {tokens:,}, all that the KV cache holds."
        spec.max_seq_len = tokens
        return [note]

    def fit(self, budget: Budget) -> tuple[EngineSpec, Memory]:
        tokens = self._kv_tokens(budget, self.spec.max_seq_len)
        memory = Memory(
            weights_bytes=self._weights,
            runtime_bytes=self._runtime,
            adapters_bytes=self._adapters_bytes(),
            kv_cache_bytes=tokens * self._token,
        )
        return replace(self.spec, kv_cache_tokens=tokens, gpu_memory_bytes=budget.size_bytes), memory

    def _size_slots(self, slots: Slots, room: int, host_workers: int) -> Slots:
        asked, cache = self._settings.adapters or Adapters(), self._sizes.peft_cache_config
        part, whole = (footprint.adapter_bytes(self.spec, slots, whole=whole) for whole in (False, True))
        in_ram = int(HOST_SHARE * host_memory_bytes() / host_workers / whole)
        share = cache.device_cache_percent or (LEAKING_SLOTS_SHARE if self._leaks else SLOTS_SHARE)
        limits = int(share * room / part), MOST_GPU_SLOTS, self.spec.max_batch_size, asked.host_slots or in_ram
        gpu = asked.gpu_slots or max(1, min(*limits, asked.lifetime or MOST_GPU_SLOTS))
        lifetime = asked.lifetime
        if self._leaks and not lifetime:
            lifetime = max(gpu + 1, min(int(LIFETIME_SHARE * room / whole), MOST_LIFETIME))
        wanted = cache.host_cache_size // whole if cache.host_cache_size else HOST_SLOTS_PER_GPU_SLOT * gpu
        host = asked.host_slots or max(gpu, min(wanted, in_ram, lifetime or wanted))
        return replace(slots, gpu=gpu, host=host, lifetime=lifetime)

    def _adapters_bytes(self) -> int:
        if not (slots := self.spec.slots):
            return 0
        kept = (slots.lifetime or 0) * footprint.adapter_bytes(self.spec, slots, whole=True) if self._leaks else 0
        return slots.gpu * footprint.adapter_bytes(self.spec, slots, whole=False) + kept

    def _kv_tokens(self, budget: Budget, fewest: int) -> int:
        spec, settings, cache = self.spec, self._settings, self._sizes.kv_cache_config
        asked = settings.kv_cache_tokens
        limit = asked or cache.max_tokens
        if limit and settings.max_seq_len and limit < settings.max_seq_len:
            name = "kv_cache_tokens" if asked else "engine_args.kv_cache_config.max_tokens"
            raise SetupError(
                f"`{name}` is {limit:,}, too few for one request of `max_seq_len` {settings.max_seq_len:,}"
            )
        needed = asked or min(fewest, limit or fewest)
        room = (budget.size_bytes - self._weights - self._runtime - self._adapters_bytes()) // self._token
        if room < needed:
            raise self._refusal(budget, needed)
        if asked:
            return asked
        tokens = int(room * min(cache.free_gpu_memory_fraction or KV_SHARE, 1)) // KV_BLOCK_TOKENS * KV_BLOCK_TOKENS
        if spec.engine == "torch":  # it has no use for more than a full batch
            limit = spec.max_batch_size * spec.max_seq_len
        return max(needed, min(tokens, limit or tokens))

    def _refusal(self, budget: Budget, tokens: int) -> SetupError:
        settings, adapters, kv_cache = self._settings, self._adapters_bytes(), tokens * self._token
        model = self._weights + self._runtime
        if model + min(tokens, FEWEST_KV_TOKENS) * self._token > budget.size_bytes:
            advice = "raise `tensor_parallel`, or use a quantised or smaller `model`"
        elif (settings.kv_cache_tokens or settings.max_seq_len) and kv_cache > adapters:
            advice = f"lower `{'kv_cache_tokens' if settings.kv_cache_tokens else 'max_seq_len'}`"
        elif adapters > kv_cache:
            advice = "lower `adapters.gpu_slots`" + ", `adapters.lifetime`" * self._leaks + " or `adapters.max_rank`"
        else:
            advice = "lower `max_seq_len`"
        return SetupError(
            f"a worker needs {gib(model + adapters + kv_cache)} GiB on each GPU (weights {gib(self._weights)}, "
            f"runtime {gib(self._runtime)}, adapters {gib(adapters)}, KV cache {gib(kv_cache)} for {tokens:,} tokens) "
            f"and has {gib(budget.size_bytes)}: {budget.origin}. Or {advice}"
        )


def _without_sizes(engine_args: dict[str, Any]) -> dict[str, Any]:
    """The plan has turned these into `kv_cache_tokens` and slots; passed on as well, they would override it."""
    used = {"kv_cache_config": ("max_tokens",), "peft_cache_config": _PeftCache.__struct_fields__}
    left = dict(engine_args)
    for section, keys in used.items():
        if others := {key: value for key, value in left.pop(section, {}).items() if key not in keys}:
            left[section] = others
    return left


def host_memory_bytes() -> int:
    total: int = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # no container limit, or "max"
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def adapter_notes(spec: EngineSpec, memory: Memory | None, folder: str | None, workers: int) -> list[str]:
    if not (spec.slots and memory and folder):
        return []
    slots, notes = spec.slots, []
    count = sum(path.is_dir() for path in Path(folder).glob("[!.]*"))
    # More slots come out of the KV cache, which keeps at least half its size and one longest request.
    spare = min(memory.kv_cache_bytes // 2, memory.kv_cache_bytes - spec.max_seq_len * footprint.kv_token_bytes(spec))
    most = slots.gpu + spare // footprint.adapter_bytes(spec, slots, whole=False)
    most = min(most, spec.max_batch_size, slots.lifetime or most, count)
    if count >= 2 * slots.gpu * workers and most > slots.gpu:
        notes.append(
            f"{count} adapters compete for {slots.gpu * workers} GPU slots. There is memory for "
            f"`adapters.gpu_slots: {most}`, taken from the KV cache; a lower `adapters.max_rank` makes slots smaller."
        )
    if slots.lifetime and count > slots.lifetime:
        notes.append(
            f"The folder holds {count} adapters, and a worker is replaced before it has loaded more than "
            f"{slots.lifetime}. Raise `adapters.lifetime` or lower `adapters.max_rank` to make that rarer."
        )
    return notes
