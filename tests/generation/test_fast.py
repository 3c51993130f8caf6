"""`fast`, the arguments that it selects, and their way through the pipeline and the commands."""

import json
import logging
import shutil
from dataclasses import replace

import pytest
import torch

from optica import ModelConfig, OpticaPipeline
from optica.config.generation import ReuseConfig, SamplingConfig
from optica.data import read_video, write_video
from optica.encoders import load_vae, tiny_weights
from optica.encoders.vae import TinyVAE
from optica.errors import CheckpointError
from optica.generation.fast import LoadSettings, resolve_load_settings, resolve_step_settings
from optica.generation.serialization import BUNDLED_MODEL, read_pipeline_metadata
from optica.ops import launch
from optica.ops.backend import use_backend
from tests.utils import sana_fixtures

META = torch.device("meta")
EXACT_SETTINGS = LoadSettings(
    vae="stored", vae_dtype=torch.float32, fp8=False, fp8_attention=False, offload_weights=False
)
FAST_SETTINGS = LoadSettings(
    vae="tiny", vae_dtype=torch.bfloat16, fp8=True, fp8_attention=True, offload_weights=True
)
NO_FP8 = {"fp8": False, "fp8_attention": False, "offload_weights": False}
BIDIRECTIONAL_CONFIG = ModelConfig(chunk_size=None, free_branch=False)
SANA_KWARGS = {"height": 16, "width": 32, "num_frames": 5, "num_inference_steps": 6, "seed": 0}
SANA_FLAGS = "--height 16 --width 32 --num-frames 5 --steps 6"


def resolve_fast(config=None, device=META, dtype=torch.bfloat16, **kwargs):
    kwargs = {"fast": True, "has_wan_latents": True} | kwargs
    return resolve_load_settings(config or ModelConfig(), device, dtype, **kwargs)


@pytest.mark.parametrize(
    "kwargs, expected_changes",
    [
        ({}, {}),
        ({"fast": False}, vars(EXACT_SETTINGS)),
        ({"device": torch.device("cpu")}, NO_FP8 | {"vae_dtype": torch.float32}),
        ({"dtype": torch.float32}, NO_FP8),
        ({"config": ModelConfig(num_attention_heads=4)}, NO_FP8),
        ({"config": ModelConfig(softmax_layers=())}, {"fp8_attention": False}),
        ({"has_wan_latents": False}, {"vae": "stored"}),
        ({"vae": "stored"}, {"vae": "stored"}),
        ({"vae_dtype": torch.float32}, {"vae_dtype": torch.float32}),
        ({"fp8": False}, {"fp8": False, "offload_weights": False}),
        ({"fp8_attention": False}, {"fp8_attention": False}),
        ({"offload_weights": False}, {"offload_weights": False}),
    ],
)
def test_load_settings_follow_model_device_and_overrides(kwargs, expected_changes):
    assert resolve_fast(**kwargs) == replace(FAST_SETTINGS, **expected_changes)


