"""The step between two layers, for all branches: gate, add, latent fusion, LayerNorm, modulate."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from optica.errors import InputError
from optica.ops import launch
from optica.ops.fp8 import allocate_quantized, get_fp8_requirements, quantize
from optica.ops.launch import make_contiguous_aligned
from optica.ops.op import Op, register_backward, register_torch_op
from optica.ops.precision import QuantizedTensor, upcast_to_float32
from optica.ops.sample_inputs import SampleInputFactory
from optica.ops.shapes import check_rank, check_shape

_BLOCK_OVERHEAD_TOKENS = 8  # the cost of a backward thread block's three partial sums


class ResidualUpdate(NamedTuple):
    """A layer's output that is not yet added to the residual stream."""

    value: Tensor  # (B, P, T, D)
    gate: Tensor | None = None  # (B, P, D) float32


class LatentFusion(NamedTuple):
    """The addition of the last `length` slots, the free branch's, to those from slot `target`."""

    target: int
    length: int
    stop_gradient: bool  # whether the free branch is detached in that addition


class Modulation(NamedTuple):
    """Adaptive LayerNorm: a LayerNorm without weights, then a scale and a shift for each slot."""

    shift: Tensor  # (B, P, D) float32
    scale: Tensor  # (B, P, D) float32
    eps: float


_NO_FUSION = LatentFusion(target=0, length=0, stop_gradient=True)


def _check_shapes(
    x: Tensor,
    update: ResidualUpdate | None,
    fusion: LatentFusion | None,
    modulation: Modulation | None,
) -> None:
    shape = check_rank("x", x)
    batch_size, slot_count, _, width = shape
    slot_vectors_shape = (batch_size, slot_count, width)
    if update is not None:
        check_shape("update.value", update.value, shape)
        check_shape("update.gate", update.gate, slot_vectors_shape)
    if modulation is not None:
        check_shape("modulation.shift", modulation.shift, slot_vectors_shape)
        check_shape("modulation.scale", modulation.scale, slot_vectors_shape)
    if fusion is not None:
        target, length, _ = fusion
        if target < 0 or length < 1 or target + 2 * length > slot_count:
            raise InputError(
                "fusion must have target >= 0, length >= 1 and target + 2 * length <= "
                f"{slot_count}, the slots of x, got target={target} and length={length}"
            )


def _run_reference(
    x: Tensor,
    update: ResidualUpdate | None,
    fusion: LatentFusion | None,
    modulation: Modulation | None,
) -> tuple[Tensor, Tensor]:
    """Update the residual stream, and compute the next layer's input from it.

    Args:
        x: (B, P, T, D), the residual stream.
        update: The previous layer's output, which is gated and added to `x`.
        fusion: The latent fusion after that addition. It is ignored without `update`.
        modulation: The adaptive LayerNorm of the next layer's input.

    Returns:
        The new residual stream and the next layer's input, which are equal without `modulation`.
    """
    dtype = x.dtype
    if update is not None:
        if update.gate is None:
            x = upcast_to_float32(x) + update.value
        else:
            x = torch.addcmul(upcast_to_float32(x), update.gate[:, :, None], update.value)
        if fusion is not None:
            free_branch = x[:, -fusion.length :]
            if fusion.stop_gradient:
                free_branch = free_branch.detach()
            x.narrow(1, fusion.target, fusion.length).add_(free_branch.clone())
        x = x.to(dtype)
    if modulation is None:
        return x, x
    shift, scale, eps = modulation
    normalized = F.layer_norm(upcast_to_float32(x), x.shape[-1:], eps=eps)
    return x, torch.addcmul(shift[:, :, None], normalized, 1 + scale[:, :, None]).to(dtype)


def _run_fp8_reference(
    x: Tensor,
    update: ResidualUpdate | None,
    fusion: LatentFusion | None,
    modulation: Modulation | None,
) -> tuple[Tensor, QuantizedTensor]:
    x, layer_input = _run_reference(x, update, fusion, modulation)
    return x, quantize.reference(layer_input)


