"""Saving and loading the transformer, in Optica's format and in diffusers' SANA-Video format."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from optica import OpticaTransformer
from optica.model.serialization import WEIGHTS_NAME, read_config
from tests.utils.common import (
    FIXTURES_DIRECTORY,
    SMALL_CONFIG,
    compute_relative_error,
    create_random_inputs,
    create_random_model,
)
from tests.utils.sana_fixtures import (
    create_video_transformer,
    edit_shard,
    get_tensor_shapes,
    update_json_file,
)


@pytest.fixture
def model_directory(tmp_path):
    create_random_model().save_pretrained(tmp_path)
    return tmp_path


def read_json(path):
    return json.loads(path.read_text())


def assert_identical(actual_tensors, expected_tensors):
    torch.testing.assert_close(actual_tensors, expected_tensors, rtol=0, atol=0)


def test_save_reproduces_format_version_1(tmp_path):
    source_directory = FIXTURES_DIRECTORY / "conformance" / "crp-chunk1"
    OpticaTransformer.from_pretrained(source_directory).save_pretrained(tmp_path)
    assert read_json(tmp_path / "config.json") == read_json(source_directory / "config.json")
    assert_identical(load_file(tmp_path / WEIGHTS_NAME), load_file(source_directory / WEIGHTS_NAME))


def test_load_casts_to_dtype(model_directory):
    model = OpticaTransformer.from_pretrained(model_directory, dtype=torch.bfloat16)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert model.config == SMALL_CONFIG


@pytest.mark.parametrize(
    "edit, message",
    [
        (
            lambda tensors: {k: v for k, v in tensors.items() if k != "proj_out.bias"},
            "lacks proj_out.bias",
        ),
        (lambda tensors: tensors | {"extra": torch.ones(1)}, "does not: extra"),
        (lambda tensors: tensors | {"proj_out.bias": torch.ones(3)}, r"proj_out.bias \(3,\)"),
    ],
    ids=["missing", "extra", "misshapen"],
)
def test_load_error_names_invalid_tensor(model_directory, edit, message):
    edit_shard(model_directory, "proj_out.bias", edit)
    with pytest.raises(ValueError, match=message):
        OpticaTransformer.from_pretrained(model_directory)


def test_load_error_names_truncated_file(model_directory):
    weights_path = model_directory / WEIGHTS_NAME
    weights_path.write_bytes(weights_path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="safetensors is damaged"):
        OpticaTransformer.from_pretrained(model_directory)


@pytest.mark.parametrize(
    "config_changes, message",
    [
        ({"chunk_sise": 2}, "unknown key chunk_sise: did you mean chunk_size"),
        ({"chunk_size": "2"}, "chunk_size must be an integer or null"),
        ({"chunk_size": 0}, "chunk_size must be from 1 to 65,536, not 0"),
        ({"compose": 1}, "compose must be true or false"),
        ({"softmax_layers": [2]}, "from 0 to 1"),
        ({"patch_size": [2, 2, 2]}, "group frames with temporal_patch"),
        ({"prediction_type": "noise"}, "x0 or velocity"),
        ({"cross_attention_dim": 64}, "cross_attention_dim must be 32"),
        ({"format_version": 2}, "upgrade Optica"),
        ({"_class_name": "FluxTransformer2DModel"}, "is for a FluxTransformer2DModel"),
    ],
)
def test_load_error_names_invalid_config_field(model_directory, config_changes, message):
    update_json_file(model_directory / "config.json", **config_changes)
    with pytest.raises(ValueError, match=message):
        OpticaTransformer.from_pretrained(model_directory)


def test_resharding_leaves_no_stale_files(tmp_path):
    """Each save overwrites the previous one, which has a different set of files."""
    saves = [(None, False), ("20KB", True), ("50KB", True), ("1GB", False)]
    for max_shard_size, is_sharded in saves:
        model = create_random_model()
        model.save_pretrained(tmp_path, max_shard_size=max_shard_size)
        loaded_model = OpticaTransformer.from_pretrained(tmp_path)
        assert_identical(loaded_model.state_dict(), model.state_dict())
        weight_files = {WEIGHTS_NAME}
        if is_sharded:
            index_name = f"{WEIGHTS_NAME}.index.json"
            shard_names = set(read_json(tmp_path / index_name)["weight_map"].values())
            assert len(shard_names) > 2
            weight_files = {index_name, *shard_names}
        assert {path.name for path in tmp_path.iterdir()} == {"config.json", *weight_files}


def test_save_does_not_overwrite_diffusers_model(tmp_path):
    create_video_transformer().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds a SanaVideoTransformer3DModel"):
        OpticaTransformer.from_pretrained(tmp_path).save_pretrained(tmp_path)


@pytest.mark.parametrize(
    "create_model, prefers_shards",
    [(create_random_model, False), (create_video_transformer, True)],
    ids=["optica", "diffusers"],
)
def test_load_resolves_single_file_beside_shards(create_model, prefers_shards, tmp_path):
    """Each format follows the precedence of the library that saved it."""
    unsharded_model = create_model()
    unsharded_model.save_pretrained(tmp_path / "unsharded")
    sharded_model = create_model()
    sharded_model.save_pretrained(tmp_path / "mixed", max_shard_size="20KB")
    shutil.move(tmp_path / "unsharded" / WEIGHTS_NAME, tmp_path / "mixed")
    expected_model = sharded_model if prefers_shards else unsharded_model
    loaded_model = OpticaTransformer.from_pretrained(tmp_path / "mixed")
    assert torch.equal(loaded_model.proj_out.weight, expected_model.proj_out.weight)


@pytest.mark.parametrize("head_dim", [16, 112])
def test_sharded_sana_video_transformer_matches_diffusers(head_dim, tmp_path):
    from diffusers import SanaVideoTransformer3DModel

    diffusers_model = SanaVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=head_dim,
        num_cross_attention_heads=2,
        cross_attention_head_dim=head_dim,
        cross_attention_dim=2 * head_dim,
        caption_channels=12,
    ).eval()
    diffusers_model.save_pretrained(tmp_path, max_shard_size="100KB")
    model = OpticaTransformer.from_pretrained(tmp_path)
    inputs = create_random_inputs(model.config)
    inputs["sigma"] = torch.tensor([[0.25], [0.75]]).expand(2, 5)
    (expected,) = diffusers_model(
        inputs["noisy"],
        encoder_hidden_states=inputs["text"],
        encoder_attention_mask=inputs["text_mask"],
        timestep=1000 * inputs["sigma"][:, 0],
        return_dict=False,
    )
    assert compute_relative_error(model(**inputs).final, expected) < 1e-4


def test_load_rejects_sana_guidance_embedding(tmp_path):
    create_video_transformer().save_pretrained(tmp_path)
    update_json_file(tmp_path / "config.json", guidance_embeds=True)
    with pytest.raises(ValueError, match="with guidance_embeds is not supported"):
        OpticaTransformer.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "class_name, expected_chunk_size",
    [("SanaVideoTransformer3DModel", None), ("SanaVideoCausalTransformer3DModel", 10)],
)
def test_sana_2b_state_dict_shapes_match_diffusers(class_name, expected_chunk_size, tmp_path):
    from diffusers import SanaVideoTransformer3DModel

    with torch.device("meta"):
        diffusers_model = SanaVideoTransformer3DModel(mlp_ratio=3.0)
    diffusers_model.save_config(tmp_path)
    update_json_file(tmp_path / "config.json", _class_name=class_name)
    model = OpticaTransformer.create_on_meta(read_config(tmp_path))
    assert get_tensor_shapes(model.state_dict()) == get_tensor_shapes(diffusers_model.state_dict())
    assert sum(parameter.numel() for parameter in model.parameters()) == 2_056_862_144
    assert model.config.chunk_size == expected_chunk_size
