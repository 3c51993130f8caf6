"""Measure every speed target on this machine's GPU within ten minutes, and write a raw report.

It builds the kernels in a temporary copy of the checkout, and needs no network. The report is
rewritten after every row, and a failed row does not stop the others.
"""

import argparse
import importlib.util
import os
import shutil
import signal
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.gpu_validation import REPOSITORY_ROOT, copy_checkout
from benchmarks.headline.kernel_hashes import hash_kernel_sources
from benchmarks.headline.plan import REHEARSAL_TIMEOUT_FACTOR, create_plan
from benchmarks.headline.scheduler import Scheduler
from benchmarks.headline.tables import COMMITTED_REPORT_PATH, format_tables

_DEFAULT_TIMEOUT_SECONDS = 580  # leaves 20 s of ten minutes to remove the temporary files
# With 16 cores every job starts at once, so that no import runs during the later timings.
_PROCESSES_PER_CPU = 2
# The packages that GPU images often lack, and the rows that fail without each.
_ROWS_BY_PACKAGE = {
    "diffusers": "most rows",
    "transformers": "most rows",
    "accelerate": "the SANA-Video step",
    "av": "the startup rows",
    "torchao": "FP8 training",
}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.headline", description=__doc__)
    parser.add_argument(
        "--output",
        type=Path,
        default=Path(f"headline-{datetime.now():%Y%m%d-%H%M%S}.json"),
        help="path of the raw report (default: headline-DATE-TIME.json). The docs' tables come "
        f"from {COMMITTED_REPORT_PATH.relative_to(REPOSITORY_ROOT)}",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        metavar="JOB",
        help="run only the jobs whose names start with one of these, such as generation or profile",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"limit on the whole run (default: {_DEFAULT_TIMEOUT_SECONDS} on a GPU)",
    )
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, with toy models")
    arguments = parser.parse_args()
    if not arguments.rehearse and not shutil.which("nvidia-smi"):
        parser.error("nvidia-smi is not on PATH. Without a GPU, pass --rehearse")
    job_names = [job.name for job in create_plan(Path(), rehearse=arguments.rehearse).measurements]
    for prefix in arguments.only:
        if not any(name.startswith(prefix) for name in job_names):
            parser.error(f"--only {prefix} matches no job. The jobs are {', '.join(job_names)}")
    if arguments.timeout is None:
        factor = REHEARSAL_TIMEOUT_FACTOR if arguments.rehearse else 1
        arguments.timeout = factor * _DEFAULT_TIMEOUT_SECONDS
    return arguments


def main() -> int:
    arguments = _parse_arguments()
    for package, rows in _ROWS_BY_PACKAGE.items():
        if importlib.util.find_spec(package) is None:
            print(f"{package} is not installed, so {rows} will fail", file=sys.stderr)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs are killed too
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    metadata = {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "rehearsal": arguments.rehearse,
        "kernel_hashes": hash_kernel_sources(REPOSITORY_ROOT),
    }
    with tempfile.TemporaryDirectory() as workspace_name:
        workspace = Path(workspace_name)
        scheduler = Scheduler(
            metadata,
            arguments.output,
            workspace,
            timeout_seconds=arguments.timeout,
            max_process_count=_PROCESSES_PER_CPU * len(os.sched_getaffinity(0)),
        )
        copy_checkout(workspace / "checkout")
        plan = create_plan(workspace, rehearse=arguments.rehearse, job_prefixes=arguments.only)
        all_passed = scheduler.run_plan(plan)
        print(f"\n{format_tables(scheduler.report)}\n\nWrote {arguments.output}", flush=True)
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
