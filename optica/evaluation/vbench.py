"""VBench integration: planning of the suite's videos, and aggregation of VBench's result files.

VBench itself runs in a separate environment, since it pins an old transformers.
"""

import json
import logging
import math
from collections.abc import Container, Mapping
from pathlib import Path, PurePath
from statistics import fmean
from typing import Any, NamedTuple

from optica.errors import DataError, add_error_context, format_names
from optica.evaluation.statistics import Metrics
from optica.generation.prompt_file import MAX_VIDEO_COUNT, PlannedVideo, read_prompts
from optica.utils.filesystem import read_json, read_text

VIDEO_DIRECTORY = "videos"  # a subdirectory, since VBench treats every file there as a video
VIDEOS_PER_PROMPT = 5
# VBench scores this dimension on up to 5 videos of each prompt that its static filter keeps.
FLICKER_DIMENSION = "temporal_flickering"
VIDEOS_PER_FLICKER_PROMPT = 25
FILTERED_VIDEO_DIRECTORY = "filtered_videos"  # to which that filter copies them
MAX_SUITE_BYTES = 2**24  # VBench 0.1.5's has 228 kB
RESULT_FILE_PATTERN = "*_eval_results.json"
_MAX_FILE_NAME_BYTES = 255
_SUITE_FORMAT_MESSAGE = (
    "a suite must be a JSON list of entries with a prompt_en string and a dimension list, "
    "as VBench_full_info.json is"
)

# For each dimension, the scores that VBench's leaderboard normalizes to 0 and to 1.
QUALITY_RANGES = {
    "subject_consistency": (0.1462, 1.0),
    "background_consistency": (0.2615, 1.0),
    "temporal_flickering": (0.6293, 1.0),
    "motion_smoothness": (0.706, 0.9975),
    "dynamic_degree": (0.0, 1.0),
    "aesthetic_quality": (0.0, 1.0),
    "imaging_quality": (0.0, 1.0),
}
SEMANTIC_RANGES = {
    "object_class": (0.0, 1.0),
    "multiple_objects": (0.0, 1.0),
    "human_action": (0.0, 1.0),
    "color": (0.0, 1.0),
    "spatial_relationship": (0.0, 1.0),
    "scene": (0.0, 0.8222),
    "appearance_style": (0.0009, 0.2855),
    "temporal_style": (0.0, 0.364),
    "overall_consistency": (0.0, 0.364),
}
DIMENSION_RANGES = QUALITY_RANGES | SEMANTIC_RANGES
_DIMENSION_WEIGHTS = {"dynamic_degree": 0.5}  # the default is 1

log = logging.getLogger(__name__)


class _SuiteEntry(NamedTuple):
    prompt: str
    is_for_flicker: bool


class SuitePlan(NamedTuple):
    """The videos of a suite. Each is named by its short prompt and its index."""

    standard_videos: list[PlannedVideo]  # indices 0 to 4 of each distinct prompt
    extra_flicker_videos: list[PlannedVideo]  # indices 5 to 24 of each flicker prompt


def plan_suite(suite_path: Path, extended_prompt_path: Path | None, seed: int) -> SuitePlan:
    """Plan the videos of each distinct prompt, with a different seed for each video.

    The standard videos' prompts and seeds determine those of the extra ones, so a digest of the
    standard videos identifies the plan.

    Args:
        suite_path: VBench's VBench_full_info.json.
        extended_prompt_path: A prompt file with one prompt for each entry of the suite. Videos are
            then generated from those prompts, and still named by the suite's.
        seed: The first video's seed.
    """
    entries = _read_suite(suite_path)
    texts = [entry.prompt for entry in entries]
    if extended_prompt_path:
        texts = read_prompts(extended_prompt_path)
        if len(texts) != len(entries):
            raise DataError(
                f"{extended_prompt_path} has {len(texts)} prompts, and {suite_path} has "
                f"{len(entries)}: provide one line for each entry, in the same order"
            )
    texts_by_prompt: dict[str, str] = {}
    for entry, text in zip(entries, texts, strict=True):
        texts_by_prompt.setdefault(entry.prompt, text)
    flicker_prompts = {entry.prompt for entry in entries if entry.is_for_flicker}
    standard_indices = range(VIDEOS_PER_PROMPT)
    extra_indices = range(VIDEOS_PER_PROMPT, VIDEOS_PER_FLICKER_PROMPT)
    standard_count = len(standard_indices) * len(texts_by_prompt)
    video_count = standard_count + len(extra_indices) * len(flicker_prompts)
    if video_count > MAX_VIDEO_COUNT:
        raise DataError(
            f"{suite_path} requires {video_count:,} videos, and the limit is {MAX_VIDEO_COUNT:,}"
        )

    def plan_videos(indices: range, first_seed: int, prompts: Container[str]) -> list[PlannedVideo]:
        return [
            PlannedVideo(f"{VIDEO_DIRECTORY}/{_format_file_name(prompt, index)}", text, video_seed)
            for prompt_index, (prompt, text) in enumerate(texts_by_prompt.items())
            if prompt in prompts
            for video_seed, index in enumerate(indices, first_seed + prompt_index * len(indices))
        ]

    return SuitePlan(
        standard_videos=plan_videos(standard_indices, seed, texts_by_prompt),
        extra_flicker_videos=plan_videos(extra_indices, seed + standard_count, flicker_prompts),
    )


def _format_file_name(prompt: str, index: int) -> str:
    return f"{prompt}-{index}.mp4"


