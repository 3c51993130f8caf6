"""Writing of the clip table and manifest that training reads, and pruning of the unused cache."""

import shutil
import sqlite3
from contextlib import closing

from optica.data.clip_table import (
    CLIP_TABLE_FILE,
    CLIP_TABLE_SCHEMA,
    store_fingerprint,
    store_summary,
)
from optica.data.manifest import DatasetManifest
from optica.preparation.context import PreparationContext
from optica.preparation.migration import V1_LATENT_DIRECTORY, has_v1_latents
from optica.preparation.schema import format_database_uri
from optica.preparation.shards import delete_unused_tensors
from optica.recipes.encoders import RecipeEncoders
from optica.utils.filesystem import write_atomically

_INSERT_CLIP = """
INSERT INTO clips (id, video, bytes, start, frames, still, aspect, shard, key, captions)
VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
"""


def write_dataset_index(
    context: PreparationContext, manifest: DatasetManifest, encoders: RecipeEncoders | None
) -> None:
    """Atomically replace the clip table and then index.json. Runs on rank 0.

    The previous dataset stays valid until then. `encoders` is None if there is no cache.
    """
    _write_clip_table(context, encoders)
    video_directory = str(context.video_directory.resolve())
    DatasetManifest(video_directory, manifest.encoding).write(context.output_directory)


def _write_clip_table(context: PreparationContext, encoders: RecipeEncoders | None) -> None:
    temporal_factor = 1
    bucket_sizes = None
    if encoders is not None:
        temporal_factor = encoders.vae.compression.temporal_factor
        bucket_sizes = encoders.list_bucket_sizes(context.recipe)
    database = context.database
    database.index_clips_by_bucket()
    rows = database.iterate_clip_table_rows(temporal_factor, context.caches_latents)
    with (
        write_atomically(context.output_directory / CLIP_TABLE_FILE) as temporary_path,
        closing(sqlite3.connect(format_database_uri(temporary_path), uri=True)) as connection,
    ):
        connection.executescript(f"PRAGMA journal_mode = OFF; {CLIP_TABLE_SCHEMA}")
        connection.executemany(_INSERT_CLIP, ((index, *row) for index, row in enumerate(rows)))
        store_summary(connection, context.fps, bucket_sizes)
        store_fingerprint(connection, database.iterate_clip_table_digests())
        connection.commit()


def describe_unused_cache(context: PreparationContext) -> str:
    """Return a description of what `prune_cache` would delete, or an empty string."""
    descriptions = []
    clip_count, caption_count = context.database.count_unused_tensors()
    if clip_count or caption_count:
        descriptions.append(f"{clip_count:,} clips and {caption_count:,} captions")
    if has_v1_latents(context.output_directory):
        descriptions.append(f"the format 1 latents in {V1_LATENT_DIRECTORY}/")
    return ", and ".join(descriptions)


def prune_cache(context: PreparationContext) -> None:
    """Delete the unused tensors, and the scores of files that no longer exist. Runs on rank 0.

    Nothing is deleted without --prune: a forgotten flag, a missing caption or an unmounted disk
    must not cost any latents, and a training run may be reading them.
    """
    context.database.delete_results_of_missing_files()
    delete_unused_tensors(context.database)
    shutil.rmtree(context.output_directory / V1_LATENT_DIRECTORY, ignore_errors=True)
