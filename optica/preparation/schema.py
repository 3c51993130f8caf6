"""The SQLite schema of dataset preparation, and the typed rows that its queries return.

Table and column names are a stored format. Two column names are not standard terms: `verdict` is
a `ClipStatus`, and `lack` is the reason why a file has no caption.
"""

import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

DATABASE_FILE = "ledger.sqlite"
WORK_DIRECTORY = "work"
PLAN_FILE = "plan.sqlite"  # in WORK_DIRECTORY

# A tensor's name is a clip's or a caption's key, which ends in a slash, and one of these suffixes.
LATENTS_SUFFIX = "latents"
TEACHER_SUFFIX = "teacher"
TEXT_SUFFIX = "text"

# Written by every rank, and merged into DATABASE_FILE by rank 0. Results are keyed by the digest
# of the file's content, so they survive renaming or copying the file.
RESULT_TABLES = {
    "probes": "name PRIMARY KEY, bytes, mtime, digest, seconds, height, width",
    "measures": "digest, fps, start, embedder, frames, embeddings, "
    "PRIMARY KEY (digest, fps, start)",
    "previews": "digest, second, jpeg, PRIMARY KEY (digest, second)",
    # Of the current run. `subject` is a file name, a digest or a clip key.
    "failures": "subject PRIMARY KEY, reason",
}
PERSISTENT_TABLES = RESULT_TABLES | {
    "shards": "name PRIMARY KEY, bytes",
    "tensors": "name PRIMARY KEY, shard",
}
# Rebuilt by each run, in PLAN_FILE. A `clips` row with no start represents an excluded file.
PLAN_TABLES = {
    "files": "name PRIMARY KEY, bytes, mtime, lack",
    "captions": "name, key, text, PRIMARY KEY (name, key)",
    "clips": "id INTEGER PRIMARY KEY, name, digest, aspect, verdict, detail, start, frames, "
    "sharpness, motion, quality, embedding, still, height, width, key",
    "tasks": "id INTEGER PRIMARY KEY, json",
}


class ProbedFileRow(NamedTuple):
    """A readable, captioned file."""

    name: str
    digest: str
    height: int
    width: int
    duration_seconds: float | None  # None for a still image


class ListedFileRow(NamedTuple):
    """A listed file. The probe's fields are None if it is missing or unreadable."""

    name: str
    byte_count: int | None  # None if the file does not exist
    missing_caption_reason: str | None
    digest: str
    duration_seconds: float | None  # None for a still image
    height: int
    width: int
    failure_reason: str | None
    caption_count: int


class PlannedClipRow(NamedTuple):
    """A row of the `clips` table, without its id. The fields are the column names."""

    name: str
    digest: str | None
    aspect: float | None
    verdict: str
    detail: str
    start: int | None
    frames: int | None
    sharpness: float | None
    motion: float | None
    quality: float | None
    embedding: bytes | None
    still: bool
    height: int | None  # of the bucket
    width: int | None
    key: str | None  # the prefix of its tensors' names. None if it is not to be cached


class UncachedClipRow(NamedTuple):
    """A kept clip whose latents are in no shard. `height` and `width` are the bucket's."""

    name: str
    digest: str
    height: int
    width: int
    key: str
    start_index: int
    frame_count: int


class MigratableClipRow(NamedTuple):
    """An uncached clip whose latents a format 1 dataset may hold."""

    key: str
    start_index: int
    frame_count: int
    byte_count: int
    mtime_ns: int


class ReportClipRow(NamedTuple):
    """A clip, or an excluded file, as the dataset report lists it."""

    name: str
    digest: str | None
    aspect_ratio: float | None
    status: str
    reason: str
    start_index: int | None
    frame_count: int | None
    sharpness: float | None
    motion: float | None
    quality: float | None
    height: int | None  # of the bucket
    width: int | None
    source_size: str | None  # the file's resolution, as "HxW"
    caption_count: int
    shortest_caption: str | None


class StatusCount(NamedTuple):
    """The number of files and of clips that have one `ClipStatus`."""

    status: str
    file_count: int
    clip_count: int


class DatasetTotals(NamedTuple):
    """The counts that summarize one run of `optica prepare`."""

    file_count: int
    image_count: int  # the still images among those files
    kept_file_count: int
    kept_video_frame_count: int
    kept_image_count: int
    status_counts: list[StatusCount]
    clip_count_by_bucket: dict[str, int]  # the largest first
    excluded_files: dict[str, str]  # the first files with no kept clip, each with the reason


def connect_database(path: Path, tables: Mapping[str, str]) -> sqlite3.Connection:
    """Open or create the SQLite file `path`, and create those of `tables` that it lacks.

    Args:
        path: The database file.
        tables: The column definitions of each table, by table name.
    """
    path.touch()  # SQLite would create it without group write permission, whatever the umask
    connection = sqlite3.connect(format_database_uri(path), uri=True)
    statements = " ".join(
        f"CREATE TABLE IF NOT EXISTS {name} ({columns});" for name, columns in tables.items()
    )
    connection.executescript(f"BEGIN; {statements} COMMIT;")
    return connection


def format_database_uri(path: Path) -> str:
    """Return a URI that opens `path` without file locks, which cluster file systems may lack."""
    return f"{path.absolute().as_uri()}?nolock=1"
