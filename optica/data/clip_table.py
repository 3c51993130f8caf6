"""The format of a prepared dataset's clips.sqlite: its schema, rows, summary and fingerprint."""

import json
import math
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from optica.config.encoding import FrameSize
from optica.data.manifest import MANIFEST_FILE, DatasetEncoding
from optica.errors import DataError
from optica.utils.filesystem import read_json
from optica.utils.fingerprints import hash_json, hash_json_stream, join_hashes

CLIP_TABLE_FILE = "clips.sqlite"
SHARD_DIRECTORY = "shards"
# `id` counts from 0 in order of (`still`, `aspect`), so that each bucket is a range of ids.
CLIP_TABLE_SCHEMA = """
CREATE TABLE clips (
    id INTEGER PRIMARY KEY, video, bytes, start, frames, still, aspect, shard, key, captions
);
CREATE TABLE summary (json);
"""

_SAMPLED_ROW_COUNT = 2048  # in the first hash of a fingerprint


class ClipTableSummary(NamedTuple):
    """The JSON in the `summary` table. The field names are stored keys."""

    fps: int
    sizes: list[FrameSize] | None  # the bucket sizes, or None for an index-only dataset
    shortest: int | None  # the id of the shortest clip that is not a still image


class StoredCaption(NamedTuple):
    """One item of a clip's `captions` column."""

    text: str
    shard: str | None  # the file with the embedding `key + "text"`, relative to the dataset
    key: str


class StoredClip(NamedTuple):
    """A row of the `clips` table, without its id. The fields are its columns.

    Attributes:
        video: The source file, relative to the manifest's `videos` directory.
        bytes: The size of the source file, or 0 in format version 1.
        start: The index of the clip's first frame in the video, at the dataset's frame rate.
        frames: The number of latent frames if the clip has a shard, and otherwise of pixel frames.
        still: Whether the source is a still image.
        aspect: The video's width / height.
        shard: The safetensors file, relative to the dataset, with the fp16 (frames, C, H, W) tensor
            `key + "latents"` and optionally `key + "teacher"`. None in an index-only dataset.
        key: The prefix of the clip's tensor names.
        captions: The clip's captions, shortest first.
    """

    video: str
    bytes: int
    start: int
    frames: int
    still: bool
    aspect: float
    shard: str | None
    key: str
    captions: list[StoredCaption]


def read_clip(connection: sqlite3.Connection, clip_index: int) -> StoredClip:
    """Return the clip whose id is `clip_index`."""
    row = connection.execute("SELECT * FROM clips WHERE id = ?", [clip_index]).fetchone()
    _, *values, captions_json = row
    return StoredClip._make([*values, _parse_captions(captions_json)])


def count_clips(connection: sqlite3.Connection) -> int:
    """Return the number of clips. Unlike `count(*)`, this does not scan the table."""
    [(clip_count,)] = connection.execute("SELECT coalesce((SELECT max(id) FROM clips) + 1, 0)")
    return clip_count


def read_summary(connection: sqlite3.Connection) -> ClipTableSummary:
    """Return what `store_summary` stored."""
    (summary_json,) = connection.execute("SELECT json FROM summary").fetchone()
    return ClipTableSummary(**json.loads(summary_json))


def store_summary(connection: sqlite3.Connection, fps: int, sizes: list[FrameSize] | None) -> None:
    """Fill the `summary` table, once all clips are inserted. See `ClipTableSummary`."""
    [(shortest_id, _)] = connection.execute("SELECT id, min(frames) FROM clips WHERE NOT still")
    summary = ClipTableSummary(fps=fps, sizes=sizes, shortest=shortest_id)
    connection.execute("INSERT INTO summary VALUES (?)", [json.dumps(summary._asdict())])


def format_key_suffix(embedding_variant: str) -> str:
    """Return the suffix of a caption's key, if its text encoder has an embedding variant."""
    return f"{embedding_variant}/"


def read_table_fingerprint(connection: sqlite3.Connection) -> str:
    """Return the stored fingerprint. A table that release 0.5.0 wrote has none, and is scanned."""
    if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'fingerprint'").fetchone():
        (fingerprint,) = connection.execute("SELECT value FROM fingerprint").fetchone()
        return fingerprint
    return _compute_fingerprint(connection)


def store_fingerprint(connection: sqlite3.Connection, file_digests: Iterable[str]) -> None:
    """Store the fingerprint of a complete table.

    `file_digests` has the digest of each row's video, which the rows of an index-only dataset lack.
    """
    fingerprint = join_hashes(_compute_fingerprint(connection), hash_json_stream(file_digests))
    connection.execute("CREATE TABLE fingerprint (value)")
    connection.execute("INSERT INTO fingerprint VALUES (?)", [fingerprint])


def load_v1_clip_table(directory: Path, encoding: DatasetEncoding) -> sqlite3.Connection:
    """Build an in-memory clip table for a dataset of format version 1.

    That version lists its clips in index.json. Each is one file with the tensors `latents` and
    `text`, and all have the same size.
    """
    manifest_path = directory / MANIFEST_FILE
    connection = sqlite3.connect(":memory:", check_same_thread=False)
    connection.executescript(CLIP_TABLE_SCHEMA)
    try:
        clips = read_json(manifest_path)["clips"]
        connection.executemany(
            "INSERT INTO clips (id, video, bytes, start, frames, still, aspect, shard, key, "
            "captions) VALUES (:id, :video, 0, 0, :frames, 0, 1, :file, '', "
            "json_array(json_array(:caption, :file, '')))",
            (clip | {"id": clip_index} for clip_index, clip in enumerate(clips)),
        )
    except (KeyError, TypeError, sqlite3.Error) as error:
        raise DataError(f"{manifest_path} is damaged: {error}") from None
    store_summary(connection, encoding.fps, [(encoding.height, encoding.width)])
    return connection


def _compute_fingerprint(connection: sqlite3.Connection) -> str:
    """Hash a sample of the rows, as release 0.5.0 did, and then all of them.

    Shards and caption keys are excluded: they locate a tensor, and do not describe the clip.
    """
    clip_count = count_clips(connection)
    stride = math.ceil(clip_count / _SAMPLED_ROW_COUNT)
    sampled_rows = []

    def iterate_hashed_rows() -> Iterator[tuple[object, ...]]:
        rows = connection.execute(
            "SELECT id, video, bytes, start, frames, still, aspect, key, captions "
            "FROM clips ORDER BY id"
        )
        for clip_index, *location, still, aspect, key, captions_json in rows:
            texts = [caption.text for caption in _parse_captions(captions_json)]
            if clip_index % stride == 0:
                sampled_rows.append((*location, texts))
            yield *location, still, aspect, key, texts

    full_hash = hash_json_stream(iterate_hashed_rows())
    sample_hash = hash_json([clip_count, read_summary(connection), sampled_rows])
    return join_hashes(sample_hash, full_hash)


def _parse_captions(captions_json: str) -> list[StoredCaption]:
    captions = map(StoredCaption._make, json.loads(captions_json))
    return sorted(captions, key=lambda caption: (len(caption.text), caption.text))
