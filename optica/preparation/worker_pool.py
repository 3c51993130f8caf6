"""A pool of decoder processes, in which an exception, a stall or a crash fails only one task.

pebble and `concurrent.futures` do not suffice: a killed worker also fails other tasks there.
"""

import mmap
import multiprocessing
import os
import pickle
import queue
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, suppress
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from optica.data.io.heartbeat import set_heartbeat_listener
from optica.errors import InputError, WorkerError

# The limit on the time without progress. The total time of a task has no limit.
STALL_TIMEOUT_SECONDS = 120
# The watchdog counts polls and not wall time, so suspending the job does not cause a timeout.
_POLLS_PER_TIMEOUT = 120
_EXIT_TIMEOUT_SECONDS = 5  # a process in uninterruptible I/O survives SIGKILL
_PREFETCH_TASK_COUNT = 2  # beyond one task for each worker. Their results are held in memory


class TaskFailure(NamedTuple):
    """The result of a task that raised an exception, stalled or crashed its worker."""

    reason: str


class _WorkerCrashError(Exception):
    """The worker process exited during a task."""


class _WorkerStallError(Exception):
    """A task made no progress for `STALL_TIMEOUT_SECONDS`."""


class WorkerPool(AbstractContextManager):
    """Forked workers that return tensors through shared memory.

    If `worker_count` is 0, tasks run on one thread of this process.
    """

    def __init__(self, worker_count: int) -> None:
        self._max_pending = worker_count + _PREFETCH_TASK_COUNT if worker_count else 1
        self._create_worker: Callable[[], _PoolWorker] = (
            _ProcessWorker if worker_count else _ThreadWorker
        )
        # Fork now, while this process is small and has few threads.
        self._workers: list[_PoolWorker] = [
            self._create_worker() for _ in range(max(1, worker_count))
        ]
        self._idle_workers: queue.SimpleQueue[_PoolWorker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle_workers.put(worker)
        self._watchdogs = ThreadPoolExecutor(len(self._workers))

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.force_stop()
            self._idle_workers.put(worker)  # unblocks a watchdog that waits for a replacement
        self._watchdogs.shutdown(cancel_futures=True)

    def map_unordered[Task, Result](
        self, function: Callable[[Task], Result], tasks: Iterable[Task]
    ) -> Iterator[tuple[Task, Result | TaskFailure]]:
        """Yield each task with `function(task)` or a `TaskFailure`, in order of completion.

        Raises:
            WorkerError: Shared memory is exhausted.
        """
        crashed_tasks = []
        for task, result in self._run_tasks(function, iter(tasks), self._max_pending):
            if isinstance(result, _WorkerCrashError):
                crashed_tasks.append(task)
            else:
                yield task, result
        # The memory use of other tasks may have caused the crash, so retry one task at a time.
        for task, result in self._run_tasks(function, iter(crashed_tasks), max_pending=1):
            if isinstance(result, _WorkerCrashError):
                result = TaskFailure("the decoder crashed or ran out of memory")
            yield task, result

    def _run_tasks(
        self, function: Callable, tasks: Iterator, max_pending: int
    ) -> Iterator[tuple[Any, Any]]:
        pending: dict[Future, Any] = {}
        while True:
            for task in islice(tasks, max_pending - len(pending)):
                pending[self._watchdogs.submit(self._run_task, function, task)] = task
            if not pending:
                return
            future = wait(pending, return_when=FIRST_COMPLETED).done.pop()
            result, failed_worker = future.result()
            if failed_worker:
                self._replace_worker(failed_worker)
            yield pending.pop(future), result

    def _run_task(self, function: Callable, task: object) -> tuple[Any, "_PoolWorker | None"]:
        """Return the result, and the worker if it must be replaced. Runs on a watchdog thread."""
        worker = self._idle_workers.get()
        try:
            result = worker.run_task(function, task)
        except _WorkerCrashError as error:
            return error, worker
        except _WorkerStallError:
            worker.force_stop()
            reason = f"the decoder timed out: it made no progress for {STALL_TIMEOUT_SECONDS} s"
            return TaskFailure(reason), worker
        self._idle_workers.put(worker)
        return result, None

    def _replace_worker(self, worker: "_PoolWorker") -> None:
        """Fork on the calling thread: a fork from a watchdog could copy a lock that it holds."""
        worker.force_stop()
        replacement = self._create_worker()
        self._workers[self._workers.index(worker)] = replacement
        self._idle_workers.put(replacement)


class _PoolWorker(ABC):
    """An executor of one task at a time, whose progress a watchdog thread can poll."""

    _io_statistics_path: Path

    def __init__(self) -> None:
        self._heartbeat_flag = mmap.mmap(-1, 1)  # shared with a forked child

    @abstractmethod
    def force_stop(self) -> None:
        """End the worker without waiting for its task. Idempotent."""

    @abstractmethod
    def _send_task(self, function: Callable, task: object) -> None: ...

    @abstractmethod
    def _receive_result(self, timeout_seconds: float) -> Any:
        """Return the task's result, or raise `queue.Empty` after `timeout_seconds`."""

    def run_task(self, function: Callable, task: object) -> Any:
        """Return `function(task)` or a `TaskFailure`. Raise if the worker stalls or crashes."""
        self._send_task(function, task)
        stalled_polls = 0
        previous_bytes_read = None
        while stalled_polls < _POLLS_PER_TIMEOUT:
            with suppress(queue.Empty):
                return self._receive_result(STALL_TIMEOUT_SECONDS / _POLLS_PER_TIMEOUT)
            # Reading is progress too: a seek in a file with no index scans it in one FFmpeg call.
            bytes_read = self._get_bytes_read()
            if self._heartbeat_flag[0] or bytes_read != previous_bytes_read:
                self._heartbeat_flag[0] = 0
                stalled_polls = 0
            else:
                stalled_polls += 1
            previous_bytes_read = bytes_read
        raise _WorkerStallError

    def _get_bytes_read(self) -> int | None:
        """Return the worker thread's `rchar` counter, or None if the kernel provides none."""
        try:
            return int(self._io_statistics_path.read_text().split()[1])
        except OSError:
            return None

    def _record_heartbeat(self) -> None:
        self._heartbeat_flag[0] = 1


class _ProcessWorker(_PoolWorker):
    def __init__(self) -> None:
        super().__init__()
        context = multiprocessing.get_context("fork")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(
            target=self._serve_tasks, args=[child_connection], daemon=True
        )
        self._process.start()
        child_connection.close()
        self._io_statistics_path = Path(f"/proc/{self._process.pid}/task/{self._process.pid}/io")

    def force_stop(self) -> None:
        self._process.kill()
        self._process.join(_EXIT_TIMEOUT_SECONDS)

    def _send_task(self, function: Callable, task: object) -> None:
        try:
            self._connection.send_bytes(pickle.dumps((function, task)))
        except OSError as error:
            raise _WorkerCrashError from error

    def _receive_result(self, timeout_seconds: float) -> Any:
        if not self._connection.poll(timeout_seconds):
            raise queue.Empty
        try:
            result = self._connection.recv()
        except (EOFError, OSError) as error:
            raise _WorkerCrashError from error
        except RuntimeError as error:  # a tensor could not be mapped
            result = error
        if isinstance(result, RuntimeError):
            raise WorkerError(
                f"a worker could not return its frames through shared memory ({result}): "
                "enlarge /dev/shm, or lower --workers. --workers 0 uses no shared memory"
            )
        return result

    def _serve_tasks(self, connection: Connection) -> None:
        torch.set_num_threads(1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops the workers
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        set_heartbeat_listener(self._record_heartbeat)
        while True:
            try:
                connection.send(_call_and_catch_errors(*connection.recv()))
            except RuntimeError as error:  # a tensor could not be moved to shared memory
                connection.send(RuntimeError(str(error)))


class _ThreadWorker(_PoolWorker):
    """A daemon thread: if it stalls it cannot be killed, but it ends with the process."""

    def __init__(self) -> None:
        super().__init__()
        self._tasks: queue.SimpleQueue[tuple[Callable, object] | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        thread = threading.Thread(target=self._serve_tasks, daemon=True)
        thread.start()
        self._io_statistics_path = Path(f"/proc/self/task/{thread.native_id}/io")

    def force_stop(self) -> None:
        self._tasks.put(None)
        self._results.put(None)  # unblocks the watchdog

    def _send_task(self, function: Callable, task: object) -> None:
        self._tasks.put((function, task))

    def _receive_result(self, timeout_seconds: float) -> Any:
        return self._results.get(timeout=timeout_seconds)

    def _serve_tasks(self) -> None:
        set_heartbeat_listener(self._record_heartbeat)
        while request := self._tasks.get():
            self._results.put(_call_and_catch_errors(*request))


def _call_and_catch_errors[Task, Result](
    function: Callable[[Task], Result], task: Task
) -> Result | TaskFailure:
    try:
        return function(task)
    except InputError as error:
        return TaskFailure(str(error))
    except Exception as error:  # a library may raise anything for a malformed file
        return TaskFailure(f"it cannot be read ({type(error).__name__}: {error})")


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
