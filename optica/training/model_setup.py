"""The model to train: its initial weights, its trainable parameters and its sharding."""

import torch

from optica.config.recipe import Recipe
from optica.distributed.fsdp import apply_fsdp, resolve_shard_count
from optica.model.transformer import OpticaTransformer
from optica.training.objectives.flow_matching import get_compute_dtype
from optica.training.transforms.activation_checkpointing import apply_activation_checkpointing
from optica.training.transforms.float8 import apply_float8
from optica.training.transforms.lora import apply_lora

# The other stages train every parameter.
_TRAINABLE_PREFIXES_BY_STAGE = {
    "align": ("patch_embedding",),
    "adapt": ("patch_embedding", "scale_shift_table", "proj_out"),
}


def build_model(
    recipe: Recipe, device: torch.device, world_size: int, checkpointed_block_count: int | None
) -> OpticaTransformer:
    """Build the fp32 model, and apply LoRA, FP8, activation checkpointing and FSDP2 in that order.

    Every rank builds the same unsharded model from `recipe.seed`, and then keeps its shard.

    Args:
        recipe: Gives the model's config, its initial weights and the transforms to apply.
        device: This rank's device.
        world_size: The number of ranks. With one, the model is not sharded.
        checkpointed_block_count: How many blocks use activation checkpointing. None means all.
    """
    torch.manual_seed(recipe.seed)
    if recipe.init:
        state_dict = OpticaTransformer.from_pretrained(recipe.init).state_dict()
        model = OpticaTransformer.from_state_dict(recipe.model, state_dict)
    else:
        model = OpticaTransformer.from_random_init(recipe.model)
    set_trainable_parameters(model, recipe)
    if recipe.fp8:
        apply_float8(model, device)
    model.to(device)
    apply_activation_checkpointing(model, checkpointed_block_count)
    if world_size > 1:
        _shard_model(model, recipe, device, world_size)
    return model


def set_trainable_parameters(model: OpticaTransformer, recipe: Recipe) -> None:
    """Freeze the parameters that `recipe.stage` does not train, and add the recipe's LoRA."""
    prefixes = _TRAINABLE_PREFIXES_BY_STAGE.get(recipe.stage)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(prefixes is None or name.startswith(prefixes))
    if recipe.lora_rank:
        apply_lora(model, recipe.lora_rank)


def _shard_model(
    model: OpticaTransformer, recipe: Recipe, device: torch.device, world_size: int
) -> None:
    shard_count = resolve_shard_count(recipe.shard_ranks, world_size)
    if recipe.stage == "align":  # its objective calls only the patch embedding
        apply_fsdp([model.patch_embedding], world_size, shard_count, torch.float32, device)
    else:
        modules = [*model.transformer_blocks, model]
        apply_fsdp(modules, world_size, shard_count, get_compute_dtype(device), device)
