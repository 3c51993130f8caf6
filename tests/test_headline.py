"""benchmarks/headline: the GPU lock, failure handling, the jobs at a toy size, and the tables."""

import gc
import io
import json
import shutil
import sys
import time
from types import SimpleNamespace

import pytest

from benchmarks.gpu_validation import REPOSITORY_ROOT
from benchmarks.headline import measurements, tables
from benchmarks.headline.kernel_hashes import hash_kernel_sources, list_changed_kernels
from benchmarks.headline.plan import create_plan
from benchmarks.headline.scheduler import ROWS_VARIABLE, Job, Plan, Scheduler
from benchmarks.headline.worker import run_job
from optica.bench import runner

DEVICE_ROW = {
    "name": "Fake GPU",
    "optica": "1",
    "torch": "2",
    "triton": "3",
    "diffusers": "4",
    "kernels": "built",
}


def format_row_command(name, row):
    return f"echo '{json.dumps({name: row})}' >> ${ROWS_VARIABLE}"


def run_shell_jobs(directory, measuring_scripts, compilation="true", timeout_seconds=60):
    """Run a job for each script, and return the scheduler's result and the report on disk."""

    def make_job(name, script):
        return Job(name, 0.3 if name == "hangs" else 60, ["sh", "-c", script], directory)

    plan = Plan(
        prerequisites=[],
        compilations=[make_job("compile", compilation)],
        measurements=[make_job(name, script) for name, script in measuring_scripts.items()],
    )
    report_path = directory / "report.json"
    scheduler = Scheduler(
        {}, report_path, directory, timeout_seconds=timeout_seconds, max_process_count=2
    )
    return scheduler.run_plan(plan), json.loads(report_path.read_text())


def test_jobs_prepare_in_parallel_and_hold_gpu_lock_in_order(tmp_path):
    scripts = {
        name: f"touch {name}; read _; echo {name} >> log; sleep 0.05; echo {name} >> log"
        for name in "abc"
    }
    compilation = "until [ -e a -a -e b ]; do sleep 0.01; done; sleep 0.1; echo compiled >> log"
    all_passed, _ = run_shell_jobs(tmp_path, scripts, compilation, timeout_seconds=10)
    assert all_passed
    assert (tmp_path / "log").read_text().split() == ["compiled", *"aabbcc"]


def test_failed_and_hung_jobs_keep_their_rows_and_others_run(tmp_path):
    scripts = {
        "fails": f"{format_row_command('a', {'seconds': 1})}; echo the cause; exit 3",
        "hangs": f"{format_row_command('b', {})}; read _; (sleep 0.6; touch survived) & wait",
        "passes": f"read _; {format_row_command('c', {})}",
    }
    all_passed, report = run_shell_jobs(tmp_path, scripts)
    assert not all_passed
    statuses = [report["jobs"][name]["status"] for name in scripts]
    assert statuses == ["failed", "timed out", "passed"]
    assert "the cause" in report["jobs"]["fails"]["output"]
    assert report["rows"] == {"a": {"seconds": 1}, "b": {}, "c": {}}
    time.sleep(0.5)
    assert not (tmp_path / "survived").exists()


def test_report_has_row_before_its_job_ends(tmp_path):
    wait_for_report = "until grep -q first_row report.json; do sleep 0.01; done"
    script = f"read _; {format_row_command('first_row', {})}; {wait_for_report}"
    all_passed, _ = run_shell_jobs(tmp_path, {"a": script}, timeout_seconds=10)
    assert all_passed


def test_run_timeout_ends_current_job_and_skips_rest(tmp_path):
    scripts = {"a": "read _; sleep 30", "b": "read _ && touch granted"}
    _, report = run_shell_jobs(tmp_path, scripts, timeout_seconds=0.5)
    assert [report["jobs"][name]["status"] for name in scripts] == ["timed out", "not run"]
    assert not (tmp_path / "granted").exists()


def test_failed_row_fails_run(tmp_path):
    all_passed, _ = run_shell_jobs(tmp_path, {"a": format_row_command("a", {"failure": "cause"})})
    assert not all_passed


