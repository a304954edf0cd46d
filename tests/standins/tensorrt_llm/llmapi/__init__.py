from ..sampling_params import GuidedDecodingParams, SamplingParams
from .llm import LLM, LoRARequest
from .llm_args import KvCacheConfig
from .result import CompletionOutput, RequestError, RequestOutput

__all__ = [
    "LLM",
    "CompletionOutput",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "LoRARequest",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
]
