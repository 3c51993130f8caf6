"""Loss metrics, validation, sample videos, throughput and the loggers."""

import json
import shutil
import time
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from optica import OpticaPipeline
from optica.cli import console
from optica.data import read_video, write_video
from optica.distributed.context import SINGLE_PROCESS, DistributedContext
from optica.flow.loss import LossOutput
from optica.training import throughput
from optica.training.dataloader import MicroBatch
from optica.training.metrics import LossAccumulator
from tests.utils.training_runs import (
    QUICK_RECIPE,
    assert_runs_identical,
    load_exported_weights,
    read_metrics,
    run_on_ranks,
    run_training,
)
from tests.utils.video_fixtures import (
    make_panning_frames,
    make_prepared_dataset,
    make_tiny_recipe,
    save_video,
)

VALIDATION_OVERRIDES = {
    "steps": 9,
    "validate_every": 4,
    "validation_size": 3,
    "optimizer": {"warmup_steps": 1, "learning_rate": 0.01, "muon_learning_rate": 0.01},
}


def test_losses_are_binned_by_sigma_of_their_frame():
    accumulator = LossAccumulator(SINGLE_PROCESS)

    def add_losses(free, final, sigma, loss_weight):
        values = {"loss_free": torch.tensor(free), "loss_final": torch.tensor(final)}
        micro_batch = MicroBatch(samples=[], loss_weight=loss_weight, is_last=False)
        accumulator.add_micro_batch(LossOutput(values, torch.tensor(sigma)), micro_batch)

    add_losses(
        free=[[1.0, 2], [3, 4]],
        final=[[10.0], [20]],
        sigma=[[0.05, 0.95], [0.55, 1]],
        loss_weight=2 / 3,
    )
    add_losses(free=[[7.0, 9]], final=[[60.0]], sigma=[[0.95, 0.55]], loss_weight=1 / 3)
    means = accumulator.compute_means()
    assert means["loss_free"] == pytest.approx(26 / 6)
    assert means["loss_final"] == pytest.approx(30)
    assert means["loss"] == pytest.approx(30 + 26 / 6)
    empty_bins = [None] * 3
    expected_free = [1, None, *empty_bins, 6, *empty_bins, 13 / 3]
    expected_final = [None, None, *empty_bins, 60, *empty_bins, 15]
    assert means["loss_free_by_sigma"] == pytest.approx(expected_free)
    assert means["loss_final_by_sigma"] == pytest.approx(expected_final)


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """The `data` and `validation` options: two datasets of one different video each."""
    paths = {}
    for seed, option in enumerate(["data", "validation"]):
        root = tmp_path_factory.mktemp(option)
        save_video(root / "videos" / "a.mp4", make_panning_frames(seed, 12))
        paths[option] = make_prepared_dataset(root).directory
    return paths


