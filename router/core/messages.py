"""How an answer is asked for and given, and all else that the router and a worker say to each other."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

# What an engine may be unable to do. Each is the name of a field of Sampling.
OPTIONAL_FEATURES = (
    "seed",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "bad_ids",
    "logit_bias",
    "logprobs",
    "guide",
)

Finish = Literal["stop", "length", "cancelled"]


def slots_for(rank: int, slot_rank: int) -> int:
    """How many slots an adapter takes. Where either rank is unknown, and so 0, it takes one."""
    return -(-rank // slot_rank) if rank > slot_rank > 0 else 1


class Guide(Struct, frozen=True):
    kind: Literal["json", "json_schema", "regex", "ebnf_grammar"]
    source: str = ""


class Sampling(Struct, kw_only=True, omit_defaults=True):
    """How to make one answer. The router has validated it, and settled each API's defaults."""

    max_tokens: int
    min_tokens: int = 0  # no end token, and no stop, before this many
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # None whenever decoding is greedy
    repetition_penalty: float = 1.0  # on the prompt's and the answer's tokens
    presence_penalty: float = 0.0  # this and the next: on the answer's tokens
    frequency_penalty: float = 0.0
    bad_ids: list[list[int]] = []  # token sequences that must not be completed
    logit_bias: dict[int, float] = {}
    logprobs: int | None = None  # None is off; else how many alternatives to give beside each token's own
    guide: Guide | None = None
    beam_width: int = 1
    length_penalty: float | None = None  # this and the next: beam search only
    early_stopping: bool | None = None
    end_ids: list[int] = []  # the only tokens that end the answer; empty runs to `max_tokens`

    # The worker applies these, so an engine need not
    stop: list[str] = []
    stop_ids: list[list[int]] = []
    keep_stop: bool = False
    skip_special_tokens: bool = True

    def features(self, among: Iterable[str] = OPTIONAL_FEATURES) -> list[str]:
        return [name for name in among if getattr(self, name) != getattr(_PLAIN, name)]


_PLAIN = Sampling(max_tokens=1)


class Weights(Struct, frozen=True):
    """One version of an adapter."""

    id: int  # from the content, so never reused for other weights; below 2**63
    folder: str  # validated, in PEFT's format with safetensors, and never changed
    rank: int = 1
    parts: tuple[str, ...] = ()  # of the model that it changes: attention, MLP or experts


PROBE_IDS = range(2**63 - 3, 2**63)  # of the self-test's adapters, which are no business of the router's


class Job(Struct, tag=True, kw_only=True):
    id: int
    prompt: list[int]
    sampling: Sampling
    adapter: Weights | None = None
    cache_salt: str = ""  # jobs share cached prefixes only if this is equal
    generated: list[int] = []  # made by an earlier worker; they count towards `max_tokens` and `min_tokens`
    slice_tokens: int = 0  # the shortest slice of the answer that the engine is asked for; 0 asks for all at once


class Cancel(Struct, tag=True):
    id: int


class Warm(Struct, tag=True):
    """Bring an adapter into host memory, ahead of its requests."""

    adapter: Weights
    pin: bool = False  # and keep it there, until a Warm without `pin`


class Pace(Struct, tag=True):
    """The router is short of time: gather each answer's tokens for this long, apart from its first and its last."""

    hold_s: float
    share_messages: bool = True  # for the router's end of the link: frames that arrive together may be merged


Command = Job | Cancel | Warm | Pace


class SelfTest(Struct, kw_only=True):
    """What a worker found out about its engine before it became ready."""

    seconds: float = 0.0
    passed: list[str] = []
    skipped: list[str] = []
    switched_off: dict[str, str] = {}  # a feature -> how it failed


