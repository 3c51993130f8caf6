"""Kernel launches, and the device queries and argument preparation that they need.

The CUDA extension `optica._C` takes addresses and a stream, so it does not link against torch.
"""

import functools
import importlib
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optica.errors import KernelError
from optica.ops.nested import list_tensors

MAX_GRID_SIZE = 65535  # CUDA's limit on a grid's y and z
MAX_WIDTH = 4096  # a thread block that processes a token has at most 512 threads of 8 channels
AMPERE = (8, 0)
ADA = (8, 9)
HOPPER = (9, 0)
_GPU_DESCRIPTIONS = {
    AMPERE: "an Ampere GPU or later",
    ADA: "an FP8 GPU, Ada or later",
    HOPPER: "a Hopper GPU or later",
}
_ALIGNMENT_BYTES = 16
# Meta tensors have no device to query, so they use an H100's figures at Optica-2B's size.
_H100_SM_COUNT = 132
_META_OCCUPANCY = {"softmax_inputs_backward": 3}
_DEFAULT_META_OCCUPANCY = 2
_HAS_TRITON = importlib.util.find_spec("triton") is not None


class TiledTensor(NamedTuple):
    """A Triton kernel's argument that becomes a tensor descriptor, for TMA copies of its tiles.

    Loads out of bounds give zero, and such stores are dropped. The rows must be 16-byte aligned.
    Before Hopper, Triton compiles the copies to plain loads and stores.
    """

    tensor: Tensor
    tile_shape: tuple[int, ...]

    def create_descriptor(self) -> Any:
        """Return Triton's descriptor. A launch copies it by value, so a CUDA graph can hold it."""
        from triton.tools.tensor_descriptor import TensorDescriptor

        return TensorDescriptor.from_tensor(self.tensor, list(self.tile_shape))


KernelArgument = Tensor | TiledTensor | float | tuple[int, ...] | None
LaunchListener = Callable[[Sequence[KernelArgument], int], None]

# The extension compiled for the CPU. Only the tests' CUDA emulator sets this.
emulated_extension: ModuleType | None = None
_meta_launch_listeners: list[LaunchListener] = []


@functools.cache
def get_import_error() -> str | None:
    """Return why the CUDA extension cannot be imported and how to fix that, or None if it can."""
    try:
        importlib.import_module("optica._C")
    except ModuleNotFoundError:
        return (
            "Optica's CUDA kernels are not built. Put nvcc (CUDA 12.4 or later) on PATH and run "
            "`pip install -e .` in the source directory, or `pip install .` if you work outside it"
        )
    except ImportError as error:
        return f"Optica's CUDA kernels do not load ({error}). Reinstall Optica on this machine"
    return None


def get_build_status() -> str:
    """Return the CUDA version that the extension was built with, or else its import error."""
    if import_error := get_import_error():
        return import_error
    return f"built with CUDA {importlib.import_module('optica._C').cuda_version}"


def get_unavailable_reason(
    device: torch.device, capability: tuple[int, int] = AMPERE
) -> str | None:
    """Return why kernels that need the compute `capability` cannot run on `device`, or None."""
    if device.type == "cuda":
        if torch.cuda.get_device_capability(device) >= capability:
            return get_import_error()
        required = _GPU_DESCRIPTIONS[capability]
        return f"the kernels need {required}, not {torch.cuda.get_device_name(device)}"
    if device.type == "meta" or emulated_extension:
        return None
    return f"the kernels need a CUDA GPU, but the device is {device}"


def launch_cuda(name: str, *arguments: KernelArgument, flops: int = 0) -> None:
    """Launch a CUDA kernel on the device of its tensors, in torch's current stream.

    Args:
        name: A function of csrc/api.h.
        arguments: Its arguments before the stream. A tensor is passed as its address, None as a
            null pointer, and a tuple as a struct of ints.
        flops: The FLOPs of the kernel's GEMMs and convolutions, for the cost counter.
    """
    device = _get_common_device(arguments)
    if device.type == "meta":
        _notify_meta_listeners(arguments, flops)
        return
    values = [
        argument.data_ptr() if isinstance(argument, Tensor) else argument or 0
        for argument in arguments
    ]
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    _call_extension(name, device, *values, stream)


