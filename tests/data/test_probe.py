"""Probing reports the same duration, size and errors as decoding, and enforces the input limits."""

import av
import numpy as np
import pytest
import torch

from optica.data import read_video
from optica.data.io.probe import probe_media
from optica.data.io.timing import count_resampled_frames
from optica.data.io.window_reader import read_window
from optica.errors import DataError
from tests.data.edge_cases import EDGE_CASES_DIRECTORY, list_edge_case_params
from tests.utils.common import FIXTURES_DIRECTORY
from tests.utils.video_fixtures import make_panning_frames, save_video


@pytest.mark.parametrize("name", list_edge_case_params())
def test_probe_matches_decoding(name):
    path = EDGE_CASES_DIRECTORY / name
    try:
        video = read_video(path)
    except DataError as read_error:
        with pytest.raises(DataError) as probe_error:
            probe_media(path)
        assert f"{path}: {probe_error.value}" == str(read_error)
        return
    info = probe_media(path)
    size = (info.height, info.width)
    assert video.shape == (count_resampled_frames(info.seconds, fps=16), *size, 3)
    middle_index = len(video) // 2
    [frame] = read_window(path, fps=16, size=size, start_index=middle_index, frame_count=1)
    assert torch.equal(frame, video[middle_index])


@pytest.mark.parametrize("read", [probe_media, read_video])
def test_decreasing_timestamps_are_rejected(read, tmp_path):
    segment_path = save_video(tmp_path / "segment.ts", make_panning_frames(0, 64, (16, 24)))
    path = tmp_path / "concatenated.ts"
    path.write_bytes(2 * segment_path.read_bytes())
    with pytest.raises(DataError, match=r"timestamps decrease after [23]\.\d s"):
        read(path)


def test_non_utf8_metadata_is_ignored(tmp_path):
    path = tmp_path / "a.mp4"
    with av.open(EDGE_CASES_DIRECTORY / "bt709.mp4") as source, av.open(path, "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        output.metadata["title"] = "cafXX"
        stream.metadata["handler_name"] = "cafXX"
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                output.mux(packet)
    path.write_bytes(path.read_bytes().replace(b"cafXX", b"caf\xe9s"))
    assert probe_media(path).seconds == 2
    assert len(read_video(path)) == 32


@pytest.mark.parametrize(
    "shape, rate, message",
    [
        ((3, 16, 16), "1/100000", "83 hours, and the limit is 48"),
        ((3, 16, 16), "1/60", "no frame from 0 to 60 s"),
        ((1, 2, 16_400), 16, "a side may be at most 16,384"),
        ((1, 2, 66), 16, "at most 32 times the other"),
    ],
)
def test_probe_enforces_limit(shape, rate, message, tmp_path):
    path = save_video(tmp_path / "a.mkv", np.zeros((*shape, 3), np.uint8), codec="ffv1", rate=rate)
    with pytest.raises(DataError, match=message):
        probe_media(path)


def test_rotated_heic_is_read_upright():
    path = FIXTURES_DIRECTORY / "rotated.heic"
    info = probe_media(path)
    assert info.seconds is None
    assert (info.height, info.width) == (64, 96)
    [image] = read_window(path, fps=16, size=(64, 96), start_index=0, frame_count=1).float()
    assert image[:28, :28].min() > 240
    assert image[40:, 40:].mean((0, 1)).tolist() == pytest.approx([40, 180, 60], abs=4)
