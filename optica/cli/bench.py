"""Check and time Optica against its baselines, and count the 2B model's costs."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any

from optica.cli.arguments import add_device_argument, parse_local_path
from optica.cli.console import print_table, show_progress_bar
from optica.utils.output_directory import BENCHMARK_OUTPUT, validate_output_directory


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `optica bench`."""
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help="names or name prefixes of the cases to run, such as step, op/480p or "
        "'op/*/gated_conv' (default: all cases)",
    )
    parser.add_argument(
        "--list", action="store_true", help="print the names of the selected cases, and exit"
    )
    parser.add_argument(
        "--output",
        "--out",
        type=parse_local_path,
        metavar="DIRECTORY",
        help="new or empty directory for report.json and report.png (default: bench-N)",
    )
    parser.add_argument(
        "--scale",
        choices=("full", "small", "smoke"),
        help="size of the timed models: the 2B models, 2 of their blocks, or toy models "
        "(default: full on a GPU, small on a CPU)",
    )
    parser.add_argument(
        "--compile",
        action=BooleanOptionalAction,
        help="also time the baselines under torch.compile (default: only on a GPU)",
    )
    parser.add_argument(
        "--profile",
        action="store_true",
        help="also print the time in each GPU kernel, or on a CPU in each torch op, for one run of "
        "each of Optica's implementations",
    )
    add_device_argument(parser)


def run(arguments: Namespace) -> None:
    """Run or list the selected cases."""
    if arguments.output:  # before the slow imports
        validate_output_directory(arguments.output, BENCHMARK_OUTPUT)

    from optica.bench.case import BenchmarkConfig
    from optica.bench.report import run_and_write_report
    from optica.bench.runner import list_case_names, select_cases
    from optica.utils.device import resolve_device

    config = BenchmarkConfig.for_device(
        resolve_device(arguments.device),
        scale=arguments.scale,
        compile=arguments.compile,
        profile=arguments.profile,
    )
    names = select_cases(list_case_names(config), arguments.cases)
    if arguments.list:
        print(*names, sep="\n")
        return
    run_and_write_report(
        config, names, arguments.output, show_progress=show_progress_bar, on_finish=_print_report
    )


def _print_report(report: dict[str, Any], output_directory: Path) -> None:
    from optica.bench.report import format_failures, format_tables

    for table in format_tables(report):
        print_table(
            table.title,
            table.header,
            table.rows,
            table.notes,
            left_aligned_columns=table.label_column_count,
        )
    for line in format_failures(report):
        print(line)
    print(f"Wrote {output_directory}")
