"""The embedded engine: transformers and peft, on a CPU or a GPU."""

import warnings

import torch
import transformers

from router.core.errors import SetupError
from router.core.messages import Limits
from router.model.tokenizer import Tokenizer
from router.plan import EngineSpec
from router.worker.engines.torch.engine import TorchEngine
from router.worker.engines.torch.group import Group
from router.worker.engines.torch.model import Model


def load(spec: EngineSpec, tokenizer: Tokenizer) -> TorchEngine | None:
    if spec.pipeline_parallel > 1:
        raise SetupError(
            f"pipeline_parallel is {spec.pipeline_parallel}, but the torch engine has no pipelines; "
            "use `tensor_parallel`, or `engine: trtllm`"
        )
    if spec.shape.build:
        raise SetupError(f"{spec.folder} is a built TensorRT engine; use `engine: trtllm`, or give a checkpoint")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(spec.threads)

    group = Group(spec)
    model = Model(spec, group.rank)
    group.wait_for_all()
    if group.rank:
        group.follow(model)
        return None
    slots = spec.slots if spec.ranks == 1 else None  # adapters are not split over ranks
    limits = Limits(
        max_batch_size=spec.max_batch_size,
        max_seq_len=model.max_seq_len,
        max_prompt_tokens=model.max_seq_len - 1,
        vocab_size=spec.shape.vocab,
        kv_cache_tokens=model.cache.size,
        gpu_slots=slots.gpu if slots else 0,
        host_slots=max(slots.host, slots.gpu) if slots else 0,
        slot_rank=slots.rank if slots else 0,
        max_rank=slots.max_rank if slots else 0,
        refused={"guide": "the torch engine has no guided decoding; use `engine: trtllm`"},
    )
    return TorchEngine(model, group, limits)
