"""Demuxing, decoding, seeking and timestamp validation of a file's video stream."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video import VideoFrame, VideoStream
from av.video.codeccontext import VideoCodecContext

from optica.data.io.asf import validate_asf_size
from optica.data.io.ffmpeg_filters import normalize_color_tags
from optica.data.io.heartbeat import send_heartbeat
from optica.data.io.image_reader import MAX_SIDE_LENGTH
from optica.data.io.timing import TimedFrame, snap_to_period
from optica.errors import DataError

MAX_DURATION_HOURS = 48

_MAX_REORDER_DEPTH = 16  # frames between coding order and display order, in H.264
_TRUNCATION_TOLERANCE_SECONDS = 0.5  # how much of its declared duration a complete file may lack
_MAX_TIMESTAMP_DECREASE_SECONDS = 1
# Frames decoded before a window, for the deinterlacer and an open GOP's B-frames.
_PREROLL_FRAME_COUNT = 4
# An MPEG program stream omits some timestamps, so the first few after a seek may be wrong.
_PROGRAM_STREAM_PREROLL_FRAME_COUNT = 32
_GIF_TICKS_PER_SECOND = 100
# WebM stores alpha as a second bitstream in packet side data, which the native decoders ignore.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_IMAGE_CODECS = ("bmp", "mjpeg", "png", "webp")


@contextmanager
def open_video(path: Path, thread_count: int) -> Iterator["VideoStreamReader"]:
    """Open the main video stream of `path`, and convert FFmpeg errors in the block to `DataError`.

    `thread_count` is the number of decoder threads, or 0 for one per core.
    """
    if not path.is_file():
        raise DataError("there is no such file")
    if path.stat().st_size == 0:
        raise DataError("the file is empty")
    try:
        # FFmpeg would parse the "a:" of a relative path "a:b.mp4" as a protocol.
        with av.open(path.absolute(), options={"protocol_whitelist": "file"}) as container:
            if container.format.name == "asf":
                validate_asf_size(path)
            yield VideoStreamReader(container, thread_count)
    except av.FFmpegError as error:
        raise DataError(f"it is damaged, or not a video ({error.strerror})") from error


def validate_duration(seconds: float) -> None:
    """Raise a `DataError` if `seconds` exceeds `MAX_DURATION_HOURS`."""
    if not seconds <= 3600 * MAX_DURATION_HOURS:
        raise DataError(
            f"its duration is {seconds / 3600:,.0f} hours, and the limit is {MAX_DURATION_HOURS}: "
            "split it"
        )


class VideoStreamReader:
    """Reader of a container's main video stream. Timestamps (PTS and DTS) are in ticks.

    Attributes:
        time_base: The duration of one tick, in seconds.
        frame_period: The nominal duration of one frame, in seconds.
        frame_ticks: `frame_period`, rounded to ticks.
        preroll_ticks: How long before a window decoding must start.
    """

    def __init__(self, container: InputContainer, thread_count: int) -> None:
        stream = _select_video_stream(container)
        codec = stream.codec_context
        if max(codec.height, codec.width) > MAX_SIDE_LENGTH:
            raise DataError(
                f"it is {codec.height}x{codec.width}, and a side may be at most {MAX_SIDE_LENGTH:,}"
            )
        self.container = container
        self.stream = stream
        self._alpha_decoder = _create_alpha_decoder(stream)
        decoder = self._alpha_decoder or codec
        decoder.thread_type = "AUTO"
        decoder.thread_count = thread_count
        assert stream.time_base is not None
        self.time_base = Fraction(stream.time_base.numerator, stream.time_base.denominator)
        self.frame_period = 1 / _get_frame_rate(stream)
        self.frame_ticks = max(1, round(self.frame_period / self.time_base))
        if container.format.name == "mpeg":
            self.preroll_ticks = self.frame_ticks * _PROGRAM_STREAM_PREROLL_FRAME_COUNT
        else:
            self.preroll_ticks = self.frame_ticks * _PREROLL_FRAME_COUNT
        validate_duration(self.get_declared_seconds())

    @property
    def has_alpha_bitstream(self) -> bool:
        """Whether the stream is VP8 or VP9 with a separate alpha bitstream."""
        return self._alpha_decoder is not None

    def read_packets(self) -> Iterator[av.Packet]:
        """Yield the stream's packets, and then an empty one that flushes the decoder."""
        for packet in self.container.demux(self.stream):
            send_heartbeat()
            yield packet

    def decode_packet(self, packet: av.Packet) -> list[VideoFrame]:
        """Return the frames that `packet` completes, with normalized color tags."""
        frames = (self._alpha_decoder or self.stream).decode(packet)
        for frame in frames:
            normalize_color_tags(frame)
        return frames

    def decode_frames(self) -> Iterator[VideoFrame]:
        """Yield the frames from the demuxer's current position, in display order."""
        return chain.from_iterable(map(self.decode_packet, self.read_packets()))

    def seek_to_keyframe(self, target_pts: int, max_pts: int) -> Iterator[VideoFrame] | None:
        """Seek near `target_pts`, and return the frames from the next keyframe.

        Return None if the seek fails, or if that keyframe's timestamp is greater than `max_pts`.
        """
        with suppress(av.FFmpegError):
            self.container.seek(target_pts, stream=self.stream)
            if self._alpha_decoder:
                self._alpha_decoder.flush_buffers()
            frames = self.decode_frames()
            for frame in frames:
                if frame.pts is None or frame.pts > max_pts:
                    break
                if frame.key_frame:
                    return chain([frame], frames)
        return None

    def assign_display_times(
        self, frames: Iterable[VideoFrame], origin_pts: int
    ) -> Iterator[TimedFrame[VideoFrame]]:
        """Yield `frames` with increasing display intervals, measured from `origin_pts`.

        A decoder returns frames in display order, but those of an AVI have the timestamps of coding
        order, and those of a raw bitstream have none. Truncation raises after the last frame.
        """
        previous_pts = origin_pts
        end_pts = origin_pts
        for frame, pts in self._sort_timestamps(frames, origin_pts):
            self.check_monotonic_timestamps(previous_pts, pts)
            duration_ticks = frame.duration or self.frame_ticks
            previous_pts = pts
            end_pts = pts + duration_ticks
            start = self.convert_ticks(pts - origin_pts)
            yield TimedFrame(frame, start, start + self.convert_ticks(duration_ticks))
        self.check_not_truncated(end_pts)

    def convert_ticks(self, ticks: int) -> Fraction:
        """Return `ticks` in seconds, without the container's rounding of the frame period.

        Matroska stores 1/16 s as 63 ms. Unless it is restored, 81 frames last over 81/16 s.
        """
        return snap_to_period(ticks * self.time_base, self.frame_period, tolerance=self.time_base)

    def get_elapsed_seconds(self, timestamp: int) -> float:
        """Return the time from the start of the stream to `timestamp`."""
        return float((timestamp - (self.stream.start_time or 0)) * self.time_base)

    def get_declared_seconds(self) -> float:
        """Return the video stream's duration from the metadata, or 0 if it is unknown.

        The container's duration is used only if it has no other stream, since audio may be longer.
        """
        format_name = self.container.format.name
        if format_name == "asf":  # every stream declares the duration of the longest
            return 0
        if "matroska" not in format_name:
            return float((self.stream.duration or 0) * self.time_base)
        start_seconds = float((self.stream.start_time or 0) * self.time_base)
        with suppress(KeyError, ValueError):
            hours, minutes, seconds = map(float, self.stream.metadata["DURATION"].split(":"))
            return 3600 * hours + 60 * minutes + seconds - start_seconds
        if len(self.container.streams) > 1:
            return 0
        return (self.container.duration or 0) / av.time_base - start_seconds

    def check_monotonic_timestamps(self, previous: int, current: int) -> None:
        """Raise a `DataError` if the timestamp `current` is over a second before `previous`."""
        if current >= previous:
            return
        if (previous - current) * self.time_base > _MAX_TIMESTAMP_DECREASE_SECONDS:
            raise DataError(
                f"its timestamps decrease after {self.get_elapsed_seconds(previous):.1f} s, as in "
                "concatenated files: remux it with `ffmpeg -i IN -c copy OUT.mp4`"
            )

    def check_not_truncated(self, end_pts: int) -> None:
        """Raise a `DataError` if the last frame, which ends at `end_pts`, ends too early."""
        actual_seconds = self.get_elapsed_seconds(end_pts)
        declared_seconds = self.get_declared_seconds()
        tolerance_seconds = min(_TRUNCATION_TOLERANCE_SECONDS, declared_seconds / 2)
        if actual_seconds <= declared_seconds - tolerance_seconds:
            raise DataError(
                f"it is truncated: it has {actual_seconds:.1f} s of its declared "
                f"{declared_seconds:.1f} s"
            )

    def _sort_timestamps(
        self, frames: Iterable[VideoFrame], origin_pts: int
    ) -> Iterator[tuple[VideoFrame, int]]:
        """Pair each frame with the smallest unassigned PTS in a window of the following frames."""
        pending_frames: deque[VideoFrame] = deque()
        pts_heap: list[int] = []
        extrapolated_pts = origin_pts
        for frame in frames:
            pts = extrapolated_pts if frame.pts is None else frame.pts
            extrapolated_pts = pts + (frame.duration or self.frame_ticks)
            pending_frames.append(frame)
            heapq.heappush(pts_heap, pts)
            if len(pending_frames) > _MAX_REORDER_DEPTH:
                yield pending_frames.popleft(), heapq.heappop(pts_heap)
        while pending_frames:
            yield pending_frames.popleft(), heapq.heappop(pts_heap)


