"""A cache of per-clip results on disk, through which ranks share the work and a run resumes."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any

from optica import __version__
from optica.distributed.context import SINGLE_PROCESS, DistributedContext
from optica.evaluation.results import ClipRecord
from optica.utils.filesystem import read_json, write_json
from optica.utils.output_directory import MEASUREMENTS_DIRECTORY, OutputKind, claim_output_directory
from optica.utils.progress import ProgressFactory, ignore_progress


class ResultCache:
    """One JSON file for each clip. Every rank must call the same methods in the same order."""

    def __init__(
        self,
        output_directory: Path,
        distributed: DistributedContext = SINGLE_PROCESS,
        progress: ProgressFactory = ignore_progress,
    ) -> None:
        self._output_directory = output_directory
        self._distributed = distributed
        self._progress = progress

    @contextmanager
    def claim_directory(self, kind: OutputKind) -> Iterator[None]:
        """Lock the output directory on rank 0 until the block ends."""
        claim = claim_output_directory(self._output_directory, kind)
        with self._distributed.enter_on_rank_zero(claim):
            yield

    def get_entry_directory(self, key: Mapping[str, Any]) -> Path:
        """Return the directory for `key`, which must have everything that the results depend on.

        Optica's version is hashed too, so an entry is never stale.
        """
        key_json = json.dumps([__version__, key], sort_keys=True)
        key_hash = hashlib.sha256(key_json.encode()).hexdigest()[:16]
        return self._output_directory / MEASUREMENTS_DIRECTORY / key_hash

    def load_or_compute(
        self,
        directory: Path,
        compute_records: Callable[[tuple[int, ...]], Iterable[ClipRecord]],
        *,
        clip_count: int,
        batch_size: int,
        label: str,
    ) -> list[ClipRecord]:
        """Return the record of each clip on every rank. The ranks share the uncached clips.

        Args:
            directory: The result of `get_entry_directory`.
            compute_records: Returns one record for each of a batch of clip indices.
            clip_count: The number of clips.
            batch_size: The maximum number of clips in a call of `compute_records`.
            label: The progress bar's label.
        """
        distributed = self._distributed
        paths = [directory / f"{index}.json" for index in range(clip_count)]
        missing_indices = distributed.run_on_rank_zero(
            lambda: [index for index, path in enumerate(paths) if not path.exists()]
        )
        local_indices = missing_indices[distributed.rank :: distributed.world_size]

        def compute_local_records() -> None:
            is_visible = distributed.rank == 0 and len(local_indices) > 0
            with self._progress(label, len(local_indices), visible=is_visible) as advance:
                for indices in batched(local_indices, batch_size):
                    for index, record in zip(indices, compute_records(indices), strict=True):
                        write_json(paths[index], record)
                    advance(by=len(indices))

        distributed.run_and_all_gather(compute_local_records)
        return distributed.run_on_rank_zero(lambda: [read_json(path) for path in paths])
