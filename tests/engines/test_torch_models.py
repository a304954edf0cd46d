"""The engine in this process: other architectures, and what cannot be seen from outside a worker."""

import gc

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from router.core.errors import SetupError
from router.core.messages import Failure, Job, Sampling, Weights
from router.model.tokenizer import TokenizerSource
from router.worker.engines.torch import attention, engine, load
from router.worker.engines.torch.model import Model
from tests.support.files import write_adapter
from tests.support.reference import reference_tokens
from tests.support.worker import engine_spec

SIZES = {"vocab_size": 200, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA_LIKE = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 128}
PROMPTS = [list(range(5, 45)), [9, 8, 7], [100]]


def write_model(folder, kind, **settings):
    torch.manual_seed(0)
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(kind, initializer_range=0.3, **SIZES | ids | settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def load_engine(folder, **changes):
    return load(engine_spec("torch", folder, tokenizer=TokenizerSource(""), **changes), None)


async def run(engine, prompts, max_tokens=12, adapter=None):
    """Each prompt's tokens, or its Failure."""
    answers, left = [[] for _ in prompts], len(prompts)
    for number, prompt in enumerate(prompts):
        engine.start(Job(id=number, prompt=prompt, sampling=Sampling(max_tokens=max_tokens), adapter=adapter))
    while left:
        for output in await engine.step():
            failed = isinstance(output, Failure)
            answers[output.id] = output if failed else answers[output.id] + output.ids
            left -= failed or output.finished
    return answers


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt_neox", {"intermediate_size": 48}),
        ("mistral", LLAMA_LIKE | {"sliding_window": 16}),
        ("mixtral", LLAMA_LIKE),
        ("phi3", LLAMA_LIKE),
        ("qwen2", LLAMA_LIKE | {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}),
        ("qwen3", LLAMA_LIKE),
        ("gemma2", LLAMA_LIKE | {"sliding_window": 16, "attn_logit_softcapping": 0.5, "tie_word_embeddings": False}),
        ("gemma3_text", LLAMA_LIKE | {"sliding_window": 16, "tie_word_embeddings": False}),
    ],
)
async def test_other_architectures_give_their_own_answers(tmp_path, monkeypatch, kind, settings):
    monkeypatch.setitem(engine.PREFILL_TOKENS, "cpu", 17)
    monkeypatch.setattr(attention, "_MOST_PAIRS", 200)
    folder = write_model(tmp_path, kind, **settings)
    assert await run(load_engine(folder), PROMPTS) == [reference_tokens(folder, prompt, 12) for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bloom", {}),
        ("gpt_oss", LLAMA_LIKE | {"num_local_experts": 4}),
        ("lfm2", LLAMA_LIKE | {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_a_model_that_would_answer_wrongly_is_refused(tmp_path, kind, settings):
    with pytest.raises(SetupError, match="cannot batch"):
        load_engine(write_model(tmp_path, kind, **settings))


def test_longrope_is_served_only_as_far_as_its_frequencies_hold(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    write_model(tmp_path, "phi3", **LLAMA_LIKE, rope_parameters=rope, original_max_position_embeddings=64)
    assert load_engine(tmp_path).limits.max_seq_len == 64


def test_a_checkpoint_that_lacks_a_weight_is_refused(tmp_path):
    path = write_model(tmp_path, "llama", **LLAMA_LIKE) / "model.safetensors"
    save_file({name: value.clone() for name, value in load_file(path).items() if name != "model.norm.weight"}, path)
    with pytest.raises(SetupError, match=r"lacks 1 .* model\.norm\.weight"):
        load_engine(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pipeline_parallel": 2}, "no pipelines"),
        ({"tensor_parallel": 2}, "3 key-value heads"),
        ({"tensor_parallel": 3}, "MPI world of 1"),
        ({"engine_args": {"colour": "red"}}, "colour.*engine_args"),
    ],
)
def test_wrong_settings_name_their_cause(tiny_model, changes, cause):
    with pytest.raises(SetupError, match=cause):
        load_engine(tiny_model, **changes)


async def test_running_out_of_memory_shrinks_steps_and_fails_only_what_cannot_fit(tiny_model, monkeypatch):
    loaded, forward = load_engine(tiny_model), Model.forward

    def cramped(model, pieces):
        logits = forward(model, pieces)
        if sum(len(piece.cells) for piece in pieces) > 30:
            raise torch.OutOfMemoryError
        return logits

    monkeypatch.setattr(Model, "forward", cramped)
    failure, *answers = await run(loaded, PROMPTS)
    assert "out of GPU memory" in failure.message
    assert answers == [reference_tokens(tiny_model, prompt, 12) for prompt in PROMPTS[1:]]


async def test_cycling_adapters_leaves_nothing_behind(tiny_model, tmp_path):
    loaded, folder = load_engine(tiny_model), str(write_adapter(tmp_path, tiny_model, 1))

    async def objects_after(ids):
        for number in ids:
            await run(loaded, [[5]], 1, Weights(number, folder))
        gc.collect()
        return len(gc.get_objects())

    before = await objects_after(range(10))
    assert await objects_after(range(10, 210)) - before < 200
