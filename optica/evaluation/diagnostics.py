"""The paper's two diagnostics: the exposure gap, and the quality loss under a corrupted history.

A model that freezes or ignores its history scores 0 on both, so motion metrics and the PSNR under
teacher forcing are measured with them.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optica.config.generation import GenerationConfig, ReuseConfig
from optica.data.sources import RawSample
from optica.encoders import VAE
from optica.encoders.host_transfer import AsyncFrameTransfer
from optica.evaluation.corruptions import CORRUPTIONS, corrupt_frames
from optica.evaluation.motion import MotionMetrics, compute_motion_metrics
from optica.evaluation.results import (
    CORRUPTED_HISTORY,
    OWN_HISTORY,
    REAL_CLIP,
    REAL_HISTORY,
    ClipRecord,
)
from optica.evaluation.scorers.protocol import ScoreFunction
from optica.evaluation.statistics import Metrics, estimate_mean, estimate_ratio, round_arrays
from optica.generation.pipeline import OpticaPipeline

_MIN_MSE = 1e-10  # caps PSNR at 100 dB


class ClipResult(NamedTuple):
    """The result of `measure` for one clip."""

    record: ClipRecord  # the JSON-serializable input of `summary`
    video: Tensor  # uint8 (F, H, W, 3), generated from the model's own history


def measure(
    pipe: OpticaPipeline,
    clips: Sequence[RawSample],
    seeds: Sequence[int],
    scorer: ScoreFunction,
    settings: GenerationConfig | None = None,
    each_corruption: bool = False,
    on_step: Callable[[], None] | None = None,
    reuse: ReuseConfig | None = None,
) -> list[ClipResult]:
    """Generate a batch of clips under each kind of history, and score every frame.

    Each clip's caption is generated from the model's own history, from the real clip (teacher
    forcing), and from the corrupted real clip. A bidirectional model has only the first.

    Args:
        pipe: The model.
        clips: The real clips, at the shape `settings.video`, such as from `SceneClips.read`.
        seeds: One for each clip. All of a clip's videos start from the same noise.
        scorer: Maps uint8 (F, H, W, 3) frames and their prompt to (F,) scores. Higher is better.
        settings: The shape and the sampling settings. The default is `pipe.defaults`.
        each_corruption: Whether to also apply each of the five corruptions separately.
        on_step: Called after each denoising step.
        reuse: The step cache and guidance reuse. The default is the pipeline's.

    Returns:
        One result for each clip. Pass their `record` fields to `summary`.
    """
    settings = settings or pipe.defaults
    reuse_kwargs = {} if reuse is None else reuse.to_pipeline_kwargs()
    chunk_boundaries = _get_chunk_boundaries(pipe, settings)
    prompts = [clip.caption for clip in clips]

    def generate_videos(history_videos: Sequence[Tensor] | None) -> list[Tensor]:
        history = None
        if history_videos is not None:
            history = torch.stack([pipe.vae.encode(frames) for frames in history_videos])
        chunks = list(
            pipe.stream(
                prompts,
                seed=seeds,
                output_type="latent",
                history=history,
                on_step=on_step,
                **reuse_kwargs,
                **settings.to_pipeline_kwargs(),
            )
        )
        return [
            decode_with_history(
                pipe.vae,
                [chunk[index] for chunk in chunks],
                None if history is None else history[index],
            )
            for index in range(len(clips))
        ]

    def score_videos(videos: Sequence[Tensor]) -> list[list[float]]:
        return [
            scorer(video, prompt).tolist() for video, prompt in zip(videos, prompts, strict=True)
        ]

    real_videos = [clip.frames for clip in clips]
    rollout_videos = generate_videos(None)
    scores = {REAL_CLIP: score_videos(real_videos), OWN_HISTORY: score_videos(rollout_videos)}
    psnr_values: Sequence[float | None] = [None] * len(clips)
    if len(chunk_boundaries) > 2:  # a bidirectional model has one chunk, and so no history
        teacher_forced_videos = generate_videos(real_videos)
        scores[REAL_HISTORY] = score_videos(teacher_forced_videos)
        first_chunk_length = chunk_boundaries[1]
        psnr_values = [
            compute_psnr(video[first_chunk_length:], real_video[first_chunk_length:])
            for video, real_video in zip(teacher_forced_videos, real_videos, strict=True)
        ]
        for key, corruption_names in _list_corrupted_histories(each_corruption).items():
            corrupted_videos = [
                corrupt_frames(video, seed, corruption_names)
                for video, seed in zip(real_videos, seeds, strict=True)
            ]
            scores[key] = score_videos(generate_videos(corrupted_videos))

    results = []
    for index, video in enumerate(rollout_videos):
        record = {
            "chunks": chunk_boundaries,
            "quality": round_arrays(**{key: values[index] for key, values in scores.items()}),
            "movement": {
                REAL_CLIP: compute_motion_metrics(real_videos[index]),
                OWN_HISTORY: compute_motion_metrics(video),
            },
            "psnr": psnr_values[index],
        }
        results.append(ClipResult(record, video))
    return results


def summary(records: Sequence[Sequence[ClipRecord]], settings: GenerationConfig) -> Metrics:
    """Aggregate the records of `measure` into one model's section of report.json.

    Args:
        records: For each training seed of the model, the records of the same 2 or more clips.
        settings: The settings that they were measured with.

    Returns:
        "quality" and "movement", and for a causal model "exposure_gap", "corruption_loss" and
        "psnr". Each estimate has a "mean" and a standard "error". Keys that end in "_by_chunk" or
        "_by_frame" have a list of each.
    """
    first_record = records[0][0]
    chunk_boundaries = first_record["chunks"]
    # Each is (seeds, clips, frames), and then (seeds, clips, chunks).
    frame_scores = {key: _stack_field(records, "quality", key) for key in first_record["quality"]}
    chunk_scores = {
        key: _average_by_chunk(scores, chunk_boundaries) for key, scores in frame_scores.items()
    }
    metrics = {
        "video": asdict(settings.video),
        "sampling": asdict(settings.sampling),
        "seeds": len(records),
        "chunk_starts": chunk_boundaries[:-1],
        "quality": {key: estimate_mean(scores.mean(2)) for key, scores in frame_scores.items()},
        "quality_by_frame": {
            key: estimate_mean(frame_scores[key]) for key in (REAL_CLIP, OWN_HISTORY)
        },
        "quality_by_chunk": {key: estimate_mean(scores) for key, scores in chunk_scores.items()},
        "movement": _summarize_motion(records),
    }
    if REAL_HISTORY not in chunk_scores:
        return metrics
    chunk_losses = {
        key: chunk_scores[REAL_HISTORY] - scores for key, scores in chunk_scores.items()
    }
    # The first chunk has no history, so its loss is 0 and is excluded from the means.
    mean_losses = {key: estimate_mean(loss[..., 1:].mean(2)) for key, loss in chunk_losses.items()}
    return metrics | {
        "exposure_gap": mean_losses[OWN_HISTORY],
        "exposure_gap_by_chunk": estimate_mean(chunk_losses[OWN_HISTORY]),
        "corruption_loss": mean_losses[CORRUPTED_HISTORY],
        "corruption_loss_by_chunk": estimate_mean(chunk_losses[CORRUPTED_HISTORY]),
        "corruption_loss_by_kind": {
            name: mean_losses[name] for name in CORRUPTIONS if name in mean_losses
        },
        "psnr": estimate_mean(_stack_field(records, "psnr")),
    }


def decode_with_history(vae: VAE, chunks: list[Tensor], history: Tensor | None) -> Tensor:
    """Decode generated chunks. A causal video VAE is conditioned on the history that the model saw.

    Args:
        vae: The decoder.
        chunks: One video's latents, each (C, chunk frames, h, w).
        history: The teacher-forced latents (C, frames, h, w), or None for the model's own.

    Returns:
        uint8 (F, H, W, 3).
    """
    if history is None or vae.compression.temporal_factor == 1:
        return vae.decode(torch.cat(chunks, dim=1))
    history_chunks = history.split([chunk.shape[1] for chunk in chunks], dim=1)
    conv_cache: dict[Any, Tensor] = {}
    decoded_chunks = []
    for chunk, history_chunk in zip(chunks, history_chunks, strict=True):
        images = vae.decode_on_device(chunk, dict(conv_cache))
        decoded_chunks.append(AsyncFrameTransfer(images).wait_for_frames())
        vae.decode_on_device(history_chunk, conv_cache)  # updates the cache for the next chunk
    return torch.cat(decoded_chunks)


def compute_psnr(frames: Tensor, reference_frames: Tensor) -> float:
    """Return the mean per-frame PSNR in dB of two (F, H, W, 3) videos with values in [0, 255]."""
    frame_errors = [
        (frame / 255 - reference / 255).square().mean()
        for frame, reference in zip(frames, reference_frames, strict=True)
    ]
    return -10 * torch.stack(frame_errors).clamp(min=_MIN_MSE).log10().mean().item()


def _list_corrupted_histories(each_corruption: bool) -> dict[str, list[str]]:
    """Return the corruptions of each corrupted history, by its key in a record."""
    histories = {CORRUPTED_HISTORY: list(CORRUPTIONS)}
    if each_corruption:
        histories |= {name: [name] for name in CORRUPTIONS}
    return histories


def _get_chunk_boundaries(pipe: OpticaPipeline, settings: GenerationConfig) -> list[int]:
    """Return each chunk's first pixel frame, followed by the frame count."""
    compression = pipe.vae.compression
    latent_frame_count = compression.count_latent_frames(settings.video.frames)
    chunk_lengths = pipe.transformer.config.get_chunk_frame_counts(latent_frame_count)
    return [0, *map(compression.count_pixel_frames, accumulate(chunk_lengths))]


def _stack_field(records: Sequence[Sequence[ClipRecord]], *keys: str) -> np.ndarray:
    """Return the nested field `keys` of every record, as (seeds, clips, ...)."""
    values: Sequence[Sequence[Any]] = records
    for key in keys:
        values = [[value[key] for value in seed_values] for seed_values in values]
    return np.array(values)


def _average_by_chunk(frame_scores: np.ndarray, chunk_boundaries: list[int]) -> np.ndarray:
    means = [frame_scores[..., start:stop].mean(2) for start, stop in pairwise(chunk_boundaries)]
    return np.stack(means, 2)


def _summarize_motion(records: Sequence[Sequence[ClipRecord]]) -> Metrics:
    real = _stack_field(records, "movement", REAL_CLIP)
    generated = _stack_field(records, "movement", OWN_HISTORY)
    return {
        name: {
            REAL_CLIP: estimate_mean(real[..., index]),
            OWN_HISTORY: estimate_mean(generated[..., index]),
            "ratio": estimate_ratio(generated[..., index], real[..., index]),
        }
        for index, name in enumerate(MotionMetrics._fields)
    }
