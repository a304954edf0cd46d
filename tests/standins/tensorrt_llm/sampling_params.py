from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    json: Any = None
    regex: str | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: str | None = None


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    end_id: int | None = None
    pad_id: int | None = None
    max_tokens: int = 32
    min_tokens: int | None = None
    bad: Any = None
    bad_token_ids: list[int] | None = None
    _bad_word_ids: Any = field(default=None, init=False)
    stop: Any = None
    stop_token_ids: list[int] | None = None
    _stop_word_ids: Any = field(default=None, init=False)
    include_stop_str_in_output: bool = False
    embedding_bias: Any = None
    logits_processor: Any = None
    apply_batched_logits_processor: bool = False
    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    top_k: int | None = None
    top_p: float | None = None
    top_p_min: float | None = None
    top_p_reset_ids: int | None = None
    top_p_decay: float | None = None
    min_p: float | None = None
    seed: int | None = None
    temperature: float | None = None
    beam_search_diversity_rate: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    length_penalty: float | None = None
    early_stopping: int | None = None
    no_repeat_ngram_size: int | None = None
    beam_width_array: list[int] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    return_context_logits: bool = False
    return_generation_logits: bool = False
    exclude_input_from_output: bool = True
    return_encoder_output: bool = False
    return_perf_metrics: bool = False
    additional_model_outputs: Any = None
    lookahead_config: Any = None
    guided_decoding: GuidedDecodingParams | None = None
    ignore_eos: bool = False
    detokenize: bool = True
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True

    def __post_init__(self):
        self.best_of = self.best_of or self.n
        if not 0 <= (self.top_p or 0) <= 1 or (self.top_k or 0) < 0 or (self.temperature or 0) < 0:
            raise ValueError("require 0 <= top_p <= 1, top_k >= 0 and temperature >= 0")
        if self.best_of < self.n or (self.best_of > 1 and self._greedy_decoding):
            raise ValueError(f"best_of ({self.best_of}) must be at least n, and 1 for greedy decoding")

    @property
    def _greedy_decoding(self):
        unset = self.temperature is None and self.top_k is None and self.top_p is None
        return not self.use_beam_search and (unset or self.top_k == 1 or self.top_p == 0 or self.temperature == 0)

    def _setup(self, tokenizer):
        self.end_id = tokenizer.eos_token_id
        for name in ("bad", "stop"):
            if (texts := getattr(self, name)) is not None:
                texts = [texts] if isinstance(texts, str) else texts
                setattr(self, f"_{name}_word_ids", [tokenizer.encode(text) for text in texts])

    def _words(self, name):
        words = [[token] for token in getattr(self, f"{name}_token_ids") or ()]
        if getattr(self, name) is None:
            return words
        if (sequences := getattr(self, f"_{name}_word_ids")) is None:
            raise RuntimeError(f"SamplingParams.{name} is not processed by tokenizer, please call the setup method.")
        return words + sequences
