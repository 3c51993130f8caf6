"""Alpha channels, color tags and declared durations."""

import av
import numpy as np
import pytest
import torch

from optica.data import read_video
from optica.data.io.probe import probe_media
from optica.data.io.window_reader import read_window
from tests.utils.common import FIXTURES_DIRECTORY
from tests.utils.video_fixtures import make_panning_frames, save_transparent_video

RESERVED_TAGS_PATH = FIXTURES_DIRECTORY / "reserved-color-tags.mp4"


def save_tagged_video(path, primaries, transfer, matrix):
    """Copy the AV1 fixture with other color tags. Unlike H.264's, its decoder preserves any tag."""
    options = (
        f"av1_metadata=color_primaries={primaries}:transfer_characteristics={transfer}"
        f":matrix_coefficients={matrix}"
    )
    with av.open(RESERVED_TAGS_PATH) as source, av.open(path, "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0], opaque=True)
        bitstream_filter = av.BitStreamFilterContext(options, source.streams.video[0], stream)
        for packet in source.demux():
            for filtered in bitstream_filter.filter(packet if packet.size else None):
                filtered.stream = stream
                output.mux(filtered)
    return path


def save_with_longer_audio(path, video_codec, audio_codec):
    """Write 2 s of video at 25 fps, and 4 s of audio."""
    with av.open(path, "w") as container:
        video = container.add_stream(video_codec, rate=25)
        video.codec_context.height = 64
        video.codec_context.width = 96
        video.codec_context.pix_fmt = "yuv420p"
        audio = container.add_stream(audio_codec, rate=48_000, layout="mono")
        audio.codec_context.bit_rate = 64_000
        for frame in make_panning_frames(0, 50, speed=4):
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(video.encode(None))
        samples = np.zeros((1, 4 * 48_000), np.int16)
        silence = av.AudioFrame.from_ndarray(samples, format="s16", layout="mono")
        silence.sample_rate = 48_000
        silence.pts = 0
        container.mux(audio.encode(silence))
        container.mux(audio.encode(None))
    return path


@pytest.mark.parametrize("name", ["a.webm", "a.mkv"])
@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_vpx_alpha_is_composited_on_white(codec, name, tmp_path):
    path = save_transparent_video(tmp_path / name, codec, frame_count=40)
    video = read_video(path)
    assert video[:, 16, 40].min() >= 254
    assert (video[:, 16, 8] - torch.tensor([200, 0, 0])).abs().max() <= 4
    assert torch.equal(read_window(path, 16, (32, 48), 30, 4), video[30:34])


def test_vpx_alpha_keeps_container_rotation(tmp_path):
    with (
        av.open(save_transparent_video(tmp_path / "a.webm")) as source,
        av.open(tmp_path / "rotated.webm", "w") as output,
    ):
        stream = output.add_stream_from_template(source.streams.video[0])
        stream.metadata["alpha_mode"] = "1"
        stream.set_display_rotation(90)
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                output.mux(packet)
    video = read_video(tmp_path / "rotated.webm")
    assert video[0, 4, 16].min() >= 254
    assert torch.equal(video, read_video(tmp_path / "a.webm").rot90(1, (1, 2)))


@pytest.mark.parametrize("pixel_format", ["rgba", "pal8"])
def test_transparent_color_does_not_bleed_into_scaled_frame(pixel_format, tmp_path):
    palette = np.zeros((256, 4), np.uint8)  # transparent black, except for opaque white at 1
    palette[1] = 255
    indices = np.tile(np.array([0, 1], np.uint8), (16, 8))
    content = (indices, palette) if pixel_format == "pal8" else palette[indices]
    with av.open(tmp_path / "a.mov", "w") as container:
        stream = container.add_stream("png", rate=16)
        stream.codec_context.height = stream.codec_context.width = 16
        stream.codec_context.pix_fmt = pixel_format
        for _ in range(2):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(content, format=pixel_format)))
        container.mux(stream.encode(None))
    assert read_video(tmp_path / "a.mov", size=(8, 8)).min() == 255


@pytest.mark.parametrize("tags", [(3, 2, 2), (2, 3, 2), (2, 2, 3), (0, 0, 2), (2, 9, 2), (99,) * 3])
def test_reserved_color_tags_are_read_as_unspecified(tags, tmp_path):
    expected = read_video(save_tagged_video(tmp_path / "untagged.mp4", 2, 2, 2))
    assert len(expected) == 40
    assert torch.equal(read_video(save_tagged_video(tmp_path / "a.mp4", *tags)), expected)
    assert torch.equal(read_video(RESERVED_TAGS_PATH), expected)


@pytest.mark.parametrize("read", [probe_media, read_video])
def test_unsupported_color_matrix_is_rejected_by_number(read, tmp_path):
    path = save_tagged_video(tmp_path / "a.mp4", primaries=1, transfer=1, matrix=8)
    with pytest.raises(ValueError, match="its color matrix is 8 "):
        read(path)


@pytest.mark.parametrize(
    "suffix, video_codec, audio_codec",
    [
        ("wmv", "wmv2", "wmav2"),
        ("avi", "mpeg4", "mp2"),
        ("flv", "libx264", "aac"),
        ("mp4", "libx264", "aac"),
        ("ts", "libx264", "aac"),
        ("webm", "libvpx", "libopus"),
    ],
)
def test_longer_audio_is_not_truncation(suffix, video_codec, audio_codec, tmp_path):
    path = save_with_longer_audio(tmp_path / f"a.{suffix}", video_codec, audio_codec)
    assert probe_media(path).seconds == 2
    assert len(read_video(path)) == 32


@pytest.mark.parametrize("retained_fraction", [0.3, 0.97])
def test_truncated_wmv_is_rejected(retained_fraction, tmp_path):
    path = save_with_longer_audio(tmp_path / "a.wmv", "wmv2", "wmav2")
    content = path.read_bytes()
    path.write_bytes(content[: int(retained_fraction * len(content))])
    with pytest.raises(ValueError, match=f"truncated: .* of its declared {len(content):,} bytes"):
        probe_media(path)
