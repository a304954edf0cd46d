import inspect
import os
import subprocess
import sys

import pynvml
import pytest

from router.core.errors import SetupError
from router.supervisor import gpus as discovery
from router.supervisor.gpus import find_gpus
from tests.standins.nvml import pynvml as standin
from tests.support.gpus import GIB, gpu_environment, host, uuid


def found():
    return [gpu.label for gpu in find_gpus()]


def test_the_standin_has_the_real_names_values_and_signatures():
    for name, ours in vars(standin).items():
        if name.startswith("NVML_"):
            assert getattr(pynvml, name) == ours, name
        elif name.startswith("nvml"):
            real = inspect.signature(getattr(pynvml, name))
            assert len(real.parameters) == len(inspect.signature(ours).parameters), name


def test_the_standin_works_in_another_process():
    code = "from router.supervisor.gpus import find_gpus; print(len(find_gpus()))"
    environment = os.environ | gpu_environment(host(3))
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"3\n"


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("2,3", ["2", "3"]),
        ("3, 1", ["3", "1"]),
        ("0,2,-1,1", ["0", "2"]),
        ("1,9,2", ["1"]),
        ("1,", ["1"]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        (f"{uuid(5)},{uuid(4)[:8]}", ["5", "4"]),
        (f"{uuid(7, 1)},{uuid(7, 0)}", ["7:1", "7:0"]),
        ("7", ["7:0", "7:1"]),
    ],
)
def test_the_parents_mask_is_respected(gpus, monkeypatch, mask, expected):
    gpus(mig={7: 2})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert found() == expected


@pytest.mark.parametrize(("mask", "cause"), [("8", "'8'"), ("GPU-", "not one GPU"), ("1,1", "twice")])
def test_a_mistaken_mask_does_not_fall_back_to_the_cpu(monkeypatch, mask, cause):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    with pytest.raises(SetupError, match=cause):
        find_gpus()


def test_numbers_are_ambiguous_among_different_kinds_of_gpu(gpus, monkeypatch):
    gpus(names={0: "NVIDIA T400"})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(SetupError, match="PCI_BUS_ID"):
        find_gpus()
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert found() == ["0"]


def test_no_driver_means_no_gpus_but_a_broken_one_is_an_error(gpus, monkeypatch, tmp_path):
    monkeypatch.setattr(discovery, "PCI_DEVICES", tmp_path)
    for error in pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
        gpus(init_error=error)
        assert found() == []
    (tmp_path / "0000:01:00.0").mkdir()
    (tmp_path / "0000:01:00.0/vendor").write_text("0x10de\n")
    for error in pynvml.NVML_ERROR_DRIVER_NOT_LOADED, pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        gpus(init_error=error)
        with pytest.raises(SetupError, match="driver does not work"):
            find_gpus()


def test_a_lost_gpu_is_an_error_unless_it_is_masked_out(gpus, monkeypatch):
    gpus(lost=[1])
    with pytest.raises(SetupError, match="driver does not work"):
        find_gpus()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,2")
    assert found() == ["0", "2"]


def test_a_virtual_machine_may_withhold_the_topology(gpus):
    gpus(2, used={1: 30}, unsupported=["GetMigMode", "GetP2PStatus", "GetTopologyCommonAncestor"])
    assert [(gpu.free_bytes, gpu.nvlink) for gpu in find_gpus()] == [(80 * GIB, []), (50 * GIB, [])]
