"""The outputs of a benchmark run: report.json, a plot, and the contents of the terminal tables."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from optica.bench.case import BenchmarkConfig
from optica.bench.runner import BenchmarkReport, ResultRow, list_failures, run_benchmarks
from optica.errors import KernelError
from optica.utils.filesystem import reserve_path, write_atomically, write_json
from optica.utils.output_directory import BENCHMARK_OUTPUT, claim_output_directory
from optica.utils.progress import ProgressFactory, ignore_progress

_OPTICA_COLOR = "#1f6fb5"
_BASELINE_COLOR = "#a5abb3"
_CASE_GAP_IN_BARS = 0.6
_PROFILE_ROW_COUNT = 20
_MAX_KERNEL_NAME_CHARACTERS = 60


def run_and_write_report(
    config: BenchmarkConfig,
    names: Sequence[str],
    output_directory: Path | None = None,
    show_progress: ProgressFactory = ignore_progress,
    on_finish: Callable[[BenchmarkReport, Path], None] | None = None,
) -> BenchmarkReport:
    """Run the cases `names`, and write report.json and report.png.

    After Ctrl-C, the files have the cases that were finished, and `on_finish` is still called.

    Args:
        config: The size, device and precision.
        names: Names from `list_case_names`.
        output_directory: A new or empty directory. The default is the first unused `bench-N`.
        show_progress: Opens the progress display.
        on_finish: Takes the report and the output directory, if any case was finished.

    Raises:
        KernelError: If a case has failed, after all the others have run.
    """
    if output_directory is None:
        default_directories = (Path(f"bench-{index}") for index in itertools.count(1))
        output_directory = reserve_path(default_directories, is_directory=True)
    report: BenchmarkReport = {}
    try:
        with (
            claim_output_directory(output_directory, BENCHMARK_OUTPUT),
            show_progress("Measuring", len(names)) as advance_progress,
        ):
            for name, report in run_benchmarks(config, names):
                write_json(output_directory / "report.json", report)
                advance_progress(name)
    finally:
        if report:
            try:
                write_plot(report, output_directory / "report.png")
            finally:
                if on_finish:
                    on_finish(report, output_directory)
    failed_cases = dict.fromkeys(row["case"] for row in list_failures(report))
    if failed_cases:
        raise KernelError(f"{', '.join(failed_cases)} failed")
    return report


def _format_with_unit(value: float, units: Sequence[tuple[float, str]]) -> str:
    """Format `value` to three digits, in the largest of the descending `units` that fits."""
    fitting_units = (unit for unit in units if value >= 0.9995 * unit[0])
    unit_size, unit_name = next(fitting_units, units[-1])
    scaled_value = value / unit_size
    if scaled_value < 999.5:
        return f"{scaled_value:.3g} {unit_name}"
    return f"{scaled_value:.0f} {unit_name}"


format_seconds = partial(_format_with_unit, units=[(1, "s"), (1e-3, "ms"), (1e-6, "us")])
_format_bytes = partial(_format_with_unit, units=[(1e12, "TB"), (1e9, "GB"), (1e6, "MB")])
_format_flops = partial(_format_with_unit, units=[(1e15, "PFLOP"), (1e12, "TFLOP"), (1e9, "GFLOP")])


class _ResultColumn(NamedTuple):
    heading: str
    key: str  # of a `ResultRow`
    format_value: Callable[[Any], str]


_TIMED_COLUMNS = (
    _ResultColumn("Implementation", "contender", str),
    _ResultColumn("Time", "seconds", format_seconds),
    _ResultColumn("Speedup", "speedup", "{:.2f}x".format),
    _ResultColumn("Roofline", "share_of_limit", "{:.0%}".format),
    _ResultColumn("MFU", "mfu", "{:.0%}".format),
    _ResultColumn("FPS", "frames_per_second", "{:.3g}".format),
    _ResultColumn("Memory", "peak_bytes", _format_bytes),
    _ResultColumn("Error", "error", "{:.0e}".format),
    _ResultColumn("MHz", "sm_mhz", "{:.0f}".format),
    _ResultColumn("W", "watts", "{:.0f}".format),
)
_COUNTED_COLUMNS = (
    _ResultColumn("FLOPs", "flops", _format_flops),
    _ResultColumn("Traffic", "bytes", _format_bytes),
    _ResultColumn("Launches", "launches", "{:,}".format),
    _ResultColumn("Memory", "peak_bytes", _format_bytes),
    _ResultColumn("Projected\nH100", "projected_seconds", lambda gpu: format_seconds(gpu["H100"])),
    _ResultColumn("Projected\nH20", "projected_seconds", lambda gpu: format_seconds(gpu["H20"])),
)


class BenchmarkTable(NamedTuple):
    """The formatted text of one terminal table."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]
    label_column_count: int  # the leading columns that are not numbers


