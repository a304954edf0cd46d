"""The config with every default settled. The supervisor makes it, and hands it to the router and the workers."""

from typing import Any

from msgspec import Struct

from router.config.schema import Config, EngineName, Model
from router.model.shape import Shape
from router.model.tokenizer import TokenizerSource


class Slots(Struct, kw_only=True):
    """A worker's room for adapters, and which adapters fit in it."""

    gpu: int
    host: int  # at least `gpu`
    max_rank: int
    modules: list[str]  # PEFT's names, such as q_proj
    lifetime: int | None = None  # distinct adapters that there is memory for, where an engine never frees one


class EngineSpec(Struct, kw_only=True):
    """All that a worker process needs to load its engine."""

    engine: EngineName
    folder: str  # a checkpoint or a built engine, on this host
    shape: Shape
    tokenizer: TokenizerSource
    dtype: str = "auto"
    max_batch_size: int = 256
    max_seq_len: int = 2048
    max_beam_width: int = 1
    kv_cache_tokens: int | None = None  # None: as many as the memory holds
    gpu_memory_bytes: int | None = None  # the most that it may take on each GPU; None where it has no GPU
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    threads: int = 1  # CPU threads for each rank
    slots: Slots | None = None  # None: adapters are off
    engine_args: dict[str, Any] = {}

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel


class WorkerPlan(Struct, kw_only=True):
    """One of three: our own worker (`spec`), a server that we start (`command`), or an existing one (`url`)."""

    id: str
    spec: EngineSpec | None = None
    command: list[str] | None = None  # `{port}` and the like are filled in at each start
    url: str | None = None
    gpus: list[int] = []  # as nvidia-smi numbers them
    visible_devices: str = ""  # its CUDA_VISIBLE_DEVICES


class ModelPlan(Struct, kw_only=True):
    name: str
    settings: Model
    engine: EngineName
    workers: list[WorkerPlan]

    @property
    def spec(self) -> EngineSpec | None:
        """What its workers have in common, if they are our own."""
        return self.workers[0].spec


class Plan(Struct, kw_only=True):
    config: Config
    models: list[ModelPlan]
