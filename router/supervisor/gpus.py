"""Finds the GPUs that this process may use, through NVML, which takes no memory on them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import pynvml

from router.core.errors import SetupError
from router.plan import Gpu

PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR = "0x10de"


def find_gpus() -> list[Gpu]:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = None if mask is None else [entry.strip() for entry in mask.split(",")]
    if entries and not entries[0].startswith(("GPU-", "MIG-")) and not entries[0].isdecimal():
        return []  # such as "" or -1: CUDA stops at the first entry that is no device
    try:
        pynvml.nvmlInit()
        try:
            return _visible_gpus(entries)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        no_card = error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED and not _has_nvidia_card()
        if no_card or error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return []
        raise SetupError(
            f"the NVIDIA driver does not work ({error}); see what nvidia-smi says. "
            "Set CUDA_VISIBLE_DEVICES to the GPUs that work, or to -1 to run on the CPU"
        ) from error


def _has_nvidia_card() -> bool:
    return any(path.read_text().strip() == _NVIDIA_VENDOR for path in PCI_DEVICES.glob("*/vendor"))


def _visible_gpus(entries: list[str] | None) -> list[Gpu]:
    handles, found = {}, []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handles[index] = pynvml.nvmlDeviceGetHandleByIndex(index)
            found += _devices(index, handles[index])
        except pynvml.NVMLError:
            if entries is None or str(index) in entries:  # a broken GPU that is masked out does no harm
                raise
    if handles and not found:
        raise SetupError("the GPUs are in MIG mode but have no MIG devices; create some, or turn MIG off")
    if entries is not None and found:
        found = _masked(found, entries, {gpu.uuid: pynvml.nvmlDeviceGetUUID(handles[gpu.index]) for gpu in found})
    whole = [gpu for gpu in found if gpu.mig is None]
    for gpu in whole:
        for other in whole:
            if other is not gpu:
                _measure_link(gpu, other.index, handles[gpu.index], handles[other.index])
    return found


def _devices(index: int, handle: object) -> list[Gpu]:
    """The GPU itself or, in MIG mode, its MIG devices."""
    mode = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [_describe(index, None, handle)]
    places = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    parts = [part for n in places if (part := _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, n))]
    return [_describe(index, number, part) for number, part in enumerate(parts)]


def _describe(index: int, mig: int | None, handle: object) -> Gpu:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        host = psutil.virtual_memory()  # an integrated GPU has no memory of its own
        total, free = host.total, host.available
    uuid, name = pynvml.nvmlDeviceGetUUID(handle), _optional(pynvml.nvmlDeviceGetName, handle) or "GPU"
    return Gpu(index=index, mig=mig, uuid=uuid, name=name, total_bytes=total, free_bytes=free)


def _measure_link(gpu: Gpu, other: int, *handles: object) -> None:
    # One question covers direct links, bridges and NVSwitch.
    if (
        _optional(pynvml.nvmlDeviceGetP2PStatus, *handles, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        == pynvml.NVML_P2P_STATUS_OK
    ):
        gpu.nvlink.append(other)
    gpu.distance[other] = _optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, *handles) or 0


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    """For facts that old drivers and virtual machines withhold, each with an error of its own choice."""
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


def _masked(gpus: list[Gpu], entries: list[str], parent_uuids: dict[str, str]) -> list[Gpu]:
    chosen: list[Gpu] = []
    for entry in entries:
        if entry.isdecimal():
            named = [gpu for gpu in gpus if gpu.index == int(entry)]
        elif entry.startswith("GPU-"):
            named = [gpu for gpu in gpus if parent_uuids[gpu.uuid].startswith(entry)]
            named = named if len({gpu.index for gpu in named}) == 1 else []
        else:
            named = [gpu for gpu in gpus if entry.startswith("MIG-") and gpu.uuid.startswith(entry)]
            named = named if len(named) == 1 else []
        if not named:
            break
        if named[0] in chosen:
            raise SetupError(f"CUDA_VISIBLE_DEVICES names GPU {named[0].label} twice; name it once")
        chosen += named
    if not chosen:
        raise SetupError(
            f"CUDA_VISIBLE_DEVICES starts with {entries[0]!r}, which is not one GPU of this host. "
            "Use a number or UUID from `nvidia-smi -L`, or -1 to run on the CPU"
        )
    mixed = len({gpu.name for gpu in gpus if gpu.mig is None}) > 1 and len(chosen) < len(gpus)
    if mixed and entries[0].isdecimal() and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        raise SetupError(
            "this host has different kinds of GPU, which CUDA and nvidia-smi may number differently. "
            "Put UUIDs in CUDA_VISIBLE_DEVICES, or set CUDA_DEVICE_ORDER=PCI_BUS_ID to mean nvidia-smi's numbers"
        )
    return chosen
