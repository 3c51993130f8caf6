"""The decision to keep or exclude a clip."""

from enum import StrEnum
from typing import NamedTuple


class ClipStatus(StrEnum):
    """The values are stored, in the `verdict` column of report.csv and of the database."""

    KEPT = "kept"
    MISSING = "missing"
    UNREADABLE = "unreadable"
    NO_CAPTION = "no caption"
    TOO_SHORT = "too short"
    SHORT_SHOT = "short shot"
    LOW_QUALITY = "low quality"
    BLURRED = "blurred"
    TOO_STILL = "too still"
    TOO_FAST = "too fast"
    DUPLICATE = "duplicate"
    COMMON_CONCEPT = "common concept"


class ClipDecision(NamedTuple):
    """The status of one clip, or of an entire file if `start_index` is None."""

    status: ClipStatus
    reason: str  # empty for a kept clip
    start_index: int | None = None
    frame_count: int | None = None
    sharpness: float | None = None
    motion: float | None = None
    quality: float | None = None
