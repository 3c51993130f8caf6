"""The encoders on the GPU if there is one, and otherwise on the emulated kernels.

GPU validation runs this file, and does not require diffusers or transformers.
"""

import pytest
import torch

from optica.encoders import load_text_encoder, load_vae, wan_vae
from optica.ops import launch
from optica.ops.backend import use_backend
from optica.ops.checks import compare
from tests.utils.common import compute_relative_error


def create_diffusers_vae(**config_changes):
    return pytest.importorskip("diffusers").AutoencoderKLWan(base_dim=8, **config_changes)


@pytest.mark.parametrize("mode, frame_count", [("image", 1), ("video", 5)])
def test_wan_vae_kernel_matches_reference(mode, frame_count, device, tmp_path):
    create_diffusers_vae(num_res_blocks=1).save_pretrained(tmp_path)
    latents = torch.randn(16, 2, 2, 3)
    frames = torch.randint(256, (frame_count, 16, 24, 3), generator=torch.manual_seed(0)).byte()

    def decode_and_encode(dtype):
        vae = load_vae(tmp_path, dtype=dtype, device=device, mode=mode)
        return vae.decode_on_device(latents), vae.encode(frames)

    with use_backend("reference"):
        references = decode_and_encode(torch.bfloat16)
        exact_outputs = decode_and_encode(torch.float64)
    outputs = decode_and_encode(torch.bfloat16)
    for actual, reference, exact in zip(outputs, references, exact_outputs, strict=True):
        compare(actual, reference, exact)


def test_cudnn_channel_padding_preserves_output():
    _, decoder = wan_vae.build_networks(create_diffusers_vae(num_res_blocks=1), video_mode=True)
    decoder.double()
    chunks = torch.randn(3, 1, 16, 2, 3).double()

    @torch.no_grad()
    def decode_chunks(conv_cache):
        with use_backend("reference"):
            return torch.cat([decoder(chunk, conv_cache) for chunk in chunks])

    expected = decode_chunks(conv_cache={})
    wan_vae.pad_for_cudnn(decoder)
    conv_cache = {}
    assert compute_relative_error(decode_chunks(conv_cache), expected) < 1e-12
    padded_conv_count = sum(frames.shape[-1] == 64 for frames in conv_cache.values())
    assert padded_conv_count == 20


@pytest.mark.parametrize("model_name", ["gemma2", "t5"])
def test_offloaded_text_encoder_holds_no_weights_on_device(model_name, device, tmp_path):
    pytest.importorskip("transformers")
    from tests.utils.transformers_fixtures import TEXT_MODEL_FACTORIES, save_tokenizer

    TEXT_MODEL_FACTORIES[model_name]().save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    expected = load_text_encoder(tmp_path, device=device).encode("a red ball")
    encoder = load_text_encoder(tmp_path, device=device, offload=True)
    assert compute_relative_error(encoder.encode("a red ball"), expected) < 1e-6
    assert all(weight.is_meta for weight in encoder._model.parameters())


@pytest.mark.parametrize(
    "mode, latent_frame_count", [("image", 1), pytest.param("video", 2, marks=pytest.mark.gpu)]
)
def test_wan_vae_activations_stay_channels_last(
    mode, latent_frame_count, device, tmp_path, monkeypatch
):
    """Video mode needs a GPU, since a CPU's small 3-D convs always return channels first."""
    create_diffusers_vae().save_pretrained(tmp_path)
    vae = load_vae(tmp_path, dtype=torch.bfloat16, device=device, mode=mode)
    make_contiguous_aligned = launch.make_contiguous_aligned
    copy_flags = []

    def record_copy(tensor):
        result = make_contiguous_aligned(tensor)
        copy_flags.append(result is not tensor)
        return result

    monkeypatch.setattr(launch, "make_contiguous_aligned", record_copy)
    vae.encode(vae.decode(torch.randn(16, latent_frame_count, 2, 3)))
    assert len(copy_flags) > 100
    assert not any(copy_flags)
