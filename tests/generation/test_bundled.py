"""The bundled model, which is the suite's trained fixture and a pipeline of format version 1."""

from dataclasses import replace

import pytest
import torch

from benchmarks.bundled_quality import ATTRIBUTE_COMBINATIONS, generate_videos, measure_quality
from benchmarks.step_cache_quality import Experiment, compute_psnr, count_control_steps
from optica import OpticaPipeline
from optica.config.generation import GenerationConfig, ReuseConfig, SamplingConfig, VideoShape
from optica.data.bounce import Bounce
from optica.generation.serialization import BUNDLED_MODEL, DISTILLED_SUBFOLDER
from optica.recipes.presets import RECIPES

ATTRIBUTES = ATTRIBUTE_COMBINATIONS[0]
SCENE = Bounce(*ATTRIBUTES, phase=0.3, initial_speed=0.5)


def test_bundled_model_is_under_6_mb():
    assert sum(path.stat().st_size for path in BUNDLED_MODEL.rglob("*.*")) < 6e6


def test_bundled_model_matches_tiny_recipe(bundled_pipeline):
    recipe = RECIPES["tiny"]
    assert bundled_pipeline.transformer.config == recipe.model
    expected = GenerationConfig(video=recipe.video, sampling=recipe.sampling, from_image=True)
    assert bundled_pipeline.defaults == expected


@pytest.mark.slow
@pytest.mark.parametrize("subfolder", [None, DISTILLED_SUBFOLDER])
def test_bundled_model_meets_quality_thresholds(subfolder):
    pipeline = OpticaPipeline.from_pretrained(subfolder=subfolder)
    quality = measure_quality(generate_videos(pipeline, ATTRIBUTE_COMBINATIONS[::7], batch_size=4))
    assert quality.prompt_accuracy == 1
    assert quality.psnr > 30
    assert quality.frame_change_ratio == pytest.approx(1, abs=0.25)
    assert quality.speed_ratio == pytest.approx(1, abs=0.25)


def render_scene(**changes):
    return replace(SCENE, **changes).render_frames(32, 64, 64)


def measure_video(video):
    return measure_quality({ATTRIBUTES: video})


def test_quality_metrics_accept_ground_truth():
    quality = measure_video(render_scene())
    assert quality.prompt_accuracy == 1
    assert quality.psnr > 40
    assert quality.frame_change_ratio == pytest.approx(1, abs=0.05)
    assert quality.speed_ratio == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "changes", [{"color": "purple"}, {"shape": "square"}, {"motion": "diagonally"}]
)
def test_prompt_accuracy_detects_wrong_attribute(changes):
    assert measure_video(render_scene(**changes)).prompt_accuracy == 0


def test_speed_ratio_detects_static_video():
    video = render_scene()
    assert measure_video(video[:1].expand_as(video)).speed_ratio == 0


def test_frame_change_ratio_detects_shuffled_frames():
    assert measure_video(render_scene()[torch.randperm(32)]).frame_change_ratio > 2


def test_psnr_detects_pixel_noise():
    video = render_scene()
    assert measure_video(video + torch.randint(20, video.shape, dtype=torch.uint8)).psnr < 30


@pytest.mark.slow
def test_step_cache_benchmark_charges_computed_steps_as_plain_ones(bundled_pipeline):
    experiment = Experiment(bundled_pipeline, VideoShape(frames=4, height=64, width=64), seeds=[0])
    sampling = SamplingConfig(steps=5, guidance=3, shift=10)
    chunk_flops = experiment.count_chunk_flops(sampling)
    # The negative's row costs less: it has one token, and shares the first block's projections.
    for counts in chunk_flops:
        assert 0.5 < counts.unguided / counts.guided < 0.6

    cached = experiment.generate_videos(sampling, ReuseConfig(step_cache=10), chunk_flops)
    assert count_control_steps(cached.flops.item(), chunk_flops) == 3  # the warmup and the last
    control = experiment.generate_videos(replace(sampling, steps=3), ReuseConfig(), chunk_flops)
    assert control.flops == cached.flops
    assert 15 < compute_psnr(cached.videos, control.videos) < 60
