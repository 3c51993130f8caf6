"""Aspect ratio buckets: a few frame sizes of about equal area, to which clips are cropped."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from optica.config.encoding import FrameSize


class AspectBucket(NamedTuple):
    """Clips that can share a batch."""

    size: FrameSize
    clip_indices: range  # in the dataset
    is_still: bool = False  # still images are in separate buckets from videos


def compute_bucket_sizes(
    size: FrameSize, aspect_ratios: Sequence[float] | None, multiple: FrameSize
) -> list[FrameSize]:
    """Return `size`, followed by a size of about the same area for each aspect ratio.

    Of the sizes that have the same aspect ratio after rounding, only the first is returned.

    Args:
        size: The base (height, width).
        aspect_ratios: Values of width / height. None selects the transpose of `size`, and a square.
        multiple: The (height, width) that the sides of each added size are a multiple of.
    """
    height, width = size
    area = height * width
    if aspect_ratios is None:
        aspect_ratios = (height / width, 1)
    height_multiple, width_multiple = multiple
    size_by_aspect_ratio = {width / height: size}
    for aspect_ratio in aspect_ratios:
        bucket_height = _round_to_multiple(math.sqrt(area / aspect_ratio), height_multiple)
        bucket_width = _round_to_multiple(math.sqrt(area * aspect_ratio), width_multiple)
        size_by_aspect_ratio.setdefault(bucket_width / bucket_height, (bucket_height, bucket_width))
    return list(size_by_aspect_ratio.values())


def _round_to_multiple(value: float, multiple: int) -> int:
    return max(1, round(value / multiple)) * multiple
