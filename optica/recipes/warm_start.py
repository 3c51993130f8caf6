"""Warm start: the fields that a recipe inherits from its `init` model, and compatibility checks."""

import logging
from dataclasses import asdict
from pathlib import Path
from textwrap import shorten
from typing import Any

from optica.config.model import ModelConfig
from optica.config.recipe import DEFAULT_IMAGE_CONDITIONING_PROBABILITY, Recipe
from optica.data.synthetic import detect_synthetic_dataset
from optica.encoders import load_text_encoder, load_vae
from optica.encoders.vae_loading import is_tiny_replacement
from optica.errors import ConfigError, add_error_context
from optica.generation.serialization import (
    CONVERSION_FILE,
    PipelineConfig,
    PipelineMetadata,
    download_pipeline,
    read_pipeline_metadata,
)
from optica.model.sana_config import SANA_IMAGE_CLASS
from optica.model.serialization import read_class_name, read_config, resolve_transformer_directory
from optica.utils.filesystem import read_json
from optica.utils.hub import canonicalize_model_name

BLOCK_SIZE_FIELDS = (
    "num_layers",
    "num_attention_heads",
    "attention_head_dim",
    "mlp_ratio",
    "caption_channels",
    "attention_bias",
    "norm_eps",
)
# Weights are valid only for their own values of these. The other fields of a `ModelConfig` select
# how the weights are trained and run.
_ARCHITECTURE_FIELDS = (
    *BLOCK_SIZE_FIELDS,
    "in_channels",
    "out_channels",
    "patch_size",
    "temporal_patch",
    "softmax_layers",
    "rope_theta",
    "temporal_conv",
    "residual_head",
)
_MISMATCH_HINT = "match the recipe to it, or change the model with `optica convert`"
_MAX_VALUE_CHARACTERS = 60

logger = logging.getLogger(__name__)


def get_inherited_fields(init: str, stage: str, uses_synthetic_data: bool) -> dict[str, Any]:
    """Return the nested recipe fields that the pipeline `init` determines.

    Args:
        init: The directory or hub id of a pipeline.
        stage: The recipe's stage. `full` inherits only the encoders and the architecture. The other
            stages inherit the entire model config and the sampler, and `tune` and `distill` also
            the video shape.
        uses_synthetic_data: Whether the base recipe trains on built-in scenes. `tune` and `distill`
            then use the scenes on which `init` was trained, if there are any.
    """
    metadata = read_pipeline_metadata(init)
    pipeline_config = metadata.pipeline_config
    model_fields = asdict(metadata.model_config)
    canonical_name = canonicalize_model_name(init)
    fields: dict[str, Any] = {
        "vae": canonical_name,
        "text_encoder": canonical_name,
        "wording": asdict(pipeline_config.wording),
    }
    if stage == "full":
        fields["model"] = {name: model_fields[name] for name in _ARCHITECTURE_FIELDS}
        return fields

    fields["model"] = model_fields
    fields["vae_mode"] = pipeline_config.vae_mode
    fields["sampling"] = asdict(pipeline_config.sampling)
    if stage == "align":
        fields["teacher"] = read_alignment_teacher(metadata.directory)
    if stage in ("tune", "distill"):
        fields["video"] = asdict(pipeline_config.video)
        if uses_synthetic_data:
            fields["scenes"] = detect_synthetic_dataset(download_pipeline(init).directory)
        if pipeline_config.from_image:  # training without images would lose image-to-video
            fields["image_share"] = DEFAULT_IMAGE_CONDITIONING_PROBABILITY
    return fields


def read_alignment_teacher(model_directory: Path) -> str | None:
    """Return the SANA-1.5 model that a pipeline was converted from, if it is not yet aligned."""
    report_path = model_directory / CONVERSION_FILE
    if not report_path.exists():
        return None
    return read_json(report_path).get("teacher")


