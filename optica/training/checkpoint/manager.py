"""Checkpoint saving and loading. A checkpoint is complete or absent, and loads at any world size.

torch.distributed.checkpoint (DCP) writes each rank's shards as safetensors, so nothing is pickled.
This module adds what DCP lacks: SHA-256 digests, and an atomic commit that renames a directory to
its step only once its files and their digests are on disk.
"""

import errno
import hashlib
import logging
import os
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from optica.distributed.context import DistributedContext
from optica.distributed.fsdp import get_local_shard, is_primary_replica
from optica.errors import (
    CheckpointError,
    DiskFullError,
    InputError,
    add_error_context,
    check_state_dict_keys,
)
from optica.training.checkpoint.train_state import TrainingProgress
from optica.utils.filesystem import check_format_version, fsync_paths, read_json, write_json

CHECKPOINT_FORMAT_VERSION = 1
CHECKPOINT_MANIFEST_FILE = "checkpoint.json"
_TARGET_FILE_BYTES = 2**28  # DCP's writer holds a whole file in memory, and the GIL while it does
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

Digests = dict[str, str | None]  # SHA-256 by file name, or None for a missing file

log = logging.getLogger(__name__)


class _DamagedCheckpoint(Exception):
    """A checkpoint that is skipped in favor of an earlier one."""


