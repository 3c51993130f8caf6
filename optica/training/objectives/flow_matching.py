"""The flow-matching objective, and the noised batches that it and distillation train on."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from optica.config.recipe import Recipe
from optica.data.sources import EncodedSample, SampleSpec
from optica.flow.loss import (
    LOSS_PREFIX,
    LossOutput,
    add_noise,
    compute_flow_losses,
    expand_to_frames,
    sample_training_sigmas,
)
from optica.model.transformer import OpticaTransformer, Prediction
from optica.training.dataloader import SampleList
from optica.utils.rng import RngStream

AUTOCAST_DEVICES = {"cuda"}  # most CPUs are far slower in bf16

# Maps a chunk count and a CPU generator to one sigma for each chunk.
SigmaSampler = Callable[[int, torch.Generator], Tensor]


class TrainingBatch(NamedTuple):
    """The model's inputs for one micro-batch.

    Attributes:
        clean: (B, C, frames, H, W), the latents.
        noise: Gaussian noise of the same shape.
        sigma: (B, positions), the noise level, which is constant within a chunk.
        text: (B, L, channels), the padded text embeddings.
        text_mask: (B, L) on the CPU, which is False for padding.
        image: (B, C, 1, H, W), the conditioning image that precedes `clean`, or None.
    """

    clean: Tensor
    noise: Tensor
    sigma: Tensor
    text: Tensor
    text_mask: Tensor
    image: Tensor | None = None


class FlowMatchingObjective:
    """The flow-matching loss under teacher forcing. `BatchBuilder` describes the arguments."""

    def __init__(self, recipe: Recipe, empty_prompt: Tensor, device: torch.device) -> None:
        self._batch_builder = BatchBuilder(recipe, empty_prompt, device)

    def __call__(self, model: OpticaTransformer, samples: SampleList) -> LossOutput:
        """Sample the noise for `samples`, run the model, and return its losses."""
        return compute_flow_matching_loss(model, self._batch_builder.build_batch(samples))


def compute_flow_matching_loss(model: OpticaTransformer, batch: TrainingBatch) -> LossOutput:
    """Run the model on the noised `batch`, and return each branch's (B, frames) losses."""
    clean = batch.clean.to(model.device)
    noise = batch.noise.to(model.device)
    sigma = batch.sigma.to(model.device)
    noisy = add_noise(clean, noise, sigma)
    prediction = run_model(model, batch._replace(clean=clean, sigma=sigma), noisy)
    losses = compute_flow_losses(
        model.config, prediction, clean, noise, starts_video=batch.image is None
    )
    return build_loss_output(losses, batch)


def run_model(
    model: OpticaTransformer, batch: TrainingBatch, noisy: Tensor, use_history: bool = True
) -> Prediction:
    """Run the forward pass in the device's compute dtype.

    Args:
        model: The student or the teacher.
        batch: Gives the sigmas, the text, the image and the history.
        noisy: (B, C, frames, H, W), the latents to denoise.
        use_history: Whether each chunk sees the clean frames before it (teacher forcing).
    """
    dtype = get_compute_dtype(model.device)
    sigma = batch.sigma.to(model.device)
    clean = batch.clean if use_history else None
    autocast = nullcontext() if dtype == torch.float32 else torch.autocast(model.device.type, dtype)
    with autocast:
        return model(noisy, sigma, batch.text, batch.text_mask, clean=clean, image=batch.image)


