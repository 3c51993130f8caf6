"""The epilogue of a conv of the tiny VAE: bias, residual and ReLU."""

import math
from typing import Any

from torch import Tensor

from optica.ops import launch
from optica.ops.op import Op, make_fake_like_inputs, register_torch_op
from optica.ops.sample_inputs import SampleInputFactory
from optica.ops.shapes import check_rank, check_shape

# The kernel sees rows of this many channels, so that one compilation serves every layer.
_ROW_LENGTH = 64
_ROWS_PER_PROGRAM = 64
_SAMPLE_CHANNELS = 128
_FRAME_AXES = ("frames", "height", "width", "channels")


def _check_shapes(x: Tensor, bias: Tensor, residual: Tensor | None) -> None:
    shape = check_rank("x", x, _FRAME_AXES)
    check_shape("bias", bias, (shape[3],))
    check_shape("residual", residual, shape)


def _run_reference(x: Tensor, bias: Tensor, residual: Tensor | None) -> Tensor:
    """Compute ReLU(x + bias + residual).

    Args:
        x: A conv's output, (frames, height, width, channels).
        bias: (channels,).
        residual: None, or a tensor like `x`.
    """
    total = x + bias
    if residual is not None:
        total += residual
    return total.relu_()


@register_torch_op("bias_relu", fake=make_fake_like_inputs(1))
def _forward_op(x: Tensor, bias: Tensor, residual: Tensor | None) -> Tensor:
    output = x.new_empty(x.shape)
    row_count = x.numel() // _ROW_LENGTH
    launch.launch_triton(
        "bias_relu",
        math.ceil(row_count / _ROWS_PER_PROGRAM),
        *map(launch.make_contiguous_aligned, (x, bias, residual)),
        output,
        row_count,
        len(bias) // _ROW_LENGTH,
        BLOCK_ROWS=_ROWS_PER_PROGRAM,
        ROW_LENGTH=_ROW_LENGTH,
        num_warps=8,
    )
    return output


def _run_kernel(x: Tensor, bias: Tensor, residual: Tensor | None) -> Tensor:
    return _forward_op(x, bias, residual)


def _get_requirements(x: Tensor, *_: object) -> dict[str, bool]:
    requirement = f"a channel count that is a multiple of {_ROW_LENGTH}"
    return launch.get_triton_requirements(x) | {requirement: x.shape[3] % _ROW_LENGTH == 0}


def _build_sample_inputs(factory: SampleInputFactory) -> tuple[Any, ...]:
    """Build frames with about as many elements as an activation has."""
    shape = factory.shape
    height = shape.slot_count * shape.token_count
    size = (shape.batch_size, height, math.ceil(shape.width / _SAMPLE_CHANNELS), _SAMPLE_CHANNELS)
    x = factory.sample_normal(*size)
    return x, factory.sample_normal(_SAMPLE_CHANNELS), factory.sample_normal(*size)


bias_relu = Op(
    name="bias_relu",
    reference=_run_reference,
    kernel=_run_kernel,
    check_shapes=_check_shapes,
    get_requirements=_get_requirements,
    build_sample_inputs=_build_sample_inputs,
    differentiable=False,
)
