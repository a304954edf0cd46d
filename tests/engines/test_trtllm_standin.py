"""The stand-in has the library's signatures, and a plain caller falls into each of the library's traps."""

import asyncio
import dataclasses
import inspect
import json
import os
import shutil
import time
from pathlib import Path

import pytest
import yaml

from tests.support.files import ALL_MODULES, write_adapter
from tests.support.trtllm import standin_imported, write_engine

REFERENCES = os.environ.get("TRTLLM_API_REFERENCES")
PROMPT = [5, 6, 7]
LONG = list(range(100, 200))
CPP = {"sampler_type": "TRTLLMSampler"}
NO_GRAPHS = {"lora_config": {}, "cuda_graph_config": None}
ATTENTION, MLP = ALL_MODULES[:4], ALL_MODULES[4:]


@pytest.fixture
def library(request):
    """Its parameter is a version, or a version and settings."""
    param = getattr(request, "param", "1.2")
    version, settings = (param, {}) if isinstance(param, str) else param
    with standin_imported(version, poison=666, **settings) as library:
        yield library


@pytest.fixture
def open_llm(library, tiny_model, tmp_path):
    opened = []

    def open_llm(build=None, config=(), **args):
        for name, kind in (("lora_config", "LoraConfig"), ("kv_cache_config", "KvCacheConfig")):
            if name in args:
                args[name] = getattr(library.llmapi.llm_args, kind)(**args[name])
        if build is None:
            changed = json.loads((tiny_model / "config.json").read_text()) | dict(config)
            (tmp_path / "config.json").write_text(json.dumps(changed))
            opened.append(library.LLM(str(tmp_path), str(tiny_model), **args))
        else:
            from tensorrt_llm._tensorrt_engine import LLM

            opened.append(LLM(str(write_engine(tmp_path, tiny_model, **build)), str(tiny_model), **args))
        return opened[-1]

    yield open_llm
    for llm in opened:
        llm.shutdown()


@pytest.fixture
def lora(library, tiny_model, tmp_path):
    def lora(number, **adapter):
        folder = write_adapter(tmp_path / str(number), tiny_model, adapter.pop("seed", number), **adapter)
        return library.llmapi.LoRARequest(str(number), number, str(folder))

    return lora


def submit(llm, prompt=PROMPT, lora=None, salt=None, **params):
    from tensorrt_llm import SamplingParams

    return llm.generate_async(prompt, SamplingParams(**params), lora, streaming=True, cache_salt=salt)


def tokens(llm, **request):
    return submit(llm, **request).result().outputs[0].token_ids


async def is_silent(result):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(result), 0.1)
    return True


def reference(name, method="__init__"):
    files = [yaml.safe_load(path.read_text()) for path in Path(REFERENCES).glob(f"*/{name}.yaml")]
    found = [file["methods"].get(method, {}).get("parameters", {}) for file in files]
    defaults = {key: value["default"] for parameters in found for key, value in parameters.items()}
    return {
        key: {"None": None, "inspect._empty": inspect.Parameter.empty}.get(str(d), d) for key, d in defaults.items()
    }


def signature(function):
    return {name: p.default for name, p in inspect.signature(function).parameters.items() if name != "self"}


@pytest.mark.optin
@pytest.mark.skipif(not REFERENCES, reason="set TRTLLM_API_REFERENCES to TensorRT-LLM's tests/unittest/api_stability")
def test_signatures_are_the_librarys(library):
    api = library.llmapi
    # The references are a little older than 1.2.1, which adds what is named here.
    assert signature(api.SamplingParams) == reference("sampling_params") | {"prompt_ignore_length": None}
    assert signature(api.GuidedDecodingParams) == reference("guided_decoding_params")
    newer = {"trace_headers": None, "_postproc_params": None}
    assert signature(api.LLM.generate_async) == reference("llm", "generate_async") | newer
    assert signature(api.LLM.get_stats) == reference("llm", "get_stats")
    assert signature(api.RequestOutput.result) == reference("request_output", "result")
    assert {field.name for field in dataclasses.fields(api.CompletionOutput)} == set(reference("completion_output"))
    ours, theirs = signature(api.LLM) | api.llm_args.TORCH_ARGS, reference("llm")
    assert set(ours) == {*theirs, "env_overrides", "otlp_traces_endpoint", "pp_partition", "_mpi_session"}
    assert all(theirs[name] == default for name, default in ours.items() if default is not None)


def test_unknown_keywords_are_refused(library, open_llm):
    with pytest.raises(ValueError, match="invalid argument: use_custom_all_reduce"):
        open_llm(use_custom_all_reduce=False)
    with pytest.raises(ValueError, match="invalid argument: allreduce_strategy"):
        open_llm({}, allreduce_strategy="NCCL")
    with pytest.raises(TypeError):
        library.SamplingParams(beam_width=2)


