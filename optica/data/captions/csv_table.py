"""Reader of CSV and TSV caption tables that rejects rows with more than one interpretation.

The `csv` module cannot do this. It does not report which cells were quoted, its strict mode rejects
a space after a closing quote, and its default mode silently drops misplaced quotes.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import tee
from pathlib import Path
from typing import NamedTuple

from optica.data.captions.table_columns import (
    ColumnSelection,
    MissingColumnsError,
    RawTableRecord,
    is_file_name_column,
    select_columns,
    validate_column_count,
)
from optica.data.captions.text_input import MAX_RECORD_LENGTH, format_location, read_lines
from optica.data.io.suffixes import has_media_suffix
from optica.errors import DataError

MAX_TITLE_LINE_COUNT = 20  # lines above the header
MAX_ROW_LINE_COUNT = 20_000  # lines that the quoted cells of one row may span

_DELIMITERS = ",;\t|"
_QUOTED_TEXT = re.compile(r'(?:[^"]++|"")*+')
_NUMBER = re.compile(r"[-+]?[\d.,]++(?:[eE][-+]?\d+)?")

_NumberedLines = Iterator[tuple[int, str]]


class _QuotingError(DataError):
    """A quoted cell is not closed, or text follows its closing quote."""


class _CsvCell(NamedTuple):
    text: str  # without its quotes and surrounding whitespace
    is_quoted: bool
    is_padded: bool  # whitespace precedes it


def read_csv_records(path: Path) -> Iterator[RawTableRecord]:
    """Yield the non-blank rows below the header, whose position and delimiter are detected."""
    tokenizer, header, columns, lines = _find_header(path)
    validator = _RowValidator(tokenizer.delimiter, header, columns)
    for location, cells in tokenizer.read_rows(lines):
        if not any(cell.text for cell in cells) or validator.is_repeated_header(cells, location):
            continue
        validator.validate_row(cells, location)
        values = [cell.text for cell in cells[: len(header)]]
        values += [""] * (len(header) - len(values))
        yield RawTableRecord(location, columns, values)


def _find_header(
    path: Path,
) -> tuple["_CsvTokenizer", list[_CsvCell], ColumnSelection, _NumberedLines]:
    """Return the header's tokenizer, its cells, its columns and the lines that follow it."""
    lines = read_lines(path)
    for _ in range(MAX_TITLE_LINE_COUNT + 1):
        for delimiter in _DELIMITERS:
            lines, lookahead = tee(lines)
            tokenizer = _CsvTokenizer(path, delimiter)
            with suppress(_QuotingError, MissingColumnsError, StopIteration):
                location, header = next(tokenizer.read_rows(lookahead))
                columns = select_columns(tuple(cell.text for cell in header), location)
                return tokenizer, header, columns, lookahead
        next(lines, None)
    raise MissingColumnsError(
        f"{path} needs a header with a file name column such as file_name and a caption column "
        f"such as text in its first {MAX_TITLE_LINE_COUNT + 1} lines"
    )


class _CsvTokenizer:
    """An RFC 4180 tokenizer that also allows whitespace around a cell."""

    def __init__(self, path: Path, delimiter: str) -> None:
        self.delimiter = delimiter
        self._path = path
        self._padding = re.compile(rf"[^\S{re.escape(delimiter)}]*")

    def read_rows(self, lines: _NumberedLines) -> Iterator[tuple[str, list[_CsvCell]]]:
        """Yield each row's cells with the location of its first line."""
        for line_number, line in lines:
            location = format_location(self._path, line_number)
            yield location, self._read_row(line, lines, location)

    def _read_row(self, line: str, lines: _NumberedLines, location: str) -> list[_CsvCell]:
        cells: list[_CsvCell] = []
        row_lines = self._continue_row(len(line), lines, location)
        position = 0
        while position <= len(line):
            validate_column_count(len(cells) + 1, location)
            start = _skip_match(self._padding, line, position)
            is_padded = start > position
            is_quoted = line.startswith('"', start)
            if is_quoted:
                text, line, end = self._read_quoted_text(line, start + 1, row_lines, location)
            else:
                end = line.find(self.delimiter, start)
                if end < 0:
                    end = len(line)
                text = line[start:end]
            cells.append(_CsvCell(text.strip(), is_quoted, is_padded))
            position = end + 1
        return cells

    def _read_quoted_text(
        self, line: str, start: int, row_lines: Iterator[str], location: str
    ) -> tuple[str, str, int]:
        """Return the cell's text, its last line, and the index in that line at which it ends."""
        parts = []
        while (end := _skip_match(_QUOTED_TEXT, line, start)) == len(line):
            parts.append(line[start:])
            line = next(row_lines)
            start = 0
        parts.append(line[start:end])
        end = _skip_match(self._padding, line, end + 1)
        if end < len(line) and line[end] != self.delimiter:
            raise _QuotingError(
                f"{location}: {line[end : end + 40]!r} follows the closing quote of a cell. Put "
                'the whole cell in double quotes, and write each quote inside it as ""'
            )
        return "\n".join(parts).replace('""', '"'), line, end

    @staticmethod
    def _continue_row(row_length: int, lines: _NumberedLines, location: str) -> Iterator[str]:
        """Yield the next line each time that a quoted cell needs one."""
        for line_count, (_, line) in enumerate(lines, start=2):
            row_length += len(line) + 1
            if row_length > MAX_RECORD_LENGTH or line_count > MAX_ROW_LINE_COUNT:
                raise _QuotingError(
                    f"{location}: a row may have at most {MAX_RECORD_LENGTH:,} characters and "
                    f"{MAX_ROW_LINE_COUNT:,} lines. Check that its double quotes are closed"
                )
            yield line
        raise _QuotingError(f"{location}: a quoted cell is not closed. Check its double quotes")


