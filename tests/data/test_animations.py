"""Animated WebP, PNG and AVIF files are read as videos."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from optica.data import read_video
from optica.data.io.probe import probe_media
from optica.data.io.window_reader import read_window
from tests.utils.video_fixtures import (
    decode_identity_latents,
    get_frame_numbers,
    make_numbered_frames,
    make_prepared_dataset,
    read_stored_latents,
)

SUFFIXES = [".webp", ".png", ".apng", ".avif"]


def save_animation(path, frames, duration, **options):
    first_image, *other_images = map(Image.fromarray, frames)
    first_image.save(path, save_all=True, append_images=other_images, duration=duration, **options)
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_prepare_stores_animation_as_video(suffix, tmp_path):
    videos = tmp_path / "videos"
    videos.mkdir()
    save_animation(videos / f"a{suffix}", make_numbered_frames(12), duration=62)
    (videos / "a.txt").write_text("gray levels")
    dataset = make_prepared_dataset(tmp_path)
    [clip] = dataset
    assert not clip.still
    assert get_frame_numbers(decode_identity_latents(read_stored_latents(dataset, clip))) == [
        index % 8 for index in range(12)
    ]


@pytest.mark.parametrize(
    "delay_ms, fps", [(62, 16), (63, 16), (41, 24), (33, 30), (20, 50), (0, 10)]
)
def test_rounded_delay_does_not_drift(delay_ms, fps, tmp_path):
    path = save_animation(tmp_path / "a.webp", make_numbered_frames(81), delay_ms)
    assert get_frame_numbers(read_video(path, fps)) == [index % 8 for index in range(81)]
    assert probe_media(path).seconds == 81 / fps


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_variable_delays_are_resampled(suffix, tmp_path):
    path = save_animation(tmp_path / f"a{suffix}", make_numbered_frames(3), [100, 300, 200])
    assert get_frame_numbers(read_video(path, 10)) == [0, 1, 1, 1, 2, 2]
    assert get_frame_numbers(
        read_window(path, fps=10, size=(8, 8), start_index=3, frame_count=2)
    ) == [1, 2]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_animation_is_upright_and_on_white(suffix, tmp_path):
    frames = np.zeros((2, 32, 48, 4), np.uint8)
    frames[0, :16, :16] = (200, 0, 0, 255)
    frames[1, :16, :16] = (0, 0, 200, 255)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # 90 degrees clockwise
    path = save_animation(tmp_path / f"a{suffix}", frames, 100, exif=exif)
    video = read_video(path, 10)
    assert video.shape == (2, 48, 32, 3)
    info = probe_media(path)
    assert (info.seconds, info.height, info.width) == (0.2, 48, 32)
    expected = torch.tensor([[[255, 255, 255], [200, 0, 0]], [[255, 255, 255], [0, 0, 200]]])
    assert (video[:, 4, [4, 28]] - expected).abs().max() <= 8


def test_apng_default_image_is_skipped(tmp_path):
    path = save_animation(tmp_path / "a.png", make_numbered_frames(3), 100, default_image=True)
    assert get_frame_numbers(read_video(path, 10)) == [1, 2]
    assert probe_media(path).seconds == 0.2


def test_multi_page_tiff_is_still_image(tmp_path):
    path = save_animation(tmp_path / "a.tif", make_numbered_frames(3), 100)
    assert probe_media(path).seconds is None


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_truncated_animation_is_rejected(suffix, tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(8, 32, 32, 3), dtype=np.uint8)
    path = save_animation(tmp_path / f"a{suffix}", frames, 100)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(ValueError, match="it is damaged"):
        probe_media(path)


@pytest.mark.parametrize(
    "limit, value, message",
    [
        ("MAX_FRAME_COUNT", 2, "it has 3 frames, and an animated image may have at most 2"),
        ("MAX_FRAME_PIXELS", 255, "it is 16x16, .* at most 255 pixels"),
    ],
)
def test_animation_over_limit_is_rejected(limit, value, message, tmp_path, monkeypatch):
    path = save_animation(tmp_path / "a.webp", make_numbered_frames(3), 100)
    monkeypatch.setattr(f"optica.data.io.animation_reader.{limit}", value)
    with pytest.raises(ValueError, match=message):
        probe_media(path)


def test_animation_with_long_delay_is_rejected(tmp_path):
    path = save_animation(tmp_path / "a.webp", make_numbered_frames(2), [1000, 60_000])
    with pytest.raises(ValueError, match="no frame from 1 to 61 s"):
        probe_media(path)
