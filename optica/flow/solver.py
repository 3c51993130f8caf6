"""The samplers: DPM-Solver++ 2M for flow matching, and renoising for distilled models."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from torch import Tensor

X0Predictor = Callable[[Tensor, float], Tensor]  # (noisy latents, sigma) -> clean latents


def solve_dpm(
    predict_x0: X0Predictor, latents: Tensor, sigmas: Sequence[float], second_order: bool = True
) -> Iterator[Tensor]:
    """Run DPM-Solver++ 2M, and yield the latents after each step.

    Args:
        predict_x0: The model. It is called once per step.
        latents: The noisy latents at `sigmas[0]`.
        sigmas: Decreasing noise levels that end with 0.
        second_order: False makes every step first order (Euler), and allows `sigmas[0] == 1`. The
            first and the last step are always first order.
    """
    log_snrs = [math.log((1 - sigma) / sigma) for sigma in sigmas[:-1]] if second_order else []
    previous_x0 = None
    for step, (sigma, next_sigma) in enumerate(pairwise(sigmas)):
        x0 = predict_x0(latents, sigma)
        extrapolated_x0 = x0
        if previous_x0 is not None and step + 1 < len(log_snrs):
            step_size = log_snrs[step + 1] - log_snrs[step]
            previous_step_size = log_snrs[step] - log_snrs[step - 1]
            extrapolated_x0 = x0.lerp(previous_x0, -step_size / (2 * previous_step_size))
        latents = extrapolated_x0.lerp(latents, next_sigma / sigma)
        previous_x0 = x0 if second_order else None
        yield latents


def solve_with_renoising(
    predict_x0: X0Predictor,
    latents: Tensor,
    sigmas: Sequence[float],
    sample_noise_like: Callable[[Tensor], Tensor],
) -> Iterator[Tensor]:
    """Predict x0 and add fresh noise up to the next sigma, and yield the latents after each step.

    Args:
        predict_x0: The model. It is called once per step.
        latents: The noisy latents at `sigmas[0]`.
        sigmas: Decreasing noise levels that end with 0.
        sample_noise_like: Returns standard normal noise of its argument's shape.
    """
    for sigma, next_sigma in pairwise(sigmas):
        x0 = predict_x0(latents, sigma)
        latents = x0.lerp(sample_noise_like(x0), next_sigma) if next_sigma > 0 else x0
        yield latents
