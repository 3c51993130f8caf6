"""Sliding-window attention, for videos that are longer than the window."""

import random
from dataclasses import replace
from itertools import islice

import pytest
import torch

from optica import rollout
from optica.errors import ConfigError
from optica.generation.cuda_graphs import GraphedCallable
from optica.model.kv_cache import AttentionWindow
from tests.generation.helpers import NARROW_MLP_RATIO, track_instances
from tests.utils.common import (
    compute_relative_error,
    convert_latents_to_float64,
    create_random_inputs,
    create_random_model,
    run_guided_rollout,
)


def zero_parameters(layer):
    for parameter in layer.parameters():
        parameter.zero_()


def run_uncached_windowed_rollout(model, inputs, window, anchor):
    """Denoise each chunk in one step, in a separate video of only the chunks in its window."""
    config = model.config
    temporal_patch = config.temporal_patch
    noise = inputs["noisy"]
    clean_chunks = []
    history = []
    for chunk_noise in noise.split(config.get_chunk_frame_counts(noise.shape[2]), dim=2):
        while sum(chunk.shape[2] for chunk in [*history, chunk_noise]) > window * temporal_patch:
            del history[1 if anchor else 0]
        chunks = [*history, chunk_noise]
        video = torch.cat(chunks, dim=2)
        model.config = replace(config, first_chunk_size=chunks[0].shape[2] // temporal_patch)
        sigma = video.new_full((len(video), video.shape[2] // temporal_patch), 0.999)
        prediction = model(video, sigma, inputs["text"], inputs["text_mask"], clean=video).final
        clean = prediction[:, :, -chunk_noise.shape[2] :]
        clean_chunks.append(clean)
        history.append(clean)
    return torch.cat(clean_chunks, dim=2)


def create_windowed_case(seed, anchor, **config_changes):
    """Return a float64 model with random chunk sizes, its inputs, and a near-minimal window."""
    rng = random.Random(seed)
    chunk_size = rng.choice([1, 2, 3])
    model = create_random_model(
        mlp_ratio=NARROW_MLP_RATIO,
        chunk_size=chunk_size,
        first_chunk_size=rng.choice([None, 1, 4, "remainder"]),
        **config_changes,
    ).double()
    position_count = rng.randint(19, 24)
    inputs = create_random_inputs(model.config, position_count=position_count)
    first_chunk_length = model.config.get_first_chunk_length(position_count)
    min_window = AttentionWindow.get_min_position_count(chunk_size, first_chunk_length, anchor)
    return model, convert_latents_to_float64(inputs), min_window + rng.randint(0, 3)


@pytest.mark.slow
@pytest.mark.parametrize("anchor", [False, True])
@pytest.mark.parametrize("attending_block", range(4))
@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_windowed_attention_matches_video_of_window_chunks(anchor, attending_block, seed):
    """Only one block reads the history, so its cache entry for a chunk depends on no other."""
    model, inputs, window = create_windowed_case(
        4 * seed + attending_block, anchor, num_layers=4, softmax_layers=(1, 2)
    )
    for index, block in enumerate(model.transformer_blocks):
        zero_parameters(block.ff.conv_temp)
        if index == attending_block:
            block.attn1.to_out[0].weight.mul_(4)  # amplifies the history's effect on the output
        else:
            zero_parameters(block.attn1.to_out)
    actual = run_guided_rollout(model, inputs, window=window, anchor=anchor, steps=1, guidance=1)
    unwindowed = run_guided_rollout(model, inputs, steps=1, guidance=1)
    assert compute_relative_error(actual, unwindowed) > 1e-3
    expected = run_uncached_windowed_rollout(model, inputs, window, anchor)
    assert compute_relative_error(actual, expected) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@torch.no_grad()
def test_window_does_not_affect_temporal_conv(seed):
    anchor = seed % 2 == 1
    model, inputs, window = create_windowed_case(seed, anchor)
    for block in model.transformer_blocks:
        zero_parameters(block.attn1.to_out)
    actual = run_guided_rollout(model, inputs, window=window, anchor=anchor)
    assert compute_relative_error(actual, run_guided_rollout(model, inputs)) < 1e-9


@pytest.mark.slow
def test_window_accumulates_no_error_over_1100_positions():
    model = create_random_model(chunk_size=4, temporal_patch=1)
    inputs = create_random_inputs(model.config, position_count=1100, batch_size=1, grid=(1, 1))

    def generate_last_chunk(noise):
        *_, last_chunk = rollout(
            model, noise, inputs["text"], inputs["text_mask"], steps=1, guidance=1, window=12
        )
        return last_chunk

    short_noise = inputs["noisy"][:, :, -80:]
    expected = generate_last_chunk(short_noise)
    assert compute_relative_error(generate_last_chunk(inputs["noisy"]), expected) < 1e-4

    # The comparison is sensitive to the history: changing the previous chunk changes the result.
    changed_noise = short_noise.clone()
    changed_noise[:, :, -8:-4] *= -1
    assert compute_relative_error(generate_last_chunk(changed_noise), expected) > 1e-2


@pytest.fixture
def pipeline(bundled_pipeline):
    """The bundled model, as if it were trained on 8 frames, which are 4 chunks."""
    defaults = bundled_pipeline.defaults.given(frames=8, height=16, width=16, steps=1)
    return replace(bundled_pipeline, defaults=defaults)


def generate_first_chunks(pipeline, chunk_count, **kwargs):
    chunks = pipeline.stream("a red ball", seed=0, output_type="latent", **kwargs)
    return torch.cat(list(islice(chunks, chunk_count)), dim=1)


def test_unbounded_stream_has_bounded_pass_count(pipeline, monkeypatch, caplog):
    passes = track_instances(monkeypatch, GraphedCallable)
    generate_first_chunks(pipeline, 40, num_frames=10**12)
    assert len(passes) == 8  # a noisy and a clean pass for each chunk of the window
    assert not caplog.records


def test_default_window_is_trained_length(pipeline):
    actual = generate_first_chunks(pipeline, 10, num_frames=10**12)
    assert torch.equal(actual, generate_first_chunks(pipeline, 10, num_frames=20, window=8))


def test_longer_window_warns_and_changes_only_later_frames(pipeline, caplog):
    default = generate_first_chunks(pipeline, 10, num_frames=10**12)
    longer = generate_first_chunks(pipeline, 10, num_frames=20, window=20)
    assert "expect lower quality from 20 frames" in caplog.text
    assert compute_relative_error(default[:, :8], longer[:, :8]) < 1e-5
    assert compute_relative_error(default, longer) > 1e-5


def test_anchor_is_reset_between_videos(pipeline):
    first = generate_first_chunks(pipeline, 6, num_frames=20, anchor=True)
    second = generate_first_chunks(pipeline, 6, num_frames=20, anchor=True)
    assert torch.equal(first, second)


def test_stream_rejects_window_too_short_for_anchor(pipeline):
    with pytest.raises(ConfigError, match="window must be at least 8 frames, not 6"):
        pipeline.stream("a red ball", window=6, anchor=True)
