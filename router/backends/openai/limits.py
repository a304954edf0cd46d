"""Asks a server what it has room for. Each kind tells a different part, and what it does not tell stays unknown."""

import re
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from router.core.messages import ServerLimits
from router.transport.http_client import Connection

_Count = Annotated[int, Meta(ge=0)] | None


class _SglangScheduler(Struct):
    effective_max_running_requests_per_dp: _Count = None


class _ServerInfo(Struct):
    """trtllm-serve has only the first, and SGLang the others."""

    max_batch_size: _Count = None
    max_running_requests: _Count = None
    max_total_num_tokens: _Count = None  # of one data-parallel rank
    internal_states: list[_SglangScheduler] = []  # one for each of those ranks
    disable_radix_cache: bool | None = None
    enable_lora: bool | None = None
    max_loras_per_batch: _Count = None
    max_device_loras: _Count = None  # its newer name
    max_lora_rank: _Count = None
    version: str = ""


class LlamaProps(Struct):
    total_slots: _Count = None
    media_marker: str = ""  # random for each process, so it shows a restart
    is_sleeping: bool = False


async def read_page[T](connection: Connection, path: str, kind: type[T]) -> T | None:
    """None if the server has no such page, or not in this form."""
    status, body = await connection.fetch(path)
    try:
        return msgspec.json.decode(body, type=kind) if status == 200 else None
    except ValueError:
        return None


async def read_limits(connection: Connection, kind: str | None, max_seq_len: int | None) -> ServerLimits:
    """Another router gives only its context length: it has a queue of its own, and knows its workers better."""
    if kind == "vllm":
        _, page = await connection.fetch("/metrics")
        return _from_vllm(page.decode(errors="replace"), max_seq_len)
    if kind == "sglang":
        info = await read_page(connection, "/server_info", _ServerInfo)
        info = info or await read_page(connection, "/get_server_info", _ServerInfo)  # its older name
        return _from_sglang(info or _ServerInfo(), max_seq_len)
    if kind == "trtllm-serve":
        info = await read_page(connection, "/server_info", _ServerInfo) or _ServerInfo()
        return ServerLimits(max_batch_size=info.max_batch_size, max_seq_len=max_seq_len, reserves_max_tokens=True)
    if kind == "llama.cpp":
        # It does not say whether its slots share one KV cache or have one each, until it overflows.
        props = await read_page(connection, "/props", LlamaProps) or LlamaProps()
        return ServerLimits(max_batch_size=props.total_slots, max_seq_len=max_seq_len)
    return ServerLimits(max_seq_len=max_seq_len)


def _from_vllm(metrics: str, max_seq_len: int | None) -> ServerLimits:
    engines = re.findall(r"^vllm:cache_config_info\{.*", metrics, re.MULTILINE)  # one for each data-parallel rank
    cache = engines[0] if engines else ""
    # The first is for one rank, and right for hybrid models too. Older releases have only blocks, summed over ranks.
    tokens = _label(cache, "kv_cache_size_tokens") * len(engines)
    tokens = tokens or _label(cache, "num_gpu_blocks") * _label(cache, "block_size")
    adapters = re.search(r"^vllm:lora_requests_info\{.*", metrics, re.MULTILINE)  # absent until its first request
    return ServerLimits(
        # A cache that cannot hold one sequence is a placeholder, in a model that keeps none.
        kv_cache_tokens=tokens if tokens >= (max_seq_len or 1) else None,
        max_seq_len=max_seq_len,
        prefix_cache='enable_prefix_caching="False"' not in cache if cache else None,
        gpu_slots=_label(adapters[0], "max_lora") * max(1, len(engines)) if adapters else None,
        gives_ids=True,
    )


def _label(series: str, name: str) -> int:
    found = re.search(rf'[{{,]{name}="(\d{{1,15}})"', series)
    return int(found[1]) if found else 0


def _from_sglang(info: _ServerInfo, max_seq_len: int | None) -> ServerLimits:
    ranks = info.internal_states
    batch = sum(rank.effective_max_running_requests_per_dp or 0 for rank in ranks)
    slots = (info.max_device_loras or info.max_loras_per_batch) if info.enable_lora else None
    return ServerLimits(
        max_batch_size=batch or info.max_running_requests,
        kv_cache_tokens=(info.max_total_num_tokens or 0) * max(1, len(ranks)) or None,
        max_seq_len=max_seq_len,
        prefix_cache=None if info.disable_radix_cache is None else not info.disable_radix_cache,
        gpu_slots=(slots or 0) * max(1, len(ranks)) or None,
        max_rank=info.max_lora_rank,
        version=info.version,
    )
