"""Video encoding: color tags, atomicity, determinism and the limits of each format."""

import ctypes
import sys

import av
import pytest
import torch

from optica.data import read_video, write_video
from optica.data.io.video_writer import validate_output_size
from optica.errors import ConfigError
from tests.utils.video_fixtures import make_panning_frames

M_PERTURB = -6  # the `mallopt` parameter that fills allocated and freed memory. 0 disables it


def make_black_frames(frame_count, height, width):
    return torch.zeros(frame_count, height, width, 3, dtype=torch.uint8)


def test_mp4_is_tagged_h264_and_preserves_colors(tmp_path):
    frames = torch.tensor([40, 180, 60], dtype=torch.uint8).expand(80, 32, 48, 3)
    path = tmp_path / "out.mp4"
    assert write_video(path, frames.split(7)) == 80
    with av.open(path) as container:
        stream = container.streams.video[0]
        codec = stream.codec_context
        assert codec.name == "h264"
        assert codec.pix_fmt == "yuv420p"
        assert stream.frames == 80
        assert stream.average_rate == 16
        assert {codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range} == {1}
    content = path.read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")  # so it plays while it downloads
    assert (read_video(path).float() - frames).abs().max() <= 2


def test_failed_write_preserves_existing_file(tmp_path):
    path = tmp_path / "out.mp4"
    path.write_text("existing")
    chunks = [make_black_frames(2, height, 32) for height in (32, 16)]
    with pytest.raises(ConfigError, match=r"size changed from \(32, 32\) to \(16, 32\)"):
        write_video(path, chunks)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "existing"


@pytest.mark.skipif(sys.platform != "linux", reason="mallopt is glibc's")
def test_output_is_independent_of_uninitialized_memory(tmp_path):
    frames = torch.from_numpy(make_panning_frames(0, 12, (64, 64)))
    outputs = set()
    for fill_byte in (1, 77, 200, 0):
        ctypes.CDLL(None).mallopt(M_PERTURB, fill_byte)
        write_video(tmp_path / "a.mp4", frames)
        outputs.add((tmp_path / "a.mp4").read_bytes())
    assert len(outputs) == 1


@pytest.mark.parametrize(
    "name, height, width, message",
    [
        ("a.mp4", 8, 32_768, "width must be from 1 to 16,384 for MP4 .*, not 32768"),
        ("a.mp4", 16_386, 8, "height must be from 1 to 16,384 for MP4 .*, not 16386"),
        ("a.mp4", 8, 9, "width must be even for MP4 .*, not 9"),
        ("a.GIF", 1, 65_536, "width must be from 1 to 65,535 for GIF output, not 65536"),
        ("a.gif", 0, 8, "height must be from 1 to 65,535 for GIF output, not 0"),
    ],
)
def test_write_video_rejects_unencodable_size(name, height, width, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        write_video(tmp_path / name, make_black_frames(1, height, width))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "name, height, width", [("a.mp4", 2, 16_384), ("a.mp4", 16_384, 2), ("a.gif", 1, 65_535)]
)
def test_write_video_accepts_maximum_side(name, height, width, tmp_path):
    assert write_video(tmp_path / name, make_black_frames(1, height, width)) == 1


def test_output_area_limit_matches_ffmpeg():
    def open_encoder(side):
        encoder = av.CodecContext.create("gif", "w")
        encoder.height = encoder.width = side
        encoder.pix_fmt = "pal8"
        encoder.time_base = 1
        encoder.open()

    open_encoder(16_255)
    validate_output_size(".gif", 16_255, 16_255)
    with pytest.raises(av.FFmpegError):
        open_encoder(16_256)
    for suffix in (".gif", ".mp4"):
        with pytest.raises(ConfigError, match="height=16256 and width=16256 are too large"):
            validate_output_size(suffix, 16_256, 16_256)


@pytest.mark.parametrize("name, fps", [("a.gif", 120), ("a.mp4", 0), ("a.mp4", 29.97)])
def test_write_video_rejects_unencodable_fps(name, fps, tmp_path):
    with pytest.raises(ConfigError, match=f"fps must be .* at most 1000? for .*, not {fps}"):
        write_video(tmp_path / name, make_black_frames(20, 8, 8), fps)
