"""Strict loading and weight variants, for the transformer, the VAE and `optica convert`."""

import copy
import shutil

import pytest
import torch

from optica import OpticaPipeline, OpticaTransformer
from optica.encoders import load_vae
from tests.utils.common import create_random_model
from tests.utils.sana_fixtures import create_video_transformer, edit_shard

WEIGHT_NAMES = {"transformer": "proj_out.weight", "vae": "decoder.conv_out.weight"}


@pytest.fixture
def model_directory(sana_video, tmp_path):
    _, source_directory = sana_video
    return shutil.copytree(source_directory, tmp_path / "model")


@pytest.fixture(params=["from_pretrained", "convert"])
def get_load_error(request, model_directory, run_cli):
    def load_and_get_error():
        if request.param == "convert":
            result = run_cli(f"convert {model_directory} --out converted")
            assert result.exit_code != 0
            return result.stderr
        with pytest.raises(ValueError) as raised:
            OpticaPipeline.from_pretrained(model_directory)
        return str(raised.value)

    return load_and_get_error


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
@pytest.mark.parametrize("component, name", WEIGHT_NAMES.items())
def test_quantized_weight_is_rejected(component, name, dtype, model_directory, get_load_error):
    edit_shard(
        model_directory / component, name, lambda tensors: tensors | {name: tensors[name].to(dtype)}
    )
    assert f"quantized or integer weights: {name}" in get_load_error()


@pytest.mark.parametrize("component, name", WEIGHT_NAMES.items())
def test_error_names_scale_of_fp8_weight(component, name, model_directory, get_load_error):
    def quantize_weights(tensors):
        weight = tensors[name].to(torch.float8_e4m3fn)
        return tensors | {name: weight, f"{name}_scale": torch.ones(1)}

    edit_shard(model_directory / component, name, quantize_weights)
    assert f"with the scales {name}_scale." in get_load_error()


@pytest.mark.parametrize("component, name", WEIGHT_NAMES.items())
def test_error_names_unused_tensor_in_shard(component, name, model_directory, get_load_error):
    edit_shard(
        model_directory / component, name, lambda tensors: tensors | {"extra.alpha": torch.ones(1)}
    )
    assert "extra.alpha" in get_load_error()


@pytest.mark.parametrize("component, name", WEIGHT_NAMES.items())
def test_error_names_compile_prefix(component, name, model_directory, get_load_error):
    def add_prefix(tensors):
        return {f"_orig_mod.{key}": tensor for key, tensor in tensors.items()}

    edit_shard(model_directory / component, name, add_prefix)
    assert "the prefix '_orig_mod.'" in get_load_error()


def test_tensor_in_two_shards_is_rejected(tmp_path):
    create_random_model().save_pretrained(tmp_path, max_shard_size="20KB")
    edit_shard(
        tmp_path,
        "patch_embedding.bias",
        lambda tensors: tensors | {"proj_out.bias": torch.ones(16)},
    )
    with pytest.raises(ValueError, match=r"proj_out\.bias is in both"):
        OpticaTransformer.from_pretrained(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, "torch.float32"])
def test_unsupported_dtype_is_rejected(dtype, tmp_path):
    model = create_random_model()
    with pytest.raises(ValueError, match="dtype must be one of"):
        model.save_pretrained(tmp_path, dtype)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="dtype must be one of"):
        OpticaTransformer.from_pretrained(tmp_path, dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize("max_shard_size", ["1GB", "100KB"])
def test_variant_weights_load_and_round_trip(max_shard_size, sana_video, model_directory, tmp_path):
    def generate_frames(directory):
        options = {"num_frames": 5, "height": 16, "width": 16, "num_inference_steps": 2, "seed": 0}
        return OpticaPipeline.from_pretrained(directory)("a red ball", **options).frames

    diffusers_pipeline, source_directory = sana_video
    for component in WEIGHT_NAMES:
        shutil.rmtree(model_directory / component)
        model = copy.deepcopy(getattr(diffusers_pipeline, component))
        model.save_pretrained(
            model_directory / component, variant="fp32", max_shard_size=max_shard_size
        )
        model.half().save_pretrained(model_directory / component, variant="fp16")
    expected = generate_frames(source_directory)
    assert torch.equal(generate_frames(model_directory), expected)
    OpticaPipeline.from_pretrained(model_directory).save_pretrained(tmp_path / "copy")
    assert torch.equal(generate_frames(tmp_path / "copy"), expected)
    assert list((tmp_path / "copy").rglob("*.fp*")) == []
    assert load_vae(model_directory).identity == load_vae(source_directory).identity


def test_default_weights_take_precedence_over_variant(tmp_path):
    default_model = create_video_transformer()
    default_model.save_pretrained(tmp_path)
    create_video_transformer().save_pretrained(tmp_path, variant="fp32")
    loaded_model = OpticaTransformer.from_pretrained(tmp_path)
    assert torch.equal(loaded_model.proj_out.weight, default_model.proj_out.weight)


def test_error_names_unsupported_variant(tmp_path):
    create_video_transformer().save_pretrained(tmp_path, variant="ema")
    with pytest.raises(ValueError, match=r"diffusion_pytorch_model\.ema\.safetensors"):
        OpticaTransformer.from_pretrained(tmp_path)
