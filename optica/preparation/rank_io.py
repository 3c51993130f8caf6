"""Each rank's access to the preparation database: reading its tasks and writing its results.

Each rank writes its own SQLite file, which rank 0 merges after the pass. No file has two writers,
so no file locking is required.
"""

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from optica.data.io.probe import MediaInfo
from optica.preparation.schema import PLAN_FILE, RESULT_TABLES, WORK_DIRECTORY, connect_database

_COMMIT_INTERVAL_SECONDS = 1


def read_tasks(dataset_directory: Path, task_ids: range) -> Iterator[list[Any]]:
    """Yield the field values of the tasks that `PreparationDatabase.enqueue_tasks` stored."""
    plan_path = dataset_directory / WORK_DIRECTORY / PLAN_FILE
    with closing(connect_database(plan_path, tables={})) as connection:
        for task_id in task_ids:
            [(task_json,)] = connection.execute("SELECT json FROM tasks WHERE id = ?", [task_id])
            yield json.loads(task_json)


class RankResultWriter:
    """One rank's results. SIGKILL loses about `_COMMIT_INTERVAL_SECONDS` of them."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._last_commit_time = time.monotonic()

    def add_probe(self, name: str, byte_count: int, mtime_ns: int, info: MediaInfo) -> None:
        """Record the probe result of the file with this name, size and modification time."""
        self._connection.execute(
            "INSERT OR REPLACE INTO probes (name, bytes, mtime, digest, seconds, height, width) "
            "VALUES (?, ?, ?, ?, ?, ?, ?)",
            (name, byte_count, mtime_ns, info.digest, info.seconds, info.height, info.width),
        )

    def add_segment_scores(
        self,
        digest: str,
        *,
        fps: int,
        start_index: int,
        embedder_identity: str | None,
        frame_scores: bytes,
        embeddings: bytes,
    ) -> None:
        """Record the fp16 scores and embeddings of the segment that begins at `start_index`."""
        self._connection.execute(
            "INSERT OR REPLACE INTO measures (digest, fps, start, embedder, frames, embeddings) "
            "VALUES (?, ?, ?, ?, ?, ?)",
            (digest, fps, start_index, embedder_identity, frame_scores, embeddings),
        )

    def add_thumbnail(self, digest: str, time_seconds: float, jpeg: bytes) -> None:
        """Record the thumbnail of a file's frame at `time_seconds`."""
        self._connection.execute(
            "INSERT OR REPLACE INTO previews (digest, second, jpeg) VALUES (?, ?, ?)",
            (digest, time_seconds, jpeg),
        )

    def add_failure(self, failure_key: str, reason: str) -> None:
        """Exclude the file name, digest or clip key `failure_key` from this run."""
        self._connection.execute(
            "INSERT OR REPLACE INTO failures (subject, reason) VALUES (?, ?)", (failure_key, reason)
        )

    def commit_if_due(self) -> None:
        """Commit at intervals. Call it between tasks, so that each task's rows are atomic."""
        if time.monotonic() > self._last_commit_time + _COMMIT_INTERVAL_SECONDS:
            self._connection.commit()
            self._last_commit_time = time.monotonic()


@contextmanager
def open_rank_results(dataset_directory: Path, rank: int) -> Iterator[RankResultWriter]:
    """Open the result file of `rank`, and commit it on exit, even after an error."""
    path = dataset_directory / WORK_DIRECTORY / f"rank-{rank}.sqlite"
    with closing(connect_database(path, RESULT_TABLES)) as connection:
        try:
            yield RankResultWriter(connection)
        finally:
            connection.commit()


def list_rank_result_files(dataset_directory: Path) -> list[Path]:
    """Return the files of `open_rank_results` that are not merged yet."""
    return list((dataset_directory / WORK_DIRECTORY).glob("rank-*.sqlite"))
