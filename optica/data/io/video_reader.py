"""Video decoding to RGB frames at a fixed frame rate."""

from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path

import av
import numpy as np
import torch
from av.video import VideoFrame
from torch import Tensor

from optica.config.encoding import FrameSize
from optica.data.io.animation_reader import decode_animation, is_animation, read_animation_frames
from optica.data.io.ffmpeg_filters import FrameConverter, deinterlace_frames
from optica.data.io.image_reader import validate_size
from optica.data.io.timing import count_resampled_frames, resample_frames
from optica.data.io.video_stream import VideoStreamReader, open_video
from optica.errors import ConfigError, DataError, add_error_context
from optica.utils.device import get_total_memory_bytes
from optica.utils.filesystem import PathLike, to_local_path

_MAX_FPS = 1000
_SEEK_BACKOFF_FACTOR = 8


def read_video(path: PathLike, fps: float = 16, size: FrameSize | None = None) -> Tensor:
    """Decode a whole video into memory, as a player displays it.

    The frames are rotated upright, deinterlaced, converted to square pixels and to SDR, and
    composited on white if they have alpha.

    Args:
        path: A video file, or an animated GIF, WebP, PNG or AVIF.
        fps: The output frame rate, above 0 and at most 1000. Frames are dropped or repeated.
        size: The output's (height, width). Frames are scaled to cover it and center-cropped. The
            default is the display size of the first frame.

    Returns:
        A uint8 tensor of shape (frames, height, width, 3).

    Raises:
        ValueError: If `fps` or `size` is invalid, the result exceeds physical memory, or the file
            is missing, damaged or truncated. The message names the file and the cause.
    """
    if not 0 < fps <= _MAX_FPS:
        raise ConfigError(f"fps must be above 0 and at most {_MAX_FPS}, not {fps}")
    if size is not None:
        validate_size(size)
    with add_error_context(path):
        local_path = to_local_path(path)
        frames = iterate_video_frames(local_path, fps, size)
        first_frame = next(frames, None)
        if first_frame is None:
            raise DataError(f"it has no frames at fps={fps}")
        _validate_memory(local_path, fps, first_frame)
        # `np.stack` would hold every frame twice.
        video = np.fromiter(chain([first_frame], frames), dtype=(np.uint8, first_frame.shape))
        return torch.from_numpy(video)


def iterate_video_frames(
    path: Path, fps: float, size: FrameSize | None, start_index: int = 0, thread_count: int = 0
) -> Iterator[np.ndarray]:
    """Yield the uint8 (H, W, 3) frames of `read_video(path, fps, size)`, from `start_index`.

    A truncated file raises a `DataError` after its last frame. `thread_count` is the number of
    FFmpeg threads, or 0 for one per core.
    """
    if is_animation(path):
        yield from read_animation_frames(path, fps, size, start_index)
        return
    # In a file with no index, a seek may end after the target or between keyframes. Each retry
    # seeks further back, until it decodes from the start of the file.
    for attempt in count():
        with open_video(path, thread_count) as reader:
            following_frames = reader.decode_frames()
            first_frame = next(following_frames, None)
            if first_frame is None:
                raise DataError("it has no frames")
            converter = FrameConverter(first_frame, reader.stream, thread_count)
            frames = _seek_before(
                reader, first_frame, following_frames, seconds=start_index / fps, attempt=attempt
            )
            if frames is None:
                continue
            timed_frames = reader.assign_display_times(frames, origin_pts=first_frame.pts or 0)
            if first_frame.interlaced_frame:
                timed_frames = deinterlace_frames(timed_frames, first_frame)
            for frame in resample_frames(timed_frames, fps, start_index):
                yield converter.convert_frame(frame, size)
            return


def _seek_before(
    reader: VideoStreamReader,
    first_frame: VideoFrame,
    following_frames: Iterator[VideoFrame],
    seconds: float,
    attempt: int,
) -> Iterator[VideoFrame] | None:
    """Return the frames from at least the preroll before `seconds`, or None if the seek failed."""
    offset_ticks = int(seconds / reader.time_base)
    margin_ticks = reader.preroll_ticks * _SEEK_BACKOFF_FACTOR**attempt
    if offset_ticks <= margin_ticks or first_frame.pts is None:
        return chain([first_frame], following_frames)
    start_pts = first_frame.pts + offset_ticks
    return reader.seek_to_keyframe(
        target_pts=start_pts - margin_ticks, max_pts=start_pts - reader.preroll_ticks
    )


def _validate_memory(path: Path, fps: float, frame: np.ndarray) -> None:
    """Raise a `ConfigError` if the video, in frames like `frame`, exceeds physical memory."""
    if is_animation(path):
        seconds = float(max(timed_frame.end for timed_frame in decode_animation(path)))
    else:
        with open_video(path, thread_count=1) as reader:
            container_seconds = (reader.container.duration or 0) / av.time_base
            seconds = reader.get_declared_seconds() or container_seconds
    required_bytes = count_resampled_frames(seconds, fps) * frame.nbytes
    total_bytes = get_total_memory_bytes(torch.device("cpu"))
    if required_bytes > total_bytes:
        raise ConfigError(
            f"{seconds:,.0f} s at fps={fps} and size={frame.shape[:2]} require "
            f"{required_bytes / 1e9:,.1f} GB, but the machine has {total_bytes / 1e9:,.1f} GB of "
            "memory. Reduce fps or size"
        )
