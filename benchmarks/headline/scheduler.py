"""Run jobs in parallel processes, grant them the GPU one at a time, and maintain the raw report.

A measuring process starts early, does its host work, and blocks on its standard input. A line there
grants it the GPU lock, which it holds until it exits. Unlike a file lock, this grants the GPU in
order of priority. A process appends each result to the file in `ROWS_VARIABLE`, as a line of JSON.
"""

import json
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROWS_VARIABLE = "OPTICA_HEADLINE_ROWS"
_POLL_INTERVAL_SECONDS = 0.05
_MAX_OUTPUT_CHARACTERS = 4_000  # reported from the end of each job's output


@dataclass(frozen=True)
class Job:
    """One process. A measuring job's timeout counts from when it is granted the GPU lock."""

    name: str
    timeout_seconds: float
    command: list[str]
    working_directory: Path
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """The jobs of a run. The first two groups start at once, and end before anything is timed.

    Attributes:
        prerequisites: The jobs whose files the measuring jobs need from their start.
        compilations: The jobs that fill the compiler's cache.
        measurements: The jobs that need the GPU lock, in order of priority.
    """

    prerequisites: Sequence[Job]
    compilations: Sequence[Job]
    measurements: Sequence[Job]


class _JobProcess:
    """A started job, in a process group of its own."""

    def __init__(self, job: Job, log_directory: Path) -> None:
        self.job = job
        self.start_time = time.monotonic()
        file_stem = job.name.replace("/", "-")
        self._log_path = log_directory / f"{file_stem}.log"
        self._rows_path = log_directory / f"{file_stem}.jsonl"
        self._rows_path.write_text("")
        self._read_row_count = 0
        with self._log_path.open("w") as log_file:
            self.process = subprocess.Popen(
                job.command,
                cwd=job.working_directory,
                env=os.environ | job.environment | {ROWS_VARIABLE: str(self._rows_path)},
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                bufsize=0,
                start_new_session=True,
            )

    def grant_gpu_lock(self) -> None:
        assert self.process.stdin is not None
        self.start_time = time.monotonic()
        with suppress(BrokenPipeError):  # it has already failed
            self.process.stdin.write(b"\n")

    def read_new_rows(self) -> dict[str, Any]:
        lines = self._rows_path.read_text().split("\n")[self._read_row_count : -1]
        self._read_row_count += len(lines)
        return {name: row for line in lines for name, row in json.loads(line).items()}

    def read_output(self) -> str:
        return self._log_path.read_text(errors="replace")[-_MAX_OUTPUT_CHARACTERS:]

    def kill(self) -> None:
        """Kill the process group, since a child process may still hold the GPU."""
        assert self.process.stdin is not None
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.process.stdin.close()


class Scheduler:
    """Runs a plan, and rewrites the report after every row. No failure stops the other jobs.

    Args:
        report: The report's metadata. It receives the keys "rows" and "jobs".
        report_path: The JSON file to write.
        log_directory: An existing directory for each job's output and rows.
        timeout_seconds: The limit on the whole run. Jobs that it cuts off stay "not run".
        max_process_count: The most measuring processes that are running or waiting at a time.
    """

    def __init__(
        self,
        report: dict[str, Any],
        report_path: Path,
        log_directory: Path,
        *,
        timeout_seconds: float,
        max_process_count: int,
    ) -> None:
        self.report: dict[str, Any] = report | {"rows": {}, "jobs": {}}
        self._report_path = report_path
        self._log_directory = log_directory
        self._deadline = time.monotonic() + timeout_seconds
        self._max_process_count = max_process_count
        self._processes: dict[str, _JobProcess] = {}

    def run_plan(self, plan: Plan) -> bool:
        """Run the jobs, and return whether all of them and all their rows have succeeded."""
        for job in (*plan.prerequisites, *plan.compilations, *plan.measurements):
            self.report["jobs"][job.name] = {"status": "not run"}
        self._write_report()
        try:
            self._start_jobs([*plan.prerequisites, *plan.compilations])
            for job in plan.prerequisites:
                self._wait_for_job(job)
            self._start_jobs(plan.measurements[: self._max_process_count])
            for job in plan.compilations:
                self._wait_for_job(job)
            for index, job in enumerate(plan.measurements):
                if time.monotonic() >= self._deadline:
                    break
                self._start_jobs(plan.measurements[index : index + self._max_process_count])
                self._processes[job.name].grant_gpu_lock()
                self._wait_for_job(job)
        finally:
            for process in self._processes.values():
                process.kill()
        all_jobs_passed = all(job["status"] == "passed" for job in self.report["jobs"].values())
        return all_jobs_passed and not any("failure" in row for row in self.report["rows"].values())

    def _start_jobs(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if job.name not in self._processes:
                self._processes[job.name] = _JobProcess(job, self._log_directory)

    def _wait_for_job(self, job: Job) -> None:
        process = self._processes[job.name]
        deadline = min(self._deadline, process.start_time + job.timeout_seconds)
        while process.process.poll() is None and time.monotonic() < deadline:
            self._collect_rows(process)
            time.sleep(_POLL_INTERVAL_SECONDS)
        exit_code = process.process.poll()
        process.kill()
        del self._processes[job.name]
        self._collect_rows(process)
        status = {None: "timed out", 0: "passed"}.get(exit_code, "failed")
        seconds = round(time.monotonic() - process.start_time, 1)
        output = process.read_output()
        self.report["jobs"][job.name] = {"status": status, "seconds": seconds, "output": output}
        self._write_report()
        print(f"{job.name:<30}{status:<10}{seconds:>6} s", flush=True)

    def _collect_rows(self, process: _JobProcess) -> None:
        if rows := process.read_new_rows():
            self.report["rows"] |= rows
            self._write_report()

    def _write_report(self) -> None:
        """Replace the report atomically, in case this process is killed."""
        temporary_path = self._report_path.with_name(f".{self._report_path.name}.partial")
        temporary_path.write_text(json.dumps(self.report, indent=1) + "\n")
        temporary_path.replace(self._report_path)
