"""The models and inputs of the benchmarks, with random weights, at three scales."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optica.config.encoding import WAN_VIDEO_COMPRESSION
from optica.config.generation import ReuseConfig, SamplingConfig
from optica.config.model import ModelConfig
from optica.generation.denoiser import Denoiser, DenoiserPool, DenoiserSpec
from optica.generation.rollout import RolloutRequest, denoise_chunks
from optica.generation.sana_pipelines import LONGSANA_SIGMAS
from optica.model.sana_config import LONGSANA_CLASS, SANA_VIDEO_CLASS, convert_sana_config
from optica.model.transformer import OpticaTransformer
from optica.ops.sample_inputs import OpShape
from optica.training.memory_planner import TEXT_TOKEN_COUNT
from optica.training.objectives.flow_matching import TrainingBatch
from optica.utils.device import create_generator

PROMPT_TOKENS = 64
NEGATIVE_PROMPT_TOKENS = 1
# Every classifier-free guidance scale but 1 has the same cost. A low one does not amplify rounding
# errors, so the implementations' results can be compared.
GUIDANCE_SCALE = 1.5
FEW_STEP_SAMPLING = SamplingConfig(steps=4, guidance=1)
LONGSANA_SAMPLING = SamplingConfig(steps=4, guidance=1, sigmas=LONGSANA_SIGMAS)
VAE_SPATIAL_STRIDE, VAE_TEMPORAL_STRIDE = WAN_VIDEO_COMPRESSION
STEP_SIGMA = 0.5  # the noise level of a single step
_SPATIAL_PATCH_SIZE = 2


class ClipSize(NamedTuple):
    """A number of frames, and their size in pixels."""

    frames: int
    height: int
    width: int


@dataclass(frozen=True)
class VideoWorkload:
    """A model, and the size of the video that it generates."""

    config: ModelConfig
    frames: int  # latent frames
    height: int  # in pixels
    width: int

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        """The latents' frames, height and width."""
        return self.frames, self.height // VAE_SPATIAL_STRIDE, self.width // VAE_SPATIAL_STRIDE

    @property
    def batch_shape(self) -> tuple[int, int, int, int, int]:
        """The shape of a batch of one video's latents."""
        return 1, self.config.in_channels, *self.latent_shape

    @property
    def video_frames(self) -> int:
        """The number of decoded frames with the VAE in video mode."""
        return WAN_VIDEO_COMPRESSION.count_pixel_frames(self.frames)

    @property
    def position_count(self) -> int:
        """The number of temporal positions."""
        return self.frames // self.config.temporal_patch

    @property
    def chunks(self) -> list[range]:
        """The temporal positions of each chunk."""
        return self.config.list_chunks(self.position_count)

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of tokens in a position."""
        _, height, width = self.latent_shape
        return height // _SPATIAL_PATCH_SIZE, width // _SPATIAL_PATCH_SIZE

    @property
    def op_shape(self) -> OpShape:
        """The ops' sizes in one step with classifier-free guidance, on both branches."""
        chunk_length = len(self.chunks[0])
        return OpShape(
            batch_size=2,
            segment_lengths=(chunk_length, chunk_length),
            grid=self.grid,
            num_heads=self.config.num_attention_heads,
            head_dim=self.config.attention_head_dim,
            hidden_size=self.config.feed_forward_size,
            text_length=PROMPT_TOKENS,
        )

    def sample_noise(self, device: torch.device) -> list[Tensor]:
        """Return the initial noise of each chunk, (1, channels, frames, height, width)."""
        frame_counts = self.config.get_chunk_frame_counts(self.frames)
        return list(sample_normal(self.batch_shape, device).split(frame_counts, dim=2))


@dataclass(frozen=True)
class BenchmarkScale:
    """The sizes of all cases for one value of `--scale`."""

    description: str
    videos: dict[str, VideoWorkload]  # Optica's, by their names in the cases
    steps: int  # denoising steps per chunk of a clip
    sana: VideoWorkload
    sana_clip: VideoWorkload  # for the case that also decodes
    longsana: VideoWorkload
    vae_images: ClipSize  # for the VAE in image mode
    vae_video: ClipSize  # for the VAE in video mode
    gemm_size: int  # the side of the square GEMM that measures the device's peak FLOP/s
    # Overrides for diffusers' Wan2.1 VAE and transformers' Gemma 2, whose defaults are full size.
    vae: dict[str, Any] = field(default_factory=dict)
    gemma: dict[str, Any] = field(default_factory=dict)

    @property
    def primary_video(self) -> VideoWorkload:
        """The first of `videos`, for the cases that run at only one size."""
        return next(iter(self.videos.values()))


