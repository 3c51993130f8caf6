"""The time that one call spends in each kernel, from torch's profiler."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.autograd import DeviceType

from optica.bench.timing import time_once


class KernelTime(NamedTuple):
    """The totals of one kernel. The field names are keys in `optica bench`'s JSON."""

    name: str
    seconds: float
    launches: int


def profile_kernels(function: Callable[[], object], device: torch.device) -> list[KernelTime]:
    """Return each kernel's total time in one warm call, slowest first. On a CPU, each torch op's.

    Kernels on different streams overlap, so the sum can exceed the wall-clock time.
    """
    is_gpu = device.type == "cuda"
    # Recording the host's ops too would slow the launches, and multiply the events to aggregate.
    activities = torch.profiler.ProfilerActivity
    activity = activities.CUDA if is_gpu else activities.CPU
    torch.get_device_module(device).synchronize(device)  # an earlier call may have left work queued
    with torch.profiler.profile(activities=[activity]) as profile:
        time_once(function, device)
    device_type = DeviceType.CUDA if is_gpu else DeviceType.CPU
    kernel_times = []
    for event in profile.key_averages():
        if event.device_type == device_type:
            microseconds = event.self_device_time_total if is_gpu else event.self_cpu_time_total
            kernel_times.append(KernelTime(event.key, microseconds / 1e6, event.count))
    return sorted(kernel_times, key=lambda kernel: kernel.seconds, reverse=True)
