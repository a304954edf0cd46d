"""The stand-in for nvidia-ml-py, with the calls that tell how busy a GPU is. Its units are NVML's."""

from types import SimpleNamespace

from tests.standins.nvml import pynvml as base


def __getattr__(name):
    return getattr(base, name)


def nvmlDeviceGetHandleByUUID(uuid):
    base._call("GetHandleByUUID")
    return next(gpu for gpu in base._layout["gpus"] if gpu["uuid"] == uuid)


def nvmlDeviceGetUtilizationRates(handle):
    return SimpleNamespace(gpu=75, memory=40)


def nvmlDeviceGetPowerUsage(handle):
    return 412_000


def nvmlDeviceGetPowerManagementLimit(handle):
    return 700_000


def nvmlDeviceGetTotalEnergyConsumption(handle):
    base._call("GetTotalEnergyConsumption")
    return 9_000_000
