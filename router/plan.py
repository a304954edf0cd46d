"""The config with every default settled. The supervisor makes it, and hands it to the router and the workers."""

from typing import Any

from msgspec import Struct, field

from router.config.schema import Config, EngineName, Model
from router.core.messages import slots_for
from router.model.shape import Shape
from router.model.tokenizer import TokenizerSource


class Slots(Struct, kw_only=True):
    """A worker's room for adapters, and which adapters fit in it."""

    gpu: int
    host: int  # at least `gpu`
    rank: int  # what one slot holds; an adapter of a higher rank takes several
    max_rank: int  # the highest that is served
    modules: list[str]  # PEFT's names, such as q_proj; empty means any linear module
    lifetime: int | None = None  # in slots: the memory for all adapters ever loaded, where an engine never frees one
    lifetime_rank: int = 0  # what a slot of `lifetime` holds, where that is less than `rank`

    @property
    def largest(self) -> int:
        """How many slots an adapter of `max_rank` takes."""
        return slots_for(self.max_rank, self.rank)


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
    # If set, the cache gets this share of what the engine measures as free, and `kv_cache_tokens` is an estimate.
    kv_cache_fraction: float | None = None
    kv_windows: list[
        int
    ] = []  # a pattern over the layers, where their caches differ in length; 0 is the whole sequence
    host_kv_cache_tokens: int = 0  # the tier in host memory, which keeps blocks that the GPU evicts
    gpu_memory_bytes: int | None = None  # the most that it may take on each GPU; None where it has no GPU
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    threads: int = 1  # CPU threads for each rank
    slots: Slots | None = None  # None: adapters are off
    engine_args: dict[str, Any] = {}
    switched_off: dict[str, str] = {}  # a feature that failed in an earlier process of this worker -> how

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def attention_parallel(self) -> int:
        """How many ranks divide a request's heads. With attention data parallelism, each has its own requests."""
        return 1 if self.engine_args.get("enable_attention_dp") else self.tensor_parallel

    @property
    def value_bytes(self) -> int:
        return 4 if (self.shape.dtype if self.dtype == "auto" else self.dtype) == "float32" else 2


class Gpu(Struct, kw_only=True):
    """A whole GPU, or one MIG device of it."""

    index: int  # as nvidia-smi numbers it; a MIG device has its GPU's number
    uuid: str
    name: str = ""
    mig: int | None = None  # which of its GPU's MIG devices it is
    total_bytes: int = 0
    free_bytes: int = 0  # what our own running workers hold counts as free
    nvlink: list[int] = []  # the GPUs that it reaches over NVLink
    distance: dict[int, int] = {}  # to each GPU over PCIe, on NVML's scale: greatest across NUMA nodes

    @property
    def label(self) -> str:
        return str(self.index) if self.mig is None else f"{self.index}:{self.mig}"


class Memory(Struct, kw_only=True):
    """What a worker is expected to take on each of its GPUs, and on the host for all its ranks."""

    weights_bytes: int
    runtime_bytes: int  # the CUDA context, buffers, activations and recurrent states
    adapters_bytes: int  # the slots, and the reserve for `Slots.lifetime`
    kv_cache_bytes: int
    host_adapters_bytes: int = 0
    host_kv_cache_bytes: int = 0


class HostMemory(Struct, kw_only=True):
    """Within the cgroup's limit."""

    total_bytes: int = 0
    free_bytes: int = 0  # what our own running workers hold counts as free


class WorkerPlan(Struct, kw_only=True):
    """One of three: our own worker (`spec`), a server that we start (`command`), or an existing one (`url`)."""

    id: str
    spec: EngineSpec | None = None
    command: list[str] | None = None  # `{port}` and the like are filled in at each start
    url: str | None = None
    gpus: list[int] = []  # as nvidia-smi numbers them
    visible_devices: str = ""  # its CUDA_VISIBLE_DEVICES
    nvlink: bool = False  # it has several GPUs, and NVLink joins every pair
    memory: Memory | None = None  # only for our own workers that load weights on a GPU


class ModelPlan(Struct, kw_only=True):
    name: str
    settings: Model
    engine: EngineName
    workers: list[WorkerPlan]
    notes: list[str] = []  # for the user

    @property
    def spec(self) -> EngineSpec | None:
        """What its workers have in common, if they are our own."""
        return self.workers[0].spec


class Plan(Struct, kw_only=True):
    config: Config
    models: list[ModelPlan]
    gpus: list[Gpu] = []  # the visible ones
    host: HostMemory = field(default_factory=HostMemory)
    notes: list[str] = []  # for the user
