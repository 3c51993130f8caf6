"""The tiny autoencoder against a plain implementation, and its loading and saving.

The test of the released weights needs OPTICA_TINY_VAE_CASE: a directory with taew2_1.safetensors
and case.safetensors, which holds the results of the author's code.
"""

import os
import re
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import optica
from optica.encoders import tiny_weights
from optica.encoders.fingerprint import fingerprint_model
from optica.encoders.vae import TinyVAE, read_compression
from optica.encoders.vae_loading import (
    get_vae_compression,
    has_wan_latents,
    is_tiny_replacement,
    list_vae_modes,
)
from optica.errors import CheckpointError, ConfigError, InputError, NonFiniteOutputError
from optica.ops.backend import use_backend
from optica.ops.checks import compare
from optica.profiling.cost_counter import count_call_costs
from optica.utils.filesystem import write_json
from optica.utils.safetensors_io import DIFFUSERS_WEIGHTS_NAME
from tests.utils.common import compute_relative_error
from tests.utils.layer_modifiers import PassthroughWrapper
from tests.utils.tiny_vae_reference import decode_clip, encode_clip

CASE_DIRECTORY = os.environ.get("OPTICA_TINY_VAE_CASE")
PIXEL_LIMIT_TARGET = "optica.encoders.vae.TINY_MAX_PIXELS_PER_PASS"
WAN_CONFIG = {
    "_class_name": "AutoencoderKLWan",
    "dim_mult": [1, 2, 4, 4],
    "temperal_downsample": [False, True, True],
}


def create_vae(weights, mode, dtype=torch.float64, device="cpu"):
    return TinyVAE(weights, dtype=dtype, device=torch.device(device), mode=mode)


def create_frames(frame_count, height=16, width=24):
    return torch.randint(256, (frame_count, height, width, 3), dtype=torch.uint8)


@pytest.fixture(scope="module")
def weights():
    """Random weights, with which few pixels are clamped."""
    weights = tiny_weights.create_random_weights()
    weights["decoder.22.weight"] /= 20
    weights["decoder.22.bias"] += 0.5
    return {name: weight.half() for name, weight in weights.items()}


@pytest.fixture(scope="module")
def exact_weights(weights):
    return {name: weight.double() for name, weight in weights.items()}


