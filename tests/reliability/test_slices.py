"""A long answer is asked for in slices, and its client cannot tell."""

import asyncio
import json
import os
import signal
import urllib.request
from contextlib import ExitStack

import pytest

from router.model.tokenizer import load_tokenizer
from tests.support.files import write_tiny_model
from tests.support.gpus import gpu_environment, host
from tests.support.router import serving, sim, wait_for
from tests.support.streams import APIS, Reader
from tests.support.trtllm import standin_model
from tests.support.worker import connect, engine_spec, worker_process


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("long-model"), max_position_embeddings=131_072)


def open_chat(router):
    """Returns once its answer has begun."""
    body = json.dumps({"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "stream": True}).encode()
    response = urllib.request.urlopen(f"{router.url}/v1/chat/completions", body, timeout=60)
    assert b"choices" in response.readline()
    return response


def test_forty_chats_with_no_limit_run_at_once(long_model):
    model = sim(long_model, 1, engine_args={"step_s": 0.02}, kv_cache_tokens=400_000, max_seq_len=131_072)
    with serving({"tiny": model}) as router, ExitStack() as chats:
        for _ in range(40):
            chats.enter_context(open_chat(router))
        wait_for(lambda: router.workers[0]["kv_used_tokens"] >= 40 * 1024, "the engine to run them all")
        assert router.workers[0]["in_flight"] == 40 and router.workers[0]["kv_used_tokens"] < 131_072


def test_answers_that_outgrow_the_kv_cache_stay_exact_through_a_crash(long_model):
    fast, spec = {"speed": 50.0}, engine_spec("sim", long_model, max_seq_len=8192)
    spec.engine_args = fast

    async def uncut():
        with worker_process(spec) as process:
            async with connect(process) as worker:
                return await worker.generate(load_tokenizer(spec.tokenizer).encode("Hi", True), max_tokens=4500)

    expected = asyncio.run(uncut()).text
    with serving({"tiny": sim(long_model, 1, engine_args=fast, kv_cache_tokens=6000)}) as router:
        readers = [Reader(router, api, max_tokens=4500) for api in APIS]
        assert [reader.text for reader in readers] == [expected] * 4
        metrics = urllib.request.urlopen(f"{router.metrics_url}/metrics").read().decode()
        assert 'router_retries_total{model="tiny"} 0' in metrics and 'router_resumes_total{model="tiny"} 0' in metrics
        pid, readers = router.workers[0]["pid"], [Reader(router, api, max_tokens=4500) for api in APIS]
        wait_for(lambda: any(len("".join(one.pieces)) > len(expected) / 3 for one in readers), "a second slice")
        os.kill(pid, signal.SIGKILL)
        assert [reader.text for reader in readers] == [expected] * 4
        answer = router.post("/v1/completions", {"model": "tiny", "prompt": "Hi", "max_tokens": 2500}).json
        assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (2500, "length")


def test_an_answer_that_cannot_be_continued_keeps_its_whole_reservation(long_model):
    model = standin_model(long_model, "1.3", replicas=1, kv_cache_tokens=40_000, max_seq_len=32_768)
    with serving({"tiny": model}, gpu_environment(host(1))) as router:
        ask = {"max_tokens": 30_000, "ignore_eos": True, "temperature": 1.0}
        for more in ({}, {"seed": 1}, {"seed": 2}):
            Reader(router, "completions", **ask, **more)
        wait_for(lambda: (router.workers[0]["in_flight"], router.status()["queued"]) == (2, 1), "one seed to wait")


def test_where_answers_may_never_pause_none_is_sliced(long_model):
    model = sim(long_model, 1, engine_args={"step_s": 0.02}, kv_cache_tokens=400_000, max_seq_len=131_072)
    with serving({"tiny": model}, latency_targets={"pause_s": 0}) as router, open_chat(router):
        assert wait_for(lambda: router.workers[0]["kv_used_tokens"], "a report") == 131_072
