"""Arguments that several commands share: the device, the hub, the video and the recipe fields.

The recipe flags are generated here from the dataclasses, and not by tyro or jsonargparse. tyro
rejects the documented `[1,3]` and `null`, and jsonargparse by default rejects a dashed nested flag
and a bare `--curate`, so an adapter would be as long as this code.
"""

import functools
import json
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_type_hints

from optica.config.fields import FieldSpec, iterate_fields
from optica.config.generation import MAX_VIDEO_BATCH_SIZE, GenerationConfig
from optica.config.parsing import format_type, unflatten_dict
from optica.config.recipe import FieldGroup, Recipe
from optica.errors import InputError, add_error_context
from optica.recipes.loading import load_recipe
from optica.recipes.presets import DEFAULT_RECIPE_NAME, RECIPES
from optica.utils.filesystem import to_local_path
from optica.utils.hub import HubKwargs
from optica.utils.safe_yaml import parse_yaml

RECIPE_HELP = f"a YAML file, or one of the built-in recipes: {', '.join(RECIPES)}"


class RecipeSection(NamedTuple):
    """The recipe fields under one heading of `--help` and of the reference page."""

    title: str
    parent: FieldSpec | None  # the nested config that holds the fields, such as `optimizer`
    fields: list[FieldSpec]


def parse_local_path(text: str) -> Path:
    """Parse a path argument. It expands ~, which a shell does not do in `--out=~/x`."""
    try:
        return to_local_path(text)
    except InputError as error:
        raise ArgumentTypeError(str(error)) from None


def make_integer_parser(minimum: int, maximum: int) -> Callable[[str], int]:
    """Return an argparse type for a decimal integer from `minimum` to `maximum` inclusive."""

    def parse_integer(text: str) -> int:
        with suppress(ValueError):
            if minimum <= int(text) <= maximum:
                return int(text)
        raise ArgumentTypeError(
            f"the value must be from {minimum:,} to {maximum:,}, not {text:.200}"
        )

    return parse_integer


parse_batch_size = make_integer_parser(1, MAX_VIDEO_BATCH_SIZE)
parse_worker_count = make_integer_parser(0, 1024)


def build_from_namespace[Config](dataclass_type: type[Config], arguments: Namespace) -> Config:
    """Build a dataclass from the parsed arguments that have the names of its fields."""
    values = {name: getattr(arguments, name) for name in get_type_hints(dataclass_type)}
    return dataclass_type(**values)


def add_device_argument(parser: ArgumentParser) -> None:
    """Add `--device`."""
    parser.add_argument(
        "--device",
        help="the torch device, such as cpu, cuda or cuda:1 (default: a GPU if there is one)",
    )


def add_hub_arguments(parser: ArgumentParser) -> None:
    """Add the flags that `get_hub_kwargs` reads."""
    parser.add_argument(
        "--revision", help="the branch, tag or commit of a model on the hub (default: main)"
    )
    parser.add_argument(
        "--subfolder", help="the model's subdirectory within its repository or directory"
    )


def get_hub_kwargs(arguments: Namespace) -> HubKwargs:
    """Return the keyword arguments of `from_pretrained` that `add_hub_arguments` defines."""
    return {"revision": arguments.revision, "subfolder": arguments.subfolder}


def add_video_arguments(parser: ArgumentParser) -> None:
    """Add the flags of the arguments `height`, `width`, `steps`, `guidance` and `shift`."""
    flags_by_field = {
        "video.height": ("--height",),
        "video.width": ("--width",),
        "sampling.steps": ("--num-inference-steps", "--steps"),
        "sampling.guidance": ("--guidance-scale", "--guidance"),
        "sampling.shift": ("--flow-shift", "--shift"),
    }
    for field in iterate_fields(GenerationConfig):
        if field.name in flags_by_field:
            parser.add_argument(
                *flags_by_field[field.name],
                dest=field.name.rpartition(".")[2],
                type=field.type_hint,
                metavar=_get_metavar(field),
                help=_format_help(field, details="default: the model's"),
            )