class _RowValidator:
    """A detector of missing quotes that still leave a well-formed table."""

    def __init__(self, delimiter: str, header: list[_CsvCell], columns: ColumnSelection) -> None:
        self._delimiter = delimiter
        self._columns = columns
        self._has_padded_header = _is_padded_row(header)
        self._named_column_count = 1 + max(index for index, cell in enumerate(header) if cell.text)
        self._has_short_row = False
        self._deferred_error: DataError | None = None

    def is_repeated_header(self, cells: list[_CsvCell], location: str) -> bool:
        """Detect the header that concatenated tables repeat. Raise if its columns differ."""
        if self._has_media_file_name(cells):
            return False
        header = tuple(cell.text for cell in cells)
        if not any(map(is_file_name_column, header)):
            return False
        try:
            columns = select_columns(header, location)
        except MissingColumnsError:
            return False
        if (
            columns.file_name_index != self._columns.file_name_index
            or columns.caption_indices != self._columns.caption_indices
        ):
            raise DataError(
                f"{location}: this second header has other columns than the first. "
                "Keep one header, with the same column order in all rows"
            )
        return True

    def validate_row(self, cells: list[_CsvCell], location: str) -> None:
        self._validate_multiline_cells(cells, location)
        if any(cell.text for cell in cells[len(self._columns.header) :]):
            raise DataError(
                f"{location}: more cells than the header's {len(self._columns.header)}. "
                f"Put a caption that contains {self._delimiter!r} in double quotes"
            )
        if self._delimiter != "\t":  # a tab is not punctuation
            self._validate_delimiters(cells, location)

    def _validate_multiline_cells(self, cells: list[_CsvCell], location: str) -> None:
        """Detect an unclosed quote that pairs with one in a later row, which merges the rows."""
        for cell in cells:
            if "\n" not in cell.text:
                continue
            has_media_file_name = self._has_media_file_name(cells)
            for line in cell.text.split("\n"):
                if self._resembles_row(line, has_media_file_name):
                    raise DataError(
                        f"{location}: a quoted cell spans several lines and contains "
                        f"{line[:60]!r}, which may be a row. Close its double quotes, or put the "
                        "cell on one line"
                    )

    def _resembles_row(self, line: str, expects_media_file_name: bool) -> bool:
        parts = line.split(self._delimiter)
        if len(parts) == 1:
            return False
        if any(has_media_suffix(part.strip()) for part in parts):
            return True
        if expects_media_file_name:
            return False
        # With bare identifiers as file names, only the spacing distinguishes a row from prose.
        return self._has_padded_header or any(part[:1].strip() for part in parts[1:])

    def _validate_delimiters(self, cells: list[_CsvCell], location: str) -> None:
        """Detect an unquoted delimiter, which shifts the rest of a text into the next column."""
        if len(cells) < self._named_column_count:
            self._has_short_row = True
        is_padded_row = _is_padded_row(cells)
        for index in self._get_splittable_indices(cells):
            left = cells[index]
            right = cells[index + 1]
            if not _may_be_one_text(left, right):
                continue
            has_column_name = bool(self._columns.header[index + 1])
            if has_column_name and not right.is_padded:
                continue
            is_padding = has_column_name and is_padded_row
            if is_padding and _NUMBER.fullmatch(right.text):
                continue
            error = DataError(
                f"{location}: {left.text[-40:]!r} and {right.text[:40]!r} may be two cells, or one "
                f"text that contains {self._delimiter!r}. Put each cell in double quotes"
            )
            if not (is_padding and self._has_padded_header):
                raise error
            # All delimiters of this table are padded, so the row is ambiguous only if rows may
            # omit their last cells.
            self._deferred_error = self._deferred_error or error
        if self._deferred_error and self._has_short_row:
            raise self._deferred_error

    def _get_splittable_indices(self, cells: list[_CsvCell]) -> list[int]:
        """Return the indices of the cells whose split would change a file name or a caption."""
        file_name_index = self._columns.file_name_index
        # A media file name in its column shows that no earlier cell was split.
        start = file_name_index if self._has_media_file_name(cells) else 0
        last_read_index = max(file_name_index, *self._columns.caption_indices)
        stop = min(last_read_index + 1, len(cells) - 1)
        return [index for index in range(start, stop) if index != file_name_index]

    def _has_media_file_name(self, cells: list[_CsvCell]) -> bool:
        index = self._columns.file_name_index
        return index < len(cells) and has_media_suffix(cells[index].text)


def _may_be_one_text(left: _CsvCell, right: _CsvCell) -> bool:
    if not left.text or not right.text or right.is_quoted or _NUMBER.fullmatch(left.text):
        return False
    # A stray quote at the end suggests that the left cell was closed by an unescaped quote.
    return not left.is_quoted or right.text.endswith('"')


def _is_padded_row(cells: list[_CsvCell]) -> bool:
    return all(cell.is_padded for cell in cells[1:] if cell.text)


def _skip_match(pattern: re.Pattern[str], text: str, position: int) -> int:
    """Return the index after the match at `position`."""
    match = pattern.match(text, position)
    return match.end() if match else position
