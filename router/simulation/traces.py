"""Reads Azure's and Mooncake's trace formats, recorded agent sessions, and the router's request log."""

import csv
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean
from typing import Annotated

import msgspec

from router.core.errors import SetupError, quote, suggest
from router.core.request import DEFAULT_PRIORITY
from router.scheduling.prefixes import BLOCK_TOKENS
from router.simulation.agents import Session, Turn
from router.simulation.traffic import Arrival, Trace

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=100_000_000)]
_Gap = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_Lines = list[tuple[int, str]]

_AZURE_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")
_MOONCAKE_PARTS = 512 // BLOCK_TOKENS  # of one of its blocks
_SESSION_BLOCKS = 1024 // BLOCK_TOKENS


class _Mooncake(msgspec.Struct):
    timestamp: float  # milliseconds
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: list[int] = []


class _Session(msgspec.Struct):
    turns: list[tuple[_Tokens, _Tokens, _Tokens, _Gap]]
    system: _Tokens = 0


class _Logged(msgspec.Struct):
    time: float
    model: str
    prompt_tokens: _Tokens
    output_tokens: _Tokens
    outcome: str
    max_tokens: int | None = None
    tenant: str = ""
    adapter: str = ""
    priority: int = DEFAULT_PRIORITY
    blocks: list[int] = []


def read_trace(path: Path, model: str | None = None) -> Trace | list[Session]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"cannot read {path}: {error}; give an uncompressed UTF-8 file") from error
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip(" \t,;")]
    try:
        if not lines or not lines[0][1].startswith("{"):
            arrivals = list(_azure(lines))
        elif re.search(r'"turns"\s*:', lines[0][1]):
            return list(_sessions(lines))
        elif '"input_length"' in lines[0][1]:
            arrivals = list(_mooncake(lines))
        else:
            arrivals = list(_log(lines, model))
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from error
    if len(arrivals) < 2 or math.isinf((trace := Trace(arrivals)).rate):
        raise SetupError(f"{path} has no rate to replay; it needs requests that arrive at two or more different times")
    return trace


def _azure(lines: _Lines) -> Iterator[Arrival]:
    header = next((at for at, (_, line) in enumerate(lines) if "contexttokens" in line.lower()), None)
    if header is None:
        raise ValueError(
            "not a trace; give Mooncake's JSON lines, agents' sessions, the router's request log, "
            "or a CSV file with the columns TIMESTAMP, ContextTokens and GeneratedTokens"
        )
    delimiter = max(",;\t", key=lines[header][1].count)
    names = [name.strip().lower() for name in next(csv.reader([lines[header][1]], delimiter=delimiter))]
    if missing := [name for name in _AZURE_COLUMNS if name not in names]:
        raise ValueError(f"line {lines[header][0]} names no column {missing[0]}; add it")
    for number, line in lines[header + 1 :]:
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if any(cells[len(names) :]):
                raise ValueError
            time, *lengths = (cells[names.index(name)].strip() for name in _AZURE_COLUMNS)
            prompt_tokens, output_tokens = map(_whole_number, lengths)
            yield Arrival(_seconds(time), max(1, prompt_tokens), max(1, output_tokens))
        except (ValueError, IndexError, csv.Error) as error:
            raise ValueError(
                f"line {number} is {quote(line)}; write a time like 2023-11-16 18:15:46.68 and two plain whole numbers"
            ) from error


def _whole_number(text: str) -> int:
    if not re.fullmatch(r"\d{1,8}(\.00?)?", text):  # 1.000 could be a thousand
        raise ValueError
    return int(float(text))


def _seconds(text: str) -> float:
    time = datetime.fromisoformat(text)
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _mooncake(lines: _Lines) -> Iterator[Arrival]:
    for row in _decoded(lines, _Mooncake):
        blocks = [_MOONCAKE_PARTS * block + part for block in row.hash_ids for part in range(_MOONCAKE_PARTS)]
        del blocks[row.input_length // BLOCK_TOKENS :]
        lengths = max(1, row.input_length), max(1, row.output_length)
        yield Arrival(row.timestamp / 1000, *lengths, blocks=blocks, session=_beginning(blocks))


def _beginning(blocks: Sequence[int]) -> Hashable:
    """Stands for the conversation, in a trace that names none."""
    return blocks[_SESSION_BLOCKS - 1] if len(blocks) >= _SESSION_BLOCKS else None


def _sessions(lines: _Lines) -> Iterator[Session]:
    for row in _decoded(lines, _Session):
        turns = [Turn(max(1, prompt), max(1, output), shared, gap_s) for prompt, output, shared, gap_s in row.turns]
        yield Session(row.system, turns)


def _log(lines: _Lines, model: str | None) -> Iterator[Arrival]:
    rows = [row for row in _decoded(lines, _Logged) if row.prompt_tokens]
    models = {row.model for row in rows}
    if model is None and len(models) > 1:
        raise ValueError(f"it holds requests for {', '.join(map(quote, sorted(models)))}; choose one with --model")
    if model is not None and model not in models:
        raise ValueError(f"it holds no request for {quote(model)}; {suggest(model, models)}")
    rows = [row for row in rows if model in (None, row.model)]
    # A request that was turned away is demand too, and leaving it out would hide the overload.
    usual_tokens = round(fmean([row.output_tokens for row in rows if row.outcome == "ok"] or [1]))
    for row in rows:
        made = row.output_tokens or (1 if row.outcome == "ok" else min(usual_tokens, row.max_tokens or usual_tokens))
        lengths, session = (row.prompt_tokens, max(1, made), row.max_tokens), row.adapter or _beginning(row.blocks)
        yield Arrival(row.time, *lengths, row.adapter, row.blocks, row.tenant, row.priority, session)


def _decoded[Row](lines: _Lines, kind: type[Row]) -> Iterator[Row]:
    decoder = msgspec.json.Decoder(kind, strict=False)
    for number, line in lines:
        try:
            yield decoder.decode(line)
        except msgspec.DecodeError as error:
            raise ValueError(f"line {number} is {quote(line)}: {error}; mend or remove it") from error
