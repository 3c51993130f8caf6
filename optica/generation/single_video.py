"""Generation of one video into a file. If it is interrupted, the frames so far are saved."""

import itertools
import logging
import shutil
import stat
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from optica.data.io.image_reader import read_image
from optica.data.io.video_reader import iterate_video_frames
from optica.data.io.video_writer import open_video_writer
from optica.distributed.context import get_local_device
from optica.errors import add_error_context
from optica.generation.output_path import validate_output_path
from optica.generation.outputs import slice_frames
from optica.generation.request import GenerationRequest
from optica.utils.filesystem import create_temporary_directory, reserve_path, write_atomically
from optica.utils.progress import ProgressFactory, ignore_progress
from optica.utils.signals import handle_stop_signals

PartialVideoCallback = Callable[[Path, int], None]  # takes the saved file and its frame count

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class VideoGenerationResult:
    """A complete video file."""

    path: Path
    elapsed_seconds: float  # excludes loading the model
    device: torch.device


def generate_video(
    request: GenerationRequest,
    prompt: str,
    output_path: Path | None = None,
    *,
    image_path: Path | None = None,
    video_path: Path | None = None,
    steer: Mapping[int, str] | None = None,
    group: ProcessGroup | None = None,
    show_progress: ProgressFactory = ignore_progress,
    on_partial_video: PartialVideoCallback | None = None,
) -> VideoGenerationResult | None:
    """Load the model, generate one video, and encode its frames as they are decoded.

    After an error, SIGINT, SIGTERM or SIGHUP, the frames so far are saved and the error is raised.
    A signal raises KeyboardInterrupt. A partial video never replaces a file: "-part" is appended
    to its name instead.

    Args:
        request: The model, the video shape, the sampling settings and the seed.
        prompt: The text prompt.
        output_path: An .mp4 or a .gif. The default is the first unused video-N.mp4 in the current
            directory.
        image_path: An image to use as the first frame.
        video_path: A video to continue.
        steer: New prompts by frame index, as in `OpticaPipeline.stream`.
        group: Two ranks that share classifier-free guidance. Only rank 0 writes the file.
        show_progress: Opens a progress display that counts denoising steps.
        on_partial_video: Called when a partial video has been saved.

    Returns:
        The file, or None on rank 1 of `group`.
    """
    validate_output_path(output_path, image_path, video_path)
    request.validate_file_format(".mp4" if output_path is None else output_path.suffix)
    stream_kwargs = {
        **request.pipeline_kwargs,
        **_read_conditioning(request, image_path, video_path),
        "seed": request.options.seed,
        "steer": steer or None,
        "group": group,
    }
    is_writer = group is None or group.rank() == 0
    if group is not None and request.sampling.guidance == 1:
        if not is_writer:
            return None
        log.warning("guidance scale 1 skips the negative prompt, so the second rank has no work")

    device = get_local_device(request.options.device)
    # With no prompt changes, the text encoder runs only at the start.
    pipeline = request.load_pipeline(device, offload_text_encoder=not steer)
    if not is_writer:
        for _ in pipeline.stream([prompt], output_type="latent", **stream_kwargs):
            pass
        return None

    start_time = time.monotonic()
    # A handler that raised could interrupt the video encoder, so it only records the signal.
    received_signals: list[int] = []

    def raise_if_signaled() -> None:
        if received_signals:
            raise KeyboardInterrupt

    def on_step() -> None:
        raise_if_signaled()
        advance()

    # `stream` validates its arguments here, so that an error is not preceded by a progress bar.
    chunks = pipeline.stream([prompt], on_step=on_step, **stream_kwargs)

    def iterate_frames() -> Iterator[Tensor]:
        for chunk in slice_frames(chunks, 0, request.output_shape.frames):
            yield chunk[0]
            raise_if_signaled()
        raise_if_signaled()

    with (
        handle_stop_signals(received_signals.append),
        show_progress("Generating", request.step_count) as advance,
    ):
        path = _write_video_or_partial(
            iterate_frames(), output_path, request.output_shape.fps, on_partial_video
        )
    elapsed_seconds = time.monotonic() - start_time
    return VideoGenerationResult(path=path, elapsed_seconds=elapsed_seconds, device=device)


def _read_conditioning(
    request: GenerationRequest, image_path: Path | None, video_path: Path | None
) -> dict[str, Any]:
    """Return the pipeline's `image` and `video` arguments. Only a video's end is held in memory."""
    shape = request.output_shape
    kwargs: dict[str, Any] = {}
    if image_path is not None:
        with add_error_context(image_path):
            kwargs["image"] = read_image(image_path, shape.size)
    if video_path is not None:
        with add_error_context(video_path):
            frames = iterate_video_frames(video_path, shape.fps, shape.size)
            last_frames = deque(frames, maxlen=request.max_prefix_frame_count)
        kwargs["video"] = np.stack(last_frames)
    return kwargs


def _write_video_or_partial(
    chunks: Iterator[Tensor],
    output_path: Path | None,
    fps: int,
    on_partial_video: PartialVideoCallback | None,
) -> Path:
    """Write (F, H, W, 3) chunks, and return the path. If `chunks` raises, save the earlier ones."""
    suffix = ".mp4" if output_path is None else output_path.suffix
    parent_directory = Path.cwd() if output_path is None else output_path.resolve().parent
    frame_count = 0
    interruption: BaseException | None = None
    with create_temporary_directory(parent_directory) as scratch_directory:
        scratch_directory.chmod(stat.S_IRWXU)  # the file that the video replaces may be private
        scratch_path = scratch_directory / f"video{suffix}"
        with open_video_writer(scratch_path, fps) as write_frames:
            try:
                for chunk in chunks:
                    frame_count += write_frames(chunk)
            except BaseException as error:
                if frame_count == 0:
                    raise
                interruption = error
        path = _select_final_path(output_path, is_partial=interruption is not None)
        with write_atomically(path.resolve()) as temporary_path:
            shutil.move(scratch_path, temporary_path)
    if interruption is not None:
        if on_partial_video is not None:
            on_partial_video(path, frame_count)
        raise interruption
    return path


def _select_final_path(output_path: Path | None, is_partial: bool) -> Path:
    """Return `output_path` for a complete video. Otherwise reserve a path that is not in use."""
    if output_path is None:
        return reserve_path(Path(f"video-{index}.mp4") for index in itertools.count(1))
    if not is_partial:
        return output_path
    stems = (output_path.stem + "-part" * repeat_count for repeat_count in itertools.count())
    return reserve_path(output_path.with_stem(stem) for stem in stems)
