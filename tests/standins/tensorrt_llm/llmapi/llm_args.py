from dataclasses import dataclass, field

from .._settings import HAS_SAMPLER_TYPE, OLD, SPECULATION_NEEDS_OBJECT


@dataclass(slots=True, kw_only=True)
class KvCacheConfig:
    free_gpu_memory_fraction: float = 0.9
    max_tokens: int | None = None
    max_gpu_total_bytes: int = 0
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    copy_on_partial_reuse: bool = True
    event_buffer_max_size: int = 0
    tokens_per_block: int = 32
    dtype: str = "auto"
    host_cache_size: int | None = None
    onboard_blocks: bool = True
    max_attention_window: list[int] | None = None
    sink_token_length: int | None = None
    if not OLD:
        use_kv_cache_manager_v2: bool | str = "auto"

    def __post_init__(self):
        if not 0 <= self.free_gpu_memory_fraction <= 1:
            raise ValueError("kv_cache_config.free_gpu_memory_fraction must be a float between 0 and 1")


@dataclass(slots=True, kw_only=True)
class LoraConfig:
    lora_dir: list[str] = field(default_factory=list)
    lora_ckpt_source: str = "hf"
    max_lora_rank: int = 64
    lora_target_modules: list[str] = field(default_factory=list)
    trtllm_modules_to_hf_modules: dict[str, str] = field(default_factory=dict)
    max_loras: int | None = None
    max_cpu_loras: int | None = None


@dataclass(slots=True, kw_only=True)
class PeftCacheConfig:
    num_host_module_layer: int = 0
    num_device_module_layer: int = 0
    optimal_adapter_size: int = 8
    max_adapter_size: int = 64
    num_put_workers: int = 1
    num_ensure_workers: int = 1
    num_copy_streams: int = 1
    max_pages_per_block_host: int = 24
    max_pages_per_block_device: int = 8
    device_cache_percent: float = 0.02
    host_cache_size: int = 2**30
    lora_prefetch_dir: str | None = None


@dataclass(kw_only=True)
class DecodingBaseConfig:
    max_draft_len: int | None = None
    speculative_model: str | None = None

    if SPECULATION_NEEDS_OBJECT:  # later, pydantic picks the class

        @classmethod
        def from_dict(cls, data):
            if (kind := data.get("decoding_type")) not in ("MTP", "Eagle", "Eagle3", "NGram", "DraftTarget", "AUTO"):
                raise ValueError(f"Invalid decoding type: {kind}")
            del data["decoding_type"]
            return cls(max_draft_len=data.get("max_draft_len"), speculative_model=data.get("speculative_model"))


def _unset(names):
    return dict.fromkeys(names.split())


# The constructor's keywords. Those that the stand-in takes no notice of are left as None.
_SHARED = {
    "pipeline_parallel_size": 1,
    "context_parallel_size": 1,
    "max_num_tokens": 8192,
    "enable_chunked_prefill": False,
    "gather_generation_logits": False,
} | _unset("""
    max_batch_size max_input_len max_seq_len max_beam_width kv_cache_config enable_lora lora_config peft_cache_config
    guided_decoding_backend speculative_config scheduler_config moe_tensor_parallel_size moe_expert_parallel_size
    moe_cluster_parallel_size batched_logits_processor load_format enable_tqdm gpus_per_node enable_attention_dp
    cp_config iter_stats_max_iterations request_stats_max_iterations return_perf_metrics cache_transceiver_config
    num_postprocess_workers postprocess_tokenizer_dir reasoning_parser fail_fast_on_attention_window_too_large backend
    build_config decoding_config enable_lm_head_tp_in_adp orchestrator_type sparse_attention_config env_overrides
    otlp_traces_endpoint pp_partition _mpi_session
""")
TORCH_ARGS = (
    _SHARED
    | ({"sampler_type": "auto"} if HAS_SAMPLER_TYPE else {})
    | {"enable_iter_perf_stats": False, "allreduce_strategy": "AUTO"}
    | _unset("""
    stream_interval garbage_collection_gen0_threshold cuda_graph_config attention_dp_config checkpoint_loader
    checkpoint_format mm_encoder_only disable_overlap_scheduler moe_config attn_backend enable_iter_req_stats
    batch_wait_timeout_ms batch_wait_timeout_iters batch_wait_max_tokens_ratio print_iter_log perf_metrics_max_requests
    torch_compile_config enable_autotuner enable_layerwise_nvtx_marker enable_min_latency force_dynamic_quantization
    kv_connector_config ray_worker_extension_cls
""")
)
ENGINE_ARGS = _SHARED | _unset("batching_type normalize_log_probs extended_runtime_perf_knob_config workspace")
