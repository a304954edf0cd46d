"""Every setting, with its default. docs/configuration.md explains them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

Count = Annotated[int, Meta(ge=1)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Positive = Annotated[float, Meta(gt=0)]
Text = Annotated[str, Meta(min_length=1)]

EngineName = Literal["trtllm", "torch", "sim", "triton", "openai"]
Policy = Literal["cost", "least_requests", "round_robin"]
ServerKind = Literal["vllm", "sglang", "trtllm-serve", "llama.cpp"]

SERVER_ENGINES = ("triton", "openai")
TRITON_NAMES = ("ensemble", "tensorrt_llm_bls", "tensorrt_llm")


class Section(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Listen(Section):
    host: Text = "127.0.0.1"
    http_port: Port = 8000
    grpc_port: Port = 8001
    metrics_port: Port = 8002
    max_connections: Count = 50_000  # on each port
    allowed_origins: list[Text] = []  # for CORS; with none, existing servers answer for themselves

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


class LatencyTargets(Section):
    first_token_s: Positive = 1.0
    prompt_token_s: Annotated[float, Meta(ge=0)] = 0.00005
    output_token_s: Positive = 0.05
    pause_s: Annotated[float, Meta(ge=0)] = 2.0
    passed_over_s: Annotated[float, Meta(ge=0)] = 10.0
    hold_s: Annotated[float, Meta(ge=0)] = 200.0

    def first_s(self, prompt_tokens: int) -> float:
        return self.first_token_s + self.prompt_token_s * prompt_tokens

    def rest_s(self, output_tokens: int) -> float:
        """From the first token to the last. One prefill beside it would make a short answer miss a mean."""
        return max(self.first_token_s, self.output_token_s * output_tokens)


class Queue(Section):
    max_requests: Count = 20_000
    max_mib: Positive = 1024.0
    timeout_s: Positive = 600.0
    no_worker_s: Positive = 30.0


class Key(Section):
    key: Annotated[str, Meta(min_length=8)]
    tenant: Text
    priority: Count | None = None  # the best that its requests may claim, and their default
    requests_per_s: Positive | None = None
    models: list[Text] | None = None  # this and the next: None allows all
    adapters: list[Text] | None = None


class Tls(Section):
    cert: Text
    key: Text
    client_ca: Text | None = None  # clients must then show a certificate that it signed


class ServerTls(Section):
    ca: Text | None = None  # default: the host's authorities
    cert: Text | None = None  # this and the next: for servers that ask for a client's certificate
    key: Text | None = None


class Log(Section):
    format: Literal["text", "json"] = "text"
    level: Literal["debug", "info", "warning", "error"] = "info"
    requests: Text | None = None  # a file of JSON lines, which `simulate` can replay
    otlp_endpoint: Text | None = None


class Adapters(Section):
    dir: Text | None = None
    hub: dict[Text, Text] = {}  # adapter name -> hub repository
    pinned: list[Text] = []
    gpu_slots: Count | None = None
    host_slots: Count | None = None
    max_rank: Count | None = None
    modules: list[Text] | None = None  # PEFT's names, such as q_proj
    lifetime: Count | None = None  # distinct adapters that one worker process may ever load
    store: Text | None = None
    store_limit_gib: Positive = 20.0


class Model(Section):
    engine: EngineName | None = None
    aliases: list[Text] = []
    policy: Policy = "cost"
    max_batch_size: Count | None = None
    kv_cache_tokens: Count | None = None
    adapters: Adapters | None = None

    # Our own workers
    model: Text | None = None
    tokenizer: Text | None = None
    trust_remote_code: bool = False
    add_special_tokens: bool = True  # this and the next: the default for Triton's input of that name
    exclude_input_in_output: bool = False
    accumulate_tokens: bool = False  # each streamed Triton response holds all the text so far
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    max_seq_len: Count | None = None
    max_beam_width: Count | None = None
    host_kv_cache_gib: Annotated[float, Meta(ge=0, le=2**20)] | None = None  # for each worker; 0 is off
    engine_args: dict[str, Any] = {}
    python: Text | None = None
    mpirun: Text | None = None

    # Whatever the supervisor starts
    gpus: list[Annotated[int, Meta(ge=0)]] | None = None
    replicas: Count | None = None
    tensor_parallel: Count | None = None
    pipeline_parallel: Count | None = None
    gpu_memory_gib: Positive | None = None  # for each worker, on each of its GPUs
    env: dict[Text, str] = {}
    start_timeout_s: Positive = 1800.0
    stall_s: Positive = 15.0
    prefill_stall_s: Positive = 60.0

    # Other servers
    urls: list[Text] = []
    follow_dns: bool = False  # each address of a name in `urls` is a server, as addresses come and go
    command: Text | list[str] | None = None
    server: ServerKind | None = None  # default: told from the server's own answers
    api_key: Text | None = None
    open_routes: list[Text] = []  # more routes of OpenAI servers, such as "/sleep" or "GET /v1/videos/*"
    server_tls: ServerTls | None = None  # for Triton servers whose `urls` start with https://


class Config(Section):
    models: Annotated[dict[Text, Model], Meta(min_length=1)]
    listen: Listen = field(default_factory=Listen)
    latency_targets: LatencyTargets = field(default_factory=LatencyTargets)
    queue: Queue = field(default_factory=Queue)
    keys: list[Key] = []
    tls: Tls | None = None
    log: Log = field(default_factory=Log)
    share_messages: bool = True
    shutdown_grace_s: Annotated[float, Meta(ge=0)] = 30.0

    @property
    def targets(self) -> LatencyTargets:
        """No request is held for so long that it times out in the queue."""
        return replace(self.latency_targets, hold_s=min(self.latency_targets.hold_s, self.queue.timeout_s / 2))
