"""The settings and resources that all passes of one `optica prepare` run share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from optica.config.recipe import Recipe
from optica.distributed.context import DistributedContext
from optica.preparation.database import PreparationDatabase
from optica.preparation.rank_io import RankResultWriter, open_rank_results, read_tasks
from optica.preparation.worker_pool import TaskFailure, WorkerPool
from optica.utils.progress import ProgressFactory

_DEFAULT_WINDOWS_PER_CLIP = 1.2  # the paper's clips are 5 to 6 s, for a 5 s training window


class FailableTask(Protocol):
    """A task whose failure excludes data instead of stopping the run."""

    @property
    def failure_keys(self) -> Sequence[str]:
        """The file names, digests or clip keys that are excluded if the task fails."""


@dataclass(frozen=True)
class PreparationContext:
    """One rank's view of a run."""

    recipe: Recipe
    video_directory: Path
    output_directory: Path
    caches_latents: bool  # False with --index-only
    distributed: DistributedContext
    worker_pool: WorkerPool
    progress: ProgressFactory
    rank_zero_database: PreparationDatabase | None  # None on the other ranks

    @property
    def database(self) -> PreparationDatabase:
        """The database. Only functions that run on rank 0 may use it."""
        assert self.rank_zero_database is not None, "only rank 0 opens the database"
        return self.rank_zero_database

    @property
    def window_frame_count(self) -> int:
        """The length of a training window, which is the minimum length of a clip."""
        return self.recipe.video.frames

    @property
    def fps(self) -> int:
        """The frame rate to which every video is resampled."""
        return self.recipe.video.fps

    @property
    def stores_single_windows(self) -> bool:
        """Whether a clip is exactly one window: video-mode latents depend on the clip's start."""
        return self.caches_latents and self.recipe.vae_mode == "video"

    @property
    def target_clip_frame_count(self) -> int:
        """The approximate length of the clips into which a video is split."""
        if self.stores_single_windows:
            return self.window_frame_count
        default_count = round(_DEFAULT_WINDOWS_PER_CLIP * self.window_frame_count)
        return self.recipe.clips.frames or default_count

    def map_distributed[Task: FailableTask, Result](
        self,
        label: str,
        task_class: Callable[..., Task],
        list_tasks: Callable[[], Iterable[Sequence[object]]],
        worker_function: Callable[[Path, int, Task], Result] | None,
    ) -> Iterator[tuple[Task, Result, RankResultWriter]]:
        """Run one pass, with its tasks partitioned across ranks.

        This is a collective: every rank must exhaust the iterator. A failed task is recorded in
        the database, and is not yielded.

        Args:
            label: The progress bar's label.
            task_class: Builds a task from its field values.
            list_tasks: Returns the JSON-serializable field values of each task. Runs on rank 0.
            worker_function: Called in the worker pool with the video directory, the frame rate
                and a task. If it is None, every result is None.

        Yields:
            Each of this rank's successful tasks, its result, and the writer to record it with.
        """
        rank = self.distributed.rank
        task_count = self.distributed.run_on_rank_zero(
            lambda: self.database.enqueue_tasks(list_tasks())
        )
        task_ids = range(rank, task_count, self.distributed.world_size)
        if task_ids:
            tasks = (task_class(*fields) for fields in read_tasks(self.output_directory, task_ids))
            results = self._run_tasks(tasks, worker_function)
            with (
                self.progress(label, len(task_ids), visible=rank == 0) as advance,
                open_rank_results(self.output_directory, rank) as result_writer,
            ):
                for task, result in results:
                    if isinstance(result, TaskFailure):
                        for failure_key in task.failure_keys:
                            result_writer.add_failure(failure_key, escape_surrogates(result.reason))
                    else:
                        yield task, result, result_writer
                    result_writer.commit_if_due()
                    advance()
        self.distributed.run_on_rank_zero(lambda: self.database.merge_rank_results())

    def _run_tasks[Task](
        self, tasks: Iterator[Task], worker_function: Callable[[Path, int, Task], Any] | None
    ) -> Iterator[tuple[Task, Any]]:
        if worker_function is None:
            return ((task, None) for task in tasks)
        function = partial(worker_function, self.video_directory, self.fps)
        return self.worker_pool.map_unordered(function, tasks)


def escape_surrogates(text: str) -> str:
    """Backslash-escape the non-UTF-8 bytes of a file name, which SQLite cannot store as text."""
    return text.encode(errors="backslashreplace").decode()