@pytest.mark.parametrize(
    "capability, import_error, expected_changes",
    [
        ((8, 0), None, NO_FP8),
        ((8, 9), None, {"fp8_attention": False}),
        ((9, 0), None, {}),
        ((9, 0), "the extension is not built", NO_FP8),
    ],
)
def test_fp8_is_selected_only_where_its_kernels_run(
    capability, import_error, expected_changes, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    monkeypatch.setattr(launch, "get_import_error", lambda: import_error)
    gpu = torch.device("cuda")
    assert resolve_fast(device=gpu) == replace(FAST_SETTINGS, **expected_changes)
    with use_backend("reference"):
        assert resolve_fast(device=gpu) == replace(FAST_SETTINGS, **NO_FP8)


def test_bundled_model_loads_exactly_on_gpu():
    config = read_pipeline_metadata(None).model_config
    assert resolve_fast(config, has_wan_latents=False) == EXACT_SETTINGS


@pytest.mark.parametrize(
    "sampling, kwargs, expected",
    [
        (SamplingConfig(), {}, ReuseConfig(0.1, None)),
        (SamplingConfig(), {"fast": False}, ReuseConfig()),
        (SamplingConfig(), {"step_cache": 0, "guidance_reuse": 0}, ReuseConfig(None, 0)),
        (SamplingConfig(), {"step_cache": 0.3, "guidance_reuse": 1}, ReuseConfig(0.3, None)),
        (SamplingConfig(guidance=1), {"guidance_reuse": 0.5}, ReuseConfig(0.1, None)),
        (SamplingConfig(steps=2, sigmas=(1, 0.5)), {}, ReuseConfig()),
    ],
)
def test_step_settings_follow_sampler_and_overrides(sampling, kwargs, expected):
    kwargs = {"fast": True} | kwargs
    assert resolve_step_settings(BIDIRECTIONAL_CONFIG, sampling, **kwargs) == expected


@pytest.mark.parametrize("step_count, expected", [(49, ReuseConfig()), (50, ReuseConfig(0.025))])
def test_causal_model_gets_step_cache_only_on_long_schedule(step_count, expected):
    sampling = SamplingConfig(steps=step_count)
    assert resolve_step_settings(ModelConfig(), sampling, fast=True) == expected


@pytest.fixture(scope="module")
def tiny_vae_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    tiny_weights.save_weights(tiny_weights.create_random_weights(), directory)
    return next(directory.rglob("*.safetensors"))


@pytest.fixture
def sana_directory(sana_video, tiny_vae_path, monkeypatch):
    """A SANA-Video pipeline, while "tiny" names a VAE with random weights."""
    monkeypatch.setattr(tiny_weights, "download_released_weights", lambda **_: tiny_vae_path)
    return sana_video[1]


@pytest.mark.slow
def test_fast_equals_the_settings_that_it_logs(sana_directory, run_cli, caplog, monkeypatch):
    # With random weights, the velocity changes too much for the real threshold to skip a step.
    monkeypatch.setattr("optica.generation.fast._BIDIRECTIONAL_STEP_CACHE", 10.0)
    with caplog.at_level(logging.INFO, "optica"):
        pipeline = OpticaPipeline.from_pretrained(sana_directory, device="cpu", fast=True)
    message = "fast generation uses vae=tiny, step_cache=10.0"
    assert caplog.messages == [message]
    actual = pipeline("a cat", **SANA_KWARGS).frames[0]

    exact_pipeline = OpticaPipeline.from_pretrained(sana_directory, device="cpu")
    kwargs = SANA_KWARGS | {"output_type": "latent"}
    latents = exact_pipeline("a cat", step_cache=10.0, **kwargs).frames
    expected = load_vae("tiny", mode="video").decode(latents[0])
    assert (actual.int() - expected).abs().max() <= 1  # the pipeline decodes in two passes
    exact_latents = exact_pipeline("a cat", **kwargs).frames
    assert not torch.equal(latents, exact_latents)
    overridden = pipeline("a cat", step_cache=0, guidance_reuse=1, **kwargs).frames
    assert torch.equal(overridden, exact_latents)

    command = f"generate 'a cat' --model {sana_directory} {SANA_FLAGS} --device cpu --output a.mp4"
    assert f"optica: {message}\n" in run_cli(f"{command} --fast").stderr
    write_video("expected.mp4", actual)
    assert torch.equal(read_video("a.mp4"), read_video("expected.mp4"))


def test_fast_keeps_stored_vae_if_download_fails(sana_directory, monkeypatch, caplog):
    def fail_download(**_):
        raise CheckpointError("the hub is unreachable")

    monkeypatch.setattr(tiny_weights, "download_released_weights", fail_download)
    assert not isinstance(OpticaPipeline.from_pretrained(sana_directory, fast=True).vae, TinyVAE)
    assert "keeps the model's own VAE: the hub is unreachable" in caplog.text
    with pytest.raises(ValueError, match="the hub is unreachable"):
        OpticaPipeline.from_pretrained(sana_directory, vae="tiny")


def test_replaced_vae_is_not_downloaded_and_replacement_is_saved(
    sana_directory, tiny_vae_path, tmp_path, monkeypatch
):
    snapshot_directory = tmp_path / "snapshot"

    def download_snapshot(repo_id, allow_patterns, **_):
        for pattern in allow_patterns:
            for path in sana_directory.glob(pattern):
                target = snapshot_directory / path.relative_to(sana_directory)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, target)
        return snapshot_directory

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    pipeline = OpticaPipeline.from_pretrained("owner/sana", revision="v1", vae=tiny_vae_path)
    assert [path.name for path in (snapshot_directory / "vae").iterdir()] == ["config.json"]

    pipeline.save_pretrained(tmp_path / "saved")
    loaded = OpticaPipeline.from_pretrained(tmp_path / "saved")
    assert loaded.vae.identity == pipeline.vae.identity
    assert loaded.vae.compression == (8, 4)


