"""FP8 quantization and GEMM, with one scale per token and one per output channel."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from optica.ops import launch
from optica.ops.launch import make_contiguous_aligned
from optica.ops.op import Op, register_torch_op
from optica.ops.precision import (
    FP8,
    GemmOperand,
    QuantizedTensor,
    UnscaledProduct,
    upcast_to_float32,
)
from optica.ops.sample_inputs import SampleInputFactory
from optica.ops.shapes import check_operand, check_rank, check_shape, raise_shape_error

_FP8_MAX = 448
_MIN_AMAX = 1e-12  # so that a row of zeros has a nonzero scale
_MAX_QUANTIZED_WIDTH = 2 * launch.MAX_WIDTH


def get_fp8_requirements(in_features: int, out_features: int = 0) -> dict[str, bool]:
    """Return the requirements on the width that is quantized, and on a GEMM's output width."""
    is_aligned = in_features % 16 == 0 and out_features % 16 == 0
    is_supported = is_aligned and in_features <= _MAX_QUANTIZED_WIDTH
    return {f"widths that are multiples of 16, up to {_MAX_QUANTIZED_WIDTH}": is_supported}


def allocate_quantized(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return uninitialized FP8 values and float32 scales for `x`."""
    return x.new_empty(x.shape, dtype=FP8), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)


def _check_quantize_shapes(x: Tensor) -> None:
    if x.ndim < 1:
        raise_shape_error("x", x, "(..., width)")


def _run_quantize_reference(x: Tensor) -> QuantizedTensor:
    """Quantize each row of the (..., K) `x` to FP8, with a scale from its largest magnitude.

    A float64 input is scaled but not rounded, because the checks use it as the exact result.
    """
    scales = upcast_to_float32(x.abs().amax(-1, keepdim=True)).clamp_min(_MIN_AMAX) / _FP8_MAX
    values_dtype = torch.float64 if x.dtype == torch.float64 else FP8
    return QuantizedTensor((x / scales).to(values_dtype), scales, x.dtype)


@register_torch_op("quantize", fake=allocate_quantized)
def _quantize_op(x: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = allocate_quantized(x)
    x = make_contiguous_aligned(x)
    launch.launch_cuda("quantize", x, values, scales, scales.numel(), x.shape[-1])
    return values, scales


def _run_quantize_kernel(x: Tensor) -> QuantizedTensor:
    values, scales = _quantize_op(x)
    return QuantizedTensor(values, scales, x.dtype)


def _build_quantize_inputs(factory: SampleInputFactory) -> tuple[Tensor]:
    width = math.ceil(factory.shape.hidden_size / 16) * 16
    return (factory.sample_activation(width=width),)


quantize = Op(
    name="quantize",
    reference=_run_quantize_reference,
    kernel=_run_quantize_kernel,
    check_shapes=_check_quantize_shapes,
    get_requirements=lambda x: get_fp8_requirements(x.shape[-1]),
    build_sample_inputs=_build_quantize_inputs,
    differentiable=False,
    capability=launch.ADA,
)


def _check_linear_shapes(
    x: GemmOperand, weight: QuantizedTensor, bias: Tensor | None = None
) -> None:
    axes = ("out_features", "in_features")
    out_features, in_features = check_rank("weight", weight.values, axes)
    check_operand("weight", weight)
    values = check_operand("x", x)
    if values.ndim < 2 or values.shape[-1] != in_features:
        raise_shape_error("x", values, f"(..., tokens, {in_features}) to match weight")
    check_shape("bias", bias, (out_features,))


def _run_linear_reference(x: GemmOperand, weight: QuantizedTensor, bias: Tensor | None) -> Tensor:
    """Compute `x @ weight.T + bias` on FP8 operands.

    Args:
        x: (..., K). It is quantized here, unless its producer has done so.
        weight: (N, K).
        bias: (N,).

    Returns:
        (..., N), in the dtype of `x`.
    """
    if not isinstance(x, QuantizedTensor):
        x = quantize.reference(x)
    output = F.linear(x.dequantize(), weight.dequantize())
    return (output if bias is None else output + bias).to(x.dtype)


def _allocate_linear_output(x: Tensor, scales: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight), dtype=torch.bfloat16)


@register_torch_op("fp8_linear", fake=_allocate_linear_output)
def _linear_op(
    x: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None
) -> Tensor:
    output = torch._scaled_mm(
        make_contiguous_aligned(x.view(FP8), FP8).flatten(0, -2),
        make_contiguous_aligned(weight.view(FP8), FP8).T,
        make_contiguous_aligned(scales, torch.float32).view(-1, 1),
        make_contiguous_aligned(weight_scales, torch.float32).view(1, -1),
        bias=make_contiguous_aligned(bias),
        out_dtype=torch.bfloat16,
        use_fast_accum=True,
    )
    return output.unflatten(0, x.shape[:-1])


def _run_linear_kernel(x: GemmOperand, weight: QuantizedTensor, bias: Tensor | None) -> Tensor:
    if not isinstance(x, QuantizedTensor):
        x = quantize.kernel(x)
    return _linear_op(*x.get_op_arguments(), *weight.get_op_arguments(), bias)


def _get_linear_requirements(
    x: GemmOperand, weight: QuantizedTensor, bias: Tensor | None = None
) -> dict[str, bool]:
    out_features, in_features = weight.shape
    return get_fp8_requirements(in_features, out_features)


def _build_linear_inputs(factory: SampleInputFactory) -> tuple[Tensor, QuantizedTensor, Tensor]:
    x = factory.sample_activation()
    weight = quantize.reference(factory.sample_weight(factory.shape.width))
    bias = factory.sample_norm_weight()
    return x, weight, bias


fp8_linear = Op(
    name="fp8_linear",
    reference=_run_linear_reference,
    kernel=_run_linear_kernel,
    check_shapes=_check_linear_shapes,
    get_requirements=_get_linear_requirements,
    build_sample_inputs=_build_linear_inputs,
    differentiable=False,
    capability=launch.ADA,
)


def _run_unscaled_reference(x: GemmOperand, weight: QuantizedTensor) -> UnscaledProduct:
    """Compute `x @ weight.T` on FP8 operands, and return their scales without applying them.

    Args:
        x: (..., K). It is quantized here, unless its producer has done so.
        weight: (N, K).
    """
    if not isinstance(x, QuantizedTensor):
        x = quantize.reference(x)
    values = F.linear(x.values.to(x.scales.dtype), weight.values.to(x.scales.dtype))
    return UnscaledProduct(values.to(x.dtype), x.scales, weight.scales.flatten())


def _allocate_unscaled_output(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight), dtype=torch.bfloat16)


@register_torch_op("fp8_linear_unscaled", fake=_allocate_unscaled_output)
def _unscaled_op(x: Tensor, weight: Tensor) -> Tensor:
    # Scalar scales always select cuBLASLt. Row-wise scales do only from cuBLAS 12.9, on Hopper.
    unit_scale = x.new_ones((), dtype=torch.float32)
    output = torch._scaled_mm(
        make_contiguous_aligned(x.view(FP8), FP8).flatten(0, -2),
        make_contiguous_aligned(weight.view(FP8), FP8).T,
        unit_scale,
        unit_scale,
        bias=None,
        out_dtype=torch.bfloat16,
        use_fast_accum=True,
    )
    return output.unflatten(0, x.shape[:-1])


def _run_unscaled_kernel(x: GemmOperand, weight: QuantizedTensor) -> UnscaledProduct:
    if not isinstance(x, QuantizedTensor):
        x = quantize.kernel(x)
    values, row_scales = x.get_op_arguments()
    weight_values, column_scales = weight.get_op_arguments()
    return UnscaledProduct(_unscaled_op(values, weight_values), row_scales, column_scales.flatten())


fp8_linear_unscaled = Op(
    name="fp8_linear_unscaled",
    reference=_run_unscaled_reference,
    kernel=_run_unscaled_kernel,
    check_shapes=_check_linear_shapes,
    get_requirements=_get_linear_requirements,
    build_sample_inputs=lambda factory: _build_linear_inputs(factory)[:2],
    differentiable=False,
    capability=launch.ADA,
)
