"""Discovery of a directory's media files, and of their captions in tables and sidecar files."""

import logging
import os
import posixpath
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from optica.config.encoding import MAX_PROMPT_CHARACTERS
from optica.data.captions.cell_parsing import ParsedCell, parse_texts
from optica.data.captions.list_pairs import find_prompt_list
from optica.data.captions.path_matching import TablePathMatcher
from optica.data.captions.table_columns import CAPTION_LENGTHS
from optica.data.captions.table_readers import STANDARD_TABLE_NAMES, TABLE_SUFFIXES, is_table
from optica.data.io.suffixes import MEDIA_SUFFIXES, has_image_suffix, has_media_suffix
from optica.errors import DataError, InputError, format_names
from optica.utils.filesystem import open_text

log = logging.getLogger(__name__)

_NON_MEDIA_SUFFIXES = (".md", *TABLE_SUFFIXES)


class MediaEntry(NamedTuple):
    """A media file with some or all of its captions."""

    name: str  # a POSIX path relative to the directory. A table may name a missing file
    captions: list[str]
    missing_caption_reason: str | None = None


class MediaScanner:
    """An iterable of the `MediaEntry`s of a directory tree.

    The constructor lists the files. Captions are read during iteration, and are not retained.

    Args:
        directory: The root directory of the videos and images.
        caption_table: The only table to read. Files that it does not list get no caption. By
            default, tables are discovered in `directory`.
        output_directory: A directory to skip, if it is inside `directory`.

    Attributes:
        caption_tables: The tables that are read, in order of precedence.
        inaccessible_paths: The reason for each subdirectory or symlink that cannot be entered.
    """

    def __init__(
        self,
        directory: Path,
        caption_table: Path | None = None,
        output_directory: Path | None = None,
    ) -> None:
        if not directory.is_dir():
            raise DataError(f"{directory} is not a directory")
        self.directory = directory
        self.inaccessible_paths: dict[str, str] = {}
        self._explicit_table = caption_table
        self._media_names: list[str] = []
        self._sidecar_names_by_stem: dict[str, list[str]] = {}
        other_names = []
        for name in self._walk_directory(output_directory):
            if name.lower().endswith(".txt"):
                self._sidecar_names_by_stem.setdefault(_get_stem(name), []).append(name)
            if has_media_suffix(name):
                self._media_names.append(name)
            else:
                other_names.append(name)
        self._media_stems = {_get_stem(name) for name in self._media_names}
        self._media_names += self._find_media_with_unknown_suffix(other_names)
        self._media_names.sort()
        self.caption_tables = [caption_table] if caption_table else self._find_tables(other_names)
        if not self._media_names and not self.caption_tables:
            raise DataError(f"{directory} has no videos or images ({' '.join(MEDIA_SUFFIXES)})")

    def __iter__(self) -> Iterator[MediaEntry]:
        """Yield each file at least once, and once for each of its table rows that has a caption.

        A file's captions come from the first table that has any for it, or else from its sidecars.
        """
        table_by_name: dict[str, Path] = {}
        # The placeholder notes of the files that have a row without a caption.
        blank_row_notes: dict[str, list[str]] = {}
        skipped_text = _SkippedText()
        for table_path in self.caption_tables:
            for name, row in self._create_matcher(table_path):
                skipped_text.add_placeholders(row.placeholder_notes)
                skipped_text.add_columns(row.unread_text_columns, table_path)
                if not row.captions:
                    blank_row_notes[name] = blank_row_notes.get(name) or row.placeholder_notes
                elif table_by_name.setdefault(name, table_path) is table_path:
                    yield MediaEntry(name, row.captions)
        video_stems = {_get_stem(name) for name in self._media_names if not has_image_suffix(name)}
        remaining_names = dict.fromkeys(
            name for name in chain(self._media_names, blank_row_notes) if name not in table_by_name
        )
        for name in remaining_names:
            if self._explicit_table and name not in blank_row_notes:
                yield MediaEntry(name, [], f"it is not in {self._explicit_table.name}")
            elif has_image_suffix(name) and _get_stem(name) in video_stems:
                reason = "it is treated as the thumbnail of the video with the same name"
                yield MediaEntry(name, [], reason)
            else:
                yield self._create_sidecar_entry(name, blank_row_notes.get(name, []), skipped_text)
        skipped_text.log_warnings()

    def _walk_directory(self, output_directory: Path | None) -> Iterator[str]:
        """Yield the names of the non-hidden files. Follow symlinks, and enter a directory once."""

        def record_error(error: OSError) -> None:
            name = Path(error.filename).relative_to(self.directory).as_posix()
            self.inaccessible_paths[name] = f"the directory cannot be listed ({error.strerror})"

        visited_directories = set()
        if output_directory and output_directory.resolve() != self.directory.resolve():
            visited_directories.add(output_directory.resolve())
        for parent, subdirectory_names, file_names in os.walk(
            self.directory, onerror=record_error, followlinks=True
        ):
            real_parent = Path(parent).resolve()
            if real_parent in visited_directories:
                subdirectory_names.clear()
                continue
            visited_directories.add(real_parent)
            subdirectory_names[:] = _sort_visible_names(subdirectory_names)
            relative_parent = Path(parent).relative_to(self.directory).as_posix()
            for file_name in _sort_visible_names(file_names):
                name = file_name if relative_parent == "." else f"{relative_parent}/{file_name}"
                # `os.walk` lists a broken symlink as a file. One with no suffix was a directory.
                if "." in file_name or Path(parent, file_name).exists():
                    yield name
                else:
                    self.inaccessible_paths[name] = (
                        "it is a broken symlink: check that its file system is mounted"
                    )

    def _find_media_with_unknown_suffix(self, names: list[str]) -> list[str]:
        """Return the files that have a sidecar caption which no other media file uses."""
        unused_stems = self._sidecar_names_by_stem.keys() - self._media_stems
        return [
            name
            for name in names
            if _get_stem(name) in unused_stems and not name.lower().endswith(_NON_MEDIA_SUFFIXES)
        ]

    def _find_tables(self, names: list[str]) -> list[Path]:
        """Return the caption tables among the files `names`, in order of precedence."""
        standard_tables = self._find_standard_tables(names)
        # A table under another name is read only if at most half of the files have a sidecar.
        sidecar_count = len(self._media_stems & self._sidecar_names_by_stem.keys())
        if standard_tables or 2 * sidecar_count > len(self._media_stems):
            return standard_tables
        top_level_paths = [self.directory / name for name in names if "/" not in name]
        json_paths = [path for path in top_level_paths if path.suffix.lower() == ".json"]
        other_paths = [path for path in top_level_paths if path.suffix.lower() != ".json"]
        tables = [path for path in other_paths if is_table(path)]
        # JSON is the last resort, because many tools leave JSON files beside their tables.
        if not tables:
            tables = [path for path in json_paths if is_table(path)]
        if len(tables) > 1:
            table_names = format_names([path.name for path in tables], 5)
            raise DataError(
                f"{self.directory} has several caption tables ({table_names}): "
                "select one with --captions"
            )
        return tables

    def _find_standard_tables(self, names: list[str]) -> list[Path]:
        paths = [
            self.directory / name
            for name in names
            if posixpath.basename(name).lower() in STANDARD_TABLE_NAMES
        ]
        tables = [path for path in paths if path.suffix.lower() != ".txt" or find_prompt_list(path)]
        return sorted(tables, key=lambda path: STANDARD_TABLE_NAMES.index(path.name.lower()))

    def _create_matcher(self, table_path: Path) -> TablePathMatcher:
        """Create a table's matcher. One found in a subdirectory applies only to that subtree."""
        if self._explicit_table or table_path.parent == self.directory:
            return TablePathMatcher(table_path, self.directory, "", self._media_names)
        scope = table_path.parent.relative_to(self.directory).as_posix()
        start = bisect_left(self._media_names, f"{scope}/")
        stop = bisect_left(self._media_names, f"{scope}0")  # "0" is the character after "/"
        return TablePathMatcher(table_path, self.directory, scope, self._media_names[start:stop])

    def _create_sidecar_entry(
        self, name: str, table_notes: list[str], skipped_text: "_SkippedText"
    ) -> MediaEntry:
        """Read the captions of "a.mp4" from "a.txt", "a.short.txt" and so on."""
        stem = _get_stem(name)
        length_stems = [f"{stem}.{length}" for length in CAPTION_LENGTHS]
        # "a.long.txt" belongs to "a.long.mp4", if that exists.
        sidecar_stems = [stem, *(other for other in length_stems if other not in self._media_stems)]
        try:
            cells = [
                self._read_sidecar(sidecar_stem)
                for sidecar_stem in sidecar_stems
                if sidecar_stem in self._sidecar_names_by_stem
            ]
        except (InputError, OSError) as error:
            return MediaEntry(name, [], str(error))
        sidecar_notes = [note for cell in cells for note in cell.placeholder_notes]
        skipped_text.add_placeholders(sidecar_notes)
        captions = [caption for cell in cells for caption in cell.captions]
        if captions:
            return MediaEntry(name, captions)
        default_reason = f"it has no caption, in a table or in {posixpath.basename(stem)}.txt"
        return MediaEntry(name, [], next(chain(table_notes, sidecar_notes), default_reason))

    def _read_sidecar(self, stem: str) -> ParsedCell:
        names = self._sidecar_names_by_stem[stem]
        if len(names) > 1:
            raise DataError(f"its sidecar may be any of {format_names(names, 3)}")
        [name] = names
        path = self.directory / name
        if not path.is_file():
            raise DataError(f"{name} is not a regular file")
        with open_text(path) as file:
            return parse_texts([file.read(MAX_PROMPT_CHARACTERS + 1)], name)