def check_init_compatibility(recipe: Recipe) -> PipelineMetadata | None:
    """Check that the weights of `recipe.init` and `recipe.teacher` are valid under `recipe`.

    Returns:
        The metadata of `recipe.init`, or None if the run starts from random weights.

    Raises:
        ConfigError: The architecture, the VAE mode or an encoder differs from that of `init`, or
            the align stage has no suitable teacher.
    """
    if recipe.stage == "align":
        _check_alignment_teacher(recipe)
    if recipe.init is None:
        return None

    metadata = read_pipeline_metadata(recipe.init)
    init_settings = collect_model_settings(metadata.model_config, metadata.pipeline_config)
    recipe_settings = collect_model_settings(recipe.model, recipe)
    for name in (*_ARCHITECTURE_FIELDS, "vae_mode"):
        if recipe_settings[name] != init_settings[name]:
            raise ConfigError(
                f"{recipe.init} has {name} {init_settings[name]}, and the recipe has "
                f"{recipe_settings[name]}: {_MISMATCH_HINT}"
            )

    for field_name, load_encoder in (("vae", load_vae), ("text_encoder", load_text_encoder)):
        encoder_name = getattr(recipe, field_name)
        if canonicalize_model_name(encoder_name) == canonicalize_model_name(recipe.init):
            continue
        with add_error_context(field_name):
            if field_name == "vae" and is_tiny_replacement(encoder_name, recipe.init):
                continue
            recipe_fingerprint = load_encoder(encoder_name).identity
            init_fingerprint = load_encoder(recipe.init).identity
        if recipe_fingerprint != init_fingerprint:
            raise ConfigError(
                f"the {field_name} of {recipe.init} differs from the recipe's, {encoder_name}: "
                f"{_MISMATCH_HINT}"
            )
    return metadata


def log_config_changes(recipe: Recipe, init: PipelineMetadata) -> None:
    """Warn about the settings in which `recipe` differs from `init`, and a skipped align stage."""
    changes = describe_changes(
        before=collect_model_settings(init.model_config, init.pipeline_config),
        after=collect_model_settings(recipe.model, recipe),
    )
    if changes:
        summary = ", ".join(f"{name} from {change}" for name, change in changes.items())
        logger.warning("this run changes %s", summary)
    if recipe.stage != "align" and read_alignment_teacher(init.directory):
        logger.warning(
            "the patch embedding of %s is random: the paper runs align first", recipe.init
        )


def collect_model_settings(
    config: ModelConfig, encoder_settings: PipelineConfig | Recipe
) -> dict[str, Any]:
    """Return the model config, the VAE mode and the prompt preprocessing as one flat dict."""
    settings = asdict(config)
    settings["vae_mode"] = encoder_settings.vae_mode
    for name, value in asdict(encoder_settings.wording).items():
        settings[f"wording.{name}"] = value
    # Quoted, so that an empty instruction is visible in a message.
    settings["wording.instruction"] = repr(encoder_settings.wording.instruction)
    return settings


def describe_changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, str]:
    """Return "OLD to NEW" for each key of `before` whose value differs in `after`."""
    changes = {}
    for name, old_value in before.items():
        if old_value != after[name]:
            old_text = shorten(str(old_value), _MAX_VALUE_CHARACTERS)
            new_text = shorten(str(after[name]), _MAX_VALUE_CHARACTERS)
            changes[name] = f"{old_text} to {new_text}"
    return changes


def _check_alignment_teacher(recipe: Recipe) -> None:
    if not recipe.teacher:
        raise ConfigError(
            "stage align needs a --teacher, or an --init that `optica convert` made from SANA-1.5. "
            "A model from SANA-Video keeps its latent space, so start with `optica train adapt`"
        )
    with add_error_context("teacher"):
        directory = resolve_transformer_directory(recipe.teacher, download_weights=False)
        class_name = read_class_name(directory)
        if class_name != SANA_IMAGE_CLASS:
            raise ConfigError(f"{recipe.teacher} must be a {SANA_IMAGE_CLASS}, not a {class_name}")
        teacher_hidden_size = read_config(directory, allow_image_model=True).hidden_size
        if recipe.init and teacher_hidden_size != recipe.model.hidden_size:
            raise ConfigError(
                f"the hidden size of {recipe.teacher} must be the model's, "
                f"{recipe.model.hidden_size}, not {teacher_hidden_size}"
            )
