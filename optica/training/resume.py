"""The settings of a training command: those that its run stored, with the user's changes."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from optica.config.parsing import flatten_dict, merge_dicts, unflatten_dict
from optica.config.recipe import RESUME_MUTABLE_FIELDS, Recipe
from optica.recipes.loading import RecipeSource, build_recipe
from optica.training.options import DATASET_OPTIONS, TrainerOptions
from optica.utils.output_directory import RUN_OUTPUT, read_manifest

_FIELDS_FROM_INIT = ("vae", "text_encoder", "teacher")

log = logging.getLogger(__name__)


def restore_dataset_options(options: TrainerOptions, run_directory: Path) -> TrainerOptions:
    """Fill in each dataset that `options` omits with that of the run's last command, if any."""
    omitted_options = [option for option in DATASET_OPTIONS if getattr(options, option) is None]
    manifest = read_manifest(run_directory, RUN_OUTPUT) or {}
    last_command = manifest.get("source") or {}
    stored_paths: dict[str, Any] = {}
    for option in omitted_options:
        path = last_command.get(option)
        if path and Path(path).is_dir():
            stored_paths[option] = Path(path)
        elif path:
            log.warning("the run's --%s was %s, which is missing: pass its new path", option, path)
    return replace(options, **stored_paths)


def resolve_recipe(
    source: RecipeSource, overrides: Mapping[str, Any], run_directory: Path | None
) -> Recipe:
    """Return the recipe for `run_directory`, which need not hold a run yet.

    A stored setting changes only through a flag, or a field of the recipe file that was edited
    since the last command. Another built-in recipe brings its own `steps`, and its own value of
    every field that the weights depend on.

    Args:
        source: The built-in recipe or the file that the command names.
        overrides: The recipe fields that the command's flags set, nested by section.
        run_directory: The command's output directory, if it has one.
    """
    if run_directory is None or read_manifest(run_directory, RUN_OUTPUT) is None:
        return build_recipe(source, overrides)

    # Imported here because it imports torch, which `optica --help` must not.
    from optica.training.checkpoint.run_manifest import (
        RECIPE_FILE,
        RunManifest,
        identify_recipe_source,
    )

    manifest = RunManifest.read(run_directory)
    assert manifest is not None
    stored_fields = flatten_dict(asdict(manifest.recipe))
    last_command = manifest.source or {}
    file_fields = flatten_dict(source.fields)

    # The recipe file as the run last read it, or None if this is another file.
    previous_fields = None
    if identify_recipe_source(source) == str((run_directory / RECIPE_FILE).resolve()):
        previous_fields = {name: _to_yaml_value(value) for name, value in stored_fields.items()}
    elif identify_recipe_source(source) == last_command.get("name"):
        previous_fields = flatten_dict(last_command["fields"])
    edited_fields = _find_edited_fields(file_fields, previous_fields, manifest.recipe)
    deleted_names = (previous_fields or {}).keys() - file_fields.keys()

    has_same_base = last_command.get("base") == source.base
    retained_fields = {
        name: value
        for name, value in stored_fields.items()
        if name not in deleted_names and (has_same_base or _is_operational_field(name))
    }
    if "init" in overrides or "init" in edited_fields:  # it may have moved, with its encoders
        for name in _FIELDS_FROM_INIT:
            if name in retained_fields and retained_fields[name] == stored_fields["init"]:
                del retained_fields[name]
    changes = merge_dicts(unflatten_dict(retained_fields), unflatten_dict(edited_fields))
    return build_recipe(source._replace(fields=merge_dicts(source.fields, changes)), overrides)


def select_distillation_recipe(
    teacher_name: str | None, recipe_name: str | None
) -> tuple[str, dict[str, Any]]:
    """Return the recipe name and the overrides that distill a model.

    Args:
        teacher_name: A directory or a hub id. None is the bundled model.
        recipe_name: The user's choice. None selects by whether the model works on pixels.
    """
    from optica.generation.serialization import read_pipeline_metadata  # it imports torch

    metadata = read_pipeline_metadata(teacher_name)
    if not recipe_name:
        recipe_name = "distill-small" if metadata.compression.spatial_factor == 1 else "distill"
    return recipe_name, {"init": teacher_name or str(metadata.directory), "stage": "distill"}


def _find_edited_fields(
    file_fields: Mapping[str, Any], previous_fields: Mapping[str, Any] | None, stored_recipe: Recipe
) -> dict[str, Any]:
    if previous_fields is not None:
        return {
            name: value
            for name, value in file_fields.items()
            if name not in previous_fields or previous_fields[name] != value
        }
    # In another file, an edit cannot be told from a value that an earlier flag overrode. So every
    # field counts as edited, unless that would delete checkpoints.
    edited_fields = dict(file_fields)
    if _keeps_fewer_checkpoints(edited_fields.get("keep_checkpoints"), stored_recipe):
        del edited_fields["keep_checkpoints"]
    return edited_fields


def _to_yaml_value(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _keeps_fewer_checkpoints(keep_count: Any, recipe: Recipe) -> bool:
    """Return whether `keep_count` would delete checkpoints that `recipe` keeps. None keeps all."""
    if not isinstance(keep_count, int):
        return False
    return recipe.keep_checkpoints is None or keep_count < recipe.keep_checkpoints


def _is_operational_field(name: str) -> bool:
    """Return whether a field controls how the run executes, rather than what it trains."""
    return name != "steps" and name.partition(".")[0] in RESUME_MUTABLE_FIELDS