def build_loss_output(losses_by_branch: dict[str, Tensor], batch: TrainingBatch) -> LossOutput:
    """Name each branch's (B, frames) losses as metrics, and attach each frame's sigma."""
    values = {f"{LOSS_PREFIX}{branch}": losses for branch, losses in losses_by_branch.items()}
    return LossOutput(values, sigma=expand_to_frames(batch.sigma, batch.clean).flatten(1))


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype of the forward and backward passes. The weights stay in fp32."""
    return torch.bfloat16 if device.type in AUTOCAST_DEVICES else torch.float32


class BatchBuilder:
    """The source of each sample's prompt dropout, sigmas and noise.

    They depend only on the sample's seed and index, so a run is independent of its micro-batches,
    ranks and resumes. Noise is generated on the device: at 480p a CPU core would take longer than
    reading the sample.

    Args:
        recipe: Gives the chunk layout, `prompt_dropout` and the default distribution of sigma.
        empty_prompt: (L, channels), the embedding that replaces a dropped prompt. Prompt dropout
            trains the unconditional prediction that classifier-free guidance needs.
        device: The model's device.
        sample_sigmas: Replaces the recipe's shifted logit-normal distribution.
    """

    def __init__(
        self,
        recipe: Recipe,
        empty_prompt: Tensor,
        device: torch.device,
        sample_sigmas: SigmaSampler | None = None,
    ) -> None:
        self._recipe = recipe
        self._empty_prompt = empty_prompt.to(device).float()
        self._device = device
        self._custom_sigma_sampler = sample_sigmas

    def build_batch(self, samples: SampleList) -> TrainingBatch:
        """Collate `samples`, which must have one latent shape, and sample their noise."""
        rows = [self._build_row(spec, sample) for spec, sample in samples]
        batch = TrainingBatch(
            clean=_pad_rows([row.clean for row in rows]),
            noise=_pad_rows([row.noise for row in rows]),
            sigma=_pad_rows([row.sigma for row in rows]),
            text=_pad_rows([row.text for row in rows]),
            text_mask=_pad_rows([row.text_mask for row in rows]),
        )
        first_spec, _ = samples[0]
        if not first_spec.is_image_conditioned:
            return batch
        # The last frame of the first position is the image, and that position is not denoised.
        patch = self._recipe.model.temporal_patch
        return batch._replace(
            clean=batch.clean[:, :, patch:],
            noise=batch.noise[:, :, patch:],
            sigma=batch.sigma[:, 1:],
            image=batch.clean[:, :, patch - 1 : patch],
        )

    def _build_row(self, spec: SampleSpec, sample: EncodedSample) -> TrainingBatch:
        """Return one sample's tensors, without the batch dimension."""
        config = self._recipe.model
        device = self._device
        clean = sample.latents.to(device, non_blocking=True).float()
        text = sample.text_embedding.to(device, non_blocking=True).float()
        if spec.latent_frame_count == 1:  # an image is repeated to fill one position
            clean = clean.expand(-1, config.temporal_patch, -1, -1)

        # Stored runs depend on the order in which these generators are used.
        rng = np.random.default_rng([spec.seed, spec.sample_index, RngStream.TRAINING_NOISE])
        if rng.random() < self._recipe.prompt_dropout:
            text = self._empty_prompt
        generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
        position_count = clean.shape[1] // config.temporal_patch
        first_chunk_length = 1 if spec.is_image_conditioned else None
        chunks = config.list_chunks(position_count, first_chunk_length)
        chunk_lengths = torch.tensor([len(chunk) for chunk in chunks])
        sigma = self._sample_sigmas(len(chunks), generator).repeat_interleave(chunk_lengths)
        if device.type != "cpu":
            generator = torch.Generator(device).manual_seed(generator.initial_seed())
        noise = torch.randn(clean.shape, generator=generator, device=device)
        text_mask = torch.ones(len(text), dtype=torch.bool)
        return TrainingBatch(clean=clean, noise=noise, sigma=sigma, text=text, text_mask=text_mask)

    def _sample_sigmas(self, chunk_count: int, generator: torch.Generator) -> Tensor:
        if self._custom_sigma_sampler is not None:
            return self._custom_sigma_sampler(chunk_count, generator)
        recipe = self._recipe
        return sample_training_sigmas(
            chunk_count, recipe.sigma_shift, recipe.sigma_spread, generator
        )


def _pad_rows(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True)
