"""Clip selection, from the stored probes and scores. No video is opened."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

from optica.config.encoding import FrameSize, find_nearest_size
from optica.data.io.timing import count_resampled_frames
from optica.preparation.clip_status import ClipDecision, ClipStatus
from optica.preparation.context import PreparationContext
from optica.preparation.curation.deduplication import assign_clusters, compute_cluster_size_limit
from optica.preparation.curation.segmentation import (
    FrameScores,
    get_sampled_frame_indices,
    segment_and_filter,
    split_into_clips,
)
from optica.preparation.database import PreparationDatabase
from optica.preparation.schema import ListedFileRow, PlannedClipRow

MAX_CAPTIONS_PER_FILE = 1000


def select_clips(context: PreparationContext, bucket_sizes: Sequence[FrameSize] | None) -> None:
    """Split every listed file into clips, and store each clip's status. Runs on rank 0.

    Args:
        context: The run.
        bucket_sizes: The sizes at which clips are cached, or None if there is no cache.
    """
    database = context.database
    database.add_clips(
        row
        for file in database.iterate_listed_files()
        for row in _build_clip_rows(context, file, bucket_sizes)
    )
    curation = context.recipe.curation
    if context.recipe.curate and curation.embedder:
        if curation.duplicate_similarity is not None:
            _exclude_duplicates(database, curation.duplicate_similarity)
        if curation.balance:
            _balance_concepts(database, curation.concept_similarity, curation.balance)


def _build_clip_rows(
    context: PreparationContext, file: ListedFileRow, bucket_sizes: Sequence[FrameSize] | None
) -> Iterator[PlannedClipRow]:
    aspect_ratio = file.width / file.height if file.digest else None
    is_still = file.duration_seconds is None and context.window_frame_count > 1
    for decision, embedding in _decide_clips(context, file):
        height = width = key = None
        if decision.status == ClipStatus.KEPT and bucket_sizes and aspect_ratio:
            height, width = find_nearest_size(bucket_sizes, aspect_ratio)
            key = f"{file.digest}/{decision.start_index}+{decision.frame_count}/{height}x{width}/"
        yield PlannedClipRow(
            name=file.name,
            digest=file.digest,
            aspect=aspect_ratio,
            verdict=decision.status,
            detail=decision.reason,
            start=decision.start_index,
            frames=decision.frame_count,
            sharpness=decision.sharpness,
            motion=decision.motion,
            quality=decision.quality,
            embedding=embedding,
            still=is_still,
            height=height,
            width=width,
            key=key,
        )


def _decide_clips(
    context: PreparationContext, file: ListedFileRow
) -> Iterator[tuple[ClipDecision, bytes | None]]:
    """Yield the decision for each clip of `file`, with its embedding if it has one."""
    if file.duration_seconds is None:
        frame_count = 1
        min_length = 1
    else:
        frame_count = count_resampled_frames(file.duration_seconds, context.fps)
        min_length = context.window_frame_count
    exclusion = _find_file_exclusion(file, frame_count, min_length)
    if exclusion is not None:
        yield exclusion, None
    elif context.recipe.curate:
        yield from _decide_curated_clips(context, file.digest, frame_count, min_length)
    else:
        target_length = context.target_clip_frame_count
        for clip in split_into_clips(range(frame_count), min_length, target_length):
            length = min_length if context.stores_single_windows else len(clip)
            yield ClipDecision(ClipStatus.KEPT, "", clip.start, length), None


def _decide_curated_clips(
    context: PreparationContext, digest: str, frame_count: int, min_length: int
) -> Iterator[tuple[ClipDecision, bytes | None]]:
    curation = context.recipe.curation
    score_bytes, embedding_bytes = context.database.read_scores(digest, context.fps)
    score_array = np.frombuffer(score_bytes, np.float16).astype(np.float32)
    embeddings = np.frombuffer(embedding_bytes, np.float16).astype(np.float32)
    embedded_indices = get_sampled_frame_indices(frame_count, context.fps)
    decisions = segment_and_filter(
        FrameScores(*score_array.reshape(frame_count, -1).T),
        min_length=min_length,
        target_length=context.target_clip_frame_count,
        fps=context.fps,
        curation=curation,
    )
    for decision in decisions:
        embedding = None
        if decision.status == ClipStatus.KEPT:
            if context.stores_single_windows:
                decision = decision._replace(frame_count=min_length)
            if curation.embedder:
                embedding = _compute_clip_embedding(decision, embedded_indices, embeddings)
        yield decision, embedding


def _find_file_exclusion(
    file: ListedFileRow, frame_count: int, min_length: int
) -> ClipDecision | None:
    if file.failure_reason:
        return ClipDecision(ClipStatus.UNREADABLE, file.failure_reason)
    if file.byte_count is None:
        return ClipDecision(ClipStatus.MISSING, "there is no such file")
    if file.missing_caption_reason:
        return ClipDecision(ClipStatus.NO_CAPTION, file.missing_caption_reason)
    if file.caption_count > MAX_CAPTIONS_PER_FILE:
        return ClipDecision(
            ClipStatus.UNREADABLE,
            f"it has {file.caption_count:,} captions, and the limit is {MAX_CAPTIONS_PER_FILE:,}",
        )
    if frame_count < min_length:
        return ClipDecision(
            ClipStatus.TOO_SHORT,
            f"it is too short: it has {frame_count} frames, and video.frames is {min_length}",
        )
    return None


def _compute_clip_embedding(
    clip: ClipDecision, embedded_indices: range, embeddings: np.ndarray
) -> bytes:
    """Return the normalized mean embedding of the clip's sampled frames, in fp16.

    A clip that contains no sampled frame uses the preceding one, or else the video's first.
    """
    assert clip.start_index is not None and clip.frame_count is not None
    stop = max(1, bisect_left(embedded_indices, clip.start_index + clip.frame_count))
    start = min(bisect_left(embedded_indices, clip.start_index), stop - 1)
    mean = embeddings.reshape(len(embedded_indices), -1)[start:stop].mean(0)
    return (mean / np.linalg.norm(mean)).astype(np.float16).tobytes()


def _exclude_duplicates(database: PreparationDatabase, similarity_threshold: float) -> None:
    clip_ids, representative_ids = _cluster_kept_clips(database, similarity_threshold)
    is_duplicate = clip_ids != representative_ids
    for clip_id, representative_id in zip(
        clip_ids[is_duplicate].tolist(), representative_ids[is_duplicate].tolist(), strict=True
    ):
        reason = f"it is a duplicate of {_describe_clip(database, representative_id)}"
        database.exclude_clip(clip_id, ClipStatus.DUPLICATE, reason)


def _balance_concepts(
    database: PreparationDatabase, similarity_threshold: float, max_excluded_fraction: float
) -> None:
    """Truncate the largest clusters to one size, keeping the sharpest clips of each."""
    clip_ids, representative_ids = _cluster_kept_clips(database, similarity_threshold)
    if len(clip_ids) == 0:
        return
    order = np.argsort(representative_ids, kind="stable")  # sharpest first within each cluster
    _, cluster_starts, cluster_sizes = np.unique(
        representative_ids[order], return_index=True, return_counts=True
    )
    size_limit = compute_cluster_size_limit(cluster_sizes, max_excluded_fraction)
    index_in_cluster = np.arange(len(order)) - cluster_starts.repeat(cluster_sizes)
    excess = order[index_in_cluster >= size_limit]
    for clip_id, representative_id in zip(
        clip_ids[excess].tolist(), representative_ids[excess].tolist(), strict=True
    ):
        representative = _describe_clip(database, representative_id)
        reason = f"{size_limit} sharper clips are kept that are similar to {representative}"
        database.exclude_clip(clip_id, ClipStatus.COMMON_CONCEPT, reason)


def _cluster_kept_clips(
    database: PreparationDatabase, similarity_threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the kept clips' ids in priority order, and the id of each one's representative."""
    clip_ids = np.fromiter(database.iterate_kept_clip_ids(), np.int64)

    def read_embeddings(indices: range) -> np.ndarray:
        embedding_bytes = database.read_clip_embeddings(clip_ids[indices].tolist())
        return np.frombuffer(embedding_bytes, np.float16).reshape(len(indices), -1)

    return clip_ids, clip_ids[assign_clusters(read_embeddings, len(clip_ids), similarity_threshold)]


def _describe_clip(database: PreparationDatabase, clip_id: int) -> str:
    name, start_index = database.get_clip_location(clip_id)
    return f"{name} from frame {start_index}" if start_index else name
