"""The fused GEMM of q, k and v, and the variants that are autotuned with a GEMM's consumer."""

import copy
from collections import Counter
from dataclasses import replace

import pytest
import torch

from optica.bench.cases.costs import count_step_cost
from optica.bench.workloads import SCALES
from optica.model import projections
from optica.ops import autotune, launch
from optica.ops.backend import use_backend
from optica.ops.checks import compare
from optica.ops.op import Op
from tests.utils.common import (
    compute_relative_error,
    convert_latents_to_float64,
    create_random_inputs,
    create_random_model,
    run_guided_rollout,
)

SCALED_OPS = {
    "fp8_linear_unscaled",
    "linear_state_scaled",
    "linear_output_scaled",
    "softmax_inputs_scaled",
    "gated_conv_scaled",
}
CANDIDATE_OPS = {*SCALED_OPS, "linear_rms", "linear_rms_fp8"}
ACTIVATION_ELEMENTS = 2 * 8 * 1560 * 2240  # of one (B, P, T, D) tensor in a guided 480p step
parametrize_candidates = pytest.mark.parametrize(
    "variant, fp8, expected_ops",
    [
        ("scalar_scales", True, SCALED_OPS),
        ("rms_epilogue", True, {"linear_rms_fp8"}),
        ("rms_epilogue", False, {"linear_rms"}),
    ],
    ids=["scalar_scales", "rms_epilogue fp8", "rms_epilogue bf16"],
)


@pytest.fixture
def op_calls(monkeypatch):
    """The number of calls of each op, by name."""
    calls = Counter()
    call_op = Op.__call__

    def count_and_call(op, *args):
        calls[op.name] += 1
        return call_op(op, *args)

    monkeypatch.setattr(Op, "__call__", count_and_call)
    return calls


@pytest.fixture
def _offer_candidates_on_references(monkeypatch):
    monkeypatch.setattr(projections, "can_run_kernel", lambda *_: True)


def create_float64_case(**config_changes):
    model = create_random_model(**config_changes).double()
    inputs = create_random_inputs(model.config, position_count=3, batch_size=1)
    return model, convert_latents_to_float64(inputs)


def assert_equals_baseline(model, inputs, fp8):
    with use_backend("plain"):
        expected = run_guided_rollout(model, inputs, steps=1)
    actual = run_guided_rollout(model, inputs, steps=1, fp8=fp8)
    assert compute_relative_error(actual, expected) < 1e-9


@parametrize_candidates
@pytest.mark.parametrize("softmax_layer", [0, 1])  # the first block deduplicates its input
@pytest.mark.usefixtures("_offer_candidates_on_references")
def test_candidate_equals_baseline_in_float64(variant, fp8, expected_ops, softmax_layer, op_calls):
    model, inputs = create_float64_case(softmax_layers=(softmax_layer,))
    with autotune.force_variant(variant):
        assert_equals_baseline(model, inputs, fp8)
    assert CANDIDATE_OPS & set(op_calls) == expected_ops


@pytest.mark.parametrize("variant", ["scalar_scales", "rms_epilogue"])
@pytest.mark.parametrize("change", ["attention_bias", "one bias", "to_k", "norm_q", "norm_k"])
@pytest.mark.usefixtures("_offer_candidates_on_references")
def test_candidate_keeps_biases_and_hooks(variant, change):
    model, inputs = create_float64_case(attention_bias=change == "attention_bias")
    for block in model.transformer_blocks:
        if change == "one bias":
            block.attn1.to_v.bias = torch.nn.Parameter(torch.randn_like(block.attn1.norm_q.weight))
        elif change != "attention_bias":
            layer = getattr(block.attn1, change)
            layer.register_forward_hook(lambda _layer, _inputs, output: output + 1)
    with autotune.force_variant(variant):
        assert_equals_baseline(model, inputs, fp8=True)


