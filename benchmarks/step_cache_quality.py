"""Compare the step cache and guidance reuse with fewer plain steps, at equal FLOPs.

Each video's PSNR is taken against the run that computes every step, from the same noise. Its
control is the plain run with the fewest steps whose FLOPs are at least the setting's mean. The
prompts are those of the Bounce dataset. Choose a setting with `--split tune`, and report it with
`--split test`, which has other prompts and seeds.
"""

import argparse
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.bundled_quality import ATTRIBUTE_COMBINATIONS
from optica import OpticaPipeline
from optica.config.generation import ReuseConfig, SamplingConfig, VideoShape
from optica.generation.denoiser import Denoiser, DenoiserPool
from optica.generation.events import ChunkDenoised, StepQueued
from optica.generation.noise import NoiseSampler
from optica.generation.rollout import RolloutRequest, iterate_rollout_events
from optica.model.transformer import OpticaTransformer
from optica.profiling.cost_counter import count_call_costs

TUNING_PROMPT_COUNT = 12
MAX_PSNR = 80.0  # identical videos would otherwise make the mean infinite
_EXACT = ReuseConfig()


class ChunkFlops(NamedTuple):
    """The FLOPs of each kind of pass, for one chunk of one video."""

    guided: int
    unguided: int
    clean: int  # 0 for the last chunk, which has no clean pass


class Run(NamedTuple):
    """The videos of one setting.

    Attributes:
        videos: (B, F, 3, H, W), in [0, 1].
        flops: (B,), the cost of generating each video alone.
    """

    videos: Tensor
    flops: Tensor


def list_seeds(split: str, count: int | None) -> list[int]:
    """Return up to `count` indices into `ATTRIBUTE_COMBINATIONS`. Each is also its video's seed."""
    seeds = list(range(len(ATTRIBUTE_COMBINATIONS)))
    random.Random(0).shuffle(seeds)
    return (seeds[:TUNING_PROMPT_COUNT] if split == "tune" else seeds[TUNING_PROMPT_COUNT:])[:count]


class Experiment:
    """A batch of prompts and seeds, which can be generated with any settings."""

    def __init__(self, pipeline: OpticaPipeline, shape: VideoShape, seeds: Sequence[int]) -> None:
        self._pipeline = pipeline
        self._seeds = seeds
        vae = pipeline.vae
        self._sample_shape = (vae.channels, *shape.get_latent_shape(vae.compression))
        encode_text = pipeline.text_encoder.encode
        self._prompts = [
            encode_text("a {} {} bounces {} on {}".format(*ATTRIBUTE_COMBINATIONS[seed]), False)
            for seed in seeds
        ]
        self._negative = encode_text("", True)

    def count_chunk_flops(self, sampling: SamplingConfig) -> list[ChunkFlops]:
        """Count each chunk's passes on meta tensors, without the folding of constants."""
        model = OpticaTransformer.create_on_meta(self._pipeline.transformer.config).bfloat16()
        request = self._build_request(model, self._prompts[:1], sampling, _EXACT)
        denoiser = Denoiser(request.spec)
        denoiser.start_video([text.to("meta", torch.bfloat16) for text in request.embeddings])
        channels, _, height, width = self._sample_shape
        counts = []
        for chunk in request.timeline.iterate_chunks():
            frame_count = len(chunk) * model.config.temporal_patch
            latents = torch.empty(1, channels, frame_count, height, width, device="meta")
            pass_flops = []
            for prompts_only in (False, True):
                predict = partial(denoiser.predict, chunk, latents, 0.5, prompts_only=prompts_only)
                predict()
                pass_flops.append(count_call_costs(predict).flops)
            clean_flops = 0
            if chunk.stop < request.timeline.position_count:
                clean_flops = count_call_costs(
                    partial(denoiser.update_kv_cache, chunk, latents)
                ).flops
            counts.append(ChunkFlops(pass_flops[0], pass_flops[1], clean_flops))
        return counts

    def generate_videos(
        self, sampling: SamplingConfig, reuse: ReuseConfig, chunk_flops: Sequence[ChunkFlops]
    ) -> Run:
        """Generate the batch, and add up the passes that each video used."""
        request = self._build_request(self._pipeline.transformer, self._prompts, sampling, reuse)
        batch_shape = (len(self._seeds), *self._sample_shape)
        noise = request.noise_sampler.sample_chunks(request.timeline, batch_shape)
        flops = torch.zeros(len(self._seeds), dtype=torch.float64)
        chunks: list[Tensor] = []
        for event in iterate_rollout_events(request, noise, DenoiserPool()):
            counts = chunk_flops[len(chunks)]
            match event:
                case StepQueued(is_computed, is_guided):
                    pass_flops = counts.guided if is_guided else counts.unguided
                    flops += pass_flops * torch.tensor(is_computed)
                case ChunkDenoised(latents):
                    flops += counts.clean
                    chunks.append(latents)
        videos = [self._pipeline.vae.decode_on_device(video) for video in torch.cat(chunks, dim=2)]
        return Run((torch.stack(videos).float().cpu().clamp(-1, 1) + 1) / 2, flops)

    def _build_request(
        self,
        model: OpticaTransformer,
        prompts: list[Tensor],
        sampling: SamplingConfig,
        reuse: ReuseConfig,
    ) -> RolloutRequest:
        batch_size = len(prompts)
        return RolloutRequest.build(
            model,
            (batch_size, *self._sample_shape),
            lambda: prompts,
            lambda: [self._negative] * batch_size,
            sampling,
            step_cache=reuse.step_cache,
            guidance_reuse=reuse.guidance_reuse,
            noise_sampler=NoiseSampler(batch_size, seed=self._seeds[:batch_size]),
        )


