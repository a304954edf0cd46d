"""OpenAI's clients in front of Triton's TensorRT-LLM models."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

import openai
import pytest

from tests.openai_api.support import WEATHER, sdk, write_tool_model
from tests.planning.models import write_engine
from tests.support.files import write_adapter
from tests.support.router import LENDING, serving, sim, wait_for
from tests.support.triton_llm import ToyModel, llm_servers
from tests.support.tritonserver import existing

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK, of /v1/completions

PROMPT, CONTEXT, LONGEST_PROMPT = "Once upon", 400, 300


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokenizer adds a start token, and it has a second end token."""
    folder = write_tool_model(tmp_path_factory.mktemp("model"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 0]}))
    return folder


@pytest.fixture(scope="module")
def toy(folder):
    return ToyModel(folder)


@contextmanager
def behind(folder, count=1, pools=None, token_s=0.001, **options):
    """`pools` has the settings of each model in the router's config."""
    with llm_servers(folder, count, token_s=token_s, **options) as servers:
        models = {name: existing(servers, **settings) for name, settings in (pools or {"llama": {}}).items()}
        with serving(models, latency_targets=LENDING) as router, sdk(router) as client:
            yield servers, router, client


@pytest.fixture(scope="module")
def pool(folder, tmp_path_factory):
    adapters = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(("legal", "sql", "borrower")):
        write_adapter(adapters / name, folder, seed)
    settings = {"adapters": {"dir": str(adapters), "gpu_slots": 1}}
    parameters = {"max_tokens_in_paged_kv_cache": 50_000, "enable_kv_cache_reuse": "true"}
    lengths = {"max_seq_len": CONTEXT, "max_input_len": LONGEST_PROMPT}
    with behind(folder, 2, {"llama": settings}, parameters=parameters, **lengths) as all_three:
        yield all_three


@pytest.fixture
def client(pool):
    return pool[2]


def complete(client, prompt=PROMPT, **asked):
    return client.completions.create(**{"model": "llama", "prompt": prompt, "temperature": 0, "max_tokens": 30} | asked)


def chat(client, content, **asked):
    messages = [{"role": "user", "content": content}]
    return client.chat.completions.create(**{"model": "llama", "messages": messages, "temperature": 0} | asked)


def joined(chunks):
    return "".join(chunk.choices[0].text for chunk in chunks)


def refusal(client, **asked):
    with pytest.raises(openai.BadRequestError) as raised:
        complete(client, **asked)
    return raised.value.message


def cancels(servers):
    return sum(server.events().count("cancelled") for server in servers)


@contextmanager
def held(servers, tokens):
    for server in servers:
        server.hold(tokens)
    try:
        yield
    finally:
        for server in servers:
            server.release()


@pytest.mark.parametrize("model", ["llama", "ensemble", "tensorrt_llm"])
def test_a_completion_is_the_models_own(client, toy, model):
    assert client.models.retrieve(model).id == model
    answer = complete(client, model=model)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (toy.text(PROMPT, 30), "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(toy.encode(PROMPT)), 30)
    assert joined(complete(client, model=model, stream=True)) == toy.text(PROMPT, 30)


def test_greedy_logprobs_are_not_normalised_to_zero(client, toy):
    expected = [logprob for _, logprob in islice(toy.tokens(toy.encode(PROMPT)), 30)]
    assert complete(client, logprobs=0).choices[0].logprobs.token_logprobs == expected


def test_samples_differ_unless_they_share_a_seed(client):
    def texts(**asked):
        return [choice.text for choice in complete(client, temperature=1, n=3, **asked).choices]

    assert len({*texts(), *texts()}) == 6
    assert texts(seed=7) == texts(seed=7) and len(set(texts(seed=7))) == 3


@pytest.mark.parametrize("script", ["Hello.", "Hello.<|endoftext|> and more"])
def test_any_end_token_ends_a_chat(client, script):
    choice = chat(client, f"Say «{script}»").choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Hello.", "stop")


def test_min_tokens_hold_off_the_end(client):
    answer = complete(client, "Say «Hello» now", extra_body={"min_tokens": 4})
    assert answer.usage.completion_tokens >= 4 and answer.choices[0].finish_reason == "stop"


def test_a_chat_without_max_tokens_runs_to_the_end_of_the_engines_context(client):
    answer = chat(client, "Go on")
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (CONTEXT, "length")


def test_a_tool_is_called(client):
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Rome"}}</tool_call>'
    choice = chat(client, f"«{call}»", tools=[WEATHER]).choices[0]
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"city": "Rome"}


