import json
import os

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.adapters.conftest import assert_same_maths, inline, refusal, spec_of
from tests.support.files import ALL_MODULES, write_adapter, write_tiny_model

Q = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


def edit(folder, changes):
    tensors = load_file(folder / "adapter_model.safetensors") | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"rank": 16}, "Invalid low_rank (16). low_rank must be smaller than mMaxLowRank (8)"),
        ({"r": 2}, "does not fit r = 2"),
        ({"r": 0}, "at least 1"),
        ({"r": "4"}, "$.r"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"peft_type": "IA3"}, "only LORA"),
        ({"use_dora": True}, "use_dora"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"alora_invocation_tokens": [0]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa_niter_4"}, "alters the base weights"),
        ({"an_option_of_the_future": True}, "an_option_of_the_future"),
        ({"target_modules": ["q_proj"]}, "target_modules leave out"),
        ({"modules": ["up_proj"]}, "lora module up_proj not enabled for this model"),
    ],
)
async def test_bad_options(start, root, model, options, text):
    write_adapter(root / "a", model, 0, **options)
    catalogue = await start(spec_of(model, modules=["q_proj", "v_proj"]))
    assert text in await refusal(catalogue.by_name("a"))
    assert text in catalogue.describe()[0].error


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({A: np.full((4, 48), np.nan, "f4")}, "NaN"),
        ({B: np.full((48, 4), np.inf, ml_dtypes.bfloat16)}, "NaN"),
        ({B: np.full((48, 4), 4e4, "f4")}, "too large for float16"),
        ({A: np.ones((4, 48), "i1")}, "is I8"),
        ({A: np.ones((4, 64), "f4")}, "maps 64 to 48"),
        ({B: None}, "no lora_B"),
        ({f"{Q}.lora_magnitude_vector": np.ones(48, "f4")}, "lora_magnitude_vector"),
        ({"base_model.model.lm_head.weight": np.ones((2, 2), "f4")}, "lm_head"),
        ({A.replace(".0.", ".2."): np.ones((4, 48), "f4"), B.replace(".0.", ".2."): np.ones((48, 4), "f4")}, "no lin"),
    ],
)
async def test_bad_tensors(start, root, model, changes, text):
    edit(write_adapter(root / "a", model, 0), changes)
    assert text in await refusal((await start(spec_of(model, dtype="float16"))).by_name("a"))


async def test_bad_files(start, root, model):
    os.truncate(write_adapter(root / "cut", model, 0) / "adapter_model.safetensors", 3000)
    (write_adapter(root / "bin", model, 0) / "adapter_model.safetensors").rename(root / "bin/adapter_model.bin")
    (write_adapter(root / "pipe", model, 0) / "adapter_config.json").unlink()
    os.mkfifo(root / "pipe/adapter_config.json")
    for name in ("empty", "pickle", "blank"):
        (root / name).mkdir()
    np.save(root / "pickle/model.lora_weights.npy", np.array([{}]))
    (root / "blank/model.lora_weights.npy").touch()
    for name in ("pickle", "blank"):
        np.save(root / name / "model.lora_config.npy", inline(0)[1])
    catalogue = await start()
    texts = {"cut": "truncated", "bin": "safe_serialization", "pipe": "regular file", "empty": "No such file"}
    for name, text in (texts | {"pickle": "not a plain array", "blank": "truncated"}).items():
        assert text in await refusal(catalogue.by_name(name))