def format_tables(report: BenchmarkReport) -> list[BenchmarkTable]:
    """Return the tables of the timed cases, of each profile and of the counted cases, if any."""
    tables = []
    timed = report["timed"]
    header, rows = _format_cells(timed["rows"], _TIMED_COLUMNS)
    if rows:
        title = f"{_format_heading(report)}. {timed['models']}, {timed['steps']} steps in a clip."
        peak_rates = timed["limits_per_second"]
        notes = [
            "Speedup is relative to the case's first row. Memory is the peak allocation.",
            "Roofline is the fraction of the measured peak rates: "
            f"{_format_flops(peak_rates['flops'])}/s in a GEMM, and "
            f"{_format_bytes(peak_rates['bytes'])}/s in a copy.",
        ]
        tables.append(BenchmarkTable(title, header, rows, notes, label_column_count=2))
    tables += [_format_profile(row) for row in timed["rows"] if row.get("kernels")]
    counted = report["counted"]
    header, rows = _format_cells(counted["rows"], _COUNTED_COLUMNS)
    if rows:
        title = f"Counted on meta tensors: {counted['models']}."
        notes = [
            "A projected time is not a measurement: it assumes that every launch runs at the GPU's "
            "peak rate."
        ]
        tables.append(BenchmarkTable(title, header, rows, notes, label_column_count=1))
    return tables


def _format_profile(result: ResultRow) -> BenchmarkTable:
    """List the slowest kernels of one implementation, then the sums of the others and of all."""
    kernels = result["kernels"]
    total_seconds = sum(kernel["seconds"] for kernel in kernels)

    def format_row(label: str, summed_kernels: list[dict[str, Any]]) -> list[str]:
        seconds = sum(kernel["seconds"] for kernel in summed_kernels)
        launch_count = sum(kernel["launches"] for kernel in summed_kernels)
        fraction = seconds / total_seconds
        return [label, format_seconds(seconds), f"{fraction:.1%}", f"{launch_count:,}"]

    rows = [
        format_row(kernel["name"][:_MAX_KERNEL_NAME_CHARACTERS], [kernel])
        for kernel in kernels[:_PROFILE_ROW_COUNT]
    ]
    if other_kernels := kernels[_PROFILE_ROW_COUNT:]:
        rows.append(format_row(f"{len(other_kernels)} others", other_kernels))
    rows.append(format_row("Total", kernels))
    return BenchmarkTable(
        title=f"Profile of {result['case']}, {result['contender']}.",
        header=["Kernel", "Time", "Fraction", "Launches"],
        rows=rows,
        notes=[f"An unprofiled run takes {format_seconds(result['seconds'])}."],
        label_column_count=1,
    )


def format_failures(report: BenchmarkReport) -> list[str]:
    """Return a line for each failed case or implementation, with its error."""
    return [
        f"FAILED {row['case']} {row.get('contender', '')}: {row['failure']}"
        for row in list_failures(report)
    ]


def _format_cells(
    results: list[ResultRow], columns: Sequence[_ResultColumn]
) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows, without failed rows and empty columns."""
    results = [result for result in results if "failure" not in result]
    columns = [
        column
        for column in columns
        if any(result.get(column.key) is not None for result in results)
    ]
    rows = []
    previous_case = None
    for result in results:
        row = ["" if result["case"] == previous_case else result["case"]]
        for column in columns:
            value = result.get(column.key)
            row.append("" if value is None else column.format_value(value))
        rows.append(row)
        previous_case = result["case"]
    return ["Case", *(column.heading for column in columns)], rows


def _format_heading(report: BenchmarkReport) -> str:
    device = report["device"]
    if device["type"] == "cuda":
        return f"Timed on {device['name']}, in {device['dtype']}"
    return f"Timed on a CPU, not a GPU: {device['name']}, in {device['dtype']}"


def write_plot(report: BenchmarkReport, path: Path) -> None:
    """Plot each speedup and each fraction of the roofline, unless no case was timed."""
    # Forced tiles appear only in the table.
    rows = [row for row in report["timed"]["rows"] if row.get("speedup") and not row["variant"]]
    if not rows:
        return
    from matplotlib.figure import Figure

    cases = list(dict.fromkeys(row["case"] for row in rows))
    positions = [
        index + _CASE_GAP_IN_BARS * cases.index(row["case"]) for index, row in enumerate(rows)
    ]
    colors = [_OPTICA_COLOR if row["is_optica"] else _BASELINE_COLOR for row in rows]
    figure = Figure((11, 1.3 + 0.22 * max(positions)), layout="constrained")
    speedup_axes, roofline_axes = figure.subplots(1, 2, sharey=True)

    bars = speedup_axes.barh(positions, [row["speedup"] for row in rows], color=colors)
    labels = [f"{row['speedup']:.2f}x, {format_seconds(row['seconds'])}" for row in rows]
    speedup_axes.bar_label(bars, labels, padding=3)
    speedup_axes.set_xlabel("Speedup over the baseline")
    speedup_axes.set_yticks(positions, [f"{row['case']}: {row['contender']}" for row in rows])
    speedup_axes.invert_yaxis()

    percentages = [100 * (row["share_of_limit"] or 0) for row in rows]
    bars = roofline_axes.barh(positions, percentages, color=colors)
    labels = [f"{percentage:.0f}%" if percentage else "" for percentage in percentages]
    roofline_axes.bar_label(bars, labels, padding=3)
    roofline_axes.set_xlabel("Fraction of the measured roofline, %")

    for axes in (speedup_axes, roofline_axes):
        axes.margins(x=0.3, y=0.01)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{_format_heading(report)}\n{report['timed']['models']}")
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=110)
