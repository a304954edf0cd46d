"""Hosts with GPUs, through the stand-in for NVML: `use_gpus` in this process, `gpu_environment` in another."""

import json
import os
from pathlib import Path

from router.supervisor import gpus as discovery
from tests.standins.nvml import pynvml

GIB = 2**30
SWITCH = [range(8)]  # NVSwitch: every GPU reaches every other


def uuid(index, mig=None):
    return f"GPU-{index:x}0a1b2c3-0000-4000-8000-000000000000" if mig is None else f"MIG-{index:x}{mig}d4e5f6-0000"


def host(count=8, gib=80, nvlink=SWITCH, numa=None, used=None, mig=None, names=None, lost=(), **faults):
    """`nvlink` lists the sets of linked GPUs; `used` (GiB), `mig` (how many devices) and `names` go by GPU number.

    The faults are `init_error`, an NVML code, and `unsupported`, call names such as "GetP2PStatus".
    """

    def device(index, part=None, parts=1):
        total = int(gib * GIB) // parts
        free = total - int((used or {}).get(index, 0) * GIB)
        name = (names or {}).get(index, "NVIDIA H100 80GB HBM3")
        return {"uuid": uuid(index, part), "name": name, "total": total, "free": free}

    def gpu(index):
        parts = (mig or {}).get(index, 0)
        return device(index) | {
            "island": next((n for n, linked in enumerate(nvlink) if index in linked), None),
            "numa": numa[index] if numa else index // 4,
            "mig": [device(index, part, parts) for part in range(parts)],
            "lost": index in lost,
        }

    return {"gpus": [gpu(index) for index in range(count)], "init_error": 0, "unsupported": []} | faults


def use_gpus(monkeypatch, layout):
    monkeypatch.setattr(discovery, "pynvml", pynvml)
    monkeypatch.setenv("NVML_STANDIN", json.dumps(layout))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)


def gpu_environment(layout):
    """Variables to add to a subprocess's environment."""
    path = [str(Path(pynvml.__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"NVML_STANDIN": json.dumps(layout), "PYTHONPATH": os.pathsep.join(path)}
