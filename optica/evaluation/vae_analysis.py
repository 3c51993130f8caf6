"""The paper's VAE analyses: reconstruction PSNR, temporal spread of a perturbation, and KL."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from optica.config.encoding import VAEMode
from optica.encoders import VAE
from optica.encoders.host_transfer import AsyncFrameTransfer
from optica.evaluation.diagnostics import compute_psnr
from optica.evaluation.results import ClipRecord
from optica.evaluation.statistics import (
    Metrics,
    estimate_bootstrap_interval,
    estimate_mean,
    round_arrays,
)

_PERTURBATION_STD = 3
_PERTURBED_POSITIONS = (0, 0.25, 0.5)  # as fractions of the clip's length
_MIN_VARIANCE = 1e-12


def analyze_clip(vae: VAE, frames: Tensor, seed: int) -> ClipRecord:
    """Reconstruct one clip, and then decode it again with noise on one latent frame at a time.

    Args:
        vae: The VAE, in one mode.
        frames: uint8 (F, H, W, 3).
        seed: Seeds the noise.

    Returns:
        The input of `summarize_analyses`: "psnr", the (perturbations, F) RMS change as "spread",
        and the latents' (C, latent frames) moments as "mean" and "square".
    """
    latents = vae.encode(frames)
    reconstruction = _decode_to_float(vae, latents)
    generator = torch.Generator().manual_seed(seed)
    spreads = []
    for frame_index in _list_perturbed_frames(len(frames)):
        latent_index = math.ceil(frame_index / vae.compression.temporal_factor)
        noise = torch.randn(latents[:, 0].shape, generator=generator)
        perturbed_latents = latents.clone()
        perturbed_latents[:, latent_index] += _PERTURBATION_STD * noise.to(latents.device)
        squared_change = _decode_to_float(vae, perturbed_latents).sub_(reconstruction).square_()
        # The RMS over space, averaged over the color channels.
        spreads.append(squared_change.mean((1, 2)).sqrt().mean(1))
    flat_latents = latents.flatten(2).double().cpu()  # (C, latent frames, h * w)
    return {
        "psnr": compute_psnr(255 * reconstruction, frames),
        **round_arrays(
            spread=torch.stack(spreads),
            mean=flat_latents.mean(2),
            square=flat_latents.square().mean(2),
        ),
    }


def summarize_analyses(
    records_by_mode: Mapping[VAEMode, Sequence[ClipRecord]], frame_count: int
) -> Metrics:
    """Aggregate each mode's `analyze_clip` records of the same clips, for report.json."""
    metrics: Metrics = {"perturbed_frames": _list_perturbed_frames(frame_count), "modes": {}}
    psnr_by_mode = {}
    for mode, records in records_by_mode.items():
        arrays = {key: np.array([record[key] for record in records]) for key in records[0]}
        # The moments of each channel of each latent frame, pooled over clips and space.
        mean = arrays["mean"].mean(0)
        variance = (arrays["square"].mean(0) - mean**2).clip(_MIN_VARIANCE)
        kl_divergence = (variance + mean**2 - 1 - np.log(variance)) / 2
        psnr_by_mode[mode] = arrays["psnr"][None]
        metrics["modes"][mode] = {
            "psnr": estimate_mean(psnr_by_mode[mode]),
            "spread": estimate_bootstrap_interval(arrays["spread"]),
            **round_arrays(kl_by_position=kl_divergence.mean(0)),
        }
    if "video" in psnr_by_mode:
        psnr_differences = psnr_by_mode["image"] - psnr_by_mode["video"]
        metrics["psnr_image_less_video"] = estimate_mean(psnr_differences)
    return metrics


def _list_perturbed_frames(frame_count: int) -> list[int]:
    """Return the pixel frames whose latent frames are perturbed."""
    return sorted({round(fraction * (frame_count - 1)) for fraction in _PERTURBED_POSITIONS})


def _decode_to_float(vae: VAE, latents: Tensor) -> Tensor:
    """Return unquantized (F, H, W, 3) frames in [0, 1]."""
    return AsyncFrameTransfer(vae.decode_on_device(latents), as_float=True).wait_for_frames()
