"""Optica-2B against its plain baseline: steps, clips, the first frame, training and loading."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from optica.bench import baselines, workloads
from optica.bench.case import (
    BenchmarkCase,
    BenchmarkConfig,
    BenchmarkFunction,
    CaseFactories,
    Implementation,
)
from optica.bench.cases.costs import (
    count_clip_cost,
    count_step_cost,
    count_training_cost,
    count_vae_cost,
    list_compute_work,
)
from optica.bench.workloads import (
    FEW_STEP_SAMPLING,
    GUIDANCE_SCALE,
    LONGSANA_SAMPLING,
    ClipSize,
    DenoisingStep,
    VideoWorkload,
)
from optica.config.generation import GenerationConfig, SamplingConfig, VideoShape
from optica.config.recipe import Recipe
from optica.generation.denoiser import DenoiserPool
from optica.generation.pipeline import OpticaPipeline
from optica.model.serialization import WEIGHTS_NAME
from optica.model.transformer import OpticaTransformer
from optica.ops.backend import use_backend
from optica.profiling.cost_counter import KernelLaunch
from optica.training.memory_planner import TrainingCostModel, plan_activation_checkpointing
from optica.training.objectives.flow_matching import compute_flow_matching_loss
from optica.training.transforms.activation_checkpointing import apply_activation_checkpointing

# The memory plan assumes this many ranks, whose sharding leaves memory for activations.
_TRAINING_WORLD_SIZE = 8
_MAX_COMPARED_GRADIENT_ELEMENTS = 2**18


class _FunctionBuilder(Protocol):
    def __call__(self, fp8: bool) -> BenchmarkFunction: ...


def _build_implementations(
    model: OpticaTransformer,
    config: BenchmarkConfig,
    build_function: _FunctionBuilder,
    is_generation: bool = True,
) -> dict[str, Implementation]:
    """Return the plain baselines and Optica. Only generation has a KV cache and FP8."""

    @contextmanager
    def open_plain(is_compiled: bool) -> Iterator[BenchmarkFunction]:
        with use_backend("plain"), ExitStack() as stack:
            if is_compiled:
                stack.enter_context(baselines.compile_modules(model.transformer_blocks))
            if is_compiled and is_generation:
                stack.enter_context(baselines.exclude_kv_cache_from_compile(model))
            yield build_function(fp8=False)

    implementations = {"plain": Implementation(partial(open_plain, is_compiled=False))}
    if config.compile:
        implementations["plain compiled"] = Implementation(partial(open_plain, is_compiled=True))
    implementations["optica"] = Implementation.from_factory(
        partial(build_function, fp8=False), is_optica=True
    )
    if is_generation and config.has_fp8:
        implementations["optica fp8"] = Implementation.from_factory(
            partial(build_function, fp8=True), is_optica=True, fp8=True
        )
    return implementations


def _build_step_case(video: VideoWorkload, config: BenchmarkConfig) -> BenchmarkCase:
    model = workloads.build_random_model(video.config, config.device, config.dtype)

    def count_min_work(implementation: Implementation) -> list[KernelLaunch]:
        return list_compute_work(count_step_cost(video, fp8=implementation.fp8))

    implementations = _build_implementations(model, config, partial(DenoisingStep, model, video))
    return BenchmarkCase(implementations, count_min_work)


def _build_clip_case(video: VideoWorkload, config: BenchmarkConfig) -> BenchmarkCase:
    """Time the denoising of a whole video, with no text encoder and no VAE."""
    model = workloads.build_random_model(video.config, config.device, config.dtype)
    sampling = SamplingConfig(steps=config.scale.steps, guidance=GUIDANCE_SCALE)

    def build_function(fp8: bool) -> BenchmarkFunction:
        denoiser_pool = DenoiserPool()

        def generate_clip(steps: int = sampling.steps) -> Tensor:
            return workloads.generate_latents(
                model, video, replace(sampling, steps=steps), fp8=fp8, denoiser_pool=denoiser_pool
            )

        return generate_clip

    def count_min_work(implementation: Implementation) -> list[KernelLaunch]:
        return list_compute_work(count_clip_cost(video, sampling, fp8=implementation.fp8))

    return BenchmarkCase(
        _build_implementations(model, config, build_function),
        count_min_work,
        check_kwargs={"steps": 2},
        frame_count=video.frames,
    )


def _build_pipeline_case(
    video: VideoWorkload,
    config: BenchmarkConfig,
    first_frame_only: bool = False,
    is_longsana: bool = False,
) -> BenchmarkCase:
    """Time the path from a prompt to frames on the host, at 4 steps.

    The text encoder is on the device. LongSANA has its own sigmas, and the VAE in video mode.
    """
    model = workloads.build_random_model(video.config, config.device, config.dtype)
    frame_count = video.video_frames if is_longsana else video.frames
    sampling = LONGSANA_SAMPLING if is_longsana else FEW_STEP_SAMPLING
    vae = baselines.build_optica_vae(config, video_mode=is_longsana)
    text_encoder = baselines.RandomGemma(config.scale, config.device, config.dtype)
    defaults = GenerationConfig(VideoShape(frame_count, video.height, video.width), sampling)

    def build_function(fp8: bool) -> BenchmarkFunction:
        pipeline = OpticaPipeline(model, vae, text_encoder, defaults, fp8=fp8)
        if first_frame_only:
            return lambda: next(pipeline.stream("a prompt", seed=0))
        return lambda: pipeline("a prompt", seed=0).frames

    def count_min_work(implementation: Implementation) -> list[KernelLaunch]:
        denoised_video = video
        decoded_size = ClipSize(frame_count, video.height, video.width)
        if first_frame_only:
            first_chunk_frames = video.config.get_chunk_frame_counts(video.frames)[0]
            denoised_video = replace(video, frames=first_chunk_frames)
            decoded_size = decoded_size._replace(frames=1)
        return list_compute_work(
            count_clip_cost(denoised_video, sampling, fp8=implementation.fp8),
            count_vae_cost(config.scale, decoded_size, video_mode=is_longsana),
        )

    return BenchmarkCase(
        _build_implementations(model, config, build_function),
        count_min_work,
        frame_count=None if first_frame_only else frame_count,
        synchronize=False,
    )


def _build_training_case(video: VideoWorkload, config: BenchmarkConfig) -> BenchmarkCase:
    """Time one sample's forward and backward pass, on weights in the dtype that FSDP2 gathers.

    Every block has activation checkpointing, except in "optica auto", which has it on the blocks
    that the trainer's memory planner selects.
    """
    model = workloads.build_random_model(video.config, config.device, config.dtype)
    apply_activation_checkpointing(model)
    batch = workloads.build_training_batch(model, video)

    @torch.enable_grad()
    def compute_gradients(model: OpticaTransformer) -> Tensor:
        compute_flow_matching_loss(model, batch).compute_total_loss().backward()
        small_gradients = [
            parameter.grad
            for parameter in model.parameters()
            if parameter.grad is not None and parameter.numel() < _MAX_COMPARED_GRADIENT_ELEMENTS
        ]
        model.zero_grad()
        return torch.cat([gradient.flatten() for gradient in small_gradients])

    def build_planned_function() -> BenchmarkFunction:
        recipe = Recipe(video.config)
        cost_model = TrainingCostModel.for_device(config.device, recipe, _TRAINING_WORLD_SIZE)
        planned_block_count = plan_activation_checkpointing(
            replace(cost_model, dtype=config.dtype),
            video.latent_shape,
            config.device,
            local_world_size=1,
        )
        planned_model = OpticaTransformer.from_state_dict(video.config, model.state_dict())
        apply_activation_checkpointing(planned_model, planned_block_count)
        return partial(compute_gradients, planned_model)

    implementations = _build_implementations(
        model, config, lambda fp8: partial(compute_gradients, model), is_generation=False
    )
    implementations["optica auto"] = Implementation.from_factory(
        build_planned_function, is_optica=True
    )
    return BenchmarkCase(
        implementations, lambda implementation: list_compute_work(count_training_cost(video))
    )


def _build_load_case(config: BenchmarkConfig) -> BenchmarkCase:
    """Time loading from the page cache to the device, against initializing the model first."""
    from safetensors.torch import load_file

    model_config = config.scale.primary_video.config
    directory = tempfile.TemporaryDirectory()  # removed when the case is garbage-collected
    saved_model = workloads.build_random_model(model_config, config.device, config.dtype)
    saved_model.save_pretrained(directory.name)

    def initialize_and_load() -> Tensor:
        model = OpticaTransformer(model_config)
        model.load_state_dict(load_file(Path(directory.name, WEIGHTS_NAME)))
        return model.to(config.device, config.dtype).proj_out.weight.detach()

    def load_directly() -> Tensor:
        model = OpticaTransformer.from_pretrained(
            directory.name, dtype=config.dtype, device=config.device
        )
        return model.proj_out.weight.detach()

    implementations = {
        "initialized first": Implementation.from_function(initialize_and_load),
        "optica": Implementation.from_function(load_directly, is_optica=True),
    }
    return BenchmarkCase(implementations)


def get_model_cases(config: BenchmarkConfig) -> CaseFactories:
    """Return a factory for each case that compares Optica with its plain baseline."""
    cases: CaseFactories = {}
    for name, video in config.scale.videos.items():
        cases |= {
            f"step/{name}": partial(_build_step_case, video, config),
            f"clip/{name}": partial(_build_clip_case, video, config),
            f"4-steps/{name}": partial(_build_pipeline_case, video, config),
            f"first-frame/{name}": partial(
                _build_pipeline_case, video, config, first_frame_only=True
            ),
            f"training/{name}": partial(_build_training_case, video, config),
        }
    longsana = config.scale.longsana
    cases["longsana"] = partial(_build_pipeline_case, longsana, config, is_longsana=True)
    cases["load"] = partial(_build_load_case, config)
    return cases
