"""The VAEs against diffusers' implementations, and their loading and saving."""

import json
import re

import pytest
import torch
from diffusers import AutoencoderKL, AutoencoderKLWan
from safetensors.torch import load_file, save_file

from optica import OpticaPipeline
from optica.encoders import load_vae
from optica.encoders.vae import read_compression
from optica.encoders.wan_vae import build_networks
from optica.errors import NonFiniteOutputError
from tests.utils.common import compute_relative_error
from tests.utils.layer_modifiers import PassthroughWrapper
from tests.utils.sana_fixtures import (
    CORRUPTION_KINDS,
    corrupt_tensor,
    create_dc_ae,
    create_wan_vae,
    get_latent_statistics,
    update_json_file,
)

PIXEL_LIMIT_TARGET = "optica.encoders.vae.MAX_PIXELS_PER_PASS"


@pytest.fixture
def frames():
    return torch.randint(256, (3, 16, 24, 3), dtype=torch.uint8)


@pytest.fixture(scope="module")
def diffusers_wan():
    torch.manual_seed(0)
    return create_wan_vae()


@pytest.fixture(scope="module")
def wan_directory(diffusers_wan, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wan") / "vae"
    diffusers_wan.save_pretrained(directory)
    return directory


def normalize_frames(frames):
    return frames.permute(0, 3, 1, 2) / 127.5 - 1


def assert_frames_match_images(frames, images):
    """Check that uint8 `frames` are the rounded pixel values of `images`, which are in [-1, 1]."""
    expected = (images.clamp(-1, 1).permute(0, 2, 3, 1) + 1) * 127.5
    assert expected.std() > 10
    assert frames.dtype == torch.uint8
    assert (frames - expected).abs().max() < 0.51


def test_identity_vae_is_lossless_with_fp16_latents(frames):
    vae = load_vae("pixels")
    assert torch.equal(vae.decode(vae.encode(frames).half()), frames)


def test_identity_vae_stored_names_are_pinned(tmp_path):
    """Stored models and datasets depend on these strings, whatever the class is called."""
    load_vae("pixels").save(tmp_path)
    assert json.loads((tmp_path / "vae" / "config.json").read_text()) == {"_class_name": "Pixels"}
    assert load_vae(tmp_path).identity == "pixels"


def test_decode_rejects_non_finite_output():
    with pytest.raises(NonFiniteOutputError, match="not finite"):
        load_vae("pixels").decode(torch.full((3, 1, 2, 2), torch.nan))


@pytest.mark.parametrize("has_quant_convs", [True, False])
@torch.no_grad()
def test_autoencoder_kl_matches_diffusers(has_quant_convs, frames, tmp_path, monkeypatch):
    monkeypatch.setattr(PIXEL_LIMIT_TARGET, 2 * 16 * 24)
    diffusers_vae = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 8],
        norm_num_groups=4,
        scaling_factor=0.5,
        shift_factor=0.1,
        use_quant_conv=has_quant_convs,
        use_post_quant_conv=has_quant_convs,
    ).eval()
    diffusers_vae.save_pretrained(tmp_path / "original")
    load_vae(tmp_path / "original").save(tmp_path / "copy")
    vae = load_vae(tmp_path / "copy")
    assert vae.compression == (2, 1)
    assert read_compression(tmp_path / "copy" / "vae", "image") == (2, 1)
    posterior_mean = diffusers_vae.encode(normalize_frames(frames)).latent_dist.mean
    latents = vae.encode(frames)
    assert compute_relative_error(latents, (posterior_mean.transpose(0, 1) - 0.1) * 0.5) < 1e-5
    assert_frames_match_images(vae.decode(latents), diffusers_vae.decode(posterior_mean).sample)


@torch.no_grad()
def test_autoencoder_dc_matches_diffusers(tmp_path):
    diffusers_vae = create_dc_ae()
    diffusers_vae.save_pretrained(tmp_path)
    vae = load_vae(tmp_path)
    frames = torch.randint(256, (2, 32, 64, 3), dtype=torch.uint8)
    unscaled_latents = diffusers_vae.encode(normalize_frames(frames)).latent.transpose(0, 1)
    expected = unscaled_latents * diffusers_vae.config.scaling_factor
    assert compute_relative_error(vae.encode(frames), expected) < 1e-5
    assert vae.compression == (32, 1)


