"""Reuse of what an earlier release stored in a dataset, where it is known to be still valid."""

import hashlib
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from optica.data.clip_table import format_key_suffix
from optica.data.manifest import MANIFEST_FILE
from optica.encoders import TextEncoder
from optica.preparation.context import PreparationContext
from optica.preparation.database import PreparationDatabase
from optica.preparation.schema import MigratableClipRow
from optica.preparation.shards import ShardWriter, sync_shard_index
from optica.utils.filesystem import copy_files, read_json
from optica.utils.fingerprints import split_hashes

V1_LATENT_DIRECTORY = "clips"

# An entry of a format 1 manifest: one consecutive segment of a video, stored in its own file.
type _V1Segment = dict[str, Any]


def extend_embedder_identity(database: PreparationDatabase, identity: str) -> None:
    """Keep the scores that release 0.5.0 stored under the first hash of this embedder identity."""
    database.replace_embedder_identity(split_hashes(identity)[0], identity)


def key_captions_by_variant(database: PreparationDatabase, text_encoder: TextEncoder) -> None:
    """Add the encoder's embedding variant, if it has one, to the key of each listed caption.

    Embeddings that release 0.5.0 cached then match no key, so all captions are encoded again. The
    old tensors stay in their shards until `--prune`, for a run that is training on them.
    """
    if text_encoder.embedding_variant:
        database.append_to_caption_keys(format_key_suffix(text_encoder.embedding_variant))


def has_v1_latents(dataset_directory: Path) -> bool:
    """Return whether the latents of dataset format 1 are present. Only --prune deletes them."""
    return (dataset_directory / V1_LATENT_DIRECTORY).exists()


def back_up_v1_manifest(dataset_directory: Path) -> None:
    """Copy the format 1 manifest next to its latents, so that any later run can migrate them."""
    copy_files(dataset_directory / V1_LATENT_DIRECTORY, [dataset_directory / MANIFEST_FILE])


def migrate_v1_latents(context: PreparationContext, tensor_suffixes: list[str]) -> None:
    """Copy format 1 latents into shards, instead of encoding them again. Runs on rank 0.

    This applies to unchanged videos that are still in the bucket of the recipe's size.

    Args:
        context: The run.
        tensor_suffixes: The tensors to copy for each clip. Format 1 used them as tensor names.
    """
    segments_by_video = defaultdict(list)
    v1_manifest = read_json(context.output_directory / V1_LATENT_DIRECTORY / MANIFEST_FILE)
    for segment in v1_manifest["clips"]:
        segments_by_video[segment["video"]].append(segment)
    database = context.database
    database.index_clips_by_name()
    video = context.recipe.video
    with ShardWriter(context.output_directory) as shard_writer:
        for name, segments in segments_by_video.items():
            for clip in database.iterate_migratable_clips(name, video.height, video.width):
                locations = _locate_frames(context, segments, clip)
                if locations and _is_unchanged(segments[0], clip, context.window_frame_count):
                    with suppress(SafetensorError, FileNotFoundError):  # it is then encoded again
                        tensors = {
                            clip.key + suffix: _concatenate_frames(locations, suffix)
                            for suffix in tensor_suffixes
                        }
                        shard_writer.add_tensors(tensors)
    sync_shard_index(database)


def _is_unchanged(segment: _V1Segment, clip: MigratableClipRow, window_frame_count: int) -> bool:
    # Format 1 named each video's directory by the hash of exactly this text.
    hashed_text = (
        f"(Video(name={segment['video']!a}, caption={segment['caption']!a}), "
        f"{clip.byte_count}, {clip.mtime_ns}, {window_frame_count})"
    )
    expected_name = hashlib.sha256(hashed_text.encode()).hexdigest()[:20]
    return Path(segment["file"]).parent.name == expected_name


def _locate_frames(
    context: PreparationContext, segments: list[_V1Segment], clip: MigratableClipRow
) -> list[tuple[Path, slice]]:
    """Return the files and slices that hold the clip's frames, or [] unless all are stored."""
    directory = context.output_directory
    if context.stores_single_windows:
        window_index, offset = divmod(clip.start_index, context.window_frame_count)
        if offset != 0 or window_index >= len(segments):
            return []
        return [(directory / segments[window_index]["file"], slice(None))]
    clip_stop = clip.start_index + clip.frame_count
    locations = []
    segment_start = 0
    for segment in segments:
        start = max(clip.start_index - segment_start, 0)
        stop = min(clip_stop - segment_start, segment["frames"])
        if start < stop:
            locations.append((directory / segment["file"], slice(start, stop)))
        segment_start += segment["frames"]
    return locations if clip_stop <= segment_start else []


def _concatenate_frames(locations: list[tuple[Path, slice]], tensor_name: str) -> Tensor:
    return torch.cat([load_file(path)[tensor_name][frames] for path, frames in locations])