def _read_suite(path: Path) -> list[_SuiteEntry]:
    if not path.is_file():
        raise DataError(f"{path} is not a file: pass VBench's VBench_full_info.json")
    byte_count = path.stat().st_size
    if byte_count > MAX_SUITE_BYTES:
        raise DataError(
            f"{path} has {byte_count:,} bytes, and the limit for a suite is {MAX_SUITE_BYTES:,}"
        )
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}") from None
    with add_error_context(path):
        if not isinstance(content, list) or not content:
            raise DataError(_SUITE_FORMAT_MESSAGE)
        return [_parse_entry(entry) for entry in content]


def _parse_entry(entry: object) -> _SuiteEntry:
    if not isinstance(entry, dict):
        raise DataError(_SUITE_FORMAT_MESSAGE)
    prompt = entry.get("prompt_en")
    dimensions = entry.get("dimension", [])
    if not (isinstance(prompt, str) and isinstance(dimensions, list)):
        raise DataError(_SUITE_FORMAT_MESSAGE)
    is_for_flicker = FLICKER_DIMENSION in dimensions
    video_count = VIDEOS_PER_FLICKER_PROMPT if is_for_flicker else VIDEOS_PER_PROMPT
    # VBench finds a video by its exact prompt, so the name cannot be escaped.
    is_valid_name = (
        prompt.isprintable()
        and len(_format_file_name(prompt, video_count - 1).encode()) <= _MAX_FILE_NAME_BYTES
        and prompt[:1] not in ("", ".")
        and not {"/", "\\"} & set(prompt)
    )
    if not is_valid_name:
        raise DataError(
            f"the prompt {prompt!r:.80} cannot be a file name: it must be non-empty and printable, "
            f"have no slash or leading dot, and fit {_MAX_FILE_NAME_BYTES} bytes with its suffix"
        )
    return _SuiteEntry(prompt, is_for_flicker)


def read_results(path: Path) -> Metrics:
    """Aggregate one model's VBench results as the leaderboard does.

    Args:
        path: A result file, or a directory that is searched recursively for them.

    Returns:
        "total", "quality" and "semantic", and the unnormalized "dimensions", all in percent.

    Raises:
        DataError: A dimension is missing, invalid, or has conflicting scores.
    """
    scores = _read_dimension_scores(path)
    missing_names = [name for name in DIMENSION_RANGES if name not in scores]
    if missing_names:
        names = format_names(missing_names, len(DIMENSION_RANGES))
        raise DataError(f"{path} lacks {names}: run VBench on all 16 dimensions")
    quality = _average_normalized_scores(scores, QUALITY_RANGES)
    semantic = _average_normalized_scores(scores, SEMANTIC_RANGES)
    return {
        "total": 100 * (4 * quality + semantic) / 5,
        "quality": 100 * quality,
        "semantic": 100 * semantic,
        "dimensions": {name: 100 * scores[name] for name in DIMENSION_RANGES},
    }


def _read_dimension_scores(path: Path) -> dict[str, float]:
    files = sorted(path.rglob(RESULT_FILE_PATTERN)) if path.is_dir() else [path]
    if not files or not files[0].exists():
        raise DataError(f"{path} is not a {RESULT_FILE_PATTERN} file, or a directory with one")
    scores: dict[str, float] = {}
    file_by_dimension: dict[str, Path] = {}
    unfiltered_file = None
    for file in files:
        for name, result in read_json(file).items():
            with add_error_context(file):
                score = _parse_score(name, result)
            if name == FLICKER_DIMENSION and _is_unfiltered(file, result):
                unfiltered_file = file
            elif name not in scores:
                scores[name] = score
                file_by_dimension[name] = file
            elif scores[name] != score:
                raise DataError(
                    f"{file_by_dimension[name]} and {file} differ on {name}, with {scores[name]} "
                    f"and {score}: remove one"
                )
    if unfiltered_file and FLICKER_DIMENSION not in scores:
        raise DataError(
            f"{unfiltered_file} scores {FLICKER_DIMENSION} on {VIDEO_DIRECTORY}/, but VBench's "
            "protocol uses only static videos. Run `vbench static_filter --videos_path "
            f"OUT/{VIDEO_DIRECTORY} --result_path FILTER`, evaluate that dimension on "
            f"FILTER/{FILTERED_VIDEO_DIRECTORY}, and pass a directory with both result files"
        )
    return scores


def _average_normalized_scores(
    scores: Mapping[str, float], ranges: Mapping[str, tuple[float, float]]
) -> float:
    normalized_scores = [
        (scores[name] - low) / (high - low) for name, (low, high) in ranges.items()
    ]
    return fmean(normalized_scores, weights=[_DIMENSION_WEIGHTS.get(name, 1) for name in ranges])


def _is_unfiltered(file: Path, result: list[Any]) -> bool:
    """Return whether a flicker result lists videos in the directory that `generate` wrote."""
    videos = result[1] if len(result) > 1 and isinstance(result[1], list) else []
    directory_names = set()
    for video in videos:
        match video:
            case {"video_path": str() as video_path}:
                directory_names.add(PurePath(video_path).parent.name)
    if VIDEO_DIRECTORY in directory_names:
        return True
    if directory_names - {FILTERED_VIDEO_DIRECTORY}:
        log.warning(
            "%s scores %s on videos outside %s/, so they may not have passed the static filter",
            file,
            FLICKER_DIMENSION,
            FILTERED_VIDEO_DIRECTORY,
        )
    return False


def _parse_score(name: str, result: Any) -> float:
    if name not in DIMENSION_RANGES:
        raise DataError(f"{name} is not one of VBench's dimensions: {', '.join(DIMENSION_RANGES)}")
    match result:
        case [int() | float() as score, *_] if math.isfinite(score) and 0 <= score <= 1:
            return score
    raise DataError(f"{name} must be a list that starts with a score from 0 to 1")
