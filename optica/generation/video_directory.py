"""`settings.json` and `metadata.jsonl`, in the output directory of a batch of prompts."""

import json
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from optica.errors import ConfigError, DataError
from optica.generation.prompt_file import PlannedVideo, get_file_name
from optica.utils.filesystem import read_json, read_text, write_atomically, write_json
from optica.utils.fingerprints import fingerprints_match

SETTINGS_FILE = "settings.json"
METADATA_FILE = "metadata.jsonl"
# For error messages: the value with which a user turns each of these settings off.
_VALUES_OF_ABSENT_SETTINGS = {
    "vae": "stored",
    "fp8_attention": False,
    "step_cache": 0,
    "guidance_reuse": 1,
}


def check_same_settings(directory: Path, settings: Mapping[str, Any]) -> None:
    """Raise a ConfigError if `directory` has videos that were generated with other settings."""
    if not any(directory.rglob("*.mp4")):
        return
    stored = read_json(directory / SETTINGS_FILE)
    # Replacing the VAE also changes `weights`, so it is compared first.
    for name in ("vae", *stored, *settings):
        if name == "vae_dtype" and name not in stored:  # 0.5.0 did not store it
            continue
        matches = fingerprints_match if name == "weights" else operator.eq
        if not matches(stored.get(name), settings.get(name)):
            raise ConfigError(
                f"the videos in {directory} have {name} {_format_setting(stored, name)}, not "
                f"{_format_setting(settings, name)}: use that value to resume, or choose another "
                "--output"
            )


def write_manifest(
    directory: Path, settings: Mapping[str, Any], videos: Sequence[PlannedVideo]
) -> None:
    """Store `settings`, and add a row to the metadata for each of `videos` that has no row.

    Existing rows stay as the user left them. Only an unedited row is ever dropped: that of a video
    that was never generated, and is no longer planned.
    """
    path = directory / METADATA_FILE
    planned_names = {video.file_name for video in videos}
    rows = _read_rows(path) if path.exists() else []
    lines = [
        line
        for line, row in rows
        if row["file_name"] in planned_names
        or not _is_unedited(row)
        or (directory / row["file_name"]).exists()
    ]
    listed_names = {row["file_name"] for _, row in rows}
    lines += [
        json.dumps(video._asdict()) for video in videos if video.file_name not in listed_names
    ]
    write_json(directory / SETTINGS_FILE, settings)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def _format_setting(settings: Mapping[str, Any], name: str) -> str:
    return repr(settings.get(name, _VALUES_OF_ABSENT_SETTINGS.get(name)))


def _read_rows(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """Return each line that is not blank, with its parsed row."""
    rows = []
    for line_number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path}, line {line_number}, is not valid JSON: {error}") from None
        if not isinstance(row, dict) or not isinstance(row.get("file_name"), str):
            raise DataError(f"{path}, line {line_number}, must be a JSON object with a file_name")
        rows.append((line, row))
    return rows


def _is_unedited(row: dict[str, Any]) -> bool:
    return (
        row.keys() == set(PlannedVideo._fields)
        and isinstance(row["text"], str)
        and row["file_name"] == get_file_name(row["text"], row["seed"])
    )
