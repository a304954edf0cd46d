"""Checks that a model's workers answer alike: alone and under load, and one worker against another."""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from router.core.adapter import Adapter
from router.core.errors import RequestError, invalid
from router.core.messages import Delta, Limits
from router.dispatch.pool import Pool
from router.plan import WorkerPlan
from router.verify.judging import Outcome, indistinguishable, judge
from router.verify.runs import Case, WorkerRun, make_prompts, together

_MOST_ADAPTERS = 8
_GPU_PROMPT_TOKENS, _CPU_PROMPT_TOKENS = 16_384, 512
_MOST_FINDINGS = 3  # of one kind, for each worker


class Options(Struct, forbid_unknown_fields=True):
    adapters: Annotated[list[str], Meta(max_length=256)] = []
    prompt_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=1024)] = 24
    concurrency: Annotated[int, Meta(ge=2, le=1024)] = 16
    tolerance: Annotated[float, Meta(gt=0, le=10)] = 0.5  # in log probability; bfloat16 logits move in steps of 0.125


class Finding(Struct):
    kind: Literal["corrupt", "unexplained", "ignored_adapter", "constant", "unchecked"]
    worker: str
    message: str
    expected: str | None = None
    got: str | None = None


class Comparison(Struct):
    worker: str
    against: str  # a worker's answers alone: its own, for those that it gave under load
    outcomes: dict[Outcome, int]
    largest_drift: float


class Result(Struct):
    model: str
    verdict: Literal["passed", "inconclusive", "corrupt"] = "passed"
    comparisons: list[Comparison] = []
    findings: list[Finding] = []
    notes: list[str] = []
    advice: list[str] = []


async def verify(pool: Pool, options: Options) -> Result:
    if pool.encoder is None:
        raise invalid(
            f"{pool.name!r} is served by other servers (`engine: {pool.plan.engine}`), and verify needs the token ids "
            "and log probabilities of the router's own workers: trtllm, torch or sim"
        )
    if not pool.ready:
        raise pool.unavailable()
    with ExitStack() as holds:
        check = _Check(pool, (await pool.language_model()).limits, options)
        prompts = await make_prompts(pool.encoder, check.long_tokens())
        return await check.check(prompts, await check.adapters(holds))


