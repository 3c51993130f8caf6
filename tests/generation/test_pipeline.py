"""`OpticaPipeline` on the bundled model: streaming, seeds, validation and saving."""

import copy
import shutil
from dataclasses import replace

import pytest
import torch

from optica import OpticaPipeline
from optica.encoders.host_transfer import AsyncFrameTransfer
from optica.errors import ConfigError
from optica.generation.denoiser import Denoiser
from optica.generation.serialization import BUNDLED_MODEL
from tests.generation.helpers import CallCounter, track_instances
from tests.utils.sana_fixtures import update_json_file

PROMPT = "a red ball bounces horizontally on black"
SHORT_VIDEO = {"num_frames": 6, "num_inference_steps": 2}


def generate_frames(pipeline, prompt=PROMPT, **kwargs):
    return pipeline(prompt, **SHORT_VIDEO | kwargs).frames[0]


def test_stream_yields_frames_before_later_chunks_are_denoised(bundled_pipeline):
    steps = CallCounter()
    stream = bundled_pipeline.stream(PROMPT, **SHORT_VIDEO, on_step=steps)
    first_frame = next(stream)
    assert first_frame.dtype == torch.uint8
    assert first_frame.shape == (1, 64, 64, 3)
    assert steps.count == 2
    assert [len(frames) for frames in stream] == [1, 2, 2]
    assert steps.count == 6


def test_stream_yields_first_frame_before_decoding_second(bundled_pipeline, monkeypatch):
    decoded_frame_counts = []
    decode = bundled_pipeline.vae.decode_on_device

    def record_and_decode(latents, conv_cache):
        decoded_frame_counts.append(latents.shape[1])
        return decode(latents, conv_cache)

    monkeypatch.setattr(bundled_pipeline.vae, "decode_on_device", record_and_decode)
    next(bundled_pipeline.stream(PROMPT, **SHORT_VIDEO))
    assert decoded_frame_counts == [1]


def test_stream_queues_next_chunk_before_waiting_on_busy_device(bundled_pipeline, monkeypatch):
    expected = generate_frames(bundled_pipeline, seed=0)
    monkeypatch.setattr(AsyncFrameTransfer, "is_ready", lambda transfer: False)
    steps = CallCounter()
    chunks = []
    queued_step_counts = []
    for frames in bundled_pipeline.stream(PROMPT, seed=0, **SHORT_VIDEO, on_step=steps):
        chunks.append(frames)
        queued_step_counts.append(steps.count)
    assert queued_step_counts == [2, 4, 6, 6]
    assert torch.equal(torch.cat(chunks), expected)


@pytest.mark.parametrize("guidance_scale, expected", [(1, ["a ball"]), (2, ["a ball", ""])])
def test_negative_prompt_is_encoded_only_with_guidance(
    guidance_scale, expected, bundled_pipeline, monkeypatch
):
    encoded_prompts = []
    encode = bundled_pipeline.text_encoder.encode

    def record_and_encode(prompt, is_negative):
        encoded_prompts.append(prompt)
        return encode(prompt, is_negative)

    monkeypatch.setattr(bundled_pipeline.text_encoder, "encode", record_and_encode)
    bundled_pipeline.stream("a ball", guidance_scale=guidance_scale)
    assert encoded_prompts == expected


def test_release_frees_retained_denoiser(bundled_pipeline, monkeypatch):
    denoisers = track_instances(monkeypatch, Denoiser)
    generate_frames(bundled_pipeline)
    assert len(denoisers) == 1
    bundled_pipeline.release()
    assert len(denoisers) == 0


def test_deepcopy_does_not_copy_or_share_denoiser(bundled_pipeline, monkeypatch):
    denoisers = track_instances(monkeypatch, Denoiser)
    generate_frames(bundled_pipeline)
    monkeypatch.setattr(
        Denoiser, "__deepcopy__", lambda *_: pytest.fail("copied a denoiser"), raising=False
    )
    copied_pipeline = copy.deepcopy(bundled_pipeline)
    bundled_pipeline.release()
    assert len(denoisers) == 0
    assert copied_pipeline.defaults == bundled_pipeline.defaults


@pytest.mark.slow
def test_fp8_is_off_by_default_and_close_to_fp32(bundled_pipeline):
    fp8_pipeline = OpticaPipeline.from_pretrained(device="cpu", fp8=True)
    expected = bundled_pipeline(PROMPT, seed=0, num_frames=4).frames.float()
    actual = fp8_pipeline(PROMPT, seed=0, num_frames=4).frames.float()
    assert 0 < (actual - expected).abs().mean() < 3


def test_seed_generator_and_stream_give_same_video(bundled_pipeline):
    expected = generate_frames(bundled_pipeline, seed=1)
    generator = torch.Generator().manual_seed(1)
    assert torch.equal(generate_frames(bundled_pipeline, generator=generator), expected)
    streamed = torch.cat(list(bundled_pipeline.stream(PROMPT, seed=1, **SHORT_VIDEO)))
    assert torch.equal(streamed, expected)
    assert not torch.equal(generate_frames(bundled_pipeline, seed=2), expected)


def test_longer_video_starts_with_shorter_video(bundled_pipeline):
    shorter = generate_frames(bundled_pipeline, seed=0, num_frames=4)
    longer = generate_frames(bundled_pipeline, seed=0, num_frames=8)
    assert torch.equal(longer[:4], shorter)