def _call_extension(name: str, device: torch.device, *values: object) -> Any:
    """Call the function `name` of csrc/api.h with `device` as the current device."""
    if device.type != "cuda":
        return getattr(emulated_extension, name)(*values)
    function = getattr(importlib.import_module("optica._C"), name)
    with torch.cuda.device(device):
        try:
            return function(*values)
        except RuntimeError as error:
            raise KernelError(
                f"{name} failed on {device}: {error}. `optica doctor` prints the software "
                "versions, and OPTICA_BACKEND=reference runs without the kernels"
            ) from error


def load_triton_kernel(name: str) -> Any:
    """Import the kernel `name` from optica/ops/triton/<name>.py, and with it Triton."""
    return getattr(importlib.import_module(f"optica.ops.triton.{name}"), name)


def launch_triton(
    name: str, program_count: int, *arguments: KernelArgument, flops: int = 0, **constants: int
) -> None:
    """Launch a Triton kernel on the device of its tensors, in torch's current stream.

    Args:
        name: A kernel of `optica.ops.triton`.
        program_count: The size of the one-dimensional launch grid.
        arguments: The kernel's run-time arguments.
        flops: The FLOPs of the kernel's GEMMs, for the cost counter.
        constants: Its `tl.constexpr` arguments, and compiler options such as `num_warps`.
    """
    device = _get_common_device(arguments)
    if device.type == "meta":
        _notify_meta_listeners(arguments, flops)
        return
    kernel = load_triton_kernel(name)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[(program_count,)](*create_descriptors(arguments), **constants)


def create_descriptors(arguments: Sequence[KernelArgument]) -> list[Any]:
    """Return `arguments` as Triton takes them, with a descriptor for each `TiledTensor`."""
    return [
        argument.create_descriptor() if isinstance(argument, TiledTensor) else argument
        for argument in arguments
    ]


@contextmanager
def observe_meta_launches(listener: LaunchListener) -> Iterator[None]:
    """Call `listener(arguments, flops)` for each launch on meta tensors in this context."""
    _meta_launch_listeners.append(listener)
    try:
        yield
    finally:
        _meta_launch_listeners.remove(listener)


def _notify_meta_listeners(arguments: Sequence[KernelArgument], flops: int) -> None:
    for listener in _meta_launch_listeners:
        listener(arguments, flops)


def _get_common_device(arguments: Sequence[KernelArgument]) -> torch.device:
    devices = [tensor.device for tensor in list_tensors(arguments)]
    for device in devices[1:]:
        if device != devices[0]:
            raise KernelError(
                f"a kernel's tensors must be on one device, got {devices[0]} and {device}"
            )
    return devices[0]


def get_triton_requirements(x: Tensor) -> dict[str, bool]:
    """Return the requirements of every Triton kernel, in the format of `Op.get_requirements`."""
    return {"Triton: `pip install triton`": _HAS_TRITON or x.is_meta}


def get_tokenwise_requirements(x: Tensor) -> dict[str, bool]:
    """Return the requirements on the (B, P, T, D) `x` of a kernel with a thread block per token."""
    batch_size, slot_count, _, width = x.shape
    is_width_supported = width % 8 == 0 and width <= MAX_WIDTH
    is_grid_supported = max(batch_size, slot_count) <= MAX_GRID_SIZE
    return {
        f"a width that is a multiple of 8, up to {MAX_WIDTH}": is_width_supported,
        f"a batch size and a slot count of at most {MAX_GRID_SIZE}": is_grid_supported,
    }


def is_aligned(tensor: Tensor) -> bool:
    """Return whether each row along the last dimension is contiguous and 16-byte aligned."""
    if tensor.stride(-1) != 1:
        return False
    offsets = (tensor.storage_offset(), *tensor.stride()[:-1])
    return all(offset * tensor.itemsize % _ALIGNMENT_BYTES == 0 for offset in offsets)


def make_contiguous_aligned[OptionalTensor: (Tensor, None, Tensor | None)](
    tensor: OptionalTensor, dtype: torch.dtype = torch.bfloat16
) -> OptionalTensor:
    """Return `tensor` in `dtype`, contiguous and 16-byte aligned. Copy it only if necessary."""
    if tensor is None:
        return None
    tensor = tensor.to(dtype).contiguous()
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT_BYTES else tensor


