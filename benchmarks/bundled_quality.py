"""Measure the frame quality, motion and prompt accuracy of a model of the Bounce dataset."""

import argparse
from collections.abc import Iterator, Sequence
from itertools import batched, product
from statistics import mean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optica import OpticaPipeline
from optica.data.bounce import BACKGROUNDS, COLORS, MOTIONS, SHAPES, Bounce
from optica.evaluation.scorers.synthetic import BounceAttributes, find_nearest_bounce_frames

ATTRIBUTE_COMBINATIONS: list[BounceAttributes] = list(product(COLORS, SHAPES, MOTIONS, BACKGROUNDS))
REAL_VIDEO_COUNT = 4  # rendered for each generated video, as the reference of its motion

VideosByAttributes = dict[BounceAttributes, Tensor]  # each (frames, 64, 64, 3), uint8


class BounceQuality(NamedTuple):
    """Averages over videos.

    Attributes:
        prompt_accuracy: The fraction of videos that fit their prompt better than any prompt with
            one attribute changed.
        psnr: In dB, against the nearest valid frames with the prompt's attributes.
        frame_change_ratio: The mean pixel difference of adjacent frames, relative to real videos.
        speed_ratio: The mean distance moved in one frame, relative to real videos.
    """

    prompt_accuracy: float
    psnr: float
    frame_change_ratio: float
    speed_ratio: float


class _TrajectoryFit(NamedTuple):
    mean_squared_error: float  # to the nearest valid frames
    speed: float  # the mean distance between the object's positions in those frames


def _compute_mean_change(values: Tensor) -> float:
    """Return the mean absolute difference along the first dimension."""
    return values.float().diff(dim=0).abs().mean().item()


def _fit_trajectory(video: Tensor, attributes: BounceAttributes) -> _TrajectoryFit:
    errors, positions = find_nearest_bounce_frames(video, attributes)
    return _TrajectoryFit(errors.mean().item(), _compute_mean_change(positions))


def _iterate_single_changes(attributes: BounceAttributes) -> Iterator[BounceAttributes]:
    for other in ATTRIBUTE_COMBINATIONS:
        if sum(a != b for a, b in zip(attributes, other, strict=True)) == 1:
            yield other


def _measure_video(
    video: Tensor, attributes: BounceAttributes, rng: np.random.Generator
) -> BounceQuality:
    fit = _fit_trajectory(video, attributes)
    follows_prompt = all(
        fit.mean_squared_error < _fit_trajectory(video, other).mean_squared_error
        for other in _iterate_single_changes(attributes)
    )
    real_videos = [
        Bounce(*attributes, *rng.random(2).tolist()).render_frames(len(video), 64, 64)
        for _ in range(REAL_VIDEO_COUNT)
    ]
    real_frame_change = mean(map(_compute_mean_change, real_videos))
    real_speed = mean(_fit_trajectory(real_video, attributes).speed for real_video in real_videos)
    return BounceQuality(
        prompt_accuracy=float(follows_prompt),
        psnr=-10 * np.log10(max(fit.mean_squared_error, 1e-10)),
        frame_change_ratio=_compute_mean_change(video) / real_frame_change,
        speed_ratio=fit.speed / real_speed,
    )


def measure_quality(videos: VideosByAttributes) -> BounceQuality:
    """Return the mean quality of `videos`, each against the attributes of its prompt."""
    rng = np.random.default_rng(0)
    qualities = [_measure_video(video, attributes, rng) for attributes, video in videos.items()]
    return BounceQuality(*np.mean(qualities, axis=0).tolist())


def generate_videos(
    pipeline: OpticaPipeline, combinations: Sequence[BounceAttributes], batch_size: int = 1
) -> VideosByAttributes:
    """Generate one video for each of `combinations`, with its index in the full list as seed."""
    videos: VideosByAttributes = {}
    for batch in batched(combinations, batch_size):
        prompts = ["a {} {} bounces {} on {}".format(*attributes) for attributes in batch]
        seeds = [ATTRIBUTE_COMBINATIONS.index(attributes) for attributes in batch]
        videos.update(zip(batch, pipeline(prompts, seed=seeds).frames, strict=True))
    return videos


def _generate_and_report(model: str | None, *, fp8: bool) -> VideosByAttributes:
    videos = generate_videos(OpticaPipeline.from_pretrained(model, fp8=fp8), ATTRIBUTE_COMBINATIONS)
    metrics = measure_quality(videos)._asdict()
    summary = ", ".join(f"{name} {value:.3g}" for name, value in metrics.items())
    print(f"FP8: {summary}" if fp8 else summary)
    return videos


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="model directory or hub id (default: the bundled model)")
    parser.add_argument(
        "--fp8", action="store_true", help="also measure in FP8, and the PSNR between the two runs"
    )
    arguments = parser.parse_args()
    videos = _generate_and_report(arguments.model, fp8=False)
    if arguments.fp8:
        fp8_videos = _generate_and_report(arguments.model, fp8=True)
        errors = torch.stack(
            [(fp8_videos[key] / 255 - video / 255).square().mean() for key, video in videos.items()]
        )
        median_psnr = -10 * errors.median().log10()
        min_psnr = -10 * errors.max().log10()
        print(f"PSNR between the runs: median {median_psnr:.1f} dB, minimum {min_psnr:.1f} dB")


if __name__ == "__main__":
    main()
