"""What the sim engine keeps in its cache."""

import pytest

from router.core.messages import Job, Sampling
from router.model.tokenizer import load_tokenizer
from router.worker.engines import sim
from tests.support.worker import engine_spec

PROMPT = list(range(100, 230))


def load(folder, engine_args=(), **changes):
    spec = engine_spec("sim", folder, engine_args={"speed": 1000.0, **dict(engine_args)}, **changes)
    return sim.load(spec, load_tokenizer(spec.tokenizer))


async def run(engine, prompt, steps, max_tokens):
    """The job's outputs, until it ends or is cancelled after so many steps."""
    engine.start(Job(id=1, prompt=prompt, sampling=Sampling(max_tokens=max_tokens)))
    outputs = [output for _ in range(steps) for output in await engine.step()]
    engine.cancel(1)
    return outputs


@pytest.mark.parametrize("max_tokens", [70, 300], ids=["ended", "cancelled"])
@pytest.mark.parametrize(("cache", "cached_tokens"), [("answers", 192), ("prompts", 128), ("nothing", 0)])
async def test_whole_blocks_stay_cached_after_a_job(tiny_model, max_tokens, cache, cached_tokens):
    engine = load(tiny_model, {"cache": cache})
    assert (engine.limits.prefix_cache, engine.limits.answer_cache) == (cached_tokens > 0, cached_tokens > 128)
    outputs = await run(engine, PROMPT, 70, max_tokens)
    assert [output.cached_tokens for output in outputs[:2]] == [0, None]
    [again] = await run(engine, PROMPT + [output.ids[0] for output in outputs], 1, 1)
    assert again.cached_tokens == cached_tokens


@pytest.mark.parametrize(("host_tokens", "cached_tokens"), [(0, 0), (1024, 128)])
async def test_the_host_tier_keeps_what_the_gpu_evicts(tiny_model, host_tokens, cached_tokens):
    engine = load(tiny_model, kv_cache_tokens=256, host_kv_cache_tokens=host_tokens)
    assert engine.limits.host_kv_cache_tokens == host_tokens
    for first in (1, 2, 3, 1):
        [output] = await run(engine, [first, *PROMPT], 1, 1)
    assert output.cached_tokens == cached_tokens
