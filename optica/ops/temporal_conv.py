"""The temporal convolution, with three taps and a residual connection.

A tap is a kernel offset. A tap that would read zero padding is skipped.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from optica.ops import autotune, launch
from optica.ops.autotune import TileConfig
from optica.ops.backend import get_backend
from optica.ops.fp8 import get_fp8_requirements, quantize
from optica.ops.launch import make_contiguous_aligned
from optica.ops.nested import needs_gradients
from optica.ops.op import Op, register_backward, register_torch_op
from optica.ops.precision import GemmOperand, QuantizedTensor
from optica.ops.sample_inputs import SampleInputFactory
from optica.ops.shapes import check_operand, check_rank, check_shape, raise_shape_error

NO_SOURCE = -3  # the sources -1 and -2 are the last two positions before the forward pass
_TAP_COUNT = 3
_CARRY_SLOTS = _TAP_COUNT - 1
# BLOCK_K is for bfloat16, and is doubled for FP8.
_TILES = (
    TileConfig(BLOCK_TOKENS=128, BLOCK_CHANNELS=128, BLOCK_K=32, num_warps=4, num_stages=4),
    TileConfig(BLOCK_TOKENS=128, BLOCK_CHANNELS=128, BLOCK_K=64, num_warps=8, num_stages=3),
    TileConfig(BLOCK_TOKENS=128, BLOCK_CHANNELS=256, BLOCK_K=64, num_warps=8, num_stages=3),
)


class TapSegment(NamedTuple):
    """Consecutive outputs for which one tap reads consecutive slots."""

    tap: int
    first_output: int
    first_source: int
    length: int


@dataclass(frozen=True)
class TapTable:
    """The slot that each tap of each output reads. The first P outputs are those of the slots."""

    sources: Tensor  # (outputs, 3) int32: a slot, or a negative value if it is not in this pass
    readers: Tensor  # (P, 6) int32: the outputs that read each slot, for the backward pass
    self_tap: int  # the tap with which a slot reads itself
    segments: tuple[TapSegment, ...]  # the reads of the other taps
    carry_count: int  # the number of leading outputs that read positions before this pass

    @classmethod
    def from_sources(
        cls, sources: Sequence[Sequence[int]], slot_count: int, device: torch.device
    ) -> "TapTable":
        """Build the table from `sources[output][tap]`, which is a slot, -1, -2 or `NO_SOURCE`."""
        self_tap = sources[0].index(0)
        segments: list[TapSegment] = []
        # The clean and the conditioned branch both read a clean slot, so a tap has two readers.
        readers = [[NO_SOURCE] * 2 * _TAP_COUNT for _ in range(slot_count)]
        for tap, tap_sources in enumerate(zip(*sources, strict=True)):
            for output, source in enumerate(tap_sources):
                if source < 0:
                    continue
                is_first_reader = readers[source][tap] < 0
                readers[source][tap if is_first_reader else _TAP_COUNT + tap] = output
                if tap == self_tap:
                    continue
                if output > 0 and source > 0 and source == tap_sources[output - 1] + 1:
                    segments[-1] = segments[-1]._replace(length=segments[-1].length + 1)
                else:
                    segments.append(TapSegment(tap, output, source, length=1))
        return cls(
            sources=launch.make_index_table(sources, device),
            readers=launch.make_index_table(readers, device),
            self_tap=self_tap,
            segments=tuple(segments),
            carry_count=sum(any(NO_SOURCE < source < 0 for source in row) for row in sources),
        )


def _unpack_taps(taps: TapTable) -> tuple[Tensor, Tensor, list[int]]:
    """Return the table as (sources, readers, tap_plan), since a torch op takes no dataclass."""
    return taps.sources, taps.readers, [taps.self_tap, taps.carry_count, *chain(*taps.segments)]


def _repack_taps(sources: Tensor, readers: Tensor, tap_plan: list[int]) -> TapTable:
    self_tap, carry_count, *segment_fields = tap_plan
    segments = map(TapSegment._make, batched(segment_fields, len(TapSegment._fields)))
    return TapTable(sources, readers, self_tap, tuple(segments), carry_count)


def _check_shapes(
    x: Tensor, weight: GemmOperand, carry: Tensor | None, taps: TapTable, add_residual: bool
) -> None:
    batch_size, slot_count, token_count, width = check_rank("x", x)
    expected_slots = taps.readers.shape[0]
    if slot_count != expected_slots:
        raise_shape_error("x", x, f"(batch, {expected_slots}, tokens, width) to match taps")
    check_shape("weight", check_operand("weight", weight), (width, _TAP_COUNT * width))
    check_shape("carry", carry, (batch_size, _CARRY_SLOTS, token_count, width))


def _convolve_with_gemms(
    x: Tensor,
    tap_input: Tensor,
    weight: Tensor,
    carry: Tensor | None,
    taps: TapTable,
    add_residual: bool,
) -> Tensor:
    """Run one GEMM per tap segment. `tap_input` is `x`, or `x` rounded to FP8 and dequantized."""
    batch_size, slot_count, token_count, width = x.shape
    tap_weights = weight.to(tap_input.dtype).T.split(width)
    tokens = tap_input.flatten(0, 2)
    if add_residual:
        output = torch.addmm(x.flatten(0, 2).to(tokens.dtype), tokens, tap_weights[taps.self_tap])
    else:
        output = tokens @ tap_weights[taps.self_tap]
    output = output.view(batch_size, -1, width)
    extra_outputs = len(taps.sources) - slot_count
    if extra_outputs:
        output = F.pad(output, (0, 0, 0, extra_outputs * token_count)).contiguous()
    for tap, first_output, first_source, length in taps.segments:
        output.narrow(1, first_output * token_count, length * token_count).baddbmm_(
            tap_input.narrow(1, first_source, length).flatten(1, 2),
            tap_weights[tap].expand(batch_size, -1, -1),
        )
    output = output.view(batch_size, -1, token_count, width)
    if carry is not None:
        output[:, : taps.carry_count] += carry[:, : taps.carry_count]
    return output.to(x.dtype)


def _run_reference(
    x: Tensor, weight: GemmOperand, carry: Tensor | None, taps: TapTable, add_residual: bool
) -> Tensor:
    """Convolve `x` over time.

    Args:
        x: (B, P, T, D).
        weight: (D, 3 * D), with the taps' matrices side by side. If it is quantized, the taps read
            `x` rounded to FP8.
        carry: (B, 2, T, D), the terms that earlier positions add to the first outputs.
        taps: The slot that each tap of each output reads.
        add_residual: Whether to add `x`. Pass False if the identity is folded into `weight`.

    Returns:
        (B, outputs, T, D).
    """
    tap_input = x
    if isinstance(weight, QuantizedTensor):
        tap_input = quantize.reference(x).dequantize()
        weight = weight.dequantize()
    return _convolve_with_gemms(x, tap_input, weight, carry, taps, add_residual)


def _allocate_output(x: Tensor, weight: Tensor, carry: Any, sources: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], sources.shape[0], *x.shape[2:])


@register_torch_op("temporal_conv", fake=_allocate_output)
def _forward_op(
    x: Tensor,
    weight: Tensor,
    carry: Tensor | None,
    sources: Tensor,
    readers: Tensor,
    tap_plan: list[int],
    add_residual: bool,
    weight_scales: Tensor | None,
) -> Tensor:
    """Run the fastest of the Triton tiles and cuBLAS. `weight_scales` selects FP8."""
    x = make_contiguous_aligned(x)
    carry = make_contiguous_aligned(carry)
    taps = _repack_taps(sources, readers, tap_plan)
    batch_size, slot_count, token_count, width = x.shape
    output_count = len(sources)
    fp8 = weight_scales is not None
    tap_input = x
    input_scales = None
    if fp8:
        tap_input, input_scales, _ = quantize.kernel(x)
    tensor_arguments = (
        tap_input,
        input_scales,
        make_contiguous_aligned(weight.view(tap_input.dtype), tap_input.dtype),
        make_contiguous_aligned(weight_scales, torch.float32),
        sources,
        x if add_residual else None,
        carry,
    )
    read_count = min(slot_count, output_count) + sum(segment.length for segment in taps.segments)

    def launch_tile(tile: TileConfig) -> Tensor:
        output = _allocate_output(x, weight, carry, sources)
        token_tiles = math.ceil(token_count / tile.BLOCK_TOKENS)
        channel_tiles = math.ceil(width / tile.BLOCK_CHANNELS)
        if fp8:
            tile = tile._replace(BLOCK_K=2 * tile.BLOCK_K)
        launch.launch_triton(
            "temporal_conv",
            batch_size * output_count * token_tiles * channel_tiles,
            *tensor_arguments,
            output,
            slot_count,
            output_count,
            taps.carry_count,
            token_count,
            width,
            SOURCES_PER_OUTPUT=sources.shape[1],
            **tile._asdict(),
            flops=2 * batch_size * read_count * token_count * width**2,
        )
        return output

    variants = {tile.name: partial(launch_tile, tile) for tile in _TILES}
    if get_backend() == "auto" and not fp8:
        variants["cuBLAS"] = partial(_run_reference, x, weight, carry, taps, add_residual)
    problem_key = ("temporal_conv", *x.shape, fp8, add_residual, *tap_plan)
    variant_name = autotune.choose_variant(problem_key, variants, x.device)
    return variants[variant_name]()


def _make_placeholder(x: Tensor, weight: Tensor, carry: Any, sources: Tensor, *_: Any) -> Tensor:
    return x.new_zeros(()).expand(x.shape[0], sources.shape[0], *x.shape[2:])


@register_torch_op("temporal_conv_blank", fake=_make_placeholder)
def _placeholder_op(
    x: Tensor,
    weight: Tensor,
    carry: Tensor | None,
    sources: Tensor,
    readers: Tensor,
    tap_plan: list[int],
    add_residual: bool,
) -> Tensor:
    """Save the inputs for the conv's backward pass, and compute nothing.

    Activation checkpointing stops recomputing a block once all tensors for its backward pass are
    saved, and an op saves after it has run. With this op first, the conv that ends a block is not
    recomputed.
    """
    return _make_placeholder(x, weight, carry, sources)


def _select_saved(inputs: Any, output: Tensor) -> tuple[Any, ...]:
    return *inputs, autotune.get_forced_variant()


def _compute_gradients(
    x: Tensor,
    weight: Tensor,
    carry: Tensor | None,
    sources: Tensor,
    readers: Tensor,
    tap_plan: list[int],
    add_residual: bool,
    forced_variant: str | None,
    d_out: Tensor,
) -> tuple[Tensor, ...]:
    taps = _repack_taps(sources, readers, tap_plan)
    _, slot_count, _, width = x.shape

    # The gradient of x is the same conv, with each read reversed and each tap's matrix transposed.
    reversed_segments = tuple(
        segment._replace(first_output=segment.first_source, first_source=segment.first_output)
        for segment in taps.segments
    )
    reversed_taps = TapTable(
        sources=readers,
        readers=sources,
        self_tap=taps.self_tap,
        segments=reversed_segments,
        carry_count=0,
    )
    transposed_weight = weight.view(width, _TAP_COUNT, width).permute(2, 1, 0).reshape(width, -1)
    with autotune.force_variant(forced_variant):
        d_x = _forward_op(
            d_out, transposed_weight, None, *_unpack_taps(reversed_taps), add_residual, None
        )

    self_segment = TapSegment(taps.self_tap, first_output=0, first_source=0, length=slot_count)

    def compute_tap_gradient(tap: int) -> Tensor:
        # One GEMM covers all segments of the tap, so that their sum is accumulated in float32.
        segments = [segment for segment in (self_segment, *taps.segments) if segment.tap == tap]
        output_ranges = [(segment.first_output, segment.length) for segment in segments]
        source_ranges = [(segment.first_source, segment.length) for segment in segments]
        return _gather_tokens(d_out, output_ranges).T @ _gather_tokens(x, source_ranges)

    d_weight = torch.cat([compute_tap_gradient(tap) for tap in range(_TAP_COUNT)], dim=1)
    if carry is None:
        return d_x, d_weight
    unused_carry_slots = _CARRY_SLOTS - taps.carry_count
    d_carry = F.pad(d_out[:, : taps.carry_count], (0, 0, 0, 0, 0, unused_carry_slots))
    return d_x, d_weight, d_carry


def _gather_tokens(x: Tensor, slot_ranges: list[tuple[int, int]]) -> Tensor:
    """Return the tokens in each (start, length) range of slots, as a (tokens, D) matrix."""
    slices = [x.narrow(1, start, length) for start, length in slot_ranges or [(0, 0)]]
    return (slices[0] if len(slices) == 1 else torch.cat(slices, dim=1)).flatten(0, 2)


register_backward(_placeholder_op, _compute_gradients, _select_saved)


class _RedirectGradient(torch.autograd.Function):
    """The identity on `value`, without a copy, whose gradient goes to `placeholder`."""

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, value: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        return grad_outputs[0], None


def _run_kernel(
    x: Tensor, weight: GemmOperand, carry: Tensor | None, taps: TapTable, add_residual: bool
) -> Tensor:
    weight_scales = None
    if isinstance(weight, QuantizedTensor):
        weight_values, weight_scales = weight.get_op_arguments()
    else:
        weight_values = weight.to(x.dtype)
    args = (x, weight_values, carry, *_unpack_taps(taps), add_residual)
    if not needs_gradients(args):
        return _forward_op(*args, weight_scales)
    placeholder = _placeholder_op(*args)
    with torch.no_grad():
        output = _forward_op(*args, weight_scales)
    return _RedirectGradient.apply(placeholder, output)


def _get_fp8_conv_requirements(x: Tensor, *_: object) -> dict[str, bool]:
    return launch.get_triton_requirements(x) | get_fp8_requirements(x.shape[3])


def _build_sample_inputs(factory: SampleInputFactory) -> tuple[Any, ...]:
    """Build a causal conv in which only the first segment reads earlier positions."""
    shape = factory.shape
    sources: list[list[int]] = []
    for length in shape.segment_lengths:
        first_slot = len(sources)
        for index in range(length):
            offsets = range(index - _CARRY_SLOTS, index + 1)
            sources.append(
                [
                    first_slot + offset if offset >= 0 or first_slot == 0 else NO_SOURCE
                    for offset in offsets
                ]
            )
    if factory.training and len(shape.segment_lengths) > 1:
        sources[-1][1] = 0  # two branches read one clean slot with the same tap
    taps = TapTable.from_sources(sources, shape.slot_count, factory.device)
    weight = factory.sample_weight(_TAP_COUNT * shape.width)
    carry = factory.sample_activation(slot_count=_CARRY_SLOTS)
    add_residual = factory.training
    return factory.sample_activation(), weight, carry, taps, add_residual


def _build_fp8_sample_inputs(factory: SampleInputFactory) -> tuple[Any, ...]:
    x, weight, carry, taps, _ = _build_sample_inputs(factory)
    return x, quantize.reference(weight), carry, taps, True


_VARIANTS = tuple(tile.name for tile in _TILES)

temporal_conv = Op(
    name="temporal_conv",
    reference=_run_reference,
    kernel=_run_kernel,
    check_shapes=_check_shapes,
    get_requirements=lambda x, *_: launch.get_triton_requirements(x),
    build_sample_inputs=_build_sample_inputs,
    variants=_VARIANTS,
)

temporal_conv_fp8 = Op(
    name="temporal_conv_fp8",
    reference=_run_reference,
    kernel=_run_kernel,
    check_shapes=_check_shapes,
    get_requirements=_get_fp8_conv_requirements,
    build_sample_inputs=_build_fp8_sample_inputs,
    differentiable=False,
    variants=_VARIANTS,
    capability=launch.ADA,
)