@pytest.mark.parametrize(
    ("config", "weights", "text"),
    [
        ([[1, 0, 2]], np.ones((1, 192), "i4"), "Expected lora weights to be the same data type as base model"),
        ([[1, 0, 2]], np.ones((1, 191), "f2"), "lora_weights has too few values for attn_q"),
        ([[1, 0, 2]], np.ones((1, 193), "f2"), "another model"),
        ([[1, 0, 2]], np.full((1, 192), np.nan, "f2"), "NaN"),
        ([[1, 0, 2]], np.ones((2, 192), "f2"), "1 rows"),
        ([[1, 0]], np.ones((1, 192), "f2"), "3 or 4"),
        ([[1, 0, 9]], np.ones((1, 864), "f2"), "Invalid low_rank (9)"),
        ([[1, 0, 2, 1]], np.ones((1, 192), "f2"), "DoRA"),
        ([[1, 2, 2]], np.ones((1, 192), "f2"), "no attn_q in layer 2"),
        ([[-1, 0, 2]], np.ones((1, 192), "f2"), "negative"),
        ([[13, 0, 2]], np.ones((1, 192), "f2"), "lora module 13 not enabled for this model"),
        ([[1, 0, 2], [0, 0, 2]], np.zeros((2, 288), "f2"), "twice"),
    ],
)
async def test_bad_inline_tensors_leave_the_old_ones(start, config, weights, text):
    catalogue = await start()
    old = await catalogue.put_inline("", 7, *inline(0))
    assert text in await refusal(catalogue.put_inline("", 7, weights, np.array(config, np.int32)))
    assert await catalogue.by_task_id("", 7) == old


async def test_harmless_options_and_a_byte_order_mark(start, root, model):
    options = {"enable_lora": None, "merge_weights": False, "rank_pattern": {"q_proj": 4}, "later": None}
    config = write_adapter(root / "a", model, 0, **options) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    write_adapter(root / "b", model, 0)
    catalogue = await start()
    assert (await catalogue.by_name("a")).weights == (await catalogue.by_name("b")).weights


async def test_the_checkpoint_says_which_modules_exist(start, root, model, tmp_path):
    fused = write_tiny_model(tmp_path / "fused")
    save_file({"model.layers.0.self_attn.qkv_proj.weight": np.ones((96, 48), "f4")}, fused / "model.safetensors")
    write_adapter(root / "a", model, 0)
    catalogue = await start(spec_of(fused))
    assert "no linear module" in await refusal(catalogue.by_name("a"))
    adapter = await catalogue.put_inline("", 1, np.ones((1, 144), "f2"), np.array([[0, 0, 1]]))
    assert all("qkv_proj" in name for name in load_file(f"{adapter.weights.folder}/adapter_model.safetensors"))
    (fused / "model.safetensors").unlink()
    assert await (await start(spec_of(fused))).by_name("a")


async def test_without_a_base_model_the_settings_still_apply(start, root, model):
    write_adapter(root / "high", model, 0, rank=8)
    write_adapter(root / "mlp", model, 0, modules=["up_proj"])
    catalogue = await start(None, max_rank=4, modules=["q_proj", "v_proj"])
    assert "low_rank" in await refusal(catalogue.by_name("high"))
    assert "not enabled" in await refusal(catalogue.by_name("mlp"))


async def test_adapters_off(start, model):
    catalogue = await start(spec_of(model, slots=None))
    assert "adapters are off" in await refusal(catalogue.put_inline("", 1, *inline(0)))


async def test_real_peft_saves_what_we_take_and_reads_what_we_write(start, root, model):
    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    def logits(folder):
        loaded = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), folder)
        return loaded(torch.tensor([[5, 6, 7]])).logits

    config = peft.LoraConfig(r=3, use_rslora=True, target_modules=list(ALL_MODULES), init_lora_weights=False)
    torch.manual_seed(0)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(root / "a")
    catalogue = await start()
    adapter = await catalogue.by_name("a")
    sent = await catalogue.put_inline("", 1, *await catalogue.triton_tensors(adapter))
    assert_same_maths(root / "a", adapter.weights.folder)
    wanted = logits(root / "a")
    torch.testing.assert_close(logits(adapter.weights.folder), wanted)
    torch.testing.assert_close(logits(sent.weights.folder), wanted, atol=0.05, rtol=0)  # rounded to float16
