"""Video encoding to a GIF, or to an H.264 MP4 with BT.709 color tags that browsers play."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from numbers import Rational
from pathlib import Path

import av
import numpy as np
import torch
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image
from torch import Tensor

from optica.config.encoding import FrameSize
from optica.errors import ConfigError
from optica.utils.filesystem import PathLike, resolve_output_file, write_atomically
from optica.utils.locks import lock_path

_BT709 = 1  # in FFmpeg's enums of matrices, primaries and transfers
# Without `cpu-independent`, the output of x264's AVX-512 code is not deterministic.
_X264_OPTIONS = {"crf": "16", "preset": "fast", "x264-params": "cpu-independent=1"}
# Disables delta frames, for which FFmpeg would compare indices into different palettes.
_GIF_OPTIONS = {"gifflags": "0"}
_MAX_H264_SIDE = 16_384  # x264's limit
_MAX_GIF_SIDE = 65_535  # GIF stores a side in 16 bits
_MAX_H264_FPS = 1000
_MAX_GIF_FPS = 100  # GIF stores a delay in hundredths of a second
# `av_image_check_size` pads each side, and requires 8 bytes per pixel to fit a signed 32-bit size.
_FFMPEG_PADDING = 128
_MAX_PADDED_PIXELS = 2**28 - 1


def write_video(path: PathLike, frames: Tensor | Iterable[Tensor], fps: int = 16) -> int:
    """Encode frames to a file atomically, so that a failure leaves an existing file unchanged.

    Args:
        path: The output file. It is a GIF if its suffix is ".gif", and otherwise an H.264 MP4.
        frames: A uint8 tensor of shape (frames, height, width, 3), or an iterable of such chunks,
            each of which is encoded when it arrives. An MP4 needs an even height and width.
        fps: The frame rate, at most 1000 for an MP4 and 100 for a GIF.

    Returns:
        The number of frames written.

    Raises:
        ValueError: If there are no frames, or the format cannot store their size or `fps`.
    """
    chunks = [frames] if isinstance(frames, Tensor) else frames
    with open_video_writer(path, fps) as write_chunk:
        return sum(write_chunk(chunk) for chunk in chunks)


@contextmanager
def open_video_writer(
    path: PathLike, fps: int, staging_directory: Path | None = None
) -> Iterator[Callable[[Tensor], int]]:
    """Yield a function that encodes a uint8 (F, H, W, 3) chunk and returns its frame count.

    Until the block exits, the output is a hidden file in `staging_directory`, which defaults to
    the directory of `path`. `write_video` describes `path` and `fps`.
    """
    suffix = Path(path).suffix
    validate_output_fps(suffix, fps)
    container_format = "gif" if _is_gif(suffix) else "mp4"
    container_options = {} if _is_gif(suffix) else {"movflags": "+faststart"}
    with (
        write_atomically(resolve_output_file(path), staging_directory) as temporary_path,
        # A command that acquires the directory removes the temporary files that are not locked.
        lock_path(temporary_path, exclusive=False),
        av.open(temporary_path, "w", container_format, options=container_options) as container,
    ):
        encoder = _ChunkEncoder(container, suffix, fps)
        yield encoder.encode_chunk
        encoder.flush()


def validate_output_size(suffix: str, height: int, width: int) -> None:
    """Raise a `ConfigError` if the encoder for `suffix` cannot encode `height` x `width` frames.

    `suffix` is as `Path.suffix` gives it: ".gif" in any case selects GIF, and any other MP4.
    """
    is_gif = _is_gif(suffix)
    format_name = "GIF" if is_gif else "MP4 (H.264)"
    max_side = _MAX_GIF_SIDE if is_gif else _MAX_H264_SIDE
    for name, side in (("height", height), ("width", width)):
        if not 1 <= side <= max_side:
            raise ConfigError(
                f"{name} must be from 1 to {max_side:,} for {format_name} output, not {side}"
            )
        if not is_gif and side % 2 != 0:
            raise ConfigError(f"{name} must be even for {format_name} output, not {side}")
    if (height + _FFMPEG_PADDING) * (width + _FFMPEG_PADDING) > _MAX_PADDED_PIXELS:
        raise ConfigError(
            f"height={height} and width={width} are too large for {format_name} output: "
            f"(height + {_FFMPEG_PADDING}) x (width + {_FFMPEG_PADDING}) must be at most "
            f"{_MAX_PADDED_PIXELS:,}"
        )


def validate_output_fps(suffix: str, fps: int) -> None:
    """Raise a `ConfigError` if the encoder for `suffix` cannot encode at `fps`."""
    max_fps = _MAX_GIF_FPS if _is_gif(suffix) else _MAX_H264_FPS
    if not (isinstance(fps, Rational) and 0 < fps <= max_fps):
        raise ConfigError(
            f"fps must be an integer or a Fraction above 0 and at most {max_fps} for {suffix} "
            f"output, not {fps!r}"
        )


class _ChunkEncoder:
    """Encoder of one video stream, whose frame size is set by the first chunk."""

    def __init__(self, container: OutputContainer, suffix: str, fps: int) -> None:
        self._container = container
        self._suffix = suffix
        self._frame_count = 0
        if _is_gif(suffix):
            self._stream = _add_gif_stream(container, fps)
            self._convert_frame = _convert_to_palette
        else:
            self._stream = _add_h264_stream(container, fps)
            self._convert_frame = _convert_to_yuv

    def encode_chunk(self, chunk: Tensor) -> int:
        _validate_chunk(chunk)
        size: FrameSize = (chunk.shape[1], chunk.shape[2])
        codec = self._stream.codec_context
        if self._frame_count == 0:
            validate_output_size(self._suffix, *size)
            codec.height, codec.width = size
        elif size != (codec.height, codec.width):
            raise ConfigError(f"the frame size changed from {codec.height, codec.width} to {size}")
        for pixels in chunk.cpu().numpy():
            frame = self._convert_frame(pixels)
            frame.pts = self._frame_count
            self._frame_count += 1
            self._container.mux(self._stream.encode(frame))
        return len(chunk)

    def flush(self) -> None:
        if self._frame_count == 0:
            raise ConfigError("there are no frames to write")
        self._container.mux(self._stream.encode(None))


def _is_gif(suffix: str) -> bool:
    return suffix.lower() == ".gif"


def _add_gif_stream(container: OutputContainer, fps: int) -> av.VideoStream:
    stream = container.add_stream("gif", fps, _GIF_OPTIONS, pix_fmt="pal8")
    assert isinstance(stream, av.VideoStream)
    return stream


def _add_h264_stream(container: OutputContainer, fps: int) -> av.VideoStream:
    stream = container.add_stream("libx264", fps, _X264_OPTIONS)
    assert isinstance(stream, av.VideoStream)
    codec = stream.codec_context
    codec.pix_fmt = "yuv420p"
    codec.color_range = ColorRange.MPEG
    codec.colorspace = _BT709
    codec.color_primaries = _BT709
    codec.color_trc = _BT709
    return stream


def _convert_to_yuv(pixels: np.ndarray) -> av.VideoFrame:
    return av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(
        format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
    )


def _convert_to_palette(pixels: np.ndarray) -> av.VideoFrame:
    """Quantize to an adaptive palette of 256 colors. FFmpeg would dither to a fixed one."""
    image = Image.fromarray(pixels).quantize()
    colors = np.array(image.getpalette()).reshape(-1, 3)
    argb_palette = np.full((256, 4), 255, np.uint8)
    argb_palette[: len(colors), 1:] = colors
    return av.VideoFrame.from_ndarray((np.array(image), argb_palette), format="pal8")


def _validate_chunk(chunk: Tensor) -> None:
    if not isinstance(chunk, Tensor):
        raise ConfigError(f"frames must be uint8 tensors, not {type(chunk).__name__}")
    if chunk.dtype != torch.uint8 or chunk.ndim != 4 or chunk.shape[3] != 3:
        raise ConfigError(
            f"frames must be uint8 (F, H, W, 3), not {chunk.dtype} {tuple(chunk.shape)}"
        )
