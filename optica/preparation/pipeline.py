"""The passes of `optica prepare`: list, probe, score, select, encode, report, write the index.

Every pass stores its results incrementally, so the same command resumes an interrupted run.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from optica.config.recipe import CurationConfig, Recipe
from optica.data.captions.discovery import MediaScanner
from optica.data.manifest import DatasetManifest
from optica.distributed.context import (
    DistributedContext,
    get_cpu_count_per_rank,
    get_local_device,
    init_distributed,
)
from optica.encoders.text import HashTextEncoder
from optica.errors import (
    ConfigError,
    DataError,
    add_error_context,
    check_extra_installed,
    format_names,
)
from optica.preparation import encode, migration, probe, write_index
from optica.preparation.clip_status import ClipStatus
from optica.preparation.context import PreparationContext
from optica.preparation.curation.deduplication import ImageEmbedder
from optica.preparation.database import PreparationDatabase, translate_database_errors
from optica.preparation.dataset_directory import (
    check_same_encoding,
    check_same_videos,
    open_dataset_directory,
)
from optica.preparation.report import ReportPaths, write_report
from optica.preparation.schema import DatasetTotals
from optica.preparation.select import select_clips
from optica.preparation.shards import sync_shard_index
from optica.preparation.worker_pool import WorkerPool
from optica.recipes.encoders import RecipeEncoders
from optica.recipes.warm_start import check_init_compatibility
from optica.utils.progress import ProgressFactory, ignore_progress

_MAX_DEFAULT_WORKER_COUNT = 16

type MessageCallback = Callable[[str], None]


@dataclass(frozen=True)
class PreparationOptions:
    """The options of `optica prepare` that are not recipe fields.

    Attributes:
        captions: A caption table. Only the files that it lists are used.
        index_only: Store no latents or text embeddings, so that training encodes on the fly.
        dry_run: Stop after the cache size estimate and the report.
        prune: Delete the cached tensors and scores that the dataset does not use.
        workers: The number of decoder processes. 0 decodes on a thread of this process, and None
            starts one process for each CPU core of the rank, up to 16.
        device: The encoders' device. None selects the rank's GPU if there is one.
    """

    captions: Path | None = None
    index_only: bool = False
    dry_run: bool = False
    prune: bool = False
    workers: int | None = 0
    device: str | None = None

    @property
    def deletes_files(self) -> bool:
        """Whether the run prunes the cache."""
        return self.prune and not self.dry_run

    def get_report_paths(self, output_directory: Path) -> ReportPaths:
        """Return the report's files. A dry run does not overwrite the dataset's report."""
        stem = "dry-run" if self.dry_run else "report"
        return ReportPaths(output_directory / f"{stem}.csv", output_directory / f"{stem}.html")


def prepare_dataset(
    video_directory: Path,
    output_directory: Path,
    recipe: Recipe,
    options: PreparationOptions = PreparationOptions(),
    on_message: MessageCallback = lambda message: None,
    progress: ProgressFactory = ignore_progress,
) -> DatasetTotals:
    """Create or update a training dataset. Under torchrun, every rank must call this.

    Args:
        video_directory: The videos and images, with caption tables or .txt sidecar files.
        output_directory: A new or empty directory, or the dataset to update.
        recipe: Provides the size, the frame rate, the encoders and the curation thresholds.
        options: The other options of `optica prepare`.
        on_message: Called on rank 0 with each status line.
        progress: Creates the progress bar of each pass.

    Returns:
        The counts of kept and excluded files and clips, on every rank.

    Raises:
        InputError: No file is usable, or `output_directory` has other videos or encoders.
        DiskFullError: The cache would not fit.
    """
    _check_curation_config(recipe)
    worker_count = options.workers
    if worker_count is None:
        worker_count = min(get_cpu_count_per_rank(), _MAX_DEFAULT_WORKER_COUNT)
    with (
        translate_database_errors(output_directory),
        WorkerPool(worker_count) as worker_pool,
        init_distributed() as distributed,
        ExitStack() as stack,
    ):
        device = get_local_device(options.device)
        check_init_compatibility(recipe)
        if recipe.video.frames == 1:  # both modes agree on one frame, and image mode batches them
            recipe = replace(recipe, vae_mode="image")
        database, manifest = _open_dataset(
            video_directory, output_directory, options, distributed, stack, on_message
        )
        context = PreparationContext(
            recipe=recipe,
            video_directory=video_directory,
            output_directory=output_directory,
            caches_latents=not options.index_only,
            distributed=distributed,
            worker_pool=worker_pool,
            progress=progress,
            rank_zero_database=database,
        )
        return _run_passes(context, manifest, options, device, on_message)


def _run_passes(
    context: PreparationContext,
    manifest: DatasetManifest,
    options: PreparationOptions,
    device: torch.device,
    on_message: MessageCallback,
) -> DatasetTotals:
    recipe = context.recipe
    run_on_rank_zero = context.distributed.run_on_rank_zero
    encoders = None
    bucket_sizes = None
    if context.caches_latents:
        encoders = _load_encoders(context, manifest, device)
        manifest = manifest._replace(encoding=encoders.get_dataset_encoding(recipe))
        bucket_sizes = encoders.list_bucket_sizes(recipe)
    embedder = _load_embedder(context, device)

    probe.probe_files(context)
    if recipe.curate:
        probe.score_files(context, embedder)
    run_on_rank_zero(lambda: select_clips(context, bucket_sizes))
    if encoders is not None:
        run_on_rank_zero(
            lambda: _plan_cache(context, manifest, encoders, options.dry_run, on_message)
        )
        if not options.dry_run:
            encode.encode_clips(context, encoders)
            encode.encode_captions(context, encoders)
    report_paths = options.get_report_paths(context.output_directory)
    totals = write_report(context, report_paths)
    _check_any_file_kept(totals, report_paths.csv_path)
    if not options.dry_run:
        run_on_rank_zero(lambda: write_index.write_dataset_index(context, manifest, encoders))
    run_on_rank_zero(lambda: _handle_unused_cache(context, options.deletes_files, on_message))
    return totals


def _check_curation_config(recipe: Recipe) -> None:
    if recipe.curate:
        check_extra_installed("curation", "cv2", "faiss", "scenedetect")
    elif recipe.curation != CurationConfig():
        raise ConfigError(
            "the recipe sets `curation` fields, but curate is false: pass --curate too"
        )


def _open_dataset(
    video_directory: Path,
    output_directory: Path,
    options: PreparationOptions,
    distributed: DistributedContext,
    stack: ExitStack,
    on_message: MessageCallback,
) -> tuple[PreparationDatabase | None, DatasetManifest]:
    """Claim the output directory on rank 0 until `stack` closes, and list the input files.

    Returns:
        The database, which is None on the other ranks, and the stored manifest.
    """
    database = None

    def open_and_list_files() -> DatasetManifest:
        nonlocal database  # a connection cannot be broadcast with the result
        scanner = MediaScanner(video_directory, options.captions, output_directory)
        database, manifest = stack.enter_context(
            open_dataset_directory(output_directory, video_directory, options.deletes_files)
        )
        probe.list_files(database, scanner)
        if database.count_files() == 0:
            raise DataError(f"{video_directory} has no videos or images")
        check_same_videos(output_directory, video_directory, manifest)
        sync_shard_index(database)
        if scanner.caption_tables:
            table_names = [str(path) for path in scanner.caption_tables]
            on_message(f"Captions are from {format_names(table_names, 3)}")
        return manifest

    manifest = distributed.run_on_rank_zero(open_and_list_files)
    return database, manifest


def _load_encoders(
    context: PreparationContext, manifest: DatasetManifest, device: torch.device
) -> RecipeEncoders:
    """Load the recipe's encoders, and check them against those that produced the cache."""
    run_on_rank_zero = context.distributed.run_on_rank_zero
    encoders = RecipeEncoders.from_recipe(context.recipe, device)
    text_encoder = encoders.text_encoder
    if isinstance(text_encoder, HashTextEncoder):
        text_encoder.vocabulary = None  # training adds the captions' words to the model's
    encoding = encoders.get_dataset_encoding(context.recipe)
    run_on_rank_zero(lambda: check_same_encoding(context, manifest, encoding))
    run_on_rank_zero(lambda: migration.key_captions_by_variant(context.database, text_encoder))
    return encoders


