"""Per-frame curation scores. They depend on no threshold and on no segmentation into clips."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from scenedetect import AdaptiveDetector, FrameTimecode, StatsManager
from torch import Tensor

from optica.config.encoding import FrameSize
from optica.config.recipe import MIN_CUT_RATIO
from optica.data.io.window_reader import iterate_window_frames
from optica.preparation.curation.segmentation import get_flow_interval, get_sampled_frame_indices
from optica.preparation.thumbnails import encode_thumbnail

_MAX_SHORT_SIDE = 360  # for sharpness and quality. Smaller videos are not upscaled
_FLOW_SHORT_SIDE = 128  # for cut detection and optical flow
_EMBEDDER_INPUT_SIZE = (224, 224)
_CUT_CONTEXT_FRAME_COUNT = 3  # on each side of a change, which the detector compares it with
_FASTEST_PIXEL_FRACTION = 0.05  # so that one small moving object counts as motion
_BLUR_KERNEL_SIZE = 9
# Sobel gradients and frame differences up to these values are treated as noise.
_MIN_GRADIENT = 24
_MIN_PIXEL_CHANGE = 4
# It has unit norm, and no response to edges and ramps.
_NOISE_KERNEL = np.outer([1, -2, 1], [1, -2, 1]) / 6
_MAD_TO_STD = 1.483  # the standard deviation of a Gaussian over its median absolute deviation


class ScoringTask(NamedTuple):
    """The frames from `start_index` up to `stop_index` of a video of this height and width."""

    name: str
    digest: str
    height: int
    width: int
    video_frame_count: int
    start_index: int
    stop_index: int

    @property
    def failure_keys(self) -> list[str]:
        """The digest, which excludes every copy of the file."""
        return [self.digest]


class SegmentMetrics(NamedTuple):
    """The result of a `ScoringTask`."""

    frame_scores: np.ndarray  # fp16 (F, 4), in the field order of `FrameScores`
    sampled_frames: Tensor  # uint8 (S, 224, 224, 3), for the embedder
    thumbnails: dict[int, bytes]  # JPEGs of the same frames, by frame index


@contextmanager
def _disable_opencv_threads() -> Iterator[None]:
    """Run OpenCV on the calling thread only, since the worker pool already uses every core."""
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(0)
    try:
        yield
    finally:
        cv2.setNumThreads(thread_count)


@_disable_opencv_threads()
def score_segment(video_directory: Path, fps: int, task: ScoringTask) -> SegmentMetrics:
    """Decode and score one segment of a video, resampled to `fps`.

    A few frames beyond each end are decoded too, so that the concatenated segments equal the
    result of scoring the video in one task.
    """
    flow_interval = get_flow_interval(fps)
    short_side = min(_MAX_SHORT_SIDE, task.height, task.width)
    size = _scale_to_short_side((task.height, task.width), short_side)
    flow_height, flow_width = _scale_to_short_side(size, _FLOW_SHORT_SIDE)
    decoded_indices = range(
        max(0, task.start_index - _CUT_CONTEXT_FRAME_COUNT - 2 * flow_interval),
        min(task.stop_index + _CUT_CONTEXT_FRAME_COUNT, task.video_frame_count),
    )
    sampled_indices = get_sampled_frame_indices(task.video_frame_count, fps)
    frames = iterate_window_frames(
        video_directory / task.name,
        fps,
        size,
        start_index=decoded_indices.start,
        frame_count=len(decoded_indices),
    )

    cut_detector = _CutDetector(fps)
    flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOpticalFlow_PRESET_FAST)
    previous_flow_frame = None
    motion = 0.0
    quality = 0.0
    scores_by_index = {}
    sampled_frames = []
    thumbnails = {}
    for frame_index, frame in zip(decoded_indices, frames, strict=True):
        gray = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
        small_frame = cv2.resize(frame, (flow_width, flow_height), interpolation=cv2.INTER_LINEAR)
        cut_detector.add_frame(frame_index, small_frame)
        # Motion and quality change slowly, so their values are held between measurements.
        if frame_index % flow_interval == 0:
            flow_frame = cv2.resize(gray, (flow_width, flow_height), interpolation=cv2.INTER_AREA)
            if previous_flow_frame is not None:
                displacement = _compute_displacement(
                    flow_estimator, previous_flow_frame, flow_frame
                )
                motion = displacement * fps / flow_interval
            previous_flow_frame = flow_frame
            quality = _compute_quality(gray)
        if task.start_index <= frame_index < task.stop_index:
            scores_by_index[frame_index] = (_compute_sharpness(gray), motion, quality)
            if frame_index in sampled_indices:
                resized = cv2.resize(frame, _EMBEDDER_INPUT_SIZE, interpolation=cv2.INTER_AREA)
                sampled_frames.append(resized)
                thumbnails[frame_index] = encode_thumbnail(frame)

    # The detector reports a cut only after it has seen the following frames.
    rows = [
        (cut_detector.cut_ratios.get(frame_index, 0), *scores)
        for frame_index, scores in scores_by_index.items()
    ]
    sampled_array = np.array(sampled_frames, np.uint8).reshape(-1, *_EMBEDDER_INPUT_SIZE, 3)
    return SegmentMetrics(np.array(rows, np.float16), torch.from_numpy(sampled_array), thumbnails)


class _CutDetector:
    """PySceneDetect's adaptive detector, at the lowest threshold that a recipe can set."""

    def __init__(self, fps: int) -> None:
        # For each candidate cut, the ratio of its frame's change to that of the neighboring frames.
        self.cut_ratios: dict[int, float] = {}
        self._fps = float(fps)
        self._statistics = StatsManager()
        self._detector = AdaptiveDetector(MIN_CUT_RATIO, min_scene_len=0)
        self._detector.stats_manager = self._statistics

    def add_frame(self, frame_index: int, frame: np.ndarray) -> None:
        bgr_frame = cv2.cvtColor(frame, cv2.COLOR_RGB2BGR)
        for cut in self._detector.process_frame(FrameTimecode(frame_index, self._fps), bgr_frame):
            ratio_key = self._detector.get_metrics()[-1]
            self.cut_ratios[cut.frame_num] = self._statistics.get_metrics(cut, [ratio_key])[0]


