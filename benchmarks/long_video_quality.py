"""Measure long videos, prompt changes, conditioning and streaming speed on the Bounce dataset.

The quality and motion metrics are those of `optica evaluate`.
"""

import time
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from optica import OpticaPipeline
from optica.cli.console import print_table
from optica.data.bounce import Bounce
from optica.evaluation.diagnostics import compute_psnr
from optica.evaluation.motion import compute_motion_metrics
from optica.evaluation.report.tables import ReportTable, format_estimate
from optica.evaluation.scorers.synthetic import SyntheticSceneScorer
from optica.evaluation.statistics import estimate_mean, estimate_ratio

SEGMENT_COUNT = 20  # a long video has this many segments of the trained length
WARMUP_CHUNKS = 4
SCORER = SyntheticSceneScorer(Bounce)


class SceneExperiment:
    """A pipeline with fixed scenes and noise, so that its settings can be compared."""

    def __init__(self, pipeline: OpticaPipeline, scene_count: int) -> None:
        rng = np.random.default_rng(0)
        self.pipeline = pipeline
        self.trained_frames = pipeline.defaults.video.frames
        self.scenes = [Bounce.sample_scene(rng) for _ in range(scene_count)]
        self.prompts = [_format_prompt(scene) for scene in self.scenes]

    def render_real_videos(self, frame_count: int) -> Tensor:
        """Return the ground truth, of shape (scenes, frame_count, height, width, 3)."""
        size = self.pipeline.defaults.video.size
        return torch.stack([scene.render_frames(frame_count, *size) for scene in self.scenes])

    def generate_videos(self, prompts: Sequence[str] | None = None, **kwargs: Any) -> Tensor:
        """Call the pipeline with `kwargs`, by default on the scenes' prompts."""
        return self.pipeline(prompts or self.prompts, seed=0, **kwargs).frames

    def format_quality(self, videos: Tensor, prompts: Sequence[str] | None = None) -> str:
        """Score `videos`, by default against the scenes' prompts, and format the mean."""
        scores = [
            SCORER(video, prompt).mean().item()
            for video, prompt in zip(videos, prompts or self.prompts, strict=True)
        ]
        return format_estimate(estimate_mean([scores]))


def _format_prompt(scene: Bounce) -> str:
    return f"a {scene.color} {scene.shape} bounces {scene.motion} on {scene.background}"


def _format_motion_ratios(videos: Tensor, real_videos: Tensor) -> list[str]:
    """Return the motion and the frame-to-frame change of `videos`, relative to `real_videos`."""
    generated_metrics = [compute_motion_metrics(video) for video in videos]
    real_metrics = [compute_motion_metrics(video) for video in real_videos]
    ratios = []
    for name in ("motion", "change"):
        generated = np.array([[getattr(metrics, name) for metrics in generated_metrics]])
        real = np.array([[getattr(metrics, name) for metrics in real_metrics]])
        ratios.append(format_estimate(estimate_ratio(generated, real), 2))
    return ratios


def measure_long_videos(experiment: SceneExperiment) -> ReportTable:
    """Compare a sliding window, a window with an anchor, and an unbounded history."""
    segment_frames = experiment.trained_frames
    total_frames = SEGMENT_COUNT * segment_frames
    real_segments = experiment.render_real_videos(2 * segment_frames)[:, segment_frames:]
    settings: dict[str, dict[str, Any]] = {
        "window": {"window": segment_frames, "anchor": False},
        "with anchor": {"window": segment_frames, "anchor": True},
        "none": {"window": total_frames, "anchor": False},
    }
    rows = []
    for name, kwargs in settings.items():
        videos = experiment.generate_videos(num_frames=total_frames, **kwargs)
        segments = videos.split(segment_frames, dim=1)
        qualities = [experiment.format_quality(segments[index]) for index in (0, 4, -1)]
        rows.append([name, *qualities, *_format_motion_ratios(segments[-1], real_segments)])
    header = ["History", "Quality, first", "Fifth", "Last", "Motion, last", "Change, last"]
    return ReportTable(f"{SEGMENT_COUNT} segments of {segment_frames} frames", header, rows, [])