def get_sana_arguments(config: ModelConfig) -> dict[str, Any]:
    """Return the arguments of a diffusers SANA-Video transformer with the sizes of `config`."""
    shared_substrings = ("num_layers", "attention_head", "cross_attention", "_channels", "qk_norm")
    arguments = {
        key: value
        for key, value in config.to_dict().items()
        if any(substring in key for substring in shared_substrings)
    }
    return arguments | {"mlp_ratio": 3.0}


def _make_sana_config(config: ModelConfig, class_name: str = SANA_VIDEO_CLASS) -> ModelConfig:
    return ModelConfig.from_dict(convert_sana_config(get_sana_arguments(config), class_name))


_FULL_CONFIG = ModelConfig()
_SMALL_CONFIG = ModelConfig(num_layers=2, softmax_layers=(1,))
_SMOKE_CONFIG = ModelConfig(
    num_layers=2,
    num_attention_heads=1,
    attention_head_dim=32,
    mlp_ratio=2.0,
    caption_channels=32,
    softmax_layers=(1,),
)

SCALES = {
    "full": BenchmarkScale(
        description="Optica-2B and SANA-Video 2B, 5 s at 480x832 and 192x336",
        videos={
            "480p": VideoWorkload(replace(_FULL_CONFIG, chunk_size=4), 80, 480, 832),
            "256p": VideoWorkload(replace(_FULL_CONFIG, chunk_size=1), 80, 192, 336),
        },
        steps=50,
        sana=VideoWorkload(_make_sana_config(_FULL_CONFIG), 21, 480, 832),
        sana_clip=VideoWorkload(_make_sana_config(_FULL_CONFIG), 21, 480, 832),
        longsana=VideoWorkload(_make_sana_config(_FULL_CONFIG, LONGSANA_CLASS), 41, 480, 832),
        vae_images=ClipSize(16, 480, 832),
        vae_video=ClipSize(17, 480, 832),
        gemm_size=8192,
    ),
    "small": BenchmarkScale(
        description="2 blocks of the 2B models' width, on a few hundred tokens",
        videos={
            "chunk-4": VideoWorkload(replace(_SMALL_CONFIG, chunk_size=4), 32, 64, 96),
            "chunk-1": VideoWorkload(replace(_SMALL_CONFIG, chunk_size=1), 12, 96, 128),
        },
        steps=4,
        sana=VideoWorkload(_make_sana_config(_SMALL_CONFIG), 8, 192, 336),
        sana_clip=VideoWorkload(_make_sana_config(_SMALL_CONFIG), 3, 96, 160),
        longsana=VideoWorkload(_make_sana_config(_SMALL_CONFIG, LONGSANA_CLASS), 21, 32, 48),
        vae_images=ClipSize(1, 192, 336),
        vae_video=ClipSize(9, 96, 160),
        gemm_size=2048,
        gemma={"num_hidden_layers": 1, "vocab_size": 1000},
    ),
    "smoke": BenchmarkScale(
        description="Toy models, which show only that each case runs",
        videos={"toy": VideoWorkload(replace(_SMOKE_CONFIG, chunk_size=1), 8, 32, 48)},
        steps=2,
        sana=VideoWorkload(_make_sana_config(_SMOKE_CONFIG), 3, 32, 48),
        sana_clip=VideoWorkload(_make_sana_config(_SMOKE_CONFIG), 2, 32, 32),
        longsana=VideoWorkload(_make_sana_config(_SMOKE_CONFIG, LONGSANA_CLASS), 20, 16, 16),
        vae_images=ClipSize(1, 16, 16),
        vae_video=ClipSize(5, 16, 16),
        gemm_size=64,
        vae={"base_dim": 8, "num_res_blocks": 1},
        gemma={"num_hidden_layers": 1, "vocab_size": 99, "hidden_size": 32, "intermediate_size": 8},
    ),
}


