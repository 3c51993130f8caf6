"""The types and stored keys that measurement and reporting share. It does not import torch."""

from pathlib import Path
from typing import Any, NamedTuple

from optica.config.generation import GenerationConfig, ReuseConfig

# The keys of a clip's videos, in cached results and in report.json: the real clip, and the model's
# output conditioned on each kind of history.
REAL_CLIP = "footage"
OWN_HISTORY = "own_history"
REAL_HISTORY = "real_history"
CORRUPTED_HISTORY = "corrupted_history"

SAMPLE_VIDEO_COUNT = 4  # the first clips, whose videos are saved for the report

ClipRecord = dict[str, Any]  # one clip's JSON-serializable measurements


class ModelResult(NamedTuple):
    """One model's measurements."""

    records: list[ClipRecord]  # one for each clip
    generation_config: GenerationConfig
    directory: Path  # its cache entry, which has the sample videos
    reuse: ReuseConfig = ReuseConfig()


def get_sample_video_path(directory: Path, clip_index: int, *, is_real: bool) -> Path:
    """Return the path of a real clip's video, or of the model's, in a cache entry."""
    return directory / (f"{clip_index}-{REAL_CLIP}.mp4" if is_real else f"{clip_index}.mp4")
