"""A stand-in for nvidia-ml-py. NVML_STANDIN holds the host's layout as JSON; tests/support/gpus.py writes it."""

import json
import os
from types import SimpleNamespace

NVML_ERROR_UNINITIALIZED = 1
NVML_ERROR_INVALID_ARGUMENT = 2
NVML_ERROR_NOT_SUPPORTED = 3
NVML_ERROR_NO_PERMISSION = 4
NVML_ERROR_NOT_FOUND = 6
NVML_ERROR_DRIVER_NOT_LOADED = 9
NVML_ERROR_LIBRARY_NOT_FOUND = 12
NVML_ERROR_GPU_IS_LOST = 15
NVML_ERROR_LIB_RM_VERSION_MISMATCH = 18
NVML_DEVICE_MIG_ENABLE = 1
NVML_P2P_CAPS_INDEX_NVLINK = 2
NVML_P2P_STATUS_OK = 0
NVML_P2P_STATUS_NOT_SUPPORTED = 5
NVML_TOPOLOGY_NODE = 40
NVML_TOPOLOGY_SYSTEM = 50

_layout = None


class NVMLError(Exception):
    def __init__(self, value):
        super().__init__(f"NVML error {value}")
        self.value = value


def _call(name):
    if _layout is None:
        raise NVMLError(NVML_ERROR_UNINITIALIZED)
    if name in _layout["unsupported"]:
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)


def nvmlInit():
    global _layout
    layout = json.loads(os.environ.get("NVML_STANDIN", "{}"))
    if error := layout.get("init_error", NVML_ERROR_LIBRARY_NOT_FOUND):
        raise NVMLError(error)
    _layout = layout


def nvmlShutdown():
    global _layout
    _call("Shutdown")
    _layout = None


def nvmlDeviceGetCount():
    _call("GetCount")
    return len(_layout["gpus"])


def nvmlDeviceGetHandleByIndex(index):
    _call("GetHandleByIndex")
    if _layout["gpus"][index]["lost"]:
        raise NVMLError(NVML_ERROR_GPU_IS_LOST)
    return _layout["gpus"][index]


def nvmlDeviceGetUUID(handle):
    _call("GetUUID")
    return handle["uuid"]


def nvmlDeviceGetName(handle):
    _call("GetName")
    return handle["name"]


def nvmlDeviceGetMemoryInfo(handle, version=None):
    _call("GetMemoryInfo")
    if handle.get("mig"):  # as in a container that was given only the MIG devices
        raise NVMLError(NVML_ERROR_NO_PERMISSION)
    return SimpleNamespace(total=handle["total"], free=handle["free"], used=handle["total"] - handle["free"])


def nvmlDeviceGetMigMode(device):
    _call("GetMigMode")
    return [int(bool(device["mig"]))] * 2


def nvmlDeviceGetMaxMigDeviceCount(device):
    _call("GetMaxMigDeviceCount")
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(device, index):
    _call("GetMigDeviceHandleByIndex")
    if index >= len(device["mig"]):
        raise NVMLError(NVML_ERROR_NOT_FOUND)
    return device["mig"][index]


def nvmlDeviceGetP2PStatus(device1, device2, p2pIndex):
    _call("GetP2PStatus")
    if p2pIndex != NVML_P2P_CAPS_INDEX_NVLINK:
        raise NVMLError(NVML_ERROR_INVALID_ARGUMENT)
    linked = device1["island"] is not None and device1["island"] == device2["island"]
    return NVML_P2P_STATUS_OK if linked else NVML_P2P_STATUS_NOT_SUPPORTED


def nvmlDeviceGetTopologyCommonAncestor(device1, device2):
    _call("GetTopologyCommonAncestor")
    return NVML_TOPOLOGY_NODE if device1["numa"] == device2["numa"] else NVML_TOPOLOGY_SYSTEM
