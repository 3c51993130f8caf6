"""Every op rejects a misshapen argument, on its reference and on its kernel."""

import re

import pytest
import torch

from optica.ops.backend import use_backend
from optica.ops.dual_branch import LatentFusion, Modulation, dual_branch_step
from optica.ops.fp8 import fp8_linear, fp8_linear_unscaled, quantize
from optica.ops.fp8_attention import fp8_attention
from optica.ops.gated_conv import gated_conv
from optica.ops.linear_attention import (
    SegmentTable,
    linear_output,
    linear_output_scaled,
    linear_state,
)
from optica.ops.linear_rms import linear_rms, linear_rms_fp8
from optica.ops.nested import list_tensors, map_tensors
from optica.ops.norm_silu import norm_silu
from optica.ops.op import make_sample_inputs
from optica.ops.registry import OPS
from optica.ops.rope import Rope
from optica.ops.sample_inputs import OpShape
from optica.ops.sdpa import compute_attention, run_sdpa
from optica.ops.temporal_conv import TapTable, temporal_conv
from optica.ops.text_attention import text_attention

META = torch.device("meta")
SHAPE = OpShape(
    batch_size=2,
    segment_lengths=(2, 1),
    grid=(2, 3),
    num_heads=2,
    head_dim=32,
    hidden_size=16,
    text_length=48,
)
GEMM_OPS = (fp8_linear, fp8_linear_unscaled, linear_rms, linear_rms_fp8)
# (op, index of the tensor, axis) where no other argument constrains the size.
UNCONSTRAINED_AXES = {
    *((op, 0, axis) for op in GEMM_OPS for axis in range(3)),
    (text_attention, 0, 1),
    (text_attention, 0, 2),
    (fp8_attention, 0, 1),
    (gated_conv, 0, 0),
    (gated_conv, 0, 1),
    (linear_output, 3, 1),  # past states that no segment reads
    (linear_output_scaled, 5, 1),
    (linear_rms, 1, 0),  # which `columns` bounds, with another message
    (norm_silu, 3, 0),  # a longer weight adds zero channels
}


@pytest.fixture(autouse=True, params=["reference", "kernels"])
def _use_each_backend(request):
    with use_backend(request.param), torch.no_grad():
        yield


def list_wrong_shapes(op, index, shape):
    """Return `shape` with another rank, and with each axis broadcastable or too large."""
    has_variable_rank = op in (fp8_linear, fp8_linear_unscaled) and index == 0
    shapes = [(), shape[-1:]] if has_variable_rank else [(), (1, *shape), shape[1:]]
    for axis, size in enumerate(shape):
        if (op, index, axis) not in UNCONSTRAINED_AXES:
            wrong_sizes = {1, size + 1} - {size}
            shapes += [(*shape[:axis], wrong, *shape[axis + 1 :]) for wrong in wrong_sizes]
    return shapes


def reshape_argument(args, target, shape):
    return map_tensors(args, lambda tensor: tensor.new_empty(shape) if tensor is target else tensor)


def build_rope(times, head_dim):
    return Rope.from_times(times, SHAPE.grid, head_dim, theta=(1, 1, 1), device=META)


@pytest.mark.parametrize("op", [op for op in OPS if op is not quantize], ids=lambda op: op.name)
def test_each_axis_of_each_argument_is_checked(op):
    args = make_sample_inputs(op, SHAPE, META)
    op(*args)
    for index, tensor in enumerate(list_tensors(args)):
        for shape in list_wrong_shapes(op, index, tensor.shape):
            with pytest.raises(ValueError, match=rf"^{op.name}: \S+ must have shape \(.*, got \("):
                op(*reshape_argument(args, tensor, shape))


def test_dual_branch_step_rejects_3d_input():
    x = torch.empty(2, 10, 16, device=META)
    message = "x must have shape (batch, slots, tokens, width), got (2, 10, 16)"
    with pytest.raises(ValueError, match=re.escape(message)):
        dual_branch_step(x, None, None, Modulation(x[:, :1], x[:, :1], 1e-6))


@pytest.mark.parametrize("target, length", [(-1, 1), (0, 0), (2, 1), (0, 2)])
def test_dual_branch_step_rejects_out_of_range_fusion(target, length):
    x, update, _, modulation = make_sample_inputs(dual_branch_step, SHAPE, META)
    with pytest.raises(ValueError, match=f"<= 3, .* got target={target} and length={length}"):
        dual_branch_step(x, update, LatentFusion(target, length, stop_gradient=True), modulation)


@pytest.mark.parametrize(
    "op, index, table, expected",
    [
        (linear_state, 3, build_rope([0, 1], head_dim=32), "(batch, 2, 6, heads"),
        (linear_state, 3, build_rope([0, 1, 2], head_dim=48), "heads * 48)"),
        (
            linear_state,
            4,
            SegmentTable.from_lengths([2, 2], [0, -1], META),
            "(batch, 4, tokens, width)",
        ),
        (linear_output, 3, SegmentTable.from_lengths([2, 1], [1, -1], META), "(2, 2, 2, 33, 32)"),
        (
            temporal_conv,
            3,
            TapTable.from_sources([[-2, -1, 0]], 1, META),
            "(batch, 1, tokens, width)",
        ),
        (gated_conv, 4, (3, 1), "(batch, slots, 3, 2 * hidden)"),
    ],
    ids=["rope slots", "rope head dim", "segment lengths", "past index", "taps", "grid"],
)
def test_op_rejects_table_for_another_shape(op, index, table, expected):
    args = list(make_sample_inputs(op, SHAPE, META))
    args[index] = table
    with pytest.raises(ValueError, match=re.escape(expected)):
        op(*args)


def test_quantize_rejects_scalar():
    with pytest.raises(ValueError, match=re.escape("x must have shape (..., width), got ()")):
        quantize(torch.empty((), device=META))


def test_norm_silu_rejects_misshapen_past_frames():
    x, weight, return_sum, _ = make_sample_inputs(norm_silu, SHAPE, META)
    with pytest.raises(ValueError, match=re.escape("past_frames must have shape (2, 18, 1, 96)")):
        norm_silu(x, weight, return_sum, x.value[:, :1])


@pytest.mark.parametrize("function", [compute_attention, run_sdpa])
def test_softmax_attention_does_not_broadcast_keys(function):
    q = torch.empty(2, 5, 3, 8, dtype=torch.bfloat16, device=META)
    with pytest.raises(ValueError, match=re.escape("k must have shape (2, 5, 3, 8), got (1, ")):
        function(q, q[:1], q[:1])