def test_vae_for_other_latents_is_rejected(sana_directory, tmp_path):
    with pytest.raises(ValueError, match=r"vae='tiny' is for other latents.*generates pixels"):
        OpticaPipeline.from_pretrained(vae="tiny")

    # FLUX's VAE has the channel count and the spatial factor of Wan2.1's.
    config = {"_class_name": "AutoencoderKL", "latent_channels": 16, "block_out_channels": [8] * 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"decodes AutoencoderKL latents .* generates Wan2\.1's"):
        OpticaPipeline.from_pretrained(sana_directory, vae=tmp_path)

    shutil.copy(sana_directory / "vae" / "config.json", tmp_path)
    sana_fixtures.update_json_file(tmp_path / "config.json", latents_std=[1.0] * 16)
    with pytest.raises(ValueError, match="decodes AutoencoderKLWan latents"):
        OpticaPipeline.from_pretrained(sana_directory, vae=tmp_path)


def test_fp8_arguments_reach_the_model():
    kwargs = {"num_frames": 4, "num_inference_steps": 1, "height": 16, "width": 16, "seed": 0}

    def generate_latents(**load_kwargs):
        pipeline = OpticaPipeline.from_pretrained(BUNDLED_MODEL, device="cpu", **load_kwargs)
        is_offloaded = pipeline.transformer.shared_constants is not None
        assert is_offloaded == ("offload_weights" in load_kwargs)
        return pipeline("a red ball", output_type="latent", **kwargs).frames

    assert not torch.equal(generate_latents(fp8_attention=True), generate_latents())
    assert torch.equal(generate_latents(fp8=True, offload_weights=True), generate_latents(fp8=True))


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--offload-weights", "offload_weights requires fp8"),
        ("--step-cache -1", "step_cache must be from 0 to 10"),
        ("--guidance-reuse nan", "guidance_reuse must be from 0 to 1"),
        ("--vae missing.safetensors", "missing.safetensors does not exist"),
    ],
)
def test_invalid_flag_is_rejected_before_loading(flags, message, run_cli, monkeypatch):
    monkeypatch.setattr(OpticaPipeline, "from_pretrained", None)
    assert message in run_cli(f"generate ball {flags}").stderr


@pytest.mark.slow
def test_prompts_directory_resumes_only_with_equivalent_settings(
    sana_directory, tiny_vae_path, run_cli, tmp_path
):
    (tmp_path / "prompts.txt").write_text("a cat")
    command = f"generate --prompts prompts.txt --model {sana_directory} {SANA_FLAGS} --device cpu"
    assert "Wrote 1 videos" in run_cli(f"{command} --output fast --fast").stdout
    explicit_flags = f"--vae {tiny_vae_path} --step-cache 0.1"
    assert "1 already existed" in run_cli(f"{command} --output fast {explicit_flags}").stdout
    for flags, message in [
        ("--vae stored", "not 'stored'"),
        ("--step-cache 0", "step_cache 0.1, not 0:"),
        ("--guidance-reuse 0.75", "guidance_reuse 1, not 0.75"),
        ("--fp8-attention", "fp8_attention False, not True"),
    ]:
        assert message in run_cli(f"{command} --output fast --fast {flags}").stderr

    # Release 0.5.0 stored none of the new keys.
    off_flags = "--fast --vae stored --step-cache 0 --guidance-reuse 1"
    run_cli(f"{command} --output exact {off_flags}")
    stored_names = json.loads((tmp_path / "exact" / "settings.json").read_text()).keys()
    assert stored_names.isdisjoint(["vae", "step_cache", "guidance_reuse", "fp8_attention"])
    assert "1 already existed" in run_cli(f"{command} --output exact").stdout