class CheckpointManager:
    """A run's `checkpoints/` directory. Its methods are collectives, unless they say otherwise.

    Args:
        directory: Holds one subdirectory for each saved step. Every rank must see the same one.
        keep_count: The number of most recent checkpoints to keep. None keeps all.
        distributed: The ranks that train together.

    Attributes:
        last_saved_step: The step of the latest checkpoint that is committed or was loaded.
    """

    def __init__(
        self, directory: Path, keep_count: int | None, distributed: DistributedContext
    ) -> None:
        self._directory = directory
        self._keep_count = keep_count
        # The background thread needs its own process group. The main thread also uses this one,
        # but only when no save is pending.
        self._distributed = distributed.with_new_process_group()
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._pending_save: Future[None] | None = None
        self.last_saved_step = 0

    def load_latest(self, tensors: dict[str, Tensor]) -> TrainingProgress:
        """Load the latest valid checkpoint into `tensors`, in place.

        Later checkpoints that are damaged are renamed, but only once a valid one has loaded.

        Returns:
            The checkpoint's progress, or that of step 0 if there are no checkpoints.

        Raises:
            CheckpointError: All checkpoints are damaged, or the latest does not match `tensors`.
        """
        damage_by_directory: dict[Path, str] = {}
        for directory in self._distributed.run_on_rank_zero(self._list_newest_first):
            try:
                progress = self._verify_checkpoint(directory)
            except _DamagedCheckpoint as damage:
                damage_by_directory[directory] = str(damage)
                continue
            self._load_tensors(directory, tensors)
            self._distributed.run_on_rank_zero(
                partial(_quarantine_checkpoints, damage_by_directory)
            )
            self.last_saved_step = progress.step
            return progress
        if damage_by_directory:
            causes = "; ".join(damage_by_directory.values())
            raise CheckpointError(f"every checkpoint in {self._directory} is damaged: {causes}")
        return TrainingProgress()

    def save_async(
        self, tensors: dict[str, Tensor], progress: TrainingProgress, on_commit: Callable[[], None]
    ) -> None:
        """Copy `tensors` to host memory, and return while a background thread saves the checkpoint.

        Each rank writes independently, since DCP's global plan takes 14 s of Python at 128 ranks.

        Args:
            tensors: The result of `collect_checkpoint_tensors`.
            progress: Stored in checkpoint.json. Its step names the checkpoint's directory.
            on_commit: Called on rank 0, in the background thread, once the checkpoint is on disk.
        """
        self.wait_for_save()
        rank = self._distributed.rank
        local_tensors = {name: x for name, x in tensors.items() if is_primary_replica(x, rank)}
        rank_directory = self._directory / f".{progress.step}.partial" / str(rank)
        writer = dcp.HuggingFaceStorageWriter(
            str(rank_directory), _assign_file_indices(local_tensors), save_distributed=True
        )
        # With no_dist, DCP only checks that the process group has a CPU backend.
        write_future = dcp.async_save(
            local_tensors,
            storage_writer=writer,
            process_group=self._distributed.group,
            no_dist=True,
        )
        self._pending_save = self._executor.submit(
            self._finish_save, write_future, rank_directory, asdict(progress), on_commit
        )

    def wait_for_save(self) -> None:
        """Wait for the pending save, if any. If it failed, raise its error, once.

        Raises:
            DiskFullError: The disk, the quota or the file size limit was exhausted on some rank.
            OSError: The save failed for another reason.
        """
        pending_save = self._pending_save
        self._pending_save = None
        if pending_save is not None:
            pending_save.result()

    def raise_if_save_failed(self) -> None:
        """Raise the error of a save that has already failed. This is not a collective."""
        if self._pending_save is not None and self._pending_save.done():
            self._pending_save.result()

    def _finish_save(
        self,
        write_future: Any,
        rank_directory: Path,
        progress: dict[str, Any],
        on_commit: Callable[[], None],
    ) -> None:
        distributed = self._distributed
        staging_directory = rank_directory.parent
        step = progress["step"]
        try:
            digests = self._gather_digests(
                partial(_finish_rank_files, write_future, rank_directory)
            )
            distributed.run_on_rank_zero(
                partial(self._commit_checkpoint, staging_directory, progress, digests)
            )
            self.last_saved_step = step
            distributed.run_on_rank_zero(on_commit)
        except OSError as error:
            distributed.run_on_rank_zero(
                partial(shutil.rmtree, staging_directory, ignore_errors=True)
            )
            error_type = DiskFullError if _is_disk_full(error) else OSError
            raise error_type(
                f"cannot save step {step} in {self._directory.parent} ({error}). Once that is "
                "fixed, the same command resumes from the last valid checkpoint"
            ) from None

    def _commit_checkpoint(
        self, staging_directory: Path, progress: dict[str, Any], digests: Digests
    ) -> None:
        """Give the staged checkpoint its step's name, and delete those beyond `keep_count`."""
        manifest = {
            "format_version": CHECKPOINT_FORMAT_VERSION,
            "progress": progress,
            "sha256": digests,
        }
        write_json(staging_directory / CHECKPOINT_MANIFEST_FILE, manifest)
        fsync_paths(staging_directory)
        staging_directory.rename(self._directory / str(progress["step"]))
        fsync_paths(self._directory)
        if not self._keep_count:
            return
        for directory in self._list_newest_first()[self._keep_count :]:
            # Rename first, so that an interrupted deletion leaves no incomplete checkpoint.
            renamed_directory = directory.rename(directory.with_name(f".{directory.name}.partial"))
            shutil.rmtree(renamed_directory)

    def _list_newest_first(self) -> list[Path]:
        directories = [path for path in self._directory.glob("*") if path.name.isdecimal()]
        return sorted(directories, key=lambda path: int(path.name), reverse=True)

    def _verify_checkpoint(self, directory: Path) -> TrainingProgress:
        """Check the manifest and the digests, and return the progress.

        A checkpoint from a later release is not damaged: it raises an InputError, and stays in use.
        """
        path = directory / CHECKPOINT_MANIFEST_FILE
        try:
            manifest = self._distributed.run_on_rank_zero(partial(read_json, path))
        except InputError as error:
            raise _DamagedCheckpoint(str(error)) from None
        check_format_version(manifest, CHECKPOINT_FORMAT_VERSION, path)
        try:
            progress = TrainingProgress(**manifest["progress"])
            expected_digests = dict(manifest["sha256"])
        except (KeyError, TypeError) as error:
            raise _DamagedCheckpoint(f"{path} is damaged ({error})") from None
        if progress.step != int(directory.name):
            raise _DamagedCheckpoint(f"{path} has step {progress.step}, not {directory.name}")
        local_names = sorted(expected_digests)[
            self._distributed.rank :: self._distributed.world_size
        ]
        actual_digests = self._gather_digests(
            lambda: {name: _compute_digest(directory / name) for name in local_names}
        )
        for name, expected_digest in expected_digests.items():
            if actual_digests[name] != expected_digest:
                raise _DamagedCheckpoint(f"{directory / name} is missing or has changed")
        return progress

    def _gather_digests(self, compute_local_digests: Callable[[], Digests]) -> Digests:
        digests: Digests = {}
        for rank_digests in self._distributed.run_and_all_gather(compute_local_digests):
            digests |= rank_digests
        return digests

    def _load_tensors(self, directory: Path, tensors: dict[str, Tensor]) -> None:
        reader = dcp.HuggingFaceStorageReader(str(directory))
        stored: Any = reader.read_metadata().state_dict_metadata
        misshapen = [
            name for name in tensors.keys() & stored if stored[name].size != tensors[name].shape
        ]
        with add_error_context("this recipe needs a new run, with this run's model as --init"):
            check_state_dict_keys(
                directory,
                missing=tensors.keys() - stored,
                unused=stored.keys() - tensors,
                misshapen=misshapen,
            )
        dcp.load(tensors, storage_reader=reader, process_group=self._distributed.group)