def sample_normal(shape: tuple[int, ...], device: torch.device, seed: int = 0) -> Tensor:
    """Sample a float32 tensor from a seeded standard normal distribution."""
    return torch.randn(shape, generator=create_generator(device, seed), device=device)


@torch.no_grad()
def build_random_model(
    config: ModelConfig, device: torch.device, dtype: torch.dtype
) -> OpticaTransformer:
    """Build a seeded model with no zero weights, which would hide bugs and run faster on a GPU."""
    model = OpticaTransformer.create_on_meta(config).to(dtype).to_empty(device=device)
    if device.type == "meta":
        return model
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in model.named_parameters():
        mean = 1.0 if "norm" in name else 0.0
        std = 0.02 if weight.ndim == 1 else 0.6 * weight[0].numel() ** -0.5
        weight.normal_(mean, std, generator=generator)
    return model


def sample_text_embedding(model: OpticaTransformer, token_count: int) -> Tensor:
    """Sample a (token_count, caption_channels) embedding on the model's device."""
    shape = (token_count, model.config.caption_channels)
    return sample_normal(shape, model.device, seed=token_count)


def sample_guidance_embeddings(model: OpticaTransformer) -> list[Tensor]:
    """Sample the embeddings of a prompt and of its negative prompt."""
    return [
        sample_text_embedding(model, PROMPT_TOKENS),
        sample_text_embedding(model, NEGATIVE_PROMPT_TOKENS),
    ]


def generate_latents(
    model: OpticaTransformer,
    video: VideoWorkload,
    sampling: SamplingConfig,
    *,
    fp8: bool = False,
    fp8_attention: bool = False,
    reuse: ReuseConfig | None = None,
    denoiser_pool: DenoiserPool | None = None,
) -> Tensor:
    """Denoise every chunk of `video`, and return latents of `video.batch_shape`.

    Pass the same `denoiser_pool` again to reuse its caches and CUDA graphs.
    """
    prompt, negative_prompt = sample_guidance_embeddings(model)
    request = RolloutRequest.build(
        model,
        video.batch_shape,
        lambda: [prompt],
        lambda: [negative_prompt],
        sampling,
        fp8=fp8,
        fp8_attention=fp8_attention,
        **vars(reuse or ReuseConfig()),
    )
    chunks = denoise_chunks(
        request, video.sample_noise(model.device), denoiser_pool or DenoiserPool()
    )
    return torch.cat([chunk for chunk in chunks if chunk is not None], dim=2)


class DenoisingStep:
    """One guided denoising step of a video's middle chunk. The constructor fills the KV cache."""

    def __init__(self, model: OpticaTransformer, video: VideoWorkload, fp8: bool = False) -> None:
        spec = DenoiserSpec(
            model=model,
            batch_size=1,
            rows_per_sample=2,
            position_count=video.position_count,
            grid=video.grid,
            fp8=fp8,
        )
        self._denoiser = Denoiser(spec)
        self._denoiser.start_video(sample_guidance_embeddings(model))
        chunks = video.chunks
        latents = video.sample_noise(model.device)
        middle_index = len(chunks) // 2
        for index in range(middle_index):
            self._denoiser.update_kv_cache(chunks[index], latents[index])
        self._chunk = chunks[middle_index]
        self._noisy_latents = latents[middle_index]

    def __call__(self) -> Tensor:
        return self._denoiser.predict(self._chunk, self._noisy_latents, sigma=STEP_SIGMA)


def build_training_batch(model: OpticaTransformer, video: VideoWorkload) -> TrainingBatch:
    """Build a batch of one random sample, with a prompt as long as the memory planner assumes."""
    return TrainingBatch(
        clean=sample_normal(video.batch_shape, model.device, seed=1),
        noise=sample_normal(video.batch_shape, model.device, seed=2),
        sigma=torch.full((1, video.position_count), STEP_SIGMA, device=model.device),
        text=sample_text_embedding(model, TEXT_TOKEN_COUNT)[None],
        text_mask=torch.ones(1, TEXT_TOKEN_COUNT, dtype=torch.bool),
    )
