"""The table of GPU peak rates, and NVML sampling."""

from types import SimpleNamespace

import pynvml
import pytest
import torch

from optica.profiling.gpu_monitor import GpuMonitor, get_peak_flops


@pytest.mark.parametrize(
    "device_name, expected",
    [
        ("NVIDIA H20", 148e12),
        ("NVIDIA H200", 989e12),
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", None),
    ],
)
def test_peak_flops_matches_full_device_name(device_name, expected):
    assert get_peak_flops(device_name) == expected


def test_monitor_samples_gpu_selected_by_uuid(monkeypatch):
    fake_functions = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda uuid: {"GPU-abc": "handle"}[uuid],
        "nvmlDeviceGetClockInfo": lambda handle, clock: 1000 + clock,
        "nvmlDeviceGetPowerUsage": lambda handle: {"handle": 650_000}[handle],
    }
    for name, function in fake_functions.items():
        monkeypatch.setattr(pynvml, name, function)
    properties = SimpleNamespace(uuid="abc")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA H20")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    with GpuMonitor(torch.device("cuda")).sample_medians() as medians:
        pass
    assert medians == {"sm_mhz": 1001, "memory_mhz": 1002, "watts": 650}
