"""Autotuning: time an op's variants on the GPU, and cache the name of the fastest on disk.

`triton.autotune` is not used, because the variants also include cuBLAS, SDPA and flash-attn.
"""

import hashlib
import logging
import os
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from optica import __version__
from optica.errors import InputError, KernelError
from optica.utils.filesystem import read_json, write_json

Variants = Mapping[str, Callable[[], Tensor]]

# The relative L2 distance from the first variant. Correct bfloat16 results differ by a tenth of it.
_MAX_RELATIVE_ERROR = 0.02
_TIMED_RUN_COUNT = 5
_MIN_QUEUEING_DELAY_CYCLES = 5_000_000
_DELAY_CYCLES_PER_HOST_SECOND = 4e9  # twice the host's time, at a GPU clock of 2 GHz

log = logging.getLogger(__name__)
_tuned_variants: dict[Hashable, str] = {}
_forced_variant: ContextVar[str | None] = ContextVar("forced_variant", default=None)


class TileConfig(NamedTuple):
    """The tile of one Triton program. The field names are the kernel's keyword arguments."""

    BLOCK_TOKENS: int  # output rows
    BLOCK_CHANNELS: int  # output columns
    BLOCK_K: int  # the step along the reduction dimension
    num_warps: int
    num_stages: int

    @property
    def name(self) -> str:
        """The variant's name, such as "128x128x32"."""
        return f"{self.BLOCK_TOKENS}x{self.BLOCK_CHANNELS}x{self.BLOCK_K}"


def get_cache_directory() -> Path:
    """Return `OPTICA_CACHE`, or else the directory `optica` in the user's cache directory."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return Path(os.environ.get("OPTICA_CACHE") or user_cache / "optica")


@contextmanager
def force_variant(variant: str | None) -> Iterator[None]:
    """Make every op that has `variant` use it in this context. None selects autotuning.

    Other threads are not affected. Autograd runs a CUDA backward pass on another thread, so an op
    that autotunes there saves `get_forced_variant()` in its forward pass.
    """
    token = _forced_variant.set(variant)
    try:
        yield
    finally:
        _forced_variant.reset(token)


def get_forced_variant() -> str | None:
    """Return the variant of the innermost `force_variant` on this thread, or None."""
    return _forced_variant.get()


@contextmanager
def isolate_from_autograd() -> Iterator[None]:
    """Hide work inside a caller's forward pass from its graph and activation checkpointing."""
    default_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.no_grad(), default_hooks:
        yield


def choose_variant(
    problem_key: Hashable,
    variants: Variants,
    device: torch.device,
    max_relative_error: float = _MAX_RELATIVE_ERROR,
) -> str:
    """Return the name of the fastest variant, and time the variants if it is not cached.

    Args:
        problem_key: The op's name, and every size and option that its speed depends on.
        variants: A function that runs each variant. The first must run on every GPU: it is
            returned when timing is impossible, and with deterministic algorithms.
        device: The device that the variants run on.
        max_relative_error: The relative L2 distance from the first variant that excludes another.
    """
    default_variant = next(iter(variants))
    forced_variant = _forced_variant.get()
    if forced_variant is not None and forced_variant in variants:
        return forced_variant
    if len(variants) == 1 or torch.are_deterministic_algorithms_enabled():
        return default_variant
    key = (problem_key, *variants)
    if (device, key) not in _tuned_variants and _can_time(device):
        disk_key = repr((_get_gpu_name_and_versions(device), key))
        fastest_variant = _load_or_autotune(disk_key, variants, device, max_relative_error)
        if fastest_variant is not None:
            _tuned_variants[device, key] = fastest_variant
    return _tuned_variants.get((device, key), default_variant)


def _load_or_autotune(
    disk_key: str, variants: Variants, device: torch.device, max_relative_error: float
) -> str | None:
    # Each key has its own file, so that processes that autotune concurrently need no lock.
    digest = hashlib.sha256(disk_key.encode()).hexdigest()[:24]
    path = get_cache_directory() / f"{digest}.json"
    with suppress(InputError, OSError):
        cached_variant = str(read_json(path).get("choice"))
        if cached_variant in variants:
            return cached_variant
    with isolate_from_autograd():
        milliseconds = _time_correct_variants(variants, device, max_relative_error)
    if not milliseconds:  # the inputs are not finite, so no variant can be checked
        return None
    fastest_variant = min(milliseconds, key=milliseconds.__getitem__)
    with suppress(OSError):  # if the directory is read-only, the next process autotunes again
        write_json(path, {"choice": fastest_variant, "job": disk_key, "milliseconds": milliseconds})
    return fastest_variant


def _time_correct_variants(
    variants: Variants, device: torch.device, max_relative_error: float
) -> dict[str, float]:
    """Return the milliseconds of each variant that runs on `device` and agrees with the first."""
    run_default_variant = next(iter(variants.values()))
    expected = run_default_variant().float()
    milliseconds = {}
    for name, run_variant in variants.items():
        try:
            if (run_variant() - expected).norm() <= max_relative_error * expected.norm():
                milliseconds[name] = _measure_milliseconds(run_variant, device)
            elif expected.isfinite().all():
                log.warning("autotuning excludes the variant %s: its result is incorrect", name)
        except Exception as error:  # Triton, cuDNN and flash-attn raise different types
            _check_device_is_usable(device, name)
            log.info("autotuning excludes the variant %s: %s", name, error)
    return milliseconds


def _check_device_is_usable(device: torch.device, failed_variant: str) -> None:
    """Raise a KernelError after a sticky CUDA error, which every later op would report."""
    if device.type != "cuda":
        return
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        raise KernelError(
            f"the variant {failed_variant} caused a CUDA error on {device} during autotuning: "
            f"{error}. Please report this with the output of `optica doctor`. "
            "OPTICA_BACKEND=reference runs without the kernels"
        ) from error


def _can_time(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def _get_gpu_name_and_versions(device: torch.device) -> tuple[str, ...]:
    import triton

    return torch.cuda.get_device_name(device), torch.__version__, triton.__version__, __version__


def _measure_milliseconds(function: Callable[[], Tensor], device: torch.device) -> float:
    """Return the median GPU time. Host time is excluded, because a CUDA graph removes it."""
    event_pairs = [
        (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
        for _ in range(_TIMED_RUN_COUNT)
    ]
    with torch.cuda.device(device):
        # A variant of several ops can take longer to launch than the minimum delay.
        launch_start_time = time.perf_counter()
        function()
        host_seconds = time.perf_counter() - launch_start_time
        host_cycles = int(host_seconds * _DELAY_CYCLES_PER_HOST_SECOND)
        delay_cycles = max(_MIN_QUEUEING_DELAY_CYCLES, host_cycles)
        for start, end in event_pairs:
            torch.cuda._sleep(delay_cycles)  # the host queues the launches meanwhile
            start.record()
            function()
            end.record()
    end.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in event_pairs)
