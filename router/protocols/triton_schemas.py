"""The inputs and outputs of Triton's TensorRT-LLM models, under every name that a release has given them."""

from typing import NamedTuple

from tritonclient.grpc import model_config_pb2
from tritonclient.grpc import service_pb2 as pb

from router.core.request import MOST_SEQUENCES

VERSION = "1"
PLATFORM = "trtllm-router"  # not "ensemble", for which perf_analyzer would ask for the steps

TEXT, IDS, LLMAPI = "text", "ids", "llmapi"  # `ensemble` and `tensorrt_llm_bls`; and the two forms of `tensorrt_llm`

ONE, LIST, TABLE = (1,), (-1,), (-1, -1)


class Input(NamedTuple):
    field: str | None  # what it means to us; None if we cannot honour it
    datatype: str
    dims: tuple[int, ...]  # without the batch


def _named(field: str | None, datatype: str, *names: str, dims: tuple[int, ...] = ONE) -> dict[str, Input]:
    return dict.fromkeys(names, Input(field, datatype, dims))


def _same(datatype: str, *names: str, dims: tuple[int, ...] = ONE) -> dict[str, Input]:
    return {name: Input(name, datatype, dims) for name in names}


_SHARED = {
    **_named("min_tokens", "INT32", "min_tokens", "min_length"),
    **_named("seed", "UINT64", "seed", "random_seed"),
    **_named("n", "INT32", "num_return_sequences"),
    **_named("end_ids", "INT32", "end_id"),
    **_named("logprobs", "BOOL", "return_log_probs"),
    **_named("guide", "BYTES", "guided_decoding_guide_type"),
    **_same("BYTES", "guided_decoding_guide", "lora_name"),
    **_same("INT32", "beam_width", "pad_id"),
    **_same("FP32", "temperature", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    **_same("BOOL", "exclude_input_in_output", "return_num_input_tokens", "return_num_output_tokens"),
    **_same("UINT64", "lora_task_id"),
    **_same("FP16", "lora_weights", dims=TABLE),
    **_same("INT32", "lora_config", dims=TABLE),
    **_named(None, "BOOL", "return_context_logits", "return_generation_logits", "return_perf_metrics"),
}
_TEXT = {
    **_named("prompt", "BYTES", "text_input"),
    **_same("INT32", "max_tokens", "top_k"),
    **_same("BOOL", "stream", "add_special_tokens"),
    **_same("FP32", "top_p", "length_penalty", "min_p"),
    **_named("stop", "BYTES", "stop_words", dims=LIST),
    **_same("BYTES", "bad_words", "embedding_bias_words", dims=LIST),
    **_same("FP32", "embedding_bias_weights", dims=LIST),
    **_SHARED,
}
_IDS = {
    **_named("prompt", "INT32", "input_ids", dims=LIST),
    **_same("INT32", "input_lengths"),
    **_named("max_tokens", "INT32", "request_output_len"),
    **_named("stream", "BOOL", "streaming"),
    **_named("cancel", "BOOL", "stop"),
    **_named("stop_ids", "INT32", "stop_words_list", dims=(2, -1)),
    **_named("bad_ids", "INT32", "bad_words_list", dims=(2, -1)),
    **_named("top_k", "INT32", "runtime_top_k"),
    **_named("top_p", "FP32", "runtime_top_p"),
    **_named("length_penalty", "FP32", "len_penalty"),
    **_named("logit_bias", "FP32", "embedding_bias", dims=LIST),
    **_same("BOOL", "early_stopping"),
    **_SHARED,
}
_LLMAPI = {
    **{f"sampling_param_{name}": _TEXT[name] for name in ("max_tokens", "top_k", "top_p", "temperature", "seed")},
    **{f"sampling_param_{name}": _TEXT[name] for name in ("frequency_penalty", "presence_penalty", "beam_width")},
    "sampling_param_best_of": _TEXT["beam_width"],
    "sampling_param_stop": _TEXT["stop_words"],
    "sampling_param_exclude_input_from_output": _TEXT["exclude_input_in_output"],
    **_same("BOOL", "return_finish_reason", "return_stop_reason", "return_cumulative_logprob"),
    **_same("UINT64", "lora_id"),
    **_same("BYTES", "lora_path", "lora_ckpt_source"),
}
# Taken when they are empty, zero or false, as clients send them by default; otherwise refused by name.
_NOT_HONOURED = {
    **_named(None, "BOOL", "return_kv_cache_reuse_stats", "sampling_param_return_perf_metrics", "use_draft_logits"),
    **_named(None, "BOOL", "skip_cross_attn_blocks", "cross_attention_mask"),
    **_named(None, "BYTES", "decoder_text_input", "image_bytes_input", "image_url_input", "video_bytes_input"),
    **_named(None, "FP16", "prompt_embedding_table", "image_input", "encoder_input_features", "draft_logits"),
    **_named(None, "FP32", "runtime_top_p_min", "runtime_top_p_decay", "beam_search_diversity_rate"),
    **_named(None, "FP32", "draft_acceptance_threshold", "mrope_rotary_cos_sin"),
    **_named(None, "INT32", "prompt_vocab_size", "num_draft_tokens", "runtime_top_p_reset_ids", "draft_input_ids"),
    **_named(None, "INT32", "decoder_input_ids", "decoder_input_lengths", "encoder_output_lengths"),
    **_named(None, "INT32", "no_repeat_ngram_size", "mrope_position_deltas", "context_phase_params"),
    **_named(None, "INT32", *(f"lookahead_{size}_size" for size in ("window", "ngram", "verification_set"))),
    **_named(None, "INT32", *(f"retention_token_range_{part}" for part in ("starts", "ends", "priorities"))),
    **_named(None, "INT32", "retention_decode_priority", "retention_decode_duration_ms"),
    **_named(None, "UINT64", "prompt_table_extra_id", "prompt_table_extra_ids"),
}

# Any model takes any of them: a name that meant something on one release is never ignored on another.
INPUTS = _TEXT | _IDS | _LLMAPI | _NOT_HONOURED

_REQUIRED = ("text_input", "max_tokens", "input_ids", "input_lengths", "request_output_len")
_SHARED_OUTPUTS = {
    "cum_log_probs": ("FP32", LIST),
    "output_log_probs": ("FP32", TABLE),
    **dict.fromkeys(("batch_index", "sequence_index", "num_input_tokens", "num_output_tokens"), ("INT32", ONE)),
}
_LISTED = {
    TEXT: (_TEXT, {"text_output": ("BYTES", LIST), **_SHARED_OUTPUTS}),
    IDS: (_IDS, {"output_ids": ("INT32", TABLE), "sequence_length": ("INT32", LIST), **_SHARED_OUTPUTS}),
}
# Clients ask for some of these whether or not they asked to have them made. Like Triton, we then leave them out.
OUTPUTS = {
    *(name for _, outputs in _LISTED.values() for name in outputs),
    *("finish_reason", "stop_reason", "cumulative_logprob", "context_logits", "generation_logits"),
}


def listed_schema(model: str) -> str:
    """Metadata can describe only one form of `tensorrt_llm`."""
    return IDS if model == "tensorrt_llm" else TEXT


def metadata(model: str) -> pb.ModelMetadataResponse:
    inputs, outputs = _LISTED[listed_schema(model)]
    return pb.ModelMetadataResponse(
        name=model,
        versions=[VERSION],
        platform=PLATFORM,
        inputs=[{"name": name, "datatype": one.datatype, "shape": [-1, *one.dims]} for name, one in inputs.items()],
        outputs=[{"name": name, "datatype": kind, "shape": [-1, *dims]} for name, (kind, dims) in outputs.items()],
    )


def config(model: str) -> model_config_pb2.ModelConfig:
    def tensor(name: str, datatype: str, dims: tuple[int, ...]) -> dict[str, object]:
        return {"name": name, "data_type": "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}", "dims": dims}

    inputs, outputs = _LISTED[listed_schema(model)]
    return model_config_pb2.ModelConfig(
        name=model,
        platform=PLATFORM,
        backend=PLATFORM,
        max_batch_size=MOST_SEQUENCES,
        model_transaction_policy={"decoupled": True},
        input=[
            tensor(name, one.datatype, one.dims) | {"optional": name not in _REQUIRED} for name, one in inputs.items()
        ],
        output=[tensor(name, *output) for name, output in outputs.items()],
    )
