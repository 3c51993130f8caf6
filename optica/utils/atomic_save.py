"""Replace the files of a model's directory as one transaction, which SIGKILL cannot split.

A save writes its files to a hidden directory, and commits by renaming that directory to
`JOURNAL`. It then moves the files into place. If it is killed before the rename, the old model is
untouched. If it is killed after, the next load or save moves the remaining files.

The config files are removed first and restored last, so a reader that ignores the journal finds
the old model, the new one, or no config.
"""

import json
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from optica.errors import CheckpointError
from optica.utils.filesystem import (
    create_temporary_directory,
    find_matching_files,
    fsync_paths,
    is_temporary,
    translate_disk_full_errors,
)
from optica.utils.locks import lock_path

JOURNAL = ".optica-journal"
_FILES_DIRECTORY = "files"  # in a journal: the new files
_REMOVALS_FILE = "removals.json"  # in a journal: the old files that no new one replaces
_CONFIG_NAMES = ("config.json", "model_index.json")  # in the order in which they are restored
_COMPONENT_NAMES = ("transformer", "vae", "text_encoder", "tokenizer")


@contextmanager
def save_atomically(directory: Path, stale_patterns: Sequence[str]) -> Iterator[Path]:
    """Yield an empty directory, whose files all go to `directory` if the block succeeds.

    Args:
        directory: The model's directory. Files in it that the save does not name are retained.
        stale_patterns: Globs of old files to remove, which could be loaded instead of the new ones.

    Raises:
        CheckpointError: A file to replace is read-only or a directory.
        DiskFullError: The disk or the quota is full.
    """
    with translate_disk_full_errors(directory), ExitStack() as stack:
        directory.mkdir(parents=True, exist_ok=True)
        root = _get_pipeline_root(directory)
        with lock_path(root, exclusive=True) as has_locks:
            if has_locks:
                _remove_abandoned_saves(directory)
            staging = stack.enter_context(create_temporary_directory(directory))
        (staging / _FILES_DIRECTORY).mkdir()
        (staging / _REMOVALS_FILE).touch()
        yield staging / _FILES_DIRECTORY
        fsync_paths(*staging.rglob("*"))
        with lock_path(root, exclusive=True):
            _replay_journals(root)
            _commit_journal(staging, directory, stale_patterns)
            _replay_journals(root)


@contextmanager
def lock_for_loading(directory: Path) -> Iterator[None]:
    """Finish an interrupted save of `directory`, and delay other saves until the block ends."""
    root = _get_pipeline_root(directory)
    while True:
        with lock_path(root, exclusive=False):
            if not _find_journals(root):
                yield
                return
        finish_interrupted_save(directory)


def finish_interrupted_save(directory: Path) -> None:
    """Complete a save of `directory`, or of its pipeline, that was killed after it committed."""
    root = _get_pipeline_root(directory)
    if not _find_journals(root):
        return
    try:
        with lock_path(root, exclusive=True):
            _replay_journals(root)
    except OSError as error:
        raise CheckpointError(
            f"a save of {root} was interrupted, and cannot be completed ({error}): "
            "load it once with permission to write there"
        ) from None


def _get_pipeline_root(directory: Path) -> Path:
    """Return the directory to lock. A pipeline and its components share one lock."""
    directory = directory.resolve()
    return directory.parent if directory.name in _COMPONENT_NAMES else directory


def _find_journals(root: Path) -> list[Path]:
    journals = (root / component / JOURNAL for component in ("", *_COMPONENT_NAMES))
    return [journal for journal in journals if journal.is_dir()]


def _remove_abandoned_saves(directory: Path) -> None:
    for path in filter(is_temporary, directory.glob(".*/")):
        with suppress(OSError), lock_path(path, exclusive=True, blocking=False):
            _discard_staging_directory(path)


def _discard_staging_directory(staging: Path) -> None:
    """Remove a staging directory atomically, so that no process commits a partial one."""
    with create_temporary_directory(staging.parent) as trash:
        staging.rename(trash / "discarded")


def _list_new_files(staging: Path) -> list[Path]:
    """Return the relative paths of the staged files, with the config files last."""
    files = staging / _FILES_DIRECTORY
    paths = sorted(path.relative_to(files) for path in find_matching_files(files, ["**/*"]))
    ordered = [path for path in paths if path.name not in _CONFIG_NAMES]
    for name in _CONFIG_NAMES:
        ordered += [path for path in paths if path.name == name]
    return ordered


def _commit_journal(staging: Path, directory: Path, stale_patterns: Sequence[str]) -> None:
    new_files = _list_new_files(staging)
    for name in new_files:
        target = directory / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(target.parent, os.W_OK):
            raise CheckpointError(f"cannot write in {target.parent}")
        if target.is_dir():
            raise CheckpointError(f"{target} is a directory: save to another directory")
        if target.is_file() and not target.is_symlink():
            if not os.access(target, os.W_OK):
                raise CheckpointError(f"{target} is read-only: save to another directory")
            (staging / _FILES_DIRECTORY / name).chmod(stat.S_IMODE(target.stat().st_mode))
    stale_files = {
        path.relative_to(directory) for path in find_matching_files(directory, stale_patterns)
    }
    # "r+" fails if a save on another node, which cannot see this one's lock, discarded `staging`.
    with (staging / _REMOVALS_FILE).open("r+") as file:
        json.dump(sorted(map(str, stale_files.difference(new_files))), file)
    fsync_paths(staging / _REMOVALS_FILE, staging)
    staging.rename(directory / JOURNAL)
    fsync_paths(directory)


def _replay_journals(root: Path) -> None:
    """Move committed files into place. This is idempotent, so a killed replay can be repeated."""
    for journal in _find_journals(root):
        directory = journal.parent
        new_files = _list_new_files(journal)
        removals = [Path(name) for name in json.loads((journal / _REMOVALS_FILE).read_text())]
        _check_journal_paths(journal, [*new_files, *removals])
        for name in (*reversed(new_files), *removals):
            (directory / name).unlink(missing_ok=True)
        for name in new_files:
            shutil.move(journal / _FILES_DIRECTORY / name, directory / name)
        fsync_paths(*{(directory / name).parent for name in new_files})
        _discard_staging_directory(journal)


def _check_journal_paths(journal: Path, relative_paths: list[Path]) -> None:
    """Reject a journal that reaches outside the model, which a downloaded model could contain."""
    has_symlinks = journal.is_symlink() or any(path.is_symlink() for path in journal.rglob("*"))
    if has_symlinks or not all(map(_is_model_file, relative_paths)):
        raise CheckpointError(
            f"{journal} names files outside the model, so Optica did not write it"
        )


def _is_model_file(name: Path) -> bool:
    return name.name != ".." and name.parent.as_posix() in (".", *_COMPONENT_NAMES)