class _Check:
    def __init__(self, pool: Pool, limits: Limits, options: Options) -> None:
        self.pool, self.limits, self.options = pool, limits, options
        self.widths = sorted({min(limits.beam_widths), max(limits.beam_widths)})
        self.result = Result(pool.name)
        self._found = Counter[tuple[str, str]]()

    def long_tokens(self) -> int:
        limits, wanted = self.limits, self.options.prompt_tokens
        room = (limits.kv_cache_tokens or 1 << 60) // self.widths[-1] // 2  # two must fit at once
        most = min(limits.max_prompt_tokens, limits.max_seq_len, room) - self.options.max_tokens
        if most < (wanted or 1):
            raise invalid(f"prompts can have {max(0, most)} tokens at most; lower --prompt-tokens or --max-tokens")
        return wanted or min(most, _GPU_PROMPT_TOKENS if self.pool.plan.workers[0].gpus else _CPU_PROMPT_TOKENS)

    async def adapters(self, holds: ExitStack) -> list[Adapter]:
        catalogue, names, adapters = self.pool.catalogue, self.options.adapters, []
        if not self.limits.gpu_slots:
            if names:
                raise invalid(f"model {self.pool.name!r} is served without adapters")
            return []
        for name in dict.fromkeys(names or self._some_adapters()):
            try:
                adapter = await catalogue.by_name(name)
            except RequestError as error:
                if names:
                    raise
                self.find(Finding("unchecked", "", str(error)))
                continue
            if adapter.weights and (reason := self.pool.refusal(adapter.weights)):
                if names:
                    raise invalid(f"adapter {name!r} cannot be served: {reason}")
                self.result.notes.append(f"Adapter {name!r} is not served, so it was left out: {reason}.")
                continue
            adapters.append(adapter)
            catalogue.hold(adapter)
            holds.callback(catalogue.release, adapter)
        return adapters

    def _some_adapters(self) -> list[str]:
        """Those in use come first. They matter most, and a worker that has seen them spends no lifetime on them."""
        pool, names = self.pool, self.pool.catalogue.names()
        used = {pool.adapter_name(key) for worker in pool.workers.values() for key in worker.adapters_used}
        most = min(_MOST_ADAPTERS, max(1, (self.limits.adapter_lifetime or 1 << 60) // 4))
        if len(names) > most:
            self.result.notes.append(f"Checked {most} of {len(names)} adapters; --adapter chooses others.")
        return sorted(names, key=lambda name: name not in used)[:most]

    async def check(self, prompts: list[tuple[int, ...]], adapters: list[Adapter]) -> Result:
        workers = [
            WorkerRun(self.pool, worker, self.limits, self.options.max_tokens) for worker in self.pool.workers.values()
        ]
        sound = await together(self._check_worker(run, prompts, adapters) for run in workers)
        workers = [run for run, finished in zip(workers, sound, strict=True) if finished]
        for run in workers[1:]:
            try:
                await self._compare(workers[0], run, list(run.alone.items()))
            except RequestError as error:
                self.find(Finding("unchecked", run.worker.id, f"not compared with other workers: {error}"))
        result = self.result
        result.comparisons.sort(key=lambda each: list(self.pool.workers).index(each.worker))
        beams = f", with beam widths {self.widths}" if self.widths != [1] else ""
        sizes = ", ".join(str(len(prompt)) for prompt in prompts)
        result.notes.insert(0, f"Prompts of {sizes} tokens, on the base model and {len(adapters)} adapter(s){beams}.")
        result.notes += self._blind_spots()
        if result.findings:
            result.verdict = "corrupt" if any(each.kind == "corrupt" for each in result.findings) else "inconclusive"
        return result

    async def _check_worker(self, run: WorkerRun, prompts: list[tuple[int, ...]], adapters: list[Adapter]) -> bool:
        name, state = run.worker.id, run.worker.state
        if state != "ready":
            self.find(Finding("unchecked", name, f"it is {state}"))
            return False
        try:
            for width in self.widths:
                cases = [Case(prompt, adapter, width) for adapter in (None, *adapters) for prompt in prompts]
                await run.run(cases, self.options.concurrency)
            await self._compare(run, run, run.loaded)
        except RequestError as error:
            self.find(Finding("unchecked", name, f"a request failed: {error}"))
            return False
        if len({tuple(answer.tokens) for answer in run.alone.values()}) == 1:
            self.find(Finding("constant", name, "it gave one answer to every prompt"), "Check the weights and `dtype`.")
        for adapter in adapters:
            own = [(case, answer) for case, answer in run.alone.items() if case.adapter is adapter]
            if all(indistinguishable(run.alone[Case(c.prompt, None, c.beam_width)], answer) for c, answer in own):
                self.find(
                    Finding("ignored_adapter", name, f"adapter {adapter.name!r} answers exactly like the base model"),
                    "Check that the adapter is trained (lora_B starts as zeros), and that the engine has its modules.",
                )
        if run.most_at_once < 2:
            self.result.notes.append(f"{name} never ran two requests at once, so batching was not tested.")
        if run.disturbed:
            self.result.notes.append(f"{name} had other traffic, so its answers alone were batched too.")
        return True

    async def _compare(self, reference: WorkerRun, run: WorkerRun, answers: list[tuple[Case, Delta]]) -> None:
        name, against, loaded = run.worker.id, reference.worker.id, reference is run
        outcomes: dict[Outcome, int] = dict.fromkeys(get_args(Outcome), 0)
        drift = 0.0
        for case, got in answers:
            expected = reference.alone[case]
            probe = None if "logit_bias" in self.limits.refused else partial(reference.could_choose, case)
            judgement = await judge(expected, got, self.options.tolerance, probe)
            outcomes[judgement.outcome] += 1
            drift = max(drift, judgement.drift)
            if judgement.outcome == "corrupt" or judgement.outcome == "unexplained":
                message = f"{'under load' if loaded else f'against {against}'} ({case}): {judgement.why}"
                advice = _batching_advice(run.worker.plan) if loaded else [_UNLIKE_WORKERS]
                self.find(Finding(judgement.outcome, name, message, expected.text, got.text), *advice)
        self.result.comparisons.append(Comparison(name, against, outcomes, drift))

    def find(self, finding: Finding, *advice: str) -> None:
        self._found[finding.worker, finding.kind] += 1
        if finding.got is None or self._found[finding.worker, finding.kind] <= _MOST_FINDINGS:
            self.result.findings.append(finding)
        self.result.advice += [line for line in advice if line not in self.result.advice]

    def _blind_spots(self) -> list[str]:
        if "logprobs" in self.limits.refused:
            return ["This engine gives no log probabilities, so only a fault that changes a token can be seen."]
        if self.widths != [1]:
            return ["Beam search gives no log probabilities, so there only a fault that changes a token can be seen."]
        return []


_UNLIKE_WORKERS = (
    "Workers disagree even alone. Restart them, in case the model's files changed between their starts; then look "
    "for GPU faults (`nvidia-smi -q -d ECC`, Xid lines in `dmesg`), and `trtllm-router drain` the odd one out."
)


def _batching_advice(worker: WorkerPlan) -> list[str]:
    spec, advice = worker.spec, []
    if spec and spec.engine == "trtllm" and spec.tensor_parallel > 1:
        if spec.shape.build:
            advice.append(
                "Suspect the custom all-reduce. Rebuild the engine without it (`--use_custom_all_reduce disable`, "
                "where trtllm-build has that), or serve the checkpoint with `allreduce_strategy: NCCL`."
            )
        elif spec.engine_args.get("allreduce_strategy") != "NCCL":
            advice.append("Suspect the custom all-reduce: set `allreduce_strategy: NCCL` in `engine_args`.")
    return [
        *advice,
        "To narrow it down, verify again without quantisation or other `engine_args`, and with `tensor_parallel: 1`. "
        "`max_batch_size: 1` avoids batching until it is mended.",
        "Quantised and mixture-of-experts models round more coarsely. If both texts read well, raise --tolerance.",
    ]
