"""JPEG thumbnails for the dataset report's contact sheet."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from optica.data.io.window_reader import iterate_window_frames

_MAX_WIDTH = 160
_MAX_HEIGHT = 90


class ThumbnailTask(NamedTuple):
    """A frame for which no earlier pass stored a thumbnail."""

    name: str
    digest: str
    aspect_ratio: float
    frame_index: int

    @property
    def failure_keys(self) -> list[str]:
        """None: a failure only leaves the tile blank."""
        return []


def encode_thumbnail(frame: np.ndarray) -> bytes:
    """Return a JPEG of the uint8 (H, W, 3) `frame`, downscaled to fit 160x90 pixels."""
    image = Image.fromarray(frame)
    image.thumbnail((_MAX_WIDTH, _MAX_HEIGHT))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=60, optimize=True)
    return buffer.getvalue()


def render_thumbnail(video_directory: Path, fps: int, task: ThumbnailTask) -> bytes:
    """Decode the task's frame, and return its JPEG thumbnail."""
    size = (_MAX_HEIGHT, round(_MAX_HEIGHT * task.aspect_ratio))
    frames = iterate_window_frames(
        video_directory / task.name, fps, size, start_index=task.frame_index, frame_count=1
    )
    return encode_thumbnail(next(frames))
