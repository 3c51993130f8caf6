"""A job's side of the scheduler's protocol: the GPU lock, and the rows that it reports."""

import json
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from optica.bench.case import BenchmarkConfig
from optica.bench.workloads import SCALES, BenchmarkScale
from optica.profiling.gpu_monitor import GpuMonitor
from optica.utils.device import resolve_device

_MAX_TIMED_RUNS = 5


@dataclass(frozen=True)
class JobContext:
    """The settings of a job's process.

    Attributes:
        device_name: "cuda", or "cpu" in a rehearsal.
        scale_name: A key of `SCALES`.
        input_directory: The directory that `write_inputs` fills.
        rows_path: The file that the scheduler reads this job's rows from.
    """

    device_name: str
    scale_name: str
    input_directory: Path
    rows_path: Path

    @property
    def scale(self) -> BenchmarkScale:
        """The sizes of the models and the videos."""
        return SCALES[self.scale_name]

    @cached_property
    def config(self) -> BenchmarkConfig:
        """The benchmark config. It may initialize CUDA, so acquire the GPU lock first."""
        device = resolve_device(self.device_name)
        config = BenchmarkConfig.for_device(device, self.scale_name, compile=False)
        return replace(config, max_runs=_MAX_TIMED_RUNS)

    def acquire_gpu_lock(self) -> None:
        """Block until this process has the GPU to itself. It keeps the lock until it exits."""
        if not sys.stdin.readline():
            raise SystemExit("the scheduler ended before it granted the GPU lock")
        description = GpuMonitor(self.config.device).describe_device()
        self.write_row("device", description)

    def write_row(self, name: str, row: dict[str, Any]) -> None:
        """Report one result. It replaces an earlier row of the same name."""
        with self.rows_path.open("a") as file:
            file.write(json.dumps({name: row}) + "\n")

    @contextmanager
    def report_failure(self, name: str) -> Iterator[None]:
        """Suppress an exception, and report it as the row `name` with the key "failure"."""
        try:
            yield
        except Exception as error:  # the driver, the compilers and diffusers raise their own types
            traceback.print_exc()
            self.write_row(name, {"failure": f"{type(error).__name__}: {error}"})

    def measure_row(self, name: str, measure: Callable[[], dict[str, Any]]) -> None:
        """Report the result of `measure` as the row `name`, or else its failure."""
        with self.report_failure(name):
            self.write_row(name, measure())
