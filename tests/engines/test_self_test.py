"""The self-test passes sound engines, and catches each fault that would otherwise change answers in silence."""

import pytest

from router.core.messages import PROBE_IDS
from router.plan import Slots
from router.worker.engines import torch as torch_engine
from router.worker.engines import trtllm
from router.worker.engines.base import TryWithout
from router.worker.self_test import self_test
from router.worker.self_test.probes import write_probes
from tests.support.files import smol_folder, write_tiny_model
from tests.support.trtllm import FLAVOURS, standin_imported, standin_spec
from tests.support.worker import engine_spec

CHUNKED = {"max_seq_len": 2048, "engine_args": {"max_num_tokens": 256}}


@pytest.fixture
def on_standin(tmp_path):
    async def run(flavour="1.2", model_type="llama", standin=(), **changes):
        folder = write_tiny_model(tmp_path / "model", model_type=model_type)
        spec = standin_spec(flavour, folder, tmp_path, **changes)
        with standin_imported(flavour, **dict(standin)):
            engine = trtllm.load(spec, None)
            try:
                await self_test(engine, spec, tmp_path)
            finally:
                engine._llm.shutdown()
        return engine.limits

    return run


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("flavour", FLAVOURS)
async def test_a_sound_library_passes_though_batches_round_differently(on_standin, flavour, beams):
    limits = await on_standin(flavour, standin={"rounding": 0.02}, max_beam_width=beams)
    assert [check.split()[1] for check in limits.self_test.passed] == ["attention", "MLP"]
    assert not limits.self_test.switched_off and not limits.refused_parts


@pytest.mark.parametrize("graphs", [{}, {"max_batch_size": 8}, {"batch_sizes": [1]}])
async def test_graphs_that_drop_adapters_are_switched_off(on_standin, graphs):
    changes = {"standin": {"graphs_drop_adapters": 1}, "engine_args": {"cuda_graph_config": graphs}}
    with pytest.raises(TryWithout, match="without CUDA graphs") as caught:
        await on_standin("1.3", **changes)
    limits = await on_standin("1.3", switched_off=caught.value.switched_off, **changes)
    assert list(limits.self_test.switched_off) == ["CUDA graphs"]
    assert len(limits.self_test.passed) == 2 and not limits.refused_parts


async def test_on_1_2_no_setting_brings_graphs_back_beside_adapters(on_standin):
    result = (await on_standin(engine_args={"cuda_graph_config": {"batch_sizes": [2]}})).self_test
    assert len(result.passed) == 2 and not result.switched_off


@pytest.mark.parametrize(("model_type", "parts"), [("mistral", ["MLP"]), ("qwen3_moe", ["attention", "MLP"])])
async def test_weights_that_are_ignored_are_refused(on_standin, model_type, parts):
    refused = (await on_standin(model_type=model_type)).refused_parts
    assert refused == {part: f"adapters' {part} weights have no effect on the answer" for part in parts}


async def test_adapters_that_stop_the_engine_are_all_switched_off_at_once(on_standin, monkeypatch):
    monkeypatch.setattr(trtllm.engine, "REVIVAL_S", 0.1)
    with pytest.raises(TryWithout, match="layer_idx is required") as caught:
        await on_standin(model_type="qwen2")
    assert list(caught.value.switched_off) == ["adapters"]


@pytest.mark.parametrize(
    ("model_type", "feature", "has_guides", "has_cache"),
    [("gemma3", "guided decoding", False, True), ("qwen3_next", "prefix cache", True, False)],
)
async def test_a_default_that_keeps_a_model_from_loading_is_switched_off(
    on_standin, model_type, feature, has_guides, has_cache
):
    with pytest.raises(TryWithout) as caught:
        await on_standin(model_type=model_type)
    limits = await on_standin(model_type=model_type, switched_off=caught.value.switched_off)
    assert list(limits.self_test.switched_off) == [feature]
    assert ("guide" not in limits.refused, limits.prefix_cache) == (has_guides, has_cache)


async def test_a_sampler_that_the_library_lacks_is_not_sent_again(on_standin):
    with pytest.raises(TryWithout) as caught:
        await on_standin("1.3.0rc25", standin={"has_sampler_type": 0})
    limits = await on_standin("1.3.0rc25", standin={"has_sampler_type": 0}, switched_off=caught.value.switched_off)
    assert "seed" in limits.refused