@pytest.mark.parametrize(
    ("library", "args", "ignored"), [("1.2", {}, True), ("1.2", CPP, False), ("1.3", {}, False)], indirect=["library"]
)
def test_default_sampler_of_1_2_ignores_bad_words_penalties_and_seeds(open_llm, args, ignored):
    llm = open_llm(**args)
    plain = tokens(llm)
    for setting in ({"bad_token_ids": plain[:1]}, {"repetition_penalty": 9.0}, {"frequency_penalty": 9.0}):
        assert (tokens(llm, **setting) == plain) == ignored
    assert (tokens(llm, top_p=1.0, seed=1) != tokens(llm, top_p=1.0, seed=1)) == ignored


def test_default_sampler_of_1_2_counts_the_prompt_and_omits_sampled_tokens(open_llm):
    llm = open_llm()
    assert len(tokens(llm, end_id=tokens(llm)[0], min_tokens=3)) == 1
    output = submit(llm, temperature=2.0, logprobs=1).result().outputs[0]
    assert any(token not in entry for token, entry in zip(output.token_ids, output.logprobs, strict=True))


def test_cpp_sampler_is_greedy_without_top_p_and_has_one_default_seed(open_llm):
    llm = open_llm(**CPP)
    assert tokens(llm, temperature=2.0) == tokens(llm) != tokens(llm, top_p=1.0)
    assert tokens(llm, top_p=1.0) == tokens(llm, top_p=1.0)


def test_end_id_breaks_words_and_its_absence_brings_the_models_own(library, open_llm):
    llm = open_llm()
    with pytest.raises(library.llmapi.RequestError, match="not processed by tokenizer"):
        tokens(llm, end_id=2, bad=["word"])
    assert tokens(llm, embedding_bias=[0, 0, 100] + 49149 * [0]) == [2]


def test_adapters_are_ignored_without_lora_and_known_by_id_alone(library, open_llm, lora):
    llm = open_llm(enable_lora=True)
    assert tokens(llm, lora=lora(1)) == tokens(llm)
    llm = open_llm(lora_config={})
    first, second = lora(1), lora(2)
    second.lora_int_id = 1
    assert tokens(llm, lora=first) == tokens(llm, lora=second) != tokens(llm)
    shutil.rmtree(first.lora_path)
    with pytest.raises(ValueError, match="does not exist"):
        library.llmapi.LoRARequest("1", 1, first.lora_path)


@pytest.mark.parametrize(
    ("library", "dropped"),
    [("1.2", True), ("1.3", False), (("1.3", {"graphs_drop_adapters": 1}), True)],
    indirect=["library"],
)
def test_cuda_graphs_decode_without_the_adapter_on_1_2(open_llm, lora, dropped):
    right, got = (tokens(open_llm(**args), lora=lora(1)) for args in (NO_GRAPHS, {"lora_config": {}}))
    assert got[0] == right[0] and (got != right) == dropped


def test_only_weights_on_target_modules_have_an_effect(open_llm, lora):
    llm = open_llm(**NO_GRAPHS)
    adapters = [None, *(lora(n, modules=modules) for n, modules in enumerate([ATTENTION, MLP, ALL_MODULES]))]
    assert len({tuple(tokens(llm, lora=adapter)) for adapter in adapters}) == 4
    assert tokens(llm, lora=lora(3, strength=0)) == tokens(llm)
    llm = open_llm(lora_config={"lora_target_modules": ["attn_q"]})
    assert tokens(llm, lora=adapters[2]) == tokens(llm) != tokens(llm, lora=adapters[1])


@pytest.mark.parametrize(
    ("library", "kind", "applied"),
    [("1.3", "mistral", [True, False]), ("1.2", "qwen3_moe", [False, False]), ("1.3", "qwen3", [True, True])],
    indirect=["library"],
)
def test_some_architectures_skip_an_adapter_s_weights(open_llm, lora, kind, applied):
    llm = open_llm(config={"model_type": kind}, **NO_GRAPHS)
    assert [
        tokens(llm, lora=lora(n, modules=each)) != tokens(llm) for n, each in enumerate([ATTENTION, MLP])
    ] == applied


@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_qwen_fails_with_any_adapter_on_1_2(library, open_llm, lora, kind):
    with pytest.raises(library.llmapi.RequestError, match="layer_idx is required for lora"):
        tokens(open_llm(config={"model_type": kind}, **NO_GRAPHS), lora=lora(1))


