"""Multistep consistency distillation under teacher forcing, including classifier-free guidance.

The teacher is the initial model. Each student step covers several teacher steps. From a noisy
chunk, the student learns to reach its next sigma at the point that it would reach after one guided
teacher step. So every target contains some of the teacher's x0. Targets that are only the student's
own x0, as in one-step consistency distillation, feed back on themselves and drift.
"""

import math
from functools import partial

import torch
from torch import Tensor

from optica.config.generation import SamplingConfig
from optica.config.recipe import Recipe
from optica.flow.guidance import apply_classifier_free_guidance, convert_velocity_to_x0
from optica.flow.loss import LossOutput, add_noise, compute_branch_losses, expand_to_frames
from optica.flow.schedule import get_sampling_sigmas
from optica.model.transformer import OpticaTransformer, Prediction
from optica.training.dataloader import SampleList
from optica.training.objectives.flow_matching import (
    BatchBuilder,
    TrainingBatch,
    build_loss_output,
    run_model,
)


def get_teacher_sigmas(recipe: Recipe) -> list[float]:
    """Return the teacher's descending sigmas, of which the last is 0.

    Its step count is rounded up to a multiple of the student's, to include the student's sigmas.
    """
    step_count = math.ceil(recipe.sampling.steps / recipe.student_steps) * recipe.student_steps
    return get_sampling_sigmas(step_count, recipe.sampling.shift)


def get_student_sampling(recipe: Recipe) -> SamplingConfig:
    """Return the distilled model's sampler: evenly spaced teacher sigmas, with no guidance."""
    teacher_sigmas = get_teacher_sigmas(recipe)[:-1]
    stride = len(teacher_sigmas) // recipe.student_steps
    return SamplingConfig(
        steps=recipe.student_steps,
        guidance=1.0,
        shift=recipe.sampling.shift,
        sigmas=tuple(teacher_sigmas[::stride]),
        fresh_noise=False,
    )


class DistillationObjective:
    """The mean squared error between the student's x0 and its consistency target.

    Args:
        recipe: Gives `student_steps`, and the teacher's steps, shift and guidance scale.
        empty_prompt: (L, channels), the embedding for the teacher's unconditional prediction.
        teacher: The frozen initial model, on the training device.
    """

    def __init__(self, recipe: Recipe, empty_prompt: Tensor, teacher: OpticaTransformer) -> None:
        self._teacher = teacher
        self._guidance_scale = recipe.sampling.guidance
        self._empty_prompt = empty_prompt.to(teacher.device).float()
        self._sigma_grid = torch.tensor(get_teacher_sigmas(recipe)[::-1])  # ascending from 0
        self._student_stride = (len(self._sigma_grid) - 1) // recipe.student_steps
        self._batch_builder = BatchBuilder(
            recipe,
            self._empty_prompt,
            teacher.device,
            sample_sigmas=partial(_sample_grid_sigmas, self._sigma_grid),
        )

    def __call__(self, student: OpticaTransformer, samples: SampleList) -> LossOutput:
        """Noise `samples` to sigmas of the teacher's grid, and return the student's losses."""
        return self.compute_loss(student, self._batch_builder.build_batch(samples))

    def compute_loss(self, student: OpticaTransformer, batch: TrainingBatch) -> LossOutput:
        """Return each branch's (B, frames) losses. `batch.sigma` must be on the teacher's grid."""
        noisy = add_noise(batch.clean, batch.noise, batch.sigma.to(self._teacher.device))
        targets = self.compute_targets(student, batch, noisy)
        prediction = _predict_x0(student, batch, noisy)
        losses = compute_branch_losses(
            student.config, prediction, targets, starts_video=batch.image is None
        )
        return build_loss_output(losses, batch)

    @torch.no_grad()
    def compute_targets(
        self, student: OpticaTransformer, batch: TrainingBatch, noisy: Tensor
    ) -> Prediction:
        """Return each branch's x0 target for `noisy`, with its shape (B, C, frames, H, W).

        Each branch follows its own trajectory, since the free branch alone generates a first chunk.
        """
        sigma = batch.sigma
        next_index = torch.searchsorted(self._sigma_grid, sigma.contiguous()) - 1
        next_sigma = self._sigma_grid[next_index]  # after the teacher's step
        end_sigma = self._sigma_grid[next_index - next_index % self._student_stride]
        # A step adds x0 to x / sigma in proportion to the increase in 1 / sigma. `student_weight`
        # is the fraction of the increase up to `end_sigma` that is left after the teacher's step.
        student_weight = torch.where(
            next_sigma > end_sigma,
            (next_sigma - end_sigma) * sigma / ((sigma - end_sigma) * next_sigma),
            0,
        )
        noisy_weight = expand_to_frames((next_sigma / sigma).to(noisy.device), noisy)
        student_weight = expand_to_frames(student_weight.to(noisy.device), noisy)
        next_batch = batch._replace(sigma=next_sigma)

        def compute_target(teacher_x0: Tensor, use_history: bool) -> Tensor:
            next_noisy = teacher_x0.lerp(noisy, noisy_weight)
            student_x0 = _predict_x0(student, next_batch, next_noisy, use_history).final
            return teacher_x0.lerp(student_x0, student_weight)

        guided = self._predict_guided_x0(batch, noisy)
        free = None if guided.free is None else compute_target(guided.free, use_history=False)
        return Prediction(free=free, final=compute_target(guided.final, use_history=True))

    def _predict_guided_x0(self, batch: TrainingBatch, noisy: Tensor) -> Prediction:
        """Return the teacher's x0 with classifier-free guidance."""
        conditional = _predict_x0(self._teacher, batch, noisy)
        scale = self._guidance_scale
        if scale == 1:
            return conditional
        text = self._empty_prompt.expand(len(noisy), -1, -1)
        text_mask = torch.ones(text.shape[:2], dtype=torch.bool)
        empty_batch = batch._replace(text=text, text_mask=text_mask)
        unconditional = _predict_x0(self._teacher, empty_batch, noisy)
        free = None
        if conditional.free is not None and unconditional.free is not None:
            free = apply_classifier_free_guidance(conditional.free, unconditional.free, scale)
        final = apply_classifier_free_guidance(conditional.final, unconditional.final, scale)
        return Prediction(free=free, final=final)


def _sample_grid_sigmas(sigma_grid: Tensor, chunk_count: int, generator: torch.Generator) -> Tensor:
    """Sample uniformly from the ascending grid, without its first entry, which is 0."""
    return sigma_grid[torch.randint(1, len(sigma_grid), (chunk_count,), generator=generator)]


def _predict_x0(
    model: OpticaTransformer, batch: TrainingBatch, noisy: Tensor, use_history: bool = True
) -> Prediction:
    # At inference a distilled model gets integer timesteps out of 1000, so it trains on those.
    rounded_batch = batch._replace(sigma=batch.sigma.round(decimals=3))
    prediction = run_model(model, rounded_batch, noisy, use_history)
    sigma = expand_to_frames(batch.sigma.to(noisy.device), noisy)

    def convert_to_x0(output: Tensor) -> Tensor:
        if model.config.prediction_type == "x0":
            return output.float()
        return convert_velocity_to_x0(output, noisy, sigma)

    free = None if prediction.free is None else convert_to_x0(prediction.free)
    return Prediction(free=free, final=convert_to_x0(prediction.final))
