"""Reader of a file list and its prompt list, which are paired line by line."""

import filecmp
import re
from collections.abc import Iterator
from pathlib import Path

from optica.data.captions.table_columns import RawTableRecord, select_columns
from optica.data.captions.text_input import format_location, read_lines
from optica.errors import DataError

_MEDIA_WORD = re.compile("videos?|images?")


def find_prompt_list(file_list: Path) -> Path | None:
    """Return the prompt list whose name matches `file_list`: prompts2.txt for videos2.txt."""
    names = _get_prompt_list_names(file_list)
    paths = sorted(
        path for path in file_list.parent.iterdir() if path.name.lower() in names and path.is_file()
    )
    for path in paths[1:]:
        if not filecmp.cmp(paths[0], path, shallow=False):
            raise DataError(
                f"{file_list} may pair with {paths[0].name} or {path.name}, which differ. "
                "Rename or remove one of them"
            )
    return paths[0] if paths else None


def read_list_pair_records(file_list: Path) -> Iterator[RawTableRecord]:
    """Yield one record for each line of `file_list`, with the matching line of its prompt list."""
    prompt_list = find_prompt_list(file_list)
    if prompt_list is None:
        names = " or ".join(_get_prompt_list_names(file_list)) or "no file"
        raise DataError(
            f"{file_list} has no prompt list: its name pairs with {names}. Name a file list and "
            "its prompt list alike, as in videos.txt and prompts.txt, or videos2.txt and "
            "prompts2.txt"
        )
    name_count, last_name_line = _count_lines(file_list)
    prompt_count, last_prompt_line = _count_lines(prompt_list)
    name_lines = read_lines(file_list)
    prompt_lines = read_lines(prompt_list)
    if name_count == prompt_count:
        name_lines = _skip_blank_lines(name_lines)
        prompt_lines = _skip_blank_lines(prompt_lines)
    elif last_name_line != last_prompt_line:  # if equal, a blank line is a missing caption
        raise DataError(
            f"{file_list} has {name_count} lines and {prompt_list.name} has {prompt_count}, "
            "excluding blank lines. They must pair line by line"
        )
    columns = select_columns(("file_name", "text"), str(file_list))
    # Only trailing blank lines can remain unpaired.
    for (name_line, name), (prompt_line, prompt) in zip(name_lines, prompt_lines, strict=False):
        location = f"{format_location(file_list, name_line)} ({prompt_list.name}:{prompt_line})"
        yield RawTableRecord(location, columns, [name, prompt])


def _get_prompt_list_names(file_list: Path) -> list[str]:
    name = file_list.name.lower()
    if not _MEDIA_WORD.search(name):
        return []
    return [_MEDIA_WORD.sub(word, name, count=1) for word in ("prompt", "prompts")]


def _skip_blank_lines(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    return ((line_number, line) for line_number, line in lines if line.strip())


def _count_lines(path: Path) -> tuple[int, int]:
    """Return the number of non-blank lines, and the line number of the last of them."""
    line_count = 0
    last_line_number = 0
    for line_number, _ in _skip_blank_lines(read_lines(path)):
        line_count += 1
        last_line_number = line_number
    return line_count, last_line_number