@pytest.mark.slow
def test_rehearsed_jobs_fill_tables(tmp_path, monkeypatch):
    """Run one job of each kind in this process, without torch.compile and meta tensor counts."""
    rows_path = tmp_path / "rows.jsonl"
    monkeypatch.setenv(ROWS_VARIABLE, str(rows_path))
    monkeypatch.setattr(runner, "gc", SimpleNamespace(collect=lambda: 0))
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr("torch.compile", lambda function, **options: function)
    monkeypatch.setattr("optica.bench.timing._TIME_BUDGET_SECONDS", 0)
    monkeypatch.setattr(measurements, "_WARMUP_RUNS", 1)
    for module in ("diffusers", "fast", "model"):
        monkeypatch.setattr(f"optica.bench.cases.{module}.list_compute_work", None)
    monkeypatch.setattr("optica.bench.cases.model.plan_activation_checkpointing", None)
    job_prefixes = ["sana", "optica", "generation/optica/fast", "training/default", "memory"]
    plan = create_plan(tmp_path, rehearse=True, job_prefixes=[*job_prefixes, "profile/training"])
    for job in (*plan.prerequisites, *plan.measurements):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n"))
        run_job(job.command[3:])
        assert (job in plan.measurements) == (sys.stdin.read() == ""), "the lock was not acquired"

    lines = rows_path.read_text().splitlines()
    rows = {name: row for line in lines for name, row in json.loads(line).items()}
    assert [row["failure"] for row in rows.values() if "failure" in row] == []
    assert rows["sana/step/optica"]["error"] < 1e-3
    assert [step["step"] for step in rows["training/default"]["steps"]] == [1, 2, 3]
    assert "memory/longsana/fast" in rows
    text = tables.format_tables({"rehearsal": True, "date": "", "rows": rows, "jobs": {}})
    assert "not a GPU" in text
    assert "`aten::" in text
    measured_lines = [line for line in text.splitlines() if "not measured" not in line]
    for label in ("a guided step in bf16", "over compiled", "50 steps", "first frame", "2 clips"):
        assert any(label in line for line in measured_lines), label
    assert sum("a guided step in bf16" in line for line in measured_lines) == 2


@pytest.fixture
def kernel_sources(tmp_path):
    for directory in ("csrc", "optica/ops/triton"):
        shutil.copytree(REPOSITORY_ROOT / directory, tmp_path / directory)
    return tmp_path


def append_comment(path):
    path.write_text(f"{path.read_text()}\n#\n")


def write_report(directory, rows, rehearsal=False):
    report = {
        "date": "2000-01-01T00:00:00",
        "rehearsal": rehearsal,
        "kernel_hashes": hash_kernel_sources(directory),
        "rows": {"device": DEVICE_ROW, **rows},
        "jobs": {"memory": {"status": "timed out"}},
    }
    path = directory / "report.json"
    path.write_text(json.dumps(report))
    return path


def test_edited_header_changes_only_kernels_that_include_it(kernel_sources):
    (kernel_sources / "csrc/inner.cuh").write_text("")
    (kernel_sources / "csrc/outer.cuh").write_text('#include "inner.cuh"\n')
    (kernel_sources / "csrc/new.cu").write_text('#include "outer.cuh"\n')
    measured = hash_kernel_sources(kernel_sources)
    append_comment(kernel_sources / "csrc/inner.cuh")
    assert list_changed_kernels(measured, hash_kernel_sources(kernel_sources)) == ["new.cu"]


def test_section_has_measured_values_and_names_changed_kernels(kernel_sources):
    rows = {
        "sana/step/diffusers": {"seconds": 1.2},
        "sana/step/optica": {"seconds": 0.4},
        "sana/step/diffusers compiled": {"failure": "cause"},
    }
    report_path = write_report(kernel_sources, rows)
    section = tables.format_section(report_path, kernel_sources)
    assert "Fake GPU on 2000-01-01" in section
    assert "a guided step in bf16 | 400 ms | 360 ms |" in section
    assert "over diffusers | 3.00x |" in section
    assert "over compiled diffusers | failed |" in section
    assert "MFU | not measured |" in section
    assert "`memory` (timed out)" in section
    assert "No kernel has changed" in section

    append_comment(kernel_sources / "optica/ops/triton/norm_silu.py")
    (kernel_sources / "csrc/gated_conv.cu").unlink()
    section = tables.format_section(report_path, kernel_sources)
    assert section.endswith("`gated_conv.cu`, `norm_silu.py`.")


def test_section_without_report_says_not_measured(tmp_path):
    assert "not measured on a GPU" in tables.format_section(tmp_path / "missing.json")


def test_section_rejects_rehearsal(kernel_sources):
    with pytest.raises(ValueError, match="--rehearse"):
        tables.format_section(write_report(kernel_sources, {}, rehearsal=True), kernel_sources)


def test_performance_page_is_current():
    page = tables.PAGE_PATH.read_text()
    expected = tables.replace_section(page, tables.format_section(tables.COMMITTED_REPORT_PATH))
    assert page == expected, "run `python -m benchmarks.headline.tables`"
