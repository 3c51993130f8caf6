"""Timing of a function, and measurement of the device's peak rates."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from optica.bench.case import BenchmarkConfig
from optica.ops.fp8 import fp8_linear, quantize
from optica.profiling.gpu_monitor import PeakRates

_MIN_WALL_CLOCK_SECONDS = 0.02  # a shorter run on a GPU is timed with CUDA events
_TIME_BUDGET_SECONDS = 5.0  # a function is not run again after this total time


def time_once(
    function: Callable[[], object], device: torch.device, wait_for_device: bool = True
) -> float:
    """Return the wall-clock seconds of one call, which starts on an idle device.

    With `wait_for_device`, the time includes the work that the call leaves queued on the device.
    """
    device_module = torch.get_device_module(device)
    device_module.synchronize(device)
    start_time = time.perf_counter()
    function()
    if wait_for_device:
        device_module.synchronize(device)
    return time.perf_counter() - start_time


def time_repeatedly(
    function: Callable[[], object], config: BenchmarkConfig, wait_for_device: bool = True
) -> list[float]:
    """Return the seconds of each of several calls. The caller must have warmed `function` up.

    A short function on a GPU is timed with CUDA events, and the L2 cache is flushed between calls.
    """
    device = config.device
    durations = [time_once(function, device, wait_for_device)]
    if device.type == "cuda" and wait_for_device and durations[0] < _MIN_WALL_CLOCK_SECONDS:
        from triton.testing import do_bench

        durations_ms = do_bench(function, warmup=10, rep=50, return_mode="all")
        return [milliseconds / 1000 for milliseconds in durations_ms]
    while sum(durations) < _TIME_BUDGET_SECONDS and len(durations) < config.max_runs:
        durations.append(time_once(function, device, wait_for_device))
    return durations


def measure_peak_rates(config: BenchmarkConfig) -> PeakRates:
    """Time a large GEMM and a large copy on random values, which consume the most power."""

    def measure_seconds(function: Callable[[], object]) -> float:
        function()  # warm-up
        return statistics.median(time_repeatedly(function, config))

    size = config.scale.gemm_size
    gemm_flops = 2 * size**3
    matrix = torch.randn(size, size, dtype=config.dtype, device=config.device)
    flops_per_second = gemm_flops / measure_seconds(lambda: matrix @ matrix.T)

    fp8_flops_per_second = flops_per_second
    if config.device.type == "cuda" and config.has_fp8:
        quantized = quantize.reference(matrix)
        run_fp8_gemm = partial(fp8_linear.kernel, quantized, quantized, None)
        with suppress(RuntimeError):  # the FP8 cases will fail too, and report the cause
            fp8_flops_per_second = gemm_flops / measure_seconds(run_fp8_gemm)

    source = matrix.repeat(8, 1)
    run_copy = partial(torch.empty_like(source).copy_, source)
    bytes_per_second = 2 * source.nbytes / measure_seconds(run_copy)
    return PeakRates(flops=flops_per_second, fp8_flops=fp8_flops_per_second, bytes=bytes_per_second)
