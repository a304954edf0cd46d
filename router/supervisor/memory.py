"""Divides a worker's GPU memory among weights, runtime, adapters and KV cache, or refuses."""

from msgspec.structs import replace

from router.config.schema import Model
from router.core.errors import SetupError
from router.plan import EngineSpec, Memory
from router.sizing import kv_cache
from router.supervisor import footprint
from router.supervisor.budgets import Budget
from router.supervisor.engine_args import read_engine_args, without_sizes
from router.supervisor.footprint import AdapterFootprint, gib
from router.supervisor.installed import Library
from router.supervisor.slots import SlotSizer

KV_SHARE = 0.9  # of what all else leaves, as in TensorRT-LLM; the rest covers what no estimate or trial sees
FEWEST_KV_TOKENS = 512
KV_BLOCK_TOKENS = 64


class Planner:
    """One model's memory plan. Its workers get the same slots and `max_seq_len`, and KV caches of their own size."""

    def __init__(self, spec: EngineSpec, settings: Model, library: Library) -> None:
        self._spec, self._settings, self._library = spec, settings, library
        self._cache = read_engine_args(settings).kv_cache_config
        self._weights, self._runtime = footprint.weights_bytes(spec), footprint.runtime_bytes(spec)

    def settle(self, budgets: list[Budget], host_bytes: int, adapter_ranks: list[int]) -> list[str]:
        """Fixes what the workers have in common, from the one with the least memory. Returns notes."""
        spec, settings, notes = self._spec, self._settings, []
        smallest = min(map(self._usable, budgets), key=lambda budget: budget.size_bytes)
        spec.engine_args, spec.kv_windows = without_sizes(spec.engine_args), self._windows()
        if sizer := spec.slots and SlotSizer(spec, spec.slots, settings, self._library, adapter_ranks):
            asked = kv_cache.size_bytes(spec, settings.kv_cache_tokens or settings.max_seq_len or 0)
            room = max(0, smallest.size_bytes - self._weights - self._runtime - asked)
            spec.slots = sizer.size(room, host_bytes, len(budgets))
        tokens = self._kv_tokens(smallest, self._fewest_tokens())
        if tokens < spec.max_seq_len and all(map(self._is_measured, budgets)):
            notes.append(
                f"The KV cache is estimated to hold {tokens:,} tokens, fewer than the model's {spec.max_seq_len:,}. "
                "Each worker lowers `max_seq_len` to what its engine measures."
            )
        elif tokens < spec.max_seq_len:
            notes.append(
                f"`max_seq_len` is lowered from {spec.max_seq_len:,} to {tokens:,}, all that the KV cache holds."
            )
            spec.max_seq_len = tokens
        if sizer and spec.slots:
            # More slots would leave the KV cache at least half its size, and one longest request.
            spare = kv_cache.size_bytes(spec, max(0, min(tokens // 2, tokens - spec.max_seq_len)))
            notes += sizer.notes(spec.slots, spare, len(budgets))
        return notes

    def fit(self, budget: Budget) -> tuple[EngineSpec, Memory]:
        spec, measured, budget = self._spec, self._is_measured(budget), self._usable(budget)
        tokens = self._kv_tokens(budget, self._fewest_tokens() if measured else spec.max_seq_len)
        pool, copies = self._adapters_bytes()
        memory = Memory(
            weights_bytes=self._weights,
            runtime_bytes=self._runtime,
            adapters_bytes=pool + copies,
            kv_cache_bytes=kv_cache.size_bytes(spec, tokens),
        )
        if slots := spec.slots:
            memory.host_adapters_bytes = AdapterFootprint(spec, slots, self._library).host(slots.host, slots.lifetime)
        # The engine measures what is free with the pool in place, and before it has loaded any adapter.
        fraction = round(self._kv_bytes(budget) / (self._room(budget) + copies), 3) if measured else None
        spec = replace(spec, kv_cache_tokens=tokens, kv_cache_fraction=fraction, gpu_memory_bytes=budget.size_bytes)
        return spec, memory

    def _windows(self) -> list[int]:
        """Before 1.3, a sliding layer keeps the whole sequence unless the user lists the windows."""
        spec = self._spec
        windows = self._cache.max_attention_window or (spec.shape.windows if self._library.mended else [])
        several = len({min(window or spec.max_seq_len, spec.max_seq_len) for window in windows}) > 1
        return windows if several else []

    def _is_measured(self, budget: Budget) -> bool:
        """TensorRT-LLM measures what is free after a trial step, which beats our estimate if the GPUs are its own."""
        cache = self._cache
        sized = self._settings.kv_cache_tokens or cache.max_tokens or cache.max_gpu_total_bytes
        # The user's own fraction reaches the engine as it is, and would leave no room for adapters.
        unsafe = cache.free_gpu_memory_fraction and self._spec.slots
        return self._spec.engine == "trtllm" and budget.whole_bytes > 0 and not sized and not unsafe

    def _usable(self, budget: Budget) -> Budget:
        return replace(budget, size_bytes=budget.whole_bytes) if self._is_measured(budget) else budget

    def _fewest_tokens(self) -> int:
        return self._settings.max_seq_len or min(self._spec.max_seq_len, FEWEST_KV_TOKENS)

    def _adapters_bytes(self) -> tuple[int, int]:
        """The pool, and the copies that the engine never frees."""
        if not (slots := self._spec.slots):
            return 0, 0
        sizes = AdapterFootprint(self._spec, slots, self._library)
        return sizes.gpu_pool(slots.gpu), sizes.gpu_copies(slots.lifetime)

    def _room(self, budget: Budget) -> int:
        return budget.size_bytes - self._weights - self._runtime - sum(self._adapters_bytes())

    def _kv_bytes(self, budget: Budget) -> float:
        room, (pool, copies) = self._room(budget), self._adapters_bytes()
        size = room * min(self._cache.free_gpu_memory_fraction or KV_SHARE, 1)
        if self._spec.engine == "trtllm" and not self._spec.shape.build:
            # After its trial step, TensorRT-LLM makes the KV cache, and then a new pool before it frees the first.
            size = min(size, room + copies - pool)
        return min(size, self._cache.max_gpu_total_bytes or size)

    def _kv_tokens(self, budget: Budget, fewest: int) -> int:
        spec, settings = self._spec, self._settings
        asked = settings.kv_cache_tokens
        limit = asked or self._cache.max_tokens
        if limit and settings.max_seq_len and limit < settings.max_seq_len:
            name = "kv_cache_tokens" if asked else "engine_args.kv_cache_config.max_tokens"
            raise SetupError(
                f"`{name}` is {limit:,}, too few for one request of `max_seq_len` {settings.max_seq_len:,}"
            )
        needed = asked or min(fewest, limit or fewest)
        if self._room(budget) < kv_cache.size_bytes(spec, needed) or self._kv_bytes(budget) <= 0:
            raise self._refusal(budget, needed)
        if asked:
            return asked
        tokens = kv_cache.tokens_in(spec, self._kv_bytes(budget)) // KV_BLOCK_TOKENS * KV_BLOCK_TOKENS
        if spec.engine == "torch":  # it has no use for more than a full batch
            limit = spec.max_batch_size * spec.max_seq_len
        return max(needed, min(tokens, limit or tokens))

    def _refusal(self, budget: Budget, tokens: int) -> SetupError:
        spec, settings, (pool, copies) = self._spec, self._settings, self._adapters_bytes()
        model, cache = self._weights + self._runtime, kv_cache.size_bytes(spec, tokens)
        adapters = pool + copies if self._room(budget) < cache else 2 * pool  # else the second pool is what fails
        if model + kv_cache.size_bytes(spec, min(tokens, FEWEST_KV_TOKENS)) > budget.size_bytes:
            advice = "raise `tensor_parallel`, or use a quantised or smaller `model`"
        elif (settings.kv_cache_tokens or settings.max_seq_len) and cache > adapters:
            advice = f"lower `{'kv_cache_tokens' if settings.kv_cache_tokens else 'max_seq_len'}`"
        elif adapters > cache:
            advice = "lower `adapters.gpu_slots`" + ", `adapters.lifetime`" * bool(copies) + " or `adapters.max_rank`"
        else:
            advice = "lower `max_seq_len`"
        return SetupError(
            f"a worker needs {gib(model + adapters + cache)} GiB on each GPU (weights {gib(self._weights)}, "
            f"runtime {gib(self._runtime)}, adapters {gib(adapters)}, KV cache {gib(cache)} for {tokens:,} tokens) "
            f"and has {gib(budget.size_bytes)}: {budget.origin}. Or {advice}"
        )
