"""The passes that list, probe and score the input files. They skip files with stored results."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from optica.data.captions.discovery import MediaScanner
from optica.data.io.probe import DIGEST_LENGTH, MediaInfo, probe_media
from optica.data.io.timing import count_resampled_frames
from optica.preparation.context import PreparationContext, escape_surrogates
from optica.preparation.curation.deduplication import ImageEmbedder
from optica.preparation.curation.segmentation import FrameScores
from optica.preparation.database import PreparationDatabase

MAX_FRAMES_PER_TASK = 1024  # also the length of the segments in which scores are stored
_SCORE_BYTES_PER_FRAME = np.dtype(np.float16).itemsize * len(FrameScores._fields)


class ProbeTask(NamedTuple):
    """A file to probe."""

    name: str
    byte_count: int
    mtime_ns: int

    @property
    def failure_keys(self) -> list[str]:
        """The file's name, since its digest is not known yet."""
        return [self.name]


def list_files(database: PreparationDatabase, scanner: MediaScanner) -> None:
    """Store every file that `scanner` finds, with its size, mtime and captions."""
    for name, reason in scanner.inaccessible_paths.items():
        database.add_unreadable_file(escape_surrogates(name), reason)
    for name, captions, missing_caption_reason in scanner:
        escaped_name = escape_surrogates(name)
        if escaped_name != name:
            database.add_unreadable_file(escaped_name, "the file name is not UTF-8")
            continue
        byte_count = None  # reported as a missing file
        mtime_ns = None
        with suppress(OSError, ValueError):
            file_status = os.stat(f"{scanner.directory}/{name}")  # noqa: PTH116 (Path is slower)
            if stat.S_ISREG(file_status.st_mode):
                byte_count = file_status.st_size
                mtime_ns = file_status.st_mtime_ns
        if missing_caption_reason:
            missing_caption_reason = escape_surrogates(missing_caption_reason)
        database.add_file(name, byte_count, mtime_ns, missing_caption_reason)
        for caption in captions:
            caption_digest = hashlib.sha256(caption.encode()).hexdigest()[:DIGEST_LENGTH]
            database.add_caption(name, f"{caption_digest}/", caption)


def probe_files(context: PreparationContext) -> None:
    """Store the digest, duration and size of each new or changed file. This is a collective."""
    results = context.map_distributed(
        "Reading", ProbeTask, lambda: context.database.iterate_unprobed_files(), _probe_file
    )
    for task, info, result_writer in results:
        result_writer.add_probe(task.name, task.byte_count, task.mtime_ns, info)


def _probe_file(video_directory: Path, fps: int, task: ProbeTask) -> MediaInfo:
    return probe_media(video_directory / task.name, fps)


def score_files(context: PreparationContext, embedder: ImageEmbedder | None) -> None:
    """Store the scores, embeddings and thumbnails of unscored segments. This is a collective."""
    # This module imports packages of the `curation` extra.
    from optica.preparation.curation.frame_metrics import ScoringTask, score_segment

    fps = context.fps
    embedder_identity = None if embedder is None else embedder.identity

    def list_tasks() -> Iterator[ScoringTask]:
        database = context.database
        for file in database.iterate_distinct_captioned_files():
            frame_count = 1
            if file.duration_seconds is not None:
                frame_count = count_resampled_frames(file.duration_seconds, fps)
                if frame_count < context.window_frame_count:
                    continue
            database.delete_outdated_scores(
                file.digest,
                fps,
                frame_count=frame_count,
                segment_frame_count=MAX_FRAMES_PER_TASK,
                bytes_per_frame=_SCORE_BYTES_PER_FRAME,
            )
            scored_starts = database.get_scored_segment_starts(file.digest, fps, embedder_identity)
            for start_index in range(0, frame_count, MAX_FRAMES_PER_TASK):
                if start_index not in scored_starts:
                    yield ScoringTask(
                        name=file.name,
                        digest=file.digest,
                        height=file.height,
                        width=file.width,
                        video_frame_count=frame_count,
                        start_index=start_index,
                        stop_index=min(start_index + MAX_FRAMES_PER_TASK, frame_count),
                    )

    results = context.map_distributed("Scoring", ScoringTask, list_tasks, score_segment)
    for task, metrics, result_writer in results:
        embeddings = b""
        if embedder is not None and len(metrics.sampled_frames) > 0:
            embeddings = embedder(metrics.sampled_frames).tobytes()
        for frame_index, jpeg in metrics.thumbnails.items():
            result_writer.add_thumbnail(task.digest, frame_index / fps, jpeg)
        result_writer.add_segment_scores(
            task.digest,
            fps=fps,
            start_index=task.start_index,
            embedder_identity=embedder_identity,
            frame_scores=metrics.frame_scores.tobytes(),
            embeddings=embeddings,
        )
