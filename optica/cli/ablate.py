"""Train and evaluate the paper's ablation on a recipe. The same command resumes."""

from argparse import ArgumentParser, Namespace

from optica.cli.arguments import (
    RECIPE_HELP,
    add_recipe_arguments,
    make_integer_parser,
    parse_local_path,
    parse_recipe_overrides,
)
from optica.cli.console import show_progress_bar
from optica.cli.evaluation_arguments import (
    add_evaluation_arguments,
    get_evaluation_options,
    print_evaluation_report,
)
from optica.cli.training_arguments import add_trainer_arguments, get_trainer_options
from optica.errors import ShutdownRequested, check_extra_installed
from optica.recipes.loading import read_recipe_source
from optica.recipes.presets import ABLATION_VARIANTS
from optica.training.resume import resolve_recipe


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `optica ablate`."""
    parser.usage = (
        "%(prog)s [RECIPE] --output DIRECTORY [--rows ROW ...] [--seeds N] [--FIELD X ...]"
    )
    parser.add_argument(
        "recipe",
        nargs="?",
        default="lanes",
        metavar="RECIPE",
        help=f"{RECIPE_HELP} (default: lanes)",
    )
    parser.add_argument(
        "--output",
        "--out",
        dest="out",
        type=parse_local_path,
        required=True,
        metavar="DIRECTORY",
        help="the directory for the runs and the report: a new one, or an ablation to resume",
    )
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=ABLATION_VARIANTS,
        default=list(ABLATION_VARIANTS),
        metavar="ROW",
        help=f"the model variants to compare (default: all of {', '.join(ABLATION_VARIANTS)})",
    )
    parser.add_argument(
        "--seeds",
        type=make_integer_parser(1, 1000),
        default=3,
        metavar="N",
        help="the number of training seeds for each row. The no-* rows have one (default: 3)",
    )
    add_trainer_arguments(parser)
    add_evaluation_arguments(parser)
    add_recipe_arguments(parser)


def run(arguments: Namespace) -> None:
    """Run the ablation, and print its tables on rank 0."""
    # All of an ablation's runs have the same operational settings, such as keep_checkpoints.
    any_run_directory = next(arguments.out.glob("runs/*/"), None)
    recipe = resolve_recipe(
        read_recipe_source(arguments.recipe), parse_recipe_overrides(arguments), any_run_directory
    )
    check_extra_installed("evaluation", "cv2")
    from optica.distributed.context import get_local_device, get_rank_and_world_size
    from optica.evaluation.ablation import run_ablation

    rank, _ = get_rank_and_world_size()
    device = get_local_device(arguments.device)
    try:
        report = run_ablation(
            recipe,
            arguments.out,
            variants=arguments.rows,
            seed_count=arguments.seeds,
            trainer_options=get_trainer_options(arguments, device),
            evaluation_options=get_evaluation_options(arguments),
            device=device,
            progress=show_progress_bar,
        )
    except ShutdownRequested:
        if rank == 0:
            print("Stopped: the same command resumes")
        raise
    if rank == 0:
        print_evaluation_report(report, arguments.out)
