"""An unconverted SANA-Video directory, against diffusers' pipeline."""

import copy
import inspect
import math
import shutil
from functools import partial

import numpy as np
import pytest
import torch

from optica import OpticaPipeline
from optica.data import read_video, write_video
from optica.flow.schedule import get_sampling_sigmas
from optica.generation.sana_pipelines import SCHEDULER_DEFAULTS, get_longsana_settings
from tests.utils import sana_fixtures
from tests.utils.common import compute_relative_error

SIZE = {"height": 32, "width": 64}


@pytest.fixture(scope="module")
def diffusers_pipeline(sana_video):
    return sana_video[0]


@pytest.fixture(scope="module")
def model_directory(sana_video):
    return sana_video[1]


@pytest.fixture(scope="module")
def pipeline(model_directory):
    return OpticaPipeline.from_pretrained(model_directory, device="cpu")


def compute_pipeline_error(
    pipeline, diffusers_pipeline, prompt, seeds=(7,), frame_count=9, **kwargs
):
    """Make one request to both libraries, and return the relative error about mid-gray."""

    def create_generator():
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        return generators if len(seeds) > 1 else generators[0]

    kwargs = {"output_type": "pt", "num_inference_steps": 4, **SIZE} | kwargs
    actual = pipeline(prompt, num_frames=frame_count, generator=create_generator(), **kwargs)
    expected = diffusers_pipeline(
        prompt,
        frames=frame_count,
        generator=create_generator(),
        use_resolution_binning=False,
        **kwargs,
    )
    return compute_relative_error(actual.frames - 0.5, expected.frames - 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("head_dim", [16, 112])
def test_default_sampling_matches_diffusers(head_dim, tmp_path):
    diffusers_pipeline = sana_fixtures.save_video_pipeline(tmp_path, head_dim)
    pipeline = OpticaPipeline.from_pretrained(tmp_path, device="cpu")
    assert str(pipeline.defaults.video) == "81 frames at 480x832"
    kwargs = {"output_type": "pt", **SIZE}
    expected = diffusers_pipeline(
        "a cat", frames=9, generator=torch.manual_seed(3), use_resolution_binning=False, **kwargs
    )
    actual = pipeline("a cat", num_frames=9, seed=3, **kwargs)
    assert compute_relative_error(actual.frames - 0.5, expected.frames - 0.5) < 1e-4


@pytest.mark.parametrize(
    "prompt, kwargs",
    [
        pytest.param(
            "  A RED cat walks ",
            {"negative_prompt": "BLURRY cat", "frame_count": 81},
            marks=pytest.mark.slow,
        ),
        ("", {"guidance_scale": 1, "frame_count": 1}),
        ("a red ball " * 120, {"negative_prompt": "the grass " * 170}),
        (["cat", "a red ball " * 67], {"negative_prompt": ["", "blurry"], "seeds": (1, 2)}),
        (["cat", "a ball"], {}),
        ("a cat", {"num_videos_per_prompt": 2, "output_type": "latent"}),
    ],
    ids=["mixed_case", "empty", "truncated", "generator_list", "one_generator", "two_per_prompt"],
)
def test_request_matches_diffusers(prompt, kwargs, pipeline, diffusers_pipeline):
    assert compute_pipeline_error(pipeline, diffusers_pipeline, prompt, **kwargs) < 1e-4


def test_embeddings_and_latents_are_interchangeable_with_diffusers(pipeline, diffusers_pipeline):
    instruction = sana_fixtures.get_default_instruction(diffusers_pipeline)
    with torch.no_grad():
        embeds, mask, negative_embeds, negative_mask = diffusers_pipeline.encode_prompt(
            "a cat", complex_human_instruction=instruction
        )
    error = compute_pipeline_error(
        pipeline,
        diffusers_pipeline,
        prompt=None,
        negative_prompt=None,
        prompt_embeds=embeds,
        prompt_attention_mask=mask,
        negative_prompt_embeds=negative_embeds,
        negative_prompt_attention_mask=negative_mask,
        latents=torch.randn(1, 16, 3, 4, 8),
    )
    assert error < 1e-4

    actual_embeds, actual_mask, actual_negative_embeds, _ = pipeline.encode_prompt("a cat")
    assert compute_relative_error(actual_embeds[actual_mask], embeds[mask.bool()]) < 1e-5
    assert actual_negative_embeds.shape[1] == 1


@pytest.mark.parametrize("output_type", ["np", "pil"])
def test_output_type_matches_diffusers(output_type, pipeline, diffusers_pipeline):
    prompts = ["a", "cat"]
    kwargs = {"output_type": output_type, "num_inference_steps": 1, "return_dict": False, **SIZE}
    (actual,) = pipeline(prompts, num_frames=5, generator=torch.manual_seed(0), **kwargs)
    (expected,) = diffusers_pipeline(
        prompts, frames=5, generator=torch.manual_seed(0), use_resolution_binning=False, **kwargs
    )
    assert type(actual[1][4]) is type(expected[1][4])
    actual = np.asarray(actual, dtype=float)
    expected = np.asarray(expected, dtype=float)
    assert actual.shape == expected.shape == (2, 5, 32, 64, 3)
    assert np.abs(actual - expected).mean() < 1e-4 * expected.mean()


def get_default_arguments(function):
    return {name: value.default for name, value in inspect.signature(function).parameters.items()}


def test_copied_defaults_match_diffusers(pipeline, diffusers_pipeline):
    from diffusers import SanaPipeline

    expected = get_default_arguments(diffusers_pipeline.__call__)
    defaults = pipeline.defaults
    prompt_config = pipeline.text_encoder.prompt_config
    assert defaults.video.frames == expected["frames"]
    assert defaults.video.size == (expected["height"], expected["width"])
    assert defaults.sampling.steps == expected["num_inference_steps"]
    assert defaults.sampling.guidance == expected["guidance_scale"]
    assert prompt_config.max_tokens == expected["max_sequence_length"]
    assert prompt_config.instruction.split("\n") == expected["complex_human_instruction"]
    sizes = inspect.getmodule(diffusers_pipeline).ASPECT_RATIO_480_BIN.values()
    assert defaults.other_sizes == tuple(map(tuple, sizes))

    image_lines = sana_fixtures.get_default_instruction(SanaPipeline)
    assert get_longsana_settings()["wording"]["instruction"].split("\n") == image_lines
    scheduler_defaults = get_default_arguments(type(diffusers_pipeline.scheduler).__init__)
    assert {key: scheduler_defaults.get(key) for key in SCHEDULER_DEFAULTS} == SCHEDULER_DEFAULTS


def test_timesteps_match_diffusers_for_every_step_count(diffusers_pipeline):
    scheduler = diffusers_pipeline.scheduler
    for step_count in range(1, 151):
        scheduler.set_timesteps(step_count)
        actual = [math.floor(1000 * sigma) for sigma in get_sampling_sigmas(step_count, 8)[:-1]]
        assert actual == scheduler.timesteps.tolist()


def test_flow_shift_matches_diffusers_scheduler(pipeline, diffusers_pipeline):
    scheduler = diffusers_pipeline.scheduler
    shifted_pipeline = copy.copy(diffusers_pipeline)
    shifted_pipeline.scheduler = type(scheduler).from_config(scheduler.config, flow_shift=2.0)
    error = compute_pipeline_error(partial(pipeline, flow_shift=2.0), shifted_pipeline, "a cat")
    assert error < 1e-4


def test_assigning_scheduler_raises(pipeline, diffusers_pipeline):
    with pytest.raises(AttributeError, match="scheduler"):
        pipeline.scheduler = diffusers_pipeline.scheduler


def test_pipeline_saved_in_optica_format_matches_diffusers(pipeline, diffusers_pipeline, tmp_path):
    pipeline.save_pretrained(tmp_path)
    loaded = OpticaPipeline.from_pretrained(tmp_path, device="cpu")
    assert loaded.defaults == pipeline.defaults
    assert compute_pipeline_error(loaded, diffusers_pipeline, "A CAT") < 1e-4


def test_save_does_not_replace_sana_directory(pipeline, model_directory, tmp_path):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    with pytest.raises(ValueError, match="holds a SanaVideoPipeline"):
        pipeline.save_pretrained(directory)


def test_size_warning_accounts_for_all_trained_aspect_ratios(pipeline, caplog):
    pipeline.stream("a cat", height=832, width=480, num_frames=1)
    assert not caplog.records
    pipeline.stream("a cat", height=64, width=64, num_frames=1)
    assert "trained on 81 frames at 624x624" in caplog.text


def test_cli_generates_from_sana_directory(run_cli, pipeline, model_directory):
    command = (
        f"generate 'a cat' --model {model_directory} --height 32 --width 64 --steps 2 --out a.mp4"
    )
    assert "try 77 or 81" in run_cli(f"{command} --frames 80").stderr
    assert run_cli(f"{command} --seconds 1").exit_code == 0
    frames = pipeline("a cat", num_frames=17, num_inference_steps=2, seed=0, **SIZE).frames[0]
    write_video("expected.mp4", frames[:16])
    assert torch.equal(read_video("a.mp4"), read_video("expected.mp4"))


@pytest.mark.parametrize(
    "config_name, changes, message",
    [
        ("scheduler/scheduler_config", {"_class_name": "UniPCMultistepScheduler"}, "UniPC"),
        ("scheduler/scheduler_config", {"solver_order": 3}, "has solver_order 3"),
        ("vae/config", {"_class_name": "AutoencoderKLLTX2Video"}, "holds a AutoencoderKLLTX2Video"),
        ("transformer/config", {"_class_name": "WanTransformer3DModel"}, "WanTransformer3DModel"),
        ("transformer/config", {"mlp_ratio": 2.5}, "wrong shape for transformer_blocks.0.ff"),
        ("model_index", {"_class_name": "SanaPipeline"}, "optica convert"),
    ],
)
def test_load_rejects_unsupported_component(
    config_name, changes, message, model_directory, tmp_path
):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    sana_fixtures.update_json_file(directory / f"{config_name}.json", **changes)
    with pytest.raises(ValueError, match=message):
        OpticaPipeline.from_pretrained(directory)


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_failed_save_leaves_earlier_pipeline_intact(
    model_directory, bundled_pipeline, tmp_path, monkeypatch
):
    # The source is loaded by a relative path, and saved from another directory to a path with "~".
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_directory, "source")
    pipeline = OpticaPipeline.from_pretrained("source", device="cpu")
    output_directory = tmp_path / "output"
    bundled_pipeline.save_pretrained(output_directory)
    monkeypatch.chdir(output_directory)
    monkeypatch.setenv("HOME", str(tmp_path))
    expected_files = read_all_files(output_directory)

    text_encoder_directory = tmp_path / "source" / "text_encoder"
    text_encoder_directory.rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="was removed after it was loaded"):
        pipeline.save_pretrained("~/output")
    assert read_all_files(output_directory) == expected_files

    (tmp_path / "moved").rename(text_encoder_directory)
    pipeline.save_pretrained("~/output")
    assert OpticaPipeline.from_pretrained("~/output").defaults == pipeline.defaults
    assert "81 frames" in (output_directory / "README.md").read_text()
