"""Triton's clients in front of OpenAI servers: a mock of each kind, real llama.cpp, and a second router."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient

from tests.openai_servers.conftest import counts_of, servers, text_of
from tests.support import llama_cpp
from tests.support.completion_server import CONTEXT_TOKENS, END_ID, START_ID, CompletionServer, continuation, tokenizer
from tests.support.files import smol_folder, write_adapter
from tests.support.router import http, serving, sim, wait_for
from tests.support.triton import joined, open_stream, tensors, texts

KINDS = ("vllm", "sglang", "trtllm-serve")
PROMPT = "Machine learning is"
SCHEMA = {"type": "object"}


def encode(text):
    return tokenizer(smol_folder()).encode(text).ids


def decode(ids):
    return tokenizer(smol_folder()).decode(ids)


IDS = [21_000, 300, 400]


def expected(count=8, **settings):
    return decode(continuation(encode(PROMPT), count, **settings))


def guide(kind, source=""):
    return {"guided_decoding_guide_type": kind, "guided_decoding_guide": source}


def streamed(router, model, **inputs):
    response = router.generate(model=model, route="generate_stream", stream=True, **inputs)
    assert response.status == 200 and "error" not in response.events[-1], response.body
    return "".join(event["text_output"] for event in response.events)


def infer_ids(router, model, prompt=IDS, **inputs):
    inputs = {"input_ids": prompt, "request_output_len": 8, "exclude_input_in_output": True} | inputs
    with grpcclient.InferenceServerClient(router.grpc) as client:
        return client.infer(model, tensors(**inputs)).as_numpy("output_ids")[0, 0].tolist()


def refusal(router, model, **inputs):
    response = router.generate(model=model, **inputs)
    assert response.status == 400, response.body
    return response.json["error"]


@pytest.fixture(scope="module")
def _site(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("triton-clients")
    write_adapter(folder / "adapters/poet", tiny_model, 1)
    (other := folder / "other-tokenizer").mkdir()
    settings = json.loads((tiny_model / "tokenizer.json").read_text())
    settings["model"]["merges"] = settings["model"]["merges"][:100]
    (other / "tokenizer.json").write_text(json.dumps(settings))
    gguf, lora = llama_cpp.write_model(folder / "tiny.gguf"), llama_cpp.write_adapter(folder / "sql.gguf", 1)
    with ExitStack() as stack:
        start = stack.enter_context
        mocks = {kind: start(CompletionServer(kind, tiny_model, ["legal"])) for kind in ("vllm", "sglang")}
        mocks["trtllm-serve"] = start(CompletionServer("trtllm-serve", tiny_model, name=str(tiny_model)))
        mocks["trtllm-1.3"] = start(CompletionServer("trtllm-serve 1.3.0", tiny_model))
        mocks["spare"] = start(CompletionServer("vllm", tiny_model))
        defaults = ("--repeat-penalty", 2, "--top-k", 2, "--no-cache-prompt")
        llama = start(llama_cpp.LlamaServer(folder, "-m", gguf, "--lora", lora, "-c", 1024, *defaults))
        inner = start(serving({"inner": sim(tiny_model, 1, adapters={"dir": str(folder / "adapters")})}, wait=False))
        models = {kind: servers(mocks[kind]) for kind in (*KINDS, "trtllm-1.3")} | {
            "llama": servers(llama),
            "router": servers(inner),
        }
        models["given"] = servers(mocks["spare"], tokenizer=str(tiny_model))
        models["wrong"] = servers(mocks["spare"], tokenizer=str(other))
        models["wrong-by-count"] = servers(mocks["trtllm-serve"], tokenizer=str(other))
        models["nameless"] = servers(mocks["spare"], server="trtllm-serve")
        alone = start(serving({"m": servers(mocks["vllm"], mocks["spare"])}, wait=False))
        router = start(serving(models, env={"HF_HUB_OFFLINE": "1"}))
        yield SimpleNamespace(router=router, alone=alone, inner=inner, llama=llama, mocks=mocks)


@pytest.fixture
def site(_site):
    """`router` has a model for each kind of server, and `alone` has one model, on two vLLMs."""
    for mock in _site.mocks.values():
        mock.set(reset=True)
    for router in (_site.router, _site.alone):
        router.wait_ready()
    yield _site
    for router in (_site.router, _site.alone):
        router.wait_idle()
        assert "Traceback" not in router.log


@pytest.mark.parametrize("model", [*KINDS, "given"])
def test_the_answer_is_greedy_whatever_the_servers_defaults(site, model):
    response = site.router.generate(model=model, bad_words="", stop_words="")
    assert response.json["text_output"] == PROMPT + expected()
    assert counts_of(site.router, response) == (3, 8)
    assert streamed(site.router, model) == expected()


SETTINGS = [  # inputs, what is then in force, and the kinds that refuse it
    ({"temperature": 0.5}, {"temperature": 0.5}, ()),
    ({"top_k": 5, "top_p": 0.5}, {"temperature": 1, "top_k": 5, "top_p": 0.5}, ()),
    ({"min_p": 0.25}, {"temperature": 1, "min_p": 0.25}, ("trtllm-serve",)),
    ({"random_seed": 7, "top_k": 5}, {"temperature": 1, "top_k": 5, "seed": 7}, ("sglang", "trtllm-serve")),
    ({"random_seed": 7}, {}, ()),
    ({"repetition_penalty": 1.5}, {"repetition_penalty": 1.5}, ("trtllm-serve",)),
    ({"presence_penalty": 0.5}, {"presence_penalty": 0.5}, ("trtllm-serve",)),
    ({"frequency_penalty": 0.5}, {"frequency_penalty": 0.5}, ("trtllm-serve",)),
    ({"embedding_bias_words": [" the"], "embedding_bias_weights": [2]}, {"logit_bias": {"260": 2.0}}, ()),
    ({"bad_words": ["the"]}, {"logit_bias": {"1195": -100.0, "260": -100.0}}, ()),
    ({"bad_words": ["several tokens long"]}, {}, KINDS),
    (guide("json"), {"guide": "json"}, ("trtllm-serve",)),
    (guide("json_schema", json.dumps(SCHEMA)), {"guide": SCHEMA}, ("trtllm-serve",)),
    (guide("json_schema", "{"), {}, KINDS),
    (guide("regex", "a+"), {"guide": "a+"}, ("trtllm-serve",)),
    (guide("ebnf_grammar", 'root ::= "a"'), {"guide": 'root ::= "a"'}, ("trtllm-serve",)),
    ({"min_tokens": 2}, {}, ("trtllm-serve",)),
    ({"beam_width": 2}, {}, KINDS),
]


@pytest.mark.parametrize("kind", KINDS)
def test_each_setting_takes_effect_or_is_refused_by_name(site, kind):
    for inputs, settings, refusers in SETTINGS:
        if kind in refusers:
            assert f"'{next(iter(inputs))}'" in refusal(site.router, kind, **inputs)
        else:
            assert site.router.text(model=kind, **inputs) == expected(**settings), inputs


def test_a_newer_trtllm_serve_tokenises_and_takes_penalties(site):
    with_start = decode(continuation([START_ID, *encode(PROMPT)], 8, repetition_penalty=1.5))
    assert site.router.text(model="trtllm-1.3", repetition_penalty=1.5) == with_start
    assert site.router.text(model="trtllm-1.3", add_special_tokens=False) == expected()
    assert site.router.text(model="trtllm-1.3", presence_penalty=1.0)
    assert site.mocks["trtllm-1.3"].state["seen"][-1]["body"]["prompt_ignore_length"] == 4


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens_per_event", [1, 3])
def test_a_stop_word_ends_the_answer_and_stays_in_it(site, kind, tokens_per_event):
    site.mocks[kind].set(tokens_per_event=tokens_per_event, after=6, then="wait")
    word = expected(5)[len(expected(3)) - 1 : -1]  # it begins and ends within tokens
    inputs = {"stop_words": ["w1", "w2", "w3", "w4", word], "return_num_output_tokens": True}
    response = site.router.generate(model=kind, exclude_input_in_output=True, **inputs)
    assert response.json["text_output"] == streamed(site.router, kind, **inputs) == expected(5)[:-1]
    assert response.json["num_output_tokens"] == counts_of(site.router, response)[1] == {1: 5, 3: 6}[tokens_per_event]
    wait_for(lambda: not site.mocks[kind].state["running"], "the server to stop")


@pytest.mark.parametrize("kind", KINDS)
def test_where_an_answer_ends(site, kind):
    site.mocks[kind].set(stops_at=7)
    ids = continuation(encode(PROMPT), 8, ends_at=7)
    assert site.router.text(model=kind) == site.router.text(model=kind, end_id=END_ID) == decode(ids[:4])
    assert site.router.text(model=kind, end_id=ids[2]) == decode(ids[:2])
    assert site.router.text(model=kind, end_id=-1) == decode(ids)
    if kind != "trtllm-serve":
        assert site.router.text(model=kind, min_tokens=6, stop_words=[decode(ids[:1])]) == expected()


def test_a_guide_ends_its_answer_even_with_no_end_token(site):
    """With `ignore_eos`, vLLM writes freely once the grammar is complete."""
    site.mocks["vllm"].set(stops_at=7)
    assert site.router.text(model="vllm", end_id=-1, **guide("regex", "a+")) == expected(4, guide="a+")


@pytest.mark.parametrize("kind", KINDS)
def test_token_ids_in_and_out(site, kind):
    site.mocks[kind].set(stops_at=7, tokens_per_event=2)
    ids = continuation(IDS, 8, ends_at=7)
    assert infer_ids(site.router, kind) == ids
    assert infer_ids(site.router, kind, end_id=END_ID) == ids[:4]
    assert infer_ids(site.router, kind, end_id=ids[6]) == ids[:6]
    assert infer_ids(site.router, kind, stop_words_list=np.array([[ids[1:3], [2, -1]]], "int32")) == ids[:3]


@pytest.mark.parametrize("kind", KINDS)
def test_token_ids_are_streamed_as_they_are_made(site, kind):
    site.mocks[kind].set(after=1, then="wait")
    with open_stream(site.router.grpc) as stream:
        stream.send("1", kind, input_ids=IDS, request_output_len=8, streaming=True)
        assert stream.next().as_numpy("output_ids").ravel().tolist() == continuation(IDS, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_log_probabilities(site, kind):
    logprobs = site.router.generate(model=kind, return_log_probs=True).json["output_log_probs"]
    assert logprobs == pytest.approx([-token / 1024 for token in continuation(encode(PROMPT), 8)])


def test_what_an_older_server_leaves_out_is_refused_by_name(site):
    site.mocks["sglang"].set(without=["return_token_ids", "logprobs"], tokens_per_event=3)
    with pytest.raises(Exception, match="'input_ids'"):
        infer_ids(site.router, "sglang")
    assert "'return_log_probs'" in refusal(site.router, "sglang", return_log_probs=True)
    answer = site.router.generate(model="sglang", return_num_output_tokens=True).json
    assert (answer["text_output"], answer["num_output_tokens"]) == (PROMPT + expected(), 8)


@pytest.mark.parametrize("kind", KINDS)
def test_a_servers_refusal_reaches_the_client_in_its_words(site, kind):
    assert "temperature must be in [0, 2]" in refusal(site.router, kind, temperature=3)


def test_an_answer_that_cannot_fit_is_refused(site):
    assert "'max_tokens'" in refusal(site.router, "vllm", max_tokens=CONTEXT_TOKENS)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_an_adapter_of_the_servers_own(site, kind):
    assert site.router.text(model=kind, lora_name="legal") == expected(adapter="legal")
    assert site.router.generate(model=kind, lora_name="missing").status == 404


@pytest.mark.parametrize("model", ["wrong", "wrong-by-count", "nameless"])
def test_a_tokenizer_that_is_not_the_servers_is_never_used(site, model):
    response = site.router.generate(model=model)
    assert response.status != 200 and "`tokenizer`" in response.json["error"]
    assert site.router.post("/v1/completions", {"model": model, "prompt": PROMPT}).status == 200


@pytest.mark.parametrize("stream", [True, False])
def test_a_cut_answer_goes_on_from_its_token_ids(site, stream):
    mocks = [site.mocks["vllm"], site.mocks["spare"]]
    word = expected(5)[len(expected(3)) - 1 :]  # the cut falls within it
    for mock in mocks:
        mock.set(after=4, then="wait")
    with ThreadPoolExecutor(1) as threads:
        inputs = {"stop_words": [word], "exclude_input_in_output": True, "return_num_output_tokens": True}
        answer = threads.submit(site.alone.generate, route="generate_stream", stream=stream, **inputs)
        (first,) = wait_for(lambda: [mock for mock in mocks if mock.state["running"]], "the answer to begin")
        (second,) = set(mocks) - {first}
        first.set(then="cut")
        events = answer.result().events
    assert "".join(event["text_output"] for event in events) == expected(5)
    assert events[-1]["num_output_tokens"] == 5
    assert second.state["seen"][-1]["body"]["prompt"] == encode(PROMPT) + continuation(encode(PROMPT), 4)


def test_a_cut_stream_without_token_ids_ends_with_an_error(site):
    site.mocks["trtllm-serve"].set(after=4)
    *events, last = site.router.generate(model="trtllm-serve", route="generate_stream", stream=True).events
    assert "".join(event["text_output"] for event in events) == expected(4) and "error" in last


def test_a_prompt_is_tokenised_by_another_server_if_one_fails(site):
    for failing, worker in (("vllm", "m-1"), ("spare", "m-0")):
        site.mocks[failing].set(status=503)
        assert {site.alone.text(headers={"x-router-worker": worker}) for _ in range(8)} == {expected()}
        site.mocks[failing].set(status=200)


def test_tritonclient_finds_the_three_usual_models(site):
    with grpcclient.InferenceServerClient(site.alone.grpc) as client:
        listed = {model.name for model in client.get_model_repository_index().models if model.state == "READY"}
        assert {"m", "ensemble", "tensorrt_llm_bls", "tensorrt_llm", "legal"} <= listed
        for name, prompt in {
            "ensemble": "text_input",
            "tensorrt_llm_bls": "text_input",
            "tensorrt_llm": "input_ids",
        }.items():
            assert (
                client.is_model_ready(name) and client.get_model_config(name).config.model_transaction_policy.decoupled
            )
            assert prompt in [tensor.name for tensor in client.get_model_metadata(name).inputs]

        def successes():
            return client.get_inference_statistics("ensemble").model_stats[0].inference_stats.success.count

        before = successes()
        assert texts(client.infer("tensorrt_llm_bls", tensors(text_input=PROMPT, max_tokens=8))) == [
            PROMPT + expected()
        ]
        assert successes() == before + 1
    assert infer_ids(site.alone, "tensorrt_llm") == continuation(IDS, 8)
    with httpclient.InferenceServerClient(site.alone.url.removeprefix("http://")) as client:
        result = client.infer("legal", tensors(httpclient, text_input=PROMPT, max_tokens=8))
        assert texts(result) == [PROMPT + expected(adapter="legal")]


def test_one_grpc_stream_carries_many_requests_and_can_stop_one(site):
    with open_stream(site.alone.grpc) as stream:
        for number in range(1, 9):
            stream.send(str(number), text_input=PROMPT, max_tokens=number, stream=True)
        assert {int(key): joined(results) for key, results in stream.collect(8).items()} == {
            number: expected(number) for number in range(1, 9)
        }
        mocks = [site.mocks["vllm"], site.mocks["spare"]]
        for mock in mocks:
            mock.set(after=1, then="wait")
        stream.send("long", text_input=PROMPT, max_tokens=100, stream=True)
        assert texts(stream.next()) == [expected(1)]
        stream.send("long", "tensorrt_llm", stop=True)
        assert set(stream.collect(2)) == {"long"}
        wait_for(lambda: not any(mock.state["running"] for mock in mocks), "the server to stop")


def test_a_second_router_answers_as_it_does_directly(site):
    word = site.inner.text(max_tokens=3)[-4:]
    sampled = {"top_k": 5, "random_seed": 2**64 - 1, "return_log_probs": True}
    assert site.router.text(model="router", stop_words=[word]) == site.inner.text(stop_words=[word])
    for inputs in ({}, {"lora_name": "poet"}, {"end_id": -1}, sampled):
        inputs |= {"return_num_input_tokens": True, "return_num_output_tokens": True}
        ours, theirs = site.router.generate(model="router", **inputs), site.inner.generate(**inputs)
        assert ours.json | {"model_name": "ensemble"} == theirs.json
    ids = infer_ids(site.inner, "tensorrt_llm")
    assert infer_ids(site.router, "router") == ids
    assert infer_ids(site.router, "router", end_id=ids[3]) == infer_ids(site.inner, "tensorrt_llm", end_id=ids[3])


def llama_directly(site, scale=0, **fields):
    greedy = {"prompt": "once upon a time", "max_tokens": 12, "temperature": 0, "repeat_penalty": 1}
    return http(f"{site.llama.url}/v1/completions", greedy | {"lora": [{"id": 0, "scale": scale}]} | fields)


def test_llama_cpp_answers_as_it_does_directly(site):
    def text(**inputs):
        return site.router.text("once upon a time", "llama", max_tokens=12, **inputs)

    direct = llama_directly(site)
    plain, usage = text_of(direct), direct.json["usage"]
    assert text(end_id=2, pad_id=2) == streamed(site.router, "llama", prompt="once upon a time", max_tokens=12) == plain
    response = site.router.generate("once upon a time", "llama", max_tokens=12)
    assert counts_of(site.router, response) == (usage["prompt_tokens"], usage["completion_tokens"])
    assert text(stop_words=[plain[3:6]]) == plain[: plain.index(plain[3:6]) + 3]
    assert text(lora_name="sql") == text_of(llama_directly(site, scale=1)) != plain
    assert text(repetition_penalty=3.0) == text_of(llama_directly(site, repeat_penalty=3)) != plain
    assert text(**guide("ebnf_grammar", 'root ::= "你好"')) == "你好"
    assert json.loads(text(**guide("json_schema", '{"const": [1]}'))) == [1]
    unfiltered = {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 5, "grammar": "root ::= [a-z]{12}"}
    sampled = text(temperature=2.0, seed=5, **guide("ebnf_grammar", unfiltered["grammar"]))
    assert sampled == text_of(llama_directly(site, **unfiltered))


def test_llama_cpp_ends_at_its_end_token_unless_told_to_run_on(site):
    inputs = {"embedding_bias_words": ["</s>"], "embedding_bias_weights": [100], "return_num_output_tokens": True}
    assert site.router.text("once", "llama", **inputs) == ""
    assert site.router.generate("once", "llama", end_id=-1, **inputs).json["num_output_tokens"] == 8


def test_llama_cpp_takes_the_default_minimum_spelt_out(site):
    assert site.router.text("once", "llama", min_length=1) == site.router.text("once", "llama")


def test_what_llama_cpp_cannot_do_is_refused_by_name(site):
    for inputs in ({"min_tokens": 2}, {"end_id": 260}, {"return_log_probs": True}, guide("regex", "a+")):
        assert f"'{next(iter(inputs))}'" in refusal(site.router, "llama", **inputs)
    with pytest.raises(Exception, match="'input_ids'"):
        infer_ids(site.router, "llama", [1, 260])
