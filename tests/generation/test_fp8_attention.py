"""Rollouts with an FP8 KV cache. test_cuda_graphs.py covers their graphs."""

import copy

import pytest
import torch

from optica.config.generation import SamplingConfig
from optica.generation.denoiser import DenoiserPool
from optica.generation.events import iterate_chunk_latents
from optica.generation.noise import split_into_chunks
from optica.generation.rollout import RolloutRequest, iterate_rollout_events
from optica.generation.timeline import Timeline
from optica.model.kv_cache import AttentionWindow, SlidingWindowKVCache
from optica.ops.backend import use_backend
from optica.ops.checks import compare
from optica.ops.launch import ADA, get_unavailable_reason
from optica.ops.quantized_kv import quantize_kv
from optica.ops.rope import Rope
from tests.generation.helpers import NARROW_MLP_RATIO
from tests.utils.common import (
    SMALL_CONFIG,
    compute_relative_error,
    convert_latents_to_float64,
    create_random_inputs,
    create_random_model,
    run_guided_rollout,
)


def create_float64_case(position_count=5, **config_changes):
    """In float64 the cache has FP8's layout and scales, but nothing is rounded."""
    model = create_random_model(mlp_ratio=NARROW_MLP_RATIO, **config_changes).double()
    inputs = create_random_inputs(model.config, position_count=position_count)
    return model, convert_latents_to_float64(inputs)


def assert_equals_default_rollout(model, inputs, **options):
    """A difference of exactly zero would mean that both rollouts took the same path."""
    actual = run_guided_rollout(model, inputs, fp8_attention=True, **options)
    assert 0 < compute_relative_error(actual, run_guided_rollout(model, inputs, **options)) < 1e-9


@pytest.mark.parametrize(
    "config_changes",
    [{"softmax_layers": (0, 1)}, {"free_branch": False}, {"chunk_size": None}],
    ids=str,
)
def test_unrounded_cache_equals_default_cache(config_changes):
    assert_equals_default_rollout(*create_float64_case(**config_changes))


@pytest.mark.parametrize("anchor", [False, True])
def test_unrounded_cache_equals_default_cache_past_window(anchor):
    model, inputs = create_float64_case(position_count=13, first_chunk_size=1)
    assert_equals_default_rollout(model, inputs, window=7, anchor=anchor, steps=1)


def test_unrounded_cache_equals_default_cache_with_guidance_reuse():
    assert_equals_default_rollout(*create_float64_case(), steps=3, guidance_reuse=0.5)


def test_unrounded_cache_equals_default_cache_with_hooked_norms():
    model, inputs = create_float64_case()
    unhooked = run_guided_rollout(model, inputs, fp8_attention=True)
    attention = model.transformer_blocks[1].attn1
    attention.norm_q.register_forward_hook(lambda _, args, output: output / 500)
    attention.norm_k.register_forward_hook(lambda _, args, output: output * -1000)
    assert_equals_default_rollout(model, inputs)
    hooked = run_guided_rollout(model, inputs, fp8_attention=True)
    assert compute_relative_error(hooked, unhooked) > 1e-3


def test_unrounded_cache_equals_default_cache_with_prefix():
    model, inputs = create_float64_case(position_count=6)
    timeline = Timeline(model.config, position_count=6, first_chunk_length=2, prefix_length=2)
    prefix, noise = inputs["noisy"].split([4, 8], dim=2)

    def generate_latents(fp8_attention):
        request = RolloutRequest.build(
            model,
            noise.shape,
            lambda: list(inputs["text"]),
            lambda: list(-inputs["text"]),
            SamplingConfig(steps=2, guidance=3),
            fp8_attention=fp8_attention,
            timeline=timeline,
        )
        events = iterate_rollout_events(
            request, split_into_chunks(noise, timeline), DenoiserPool(), prefix_latents=prefix
        )
        return torch.cat(list(iterate_chunk_latents(events)), dim=2)

    assert 0 < compute_relative_error(generate_latents(True), generate_latents(False)) < 1e-9


def test_fp8_attention_changes_float32_latents_slightly():
    model = create_random_model()
    inputs = create_random_inputs(model.config)
    actual = run_guided_rollout(model, inputs, fp8_attention=True)
    assert 1e-4 < compute_relative_error(actual, run_guided_rollout(model, inputs)) < 0.03


def test_anchor_is_rounded_twice_however_often_it_is_rotated():
    config = SMALL_CONFIG
    k, v = torch.randn(2, 1, 2, 20, config.hidden_size).bfloat16()
    cache = SlidingWindowKVCache(config, 1, AttentionWindow(6, anchor=True), 20, k, fp8=True)
    cache.clear()
    kv = cache.layer_caches[1].attention
    for start in range(0, 100, 2):
        quantize_kv(k, v, kv.narrow_positions(cache.cached_position_count, 2))
        cache.advance(range(start, start + 2), next_chunk_length=2)

    anchor_keys, anchor_values = kv.narrow_positions(0, 2).dequantize()
    _, recent_values = kv.narrow_positions(2, 2).dequantize()
    assert torch.equal(anchor_values, recent_values)
    head_dim = config.attention_head_dim
    rope = Rope.from_times([96], (1, 1), head_dim, config.rope_theta, k.device)
    expected_keys = rope.apply_rotation(k.float().unflatten(-1, (-1, head_dim))).flatten(-2)
    assert compute_relative_error(anchor_keys, expected_keys) < 0.04  # one rounding gives 0.027


def test_kernels_match_reference(device):
    if reason := get_unavailable_reason(device, ADA):
        pytest.skip(reason)
    model = create_random_model(attention_head_dim=32, num_layers=1, softmax_layers=(0,))
    model.to(device, torch.bfloat16).requires_grad_(False)
    model.transformer_blocks[0].attn1.to_out[0].weight.mul_(8)  # so that its error dominates
    inputs = create_random_inputs(model.config, position_count=4, batch_size=1)
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    with use_backend("reference"):
        reference = run_guided_rollout(model, inputs, steps=1, fp8_attention=True)
        exact = run_guided_rollout(copy.deepcopy(model).double(), inputs, steps=1)
    compare(run_guided_rollout(model, inputs, steps=1, fp8_attention=True), reference, exact)
