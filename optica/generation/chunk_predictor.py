"""The x0 prediction of each denoising step, with guidance, guidance reuse and the step cache."""

import math
from functools import partial

import torch.distributed as dist
from torch import Tensor

from optica.config.generation import FixedStepSchedule, ReuseConfig, SamplingConfig
from optica.flow.guidance import (
    apply_classifier_free_guidance,
    convert_velocity_to_x0,
    convert_x0_to_velocity,
)
from optica.flow.step_cache import StepCache
from optica.generation.denoiser import Denoiser
from optica.generation.events import StepQueued

_TIMESTEP_COUNT = 1000


class ChunkPredictor:
    """The model as the solver sees it, for one chunk. Nothing is reused from an earlier chunk.

    A pass always runs the full batch, so that it has one CUDA graph. A sample that the step cache
    skips ignores the result, and so a video does not depend on the others in its batch.

    Args:
        denoiser: Runs the forward passes.
        chunk: The chunk's positions in the video.
        sampling: The solver's settings.
        reuse: The settings of the step cache and of guidance reuse.
        group: The two ranks that share classifier-free guidance, or None.

    Attributes:
        last_step: What the latest call of `predict_x0` ran.
    """

    def __init__(
        self,
        denoiser: Denoiser,
        chunk: range,
        sampling: SamplingConfig,
        reuse: ReuseConfig,
        group: dist.ProcessGroup | None,
    ) -> None:
        self._denoiser = denoiser
        self._chunk = chunk
        self._sampling = sampling
        self._group = group
        self._predicts_x0 = denoiser.spec.model.config.prediction_type == "x0"
        self._guided_step_count = reuse.count_guided_steps(sampling)
        self._policy = reuse.step_cache
        self._step_cache = StepCache(sampling.steps, self._policy) if self._policy else None
        self._step = -1
        # What guidance added to the velocity in each sample's last guided pass.
        self._guidance_offset: Tensor | None = None
        self.last_step = StepQueued()

    def predict_x0(self, noisy: Tensor, sigma: float) -> Tensor:
        """Return the next step's x0 for `noisy`, (B, C, latent frames, H, W), at level `sigma`."""
        self._step += 1
        cache = self._step_cache
        needs_pass = None if cache is None else cache.start_step(noisy)
        is_computed = (True,) * len(noisy) if needs_pass is None else self._read_mask(needs_pass)
        is_guided = any(is_computed) and self._step < self._guided_step_count
        self.last_step = StepQueued(is_computed, is_guided)
        if cache is None:
            return self._compute_x0(noisy, sigma, needs_pass)
        if not any(is_computed):
            return convert_velocity_to_x0(cache.estimate_velocity(), noisy, sigma)

        x0 = self._compute_x0(noisy, sigma, needs_pass)
        cache.update(convert_x0_to_velocity(x0, noisy, sigma), needs_pass)
        if needs_pass is None or all(is_computed):
            return x0
        return x0.where(needs_pass, convert_velocity_to_x0(cache.estimate_velocity(), noisy, sigma))

    def _read_mask(self, needs_pass: Tensor) -> tuple[bool, ...]:
        """Copy the step cache's decisions to the host. This is a step's only synchronization."""
        if needs_pass.is_meta and isinstance(self._policy, FixedStepSchedule):
            is_scheduled = self._step in self._policy.list_computed_steps(self._sampling.steps)
            return (is_scheduled,) * len(needs_pass)
        if self._group is not None:
            # Two devices may round an estimate differently. If they then took different decisions,
            # one would wait forever in the exchange of predictions.
            dist.broadcast(needs_pass, group=self._group, group_src=0)
        return tuple(needs_pass.flatten().tolist())

    def _compute_x0(self, noisy: Tensor, sigma: float, needs_pass: Tensor | None) -> Tensor:
        """Run a pass, and apply either classifier-free guidance or its last offset."""
        if self._step >= self._guided_step_count:
            x0 = self._convert_to_x0(self._run_prompts_pass(noisy, sigma), noisy, sigma)
            return x0 if self._guidance_offset is None else x0 - sigma * self._guidance_offset

        conditional, unconditional = self._run_guided_pass(noisy, sigma).chunk(2)
        guided = apply_classifier_free_guidance(conditional, unconditional, self._sampling.guidance)
        if self._guided_step_count < self._sampling.steps:
            offset = (conditional - guided) / sigma if self._predicts_x0 else guided - conditional
            if needs_pass is not None and self._guidance_offset is not None:
                offset = offset.where(needs_pass, self._guidance_offset)
            self._guidance_offset = offset
        return self._convert_to_x0(guided, noisy, sigma)

    def _run_guided_pass(self, noisy: Tensor, sigma: float) -> Tensor:
        """Return the predictions for the prompts, followed by those for the negative prompts."""
        prediction = self._denoiser.predict(self._chunk, noisy, self._quantize_sigma(sigma))
        return prediction if self._group is None else all_gather_pair(prediction, self._group)

    def _run_prompts_pass(self, noisy: Tensor, sigma: float) -> Tensor:
        """Return the predictions for the prompts. With two ranks, rank 1 only receives them."""
        model_sigma = self._quantize_sigma(sigma)
        predict = partial(
            self._denoiser.predict, self._chunk, noisy, model_sigma, prompts_only=True
        )
        if self._group is None:
            return predict()
        prediction = noisy.new_empty(noisy.shape)
        if self._group.rank() == 0:
            prediction.copy_(predict())
        dist.broadcast(prediction, group=self._group, group_src=0)
        return prediction

    def _quantize_sigma(self, sigma: float) -> float:
        # The model receives an integer timestep. diffusers' solver truncates it, and LongSANA's
        # rounds.
        to_integer = round if self._sampling.sigmas else math.floor
        return to_integer(_TIMESTEP_COUNT * sigma) / _TIMESTEP_COUNT

    def _convert_to_x0(self, prediction: Tensor, noisy: Tensor, sigma: float) -> Tensor:
        return prediction if self._predicts_x0 else convert_velocity_to_x0(prediction, noisy, sigma)


def all_gather_pair(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Concatenate the two ranks' tensors along the batch axis."""
    gathered = tensor.new_empty(2 * len(tensor), *tensor.shape[1:])
    dist.all_gather(list(gathered.chunk(2)), tensor.contiguous(), group)
    return gathered