def add_reuse_arguments(parser: _ActionsContainer) -> None:
    """Add the flags of `ReuseConfig` to a parser or to a group of its arguments."""
    parser.add_argument(
        "--step-cache",
        type=float,
        metavar="X",
        help="skip a step while the estimated relative change since the last computed one is below "
        "this threshold, such as 0.1 (default: 0, which computes every step)",
    )
    parser.add_argument(
        "--guidance-reuse",
        type=float,
        metavar="X",
        help="the fraction of the steps after which the negative prompt no longer runs, and its "
        "last effect is reused (default: 1, which runs it at every step)",
    )


def add_recipe_arguments(parser: ArgumentParser) -> None:
    """Add a flag for every recipe field. `parse_recipe_overrides` reads them."""
    parser.add_argument_group(
        "recipe fields",
        "The flags below override the fields of the recipe. Write a list as [1,8,8], and none as "
        "null. A true-or-false flag without a value means true. The defaults shown are those of "
        f"{DEFAULT_RECIPE_NAME}: `optica recipe NAME` prints those of another recipe.",
    )
    for section in list_recipe_sections():
        group = parser.add_argument_group(f"recipe fields: {section.title.lower()}")
        for field in section.fields:
            options: dict[str, Any] = {"dest": field.name, "default": SUPPRESS}
            if bool in (field.type_hint, *get_args(field.type_hint)):
                options |= {"nargs": "?", "const": "true"}
            flags = field.all_flags
            details = f"{format_type(field.type_hint)}; default: {format_value(field.default)}"
            group.add_argument(
                *flags, metavar=_get_metavar(field), help=_format_help(field, details), **options
            )
            # The spellings with underscores, as in a YAML file, are accepted but not listed.
            underscore_flags = [f"--{flag[2:].replace('-', '_')}" for flag in flags]
            unlisted_flags = [flag for flag in underscore_flags if flag not in flags]
            if unlisted_flags:
                group.add_argument(*unlisted_flags, help=SUPPRESS, **options)


def parse_recipe_overrides(arguments: Namespace) -> dict[str, Any]:
    """Return the nested recipe fields that were passed as flags, with values parsed as YAML."""
    overrides = {}
    for field in iterate_fields(Recipe):
        if not field.is_section and field.name in arguments:
            overrides[field.name] = _parse_field_value(field, getattr(arguments, field.name))
    return unflatten_dict(overrides)


def load_recipe_from_arguments(arguments: Namespace) -> Recipe:
    """Load the recipe that `arguments.recipe` names, with the recipe flags applied."""
    return load_recipe(arguments.recipe, parse_recipe_overrides(arguments))


@functools.cache
def list_recipe_sections() -> tuple[RecipeSection, ...]:
    """Return every recipe field that takes a value, grouped by heading."""
    fields = list(iterate_fields(Recipe))
    sections = []
    for group in FieldGroup:
        members = [field for field in fields if field.group == group]
        parent = members[0] if members[0].is_section else None
        if parent is not None:
            members = list(iterate_fields(parent.type_hint, prefix=f"{parent.name}."))
        sections.append(RecipeSection(title=group.value, parent=parent, fields=members))
    return tuple(sections)


def format_value(value: Any) -> str:
    """Format a field's value as it is written after a flag."""
    if isinstance(value, str) and value:
        return value
    return json.dumps(value, separators=(",", ":"))


def _parse_field_value(field: FieldSpec, text: str) -> Any:
    if field.type_hint is str or (field.type_hint == str | None and text != "null"):
        return text
    expected = format_type(field.type_hint)
    with add_error_context(f"{field.name} must be {expected}, not {text!r:.200}"):
        return parse_yaml(text)


def _get_metavar(field: FieldSpec) -> str:
    return "N" if field.type_hint in (int, int | None) else "X"


def _format_help(field: FieldSpec, details: str) -> str:
    # argparse applies %-formatting to help strings.
    return f"{field.description.removesuffix('.')} ({details})".replace("%", "%%")
