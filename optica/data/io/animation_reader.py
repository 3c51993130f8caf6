"""Decoding of an animated WebP, PNG or AVIF as a video.

Pillow decodes them, so that alpha, ICC profiles and EXIF orientation work as for a still image.
"""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from optica.config.encoding import FrameSize
from optica.data.io.heartbeat import send_heartbeat
from optica.data.io.image_reader import open_image, read_image_size, render_image
from optica.data.io.suffixes import has_image_suffix
from optica.data.io.timing import TimedFrame, resample_frames
from optica.errors import DataError

MAX_FRAME_COUNT = 100_000
MAX_FRAME_PIXELS = 8192 * 4320
# The frames of a TIFF, a HEIF or an MPO are pages or views, and have no timing.
_ANIMATED_FORMATS = ("AVIF", "GIF", "PNG", "WEBP")
# Browsers show a frame with a delay of at most 10 ms for 100 ms.
_MAX_IGNORED_DELAY_MS = 10
_DEFAULT_DELAY = Fraction(1, 10)
# Encoders round the period of these rates to whole milliseconds, so the error would accumulate.
_ROUNDED_FRAME_RATES = (6, 12, 15, 16, 24, 30, 32, 60)


def is_animation(path: Path) -> bool:
    """Return whether `path` has an image suffix and holds several timed frames."""
    if not (has_image_suffix(path.name) and path.is_file()):
        return False
    with open_image(path) as image:
        return image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False)


def read_animation_frames(
    path: Path, fps: float, size: FrameSize | None, start_index: int
) -> Iterator[np.ndarray]:
    """Yield uint8 (H, W, 3) frames at `fps`, from output frame `start_index`."""
    size = size or read_image_size(path)
    for frame in resample_frames(decode_animation(path), fps, start_index):
        yield render_image(frame, size)


def decode_animation(path: Path) -> Iterator[TimedFrame[Image.Image]]:
    """Yield the composited frames of one loop of the animation."""
    with open_image(path) as image:
        stored_frame_count = getattr(image, "n_frames", 1)
        if stored_frame_count > MAX_FRAME_COUNT:
            raise DataError(
                f"it has {stored_frame_count:,} frames, and an animated image may have at most "
                f"{MAX_FRAME_COUNT:,}: convert it to a video"
            )
        if image.height * image.width > MAX_FRAME_PIXELS:
            raise DataError(
                f"it is {image.height}x{image.width}, and a frame of an animated image may have "
                f"at most {MAX_FRAME_PIXELS:,} pixels"
            )
        # An APNG's default image is a fallback for viewers without APNG support.
        first_index = 1 if image.info.get("default_image") else 0
        start = Fraction(0)
        for index in range(first_index, stored_frame_count):
            image.seek(index)
            frame = image.copy()
            send_heartbeat()
            end = start + _convert_delay(image.info.get("duration", 0))
            yield TimedFrame(frame, start, end)
            start = end


def _convert_delay(delay_ms: float) -> Fraction:
    """Return the display time in seconds of a frame whose stored delay is `delay_ms`."""
    if delay_ms <= _MAX_IGNORED_DELAY_MS:
        return _DEFAULT_DELAY
    for rate in _ROUNDED_FRAME_RATES:
        if abs(delay_ms - 1000 / rate) < 1:
            return Fraction(1, rate)
    return Fraction(delay_ms / 1000).limit_denominator()
