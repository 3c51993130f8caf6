"""Resumable generation of many videos into a directory, on one or several ranks.

Example:
    request = GenerationRequest(GenerationOptions(model="runs/mine/model", seconds=5))
    generate_batch(request, plan_videos(Path("prompts.txt")), Path("videos"), batch_size=8)
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import torch

from optica.config.generation import MAX_VIDEO_BATCH_SIZE
from optica.data.io.video_writer import open_video_writer
from optica.distributed.context import SINGLE_PROCESS, DistributedContext, get_local_device
from optica.errors import check_range
from optica.generation.outputs import slice_frames
from optica.generation.pipeline import OpticaPipeline
from optica.generation.prompt_file import PlannedVideo
from optica.generation.request import GenerationRequest
from optica.generation.video_directory import check_same_settings, write_manifest
from optica.utils.output_directory import VIDEOS_OUTPUT, claim_output_directory
from optica.utils.progress import ProgressFactory, ignore_progress


@dataclass(frozen=True, kw_only=True)
class BatchGenerationResult:
    """One rank's part of a batch."""

    written_count: int
    skipped_count: int  # videos that already existed
    elapsed_seconds: float  # excludes loading the model and waiting for other ranks
    device: torch.device


def generate_batch(
    request: GenerationRequest,
    videos: Sequence[PlannedVideo],
    output_directory: Path,
    *,
    batch_size: int = 1,
    extra_settings: Mapping[str, Any] | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
    show_progress: ProgressFactory = ignore_progress,
) -> BatchGenerationResult:
    """Generate those of `videos` that `output_directory` lacks, as MP4 files.

    This also writes settings.json and metadata.jsonl. The model is not loaded if nothing is
    missing.

    Args:
        request: The model, the video shape and the sampling settings. Its seed is not used.
        videos: Each video's file name, prompt and seed, as from `plan_videos`.
        output_directory: A new or empty directory, or that of an earlier call, to resume it.
        batch_size: The number of videos that one rank generates together.
        extra_settings: More JSON values that must be unchanged on a resume.
        distributed: The ranks, which take the videos round-robin. All must make the same call.
        show_progress: Opens a progress display that counts rank 0's videos.

    Raises:
        InputError: The directory has other content, is locked by another process, or has videos
            that were generated with other weights or settings.
    """
    check_range("batch_size", batch_size, 1, MAX_VIDEO_BATCH_SIZE)
    device = get_local_device(request.options.device)
    request.validate_file_format(".mp4")
    with distributed.enter_on_rank_zero(claim_output_directory(output_directory, VIDEOS_OUTPUT)):
        # `fast` depends on the GPU and on a download, and all videos must match settings.json.
        request.load_settings = distributed.run_on_rank_zero(lambda: request.load_settings)
        settings = distributed.run_on_rank_zero(request.describe_settings)
        settings.update(extra_settings or {})
        distributed.run_on_rank_zero(lambda: check_same_settings(output_directory, settings))
        assigned = videos[distributed.rank :: distributed.world_size]
        missing = [video for video in assigned if not (output_directory / video.file_name).exists()]
        # A model that fails to load must leave the manifest unchanged.
        pipeline = request.load_pipeline(device) if missing else None
        distributed.run_on_rank_zero(lambda: write_manifest(output_directory, settings, videos))

        start_time = time.monotonic()
        if pipeline is not None:
            is_visible = distributed.rank == 0
            with show_progress("Generating", len(missing), visible=is_visible) as advance:
                for batch in batched(missing, batch_size):
                    _write_videos(pipeline, request, batch, output_directory)
                    advance(by=len(batch))
        elapsed_seconds = time.monotonic() - start_time
        distributed.barrier()  # rank 0 holds the directory's lock until every rank has finished
    return BatchGenerationResult(
        written_count=len(missing),
        skipped_count=len(assigned) - len(missing),
        elapsed_seconds=elapsed_seconds,
        device=device,
    )


def _write_videos(
    pipeline: OpticaPipeline,
    request: GenerationRequest,
    videos: Sequence[PlannedVideo],
    output_directory: Path,
) -> None:
    """Generate `videos` together. Incomplete files are hidden in `output_directory` itself."""
    prompts = [video.text for video in videos]
    seeds = [video.seed for video in videos]
    chunks = pipeline.stream(prompts, seed=seeds, **request.pipeline_kwargs)
    with ExitStack() as stack:
        writers = []
        for video in videos:
            path = output_directory / video.file_name
            writer = open_video_writer(path, request.output_shape.fps, output_directory)
            writers.append(stack.enter_context(writer))
        for chunk in slice_frames(chunks, 0, request.output_shape.frames):
            for write_frames, frames in zip(writers, chunk, strict=True):
                write_frames(frames)
