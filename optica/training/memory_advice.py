"""The flags that bring a recipe within a memory budget, each verified with the cost model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from optica.config.encoding import VAECompression
from optica.config.generation import count_positions
from optica.config.recipe import Recipe
from optica.training.memory_planner import MemoryEstimate, TrainingCostModel

_SUGGESTED_LORA_RANK = 32


@dataclass(frozen=True)
class _RecipeCandidate:
    """A recipe, and the flags that derive it from the user's."""

    cost_model: TrainingCostModel
    compression: VAECompression
    budget_bytes: float
    flags: tuple[str, ...] = ()

    @property
    def recipe(self) -> Recipe:
        return self.cost_model.recipe

    def apply_flags(self, flags: str, **recipe_changes: Any) -> "_RecipeCandidate":
        cost_model = replace(self.cost_model, recipe=replace(self.recipe, **recipe_changes))
        return replace(self, cost_model=cost_model, flags=(*self.flags, flags))

    def estimate_memory(self) -> MemoryEstimate:
        """Return the memory with the most activation checkpointing that the recipe allows."""
        block_count = self.recipe.model.num_layers if self.recipe.checkpoint_blocks else 0
        shape = self.recipe.video.get_latent_shape(self.compression)
        return self.cost_model.estimate_memory(shape, block_count)

    def fits_budget(self) -> bool:
        return self.estimate_memory().total <= self.budget_bytes

    def format_flags(self) -> str:
        return " ".join(self.flags)


def list_fitting_flags(
    cost_model: TrainingCostModel, compression: VAECompression, budget_bytes: float
) -> list[str]:
    """Return alternative sets of flags, each of which fits a recipe that is over `budget_bytes`.

    Flags that leave the trained weights unchanged are tried first, and end the search if they
    suffice. The result is empty if no single change of the ranks, frames or resolution fits.
    """
    base = _RecipeCandidate(cost_model, compression, budget_bytes)
    if not base.recipe.checkpoint_blocks:
        base = base.apply_flags("--checkpoint-blocks auto", checkpoint_blocks="auto")
        if base.fits_budget():
            return [base.format_flags()]
    if cost_model.micro_batch_size > 1:
        candidate = _shrink_to_fit(base, cost_model.micro_batch_size, _set_micro_batch_size)
        if candidate is not None:
            return [candidate.format_flags()]
        base = _set_micro_batch_size(base, 1)

    recipe = base.recipe
    position_count = count_positions(recipe.video.frames, recipe.model, compression)
    row_count = recipe.video.height // (compression.spatial_factor * recipe.model.patch_size[1])
    candidates = [
        _shard_to_fit(base),
        _add_lora_to_fit(base),
        # A single frame would turn a video recipe into an image recipe.
        _shrink_to_fit(base, position_count, _set_position_count, minimum=2),
        _shrink_to_fit(base, row_count, _set_row_count, exponent=2),
    ]
    return [candidate.format_flags() for candidate in candidates if candidate is not None]


def _shard_to_fit(base: _RecipeCandidate) -> _RecipeCandidate | None:
    """Shard across all ranks, and double their number for as long as each rank has a sample."""
    if base.recipe.shard_ranks:
        base = base.apply_flags("--shard-ranks null", shard_ranks=None)
    activation_bytes = base.estimate_memory().activations
    world_size = base.cost_model.world_size
    flags = base.flags
    while True:
        cost_model = replace(base.cost_model, world_size=world_size)
        if cost_model.estimate_model_memory().total + activation_bytes <= base.budget_bytes:
            return replace(base, cost_model=cost_model, flags=flags)
        world_size *= 2
        if world_size > base.recipe.batch_size:
            return None
        flags = (*base.flags, f"--ranks {world_size}")


def _add_lora_to_fit(base: _RecipeCandidate) -> _RecipeCandidate | None:
    recipe = base.recipe
    supports_lora = recipe.init and recipe.stage in ("full", "tune", "distill")
    if recipe.lora_rank or not supports_lora or not find_spec("peft"):
        return None
    rank = _SUGGESTED_LORA_RANK
    candidate = base.apply_flags(f"--lora-rank {rank}", lora_rank=rank)
    return candidate if candidate.fits_budget() else None


def _shrink_to_fit(
    base: _RecipeCandidate,
    size: int,
    set_size: Callable[[_RecipeCandidate, int], _RecipeCandidate],
    minimum: int = 1,
    exponent: int = 1,
) -> _RecipeCandidate | None:
    """Reduce `size` until the recipe fits. Activations grow about as `size ** exponent`."""
    memory = base.estimate_memory()
    activation_budget = base.budget_bytes - (memory.total - memory.activations)
    while size > minimum and activation_budget > 0:
        estimated_size = int(size * (activation_budget / memory.activations) ** (1 / exponent))
        size = max(minimum, min(estimated_size, size - 1))
        candidate = set_size(base, size)
        if candidate.fits_budget():
            return candidate
        memory = candidate.estimate_memory()
    return None


def _set_micro_batch_size(base: _RecipeCandidate, size: int) -> _RecipeCandidate:
    return base.apply_flags(f"--micro-batch-size {size}", micro_batch_size=size)


def _set_position_count(base: _RecipeCandidate, position_count: int) -> _RecipeCandidate:
    latent_frame_count = position_count * base.recipe.model.temporal_patch
    frame_count = base.compression.count_pixel_frames(latent_frame_count)
    video = replace(base.recipe.video, frames=frame_count)
    return base.apply_flags(f"--video.frames {frame_count}", video=video)


def _set_row_count(base: _RecipeCandidate, row_count: int) -> _RecipeCandidate:
    """Scale the video to `row_count` rows of tokens, keeping its aspect ratio."""
    video = base.recipe.video
    _, patch_height, patch_width = base.recipe.model.patch_size
    row_pixels = base.compression.spatial_factor * patch_height
    column_pixels = base.compression.spatial_factor * patch_width
    height = row_count * row_pixels
    column_count = max(1, video.width * height // video.height // column_pixels)
    width = column_count * column_pixels
    return base.apply_flags(
        f"--video.height {height} --video.width {width}",
        video=replace(video, height=height, width=width),
    )
