"""List the built-in recipes, or print one as YAML with every field."""

import sys
from argparse import ArgumentParser, Namespace

from optica.cli.arguments import (
    RECIPE_HELP,
    add_recipe_arguments,
    load_recipe_from_arguments,
    parse_recipe_overrides,
)
from optica.cli.console import print_table
from optica.errors import ConfigError
from optica.recipes.loading import format_recipe_yaml
from optica.recipes.presets import RECIPES


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `optica recipe`."""
    parser.usage = "%(prog)s [RECIPE] [--FIELD X ...]"
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help=f"the recipe to print: {RECIPE_HELP}"
    )
    add_recipe_arguments(parser)


def run(arguments: Namespace) -> None:
    """Print the named recipe with the flags applied, or a table of the built-in recipes."""
    if arguments.recipe:
        recipe = load_recipe_from_arguments(arguments)
        # Written as bytes, so that a redirect gives UTF-8 in any locale.
        sys.stdout.buffer.write(format_recipe_yaml(recipe).encode())
        return
    if parse_recipe_overrides(arguments):
        raise ConfigError("recipe flags need a RECIPE to override, as in `optica recipe tiny`")
    rows = []
    for name, recipe in RECIPES.items():
        inherits_shape = recipe.stage in ("tune", "distill")
        video = "the shape of --init" if inherits_shape else str(recipe.video)
        rows.append([name, video, f"{recipe.steps:,}", str(recipe.batch_size)])
    print_table(None, ["Recipe", "Video", "Steps", "Batch size"], rows, left_aligned_columns=2)