class Limits(Struct, kw_only=True):
    """What a loaded engine can do."""

    max_batch_size: int
    max_seq_len: int  # prompt and answer together
    max_prompt_tokens: int
    vocab_size: int
    kv_cache_tokens: int | None = None  # a job reserves its prompt plus `max_tokens`, for each beam
    host_kv_cache_tokens: int = 0
    prefix_cache: bool = False  # a job's prompt stays cached after it ends or is cancelled
    answer_cache: bool = False  # and so do the tokens that it made
    gpu_slots: int = 0  # 0: adapters are off
    host_slots: int = 0
    slot_rank: int = 0  # what one slot holds; an adapter of a higher rank takes several
    max_rank: int = 0  # the highest that this process can load
    adapter_lifetime: int | None = None  # in slots: the memory for all the adapters that this process ever loads
    lifetime_rank: int = 0  # what one of those slots holds, where that is not `slot_rank`
    adapter_load_s: float | None = None  # how long an adapter's first use held up the self-test
    beam_widths: tuple[int, ...] = (1,)
    max_logprobs: int = 20  # alternatives for each token
    refused: dict[str, str] = {}  # an entry of OPTIONAL_FEATURES that it cannot honour -> why, or what to set
    restart_only: list[str] = []  # entries that it honours, but not after `Job.generated`
    refused_parts: dict[str, str] = {}  # an entry of `Weights.parts` that it would apply wrongly -> how
    prefill_chunk_tokens: int | None = None  # a longer prompt takes several steps, and can be cancelled between them
    self_test: SelfTest | None = None

    def slots(self, adapter: Weights | None) -> int:
        return slots_for(adapter.rank, self.slot_rank) if adapter else 0

    def lifetime_slots(self, adapter: Weights | None) -> int:
        return slots_for(adapter.rank, self.lifetime_rank or self.slot_rank) if adapter else 0

    def refusal(self, adapter: Weights) -> str | None:
        """Why this engine cannot serve the adapter, apart from `max_rank`, which a new process may raise."""
        for part in adapter.parts:
            if part in self.refused_parts:
                return f"it changes the model's {part}, which this engine would get wrong: {self.refused_parts[part]}"
        if not self.gpu_slots:
            return "this engine runs without adapters"
        if (slots := self.lifetime_slots(adapter)) > (self.adapter_lifetime or slots):
            return f"its rank of {adapter.rank} takes {slots} slots, and `adapters.lifetime` is {self.adapter_lifetime}"
        return None

    def outranked_by(self, rank: int) -> bool:
        return rank > self.max_rank > 0


class ServerLimits(Struct, frozen=True, kw_only=True):
    """What an existing server says of itself. None means that it does not say."""

    max_batch_size: int | None = None
    kv_cache_tokens: int | None = None
    max_seq_len: int | None = None
    prefix_cache: bool | None = None
    gpu_slots: int | None = None
    max_rank: int | None = None
    reserves_max_tokens: bool = False  # it sets KV cache aside for the longest answer that a request allows
    gives_ids: bool = False  # a stream has its token ids, if `return_token_ids` asks for them
    version: str = ""


class Report(Struct, kw_only=True, omit_defaults=True):
    """An engine's state. None means that it cannot tell."""

    kv_used_tokens: int | None = None
    gpu_adapters: list[int] | None = None  # least recently used first
    host_adapters: list[int] | None = None  # likewise; includes those on the GPU


class Logprob(Struct, array_like=True):
    token: str
    logprob: float
    alternatives: list[tuple[str, float]] = []


class Delta(Struct, array_like=True, omit_defaults=True, gc=False):
    """What is new in one answer."""

    id: int
    tokens: list[int]
    text: str
    finish: Finish | None = None
    logprobs: list[Logprob] | None = None
    stop: str | None = None  # the stop string that ended it
    beams: "list[Delta] | None" = None  # beam search ends with one Delta: the best beam, holding the others

    def absorb(self, later: "Delta") -> None:
        self.tokens += later.tokens
        self.text += later.text
        if later.logprobs is not None:
            self.logprobs = self.logprobs or []
            self.logprobs += later.logprobs
        self.finish, self.stop, self.beams = later.finish, later.stop, later.beams


class Failure(Struct, array_like=True):
    id: int
    message: str
    client_fault: bool = False
    retry: bool = False  # it may have been another job's doing


class Hello(Struct, tag=True, kw_only=True):
    limits: Limits
    end_ids: list[int]  # the model's own
    adapters_seen: dict[int, int]  # -> its slots, so that a restarted router can keep the lifetime budget
    report: Report


class Step(Struct, tag=True, omit_defaults=True):
    """One turn of the engine's loop. Even an empty one shows progress."""

    deltas: list[Delta] = []
    failures: list[Failure] = []
    report: Report | None = None  # sent when it changed
    cached_tokens: dict[int, int] = {}  # for each job that has just begun, how much of its prompt needed no prefill


class Heartbeat(Struct, tag=True):
    """The process runs, whatever its engine does."""


Event = Hello | Step | Heartbeat
