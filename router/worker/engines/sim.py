"""An engine's timing with no weights. A token depends on the adapter and the tokens before it, and nothing else."""

import asyncio
import time
import zlib
from array import array
from dataclasses import dataclass

import msgspec

from router.core.errors import SetupError
from router.core.messages import Failure, Job, Limits, Report, Warm
from router.model.answer import Tokens
from router.model.tokenizer import Tokenizer
from router.plan import EngineSpec
from router.scheduling.prefixes import hash_blocks
from router.scheduling.residency import Residency
from router.simulation.batcher import Batcher, Work
from router.simulation.timing import Timing
from router.sizing.linears import Linears
from router.worker.engines.base import Fault
from router.worker.engines.sim_group import SimGroup

KV_CACHE_TOKENS = 400_000  # what an 8B model leaves of an H100
_WORDS = 4096
_MIXER = 0x9E3779B97F4A7C15


def load(spec: EngineSpec, tokenizer: Tokenizer) -> "SimEngine | None":
    try:
        timing = msgspec.convert(spec.engine_args, Timing)
    except msgspec.ValidationError as error:
        raise SetupError(f"engine_args: {error}; `sim` takes {', '.join(Timing.__struct_fields__)}") from error
    group = SimGroup(spec.ranks)
    if group.rank == 0:
        return SimEngine(spec, tokenizer, timing, group)
    group.follow()
    return None


@dataclass(slots=True)
class _Sequence:
    job: Job
    work: Work
    seed: int
    tokens: list[int]  # the prompt and the answer so far


class SimEngine:
    def __init__(self, spec: EngineSpec, tokenizer: Tokenizer, timing: Timing, group: SimGroup) -> None:
        self._group = group
        slots, kv_cache_tokens = spec.slots, spec.kv_cache_tokens or KV_CACHE_TOKENS
        adapters = Residency(slots.gpu if slots else 0, slots.host if slots else 0)
        max_seq_len = min(spec.max_seq_len, kv_cache_tokens)
        self.limits = Limits(
            max_batch_size=spec.max_batch_size,
            max_seq_len=max_seq_len,
            max_prompt_tokens=max_seq_len - 1,
            vocab_size=spec.shape.vocab,
            kv_cache_tokens=kv_cache_tokens,
            host_kv_cache_tokens=spec.host_kv_cache_tokens,
            prefix_cache=timing.cache != "nothing",
            answer_cache=timing.cache == "answers",
            gpu_slots=adapters.gpu_slots,
            host_slots=adapters.host_slots,
            slot_rank=slots.rank if slots else 0,
            max_rank=slots.max_rank if slots else 0,
            adapter_lifetime=slots.lifetime if slots else None,
            refused=dict.fromkeys(("guide", "logit_bias"), "the sim engine has no model to steer"),
        )
        self._batcher = Batcher(timing, spec.max_batch_size, kv_cache_tokens, adapters, spec.host_kv_cache_tokens)
        self._words = _printable_tokens(tokenizer)
        self._sequences: dict[int, _Sequence] = {}
        self._work_came = asyncio.Event()
        self._due = 0.0

    def linears(self) -> Linears:
        """It reads no adapter's weights, so the smallest will do."""
        return {"model.layers.0.self_attn.o_proj": (1, 1), "model.layers.0.mlp.down_proj": (1, 1)}

    def known_cause(self, fault: Fault) -> str | None:
        return None

    def start(self, job: Job) -> None:
        adapter = str(job.adapter.id) if job.adapter else ""
        tokens, sampling = job.prompt + job.generated, job.sampling
        blocks = hash_blocks(tokens, (adapter, job.cache_salt))
        kv_tokens = len(job.prompt) + sampling.max_tokens
        work = Work(job.id, len(tokens), kv_tokens - len(tokens), kv_tokens, adapter, blocks)
        work.slots = self.limits.slots(job.adapter)
        seed = zlib.crc32(array("I", tokens), zlib.crc32(adapter.encode()))
        self._sequences[job.id] = _Sequence(job, work, seed, tokens)
        self._batcher.add(work)
        self._work_came.set()

    def cancel(self, job_id: int) -> None:
        if sequence := self._sequences.pop(job_id, None):
            self._batcher.remove(sequence.work)
            self._keep_answer(sequence)

    def warm(self, command: Warm) -> None:
        adapter, adapters = str(command.adapter.id), self._batcher.adapters
        (adapters.pinned.add if command.pin else adapters.pinned.discard)(adapter)
        if self.limits.adapter_lifetime is None:  # an engine that leaks cannot load ahead either
            adapters.warm(adapter, self.limits.slots(command.adapter))
            self._work_came.set()

    async def step(self) -> list[Tokens | Failure]:
        if not self._batcher.busy:
            self._work_came.clear()
            await self._work_came.wait()
            if not self._batcher.busy:
                return []
            self._due = time.monotonic()
        # Counting from when the last step was due keeps late wake-ups from adding up.
        self._due = max(self._due, time.monotonic() - 0.02) + self._batcher.start_step()
        await asyncio.sleep(self._due - time.monotonic())
        await self._group.meet()
        _, last = self._batcher.finish_step()
        outputs: list[Tokens | Failure] = [self._next(self._sequences[w.id], False) for w in self._batcher.decoding]
        for sequence in [self._sequences.pop(work.id) for work in last]:
            outputs.append(self._next(sequence, True))
            self._keep_answer(sequence)
        return outputs

    def report(self) -> Report:
        adapters = self._batcher.adapters
        gpu, host = [int(key) for key in adapters.gpu], [int(key) for key in adapters.host]
        return Report(kv_used_tokens=self._batcher.kv_used_tokens, gpu_adapters=gpu, host_adapters=host)

    def _keep_answer(self, sequence: _Sequence) -> None:
        """All but its last token, which no step has read."""
        work = sequence.work
        if len(sequence.tokens) > work.prompt_tokens:
            self._batcher.keep_answer(hash_blocks(sequence.tokens[:-1], (work.adapter, sequence.job.cache_salt)))

    def _next(self, sequence: _Sequence, finished: bool) -> Tokens:
        sampling, words, history = sequence.job.sampling, self._words, sequence.tokens
        index = (sequence.seed * _MIXER >> 48) % len(words)
        token = words[index]
        if sampling.bad_ids:
            banned = {ids[-1] for ids in sampling.bad_ids if history[len(history) - len(ids) + 1 :] == ids[:-1]}
            token = next((word for word in words[index:] + words[:index] if word not in banned), token)
        tokens = Tokens(sequence.job.id, [token], finished)
        if len(history) == sequence.work.prompt_tokens:
            tokens.cached_tokens = sequence.work.cached_tokens
        history.append(token)
        sequence.seed = zlib.crc32(array("I", [token]), sequence.seed)
        if sampling.logprobs is not None:  # it is certain of each token
            tokens.logprobs, tokens.alternatives = [0.0], [{token: 0.0} if sampling.logprobs else {}]
        return tokens


def _printable_tokens(tokenizer: Tokenizer) -> list[int]:
    """Tokens that each give text of their own, so that a client can count them."""
    special = set(tokenizer.special_ids.values())
    texts = ((token, tokenizer.decode([token], True)) for token in range(min(tokenizer.size, _WORDS)))
    return [
        token
        for token, text in texts
        if token not in special and text.strip() and text.isascii() and text.isprintable()
    ]
