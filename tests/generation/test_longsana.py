"""LongSANA, against its sampler as NVlabs/Sana describes it, run on diffusers' layers."""

import copy
import gc
import shutil
from itertools import pairwise

import pytest
import torch
from diffusers import SanaPipeline

from optica import OpticaPipeline, OpticaTransformer, rollout
from optica.generation.serialization import read_pipeline_metadata
from tests.generation.helpers import CallCounter
from tests.utils import sana_fixtures
from tests.utils.common import compute_relative_error

TIMESTEPS = (1000, 960, 889, 727)
CHUNK_SIZE = 10
SIZE = {"height": 32, "width": 48}


class CachedSanaTransformer:
    """diffusers' bidirectional transformer, with its layers patched to carry a history."""

    def __init__(self, transformer):
        self.model = copy.deepcopy(transformer)
        self.attention_states = {}
        self.last_conv_inputs = {}
        self.updates_cache = False
        self.compute_full_rope = self.model.rope.forward
        self.model.rope.forward = self.compute_chunk_rope
        for block in self.model.transformer_blocks:
            block.attn1.processor = self.compute_attention
            block.ff.conv_temp.register_forward_hook(self.add_conv_history)

    def __call__(self, latents, start_frame, timestep, text, mask, updates_cache=False):
        self.start_frame = start_frame
        self.updates_cache = updates_cache
        cos, sin = self.compute_chunk_rope(latents)
        self.rotation = torch.complex(cos.float(), sin.float())
        timesteps = torch.tensor([timestep])
        return self.model(latents, text, timesteps, encoder_attention_mask=mask).sample

    def compute_chunk_rope(self, latents):
        *_, frame_count, height, width = latents.shape
        video = latents.new_empty(1, 1, self.start_frame + frame_count, height, width)
        start_token = self.start_frame * height * width // 4
        return [table[:, start_token:, :, ::2] for table in self.compute_full_rope(video)]

    def apply_rope(self, tensor):
        pairs = torch.view_as_complex(tensor.unflatten(3, (-1, 2)))
        return torch.view_as_real(pairs * self.rotation).flatten(3)

    def compute_attention(self, attention, hidden_states, rotary_emb=None, **_):
        head_shape = (attention.heads, -1)
        q = attention.norm_q(attention.to_q(hidden_states)).relu().unflatten(2, head_shape)
        k = attention.norm_k(attention.to_k(hidden_states)).relu().unflatten(2, head_shape)
        v = attention.to_v(hidden_states).unflatten(2, head_shape)
        state, key_sum = self.attention_states.get(attention, (0, 0))
        state = state + torch.einsum("bnhk,bnhv->bhkv", self.apply_rope(k), v)
        key_sum = key_sum + k.sum(1)
        if self.updates_cache:
            self.attention_states[attention] = state, key_sum
        denominator = torch.einsum("bnhk,bhk->bnh", q, key_sum)[..., None] + 1e-15
        output = torch.einsum("bnhk,bhkv->bnhv", self.apply_rope(q), state) / denominator
        return attention.to_out[0](output.flatten(2).to(hidden_states.dtype))

    def add_conv_history(self, conv, inputs, output):
        """Pad on the left with the previous chunk's last frame. The right padding stays zero."""
        if conv in self.last_conv_inputs:
            left_weight = conv.weight[:, :, 0, 0]
            output[:, :, 0] += torch.einsum("oi,bin->bon", left_weight, self.last_conv_inputs[conv])
        if self.updates_cache:
            self.last_conv_inputs[conv] = inputs[0][:, :, -1]
        return output


@torch.no_grad()
def run_reference_sampler(diffusers_pipeline, prompt, noise, generator):
    uniform_sigmas = torch.linspace(1, 0, 1001)[:-1]
    sigmas = 7 * uniform_sigmas / (1 + 6 * uniform_sigmas)
    sigma_by_timestep = {
        timestep: sigmas[(1000 * sigmas - timestep).abs().argmin()] for timestep in TIMESTEPS
    }
    instruction = sana_fixtures.get_default_instruction(SanaPipeline)
    text, mask, *_ = diffusers_pipeline.encode_prompt(
        prompt, do_classifier_free_guidance=False, complex_human_instruction=instruction
    )
    model = CachedSanaTransformer(diffusers_pipeline.transformer)
    frame_count = noise.shape[2]
    first_chunk_size = CHUNK_SIZE + frame_count % CHUNK_SIZE
    boundaries = [0, *range(first_chunk_size, frame_count, CHUNK_SIZE), frame_count]
    chunks = []
    for start, stop in pairwise(boundaries):
        latents = noise[:, :, start:stop]
        for timestep, next_timestep in pairwise([*TIMESTEPS, None]):
            velocity = model(latents, start, timestep, text, mask)
            latents = latents - sigma_by_timestep[timestep] * velocity
            if next_timestep is not None:
                frame_major_shape = latents.transpose(1, 2).shape
                fresh_noise = torch.randn(frame_major_shape, generator=generator).transpose(1, 2)
                next_sigma = sigma_by_timestep[next_timestep]
                latents = (1 - next_sigma) * latents + next_sigma * fresh_noise
        model(latents, start, 0, text, mask, updates_cache=True)
        chunks.append(latents)
    return torch.cat(chunks, dim=2)


