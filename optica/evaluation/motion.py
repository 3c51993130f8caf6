"""Temporal metrics of a video: frame difference, optical flow and flicker."""

from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np
from torch import Tensor

from optica.evaluation.corruptions import warp_by_flow

_FLOW_SHORT_SIDE = 128
_MIN_PIXEL_CHANGE = 4  # in 8-bit units. Optical flow is unreliable up to it, as on a plain wall
_NEIGHBORHOOD_SIZE = (9, 9)


class MotionMetrics(NamedTuple):
    """Means over the pixels of all consecutive frame pairs. The fields are report.json keys."""

    change: float  # the absolute frame difference, for pixel values from 0 to 1
    motion: float  # the flow magnitude on the edges that it explains, in % of the short side
    flicker: float  # the absolute difference that remains after warping by the optical flow


def compute_motion_metrics(frames: Tensor) -> MotionMetrics:
    """Measure 2 or more uint8 (F, H, W, 3) frames, resized to 128 pixels on the short side."""
    height, width = frames.shape[1:3]
    size = [round(side * _FLOW_SHORT_SIDE / min(height, width)) for side in (width, height)]
    flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOpticalFlow_PRESET_MEDIUM)
    resized_frames = (
        cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in frames.numpy()
    )
    pair_metrics = [
        _measure_frame_pair(flow_estimator, previous, current)
        for previous, current in pairwise(resized_frames)
    ]
    return MotionMetrics(*np.mean(pair_metrics, axis=0).tolist())


def _measure_frame_pair(
    flow_estimator: cv2.DISOpticalFlow, previous: np.ndarray, current: np.ndarray
) -> MotionMetrics:
    difference = cv2.absdiff(previous, current)
    previous_gray = cv2.cvtColor(previous, cv2.COLOR_RGB2GRAY)
    current_gray = cv2.cvtColor(current, cv2.COLOR_RGB2GRAY)
    flow = flow_estimator.calc(current_gray, previous_gray, None)  # type: ignore[call-overload]
    flow *= difference.max(2, keepdims=True) > _MIN_PIXEL_CHANGE
    residual = cv2.absdiff(warp_by_flow(previous, flow), current)
    # Noise has optical flow too, so flow counts only where warping halves the local difference.
    local_difference = cv2.blur(difference.astype(np.float32).mean(2), _NEIGHBORHOOD_SIZE)
    local_residual = cv2.blur(residual.astype(np.float32).mean(2), _NEIGHBORHOOD_SIZE)
    is_explained = 2 * local_residual + _MIN_PIXEL_CHANGE < local_difference
    # Over the whole area that a flat shape sweeps, the sum would grow as the square of its speed.
    gradient = cv2.morphologyEx(current, cv2.MORPH_GRADIENT, np.ones((3, 3)))
    is_edge = gradient.max(2) > _MIN_PIXEL_CHANGE
    mean_magnitude = (np.hypot(flow[..., 0], flow[..., 1]) * (is_explained & is_edge)).mean()
    return MotionMetrics(
        change=float(difference.mean()) / 255,
        motion=100 * mean_magnitude / _FLOW_SHORT_SIDE,
        flicker=float(residual.mean()) / 255,
    )
