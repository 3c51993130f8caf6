"""Train a model from a recipe, in one process or under torchrun. The same command resumes."""

from argparse import ArgumentParser, Namespace

from optica.cli.arguments import RECIPE_HELP, add_recipe_arguments, parse_recipe_overrides
from optica.cli.training_arguments import add_run_arguments
from optica.cli.training_console import run_training_command


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `optica train`."""
    parser.usage = "%(prog)s RECIPE --output RUN [--data DATA] [--FIELD X ...]"
    parser.add_argument("recipe", help=RECIPE_HELP)
    add_run_arguments(parser)
    add_recipe_arguments(parser)


def run(arguments: Namespace) -> None:
    """Run `optica train`."""
    run_training_command(arguments.recipe, parse_recipe_overrides(arguments), arguments)
