"""Selection of a caption table's file name and caption columns from its header."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from optica.errors import DataError, format_names

CAPTION_LENGTHS = ("short", "medium", "long")
MAX_COLUMN_COUNT = 16_384  # the width of an Excel sheet

# Both are in order of precedence.
_FILE_NAME_COLUMNS = (
    *("file_name", "path", "video_path", "image_path", "file_path", "video_file_name"),
    *("video", "image", "filename", "file", "media_path"),
)
_CAPTION_COLUMNS = ("text", "caption", "captions", "prompt")
_DETAIL_LEVELS = ("brief", "dense", "detailed")
_QUALIFIED_NAME_FORMATS = ("{}_caption", "caption_{}", "{}_text", "text_{}")


class MissingColumnsError(DataError):
    """The file has no file name column or no caption column, so it is not a caption table."""


class ColumnSelection(NamedTuple):
    """A table's header, and the role of each of its columns."""

    header: tuple[str, ...]
    file_name_index: int
    caption_indices: tuple[int, ...]
    unread_indices: tuple[int, ...]


class RawTableRecord(NamedTuple):
    """One unvalidated row of a table in any format."""

    location: str
    columns: ColumnSelection
    values: Sequence[object]  # one for each name in columns.header


def normalize_column_name(name: str) -> str:
    """Convert a column name to snake case: "File Name" becomes "file_name"."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def is_file_name_column(name: str) -> bool:
    """Return whether `name` is one of the accepted names of the file name column."""
    return normalize_column_name(name) in _FILE_NAME_COLUMNS


def validate_column_count(column_count: int, location: str) -> None:
    """Raise a `DataError` if `column_count` exceeds `MAX_COLUMN_COUNT`."""
    if column_count > MAX_COLUMN_COUNT:
        raise DataError(f"{location}: a table may have at most {MAX_COLUMN_COUNT:,} columns")


def select_columns(header: tuple[str, ...], location: str) -> ColumnSelection:
    """Select the file name column and the caption columns, or raise `MissingColumnsError`."""
    validate_column_count(len(header), location)
    # This runs once per JSON record, so it avoids the overhead of `add_error_context`.
    try:
        return _select_columns(header)
    except DataError as error:
        raise type(error)(f"{location}: {error}") from None


@lru_cache(maxsize=64)  # each JSON record has its own header
def _select_columns(header: tuple[str, ...]) -> ColumnSelection:
    names = [normalize_column_name(name) for name in header]
    file_name_columns = _find_first(_FILE_NAME_COLUMNS, names)
    caption_columns = _find_caption_columns(names)
    if not file_name_columns or not caption_columns:
        raise MissingColumnsError(
            "expected a file name column such as file_name and a caption column such as text, "
            f"but found {format_names([f'{name!r:.40}' for name in header], 10) or 'none'}"
        )
    indices = []
    for name in file_name_columns + caption_columns:
        if names.count(name) > 1:
            raise DataError(f"{names.count(name)} columns are named {name!r}. Keep one of them")
        indices.append(names.index(name))
    unread_indices = tuple(index for index in range(len(header)) if index not in indices)
    return ColumnSelection(
        header=header,
        file_name_index=indices[0],
        caption_indices=tuple(indices[1:]),
        unread_indices=unread_indices,
    )


def _find_caption_columns(names: list[str]) -> list[str]:
    # On its own, a column named "long" may be a longitude.
    has_bare_lengths = len(set(CAPTION_LENGTHS) & set(names)) > 1
    selected = []
    for length in CAPTION_LENGTHS:
        candidates = _get_qualified_names(length)
        if has_bare_lengths:
            candidates.append(length)
        selected += _find_first(candidates, names)
    if len(selected) < len(CAPTION_LENGTHS):
        selected += _find_first(_CAPTION_COLUMNS, names)
    for detail_level in _DETAIL_LEVELS:
        selected += _find_first(_get_qualified_names(detail_level), names)
    return selected


def _get_qualified_names(qualifier: str) -> list[str]:
    return [name_format.format(qualifier) for name_format in _QUALIFIED_NAME_FORMATS]


def _find_first(candidates: Iterable[str], names: list[str]) -> list[str]:
    """Return the first of `candidates` that is in `names`, as a list of at most one item."""
    return [candidate for candidate in candidates if candidate in names][:1]
