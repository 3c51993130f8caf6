"""The benchmarks at the smoke scale: each case runs, and no incorrect result is timed."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from matplotlib.image import imread

from optica.bench import runner
from optica.bench.case import BenchmarkCase, BenchmarkConfig, Implementation
from optica.errors import ConfigError
from optica.ops.backend import is_plain_backend
from optica.ops.gated_conv import gated_conv
from optica.ops.temporal_conv import temporal_conv
from tests.cuda_emulator import REPOSITORY_ROOT

SMOKE_CONFIG = dataclasses.replace(
    BenchmarkConfig.for_device(torch.device("cpu"), "smoke"), max_runs=1
)
SMOKE_COMMAND = "bench --scale=smoke --device=cpu"
CASE_NAMES = ["op/480p/a/forward", "op/256p/a/backward", "op/256p/ab/forward", "step/480p"]


def run_timed_cases(config, *patterns):
    """Return the timed rows, by case and implementation."""
    names = runner.select_cases(runner.list_case_names(config), patterns)
    *_, (_, report) = runner.run_benchmarks(config, names)
    return {(row["case"], row.get("contender")): row for row in report["timed"]["rows"]}


def read_report(directory):
    return json.loads(Path(directory, "report.json").read_text())


@pytest.fixture(autouse=True)
def _skip_garbage_collection(monkeypatch):
    """Skip the collection after each row, which takes longer than a toy model's case."""
    monkeypatch.setattr(runner, "gc", SimpleNamespace(collect=lambda: 0))


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Make torch.compile run eagerly, and collect the graphs that it traces."""
    graphs = []
    compile_function = torch.compile

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    def compile_with_recording(function, **options):
        return compile_function(function, backend=record_graph, **options)

    monkeypatch.setattr(torch, "compile", compile_with_recording)
    return graphs


@pytest.mark.slow
def test_bench_command_writes_tables_json_and_plot(run_cli, monkeypatch):
    monkeypatch.setattr("optica.bench.timing._TIME_BUDGET_SECONDS", 0.05)
    result = run_cli(SMOKE_COMMAND)
    assert result.exit_code == 0, result.stdout
    assert "a CPU, not a GPU" in result.stdout
    assert "Projected" in result.stdout
    report = read_report("bench-1")
    case_names = [row["case"] for row in report["timed"]["rows"] + report["counted"]["rows"]]
    assert list(dict.fromkeys(case_names)) == runner.list_case_names(SMOKE_CONFIG)
    optica_rows = [row for row in report["timed"]["rows"] if row["contender"] == "optica"]
    assert len(optica_rows) == 17
    for row in optica_rows:
        assert row["error"] < 1e-3, row["case"]
        assert row["speedup"] > 0, row["case"]
    assert imread("bench-1/report.png").std() > 0.05


def test_profile_flag_reports_time_by_kernel_for_optica_only(run_cli, monkeypatch):
    matrix = torch.ones(256, 256)

    def multiply_twice():
        return matrix @ matrix @ matrix

    case = BenchmarkCase(
        {
            "plain": Implementation.from_function(multiply_twice),
            "optica": Implementation.from_function(multiply_twice, is_optica=True),
        }
    )
    monkeypatch.setattr(runner, "get_timed_cases", lambda config: {"fake": lambda: case})
    monkeypatch.setattr("optica.bench.report.write_plot", lambda report, path: None)
    result = run_cli(f"{SMOKE_COMMAND} fake --profile --output=output")
    assert result.exit_code == 0, result.stdout
    assert "Profile of fake, optica" in result.stdout
    baseline_row, optica_row = read_report("output")["timed"]["rows"]
    assert "kernels" not in baseline_row
    launch_counts = {kernel["name"]: kernel["launches"] for kernel in optica_row["kernels"]}
    assert launch_counts["aten::mm"] == 2
    seconds = [kernel["seconds"] for kernel in optica_row["kernels"]]
    assert seconds == sorted(seconds, reverse=True)


@pytest.mark.parametrize("flag", ["--output", "--out"])
def test_bench_command_rejects_nonempty_output_directory(flag, run_cli):
    Path("bench-1").mkdir()
    Path("bench-1/report.json").write_text("{}")
    result = run_cli(f"bench {flag}=bench-1")
    assert result.exit_code == 1
    assert "is not empty" in result.stderr


def test_select_cases_matches_name_components():
    expected = ["step/480p", "op/480p/a/forward", "op/256p/a/backward"]
    assert runner.select_cases(CASE_NAMES, ["step", "op/*/a"]) == expected


def test_select_cases_rejects_partial_component():
    with pytest.raises(ConfigError, match="no benchmark case matches 'ste'"):
        runner.select_cases(CASE_NAMES, ["ste"])


def test_model_cases_run_on_kernels_in_bfloat16_and_fp8(emulate_kernels):
    config = dataclasses.replace(SMOKE_CONFIG, dtype=torch.bfloat16)
    with emulate_kernels():
        rows = run_timed_cases(config, "step", "training", "sana/step")
    errors = {key: row["error"] for key, row in rows.items()}
    assert 0 < errors["step/toy", "optica"] < errors["step/toy", "optica fp8"] < 0.1
    assert 0 < errors["training/toy", "optica"] < 0.05


def test_compiled_op_case_times_each_tile_and_restores_settings(emulate_kernels, compiled_graphs):
    config = dataclasses.replace(SMOKE_CONFIG, dtype=torch.bfloat16, compile=True)
    with emulate_kernels():
        rows = run_timed_cases(config, "op/toy/temporal_conv/backward").values()
    assert [row.get("failure") for row in rows] == [None] * 6
    assert [row["variant"] for row in rows] == [None, None, None, *temporal_conv.variants]
    assert compiled_graphs
    assert torch._functorch.config.donated_buffer


@pytest.mark.slow
def test_compiled_baseline_shares_graphs_between_chunks(compiled_graphs):
    def count_compilations(frame_count):
        compiled_graphs.clear()
        video = dataclasses.replace(SMOKE_CONFIG.scale.videos["toy"], frames=frame_count)
        scale = dataclasses.replace(SMOKE_CONFIG.scale, videos={"toy": video})
        rows = run_timed_cases(dataclasses.replace(SMOKE_CONFIG, scale=scale, compile=True), "clip")
        assert rows["clip/toy", "plain compiled"]["error"] < 1e-5
        assert rows["clip/toy", "optica"]["error"] < 1e-3
        return len(compiled_graphs)

    short_video_compilations = count_compilations(12)
    assert short_video_compilations > 0
    assert count_compilations(24) == short_video_compilations


@pytest.mark.slow
def test_compiled_training_baseline_has_one_graph_per_block(compiled_graphs):
    """A graph break under activation checkpointing would leave the whole block eager."""
    rows = run_timed_cases(dataclasses.replace(SMOKE_CONFIG, compile=True), "training")
    assert rows["training/toy", "plain compiled"]["error"] < 1e-5
    assert len(compiled_graphs) == SMOKE_CONFIG.scale.primary_video.config.num_layers


@pytest.mark.parametrize(
    "faulty_function, expected_failure",
    [
        (lambda: torch.full((4,), 1.01), "from the baseline's"),
        (lambda: torch.full((4,), torch.nan), "from the baseline's"),
        (lambda: torch.ones(1), "has shape (1,)"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
    ids=["incorrect", "nan", "shape", "exception"],
)
def test_faulty_implementation_is_not_timed_and_others_are(
    faulty_function, expected_failure, run_cli, monkeypatch
):
    case = BenchmarkCase(
        {
            "plain": Implementation.from_function(lambda: torch.ones(4)),
            "faulty": Implementation.from_function(faulty_function),
            "correct": Implementation.from_function(lambda: torch.ones(4)),
        }
    )
    monkeypatch.setattr(runner, "get_timed_cases", lambda config: {"fake": lambda: case})
    result = run_cli(f"{SMOKE_COMMAND} fake --output=output")
    assert result.exit_code == 1
    assert "FAILED fake faulty" in result.stdout
    rows = read_report("output")["timed"]["rows"]
    assert ["seconds" in row for row in rows] == [True, False, True]
    assert expected_failure in rows[1]["failure"]


def test_bug_outside_plain_backend_fails_baseline_comparison(monkeypatch):
    reference = gated_conv.reference

    def run_faulty_conv(*args):
        return reference(*args) if is_plain_backend() else 2 * reference(*args)

    monkeypatch.setattr(gated_conv, "reference", run_faulty_conv)
    rows = run_timed_cases(SMOKE_CONFIG, "step")
    assert "failure" not in rows["step/toy", "plain"]
    assert "from the baseline's" in rows["step/toy", "optica"].get("failure", "")


@pytest.mark.slow
def test_pytest_benchmark_suites_run_same_cases(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it disables pytest-benchmark
    json_path = tmp_path / "times.json"
    options = ["--scale=smoke", "--device=cpu", "-k=step", f"--benchmark-json={json_path}"]
    command = [sys.executable, "-m", "pytest", "benchmarks", *options]
    subprocess.run(command, cwd=REPOSITORY_ROOT, check=True)
    timed_pairs = {
        (benchmark["group"], benchmark["extra_info"]["contender"])
        for benchmark in json.loads(json_path.read_text())["benchmarks"]
    }
    assert timed_pairs >= {
        ("step/toy", "plain"),
        ("step/toy", "optica"),
        ("sana/step", "diffusers"),
    }


def test_keyboard_interrupt_keeps_finished_cases(run_cli, monkeypatch):
    def raise_keyboard_interrupt(config):
        raise KeyboardInterrupt

    monkeypatch.setattr("optica.bench.cases.model._build_load_case", raise_keyboard_interrupt)
    result = run_cli(f"{SMOKE_COMMAND} step load --output=output")
    assert result.exit_code == 130
    assert "step/toy" in result.stdout
    assert {path.name for path in Path("output").iterdir()} == {"report.json", "report.png"}