@pytest.fixture(scope="module")
def validated_run(datasets, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("validated")
    run_training(run_directory, make_tiny_recipe(**VALIDATION_OVERRIDES), **datasets)
    return run_directory


def read_validation_losses(run_directory):
    lines = read_metrics(run_directory)
    return {line["step"]: line["validation_loss"] for line in lines if "validation_loss" in line}


@pytest.mark.slow
def test_validation_loss_is_lower_on_training_data(datasets, validated_run, tmp_path):
    recipe = make_tiny_recipe(**VALIDATION_OVERRIDES)
    run_training(tmp_path, recipe, data=datasets["data"], validation=datasets["data"])
    losses = read_validation_losses(tmp_path)
    assert list(losses) == [4, 8, 9]
    assert losses[9] < losses[4]
    assert losses[9] < read_validation_losses(validated_run)[9]


@pytest.mark.distributed
def test_validation_on_two_ranks_matches_single_process(datasets, validated_run, tmp_path):
    flags = ["--data", datasets["data"], "--validation", datasets["validation"]]
    run_on_ranks(2, tmp_path / "run", make_tiny_recipe(**VALIDATION_OVERRIDES), *flags)
    expected = read_validation_losses(validated_run)
    assert read_validation_losses(tmp_path / "run") == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_validation_does_not_change_weights(datasets, validated_run, tmp_path):
    run_training(tmp_path, make_tiny_recipe(**VALIDATION_OVERRIDES), data=datasets["data"])
    assert read_validation_losses(tmp_path) == {}
    expected = load_exported_weights(tmp_path)
    torch.testing.assert_close(load_exported_weights(validated_run), expected, rtol=0, atol=0)


def test_validation_uses_fixed_samples_and_noise(datasets, tmp_path):
    recipe = make_tiny_recipe(
        steps=3,
        validate_every=1,
        validation_size=3,
        optimizer={"learning_rate": 1e-30, "muon_learning_rate": None},
    )
    run_training(tmp_path, recipe, **datasets)
    losses = read_validation_losses(tmp_path)
    assert list(losses) == [1, 2, 3]
    assert len(set(losses.values())) == 1


def test_sample_videos_match_exported_pipeline_and_leave_training_unchanged(tmp_path):
    prompts = ("a red ball", "a ../blue square")
    recipe = replace(QUICK_RECIPE, ema_decay=0.5)
    run_training(tmp_path / "run", replace(recipe, sample_every=2, sample_prompts=prompts))
    sample_directory = tmp_path / "run" / "samples"
    names = sorted(path.stem for path in sample_directory.glob("*.mp4"))
    assert names == ["000002-0", "000002-1", "000004-0", "000004-1"]
    assert (sample_directory / "000004-1.txt").read_text().strip() == prompts[1]

    pipeline = OpticaPipeline.from_pretrained(tmp_path / "run" / "model", device="cpu")
    write_video(tmp_path / "expected.mp4", pipeline.stream(prompts[1], seed=1))
    last_video = read_video(sample_directory / "000004-1.mp4")
    assert torch.equal(last_video, read_video(tmp_path / "expected.mp4"))
    assert not torch.equal(last_video, read_video(sample_directory / "000002-1.mp4"))

    run_training(tmp_path / "without-samples", recipe)
    assert_runs_identical(tmp_path / "without-samples", tmp_path / "run")


def test_mfu_divides_counted_flops_by_peak_of_all_gpus(monkeypatch):
    clock_readings = iter([10, 14])
    gpu_monitor = SimpleNamespace(
        name="NVIDIA H20", sample_medians=lambda: nullcontext({"watts": 380})
    )
    monkeypatch.setattr(throughput, "GpuMonitor", lambda _: gpu_monitor)
    monkeypatch.setattr(throughput, "time", SimpleNamespace(monotonic=lambda: next(clock_readings)))
    monitor = throughput.ThroughputMonitor(torch.device("cpu"), DistributedContext(0, world_size=8))
    with monitor.measure_step(sample_count=16, count_sample_flops=lambda: 148e12) as metrics:
        pass
    assert metrics.pop("memory_gb") > 0.1
    assert metrics == {"samples_per_second": 4, "mfu": 0.5, "watts": 380}


@pytest.mark.slow
def test_mfu_counts_flops_for_each_window_length(tmp_path, monkeypatch):
    monkeypatch.setattr(throughput, "get_peak_flops", lambda _: 1e9)
    run_training(tmp_path, replace(QUICK_RECIPE, windows=(2, 4), steps=2))
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    short_window_cost, long_window_cost = (
        line["mfu"] / line["samples_per_second"] for line in lines
    )
    assert 0 < 1.5 * short_window_cost < long_window_cost


@pytest.mark.slow
def test_tensorboard_logs_each_step_once_after_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    recipe = replace(QUICK_RECIPE, save_every=2)
    run_training(tmp_path, recipe, tensorboard=True)
    shutil.rmtree(tmp_path / "checkpoints" / "4")
    time.sleep(1)  # event files are ordered by a timestamp in seconds
    metrics = run_training(tmp_path, recipe, tensorboard=True)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    logged = [(event.step, event.value) for event in events.Scalars("loss_final")]
    assert logged == [(line["step"], pytest.approx(line["loss_final"])) for line in metrics]
    assert "loss_free_by_sigma/0.9" in events.Tags()["scalars"]


@pytest.mark.slow
def test_wandb_logs_metrics_under_run_id(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_SILENT", "true")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb"))
    import wandb

    try:
        metrics = run_training(tmp_path / "run", wandb="entity/videos")
    finally:
        wandb.teardown()
    run_id = json.loads((tmp_path / "run" / "run.json").read_text())["id"]
    [log_path] = tmp_path.glob(f"run/wandb/offline-*/run-{run_id}.wandb")
    assert all(str(line["loss"]).encode() in log_path.read_bytes() for line in metrics)


@pytest.mark.parametrize("flag, extra", [("--wandb p", "wandb"), ("--fp8", "fp8")])
def test_missing_extra_error_has_install_command(flag, extra, run_cli, monkeypatch):
    monkeypatch.setattr("optica.errors.find_spec", lambda _: None)
    assert f'pip install ".[{extra}]"' in run_cli(f"train tiny --output run {flag}").stderr


def test_progress_bar_prints_lines_when_not_on_terminal(monkeypatch, capsys):
    monkeypatch.setattr(console, "_LINE_SECONDS", 0)
    with console.show_progress_bar("Training", 9, completed=4) as advance:
        advance("loss 1")
        assert "5/9" in capsys.readouterr().err
