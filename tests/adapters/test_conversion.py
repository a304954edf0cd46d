import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from router.core.errors import Code
from tests.adapters.conftest import assert_same_maths, deltas, inline, refusal
from tests.support.files import ALL_MODULES, module_path, write_adapter


async def test_a_folder_and_its_inline_tensors_do_the_same_maths(start, root, model):
    write_adapter(root / "a", model, 0, modules=ALL_MODULES, use_rslora=True)
    catalogue = await start()
    weights, config = await catalogue.triton_tensors(await catalogue.by_name("a"))
    assert (weights.dtype, weights.shape, config.dtype, config.shape) == ("f2", (14, 576), "i4", (14, 3))
    assert_same_maths(root / "a", (await catalogue.put_inline("", 1, weights, config)).weights.folder)


@pytest.mark.parametrize(("module", "number"), list(zip(ALL_MODULES, [1, 2, 3, 4, 5, 7, 6], strict=True)))
async def test_rows_are_laid_out_as_triton_reads_them(start, root, model, module, number):
    tensors = load_file(write_adapter(root / "a", model, 0, modules=[module]) / "adapter_model.safetensors")
    a, b = (tensors[f"base_model.model.{module_path(1, module)}.lora_{side}.weight"] for side in "AB")
    catalogue = await start(None)
    weights, config = await catalogue.triton_tensors(await catalogue.by_name("a"))
    assert config.tolist() == [[number, 0, 4], [number, 1, 4]]
    assert weights[1].tolist() == [*a.ravel(), *(2 * b).ravel()]


async def test_a_fused_row_is_split_and_ranks_are_padded(start):
    rng = np.random.default_rng(0)
    a, b, small_a, small_b = (rng.normal(size=shape).astype("f4") for shape in [(3, 48), (96, 3), (1, 96), (48, 1)])
    weights = np.zeros((2, 3 * 144), "f4")
    weights[0], weights[1, :144] = [*a.ravel(), *b.ravel()], [*small_a.ravel(), *small_b.ravel()]
    adapter = await (await start()).put_inline("", 1, weights, np.array([[0, 0, 3, 0], [6, 1, 1, 0]]))
    found = deltas(adapter.weights.folder)
    assert len(found) == 4
    fused = np.concatenate([found[module_path(0, module)] for module in ("q_proj", "k_proj", "v_proj")])
    np.testing.assert_allclose(fused, b.astype("f8") @ a)
    np.testing.assert_allclose(found[module_path(1, "down_proj")], small_b.astype("f8") @ small_a)


@pytest.mark.parametrize("spec", ["tiny", None])
@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, "f4"])
async def test_inline_tensors_come_back_as_sent_after_a_restart(start, spec, dtype):
    sent = inline(0, dtype)
    first = await (await start(spec)).put_inline("", 2**64 - 1, *sent)
    catalogue = await start(spec)
    assert await catalogue.by_task_id("", 2**64 - 1) == first
    assert first.is_peft == (spec is not None)
    for ours, theirs in zip(await catalogue.triton_tensors(first), sent, strict=True):
        assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())


async def test_tritons_prefetch_layout(start, root):
    (root / "7").mkdir()
    for name, values in zip(("weights", "config"), inline(0), strict=True):
        np.save(root / f"7/model.lora_{name}.npy", values[None])
    catalogue = await start()
    assert (await catalogue.by_task_id("", 7)).weights == (await catalogue.put_inline("", 8, *inline(0))).weights
    text = await refusal(catalogue.by_task_id("", 9), Code.NOT_FOUND)
    assert text == "LoRA task 9 not found in cache. Please send LoRA weights with request"