@torch.no_grad()
def test_wan_image_mode_matches_diffusers_per_frame(frames, diffusers_wan, wan_directory):
    vae = load_vae(wan_directory.parent)  # as a pipeline's directory
    assert vae.channels == 16
    assert vae.compression == (8, 1)
    assert all(weight.ndim < 5 for weight in vae._decoder.parameters())

    mean, std = get_latent_statistics(diffusers_wan)
    posterior_mean = diffusers_wan.encode(normalize_frames(frames)[:, :, None]).latent_dist.mean
    expected_latents = ((posterior_mean - mean) / std)[:, :, 0].transpose(0, 1)
    assert compute_relative_error(vae.encode(frames), expected_latents) < 1e-5

    latents = torch.randn(16, 3, 2, 3)
    expected_images = diffusers_wan.decode(latents.transpose(0, 1)[:, :, None] * std + mean).sample
    assert_frames_match_images(vae.decode(latents), expected_images[:, :, 0])


@pytest.mark.parametrize("latents_per_pass", [1, 2, 100])
@torch.no_grad()
def test_wan_video_mode_matches_diffusers(
    latents_per_pass, diffusers_wan, wan_directory, monkeypatch
):
    monkeypatch.setattr(PIXEL_LIMIT_TARGET, latents_per_pass * 4 * 8 * 16)
    vae = load_vae(wan_directory, mode="video")
    mean, std = get_latent_statistics(diffusers_wan)

    frames = torch.randint(256, (81, 8, 16, 3), dtype=torch.uint8)
    video = normalize_frames(frames).transpose(0, 1)[None]
    posterior_mean = diffusers_wan.encode(video).latent_dist.mean[0]
    assert compute_relative_error(vae.encode(frames) * std + mean, posterior_mean) < 1e-5

    latents = torch.randn(16, 21, 1, 2)
    expected = diffusers_wan.decode((latents * std + mean)[None]).sample[0].transpose(0, 1)
    assert len(expected) == 81
    assert compute_relative_error(vae.decode_on_device(latents).clamp(-1, 1), expected) < 1e-5


@pytest.mark.parametrize("seed", range(4))
def test_chunked_decoding_matches_full_clip_in_constant_memory(seed, wan_directory):
    torch.manual_seed(seed)
    vae = load_vae(wan_directory, dtype=torch.float64, mode="video")
    chunk_lengths = torch.randint(1, 5, (4,)).tolist()
    latents = torch.randn(16, sum(chunk_lengths), 2, 1)
    conv_cache = {}
    images_by_chunk = []
    cache_sizes = set()
    for chunk in latents.split(chunk_lengths, dim=1):
        images_by_chunk.append(vae.decode_on_device(chunk, conv_cache))
        cache_sizes.add(sum(cached.untyped_storage().nbytes() for cached in conv_cache.values()))
    assert compute_relative_error(torch.cat(images_by_chunk), vae.decode_on_device(latents)) < 1e-7
    assert len(cache_sizes) == 1


def test_video_mode_rejects_invalid_frame_count(wan_directory, frames):
    with pytest.raises(ValueError, match="1 more than a multiple of 4, not 3: try 1 or 5"):
        load_vae(wan_directory, mode="video").encode(frames)


@pytest.mark.parametrize("is_pretrained", [True, False], ids=["dc_ae", "identity"])
def test_video_mode_rejects_image_vae(is_pretrained, tmp_path):
    if is_pretrained:
        create_dc_ae().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"only Wan2\.1's VAE has a video mode"):
        load_vae(tmp_path if is_pretrained else "pixels", mode="video")


def test_load_error_names_unsupported_class(tmp_path):
    (tmp_path / "config.json").write_text('{"_class_name": "AutoencoderKLLTX2Video"}')
    with pytest.raises(ValueError, match="holds a AutoencoderKLLTX2Video"):
        load_vae(tmp_path)


@pytest.mark.parametrize("corruption", CORRUPTION_KINDS)
def test_load_error_names_invalid_tensor(corruption, diffusers_wan, tmp_path):
    diffusers_wan.save_pretrained(tmp_path)
    key = corrupt_tensor(tmp_path, corruption, "decoder.conv_out.weight")
    with pytest.raises(ValueError, match=key):
        load_vae(tmp_path)