def test_a_stop_string_and_a_client_that_leaves_each_cancel_on_the_server(pool):
    servers, _, client = pool
    before = cancels(servers)
    with held(servers, 5):
        choice = complete(client, "«one two three four five six» Go", stop="o th").choices[0]
        assert (choice.text, choice.finish_reason) == ("one tw", "stop")
        with complete(client, stream=True) as stream:
            next(stream)
        wait_for(lambda: cancels(servers) == before + 2, "both to be cancelled")


def test_tokens_can_be_made_text_again(pool):
    tokens = pool[1].post("/tokenize", {"model": "llama", "prompt": PROMPT, "add_special_tokens": False}).json["tokens"]
    assert pool[1].post("/detokenize", {"model": "llama", "tokens": tokens}).json == {"prompt": PROMPT}


def test_adapters_answer_by_name(client):
    texts = [complete(client, model=model).choices[0].text for model in ("llama", "legal", "sql", "legal")]
    assert len(set(texts)) == 3 and texts[1] == texts[3]


def test_what_the_server_cannot_do_is_refused_by_name(client):
    assert "min_p" in refusal(client, temperature=1, extra_body={"min_p": 0.1})
    assert "logprobs" in refusal(client, logprobs=2)
    assert "logit_bias" in refusal(client, logit_bias={5: 1})
    assert "cache_salt" in refusal(client, extra_body={"cache_salt": "mine"})
    assert "top_k" in refusal(client, temperature=1, extra_body={"top_k": 2000})
    assert f"to {LONGEST_PROMPT}" in refusal(client, prompt=[5] * (LONGEST_PROMPT + 1))
    with pytest.raises(openai.BadRequestError, match=r"response_format.*guided_decoding_backend"):
        chat(client, "Hi", response_format={"type": "json_object"})


def test_status_shows_what_the_configs_tell(pool):
    for worker in pool[1].workers:
        assert (worker["kv_cache_tokens"], worker["prefix_cache"]) == (50_000, True)
        assert worker["max_batch_size"] is None  # the config's limits the rows of one request


def test_a_paused_answer_goes_on_exactly(pool):
    servers, router, client = pool
    lenders = ("legal", "sql")  # which take the one slot of each server
    expected = [complete(client, model=model, max_tokens=80).choices[0].text for model in lenders]
    time.sleep(1)  # so that they count as adapters that return
    with held(servers, 20):
        streams = [complete(client, model=model, max_tokens=80, stream=True) for model in lenders]
        starts = [joined(islice(stream, 3)) for stream in streams]
        assert joined(complete(client, model="borrower", max_tokens=2, stream=True))
    assert [start + joined(stream) for start, stream in zip(starts, streams, strict=True)] == expected
    wait_for(router.pauses, "the pause to be counted")


def test_answers_go_on_exactly_after_a_crash(pool, toy):
    servers, router, client = pool
    expected = complete(client, max_tokens=60, logprobs=0).choices[0]
    with ThreadPoolExecutor() as threads:
        with held(servers, 9):
            wholes = [threads.submit(complete, client, f"{PROMPT} {n}", max_tokens=60) for n in range(2)]
            stream = complete(client, max_tokens=60, logprobs=0, stream=True)
            chunks = list(islice(stream, 2))
            worker = router.worker(stream.response.headers["x-router-worker"])
            next(server for server in servers if server.grpc == worker["url"]).kill()
        chunks += stream
        assert [one.result().choices[0].text for one in wholes] == [toy.text(f"{PROMPT} {n}", 60) for n in range(2)]
    assert joined(chunks) == expected.text
    assert [p for chunk in chunks for p in chunk.choices[0].logprobs.token_logprobs] == expected.logprobs.token_logprobs


