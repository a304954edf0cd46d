from ..sampling_params import GuidedDecodingParams, SamplingParams
from .llm import LLM, LoRARequest
from .llm_args import KvCacheConfig
from .mpi_session import MpiCommSession
from .result import CompletionOutput, RequestError, RequestOutput

__all__ = [
    "LLM",
    "CompletionOutput",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "LoRARequest",
    "MpiCommSession",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
]