def measure_prompt_changes(experiment: SceneExperiment) -> ReportTable:
    """Change one attribute of the prompt during a video, and score the following frames."""
    segment_frames = experiment.trained_frames // 2
    get_new_values: dict[str, Callable[[Bounce], Any]] = {
        "color": lambda scene: "blue" if scene.color == "red" else "red",
        "shape": lambda scene: "square" if scene.shape == "ball" else "ball",
        "motion": lambda scene: "diagonally" if scene.motion == "vertically" else "vertically",
        "background": lambda scene: "white" if scene.background == "black" else "black",
    }
    rows = []
    for attribute, get_new_value in get_new_values.items():
        new_prompts = [
            _format_prompt(replace(scene, **{attribute: get_new_value(scene)}))
            for scene in experiment.scenes
        ]
        videos = experiment.generate_videos(
            num_frames=3 * segment_frames, steer={segment_frames: new_prompts}
        )
        _, second_segment, third_segment = videos.split(segment_frames, dim=1)
        rows.append(
            [
                attribute,
                experiment.format_quality(second_segment, new_prompts),
                experiment.format_quality(third_segment, new_prompts),
                experiment.format_quality(third_segment),
            ]
        )
    header = [
        "Changed attribute",
        f"Next {segment_frames} frames",
        f"Following {segment_frames}",
        "Those, against the old prompt",
    ]
    return ReportTable("Quality under a new prompt", header, rows, [])


def measure_conditioning(experiment: SceneExperiment) -> ReportTable:
    """Compare text, image and video conditioning by how well they continue a real video."""
    real_videos = experiment.render_real_videos(2 * experiment.trained_frames)
    prefixes, continuations = real_videos.split(experiment.trained_frames, dim=1)
    first_frames = list(continuations[:, 0])
    settings: dict[str, dict[str, Any]] = {
        "prompt": {},
        "prompt and image": {"image": first_frames},
        "image only": {"image": first_frames, "prompts": [""] * len(first_frames)},
        "prompt and video": {"video": list(prefixes)},
    }
    rows = []
    for name, kwargs in settings.items():
        videos = experiment.generate_videos(**kwargs)
        psnrs = [
            compute_psnr(video[1:3], continuation[1:3])
            for video, continuation in zip(videos, continuations, strict=True)
        ]
        quality = experiment.format_quality(videos[:, 1:])
        rows.append([name, quality, format_estimate(estimate_mean([psnrs]), 1)])
    return ReportTable("Conditioning", ["Input", "Quality", "PSNR of frames 1 and 2"], rows, [])


def measure_streaming_speed(experiment: SceneExperiment) -> ReportTable:
    """Measure one stream's first-frame latency, and its frame rate and memory over time."""
    start_stream = partial(experiment.pipeline.stream, experiment.prompts[0], num_frames=10**9)
    for _ in islice(start_stream(), WARMUP_CHUNKS):
        pass
    start_time = time.perf_counter()
    frames = chain.from_iterable(start_stream())
    next(frames)
    latency_note = f"The first frame took {time.perf_counter() - start_time:.3f} s."

    interval_frames = 4 * experiment.trained_frames
    rows = []
    for interval_index in range(SEGMENT_COUNT // 4):
        start_time = time.perf_counter()
        frame_count = sum(1 for _ in islice(frames, interval_frames))
        fps = frame_count / (time.perf_counter() - start_time)
        resident_megabytes = psutil.Process().memory_info().rss / 1e6
        last_frame = interval_frames * (interval_index + 1)
        rows.append([str(last_frame), f"{fps:.1f}", f"{resident_megabytes:.0f}"])
    return ReportTable("One stream", ["Up to frame", "Frames/s", "MB"], rows, [latency_note])


MEASUREMENTS = {
    "long": measure_long_videos,
    "steering": measure_prompt_changes,
    "starts": measure_conditioning,
    "speed": measure_streaming_speed,
}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "measurements", nargs="*", choices=MEASUREMENTS, help="what to measure (default: all)"
    )
    parser.add_argument("--model", help="model directory or hub id (default: the bundled model)")
    parser.add_argument("--clips", type=int, default=8, help="number of scenes (default: 8)")
    arguments = parser.parse_args()
    experiment = SceneExperiment(OpticaPipeline.from_pretrained(arguments.model), arguments.clips)
    for name in arguments.measurements or MEASUREMENTS:
        print_table(*MEASUREMENTS[name](experiment))


if __name__ == "__main__":
    main()
