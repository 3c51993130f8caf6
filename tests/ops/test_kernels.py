"""Every kernel against its reference: on the GPU if there is one, or else on the CUDA emulator."""

import random

import pytest
import torch

from optica.ops import autotune, launch
from optica.ops.checks import check_kernel, make_grad_outputs, run_op_pass
from optica.ops.dual_branch import LatentFusion, ResidualUpdate, dual_branch_fp8, dual_branch_step
from optica.ops.fp8 import quantize
from optica.ops.fp8_attention import fp8_attention
from optica.ops.gated_conv import gated_conv, gated_conv_scaled
from optica.ops.linear_attention import (
    HEAD_DIMS,
    SegmentTable,
    linear_output,
    linear_output_scaled,
    linear_state,
    linear_state_scaled,
)
from optica.ops.nested import list_tensors, map_tensors
from optica.ops.norm_silu import DeferredSum, norm_silu
from optica.ops.op import make_sample_inputs
from optica.ops.precision import FP8
from optica.ops.qk_norm_rope import softmax_inputs, softmax_inputs_scaled
from optica.ops.registry import OPS, format_pass_name, list_op_passes
from optica.ops.sample_inputs import CHECKED_SHAPES, OpShape
from optica.ops.temporal_conv import NO_SOURCE, TapTable, temporal_conv
from optica.ops.text_attention import text_attention
from tests.utils.common import parametrize_op_passes

CUDA_OPS = [
    linear_state,
    linear_output,
    softmax_inputs,
    gated_conv,
    dual_branch_step,
    quantize,
    dual_branch_fp8,
    linear_state_scaled,
    linear_output_scaled,
    softmax_inputs_scaled,
    gated_conv_scaled,
]
HOPPER = (9, 0)
parametrize_all_passes = parametrize_op_passes(OPS)


def reverse_thread_order(monkeypatch):
    monkeypatch.setenv("OPTICA_EMULATOR_REVERSED", "1")


def pad_with_nan(tensor):
    """Copy `tensor` between two runs of NaN, which expose an out-of-bounds access."""
    if not tensor.is_floating_point():
        return tensor
    margin = 4096
    buffer = tensor.new_full((tensor.numel() + 2 * margin,), torch.nan)
    return buffer[margin:-margin].view(tensor.shape).copy_(tensor)


def check_kernel_at_shape(op, gradients, shape, device, seed=0):
    args = make_sample_inputs(op, shape, device, seed, training=gradients)
    check_kernel(op, map_tensors(args, pad_with_nan), gradients=gradients)


@parametrize_all_passes
@pytest.mark.parametrize("grid", [(1, 1), (7, 9), (5, 13), (30, 52)], ids=str)
def test_token_counts_around_tile_size(op, gradients, grid, device):
    if op is fp8_attention and grid == (30, 52) and device.type == "cpu":
        grid = (8, 19)  # the same incomplete tile, at 1% of the interpreter's time
    check_kernel_at_shape(op, gradients, OpShape(grid=grid, num_heads=1), device)


@parametrize_all_passes
@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_in_both_thread_orders(op, gradients, seed, device, monkeypatch):
    rng = random.Random(seed)
    shape = OpShape(
        batch_size=rng.randint(1, 3),
        segment_lengths=tuple(rng.randint(1, 3) for _ in range(rng.randint(1, 3))),
        grid=(rng.randint(1, 9), rng.randint(1, 18)),
        num_heads=rng.randint(1, 3),
        head_dim=HEAD_DIMS[seed % 3],
        hidden_size=8 * rng.randint(1, 40),
        text_length=16 * rng.randint(1, 9),
    )
    if seed >= 3:
        reverse_thread_order(monkeypatch)
    check_kernel_at_shape(op, gradients, shape, device, seed)


@parametrize_op_passes(CUDA_OPS)
@pytest.mark.parametrize("num_heads, head_dim", [(20, 112), (64, 64)])
def test_full_width(op, gradients, num_heads, head_dim, device):
    shape = OpShape(grid=(2, 9), num_heads=num_heads, head_dim=head_dim, hidden_size=5600)
    check_kernel_at_shape(op, gradients, shape, device)


@parametrize_op_passes([linear_state, linear_output])
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("thread_order", ["ascending", "reversed"])
def test_linear_attention_reuses_shared_memory_stages(
    op, gradients, head_dim, thread_order, device, monkeypatch
):
    monkeypatch.setattr(launch, "choose_split_count", lambda *_: 1)
    if thread_order == "reversed":
        reverse_thread_order(monkeypatch)
    shape = OpShape(segment_lengths=(4, 1), grid=(8, 13), head_dim=head_dim)
    check_kernel_at_shape(op, gradients, shape, device)


