"""The middle of the feed-forward layer: bias, SiLU, a depthwise 3x3 conv and a SiLU gate."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from optica.ops import launch
from optica.ops.launch import make_contiguous_aligned
from optica.ops.op import Op, make_fake_like_inputs, register_backward, register_torch_op
from optica.ops.precision import UnscaledProduct
from optica.ops.sample_inputs import SampleInputFactory
from optica.ops.shapes import check_product_scales, check_rank, check_shape, raise_shape_error

_CPU_TILE_ELEMENTS = 2**19
_COLUMNS_PER_WARP = 8
# For the backward kernel, whose partial sums are then 2% of its memory traffic at 480p.
_IMAGES_PER_WARP = 4
_TAP_COUNT = 9  # the kernel offsets of a 3x3 conv
_FLOPS_PER_ELEMENT = 2 * _TAP_COUNT


def _check_shapes(
    x: Tensor, bias: Tensor, conv_weight: Tensor, conv_bias: Tensor, grid: tuple[int, int]
) -> None:
    _, _, token_count, channels = check_rank("x", x)
    rows, columns = grid
    if token_count != rows * columns or channels % 2:
        raise_shape_error("x", x, f"(batch, slots, {rows * columns}, 2 * hidden) for grid={grid}")
    check_shape("bias", bias, (channels,))
    check_shape("conv_weight", conv_weight, (channels, 1, 3, 3))
    check_shape("conv_bias", conv_bias, (channels,))


def _run_reference(
    x: Tensor, bias: Tensor, conv_weight: Tensor, conv_bias: Tensor, grid: tuple[int, int]
) -> Tensor:
    """Compute `value * SiLU(gate)`, where `value` and `gate` are halves of conv(SiLU(x + bias)).

    Args:
        x: (B, P, T, 2 * hidden_size).
        bias: (2 * hidden_size,).
        conv_weight: (2 * hidden_size, 1, 3, 3).
        conv_bias: (2 * hidden_size,).
        grid: The rows and columns of the T tokens.

    Returns:
        (B, P, T, hidden_size).
    """
    batch_size, slot_count, token_count, channel_count = x.shape
    hidden_size = channel_count // 2
    images = x.reshape(-1, *grid, channel_count)
    training = torch.is_grad_enabled()

    def activate_and_convolve(images: Tensor, channels: slice) -> Tensor:
        input_bias, weight, output_bias = (
            parameter[channels].to(x.dtype) for parameter in (bias, conv_weight, conv_bias)
        )
        activated = F.silu(images[..., channels] + input_bias, inplace=not training)
        convolved = F.conv2d(
            activated.permute(0, 3, 1, 2), weight, output_bias, padding=1, groups=len(output_bias)
        )
        return convolved.permute(0, 2, 3, 1)

    fits_in_one_tile = token_count * channel_count <= _CPU_TILE_ELEMENTS
    if fits_in_one_tile or not x.is_cpu or training or torch.compiler.is_compiling():
        value, gate = activate_and_convolve(images, slice(None)).chunk(2, dim=-1)
        return (value * F.silu(gate)).reshape(batch_size, slot_count, token_count, hidden_size)

    # Tiles that fit in a CPU's cache are four times as fast.
    output = x.new_empty(batch_size, slot_count, token_count, hidden_size)
    output_images = output.view(-1, 1, *grid, hidden_size)
    tile_channels = max(16, _CPU_TILE_ELEMENTS // token_count // 16 * 16)
    for image, output_image in zip(images.split(1), output_images, strict=True):
        for start in range(0, hidden_size, tile_channels):
            stop = min(start + tile_channels, hidden_size)
            value = activate_and_convolve(image, slice(start, stop))
            gate = activate_and_convolve(image, slice(hidden_size + start, hidden_size + stop))
            torch.mul(value, F.silu(gate, inplace=True), out=output_image[..., start:stop])
    return output


def _allocate_output(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:3], x.shape[3] // 2)


def _launch_forward(
    name: str, scales: list[Tensor], inputs: list[Tensor], grid: list[int]
) -> Tensor:
    """Launch the kernel `name`. `inputs` are x, bias, conv_weight and conv_bias."""
    x = inputs[0]
    output = _allocate_output(x)
    batch_size, slot_count, _, hidden_size = output.shape
    launch.launch_cuda(
        name,
        *launch.make_scales_aligned(*scales),
        *map(make_contiguous_aligned, inputs),
        output,
        batch_size * slot_count,
        *grid,
        hidden_size,
        flops=_FLOPS_PER_ELEMENT * x.numel(),
    )
    return output


@register_torch_op("gated_conv", fake=_allocate_output)
def _forward_op(
    x: Tensor, bias: Tensor, conv_weight: Tensor, conv_bias: Tensor, grid: list[int]
) -> Tensor:
    return _launch_forward("gated_conv", [], [x, bias, conv_weight, conv_bias], grid)


@register_torch_op("gated_conv_backward", fake=make_fake_like_inputs(4))
def _backward_op(
    x: Tensor, bias: Tensor, conv_weight: Tensor, conv_bias: Tensor, grid: list[int], d_out: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    batch_size, slot_count, _, channel_count = x.shape
    image_count = batch_size * slot_count
    image_group_count = math.ceil(image_count / _IMAGES_PER_WARP)
    strip_count = math.ceil(grid[1] / _COLUMNS_PER_WARP)
    d_x, d_bias, d_conv_weight, d_conv_bias = (
        tensor.new_empty(tensor.shape) for tensor in (x, bias, conv_weight, conv_bias)
    )
    # Each warp's gradients of the nine taps, then of conv_bias, then of bias.
    partial_sums = x.new_empty(
        image_group_count * strip_count, _TAP_COUNT + 2, channel_count, dtype=torch.float32
    )
    launch.launch_cuda(
        "gated_conv_backward",
        *map(make_contiguous_aligned, (x, d_out, bias, conv_weight, conv_bias)),
        d_x,
        partial_sums,
        image_count,
        *grid,
        channel_count // 2,
        image_group_count,
        flops=2 * _FLOPS_PER_ELEMENT * x.numel(),
    )
    sums = partial_sums.sum(0)
    d_bias.copy_(sums[_TAP_COUNT + 1])
    d_conv_weight.view(channel_count, _TAP_COUNT).copy_(sums[:_TAP_COUNT].T)
    d_conv_bias.copy_(sums[_TAP_COUNT])
    return d_x, d_bias, d_conv_weight, d_conv_bias


register_backward(_forward_op, _backward_op)


def _run_kernel(
    x: Tensor, bias: Tensor, conv_weight: Tensor, conv_bias: Tensor, grid: tuple[int, int]
) -> Tensor:
    return _forward_op(x, bias, conv_weight, conv_bias, list(grid))


def _get_requirements(x: Tensor, *_: object) -> dict[str, bool]:
    batch_size, slot_count, _token_count, channel_count = x.shape
    max_slots = launch.MAX_GRID_SIZE
    return {
        "a hidden size that is a multiple of 8": channel_count % 16 == 0,
        f"at most {max_slots} slots in a batch": batch_size * slot_count <= max_slots,
    }


def _build_sample_inputs(factory: SampleInputFactory) -> tuple[Any, ...]:
    channel_count = 2 * factory.shape.hidden_size
    bias = factory.sample_normal(channel_count)
    conv_weight = factory.sample_normal(channel_count, 1, 3, 3, std=1 / 3)
    conv_bias = factory.sample_normal(channel_count)
    x = factory.sample_activation(width=channel_count)
    return x, bias, conv_weight, conv_bias, factory.shape.grid


gated_conv = Op(
    name="gated_conv",
    reference=_run_reference,
    kernel=_run_kernel,
    check_shapes=_check_shapes,
    get_requirements=_get_requirements,
    build_sample_inputs=_build_sample_inputs,
)


# The same op on the unscaled output of an FP8 GEMM


def _check_scaled_shapes(x: UnscaledProduct, *args: Any) -> None:
    _check_shapes(x.values, *args)
    check_product_scales("x", x)


def _run_scaled_reference(x: UnscaledProduct, *args: Any) -> Tensor:
    return _run_reference(x.apply_scales(), *args)


@register_torch_op("gated_conv_scaled", fake=_allocate_output)
def _scaled_op(
    x: Tensor,
    row_scales: Tensor,
    column_scales: Tensor,
    bias: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor,
    grid: list[int],
) -> Tensor:
    inputs = [x, bias, conv_weight, conv_bias]
    return _launch_forward("gated_conv_scaled", [row_scales, column_scales], inputs, grid)


def _run_scaled_kernel(x: UnscaledProduct, *args: Any) -> Tensor:
    *weights, grid = args
    return _scaled_op(*x, *weights, list(grid))


def _build_scaled_inputs(factory: SampleInputFactory) -> tuple[Any, ...]:
    [x] = factory.sample_unscaled_products(1, width=2 * factory.shape.hidden_size)
    return x, *_build_sample_inputs(factory)[1:]


gated_conv_scaled = Op(
    name="gated_conv_scaled",
    reference=_run_scaled_reference,
    kernel=_run_scaled_kernel,
    check_shapes=_check_scaled_shapes,
    get_requirements=lambda x, *_: _get_requirements(x.values),
    build_sample_inputs=_build_scaled_inputs,
    differentiable=False,
)
