"""Frame rate conversion, in exact rational arithmetic."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain, pairwise
from typing import NamedTuple


class TimedFrame[Frame](NamedTuple):
    """A frame and its display interval, in seconds from the start of the first frame."""

    frame: Frame
    start: Fraction
    end: Fraction


def count_resampled_frames(seconds: float, fps: float) -> int:
    """Return the number of frames that `resample_frames` yields for a video of `seconds`."""
    return math.ceil(seconds * fps - 1e-6)


def resample_frames[Frame](
    frames: Iterable[TimedFrame[Frame]], fps: float, start_index: int
) -> Iterator[Frame]:
    """Drop or repeat `frames` to yield them at `fps`, from output frame `start_index`.

    A frame is shown from the output index nearest to its start, with ties rounded up, until the
    next frame replaces it. This is the selection that FFmpeg's `fps` filter makes.
    """
    rate = Fraction(fps).limit_denominator()
    index = start_index
    for current, following in pairwise(chain(frames, [None])):
        assert current is not None
        if following is None:
            stop_index = count_resampled_frames(float(current.end), fps)
        else:
            stop_index = math.floor(following.start * rate + Fraction(1, 2))
        while index < stop_index:
            yield current.frame
            index += 1


def snap_to_period(seconds: Fraction, period: Fraction, tolerance: Fraction) -> Fraction:
    """Return the multiple of `period` that is within `tolerance` of `seconds`, or `seconds`."""
    nearest = round(seconds / period) * period
    return nearest if abs(nearest - seconds) < tolerance else seconds
