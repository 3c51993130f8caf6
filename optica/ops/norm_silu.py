"""The steps between two convs of the Wan VAE: bias, shortcut, RMSNorm and SiLU."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from optica.ops import launch
from optica.ops.op import Op, register_torch_op
from optica.ops.sample_inputs import SampleInputFactory
from optica.ops.shapes import check_rank, check_shape, raise_shape_error

L2_NORM_EPS = 1e-12  # the lower bound of a pixel's L2 norm
_ELEMENTS_PER_PROGRAM = 4096
_MIN_VAE_CHANNELS = 96
_FRAME_AXES = ("frames", "height", "width", "channels")


class DeferredSum(NamedTuple):
    """A conv's channels-last output, with a bias and a shortcut that are not yet added to it."""

    value: Tensor  # (frames, height, width, channels)
    bias: Tensor | None = None
    shortcut: Tensor | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of `value`."""
        return self.value.dtype

    def compute_sum(self) -> Tensor:
        """Return `value + bias + shortcut`, without the terms that are None."""
        total = self.value if self.bias is None else self.value + self.bias
        return total if self.shortcut is None else total + self.shortcut


def _check_shapes(
    x: DeferredSum, weight: Tensor, return_sum: bool, past_frames: Tensor | None
) -> None:
    shape = check_rank("x.value", x.value, _FRAME_AXES)
    _, height, width, channels = shape
    check_shape("x.bias", x.bias, (channels,))
    check_shape("x.shortcut", x.shortcut, shape)
    if weight.ndim != 1 or weight.shape[0] < channels:
        raise_shape_error("weight", weight, f"(out_channels,) with out_channels >= {channels}")
    if past_frames is not None:
        frame_count = check_rank("past_frames", past_frames, _FRAME_AXES)[0]
        check_shape("past_frames", past_frames, (frame_count, height, width, weight.shape[0]))


def _run_reference(
    x: DeferredSum, weight: Tensor, return_sum: bool, past_frames: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Compute SiLU(weight * total / |total|) for each pixel, where `total` is the sum of `x`.

    Args:
        x: The terms of the sum, (frames, height, width, channels).
        weight: (out_channels,), with out_channels >= channels. The extra output channels are zero.
        return_sum: Whether to return `total` too.
        past_frames: (past, height, width, out_channels), a causal conv's cached input frames.

    Returns:
        The result appended to `past_frames`, and `total` or None.
    """
    total = x.compute_sum()
    l2_norm = torch.linalg.vector_norm(total, dim=-1, keepdim=True)  # accumulates in float32
    output = total / l2_norm.clamp_min(L2_NORM_EPS)
    padding_channels = len(weight) - output.shape[-1]
    if padding_channels:
        output = F.pad(output, (0, padding_channels))
    output = F.silu(output.mul_(weight), inplace=True)
    if past_frames is not None:
        output = torch.cat([past_frames, output])
    return output, total if return_sum else None


def _allocate_outputs(
    x: Tensor,
    bias: Tensor | None,
    shortcut: Tensor | None,
    weight: Tensor,
    return_sum: bool,
    past_frames: Tensor | None,
) -> tuple[Tensor, Tensor]:
    frame_count = len(x) if past_frames is None else len(past_frames) + len(x)
    output = x.new_empty(frame_count, *x.shape[1:-1], len(weight))
    total = x.new_empty(x.shape if return_sum else 0)  # a torch op cannot return None
    return output, total


@register_torch_op("norm_silu", fake=_allocate_outputs)
def _forward_op(
    x: Tensor,
    bias: Tensor | None,
    shortcut: Tensor | None,
    weight: Tensor,
    return_sum: bool,
    past_frames: Tensor | None,
) -> tuple[Tensor, Tensor]:
    output, total = _allocate_outputs(x, bias, shortcut, weight, return_sum, past_frames)
    if past_frames is not None:
        output[: len(past_frames)] = past_frames
    pixel_count = x.shape[:-1].numel()
    block_channels = launch.round_up_to_power_of_two(len(weight))
    block_pixels = max(1, _ELEMENTS_PER_PROGRAM // block_channels)
    launch.launch_triton(
        "norm_silu",
        math.ceil(pixel_count / block_pixels),
        *map(launch.make_contiguous_aligned, (x, bias, shortcut, weight)),
        output[-len(x) :],
        total if return_sum else None,
        pixel_count,
        L2_NORM_EPS,
        IN_CHANNELS=x.shape[-1],
        OUT_CHANNELS=len(weight),
        BLOCK_PIXELS=block_pixels,
        BLOCK_CHANNELS=block_channels,
        num_warps=8,
    )
    return output, total


def _run_kernel(
    x: DeferredSum, weight: Tensor, return_sum: bool, past_frames: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    output, total = _forward_op(x.value, x.bias, x.shortcut, weight, return_sum, past_frames)
    return output, total if return_sum else None


def _build_sample_inputs(factory: SampleInputFactory) -> tuple[Any, ...]:
    """Build frames of the VAE's narrowest layers, with as many elements as an activation has."""
    shape = factory.shape
    channels = _MIN_VAE_CHANNELS
    height = shape.slot_count * shape.token_count
    size = (shape.batch_size, height, math.ceil(shape.width / channels), channels)
    x = DeferredSum(
        value=factory.sample_normal(*size),
        bias=factory.sample_normal(channels),
        shortcut=factory.sample_normal(*size),
    )
    weight = factory.sample_norm_weight(channels) * channels**0.5
    return x, weight, True, None


norm_silu = Op(
    name="norm_silu",
    reference=_run_reference,
    kernel=_run_kernel,
    check_shapes=_check_shapes,
    get_requirements=lambda x, *_: launch.get_triton_requirements(x.value),
    build_sample_inputs=_build_sample_inputs,
    differentiable=False,
)
