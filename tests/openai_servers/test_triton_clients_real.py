"""Triton's clients in front of real vLLM: scripts/install_vllm; pytest -m optin tests/openai_servers"""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.openai_servers.conftest import counts_of, servers
from tests.openai_servers.test_real import PATTERNS, total, vllm, wait_until_up
from tests.openai_servers.test_triton_clients import guide, infer_ids, refusal, streamed
from tests.support.router import http, serving, wait_for
from tests.support.triton import joined, open_stream

pytestmark = [pytest.mark.optin, pytest.mark.timeout(1800)]

PROMPT = "The three largest cities in Europe are"
CHAT = "<|im_start|>user\nSay hi.<|im_end|>\n<|im_start|>assistant\n"
# Defaults as a model's generation_config.json gives them, which must not reach a Triton client's answer.
DEFAULTS = ("--override-generation-config", '{"temperature": 1.5, "top_k": 2, "repetition_penalty": 1.8}')
GREEDY = {"model": "m", "temperature": 0, "top_k": 0, "repetition_penalty": 1, "return_token_ids": True}


@pytest.fixture(scope="module")
def pair():
    with vllm(*DEFAULTS) as survivor, vllm(*DEFAULTS) as victim:
        wait_until_up(survivor)
        wait_until_up(victim)
        yield survivor, victim


def direct(server, prompt=PROMPT, max_tokens=12, **fields):
    response = http(f"{server.url}/v1/completions", GREEDY | {"prompt": prompt, "max_tokens": max_tokens} | fields)
    assert response.status == 200, response.body
    return response.json["choices"][0]


def test_answers_equal_direct_calls(pair):
    server = pair[0]
    plain = direct(server, logprobs=0)
    ids, word = plain["token_ids"], plain["text"][5:12]
    same = [
        ({}, {}),
        ({"stop_words": [word]}, {"stop": [word], "include_stop_str_in_output": True}),
        ({"end_id": ids[4]}, {"stop_token_ids": [ids[4]]}),
        ({"temperature": 1.0, "random_seed": 3}, {"temperature": 1, "seed": 3}),
        ({"top_k": 20, "top_p": 0.75, "random_seed": 3}, {"temperature": 1, "top_k": 20, "top_p": 0.75, "seed": 3}),
        ({"repetition_penalty": 1.5, "presence_penalty": 1.0}, {"repetition_penalty": 1.5, "presence_penalty": 1}),
        ({"bad_words": [","]}, {"bad_words": [","]}),
        ({"prompt": CHAT, "max_tokens": 40}, {"prompt": CHAT, "max_tokens": 40}),
        ({"prompt": CHAT, "max_tokens": 40, "end_id": -1}, {"prompt": CHAT, "max_tokens": 40, "ignore_eos": True}),
        ({"prompt": CHAT, "max_tokens": 40, "min_tokens": 30}, {"prompt": CHAT, "max_tokens": 40, "min_tokens": 30}),
    ]
    with serving({"m": servers(server, stall_s=120)}) as router:
        for inputs, fields in same:
            inputs = {"prompt": PROMPT, "max_tokens": 12} | inputs
            assert router.text(**inputs) == streamed(router, "ensemble", **inputs) == direct(server, **fields)["text"]
        response = router.generate(PROMPT, max_tokens=12, return_log_probs=True)
        assert response.json["output_log_probs"] == pytest.approx(plain["logprobs"]["token_logprobs"], abs=1e-3)
        assert counts_of(router, response) == (len(plain["prompt_token_ids"]), 12)
        assert infer_ids(router, "tensorrt_llm", plain["prompt_token_ids"]) == ids[:8]
        assert infer_ids(router, "tensorrt_llm", plain["prompt_token_ids"], end_id=ids[4]) == ids[: ids.index(ids[4])]
        assert router.text(PROMPT, end_id=-1, **guide("regex", "(yes|no)")) in ("yes", "no")
        assert router.text(PROMPT, **guide("ebnf_grammar", 'root ::= "ok"')) == "ok"
        assert json.loads(router.text(PROMPT, **guide("json_schema", '{"enum": ["a"]}'))) == "a"
        assert "temperature" in refusal(router, "ensemble", temperature=5.0)
        with pytest.raises(Exception, match="INVALID_ARGUMENT"):
            infer_ids(router, "tensorrt_llm", [999_999])


def test_no_request_is_lost_with_a_killed_vllm(pair):
    survivor, victim = pair
    prompts = [f"{number}. " + PATTERNS[number % len(PATTERNS)] * 4 for number in range(12)]
    with ThreadPoolExecutor(len(prompts)) as threads:
        expected = list(threads.map(lambda prompt: direct(survivor, prompt, 48, ignore_eos=True)["text"], prompts))
    with serving({"m": servers(victim, survivor, stall_s=120)}) as router, open_stream(router.grpc) as stream:
        router.cli("drain", "m-1")
        for number, prompt in enumerate(prompts):
            inputs = {"stream": number % 3 > 0, "stop_words": ["never said"] if number % 2 else [""], "end_id": -1}
            stream.send(str(number), text_input=prompt, max_tokens=48, exclude_input_in_output=True, **inputs)
        wait_for(lambda: total(victim.url, "vllm:generation_tokens_total") > 4 * len(prompts), "tokens")
        router.cli("drain", "m-1", "--undo")
        os.killpg(victim.process.pid, signal.SIGKILL)
        results = stream.collect(len(prompts))
        assert None not in results, results[None]
        assert [joined(results[str(number)]) for number in range(len(prompts))] == expected
        assert total(router.metrics_url, "router_resumes_total") >= 4
