"""What a worker proves of its engine before it is ready. docs/self-test.md explains each check."""

import tempfile
import time
from pathlib import Path

from router.core.errors import SetupError
from router.core.messages import SelfTest, Weights
from router.plan import EngineSpec
from router.sizing.linears import PARTS
from router.worker.engines.base import Engine, Fault, TryWithout
from router.worker.self_test import cache
from router.worker.self_test.adapters import AdapterCheck, Verdict
from router.worker.self_test.probes import write_probes
from router.worker.self_test.runner import JobFailed, Runner

BUDGET_S = 10.0
ADAPTERS = "adapters"  # in `EngineSpec.switched_off`: all of them; "MLP adapters" and the like are some


async def self_test(engine: Engine, spec: EngineSpec, folder: Path) -> None:
    """Corrects `engine.limits` by what it finds. The probes are written under `folder`, for a moment."""
    runner, limits = Runner(engine), engine.limits
    try:
        await runner.finish(runner.start([0], 2))  # also spares the first client a compile
    except JobFailed as failure:
        raise SetupError(f"the engine loaded, but failed a trial request: {failure}") from failure
    start_s = time.monotonic()
    result = limits.self_test = SelfTest(switched_off=dict(spec.switched_off))
    if limits.gpu_slots:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            await _check_adapters(runner, write_probes(spec, engine.linears(), Path(scratch)), result)
    if limits.prefix_cache:
        try:
            await _check_cache(runner, result, start_s + BUDGET_S)
        except JobFailed as failure:
            raise SetupError(f"the engine failed a request within its limits: {failure}") from failure
    off = result.switched_off
    limits.refused_parts = {part: how for part in PARTS if (how := off.get(ADAPTERS) or off.get(f"{part} adapters"))}
    for feature, how in off.items():
        print(f"warning: running without {feature}; {how}")
    result.seconds = time.monotonic() - start_s


async def _check_adapters(runner: Runner, probes: dict[str, Weights], result: SelfTest) -> None:
    limits, check = runner.engine.limits, AdapterCheck(runner)
    for part, probe in probes.items():
        if (feature := f"{part} adapters") in result.switched_off:
            continue
        try:
            limits.adapter_load_s = (limits.adapter_load_s or 0.0) + await check.time_load(probe)
            verdict = await check.judge(probe)
        except JobFailed as failure:
            result.switched_off[feature] = f"a request with {part} weights fails: {failure}"
            continue
        except Exception as error:
            # The engine is lost. If nothing has worked so far, the other parts are not worth a load of the model each.
            how = f"a request with {part} weights stops the engine: {error}"
            raise TryWithout(feature if result.passed else ADAPTERS, how) from error
        how = f"adapters' {part} weights {verdict.value}"
        if verdict not in (Verdict.RIGHT, Verdict.IGNORED):  # some prefill was right
            _try_without_cause(runner.engine, "adapters in decoding", how)
        if verdict is Verdict.RIGHT:
            result.passed.append(how)
        else:
            result.switched_off[feature] = how


async def _check_cache(runner: Runner, result: SelfTest, by_s: float) -> None:
    limits = runner.engine.limits
    if (reuse := await cache.measure_reuse(runner)) is not None:
        limits.prefix_cache, limits.answer_cache = reuse
    if not limits.prefix_cache:
        return
    claim = "a request that is cancelled in its prefill leaves the prefix cache sound"
    if (harmless := await cache.cancelled_prefill_is_harmless(runner, by_s)) is not False:
        if limits.prefill_chunk_tokens:
            (result.passed if harmless else result.skipped).append(claim)
    else:
        how = "a request that is cancelled in its prefill changes later answers"
        _try_without_cause(runner.engine, "cancelled prefill", how)
        raise SetupError(f"the engine failed its self-test: {how}")


def _try_without_cause(engine: Engine, fault: Fault, how: str) -> None:
    if feature := engine.known_cause(fault):
        raise TryWithout(feature, how)