class _SkippedText:
    """Collector of the text that is not used as captions, which logs one warning for each kind."""

    def __init__(self) -> None:
        self._first_placeholder_note = ""
        self._placeholder_count = 0
        self._table_by_column: dict[str, Path] = {}

    def add_placeholders(self, notes: list[str]) -> None:
        if notes and not self._placeholder_count:
            self._first_placeholder_note = notes[0]
        self._placeholder_count += len(notes)

    def add_columns(self, column_names: list[str], table_path: Path) -> None:
        for column_name in column_names:
            self._table_by_column.setdefault(column_name, table_path)

    def log_warnings(self) -> None:
        if self._placeholder_count:
            note = self._first_placeholder_note
            log.warning("%s. Placeholders skipped: %d", note, self._placeholder_count)
        columns_by_table: dict[Path, list[str]] = {}
        for column_name, table_path in self._table_by_column.items():
            columns_by_table.setdefault(table_path, []).append(repr(column_name))
        for table_path, column_names in columns_by_table.items():
            log.warning(
                "%s has text columns that are not read as captions: %s. To use one, rename it to "
                "text, short_caption, medium_caption or long_caption",
                table_path,
                format_names(column_names, 50),
            )


def _sort_visible_names(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def _get_stem(name: str) -> str:
    """Return the path `name` in NFC, without its suffix."""
    return posixpath.splitext(unicodedata.normalize("NFC", name))[0]
