"""The arguments and the output that `optica evaluate` and `optica ablate` share."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from optica.cli.arguments import add_device_argument, make_integer_parser, parse_batch_size
from optica.cli.console import print_table

if TYPE_CHECKING:
    from optica.evaluation.evaluator import EvaluationOptions
    from optica.evaluation.report.html import EvaluationReport


def add_evaluation_arguments(parser: ArgumentParser) -> None:
    """Add --device, and the arguments that `get_evaluation_options` reads."""
    parser.add_argument(
        "--clips",
        type=make_integer_parser(1, 100_000),
        default=64,
        metavar="N",
        help="the number of real clips to evaluate on, at least 2 (default: 64)",
    )
    parser.add_argument(
        "--scorer",
        help="the frame quality scorer: scene (the default for built-in scenes), statistics (the "
        "default for a dataset), q-realign, or a vision-language model's directory or hub id",
    )
    parser.add_argument(
        "--each-corruption",
        action="store_true",
        help="also measure the loss under each of the five history corruptions separately",
    )
    parser.add_argument(
        "--clips-at-once",
        type=parse_batch_size,
        metavar="N",
        help="the evaluation batch size (default: 1, or more for small frames)",
    )
    add_device_argument(parser)


def get_evaluation_options(arguments: Namespace) -> "EvaluationOptions":
    """Return the options that `add_evaluation_arguments` added. This imports torch and OpenCV."""
    from optica.evaluation.evaluator import EvaluationOptions

    return EvaluationOptions(
        clip_count=arguments.clips,
        scorer=arguments.scorer,
        each_corruption=arguments.each_corruption,
        batch_size=arguments.clips_at_once,
    )


def print_evaluation_report(report: "EvaluationReport", output_directory: Path) -> None:
    """Print the report's tables and the names of its files."""
    from optica.evaluation.report.html import HTML_REPORT_FILE, JSON_REPORT_FILE
    from optica.evaluation.report.tables import build_sections

    for section in build_sections(report.metrics):
        table = section.table
        print_table(table.title, table.header, table.rows, [*table.notes, *section.warnings])
    print(
        f"Wrote {output_directory / HTML_REPORT_FILE}, which defines each metric, and "
        f"{JSON_REPORT_FILE}, from {report.metrics['clips']:,} clips"
    )
