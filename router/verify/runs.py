"""The requests that `verify` sends: its prompts, and one worker's answers to them."""

import asyncio
import random
import secrets
import time
from array import array
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass, field

from router.core.adapter import Adapter
from router.core.errors import Code, RequestError
from router.core.messages import Delta, Limits, Sampling
from router.core.request import Caller, Generate, Request
from router.dispatch.pool import Pool
from router.dispatch.worker import Worker
from router.model.encoder import Encoder

_SHORT = ("The three largest cities in Europe are", "def fibonacci(n):\n    ")
_GOODS = ("timber", "salt", "wool", "copper", "grain", "tea", "glass", "rope")
_ALTERNATIVES = 5


@dataclass(frozen=True)
class Case:
    prompt: tuple[int, ...] = field(repr=False)
    adapter: Adapter | None
    beam_width: int

    def __str__(self) -> str:
        adapter = f"adapter {self.adapter.name!r}" if self.adapter else "base model"
        return f"{adapter}, {len(self.prompt)}-token prompt" + f", {self.beam_width} beams" * (self.beam_width > 1)


async def make_prompts(encoder: Encoder, long_tokens: int) -> list[tuple[int, ...]]:
    rng = random.Random(0)
    days = range(1, long_tokens // 8 + 2)  # a line has more tokens than that in any vocabulary
    ledger = "".join(f"On day {n} the ship took on {rng.randint(2, 99)} tons of {rng.choice(_GOODS)}.\n" for n in days)
    return [tuple((await encoder.encode(text, True))[:long_tokens]) for text in (*_SHORT, ledger)]


async def together[T](work: Iterable[Awaitable[T]]) -> list[T]:
    """Like gather, but a failure cancels the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class WorkerRun:
    def __init__(self, pool: Pool, worker: Worker, limits: Limits, max_tokens: int) -> None:
        self.worker = worker
        self.alone: dict[Case, Delta] = {}
        self.loaded: list[tuple[Case, Delta]] = []
        self.most_at_once = 0
        self.disturbed = False  # clients' requests ran beside those that were meant to be alone
        self._pool = pool
        self._limits = limits
        self._probes_tenant = _new_tenant()  # they may share prefixes
        self._max_tokens = max_tokens

    async def run(self, cases: list[Case], concurrency: int) -> None:
        """The cases have one beam width, since TensorRT-LLM does not batch different ones."""
        times_s = []
        for case in cases:
            self.disturbed |= bool(self.worker.requests)
            start_s = time.monotonic()
            self.alone[case] = await self._answer(case)
            times_s.append(time.monotonic() - start_s)
        queue = cases * max(2, -(-2 * concurrency // len(cases)))
        random.Random(0).shuffle(queue)

        async def client(number: int) -> None:
            await asyncio.sleep(min(times_s) * number / concurrency)  # so that prompts join a batch that is decoding
            while queue:
                case = queue.pop()
                self.loaded.append((case, await self._answer(case)))

        await together(map(client, range(concurrency)))

    async def could_choose(self, case: Case, before: list[int], token: int, bias: float) -> bool:
        sampling = Sampling(max_tokens=1, beam_width=case.beam_width, logit_bias={token: bias})
        answer = await self._send([*case.prompt, *before], sampling, case.adapter, self._probes_tenant)
        return any(beam.tokens == [token] for beam in (answer, *(answer.beams or [])))

    async def _answer(self, case: Case) -> Delta:
        limits = self._limits
        scored = case.beam_width == 1 and "logprobs" not in limits.refused
        logprobs = min(_ALTERNATIVES, limits.max_logprobs) if scored else None
        # With no end token every answer has its full length, so none can agree by being empty.
        sampling = Sampling(max_tokens=self._max_tokens, beam_width=case.beam_width, logprobs=logprobs)
        return await self._send(list(case.prompt), sampling, case.adapter, _new_tenant())

    async def _send(self, prompt: list[int], sampling: Sampling, adapter: Adapter | None, tenant: str) -> Delta:
        request = Request(
            body=Generate(array("I", prompt), sampling),
            caller=Caller(tenant=tenant, worker=self.worker.id),
            adapter=adapter,
            prompt_tokens=len(prompt),
            max_tokens=sampling.max_tokens,
            sequences=sampling.beam_width,
            watched=sampling.beam_width == 1,
            internal=True,
        )
        answer = await self._pool.generate(request)
        self.most_at_once = max(self.most_at_once, len(self.worker.requests) + 1)
        if (made := len(answer.tokens)) != sampling.max_tokens:
            raise RequestError(Code.INTERNAL, f"it made {made} tokens where {sampling.max_tokens} were due")
        return answer


def _new_tenant() -> str:
    """Keeps the prefix cache from answering in place of the prefill under test."""
    return f"verify-{secrets.token_hex(8)}"