def test_interleaved_streams_are_independent(bundled_pipeline):
    prompts = (PROMPT, "a blue square")
    streams = [bundled_pipeline.stream(prompt, seed=0, **SHORT_VIDEO) for prompt in prompts]
    chunk_pairs = list(zip(*streams, strict=True))
    for index, prompt in enumerate(prompts):
        actual = torch.cat([pair[index] for pair in chunk_pairs])
        assert torch.equal(actual, generate_frames(bundled_pipeline, prompt, seed=0))


@pytest.mark.parametrize("guidance_scale, has_effect", [(1, False), (3, True)])
def test_negative_prompt_has_effect_only_with_guidance(
    guidance_scale, has_effect, bundled_pipeline
):
    kwargs = {"seed": 0, "guidance_scale": guidance_scale}
    without_negative = generate_frames(bundled_pipeline, **kwargs)
    with_negative = generate_frames(bundled_pipeline, negative_prompt="red", **kwargs)
    assert torch.equal(with_negative, without_negative) != has_effect


def test_unused_negative_prompt_logs_warning(bundled_pipeline, caplog):
    bundled_pipeline.stream("a ball", negative_prompt="red", guidance_scale=2)
    assert not caplog.records
    bundled_pipeline.stream("a ball", negative_prompt="red", guidance_scale=1)
    assert "negative prompt has no effect" in caplog.text


@pytest.mark.parametrize(
    "kwargs, message",
    [
        ({"num_frames": 81}, "try 80 or 82"),
        ({"height": 250}, "try 248 or 256"),
        ({"width": 0}, "width must be from 1 to 16,384, not 0"),
        ({"num_frames": 10**12, "window": 10**12}, "the KV cache and noise of .* requires .* GB"),
        ({"num_inference_steps": 0}, "steps must be from 1 to 10,000, not 0"),
        ({"guidance_scale": float("nan")}, "guidance must be"),
        ({"seed": -1}, r"seed must be from 0 to 2\*\*64 - 1, not -1"),
        ({"seed": 0, "generator": torch.Generator()}, "seed or generator, not both"),
    ],
)
def test_stream_rejects_invalid_argument_before_iteration(kwargs, message, bundled_pipeline):
    with pytest.raises(ConfigError, match=message):
        bundled_pipeline.stream(PROMPT, **kwargs)


def test_call_rejects_unknown_keyword(bundled_pipeline):
    with pytest.raises(TypeError, match="frames"):
        bundled_pipeline(PROMPT, frames=8)


@pytest.mark.parametrize(
    "prompt, kwargs, description",
    [
        (PROMPT, {"num_frames": 10**12}, "1 x 1000000000000 frames"),
        ([PROMPT] * 100, {"num_frames": 10**5, "output_type": "np"}, "100 x 100000 frames"),
    ],
    ids=["long", "batched"],
)
def test_call_rejects_output_larger_than_host_memory(prompt, kwargs, description, bundled_pipeline):
    with pytest.raises(ConfigError, match=f"the output of {description} .* requires .* GB"):
        bundled_pipeline(prompt, height=16, width=16, **kwargs)


def test_untrained_size_logs_one_warning(bundled_pipeline, caplog):
    bundled_pipeline.stream(PROMPT, num_frames=8)
    assert not caplog.records
    for _ in range(2):
        assert generate_frames(bundled_pipeline, height=32, width=48).shape == (6, 32, 48, 3)
    assert caplog.text.count("trained on 32 frames at 64x64") == 1


@pytest.mark.parametrize(
    "component, message", [("vae", "the VAE has 7"), ("text_encoder", "text encoder has 7")]
)
def test_constructor_rejects_channel_mismatch(component, message, bundled_pipeline):
    class MismatchedComponent:
        channels = 7

    with pytest.raises(ConfigError, match=message):
        replace(bundled_pipeline, **{component: MismatchedComponent()})


def test_save_and_load_round_trip(bundled_pipeline, tmp_path):
    bundled_pipeline.save_pretrained(tmp_path)
    loaded = OpticaPipeline.from_pretrained(tmp_path, device="cpu")
    assert loaded.defaults == bundled_pipeline.defaults
    assert loaded.text_encoder.vocabulary == bundled_pipeline.text_encoder.vocabulary
    assert torch.equal(generate_frames(loaded, seed=0), generate_frames(bundled_pipeline, seed=0))


def test_save_preserves_unrelated_files(bundled_pipeline, tmp_path):
    user_file = tmp_path / "tokenizer" / "vocab.txt"
    user_file.parent.mkdir()
    user_file.write_text("user content")
    bundled_pipeline.save_pretrained(tmp_path)
    assert user_file.read_text() == "user content"


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"format_version": 2}, "upgrade Optica"),
        ({"_class_name": "WanPipeline"}, "is for a WanPipeline"),
        ({"sampeling": {}}, "did you mean sampling"),
    ],
)
def test_load_rejects_invalid_model_index(changes, message, tmp_path):
    directory = shutil.copytree(BUNDLED_MODEL, tmp_path / "model")
    update_json_file(directory / "model_index.json", **changes)
    with pytest.raises(ValueError, match=message):
        OpticaPipeline.from_pretrained(directory)
