"""The GEMMs that inference autotunes together with the kernels that read their output.

A variant can move work between the GEMM and its consumer, so each is timed with that consumer:

- "cublas" and "rowwise_scales" apply everything in the GEMM. They are the defaults.
- "scalar_scales" leaves the FP8 scales to the consumer, which cuBLASLt supports in more versions.
- "rms_epilogue" also computes the keys' RMS, which saves linear attention a pass over the keys.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optica.model import inference
from optica.model.context import ForwardContext, ForwardMode
from optica.ops import autotune
from optica.ops.backend import should_use_kernels
from optica.ops.fp8 import fp8_linear, fp8_linear_unscaled
from optica.ops.linear_rms import linear_rms, linear_rms_fp8
from optica.ops.nested import list_tensors
from optica.ops.normalization import TensorWithRms
from optica.ops.op import Op
from optica.ops.precision import GemmOperand, UnscaledProduct, slice_operand

# q, k and v, each (B, P, T, D): three tensors, three `UnscaledProduct`, or k with its RMS.
type Qkv = tuple[Any, Any, Any]
type QkvVariants = dict[str, Callable[[], Qkv]]


class Consumer(NamedTuple):
    """The kernels that read a GEMM's output.

    Attributes:
        problem_key: Their name, and what their speed depends on besides the GEMM's shape.
        run: Runs them on the output for timing, without a side effect, and returns (B, P, ...).
        accepts_key_rms: Whether `run` takes the keys as a `TensorWithRms`.
    """

    problem_key: Hashable
    run: Callable[[Any], Tensor]
    accepts_key_rms: bool = False


def project_qkv(
    layer: Any, x: GemmOperand, context: ForwardContext, consumer: Consumer | None
) -> Qkv:
    """Apply a `SelfAttention`'s `to_q`, `to_k` and `to_v` to `x`, (B, P, T, D).

    In FP8 they are one GEMM, and the results are views of its output. Without a `consumer`, they
    are plain tensors.
    """
    # No text or history precedes the first block, so its branches and prompts are still equal.
    has_duplicates = layer.is_first_block and not context.modifications.affects_first_block
    expand: Callable[[Tensor], Tensor] = _return_unchanged
    if has_duplicates and context.mode is not ForwardMode.BASELINE:
        x = slice_operand(x, context.layout.deduplicate_branches)
        expand = context.layout.expand_to_branches

    projections = (layer.to_q, layer.to_k, layer.to_v)
    can_fold = context.is_inference and not context.is_modified(*projections)
    if not can_fold or any(projection.bias is not None for projection in projections):
        consumer = None  # only the default variants add a bias
    if can_fold and context.mode is ForwardMode.INFERENCE_FP8:
        variants = _list_fused_variants(projections, x, expand, context, consumer)
    else:
        variants = _list_separate_variants(projections, x, expand, context, consumer)
    return _run_fastest_variant(variants, x, consumer)


def apply_expanding_conv(
    conv: nn.Conv2d, x: GemmOperand, context: ForwardContext, consumer: Consumer
) -> Tensor | UnscaledProduct:
    """Multiply channels-last `x` by an unmodified 1x1 conv's weight, without its bias."""
    if context.mode is not ForwardMode.INFERENCE_FP8:
        return inference.apply_pointwise_weight(conv, x, context)
    weight = context.constants.get_or_compute(inference.quantize_weight, conv)
    variants: dict[str, Callable[[], Tensor | UnscaledProduct]] = {
        "rowwise_scales": partial(fp8_linear, x, weight, None)
    }
    if can_run_kernel(fp8_linear_unscaled, x, weight):
        variants["scalar_scales"] = partial(fp8_linear_unscaled, x, weight)
    return _run_fastest_variant(variants, x, consumer)


