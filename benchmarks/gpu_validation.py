"""Build, test, sanitize and time Optica's kernels on this machine's GPU, within 10 minutes.

It runs in a temporary copy of the checkout, needs no network, and continues after a failed step.
The report is rewritten after each step, so an interrupted run keeps its results.
`python -m benchmarks.headline` times the models.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
SOURCE_DIRECTORIES = ("benchmarks", "csrc", "optica", "tests")
BUILD_FILES = ("CMakeLists.txt", "README.md", "pyproject.toml", "setup.py")
GPU_TEST_FILES = (
    "tests/ops/test_gpu.py",
    "tests/ops/test_occupancy.py",
    "tests/ops/test_kernels.py",
    "tests/ops/test_fp8_attention.py",
    "tests/ops/test_conv_relu.py",
    "tests/ops/test_gemm_consumers.py",
    "tests/ops/test_backend.py",
    "tests/generation/test_cuda_graphs.py",
    "tests/model/test_on_kernels.py",
    "tests/model/test_projections.py",
    "tests/training/test_train_step.py",
    "tests/generation/test_two_ranks.py",
    "tests/encoders/test_on_device.py",
    "tests/ops/test_registration.py",
)
EMULATED_TEST_FILTER = "repeat_bit_for_bit and gated"
# compute-sanitizer checks only kernels whose name contains one of these: the CUDA namespace, and
# the Triton kernels, each of which has the name of its file.
SANITIZED_KERNEL_NAMES = (
    "optica",
    *sorted(path.stem for path in REPOSITORY_ROOT.glob("optica/ops/triton/[!_]*.py")),
)
EMULATED_BUDGET_FACTOR = 4  # an emulated run may share a few CPU cores with other tests
MAX_OUTPUT_CHARACTERS = 20_000  # reported from the end of each step's output

_RUN_MODULE = (sys.executable, "-m")


@dataclass(frozen=True)
class ValidationStep:
    """One subprocess. Its timeout is `budget_seconds` plus the time that earlier steps left."""

    name: str
    budget_seconds: float
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


def make_build_step() -> ValidationStep:
    """Install the package over the copy's source, which remains if the build fails."""
    command = [*_RUN_MODULE, "pip", "install", "--target", ".", "--upgrade", "--no-compile"]
    command += ["--no-build-isolation", "--no-deps", "--no-index"]
    command.append("--ignore-requires-python")  # GPU images often have an older Python
    return ValidationStep("build", 100, [*command, "."])


def make_test_step(emulate: bool) -> ValidationStep:
    """Run `GPU_TEST_FILES`. With `emulate`, collect them all but run only a few tests."""
    command = [*_RUN_MODULE, "pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
    if emulate:
        command += ["-k", EMULATED_TEST_FILTER]
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return ValidationStep("tests", 270, [*command, *GPU_TEST_FILES], environment)


def make_sanitizer_steps(emulate: bool) -> list[ValidationStep]:
    """Run each compute-sanitizer tool. With `emulate`, run only their common workload."""
    workload = [*_RUN_MODULE, "benchmarks.sanitizer_workload"]
    if emulate:
        return [ValidationStep("workload", 100, [*workload, "--emulate"])]
    flags = ["--error-exitcode", "1"]
    for name in SANITIZED_KERNEL_NAMES:
        flags += ["--kernel-name", f"kns={name}"]
    # With torch's caching allocator, an overrun would stay within the process's allocations.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return [
        ValidationStep(
            tool, 50, ["compute-sanitizer", "--tool", tool, *flags, *workload], environment
        )
        for tool in ("memcheck", "racecheck")
    ]


def plan_steps(*, emulate: bool) -> list[ValidationStep]:
    """Return the steps, in order of priority."""
    timing_command = [*_RUN_MODULE, "benchmarks.timings", "ops.json", "op"]
    if emulate:
        timing_command.append("--emulate")
    steps = [
        make_build_step(),
        make_test_step(emulate),
        *make_sanitizer_steps(emulate),
        ValidationStep("ops", 110, timing_command),
    ]
    if emulate:
        factor = EMULATED_BUDGET_FACTOR
        return [replace(step, budget_seconds=factor * step.budget_seconds) for step in steps]
    return steps


def _run_process(
    step: ValidationStep, directory: Path, timeout_seconds: float, log_file: TextIO
) -> str:
    """Run the step's command, and return "passed", "failed" or "timed out"."""
    try:
        process = subprocess.Popen(
            step.command,
            cwd=directory,
            env=os.environ | step.environment,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        )
    except OSError as error:
        print(error, file=log_file)
        return "failed"
    try:
        return "passed" if process.wait(timeout_seconds) == 0 else "failed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        # Kill the process group, because a child process may still hold the GPU.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_step(step: ValidationStep, directory: Path, timeout_seconds: float) -> dict[str, Any]:
    """Run `step` in `directory`, and return its entry in the report."""
    start_time = time.monotonic()
    log_path = directory / f"{step.name}.log"
    with log_path.open("w") as log_file:
        status = _run_process(step, directory, timeout_seconds, log_file)
    result = {
        "status": status,
        "seconds": round(time.monotonic() - start_time, 1),
        "command": step.command,
        "output": log_path.read_text(errors="replace")[-MAX_OUTPUT_CHARACTERS:],
    }
    timings_path = directory / f"{step.name}.json"
    if timings_path.exists():
        result["timings"] = json.loads(timings_path.read_text())
    return result


def run_validation(
    steps: Sequence[ValidationStep], directory: Path, report_path: Path, *, emulate: bool
) -> bool:
    """Run `steps` in `directory`, write the JSON report, and return whether all of them passed."""
    results: dict[str, dict[str, Any]] = {}
    report = {
        "kind": "CPU emulation: no timing is from a GPU" if emulate else "GPU validation",
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "steps": results,
    }
    deadline = time.monotonic()
    for step in steps:
        deadline += step.budget_seconds
        result = run_step(step, directory, deadline - time.monotonic())
        results[step.name] = result
        report_path.write_text(json.dumps(report, indent=1) + "\n")
        print(f"{step.name:<10}{result['status']:<10}{result['seconds']:>6} s", flush=True)
    return all(result["status"] == "passed" for result in results.values())


def copy_checkout(directory: Path) -> None:
    """Copy the sources and build files to `directory`, without build outputs."""
    ignore_built_files = shutil.ignore_patterns("*.so", "__pycache__")
    for name in SOURCE_DIRECTORIES:
        shutil.copytree(REPOSITORY_ROOT / name, directory / name, ignore=ignore_built_files)
    for name in BUILD_FILES:
        shutil.copy(REPOSITORY_ROOT / name, directory)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--output",
        "--out",
        type=Path,
        default=Path(f"gpu-validation-{datetime.now():%Y%m%d-%H%M%S}.json"),
        help="path of the JSON report (default: gpu-validation-DATE-TIME.json)",
    )
    parser.add_argument(
        "--emulate",
        action="store_true",
        help="run on the CPU with the CUDA emulator, at a toy size",
    )
    arguments = parser.parse_args()
    if not arguments.emulate and not shutil.which("nvidia-smi"):
        parser.error("nvidia-smi is not on PATH. Without a GPU, pass --emulate")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    steps = plan_steps(emulate=arguments.emulate)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        copy_checkout(directory)
        all_passed = run_validation(steps, directory, arguments.output, emulate=arguments.emulate)
    print(f"Wrote {arguments.output}")
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
