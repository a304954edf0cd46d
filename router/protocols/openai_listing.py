"""How OpenAI servers list their models and adapters."""

from typing import Any

from msgspec import Struct

ROUTER = "trtllm-router"
KINDS = {  # by `owned_by`
    "vllm": "vllm",
    "sglang": "sglang",
    "llamacpp": "llama.cpp",
    "tensorrt_llm": "trtllm-serve",
    ROUTER: ROUTER,
}


class Card(Struct):
    id: str
    owned_by: str | None = None
    parent: str | None = None
    root: str | None = None
    gives_token_ids: bool = False  # only a router says so
    # Servers that we do not know use these names too, for values of any type.
    max_model_len: Any = None
    meta: Any = None
    status: Any = None
    aliases: Any = None

    @property
    def names(self) -> list[str]:
        """llama.cpp answers to each of its `--alias` names."""
        others = self.aliases if isinstance(self.aliases, list) else []
        return [self.id, *(name for name in others if isinstance(name, str) and name != self.id)]

    @property
    def max_seq_len(self) -> int | None:
        length = self.max_model_len or (self.meta.get("n_ctx") if isinstance(self.meta, dict) else None)
        return length if isinstance(length, int) and length > 0 else None

    @property
    def in_memory(self) -> bool:
        """With several models, llama.cpp lists those that it could load too."""
        return not isinstance(self.status, dict) or self.status.get("value", "loaded") == "loaded"


class Listing(Struct):
    data: list[Card]


class LlamaAdapter(Struct):
    id: int
    path: str


class LlamaScale(Struct):
    id: int
    scale: float = 0.0