def _select_video_stream(container: InputContainer) -> VideoStream:
    """Return the main video stream of a container that may also have a poster or a preview."""
    streams = [
        stream
        for stream in container.streams.video
        if not stream.disposition & Disposition.attached_pic
    ]
    if not streams:
        raise DataError("it has no video stream")
    decodable_streams = [stream for stream in streams if stream.codec_context]
    if not decodable_streams:
        raise DataError("FFmpeg has no decoder for its video")
    return max(decodable_streams, key=_get_stream_priority)


def _get_stream_priority(stream: VideoStream) -> tuple[bool, bool, int]:
    codec = stream.codec_context
    is_still_image = stream.frames == 1 or codec.name in _IMAGE_CODECS
    is_default = bool(stream.disposition & Disposition.default)
    return not is_still_image, is_default, codec.height * codec.width


def _get_frame_rate(stream: VideoStream) -> Fraction:
    guessed_rate = stream.guessed_rate or Fraction(25)
    rate = Fraction(guessed_rate.numerator, guessed_rate.denominator)
    # A GIF stores no rate. Unless its delays are equal, FFmpeg's estimate from them is inexact,
    # such as 287/12 or 24000/1001 for 24 fps.
    is_estimate = stream.codec_context.name == "gif" and _GIF_TICKS_PER_SECOND % rate != 0
    if is_estimate and abs(rate - round(rate)) < rate / 100:
        return Fraction(round(rate))
    return rate


def _create_alpha_decoder(stream: VideoStream) -> VideoCodecContext | None:
    """Return a decoder for the color and alpha bitstreams of `stream`, if it has both."""
    codec = stream.codec_context
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") != "1" or codec.name not in _ALPHA_DECODERS:
        return None
    decoder = av.CodecContext.create(_ALPHA_DECODERS[codec.name], "r")
    assert isinstance(decoder, VideoCodecContext)
    for name in ("colorspace", "color_primaries", "color_range", "color_trc"):
        setattr(decoder, name, getattr(codec, name))
    return decoder
