"""A step cache, which skips the model's pass at denoising steps where its output changes little.

The method is EasyCache (Zhou et al., 2025), with a separate decision for each sample of a batch.
"""

import torch
from torch import Tensor

from optica.config.generation import FixedStepSchedule, count_warmup_steps


class StepCache:
    """The last computed velocity of one chunk, and an estimate of how far it has drifted since.

    At each step, call `start_step`. If any sample needs a pass, run it and call `update`. The other
    samples use `estimate_velocity`. Every tensor stays on the device, and no method reads one.

    Args:
        step_count: The chunk's number of denoising steps.
        policy: The estimated relative change of the velocity at which a step is computed, or a
            schedule that does not depend on the data.
    """

    # The warmup sets these. The last two are (B, 1, 1, 1, 1).
    _noisy: Tensor  # the current step's input
    _computed_noisy: Tensor  # the input of each sample's last computed step
    _computed_velocity: Tensor
    _sensitivity: Tensor  # the velocity's relative change for each unit of change in the input
    _drift: Tensor  # the velocity's estimated relative change since the last computed step

    def __init__(self, step_count: int, policy: float | FixedStepSchedule) -> None:
        self._step_count = step_count
        self._policy = policy
        self._step = -1

    def start_step(self, noisy: Tensor) -> Tensor | None:
        """Advance to the next step, whose input is `noisy`, (B, C, latent frames, H, W).

        Returns:
            (B, 1, 1, 1, 1), true for each sample that needs a pass. None if all of them do
            whatever the data, which holds in the warmup and at the last step.
        """
        self._step += 1
        if self._step < count_warmup_steps(self._step_count) or self._step + 1 == self._step_count:
            self._noisy = noisy
            return None
        input_change = _compute_mean_magnitude(noisy - self._noisy)
        self._drift = self._drift + self._sensitivity * input_change
        self._noisy = noisy
        if isinstance(self._policy, FixedStepSchedule):
            is_scheduled = self._step in self._policy.list_computed_steps(self._step_count)
            return torch.full_like(self._drift, is_scheduled, dtype=torch.bool)
        return ~(self._drift < self._policy)  # an estimate of NaN also requires a pass

    def update(self, velocity: Tensor, needs_pass: Tensor | None) -> None:
        """Store this step's computed `velocity`, for the samples that `needs_pass` selects."""
        noisy = self._noisy
        if self._step == 0:
            self._computed_noisy = noisy
            self._computed_velocity = velocity
            return
        output_change = _compute_mean_magnitude(velocity - self._computed_velocity)
        input_change = _compute_mean_magnitude(noisy - self._computed_noisy)
        sensitivity = output_change / input_change / _compute_mean_magnitude(velocity)
        drift = torch.zeros_like(sensitivity)
        if needs_pass is not None:
            noisy = noisy.where(needs_pass, self._computed_noisy)
            velocity = velocity.where(needs_pass, self._computed_velocity)
            sensitivity = sensitivity.where(needs_pass, self._sensitivity)
            drift = drift.where(needs_pass, self._drift)
        self._computed_noisy = noisy
        self._computed_velocity = velocity
        self._sensitivity = sensitivity
        self._drift = drift

    def estimate_velocity(self) -> Tensor:
        """Return this step's input plus the last computed step's velocity minus its input."""
        return self._noisy + (self._computed_velocity - self._computed_noisy)


def _compute_mean_magnitude(x: Tensor) -> Tensor:
    """Return each sample's mean absolute value, (B, 1, 1, 1, 1)."""
    return x.abs().mean(dim=(1, 2, 3, 4), keepdim=True)
