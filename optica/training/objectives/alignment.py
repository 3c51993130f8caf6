"""The align stage: the new patch embedding regresses the image model's embedding of an image."""

import torch
import torch.nn.functional as F
from torch import Tensor

from optica.config.recipe import Recipe
from optica.flow.loss import LossOutput
from optica.model.serialization import resolve_transformer_directory
from optica.model.state_dict_adapter import SANA_IMAGE_PATCH_EMBEDDING, read_source_tensors
from optica.model.transformer import OpticaTransformer
from optica.training.dataloader import SampleList


class AlignmentObjective:
    """The mean squared error between the model's patch embedding and that of `recipe.teacher`."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        assert recipe.teacher is not None
        tensors = read_source_tensors(
            resolve_transformer_directory(recipe.teacher),
            lambda key: SANA_IMAGE_PATCH_EMBEDDING in key,
        )
        self._teacher_weight = tensors[f"{SANA_IMAGE_PATCH_EMBEDDING}.weight"].to(device)
        self._teacher_bias = tensors[f"{SANA_IMAGE_PATCH_EMBEDDING}.bias"].to(device)

    def __call__(self, model: OpticaTransformer, samples: SampleList) -> LossOutput:
        """Return "loss_align" and the "cosine" similarity, each (B, teacher tokens)."""
        latents = _stack_on_device([sample.latents for _, sample in samples], model.device)
        teacher_latents = _stack_on_device(
            [sample.teacher_latents for _, sample in samples], model.device
        )
        target = F.conv2d(
            teacher_latents[:, :, 0],
            self._teacher_weight,
            self._teacher_bias,
            stride=self._teacher_weight.shape[2:],
        )
        # Each of SANA-1.5's tokens covers 2 x 2 of this model's.
        teacher_grid = (target.shape[2], target.shape[3])
        tokens = F.adaptive_avg_pool2d(model.patch_embedding(latents)[:, :, 0], teacher_grid)
        squared_errors = (tokens - target).square().mean(1)
        cosines = F.cosine_similarity(tokens, target)
        return LossOutput({"loss_align": squared_errors.flatten(1), "cosine": cosines.flatten(1)})


def _stack_on_device(tensors: list, device: torch.device) -> Tensor:
    return torch.stack(tensors).to(device).float()
