"""The engine loop, on a thread of its own."""

import math
import threading
import time
import traceback
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _settings
from ._sampler import Sequence

BLOCK = 32


@dataclass(eq=False)
class Request:
    result: Any
    sequence: Sequence
    adapter_id: int | None
    streaming: bool
    cache_salt: str | None
    prefilled: int = 0
    running: bool = False

    @property
    def blocks(self):
        params = self.sequence.params
        return math.ceil((len(self.sequence.prompt) + params.max_tokens) / BLOCK) * params.best_of


class Executor:
    def __init__(self, args, built, lora, session):
        self.args, self.built, self.lora, self.session = args, built, lora, session
        cache = args.kv_cache_config
        tokens = min(_settings.FREE_TOKENS * cache.free_gpu_memory_fraction, cache.max_tokens or math.inf)
        self.blocks = int(tokens) // BLOCK
        self.adapters = {}  # every id ever seen
        self.waiting, self.active, self.stats = [], [], []
        self.changed = threading.Condition()
        self.stopped = False
        threading.Thread(target=self._loop, daemon=True).start()

    def weights(self, request):
        if request.lora_int_id not in self.adapters:
            if _settings.OLD and len(self.adapters) >= _settings.LIFETIME:
                self.stop()
                raise MemoryError("CUDA out of memory")
            data = Path(request.lora_path, "adapter_model.safetensors").read_bytes()
            self.adapters[request.lora_int_id] = zlib.crc32(data)
        return self.adapters[request.lora_int_id]

    def submit(self, request):
        with self.changed:
            self.waiting.append(request)
            self.changed.notify_all()

    def stop(self):
        with self.changed:
            self.stopped = True
            self.changed.notify_all()

    def take_stats(self, timeout):
        with self.changed:
            self.changed.wait_for(lambda: self.stats or self.stopped, timeout)
            stats, self.stats = self.stats, []
            return stats

    def _loop(self):
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.waiting or self.active or self.stopped)
            time.sleep(_settings.STEP_S)
            if self.session and _settings.LOCKSTEP:
                self.session.submit_sync(int)
            with self.changed:
                if self.stopped:
                    return
                try:
                    responses = self._iterate()
                except Exception as error:
                    traceback.print_exc()
                    responses, self.active = [(request, str(error)) for request in self.active], []
                    self.stopped = not self.built  # PyTorch's loop ends, and nothing says so
                self.changed.notify_all()
            _deliver(responses)

    def _iterate(self):
        if not self.built:
            self.waiting = [request for request in self.waiting if not request.result.aborted()]
        room = self.args.max_batch_size - len(self.active)
        self.active, self.waiting = self.active + self.waiting[:room], self.waiting[room:]
        self._verify()  # aborted requests still count
        responses, context_tokens = [], 0
        for request in list(self.active):
            sequence = request.sequence
            if request.result.aborted():
                sequence.beams = [(score, made, "cancelled") for score, made, _ in sequence.beams]
            elif request.running or self._fits(request):
                request.running = True
                chunk = min(len(sequence.prompt) - request.prefilled, self.args.max_num_tokens)
                request.prefilled += chunk
                context_tokens += chunk
                if request.prefilled < len(sequence.prompt):
                    continue
                if _settings.POISON in sequence.prompt:
                    raise RuntimeError("CUDA error: an illegal memory access was encountered")
                sequence.error = self._error(sequence)
                sequence.advance()
            else:
                continue
            if sequence.finished or request.streaming:
                responses.append((request, (sequence.beams, list(sequence.logprobs), sequence.finished)))
            if sequence.finished:
                self.active.remove(request)
        if self.built or self.args.enable_iter_perf_stats:
            cache = {"maxNumBlocks": self.blocks, "usedNumBlocks": self._used(), "tokensPerBlock": BLOCK}
            self.stats.append({"kvCacheStats": cache, "inflightBatchingStats": {"numCtxTokens": context_tokens}})
        return responses

    def _error(self, sequence):
        batched, args = len(self.active) > 1, self.args
        custom = args.tensor_parallel_size > 1 and getattr(args, "allreduce_strategy", None) != "NCCL"
        if _settings.ON_FAULTY_GPU or (batched and custom and 0 < _settings.BAD_ALLREDUCE <= len(sequence.prompt)):
            return 4.0
        return _settings.ROUNDING * batched

    def _verify(self):
        params = [request.sequence.params for request in self.active]
        widths = {each.best_of if each.use_beam_search else 1 for each in params}
        if len(widths if self.built else widths | {self.args.max_beam_width}) > 1:
            raise RuntimeError("All active requests must have same beam width")
        if not self.built and max(widths, default=1) > 1 and any(each.logprobs for each in params):
            raise ValueError("Beam search is not supported with logprobs")
        adapters = {request.adapter_id for request in self.active} - {None}
        if adapters and len(adapters) > (self.lora.max_cpu_loras or math.inf):
            raise RuntimeError("Cache is full. There are no done tasks to evict")

    def _used(self):
        return sum(request.blocks for request in self.active if request.running)

    def _fits(self, request):
        adapters = {other.adapter_id for other in self.active if other.running or other is request} - {None}
        slot = not adapters or len(adapters) <= (self.lora.max_loras or math.inf)
        return slot and self._used() + request.blocks <= self.blocks


def _deliver(responses):
    """One iteration's responses reach an event loop together."""
    by_loop = {}
    for request, response in responses:
        by_loop.setdefault(request.result._loop, []).append((request.result._queue, response))

    def put(items):
        for queue, response in items:
            queue.put_nowait(response)

    for loop, items in by_loop.items():
        if loop is None:
            put(items)
        elif not loop.is_closed():
            loop.call_soon_threadsafe(put, items)