@pytest.mark.parametrize(
    ("kind", "bad", "good", "words"),
    [
        ("gemma3", {"guided_decoding_backend": "xgrammar"}, {}, "no attribute 'vocab_size_padded'"),
        ("qwen3_next", {}, {"kv_cache_config": {"enable_block_reuse": False}}, "requires block reuse to be disabled"),
    ],
)
def test_vision_and_hybrid_models_start_only_without_a_feature_on_1_2(open_llm, kind, bad, good, words):
    with pytest.raises((AttributeError, AssertionError), match=words):
        open_llm(config={"model_type": kind}, **bad)
    assert tokens(open_llm(config={"model_type": kind}, **good))


@pytest.mark.parametrize(("rank", "fit"), [(16, 2), (8, 5), (4, 5)])
async def test_the_gpu_pool_holds_adapters_by_their_own_rank_and_the_rest_wait(open_llm, lora, rank, fit):
    llm = open_llm(lora_config={"max_lora_rank": 16, "max_loras": 2, "max_cpu_loras": 8}, cuda_graph_config=None)
    *first, last = [submit(llm, lora=lora(n, rank=rank, modules=ALL_MODULES), max_tokens=2000) for n in range(fit + 1)]
    for result in first:
        await anext(result)
    assert await is_silent(last)
    first[0].abort()
    await anext(last)


# An adapter here has 4 x (96 + 72) values in each of two layers. On the host, both modules are as large as the first.
@pytest.mark.parametrize(
    ("library", "words"),
    [(("1.2", {"spare_gpu_bytes": 3 * 1344 * 4}), "CUDA"), (("1.3", {"spare_host_bytes": 3 * 1536 * 4}), "CPU")],
    indirect=["library"],
)
def test_a_copy_of_each_adapter_is_kept_for_ever(open_llm, lora, words):
    llm = open_llm(lora_config={"max_loras": 1, "max_cpu_loras": 1})
    for number in (0, 1, 2, 0):
        tokens(llm, lora=lora(number), max_tokens=1)
    with pytest.raises(MemoryError, match=words):
        tokens(llm, lora=lora(3))


