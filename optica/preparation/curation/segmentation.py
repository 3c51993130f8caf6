"""Splitting of a video into shots and clips, and filtering of the clips by their frame scores."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from optica.config.recipe import CurationConfig
from optica.preparation.clip_status import ClipDecision, ClipStatus

# A clip's first frame must have this fraction of the highest sharpness among its candidates.
_MIN_START_SHARPNESS_FRACTION = 0.9


class FrameScores(NamedTuple):
    """The scores of a video's frames, each of shape (F,). The field order is a stored format."""

    cut_ratio: np.ndarray  # above 0 where a shot may start
    sharpness: np.ndarray
    motion: np.ndarray
    quality: np.ndarray


def get_flow_interval(fps: int) -> int:
    """Return the distance in frames between the two frames that optical flow compares."""
    return max(1, fps // 4)


def get_sampled_frame_indices(frame_count: int, fps: int) -> range:
    """Return the frames of a video that get an embedding and a thumbnail: one every 2 s."""
    return range(min(fps, frame_count // 2), frame_count, 2 * fps)


def split_into_clips(frame_indices: range, min_length: int, target_length: int) -> list[range]:
    """Split a range into equal clips of about `target_length` and at least `min_length` frames.

    The clips cover every frame. The list is empty if there are fewer than `min_length` frames.
    """
    frame_count = len(frame_indices)
    clip_count = min(frame_count // min_length, max(1, round(frame_count / target_length)))
    if clip_count == 0:
        return []
    boundaries = (
        frame_indices.start + index * frame_count // clip_count for index in range(clip_count + 1)
    )
    return [range(start, stop) for start, stop in pairwise(boundaries)]


def segment_and_filter(
    scores: FrameScores, *, min_length: int, target_length: int, fps: int, curation: CurationConfig
) -> Iterator[ClipDecision]:
    """Split a video at its cuts and then into clips, and apply the thresholds to each clip.

    Args:
        scores: The scores of all its frames.
        min_length: The training window, in frames. It is 1 for an image, which has no motion.
        target_length: The approximate length of a clip, in frames.
        fps: The frame rate at which it was scored.
        curation: The thresholds.
    """
    cut_indices = np.flatnonzero(scores.cut_ratio >= (curation.cut_ratio or np.inf)).tolist()
    flow_interval = get_flow_interval(fps) if min_length > 1 else None
    for shot_start, shot_stop in pairwise((0, *cut_indices, len(scores.cut_ratio))):
        shot = range(shot_start, shot_stop)
        if len(shot) < min_length:
            reason = f"the shot has {len(shot)} frames, and video.frames is {min_length}"
            yield ClipDecision(ClipStatus.SHORT_SHOT, reason, shot_start, len(shot))
        for clip in split_into_clips(shot, min_length, target_length):
            # Delay the start by up to 1 s to reach a sharp frame, as long as a window remains.
            candidates = scores.sharpness[clip.start : clip.stop - min_length + 1][: fps + 1]
            delay = int(np.argmax(candidates >= _MIN_START_SHARPNESS_FRACTION * candidates.max()))
            yield _filter_clip(scores, clip[delay:], flow_interval, curation)


def _filter_clip(
    scores: FrameScores, clip: range, flow_interval: int | None, curation: CurationConfig
) -> ClipDecision:
    sharpness = float(scores.sharpness[clip.start : clip.stop].mean())
    quality = float(scores.quality[clip.start : clip.stop].mean())
    motion = None
    if flow_interval is not None:
        # The flow of the first frames depends on frames before the clip, possibly across a cut.
        motion_scores = scores.motion[clip.start + 2 * flow_interval - 1 : clip.stop]
        if len(motion_scores) > 0:
            motion = float(motion_scores.mean())
    status, reason = _apply_thresholds(curation, quality, sharpness, motion)
    return ClipDecision(
        status=status,
        reason=reason,
        start_index=clip.start,
        frame_count=len(clip),
        sharpness=sharpness,
        motion=motion,
        quality=quality,
    )


def _apply_thresholds(
    curation: CurationConfig, quality: float, sharpness: float, motion: float | None
) -> tuple[ClipStatus, str]:
    """Return the status and the reason for the first threshold that is violated."""
    minimums = (
        (ClipStatus.LOW_QUALITY, "quality", quality, curation.min_quality),
        (ClipStatus.BLURRED, "sharpness", sharpness, curation.min_sharpness),
        (ClipStatus.TOO_STILL, "motion", motion, curation.min_motion),
    )
    for status, name, value, minimum in minimums:
        if value is not None and minimum is not None and value < minimum:
            return status, f"its {name} is {value:.3g}, and curation.min_{name} is {minimum:g}"
    maximum = curation.max_motion
    if motion is not None and maximum is not None and motion > maximum:
        reason = f"its motion is {motion:.3g}, and curation.max_motion is {maximum:g}"
        return ClipStatus.TOO_FAST, reason
    return ClipStatus.KEPT, ""