def test_an_old_release_that_does_not_stream_and_whose_engine_is_on_this_host(folder, toy, tmp_path):
    parameters = {"gpt_model_path": write_engine(tmp_path, lora=["attn_q"], max_batch_size=48)}
    options = {"release": "0.9", "decoupled": False, "layout": "bls", "core": "engine", "max_seq_len": 4096}
    with behind(folder, parameters=parameters, token_s=0, **options) as ((server,), router, client):
        assert {"max_batch_size": 48, "max_seq_len": 4096, "max_rank": 16}.items() <= router.workers[0].items()
        for model in ("llama", "ensemble", "tensorrt_llm_bls"):
            assert joined(complete(client, model=model, stream=True)) == toy.text(PROMPT, 30)
        complete(client, temperature=1, seed=7, logit_bias={2: -5}, extra_body={"min_tokens": 3})
        seen = server.requests()[-1]
        assert (seen["random_seed"], seen["min_length"]) == ([7], [3])
        assert seen["embedding_bias"][:4] == [0, 0, -5, 0]
        assert complete(client, max_tokens=2100).choices[0].text == toy.text(PROMPT, 2100)
        assert [one["request_output_len"] for one in server.requests()[-2:]] == [[1024], [1076]]


@pytest.mark.parametrize("layout", ["llmapi", "text"])
def test_a_server_that_takes_only_text(folder, toy, layout, tmp_path):
    other = json.loads((write_tool_model(tmp_path) / "tokenizer.json").read_text())
    other["normalizer"] = {"type": "Replace", "pattern": {"String": "o"}, "content": "o o"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(other))
    pools = {"llama": {"tokenizer": str(folder)}, "bare": {}, "wrong": {"tokenizer": str(tmp_path)}}
    with behind(folder, pools=pools, layout=layout) as (servers, _, client):
        for model in ("bare", "wrong") if layout == "text" else ("bare",):  # the llmapi backend tells no count
            with pytest.raises(openai.APIStatusError, match="set the model's `tokenizer`"):
                complete(client, model=model)
        answer = complete(client)
        assert (answer.choices[0].text, answer.choices[0].finish_reason) == (toy.text(PROMPT, 30), "length")
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(toy.encode(PROMPT)), 30)
        assert joined(complete(client, stream=True)) == toy.text(PROMPT, 30)
        assert complete(client, "«one two three» Go", stop="o th").choices[0].text == "one tw"
        answer = chat(client, "Say «Hello.»")
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("Hello.", "stop")
        assert answer.usage.prompt_tokens == len(toy.encode(servers[0].requests()[-1]["text_input"][0]))
        assert "logprobs" in refusal(client, logprobs=0)
        assert "ignore_eos" in refusal(client, extra_body={"ignore_eos": True})
        assert "prompt" in refusal(client, prompt=[1, *toy.encode("\n", False) * 4])  # as text, these are fewer
        if layout == "llmapi":  # which streams, but cannot go on from text
            with held(servers, 5), complete(client, stream=True) as stream:
                next(stream)
                servers[0].kill()
                with pytest.raises(openai.APIError, match="cannot be continued"):
                    list(stream)


def test_another_router_as_the_server(tiny_model):
    with serving({"tiny": sim(tiny_model, 1, max_seq_len=200)}) as inner, sdk(inner) as direct:
        with serving({"front": existing([inner], tokenizer=str(tiny_model))}) as outer, sdk(outer) as client:
            asked = {"model": "tiny", "logprobs": 0, "stop": "zzz"}
            assert complete(client, **asked).choices == complete(direct, **asked).choices
            assert chat(client, "Hi", model="tiny").choices == chat(direct, "Hi", model="tiny").choices