@pytest.fixture(scope="module")
def model_directory(sana_video, tmp_path_factory):
    _, sana_directory = sana_video
    return sana_fixtures.copy_as_longsana(sana_directory, tmp_path_factory.mktemp("longsana"))


@pytest.fixture(scope="module")
def pipeline(model_directory):
    return OpticaPipeline.from_pretrained(model_directory, device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("head_dim, latent_frame_count", [(16, 7), (16, 20), (16, 45), (112, 31)])
@torch.no_grad()
def test_pipeline_matches_reference_sampler(head_dim, latent_frame_count, tmp_path):
    diffusers_pipeline = sana_fixtures.save_video_pipeline(tmp_path / "video", head_dim)
    directory = sana_fixtures.copy_as_longsana(tmp_path / "video", tmp_path / "long")
    pipeline = OpticaPipeline.from_pretrained(directory, device="cpu")
    noise = torch.randn(1, 16, latent_frame_count, 4, 6)
    kwargs = {"num_frames": 4 * latent_frame_count - 3, "latents": noise, "seed": 5, **SIZE}

    expected_latents = run_reference_sampler(
        diffusers_pipeline, "a cat motion score: 10.", noise, torch.manual_seed(5)
    )
    actual_latents = pipeline("A CAT", output_type="latent", **kwargs).frames
    assert compute_relative_error(actual_latents, expected_latents) < 1e-4

    mean, std = sana_fixtures.get_latent_statistics(diffusers_pipeline.vae)
    expected_video = diffusers_pipeline.vae.decode(expected_latents * std + mean).sample
    actual_video = 2 * pipeline("a cat", output_type="pt", **kwargs).frames - 1
    assert compute_relative_error(actual_video, expected_video.transpose(1, 2)) < 1e-4


def test_rollout_with_sigmas_matches_reference_sampler(model_directory, sana_video, pipeline):
    diffusers_pipeline, _ = sana_video
    prompt = "a cat motion score: 30."
    model = OpticaTransformer.from_pretrained(model_directory)
    noise = torch.randn(1, 16, 21, 2, 2)
    text, mask, _, _ = pipeline.encode_prompt(prompt)
    sigmas = pipeline.defaults.sampling.sigmas
    generator = torch.Generator().manual_seed(1)
    chunks = list(rollout(model, noise, text, mask, guidance=1, sigmas=sigmas, generator=generator))
    assert [chunk.shape[2] for chunk in chunks] == [11, 10]
    expected = run_reference_sampler(diffusers_pipeline, prompt, noise, torch.manual_seed(1))
    assert compute_relative_error(torch.cat(chunks, dim=2), expected) < 1e-4


@pytest.mark.parametrize("config_name", ["model_index.json", "transformer/config.json"])
def test_class_name_in_either_config_selects_longsana(
    config_name, model_directory, sana_video, tmp_path
):
    _, sana_directory = sana_video
    directory = shutil.copytree(sana_directory, tmp_path / "model")
    shutil.copy(model_directory / config_name, directory / config_name)
    metadata = read_pipeline_metadata(directory)
    assert metadata.model_config.chunk_size == CHUNK_SIZE
    assert metadata.pipeline_config.sampling.steps == len(TIMESTEPS)


def test_pipeline_accepts_fewer_steps_than_distilled(pipeline):
    steps = CallCounter()
    pipeline("a", num_frames=81, num_inference_steps=2, on_step=steps, output_type="latent", **SIZE)
    assert steps.count == 4  # 2 chunks


def test_pipeline_rejects_more_steps_than_distilled(pipeline):
    with pytest.raises(ValueError, match="distilled for 4 steps"):
        pipeline("a cat", num_inference_steps=50)


@pytest.mark.slow
def test_batch_after_save_matches_individual_videos(pipeline, tmp_path):
    pipeline.save_pretrained(tmp_path)
    loaded = OpticaPipeline.from_pretrained(tmp_path, device="cpu")
    prompts = ["cat", "a red ball " * 67]
    kwargs = {"num_frames": 81, "output_type": "pt", **SIZE}
    expected = [pipeline(prompt, seed=seed, **kwargs).frames for seed, prompt in enumerate(prompts)]
    actual = loaded(prompts, seed=[0, 1], **kwargs).frames
    assert compute_relative_error(actual, torch.cat(expected)) < 1e-4


def measure_live_tensor_bytes():
    tensors = (value for value in gc.get_objects() if type(value) is torch.Tensor)
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.slow
def test_four_minute_stream_uses_constant_memory(pipeline):
    """The video has 1101 positions, which is past the end of diffusers' RoPE table."""
    gc.collect()
    stream = pipeline.stream(
        "a cat", num_frames=4401, height=16, width=16, generator=torch.manual_seed(0)
    )
    frame_counts = []
    live_bytes = []
    for index, frames in enumerate(stream):
        frame_counts.append(len(frames))
        if index in (5, 108):
            live_bytes.append(measure_live_tensor_bytes())
    assert frame_counts == [1] + [40] * 110
    assert live_bytes[0] == live_bytes[1]
