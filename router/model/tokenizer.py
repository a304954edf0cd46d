"""A model's tokenizer: a tokenizer.json through `tokenizers`, and any other kind through transformers."""

from pathlib import Path
from typing import Any, Protocol

import tokenizers
from msgspec import Struct

from router.core.errors import SetupError
from router.model.shape import read_json


class TokenizerSource(Struct, frozen=True):
    folder: str
    plain: bool = True  # a tokenizer.json says it all, so loading it runs nobody's code
    trust_remote_code: bool = False


class Tokenizer(Protocol):
    special_ids: dict[str, int]
    size: int

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str: ...


def find_tokenizer(folder: Path, trust_remote_code: bool) -> TokenizerSource:
    settings = read_json(folder / "tokenizer_config.json")
    has_json = (folder / "tokenizer.json").exists()
    has_code = "auto_map" in settings
    if not has_json and not settings:
        raise SetupError(f"{folder} holds no tokenizer; set `tokenizer` (--tokenizer) to its folder or hub name")
    if has_code and not trust_remote_code:
        raise SetupError(
            f"the tokenizer in {folder} is Python code that comes with the model. If you trust its authors, "
            "set `trust_remote_code: true` (--trust-remote-code)"
        )
    return TokenizerSource(str(folder), has_json and not has_code, trust_remote_code)


def load_tokenizer(source: TokenizerSource) -> Tokenizer:
    return PlainTokenizer(source) if source.plain else TransformersTokenizer(source)


def named_tokens(source: TokenizerSource) -> dict[str, str]:
    """`eos_token` and its like."""
    folder = Path(source.folder)
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in settings.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def end_ids(source: TokenizerSource, tokenizer: Tokenizer, *folders: str) -> list[int]:
    """The tokens that end an answer, by the tokenizer's files and those in the model's `folders`."""
    ids = [tokenizer.special_ids.get(named_tokens(source).get("eos_token", ""))]
    for folder in map(Path, (*folders, source.folder)):
        own = (read_json(folder / "config.json") | read_json(folder / "generation_config.json")).get("eos_token_id")
        ids += own if isinstance(own, list) else [own]
    return [token for token in dict.fromkeys(ids) if token is not None]


class PlainTokenizer:
    def __init__(self, source: TokenizerSource) -> None:
        self._inner = tokenizers.Tokenizer.from_file(f"{source.folder}/tokenizer.json")
        # Some files keep these from training; they would cut or pad prompts silently.
        self._inner.no_truncation()
        self._inner.no_padding()
        _mark_spaces_as_llama_does(self._inner, read_json(Path(source.folder, "tokenizer_config.json")))
        added = self._inner.get_added_tokens_decoder()
        self.special_ids = {token.content: number for number, token in added.items() if token.special}
        self.size: int = self._inner.get_vocab_size()

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this skips the offsets and lets other threads run.
        ids: list[int] = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        text: str = self._inner.decode(ids, skip_special_tokens)
        return text


def _mark_spaces_as_llama_does(inner: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """Llama 2's tokenizer.json puts a space after every special token. transformers overrides it by these settings."""
    kind = str(settings.get("tokenizer_class")).removesuffix("Fast")
    # Byte-level tokenizers, such as DeepSeek's, name this class too.
    if kind in ("LlamaTokenizer", "CodeLlamaTokenizer") and "▁" in f"{inner.normalizer}{inner.pre_tokenizer}":
        scheme = "always" if settings.get("legacy") and kind == "LlamaTokenizer" else "first"
        scheme = "never" if settings.get("add_prefix_space") is False else scheme
        inner.normalizer = None
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", scheme, split=False)


class TransformersTokenizer:
    """Imports transformers and perhaps the model's own code, so never in the router's process."""

    def __init__(self, source: TokenizerSource) -> None:
        from transformers import AutoTokenizer

        self._inner = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=source.trust_remote_code)
        self.special_ids = dict(zip(self._inner.all_special_tokens, self._inner.all_special_ids, strict=False))
        self.size = len(self._inner)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._inner.encode(text, add_special_tokens=add_special_tokens))

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        known = [token for token in ids if token < self.size]  # a model's vocabulary is often padded
        return str(
            self._inner.decode(known, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)
        )
