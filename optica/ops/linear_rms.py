"""A GEMM whose epilogue also computes the RMS of each output token, in bfloat16 and in FP8.

The RMS of a key covers all heads, but a thread block of `linear_state` holds the state of only one.
Without this op, the statistic therefore takes a separate pass over the keys.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from optica.errors import InputError
from optica.ops import autotune, launch
from optica.ops.autotune import TileConfig
from optica.ops.fp8 import fp8_linear, quantize
from optica.ops.launch import TiledTensor, make_contiguous_aligned
from optica.ops.normalization import RMS_EPS, TensorWithRms, compute_inverse_rms
from optica.ops.op import Op, register_torch_op
from optica.ops.precision import FP8, GemmOperand, QuantizedTensor
from optica.ops.sample_inputs import SampleInputFactory
from optica.ops.shapes import check_operand, check_rank, raise_shape_error

# The first tile of each fits in 99 KB of shared memory, which every GPU with TMA has.
_TILES = (TileConfig(128, 128, 32, 8, 3), TileConfig(128, 256, 64, 8, 3))
_FP8_TILES = (TileConfig(128, 128, 64, 8, 3), TileConfig(128, 256, 128, 8, 3))


def _check_shapes(x: GemmOperand, weight: GemmOperand, columns: tuple[int, int]) -> None:
    axes = ("out_features", "in_features")
    out_features, in_features = check_rank("weight", check_operand("weight", weight), axes)
    values = check_operand("x", x)
    if check_rank("x", values)[3] != in_features:
        raise_shape_error("x", values, f"(batch, slots, tokens, {in_features}) to match weight")
    start, stop = columns
    if not 0 <= start < stop <= out_features:
        raise InputError(f"columns must be a range within (0, {out_features}), got {columns}")


def _run_reference(x: GemmOperand, weight: GemmOperand, columns: tuple[int, int]) -> TensorWithRms:
    """Compute `x @ weight.T`, and 1 / RMS of some columns of each of its tokens.

    Args:
        x: (B, P, T, K). For an FP8 weight it is quantized here, unless its producer has done so.
        weight: (N, K).
        columns: The start and the stop of the output columns that the RMS covers.

    Returns:
        All N columns, in the dtype of `x`, with the RMS of `columns`.
    """
    if isinstance(weight, QuantizedTensor):
        output = fp8_linear.reference(x, weight, None)
    else:
        assert isinstance(x, Tensor)
        output = F.linear(x, weight.to(x.dtype))
    return TensorWithRms(output, compute_inverse_rms(output[..., slice(*columns)]))


def _allocate_outputs(x: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    output = x.new_empty(*x.shape[:-1], len(weight), dtype=torch.bfloat16)
    return output, x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)


def _launch_kernels(
    x: Tensor, weight: Tensor, scales: list[Tensor], columns: list[int], tile: TileConfig
) -> tuple[Tensor, Tensor]:
    output, inverse_rms = _allocate_outputs(x, weight)
    token_count = inverse_rms.numel()
    out_features, in_features = weight.shape
    start, stop = columns
    sum_count = math.ceil(stop / tile.BLOCK_CHANNELS) - start // tile.BLOCK_CHANNELS
    square_sums = inverse_rms.new_empty(sum_count, token_count)
    token_tiles = math.ceil(token_count / tile.BLOCK_TOKENS)
    channel_tiles = math.ceil(out_features / tile.BLOCK_CHANNELS)
    program_count = min(token_tiles * channel_tiles, launch.get_sm_count(x.device))
    launch.launch_triton(
        "linear_rms",
        program_count,
        TiledTensor(x.flatten(0, -2), (tile.BLOCK_TOKENS, tile.BLOCK_K)),
        TiledTensor(weight, (tile.BLOCK_CHANNELS, tile.BLOCK_K)),
        *(scales or (None, None)),
        output,
        square_sums,
        token_count,
        in_features,
        out_features,
        start,
        stop,
        program_count,
        flops=2 * token_count * weight.numel(),
        **tile._asdict(),
    )
    sizes = (token_count, sum_count, stop - start)
    launch.launch_cuda("rms_scales_from_sums", square_sums, inverse_rms, *sizes, RMS_EPS)
    return output, inverse_rms


@register_torch_op("linear_rms", fake=_allocate_outputs)
def _forward_op(
    x: Tensor, weight: Tensor, scales: list[Tensor], columns: list[int]
) -> tuple[Tensor, Tensor]:
    """Return the output and 1 / RMS. `scales` are those of an FP8 `x` and `weight`, or none."""
    if scales:
        x, weight = (make_contiguous_aligned(tensor.view(FP8), FP8) for tensor in (x, weight))
    else:
        x, weight = (make_contiguous_aligned(tensor) for tensor in (x, weight))
    launch_with_tile = functools.partial(
        _launch_kernels, x, weight, launch.make_scales_aligned(*scales), columns
    )

    def compute_output(tile: TileConfig) -> Tensor:
        return launch_with_tile(tile)[0]

    tiles = {tile.name: tile for tile in (_FP8_TILES if scales else _TILES)}
    variants = {name: functools.partial(compute_output, tile) for name, tile in tiles.items()}
    problem_key = ("linear_rms", *x.shape, len(weight), *columns)
    return launch_with_tile(tiles[autotune.choose_variant(problem_key, variants, x.device)])


def _run_kernel(x: GemmOperand, weight: GemmOperand, columns: tuple[int, int]) -> TensorWithRms:
    if not isinstance(weight, QuantizedTensor):
        return TensorWithRms(*_forward_op(x, weight, [], list(columns)))
    if not isinstance(x, QuantizedTensor):
        x = quantize.kernel(x)
    values, scales = x.get_op_arguments()
    weight_values, weight_scales = weight.get_op_arguments()
    return TensorWithRms(
        *_forward_op(values, weight_values, [scales, weight_scales], list(columns))
    )


def _get_requirements(x: Tensor, weight: Tensor, _columns: object) -> dict[str, bool]:
    are_widths_supported = all(size % 8 == 0 for size in weight.shape)
    requirements = {"widths that are multiples of 8": are_widths_supported}
    return requirements | launch.get_triton_requirements(weight)


def _get_fp8_requirements(x: GemmOperand, weight: QuantizedTensor, _: object) -> dict[str, bool]:
    return fp8_linear.get_requirements(x, weight) | launch.get_triton_requirements(weight.values)


def _build_sample_inputs(factory: SampleInputFactory) -> tuple[Any, ...]:
    """Build the keys' projection."""
    width = factory.shape.width
    return factory.sample_activation(), factory.sample_weight(width), (0, width)


def _build_fp8_inputs(factory: SampleInputFactory) -> tuple[Any, ...]:
    """Build the fused projection of the queries, the keys and the values."""
    width = factory.shape.width
    weight = torch.cat([factory.sample_weight(width) for _ in range(3)])
    return factory.sample_activation(), quantize.reference(weight), (width, 2 * width)


linear_rms = Op(
    name="linear_rms",
    reference=_run_reference,
    kernel=_run_kernel,
    check_shapes=_check_shapes,
    get_requirements=_get_requirements,
    build_sample_inputs=_build_sample_inputs,
    differentiable=False,
    variants=tuple(tile.name for tile in _TILES),
    capability=launch.HOPPER,
)

linear_rms_fp8 = Op(
    name="linear_rms_fp8",
    reference=_run_reference,
    kernel=_run_kernel,
    check_shapes=_check_shapes,
    get_requirements=_get_fp8_requirements,
    build_sample_inputs=_build_fp8_inputs,
    differentiable=False,
    variants=tuple(tile.name for tile in _FP8_TILES),
    capability=launch.HOPPER,
)
