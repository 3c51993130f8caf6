"""The table of GPU peak rates, and sampling of a GPU's clocks and power through NVML."""

import logging
import platform
import re
import statistics
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from optica import __version__
from optica.ops.launch import get_build_status

_SAMPLING_INTERVAL_SECONDS = 0.02

log = logging.getLogger(__name__)


class PeakRates(NamedTuple):
    """A device's maximum rates per second. The field names are keys in `optica bench`'s JSON."""

    flops: float  # of a dense bfloat16 GEMM
    fp8_flops: float
    bytes: float


class GpuPlanningFigures(NamedTuple):
    """The figures from which memory budgets and roofline times are projected."""

    memory_bytes: int
    peak_rates: PeakRates


class GpuSpec(NamedTuple):
    """The published and assumed figures of one GPU model."""

    name_pattern: str  # a regular expression for the device's name after "NVIDIA "
    datasheet_flops: float  # dense bfloat16 FLOP/s, the denominator of MFU
    planning_figures: GpuPlanningFigures | None = None


# The PCIe and NVL models are slower, and are excluded. The H100's peak rates were measured, on
# large GEMMs and a large copy. The H20's are its reported peaks, which no kernel quite reaches.
GPU_SPECS = {
    "H100": GpuSpec(
        name_pattern=r"H100 (80GB HBM3|SXM.*)",
        datasheet_flops=989e12,
        planning_figures=GpuPlanningFigures(
            memory_bytes=80 * 2**30,
            peak_rates=PeakRates(flops=761e12, fp8_flops=1453e12, bytes=3.0e12),
        ),
    ),
    "H20": GpuSpec(
        name_pattern=r"H20(-3e)?",
        datasheet_flops=148e12,
        planning_figures=GpuPlanningFigures(
            memory_bytes=96 * 2**30,
            peak_rates=PeakRates(flops=148e12, fp8_flops=296e12, bytes=4.0e12),
        ),
    ),
    "H200": GpuSpec(name_pattern=r"H200", datasheet_flops=989e12),
}
PLANNING_GPUS = {
    name: spec.planning_figures for name, spec in GPU_SPECS.items() if spec.planning_figures
}


def get_peak_flops(device_name: str) -> float | None:
    """Return the datasheet's dense bfloat16 FLOP/s, or None if the device is not in the table."""
    for spec in GPU_SPECS.values():
        if re.fullmatch(f"(NVIDIA )?{spec.name_pattern}", device_name):
            return spec.datasheet_flops
    return None


def get_package_version(package: str) -> str | None:
    """Return the installed version of a distribution, or None, without importing it."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


class GpuMonitor:
    """A device's name, clocks and power. On a CPU or without NVML, only the name is available."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._nvml: Any = None
        self._handle: Any = None
        if device.type == "cuda":
            self.name = torch.cuda.get_device_name(device)
            self._initialize_nvml()
        else:
            self.name = f"{_read_cpu_name()}, threads: {torch.get_num_threads()}"

    def _initialize_nvml(self) -> None:
        try:
            import pynvml

            pynvml.nvmlInit()
            # NVML's device indices ignore CUDA_VISIBLE_DEVICES, so look the GPU up by UUID.
            uuid = f"GPU-{torch.cuda.get_device_properties(self.device).uuid}"
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            self._nvml = pynvml
            self._read_sample()  # raises if this GPU does not support one of the queries
        except Exception as error:  # the package may be absent, and NVML has its own error types
            self._nvml = None
            log.warning("GPU clocks and power are not reported: nvidia-ml-py failed: %s", error)

    def describe_device(self) -> dict[str, Any]:
        """Return the device's name and limits and the software versions, for a JSON report."""
        description: dict[str, Any] = {
            "name": self.name,
            "type": self.device.type,
            "optica": __version__,
            "kernels": get_build_status(),
            "python": platform.python_version(),
            **{name: get_package_version(name) for name in ("torch", "triton", "diffusers")},
        }
        nvml = self._nvml
        if nvml is not None:
            description |= {
                "driver": nvml.nvmlSystemGetDriverVersion(),
                "max_sm_mhz": nvml.nvmlDeviceGetMaxClockInfo(self._handle, nvml.NVML_CLOCK_SM),
                "power_limit_watts": nvml.nvmlDeviceGetEnforcedPowerLimit(self._handle) / 1000,
            }
        return description

    @contextmanager
    def sample_medians(self) -> Iterator[dict[str, float]]:
        """Sample the clocks and the power on a background thread, until the context exits.

        Yields:
            A dict that receives the median `sm_mhz`, `memory_mhz` and `watts` on exit. It stays
            empty without NVML.
        """
        medians: dict[str, float] = {}
        if self._nvml is None:
            yield medians
            return
        samples = []
        stop_event = threading.Event()

        def collect_samples() -> None:
            while not stop_event.wait(_SAMPLING_INTERVAL_SECONDS):
                samples.append(self._read_sample())

        thread = threading.Thread(target=collect_samples, daemon=True)
        thread.start()
        try:
            yield medians
        finally:
            stop_event.set()
            thread.join()
        samples.append(self._read_sample())
        for key in samples[0]:
            medians[key] = statistics.median(sample[key] for sample in samples)

    def _read_sample(self) -> dict[str, float]:
        nvml = self._nvml
        return {
            "sm_mhz": nvml.nvmlDeviceGetClockInfo(self._handle, nvml.NVML_CLOCK_SM),
            "memory_mhz": nvml.nvmlDeviceGetClockInfo(self._handle, nvml.NVML_CLOCK_MEM),
            "watts": nvml.nvmlDeviceGetPowerUsage(self._handle) / 1000,
        }


def _read_cpu_name() -> str:
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else platform.machine()
