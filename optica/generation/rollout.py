"""The autoregressive sampling loop: denoise a chunk, add it to the KV cache, and repeat."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from optica.config.generation import FixedStepSchedule, ReuseConfig, SamplingConfig
from optica.errors import ConfigError
from optica.flow.schedule import get_sampling_sigmas
from optica.flow.solver import X0Predictor, solve_dpm, solve_with_renoising
from optica.generation.chunk_predictor import ChunkPredictor, all_gather_pair
from optica.generation.denoiser import DenoiserPool, DenoiserSpec
from optica.generation.events import ChunkDenoised, RolloutEvent, iterate_chunk_latents
from optica.generation.noise import Generators, NoiseSampler, split_into_chunks
from optica.generation.timeline import Timeline
from optica.model.transformer import OpticaTransformer
from optica.utils.device import check_fp8_support

# Returns an unpadded (L, channels) text embedding for each video of the batch.
EmbeddingProvider = Callable[[], list[Tensor]]
# The same for the chunk that starts at a position, or None if the prompts do not change there.
EmbeddingSchedule = Callable[[int], list[Tensor] | None]


def rollout(
    model: OpticaTransformer,
    noise: Tensor,
    text: Tensor,
    text_mask: Tensor,
    negative: Tensor | None = None,
    negative_mask: Tensor | None = None,
    *,
    steps: int | None = None,
    guidance: float = SamplingConfig.guidance,
    shift: float = SamplingConfig.shift,
    sigmas: Sequence[float] = (),
    fresh_noise: bool = True,
    generator: Generators = None,
    on_step: Callable[[], None] | None = None,
    fp8: bool = False,
    fp8_attention: bool = False,
    step_cache: float | FixedStepSchedule | None = None,
    guidance_reuse: float | None = None,
    group: dist.ProcessGroup | None = None,
    window: int | None = None,
    anchor: bool = False,
) -> Iterator[Tensor]:
    """Generate clean latents chunk by chunk, from noise and text embeddings.

    The arguments are validated at once, and each chunk is computed when it is requested. Unlike
    `OpticaPipeline`, this needs no VAE or text encoder, and retains no CUDA graphs between calls.

    Args:
        model: The transformer. Its config gives the chunk size.
        noise: (B, C, latent frames, H, W), the initial noise of the full video.
        text: (B, L, caption channels), the prompts' embeddings.
        text_mask: (B, L), true for tokens and false for padding.
        negative: (B, L', caption channels), the negative prompts' embeddings. At `guidance=1`
            they are not used, and may be omitted.
        negative_mask: (B, L').
        steps: Denoising steps per chunk. The default is `len(sigmas)`, or 50 without `sigmas`.
        guidance: The classifier-free guidance scale. 1 disables guidance.
        shift: The flow shift of the noise schedule. A higher one spends more steps at high noise.
        sigmas: A distilled model's decreasing noise levels, which replace the shifted schedule.
        fresh_noise: With `sigmas`, whether each step adds newly sampled noise to its x0 prediction,
            rather than taking an Euler step. It must match how the model was distilled.
        generator: The source of that noise: one generator for the batch, or one for each video.
        on_step: Called after each denoising step is queued on the device.
        fp8: Whether the blocks' GEMMs run in FP8.
        fp8_attention: Whether softmax attention and its KV cache are in FP8.
        step_cache: A step reuses an earlier prediction while the estimated relative change since
            then is below this threshold, such as 0.1. By default, every step is computed.
        guidance_reuse: The fraction of the steps after which the negative prompts no longer run,
            and their last effect is reused. By default, they run at every step.
        group: A process group of two ranks that both make this call. Rank 0 runs the prompts and
            rank 1 the negative prompts. Both yield the chunks.
        window: The maximum length of a chunk and its history, in positions of `temporal_patch`
            latent frames. By default, the history is not limited.
        anchor: Whether the first chunk stays in the window.

    Returns:
        An iterator of clean chunks, each (B, C, latent frames of the chunk, H, W) on the model's
        device. They are fp32, or float64 for a float64 model.

    Raises:
        ConfigError: An argument is invalid. It is a `ValueError`.
    """
    if steps is None:
        steps = len(sigmas) or SamplingConfig.steps
    sampling = SamplingConfig(
        steps=steps, guidance=guidance, shift=shift, sigmas=tuple(sigmas), fresh_noise=fresh_noise
    )
    batch_size = len(noise)
    position_count, _ = model.get_token_grid(noise)
    timeline = Timeline.from_position_count(model.config, position_count)
    if window is not None:
        min_window = timeline.get_min_window_length(anchor)
        if window < min_window:
            raise ConfigError(f"window must be at least {min_window} positions, not {window}")
        timeline = timeline.with_window(window, anchor)

    def get_negative_embeddings() -> list[Tensor]:
        if negative is None or negative_mask is None:
            raise ConfigError(f"guidance={guidance} requires negative and negative_mask")
        return model.unpad_text(negative, negative_mask, batch_size)

    request = RolloutRequest.build(
        model,
        noise.shape,
        partial(model.unpad_text, text, text_mask, batch_size),
        get_negative_embeddings,
        sampling,
        fp8=fp8,
        fp8_attention=fp8_attention,
        step_cache=step_cache,
        guidance_reuse=guidance_reuse,
        group=group,
        noise_sampler=NoiseSampler(batch_size, generator=generator),
        timeline=timeline,
    )
    return denoise_chunks(request, split_into_chunks(noise, timeline), DenoiserPool(), on_step)


@dataclass(frozen=True, kw_only=True)
class RolloutRequest:
    """This rank's part of a rollout.

    Attributes:
        spec: The model, and the shapes of its forward passes.
        timeline: The video's chunks.
        embeddings: A (L, channels) text embedding for each batch row: the prompts', and then the
            negative prompts'. With `group`, a rank has only one of the two.
        runs_prompts: False on a rank that runs only the negative prompts.
        sampling: The solver's settings.
        reuse: The settings of the step cache and of guidance reuse.
        group: The two ranks that share classifier-free guidance, or None.
        noise_sampler: The source of a distilled model's noise between steps.
    """

    spec: DenoiserSpec
    timeline: Timeline
    embeddings: list[Tensor]
    runs_prompts: bool
    sampling: SamplingConfig
    reuse: ReuseConfig
    group: dist.ProcessGroup | None
    noise_sampler: NoiseSampler

    @classmethod
    def build(
        cls,
        model: OpticaTransformer,
        shape: Sequence[int],
        prompts: EmbeddingProvider,
        negatives: EmbeddingProvider,
        sampling: SamplingConfig,
        *,
        fp8: bool = False,
        fp8_attention: bool = False,
        step_cache: float | FixedStepSchedule | None = None,
        guidance_reuse: float | None = None,
        group: dist.ProcessGroup | None = None,
        noise_sampler: NoiseSampler | None = None,
        timeline: Timeline | None = None,
    ) -> Self:
        """Assign this rank its batch rows, and get the text embeddings of only those.

        Args:
            model, fp8, fp8_attention, step_cache, guidance_reuse, group: As in `rollout`.
            shape: (B, C, latent frames, H, W), of the generated latents.
            prompts: Returns the prompts' embeddings.
            negatives: Returns the negative prompts' embeddings. It is not called at guidance 1.
            sampling: The solver's settings.
            noise_sampler: By default, one that uses torch's global generator.
            timeline: By default, one for `shape` with no prefix and no window.
        """
        reuse = ReuseConfig(step_cache, guidance_reuse)
        reuse.check_sampler(sampling)
        if fp8 or fp8_attention:
            check_fp8_support(model.device)
        if group is not None and group.size() != 2:
            raise ConfigError(f"group must have 2 ranks, not {group.size()}")
        if sampling.guidance == 1:
            providers = [prompts]
            group = None  # each rank computes the same video, with nothing to exchange
        elif group is None:
            providers = [prompts, negatives]
        else:
            providers = [prompts] if group.rank() == 0 else [negatives]

        batch_size = shape[0]
        position_count, grid = model.get_token_grid(torch.empty(shape, device="meta"))
        timeline = timeline or Timeline.from_position_count(model.config, position_count)
        spec = DenoiserSpec(
            model=model,
            batch_size=batch_size,
            rows_per_sample=len(providers),
            position_count=timeline.position_count,
            grid=grid,
            fp8=fp8,
            window=timeline.window,
            fp8_attention=fp8_attention,
        )
        return cls(
            spec=spec,
            timeline=timeline,
            embeddings=[embedding for provider in providers for embedding in provider()],
            runs_prompts=group is None or group.rank() == 0,
            sampling=sampling,
            reuse=reuse,
            group=group,
            noise_sampler=noise_sampler or NoiseSampler(batch_size),
        )


def denoise_chunks(
    request: RolloutRequest,
    noise: Iterable[Tensor],
    denoiser_pool: DenoiserPool,
    on_step: Callable[[], None] | None = None,
) -> Iterator[Tensor]:
    """Run `iterate_rollout_events` with these arguments, and yield only the clean chunks."""
    events = iterate_rollout_events(request, noise, denoiser_pool, on_step=on_step)
    return iterate_chunk_latents(events)


@torch.no_grad()
def iterate_rollout_events(
    request: RolloutRequest,
    noise: Iterable[Tensor],
    denoiser_pool: DenoiserPool,
    *,
    on_step: Callable[[], None] | None = None,
    history: Tensor | None = None,
    prefix_latents: Tensor | None = None,
    get_new_embeddings: EmbeddingSchedule | None = None,
) -> Iterator[RolloutEvent]:
    """Run the sampling loop. Yield `StepQueued` after each step, and `ChunkDenoised` after a chunk.

    Args:
        request: The model, the prompts and the solver's settings.
        noise: Each generated chunk's initial noise, (B, C, latent frames of the chunk, H, W).
        denoiser_pool: Provides the KV cache and the CUDA graphs, and retains them afterward.
        on_step: Called after each denoising step is queued on the device.
        history: (B, C, generated latent frames, H, W) clean latents. Their chunks enter the KV
            cache in place of the generated ones (teacher forcing).
        prefix_latents: (B, C, latent frames, H, W), for the timeline's conditioning prefix.
        get_new_embeddings: Called before each generated chunk, to change the prompts.
    """
    model = request.spec.model
    timeline = request.timeline
    noise_chunks = iter(noise)

    with denoiser_pool.acquire(request.spec) as denoiser:
        denoiser.start_video(request.embeddings)
        for chunk in timeline.iterate_chunks():
            if prefix_latents is not None and chunk.start < timeline.prefix_length:
                denoiser.update_kv_cache(chunk, _select_chunk(prefix_latents, chunk, model))
                continue

            if get_new_embeddings is not None and request.runs_prompts:
                new_embeddings = get_new_embeddings(chunk.start)
                if new_embeddings is not None:
                    negative_embeddings = request.embeddings[len(new_embeddings) :]
                    denoiser.set_prompts(new_embeddings + negative_embeddings)

            latents = _move_to_model(next(noise_chunks), model)
            if request.group is not None and chunk.start == timeline.prefix_length:
                _check_ranks_agree(request, latents, request.group)
            predictor = ChunkPredictor(
                denoiser, chunk, request.sampling, request.reuse, request.group
            )
            for stepped_latents in _run_solver(request, predictor.predict_x0, latents):
                latents = stepped_latents
                if on_step is not None:
                    on_step()
                yield predictor.last_step
            yield ChunkDenoised(latents.clone())  # the caller may modify its copy

            if chunk.stop < timeline.position_count:
                if history is not None:
                    latents = _select_chunk(history, chunk, model, offset=timeline.prefix_length)
                denoiser.update_kv_cache(chunk, latents)


def _select_chunk(
    latents: Tensor, chunk: range, model: OpticaTransformer, offset: int = 0
) -> Tensor:
    """Return `chunk` on the model's device, from `latents` that start at position `offset`."""
    temporal_patch = model.config.temporal_patch
    start_frame = (chunk.start - offset) * temporal_patch
    return _move_to_model(latents.narrow(2, start_frame, len(chunk) * temporal_patch), model)


def _move_to_model(latents: Tensor, model: OpticaTransformer) -> Tensor:
    """Move `latents` to the model's device, in at least fp32, without a host synchronization."""
    if latents.is_cpu and model.device.type == "cuda":
        latents = latents.contiguous().pin_memory()  # a pageable copy waits for all queued work
    latents = latents.to(model.device, non_blocking=not latents.is_cuda)
    return latents.to(torch.promote_types(model.dtype, torch.float32))


def _run_solver(
    request: RolloutRequest, predict_x0: X0Predictor, noise: Tensor
) -> Iterator[Tensor]:
    """Select the sampler and its noise levels, and yield one chunk's latents after each step."""
    sampling = request.sampling
    if not sampling.sigmas:
        return solve_dpm(predict_x0, noise, get_sampling_sigmas(sampling.steps, sampling.shift))

    # With fewer steps than the model was distilled for, take an evenly spaced subset of its sigmas.
    indices = (step * len(sampling.sigmas) // sampling.steps for step in range(sampling.steps))
    sigmas = [*(sampling.sigmas[index] for index in indices), 0]
    if not sampling.fresh_noise:
        return solve_dpm(predict_x0, noise, sigmas, second_order=False)

    def sample_noise_like(latents: Tensor) -> Tensor:
        fresh_noise = request.noise_sampler.sample_frames(*latents.shape[1:])
        return _move_to_model(fresh_noise, request.spec.model)

    return solve_with_renoising(predict_x0, noise, sigmas, sample_noise_like)


def _check_ranks_agree(request: RolloutRequest, noise: Tensor, group: dist.ProcessGroup) -> None:
    """Raise a ConfigError if the two ranks' settings or first-chunk noise differ.

    Each rank runs the solver on a local copy of the latents, so a difference would corrupt the
    video without any error.
    """
    sampling = request.sampling
    timeline = request.timeline
    window = timeline.window
    step_cache = request.reuse.step_cache or 0
    signature = [
        sampling.steps,
        sampling.guidance,
        sampling.shift,
        sum(sampling.sigmas),
        -step_cache.computed_step_count
        if isinstance(step_cache, FixedStepSchedule)
        else step_cache,
        request.reuse.count_guided_steps(sampling),
        timeline.position_count,
        timeline.first_chunk_length,
        timeline.prefix_length,
        0 if window is None else window.position_count,
        False if window is None else window.anchor,
        *noise.shape,
        noise[:, 0, 0, 0, 0].sum(),
        noise[:, -1, -1, -1, -1].sum(),
    ]
    rank_0_signature, rank_1_signature = all_gather_pair(noise.new_tensor([signature]), group)
    if not torch.equal(rank_0_signature, rank_1_signature):
        raise ConfigError(
            "the two ranks of group have different noise or settings: pass the same seed and "
            "arguments on both"
        )
