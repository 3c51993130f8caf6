"""Resolve a recipe from a built-in name or a YAML file, and write one as YAML."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import yaml

from optica.config.parsing import apply_overrides, find_closest_name, merge_dicts
from optica.config.recipe import Recipe
from optica.errors import ConfigError, add_error_context
from optica.recipes.presets import ABLATION_RECIPES, DEFAULT_RECIPE_NAME, RECIPES
from optica.utils.filesystem import to_local_path
from optica.utils.hub import canonicalize_model_name
from optica.utils.safe_yaml import MAX_YAML_BYTES, parse_yaml


class RecipeSource(NamedTuple):
    """A recipe as a command names it, before any flag is applied."""

    name: str  # the name of a built-in recipe, or the path of a YAML file
    base: str  # the name of the built-in recipe
    fields: dict[str, Any]  # the YAML file's overrides of `base`


class _RecipeYamlDumper(yaml.SafeDumper):
    """A dumper that writes a tuple on one line, and quotes a string that `parse_yaml` misreads.

    PyYAML would leave the string "08" unquoted, and `parse_yaml` reads that as the integer 8.
    """

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, tuple):
            return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)
        if isinstance(data, str) and data.lstrip("+-")[:1].isdigit():
            return self.represent_scalar("tag:yaml.org,2002:str", data, style="'")
        return super().represent_data(data)


def load_recipe(
    name: str,
    overrides: Mapping[str, Any] | None = None,
    inherited_fields: Mapping[str, Any] | None = None,
) -> Recipe:
    """Load a built-in recipe, or a YAML file of overrides to the built-in recipe in its `base`.

    The order of precedence, from the lowest, is the built-in recipe, the inherited fields, the
    YAML file and `overrides`.

    Args:
        name: A key of `RECIPES`, or the path of a YAML file.
        overrides: Nested values from flags, such as `{"optimizer": {"learning_rate": 1e-4}}`.
        inherited_fields: The nested values that a source model determines, in a conversion. By
            default they are read from the model that `init` names, if there is one.

    Raises:
        InputError: The recipe does not exist, a field is invalid, or `init` cannot be read.
    """
    return build_recipe(read_recipe_source(name), overrides, inherited_fields)


def read_recipe_source(name: str) -> RecipeSource:
    """Look up a built-in recipe, or parse a YAML file without validating its fields."""
    if name in RECIPES:
        return RecipeSource(name=name, base=name, fields={})
    path = to_local_path(name)
    if not path.is_file():
        raise ConfigError(
            f"{name} is not a YAML file or a built-in recipe: {_suggest_recipe(name)}"
        )
    with path.open("rb") as file, add_error_context(name):
        fields = parse_yaml(file.read(MAX_YAML_BYTES + 1))
        if not isinstance(fields, dict):
            raise ConfigError(f"the file must map field names to values, not {fields!r:.200}")
        base = str(fields.pop("base", DEFAULT_RECIPE_NAME))
        if base not in RECIPES:
            raise ConfigError(
                f"base must be a built-in recipe, not {base:.200}: {_suggest_recipe(base)}"
            )
    return RecipeSource(name=name, base=base, fields=fields)


def build_recipe(
    recipe_source: RecipeSource,
    overrides: Mapping[str, Any] | None = None,
    inherited_fields: Mapping[str, Any] | None = None,
) -> Recipe:
    """Build the recipe of a parsed source. The other arguments are those of `load_recipe`."""
    base = RECIPES[recipe_source.base]
    explicit_fields = merge_dicts(recipe_source.fields, overrides or {})
    init = explicit_fields.get("init")
    if inherited_fields is None and isinstance(init, str):
        from optica.recipes.warm_start import get_inherited_fields  # it imports torch

        stage = explicit_fields.get("stage", base.stage)
        with add_error_context("init"):
            inherited_fields = get_inherited_fields(
                init, stage, uses_synthetic_data=bool(base.scenes)
            )
        explicit_fields["init"] = canonicalize_model_name(init)
        if recipe_source.base in ABLATION_RECIPES:
            # Inheriting it would turn the recipe into another ablation variant.
            del inherited_fields["model"]["temporal_conv"]

    if recipe_source.name in RECIPES:
        return _apply_fields(base, inherited_fields or {}, explicit_fields)
    error_context = f"{recipe_source.name} or a flag" if overrides else recipe_source.name
    with add_error_context(error_context):
        return _apply_fields(base, inherited_fields or {}, explicit_fields)


def format_recipe_yaml(recipe: Recipe) -> str:
    """Return a YAML document with every field, from which `load_recipe` gives an equal recipe."""
    return yaml.dump(asdict(recipe), Dumper=_RecipeYamlDumper, sort_keys=False, allow_unicode=True)


def _apply_fields(
    base: Recipe, inherited_fields: Mapping[str, Any], explicit_fields: Mapping[str, Any]
) -> Recipe:
    """Apply both sets of fields. `image_share` is inherited only by a recipe that supports it."""
    inherited_fields = dict(inherited_fields)
    image_share = inherited_fields.pop("image_share", 0)
    recipe = apply_overrides(base, merge_dicts(inherited_fields, explicit_fields))
    if image_share and recipe.supports_image_conditioning and "image_share" not in explicit_fields:
        return replace(recipe, image_share=image_share)
    return recipe


def _suggest_recipe(name: str) -> str:
    closest_name = find_closest_name(name, RECIPES)
    if closest_name is None:
        return f"the built-in recipes are {', '.join(RECIPES)}"
    return f"did you mean {closest_name}?"
