"""Popular models, with their published configs' values and weights' sizes."""

import json

import pytest

from router.model.shape import read_shape
from router.sizing import kv_cache
from tests.planning.models import plan, refusal, write_checkpoint, write_tokenizer, write_weights
from tests.support.gpus import GIB

H100, H200 = 79.2, 139.8
SIZES = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"


def config(kind, *sizes, positions=131072, **more):
    given = {"model_type": kind, "max_position_embeddings": positions, "torch_dtype": "bfloat16"}
    return given | dict(zip(SIZES.split(), sizes, strict=False)) | more


GEMMA_TEXT = config("gemma3_text", 62, 5376, 21504, 32, 16, positions=None, head_dim=128, sliding_window=1024)
FP8_CACHE = {"quantization_config": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
MODELS = {  # the config, and GB of weights by type
    "llama-8b": (config("llama", 32, 4096, 14336, 32, 8, 128256), {"BF16": 16.06}),
    "llama-70b-fp8": (config("llama", 80, 8192, 28672, 64, 8, 128256, **FP8_CACHE), {"F8_E4M3": 68.45, "BF16": 4.21}),
    "qwen3-235b": (
        config("qwen3_moe", 94, 4096, 12288, 64, 4, 151936, positions=40960, head_dim=128, num_experts=128),
        {"BF16": 470.2},
    ),
    "gpt-oss-120b": (
        config("gpt_oss", 36, 2880, 2880, 64, 8, 201088, head_dim=64, sliding_window=128, torch_dtype=None),
        {"U8": 60.9, "BF16": 4.33},
    ),
    "deepseek-r1": (
        config("deepseek_v3", 61, 7168, 18432, 128, 128, 129280, positions=163840, kv_lora_rank=512),
        {"F8_E4M3": 680.57, "BF16": 7.84, "F32": 0.17},
    ),
    "gemma-3-27b": ({"model_type": "gemma3", "torch_dtype": "bfloat16", "text_config": GEMMA_TEXT}, {"BF16": 54.86}),
    "qwen3-next": (
        config("qwen3_next", 48, 2048, 5120, 16, 2, 151936, positions=262144, head_dim=256, full_attention_interval=4),
        {"BF16": 162.65},
    ),
}
DATA_PARALLEL = {"enable_attention_dp": True, "moe_expert_parallel_size": 8}


@pytest.fixture
def model(tmp_path):
    def write(name):
        settings, sizes = MODELS[name]
        write_tokenizer(tmp_path)
        (tmp_path / "config.json").write_text(json.dumps(settings).replace('"max_position_embeddings": null, ', ""))
        for stored, gb in sizes.items():
            write_weights(tmp_path / f"{stored}.safetensors", int(gb * 1e9) // 4 * 4, stored)
        return str(tmp_path)

    return write


# A rank's weights and a token's bytes are worked out from the published sizes and TensorRT-LLM's formulas.
@pytest.mark.parametrize(
    ("name", "ranks", "gib", "args", "weights_gib", "token_bytes", "length"),
    [
        ("llama-8b", 1, H100, {}, 14.96, 131_072, 131_072),
        ("llama-70b-fp8", 1, H100, {}, 67.67, 163_840, 131_072),
        ("llama-70b-fp8", 2, H100, {}, 33.84, 81_920, 131_072),
        ("llama-70b-fp8", 4, H100, {}, 16.92, 40_960, 131_072),
        ("llama-70b-fp8", 8, H100, {}, 8.46, 20_480, 131_072),
        ("qwen3-235b", 8, H100, {}, 54.74, 48_128, 40_960),
        ("gpt-oss-120b", 1, H100, {}, 60.75, 73_728, 131_072),
        ("deepseek-r1", 8, H200, {}, 80.16, 70_272, 163_840),
        ("deepseek-r1", 8, H200, DATA_PARALLEL, 95.6, 70_272, 163_840),  # each rank has all 19 GB beside the experts
        ("gemma-3-27b", 1, H100, {}, 51.09, 507_904, 131_072),
        ("qwen3-next", 4, H100, {}, 37.87, 12_288, 262_144),
    ],
)
def test_the_cache_is_within_a_tenth_of_upstreams(
    gpus, model, name, ranks, gib, args, weights_gib, token_bytes, length
):
    gpus(ranks, gib)
    worker = plan(model(name), tensor_parallel=ranks, engine_args=args).workers[0]
    spec, runtime_gib = worker.spec, worker.memory.runtime_bytes / GIB
    assert 2.5 < runtime_gib < 6  # TensorRT-LLM has no formula for this: it measures
    assert kv_cache.token_bytes(spec) == token_bytes
    assert spec.kv_cache_tokens == pytest.approx(0.9 * (gib - weights_gib - runtime_gib) * GIB / token_bytes, rel=0.1)
    assert (spec.kv_cache_fraction, spec.max_seq_len) == (0.9, length)


def test_what_a_config_leaves_out_comes_from_its_class_or_its_weights(model):
    shape = plan(model("gemma-3-27b")).spec.shape
    assert (shape.vocab, shape.windows[:7], len(shape.windows)) == (262_208, [1024] * 5 + [0, 1024], 62)
    assert plan(model("gpt-oss-120b"), tensor_parallel=2).spec.shape.dtype == "bfloat16"


def test_a_config_that_nothing_completes_is_refused(tmp_path):
    assert "gives no vocab_size" in refusal(write_checkpoint(tmp_path, model_type="unheard_of", vocab_size=None))


def test_recurrent_layers_take_memory_for_each_place_in_the_batch(model):
    folder = model("qwen3-next")
    small, large = (plan(folder, tensor_parallel=4, max_batch_size=n).workers[0].memory for n in (1, 257))
    logits = 256 * 2 * 4 * 151936
    assert (large.runtime_bytes - small.runtime_bytes - logits) / 256 * 4 == pytest.approx(38 * 2**20, rel=0.01)


def test_only_the_attention_layers_of_nemotron_h_have_a_cache(tmp_path):
    sizes = {"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4}
    write_checkpoint(tmp_path, num_hidden_layers=6, hybrid_override_pattern="M-M*-M", **sizes)
    shape = read_shape(tmp_path)
    assert (shape.windows, shape.state_values) == ([0], 3 * (1_048_576 + 3 * 10_240))


def test_sliding_layers_keep_only_their_window_from_1_3_or_when_told(model, libraries):
    folder = model("gemma-3-27b")
    new = plan(folder, env={"PYTHONPATH": libraries["1.3.0"]}).spec
    told = plan(folder, engine_args={"kv_cache_config": {"max_attention_window": [1024] * 5 + [131072]}}).spec
    for spec in (new, told):  # 10 layers keep a whole request, and 52 keep 1,024 tokens of it, at 8 KiB each
        assert kv_cache.size_bytes(spec, 131072) == 10 * GIB + 416 * 2**20
        assert spec.kv_cache_tokens == pytest.approx(261_000, rel=0.05)


@pytest.mark.parametrize(
    ("files", "dtype", "kib"),
    [
        ({"hf_quant_config.json": {"quantization": {"kv_cache_quant_algo": "FP8"}}}, "auto", 64),
        ({"hf_quant_config.json": {"quantization": {"kv_cache_quant_algo": "NVFP4"}}}, "auto", 36),
        ({"hf_quant_config.json": {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None}}}, "auto", 128),
        ({"config.json": {"quantization_config": {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}}}, "auto", 64),
        ({}, "fp8", 64),
        ({}, "nvfp4", 36),
    ],
)
def test_a_quantised_cache_is_asked_for_by_the_checkpoint_or_the_user(tmp_path, files, dtype, kib):
    folder = write_checkpoint(tmp_path, **files.get("config.json", {}))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(files.get("hf_quant_config.json", {})))
    worker = plan(folder, engine_args={"kv_cache_config": {"dtype": dtype}}).workers[0]
    assert worker.memory.kv_cache_bytes == worker.spec.kv_cache_tokens * kib * 1024


def test_with_attention_data_parallelism_a_rank_has_all_heads_and_all_of_a_dense_model(llama):
    worker = plan(llama, tensor_parallel=3, engine_args={"enable_attention_dp": True}).workers[0]
    assert (kv_cache.token_bytes(worker.spec), worker.memory.weights_bytes // GIB) == (131_072, 15)
