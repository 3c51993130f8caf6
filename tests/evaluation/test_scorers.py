"""The synthetic-scene, natural-statistics and vision-language scorers."""

import cv2
import numpy as np
import pytest
import torch

from optica.data.bounce import Bounce
from optica.data.lanes import Lanes
from optica.data.synthetic import sample_synthetic_clip
from optica.errors import ConfigError, InputError
from optica.evaluation.clips import SceneClips
from optica.evaluation.corruptions import corrupt_frames
from optica.evaluation.scorers.natural_statistics import NaturalStatisticsScorer
from optica.evaluation.scorers.synthetic import SyntheticSceneScorer
from optica.evaluation.scorers.vlm import VlmScorer
from tests.utils.transformers_fixtures import save_llava
from tests.utils.video_fixtures import add_pixel_noise, make_panning_frames

CPU = torch.device("cpu")


def apply_blur(frames, sigma):
    blurred_frames = [cv2.GaussianBlur(frame, (0, 0), sigma) for frame in frames.numpy()]
    return torch.from_numpy(np.stack(blurred_frames))


def reduce_contrast(frames, fraction):
    return frames.float().lerp(torch.tensor(128.0), fraction).byte()


# A weak and a strong setting of each degradation.
DEGRADATIONS = {add_pixel_noise: (4, 16), apply_blur: (0.7, 2), reduce_contrast: (0.3, 0.7)}


def assert_degradations_lower_score(scorer, frames, prompt):
    clean_score = scorer(frames, prompt).mean()
    for degradation, (weak, strong) in DEGRADATIONS.items():
        weak_score = scorer(degradation(frames, weak), prompt).mean()
        strong_score = scorer(degradation(frames, strong), prompt).mean()
        assert clean_score > weak_score, degradation.__name__
        assert weak_score >= strong_score, degradation.__name__


@pytest.mark.parametrize(
    "scene_class, size", [(Bounce, (32, 32)), (Lanes, (24, 24)), (Lanes, (32, 48))]
)
@pytest.mark.parametrize("seed", range(3))
def test_scene_scorer_ranks_real_above_degraded(scene_class, size, seed):
    frames, prompt = sample_synthetic_clip(scene_class, 12, size, np.random.default_rng(seed))
    scorer = SyntheticSceneScorer(scene_class)
    scores = scorer(frames, prompt)
    assert scores.min() > 0.97
    assert scorer(corrupt_frames(frames, seed), prompt).mean() < scores.mean()
    assert_degradations_lower_score(scorer, frames, prompt)


@pytest.fixture
def lanes_frames():
    shapes = (("red", "ball", 0, 1), ("blue", "square", 5, 2), ("green", "ball", 23, -1))
    return Lanes("checks", 0, 1, shapes).render_frames(4, 24, 24)


@pytest.mark.parametrize("prompt", ["", "red", "blue green red shapes on checks"])
def test_lanes_score_is_high_for_matching_prompt(prompt, lanes_frames):
    assert SyntheticSceneScorer(Lanes)(lanes_frames, prompt).min() > 0.99


@pytest.mark.parametrize(
    "prompt", ["yellow", "blue cyan red shapes on checks", "blue green red shapes on stripes"]
)
def test_lanes_score_is_low_for_mismatched_prompt(prompt, lanes_frames):
    assert SyntheticSceneScorer(Lanes)(lanes_frames, prompt).max() < 0.85


def test_bounce_score_depends_on_prompt():
    frames = Bounce("red", "ball", "vertically", "black", 0.1, 1).render_frames(4, 32, 32)
    scorer = SyntheticSceneScorer(Bounce)
    assert scorer(frames, "a red disc").min() > 0.97
    assert scorer(frames, "a blue disc").max() < 0.5


def test_statistics_scorer_ranks_held_out_above_degraded():
    fitted_frames = (torch.from_numpy(make_panning_frames(seed, 1)) for seed in range(64))
    scorer = NaturalStatisticsScorer(fitted_frames)
    for seed in range(100, 104):
        assert_degradations_lower_score(scorer, torch.from_numpy(make_panning_frames(seed, 4)), "")


def test_scene_clip_count_above_limit_is_rejected():
    with pytest.raises(ConfigError, match=r"--clips must be at most 100,000 .* not 100,001"):
        SceneClips(Bounce, 100_001, seed=0)


def test_vlm_scorer_returns_expected_rating(tmp_path):
    processor, model = save_llava(tmp_path)
    frames = np.concatenate([make_panning_frames(seed, 1) for seed in range(10)])
    text = "<image> How would you rate the quality of this image? The quality of the image is"
    ratings = []
    for frame in frames:
        logits = model(**processor(frame, text, return_tensors="pt")).logits[0, -1]
        ratings.append(logits[3:].softmax(0) @ torch.tensor([0, 0.25, 0.5, 0.75, 1]))
    expected = torch.stack(ratings).detach()
    assert expected.std() > 1e-3
    scores = VlmScorer(str(tmp_path), CPU)(torch.from_numpy(frames), "")
    torch.testing.assert_close(scores, expected)


def test_vlm_scorer_error_names_empty_directory(tmp_path):
    with pytest.raises(InputError, match=tmp_path.name):
        VlmScorer(str(tmp_path), CPU)
