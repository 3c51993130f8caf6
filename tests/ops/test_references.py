"""The references against their definitions, at sizes that the conformance cases do not reach."""

import math

import pytest
import torch

from optica.ops.gated_conv import gated_conv
from optica.ops.linear_attention import SegmentTable, linear_output, linear_state
from optica.ops.nested import map_tensors
from optica.ops.op import make_sample_inputs
from optica.ops.rope import Rope
from optica.ops.sample_inputs import OpShape
from tests.utils.common import compute_relative_error

CPU = torch.device("cpu")
THETA = (10000, 2000, 2000)
KEY_FLOOR = 0.01
ROPE = Rope.from_times([3, 4], grid=(2, 3), head_dim=32, theta=THETA, device=CPU)


@pytest.mark.parametrize(
    "slot, token, expected_channels",
    [(1, 0, range(40)), (0, 2, range(40, 76)), (0, 1, range(76, 112))],
    ids=["time", "height", "width"],
)
def test_rope_axis_rotates_only_its_channels_at_head_dim_112(slot, token, expected_channels):
    rope = Rope.from_times([0, 1], grid=(2, 2), head_dim=112, theta=THETA, device=CPU)
    rotated = rope.apply_rotation(torch.ones(1, 2, 4, 1, 112))[0, slot, token, 0]
    assert (rotated != 1).nonzero().flatten().tolist() == list(expected_channels)


def test_rope_phase_is_accurate_at_large_position():
    time = 10_000_001
    rope = Rope.from_times([time], grid=(1, 1), head_dim=112, theta=THETA, device=CPU)
    angle = time * 10000 ** (-2 / 40)
    expected = [math.cos(angle), math.sin(angle)]
    assert rope.table[0, 1].tolist() == pytest.approx(expected, abs=1e-6)


def run_linear_attention(q, k, v):
    segments = SegmentTable.from_lengths([2], past_indices=[-1], device=CPU)
    weight = torch.ones(64)
    states = linear_state(k, v, weight, ROPE, segments, KEY_FLOOR)
    return linear_output(q, weight, ROPE, segments, states, None)


def test_linear_attention_equals_quadratic_form():
    q, k, v = torch.randn(3, 1, 2, 6, 64, dtype=torch.float64)
    actual = run_linear_attention(q, k, v)
    q, k = (torch.rms_norm(x, [64], eps=1e-5).relu().view(1, 2, 6, 2, 32) for x in (q, k))
    scores = torch.einsum("ptha,qsha->pthqs", ROPE.apply_rotation(q)[0], ROPE.apply_rotation(k)[0])
    numerator = torch.einsum("pthqs,qshe->pthe", scores, v.view(2, 6, 2, 32))
    denominator = torch.einsum("ptha,qsha->pth", q[0], k[0] + KEY_FLOOR)
    expected = (numerator / denominator[..., None]).reshape(actual.shape)
    assert compute_relative_error(actual, expected) < 1e-12


@pytest.mark.parametrize(
    "query_signs, key_signs",
    [([-1, -1], [1, 1]), ([1, -1], [-1, 1])],
    ids=["all negative", "no positive channel in common"],
)
def test_linear_attention_is_finite_for_degenerate_queries(query_signs, key_signs):
    q, k, v = torch.rand(3, 1, 2, 6, 64)
    q = q * torch.tensor(query_signs).repeat(32)
    k = k * torch.tensor(key_signs).repeat(32)
    inputs = [x.clone().requires_grad_() for x in (q, k, v)]
    output = run_linear_attention(*inputs)
    assert output.abs().max() < 1000
    for gradient in torch.autograd.grad(output.square().sum(), inputs):
        assert gradient.isfinite().all()


@pytest.mark.parametrize("tile_elements", [1, 21 * 32])
def test_tiled_gated_conv_matches_untiled(tile_elements, monkeypatch):
    args = map_tensors(make_sample_inputs(gated_conv, OpShape(batch_size=2)), torch.Tensor.double)
    expected = gated_conv(*args)
    monkeypatch.setattr("optica.ops.gated_conv._CPU_TILE_ELEMENTS", tile_elements)
    with torch.no_grad():
        assert compute_relative_error(gated_conv(*args), expected) < 1e-12
