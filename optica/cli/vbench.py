"""Generate the videos of VBench's suite, or read its results as Quality, Semantic and Total."""

from argparse import ArgumentParser, Namespace

from optica.cli.arguments import parse_batch_size, parse_local_path
from optica.cli.console import print_table
from optica.cli.generation_arguments import add_generation_arguments
from optica.utils.filesystem import check_writable_directory

_GENERATE_HELP = (
    "Generate the suite's videos: 5 for each prompt, and 25 for a temporal_flickering prompt. "
    "They are partitioned across ranks, and the same command resumes."
)
_SCORE_HELP = (
    "Print the scores. temporal_flickering must be evaluated after `vbench static_filter`."
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the subcommands `generate` and `score`."""
    subparsers = parser.add_subparsers(metavar="STEP", required=True)

    generate_parser = subparsers.add_parser(
        "generate", help=_GENERATE_HELP, description=_GENERATE_HELP, allow_abbrev=False
    )
    generate_parser.add_argument(
        "suite",
        type=parse_local_path,
        metavar="SUITE",
        help="the path of VBench's VBench_full_info.json",
    )
    generate_parser.add_argument(
        "--output",
        "--out",
        dest="out",
        type=parse_local_path,
        required=True,
        metavar="DIRECTORY",
        help="the output directory. Pass its `videos` subdirectory to VBench",
    )
    generate_parser.add_argument(
        "--lengthened",
        type=parse_local_path,
        metavar="FILE",
        help="extended prompts to generate from: one line for each entry of the suite, in order",
    )
    generate_parser.add_argument(
        "--batch-size",
        type=parse_batch_size,
        default=1,
        metavar="N",
        help="the number of videos generated together (default: 1)",
    )
    add_generation_arguments(generate_parser)
    generate_parser.set_defaults(run_subcommand=_generate_suite)

    score_parser = subparsers.add_parser(
        "score", help=_SCORE_HELP, description=_SCORE_HELP, allow_abbrev=False
    )
    score_parser.add_argument(
        "results",
        type=parse_local_path,
        nargs="+",
        metavar="RESULTS",
        help="for each model, a *_eval_results.json file or a directory of them",
    )
    score_parser.set_defaults(run_subcommand=_print_scores)


def run(arguments: Namespace) -> None:
    """Run the selected subcommand."""
    arguments.run_subcommand(arguments)


def _generate_suite(arguments: Namespace) -> None:
    from optica.evaluation.vbench import plan_suite
    from optica.generation.prompt_file import compute_plan_digest

    check_writable_directory(arguments.out)
    plan = plan_suite(arguments.suite, arguments.lengthened, arguments.seed)
    from optica.cli.batch_generation import run_batch_generation

    run_batch_generation(
        arguments,
        plan.standard_videos + plan.extra_flicker_videos,
        prompts_and_seeds=compute_plan_digest(plan.standard_videos),
    )


def _print_scores(arguments: Namespace) -> None:
    from optica.evaluation.report.tables import build_vbench_table
    from optica.evaluation.vbench import read_results

    print_table(*build_vbench_table({str(path): read_results(path) for path in arguments.results}))
