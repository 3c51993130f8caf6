"""Video decoding: geometry, color, frame order, stream selection and invalid files."""

import shutil
import struct

import av
import numpy as np
import pytest
import torch

from optica.data import read_video, write_video
from optica.errors import ConfigError, DataError
from tests.data.edge_cases import EDGE_CASES_DIRECTORY, HDR_FILE_NAME, list_edge_case_params
from tests.utils.video_fixtures import make_panning_frames, save_video

ERROR_BY_NAME = {
    "audio_only.mp4": "no video stream",
    "cover_art_audio_only.mp4": "no video stream",
    "truncated.mkv": "truncated: it has 1.0 s of its declared 2.0 s",
    "truncated_no_index.mp4": "damaged, or not a video",
    "zero_bytes.mp4": "empty",
    "absent.mp4": "no such file",
}


def set_display_matrix(mp4_bytes, a, b, c, d):
    """Return a copy of an MP4 whose track maps the pixel at (x, y) to (a x + c y, b x + d y)."""
    content = bytearray(mp4_bytes)
    fixed_point_entries = (entry << 16 for entry in (a, b, 0, c, d))
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, *fixed_point_entries)
    return content


@pytest.mark.parametrize("name", list_edge_case_params(excluded=[*ERROR_BY_NAME, "too_short.mp4"]))
def test_read_video_matches_test_pattern(name):
    """tests/fixtures/README.md describes the pattern."""
    assert read_video(EDGE_CASES_DIRECTORY / name).shape[1:] in [(128, 192, 3), (720, 1080, 3)]
    video = read_video(EDGE_CASES_DIRECTORY / name, size=(128, 192)).float()
    assert abs(len(video) - 32) <= 1

    def get_patch_color(left):
        return video[0, 8:24, left + 8 : left + 24].mean((0, 1)).tolist()

    assert min(get_patch_color(0)) > 250
    assert get_patch_color(64) == pytest.approx([24] * 3, abs=4)
    assert get_patch_color(96) == pytest.approx([232] * 3, abs=4)
    if name == HDR_FILE_NAME:  # FFmpeg's gamut mapping reduces the saturation
        assert get_patch_color(160) == pytest.approx([72, 164, 72], abs=4)
    elif name not in ("gray.mkv", "animated.gif"):
        assert get_patch_color(160) == pytest.approx([40, 180, 60], abs=4)

    disc_mask = video[0, 40:108, :, 1] > 150
    assert abs(disc_mask.any(0).sum() - disc_mask.any(1).sum()) <= 2

    bar_lengths = (video[:, 116:124, :, 1] > 160).sum(2).float()  # (frames, pixel rows)
    expected_lengths = 6 * torch.arange(len(video))
    assert (bar_lengths[:, 0] - expected_lengths).abs().max() <= (12 if "vfr" in name else 6)
    assert bar_lengths.diff(dim=1).abs().median() == 0  # no interlacing artifacts


@pytest.mark.parametrize("name", ERROR_BY_NAME)
def test_read_video_error_names_file_and_cause(name):
    with pytest.raises(DataError, match=f"{name}: .*{ERROR_BY_NAME[name]}"):
        read_video(EDGE_CASES_DIRECTORY / name)


def test_truncated_faststart_mp4_is_rejected(tmp_path):
    path = tmp_path / "a.mp4"
    write_video(path, torch.randint(256, (64, 32, 32, 3), dtype=torch.uint8))
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(DataError, match=r"truncated|damaged"):
        read_video(path)


def test_read_video_rejects_result_larger_than_memory(tmp_path):
    path = save_video(tmp_path / "a.mkv", make_panning_frames(0, 10), codec="ffv1", rate="1/3600")
    with pytest.raises(ConfigError, match=r"fps=1000 and size=\(512, 512\) require 28,311\.6 GB"):
        read_video(path, fps=1000, size=(512, 512))


def test_center_crop_applies_to_displayed_orientation():
    rotated = read_video(EDGE_CASES_DIRECTORY / "rot90.mp4", size=(64, 64))
    upright = read_video(EDGE_CASES_DIRECTORY / "bt709.mp4", size=(64, 64))
    assert rotated.shape == (32, 64, 64, 3)
    assert (rotated.float() - upright).abs().mean() < 2
    # The dark patch is here if 16 columns are cropped from each side.
    assert (upright[0, 2:14, 18:30].float() - 24).abs().max() < 6


@pytest.mark.parametrize("x_sign, y_sign", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_display_matrix_is_applied(x_sign, y_sign, is_transposed, tmp_path):
    source_path = EDGE_CASES_DIRECTORY / "bt709.mp4"
    path = tmp_path / "a.mp4"
    matrix = (0, y_sign, x_sign, 0) if is_transposed else (x_sign, 0, 0, y_sign)
    path.write_bytes(set_display_matrix(source_path.read_bytes(), *matrix))
    expected = read_video(source_path)
    if is_transposed:
        expected = expected.transpose(1, 2)
    flipped_axes = [axis for axis, sign in ((1, y_sign), (2, x_sign)) if sign < 0]
    assert torch.equal(read_video(path), expected.flip(flipped_axes))


def test_avi_b_frames_are_in_display_order(tmp_path):
    gray_values = list(range(0, 240, 6))
    with av.open(tmp_path / "a.avi", "w") as container:
        stream = container.add_stream("libx264", rate=16, options={"bf": "3", "b_strategy": "0"})
        stream.codec_context.height = stream.codec_context.width = 32
        for gray_value in gray_values:
            pixels = np.full((32, 32, 3), gray_value, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    actual = read_video(tmp_path / "a.avi").float().mean((1, 2, 3))
    assert actual.tolist() == pytest.approx(gray_values, abs=3)


def test_file_name_is_not_parsed_as_protocol_or_pattern(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "concat:my café 猫 %d.MP4"
    shutil.copy(EDGE_CASES_DIRECTORY / "bt709.mp4", name)
    assert write_video(name, read_video(name)) == 32
    assert len(read_video(name)) == 32


def test_resolution_change_is_scaled_to_first_frame_size(tmp_path):
    frames = make_panning_frames(0, 16, (128, 192), speed=0)
    small_path = save_video(tmp_path / "small.h264", frames[:, ::2, ::2], rate=25)
    large_path = save_video(tmp_path / "large.h264", frames, rate=25)
    (tmp_path / "both.h264").write_bytes(small_path.read_bytes() + large_path.read_bytes())
    video = read_video(tmp_path / "both.h264", fps=25).float()
    assert video.shape == (32, 64, 96, 3)
    assert (video[-1] - video[0]).abs().mean() < 12


def test_largest_non_poster_stream_is_composited_on_white(tmp_path):
    codec_by_side = {8: "ffv1", 64: "mjpeg", 32: "ffv1"}
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream_by_side = {}
        for side, codec in codec_by_side.items():
            stream = container.add_stream(codec, rate=16)
            stream.codec_context.height = stream.codec_context.width = side
            stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "bgra"
            stream_by_side[side] = stream
        for side, stream in stream_by_side.items():
            pixels = np.full((side, side, 4), (200, 0, 0, 255), np.uint8)
            pixels[:16, :, 3] = 0
            for _ in range(2):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgba")))
    video = read_video(tmp_path / "a.mkv")
    assert video.shape[1] == 32
    assert video[0, 0, 0].tolist() == [255, 255, 255]
    assert video[0, 31, 0].tolist() == [200, 0, 0]