def can_run_kernel(op: Op[..., Any], *args: Any) -> bool:
    """Return whether `op(*args)` would run its kernel, without which it is not worth timing."""
    if torch.compiler.is_compiling():  # which cannot trace autotuning
        return False
    x = list_tensors(args)[0]
    return should_use_kernels(x) and op.get_unsupported_reason(x.device, args) is None


def _return_unchanged(x: Tensor) -> Tensor:
    return x


def _list_separate_variants(
    projections: tuple[Any, ...],
    x: Any,
    expand: Callable[[Tensor], Tensor],
    context: ForwardContext,
    consumer: Consumer | None,
) -> QkvVariants:
    to_q, to_k, to_v = projections

    def apply_projection(projection: nn.Module) -> Tensor:
        return expand(inference.apply_linear(projection, x, context))

    variants: QkvVariants = {
        "cublas": lambda: (apply_projection(to_q), apply_projection(to_k), apply_projection(to_v))
    }
    if consumer is None or not consumer.accepts_key_rms:
        return variants
    key_args = (x, to_k.weight, (0, len(to_k.weight)))

    def project_with_rms() -> Qkv:
        return (
            apply_projection(to_q),
            TensorWithRms(*map(expand, linear_rms(*key_args))),
            apply_projection(to_v),
        )

    if can_run_kernel(linear_rms, *key_args):
        variants["rms_epilogue"] = project_with_rms
    return variants


def _list_fused_variants(
    projections: tuple[Any, ...],
    x: GemmOperand,
    expand: Callable[[Tensor], Tensor],
    context: ForwardContext,
    consumer: Consumer | None,
) -> QkvVariants:
    weight = context.constants.get_or_compute(inference.quantize_weight, *projections)
    bias = None
    if any(projection.bias is not None for projection in projections):
        bias = context.constants.get_or_compute(_concatenate_biases, *projections)
    width = weight.shape[0] // 3
    key_columns = (width, 2 * width)

    def project_with_rowwise_scales() -> Qkv:
        q, k, v = expand(fp8_linear(x, weight, bias)).chunk(3, -1)
        return q, k, v

    def project_with_scalar_scales() -> Qkv:
        values, row_scales, column_scales = fp8_linear_unscaled(x, weight)
        product = UnscaledProduct(expand(values), expand(row_scales), column_scales)
        q, k, v = product.chunk_columns(3)
        return q, k, v

    def project_with_rms() -> Qkv:
        values, inverse_rms = map(expand, linear_rms_fp8(x, weight, key_columns))
        q, k, v = values.chunk(3, -1)
        return q, TensorWithRms(k, inverse_rms), v

    variants: QkvVariants = {"rowwise_scales": project_with_rowwise_scales}
    if consumer is None:
        return variants
    if can_run_kernel(fp8_linear_unscaled, x, weight):
        variants["scalar_scales"] = project_with_scalar_scales
    if consumer.accepts_key_rms and can_run_kernel(linear_rms_fp8, x, weight, key_columns):
        variants["rms_epilogue"] = project_with_rms
    return variants


def _concatenate_biases(*layers: nn.Linear) -> Tensor:
    """Concatenate the biases of `layers`, with zeros for a layer that has none."""
    biases = [layer.bias for layer in layers if layer.bias is not None]
    zeros = torch.zeros_like(biases[0])
    return torch.cat([zeros if layer.bias is None else layer.bias for layer in layers])


def _run_fastest_variant[Output](
    variants: Mapping[str, Callable[[], Output]], x: GemmOperand, consumer: Consumer | None
) -> Output:
    if consumer is None or len(variants) == 1:
        return next(iter(variants.values()))()

    def run_with_consumer(name: str) -> Tensor:
        # Autotuning compares float32 copies, so returning one slot bounds its memory.
        return consumer.run(variants[name]())[:, -1]

    timed_variants = {name: partial(run_with_consumer, name) for name in variants}
    device = list_tensors(x)[0].device
    problem_key = (consumer.problem_key, *x.shape)
    return variants[autotune.choose_variant(problem_key, timed_variants, device)]()
