"""Validated rows of a caption table in any supported format."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from optica.data.captions.cell_parsing import parse_cell
from optica.data.captions.csv_table import read_csv_records
from optica.data.captions.json_table import is_record_array, read_json_records, read_jsonl_records
from optica.data.captions.list_pairs import read_list_pair_records
from optica.data.captions.parquet_table import read_parquet_records
from optica.data.captions.table_columns import MissingColumnsError, RawTableRecord
from optica.data.captions.text_input import validate_no_nul
from optica.errors import DataError

# In order of precedence. The last two are file lists, each paired with a prompt list.
STANDARD_TABLE_NAMES = (
    *("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet", "captions.json"),
    *("videos.txt", "images.txt"),
)
MAX_TABLE_BYTES = 200 * 10**9
MAX_FILE_NAME_LENGTH = 4096  # Linux's PATH_MAX

_READERS = {
    ".csv": read_csv_records,
    ".tsv": read_csv_records,
    ".jsonl": read_jsonl_records,
    ".parquet": read_parquet_records,
    ".json": read_json_records,
    ".txt": read_list_pair_records,
}
TABLE_SUFFIXES = tuple(_READERS)

_TEXT_COLUMN_NAME = re.compile("caption|text|prompt|description|summary", re.IGNORECASE)
_WORD = re.compile(r"[^\W\d_]{2}")
_THREE_WORDS = re.compile(r"[^\W\d_] [^\W\d_]++,? [^\W\d_]")


class CaptionRow(NamedTuple):
    """One validated row of a caption table."""

    location: str  # the table's path and the line or row number, for messages
    name: str  # the media file's path, as the table has it
    captions: list[str]
    placeholder_notes: list[str]  # see `ParsedCell`
    unread_text_columns: list[str]  # the names of the other columns that resemble captions


def read_table(path: Path) -> Iterator[CaptionRow]:
    """Yield the rows that have a file name."""
    if not path.is_file():
        raise DataError(f"{path} is not a file")
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise DataError(f"{path} must be one of {', '.join(TABLE_SUFFIXES)}: export it as CSV")
    byte_count = path.stat().st_size
    if byte_count > MAX_TABLE_BYTES:
        raise DataError(f"{path} has {byte_count:,} bytes, and the limit is {MAX_TABLE_BYTES:,}")
    for record in reader(path):
        row = _parse_record(record)
        if row.name:
            yield row
        elif row.captions:
            raise DataError(f"{row.location}: the file name is missing")


def is_table(path: Path) -> bool:
    """Return whether a file with any name has a file name column and a caption column."""
    suffix = path.suffix.lower()
    if suffix not in TABLE_SUFFIXES or suffix == ".txt" or not path.is_file():
        return False
    if suffix == ".json":
        return is_record_array(path)
    try:
        return any(read_table(path))
    except MissingColumnsError:
        return False


def _parse_record(record: RawTableRecord) -> CaptionRow:
    location, columns, values = record
    captions = []
    placeholder_notes = []
    for index in columns.caption_indices:
        cell = parse_cell(values[index], location)
        captions += cell.captions
        placeholder_notes += cell.placeholder_notes
    unread_text_columns = [
        columns.header[index] or f"column {index + 1}"
        for index in columns.unread_indices
        if _resembles_caption(values[index], columns.header[index])
    ]
    name = _parse_file_name(values[columns.file_name_index], location)
    return CaptionRow(location, name, captions, placeholder_notes, unread_text_columns)


def _parse_file_name(value: object, location: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise DataError(f"{location}: the file name must be text, not {value!r:.60}")
    validate_no_nul(value, location)
    if len(value) > MAX_FILE_NAME_LENGTH:
        raise DataError(
            f"{location}: a file name may have at most {MAX_FILE_NAME_LENGTH:,} characters"
        )
    return value.strip()


def _resembles_caption(value: object, column_name: str) -> bool:
    """Return whether `value` has three words, or one in a column that is named like a caption."""
    if isinstance(value, list):
        return any(_resembles_caption(item, column_name) for item in value)
    if not isinstance(value, str) or not _WORD.search(value):
        return False
    return bool(_TEXT_COLUMN_NAME.search(column_name) or _THREE_WORDS.search(value))
