"""The tensor cache: safetensors shards whose tensors are named by the content that they encode.

Shards are written atomically, so the directory itself records which work is complete.
"""

import time
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from optica.data.clip_table import SHARD_DIRECTORY
from optica.preparation.database import PreparationDatabase
from optica.utils.safetensors_io import save_tensors

_MAX_SHARD_BYTES = 2**28
_MAX_TENSORS_PER_SHARD = 512  # each read parses the entire header
_MAX_FLUSH_INTERVAL_SECONDS = 60


class ShardWriter(AbstractContextManager):
    """A buffer of encoded tensors, which a background thread writes as safetensors shards."""

    def __init__(self, dataset_directory: Path) -> None:
        self._shard_directory = dataset_directory / SHARD_DIRECTORY
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future | None = None
        self._tensors: dict[str, Tensor] = {}
        self._buffered_bytes = 0
        self._start_time = time.monotonic()
        self._last_flush_time = self._start_time

    def add_tensors(self, tensors: dict[str, Tensor]) -> None:
        """Buffer `tensors`, which are written to the same shard."""
        self._tensors |= tensors
        self._buffered_bytes += sum(tensor.nbytes for tensor in tensors.values())
        # Flush after 10% of the elapsed time, clamped to [1, 60] s, to bound the loss on SIGKILL.
        elapsed_seconds = self._last_flush_time - self._start_time
        flush_interval = min(max(1, elapsed_seconds / 10), _MAX_FLUSH_INTERVAL_SECONDS)
        if (
            time.monotonic() > self._last_flush_time + flush_interval
            or self._buffered_bytes >= _MAX_SHARD_BYTES
            or len(self._tensors) >= _MAX_TENSORS_PER_SHARD
        ):
            self._flush_buffer()

    def __exit__(self, *_: object) -> None:
        with self._executor:
            self._flush_buffer()
            self._wait_for_write()

    def _flush_buffer(self) -> None:
        self._wait_for_write()
        if self._tensors:
            path = self._shard_directory / f"{uuid.uuid4().hex}.safetensors"
            self._pending_write = self._executor.submit(save_tensors, self._tensors, path)
        self._tensors = {}
        self._buffered_bytes = 0
        self._last_flush_time = time.monotonic()

    def _wait_for_write(self) -> None:
        pending_write = self._pending_write
        self._pending_write = None  # so that a failed write raises only once
        if pending_write is not None:
            pending_write.result()


def sync_shard_index(database: PreparationDatabase) -> None:
    """Update the database's index of shards and tensors from the files on disk.

    Partial and corrupt shards are deleted, so that their tensors are encoded again.
    """
    shard_directory = database.dataset_directory / SHARD_DIRECTORY
    for partial_path in shard_directory.glob(".*"):
        partial_path.unlink()
    actual_sizes = {
        f"{SHARD_DIRECTORY}/{path.name}": path.stat().st_size
        for path in shard_directory.glob("*.safetensors")
    }
    indexed_sizes = database.get_shard_sizes()
    changed_names = [name for name, size in indexed_sizes.items() if actual_sizes.get(name) != size]
    if changed_names:
        database.delete_shards(changed_names)
    for shard_name, byte_count in sorted(actual_sizes.items() - indexed_sizes.items()):
        path = database.dataset_directory / shard_name
        try:
            with safe_open(path, "pt") as file:
                tensor_names = file.keys()
        except SafetensorError:
            path.unlink()
        else:
            database.add_shard(shard_name, byte_count, tensor_names)
    database.commit_changes()


def delete_unused_tensors(database: PreparationDatabase) -> None:
    """Rewrite each shard without the tensors that the dataset does not use.

    A shard keeps its file name, so that the clip table's references to it stay valid.
    """
    for shard_name, unused_names in database.iterate_unused_tensors():
        path = database.dataset_directory / shard_name
        with safe_open(path, "pt") as file:
            used_names = set(file.keys()) - set(unused_names)
            used_tensors = {name: file.get_tensor(name) for name in used_names}
        if used_tensors:
            save_tensors(used_tensors, path)
        else:
            path.unlink()
    sync_shard_index(database)
