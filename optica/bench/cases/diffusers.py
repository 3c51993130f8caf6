"""SANA-Video and the Wan VAE against diffusers, on the same weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optica.bench import baselines, workloads
from optica.bench.case import (
    BenchmarkCase,
    BenchmarkConfig,
    BenchmarkFunction,
    CaseFactories,
    Implementation,
)
from optica.bench.cases.costs import (
    build_meta_model,
    count_clip_cost,
    count_step_cost,
    count_vae_cost,
    list_compute_work,
)
from optica.bench.workloads import (
    GUIDANCE_SCALE,
    PROMPT_TOKENS,
    STEP_SIGMA,
    ClipSize,
    DenoisingStep,
    VideoWorkload,
)
from optica.config.generation import GenerationConfig, SamplingConfig, VideoShape
from optica.encoders.host_transfer import AsyncFrameTransfer
from optica.generation.pipeline import OpticaPipeline
from optica.model.transformer import OpticaTransformer
from optica.ops.backend import use_backend
from optica.profiling.cost_counter import KernelLaunch, count_call_costs


def _build_diffusers_implementations(
    function: BenchmarkFunction, modules_to_compile: Iterable[nn.Module], config: BenchmarkConfig
) -> dict[str, Implementation]:
    @contextmanager
    def open_compiled() -> Iterator[BenchmarkFunction]:
        with baselines.compile_modules(modules_to_compile):
            yield function

    implementations = {"diffusers": Implementation.from_function(function)}
    if config.compile:
        implementations["diffusers compiled"] = Implementation(open_compiled)
    return implementations


def _build_transformer_baselines(
    model: OpticaTransformer, embeddings: list[Tensor], config: BenchmarkConfig
) -> dict[str, Implementation]:
    diffusers_model = baselines.build_diffusers_transformer(model)
    [latents] = config.scale.sana.sample_noise(config.device)
    function = baselines.prepare_diffusers_forward(diffusers_model, latents, embeddings)
    return _build_diffusers_implementations(function, diffusers_model.transformer_blocks, config)


def _build_sana_step_case(config: BenchmarkConfig) -> BenchmarkCase:
    """Time one step of a rollout with classifier-free guidance."""
    video = config.scale.sana
    model = workloads.build_random_model(video.config, config.device, config.dtype)
    embeddings = workloads.sample_guidance_embeddings(model)
    implementations = _build_transformer_baselines(model, embeddings, config)
    implementations["optica"] = Implementation.from_factory(
        partial(DenoisingStep, model, video), is_optica=True
    )
    if config.has_fp8:
        implementations["optica fp8"] = Implementation.from_factory(
            partial(DenoisingStep, model, video, fp8=True), is_optica=True, fp8=True
        )

    def count_min_work(implementation: Implementation) -> list[KernelLaunch]:
        return list_compute_work(count_step_cost(video, fp8=implementation.fp8))

    return BenchmarkCase(implementations, count_min_work)


def _prepare_optica_forward(model: OpticaTransformer, video: VideoWorkload) -> BenchmarkFunction:
    [latents] = video.sample_noise(model.device)
    text = workloads.sample_text_embedding(model, PROMPT_TOKENS)[None]
    text_mask = torch.ones(1, PROMPT_TOKENS, dtype=torch.bool)
    sigma = latents.new_full((1, video.position_count), STEP_SIGMA)

    @torch.no_grad()
    def run_forward() -> Tensor:
        return model(latents, sigma, text, text_mask).final

    return run_forward


def _build_sana_forward_case(config: BenchmarkConfig) -> BenchmarkCase:
    """Time one forward call on one prompt."""
    video = config.scale.sana
    model = workloads.build_random_model(video.config, config.device, config.dtype)
    embeddings = [workloads.sample_text_embedding(model, PROMPT_TOKENS)]
    implementations = _build_transformer_baselines(model, embeddings, config)
    implementations["optica"] = Implementation.from_factory(
        partial(_prepare_optica_forward, model, video), is_optica=True
    )

    def count_min_work(implementation: Implementation) -> list[KernelLaunch]:
        with use_backend("kernels"):
            run_forward = _prepare_optica_forward(build_meta_model(video), video)
            return list_compute_work(count_call_costs(run_forward))

    return BenchmarkCase(implementations, count_min_work)


def _build_sana_clip_case(config: BenchmarkConfig) -> BenchmarkCase:
    """Time each library's pipeline, from a prompt's embedding to frames on the host."""
    video = config.scale.sana_clip
    size = ClipSize(video.video_frames, video.height, video.width)
    model = workloads.build_random_model(video.config, config.device, config.dtype)
    diffusers_pipeline = baselines.build_diffusers_pipeline(model, _load_diffusers_vae(config))
    sampling = SamplingConfig(
        steps=config.scale.steps,
        guidance=GUIDANCE_SCALE,
        shift=diffusers_pipeline.scheduler.config.flow_shift,
    )
    text_encoder = baselines.RandomGemma(config.scale, config.device, config.dtype)
    vae = baselines.build_optica_vae(config, video_mode=True)
    defaults = GenerationConfig(VideoShape(size.frames, size.height, size.width), sampling)
    optica_pipeline = OpticaPipeline(model, vae, text_encoder, defaults)
    embeddings, masks = baselines.pad_embeddings(workloads.sample_guidance_embeddings(model))
    shared_arguments = {
        "prompt_embeds": embeddings[:1],
        "prompt_attention_mask": masks[:1],
        "negative_prompt_embeds": embeddings[1:],
        "negative_prompt_attention_mask": masks[1:],
        "latents": video.sample_noise(config.device)[0],
        "guidance_scale": GUIDANCE_SCALE,
        "height": video.height,
        "width": video.width,
        "output_type": "np",
    }

    def generate_frames(pipeline: Any, steps: int = sampling.steps, **arguments: Any) -> Tensor:
        frames = pipeline(num_inference_steps=steps, **shared_arguments, **arguments).frames
        return torch.from_numpy(frames) - 0.5  # centered for the relative error

    def count_min_work(implementation: Implementation) -> list[KernelLaunch]:
        return list_compute_work(
            count_clip_cost(video, sampling), count_vae_cost(config.scale, size, video_mode=True)
        )

    run_diffusers = partial(
        generate_frames, diffusers_pipeline, negative_prompt=None, use_resolution_binning=False
    )
    modules = [*diffusers_pipeline.transformer.transformer_blocks, diffusers_pipeline.vae.decoder]
    implementations = _build_diffusers_implementations(run_diffusers, modules, config)
    implementations["optica"] = Implementation.from_function(
        partial(generate_frames, optica_pipeline), is_optica=True
    )
    return BenchmarkCase(
        implementations,
        count_min_work,
        check_kwargs={"steps": 2},
        frame_count=size.frames,
        synchronize=False,
    )


def _load_diffusers_vae(config: BenchmarkConfig) -> Any:
    vae = baselines.build_diffusers_vae(config.scale).to(config.device)
    nn.Module.to(vae, config.dtype)  # diffusers' override warns about float32 modules that it lacks
    return vae


def _build_vae_case(config: BenchmarkConfig, decode: bool, video_mode: bool) -> BenchmarkCase:
    """Time decoding to, or encoding from, uint8 frames on the host."""
    size = config.scale.vae_video if video_mode else config.scale.vae_images
    optica_vae = baselines.build_optica_vae(config, video_mode=video_mode)
    diffusers_vae = _load_diffusers_vae(config)
    latents_mean, latents_std = (
        torch.tensor(diffusers_vae.config[key], device=config.device).view(-1, 1, 1, 1)
        for key in ("latents_mean", "latents_std")
    )
    video_shape = VideoShape(size.frames, size.height, size.width)
    latent_shape = video_shape.get_latent_shape(optica_vae.compression)
    latents = workloads.sample_normal((optica_vae.channels, *latent_shape), config.device)
    frames = optica_vae.decode(latents)
    frames_per_call = size.frames if video_mode else 1

    @torch.no_grad()
    def decode_with_diffusers() -> Tensor:
        clips = (latents * latents_std + latents_mean).to(config.dtype)
        images = [
            diffusers_vae.decode(clip[None]).sample[0].transpose(0, 1)
            for clip in clips.split(frames_per_call, dim=1)
        ]
        return AsyncFrameTransfer(torch.cat(images)).wait_for_frames()

    @torch.no_grad()
    def encode_with_diffusers() -> Tensor:
        images = (frames.to(config.device).permute(3, 0, 1, 2) / 127.5 - 1).to(config.dtype)
        means = [
            diffusers_vae.encode(clip[None]).latent_dist.mean[0]
            for clip in images.split(frames_per_call, dim=1)
        ]
        return (torch.cat(means, dim=1) - latents_mean) / latents_std

    def count_min_work(implementation: Implementation) -> list[KernelLaunch]:
        cost = count_vae_cost(config.scale, size, decode=decode, video_mode=video_mode)
        return list_compute_work(cost)

    if decode:
        run_diffusers = decode_with_diffusers
        run_optica = partial(optica_vae.decode, latents)
        network = diffusers_vae.decoder
    else:
        run_diffusers = encode_with_diffusers
        run_optica = partial(optica_vae.encode, frames)
        network = diffusers_vae.encoder
    implementations = _build_diffusers_implementations(run_diffusers, [network], config)
    implementations["optica"] = Implementation.from_function(run_optica, is_optica=True)
    return BenchmarkCase(implementations, count_min_work, frame_count=size.frames)


def get_diffusers_cases(config: BenchmarkConfig) -> CaseFactories:
    """Return a factory for each case that compares Optica with diffusers."""
    return {
        "sana/step": partial(_build_sana_step_case, config),
        "sana/forward": partial(_build_sana_forward_case, config),
        "sana/clip": partial(_build_sana_clip_case, config),
        "vae/decode": partial(_build_vae_case, config, decode=True, video_mode=False),
        "vae/encode": partial(_build_vae_case, config, decode=False, video_mode=False),
        "vae/video-decode": partial(_build_vae_case, config, decode=True, video_mode=True),
        "vae/video-encode": partial(_build_vae_case, config, decode=False, video_mode=True),
    }