def _flatten_slot_vectors(vectors: Tensor | None) -> tuple[Tensor | None, int]:
    """Return (B, P, D) as (B * P, D), and its row stride. An aligned view is not copied."""
    if vectors is None:
        return None, 0
    vectors = vectors.float().flatten(0, 1)
    if not launch.is_aligned(vectors):
        vectors = make_contiguous_aligned(vectors, torch.float32)
    return vectors, vectors.stride(0)


def _allocate_optional(x: Tensor, is_needed: bool) -> Tensor:
    """Allocate a tensor like `x`, or one with no elements, since a torch op cannot return None."""
    return x.new_empty(x.shape if is_needed else 0)


def _allocate_outputs(
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    shift: Tensor | None,
    scale: Tensor | None,
    fusion: list[int],
    eps: float,
    fp8: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if fp8:
        layer_input, fp8_scales = allocate_quantized(x)
    else:
        layer_input = _allocate_optional(x, shift is not None)
        fp8_scales = x.new_empty(0)
    return _allocate_optional(x, update is not None), layer_input, fp8_scales


@register_torch_op("dual_branch_step", fake=_allocate_outputs)
def _forward_op(
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    shift: Tensor | None,
    scale: Tensor | None,
    fusion: list[int],
    eps: float,
    fp8: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the new residual stream, the next layer's input, and that input's FP8 scales."""
    outputs = _allocate_outputs(x, update, gate, shift, scale, fusion, eps, fp8)
    fusion_target, fusion_length, _ = fusion
    launch.launch_cuda(
        "dual_branch_step",
        make_contiguous_aligned(x),
        make_contiguous_aligned(update),
        *_flatten_slot_vectors(gate),
        *_flatten_slot_vectors(shift),
        *_flatten_slot_vectors(scale),
        *(output if output.numel() else None for output in outputs),
        *x.shape,
        fusion_target,
        fusion_length,
        eps,
    )
    return outputs


def _allocate_gradients(
    x: Tensor, update: Tensor | None, gate: Tensor | None, scale: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    d_vectors = x.new_empty(*x.shape[:2], 3, x.shape[3], dtype=torch.float32)
    d_x = _allocate_optional(x, scale is not None)
    d_update = _allocate_optional(x, gate is not None)
    return d_x, d_update, d_vectors


@register_torch_op("dual_branch_backward", fake=_allocate_gradients)
def _backward_op(
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    scale: Tensor | None,
    d_x_out: Tensor | None,
    d_layer_input: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Backpropagate through the norm if `scale` is passed, and through the gate if `gate` is.

    `x` is the new residual stream. Returns the gradient of the old one, that of `update`, and
    those of the gate, the shift and the scale, stacked as (B, P, 3, D).
    """
    batch_size, slot_count, token_count, width = x.shape
    occupancy = launch.get_occupancy("dual_branch_backward", x.device, width)
    split_count = launch.choose_split_count(
        batch_size * slot_count, token_count, _BLOCK_OVERHEAD_TOKENS, x.device, occupancy
    )
    partial_sums = x.new_empty(batch_size, slot_count, split_count, 3, width, dtype=torch.float32)
    d_x = _allocate_optional(x, scale is not None)
    d_update = _allocate_optional(x, gate is not None)
    slot_vectors = (*_flatten_slot_vectors(gate), *_flatten_slot_vectors(scale))
    norm_input = None if scale is None else x
    launch.launch_cuda(
        "dual_branch_backward",
        *map(make_contiguous_aligned, (norm_input, update, d_x_out, d_layer_input)),
        *slot_vectors,
        d_x,
        d_update,
        partial_sums,
        *x.shape,
        split_count,
        eps,
    )
    return d_x, d_update, partial_sums.sum(2)


def _select_saved(inputs: Any, outputs: Any) -> tuple[Any, ...]:
    x, update, gate, _, scale, fusion, eps, _ = inputs
    norm_input = None
    if scale is not None:
        norm_input = x if update is None else outputs[0]
    gated_update = None if gate is None else update
    return norm_input, gated_update, gate, scale, fusion, eps


def _compute_gradients(
    norm_input: Tensor | None,
    update: Tensor | None,
    gate: Tensor | None,
    scale: Tensor | None,
    fusion: list[int],
    eps: float,
    d_x: Tensor,
    d_layer_input: Tensor,
    _d_fp8_scales: Tensor,
) -> tuple[Tensor | None, ...]:
    """Return the gradients of x, update, gate, shift and scale."""
    fusion_target, fusion_length, stop_gradient = fusion
    has_update = d_x.numel() > 0
    # A gradient that flows through the fusion is known only after the norm's backward pass. The
    # gate's backward pass then needs a separate launch.
    has_fusion_gradient = fusion_length > 0 and not stop_gradient
    d_shift = None
    d_scale = None
    if scale is not None:
        update_and_gate = (None, None) if has_fusion_gradient else (update, gate)
        d_x, d_update, d_vectors = _backward_op(
            norm_input, *update_and_gate, scale, d_x if has_update else None, d_layer_input, eps
        )
        d_gate, d_shift, d_scale = d_vectors.unbind(2)
    if has_fusion_gradient:
        leading_slots = d_x.shape[1] - fusion_length
        padding = (0, 0, 0, 0, leading_slots, 0)
        d_x = d_x + F.pad(d_x.narrow(1, fusion_target, fusion_length), padding)
    if gate is None:
        return d_x, d_x if has_update else None, None, d_shift, d_scale
    if has_fusion_gradient or scale is None:
        _, d_update, d_vectors = _backward_op(d_x, update, gate, None, d_x, None, eps)
        d_gate = d_vectors[:, :, 0]
    return d_x, d_update, d_gate, d_shift, d_scale


register_backward(_forward_op, _compute_gradients, _select_saved)


def _call_forward_op(
    x: Tensor,
    update: ResidualUpdate | None,
    fusion: LatentFusion | None,
    modulation: Modulation | None,
    fp8: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    value, gate = update or (None, None)
    shift, scale, eps = modulation or (None, None, 0.0)
    if fusion is None or update is None:
        fusion = _NO_FUSION
    fusion_fields = [int(field) for field in fusion]
    new_x, layer_input, fp8_scales = _forward_op(
        x, value, gate, shift, scale, fusion_fields, eps, fp8
    )
    return x if update is None else new_x, layer_input, fp8_scales


def _run_kernel(
    x: Tensor,
    update: ResidualUpdate | None,
    fusion: LatentFusion | None,
    modulation: Modulation | None,
) -> tuple[Tensor, Tensor]:
    x, layer_input, _ = _call_forward_op(x, update, fusion, modulation, fp8=False)
    return x, x if modulation is None else layer_input


def _run_fp8_kernel(
    x: Tensor,
    update: ResidualUpdate | None,
    fusion: LatentFusion | None,
    modulation: Modulation | None,
) -> tuple[Tensor, QuantizedTensor]:
    x, layer_input, fp8_scales = _call_forward_op(x, update, fusion, modulation, fp8=True)
    return x, QuantizedTensor(layer_input, fp8_scales, x.dtype)


def _get_fp8_step_requirements(x: Tensor, *_: object) -> dict[str, bool]:
    return launch.get_tokenwise_requirements(x) | get_fp8_requirements(x.shape[3])


def _build_sample_inputs(factory: SampleInputFactory) -> tuple[Any, ...]:
    shape = factory.shape
    slot_vectors = factory.sample_normal(shape.batch_size, shape.slot_count, 3, shape.width)
    gate, shift, scale = slot_vectors.float().unbind(2)
    fusion_length = min(shape.segment_lengths[0], shape.slot_count // 2)
    fusion = LatentFusion(0, fusion_length, stop_gradient=True) if fusion_length else None
    update = ResidualUpdate(factory.sample_activation(), gate)
    x = factory.sample_activation().add_(1)
    return x, update, fusion, Modulation(shift, scale, eps=1e-6)


dual_branch_step = Op(
    name="dual_branch_step",
    reference=_run_reference,
    kernel=_run_kernel,
    check_shapes=_check_shapes,
    get_requirements=lambda x, *_: launch.get_tokenwise_requirements(x),
    build_sample_inputs=_build_sample_inputs,
)

dual_branch_fp8 = Op(
    name="dual_branch_fp8",
    reference=_run_fp8_reference,
    kernel=_run_fp8_kernel,
    check_shapes=_check_shapes,
    get_requirements=_get_fp8_step_requirements,
    build_sample_inputs=_build_sample_inputs,
    differentiable=False,
    capability=launch.ADA,
)
