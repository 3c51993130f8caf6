"""Corruptions, motion metrics and standard errors, on inputs with known results."""

import cv2
import numpy as np
import pytest
import torch

from optica.evaluation.corruptions import CORRUPTIONS, corrupt_frames
from optica.evaluation.diagnostics import compute_psnr
from optica.evaluation.motion import compute_motion_metrics
from optica.evaluation.statistics import estimate_bootstrap_interval, estimate_mean, estimate_ratio
from tests.utils.video_fixtures import add_pixel_noise, make_panning_frames

FRAME_SIZE = (128, 160)


def make_panning_video(speed):
    return torch.from_numpy(make_panning_frames(0, 6, FRAME_SIZE, speed))


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corruption_changes_30_percent_of_frames(name):
    frames = torch.randint(40, 200, (400, 24, 32, 3), dtype=torch.uint8)
    is_changed = (corrupt_frames(frames, 0, [name]) != frames).flatten(1).any(1)
    assert 0.23 < is_changed.float().mean() < 0.37


def test_corruption_is_independent_of_other_selected_corruptions():
    frames = torch.randint(40, 200, (60, 24, 32, 3), dtype=torch.uint8)
    separate = torch.stack([corrupt_frames(frames, 1, [name]) for name in CORRUPTIONS])
    combined = corrupt_frames(frames, 1)
    is_changed = (separate != frames).flatten(2).any(2)  # (corruptions, frames)
    frame_indices = (is_changed.sum(0) == 1).nonzero()[:, 0]  # those with exactly one corruption
    corruption_indices = is_changed.int().argmax(0)[frame_indices]
    assert len(frame_indices) > 10
    assert torch.equal(combined[frame_indices], separate[corruption_indices, frame_indices])
    assert not torch.equal(combined, corrupt_frames(frames, 2))


@pytest.mark.parametrize("seed", range(5))
def test_warp_displacement_is_at_most_3_percent_of_short_side(seed):
    coordinates = np.zeros((100, 200, 3), np.float32)
    coordinates[..., :2] = np.indices((100, 200)).transpose(1, 2, 0)
    displacement = CORRUPTIONS["warp"](coordinates, np.random.default_rng(seed)) - coordinates
    assert 1 < np.linalg.norm(displacement, axis=2).max() < 3.03  # OpenCV rounds to 1/32


def test_motion_scales_with_speed():
    slow = compute_motion_metrics(make_panning_video(speed=2))
    fast = compute_motion_metrics(make_panning_video(speed=4))
    assert 1.7 < fast.motion / slow.motion < 2.8
    assert fast.flicker < fast.change / 4


@pytest.mark.parametrize("speed", [1, 2, 8])
def test_motion_of_dense_texture_equals_speed(speed):
    noise = np.random.default_rng(0).normal(size=(128, 200, 3))
    texture = 128 + 250 * cv2.GaussianBlur(noise, (0, 0), 1.5)
    texture = torch.from_numpy(texture).clamp(0, 255).byte()
    frames = torch.stack([texture[:, speed * index : speed * index + 160] for index in range(4)])
    assert compute_motion_metrics(frames).motion == pytest.approx(100 * speed / 128, rel=0.1)


def test_static_video_has_zero_motion_metrics():
    assert compute_motion_metrics(make_panning_video(speed=0)) == (0, 0, 0)


def test_noise_counts_as_flicker_and_not_as_motion():
    moving = compute_motion_metrics(make_panning_video(speed=2))
    noisy = compute_motion_metrics(add_pixel_noise(make_panning_video(speed=0), 8))
    assert noisy.motion < moving.motion / 100
    assert noisy.flicker > 2 * moving.flicker


def test_unrelated_frames_have_high_flicker():
    frames = np.concatenate([make_panning_frames(seed, 1, FRAME_SIZE) for seed in range(6)])
    flicker = compute_motion_metrics(torch.from_numpy(frames)).flicker
    assert flicker > 10 * compute_motion_metrics(make_panning_video(speed=2)).flicker


def test_psnr_is_averaged_over_frames():
    reference = torch.zeros(2, 4, 4, 3, dtype=torch.uint8)
    frames = reference + torch.tensor([51, 255], dtype=torch.uint8).view(2, 1, 1, 1)
    assert compute_psnr(frames, reference) == pytest.approx(-10 * np.log10(0.04) / 2)


@pytest.mark.parametrize("seed_count, seed_std", [(1, 0), (3, 0.4)])
def test_standard_error_matches_empirical_std_of_mean(seed_count, seed_std):
    rng = np.random.default_rng(0)
    clip_effects = rng.normal(size=(2000, 1, 20))
    seed_effects = seed_std * rng.normal(size=(2000, seed_count, 1))
    estimates = [estimate_mean(trial) for trial in clip_effects + seed_effects]
    means = np.array([estimate["mean"] for estimate in estimates])
    errors = np.array([estimate["error"] for estimate in estimates])
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(means.std(), rel=0.05)


def test_ratio_is_paired_by_clip():
    values = np.random.default_rng(0).random((1, 20))
    assert estimate_ratio(2 * values, values) == {"mean": 2, "error": 0}


def test_ratio_with_zero_denominator_is_none():
    assert estimate_ratio(np.ones((1, 20)), np.zeros((1, 20))) is None


def test_bootstrap_interval_matches_normal_approximation():
    values = np.random.default_rng(0).normal(size=200)
    interval = estimate_bootstrap_interval(values)
    standard_error = estimate_mean(values[None])["error"]
    assert interval["high"] - interval["low"] == pytest.approx(3.92 * standard_error, rel=0.1)