def _compute_sharpness(gray: np.ndarray) -> float:
    """Return the fraction of the gradient that a further blur removes, along the blurrier axis.

    This is 1 minus the blur effect of Crete et al. (2007), and is independent of contrast.
    """
    fractions = []
    for dx, dy, kernel_size in ((1, 0, (_BLUR_KERNEL_SIZE, 1)), (0, 1, (1, _BLUR_KERNEL_SIZE))):
        gradient = cv2.Sobel(gray, cv2.CV_16S, dx, dy)
        # The magnitudes are divided by 4 to fit uint8.
        magnitude = cv2.convertScaleAbs(gradient, alpha=0.25)
        blurred_magnitude = cv2.convertScaleAbs(cv2.blur(gradient, kernel_size), alpha=0.25)
        edge_mask = (magnitude > _MIN_GRADIENT // 4).view(np.uint8)
        removed_norm = cv2.norm(cv2.subtract(magnitude, blurred_magnitude), cv2.NORM_L2, edge_mask)
        total_norm = cv2.norm(magnitude, cv2.NORM_L2, edge_mask)
        fractions.append(removed_norm / max(total_norm, 1))
    return float(min(fractions))


def _compute_displacement(
    flow_estimator: cv2.DISOpticalFlow, previous: np.ndarray, current: np.ndarray
) -> float:
    """Return the mean optical flow magnitude of the fastest pixels, in % of the short side."""
    flow = flow_estimator.calc(previous, current, None)  # type: ignore[call-overload]
    has_changed = cv2.absdiff(previous, current) > _MIN_PIXEL_CHANGE  # flow needs texture
    magnitudes = (np.hypot(flow[..., 0], flow[..., 1]) * has_changed).ravel()
    pixel_count = int(_FASTEST_PIXEL_FRACTION * len(magnitudes))
    largest_magnitudes = np.partition(magnitudes, -pixel_count)[-pixel_count:]
    return 100 * float(largest_magnitudes.mean()) / _FLOW_SHORT_SIDE


def _compute_quality(gray: np.ndarray) -> float:
    """Return the contrast-to-noise ratio in dB. Blank, dim, faded and noisy frames score low."""
    residual = cv2.filter2D(gray, cv2.CV_32F, _NOISE_KERNEL)[::2, ::2]
    noise_std = max(1, _MAD_TO_STD * float(np.median(np.abs(residual))))
    contrast_std = max(1, cv2.meanStdDev(gray)[1].item())
    return 20 * float(np.log10(contrast_std / noise_std))


def _scale_to_short_side(size: FrameSize, short_side: int) -> FrameSize:
    height, width = size
    return round(height * short_side / min(size)), round(width * short_side / min(size))
