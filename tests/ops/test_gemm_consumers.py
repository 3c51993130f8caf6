"""The kernels that read a GEMM's output in place, or finish its scaling, and the RMS epilogue."""

import pytest
import torch

from optica.errors import InputError, KernelError
from optica.ops import autotune, launch
from optica.ops.checks import check_kernel, run_op_pass
from optica.ops.fp8 import fp8_linear, fp8_linear_unscaled, quantize
from optica.ops.gated_conv import gated_conv_scaled
from optica.ops.linear_attention import linear_output, linear_state, linear_state_scaled
from optica.ops.linear_rms import linear_rms, linear_rms_fp8
from optica.ops.normalization import TensorWithRms, compute_inverse_rms
from optica.ops.op import make_sample_inputs
from optica.ops.qk_norm_rope import softmax_inputs, softmax_inputs_scaled
from optica.ops.sample_inputs import OpShape
from optica.profiling.cost_counter import count_call_costs

SHAPE = OpShape(batch_size=2, segment_lengths=(2, 1))
parametrize_qkv_consumers = pytest.mark.parametrize(
    "op, slice_count",
    [(linear_state, 2), (linear_output, 1), (softmax_inputs, 3)],
    ids=["linear_state", "linear_output", "softmax_inputs"],
)


def skip_without_kernel(op, device):
    if reason := launch.get_unavailable_reason(device, op.capability):
        pytest.skip(reason)


def convert_to_column_slices(args, slice_count):
    """Move the leading activations into one wider tensor, with NaN in its other columns."""
    padding = torch.full_like(args[0], torch.nan)
    output = torch.cat([padding, *args[:slice_count]], dim=-1)
    return *output.chunk(slice_count + 1, -1)[1:], *args[slice_count:]


@parametrize_qkv_consumers
@pytest.mark.parametrize("gradients", [False, True], ids=["forward", "backward"])
def test_column_slices_match_reference(op, slice_count, gradients, device):
    args = make_sample_inputs(op, SHAPE, device, training=gradients)

    def run_on_slices(*args):
        return op(*convert_to_column_slices(args, slice_count))

    check_kernel(op, args, kernel=run_on_slices, gradients=gradients)


@parametrize_qkv_consumers
def test_column_slices_are_not_copied(op, slice_count):
    args = make_sample_inputs(op, SHAPE, "meta")
    sliced_args = convert_to_column_slices(args, slice_count)
    expected = count_call_costs(lambda: op(*args)).launches
    assert count_call_costs(lambda: op(*sliced_args)).launches == expected


@pytest.mark.parametrize("layout", ["different strides", "gap between slots", "transposed"])
def test_inputs_without_one_token_stride_are_copied(layout, device):
    k, v, *rest = make_sample_inputs(linear_state, SHAPE, device)
    expected = linear_state(k, v, *rest)
    if layout == "different strides":
        [k] = convert_to_column_slices([k], 1)
    elif layout == "gap between slots":
        k, v = (torch.cat([x, x], dim=2)[:, :, : x.shape[2]] for x in (k, v))
    else:
        k, v = (x.transpose(0, 1).contiguous().transpose(0, 1) for x in (k, v))
    assert torch.equal(linear_state(k, v, *rest), expected)


@pytest.mark.parametrize("magnitude", [1e-9, 1, 1e9])
def test_unscaled_product_holds_largest_sum_at_any_magnitude(magnitude, device):
    """Every FP8 value is 448, so the unscaled sum is 2.6e7, far beyond float16."""
    skip_without_kernel(fp8_linear_unscaled, device)
    x = torch.full((16, 128), magnitude, dtype=torch.bfloat16, device=device)
    x[0] = 0
    weight = quantize.reference(torch.full_like(x, 0.01))
    product = fp8_linear_unscaled(x, weight)
    assert product.values.max() > 2.5e7
    # Each result is rounded to bfloat16, and the product's twice.
    expected = fp8_linear(x, weight, None)
    torch.testing.assert_close(product.apply_scales(), expected, rtol=3 * 2**-8, atol=0)


@pytest.mark.parametrize(
    "op", [linear_state_scaled, softmax_inputs_scaled, gated_conv_scaled], ids=lambda op: op.name
)
@pytest.mark.parametrize("factor", [2**-40, 2**-9, 2**20])
def test_scaled_kernels_with_extreme_row_scales(op, factor, device):
    """At 2^-9, RMSNorm's epsilon is about as large as the scaled mean square."""
    x, *rest = make_sample_inputs(op, OpShape(head_dim=32), device)
    check_kernel(op, (x._replace(row_scales=x.row_scales * factor), *rest))


def test_scaled_softmax_inputs_without_cache_applies_value_scales(device):
    *args, _cache = make_sample_inputs(softmax_inputs_scaled, SHAPE, device)
    check_kernel(softmax_inputs_scaled, (*args, None))


@pytest.mark.parametrize("variant", linear_rms.variants)
@pytest.mark.parametrize("columns", [(0, 576), (256, 512), (120, 264), (568, 576)], ids=str)
def test_rms_epilogue_covers_exactly_its_columns(variant, columns, device, monkeypatch):
    """Small integers make the GEMM exact. Two programs compute all tiles between them."""
    skip_without_kernel(linear_rms, device)
    monkeypatch.setattr(launch, "get_sm_count", lambda device: 2)
    x = torch.randint(-2, 3, (1, 2, 67, 40), device=device).bfloat16()
    weight = torch.randint(-2, 3, (576, 40), device=device).bfloat16()
    with autotune.force_variant(variant):
        actual = linear_rms(x, weight, columns)
    expected = linear_rms.reference(x, weight, columns)
    assert torch.equal(actual.values, expected.values)
    torch.testing.assert_close(actual.inverse_rms, expected.inverse_rms, rtol=1e-5, atol=0)


def test_fp8_rms_epilogue_equals_rms_of_its_output(device):
    skip_without_kernel(linear_rms_fp8, device)
    x, weight, columns = make_sample_inputs(linear_rms_fp8, OpShape(), device)
    values, inverse_rms = linear_rms_fp8(x, weight, columns)
    expected = compute_inverse_rms(values[..., slice(*columns)])
    torch.testing.assert_close(inverse_rms, expected, rtol=2**-9, atol=0)


@pytest.mark.parametrize("columns", [(-1, 8), (8, 8), (0, 225)], ids=str)
def test_rms_epilogue_rejects_invalid_columns(columns):
    x, weight, _ = make_sample_inputs(linear_rms, OpShape(), "meta")
    with pytest.raises(InputError, match=r"columns must be a range within \(0, 224\), got"):
        linear_rms(x, weight, columns)


def test_linear_state_uses_given_rms(device):
    k, *rest = make_sample_inputs(linear_state, SHAPE, device)
    keys = TensorWithRms(k, 3 * compute_inverse_rms(k))
    check_kernel(linear_state, (keys, *rest))
    with pytest.raises(InputError, match=r"k\.inverse_rms must have shape \(2, 3, 21, 1\)"):
        linear_state(keys._replace(inverse_rms=keys.inverse_rms[:1]), *rest)
    with pytest.raises(KernelError, match="k without its RMS if an input requires gradients"):
        run_op_pass(linear_state, (keys, *rest), grad_outputs=[])
