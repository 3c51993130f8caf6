"""Resolution of the paths in a caption table to media files."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from optica.data.captions.table_readers import CaptionRow, read_table
from optica.errors import DataError, format_names

_ABSOLUTE_PATH = re.compile("/|.:/")  # POSIX, or Windows after normalization


class TablePathMatcher:
    """An iterable of each row of a caption table with the name of its media file.

    A "name" is a path relative to `directory`. A row's path is matched exactly, or else ignoring
    case. It is matched by its trailing components if it is an absolute path outside `directory`,
    or if no path of the table matches exactly.

    Args:
        table_path: The caption table.
        directory: The root directory of the media files.
        scope: The subdirectory that the table applies to, or "" for all of `directory`.
        media_names: The media files under `scope`.
    """

    def __init__(
        self, table_path: Path, directory: Path, scope: str, media_names: Sequence[str]
    ) -> None:
        self._table_path = table_path
        self._directory = directory
        self._scope_prefix = normalize_path(scope) + "/" if scope else ""
        self._root_prefixes = [
            normalize_path(str(root)) + "/" for root in (directory.absolute(), directory.resolve())
        ]
        self._table_directory = normalize_path(str(table_path.parent.absolute()))
        # Several files have one key if their names differ only in Unicode normalization.
        self._names_by_path: dict[str, tuple[str, ...]] = {}
        for name in media_names:
            path = normalize_path(name)
            self._names_by_path[path] = (*self._names_by_path.get(path, ()), name)

    def __iter__(self) -> Iterator[tuple[str, CaptionRow]]:
        """Yield (name, row). A row that matches no file keeps its path, to be reported missing."""
        # A table with no exact match was written for another directory, or has bare file names.
        has_exact_match = any(
            self._find_exact(normalize_path(row.name)) for row in read_table(self._table_path)
        )
        claimed_path_by_name: dict[str, str] = {}
        for row in read_table(self._table_path):
            path = normalize_path(row.name)
            scoped_path = self._make_relative(posixpath.join(self._scope_prefix, path))
            names = self._find_exact(path)
            if not names:
                names = self._names_by_folded_path.get(_fold_path(scoped_path), [])
            # A path that is matched only by its tail must be the only path of its file. All other
            # matches claim "", so that they conflict with such a path but not with each other.
            claimed_path = ""
            if not names and (not has_exact_match or self._is_outside_directory(path)):
                claimed_path = _fold_path(path)
                names = self._find_by_tail(claimed_path)
            if not names:
                yield scoped_path, row
                continue
            if len(names) > 1:
                raise DataError(
                    f"{row.location}: {row.name} may be any of {format_names(names, 3)}"
                )
            [name] = names
            if claimed_path_by_name.setdefault(name, claimed_path) != claimed_path:
                raise DataError(
                    f"{row.location}: {row.name} and an earlier path both match {name}. "
                    f"Use paths relative to {self._directory}"
                )
            yield name, row

    def _find_exact(self, path: str) -> list[str]:
        """Return the distinct files at `path`, relative to the table and to the media directory."""
        candidates = [self._make_relative(posixpath.join(self._table_directory, path))]
        relative_path = self._make_relative(path)
        if relative_path.startswith(self._scope_prefix) and relative_path not in candidates:
            candidates.append(relative_path)
        names: list[str] = []
        for candidate in candidates:
            if candidate in self._names_by_path:
                names += self._names_by_path[candidate]
            # Unlike `Path.is_file` before Python 3.14, this does not raise for an overlong name.
            elif os.path.isfile(self._directory / candidate):  # noqa: PTH113
                names.append(candidate)
        if len(names) > 1:
            real_paths = {os.path.realpath(self._directory / name) for name in names}
            if len(real_paths) == 1:
                return names[:1]
        return names

    def _find_by_tail(self, folded_path: str) -> list[str]:
        """Return the files that end in `folded_path`, or else those that are its longest tail."""
        if folded_path in self._names_by_tail:
            return self._names_by_tail[folded_path]
        folded_scope_prefix = _fold_path(self._scope_prefix)
        for tail in _iterate_tails(folded_path):
            if folded_scope_prefix + tail in self._names_by_folded_path:
                return self._names_by_folded_path[folded_scope_prefix + tail]
        return []

    def _is_outside_directory(self, path: str) -> bool:
        return bool(_ABSOLUTE_PATH.match(path)) and self._make_relative(path) == path

    def _make_relative(self, path: str) -> str:
        """Remove the media directory from the start of `path`, if it is there."""
        path = posixpath.normpath(path)
        for prefix in self._root_prefixes:
            if path.startswith(prefix):
                return path.removeprefix(prefix)
        return path

    @cached_property
    def _names_by_folded_path(self) -> dict[str, list[str]]:
        names_by_folded_path: dict[str, list[str]] = defaultdict(list)
        for path, names in self._names_by_path.items():
            names_by_folded_path[_fold_path(path)] += names
        return names_by_folded_path

    @cached_property
    def _names_by_tail(self) -> dict[str, list[str]]:
        """The files under each folded tail of their paths, with and without the file suffix."""
        names_by_tail: dict[str, list[str]] = defaultdict(list)
        for path, names in self._names_by_path.items():
            for tail in _iterate_tails(_fold_path(path)):
                names_by_tail[tail] += names
                names_by_tail[posixpath.splitext(tail)[0]] += names
        return names_by_tail


def normalize_path(path: str) -> str:
    """Return `path` in NFC and POSIX form, which is equal for Linux, macOS and Windows."""
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/"))


def _fold_path(path: str) -> str:
    """Fold letter case, and the no-break spaces of text that was copied from a web page."""
    return path.casefold().replace("\xa0", " ")


def _iterate_tails(path: str) -> Iterator[str]:
    """Yield the trailing components of `path`, longest first: "a/b/c", "b/c" and "c"."""
    components = path.split("/")
    return ("/".join(components[start:]) for start in range(len(components)))