def get_token_stride(x: Tensor) -> int | None:
    """Return the stride between consecutive tokens of the (..., D) `x`, or None if it varies."""
    if x.is_contiguous():
        return x.shape[-1]
    axes = [(x.shape[axis], x.stride(axis)) for axis in range(x.ndim - 1) if x.shape[axis] > 1]
    for (_, outer_stride), (inner_size, inner_stride) in pairwise(axes):
        if outer_stride != inner_size * inner_stride:
            return None
    return axes[-1][1] if axes else x.shape[-1]


def make_tokens_aligned(*activations: Tensor) -> tuple[list[Tensor], int]:
    """Return `activations` in bfloat16 with 16-byte aligned tokens, and their common token stride.

    Column slices of one GEMM's output are not copied.
    """
    token_strides = {get_token_stride(x) for x in activations}
    are_aligned = all(
        x.dtype == torch.bfloat16 and is_aligned(x) and x.data_ptr() % _ALIGNMENT_BYTES == 0
        for x in activations
    )
    token_stride = token_strides.pop()
    if are_aligned and token_stride is not None and not token_strides:
        return list(activations), token_stride
    return [make_contiguous_aligned(x) for x in activations], activations[0].shape[-1]


def make_scales_aligned(*scales: Tensor) -> list[Tensor]:
    """Return each of `scales` in float32, contiguous and 16-byte aligned."""
    return [make_contiguous_aligned(tensor, torch.float32) for tensor in scales]


@functools.cache
def get_sm_count(device: torch.device) -> int:
    """Return the number of streaming multiprocessors. Any other device counts as an H100."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return _H100_SM_COUNT


@functools.cache
def get_occupancy(name: str, device: torch.device, *parameters: int) -> int:
    """Return how many blocks of the kernel `name` can be resident on one SM of `device`.

    `parameters` are those of its `get_<name>_occupancy` in csrc/api.h. Call this from the body of
    a torch op, which torch.compile does not trace.
    """
    if device.type == "meta":
        return _META_OCCUPANCY.get(name, _DEFAULT_META_OCCUPANCY)
    # If no block fits, the launch reports the cause.
    return max(1, _call_extension(f"get_{name}_occupancy", device, *parameters))


@functools.cache
def choose_split_count(
    range_count: int, token_count: int, overhead_tokens: int, device: torch.device, occupancy: int
) -> int:
    """Return the number of thread blocks per token range that minimizes the estimated time.

    Args:
        range_count: The number of independent token ranges.
        token_count: The length of the longest range.
        overhead_tokens: The fixed cost of a thread block, in units of one token's cost.
        device: The device whose SMs run the blocks.
        occupancy: The number of blocks that are resident on one SM.
    """
    blocks_per_wave = occupancy * get_sm_count(device)

    def estimate_time(split_count: int) -> float:
        wave_count = math.ceil(range_count * split_count / blocks_per_wave)
        return wave_count * (token_count / split_count + overhead_tokens)

    max_split_count = min(math.ceil(2 * token_count / overhead_tokens), blocks_per_wave)
    return min(range(1, max_split_count + 1), key=estimate_time)


def make_index_table(rows: Sequence[Any], device: torch.device) -> Tensor:
    """Copy `rows` to `device` as an int32 tensor, without synchronizing with the device."""
    return torch.tensor(rows, dtype=torch.int32, device="cpu").to(device, non_blocking=True)


def pack_head_sizes(x: Tensor, rope_table: Tensor, grid: Sequence[int]) -> tuple[int, ...]:
    """Return (B, P, grid rows, grid columns, H, d) of a (B, P, T, D) `x`, as csrc/api.h takes."""
    batch_size, slot_count, _, width = x.shape
    head_dim = 2 * rope_table.shape[1]
    return batch_size, slot_count, *grid, width // head_dim, head_dim


def round_up_to_power_of_two(size: int) -> int:
    """Return the smallest power of two that is at least `size`, as a Triton tile's side must be."""
    return 1 << (size - 1).bit_length()
