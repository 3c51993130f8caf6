"""Seeking to a window gives the same frames as decoding from the start, and decodes fewer."""

import random

import pytest
import torch

from optica.data import read_video
from optica.data.io import video_reader
from optica.data.io.probe import probe_media
from optica.data.io.timing import count_resampled_frames, resample_frames
from optica.data.io.window_reader import read_window
from tests.utils.video_fixtures import make_panning_frames, save_video

SIZE = (16, 24)
ENCODER_OPTIONS_BY_NAME = {
    "b-frames.mp4": {"g": 24, "bf": 3},
    "open-gop.mp4": {"x264-params": "open-gop=1:keyint=24"},
    "indexed.mkv": {"g": 24},
    "no-index.ts": {"g": 48},
    "coding-order.avi": {"g": 24, "bf": 3},
    "open-gop.avi": {"codec": "mpeg4", "g": 12, "bf": 2},
    "program.mpg": {"codec": "mpeg2video", "g": 15, "bf": 2},
    "no-timestamps.h264": {"g": 24},
    "no-keyframes.gif": {"codec": "gif"},
}


@pytest.mark.parametrize("name", ENCODER_OPTIONS_BY_NAME)
def test_read_window_matches_slice_of_read_video(name, tmp_path):
    frames = make_panning_frames(0, 301, speed=4)
    path = save_video(tmp_path / name, frames, rate="30000/1001", **ENCODER_OPTIONS_BY_NAME[name])
    video = read_video(path, fps=16, size=SIZE)
    assert len(video) == 161
    assert count_resampled_frames(probe_media(path).seconds, fps=16) == 161
    for start_index in (0, 1, 157, *random.Random(0).sample(range(157), 8), 129, 138):
        window = read_window(path, fps=16, size=SIZE, start_index=start_index, frame_count=4)
        assert torch.equal(window, video[start_index : start_index + 4]), start_index


def test_read_window_seeks_past_earlier_frames(tmp_path, monkeypatch):
    path = save_video(tmp_path / "a.mp4", make_panning_frames(0, 600, SIZE), g=30)
    decoded_frames = []

    def record_frames(frames):
        for frame in frames:
            decoded_frames.append(frame)
            yield frame

    def record_and_resample(frames, fps, start_index):
        return resample_frames(record_frames(frames), fps, start_index)

    monkeypatch.setattr(video_reader, "resample_frames", record_and_resample)
    read_window(path, fps=16, size=SIZE, start_index=500, frame_count=8)
    assert 8 <= len(decoded_frames) < 50
