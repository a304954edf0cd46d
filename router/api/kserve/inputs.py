"""Reads the tensors of a request that becomes a Generate: their names, types and shapes, and then Triton's defaults."""

import math
from typing import Any

from tritonclient.grpc import service_pb2 as pb

from router.api.generation import MOST_WORD_LENGTH, MOST_WORDS, Generator
from router.core.errors import invalid, quote
from router.core.messages import Guide, Sampling
from router.core.request import MOST_SEQUENCES
from router.protocols.tensors import Array, raw_inputs, unpack
from router.protocols.triton_schemas import IDS, INPUTS, LLMAPI, ONE, OUTPUTS, TEXT, Input

Row = dict[str, Any]  # by field: a plain value, or an array

_LLMAPI_MAX_TOKENS = 32
_AS_THEY_ARE = (
    *("min_tokens", "top_k", "top_p", "min_p", "seed", "beam_width", "length_penalty"),
    *("early_stopping", "repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_GUIDES = ("json", "json_schema", "regex", "ebnf_grammar")


class Inputs:
    def __init__(self, request: pb.ModelInferRequest) -> None:
        self.names: dict[str, str] = {}  # field -> the input that gave it
        self._arrays: dict[str, Array] = {}  # each with a batch dimension
        for tensor, raw in raw_inputs(request):
            self._add(tensor, raw, request.model_name)
        for output in request.outputs:
            if output.name not in OUTPUTS:
                raise invalid(f"unexpected inference output {quote(output.name)} for model {quote(request.model_name)}")
        by_ids = self.names.get("prompt") == "input_ids"
        self.schema = IDS if by_ids else LLMAPI if request.model_name == "tensorrt_llm" else TEXT
        if "prompt" not in self.names:
            raise invalid("the input 'text_input' (or 'input_ids') is missing")
        if "max_tokens" not in self.names and self.schema != LLMAPI:
            raise invalid(f"the input '{'request_output_len' if by_ids else 'max_tokens'}' is missing")
        self.rows = self._split_rows()

    def _add(self, tensor: Any, raw: bytes, model: str) -> None:
        name = tensor.name
        if (known := INPUTS.get(name)) is None:
            raise invalid(f"unexpected inference input {quote(name)} for model {quote(model)}")
        if tensor.datatype == "BYTES" and math.prod(tensor.shape[:3]) > MOST_SEQUENCES * 16:
            raise invalid(f"'{name}' has the shape {quote(list(tensor.shape))}, which is too many strings")
        array = unpack(tensor, raw)
        if known.field is None:
            if array.any():
                raise invalid(f"'{name}' cannot be honoured by this server; leave it out")
            return
        if _kind(tensor.datatype) != _kind(known.datatype):
            problem = f"data-type is '{tensor.datatype}', but model {quote(model)} expects '{known.datatype}'"
            raise invalid(f"inference input '{name}' {problem}")
        if known.field in self.names:
            raise invalid(f"'{self.names[known.field]}' and '{name}' mean the same; give one of them, once")
        self.names[known.field] = name
        self._arrays[known.field] = _batched(name, known, array)

    def _split_rows(self) -> list[Row]:
        count = len(self._arrays["prompt"])
        if not 1 <= count <= MOST_SEQUENCES:
            raise invalid(f"'{self.names['prompt']}' has {count} prompts, and must have from 1 to {MOST_SEQUENCES}")
        rows: list[Row] = [{} for _ in range(count)]
        for field, array in self._arrays.items():
            name = self.names[field]
            if len(array) not in (1, count):
                raise invalid(f"'{name}' has a batch of {len(array)}, and '{self.names['prompt']}' has one of {count}")
            values = [_plain(name, row) for row in array]
            for index, row in enumerate(rows):
                row[field] = values[index % len(values)]
        return rows


async def read_prompt(row: Row, generator: Generator, add_special_tokens: bool) -> list[int]:
    if isinstance(row["prompt"], str):
        return await generator.tokenize(row["prompt"], row.get("add_special_tokens", add_special_tokens))
    length = row.get("input_lengths", len(row["prompt"]))  # rows of a batch are padded
    if not 0 <= length <= len(row["prompt"]):
        generator.refuse("input_lengths", f"is {length}, and 'input_ids' has {len(row['prompt'])} tokens")
    if length > (most := generator.limits.max_prompt_tokens):
        generator.refuse("prompt", f"has {length} tokens, and must have from 1 to {most}")
    return list(row["prompt"][:length].tolist())


async def read_sampling(row: Row, schema: str, generator: Generator) -> Sampling:
    sampling = Sampling(
        max_tokens=row.get("max_tokens", _LLMAPI_MAX_TOKENS), **{key: row[key] for key in _AS_THEY_ARE if key in row}
    )
    samples = any(key in row for key in ("temperature", "top_k", "top_p", "min_p"))
    sampling.temperature = row.get("temperature", float(samples))
    if sampling.beam_width > 1 and sampling.temperature == 1:
        sampling.temperature = 0.0  # clients send this neutral value with beam search too
    if sampling.min_tokens == 1 and "min_tokens" in generator.limits.refused:
        sampling.min_tokens = 0  # it is TensorRT-LLM's default, which clients often spell out
    if sampling.top_p == 0 and sampling.top_k > 1:
        sampling.top_p = 1.0  # beside top_k, Triton takes 0 to mean off
    # The token-id model has no tokenizer to take an end token from. Clients send -1 to run past the end.
    default_end_ids = [] if schema == IDS else generator.end_ids
    sampling.end_ids = [] if row.get("end_ids") == -1 else [row["end_ids"]] if "end_ids" in row else default_end_ids
    sampling.keep_stop = True
    sampling.stop = generator.words("stop", row.get("stop", []))
    sampling.stop_ids = _word_list(row, "stop_ids", generator)
    sampling.bad_ids = _word_list(row, "bad_ids", generator) + await generator.word_ids(
        "bad_words", row.get("bad_words", [])
    )
    sampling.logit_bias = await _logit_bias(row, generator)
    sampling.logprobs = 0 if row.get("logprobs") or row.get("return_cumulative_logprob") else None
    sampling.guide = _guide(row, generator)
    return sampling


def _kind(datatype: str) -> str:
    """Releases differ in the width and the sign of a number."""
    return "float" if "F" in datatype else "int" if "INT" in datatype else datatype


def _batched(name: str, known: Input, array: Array) -> Array:
    given = list(array.shape)
    if array.ndim <= len(known.dims):
        array = array.reshape(-1, 1) if known.dims == ONE else array[None]
    if array.ndim != len(known.dims) + 1 or any(
        d not in (-1, size) for d, size in zip(known.dims, array.shape[1:], strict=True)
    ):
        raise invalid(f"unexpected shape for input '{name}'. Expected {[-1, *known.dims]}, got {given}")
    return array


def _plain(name: str, row: Array) -> Any:
    if row.dtype == object:
        try:
            texts = [element.decode() for element in row]
        except UnicodeDecodeError as error:
            raise invalid(f"'{name}' is not valid UTF-8: {error.reason} at byte {error.start}") from error
        return texts[0] if INPUTS[name].dims == ONE else texts
    return row.item() if INPUTS[name].dims == ONE else row


def _word_list(row: Row, field: str, generator: Generator) -> list[list[int]]:
    """One row holds the words' tokens end to end, and the other where each word ends, padded with -1."""
    if field not in row:
        return []
    if row[field].shape[1] > MOST_WORDS * 64:
        generator.refuse(field, f"is over the limit of {MOST_WORDS * 64} tokens")
    tokens, offsets = row[field].tolist()
    ends = offsets[: offsets.index(-1)] if -1 in offsets else offsets
    spans = list(zip([0, *ends], ends, strict=False))
    if any(not start < end <= len(tokens) for start, end in spans) or any(end != -1 for end in offsets[len(ends) :]):
        generator.refuse(field, f"has the offsets {quote(offsets)}; they must rise within its length, and then be -1")
    if len(spans) > MOST_WORDS or any(end - start > MOST_WORD_LENGTH for start, end in spans):
        generator.refuse(field, f"is over the limit of {MOST_WORDS} words of {MOST_WORD_LENGTH} tokens")
    return [tokens[start:end] for start, end in spans]


async def _logit_bias(row: Row, generator: Generator) -> dict[int, float]:
    bias = {}
    if "logit_bias" in row:
        if len(dense := row["logit_bias"]) > generator.limits.vocab_size:
            generator.refuse("logit_bias", f"has {len(dense)} values for {generator.limits.vocab_size} tokens")
        bias = {token: float(dense[token]) for token in dense.nonzero()[0].tolist()}
    words, weights = row.get("embedding_bias_words", []), row.get("embedding_bias_weights", [])
    if generator.words("embedding_bias_words", words) and len(words) != len(weights):
        generator.refuse("embedding_bias_weights", f"has {len(weights)} values for {len(words)} words")
    for tokens, weight in zip(await generator.tokenize_each(words), weights, strict=False):
        for token in tokens:
            bias[token] = bias.get(token, 0.0) + float(weight)
    return bias


def _guide(row: Row, generator: Generator) -> Guide | None:
    kind, source = row.get("guide", ""), row.get("guided_decoding_guide", "")
    if not kind and not source:
        return None
    if kind not in _GUIDES:
        raise invalid(f"'guided_decoding_guide_type' must be one of {', '.join(_GUIDES)}, not {quote(kind)}")
    if not source and kind != "json":
        generator.refuse("guided_decoding_guide", f"is needed with the type {kind}")
    return Guide(kind, source)
