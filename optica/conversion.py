"""Convert a SANA checkpoint or an Optica model into a pipeline from which a recipe can train."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import torch

from optica.config.model import ModelConfig
from optica.encoders import load_vae
from optica.encoders.text import PIPELINE_FILES as TEXT_ENCODER_FILES
from optica.encoders.vae import PIPELINE_FILES as VAE_FILES
from optica.encoders.vae_loading import is_tiny_replacement
from optica.errors import ConfigError
from optica.generation.pipeline import OpticaPipeline
from optica.generation.serialization import (
    CONVERSION_FILE,
    MODEL_INDEX_FILE,
    PipelineConfig,
    read_pipeline_metadata,
)
from optica.model.sana_config import SANA_IMAGE_CLASS
from optica.model.serialization import CLASS_NAME as OPTICA_TRANSFORMER_CLASS
from optica.model.serialization import read_class_name, read_config, resolve_transformer_directory
from optica.model.state_dict_adapter import StateDictChanges, adapt_state_dict
from optica.recipes.encoders import RecipeEncoders, build_generation_config
from optica.recipes.loading import load_recipe
from optica.recipes.warm_start import (
    BLOCK_SIZE_FIELDS,
    collect_model_settings,
    describe_changes,
    read_alignment_teacher,
)
from optica.utils.atomic_save import finish_interrupted_save, save_atomically
from optica.utils.filesystem import read_json, write_json
from optica.utils.hub import (
    HubKwargs,
    canonicalize_model_name,
    is_local_directory,
    resolve_model_directory,
)
from optica.utils.output_directory import CONVERSION_OUTPUT, claim_output_directory

_SOFTMAX_LAYER_INTERVAL = 4  # as in the paper: every fourth block, ending at the last


class ConversionReport(NamedTuple):
    """What a conversion changed. It is also written to conversion.json."""

    tensors: StateDictChanges
    settings: dict[str, str]  # "OLD to NEW" for each changed setting
    teacher: str | None  # the image model for the align stage, if the result needs that stage


def convert_model(
    source: str,
    output_directory: Path,
    recipe_name: str,
    overrides: dict[str, Any],
    **hub_kwargs: Unpack[HubKwargs],
) -> ConversionReport:
    """Convert a model, and write the resulting pipeline and its report atomically.

    The source determines the block sizes and the text encoder. A video model also determines the
    VAE, the patch size and the RoPE bases. The recipe determines everything else.

    Args:
        source: The directory or hub id of a SANA-1.5, SANA-Video, LongSANA or Optica model.
        output_directory: A new or empty directory.
        recipe_name: The built-in name or the YAML file of the video recipe that will be trained.
        overrides: Nested recipe fields that take precedence over both the source and the recipe.
        hub_kwargs: The revision, subfolder and other hub options of `source`.

    Raises:
        InputError: `output_directory` is not empty, or the source does not fit the recipe.
    """
    finish_interrupted_save(output_directory)
    if (output_directory / CONVERSION_FILE).exists():
        raise ConfigError(
            f"{output_directory} is not empty: it holds a complete converted model. "
            "Use it, or choose another --output"
        )
    with (
        claim_output_directory(output_directory, CONVERSION_OUTPUT),
        save_atomically(output_directory, stale_patterns=()) as staging_directory,
    ):
        report = _write_pipeline(source, staging_directory, recipe_name, overrides, hub_kwargs)
        write_json(
            staging_directory / CONVERSION_FILE,
            {"teacher": report.teacher, "settings": report.settings, **report.tensors._asdict()},
        )
    return report


def _write_pipeline(
    source: str,
    output_directory: Path,
    recipe_name: str,
    overrides: dict[str, Any],
    hub_kwargs: HubKwargs,
) -> ConversionReport:
    # Read the config, and reject an invalid override before any weights are downloaded.
    config_directory = resolve_transformer_directory(source, download_weights=False, **hub_kwargs)
    source_config = read_config(config_directory, allow_image_model=True)
    source_class = read_class_name(config_directory)
    is_image_model = source_class == SANA_IMAGE_CLASS
    recipe_config = load_recipe(recipe_name).model
    inherited_fields: dict[str, Any] = {
        "model": _get_inherited_model_fields(source_config, recipe_config, is_image_model)
    }
    load_recipe(recipe_name, overrides, inherited_fields)

    # An image model's VAE is downloaded for the align stage, but the result does not use it.
    source_root = resolve_model_directory(source, [*TEXT_ENCODER_FILES, *VAE_FILES], **hub_kwargs)
    if (source_root / "text_encoder").is_dir():
        inherited_fields["text_encoder"] = str(source_root)
    if (source_root / "vae").is_dir() and not is_image_model:
        inherited_fields["vae"] = str(source_root)
    if (source_root / MODEL_INDEX_FILE).exists() and not is_image_model:
        pipeline_config = read_pipeline_metadata(source, **hub_kwargs).pipeline_config
    else:
        pipeline_config = PipelineConfig(base_model=None if is_local_directory(source) else source)
    if source_class == OPTICA_TRANSFORMER_CLASS:
        inherited_fields["wording"] = asdict(pipeline_config.wording)
    recipe = load_recipe(recipe_name, overrides, inherited_fields)

    # The encoders are copied from their files and never run, so bf16 only saves memory.
    encoders = RecipeEncoders.from_recipe(recipe, torch.device("cpu"), dtype=torch.bfloat16)
    if is_image_model:
        same_latent_space = False
    elif inherited_fields.get("vae") in (None, recipe.vae):
        same_latent_space = True
    else:
        same_latent_space = is_tiny_replacement(source_root, recipe.vae) or (
            load_vae(source_root).identity == encoders.vae.identity
        )

    config = encoders.with_encoder_channels(recipe.model)
    weights_directory = resolve_transformer_directory(source, **hub_kwargs)
    with torch.random.fork_rng(devices=[]):  # new tensors are initialized from the global generator
        torch.default_generator.manual_seed(recipe.seed)
        model, tensor_changes = adapt_state_dict(weights_directory, config, same_latent_space)
    pipeline = OpticaPipeline(
        model,
        encoders.vae,
        encoders.text_encoder,
        defaults=build_generation_config(recipe, encoders),
        base_model=pipeline_config.base_model,
    )
    pipeline.save_pretrained(output_directory, dtype=getattr(torch, recipe.stored_dtype))

    source_settings = collect_model_settings(source_config, pipeline_config)
    teacher: str | None
    if is_image_model:
        source_settings |= _read_image_model_settings(config_directory)
        # With a revision or a subfolder, the hub id alone would name a different model.
        teacher = canonicalize_model_name(source_root if any(hub_kwargs.values()) else source)
    else:
        teacher = read_alignment_teacher(source_root)
    setting_changes = describe_changes(source_settings, collect_model_settings(config, recipe))
    return ConversionReport(tensors=tensor_changes, settings=setting_changes, teacher=teacher)


def _get_inherited_model_fields(
    source_config: ModelConfig, recipe_config: ModelConfig, is_image_model: bool
) -> dict[str, Any]:
    """Return the model config fields that the source determines."""
    fields = {name: getattr(source_config, name) for name in BLOCK_SIZE_FIELDS}
    if not is_image_model:  # its patch size is for a different VAE, and it has no RoPE
        fields["patch_size"] = source_config.patch_size
        fields["rope_theta"] = source_config.rope_theta
    if source_config.softmax_layers:
        fields["softmax_layers"] = source_config.softmax_layers
    elif recipe_config.softmax_layers and recipe_config.num_layers != source_config.num_layers:
        last_layer_index = source_config.num_layers - 1
        fields["softmax_layers"] = sorted(range(last_layer_index, -1, -_SOFTMAX_LAYER_INTERVAL))
    return fields


def _read_image_model_settings(config_directory: Path) -> dict[str, Any]:
    """Return SANA-1.5's original values of the settings that `read_config` adapts for video."""
    stored_config = read_json(config_directory / "config.json")
    adapted_names = ("num_attention_heads", "attention_head_dim", "rope_theta", "temporal_conv")
    settings = {name: stored_config.get(name) for name in adapted_names}
    # diffusers' SanaPipeline hard-codes its prompt preprocessing.
    settings["wording.instruction"] = "that of diffusers"
    settings["wording.lower_case"] = True
    settings["wording.max_tokens"] = 300
    return settings
