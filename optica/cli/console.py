"""The progress bar and the table format that every command uses. rich is imported on use."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from optica.utils.progress import ProgressCallback

_LINE_SECONDS = 60  # the interval between lines in a log file, where a bar cannot be redrawn
_UNWRAPPED_WIDTH = 10_000


@contextmanager
def show_progress_bar(
    label: str, total: int, visible: bool = True, completed: int = 0
) -> Iterator[ProgressCallback]:
    """Draw a progress bar on stderr, and yield its callback. This is a `ProgressFactory`."""
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.description}", markup=False),
    )
    console = Console(stderr=True)
    with progress.Progress(
        *columns,
        console=console,
        refresh_per_second=4,
        speed_estimate_period=3600,
        disable=not visible,
    ) as bar:
        task_id = bar.add_task("", total=total, completed=completed)
        last_line_time = time.monotonic()

        def advance_bar(note: str = "", by: int = 1) -> None:
            nonlocal last_line_time
            bar.update(task_id, advance=by, description=note)
            line_is_due = time.monotonic() - last_line_time > _LINE_SECONDS
            if visible and line_is_due and not console.is_terminal:
                console.print(bar.get_renderable())
                last_line_time = time.monotonic()

        yield advance_bar


def print_table(
    title: str | None,
    header: Sequence[str] | None,
    rows: Iterable[Sequence[str]],
    notes: Sequence[str] = (),
    *,
    left_aligned_columns: int = 1,
    wrap: bool = False,
) -> None:
    """Print a table to stdout, followed by an empty line. No text is interpreted as markup.

    Args:
        title: A line above the table, or None.
        header: The column names, or None for a table without a header row.
        rows: The cells, already formatted.
        notes: Lines below the table.
        left_aligned_columns: The number of leading columns that are left-aligned. The other
            columns are right-aligned.
        wrap: Whether to fold cells to the terminal's width. By default each row stays on one line,
            so that a value is not separated from its error.
    """
    from rich import box
    from rich.console import Console
    from rich.table import Table

    rows = list(rows)
    column_names = header or [""] * max(map(len, rows), default=0)
    table = Table(
        box=box.SIMPLE_HEAD,
        show_header=bool(header),
        show_edge=False,
        pad_edge=False,
        collapse_padding=wrap,
    )
    for index, name in enumerate(column_names):
        is_left_aligned = index < left_aligned_columns
        table.add_column(name, justify="left" if is_left_aligned else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)

    width = None if wrap else _UNWRAPPED_WIDTH
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    with console.capture() as capture:
        if title:
            console.print(title)
        console.print(table)
        for note in notes:
            console.print(note)
    # rich pads every cell, so one long value would make all rows wrap in the terminal.
    for line in capture.get().splitlines():
        print(line.rstrip())
    print()
