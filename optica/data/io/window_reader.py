"""Decoding of a window, which is a fixed number of consecutive frames, from a video or an image."""

from collections.abc import Iterator
from itertools import islice, repeat
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from optica.config.encoding import FrameSize
from optica.data.io.animation_reader import is_animation
from optica.data.io.heartbeat import send_heartbeat
from optica.data.io.image_reader import read_image
from optica.data.io.suffixes import has_image_suffix
from optica.data.io.video_reader import iterate_video_frames
from optica.errors import DataError

# The duration that is probed from packets may slightly exceed that of the decoded frames.
_MAX_PADDING_SECONDS = 0.25


def read_window(
    path: Path, fps: int, size: FrameSize, start_index: int, frame_count: int
) -> Tensor:
    """Return the frames of `iterate_window_frames` as a uint8 (F, H, W, 3) tensor."""
    window = np.empty((frame_count, *size, 3), np.uint8)
    frames = iterate_window_frames(path, fps, size, start_index, frame_count)
    for index, frame in enumerate(frames):
        window[index] = frame
    return torch.from_numpy(window)


def iterate_window_frames(
    path: Path, fps: int, size: FrameSize, start_index: int, frame_count: int
) -> Iterator[np.ndarray]:
    """Yield exactly `frame_count` uint8 (H, W, 3) frames, decoded on one thread.

    If the video ends at most one frame or 0.25 s early, its last frame is repeated.

    Args:
        path: A video, an animation, or a still image, which has one frame.
        fps: The frame rate to resample to.
        size: The (height, width) that frames are scaled and center-cropped to.
        start_index: The index of the first frame, at `fps`.
        frame_count: The length of the window.
    """
    frames: Iterator[np.ndarray]
    if has_image_suffix(path.name) and not is_animation(path):
        frames = iter([read_image(path, size)])
    else:
        frames = iterate_video_frames(path, fps, size, start_index, thread_count=1)
    last_frame = None
    missing_count = frame_count
    for frame in islice(frames, frame_count):
        send_heartbeat()
        last_frame = frame
        missing_count -= 1
        yield frame
    # An index from Optica 0.5 may count one frame past the end, where a window may also start.
    if last_frame is None and start_index > 0:
        earlier_frames = iterate_video_frames(path, fps, size, start_index - 1, thread_count=1)
        last_frame = next(earlier_frames, None)
    if last_frame is None or missing_count > max(1, _MAX_PADDING_SECONDS * fps):
        end_seconds = (start_index + frame_count) / fps
        raise DataError(f"it is damaged: its frames end before {end_seconds:.1f} s")
    yield from repeat(last_frame, missing_count)
