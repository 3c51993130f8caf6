"""`optica convert`, from directories that diffusers saves."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from optica import ModelConfig, OpticaPipeline, OpticaTransformer
from optica.model.serialization import read_config
from optica.model.state_dict_adapter import get_source_meta_tensors
from optica.ops.rope import Rope
from tests.utils import sana_fixtures
from tests.utils.common import FIXTURES_DIRECTORY, compute_relative_error, create_random_inputs

SANA_EQUIVALENT_FLAGS = (
    "--model.softmax-layers [] --model.key-floor 0 --model.prediction-type velocity"
)


def parse_reported_names(stdout, action):
    """Return the names on the report's lines that start with `action`, such as "added"."""
    return set(re.findall(rf"^{action} +(\S+):", stdout, re.MULTILINE))


def check_report_is_complete(stdout, source_model, output_directory):
    """Assert that every tensor that was not copied is reported. Return the reported names."""
    source_tensors = source_model.state_dict()
    output_tensors = OpticaTransformer.from_pretrained(output_directory).state_dict()
    copied = {
        name
        for name, tensor in source_tensors.items()
        if name in output_tensors and tensor.equal(output_tensors[name])
    }
    added = parse_reported_names(stdout, "added")
    dropped = parse_reported_names(stdout, "dropped")
    changed = parse_reported_names(stdout, "changed")
    assert added | changed == output_tensors.keys() - copied
    assert dropped | changed == source_tensors.keys() - copied
    report = json.loads(Path(output_directory, "conversion.json").read_text())
    assert report["added"].keys() == added
    assert report["dropped"].keys() == dropped
    return added, dropped, changed


def test_convert_sana_image_adds_temporal_layers(run_cli, sana_image, sana_video):
    source_pipeline, source_directory = sana_image
    _, vae_directory = sana_video
    result = run_cli(f"convert {source_directory} --output model --vae {vae_directory}")
    assert result.exit_code == 0, result.stderr
    assert "attention_head_dim: 16 to 32" in result.stdout

    added, dropped, changed = check_report_is_complete(
        result.stdout, source_pipeline.transformer, "model"
    )
    added_layers = {name.removeprefix("transformer_blocks.").rpartition(".")[0] for name in added}
    temporal_convs = {f"{index}.ff.conv_temp" for index in range(4)}
    outer_layers = {"patch_embedding", "proj_out", "temporal_down", "temporal_up"}
    assert added_layers == outer_layers | temporal_convs
    assert {name.partition(".")[0] for name in dropped} == {"patch_embed", "proj_out"}
    assert changed == set()

    transformer = OpticaPipeline.from_pretrained("model", device="cpu").transformer
    assert transformer.config == ModelConfig(
        num_layers=4,
        num_attention_heads=2,
        attention_head_dim=32,
        caption_channels=sana_fixtures.TEXT_CHANNELS,
        chunk_size=1,
        softmax_layers=(3,),
    )
    for block in transformer.transformer_blocks:
        assert not block.ff.conv_temp.weight.any()


@torch.no_grad()
def test_converted_sana_image_matches_diffusers_without_rope(run_cli, tmp_path, monkeypatch):
    diffusers_model = sana_fixtures.save_image_pipeline(tmp_path / "source", heads=2).transformer
    result = run_cli(
        "convert source --out model --vae source --model.patch-size [1,1,1] "
        f"--model.temporal-patch 1 {SANA_EQUIVALENT_FLAGS} --video.height 32 --video.width 32"
    )
    assert result.exit_code == 0, result.stderr
    model = OpticaTransformer.from_pretrained("model")
    model.patch_embedding.weight[:, :, 0] = diffusers_model.patch_embed.proj.weight
    model.patch_embedding.bias[:] = diffusers_model.patch_embed.proj.bias
    model.proj_out.load_state_dict(diffusers_model.proj_out.state_dict())
    monkeypatch.setattr(Rope, "apply_rotation", lambda _rope, tensor: tensor)

    inputs = create_random_inputs(model.config, position_count=1)
    expected = diffusers_model(
        hidden_states=inputs["noisy"][:, :, 0],
        encoder_hidden_states=inputs["text"],
        timestep=1000 * inputs["sigma"][:, 0],
        encoder_attention_mask=inputs["text_mask"],
    ).sample
    assert compute_relative_error(model(**inputs).final[:, :, 0], expected) < 1e-4