@pytest.mark.parametrize(
    ("flavour", "args", "reuse"),
    [
        ("1.2", {}, (True, True)),
        ("1.2-engine", {}, (True, True)),
        ("1.3", {}, (True, False)),
        ("1.2", {"attn_backend": "FLASHINFER"}, (False, False)),
    ],
)
async def test_what_a_cancel_leaves_cached_is_measured(on_standin, flavour, args, reuse):
    limits = await on_standin(flavour, engine_args=args, slots=None)
    assert (limits.prefix_cache, limits.answer_cache) == reuse


async def test_an_adapters_first_use_is_measured(on_standin):
    assert (await on_standin(standin={"first_use_s": 1.0})).adapter_load_s > 1.0  # two probes


async def test_a_cancelled_prefill_that_poisons_the_cache_switches_it_off(on_standin, monkeypatch):
    monkeypatch.setattr("router.worker.self_test.BUDGET_S", 1000)
    slow = {"step_s": 0.2}  # so that the cancel is in time
    limits = await on_standin(standin=slow, slots=None, **CHUNKED)
    assert "cancelled in its prefill" in limits.self_test.passed[0]
    with pytest.raises(TryWithout, match="changes later answers") as caught:
        await on_standin(standin=slow | {"abort_poisons_cache": 1}, slots=None, **CHUNKED)
    assert list(caught.value.switched_off) == ["prefix cache"]


@pytest.fixture(scope="module")
def smol_spec():
    return engine_spec("torch", smol_folder(weights=True), max_batch_size=32)


def skip_in_decoding(pieces):
    for piece in pieces:
        piece.adapter = piece.adapter if len(piece.tokens) > 1 else None


def skip_beside_the_base_model(pieces):
    if not all(piece.adapter for piece in pieces):
        for piece in pieces:
            piece.adapter = None


def apply_to_every_row(pieces):
    for piece in pieces:
        piece.adapter = pieces[-1].adapter


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (skip_in_decoding, "left out after the first token"),
        (skip_beside_the_base_model, "other tokens when batched"),
        (apply_to_every_row, "change the base model's answers"),
    ],
)
async def test_a_real_model_on_an_engine_that_picks_wrong_rows_refuses_adapters(smol_spec, tmp_path, fault, words):
    engine = torch_engine.load(smol_spec, None)
    forward = engine._model.forward
    engine._model.forward = lambda pieces: (fault(pieces), forward(pieces))[1]
    await self_test(engine, smol_spec, tmp_path)
    assert {part: words in how for part, how in engine.limits.refused_parts.items()} == {"attention": True, "MLP": True}


async def test_a_real_model_on_an_engine_that_skips_mlp_weights_refuses_only_those(smol_spec, tmp_path):
    engine = torch_engine.load(smol_spec, None)
    lora = engine._model.lora
    add = lora.add
    lora.add = lambda name, updates: add(name, {path: each for path, each in updates.items() if ".mlp." not in path})
    await self_test(engine, smol_spec, tmp_path)
    assert engine.limits.refused_parts == {"MLP": "adapters' MLP weights have no effect on the answer"}
    assert ["attention" in check for check in engine.limits.self_test.passed] == [True]


def test_probes_have_every_layer_of_the_text_model_but_stay_small_and_keep_to_the_modules_allowed(tiny_model, tmp_path):
    from safetensors.numpy import load_file

    spec = engine_spec("trtllm", tiny_model, slots=Slots(gpu=1, host=1, rank=4, max_rank=4, modules=["o_proj", "w2"]))
    linears = {f"model.layers.{n}.self_attn.{name}": (8, 8) for n in range(3) for name in ("o_proj", "q_proj")}
    linears |= {"vision_tower.layers.1.self_attn.o_proj": (8, 8)}
    linears |= {f"model.layers.{n}.moe.experts.{k}.w2": (3 << 20, 8) for n in range(2) for k in range(2)}
    probes = write_probes(spec, linears, tmp_path)
    names = {
        part: sorted(load_file(f"{probe.folder}/adapter_model.safetensors"))[::2] for part, probe in probes.items()
    }
    assert names == {
        "attention": [f"base_model.model.model.layers.{n}.self_attn.o_proj.lora_A.weight" for n in range(2)],
        "expert": [
            f"base_model.model.model.layers.{n}.moe.experts.{k}.w2.lora_A.weight" for n, k in ("00", "10", "11")
        ],
    }
    assert all(probe.rank == 4 and probe.id in PROBE_IDS for probe in probes.values())