@parametrize_all_passes
def test_results_repeat_bit_for_bit(op, gradients, device, monkeypatch):
    def run_pass(grad_outputs=None):
        args = make_sample_inputs(op, CHECKED_SHAPES[1], device, training=gradients)
        return run_op_pass(op, args, grad_outputs)

    grad_outputs = make_grad_outputs(run_pass()) if gradients else None
    expected = run_pass(grad_outputs)
    reverse_thread_order(monkeypatch)
    assert all(map(torch.equal, run_pass(grad_outputs), expected))


@parametrize_all_passes
def test_strided_and_misaligned_inputs(op, gradients, device):
    def misalign_tensor(tensor):
        is_kv_cache = tensor.ndim == 5  # which must be aligned
        if tensor.dtype != torch.bfloat16 or is_kv_cache:
            return tensor
        return torch.cat([tensor[..., :1], tensor], dim=-1)[..., 1:]

    def run_misaligned(*args):
        result = op(*map_tensors(args, misalign_tensor))
        if gradients:
            for output in list_tensors(result):
                output.register_hook(misalign_tensor)
        return result

    args = make_sample_inputs(op, OpShape(batch_size=2), device, training=gradients)
    check_kernel(op, args, kernel=run_misaligned, gradients=gradients)


@parametrize_all_passes
def test_nan_input_propagates(op, gradients, device):
    args = make_sample_inputs(op, OpShape(), device, training=gradients)
    grad_outputs = make_grad_outputs(run_op_pass(op, args)) if gradients else None
    first_input = grad_outputs[0] if gradients else list_tensors(args)[0]
    first_input[0, 0, 0, 5] = torch.nan
    assert run_op_pass(op, args, grad_outputs)[0].isnan().any()


@parametrize_op_passes([dual_branch_step, dual_branch_fp8])
@pytest.mark.parametrize(
    "update_kind, fusion, has_modulation",
    [
        (None, None, True),
        ("ungated", None, True),
        ("gated", None, False),
        ("gated", LatentFusion(2, 1, stop_gradient=True), False),
        ("gated", LatentFusion(1, 2, stop_gradient=True), True),
        ("gated", LatentFusion(2, 1, stop_gradient=False), False),
        ("gated", LatentFusion(1, 2, stop_gradient=False), True),
        ("ungated", LatentFusion(1, 2, stop_gradient=False), True),
    ],
)
def test_dual_branch_optional_arguments(op, gradients, update_kind, fusion, has_modulation, device):
    shape = OpShape(batch_size=2, segment_lengths=(2, 1, 2))
    x, gated_update, _, modulation = make_sample_inputs(op, shape, device)
    updates = {None: None, "ungated": ResidualUpdate(gated_update.value), "gated": gated_update}
    args = (x, updates[update_kind], fusion, modulation if has_modulation else None)
    check_kernel(op, args, gradients=gradients)


@parametrize_op_passes([dual_branch_step])
def test_dual_branch_layer_norm_with_large_mean(op, gradients, device):
    x, _, _, modulation = make_sample_inputs(op, OpShape(), device)
    check_kernel(op, (4 * x + 1000, None, None, modulation), gradients=gradients)


@parametrize_op_passes([linear_output, softmax_inputs])
def test_attention_ops_without_history(op, gradients, device):
    *args, _history = make_sample_inputs(op, OpShape(batch_size=2), device)
    check_kernel(op, (*args, None), gradients=gradients)


def test_past_state_gradient_sums_over_segments(device):
    shape = OpShape(batch_size=2, segment_lengths=(1, 1, 1, 1))
    q, weight, rope, _, states, _ = make_sample_inputs(linear_output, shape, device)
    segments = SegmentTable.from_lengths(shape.segment_lengths, [-1, 2, 0, 2], device)
    past = states[:, 1:].flip(0)
    check_kernel(linear_output, (q, weight, rope, segments, states, past), gradients=True)


def test_softmax_inputs_writes_only_its_kv_cache_slots(device):
    q, k, v, *rest, _ = make_sample_inputs(softmax_inputs, OpShape(batch_size=2), device)
    cache = q.new_full((2, 2, 5, *q.shape[2:]), torch.nan)
    cache_view = cache[:, :, 2:4]
    _, k_out, v_out = softmax_inputs(q, k, v, *rest, cache_view)
    assert torch.equal(cache_view[0], k_out)
    assert torch.equal(cache_view[1], v)
    assert v_out.data_ptr() == cache_view[1].data_ptr()
    assert cache[:, :, [0, 1, 4]].isnan().all()


