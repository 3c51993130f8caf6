"""Each optimization against the plain baseline, in float64, where only a bug can differ."""

import copy
import functools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from optica import rollout
from optica.ops.backend import use_backend
from optica.ops.checks import compare
from tests.utils.common import (
    SMALL_CONFIG,
    compute_relative_error,
    create_random_config_case,
    create_random_inputs,
    create_random_model,
    run_guided_rollout,
)

TOLERANCE = 1e-9
# One guided step of each of 4 chunks. The first chunk has one branch, and the others have two.
SLOTS_PER_STEP = 2 * (1 + 3 * 2)
TOKENS_PER_SLOT = 6


@pytest.mark.parametrize("seed", range(15))
def test_optimized_rollout_matches_baseline(seed):
    model, inputs = create_random_config_case(seed)
    with use_backend("plain"):
        expected = run_guided_rollout(model, inputs)
    assert compute_relative_error(run_guided_rollout(model, inputs), expected) < TOLERANCE
    # FP8 scales float64 without rounding it, so this checks every scale and constant of that path.
    assert compute_relative_error(run_guided_rollout(model, inputs, fp8=True), expected) < TOLERANCE


@pytest.mark.parametrize("seed", range(10))
def test_optimized_outputs_and_gradients_match_baseline(seed):
    model, inputs = create_random_config_case(seed)

    def compute_output_and_gradients():
        output = torch.cat([x for x in model(**inputs) if x is not None])
        return output, *torch.autograd.grad(output.square().mean(), list(model.parameters()))

    with use_backend("plain"):
        expected_tensors = compute_output_and_gradients()
    for actual, expected in zip(compute_output_and_gradients(), expected_tensors, strict=True):
        assert compute_relative_error(actual, expected) < TOLERANCE


@functools.cache
def count_flops_by_module(backend, head_dim, step_count):
    model = create_random_model(chunk_size=1, attention_head_dim=head_dim)
    inputs = create_random_inputs(model.config, position_count=4, batch_size=1, text_length=4)
    with use_backend(backend), FlopCounterMode(display=False) as counter:
        run_guided_rollout(model, inputs, steps=step_count)
    return {name: sum(flops.values()) for name, flops in counter.get_flop_counts().items()}


def count_step_flops(module_suffix, backend="auto", head_dim=SMALL_CONFIG.attention_head_dim):
    """Return the matching modules' FLOPs in one denoising step, excluding one-time work."""
    one_step = count_flops_by_module(backend, head_dim, step_count=1)
    two_steps = count_flops_by_module(backend, head_dim, step_count=2)
    names = [name for name in two_steps if name.endswith(module_suffix)]
    return sum(two_steps[name] - one_step.get(name, 0) for name in names)


@pytest.mark.parametrize(
    "module_suffix, expected_fraction",
    [
        ("attn2.to_k", 0),  # computed once for each prompt
        ("attn2.to_q", 1 / 2),  # the negative prompt is one token
        ("attn1.to_q", (1 + 4 / SLOTS_PER_STEP) / 2),  # only 4 of block 0's slots are distinct
        ("TimeEmbedding", 4 / SLOTS_PER_STEP),  # computed once for each chunk
    ],
)
def test_optimization_reduces_flops(module_suffix, expected_fraction):
    baseline_flops = count_step_flops(module_suffix, backend="plain")
    assert baseline_flops > 0
    assert count_step_flops(module_suffix) == pytest.approx(expected_fraction * baseline_flops)


# The folded paths call neither `to_out` nor `conv_point`, so a count of those modules is always 0.
# These two tests count the layer around them.
def test_values_absorb_cross_attention_output_projection():
    head_dim = 32
    padded_text_length = 16
    head_count = SMALL_CONFIG.num_attention_heads
    hidden_size = head_count * head_dim
    # Multiply-adds per token and channel: to_q, the logits, and the probabilities' projection.
    multiply_adds = hidden_size + padded_text_length + head_count * padded_text_length
    query_flops = count_step_flops("attn2.to_q", head_dim=head_dim)
    assert query_flops > 0
    expected = query_flops * multiply_adds / hidden_size
    assert count_step_flops("attn2", head_dim=head_dim) == pytest.approx(expected)


def test_temporal_tap_is_folded_into_point_conv():
    hidden_size = SMALL_CONFIG.hidden_size
    inner_size = SMALL_CONFIG.feed_forward_size
    token_count = SMALL_CONFIG.num_layers * SLOTS_PER_STEP * TOKENS_PER_SLOT
    # Multiply-adds per token: conv_inverted, conv_depth, and one GEMM for the other two convs.
    multiply_adds = hidden_size * 2 * inner_size + 9 * 2 * inner_size + inner_size * hidden_size
    assert count_step_flops(".ff") == 2 * token_count * multiply_adds


def test_rollout_with_fp32_weights_runs_under_autocast():
    model = create_random_model(chunk_size=1)
    inputs = create_random_inputs(model.config, text_length=18)
    with torch.autocast("cpu", torch.bfloat16):
        actual = run_guided_rollout(model, inputs)
    assert compute_relative_error(actual, run_guided_rollout(model, inputs)) < 0.1


@pytest.mark.parametrize("seed", [0, 2, 3, 4])
def test_constant_folding_adds_no_bf16_error_over_baseline(seed):
    model, inputs = create_random_config_case(seed)
    model = model.bfloat16()
    exact = run_guided_rollout(copy.deepcopy(model).double(), inputs)
    with use_backend("plain"):
        baseline = run_guided_rollout(model, inputs)
    compare(run_guided_rollout(model, inputs), baseline, exact)


def test_backend_change_does_not_affect_rollout_in_progress():
    model, inputs = create_random_config_case(seed=2)

    def start_rollout():
        prompt = (inputs["text"], inputs["text_mask"])
        return rollout(model, inputs["noisy"], *prompt, steps=1, guidance=1)

    expected_chunks = list(start_rollout())
    chunk_iterator = start_rollout()
    chunks = [next(chunk_iterator)]
    with use_backend("plain"):
        chunks += chunk_iterator
    assert len(chunks) > 1
    torch.testing.assert_close(chunks, expected_chunks, rtol=0, atol=0)
