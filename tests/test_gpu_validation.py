"""benchmarks/gpu_validation.py: its time limits, its failure handling and an emulated run."""

import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from benchmarks import gpu_validation
from benchmarks.gpu_validation import (
    GPU_TEST_FILES,
    REPOSITORY_ROOT,
    ValidationStep,
    plan_steps,
    run_validation,
)
from optica.ops.registry import list_op_passes
from tests import cuda_emulator
from tests.utils.common import require_tool

# Applies to every step except the build, in which setuptools loads other packages' plugins.
HIDE_HEAVY_PACKAGES = """
import sys
if sys.orig_argv[1] == "-m" and sys.orig_argv[2] != "pip":
    names = "av diffusers huggingface_hub matplotlib pynvml rich safetensors transformers yaml"
    sys.modules.update(dict.fromkeys(names.split()))
"""
# The emulated run imports the extension but launches none of its kernels, and test_sass.py covers
# the optimized code. So it builds only unoptimized PTX, in under half the time.
UNOPTIMIZED_TOOLCHAIN = """
set(CMAKE_CXX_FLAGS_RELEASE -O0 CACHE STRING "")
set(CMAKE_CUDA_FLAGS_RELEASE "-O0 -Xcicc=-O0" CACHE STRING "")
"""


@pytest.mark.parametrize("build_seconds", [0, float("inf")], ids=["instant build", "hung build"])
def test_validation_ends_within_ten_minutes_when_steps_hang(build_seconds, tmp_path, monkeypatch):
    """On a simulated clock, each step after the build runs until its timeout."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)

    def run_hung_step(step, directory, timeout_seconds):
        assert timeout_seconds >= step.budget_seconds
        if step.name == "build":
            clock.now += min(timeout_seconds, build_seconds)
        else:
            clock.now += timeout_seconds
        return {"status": "timed out", "seconds": timeout_seconds}

    monkeypatch.setattr(gpu_validation, "time", clock)
    monkeypatch.setattr(gpu_validation, "run_step", run_hung_step)
    steps = plan_steps(emulate=False)
    run_validation(steps, tmp_path, tmp_path / "report.json", emulate=False)
    assert clock.now == sum(step.budget_seconds for step in steps)  # later steps get unused time
    assert clock.now < 590


def test_gpu_test_files_exist():
    assert [path for path in GPU_TEST_FILES if not (REPOSITORY_ROOT / path).is_file()] == []


def test_validation_continues_after_failed_steps(tmp_path):
    steps = [
        ValidationStep("hangs", 0.2, ["sh", "-c", "(sleep 1; touch survived) & wait"]),
        ValidationStep("fails", 60, ["sh", "-c", "echo the cause; exit 3"]),
        ValidationStep("missing", 60, ["no-such-program"]),
        ValidationStep("passes", 60, ["sh", "-c", "echo '{\"name\": 1}' > passes.json"]),
    ]
    report_path = tmp_path / "report.json"
    assert not run_validation(steps, tmp_path, report_path, emulate=False)
    results = json.loads(report_path.read_text())["steps"]
    statuses = [result["status"] for result in results.values()]
    assert statuses == ["timed out", "failed", "failed", "passed"]
    assert "the cause" in results["fails"]["output"]
    assert "no-such-program" in results["missing"]["output"]
    assert results["passes"]["timings"] == {"name": 1}
    time.sleep(1.2)
    assert not (tmp_path / "survived").exists()


@pytest.mark.build
@pytest.mark.emulator
def test_emulated_validation_builds_offline_without_heavy_packages(tmp_path, monkeypatch):
    require_tool("nvcc")
    require_tool("g++")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # a user's shell does not set it
    (tmp_path / "sitecustomize.py").write_text(HIDE_HEAVY_PACKAGES)
    (tmp_path / "toolchain.cmake").write_text(UNOPTIMIZED_TOOLCHAIN)
    variables = {
        "PYTHONPATH": str(tmp_path),
        "CUDAARCHS": "90-virtual",
        "CMAKE_TOOLCHAIN_FILE": str(tmp_path / "toolchain.cmake"),
        "OPTICA_EMULATOR_CACHE": str(cuda_emulator.BUILD_DIRECTORY),
    }
    script_path = REPOSITORY_ROOT / "benchmarks" / "gpu_validation.py"
    report_path = tmp_path / "report.json"
    command = [sys.executable, script_path, "--emulate", "--output", report_path]
    result = subprocess.run(command, env=os.environ | variables)

    report = json.loads(report_path.read_text())
    assert result.returncode == 0, json.dumps(report, indent=1)
    assert "emulation" in report["kind"]
    timings = report["steps"]["ops"]["timings"]
    assert timings["device"]["kernels"].startswith("built with CUDA")
    optica_rows = [row for row in timings["timed"]["rows"] if row["contender"] == "optica"]
    assert len(optica_rows) == len(list_op_passes()) + 1
    assert all(row["seconds"] > 0 for row in optica_rows)