@pytest.mark.parametrize(
    "config_changes, message",
    [
        ({"num_res_blocks": 65}, "num_res_blocks must be from 0 to 64, not 65"),
        ({"base_dim": 10**6}, "base_dim must be from 0 to 16384, not 1000000"),
        ({"dim_mult": [1] * 17}, "dim_mult must have at most 16 entries, not 17"),
    ],
)
def test_load_rejects_oversized_config(config_changes, message, diffusers_wan, tmp_path):
    diffusers_wan.save_config(tmp_path)
    update_json_file(tmp_path / "config.json", **config_changes)
    with pytest.raises(ValueError, match=message):
        load_vae(tmp_path)


def test_fingerprint_depends_on_weights_but_not_storage(diffusers_wan, wan_directory, tmp_path):
    expected = load_vae(wan_directory).identity
    diffusers_wan.save_pretrained(tmp_path / "sharded", max_shard_size="50KB")
    assert load_vae(tmp_path / "sharded").identity == expected

    diffusers_wan.save_pretrained(tmp_path / "bf16")
    weights_path = tmp_path / "bf16" / "diffusion_pytorch_model.safetensors"
    tensors = {key: tensor.bfloat16() for key, tensor in load_file(weights_path).items()}
    save_file(tensors, weights_path)
    assert load_vae(tmp_path / "bf16").identity == expected

    tensors["quant_conv.bias"] += 1
    save_file(tensors, weights_path)
    assert load_vae(tmp_path / "bf16").identity != expected


def test_pipeline_runs_vae_in_fp32_unless_vae_dtype_is_set(sana_video):
    _, pipeline_directory = sana_video
    latents = torch.randn(16, 2, 2, 2)

    def decode_latents(**options):
        pipeline = OpticaPipeline.from_pretrained(pipeline_directory, device="cpu", **options)
        return pipeline.vae.decode_on_device(latents)

    expected = load_vae(pipeline_directory, mode="video").decode_on_device(latents)
    assert torch.equal(decode_latents(dtype=torch.bfloat16), expected)
    assert 1e-3 < compute_relative_error(decode_latents(vae_dtype=torch.bfloat16), expected) < 0.1
    with pytest.raises(ValueError, match=r"vae_dtype must be one of .*, not 'bf16'"):
        decode_latents(vae_dtype="bf16")


def test_fp32_wan_vae_runs_under_kernels_backend(wan_directory, device):
    latents = torch.randn(16, 1, 2, 2)
    actual = load_vae(wan_directory, device=device).decode_on_device(latents)
    expected = load_vae(wan_directory, dtype=torch.float64).decode_on_device(latents)
    assert compute_relative_error(actual, expected) < 1e-2  # a GPU's convs use TF32


def test_wrapped_wan_layers_are_called_and_block_saving(wan_directory, tmp_path):
    vae = load_vae(wan_directory, mode="video")
    latents = torch.randn(16, 3, 2, 2)  # three frames, so that the conv cache is read
    expected = vae.decode_on_device(latents)
    names = [name for name, _ in vae._decoder.named_modules() if name]
    called_names = set()
    for name in reversed(names):
        wrapper = PassthroughWrapper(vae._decoder.get_submodule(name))
        wrapper.register_forward_hook(lambda *_, name=name: called_names.add(name))
        vae._decoder.set_submodule(name, wrapper)
    assert torch.equal(vae.decode_on_device(latents), expected)
    assert called_names == set(names)
    with pytest.raises(ValueError, match="cannot save the VAE"):
        vae.save(tmp_path)


@pytest.mark.slow
def test_build_networks_rejects_each_hooked_diffusers_layer():
    vae = AutoencoderKLWan(
        base_dim=8, num_res_blocks=1, dim_mult=[1, 2], temperal_downsample=[True]
    )
    for name, layer in vae.named_modules():
        if list(layer.parameters(recurse=False)):
            message = re.escape(name.partition(".")[2] or name)
            with layer.register_forward_hook(print), pytest.raises(ValueError, match=message):
                build_networks(vae, video_mode=True)
