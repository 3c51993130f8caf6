from typing import NamedTuple

import pytest

from optica.encoders.text import HashTextEncoder
from optica.encoders.vae import IdentityVAE
from tests.utils.video_fixtures import make_panning_frames, save_video


class EncoderCalls(NamedTuple):
    clip_count: int
    captions: list[str]  # sorted


@pytest.fixture
def video_directory(tmp_path):
    """tmp_path/videos, with six different videos a.mp4 to f.mp4 of one clip each."""
    for seed, name in enumerate("abcdef"):
        save_video(tmp_path / "videos" / f"{name}.mp4", make_panning_frames(seed, 12))
    return tmp_path / "videos"


@pytest.fixture
def pop_encoder_calls(monkeypatch):
    """A function that returns what was encoded since its previous call."""
    clips = []
    captions = []
    encode_frames = IdentityVAE.encode
    encode_text = HashTextEncoder.encode

    def record_clip(vae, frames):
        clips.append(frames)
        return encode_frames(vae, frames)

    def record_caption(text_encoder, text, **kwargs):
        if text:  # the size estimate encodes an empty prompt
            captions.append(text)
        return encode_text(text_encoder, text, **kwargs)

    def pop_calls():
        calls = EncoderCalls(len(clips), sorted(captions))
        clips.clear()
        captions.clear()
        return calls

    monkeypatch.setattr(IdentityVAE, "encode", record_clip)
    monkeypatch.setattr(HashTextEncoder, "encode", record_caption)
    return pop_calls
