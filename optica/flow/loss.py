"""Flow-matching training: sampling noise levels, adding noise, and the loss."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from optica.config.model import ModelConfig
from optica.flow.schedule import shift_sigma
from optica.model.transformer import Prediction

LOSS_PREFIX = "loss_"


class LossOutput(NamedTuple):
    """An objective's result on one micro-batch.

    Attributes:
        values: (B, n) tensors by metric name. The means of those named `loss_*` sum to the loss.
        sigma: (B, frames) on the CPU, or None if the objective adds no noise. A value with n
            columns belongs to the last n frames.
    """

    values: dict[str, Tensor]
    sigma: Tensor | None = None

    def compute_total_loss(self) -> Tensor:
        """Return the scalar to backpropagate."""
        means = [x.mean() for name, x in self.values.items() if name.startswith(LOSS_PREFIX)]
        return torch.stack(means).sum()


def sample_training_sigmas(
    count: int, shift: float, logit_std: float, generator: torch.Generator
) -> Tensor:
    """Sample `count` noise levels on the CPU, from a shifted logit-normal distribution."""
    logits = logit_std * torch.randn(count, generator=generator)
    return shift_sigma(torch.sigmoid(logits), shift)


def expand_to_frames(sigma: Tensor, like: Tensor) -> Tensor:
    """Repeat each position's value for its latent frames.

    Args:
        sigma: (B, positions).
        like: (B, C, latent frames, H, W).

    Returns:
        (B, 1, latent frames, 1, 1), which broadcasts against `like`.
    """
    frames_per_position = like.shape[2] // sigma.shape[1]
    return sigma.repeat_interleave(frames_per_position, dim=1)[:, None, :, None, None]


def add_noise(clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
    """Return `(1 - sigma) * clean + sigma * noise`.

    Args:
        clean: (B, C, latent frames, H, W).
        noise: Of the same shape.
        sigma: (B, positions).
    """
    return torch.lerp(clean, noise, expand_to_frames(sigma, clean))


def compute_flow_losses(
    config: ModelConfig,
    prediction: Prediction,
    clean: Tensor,
    noise: Tensor,
    starts_video: bool = True,
) -> dict[str, Tensor]:
    """Compute each branch's per-frame loss against the flow-matching target.

    Args:
        config: Its `prediction_type` selects the target: x0, or the velocity `noise - clean`.
        prediction: The model's output. Each branch is (B, C, latent frames, H, W).
        clean: The clean latents, of the same shape.
        noise: The noise that was added to them, of the same shape.
        starts_video: As in `compute_branch_losses`.

    Returns:
        As `compute_branch_losses`.
    """
    clean = clean.to(prediction.final.dtype)
    noise = noise.to(prediction.final.dtype)
    target = clean if config.prediction_type == "x0" else noise - clean
    targets = Prediction(free=target, final=target)
    return compute_branch_losses(config, prediction, targets, starts_video)


def compute_branch_losses(
    config: ModelConfig, prediction: Prediction, targets: Prediction, starts_video: bool
) -> dict[str, Tensor]:
    """Compute each branch's mean squared error for each latent frame.

    Args:
        config: The model's config, which gives the first chunk's length.
        prediction: The model's output. Each branch is (B, C, latent frames, H, W).
        targets: A target of the same shape for each branch.
        starts_video: Whether the first chunk has no history. Its final prediction then equals its
            free one, so "final" excludes those frames rather than count them twice.

    Returns:
        (B, frames) losses under the keys "free" and "final", whose means add up to the training
        loss. A key is absent if its branch has no frames.
    """
    if prediction.free is None or targets.free is None:
        return {"final": _compute_frame_mse(prediction.final, targets.final)}
    losses = {"free": _compute_frame_mse(prediction.free, targets.free)}
    frame_count = prediction.final.shape[2]
    start = config.get_chunk_frame_counts(frame_count)[0] if starts_video else 0
    if start < frame_count:
        losses["final"] = _compute_frame_mse(
            prediction.final[:, :, start:], targets.final[:, :, start:]
        )
    return losses


def _compute_frame_mse(prediction: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(prediction, target, reduction="none").mean((1, 3, 4))
