"""Chunk-causal ReLU linear attention, as two ops.

`linear_state` sums each segment's keys and values into a state, and `linear_output` applies the
states to the queries. A state is (d + 1, d) in float32 for each head. With R the RoPE rotation, row
e < d is sum_j v_j[e] R k_j, the numerator's matrix. Row d is sum_j (k_j + key_floor), the
denominator's vector, which is not rotated.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from optica.ops import launch
from optica.ops.launch import make_contiguous_aligned
from optica.ops.nested import needs_gradients
from optica.ops.normalization import (
    RMS_EPS,
    TensorWithRms,
    launch_inverse_rms,
    normalize_and_split_heads,
)
from optica.ops.op import Op, make_fake_like_inputs, register_backward, register_torch_op
from optica.ops.precision import UnscaledProduct, upcast_to_float32
from optica.ops.rope import Rope
from optica.ops.sample_inputs import SampleInputFactory
from optica.ops.shapes import check_product_scales, check_rank, check_shape, raise_shape_error

HEAD_DIMS = (32, 64, 112)  # the kernels are compiled for these
DENOMINATOR_EPS = 1e-15
_BLOCK_OVERHEAD_TOKENS = 128  # the cost of loading or storing a thread block's state
_WARPS_PER_BACKWARD_BLOCK = 4
_PAST_INDEX_COLUMN = 2  # of `SegmentTable.table`


@dataclass(frozen=True)
class SegmentTable:
    """The partition of a forward pass's P slots into S segments."""

    lengths: tuple[int, ...]
    table: Tensor  # (S, 3) int32: first slot, length, and index of the past state or -1 for none
    segment_by_slot: Tensor  # (P,) int32
    past_count: int  # one more than the largest index of a past state
    group_length: int  # the GCD of `lengths`. It is stored because torch.compile cannot trace `gcd`

    @classmethod
    def from_lengths(
        cls, lengths: Sequence[int], past_indices: Sequence[int], device: torch.device
    ) -> "SegmentTable":
        """Build the table from each segment's slot count, and its past state's index or -1."""
        first_slots = accumulate(lengths, initial=0)
        rows = list(zip(first_slots, lengths, past_indices, strict=False))
        segment_by_slot = [index for index, length in enumerate(lengths) for _ in range(length)]
        return cls(
            lengths=tuple(lengths),
            table=launch.make_index_table(rows, device),
            segment_by_slot=launch.make_index_table(segment_by_slot, device),
            past_count=max(past_indices) + 1,
            group_length=math.gcd(*lengths),
        )


# Shape checks


def _check_activation(
    name: str, x: Tensor, weight: Tensor, rope: Rope, segments: SegmentTable
) -> torch.Size:
    shape = rope.check_activation(name, x)
    _, slot_count, _, width = shape
    if slot_count != sum(segments.lengths):
        expected = f"(batch, {sum(segments.lengths)}, tokens, width) to match segments"
        raise_shape_error(name, x, expected)
    check_shape("weight", weight, (width,))
    return shape


def _check_state_shapes(
    k: Tensor | TensorWithRms,
    v: Tensor,
    weight: Tensor,
    rope: Rope,
    segments: SegmentTable,
    key_floor: float,
) -> None:
    if isinstance(k, TensorWithRms):
        check_shape("k.inverse_rms", k.inverse_rms, (*k.values.shape[:-1], 1))
        k = k.values
    check_shape("v", v, _check_activation("k", k, weight, rope, segments))


