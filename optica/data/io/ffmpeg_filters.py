"""FFmpeg filter graphs for deinterlacing, scaling, rotation and color conversion."""

import functools
import os
import struct
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

import av
import av.filter
import numpy as np
from av.sidedata.sidedata import Type as SideData
from av.video import VideoFrame, VideoStream
from PIL import Image

from optica.config.encoding import FrameSize
from optica.data.io.image_reader import composite_on_white
from optica.data.io.timing import TimedFrame
from optica.errors import DataError

_UNSPECIFIED = 2  # in each of FFmpeg's color enums
_HDR_TRANSFERS = (16, 18)  # PQ and HLG
# The ITU-T H.273 code points that swscale accepts. SDR frames keep their primaries and transfer.
_SUPPORTED_PRIMARIES = (1, 2, *range(4, 13), 22)
_SUPPORTED_TRANSFERS = (1, 2, *range(4, 9), *range(11, 19))
_SUPPORTED_MATRICES = (0, 1, 2, 4, 5, 6, 7, 9)
# Defined matrices that swscale lacks, such as YCgCo and ICtCp. Another one would give wrong colors.
_UNSUPPORTED_MATRICES = (8, *range(10, 18))
_SCALE_FLAGS = "flags=bicubic+accurate_rnd+full_chroma_int"

FilterSpec = tuple[str, str]  # an FFmpeg filter's name and options


def normalize_color_tags(frame: VideoFrame) -> None:
    """Replace the reserved and unknown color tags of `frame` with "unspecified", in place."""
    if frame.colorspace in _UNSUPPORTED_MATRICES:
        raise DataError(
            f"its color matrix is {frame.colorspace} in ITU-T H.273, which FFmpeg cannot convert "
            "to RGB: re-encode it with the BT.601, BT.709 or non-constant luminance BT.2020 matrix"
        )
    if frame.colorspace not in _SUPPORTED_MATRICES:
        frame.colorspace = _UNSPECIFIED
    if frame.color_primaries not in _SUPPORTED_PRIMARIES:
        frame.color_primaries = _UNSPECIFIED
    if frame.color_trc not in _SUPPORTED_TRANSFERS:
        frame.color_trc = _UNSPECIFIED


def deinterlace_frames(
    frames: Iterable[TimedFrame[VideoFrame]], first_frame: VideoFrame
) -> Iterator[TimedFrame[VideoFrame]]:
    """Yield one progressive frame for each of `frames`, whose format is that of `first_frame`."""
    deinterlacer = ("bwdif", "mode=send_frame:deint=interlaced")
    graph = _build_graph(_build_source_filter(first_frame), deinterlacer)
    pending_frames: deque[TimedFrame[VideoFrame]] = deque()
    for timed_frame in chain(frames, [None]):
        if timed_frame is None:
            graph.vpush(None)  # flushes the graph
        else:
            pending_frames.append(timed_frame)
            graph.vpush(timed_frame.frame)
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                progressive_frame = graph.vpull()
                yield pending_frames.popleft()._replace(frame=progressive_frame)


