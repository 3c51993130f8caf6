"""Claim a command's output directory, so that it overwrites only what that command wrote."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from optica.errors import ConfigError, InputError
from optica.utils.filesystem import (
    check_writable_directory,
    is_temporary,
    read_json,
    remove_if_unlocked,
)
from optica.utils.locks import lock_path

WRITER_LOCK = ".lock"
READER_LOCK = ".readers.lock"
MEASUREMENTS_DIRECTORY = "measured"
LOCK_TIMEOUT_SECONDS = 6  # a killed command's workers hold its lock until they exit


@dataclass(frozen=True)
class OutputKind:
    """What a command writes to its output directory."""

    command: str
    # The empty file that identifies such a directory. None if the command never resumes.
    marker: str | None = None
    # The JSON file without which the directory cannot be resumed, and keys that it always has.
    manifest: str | None = None
    manifest_keys: tuple[str, ...] = ()


RUN_OUTPUT = OutputKind(
    "optica train", ".optica-run", "run.json", ("format_version", "recipe", "identities")
)
DATASET_OUTPUT = OutputKind(
    "optica prepare", ".optica-dataset", "index.json", ("format_version", "videos", "encoding")
)
VIDEOS_OUTPUT = OutputKind(
    "optica generate",
    ".optica-videos",
    "settings.json",
    ("weights", "num_frames", "num_inference_steps", "flow_shift", "fp8"),
)
EVALUATION_OUTPUT = OutputKind("optica evaluate", ".optica-evaluation")
ABLATION_OUTPUT = OutputKind("optica ablate", ".optica-ablation")
CONVERSION_OUTPUT = OutputKind("optica convert")
BENCHMARK_OUTPUT = OutputKind("optica bench")
_RESUMABLE_KINDS = (RUN_OUTPUT, DATASET_OUTPUT, VIDEOS_OUTPUT, EVALUATION_OUTPUT, ABLATION_OUTPUT)
_MARKERS = tuple(kind.marker for kind in _RESUMABLE_KINDS if kind.marker)


@contextmanager
def claim_output_directory(directory: Path, kind: OutputKind) -> Iterator[None]:
    """Create or reopen `directory`, lock it, and remove what a killed command left unfinished.

    If the block writes nothing, the claim is undone.

    Raises:
        ConfigError: `directory` has other content than `kind`'s, or another command holds it.
    """
    from filelock import FileLock, Timeout

    validate_output_directory(directory, kind)
    existed = directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / WRITER_LOCK, timeout=LOCK_TIMEOUT_SECONDS).acquire()
    except Timeout:
        raise ConfigError(
            f"another command is writing {directory}: wait for it, or choose another --output"
        ) from None
    with lock:
        validate_output_directory(directory, kind)  # the last holder may have written to it
        try:
            _mark_directory(directory, kind)
            _remove_temporary_files(directory)
            yield
        finally:
            is_unused = not _list_content(directory)
            if is_unused or kind.marker is None:
                for name in (*_MARKERS, READER_LOCK, WRITER_LOCK):
                    (directory / name).unlink(missing_ok=True)
            if is_unused and not existed:
                with suppress(OSError):  # another command may have claimed it already
                    directory.rmdir()


def validate_output_directory(directory: Path, kind: OutputKind) -> None:
    """Raise the error that `claim_output_directory` would, without writing anything."""
    if directory.is_file():
        raise ConfigError(f"cannot write in {directory}: --output must be a directory")
    content = _list_content(directory)
    if content:
        hint = "choose a new or empty directory for --output"
        if kind.marker is None:
            raise ConfigError(f"{directory} is not empty (it has {content[0]}): {hint}")
        if not (directory / kind.marker).is_file() and not _is_unmarked_output(directory, kind):
            raise ConfigError(
                f"{directory} is not empty (it has {content[0]}), and `{kind.command}` did not "
                f"write it: {hint}"
            )
        if kind.manifest is not None and not (directory / kind.manifest).exists():
            raise ConfigError(
                f"{directory} is not empty, and has no {kind.manifest} to resume from: {hint}"
            )
    check_writable_directory(directory)


def read_manifest(directory: Path, kind: OutputKind) -> dict | None:
    """Return the manifest in `directory`, or None if it has none that `kind`'s command wrote."""
    if kind.manifest is None:
        return None
    try:
        manifest = read_json(directory / kind.manifest)
    except InputError:
        return None
    return manifest if manifest.keys() >= set(kind.manifest_keys) else None


