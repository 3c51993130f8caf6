"""The data of `optica doctor`: software versions, and a check of every kernel."""

import platform
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch

from optica import __version__
from optica.ops import launch
from optica.ops.autotune import get_cache_directory
from optica.ops.backend import get_backend
from optica.ops.checks import RelativeErrors, check_kernel
from optica.ops.op import make_sample_inputs
from optica.ops.registry import format_pass_name, list_op_passes
from optica.ops.sample_inputs import CHECKED_SHAPES, OpShape
from optica.ops.sdpa import import_flash_attn
from optica.profiling.gpu_monitor import get_package_version

_REPORTED_PACKAGES = ("torch", "triton", "safetensors", "av", "diffusers", "transformers")


class KernelCheckResult(NamedTuple):
    """The outcome of checking one pass of one op at one shape."""

    pass_name: str
    shape: OpShape
    outcome: RelativeErrors | Exception


def check_all_kernels(device: torch.device) -> Iterator[KernelCheckResult]:
    """Check each pass of each op that `device` supports, and continue after a failure."""
    for (op, gradients), shape in product(list_op_passes(), CHECKED_SHAPES):
        if launch.get_unavailable_reason(device, op.capability):
            continue
        outcome: RelativeErrors | Exception
        try:
            args = make_sample_inputs(op, shape, device, training=gradients)
            outcome = check_kernel(op, args, gradients=gradients)
        except Exception as error:  # Triton's compiler and the driver raise their own types
            outcome = error.with_traceback(None)  # the traceback would retain the GPU tensors
        yield KernelCheckResult(format_pass_name(op, gradients), shape, outcome)


def describe_environment(device: torch.device) -> list[tuple[str, str]]:
    """Return a label and a value for each version and setting that affects the kernels."""
    rows = [
        ("optica", __version__),
        ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        *((name, get_package_version(name) or "not installed") for name in _REPORTED_PACKAGES),
        ("torch's CUDA", torch.version.cuda or "none: this is a CPU build of torch"),
        ("device", _describe_hardware(device)),
        ("kernels", launch.get_build_status()),
        ("backend", get_backend()),
        ("softmax", "the fastest of torch's SDPA and flash-attn, timed on the GPU"),
    ]
    for module_name, function_or_error in import_flash_attn().items():
        status = "installed, and untested" if callable(function_or_error) else function_or_error
        rows.append(("flash-attn", f"{module_name}: {status}"))
    rows.append(("autotune cache", str(get_cache_directory())))
    return rows


def _describe_hardware(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{device}, {torch.get_num_threads()} threads"
    gpu = torch.cuda.get_device_properties(device)
    return (
        f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs, "
        f"{gpu.total_memory / 2**30:.0f} GiB"
    )