@contextmanager
def suppress_single_process_warning() -> Iterator[None]:
    """Hide DCP's warning that it runs without collectives, which is intended here.

    DCP warns from its background thread, so the block must enclose every save until it finishes.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield


def check_disk_space(directory: Path, required_bytes: int) -> None:
    """Raise a DiskFullError unless the disk of `directory` can hold a save of `required_bytes`."""
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes >= free_bytes:
        raise DiskFullError(
            f"saving a checkpoint and the model takes {required_bytes / 1e9:.3g} GB, but the disk "
            f"of {directory} has {free_bytes / 1e9:.3g} GB free"
        )


def _assign_file_indices(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Group consecutive tensors into files of about `_TARGET_FILE_BYTES`, numbered from 1."""
    file_indices = {}
    total_bytes = 0
    for name, tensor in tensors.items():
        total_bytes += get_local_shard(tensor).nbytes
        file_indices[name] = 1 + total_bytes // _TARGET_FILE_BYTES
    return file_indices


def _finish_rank_files(write_future: Any, rank_directory: Path) -> Digests:
    """Wait for this rank's files, move them beside the other ranks', and return their digests."""
    try:
        write_future.result()
    except dcp.CheckpointException as error:
        cause, _traceback = next(iter(error.failures.values()))
        raise OSError(str(cause)) from None
    digests: Digests = {}
    for index, path in enumerate(sorted(rank_directory.iterdir())):
        name = f"rank-{rank_directory.name}-{index}.safetensors"
        digests[name] = _compute_digest(path.rename(rank_directory.with_name(name)))
    rank_directory.rmdir()
    return digests


def _is_disk_full(error: OSError) -> bool:
    """Match the message too, since safetensors and DCP report a write's error without its errno."""
    if isinstance(error, DiskFullError) or error.errno in _DISK_FULL_ERRNOS:
        return True
    return any(os.strerror(code) in str(error) for code in _DISK_FULL_ERRNOS)


def _quarantine_checkpoints(damage_by_directory: Mapping[Path, str]) -> None:
    for directory, damage in damage_by_directory.items():
        name = f"{directory.name}.damaged-{uuid.uuid4().hex[:6]}"
        log.warning("%s, so an earlier checkpoint is used. This one is renamed to %s", damage, name)
        directory.rename(directory.with_name(name))


def _compute_digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
