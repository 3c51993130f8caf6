"""The definition of a timed case, which `optica bench` and the pytest-benchmark suites share."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from optica.bench.workloads import SCALES, BenchmarkScale
from optica.ops import launch
from optica.profiling.cost_counter import KernelLaunch
from optica.utils.device import get_default_dtype

BenchmarkFunction = Callable[..., Any]


@dataclass(frozen=True)
class BenchmarkConfig:
    """The size, device and precision at which the cases are timed."""

    scale: BenchmarkScale
    device: torch.device
    dtype: torch.dtype
    compile: bool  # whether the baselines are also timed under torch.compile
    max_runs: int = 7
    profile: bool = False  # whether Optica's implementations are also profiled by kernel

    @classmethod
    def for_device(
        cls,
        device: torch.device,
        scale: str | None = None,
        compile: bool | None = None,
        profile: bool = False,
    ) -> "BenchmarkConfig":
        """Return the config for `device`. A CUDA device with an index becomes the current one.

        Args:
            device: The device to time on, in its default dtype.
            scale: A key of `SCALES`. The default is "full" on a GPU, and "small" on a CPU.
            compile: Whether to time compiled baselines. The default is True only on a GPU.
            profile: Whether to profile Optica's implementations by kernel.
        """
        is_gpu = device.type == "cuda"
        if is_gpu and device.index is not None:
            torch.cuda.set_device(device)
        default_scale = "full" if is_gpu else "small"
        return cls(
            scale=SCALES[scale or default_scale],
            device=device,
            dtype=get_default_dtype(device),
            compile=is_gpu if compile is None else compile,
            profile=profile,
        )

    @property
    def has_kernels(self) -> bool:
        """Whether the kernels can run on the device."""
        return launch.get_unavailable_reason(self.device) is None

    @property
    def has_fp8(self) -> bool:
        """Whether the FP8 kernels can run on the device."""
        return launch.get_unavailable_reason(self.device, launch.ADA) is None


@dataclass(frozen=True)
class Implementation:
    """One way of computing a case. `with implementation() as function` sets it up."""

    open_context: Callable[[], AbstractContextManager[BenchmarkFunction]]
    is_optica: bool = False  # false for a baseline
    fp8: bool = False
    variant: str | None = None  # the tile that is forced, if it is not autotuned

    def __call__(self) -> AbstractContextManager[BenchmarkFunction]:
        return self.open_context()

    @classmethod
    def from_function(
        cls, function: BenchmarkFunction, is_optica: bool = False
    ) -> "Implementation":
        """Wrap a function that needs no setup."""
        return cls(lambda: nullcontext(function), is_optica)

    @classmethod
    def from_factory(
        cls,
        build_function: Callable[[], BenchmarkFunction],
        is_optica: bool = False,
        fp8: bool = False,
    ) -> "Implementation":
        """Wrap a function that is built only when it is timed, since its state takes memory."""
        return cls(lambda: nullcontext(build_function()), is_optica, fp8)


@dataclass
class BenchmarkCase:
    """Implementations of one computation.

    Attributes:
        implementations: The implementations by display name. The first is the baseline.
        count_min_work: Returns the launches that an implementation needs at least, from which its
            MFU and its fraction of the roofline are computed.
        check_result: Takes an implementation's name, and returns its relative error or raises
            KernelError. By default, its result is compared with the baseline's.
        check_kwargs: Keyword arguments that shorten the run for that default comparison.
        frame_count: The number of frames that a run produces, if frames per second apply.
        synchronize: False if a run returns its result on the host, and leaves queued device work
            that must not be timed.
    """

    implementations: dict[str, Implementation]
    count_min_work: Callable[[Implementation], Sequence[KernelLaunch]] = lambda implementation: []
    check_result: Callable[[str], float] | None = None
    check_kwargs: dict[str, Any] = field(default_factory=dict)
    frame_count: int | None = None
    synchronize: bool = True


CaseFactories = dict[str, Callable[[], BenchmarkCase]]
