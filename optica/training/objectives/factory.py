"""The choice of objective for a recipe's stage."""

from collections.abc import Callable

import torch

from optica.config.recipe import Recipe
from optica.flow.loss import LossOutput
from optica.model.transformer import OpticaTransformer
from optica.recipes.encoders import RecipeEncoders
from optica.training.dataloader import SampleList
from optica.training.objectives.alignment import AlignmentObjective
from optica.training.objectives.distillation import DistillationObjective
from optica.training.objectives.flow_matching import FlowMatchingObjective, get_compute_dtype

Objective = Callable[[OpticaTransformer, SampleList], LossOutput]


def load_teacher(recipe: Recipe, device: torch.device) -> OpticaTransformer | None:
    """Return the unsharded teacher of a distillation, which is `recipe.init`, or else None."""
    if recipe.stage != "distill":
        return None
    return OpticaTransformer.from_pretrained(
        str(recipe.init), dtype=get_compute_dtype(device), device=device
    )


def build_objective(
    recipe: Recipe,
    encoders: RecipeEncoders,
    device: torch.device,
    teacher: OpticaTransformer | None = None,
) -> Objective:
    """Return the objective of `recipe.stage`. `teacher` is the result of `load_teacher`."""
    if recipe.stage == "align":
        return AlignmentObjective(recipe, device)
    empty_prompt = encoders.text_encoder.encode("", negative=True)
    if teacher is not None:
        return DistillationObjective(recipe, empty_prompt, teacher)
    return FlowMatchingObjective(recipe, empty_prompt, device)