@pytest.mark.parametrize("library", [("1.2", {"first_use_s": 7.0})], indirect=True)
def test_only_an_adapter_s_first_use_is_slow(open_llm, lora, monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    llm = open_llm(lora_config={})
    for number in (1, 2, 1):
        tokens(llm, lora=lora(number))
    assert pauses.count(7.0) == 2


@pytest.mark.parametrize("library", ["1.3"], indirect=True)
@pytest.mark.parametrize(
    "words", ["Cache is full", "loRA slot size", "Invalid low_rank", "illegal memory", "beam width", "Regex parsing"]
)
async def test_one_request_fails_the_others_and_ends_the_loop(library, open_llm, lora, words):
    api = library.llmapi
    slots = {"max_lora_rank": 16, "max_loras": 1, "max_cpu_loras": 1, "lora_target_modules": ["attn_q", "attn_v"]}
    llm = open_llm(lora_config=slots, guided_decoding_backend="xgrammar")
    culprits = {
        "Cache is full": [{"lora": lora(n, rank=16)} for n in (2, 3)],
        "loRA slot size": [{"lora": lora(4)}],
        "Invalid low_rank": [{"lora": lora(5, rank=17)}],
        "illegal memory": [{"prompt": [666]}],
        "beam width": [{"use_beam_search": True, "n": 2}],
        "Regex parsing": [{"guided_decoding": api.GuidedDecodingParams(regex="(a")}],
    }
    with llm._executor._changed:  # so that they all arrive in one iteration
        bystander = submit(llm, lora=lora(1), max_tokens=2000)
        for culprit in culprits[words]:
            submit(llm, **culprit)
    with pytest.raises(api.RequestError, match=words):
        await bystander
    assert await is_silent(submit(llm))


def test_blocks_are_reused_under_the_same_adapter_and_salt(open_llm, lora):
    llm = open_llm(**NO_GRAPHS)
    requests = [{}, {"lora": lora(1)}, {"salt": "a"}]
    first, again = ([submit(llm, LONG, **each).result() for each in requests] for _ in range(2))
    assert [result.cached_tokens for result in first + again] == [0, 0, 0, 99, 99, 99]
    assert [result.outputs for result in first] == [result.outputs for result in again]


def test_a_built_engine_tells_of_reuse_only_in_its_metrics(open_llm):
    llm = open_llm({})
    tokens(llm, prompt=LONG)
    result = submit(llm, LONG, return_perf_metrics=True).result()
    assert (result.cached_tokens, result.outputs[0].request_perf_metrics.kv_cache_metrics.num_reused_blocks) == (0, 4)


@pytest.mark.parametrize(
    ("library", "args", "reused"),
    [
        ("1.2", {}, 139),
        ("1.3", {}, 100),
        ("1.3", {"kv_cache_config": {"use_kv_cache_manager_v2": False}}, 139),
        ("1.2", {"attn_backend": "FLASHINFER"}, 0),
        ("1.3", {"config": {"model_type": "qwen3_next"}}, 0),
    ],
    indirect=["library"],
)
async def test_what_an_abort_leaves_for_reuse(open_llm, args, reused):
    llm = open_llm(**args)
    aborted = submit(llm, LONG, max_tokens=1900)
    while len(aborted.outputs[0].token_ids) < 41:
        await anext(aborted)
    aborted.abort()
    made = (await aborted).outputs[0].token_ids
    resumed = await submit(llm, LONG + made[:40], max_tokens=1)
    assert (resumed.cached_tokens, resumed.outputs[0].token_ids) == (reused, made[40:41])


@pytest.mark.parametrize(("host_bytes", "reused"), [(None, 0), (2**20, 99)])
def test_the_host_tier_keeps_what_the_gpu_evicts(open_llm, host_bytes, reused):
    token_bytes = 2 * 2 * 3 * 8 * 4  # keys and values, layers, heads, their size, float32
    llm = open_llm(kv_cache_config={"max_gpu_total_bytes": 160 * token_bytes, "host_cache_size": host_bytes})
    assert [submit(llm, prompt).result().cached_tokens for prompt in (LONG, LONG[::-1], LONG)] == [0, 0, reused]


@pytest.mark.parametrize(
    ("library", "poisoned"),
    [("1.2.0", True), ("1.2.1", False), ("1.3.0rc10", True), ("1.3.0rc11", False)],
    indirect=["library"],
)
def test_an_abort_in_a_chunked_prefill_stores_what_was_never_computed(open_llm, poisoned):
    prompt = list(range(700, 2700))
    llm = open_llm(enable_chunked_prefill=True, max_num_tokens=1, enable_iter_perf_stats=True)
    aborted = submit(llm, prompt)
    assert llm.get_stats(60)
    aborted.abort()
    aborted.result()
    llm.args.max_num_tokens = 8192
    assert (tokens(llm, prompt=prompt) != tokens(llm, prompt=prompt, salt="fresh")) == poisoned


@pytest.mark.parametrize("library", ["1.3.0rc26"], indirect=True)
def test_late_candidates_of_1_3_have_no_sampler_type(open_llm):
    with pytest.raises(ValueError, match="invalid argument: sampler_type"):
        open_llm(**CPP)


def test_speculation_needs_an_object_on_1_2(library, open_llm):
    settings = {"decoding_type": "NGram", "max_draft_len": 3}
    with pytest.raises(ValueError, match="decoding_type"):
        open_llm(speculative_config=settings)
    assert tokens(open_llm(speculative_config=library.llmapi.llm_args.DecodingBaseConfig.from_dict(settings)))


@pytest.mark.parametrize(
    ("version", "opt_out", "reported"), [("1.2", "0", False), ("1.3", "0", True), ("1.3", "1", False)]
)
def test_1_3_reports_usage(tiny_model, tmp_path, monkeypatch, version, opt_out, reported):
    monkeypatch.setenv("TRTLLM_NO_USAGE_STATS", opt_out)
    for other in ("DO_NOT_TRACK", "TELEMETRY_DISABLED"):
        monkeypatch.delenv(other, raising=False)
    with standin_imported(version, record=tmp_path) as library:
        library.LLM(str(tiny_model)).shutdown()
    assert (tmp_path / "usage").exists() == reported


async def test_an_aborted_request_that_was_waiting_never_answers(open_llm):
    llm = open_llm(max_batch_size=1)
    running, waiting = submit(llm, max_tokens=2000), submit(llm)
    await anext(running)
    waiting.abort()
    running.abort()
    assert (await running).outputs[0].finish_reason == "cancelled"
    assert await is_silent(waiting)


async def test_a_built_engine_cannot_mix_beam_widths(library, open_llm):
    llm = open_llm({"max_beam_width": 2})
    plain = submit(llm, max_tokens=2000)
    submit(llm, use_beam_search=True, n=2)
    with pytest.raises(library.llmapi.RequestError, match="same beam width"):
        await plain


def test_long_prompts_and_statistics_need_asking_for(library, open_llm):
    for llm in (open_llm(max_seq_len=20000), open_llm({"max_seq_len": 20000, "max_num_tokens": 20000})):
        with pytest.raises(library.llmapi.RequestError, match="max_num_tokens"):
            tokens(llm, prompt=9000 * [5])
    tokens(llm := open_llm())
    assert llm.get_stats(0) == []
