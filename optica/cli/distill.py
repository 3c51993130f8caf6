"""Distill a model into 4 denoising steps with no guidance. The same command resumes."""

from argparse import ArgumentParser, Namespace

from optica.cli.arguments import RECIPE_HELP, add_recipe_arguments, parse_recipe_overrides
from optica.cli.training_arguments import add_run_arguments
from optica.cli.training_console import run_training_command
from optica.errors import ConfigError
from optica.training.resume import select_distillation_recipe


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `optica distill`."""
    parser.usage = "%(prog)s [MODEL] --output RUN [--data DATA] [--student-steps N] [--FIELD X ...]"
    parser.add_argument(
        "teacher_model",
        nargs="?",
        metavar="MODEL",
        help="the teacher, from which the student also starts: a directory or a hub id (default: "
        "the bundled model)",
    )
    parser.add_argument(
        "--recipe",
        help=f"{RECIPE_HELP} (default: distill, or distill-small for a model on pixels)",
    )
    add_run_arguments(parser)
    add_recipe_arguments(parser)


def run(arguments: Namespace) -> None:
    """Run `optica distill`."""
    overrides = parse_recipe_overrides(arguments)
    if "init" in overrides:
        raise ConfigError(
            f"--init {overrides['init']} does not apply to distillation: pass the model as MODEL"
        )
    recipe_name, distillation_overrides = select_distillation_recipe(
        arguments.teacher_model, arguments.recipe
    )
    run_training_command(recipe_name, overrides | distillation_overrides, arguments)
