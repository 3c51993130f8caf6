"""Bounded reading of prompt files, sidecar captions and caption tables."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from optica.errors import DataError
from optica.utils.filesystem import open_text

MAX_RECORD_LENGTH = 2**24  # characters in a line, a CSV row or a JSON record


def format_location(path: Path, line_number: int) -> str:
    """Return the prefix of an error message about one line of a file."""
    return f"{path}, line {line_number}"


def validate_no_nul(text: str, location: str) -> None:
    """Raise a `DataError` if `text` has a NUL.

    UTF-16 with no byte-order mark is often valid UTF-8, and only its NULs identify it.
    """
    if "\0" in text:
        raise DataError(
            f"{location}: found a NUL character, as in UTF-16 or binary data. "
            "Save the file as UTF-8 without NULs"
        )


def read_lines(path: Path, max_length: int = MAX_RECORD_LENGTH) -> Iterator[tuple[int, str]]:
    """Yield each line's number, from 1, and its text without the line terminator."""
    with open_text(path) as file:
        raw_lines = iter(partial(file.readline, max_length + 1), "")
        for line_number, raw_line in enumerate(raw_lines, start=1):
            line = raw_line.removesuffix("\n")
            location = format_location(path, line_number)
            validate_no_nul(line, location)
            if len(line) > max_length:
                raise DataError(f"{location}: a line may have at most {max_length:,} characters")
            # Concatenated files have a byte-order mark at the start of each part.
            yield line_number, line.removeprefix("\ufeff")