@pytest.fixture(scope="module")
def weights_path(weights, tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny") / "taew2_1.safetensors"
    save_file(weights, path)
    return path


@pytest.fixture(scope="module")
def video_vae(weights):
    return create_vae(weights, "video")


@pytest.fixture(scope="module")
def image_vae(weights):
    return create_vae(weights, "image")


@pytest.mark.skipif(not CASE_DIRECTORY, reason="OPTICA_TINY_VAE_CASE is not set")
@pytest.mark.parametrize("mode, prefix", [("video", ""), ("image", "image_")])
def test_released_weights_match_stored_case(mode, prefix):
    case = load_file(Path(CASE_DIRECTORY, "case.safetensors"))
    latents = case[f"{prefix}latents"]
    vae = optica.load_vae(Path(CASE_DIRECTORY, "taew2_1.safetensors"), mode=mode)
    pixels = (vae.decode_on_device(latents.transpose(0, 1)) + 1) / 2
    assert (pixels - case[f"{prefix}decoded"]).abs().max() < 1e-4

    # The case's frames are not multiples of 1 / 255, so they bypass `encode`, which takes uint8.
    frames = case["frames"][: len(pixels)].permute(0, 2, 3, 1)
    actual_latents = vae._encode_in_chunks(frames, max_value=1).transpose(0, 1)
    assert (actual_latents - latents).abs().max() < 1e-4


@pytest.mark.parametrize("frame_count, latents_per_pass", [(1, 1), (13, 1), (13, 100)])
def test_video_mode_matches_reference(
    frame_count, latents_per_pass, video_vae, exact_weights, monkeypatch
):
    monkeypatch.setattr(PIXEL_LIMIT_TARGET, latents_per_pass * 4 * 16 * 24)
    frames = create_frames(frame_count)
    expected_latents = encode_clip(exact_weights, frames.permute(0, 3, 1, 2).double() / 255)
    latents = video_vae.encode(frames)
    assert latents.dtype == torch.float32
    torch.testing.assert_close(latents, expected_latents.transpose(0, 1).float())

    expected_pixels = decode_clip(exact_weights, latents.transpose(0, 1).double())
    assert ((expected_pixels > 0) & (expected_pixels < 1)).double().mean() > 0.9
    images = video_vae.decode_on_device(latents)
    torch.testing.assert_close(images, (2 * expected_pixels - 1).float(), rtol=0, atol=1e-7)


def test_image_mode_matches_reference_on_one_frame_clips(image_vae, exact_weights, monkeypatch):
    monkeypatch.setattr(PIXEL_LIMIT_TARGET, 2 * 16 * 24)
    frames = create_frames(3)
    clips = frames.permute(0, 3, 1, 2)[:, None].double() / 255
    expected_latents = torch.cat([encode_clip(exact_weights, clip) for clip in clips])
    torch.testing.assert_close(image_vae.encode(frames), expected_latents.transpose(0, 1).float())

    latents = 4 * torch.randn(3, 16, 2, 3).double()
    expected_pixels = torch.cat([decode_clip(exact_weights, latent[None]) for latent in latents])
    conv_cache = {}
    images = image_vae.decode_on_device(latents.transpose(0, 1), conv_cache)
    torch.testing.assert_close(images, (2 * expected_pixels - 1).float(), rtol=0, atol=1e-7)
    assert conv_cache == {}


@pytest.mark.parametrize("chunk_lengths", [(1, 1, 3, 1), (3, 2, 1)], ids=str)
def test_chunked_decoding_matches_full_clip_in_constant_memory(chunk_lengths, video_vae):
    latents = torch.randn(16, sum(chunk_lengths), 1, 2)
    conv_cache = {}
    images_by_chunk = []
    cache_sizes = set()
    for chunk in latents.split(chunk_lengths, dim=1):
        images_by_chunk.append(video_vae.decode_on_device(chunk, conv_cache))
        cache_sizes.add(sum(cached.untyped_storage().nbytes() for cached in conv_cache.values()))
    expected = video_vae.decode_on_device(latents)
    assert compute_relative_error(torch.cat(images_by_chunk), expected) < 1e-7
    assert len(cache_sizes) == 1


def test_bf16_kernels_match_reference(weights, video_vae, device):
    vae = create_vae(weights, "video", torch.bfloat16, device)
    latents = torch.randn(16, 2, 1, 2)
    with use_backend("reference"):
        reference = vae.decode_on_device(latents).cpu()
        exact = video_vae.decode_on_device(latents).double()
    compare(vae.decode_on_device(latents).cpu(), reference, exact)


@pytest.mark.parametrize(
    "mode, latent_count, frame_count, max_gflops, max_megabytes",
    [("video", 3, 9, 131, 950), ("image", 5, 5, 301, 2000)],
)
def test_decoding_cost_per_480p_frame(mode, latent_count, frame_count, max_gflops, max_megabytes):
    """Without the folds, a frame takes about 440 GFLOP in image mode, and 181 in this video."""
    vae = create_vae(tiny_weights.create_random_weights("meta"), mode, torch.bfloat16, "meta")
    latents = torch.empty(16, latent_count, 60, 104, device="meta")
    with use_backend("kernels"):
        cost = count_call_costs(lambda: vae.decode_on_device(latents))
    assert 0.9 * max_gflops < cost.flops / frame_count / 1e9 <= max_gflops
    assert cost.bytes / frame_count / 1e6 <= max_megabytes


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_decode_rejects_non_finite_latents(value, image_vae):
    latents = torch.zeros(16, 1, 1, 1)
    latents[3] = value
    with pytest.raises(NonFiniteOutputError):
        image_vae.decode(latents)


@pytest.mark.parametrize(
    "frames, message",
    [
        (create_frames(4), "1 more than a multiple of 4, not 4: try 1 or 5"),
        (create_frames(0), "1 more than a multiple of 4, not 0"),
        (create_frames(1, width=20), "width must be a positive multiple of 8, not 20"),
        (create_frames(1).float(), "a uint8 tensor .* not torch.float32"),
        (create_frames(1).movedim(3, 1), r"not torch.uint8 \(1, 3, 16, 24\)"),
        (create_frames(1).numpy(), "a uint8 tensor .* not a ndarray"),
    ],
    ids=["frame_count", "empty", "width", "dtype", "channels_first", "numpy"],
)
def test_encode_rejects_invalid_frames(frames, message, video_vae):
    with pytest.raises(InputError, match=message):
        video_vae.encode(frames)


@pytest.mark.parametrize("shape", [(2, 16, 1, 1), (1, 16, 1, 1, 1), (16, 0, 1, 1)], ids=str)
def test_decode_rejects_misshapen_latents(shape, video_vae):
    with pytest.raises(InputError, match=re.escape(f"not torch.float32 {shape}")):
        video_vae.decode(torch.zeros(shape))


def test_wrapped_layers_are_called_and_block_saving(weights, tmp_path):
    vae = create_vae(weights, "video", torch.float32)
    frames = create_frames(5, height=8, width=8)
    expected = vae.decode_on_device(vae.encode(frames))
    wrappers = set()
    called_wrappers = set()
    for network in (vae._encoder, vae._decoder):
        for name, layer in reversed(list(network.named_modules())):
            if name and not isinstance(layer, nn.ModuleList):
                wrapper = PassthroughWrapper(layer)
                wrapper.register_forward_hook(lambda module, *_: called_wrappers.add(module))
                network.set_submodule(name, wrapper)
                wrappers.add(wrapper)
    assert torch.equal(vae.decode_on_device(vae.encode(frames)), expected)
    unused_wrapper = vae._decoder.stage3.inner.blocks[2].inner.first_step_conv1  # a dropped frame's
    assert called_wrappers == wrappers - {unused_wrapper}
    with pytest.raises(ConfigError, match="cannot save the VAE"):
        vae.save(tmp_path)


def test_saved_copy_has_same_tensors_and_identity(weights, weights_path, tmp_path):
    vae = optica.load_vae(weights_path, dtype=torch.bfloat16)
    vae.save(tmp_path)
    saved_path = tmp_path / "vae" / DIFFUSERS_WEIGHTS_NAME
    saved_weights = load_file(saved_path)
    assert all(torch.equal(saved_weights[name], weight) for name, weight in weights.items())
    assert optica.load_vae(tmp_path).identity == vae.identity == fingerprint_model(saved_path)
    assert read_compression(tmp_path / "vae", "video") == (8, 4)

    changed_weights = weights | {"decoder.22.bias": weights["decoder.22.bias"] + 1}
    assert create_vae(changed_weights, "image", torch.float32).identity != vae.identity

    write_json(tmp_path / "vae" / "config.json", {"_class_name": "TinyAutoencoder", "width": 32})
    with pytest.raises(CheckpointError, match="unknown keys: width"):
        optica.load_vae(tmp_path)


@pytest.fixture
def hub_cache(weights_path, tmp_path, monkeypatch):
    """An offline hub cache with the released repository, whose config.json is not a VAE's."""
    repository = tmp_path / "models--lightx2v--Autoencoders"
    commit = "a" * 40
    snapshot = repository / "snapshots" / commit
    write_json(snapshot / "config.json", {})
    (snapshot / weights_path.name).symlink_to(weights_path)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return tmp_path


@pytest.mark.parametrize("name", ["tiny", "lightx2v/Autoencoders"])
def test_load_from_hub_cache(name, hub_cache):
    vae = optica.load_vae(name, mode="video", cache_dir=hub_cache, local_files_only=True)
    assert isinstance(vae, TinyVAE)
    assert vae.compression == (8, 4)


def test_failed_download_says_how_to_pass_file(hub_cache):
    with pytest.raises(CheckpointError, match=r"pass the path of taew2_1\.safetensors"):
        optica.load_vae("tiny", cache_dir=hub_cache / "empty", local_files_only=True)
    next(hub_cache.rglob("taew2_1.safetensors")).unlink()
    with pytest.raises(CheckpointError, match=r"pass the path of taew2_1\.safetensors"):
        optica.load_vae("tiny", cache_dir=hub_cache, local_files_only=True)


def test_metadata_needs_no_download(weights_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    for name in ("tiny", weights_path, weights_path.parent):
        assert list_vae_modes(name) == ["image", "video"]
        assert get_vae_compression(name, "image") == (8, 1)
        assert get_vae_compression(name, "video") == (8, 4)


@pytest.mark.parametrize(
    "config_changes, expected",
    [
        ({}, True),
        ({"latents_std": [1.0] * 16}, False),
        ({"latents_mean": [0.0] * 48}, False),
        ({"latents_mean": None}, False),
        ({"temperal_downsample": [False, False, True]}, False),
        ({"_class_name": "AutoencoderKL"}, False),
    ],
    ids=str,
)
def test_wan_latents_are_detected_from_config(config_changes, expected, tmp_path):
    write_json(tmp_path / "vae" / "config.json", WAN_CONFIG | config_changes)
    assert has_wan_latents(tmp_path) == expected
    assert is_tiny_replacement(tmp_path, "tiny") == expected
    assert not is_tiny_replacement(tmp_path, tmp_path)


@pytest.mark.parametrize(
    "name, tensor, message",
    [
        ("decoder.22.bias", None, "lacks decoder.22.bias"),
        ("decoder.20.bias", torch.zeros(64), "tensors that its config does not: decoder.20.bias"),
        ("decoder.22.bias", torch.zeros(12), r"wrong shape for decoder.22.bias \(12,\)"),
        ("decoder.22.bias", torch.zeros(3, dtype=torch.int8), "quantized or integer weights"),
        ("decoder.22.bias", torch.full((3,), torch.nan), "NaN or infinite values in decoder.22"),
    ],
    ids=["missing", "unused", "misshapen", "quantized", "nan"],
)
def test_load_error_names_invalid_tensor(name, tensor, message, weights, tmp_path):
    tensors = {key: value for key, value in (weights | {name: tensor}).items() if value is not None}
    save_file(tensors, tmp_path / "tiny.safetensors")
    with pytest.raises(CheckpointError, match=message):
        optica.load_vae(tmp_path / "tiny.safetensors")


def test_load_rejects_other_files_and_modes(weights_path, tmp_path):
    save_file({"conv1.weight": torch.zeros(1)}, tmp_path / "wan.safetensors")
    (tmp_path / "taew2_1.pth").write_bytes(b"pickle")
    (tmp_path / "truncated.safetensors").write_bytes(weights_path.read_bytes()[:20_000])
    for file_name, message in (
        ("wan.safetensors", "is not a tiny VAE"),
        ("taew2_1.pth", "the tiny VAE's safetensors file"),
        ("truncated.safetensors", "is damaged"),
        ("missing.safetensors", "does not exist"),
    ):
        with pytest.raises(CheckpointError, match=message):
            optica.load_vae(tmp_path / file_name)
    with pytest.raises(ConfigError, match="mode must be one of image, video, not 'clip'"):
        optica.load_vae(weights_path, mode="clip")
