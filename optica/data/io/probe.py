"""Probing of a video or an image for its digest, duration and display size."""

import hashlib
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from av import Packet
from av.video import VideoFrame

from optica.data.io.animation_reader import decode_animation, is_animation
from optica.data.io.ffmpeg_filters import FrameConverter
from optica.data.io.heartbeat import send_heartbeat
from optica.data.io.image_reader import read_image_size
from optica.data.io.suffixes import has_image_suffix
from optica.data.io.video_stream import VideoStreamReader, open_video, validate_duration
from optica.errors import DataError

MAX_ASPECT_RATIO = 32
MAX_FRAME_GAP_SECONDS = 10
DIGEST_LENGTH = 24
# Ends the digest of a file that Optica 0.5 decoded to other frames. Latents, scores and previews
# are stored by digest, so `prepare` computes them again for such a file and for no other.
REVISED_DIGEST_SUFFIX = "-2"
_DIGEST_BLOCK_BYTES = 2**20


class MediaInfo(NamedTuple):
    """The result of `probe_media`. The height and width are those that a player displays."""

    digest: str  # of the file's bytes, optionally followed by `REVISED_DIGEST_SUFFIX`
    seconds: float | None  # the duration, or None for a still image
    height: int
    width: int


def probe_media(path: Path, fps: int = 16) -> MediaInfo:
    """Validate and describe a media file. Of a video, read every packet but decode only one frame.

    Args:
        path: A video, an animation or a still image.
        fps: The frame rate at which the file will be read. It affects only the digest's suffix.

    Raises:
        DataError: If the file is damaged, truncated, or exceeds a limit on its size or timing.
    """
    seconds: float | None
    if is_animation(path):
        seconds = _measure_animation(path)
        height, width = read_image_size(path)
        is_revised = True
    elif has_image_suffix(path.name):
        seconds = None
        height, width = read_image_size(path)
        is_revised = False
    else:
        with open_video(path, thread_count=1) as reader:
            seconds, first_frame = _measure_video(reader)
            height, width = FrameConverter(first_frame, reader.stream).display_size
            is_revised = _is_decoding_revised(reader, first_frame, fps)
    if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        raise DataError(
            f"it is {height}x{width}, and one side may be at most {MAX_ASPECT_RATIO} times "
            "the other"
        )
    digest = _compute_digest(path)
    if is_revised:
        digest += REVISED_DIGEST_SUFFIX
    return MediaInfo(digest=digest, seconds=seconds, height=height, width=width)


def _compute_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_DIGEST_BLOCK_BYTES):
            digest.update(block)
            send_heartbeat()
    return digest.hexdigest()[:DIGEST_LENGTH]


def _measure_video(reader: VideoStreamReader) -> tuple[float, VideoFrame]:
    """Validate the packets' timestamps, and return the duration in seconds and the first frame."""
    first_frame = None
    previous_dts = None
    last_start_pts = 0
    end_pts = 0
    max_gap_ticks = int(MAX_FRAME_GAP_SECONDS / reader.time_base)
    for packet in reader.read_packets():
        if first_frame is None:
            first_frame = next(iter(reader.decode_packet(packet)), None)
        if not packet.size or packet.is_discard:
            continue
        packet_pts = _get_packet_timestamp(packet, default=end_pts)
        packet_end_pts = packet_pts + (packet.duration or reader.frame_ticks)
        if packet_end_pts > end_pts:
            last_start_pts = packet_pts
            end_pts = packet_end_pts
        if previous_dts is not None and packet.dts is not None:
            reader.check_monotonic_timestamps(previous_dts, packet.dts)
            if packet.dts - previous_dts > max_gap_ticks:
                raise _build_gap_error(
                    reader.get_elapsed_seconds(previous_dts), reader.get_elapsed_seconds(packet.dts)
                )
        previous_dts = packet.dts
    if first_frame is None:
        raise DataError("it has no frames")
    reader.check_not_truncated(end_pts)
    last_frame_start = reader.convert_ticks(last_start_pts - (first_frame.pts or 0))
    seconds = float(last_frame_start + reader.convert_ticks(end_pts - last_start_pts))
    validate_duration(seconds)
    return seconds, first_frame


def _get_packet_timestamp(packet: Packet, default: int) -> int:
    if packet.pts is not None:
        return packet.pts
    return default if packet.dts is None else packet.dts


def _measure_animation(path: Path) -> float:
    """Return the duration in seconds. Pillow reports a frame's delay only after decoding it."""
    end = Fraction(0)
    for timed_frame in decode_animation(path):
        end = timed_frame.end
        if end - timed_frame.start > MAX_FRAME_GAP_SECONDS:
            raise _build_gap_error(float(timed_frame.start), float(end))
    validate_duration(float(end))
    return float(end)


def _build_gap_error(start_seconds: float, end_seconds: float) -> DataError:
    return DataError(
        f"it has no frame from {start_seconds:.0f} to {end_seconds:.0f} s, so its clips would be "
        "frozen: split it there"
    )


def _is_decoding_revised(reader: VideoStreamReader, first_frame: VideoFrame, fps: int) -> bool:
    """Return whether Optica 0.5 decoded other frames at `fps`, apart from their number."""
    # It used `frame_ticks` instead of the frame duration in a stream without timestamps.
    has_other_duration = first_frame.duration not in (0, reader.frame_ticks)
    had_wrong_speed = first_frame.pts is None and has_other_duration
    # Where every second or fourth frame is halfway between two output frames, the rounding of its
    # timestamp decided whether it was selected, which made motion uneven.
    has_rounded_timestamps = reader.frame_period % reader.time_base != 0
    had_judder = has_rounded_timestamps and (reader.frame_period * fps).denominator in (2, 4)
    ignored_alpha = reader.has_alpha_bitstream or first_frame.format.has_palette
    return ignored_alpha or had_wrong_speed or had_judder