@parametrize_candidates
def test_candidate_kernels_match_reference(variant, fp8, expected_ops, op_calls, device):
    if reason := launch.get_unavailable_reason(device, launch.HOPPER):
        pytest.skip(reason)
    model = create_random_model(attention_head_dim=32, chunk_size=1).to(device, torch.bfloat16)
    inputs = create_random_inputs(model.config, position_count=2, batch_size=1, grid=(3, 7))
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    with use_backend("reference"):
        reference = run_guided_rollout(model, inputs, steps=1, fp8=fp8)
        exact = run_guided_rollout(copy.deepcopy(model).double(), inputs, steps=1, fp8=fp8)
    with autotune.force_variant(variant):
        compare(run_guided_rollout(model, inputs, steps=1, fp8=fp8), reference, exact)
    assert expected_ops <= set(op_calls)


@pytest.mark.parametrize("consumer_milliseconds, is_chosen", [(0.25, True), (2, False)])
@pytest.mark.usefixtures("_offer_candidates_on_references")
def test_autotuning_times_gemm_with_consumer(
    consumer_milliseconds, is_chosen, op_calls, monkeypatch, tmp_path, caplog
):
    """The scalar-scaled GEMM saves 1 ms, and each of its consumers costs some of that."""
    milliseconds_by_op = dict.fromkeys(SCALED_OPS, consumer_milliseconds)
    milliseconds_by_op |= {"fp8_linear_unscaled": 1, "fp8_linear": 2, "linear_rms_fp8": 3}

    def measure_milliseconds(function, device):
        op_calls.clear()
        function()
        return sum(milliseconds_by_op.get(name, 0) * count for name, count in op_calls.items())

    monkeypatch.setenv("OPTICA_CACHE", str(tmp_path))
    monkeypatch.setattr(autotune, "_tuned_variants", {})
    monkeypatch.setattr(autotune, "_can_time", lambda device: True)
    monkeypatch.setattr(autotune, "_get_gpu_name_and_versions", lambda device: "H100")
    monkeypatch.setattr(autotune, "_measure_milliseconds", measure_milliseconds)
    # The timed runs must leave the KV cache and the states unchanged.
    assert_equals_baseline(*create_float64_case(), fp8=True)

    choices = {
        (key[0][0][0], choice)
        for (_, key), choice in autotune._tuned_variants.items()
        if "scalar_scales" in key
    }
    expected = "scalar_scales" if is_chosen else "rowwise_scales"
    consumer_names = ("linear_attention", "softmax_inputs", "gated_conv")
    assert choices == {(name, expected) for name in consumer_names}
    assert "incorrect" not in caplog.text


def test_references_are_not_autotuned(op_calls):
    with autotune.force_variant("scalar_scales"):
        assert_equals_baseline(*create_float64_case(), fp8=True)
    assert not CANDIDATE_OPS & set(op_calls)


def count_three_block_step(fp8, variant=None):
    """Count a guided 480p step of two linear blocks and a softmax block."""
    video = SCALES["full"].videos["480p"]
    video = replace(video, config=replace(video.config, num_layers=3, softmax_layers=(2,)))
    with autotune.force_variant(variant):
        return count_step_cost.__wrapped__(video, fp8)  # the cache ignores the variant


@pytest.mark.slow
def test_fp8_block_has_one_gemm_for_qkv():
    """The first block computes one of the four copies: two branches of two prompts."""
    qkv_flops = 2 * ACTIVATION_ELEMENTS * 3 * 2240
    gemm_flops = [kernel.flops for kernel in count_three_block_step(fp8=True).launches]
    assert gemm_flops.count(qkv_flops // 4) == 1
    assert gemm_flops.count(qkv_flops) == 2


@pytest.mark.slow
@pytest.mark.parametrize("fp8", [False, True])
def test_rms_epilogue_saves_one_read_of_keys_in_each_linear_block(fp8):
    default_cost = count_three_block_step(fp8)
    epilogue_cost = count_three_block_step(fp8, "rms_epilogue")
    assert epilogue_cost.flops == default_cost.flops
    key_bytes = 2 * ACTIVATION_ELEMENTS
    assert default_cost.bytes - epilogue_cost.bytes == pytest.approx(2 * key_bytes, rel=0.05)