@contextmanager
def lock_against_pruning(*datasets: Path | None) -> Iterator[None]:
    """Hold a shared lock on each dataset that is not None, so that `--prune` rejects it."""
    with ExitStack() as locks:
        for dataset in filter(None, datasets):
            try:
                for path in _list_reader_locks(dataset):
                    locks.enter_context(lock_path(path, exclusive=False, blocking=False))
            except BlockingIOError:
                raise ConfigError(
                    f"`optica prepare --prune` is removing files from {dataset}: wait for it"
                ) from None
        yield


@contextmanager
def lock_for_pruning(dataset: Path) -> Iterator[None]:
    """Hold an exclusive lock on `dataset`. Raise a ConfigError if a command is reading it."""
    with ExitStack() as locks:
        for path in _list_reader_locks(dataset):
            try:
                is_locked = locks.enter_context(lock_path(path, exclusive=True, blocking=False))
            except BlockingIOError:
                raise ConfigError(
                    f"a training run or an evaluation is reading {dataset}, and --prune would "
                    "remove its files: wait for it, or prepare without --prune"
                ) from None
            if not is_locked:
                raise ConfigError(
                    f"the file system of {dataset} has no flock, so --prune cannot tell whether "
                    "a run is reading it: mount it with locks, or prepare into a new directory"
                )
        yield


def _list_reader_locks(dataset: Path) -> list[Path]:
    """Return the directory and its lock file, if they exist.

    NFS shares a file's lock among nodes, but not a directory's. A copied dataset may lack the file.
    """
    return [path for path in (dataset, dataset / READER_LOCK) if path.exists()]


def _mark_directory(directory: Path, kind: OutputKind) -> None:
    for marker in _MARKERS:
        if marker != kind.marker:  # left by a command that was killed before it wrote anything
            (directory / marker).unlink(missing_ok=True)
    if kind.marker is not None and not (directory / kind.marker).exists():
        (directory / kind.marker).touch()
    if kind is DATASET_OUTPUT and not (directory / READER_LOCK).exists():
        (directory / READER_LOCK).touch()


def _remove_temporary_files(directory: Path) -> None:
    for parent, directory_names, file_names in directory.walk():
        if parent != directory and WRITER_LOCK in file_names:  # another command's output
            directory_names.clear()
            continue
        for name in (*directory_names, *file_names):
            if name.startswith(".") and is_temporary(parent / name):
                remove_if_unlocked(parent / name)
                if name in directory_names:
                    directory_names.remove(name)


def _list_content(directory: Path) -> list[str]:
    """Return the names in `directory` other than Optica's markers, locks and temporary files."""

    def is_bookkeeping(path: Path) -> bool:
        if path.name in (*_MARKERS, READER_LOCK, WRITER_LOCK):
            return path.is_file() and path.stat().st_size == 0
        return path.match(".*.partial")

    return sorted(path.name for path in directory.glob("*") if not is_bookkeeping(path))


def _is_unmarked_output(directory: Path, kind: OutputKind) -> bool:
    """Recognize by its content an output of 0.5.0, or a copy that omits hidden files."""
    if any((directory / marker).exists() for marker in _MARKERS):
        return False
    if kind.manifest:
        return read_manifest(directory, kind) is not None
    measurements = directory / MEASUREMENTS_DIRECTORY
    has_runs = any(directory.glob(f"runs/*/{RUN_OUTPUT.manifest}"))
    if not measurements.is_dir() or (has_runs and kind is not ABLATION_OUTPUT):
        return False
    entries = list(measurements.glob("[!.]*"))
    if entries:
        are_hashes = all(
            path.is_dir() and re.fullmatch("[0-9a-f]{16}", path.name) for path in entries
        )
        return are_hashes and (has_runs or kind is EVALUATION_OUTPUT)
    # Nothing is measured yet, but an ablation may have begun to train.
    return set(_list_content(directory)) <= {MEASUREMENTS_DIRECTORY, "runs"}
