"""The timed and counted cases of `--fast`, from the prompt to frames.

The approximations are those that `optica.generation.fast` selects, with one exception. A step
cache's decisions mean nothing with random weights, so a fixed schedule replaces its threshold.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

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
from optica.bench.cases.costs import CostFactories, count_clip_cost, list_compute_work
from optica.bench.workloads import (
    FEW_STEP_SAMPLING,
    GUIDANCE_SCALE,
    LONGSANA_SAMPLING,
    BenchmarkScale,
    VideoWorkload,
)
from optica.config.encoding import VAEMode
from optica.config.generation import (
    FixedStepSchedule,
    GenerationConfig,
    ReuseConfig,
    SamplingConfig,
    VideoShape,
    count_warmup_steps,
)
from optica.encoders import tiny_weights
from optica.encoders.vae import TinyVAE
from optica.encoders.wan_vae import ConvCache
from optica.generation.fast import LoadSettings, resolve_load_settings, resolve_step_settings
from optica.generation.pipeline import OpticaPipeline
from optica.model.weight_offload import offload_block_weights
from optica.ops.backend import use_backend
from optica.profiling.cost_counter import CountedCost, KernelLaunch, count_costs

_META = torch.device("meta")
_COMPUTED_STEP_FRACTION = 22 / 50  # an assumption, since it depends on the weights and the prompt
_MAX_CHECKED_STEP_COUNT = 4  # enough for a guided, an unguided and a skipped step


class FastWorkload(NamedTuple):
    """A video, and the settings of the pipeline that generates it."""

    video: VideoWorkload
    sampling: SamplingConfig
    vae_mode: VAEMode

    @property
    def frame_count(self) -> int:
        """The number of decoded frames."""
        return self.video.video_frames if self.vae_mode == "video" else self.video.frames

    def with_steps(self, step_count: int) -> "FastWorkload":
        """Return a copy with another number of denoising steps."""
        return self._replace(sampling=replace(self.sampling, steps=step_count))

    def resolve_load_settings(self, device: torch.device, dtype: torch.dtype) -> LoadSettings:
        """Return what `from_pretrained(fast=True)` selects for this model."""
        config = self.video.config
        settings = resolve_load_settings(config, device, dtype, fast=True, has_wan_latents=True)
        assert settings.vae == "tiny", "these cases build only the tiny VAE"
        return settings

    def resolve_reuse(self) -> ReuseConfig:
        """Return what `fast=True` selects for a request, with a fixed step cache schedule."""
        settings = resolve_step_settings(self.video.config, self.sampling, fast=True)
        if settings.step_cache is None:
            return settings
        step_count = self.sampling.steps
        min_count = min(count_warmup_steps(step_count) + 1, step_count)
        computed_step_count = max(min_count, round(_COMPUTED_STEP_FRACTION * step_count))
        return replace(settings, step_cache=FixedStepSchedule(computed_step_count))


def get_fast_workloads(scale: BenchmarkScale) -> dict[str, FastWorkload]:
    """Map the name of each case, after "fast/", to its workload."""
    size_name, video = next(iter(scale.videos.items()))
    optica = FastWorkload(video, FEW_STEP_SAMPLING, "image")
    longsana = FastWorkload(scale.longsana, LONGSANA_SAMPLING, "video")
    sana_sampling = SamplingConfig(steps=scale.steps, guidance=GUIDANCE_SCALE)
    return {
        f"4-steps/{size_name}": optica,
        f"2-steps/{size_name}": optica.with_steps(2),
        "longsana/4-steps": longsana,
        "longsana/2-steps": longsana.with_steps(2),
        "sana/clip": FastWorkload(scale.sana_clip, sana_sampling, "video"),
    }


def _build_tiny_vae(mode: VAEMode, device: torch.device, dtype: torch.dtype) -> TinyVAE:
    return TinyVAE(
        tiny_weights.create_random_weights(device), dtype=dtype, device=device, mode=mode
    )


@cache
def count_tiny_decode_cost(video: VideoWorkload, mode: VAEMode, dtype: torch.dtype) -> CountedCost:
    """Count the tiny decoder, called as a pipeline calls it. The peak includes the weights.

    Calls on equally many latent frames cost the same after the first frame, so one is traced.
    """
    vae = _build_tiny_vae(mode, _META, dtype)
    first_chunk_length, *chunk_lengths = video.config.get_chunk_frame_counts(video.frames)
    _, height, width = video.latent_shape
    conv_cache = ConvCache()
    with use_backend("kernels"), count_costs() as cost:

        def trace_call(latent_frame_count: int) -> list[KernelLaunch]:
            start = len(cost.launches)
            latents = torch.empty(vae.channels, latent_frame_count, height, width, device=_META)
            vae.decode_on_device(latents, conv_cache)
            return cost.launches[start:]

        launches = trace_call(1)
        trace_call_once = cache(trace_call)
        for length in (first_chunk_length - 1, *chunk_lengths):
            if length:
                launches += trace_call_once(length)
    weight_count = sum(
        weight.numel() for weight in tiny_weights.create_random_weights(_META).values()
    )
    return CountedCost(launches, cost.peak_bytes + weight_count * dtype.itemsize)


def count_fast_cost(workload: FastWorkload) -> CountedCost:
    """Count the denoising and the decoding of `workload` on a GPU with FP8.

    The decoder runs on a second stream with its own memory, so the two peaks are added. The text
    encoder is not counted: it is offloaded, or else one read of its weights.
    """
    settings = workload.resolve_load_settings(_META, torch.bfloat16)
    denoising = count_clip_cost(
        workload.video,
        workload.sampling,
        fp8=settings.fp8,
        fp8_attention=settings.fp8_attention,
        offload_weights=settings.offload_weights,
        reuse=workload.resolve_reuse(),
    )
    decoding = count_tiny_decode_cost(workload.video, workload.vae_mode, settings.vae_dtype)
    return CountedCost(
        denoising.launches + decoding.launches, denoising.peak_bytes + decoding.peak_bytes
    )


def _build_fast_case(workload: FastWorkload, config: BenchmarkConfig) -> BenchmarkCase:
    """Time the path from a prompt to frames on the host, with the text encoder on the device.

    The baseline has the same decoder and step schedule, on the plain backend and without FP8.
    """
    video = workload.video
    settings = workload.resolve_load_settings(config.device, config.dtype)
    vae = _build_tiny_vae(workload.vae_mode, config.device, settings.vae_dtype)
    text_encoder = baselines.RandomGemma(config.scale, config.device, config.dtype)
    shape = VideoShape(workload.frame_count, video.height, video.width)

    def build_function(
        fp8: bool = False, fp8_attention: bool = False, offload_weights: bool = False
    ) -> BenchmarkFunction:
        model = workloads.build_random_model(video.config, config.device, config.dtype)
        if offload_weights:
            offload_block_weights(model)
        defaults = GenerationConfig(shape, workload.sampling)
        pipeline = OpticaPipeline(
            model, vae, text_encoder, defaults, fp8=fp8, fp8_attention=fp8_attention
        )

        def generate_frames(steps: int = workload.sampling.steps) -> Tensor:
            reuse = workload.with_steps(steps).resolve_reuse()
            return pipeline("a prompt", seed=0, num_inference_steps=steps, **vars(reuse)).frames

        return generate_frames

    @contextmanager
    def open_plain() -> Iterator[BenchmarkFunction]:
        with use_backend("plain"):
            yield build_function()

    build_fast_function = partial(
        build_function,
        fp8=settings.fp8,
        fp8_attention=settings.fp8_attention,
        offload_weights=settings.offload_weights,
    )
    implementations = {
        "plain": Implementation(open_plain),
        "optica": Implementation.from_factory(
            build_fast_function, is_optica=True, fp8=settings.fp8
        ),
    }

    def count_min_work(implementation: Implementation) -> list[KernelLaunch]:
        launches = list_compute_work(count_fast_cost(workload))
        return [launch._replace(fp8=launch.fp8 and implementation.fp8) for launch in launches]

    return BenchmarkCase(
        implementations,
        count_min_work,
        check_kwargs={"steps": min(workload.sampling.steps, _MAX_CHECKED_STEP_COUNT)},
        frame_count=workload.frame_count,
        synchronize=False,
    )


def get_fast_cases(config: BenchmarkConfig) -> CaseFactories:
    """Return a factory for each timed case of `--fast`."""
    return {
        f"fast/{name}": partial(_build_fast_case, workload, config)
        for name, workload in get_fast_workloads(config.scale).items()
        if "2-steps" not in name  # it launches the same kernels as at 4 steps
    }


def get_fast_cost_cases(scale: BenchmarkScale) -> CostFactories:
    """Map the name of each counted case of `--fast` to a function that counts it."""
    cases: CostFactories = {
        f"count/fast/{name}": partial(count_fast_cost, workload)
        for name, workload in get_fast_workloads(scale).items()
    }
    count_decode = partial(count_tiny_decode_cost, dtype=torch.bfloat16)
    cases["count/tiny-decode"] = partial(count_decode, scale.primary_video, "image")
    cases["count/tiny-video-decode"] = partial(count_decode, scale.sana, "video")
    return cases
