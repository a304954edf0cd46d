"""The stand-in has the library's signatures, and a plain caller falls into each of the library's traps."""

import asyncio
import dataclasses
import inspect
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support.files import write_adapter
from tests.support.trtllm import standin_imported, write_engine

REFERENCES = Path(__file__).parents[3] / "shared/facts/api-stability"
PROMPT = [5, 6, 7]
CPP = {"sampler_type": "TRTLLMSampler"}


@pytest.fixture
def library(request):
    with standin_imported(getattr(request, "param", "1.2"), poison=666, lifetime=3) as library:
        yield library


@pytest.fixture
def open_llm(library, tiny_model, tmp_path):
    opened = []

    def open_llm(build=None, **args):
        if build is None:
            opened.append(library.LLM(str(tiny_model), **args))
        else:
            from tensorrt_llm._tensorrt_engine import LLM

            opened.append(LLM(str(write_engine(tmp_path, tiny_model, **build)), str(tiny_model), **args))
        return opened[-1]

    yield open_llm
    for llm in opened:
        llm.shutdown()


@pytest.fixture
def lora(library, tiny_model, tmp_path):
    return lambda n: library.llmapi.LoRARequest(str(n), n, str(write_adapter(tmp_path / str(n), tiny_model, n)))


def submit(llm, prompt=PROMPT, lora=None, **params):
    from tensorrt_llm import SamplingParams

    return llm.generate_async(prompt, SamplingParams(**params), lora, streaming=True)


def tokens(llm, **request):
    return submit(llm, **request).result().outputs[0].token_ids


async def is_silent(result):
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(anext(result), 0.1)
    return True


def reference(name, method="__init__"):
    files = [yaml.safe_load(path.read_text()) for path in REFERENCES.glob(f"*/{name}.yaml")]
    found = [file["methods"].get(method, {}).get("parameters", {}) for file in files]
    defaults = {key: value["default"] for parameters in found for key, value in parameters.items()}
    return {
        key: {"None": None, "inspect._empty": inspect.Parameter.empty}.get(str(d), d) for key, d in defaults.items()
    }


def signature(function):
    return {name: p.default for name, p in inspect.signature(function).parameters.items() if name != "self"}


@pytest.mark.skipif(not REFERENCES.exists(), reason="needs a copy of TensorRT-LLM's API stability references")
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
    llm = open_llm(lora_config=library.llmapi.llm_args.LoraConfig())
    first, second = lora(1), lora(2)
    second.lora_int_id = 1
    assert tokens(llm, lora=first) == tokens(llm, lora=second) != tokens(llm)
    shutil.rmtree(first.lora_path)
    with pytest.raises(ValueError, match="does not exist"):
        library.llmapi.LoRARequest("1", 1, first.lora_path)


def test_adapters_leak_on_1_2(library, open_llm, lora):
    llm = open_llm(lora_config=library.llmapi.llm_args.LoraConfig())
    for n in range(3):
        tokens(llm, lora=lora(n), max_tokens=1)
    with pytest.raises(MemoryError):
        tokens(llm, lora=lora(3))


@pytest.mark.parametrize("cause", ["host cache", "forward pass", "beam width", "guide"])
async def test_one_request_fails_the_others_and_ends_the_loop(library, open_llm, lora, cause):
    api = library.llmapi
    llm = open_llm(
        lora_config=api.llm_args.LoraConfig(max_loras=1, max_cpu_loras=1), guided_decoding_backend="xgrammar"
    )
    culprits = {
        "host cache": {"lora": lora(2)},
        "forward pass": {"prompt": [666]},
        "beam width": {"use_beam_search": True, "n": 2},
        "guide": {"guided_decoding": api.GuidedDecodingParams(regex="(a")},
    }
    bystander = submit(llm, lora=lora(1), max_tokens=2000)
    submit(llm, **culprits[cause])
    with pytest.raises(api.RequestError):
        await bystander
    assert await is_silent(submit(llm))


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
