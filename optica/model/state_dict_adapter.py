"""Adaptation of a stored Optica or SANA state dict to a model with another config."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from optica.config.model import ModelConfig
from optica.errors import CheckpointError, format_names
from optica.model.sana_config import SANA_IMAGE_CLASS
from optica.model.serialization import read_class_name, read_config, read_tensors
from optica.model.transformer import OpticaTransformer

SANA_IMAGE_PATCH_EMBEDDING = "patch_embed.proj"  # SANA-1.5's name for `patch_embedding`

# The layers that are specific to a VAE's latent space.
_LATENT_LAYER_PREFIXES = ("patch_embed", "proj_out", "residual_out")
_TEMPORAL_CONV_SUFFIX = "conv_temp.weight"
_INITIALIZER_DESCRIPTIONS = {
    "temporal_down.weight": "a mean over frames",
    "temporal_up.weight": "a copy to each",
}


class StateDictChanges(NamedTuple):
    """A description of each tensor that was not copied unchanged, by key.

    A reinitialized tensor is in both `added` and `dropped`. The fields are stored keys.
    """

    added: dict[str, str]
    dropped: dict[str, str]
    changed: dict[str, str]


def get_source_meta_tensors(directory: Path) -> dict[str, Tensor]:
    """Return the state dict that the config in `directory` implies, on the meta device."""
    config = read_config(directory, allow_image_model=True)
    tensors = OpticaTransformer.create_on_meta(config).state_dict()
    if read_class_name(directory) != SANA_IMAGE_CLASS:
        return tensors
    tensors = {k: v for k, v in tensors.items() if not k.endswith(_TEMPORAL_CONV_SUFFIX)}
    tensors[f"{SANA_IMAGE_PATCH_EMBEDDING}.weight"] = tensors.pop("patch_embedding.weight")[:, :, 0]
    tensors[f"{SANA_IMAGE_PATCH_EMBEDDING}.bias"] = tensors.pop("patch_embedding.bias")
    return tensors


def read_source_tensors(
    directory: Path, key_filter: Callable[[str], bool] = lambda key: True
) -> dict[str, Tensor]:
    """Read the tensors that pass `key_filter`, in fp32 on the CPU. The model may be SANA-1.5."""
    expected = get_source_meta_tensors(directory)
    return read_tensors(directory, expected, torch.float32, "cpu", key_filter)


def adapt_state_dict(
    directory: Path, config: ModelConfig, same_latent_space: bool
) -> tuple[OpticaTransformer, StateDictChanges]:
    """Build a model with `config` from the weights in `directory`.

    New tensors are initialized as in training, from torch's global generator.

    Args:
        same_latent_space: Whether both models use the same VAE. If not, the patch embedding and the
            output projections are reinitialized.

    Raises:
        CheckpointError: Any other tensor, temporal layers aside, would be added or dropped.
    """
    source_config = read_config(directory, allow_image_model=True)
    source_tensors = read_source_tensors(directory)
    model = OpticaTransformer.create_on_meta(config)
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    copies_latent_layers = same_latent_space and source_config.patch_size == config.patch_size
    tensors = {
        key: tensor
        for key, tensor in source_tensors.items()
        if tensor.shape == shapes.get(key)
        and (copies_latent_layers or not key.startswith(_LATENT_LAYER_PREFIXES))
    }
    added_keys = [key for key in shapes if key not in tensors]
    dropped_keys = [key for key in source_tensors if key not in tensors]
    mismatched_keys = [
        key for key in dict.fromkeys(added_keys + dropped_keys) if not _can_reinitialize(key)
    ]
    if mismatched_keys:
        raise CheckpointError(
            f"{directory} does not fit the recipe's model, at {format_names(mismatched_keys, 5)}"
        )

    changed = {}
    if source_config.temporal_conv != config.temporal_conv:
        source_offsets = source_config.temporal_conv_offsets
        (dropped_offset,) = set(source_offsets) - set(config.temporal_conv_offsets)
        for key in [key for key in tensors if key.endswith(_TEMPORAL_CONV_SUFFIX)]:
            tensors[key] = _realign_taps(tensors[key], source_offsets, config.temporal_conv_offsets)
            changed[key] = f"each tap keeps its time, and the one at t{dropped_offset:+} is dropped"

    one_block_config = replace(config, num_layers=1, softmax_layers=())
    initial_model = OpticaTransformer.from_random_init(one_block_config)
    for key in added_keys:
        key_in_first_block = re.sub(r"\.\d+\.", ".0.", key)
        tensors[key] = initial_model.get_parameter(key_in_first_block).detach().clone()
    model.load_state_dict(tensors, assign=True)
    changes = StateDictChanges(
        added={key: _describe_new_tensor(key, tensors[key]) for key in added_keys},
        dropped={key: str(tuple(source_tensors[key].shape)) for key in sorted(dropped_keys)},
        changed=changed,
    )
    return model.eval(), changes


def _can_reinitialize(key: str) -> bool:
    is_temporal = key.startswith("temporal_") or key.endswith(_TEMPORAL_CONV_SUFFIX)
    return is_temporal or key.startswith(_LATENT_LAYER_PREFIXES)


def _realign_taps(
    weight: Tensor, source_offsets: tuple[int, ...], target_offsets: tuple[int, ...]
) -> Tensor:
    """Move each tap of `weight`, (D, D, 3, 1), so that a single frame's output is unchanged."""
    taps_by_offset = dict(zip(source_offsets, weight.unbind(2), strict=True))
    zero = torch.zeros_like(weight[:, :, 0])
    return torch.stack([taps_by_offset.get(offset, zero) for offset in target_offsets], dim=2)


def _describe_new_tensor(key: str, tensor: Tensor) -> str:
    initializer = _INITIALIZER_DESCRIPTIONS.get(key, "random" if tensor.any() else "zero")
    return f"{tuple(tensor.shape)}, {initializer}"
