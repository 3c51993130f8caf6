"""A step's throughput and model FLOPs utilization (MFU), and rank 0's memory and power."""

import resource
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from optica.distributed.context import DistributedContext
from optica.profiling.gpu_monitor import GpuMonitor, get_peak_flops


class ThroughputMonitor:
    """Measurements of each step. Only rank 0 takes them, since only it logs."""

    def __init__(self, device: torch.device, distributed: DistributedContext) -> None:
        self._device = device
        self._world_size = distributed.world_size
        self._gpu_monitor = GpuMonitor(device) if distributed.rank == 0 else None

    @contextmanager
    def measure_step(
        self, sample_count: int, count_sample_flops: Callable[[], float]
    ) -> Iterator[dict[str, float]]:
        """Time the block, and yield a dict that is filled with its metrics when it ends.

        Args:
            sample_count: The step's global batch size.
            count_sample_flops: Returns one sample's FLOPs. Counting traces the model, so it is
                called only if the GPU's peak FLOP/s is known, which MFU needs.
        """
        metrics: dict[str, float] = {}
        if self._gpu_monitor is None:
            yield metrics
            return
        peak_flops = self._world_size * (get_peak_flops(self._gpu_monitor.name) or 0)
        step_flops = sample_count * count_sample_flops() if peak_flops else 0
        start_time = time.monotonic()
        with self._gpu_monitor.sample_medians() as medians:
            yield metrics
        seconds = time.monotonic() - start_time
        metrics["samples_per_second"] = round(sample_count / seconds, 3)
        if step_flops:
            metrics["mfu"] = round(step_flops / seconds / peak_flops, 4)
        metrics["memory_gb"] = round(self._get_peak_memory_bytes() / 1e9, 3)
        if medians:
            metrics["watts"] = round(medians["watts"], 1)

    def _get_peak_memory_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
