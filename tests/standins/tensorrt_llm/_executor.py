"""The engine loop, on a thread of its own."""

import threading
import time
import traceback
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from . import _settings
from ._adapters import Adapters
from ._kv_cache import BLOCK, KvCache, blocks_for
from ._model import Model
from ._sampler import Sequence, compute


@dataclass(eq=False)
class Request:
    id: int
    prompt: list[int]
    params: Any
    lora: Any
    streaming: bool
    cache_salt: str | None
    # The rest is the loop's.
    sequence: Any = None
    adapter: Any = None
    running: bool = False
    aborted: bool = False
    cached_tokens: int = 0

    @property
    def blocks(self):
        return blocks_for(len(self.prompt) + self.params.max_tokens) * self.params.best_of

    @property
    def cache_key(self):
        return str(self.adapter and self.adapter.id), self.cache_salt

    @property
    def prefilled(self):
        return len(self.sequence.kv) >= len(self.prompt)


@dataclass
class Response:
    id: int
    error: str | Exception | None = None  # a string is the request's own
    finished: bool = False
    beams: Any = ()
    logprobs: Any = ()
    cached_tokens: int = 0
    perf_metrics: Any = None


class Executor:
    def __init__(self, args, tokenizer, respond, meet):
        """`respond` takes each iteration's responses, and `meet` waits for the other ranks."""
        self.args, self._tokenizer, self._respond, self._meet = args, tokenizer, respond, meet
        self._model = model = Model(args.model, args.tensor_parallel_size)
        self._built = bool(model.build)
        if args.guided_decoding_backend and model.guides_fail:
            raise AttributeError(f"'{model.wrapper}' object has no attribute 'vocab_size_padded'")
        self._cache = KvCache(model, args)
        self.adapters = args.lora_config and Adapters(model, args)
        cpp = self._built or getattr(args, "sampler_type", None) == "TRTLLMSampler"
        self._sampler = "cpp" if cpp else "old torch" if _settings.HAS_SAMPLER_TYPE else "torch"
        self.waiting, self.active, self._stats = [], [], []
        self._changed = threading.Condition()
        self._stopped = False
        self.thread = threading.Thread(target=self._loop, daemon=True)
        self.thread.start()

    def submit(self, request):
        """Only what goes wrong after the adapter has been read is the request's own error."""
        with self._changed:
            try:
                request.adapter = self.adapters.load(request.lora) if self.adapters and request.lora else None
            except Exception:
                self.stop()
                raise
            try:
                self._check(request.prompt, request.params)
                request.sequence = Sequence(request.prompt, request.params, self._sampler, self._built, self._tokenizer)
            except RuntimeError as error:
                return self._respond([Response(request.id, str(error))])
            self.waiting.append(request)
            self._changed.notify_all()

    def abort(self, request_id):
        with self._changed:
            for request in self.waiting + self.active:
                request.aborted |= request.id == request_id

    def stop(self):
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def take_stats(self, timeout):
        with self._changed:
            self._changed.wait_for(lambda: self._stats or self._stopped, timeout)
            stats, self._stats = self._stats, []
            return stats

    def _check(self, prompt, params):
        if not 0 <= min(prompt) <= max(prompt) < self._model.vocab:
            raise RuntimeError("Token ID out of range")
        if params.top_p == 0 or not 0 <= (params.seed or 0) < 2**64 or params.max_tokens < 1:
            raise RuntimeError("Assertion failed in SamplingConfig")
        if params.embedding_bias is not None and len(params.embedding_bias) != self._model.vocab:
            raise RuntimeError("The embedding bias must be as long as the vocabulary")

    def _loop(self):
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.waiting or self.active or self._stopped)
                if self._stopped:
                    return
            time.sleep(_settings.STEP_S)
            self._meet()
            with self._changed:
                try:
                    responses = self._iterate()
                except Exception as error:
                    traceback.print_exc()
                    responses, self.active = [Response(request.id, str(error)) for request in self.active], []
                    self._stopped |= not self._built  # PyTorch's loop ends, and nothing says so
                self._changed.notify_all()
                self._respond(responses)

    def _iterate(self):
        if not self._built:
            self.waiting = [request for request in self.waiting if not request.aborted]
        room = self.args.max_batch_size - len(self.active)
        self.active, self.waiting = self.active + self.waiting[:room], self.waiting[room:]
        self._verify()  # aborted requests still count
        batch = [
            request for request in self.active if not request.aborted and (request.running or self._admit(request))
        ]
        context_tokens = self._forward(batch)
        responses = []
        for request in self.active:
            sequence = request.sequence
            if request.aborted:
                sequence.beams = [(score, made, "cancelled") for score, made, _ in sequence.beams]
            if sequence.finished:
                self._release(request)
            if sequence.finished or (request.streaming and request.prefilled):
                responses.append(self._response(request))
        self.active = [request for request in self.active if not request.sequence.finished]
        if self._built or self.args.enable_iter_perf_stats:
            most, free = self._cache.blocks + self._cache.host_blocks, self._cache.blocks - self._used()
            cache = {"maxNumBlocks": most, "freeNumBlocks": free, "usedNumBlocks": most - free, "tokensPerBlock": BLOCK}
            self._stats.append({"kvCacheStats": cache, "inflightBatchingStats": {"numCtxTokens": context_tokens}})
        return responses

    def _verify(self):
        params = [request.params for request in self.active]
        widths = {each.best_of if each.use_beam_search else 1 for each in params}
        if len(widths if self._built else widths | {self.args.max_beam_width}) > 1:
            raise RuntimeError("All active requests must have same beam width")
        if not self._built and max(widths, default=1) > 1 and any(each.logprobs for each in params):
            raise ValueError("Beam search is not supported with logprobs")
        if adapters := _adapters(self.active):
            if (rank := max(adapter.rank for adapter in adapters)) > (most := self.adapters.max_rank):
                raise RuntimeError(f"Invalid low_rank ({rank}). low_rank must be smaller than mMaxLowRank ({most})")
            if sum(adapter.pages for adapter in adapters) > self.adapters.host_pages:
                raise RuntimeError("Cache is full. There are no done tasks to evict")

    def _used(self):
        return sum(request.blocks for request in self.active if request.running)

    def _admit(self, request):
        """A request that does not fit waits, and later ones can pass it."""
        pages = sum(each.pages for each in _adapters([request, *(other for other in self.active if other.running)]))
        if (pages and pages > self.adapters.gpu_pages) or self._used() + request.blocks > self._cache.blocks:
            return False
        request.sequence.kv = self._cache.find(request.cache_key, request.prompt)[: len(request.prompt) - 1]
        request.running, request.cached_tokens = True, len(request.sequence.kv)
        self._cache.evict(self._used() - request.cached_tokens // BLOCK)
        return True

    def _forward(self, batch):
        """Returns how many tokens of prompts it computed."""
        graph = len(batch) in self.args.graph_sizes and all(request.prefilled for request in batch)
        dropped = graph and _settings.GRAPHS_DROP_ADAPTERS
        if (adapters := _adapters(batch)) and not dropped:
            assert not self._model.adapters_fail, "layer_idx is required for lora"
            layers = set().union(*(request.adapter.layers for request in batch if request.adapter))
            missing = set(range(self._model.layers)) - layers
            if _settings.NEEDS_EVERY_LAYER and not self._built and layers and missing:
                raise KeyError(min(missing))
            assert not graph or len(adapters) <= self.adapters.max_loras, (
                "Currently do not support batch with more LoRA task ID than loRA slot size!"
            )
        context_tokens = 0
        for request in batch:
            sequence = request.sequence
            sequence.effect = request.adapter.effect if request.adapter and not dropped else 0
            if chunk := request.prompt[len(sequence.kv) : len(sequence.kv) + self.args.max_num_tokens]:
                context_tokens += len(chunk)
                sequence.kv += compute(chunk, sequence.effect)
                if not request.prefilled:
                    continue
                if _settings.POISON in request.prompt:
                    raise RuntimeError("CUDA error: an illegal memory access was encountered")
                self._store(request, request.prompt[: len(request.prompt) // BLOCK * BLOCK])
            sequence.error = self._error(sequence)
            sequence.advance()
        return context_tokens

    def _error(self, sequence):
        batched, args = len(self.active) > 1, self.args
        custom = args.tensor_parallel_size > 1 and getattr(args, "allreduce_strategy", None) != "NCCL"
        if _settings.ON_FAULTY_GPU or (batched and custom and 0 < _settings.BAD_ALLREDUCE <= len(sequence.prompt)):
            return 40.0  # enough to drown the model's own scores
        return _settings.ROUNDING * batched

    def _release(self, request):
        sequence = request.sequence
        if request.running and not request.prefilled and _settings.ABORT_POISONS_CACHE:
            sequence.kv += compute([0] * (len(request.prompt) - 1 - len(sequence.kv)), 0)  # never computed
        made = [] if self._cache.only_prompts else sequence.beams[0][1]
        self._store(request, (request.prompt + made)[: len(sequence.kv)])

    def _store(self, request, tokens):
        if not request.params.use_beam_search:
            self._cache.store(request.cache_key, tokens, request.sequence.kv)

    def _response(self, request):
        sequence = request.sequence
        response = Response(request.id, None, sequence.finished, sequence.beams, list(sequence.logprobs))
        response.cached_tokens = 0 if self._built else request.cached_tokens
        if request.params.return_perf_metrics or self.args.return_perf_metrics:
            reused = blocks_for(request.cached_tokens)
            missed = blocks_for(len(request.prompt)) - reused
            metrics = SimpleNamespace(num_reused_blocks=reused, num_missed_blocks=missed)
            response.perf_metrics = SimpleNamespace(kv_cache_metrics=metrics)
        return response


def _adapters(requests):
    return {request.adapter for request in requests} - {None}
