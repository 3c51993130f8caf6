"""A text file of prompts, and the videos to generate from it.

A video's file name follows from its prompt and its seed, and the file appears only when it is
complete. So the output directory itself records the progress, even if the prompts are reordered or
the number of ranks changes.
"""

import hashlib
import json
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from optica.config.encoding import MAX_PROMPT_CHARACTERS
from optica.data.captions.cell_parsing import normalize_caption
from optica.data.captions.text_input import format_location, read_lines
from optica.errors import ConfigError, DataError

MAX_VIDEO_COUNT = 1_000_000
MAX_LINE_COUNT = 2 * MAX_VIDEO_COUNT  # allows a blank line after each prompt
MAX_TOTAL_LENGTH = 250_000_000  # characters in a prompt file
_STRUCTURED_SUFFIXES = (
    ".csv",
    ".tsv",
    ".json",
    ".jsonl",
    ".ndjson",
    ".parquet",
    ".xlsx",
    ".yaml",
    ".yml",
    ".rtf",
)
_MAX_SLUG_BYTES = 60


class PlannedVideo(NamedTuple):
    """A video to generate. The fields are the keys of its row in metadata.jsonl."""

    file_name: str  # relative to the output directory
    text: str  # the prompt
    seed: int


def read_prompts(path: Path) -> list[str]:
    """Return the normalized text of each non-blank line.

    Raises:
        DataError: The file is not plain UTF-8 text, has no prompts, or exceeds a size limit.
    """
    if not path.exists() or path.is_dir():  # a pipe is allowed
        raise DataError(f"{path} is not a file")
    if path.suffix.lower() in _STRUCTURED_SUFFIXES:
        raise DataError(f"{path} must be plain text, with a prompt on each line")
    prompts = []
    total_length = 0
    for line_number, line in read_lines(path, MAX_PROMPT_CHARACTERS):
        total_length += len(line)
        if line_number > MAX_LINE_COUNT or total_length > MAX_TOTAL_LENGTH:
            raise DataError(
                f"{format_location(path, line_number)}: a prompt file may have at most "
                f"{MAX_LINE_COUNT:,} lines and {MAX_TOTAL_LENGTH:,} characters. Split the file"
            )
        if prompt := normalize_caption(line):
            prompts.append(prompt)
    if not prompts:
        raise DataError(f"{path} has no prompts")
    return prompts


def plan_videos(path: Path, seed: int = 0, videos_per_prompt: int = 1) -> list[PlannedVideo]:
    """List the videos of a prompt file, in the file's order.

    Args:
        path: A UTF-8 text file with a prompt on each line.
        seed: The seed of each prompt's first video. Its other videos, including those of a
            repeated line, take the following seeds.
        videos_per_prompt: The number of videos for each line.
    """
    prompts = read_prompts(path)
    video_count = len(prompts) * videos_per_prompt
    if not 1 <= video_count <= MAX_VIDEO_COUNT:
        raise ConfigError(
            f"--num-videos-per-prompt {videos_per_prompt} and the {len(prompts):,} prompts of "
            f"{path} give {video_count:,} videos, but a run takes at least 1 and at most "
            f"{MAX_VIDEO_COUNT:,}"
        )
    count_by_prompt: Counter[str] = Counter()
    videos = []
    for prompt in prompts:
        first_seed = seed + count_by_prompt[prompt]
        for video_seed in range(first_seed, first_seed + videos_per_prompt):
            videos.append(PlannedVideo(get_file_name(prompt, video_seed), prompt, video_seed))
        count_by_prompt[prompt] += videos_per_prompt
    max_seed = 2**64 - max(count_by_prompt.values())
    if not 0 <= seed <= max_seed:
        raise ConfigError(f"--seed must be from 0 to {max_seed} for {path}, not {seed}")
    return videos


def get_file_name(prompt: str, seed: int) -> str:
    """Return WORDS-HASH-SEED.mp4. It has no punctuation that could form a path or an option."""
    words = "-".join(re.findall(r"\w+", prompt.lower()))
    slug = words.encode()[:_MAX_SLUG_BYTES].decode(errors="ignore").rstrip("-")
    prompt_hash = hashlib.sha256(prompt.encode()).hexdigest()[:12]
    return f"{slug or 'video'}-{prompt_hash}-{seed}.mp4"


def compute_plan_digest(videos: list[PlannedVideo]) -> str:
    """Hash a plan whose file names do not identify its prompts and seeds, to detect a change."""
    return hashlib.sha256(json.dumps(videos).encode()).hexdigest()[:20]