def compute_psnr(videos: Tensor, reference: Tensor) -> Tensor:
    """Return each video's PSNR in dB, (B,)."""
    mean_squared_error = (videos - reference).square().flatten(1).mean(1)
    return (-10 * mean_squared_error.log10()).clamp(max=MAX_PSNR)


def count_control_steps(flops: float, chunk_flops: Sequence[ChunkFlops]) -> int:
    """Return the fewest plain steps for each chunk that cost at least `flops` in all."""
    step_flops = sum(counts.guided for counts in chunk_flops)
    return math.ceil((flops - sum(counts.clean for counts in chunk_flops)) / step_flops)


def format_mean(values: Tensor) -> str:
    """Format the mean of `values` with its standard error."""
    return f"{values.mean():.1f} ± {values.std() / math.sqrt(len(values)):.1f}"


def print_comparison(
    experiment: Experiment, sampling: SamplingConfig, settings: Sequence[ReuseConfig]
) -> None:
    """Print a Markdown table with a row for each of `settings`."""
    chunk_flops = experiment.count_chunk_flops(sampling)
    reference = experiment.generate_videos(sampling, _EXACT, chunk_flops)
    plain_runs = {sampling.steps: reference}
    print(
        "| step_cache | guidance_reuse | FLOPs | PSNR, dB | Control's steps | Its FLOPs | Its PSNR "
        "| Difference | Videos won |"
    )
    print("|---" * 9 + "|")
    for reuse in settings:
        run = experiment.generate_videos(sampling, reuse, chunk_flops)
        step_count = count_control_steps(run.flops.mean().item(), chunk_flops)
        if step_count not in plain_runs:
            control_sampling = replace(sampling, steps=step_count)
            plain_runs[step_count] = experiment.generate_videos(
                control_sampling, _EXACT, chunk_flops
            )
        control = plain_runs[step_count]
        psnr = compute_psnr(run.videos, reference.videos)
        control_psnr = compute_psnr(control.videos, reference.videos)
        cells = [
            reuse.step_cache,
            reuse.guidance_reuse,
            f"{run.flops.mean() / reference.flops.mean():.1%}",
            format_mean(psnr),
            step_count,
            f"{control.flops.mean() / reference.flops.mean():.1%}",
            format_mean(control_psnr),
            format_mean(psnr - control_psnr),
            f"{(psnr > control_psnr).sum()} of {len(psnr)}",
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="model directory or hub id (default: the bundled model)")
    parser.add_argument("--subfolder", help="the model's subfolder, such as distilled")
    parser.add_argument("--split", choices=("tune", "test"), default="test", help="the prompts")
    parser.add_argument("--prompt-count", type=int, help="use only this many of the split")
    parser.add_argument("--frames", type=int, default=4, help="the length of each video")
    parser.add_argument("--steps", type=int, help="steps of the full run (default: the model's)")
    parser.add_argument("--guidance", type=float, help="guidance scale (default: the model's)")
    parser.add_argument(
        "--step-cache", type=float, nargs="+", default=[0.025], help="thresholds. 0 is off"
    )
    parser.add_argument(
        "--guidance-reuse", type=float, nargs="+", default=[1], help="fractions. 1 is off"
    )
    arguments = parser.parse_args()
    pipeline = OpticaPipeline.from_pretrained(arguments.model, subfolder=arguments.subfolder)
    config = pipeline.defaults.given(
        frames=arguments.frames, steps=arguments.steps, guidance=arguments.guidance
    )
    config.video.check_divisibility(pipeline.transformer.config, pipeline.vae.compression)
    seeds = list_seeds(arguments.split, arguments.prompt_count)
    settings = [
        ReuseConfig(step_cache, guidance_reuse)
        for step_cache, guidance_reuse in product(arguments.step_cache, arguments.guidance_reuse)
    ]
    print_comparison(Experiment(pipeline, config.video, seeds), config.sampling, settings)


if __name__ == "__main__":
    main()
