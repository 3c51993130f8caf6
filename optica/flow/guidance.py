"""Classifier-free guidance and conversions between velocity and x0."""

from torch import Tensor


def apply_classifier_free_guidance(
    conditional: Tensor, unconditional: Tensor, guidance_scale: float
) -> Tensor:
    """Return `unconditional + guidance_scale * (conditional - unconditional)`.

    Args:
        conditional: The prediction for the prompt, as x0 or as velocity.
        unconditional: The prediction for the negative or empty prompt, of the same shape and type.
        guidance_scale: 1 returns `conditional`, and larger values extrapolate beyond it.
    """
    return unconditional.lerp(conditional, guidance_scale)


def convert_velocity_to_x0(velocity: Tensor, noisy: Tensor, sigma: float | Tensor) -> Tensor:
    """Return the clean latents x0 that a velocity prediction implies.

    Args:
        velocity: The prediction of `noise - x0`.
        noisy: The model's input, `(1 - sigma) * x0 + sigma * noise`, of the same shape.
        sigma: The noise level of `noisy`. A tensor must broadcast against it.
    """
    return noisy - sigma * velocity


def convert_x0_to_velocity(x0: Tensor, noisy: Tensor, sigma: float) -> Tensor:
    """Invert `convert_velocity_to_x0`, for a `sigma` above 0."""
    return (noisy - x0) / sigma
