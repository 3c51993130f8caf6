"""Prompt changes between chunks, and conditioning on an image or a video."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

from optica import OpticaPipeline
from optica.config.generation import GenerationConfig, SamplingConfig, VideoShape
from optica.data import read_video, write_video
from optica.encoders import load_vae
from optica.encoders.text import HashTextEncoder
from optica.encoders.vae import IdentityVAE
from optica.errors import ConfigError
from tests.utils.common import compute_relative_error, create_random_model
from tests.utils.video_fixtures import make_panning_frames

SHORT_PROMPT = "a red ball"
LONG_PROMPT = "a blue box " * 8  # in another text bucket
BLACK_VIDEO = torch.zeros(8, 2, 4, 3, dtype=torch.uint8)
BLACK_IMAGE = BLACK_VIDEO[0]


def create_pipeline(vae=None, frame_count=16, **config_changes):
    """Build a pipeline with random weights, for frames of 1x2 tokens."""
    vae = vae or IdentityVAE()
    text_encoder = HashTextEncoder(["a", "red", "ball", "blue", "box"])
    model = create_random_model(
        caption_channels=text_encoder.channels,
        in_channels=vae.channels,
        out_channels=vae.channels,
        **config_changes,
    )
    height = 2 * vae.compression.spatial_factor
    defaults = GenerationConfig(
        video=VideoShape(frames=frame_count, height=height, width=2 * height),
        sampling=SamplingConfig(steps=2, guidance=3.0),
        from_image=True,
    )
    return OpticaPipeline(model, vae, text_encoder, defaults)


def create_random_video(pipeline, frame_count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shape = (frame_count, *pipeline.defaults.video.size, 3)
    return torch.randint(256, shape, generator=generator).byte()


def generate_latents(pipeline, prompt=SHORT_PROMPT, **kwargs):
    return pipeline(prompt, seed=0, output_type="latent", **kwargs).frames


def test_new_prompt_changes_only_later_chunks():
    pipeline = create_pipeline()
    unsteered = generate_latents(pipeline)
    assert torch.equal(generate_latents(pipeline, steer={8: SHORT_PROMPT}), unsteered)
    steered = generate_latents(pipeline, steer={8: LONG_PROMPT})
    assert torch.equal(steered[:, :, :8], unsteered[:, :, :8])
    assert compute_relative_error(steered[:, :, 8:12], unsteered[:, :, 8:12]) > 1e-2
    assert torch.equal(generate_latents(pipeline), unsteered)  # the change does not persist


def test_new_prompt_inside_chunk_applies_from_next_chunk():
    pipeline = create_pipeline()
    expected = generate_latents(pipeline, steer={8: LONG_PROMPT})
    assert torch.equal(generate_latents(pipeline, steer={5: LONG_PROMPT}), expected)


def test_prompt_superseded_within_chunk_is_skipped_with_warning(caplog):
    pipeline = create_pipeline()
    expected = generate_latents(pipeline, steer={8: LONG_PROMPT})
    assert torch.equal(generate_latents(pipeline, steer={7: LONG_PROMPT, 5: "blue"}), expected)
    assert "'blue' is skipped" in caplog.text


def test_steer_callback_matches_mapping():
    pipeline = create_pipeline()
    schedule = {8: LONG_PROMPT}
    queried_frames = []

    def get_new_prompt(frame):
        queried_frames.append(frame)
        return schedule.get(frame)

    expected = generate_latents(pipeline, steer=schedule)
    assert torch.equal(generate_latents(pipeline, steer=get_new_prompt), expected)
    assert queried_frames == [0, 4, 8, 12]


@torch.no_grad()
def test_steered_chunks_match_new_prompt_when_model_ignores_history():
    pipeline = create_pipeline(latent_fusion=False, residual_head=True)
    for parameter in pipeline.transformer.residual_out.parameters():
        parameter.zero_()
    kwargs = {"negative_prompt": "blue", "num_videos_per_prompt": 2}
    new_prompts = ["red", SHORT_PROMPT]
    actual = generate_latents(
        pipeline, [SHORT_PROMPT, LONG_PROMPT], steer={8: new_prompts}, **kwargs
    )
    expected = generate_latents(pipeline, new_prompts, **kwargs)
    assert compute_relative_error(actual[:, :, 8:], expected[:, :, 8:]) < 1e-5


@pytest.mark.parametrize("first_chunk_size, prefix_frames", [(None, 8), (1, 6), ("remainder", 8)])
def test_video_continuation_matches_teacher_forcing(first_chunk_size, prefix_frames):
    pipeline = create_pipeline(first_chunk_size=first_chunk_size)
    noise = torch.randn(1, 3, 16, 2, 4)
    clip = create_random_video(pipeline, 16)
    expected = generate_latents(pipeline, latents=noise, history=pipeline.vae.encode(clip)[None])

    extra_frame = create_random_video(pipeline, 1, seed=1)  # too short to fill a position
    video = torch.cat([extra_frame, clip[:prefix_frames]]).numpy()
    new_frames = slice(prefix_frames, prefix_frames + 4)
    actual = generate_latents(pipeline, video=video, num_frames=4, latents=noise[:, :, new_frames])
    assert compute_relative_error(actual, expected[:, :, new_frames]) < 1e-5


def test_video_continuation_uses_only_last_window():
    pipeline = create_pipeline()
    clip = create_random_video(pipeline, 101)
    actual = pipeline(SHORT_PROMPT, video=clip, seed=0).frames
    assert actual.shape[1] == 16
    assert torch.equal(actual, pipeline(SHORT_PROMPT, video=clip[-16:], seed=0).frames)


@torch.no_grad()
def test_image_conditioning_matches_training_forward_pass():
    pipeline = create_pipeline(frame_count=32)
    noise = torch.randn(1, 3, 10, 2, 4)
    image = create_random_video(pipeline, 1)
    kwargs = {"num_frames": 10, "num_inference_steps": 1, "guidance_scale": 1, "latents": noise}
    actual = generate_latents(pipeline, image=image[0], **kwargs)

    text, mask, _, _ = pipeline.encode_prompt(SHORT_PROMPT)
    sigma = torch.full((1, 5), 0.999)
    image_latents = pipeline.vae.encode(image)[None]
    expected = pipeline.transformer(noise, sigma, text, mask, clean=actual, image=image_latents)
    assert compute_relative_error(actual, expected.final) < 1e-5

    # The image affects the final branch, and not the free one.
    negated = pipeline.transformer(noise, sigma, text, mask, clean=actual, image=-image_latents)
    assert torch.equal(negated.free, expected.free)
    assert compute_relative_error(negated.final, expected.final) > 1e-2

    frames = pipeline(SHORT_PROMPT, image=image[0], **kwargs).frames[0]
    assert torch.equal(frames, torch.cat([image, pipeline.vae.decode(actual[0])[:9]]))


def test_each_video_in_batch_has_separate_image():
    pipeline = create_pipeline()
    gray_image = Image.new("L", (50, 30), 77)
    images = [create_random_video(pipeline, 1)[0], gray_image]
    batch = pipeline([SHORT_PROMPT, LONG_PROMPT], image=images, seed=[3, 4], output_type="pt")
    expected = pipeline(LONG_PROMPT, image=gray_image, seed=4, output_type="pt").frames[0]
    assert compute_relative_error(batch.frames[1], expected) < 1e-4
    assert (batch.frames[1, 0] * 255).round().unique().tolist() == [77]


@pytest.fixture
def video_vae_pipeline(sana_video):
    _, directory = sana_video
    vae = load_vae(directory, mode="video")
    return create_pipeline(vae, frame_count=17, temporal_patch=1, first_chunk_size=1)


def test_video_vae_decodes_continuation_after_prefix(video_vae_pipeline):
    vae = video_vae_pipeline.vae
    clip = create_random_video(video_vae_pipeline, 9)
    new_latents = generate_latents(video_vae_pipeline, video=clip, num_frames=9)[0]
    expected = vae.decode(torch.cat([vae.encode(clip), new_latents], dim=1))[9:18]
    queried_frames = []
    actual = video_vae_pipeline(
        SHORT_PROMPT, video=clip, num_frames=9, seed=0, steer=queried_frames.append
    ).frames[0]
    assert (actual.int() - expected.int()).abs().max() <= 1
    assert queried_frames == [0, 8]


def test_one_frame_first_chunk_accepts_image_without_image_training(video_vae_pipeline):
    video_vae_pipeline.defaults = replace(video_vae_pipeline.defaults, from_image=False)
    image = create_random_video(video_vae_pipeline, 1)[0]
    queried_frames = []
    output = video_vae_pipeline(SHORT_PROMPT, image=image, seed=0, steer=queried_frames.append)
    assert output.frames.shape[1] == 17
    assert queried_frames == [1, 9]


@pytest.mark.parametrize(
    "kwargs, message",
    [
        ({"steer": {15: LONG_PROMPT}}, "where the last chunk starts, not 15"),
        ({"steer": {0.5: LONG_PROMPT}}, "not 0.5"),
        ({"steer": {4: ["red", "blue"]}}, r"one for each prompt \(1\), not 2"),
        ({"steer": [LONG_PROMPT]}, "must map frames"),
        ({"image": "cat.png"}, "not a str: `optica.data.read_image`"),
        ({"image": BLACK_IMAGE.float()}, r"uint8 \(2, 4, 3\)"),
        ({"image": [BLACK_IMAGE] * 2}, r"one for each generated video \(1\), not 2"),
        ({"image": BLACK_IMAGE, "video": BLACK_VIDEO}, "image or video, not both"),
        ({"video": BLACK_VIDEO[:3]}, "has 3 frames, but this model requires at least 4"),
        ({"video": BLACK_VIDEO[:0]}, "has 0 frames"),
        ({"window": 2.5}, "number of frames, not 2.5"),
    ],
)
def test_stream_rejects_invalid_conditioning_before_iteration(kwargs, message):
    with pytest.raises(ConfigError, match=message):
        create_pipeline().stream(SHORT_PROMPT, **kwargs)


def test_image_is_rejected_without_image_training():
    pipeline = create_pipeline()
    pipeline.defaults = replace(pipeline.defaults, from_image=False)
    with pytest.raises(ConfigError, match="not trained to start from an image"):
        pipeline.stream(SHORT_PROMPT, image=BLACK_IMAGE)


@pytest.mark.parametrize(
    "name, value",
    [("steer", {4: LONG_PROMPT}), ("image", BLACK_IMAGE), ("video", BLACK_VIDEO), ("window", 8)],
)
def test_bidirectional_model_rejects_causal_argument(name, value):
    with pytest.raises(ConfigError, match=f"{name} requires a causal model"):
        create_pipeline(chunk_size=None).stream(SHORT_PROMPT, **{name: value})


@pytest.fixture
def input_files(run_cli):
    """Write clip.mp4 and still.png in the directory of `run_cli`."""
    clip = make_panning_frames(0, 40, (64, 64))
    write_video("clip.mp4", torch.from_numpy(clip))
    Image.fromarray(clip[0]).resize((128, 128)).save("still.png")


@pytest.mark.usefixtures("input_files")
@pytest.mark.parametrize(
    "flags, get_kwargs",
    [
        ("--then 0.25 'a blue box'", lambda: {"steer": {4: "a blue box"}}),
        ("--video clip.mp4", lambda: {"video": read_video("clip.mp4")}),
        ("--image still.png", lambda: {"image": Image.open("still.png")}),
    ],
    ids=["then", "video", "image"],
)
def test_cli_conditioning_matches_pipeline(flags, get_kwargs, run_cli, bundled_pipeline):
    result = run_cli(f"generate red --seconds 0.43 --out out.mp4 --steps 2 --device cpu {flags}")
    assert result.exit_code == 0
    assert {path.name for path in Path().iterdir()} == {"clip.mp4", "still.png", "out.mp4"}
    output = bundled_pipeline("red", num_frames=8, num_inference_steps=2, seed=0, **get_kwargs())
    write_video("expected.mp4", output.frames[0, :7])
    assert torch.equal(read_video("out.mp4"), read_video("expected.mp4"))


@pytest.mark.usefixtures("input_files")
@pytest.mark.parametrize(
    "flags, message",
    [
        ("--then 2 blue", "within the video's 2 seconds"),
        ("--then blue 1", "not 'blue'"),
        ("--then 1 blue --then 1.0 red", "the same frame"),
        ("--video clip.mp4 --out clip.mp4", "would replace clip.mp4"),
        ("--image clip.mp4", "clip.mp4: it is damaged"),
        ("--image none.png", "none.png is not a file"),
    ],
)
def test_cli_rejects_invalid_conditioning(flags, message, run_cli):
    result = run_cli(f"generate red {flags}")
    assert result.exit_code == 1
    assert message in result.stderr
