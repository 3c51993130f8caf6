"""The state of dataset preparation, in SQLite so that memory does not grow with the clip count.

Only rank 0 opens it; rank_io.py has the other ranks' side. Every `iterate_*` method streams its
rows from a cursor.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from optica.data.io.probe import REVISED_DIGEST_SUFFIX
from optica.errors import DataError, DiskFullError
from optica.preparation.clip_status import ClipStatus
from optica.preparation.rank_io import list_rank_result_files
from optica.preparation.schema import (
    DATABASE_FILE,
    LATENTS_SUFFIX,
    PERSISTENT_TABLES,
    PLAN_FILE,
    PLAN_TABLES,
    RESULT_TABLES,
    TEXT_SUFFIX,
    WORK_DIRECTORY,
    DatasetTotals,
    ListedFileRow,
    MigratableClipRow,
    PlannedClipRow,
    ProbedFileRow,
    ReportClipRow,
    StatusCount,
    UncachedClipRow,
    connect_database,
    format_database_uri,
)

# Stored as `user_version`. Increment it when `probe_media` returns another result for some file.
_PROBE_VERSION = 1

_UNCACHED_CLIPS = f"""
SELECT min(name) AS name, digest, height, width, key, start, frames FROM clips
WHERE verdict = 'kept' AND key || '{LATENTS_SUFFIX}' NOT IN (SELECT name FROM tensors) GROUP BY key
"""
_UNCACHED_CAPTIONS = f"""
SELECT key, text FROM captions WHERE rowid IN (
    SELECT min(rowid) FROM captions
    WHERE name IN (SELECT name FROM clips WHERE verdict = 'kept')
        AND key || '{TEXT_SUFFIX}' NOT IN (SELECT name FROM tensors) GROUP BY key
)
"""
# A key ends in a slash and a suffix is a lowercase word, so this strips exactly the suffix.
_TENSOR_KEY = f"rtrim(name, '{ascii_lowercase}')"
_TENSOR_IS_UNUSED = f"""
{_TENSOR_KEY} NOT IN (
    SELECT key FROM clips WHERE verdict = 'kept' AND key NOT NULL UNION ALL
    SELECT key FROM captions
    WHERE name IN (SELECT name FROM clips WHERE verdict = 'kept' AND key NOT NULL)
)
"""
_REPORT_CLIPS = """
SELECT name, digest, aspect, verdict, detail, start, frames, sharpness, motion, quality,
    height, width,
    (SELECT height || 'x' || width FROM probes WHERE name = clips.name),
    (SELECT count(*) FROM captions WHERE name = clips.name),
    (SELECT text FROM captions WHERE name = clips.name ORDER BY length(text), text LIMIT 1)
