"""The placement and memory tables that `check` and every start print."""

import re

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from router.plan import Gpu, ModelPlan, Plan, WorkerPlan
from router.supervisor.budgets import claim_bytes, devices
from router.supervisor.footprint import gib
from router.supervisor.placement import labels


def show_plan(plan: Plan, console: Console) -> None:
    workers = [(model, worker) for model in plan.models for worker in model.workers]
    placement = [[worker.id, model.engine, _where(worker, plan.gpus), *_limits(worker)] for model, worker in workers]
    _table(console, "Placement", ["Worker", "Engine", "Runs on"], ["Batch", "Max tokens", "Adapters"], placement)
    memory = [row for _, worker in workers if (row := _memory(worker))]
    sizes = ["Weights", "Runtime", "Adapters", "KV cache", "Budget", "KV tokens"]
    _table(console, "Memory plan (estimated GiB on each of a worker's GPUs)", ["Worker"], sizes, memory)
    adapters = [row for _, worker in workers if (row := _slots(worker))]
    _table(console, "Adapter slots", ["Worker"], ["GPU", "Host", "Lifetime", "Rank of a slot", "Max rank"], adapters)
    host = [row for _, worker in workers if (row := _host_memory(worker))]
    title = f"Host memory (GiB for each worker; {gib(plan.host.free_bytes)} of {gib(plan.host.total_bytes)} free)"
    _table(console, title, ["Worker"], ["Adapters", "KV cache", "KV tokens"], host)
    gpus = [[gpu.label, gpu.name, gib(gpu.total_bytes), gib(gpu.free_bytes), _planned(gpu, plan)] for gpu in plan.gpus]
    _table(console, "GPUs (GiB)", ["GPU", "Name"], ["Total", "Free", "Budgeted"], gpus)
    for note in [f"{model.name}: {note}" for model in plan.models for note in model.notes] + plan.notes:
        console.print(Text.assemble(("Note: ", "yellow"), note))


def _table(console: Console, title: str, words: list[str], numbers: list[str], rows: list[list[str]]) -> None:
    if not rows:
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in words:
        table.add_column(header, overflow="fold")
    for header in numbers:
        table.add_column(header, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))  # as Text, a name is never read as markup
    console.print(Text(title, "bold"), table, "", sep="\n")


def public_url(url: str) -> str:
    """Without a password, or a query that may hold a key."""
    scheme, mark, rest = url.partition("://") if "://" in url else ("", "", url)
    return scheme + mark + re.split(r"[?#]", rest)[0].rpartition("@")[2]


def _where(worker: WorkerPlan, gpus: list[Gpu]) -> str:
    if worker.url:
        return public_url(worker.url)
    if not worker.gpus:
        spec = worker.spec
        return f"CPU, {spec.ranks} x {spec.threads} threads" if spec and spec.ranks * spec.threads > 1 else "CPU"
    names = labels(devices(worker, gpus)) or ",".join(map(str, worker.gpus))
    return f"GPU {names}" + ("" if len(worker.gpus) == 1 else " (NVLink)" if worker.nvlink else " (PCIe)")


def _limits(worker: WorkerPlan) -> list[str]:
    if not (spec := worker.spec):
        return ["-"] * 3
    return [str(spec.max_batch_size), f"{spec.max_seq_len:,}", "on" if spec.slots else "off"]


def _memory(worker: WorkerPlan) -> list[str]:
    if not ((memory := worker.memory) and (spec := worker.spec)):
        return []
    parts = memory.weights_bytes, memory.runtime_bytes, memory.adapters_bytes, memory.kv_cache_bytes
    tokens = f"{'~' if spec.kv_cache_fraction else ''}{spec.kv_cache_tokens:,}"
    return [worker.id, *map(gib, parts), gib(spec.gpu_memory_bytes or 0), tokens]


def _slots(worker: WorkerPlan) -> list[str]:
    if not (worker.spec and (slots := worker.spec.slots)):
        return []
    return [worker.id, *map(str, (slots.gpu, slots.host, slots.lifetime or "-", slots.rank, slots.max_rank))]


def _host_memory(worker: WorkerPlan) -> list[str]:
    if not (spec := worker.spec) or not (worker.memory or spec.host_kv_cache_tokens):
        return []
    memory = worker.memory
    sizes = [gib(memory.host_adapters_bytes), gib(memory.host_kv_cache_bytes)] if memory else ["-", "-"]
    return [worker.id, *sizes, f"{spec.host_kv_cache_tokens:,}" if spec.host_kv_cache_tokens else "off"]


def _planned(gpu: Gpu, plan: Plan) -> str:
    def claims(model: ModelPlan) -> list[int | None]:
        return [claim_bytes(model, worker) for worker in model.workers if devices(worker, [gpu])]

    sizes = [size for model in plan.models for size in claims(model)]
    return "all" if None in sizes else gib(sum(filter(None, sizes)))
