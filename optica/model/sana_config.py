"""Conversion of diffusers' SANA transformer configs to `ModelConfig` fields."""

from collections.abc import Mapping
from typing import Any

from optica.errors import CheckpointError

SANA_IMAGE_CLASS = "SanaTransformer2DModel"
SANA_VIDEO_CLASS = "SanaVideoTransformer3DModel"
LONGSANA_CLASS = "SanaVideoCausalTransformer3DModel"

# The fields that SANA's architecture fixes, and that its configs therefore lack.
_SANA_FIELDS = {
    "chunk_size": None,
    "temporal_patch": 1,
    "softmax_layers": (),
    "rope_theta": (10000, 10000, 10000),
    "temporal_conv": "centred",
    "prediction_type": "velocity",
    "free_branch": False,
    "key_floor": 0,
}
_LONGSANA_FIELDS = {"chunk_size": 10, "first_chunk_size": "remainder"}
_IGNORED_KEYS = ("dropout", "sample_size", "rope_max_seq_len", "guidance_embeds_scale")
_UNSUPPORTED_KEYS = ("guidance_embeds", "norm_elementwise_affine")


def convert_sana_config(
    values: Mapping[str, Any], class_name: str = SANA_VIDEO_CLASS
) -> dict[str, Any]:
    """Return the input of `ModelConfig.from_dict` for the config `values` of a diffusers class."""
    for key in _UNSUPPORTED_KEYS:
        if values.get(key):
            raise CheckpointError(f"a SANA model with {key} is not supported")
    dropped_keys = _IGNORED_KEYS + _UNSUPPORTED_KEYS
    fields = {key: value for key, value in values.items() if key not in dropped_keys}
    if fields.get("out_channels") is None:
        fields["out_channels"] = fields.get("in_channels")
    # Only the image model reads this, as the scale of an additive position embedding.
    interpolation_scale = fields.pop("interpolation_scale", None)
    if class_name == SANA_IMAGE_CLASS:
        if interpolation_scale is not None:
            raise CheckpointError("a SANA model with interpolation_scale is not supported")
        timestep_scale = fields.pop("timestep_scale", 1)
        if timestep_scale != 1:
            raise CheckpointError(f"timestep_scale must be 1, not {timestep_scale}")
        fields |= _convert_image_fields(fields)
    fields |= _SANA_FIELDS
    if class_name == LONGSANA_CLASS:
        fields |= _LONGSANA_FIELDS
    return fields


def _convert_image_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Regroup self attention into cross attention's heads (70 x 32 to 20 x 112), and add time."""
    return {
        "num_attention_heads": fields.get("num_cross_attention_heads"),
        "attention_head_dim": fields.get("cross_attention_head_dim"),
        "patch_size": (1, fields.get("patch_size"), fields.get("patch_size")),
    }