def _check_output_shapes(
    q: Tensor,
    weight: Tensor,
    rope: Rope,
    segments: SegmentTable,
    states: Tensor,
    past: Tensor | None,
) -> None:
    batch_size, _, _, width = _check_activation("q", q, weight, rope, segments)
    head_dim = rope.head_dim
    state_shape = (width // head_dim, head_dim + 1, head_dim)
    check_shape("states", states, (batch_size, len(segments.lengths), *state_shape))
    if past is not None:
        axes = ("batch", "pasts", "heads", "head_dim + 1", "head_dim")
        past_count = max(check_rank("past", past, axes)[1], segments.past_count)
        check_shape("past", past, (batch_size, past_count, *state_shape))


# References


def _group_slots(x: Tensor, segments: SegmentTable) -> Tensor:
    """Merge each `group_length` slots of (B, P, T, H, d) into one, for fewer and larger GEMMs."""
    return x.unflatten(1, (-1, segments.group_length)).flatten(2, 3)


def _rotate_and_round(x: Tensor, rope: Rope, dtype: torch.dtype) -> Tensor:
    """Apply RoPE, and round the result to `dtype` as the kernels round a GEMM operand."""
    return upcast_to_float32(rope.apply_rotation(x).to(dtype))


def _run_state_reference(
    k: Tensor | TensorWithRms,
    v: Tensor,
    weight: Tensor,
    rope: Rope,
    segments: SegmentTable,
    key_floor: float,
) -> Tensor:
    """Apply RMSNorm, ReLU and RoPE to the keys, and sum each segment's tokens into a state.

    Args:
        k: (B, P, T, D). With its RMS, the kernel reads it once instead of twice.
        v: (B, P, T, D).
        weight: (D,), the RMSNorm weight of `k`.
        rope: The rotations of the P slots.
        segments: The S segments.
        key_floor: A constant that is added to each key in the denominator.

    Returns:
        (B, S, H, d + 1, d), in at least float32.
    """
    if isinstance(k, TensorWithRms):
        keys = (k.values * k.inverse_rms * weight).relu().unflatten(-1, (-1, rope.head_dim))
    else:
        keys = normalize_and_split_heads(k, weight, rope.head_dim).relu()
    values = upcast_to_float32(v).view_as(keys)
    rotated_keys = _rotate_and_round(keys, rope, k.dtype)
    keys, values, rotated_keys = (_group_slots(x, segments) for x in (keys, values, rotated_keys))
    matrix = torch.einsum("bpthe,bpthc->bphec", values, rotated_keys)
    key_sum = keys.sum(2) + key_floor * keys.shape[2]
    group_states = torch.cat([matrix, key_sum.unsqueeze(-2)], dim=-2)
    group_counts = [length // segments.group_length for length in segments.lengths]
    return torch.stack([groups.sum(1) for groups in group_states.split(group_counts, 1)], dim=1)


def _run_output_reference(
    q: Tensor,
    weight: Tensor,
    rope: Rope,
    segments: SegmentTable,
    states: Tensor,
    past: Tensor | None,
) -> Tensor:
    """Apply the sum of each segment's state and its past state to the segment's queries.

    Args:
        q: (B, P, T, D).
        weight: (D,), the RMSNorm weight of `q`. The RMS itself cancels in the division.
        rope: The rotations of the P slots.
        segments: The S segments, with their indices into `past`.
        states: (B, S, H, d + 1, d), from `linear_state`.
        past: (B, past_count, H, d + 1, d), or None if no segment has a history.

    Returns:
        (B, P, T, D).
    """
    if past is not None:
        # Index -1 selects the zero state that the padding appends.
        padding = (0, 0, 0, 0, 0, 0, 0, 1)
        states = states + F.pad(past, padding)[:, segments.table[:, _PAST_INDEX_COLUMN]]
    states = states.index_select(1, segments.segment_by_slot[:: segments.group_length])
    queries = (upcast_to_float32(q) * weight).relu_().unflatten(-1, (-1, rope.head_dim))
    rotated_queries = _group_slots(_rotate_and_round(queries, rope, q.dtype), segments)
    queries = _group_slots(queries, segments)
    numerator = torch.einsum("bpthc,bphec->bpthe", rotated_queries, states[..., :-1, :])
    denominator = (queries * states[:, :, None, :, -1]).sum(-1, keepdim=True)
    return (numerator / (denominator + DENOMINATOR_EPS)).reshape(q.shape).to(q.dtype)


# Kernels. A torch op cannot take a dataclass, so each ends with the values of `_unpack_tables`.


def _unpack_tables(rope: Rope, segments: SegmentTable) -> tuple[Tensor, list[int], Tensor, int]:
    return rope.table, list(rope.grid), segments.table, max(segments.lengths)


class _LinearAttentionLauncher:
    """The arguments that the kernels of one call share.

    `x` is the keys or the queries. It is from `make_tokens_aligned` in a forward pass, and from
    `make_contiguous_aligned` in a backward pass, whose kernels take no token stride.
    """

    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        rope_table: Tensor,
        grid: list[int],
        segment_table: Tensor,
        max_segment_length: int,
    ) -> None:
        self.x = x
        self._head_sizes = launch.pack_head_sizes(x, rope_table, grid)
        self._batch_size, slot_count, token_count, width = x.shape
        self._head_dim = 2 * rope_table.shape[1]
        self._num_heads = width // self._head_dim
        self._segment_count = len(segment_table)
        self._max_segment_tokens = max_segment_length * token_count
        self._weight_and_tables = (make_contiguous_aligned(weight), rope_table, segment_table)
        self.per_head_shape = (self._batch_size, self._num_heads, slot_count * token_count)

    def _choose_split_count(self, name: str, *occupancy_parameters: int) -> int:
        """Return the number of thread blocks per head and segment for the kernel `name`."""
        device = self.x.device
        range_count = self._batch_size * self._segment_count * self._num_heads
        occupancy = launch.get_occupancy(name, device, self._head_dim, *occupancy_parameters)
        return launch.choose_split_count(
            range_count, self._max_segment_tokens, _BLOCK_OVERHEAD_TOKENS, device, occupancy
        )

    def allocate_float32(self, *shape: int) -> Tensor:
        return self.x.new_empty(shape, dtype=torch.float32)

    def launch_kernel(
        self,
        name: str,
        activations: Sequence[Tensor],
        buffers: Sequence[Tensor | None],
        scalars: Sequence[float] = (),
        split_count: int | None = None,
    ) -> None:
        """Launch a kernel, with its arguments in the order of csrc/api.h.

        Args:
            name: The kernel's name.
            activations: The arguments between `x` and the weight.
            buffers: The inputs and outputs after the tables.
            scalars: The arguments after the sizes.
            split_count: Pass this if the size of a buffer depends on it.
        """
        launch.launch_cuda(
            name,
            self.x,
            *activations,
            *self._weight_and_tables,
            *buffers,
            self._head_sizes,
            (self._segment_count, split_count or self._choose_split_count(name)),
            *scalars,
            flops=2 * self.x.numel() * self._head_dim,
        )

    def launch_with_weight_gradient(
        self,
        name: str,
        activations: Sequence[Tensor],
        buffers: Sequence[Tensor | None],
        scalars: Sequence[float] = (),
    ) -> Tensor:
        """Launch a kernel whose last output is `d_weight`, and return its sum over the warps."""
        split_count = self._choose_split_count(name)
        block_count = self._batch_size * self._segment_count * split_count
        warp_count = block_count * _WARPS_PER_BACKWARD_BLOCK
        partial_sums = self.allocate_float32(warp_count, self.x.shape[3])
        self.launch_kernel(name, activations, [*buffers, partial_sums], scalars, split_count)
        return partial_sums.sum(0)

    def compute_states(
        self,
        name: str,
        values: Tensor,
        scales: Sequence[Tensor],
        token_stride: int,
        key_floor: float,
        flags: Sequence[bool] = (),
    ) -> Tensor:
        """Launch a state kernel, and return the (B, S, H, d + 1, d) sum over its splits.

        `flags` are the kernel's arguments that select a specialization, and so its occupancy.
        """
        split_count = self._choose_split_count(name, *flags)
        state_shape = (self._num_heads, self._head_dim + 1, self._head_dim)
        partial_sums = self.allocate_float32(
            self._batch_size, self._segment_count, split_count, *state_shape
        )
        self.launch_kernel(
            name,
            activations=[values],
            buffers=[*scales, partial_sums],
            scalars=[token_stride, *flags, key_floor],
            split_count=split_count,
        )
        return partial_sums.sum(2) if split_count > 1 else partial_sums.flatten(1, 2)


def _allocate_states(k: Tensor, rope_table: Tensor, segment_table: Tensor) -> Tensor:
    head_dim = 2 * rope_table.shape[1]
    state_shape = (k.shape[3] // head_dim, head_dim + 1, head_dim)
    return k.new_empty(k.shape[0], segment_table.shape[0], *state_shape, dtype=torch.float32)


def _allocate_state_outputs(
    k: Tensor,
    v: Tensor,
    weight: Tensor,
    inverse_rms: Tensor | None,
    key_floor: float,
    rope_table: Tensor,
    grid: list[int],
    segment_table: Tensor,
    max_segment_length: int,
) -> tuple[Tensor, Tensor]:
    states = _allocate_states(k, rope_table, segment_table)
    return states, k.new_empty(k.shape[:3] if inverse_rms is None else 0, dtype=torch.float32)


@register_torch_op("linear_state", fake=_allocate_state_outputs)
def _state_op(
    k: Tensor,
    v: Tensor,
    weight: Tensor,
    inverse_rms: Tensor | None,
    key_floor: float,
    rope_table: Tensor,
    grid: list[int],
    segment_table: Tensor,
    max_segment_length: int,
) -> tuple[Tensor, Tensor]:
    """Return the states, and for the backward pass 1 / RMS of each key, unless that is passed."""
    tables = (rope_table, grid, segment_table, max_segment_length)
    (k, v), token_stride = launch.make_tokens_aligned(k, v)
    launcher = _LinearAttentionLauncher(k, weight, *tables)
    if inverse_rms is None:
        inverse_rms = saved_inverse_rms = launch_inverse_rms(k)
    else:
        saved_inverse_rms = launcher.allocate_float32(0)
    scales = launch.make_scales_aligned(inverse_rms)
    has_per_head_scales = False
    states = launcher.compute_states(
        "linear_state", v, scales, token_stride, key_floor, [has_per_head_scales]
    )
    return states, saved_inverse_rms


@register_torch_op("linear_state_backward", fake=make_fake_like_inputs(3))
def _state_backward_op(
    k: Tensor,
    v: Tensor,
    weight: Tensor,
    inverse_rms: Tensor,
    d_states: Tensor,
    rope_table: Tensor,
    grid: list[int],
    segment_table: Tensor,
    max_segment_length: int,
) -> tuple[Tensor, Tensor, Tensor]:
    tables = (rope_table, grid, segment_table, max_segment_length)
    launcher = _LinearAttentionLauncher(make_contiguous_aligned(k), weight, *tables)
    v = make_contiguous_aligned(v)
    d_states = make_contiguous_aligned(d_states, torch.float32)
    inverse_rms = make_contiguous_aligned(inverse_rms, torch.float32)
    d_k = k.new_empty(k.shape)
    d_v = v.new_empty(v.shape)
    # The gradient of the RMSNorm needs a dot product over all heads of each token.
    per_head_dots = launcher.allocate_float32(*launcher.per_head_shape)
    launcher.launch_kernel(
        "linear_values_backward",
        activations=[v],
        buffers=[d_states, inverse_rms, d_v, per_head_dots],
    )
    d_weight = launcher.launch_with_weight_gradient(
        "linear_keys_backward",
        activations=[v],
        buffers=[d_states, inverse_rms, per_head_dots.sum(1), d_k],
    )
    return d_k, d_v, d_weight.to(weight.dtype)


def _select_state_saved(inputs: Any, outputs: Any) -> tuple[Any, ...]:
    k, v, weight, _inverse_rms, _key_floor, *tables = inputs
    _states, inverse_rms = outputs
    return k, v, weight, *tables, inverse_rms


def _compute_state_gradients(*args: Any) -> tuple[Tensor, ...]:
    k, v, weight, *tables, inverse_rms, d_states, _d_inverse_rms = args
    return _state_backward_op(k, v, weight, inverse_rms, d_states, *tables)


register_backward(_state_op, _compute_state_gradients, _select_state_saved)


def _count_past_states(past: Tensor | None) -> int:
    return 0 if past is None else past.shape[1]


@register_torch_op("linear_output", fake=make_fake_like_inputs(1))
def _output_op(
    q: Tensor,
    weight: Tensor,
    states: Tensor,
    past: Tensor | None,
    rope_table: Tensor,
    grid: list[int],
    segment_table: Tensor,
    max_segment_length: int,
    column_scales: Tensor | None,
) -> Tensor:
    tables = (rope_table, grid, segment_table, max_segment_length)
    (q,), token_stride = launch.make_tokens_aligned(q)
    launcher = _LinearAttentionLauncher(q, weight, *tables)
    output = q.new_empty(q.shape)
    states = make_contiguous_aligned(states, torch.float32)
    past = make_contiguous_aligned(past, torch.float32)
    launcher.launch_kernel(
        "linear_output",
        activations=[],
        buffers=[make_contiguous_aligned(column_scales, torch.float32), states, past, output],
        scalars=[token_stride, _count_past_states(past), DENOMINATOR_EPS],
    )
    return output


@register_torch_op("linear_output_backward", fake=make_fake_like_inputs(3))
def _output_backward_op(
    q: Tensor,
    weight: Tensor,
    states: Tensor,
    past: Tensor | None,
    rope_table: Tensor,
    grid: list[int],
    segment_table: Tensor,
    max_segment_length: int,
    d_out: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    tables = (rope_table, grid, segment_table, max_segment_length)
    launcher = _LinearAttentionLauncher(make_contiguous_aligned(q), weight, *tables)
    d_out = make_contiguous_aligned(d_out)
    d_q = q.new_empty(q.shape)
    states = make_contiguous_aligned(states, torch.float32)
    past = make_contiguous_aligned(past, torch.float32)
    # The weights with which each head of each token enters the gradient of its state.
    per_head_scales = launcher.allocate_float32(*launcher.per_head_shape, 2)
    d_weight = launcher.launch_with_weight_gradient(
        "linear_queries_backward",
        activations=[d_out],
        buffers=[states, past, d_q, per_head_scales],
        scalars=[_count_past_states(past), DENOMINATOR_EPS],
    )
    weight_gradient = d_weight.to(weight.dtype)
    has_per_head_scales = True
    d_states = launcher.compute_states(
        "linear_state",
        d_out,
        [per_head_scales],
        token_stride=q.shape[3],
        key_floor=0.0,
        flags=[has_per_head_scales],
    )
    return d_q, weight_gradient, d_states


def _compute_output_gradients(*args: Any) -> tuple[Tensor, ...]:
    *inputs, _column_scales, d_out = args
    _q, _weight, _states, past, _rope_table, _grid, segment_table, _ = inputs
    d_q, d_weight, d_states = _output_backward_op(*inputs, d_out)
    if past is None:
        return d_q, d_weight, d_states
    # A past state's gradient is the sum over the segments that read it. A GEMM with the
    # (past_count, S) indicator matrix computes it in a deterministic order.
    past_indices = segment_table[:, _PAST_INDEX_COLUMN]
    is_read = torch.arange(past.shape[1], device=past.device)[:, None] == past_indices
    d_past = (is_read.float() @ d_states.flatten(2)).view(past.shape)
    return d_q, d_weight, d_states, d_past


register_backward(_output_op, _compute_output_gradients)


def _run_state_kernel(
    k: Tensor | TensorWithRms,
    v: Tensor,
    weight: Tensor,
    rope: Rope,
    segments: SegmentTable,
    key_floor: float,
) -> Tensor:
    keys, inverse_rms = k if isinstance(k, TensorWithRms) else (k, None)
    states, _ = _state_op(keys, v, weight, inverse_rms, key_floor, *_unpack_tables(rope, segments))
    return states


def _run_output_kernel(
    q: Tensor,
    weight: Tensor,
    rope: Rope,
    segments: SegmentTable,
    states: Tensor,
    past: Tensor | None,
) -> Tensor:
    return _output_op(q, weight, states, past, *_unpack_tables(rope, segments), None)


def _get_requirements(x: Tensor, rope: Rope, segments: SegmentTable) -> dict[str, bool]:
    max_segments = launch.MAX_GRID_SIZE
    return {
        f"a head dim among {HEAD_DIMS}": rope.head_dim in HEAD_DIMS,
        f"at most {max_segments} chunks in a batch": len(x) * len(segments.lengths) <= max_segments,
    }


def _get_state_requirements(*args: Any) -> dict[str, bool]:
    k, v, _weight, rope, segments, _key_floor = args
    requirements = _get_requirements(v, rope, segments)
    if isinstance(k, TensorWithRms):
        requirements["k without its RMS if an input requires gradients"] = not needs_gradients(args)
    return requirements


# Sample inputs


def _build_sample_segments(factory: SampleInputFactory) -> SegmentTable:
    lengths = factory.shape.segment_lengths
    past_indices = [0] + [-1] * (len(lengths) - 1)
    return SegmentTable.from_lengths(lengths, past_indices, factory.device)


def _build_state_inputs(factory: SampleInputFactory) -> tuple[Any, ...]:
    k = factory.sample_activation()
    v = factory.sample_activation()
    weight = factory.sample_norm_weight()
    key_floor = 0.01
    return k, v, weight, factory.build_rope(), _build_sample_segments(factory), key_floor


def _build_output_inputs(factory: SampleInputFactory) -> tuple[Any, ...]:
    shape = factory.shape
    state_count = 1 + len(shape.segment_lengths)
    state_shape = (shape.num_heads, shape.head_dim + 1, shape.head_dim)
    all_states = factory.sample_normal(shape.batch_size, state_count, *state_shape).float() / 3
    all_states[..., -1, :].abs_()  # a sum of ReLU keys is not negative
    past = all_states[:, :1].contiguous()
    states = all_states[:, 1:].contiguous()
    q = factory.sample_activation()
    weight = factory.sample_norm_weight()
    return q, weight, factory.build_rope(), _build_sample_segments(factory), states, past


linear_state = Op(
    name="linear_state",
    reference=_run_state_reference,
    kernel=_run_state_kernel,
    check_shapes=_check_state_shapes,
    get_requirements=_get_state_requirements,
    build_sample_inputs=_build_state_inputs,
    get_specialization=lambda k, v, weight, rope, *_: {"head_dim": rope.head_dim},
)

linear_output = Op(
    name="linear_output",
    reference=_run_output_reference,
    kernel=_run_output_kernel,
    check_shapes=_check_output_shapes,
    get_requirements=lambda q, weight, rope, segments, *_: _get_requirements(q, rope, segments),
    build_sample_inputs=_build_output_inputs,
    get_specialization=lambda q, weight, rope, *_: {"head_dim": rope.head_dim},
)


# The same ops on the unscaled output of an FP8 GEMM


def _check_scaled_state_shapes(k: UnscaledProduct, v: UnscaledProduct, *args: Any) -> None:
    _check_state_shapes(k.values, v.values, *args)
    check_product_scales("k", k)
    check_product_scales("v", v)


def _run_scaled_state_reference(k: UnscaledProduct, v: UnscaledProduct, *args: Any) -> Tensor:
    return _run_state_reference(k.apply_scales(), v.apply_scales(), *args)


def _allocate_scaled_states(k: Tensor, *args: Any) -> Tensor:
    *_, rope_table, _grid, segment_table, _max_segment_length = args
    return _allocate_states(k, rope_table, segment_table)


@register_torch_op("linear_state_scaled", fake=_allocate_scaled_states)
def _scaled_state_op(
    k: Tensor,
    v: Tensor,
    scales: list[Tensor],
    weight: Tensor,
    key_floor: float,
    rope_table: Tensor,
    grid: list[int],
    segment_table: Tensor,
    max_segment_length: int,
) -> Tensor:
    """Return the states. `scales` are the row scales and the column scales of `k`, then of `v`."""
    tables = (rope_table, grid, segment_table, max_segment_length)
    (k, v), token_stride = launch.make_tokens_aligned(k, v)
    k_rows, k_columns, v_rows, v_columns = launch.make_scales_aligned(*scales)
    launcher = _LinearAttentionLauncher(k, weight, *tables)
    token_scales = launcher.allocate_float32(*k.shape[:3], 2)
    sizes = (k_rows.numel(), k.shape[3], token_stride)
    launch.launch_cuda(
        "rms_scales_scaled", k, k_rows, k_columns, v_rows, token_scales, *sizes, RMS_EPS
    )
    return launcher.compute_states(
        "linear_state_scaled", v, [token_scales, k_columns, v_columns], token_stride, key_floor
    )


def _run_scaled_state_kernel(k: UnscaledProduct, v: UnscaledProduct, *args: Any) -> Tensor:
    weight, rope, segments, key_floor = args
    scales = [k.row_scales, k.column_scales, v.row_scales, v.column_scales]
    tables = _unpack_tables(rope, segments)
    return _scaled_state_op(k.values, v.values, scales, weight, key_floor, *tables)


def _build_scaled_state_inputs(factory: SampleInputFactory) -> tuple[Any, ...]:
    _, k, v = factory.sample_unscaled_products(3)
    return k, v, *_build_state_inputs(factory)[2:]


def _check_scaled_output_shapes(q: UnscaledProduct, *args: Any) -> None:
    _check_output_shapes(q.values, *args)
    check_product_scales("q", q)


def _run_scaled_output_reference(q: UnscaledProduct, *args: Any) -> Tensor:
    return _run_output_reference(q.apply_scales(), *args)


def _run_scaled_output_kernel(q: UnscaledProduct, *args: Any) -> Tensor:
    weight, rope, segments, states, past = args
    # The row scales cancel in the division, as the RMS does.
    tables = _unpack_tables(rope, segments)
    return _output_op(q.values, weight, states, past, *tables, q.column_scales)


def _build_scaled_output_inputs(factory: SampleInputFactory) -> tuple[Any, ...]:
    q, _, _ = factory.sample_unscaled_products(3)
    return q, *_build_output_inputs(factory)[1:]


linear_state_scaled = Op(
    name="linear_state_scaled",
    reference=_run_scaled_state_reference,
    kernel=_run_scaled_state_kernel,
    check_shapes=_check_scaled_state_shapes,
    get_requirements=lambda k, v, *args: _get_state_requirements(k.values, v.values, *args),
    build_sample_inputs=_build_scaled_state_inputs,
    get_specialization=linear_state.get_specialization,
    differentiable=False,
)

linear_output_scaled = Op(
    name="linear_output_scaled",
    reference=_run_scaled_output_reference,
    kernel=_run_scaled_output_kernel,
    check_shapes=_check_scaled_output_shapes,
    get_requirements=lambda q, *args: linear_output.get_requirements(q.values, *args),
    build_sample_inputs=_build_scaled_output_inputs,
    get_specialization=linear_output.get_specialization,
    differentiable=False,
)
