"""Constant folding and FP8 GEMMs, which reorder the layers' arithmetic for inference.

Tensors that depend only on the weights and the prompts are computed once, and cached in
`context.constants`. A modified layer is always called, so it gets neither folding nor FP8.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optica.model.context import ForwardContext, ForwardMode
from optica.ops.dual_branch import dual_branch_fp8, dual_branch_step
from optica.ops.fp8 import fp8_linear, quantize
from optica.ops.precision import GemmOperand, QuantizedTensor
from optica.ops.temporal_conv import temporal_conv, temporal_conv_fp8

# FP8 GEMMs


def select_residual_op(block: Any, context: ForwardContext) -> Callable[..., Any]:
    """Return the fused residual addition and norm, which in FP8 also quantizes its output.

    A wrapper or a hook expects a tensor. So if any layer of `block` is modified, the output
    is not quantized, and the unmodified layers quantize their input themselves.
    """
    is_fp8 = context.mode is ForwardMode.INFERENCE_FP8
    if is_fp8 and not context.is_modified(block.attn1, block.attn2, block.ff):
        return dual_branch_fp8
    return dual_branch_step


def apply_linear(layer: Any, x: GemmOperand, context: ForwardContext) -> Tensor:
    """Return `layer(x)` for a Linear, in FP8 if the mode has that and `layer` is unmodified."""
    if context.mode is not ForwardMode.INFERENCE_FP8 or context.is_modified(layer):
        return layer(x)
    return fp8_linear(x, context.constants.get_or_compute(quantize_weight, layer), layer.bias)


def apply_pointwise_weight(conv: nn.Conv2d, x: GemmOperand, context: ForwardContext) -> Tensor:
    """Multiply channels-last `x` by an unmodified 1x1 conv's weight, without its bias."""
    if context.mode is ForwardMode.INFERENCE_FP8:
        return fp8_linear(x, context.constants.get_or_compute(quantize_weight, conv), None)
    assert isinstance(x, Tensor)
    return F.linear(x, conv.weight.flatten(1))


def quantize_weight(*layers: nn.Linear | nn.Conv2d) -> QuantizedTensor:
    """Return the weights of `layers` as one FP8 GEMM operand, with their rows concatenated."""
    weights = [layer.weight.flatten(1) for layer in layers]
    return quantize(torch.cat(weights) if len(weights) > 1 else weights[0])


# Patch embedding


def apply_folded_patch_embedding(
    patch_embedding: nn.Conv3d, temporal_down: nn.Linear, patches: Tensor, context: ForwardContext
) -> Tensor:
    """Apply both layers to `patches` as one small GEMM. Training does so too, without caching.

    Args:
        patches: (B, positions, T, temporal_patch, patch size).

    Returns:
        (B, positions, T, D).
    """
    patches = patches.flatten(3)
    layers = (patch_embedding, temporal_down)
    if context.is_inference:
        weight, bias = context.constants.get_or_compute(_fold_patch_embedding, *layers)
    else:
        weight, bias = _fold_patch_embedding(*layers)
    return F.linear(patches, weight, bias)


def _fold_patch_embedding(
    patch_embedding: nn.Conv3d, temporal_down: nn.Linear
) -> tuple[Tensor, Tensor]:
    assert patch_embedding.bias is not None
    down_weight = temporal_down.weight
    hidden_size = len(down_weight)
    temporal_patch = down_weight.shape[1] // hidden_size
    weight = down_weight.view(-1, hidden_size) @ patch_embedding.weight.flatten(1)
    bias = down_weight @ patch_embedding.bias.repeat(temporal_patch)
    return weight.view(hidden_size, -1), bias


# Temporal conv. A tap is one of its three kernel offsets, and the self tap is that of offset 0.


def pack_temporal_weight(
    conv: nn.Conv2d, shortcut_tap: int | None = None, fp8: bool = False
) -> Any:
    """Return the temporal conv's weight as a new (D, 3 taps x D) GEMM operand.

    Args:
        shortcut_tap: The tap to add the identity to, which folds the shortcut into the conv.
        fp8: Whether to return a `QuantizedTensor` instead of a tensor.
    """
    weight = conv.weight[..., 0].mT.clone(memory_format=torch.contiguous_format)
    if shortcut_tap is not None:
        weight[:, shortcut_tap].diagonal().add_(1)
    return quantize(weight.flatten(1)) if fp8 else weight.flatten(1)


def add_folded_temporal_conv(
    conv: nn.Conv2d, x: Tensor, conv_state: Tensor | None, context: ForwardContext
) -> Tensor:
    """Return x + conv(x) for `x` of (B, P, T, D), with a cached weight."""
    tap_table = context.layout.tap_table
    fp8 = context.mode is ForwardMode.INFERENCE_FP8
    # In FP8 the identity would dominate the scale of its rows, so the shortcut is not folded.
    shortcut_tap = None if fp8 else tap_table.self_tap
    add_shortcut = shortcut_tap is None
    weight = context.constants.get_or_compute(pack_temporal_weight, conv, shortcut_tap, fp8)
    op = temporal_conv_fp8 if fp8 else temporal_conv
    return op(x, weight, conv_state, tap_table, add_shortcut)


def can_fold_output_convs(layer: Any, context: ForwardContext) -> bool:
    """Return whether `apply_folded_output_convs` may replace a `FeedForward`'s last two convs.

    That requires each slot to read only itself and the conv state, which holds for chunks of one
    position, except in the clean pass.
    """
    reads_other_slots = bool(context.layout.tap_table.segments)
    if reads_other_slots or not context.is_inference:
        return False
    return not context.is_modified(layer.conv_point, layer.conv_temp)


def apply_folded_output_convs(layer: Any, x: Tensor, context: ForwardContext) -> Tensor:
    """Apply the pointwise conv, the self tap and the shortcut as one GEMM. Add the conv state."""
    tap_table = context.layout.tap_table
    fp8 = context.mode is ForwardMode.INFERENCE_FP8
    weight = context.constants.get_or_compute(_fold_output_convs, layer, tap_table.self_tap, fp8)
    if isinstance(weight, QuantizedTensor):
        output = fp8_linear(x, weight, None)
    else:
        output = F.linear(x, weight)
    conv_state = context.history.get_conv_state()
    if conv_state is not None and tap_table.carry_count:
        output[:, : tap_table.carry_count].add_(conv_state[:, : tap_table.carry_count])
    return output


def _fold_output_convs(layer: Any, self_tap: int, fp8: bool) -> GemmOperand:
    point_weight = layer.conv_point.weight.flatten(1)
    weight = torch.addmm(point_weight, layer.conv_temp.weight[:, :, self_tap, 0], point_weight)
    return quantize(weight) if fp8 else weight
