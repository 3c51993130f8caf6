"""Encoding of the kept clips and captions that are not in the cache yet."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from optica.data.io.window_reader import read_window
from optica.encoders import VAE
from optica.encoders.vae import MAX_PIXELS_PER_PASS, IdentityVAE
from optica.errors import DiskFullError
from optica.preparation.context import PreparationContext
from optica.preparation.database import PreparationDatabase
from optica.preparation.probe import MAX_FRAMES_PER_TASK
from optica.preparation.rank_io import RankResultWriter
from optica.preparation.schema import LATENTS_SUFFIX, TEACHER_SUFFIX, TEXT_SUFFIX
from optica.preparation.shards import ShardWriter, sync_shard_index
from optica.preparation.thumbnails import encode_thumbnail
from optica.recipes.encoders import RecipeEncoders

_MAX_BYTES_PER_TASK = 2**28  # of decoded frames, unless a single clip is larger
_CHARACTERS_PER_TOKEN = 4


class DecodeTask(NamedTuple):
    """Nearby clips of one video, which are decoded in one sequential read."""

    name: str
    digest: str
    height: int
    width: int
    start_index: int
    stop_index: int
    clips: list[tuple[str, int, int]]  # each clip's key, start index and frame count

    @property
    def failure_keys(self) -> list[str]:
        """The keys of all its clips."""
        return [key for key, _, _ in self.clips]


class CaptionTask(NamedTuple):
    """A caption to encode."""

    key: str
    text: str

    @property
    def failure_keys(self) -> list[str]:
        """The caption's key."""
        return [self.key]


class CacheEstimate(NamedTuple):
    """The work that remains to be encoded, and the disk space for it."""

    clip_count: int
    caption_count: int
    required_bytes: int
    free_bytes: int

    def __str__(self) -> str:
        from rich.filesize import decimal

        return (
            f"To encode: {self.clip_count:,} clips and {self.caption_count:,} captions, which take "
            f"about {decimal(self.required_bytes)} of the {decimal(self.free_bytes)} that are free"
        )

    def check_disk_space(self) -> None:
        """Raise a `DiskFullError` if the cache does not fit."""
        from rich.filesize import decimal

        if self.required_bytes > self.free_bytes:
            raise DiskFullError(
                f"the cache does not fit: it requires {decimal(self.required_bytes)}, and "
                f"{decimal(self.free_bytes)} are free. Choose another --output, or pass "
                "--index-only to encode during training"
            )


def estimate_cache_size(context: PreparationContext, encoders: RecipeEncoders) -> CacheEstimate:
    """Return the size of the uncached tensors. Runs on rank 0.

    The latents' size is exact. The token counts are estimated from the captions' lengths.
    """
    database = context.database
    total_clip_count = 0
    required_bytes = 0
    for pixel_count, frame_count, clip_count in database.count_uncached_clips_by_shape():
        total_clip_count += clip_count
        for vae in get_vaes_by_suffix(encoders).values():
            values_per_frame = vae.channels * pixel_count // vae.compression.spatial_factor**2
            values_per_clip = vae.compression.count_latent_frames(frame_count) * values_per_frame
            required_bytes += clip_count * values_per_clip * torch.float16.itemsize
    caption_count, token_count = database.count_uncached_captions(
        _CHARACTERS_PER_TOKEN, context.recipe.wording.max_tokens
    )
    bytes_per_token = encoders.text_encoder.encode("", negative=True)[0].nbytes
    return CacheEstimate(
        clip_count=total_clip_count,
        caption_count=caption_count,
        required_bytes=required_bytes + token_count * bytes_per_token,
        free_bytes=shutil.disk_usage(context.output_directory).free,
    )


def encode_clips(context: PreparationContext, encoders: RecipeEncoders) -> None:
    """Cache the latents of every uncached clip, or exclude the clip. This is a collective."""
    run_on_rank_zero = context.distributed.run_on_rank_zero
    _run_encoding_pass(context, encoders, max_frame_count=MAX_FRAMES_PER_TASK)
    # A corrupt frame fails its entire task. Retry with one clip a task, to keep the intact clips.
    run_on_rank_zero(lambda: _reset_failed_clips(context.database))
    _run_encoding_pass(context, encoders, max_frame_count=0)
    run_on_rank_zero(lambda: context.database.exclude_failed_clips())


def encode_captions(context: PreparationContext, encoders: RecipeEncoders) -> None:
    """Cache the text embedding of every uncached caption. This is a collective.

    Captions have separate shards, so that changing them rewrites no latents.
    """
    with ShardWriter(context.output_directory) as shard_writer:
        results: Iterator[tuple[CaptionTask, None, RankResultWriter]] = context.map_distributed(
            "Captions",
            CaptionTask,
            lambda: context.database.iterate_uncached_captions(),
            worker_function=None,
        )
        for task, _, _ in results:
            embedding = encoders.text_encoder.encode(task.text).cpu().contiguous()
            shard_writer.add_tensors({task.key + TEXT_SUFFIX: embedding})
    context.distributed.run_on_rank_zero(lambda: sync_shard_index(context.database))