def _load_embedder(context: PreparationContext, device: torch.device) -> ImageEmbedder | None:
    embedder_name = context.recipe.curation.embedder
    if not context.recipe.curate or not embedder_name:
        return None
    with add_error_context("curation.embedder"):
        embedder = ImageEmbedder(embedder_name, device)
    context.distributed.run_on_rank_zero(
        lambda: migration.extend_embedder_identity(context.database, embedder.identity)
    )
    return embedder


def _plan_cache(
    context: PreparationContext,
    manifest: DatasetManifest,
    encoders: RecipeEncoders,
    dry_run: bool,
    on_message: MessageCallback,
) -> None:
    """Report the cache's size. Unless `dry_run`, check that it fits, and migrate old latents."""
    estimate = encode.estimate_cache_size(context, encoders)
    on_message(str(estimate))
    if dry_run:
        return
    estimate.check_disk_space()
    # Record the encoding before any shard exists. A format 1 manifest lists the clips, so it must
    # stay until the new clip table is written.
    if manifest.format_version > 1:
        manifest.write(context.output_directory)
    if migration.has_v1_latents(context.output_directory):
        migration.migrate_v1_latents(context, list(encode.get_vaes_by_suffix(encoders)))
        remaining_count = encode.estimate_cache_size(context, encoders).clip_count
        migrated_count = estimate.clip_count - remaining_count
        on_message(f"{migrated_count:,} of those clips are copied from the format 1 latents")


def _check_any_file_kept(totals: DatasetTotals, csv_path: Path) -> None:
    if totals.kept_file_count > 0:
        return
    name, reason = next(iter(totals.excluded_files.items()))
    message = (
        f"none of the {totals.file_count} files can be used, and {csv_path} lists the reasons. "
        f"The first is {name}: {reason}"
    )
    if any(count.status == ClipStatus.NO_CAPTION for count in totals.status_counts):
        message += ". If a caption table was not detected, pass it as --captions"
    raise DataError(message)


def _handle_unused_cache(
    context: PreparationContext, prune: bool, on_message: MessageCallback
) -> None:
    description = write_index.describe_unused_cache(context)
    if prune:
        write_index.prune_cache(context)
    if description:
        prefix = "Removed as unused" if prune else "Unused, until --prune removes them"
        on_message(f"{prefix}: {description}")