def test_negative_queries_give_zero_output_and_gradients(device):
    q, weight, *rest = make_sample_inputs(linear_output, OpShape(), device)
    args = (-q.abs(), weight.abs(), *rest)
    outputs = run_op_pass(linear_output, args)
    gradients = run_op_pass(linear_output, args, make_grad_outputs(outputs))
    assert not any(output.any() for output in outputs)
    assert not any(gradient.any() for gradient in gradients)


def list_tile_cases():
    """List each tile of each pass. Only `text_attention` has inputs that depend on the text."""
    cases = []
    for op, gradients in list_op_passes():
        text_lengths = [48, 192] if op is text_attention else [48]
        for variant in op.variants:
            for text_length in text_lengths:
                case_id = f"{format_pass_name(op, gradients)} {variant} {text_length}"
                cases.append(pytest.param(op, gradients, variant, text_length, id=case_id))
    return cases


@pytest.mark.parametrize("op, gradients, variant, text_length", list_tile_cases())
def test_each_tile(op, gradients, variant, text_length, device):
    if variant != op.variants[0] and launch.get_unavailable_reason(device, HOPPER):
        pytest.skip("the larger tiles need Hopper's shared memory")
    shape = OpShape(segment_lengths=(3, 1), grid=(9, 15), num_heads=3, text_length=text_length)
    with autotune.force_variant(variant):
        check_kernel_at_shape(op, gradients, shape, device)


@parametrize_op_passes([temporal_conv])
def test_temporal_conv_computes_next_carry(op, gradients, device):
    shape = OpShape(batch_size=2, segment_lengths=(1,))
    x, weight, carry, *_ = make_sample_inputs(op, shape, device)
    sources = [[-2, -1, 0], [-1, 0, NO_SOURCE], [0, NO_SOURCE, NO_SOURCE]]
    taps = TapTable.from_sources(sources, slot_count=1, device=device)
    check_kernel(op, (x, weight, carry, taps, True), gradients=gradients)


@pytest.mark.parametrize("text_length", [48, 192])
def test_text_attention_ignores_masked_keys(text_length, device):
    shape = OpShape(text_length=text_length)
    q, keys, values, mask = make_sample_inputs(text_attention, shape, device)
    mask[:, text_length // 3 :] = False
    expected = text_attention(q, keys, values, mask)
    keys[~mask] = 1e4
    assert torch.equal(text_attention(q, keys, values, mask), expected)


@pytest.mark.parametrize("channels", [8, 192, 384])
@pytest.mark.parametrize(
    "has_bias, has_shortcut, return_sum, has_past_frames",
    [(False, False, True, False), (True, False, False, True), (True, True, True, True)],
    ids=["value", "bias", "shortcut"],
)
def test_norm_silu_optional_arguments(
    channels, has_bias, has_shortcut, return_sum, has_past_frames, device
):
    value, shortcut = torch.randn(2, 2, 5, 7, channels, device=device).bfloat16()
    weight, bias = torch.randn(2, channels, device=device).bfloat16()
    value[0, 0, 0] = 0
    x = DeferredSum(value, bias if has_bias else None, shortcut if has_shortcut else None)
    past_frames = shortcut[1:] if has_past_frames else None
    check_kernel(norm_silu, (x, 9 * weight, return_sum, past_frames))


def test_norm_silu_pads_channels_to_weight_length(device):
    x, weight, return_sum, _ = make_sample_inputs(norm_silu, OpShape(batch_size=2), device)
    padded_weight = torch.cat([weight, weight[:32]])
    frames, total = norm_silu(x, padded_weight, return_sum, None)
    unpadded_frames, _ = norm_silu(x, weight, return_sum, None)
    assert frames.shape[-1] == 128
    assert torch.equal(frames[..., :96], unpadded_frames)
    assert not frames[..., 96:].any()
    assert total.shape[-1] == 96
    check_kernel(norm_silu, (x, padded_weight, return_sum, frames[1:]))


def test_quantize_matches_torch_rounding(device):
    all_values = torch.arange(2**16, device=device).to(torch.int16).view(torch.bfloat16)
    x = all_values[all_values.abs() <= 448][:34_752].view(-1, 48)
    x = torch.cat([x, x.new_full((len(x), 16), 448)], dim=1)  # so that each scale is 1
    values, scales, _ = quantize(x)
    assert scales.flatten().tolist() == pytest.approx([1] * len(x), rel=1e-6)
    is_equal = values.view(torch.uint8) == x.to(FP8).view(torch.uint8)
    if device.type == "cpu":
        assert is_equal.all()
    else:  # a GPU's division may leave the scale one bit off, which changes exact ties
        assert is_equal.float().mean() > 0.99
    assert not quantize(torch.zeros_like(x)).dequantize().any()