def encode_latents(vae: VAE, frames: Tensor) -> Tensor:
    """Encode a clip in the cache's layout, in which a training window is one byte range.

    Args:
        vae: The encoder.
        frames: uint8 (F, H, W, 3).

    Returns:
        fp16 (latent frames, channels, latent height, latent width), on the VAE's device.
    """
    frame_count, height, width, _ = frames.shape
    if vae.compression.temporal_factor > 1:
        frames_per_pass = frame_count
    else:
        frames_per_pass = max(1, MAX_PIXELS_PER_PASS // (height * width))
    latents = [
        vae.encode(batch).transpose(0, 1).half().contiguous()
        for batch in frames.split(frames_per_pass)
    ]
    return torch.cat(latents)


def get_vaes_by_suffix(encoders: RecipeEncoders) -> dict[str, VAE]:
    """Return each VAE by the suffix of the tensors that it produces."""
    vaes = {LATENTS_SUFFIX: encoders.vae}
    if encoders.teacher_vae is not None:
        vaes[TEACHER_SUFFIX] = encoders.teacher_vae
    return vaes


def _run_encoding_pass(
    context: PreparationContext, encoders: RecipeEncoders, max_frame_count: int
) -> None:
    with ShardWriter(context.output_directory) as shard_writer, _limit_torch_threads(encoders.vae):
        results = context.map_distributed(
            "Encoding",
            DecodeTask,
            lambda: _list_decode_tasks(context.database, max_frame_count),
            _decode_frames,
        )
        for task, frames, result_writer in results:
            _encode_task_clips(context, encoders, task, frames, shard_writer, result_writer)


def _reset_failed_clips(database: PreparationDatabase) -> None:
    database.delete_clip_failures()
    sync_shard_index(database)


def _encode_task_clips(
    context: PreparationContext,
    encoders: RecipeEncoders,
    task: DecodeTask,
    frames: Tensor,
    shard_writer: ShardWriter,
    result_writer: RankResultWriter,
) -> None:
    vaes = get_vaes_by_suffix(encoders)
    for key, start_index, frame_count in task.clips:
        offset = start_index - task.start_index
        clip = frames[offset : offset + frame_count]
        if not context.recipe.curate:  # the scoring pass stores thumbnails otherwise
            middle_index = frame_count // 2
            jpeg = encode_thumbnail(clip[middle_index].numpy())
            result_writer.add_thumbnail(
                task.digest, (start_index + middle_index) / context.fps, jpeg
            )
        latents = {key + suffix: encode_latents(vae, clip) for suffix, vae in vaes.items()}
        if all(map(_is_finite, latents.values())):
            shard_writer.add_tensors({name: tensor.cpu() for name, tensor in latents.items()})
        else:
            result_writer.add_failure(key, "the VAE's latents are not finite")


def _is_finite(tensor: Tensor) -> bool:
    """Check only the extremes, which propagate NaN, to avoid a mask of the tensor's size."""
    minimum, maximum = tensor.aminmax()
    return bool(minimum.isfinite()) and bool(maximum.isfinite())


@contextmanager
def _limit_torch_threads(vae: VAE) -> Iterator[None]:
    """Use one thread if `vae` has no network: idle threads would spin on the decoders' cores."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1 if isinstance(vae, IdentityVAE) else thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def _list_decode_tasks(database: PreparationDatabase, max_frame_count: int) -> Iterator[DecodeTask]:
    """Group each video's uncached clips into tasks of one clip, or of up to `max_frame_count`."""
    clips_by_video = groupby(
        database.iterate_uncached_clips(), attrgetter("name", "digest", "height", "width")
    )
    for (name, digest, height, width), video_clips in clips_by_video:
        frame_limit = min(max_frame_count, _MAX_BYTES_PER_TASK // (3 * height * width))
        task_clips: list[tuple[str, int, int]] = []
        task_start = 0
        task_stop = 0
        for clip in video_clips:
            clip_stop = clip.start_index + clip.frame_count
            exceeds_limit = clip_stop - task_start > frame_limit
            follows_long_gap = clip.start_index - task_stop > clip.frame_count
            if task_clips and (exceeds_limit or follows_long_gap):
                yield DecodeTask(name, digest, height, width, task_start, task_stop, task_clips)
                task_clips = []
            if not task_clips:
                task_start = clip.start_index
            task_clips.append((clip.key, clip.start_index, clip.frame_count))
            task_stop = clip_stop
        yield DecodeTask(name, digest, height, width, task_start, task_stop, task_clips)


def _decode_frames(video_directory: Path, fps: int, task: DecodeTask) -> Tensor:
    return read_window(
        video_directory / task.name,
        fps,
        (task.height, task.width),
        start_index=task.start_index,
        frame_count=task.stop_index - task.start_index,
    )