FROM clips
"""
_CLIP_IS_IMAGE = "digest IN (SELECT digest FROM probes WHERE seconds IS NULL)"


class PreparationDatabase:
    """One connection to the persistent tables and to the current run's plan (see schema.py)."""

    def __init__(self, dataset_directory: Path) -> None:
        self.dataset_directory = dataset_directory
        self._work_directory = dataset_directory / WORK_DIRECTORY
        self._plan_path = self._work_directory / PLAN_FILE
        self._work_directory.mkdir(exist_ok=True)
        self._plan_path.unlink(missing_ok=True)
        self._connection = connect_database(dataset_directory / DATABASE_FILE, PERSISTENT_TABLES)
        connect_database(self._plan_path, PLAN_TABLES).close()
        self._execute_sql("ATTACH ? AS plan", format_database_uri(self._plan_path))
        self._execute_sql("PRAGMA plan.journal_mode = OFF")
        # /tmp may be too small for SQLite's external sorts.
        self._set_temporary_directory(str(self._work_directory.absolute()))
        self.merge_rank_results()  # of an interrupted run
        self._execute_sql("DELETE FROM failures")  # each run retries the failed files
        if self._query_scalar("PRAGMA main.user_version") < _PROBE_VERSION:
            self._execute_sql("DELETE FROM probes")
            self._execute_sql(f"PRAGMA main.user_version = {_PROBE_VERSION}")
            self.commit_changes()

    def close(self) -> None:
        """Close the connection, and delete the plan. Uncommitted changes are discarded."""
        self._set_temporary_directory("")
        self._connection.close()
        self._plan_path.unlink()
        with suppress(OSError):  # an interrupted run leaves its rank results there
            self._work_directory.rmdir()

    def commit_changes(self) -> None:
        """Commit the current transaction."""
        self._connection.commit()

    # Distributed passes

    def enqueue_tasks(self, tasks: Iterable[Sequence[object]]) -> int:
        """Replace the tasks that `read_tasks` reads, with ids from 0, and return their count."""
        self._execute_sql("DELETE FROM tasks")
        rows = ((task_id, json.dumps(task)) for task_id, task in enumerate(tasks))
        self._connection.executemany("INSERT INTO tasks (id, json) VALUES (?, ?)", rows)
        self.commit_changes()
        return self._query_scalar("SELECT count(*) FROM tasks")

    def merge_rank_results(self) -> None:
        """Move the rows of every rank's result file into the persistent tables."""
        self.commit_changes()
        for path in list_rank_result_files(self.dataset_directory):
            # The rank may have been killed before it created its tables.
            connect_database(path, RESULT_TABLES).close()
            self._execute_sql("ATTACH ? AS rank", format_database_uri(path))
            for table in RESULT_TABLES:
                self._execute_sql(f"INSERT OR REPLACE INTO main.{table} SELECT * FROM rank.{table}")
            self.commit_changes()
            self._execute_sql("DETACH rank")
            path.unlink()

    # Files and captions

    def add_file(
        self,
        name: str,
        byte_count: int | None,
        mtime_ns: int | None,
        missing_caption_reason: str | None,
    ) -> None:
        """List a file, unless it is listed. `byte_count` is None if it does not exist."""
        self._connection.execute(
            "INSERT OR IGNORE INTO files (name, bytes, mtime, lack) VALUES (?, ?, ?, ?)",
            (name, byte_count, mtime_ns, missing_caption_reason),
        )

    def add_unreadable_file(self, name: str, reason: str) -> None:
        """List a file or directory that is excluded without being probed."""
        self._execute_sql("INSERT OR IGNORE INTO files (name) VALUES (?)", name)
        self._execute_sql(
            "INSERT OR IGNORE INTO failures (subject, reason) VALUES (?, ?)", name, reason
        )

    def add_caption(self, name: str, key: str, text: str) -> None:
        """Add a caption to the file `name`, unless it has one with this `key`."""
        self._connection.execute(
            "INSERT OR IGNORE INTO captions (name, key, text) VALUES (?, ?, ?)", (name, key, text)
        )

    def append_to_caption_keys(self, suffix: str) -> None:
        """Append `suffix` to the key of every listed caption."""
        self._execute_sql("UPDATE captions SET key = key || ?", suffix)

    def count_files(self) -> int:
        """Return the number of listed files, including missing ones."""
        return self._query_scalar("SELECT count(*) FROM files")

    def iterate_unprobed_files(self) -> Iterator[tuple[str, int, int]]:
        """Yield the name, byte count and mtime of each existing file that is new or changed."""
        return self._execute_sql(
            "SELECT name, bytes, mtime FROM files LEFT JOIN probes USING (name, bytes, mtime) "
            "WHERE bytes NOT NULL AND digest IS NULL"
        )

    def iterate_distinct_captioned_files(self) -> Iterator[ProbedFileRow]:
        """Yield one probed and captioned file for each digest."""
        rows = self._execute_sql(
            "SELECT name, digest, height, width, seconds "
            "FROM files JOIN probes USING (name, bytes, mtime) WHERE lack IS NULL GROUP BY digest"
        )
        return map(ProbedFileRow._make, rows)

    def iterate_listed_files(self) -> Iterator[ListedFileRow]:
        """Yield every listed file, in order of name."""
        rows = self._execute_sql(
            """
            SELECT name, bytes, lack, digest, seconds, height, width,
                (SELECT reason FROM failures WHERE subject IN (name, digest)),
                (SELECT count(*) FROM captions WHERE captions.name = files.name)
            FROM files LEFT JOIN probes USING (name, bytes, mtime) ORDER BY name
            """
        )
        return map(ListedFileRow._make, rows)

    def delete_results_of_missing_files(self) -> None:
        """Delete the probes, scores and thumbnails that belong to no existing file."""
        self._execute_sql(
            "DELETE FROM probes WHERE name NOT IN (SELECT name FROM files WHERE bytes NOT NULL)"
        )
        self._execute_sql("DELETE FROM measures WHERE digest NOT IN (SELECT digest FROM probes)")
        self._execute_sql("DELETE FROM previews WHERE digest NOT IN (SELECT digest FROM probes)")

    # Curation scores

    def get_scored_segment_starts(
        self, digest: str, fps: int, embedder_identity: str | None
    ) -> set[int]:
        """Return the first frame index of each scored segment. None matches any embedder."""
        rows = self._execute_sql(
            "SELECT start FROM measures "
            "WHERE digest = ?1 AND fps = ?2 AND (?3 IS NULL OR embedder = ?3)",
            digest,
            fps,
            embedder_identity,
        )
        return {start_index for (start_index,) in rows}

    def delete_outdated_scores(
        self,
        digest: str,
        fps: int,
        *,
        frame_count: int,
        segment_frame_count: int,
        bytes_per_frame: int,
    ) -> None:
        """Delete the segments whose length does not fit a video of `frame_count` frames."""
        self._connection.execute(
            "DELETE FROM measures WHERE digest = ? AND fps = ? "
            "AND length(frames) != ? * min(?, ? - start)",
            (digest, fps, bytes_per_frame, segment_frame_count, frame_count),
        )

    def read_scores(self, digest: str, fps: int) -> tuple[bytes, bytes]:
        """Return a video's fp16 frame scores and embeddings, each concatenated over segments."""
        rows = self._execute_sql(
            "SELECT frames, embeddings FROM measures WHERE digest = ? AND fps = ? ORDER BY start",
            digest,
            fps,
        )
        frame_scores, embeddings = zip(*rows, strict=True)
        return b"".join(frame_scores), b"".join(embeddings)

    def replace_embedder_identity(self, old_identity: str, new_identity: str) -> None:
        """Attribute the scores of `old_identity` to `new_identity`."""
        self._execute_sql(
            "UPDATE measures SET embedder = ? WHERE embedder = ?", new_identity, old_identity
        )

    # Clip selection

    def add_clips(self, clips: Iterable[PlannedClipRow]) -> None:
        """Insert `clips`, with ids in iteration order."""
        columns = ", ".join(PlannedClipRow._fields)
        placeholders = ", ".join("?" for _ in PlannedClipRow._fields)
        statement = f"INSERT INTO clips ({columns}) VALUES ({placeholders})"
        self._connection.executemany(statement, clips)

    def iterate_kept_clip_ids(self) -> Iterator[int]:
        """Yield the ids of the kept clips: videos before images, each by decreasing sharpness."""
        rows = self._execute_sql(
            "SELECT id FROM clips WHERE verdict = 'kept' ORDER BY still, sharpness DESC, id"
        )
        return (clip_id for (clip_id,) in rows)

    def read_clip_embeddings(self, clip_ids: Iterable[int]) -> bytes:
        """Return the concatenated fp16 embeddings of these clips."""
        query = "SELECT embedding FROM clips WHERE id = ?"
        return b"".join(self._query_scalar(query, clip_id) for clip_id in clip_ids)

    def get_clip_location(self, clip_id: int) -> tuple[str, int]:
        """Return the clip's file name and first frame index."""
        return self._execute_sql("SELECT name, start FROM clips WHERE id = ?", clip_id).fetchone()

    def exclude_clip(self, clip_id: int, status: ClipStatus, reason: str) -> None:
        """Change the status of a kept clip."""
        self._execute_sql(
            "UPDATE clips SET verdict = ?, detail = ? WHERE id = ?", status, reason, clip_id
        )

    # Encoding

    def count_uncached_clips_by_shape(self) -> list[tuple[int, int, int]]:
        """Return rows of the pixels in a frame, the frames in a clip, and the number of clips."""
        return self._execute_sql(
            f"SELECT height * width, frames, count(*) FROM ({_UNCACHED_CLIPS}) GROUP BY 1, 2"
        ).fetchall()

    def count_uncached_captions(
        self, characters_per_token: int, max_token_count: int
    ) -> tuple[int, int]:
        """Return the number of uncached captions, and an estimate of their total token count."""
        # Each caption also has up to 2 special tokens.
        caption_count, token_count = self._execute_sql(
            f"SELECT count(*), total(min(length(text) / ? + 2, ?)) FROM ({_UNCACHED_CAPTIONS})",
            characters_per_token,
            max_token_count,
        ).fetchone()
        return caption_count, int(token_count)

    def iterate_uncached_clips(self) -> Iterator[UncachedClipRow]:
        """Yield one clip for each uncached key, in order of file name and then of start."""
        rows = self._execute_sql(f"SELECT * FROM ({_UNCACHED_CLIPS}) ORDER BY name, start")
        return map(UncachedClipRow._make, rows)

    def iterate_uncached_captions(self) -> Iterator[tuple[str, str]]:
        """Yield the key and text of each distinct uncached caption of a kept clip."""
        return self._execute_sql(_UNCACHED_CAPTIONS)

    def delete_clip_failures(self) -> None:
        """Delete the failures that are keyed by a clip, so that the clips are retried."""
        self._execute_sql("DELETE FROM failures WHERE subject IN (SELECT key FROM clips)")

    def exclude_failed_clips(self) -> None:
        """Give each clip that has a failure the status `unreadable`."""
        self._execute_sql(
            "UPDATE clips SET (verdict, detail) = "
            "(SELECT 'unreadable', reason FROM failures WHERE subject = key) "
            "WHERE key IN (SELECT subject FROM failures)"
        )

    def index_clips_by_name(self) -> None:
        """Create the index that `iterate_migratable_clips` needs. Call it at most once."""
        self._execute_sql("CREATE INDEX plan.by_name ON clips (name)")

    def iterate_migratable_clips(
        self, name: str, height: int, width: int
    ) -> Iterator[MigratableClipRow]:
        """Yield the uncached clips of the file `name` in the bucket of this size."""
        # The old latents of a file whose digest has the suffix were encoded from wrong frames.
        rows = self._execute_sql(
            f"""
            SELECT key, start, frames, bytes, mtime FROM clips JOIN files USING (name)
            WHERE name = ? AND verdict = 'kept' AND height = ? AND width = ?
                AND key || '{LATENTS_SUFFIX}' NOT IN (SELECT name FROM tensors)
                AND digest NOT LIKE '%{REVISED_DIGEST_SUFFIX}'
            """,
            name,
            height,
            width,
        )
        return map(MigratableClipRow._make, rows)

    # Shards

    def count_shards(self) -> int:
        """Return the number of indexed shards."""
        return self._query_scalar("SELECT count(*) FROM shards")

    def get_shard_sizes(self) -> dict[str, int]:
        """Return the byte count of each indexed shard, by its path within the dataset."""
        return dict(self._execute_sql("SELECT name, bytes FROM shards"))

    def add_shard(self, shard_name: str, byte_count: int, tensor_names: Iterable[str]) -> None:
        """Index a shard. A tensor that is also in an indexed shard keeps that location."""
        self._connection.executemany(
            "INSERT OR IGNORE INTO tensors (name, shard) VALUES (?, ?)",
            ((tensor_name, shard_name) for tensor_name in tensor_names),
        )
        self._execute_sql("INSERT INTO shards (name, bytes) VALUES (?, ?)", shard_name, byte_count)

    def delete_shards(self, shard_names: Iterable[str]) -> None:
        """Remove these shards and their tensors from the index. It scans all tensors."""
        rows = ((shard_name,) for shard_name in shard_names)
        self._connection.executemany("DELETE FROM shards WHERE name = ?", rows)
        self._execute_sql("DELETE FROM tensors WHERE shard NOT IN (SELECT name FROM shards)")

    def count_unused_tensors(self) -> tuple[int, int]:
        """Return the numbers of cached clips and captions that the dataset does not use."""
        clip_count, caption_count = self._execute_sql(
            f"SELECT total(name LIKE '%{LATENTS_SUFFIX}'), total(name LIKE '%{TEXT_SUFFIX}') "
            f"FROM tensors WHERE {_TENSOR_IS_UNUSED}"
        ).fetchone()
        return int(clip_count), int(caption_count)

    def iterate_unused_tensors(self) -> Iterator[tuple[str, list[str]]]:
        """Yield each shard that has unused tensors, with their names."""
        rows = self._execute_sql(
            f"SELECT shard, group_concat(name, ' ') FROM tensors WHERE {_TENSOR_IS_UNUSED} "
            "GROUP BY shard"
        )
        return ((shard_name, tensor_names.split()) for shard_name, tensor_names in rows)

    # The clip table that training reads

    def index_clips_by_bucket(self) -> None:
        """Create the index that the next two methods require. Call it at most once."""
        self._execute_sql("CREATE INDEX plan.in_order ON clips (still, aspect)")

    def iterate_clip_table_rows(
        self, temporal_factor: int, has_latents: bool
    ) -> Iterator[tuple[Any, ...]]:
        """Yield the kept clips in bucket order, as rows of `CLIP_TABLE_SCHEMA` without the id.

        Args:
            temporal_factor: The number of pixel frames for each latent frame.
            has_latents: Whether the dataset uses the cache. If not, no row names a shard.
        """
        return self._connection.execute(
            f"""
            SELECT name, bytes, start, (frames - 1) / :temporal_factor + 1, still, aspect,
                (SELECT shard FROM tensors WHERE tensors.name = key || '{LATENTS_SUFFIX}'),
                coalesce(key, ''),
                (
                    SELECT json_group_array(json_array(text, shard, captions.key)) FROM captions
                    LEFT JOIN tensors
                        ON :has_latents AND tensors.name = captions.key || '{TEXT_SUFFIX}'
                    WHERE captions.name = clips.name
                )
            FROM clips INDEXED BY in_order JOIN files USING (name) WHERE verdict = 'kept'
            ORDER BY still, aspect, id
            """,
            {"temporal_factor": temporal_factor, "has_latents": has_latents},
        )

    def iterate_clip_table_digests(self) -> Iterator[str]:
        """Yield the file digest of each row of `iterate_clip_table_rows`."""
        rows = self._execute_sql(
            "SELECT digest FROM clips INDEXED BY in_order WHERE verdict = 'kept' "
            "ORDER BY still, aspect, id"
        )
        return (digest for (digest,) in rows)

    # The report

    def compute_totals(self, max_excluded_count: int) -> DatasetTotals:
        """Count the files and clips, and list the first `max_excluded_count` excluded files."""
        kept_file_count, kept_frame_count, kept_image_count = self._execute_sql(
            f"SELECT count(DISTINCT name), total(frames), total({_CLIP_IS_IMAGE}) "
            "FROM clips WHERE verdict = 'kept'"
        ).fetchone()
        status_rows = self._execute_sql(
            "SELECT verdict, count(DISTINCT name), count(start) FROM clips GROUP BY 1"
        )
        status_order: list[str] = list(ClipStatus)
        status_counts = sorted(
            map(StatusCount._make, status_rows), key=lambda row: status_order.index(row.status)
        )
        bucket_rows = self._execute_sql(
            "SELECT height || 'x' || width || CASE WHEN still THEN ', still' ELSE '' END, count(*) "
            "FROM clips WHERE verdict = 'kept' AND height GROUP BY 1 ORDER BY 2 DESC"
        )
        excluded_rows = self._execute_sql(
            "SELECT name, detail FROM clips WHERE id IN "
            "(SELECT min(id) FROM clips GROUP BY name HAVING NOT max(verdict = 'kept')) "
            "ORDER BY verdict = 'missing', id LIMIT ?",
            max_excluded_count,
        )
        return DatasetTotals(
            file_count=self.count_files(),
            image_count=self._query_scalar(f"SELECT count(*) FROM clips WHERE {_CLIP_IS_IMAGE}"),
            kept_file_count=kept_file_count,
            kept_video_frame_count=int(kept_frame_count - kept_image_count),
            kept_image_count=int(kept_image_count),
            status_counts=status_counts,
            clip_count_by_bucket=dict(bucket_rows),
            excluded_files=dict(excluded_rows),
        )

    def iterate_report_clips(self) -> Iterator[ReportClipRow]:
        """Yield every clip and every excluded file."""
        return map(ReportClipRow._make, self._execute_sql(_REPORT_CLIPS))

    def sample_report_clips(self, status: ClipStatus, max_count: int) -> list[ReportClipRow]:
        """Return the middle clip with `status` of up to `max_count` files, in order of name.

        The files with the lowest digests are chosen, so every run samples the same ones.
        """
        rows = self._execute_sql(
            "SELECT group_concat(id) FROM clips WHERE verdict = ? "
            "GROUP BY name ORDER BY digest, name LIMIT ?",
            status,
            max_count,
        )
        clips = []
        for (joined_ids,) in rows:
            clip_ids = sorted(map(int, joined_ids.split(",")))
            middle_id = clip_ids[len(clip_ids) // 2]
            row = self._execute_sql(f"{_REPORT_CLIPS} WHERE id = ?", middle_id).fetchone()
            clips.append(ReportClipRow._make(row))
        return sorted(clips, key=lambda clip: clip.name)

    def read_thumbnails(self, digest: str, start_seconds: float, end_seconds: float) -> list[bytes]:
        """Return a file's JPEG thumbnails in this half-open interval, in order of time."""
        rows = self._execute_sql(
            "SELECT jpeg FROM previews WHERE digest = ? AND second >= ? AND second < ? "
            "ORDER BY second",
            digest,
            start_seconds,
            end_seconds,
        )
        return [jpeg for (jpeg,) in rows]

    def _execute_sql(self, statement: str, *parameters: object) -> sqlite3.Cursor:
        return self._connection.execute(statement, parameters)

    def _query_scalar(self, query: str, *parameters: object) -> Any:
        return self._connection.execute(query, parameters).fetchone()[0]

    def _set_temporary_directory(self, directory: str) -> None:
        """Change SQLite's process-wide setting. An empty string restores the default."""
        escaped_directory = directory.replace("'", "''")
        self._execute_sql(f"PRAGMA temp_store_directory = '{escaped_directory}'")


@contextmanager
def translate_database_errors(dataset_directory: Path) -> Iterator[None]:
    """Raise SQLite's errors as a `DiskFullError` or a `DataError` that names the directory."""
    try:
        yield
    except sqlite3.OperationalError as error:
        message = f"cannot write the preparation database in {dataset_directory} ({error})"
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            raise DiskFullError(message) from error
        raise DataError(message) from error
    except sqlite3.DatabaseError as error:
        raise DataError(
            f"the preparation database in {dataset_directory} is corrupt ({error}): remove "
            f"{DATABASE_FILE} and {WORK_DIRECTORY}/ there. The videos are then probed and scored "
            "again, but not encoded again"
        ) from error