class FrameConverter:
    """Converter of a stream's decoded frames to upright SDR RGB arrays with square pixels.

    Args:
        first_frame: The frame that fixes the orientation and `display_size` of all frames.
        stream: The stream that the frames were decoded from.
        thread_count: The threads of each filter graph, or 0 for one per core.
    """

    def __init__(self, first_frame: VideoFrame, stream: VideoStream, thread_count: int = 0) -> None:
        self._orientation_filters = _build_orientation_filters(first_frame, stream)
        self._thread_count = thread_count
        self._is_transposed = any(name == "transpose" for name, _ in self._orientation_filters)
        # The GIF decoder has already composited its frames on white.
        self._may_have_alpha = stream.codec_context.name != "gif"
        self._pixel_aspect_ratio = stream.sample_aspect_ratio or 1
        self.display_size = self._orient_size(self._get_square_pixel_size(first_frame))

    def convert_frame(self, frame: VideoFrame, size: FrameSize | None) -> np.ndarray:
        """Return `frame` as uint8 (H, W, 3), scaled to cover `size` and center-cropped.

        If `size` is None, it is `display_size`.
        """
        # A palette has an alpha value for each entry.
        if self._may_have_alpha and (
            frame.format.has_palette or frame.format.components[-1].is_alpha
        ):
            frame = self._composite_on_white(frame)
        height, width = self._get_square_pixel_size(frame)
        crop_height, crop_width = self._orient_size(size or self.display_size)
        scale = max(crop_height / height, crop_width / width)
        # Scaling to planes and then packing them is about 3 times faster than scaling to RGB.
        return self._apply_filters(
            frame,
            _build_scale_filter(frame, round(height * scale), round(width * scale)),
            ("format", "gbrp"),
            ("crop", f"{crop_width}:{crop_height}"),
            *self._orientation_filters,
            ("format", "rgb24"),
        )

    def _composite_on_white(self, frame: VideoFrame) -> VideoFrame:
        """Remove alpha. Scaling first would blend the color of transparent pixels into edges."""
        scale_filter = _build_scale_filter(frame, frame.height, frame.width)
        rgba = self._apply_filters(frame, scale_filter, ("format", "gbrap"), ("format", "rgba"))
        rgb = np.array(composite_on_white(Image.fromarray(rgba)))
        return VideoFrame.from_ndarray(rgb, format="rgb24")

    def _apply_filters(self, frame: VideoFrame, *filters: FilterSpec) -> np.ndarray:
        graph = _get_cached_graph(
            threading.get_ident(),
            _build_source_filter(frame),
            *filters,
            thread_count=self._thread_count,
        )
        graph.vpush(frame)
        return graph.vpull().to_ndarray()

    def _get_square_pixel_size(self, frame: VideoFrame) -> FrameSize:
        return frame.height, max(1, round(frame.width * self._pixel_aspect_ratio))

    def _orient_size(self, size: FrameSize) -> FrameSize:
        """Convert a size from the stored orientation to the displayed one, or back."""
        height, width = size
        return (width, height) if self._is_transposed else size


def _build_scale_filter(frame: VideoFrame, height: int, width: int) -> FilterSpec:
    options = f"{width}:{height}:{_SCALE_FLAGS}"
    if frame.colorspace == _UNSPECIFIED and (frame.height > 576 or frame.width >= 1280):
        options += ":in_color_matrix=bt709"  # as players assume of untagged HD
    if frame.color_trc in _HDR_TRANSFERS:
        options += ":out_primaries=bt709:out_transfer=bt709"
    return "scale", options


def _build_orientation_filters(frame: VideoFrame, stream: VideoStream) -> list[FilterSpec]:
    """Return the filters that apply the display matrix, which may rotate and mirror.

    The matrix maps the pixel at (x, y) to (a x + c y, b x + d y).
    """
    # Only the stream's default decoder copies the container's matrix to its frames.
    container_matrix = stream.codec_context.coded_side_data.get("display_matrix")
    matrix = frame.side_data.get(SideData.DISPLAYMATRIX, container_matrix)
    if matrix is None:
        return []
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    is_transposed = abs(b) > abs(a)
    x_scale = c if is_transposed else a
    y_scale = b if is_transposed else d
    filters = []
    if is_transposed:
        filters.append(("transpose", "cclock_flip"))
    if x_scale < 0:
        filters.append(("hflip", ""))
    if y_scale < 0:
        filters.append(("vflip", ""))
    return filters


def _build_source_filter(frame: VideoFrame) -> FilterSpec:
    return (
        "buffer",
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}"
        f":time_base=1:colorspace={frame.colorspace}:range={frame.color_range}",
    )


def _build_graph(*filters: FilterSpec, thread_count: int = 1) -> av.filter.Graph:
    graph = av.filter.Graph()
    graph.threads = thread_count
    nodes = [graph.add(name, options) for name, options in filters]
    graph.link_nodes(*nodes, graph.add("buffersink")).configure()
    return graph


@functools.lru_cache(maxsize=16)
def _get_cached_graph(_thread_id: int, *filters: FilterSpec, thread_count: int) -> av.filter.Graph:
    """Return a graph for the exclusive use of one thread.

    Configuring an HDR graph takes seconds. Reuse is safe because no frame stays in these filters.
    """
    return _build_graph(*filters, thread_count=thread_count)


# A forked child would inherit the graphs without their worker threads.
os.register_at_fork(before=_get_cached_graph.cache_clear)
