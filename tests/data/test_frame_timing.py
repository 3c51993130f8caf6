"""The frames that are read do not depend on the container's time base."""

import hashlib
import math
import random
from fractions import Fraction

import pytest
import torch

from optica.data import read_video, write_video
from optica.data.io.probe import probe_media
from optica.data.io.timing import count_resampled_frames
from optica.data.io.window_reader import read_window
from tests.utils.video_fixtures import get_frame_numbers, make_numbered_frames, save_video

CODECS = {
    "webm": "libvpx",
    "mkv": "libx264",
    "flv": "flv",
    "wmv": "wmv2",
    "mp4": "libx264",
    "avi": "mpeg4",
    "ts": "libx264",
    "h264": "libx264",
}
SOURCE_RATES = [8, 12, 15, 16, Fraction(24000, 1001), 24, 25, Fraction(30000, 1001), 30, 32, 60]


def compute_expected_numbers(source_count, source_rate, fps):
    """Output frame i shows the last source frame that starts before time (i + 1/2) / fps."""
    ratio = Fraction(source_rate) / fps
    indices = range(math.ceil(source_count / ratio))
    selected = (math.ceil((index + Fraction(1, 2)) * ratio) - 1 for index in indices)
    return [min(index, source_count - 1) % 8 for index in selected]


def test_webm_has_no_extra_frame(tmp_path):
    path = save_video(tmp_path / "a.webm", make_numbered_frames(81), codec="libvpx-vp9")
    assert get_frame_numbers(read_video(path)) == [index % 8 for index in range(81)]
    assert probe_media(path).seconds == 81 / 16


@pytest.mark.parametrize("suffix", CODECS)
def test_frame_selection_is_independent_of_container(suffix, tmp_path):
    rng = random.Random(suffix)
    for rate in SOURCE_RATES:
        source_count = rng.randint(17, 90)
        frames = make_numbered_frames(source_count)
        path = save_video(tmp_path / f"a.{suffix}", frames, codec=CODECS[suffix], rate=rate)
        seconds = probe_media(path).seconds
        for fps in (16, round(rate), round(rate / 2)):
            case = f"{source_count} frames at {rate} fps, read at {fps} fps"
            expected = compute_expected_numbers(source_count, rate, fps)
            assert get_frame_numbers(read_video(path, fps)) == expected, case
            assert count_resampled_frames(seconds, fps) == len(expected), case


@pytest.mark.parametrize("fps", [8, 12, 15, 16, 24, 25, 30])
def test_gif_round_trip_preserves_frames(fps, tmp_path):
    path = tmp_path / "a.gif"
    for source_count in (17, 30, 31, 81):
        frames = torch.tensor(make_numbered_frames(source_count))
        write_video(path, frames, fps)
        assert torch.equal(read_video(path, fps), frames)
        assert count_resampled_frames(probe_media(path).seconds, fps) == source_count


def test_read_window_repeats_last_frame_once_at_any_fps(tmp_path):
    path = save_video(tmp_path / "a.mp4", make_numbered_frames(5), rate=2)
    assert get_frame_numbers(read_window(path, 2, (16, 16), 3, 3)) == [3, 4, 4]
    assert get_frame_numbers(read_window(path, 2, (16, 16), 5, 1)) == [4]
    for start_index, frame_count in ((3, 4), (6, 1)):
        with pytest.raises(ValueError, match=r"its frames end before 3\.5 s"):
            read_window(path, 2, (16, 16), start_index, frame_count)


@pytest.mark.parametrize(
    "name, rate, is_revised",
    [
        ("a.mkv", 32, True),
        ("a.h264", 12, True),
        ("a.mkv", 30, False),
        ("a.mp4", 32, False),
        ("a.h264", 25, False),
    ],
)
def test_digest_changes_only_if_frame_selection_changed(name, rate, is_revised, tmp_path):
    path = save_video(tmp_path / name, make_numbered_frames(20), rate=rate)
    file_digest = hashlib.sha256(path.read_bytes()).hexdigest()[:24]
    assert probe_media(path).digest == file_digest + ("-2" if is_revised else "")
