"""The noise schedule. At noise level sigma, a noisy latent is (1 - sigma) * x0 + sigma * noise."""

from torch import Tensor

_MAX_SAMPLING_SIGMA = 0.999  # as in diffusers. The solver's log-SNR is not finite at 1


def shift_sigma[Sigma: (float, Tensor)](sigma: Sigma, shift: float) -> Sigma:
    """Multiply the odds `sigma / (1 - sigma)` by `shift`. A shift above 1 moves toward noise."""
    return shift * sigma / (1 + (shift - 1) * sigma)


def get_sampling_sigmas(steps: int, shift: float) -> list[float]:
    """Return `steps + 1` shifted noise levels, from just below 1 down to 0."""
    return [
        shift_sigma(_MAX_SAMPLING_SIGMA * (1 - step / steps), shift) for step in range(steps + 1)
    ]
