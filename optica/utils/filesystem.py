"""Local paths, JSON files, atomic writes and temporary files."""

import errno
import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from optica.errors import CheckpointError, ConfigError, DataError, DiskFullError, InputError
from optica.utils.locks import lock_path

PathLike = str | os.PathLike[str]

# `Path` collapses the two slashes after the scheme into one.
_URL_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]+:/")
_TEMPORARY_NAME_PATTERN = re.compile(r"\.[0-9a-f]{32}\.partial")
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


def to_local_path(path: PathLike) -> Path:
    """Expand a leading ~, and reject a URL, which would otherwise become a relative path."""
    if _URL_PATTERN.match(os.fspath(path)):
        raise ConfigError(
            f"{path} is a URL, and a local path is expected: mount the storage, or copy the files"
        )
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for an unknown user)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8 file with an optional BOM. A decoding error in the block is a DataError."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8: save it again in that encoding") from None


def read_text(path: Path) -> str:
    """Return the content of a file, decoded as in `open_text`."""
    with open_text(path) as file:
        return file.read()


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file. Raise an InputError if it is missing or invalid."""
    if not path.is_file():
        raise InputError(f"{path.parent} has no {path.name}")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, not {content!r:.60}")
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write a JSON object atomically, and flush it to the disk."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=1) + "\n")
        fsync_paths(temporary_path)


def fsync_paths(*paths: Path) -> None:
    """Flush files or directories to the disk. A power loss can otherwise empty a renamed file."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def check_format_version(
    content: Mapping[str, Any], latest_version: int, source_path: Path
) -> None:
    """Raise an InputError unless `content["format_version"]` is from 1 to `latest_version`."""
    version = content.get("format_version")
    if version not in range(1, latest_version + 1):
        raise InputError(
            f"{source_path} has format_version {version}, and this release reads up to "
            f"{latest_version}: upgrade Optica"
        )


def check_stored_class(config_path: Path, class_name: str) -> None:
    """Raise a CheckpointError if `config_path` exists and its `_class_name` is not `class_name`.

    A save calls this so that it never replaces the model of another library.
    """
    if not config_path.exists():
        return
    stored_class_name = read_json(config_path).get("_class_name")
    if stored_class_name != class_name:
        raise CheckpointError(
            f"{config_path.parent} holds a {stored_class_name}, not a {class_name}: "
            "save to another directory"
        )


def reserve_path(candidates: Iterable[Path], *, is_directory: bool = False) -> Path:
    """Create the first of `candidates` that does not exist, so that no other process takes it."""
    for path in candidates:
        with suppress(FileExistsError):
            if is_directory:
                path.mkdir()
            else:
                path.touch(exist_ok=False)
            return path
    raise FileExistsError("every candidate path exists")


def resolve_output_file(path: PathLike) -> Path:
    """Return the file that writing to `path` replaces, through any symlink.

    Raises:
        ConfigError: The file is read-only or not a regular one, or its directory is not writable.
    """
    target = to_local_path(path).resolve()
    if target.is_symlink():
        raise ConfigError(f"{path} is a loop of symlinks: choose another output file")
    if target.exists():
        if not target.is_file():
            raise ConfigError(f"{path} is not a regular file: choose another output file")
        if not (target.stat().st_mode & stat.S_IWUSR and os.access(target, os.W_OK)):
            raise ConfigError(
                f"{path} is read-only: choose another output file, or make it writable"
            )
    check_writable_directory(target.parent)
    return target


def check_writable_directory(directory: Path) -> None:
    """Raise a ConfigError unless `directory` is writable, or can be created.

    A command calls this before it starts work whose result it could not save.
    """
    ancestors = (directory, *directory.absolute().parents)
    nearest_existing = next(path for path in ancestors if path.exists())
    if not (nearest_existing.is_dir() and os.access(nearest_existing, os.W_OK)):
        raise ConfigError(f"cannot write in {nearest_existing}: choose another --output")


@contextmanager
def translate_disk_full_errors(path: Path) -> Iterator[None]:
    """Raise a DiskFullError that names `path` if the block fails with ENOSPC or EDQUOT."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS:
            raise
        # A nested write names a temporary file, so the outermost `path` replaces it.
        raise DiskFullError(error.errno, os.strerror(error.errno), os.fspath(path)) from error


@contextmanager
def write_atomically(path: Path, staging_directory: Path | None = None) -> Iterator[Path]:
    """Yield a temporary file that replaces `path` if the block succeeds, and is removed otherwise.

    The temporary file has the permissions of the old file before anything is written to it.

    Args:
        path: The file to create or replace. Its missing parents are created.
        staging_directory: The directory of the temporary file, on the same file system. The
            default is the parent of `path`.

    Raises:
        DiskFullError: The disk or the quota is full. `path` is unchanged.
    """
    with translate_disk_full_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = _make_temporary_path(staging_directory or path.parent)
        try:
            temporary_path.touch()
            mode_source = path if path.exists() else temporary_path
            mode = stat.S_IMODE(mode_source.stat().st_mode) | stat.S_IWUSR
            temporary_path.chmod(mode)
            yield temporary_path
            # safetensors recreates the file without the umask, so only its owner could read it.
            temporary_path.chmod(mode)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden directory in `parent`, and remove it after the block.

    It is locked while in use, which distinguishes it from one that a SIGKILL left behind.
    """
    path = _make_temporary_path(parent)
    path.mkdir(parents=True)
    try:
        with lock_path(path, exclusive=False):
            yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def is_temporary(path: Path) -> bool:
    """Return whether Optica created `path` for an unfinished write, so that it can be removed."""
    if path.parent.name == "checkpoints":  # named by the step, so that all ranks agree on it
        return path.match(".*.partial")
    return bool(_TEMPORARY_NAME_PATTERN.fullmatch(path.name))


def remove_if_unlocked(path: Path) -> None:
    """Remove a temporary file or directory, unless a live process is still writing it."""
    with (
        suppress(BlockingIOError, FileNotFoundError),
        lock_path(path, exclusive=True, blocking=False),
    ):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def find_matching_files(directory: Path, patterns: Sequence[str]) -> set[Path]:
    """Return the files under `directory` that match any of the glob `patterns`."""
    return {path for pattern in patterns for path in directory.glob(pattern) if path.is_file()}


def copy_files(output_directory: Path, paths: Iterable[Path]) -> None:
    """Copy each file atomically into `output_directory`, under the same name."""
    for path in paths:
        if not path.is_file():
            raise CheckpointError(f"{path} was removed after it was loaded, so it cannot be copied")
        with write_atomically(output_directory / path.name) as temporary_path:
            shutil.copyfile(path, temporary_path)


def _make_temporary_path(parent: Path) -> Path:
    return parent / f".{uuid.uuid4().hex}.partial"