@torch.no_grad()
def test_causal_conv_conversion_preserves_tap_offsets(run_cli, sana_video):
    source_pipeline, source_directory = sana_video
    result = run_cli(
        f"convert {source_directory} --out model --recipe optica-256p-video-vae "
        f"{SANA_EQUIVALENT_FLAGS} --model.chunk-size null --model.first-chunk-size null "
        "--model.free-branch false"
    )
    assert result.exit_code == 0, result.stderr
    added, dropped, changed = check_report_is_complete(
        result.stdout, source_pipeline.transformer, "model"
    )
    assert added == set()
    assert dropped == set()
    assert len(changed) == 2

    model = OpticaTransformer.from_pretrained("model")
    source_model = OpticaTransformer.from_pretrained(source_directory)
    assert model.config.temporal_conv == "causal"

    def compute_output_error(inputs):
        return compute_relative_error(model(**inputs).final, source_model(**inputs).final)

    image_inputs = create_random_inputs(model.config, position_count=1)
    video_inputs = create_random_inputs(model.config, position_count=5)
    assert compute_output_error(image_inputs) < 1e-5
    assert compute_output_error(video_inputs) > 1e-2
    for block in source_model.transformer_blocks:
        block.ff.conv_temp.weight[:, :, 2] = 0  # the tap on the next position
    assert compute_output_error(video_inputs) < 1e-5


def test_convert_sana_video_to_default_recipe(run_cli, sana_video):
    source_pipeline, source_directory = sana_video
    stdout = run_cli(f"convert {source_directory} --out model").stdout
    added, dropped, _ = check_report_is_complete(stdout, source_pipeline.transformer, "model")
    assert added == {"temporal_down.weight", "temporal_up.weight"}
    assert dropped == set()
    changed_settings = parse_reported_names(stdout, "set")
    assert changed_settings > {"vae_mode", "wording.instruction", "temporal_conv"}

    pipeline = OpticaPipeline.from_pretrained("model")
    output = pipeline("a cat", num_frames=8, height=16, width=16, num_inference_steps=1)
    assert output.frames.shape[1] == 8
    video_directory = FIXTURES_DIRECTORY / "video_edge_cases"
    result = run_cli(f"prepare {video_directory} --recipe align --init model --out data")
    assert "start with `optica train adapt`" in result.stderr


def test_different_vae_reinitializes_input_and_output_layers(run_cli, sana_video, tmp_path):
    _, source_directory = sana_video
    torch.manual_seed(1)
    sana_fixtures.create_wan_vae().save_pretrained(tmp_path / "other")
    stdout = run_cli(f"convert {source_directory} --out model --vae other").stdout
    dropped = parse_reported_names(stdout, "dropped")
    assert dropped >= {"proj_out.bias", "patch_embedding.bias"}
    assert parse_reported_names(stdout, "added") > dropped


@pytest.mark.parametrize("flags", ["--model.mlp-ratio 4", "--model.num-layers 3"])
def test_convert_rejects_mismatched_blocks(flags, run_cli, sana_video):
    _, source_directory = sana_video
    result = run_cli(f"convert {source_directory} --out model {flags}")
    assert "does not fit the recipe's model, at transformer_blocks" in result.stderr
    assert not Path("model").exists()


@pytest.mark.parametrize("corruption_kind", sana_fixtures.CORRUPTION_KINDS)
def test_convert_names_corrupt_source_tensor(corruption_kind, run_cli, sana_image, sana_video):
    _, source_directory = sana_image
    _, vae_directory = sana_video
    shutil.copytree(source_directory, "source")
    tensor_name = sana_fixtures.corrupt_tensor(
        Path("source/transformer"), corruption_kind, "patch_embed.proj.weight"
    )
    assert tensor_name in run_cli(f"convert source --out model --vae {vae_directory}").stderr


def test_expected_tensors_match_full_size_sana_image(tmp_path):
    from diffusers import SanaTransformer2DModel

    with torch.device("meta"):
        diffusers_model = SanaTransformer2DModel(qk_norm="rms_norm_across_heads")
    diffusers_model.save_config(tmp_path)
    assert sum(parameter.numel() for parameter in diffusers_model.parameters()) == 1_604_641_952
    actual_shapes = sana_fixtures.get_tensor_shapes(get_source_meta_tensors(tmp_path))
    assert actual_shapes == sana_fixtures.get_tensor_shapes(diffusers_model.state_dict())

    config = read_config(tmp_path, allow_image_model=True)
    assert config.num_attention_heads == 20
    assert config.feed_forward_size == ModelConfig().feed_forward_size
    with pytest.raises(ValueError, match="an image model: start from it with `optica convert`"):
        OpticaTransformer.from_pretrained(tmp_path)
