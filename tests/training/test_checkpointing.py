"""Saving and resuming checkpoints, and what is saved after each kind of failure."""

import errno
import json
import multiprocessing
import os
import resource
import shutil
import signal
import threading
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp

from optica.config.parsing import apply_overrides
from optica.data.synthetic import SyntheticSource
from optica.errors import (
    CheckpointError,
    ConfigError,
    DiskFullError,
    OutOfMemoryError,
    ShutdownRequested,
    TrainingDivergedError,
    WorkerError,
)
from optica.generation.serialization import BUNDLED_MODEL
from optica.model.transformer import OpticaTransformer
from optica.recipes.loading import load_recipe
from optica.training import dataloader
from optica.training.checkpoint.export import PipelineExporter
from optica.training.checkpoint.manager import CheckpointManager
from optica.training.objectives.flow_matching import BatchBuilder, FlowMatchingObjective
from optica.utils import output_directory
from tests.utils.common import FIXTURES_DIRECTORY
from tests.utils.training_runs import (
    QUICK_RECIPE,
    assert_runs_identical,
    build_train_command,
    call_at_step,
    list_checkpoint_steps,
    load_exported_weights,
    load_latest_checkpoint,
    read_metrics,
    run_training,
)
from tests.utils.video_fixtures import (
    make_panning_frames,
    make_prepared_dataset,
    make_tiny_recipe,
    save_video,
)

SIX_STEP_RECIPE = replace(QUICK_RECIPE, steps=6, save_every=2, ema_decay=0.9)
CONSTANT_LR_RECIPE = apply_overrides(SIX_STEP_RECIPE, {"optimizer": {"decay_share": 0}})


def train_until_signal(run_directory, recipe=SIX_STEP_RECIPE, step=3, signal_number=signal.SIGTERM):
    send_signal = call_at_step(step, lambda: os.kill(os.getpid(), signal_number))
    with pytest.raises(ShutdownRequested):
        run_training(run_directory, recipe, send_signal)


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_exported_weights_equal(run_directory, expected):
    torch.testing.assert_close(load_exported_weights(run_directory), expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def completed_run(tmp_path_factory):
    """An uninterrupted run of SIX_STEP_RECIPE, which tests must not modify."""
    run_directory = tmp_path_factory.mktemp("completed")
    run_training(run_directory, SIX_STEP_RECIPE)
    return run_directory


@pytest.fixture
def run_copy(completed_run, tmp_path):
    return shutil.copytree(completed_run, tmp_path / "run")


@pytest.mark.parametrize(
    "signal_number",
    [
        signal.SIGTERM,
        pytest.param(signal.SIGINT, marks=pytest.mark.slow),
        pytest.param(signal.SIGHUP, marks=pytest.mark.slow),
    ],
)
def test_resume_after_signal_is_bitwise_identical(signal_number, completed_run, tmp_path):
    original_handler = signal.getsignal(signal_number)
    train_until_signal(tmp_path, signal_number=signal_number)
    assert list_checkpoint_steps(tmp_path) == [2, 3]
    assert signal.getsignal(signal_number) == original_handler
    ema_weight = load_latest_checkpoint(tmp_path)["average/proj_out.weight"]
    assert ema_weight.any()
    assert torch.equal(load_exported_weights(tmp_path)["proj_out.weight"], ema_weight)
    assert load_recipe(str(tmp_path / "recipe.yaml")) == SIX_STEP_RECIPE
    run_training(tmp_path, SIX_STEP_RECIPE)
    assert_runs_identical(completed_run, tmp_path)


@pytest.mark.slow
def test_signal_stops_between_micro_batches(run_cli, tmp_path, monkeypatch):
    recipe = replace(SIX_STEP_RECIPE, steps=3, micro_batch_size=1)
    original_call = FlowMatchingObjective.__call__
    pass_count = 0

    def signal_in_fourth_pass(*arguments):
        nonlocal pass_count
        pass_count += 1
        if pass_count == 4:
            os.kill(os.getpid(), signal.SIGTERM)
        return original_call(*arguments)

    monkeypatch.setattr(FlowMatchingObjective, "__call__", signal_in_fourth_pass)
    command = " ".join(build_train_command(tmp_path / "run", recipe))
    result = run_cli(command)
    assert result.exit_code == 128 + signal.SIGTERM
    assert pass_count == 4
    assert list_checkpoint_steps(tmp_path / "run") == [1]
    assert "Stopped after step 1" in result.stdout
    assert "Resuming" in run_cli(command).stdout
    run_training(tmp_path / "uninterrupted", recipe)
    assert_runs_identical(tmp_path / "uninterrupted", tmp_path / "run")


def test_completed_run_is_not_modified(completed_run):
    expected = read_all_files(completed_run)
    run_training(completed_run, SIX_STEP_RECIPE)
    assert read_all_files(completed_run) == expected


@pytest.mark.slow
def test_checkpoints_are_pruned_and_resumed_in_numeric_order(tmp_path):
    recipe = replace(CONSTANT_LR_RECIPE, save_every=3, steps=10)
    run_training(tmp_path, recipe)
    assert list_checkpoint_steps(tmp_path) == [9, 10]
    resumed_steps = []
    run_training(
        tmp_path,
        replace(recipe, steps=12, save_every=1, keep_checkpoints=None),
        on_step=lambda metrics: resumed_steps.append(metrics["step"]),
    )
    assert resumed_steps == [11, 12]
    assert list_checkpoint_steps(tmp_path) == [9, 10, 11, 12]


def test_save_minutes_triggers_checkpoint(tmp_path):
    run_training(tmp_path, replace(QUICK_RECIPE, save_minutes=1e-9, keep_checkpoints=3))
    assert list_checkpoint_steps(tmp_path) == [2, 3, 4]


@pytest.mark.slow
def test_training_continues_during_async_save(completed_run, tmp_path, monkeypatch):
    last_step_done = threading.Event()
    original_write_data = dcp.HuggingFaceStorageWriter.write_data

    def write_after_last_step(*arguments):
        assert last_step_done.wait(30)
        return original_write_data(*arguments)

    monkeypatch.setattr(dcp.HuggingFaceStorageWriter, "write_data", write_after_last_step)
    recipe = replace(SIX_STEP_RECIPE, save_every=4)
    run_training(tmp_path, recipe, call_at_step(6, last_step_done.set))
    shutil.rmtree(tmp_path / "checkpoints" / "6")
    assert load_latest_checkpoint(tmp_path)["step/proj_out.bias"] == 4
    run_training(tmp_path, SIX_STEP_RECIPE)
    assert_runs_identical(completed_run, tmp_path)


@pytest.mark.parametrize(
    "overrides, expected_message",
    [
        ({"seed": 1}, "seed from 0 to 1"),
        ({"optimizer": {"learning_rate": 0.02}}, "optimizer.learning_rate from 0.01 to 0.02"),
        ({"model": {"compose": False}}, "model.compose from True to False"),
        ({"steps": 7}, "steps from 6 to 7, over which the learning rate decays"),
        ({"steps": 5}, "steps is 5, but .* is at step 6"),
    ],
)
def test_resume_rejects_changed_recipe(overrides, expected_message, completed_run):
    expected_files = read_all_files(completed_run)
    with pytest.raises(ConfigError, match=expected_message):
        run_training(completed_run, apply_overrides(SIX_STEP_RECIPE, overrides))
    assert read_all_files(completed_run) == expected_files


def test_resume_rejects_edit_of_stored_recipe_file(run_cli, run_copy):
    recipe_path = run_copy / "recipe.yaml"
    recipe_path.write_text(recipe_path.read_text().replace("seed: 0", "seed: 1"))
    assert "seed from 0 to 1" in run_cli("train run/recipe.yaml --output run").stderr


@pytest.mark.slow
def test_run_with_constant_learning_rate_can_be_extended(tmp_path):
    run_training(tmp_path / "uninterrupted", replace(CONSTANT_LR_RECIPE, save_every=6))
    run_training(tmp_path / "extended", replace(CONSTANT_LR_RECIPE, steps=3))
    extended_recipe = replace(CONSTANT_LR_RECIPE, checkpoint_blocks=True, save_every=5)
    run_training(tmp_path / "extended", extended_recipe)
    assert_runs_identical(tmp_path / "uninterrupted", tmp_path / "extended")


def test_accepted_change_is_applied_and_recorded(tmp_path):
    run_training(tmp_path, replace(CONSTANT_LR_RECIPE, steps=2))
    recipe = apply_overrides(
        CONSTANT_LR_RECIPE, {"steps": 3, "optimizer": {"learning_rate": 0.001}}
    )
    metrics = run_training(tmp_path, recipe, accept_changes=True)
    assert [line["learning_rate"] for line in metrics] == [0.01, 0.01, 0.001]
    run_training(tmp_path, recipe)
    accepted = json.loads((tmp_path / "run.json").read_text())["accepted"]
    assert accepted == ["after step 2, optimizer.learning_rate from 0.01 to 0.001"]


def test_accepted_change_cannot_remove_checkpoint_tensors(run_copy):
    with pytest.raises(CheckpointError, match="has tensors that its config does not: average/"):
        run_training(run_copy, replace(SIX_STEP_RECIPE, ema_decay=None), accept_changes=True)


@pytest.mark.slow
def test_resume_accepts_moved_dataset_and_rejects_changed_one(tmp_path):
    for seed, name in enumerate(["a.mp4", "b.mp4"]):
        save_video(tmp_path / "videos" / name, make_panning_frames(seed, 12))
    make_prepared_dataset(tmp_path)
    run_training(tmp_path / "run", make_tiny_recipe(steps=1), data=tmp_path / "data")
    moved_dataset = shutil.copytree(tmp_path / "data", tmp_path / "moved")
    run_training(tmp_path / "run", make_tiny_recipe(steps=2), data=moved_dataset)
    (tmp_path / "videos" / "a.txt").write_text("another caption")
    make_prepared_dataset(tmp_path)
    with pytest.raises(ConfigError, match="change its data from fingerprint"):
        run_training(tmp_path / "run", make_tiny_recipe(steps=3), data=tmp_path / "data")


@pytest.mark.slow
def test_resume_accepts_moved_or_retrained_init_and_rejects_other_init(tmp_path):
    def train_with_init(init_name, steps):
        overrides = {
            "init": str(tmp_path / init_name),
            "steps": steps,
            "video": vars(QUICK_RECIPE.video),
            "windows": [],
        }
        run_training(tmp_path / "run", load_recipe("tiny", overrides))

    shutil.copytree(BUNDLED_MODEL, tmp_path / "original")
    shutil.copytree(BUNDLED_MODEL, tmp_path / "moved")
    train_with_init("original", steps=1)
    train_with_init("moved", steps=2)
    config = OpticaTransformer.from_pretrained(BUNDLED_MODEL).config
    OpticaTransformer(config).save_pretrained(tmp_path / "moved" / "transformer")
    train_with_init("moved", steps=3)
    with pytest.raises(ConfigError, match=r"init from .* to "):
        train_with_init("original", steps=4)


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def truncate_to_half(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    "corrupt_file",
    [
        flip_bit,
        pytest.param(truncate_to_half, marks=pytest.mark.slow),
        pytest.param(os.unlink, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("pattern", ["*.safetensors", "*.json"])
def test_damaged_checkpoint_is_quarantined_and_previous_one_loaded(
    corrupt_file, pattern, completed_run, run_copy, caplog
):
    corrupt_file(next(run_copy.glob(f"checkpoints/6/{pattern}")))
    with (run_copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    run_training(run_copy, SIX_STEP_RECIPE)
    assert_runs_identical(completed_run, run_copy)
    assert "an earlier checkpoint" in caplog.text
    assert any(run_copy.glob("checkpoints/6.damaged-*"))


def test_resume_fails_without_changes_when_every_checkpoint_is_damaged(run_copy):
    for path in run_copy.glob("checkpoints/*/*.safetensors"):
        flip_bit(path)
    expected_files = read_all_files(run_copy)
    with pytest.raises(CheckpointError, match=r"every checkpoint .* is damaged"):
        run_training(run_copy, SIX_STEP_RECIPE)
    assert read_all_files(run_copy) == expected_files


def test_run_without_checkpoints_does_not_overwrite_trained_model(completed_run, run_copy):
    shutil.rmtree(run_copy / "checkpoints")
    with pytest.raises(CheckpointError, match="holds a trained model, and no checkpoint"):
        run_training(run_copy, SIX_STEP_RECIPE)
    assert read_metrics(run_copy) == read_metrics(completed_run)


@pytest.mark.parametrize("name", ["run.json", "checkpoints/6/checkpoint.json"])
def test_newer_format_version_is_rejected(name, run_copy):
    path = run_copy / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    with pytest.raises(ValueError, match="upgrade Optica"):
        run_training(run_copy, SIX_STEP_RECIPE)
    assert list_checkpoint_steps(run_copy) == [4, 6]


@pytest.mark.slow
def test_full_disk_keeps_last_checkpoint_usable(completed_run, tmp_path):
    train_until_signal(tmp_path)
    expected_weights = load_exported_weights(tmp_path)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, hard_limit))
    try:
        with pytest.raises(DiskFullError, match=r"cannot save step .*too large"):
            run_training(tmp_path, SIX_STEP_RECIPE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert_exported_weights_equal(tmp_path, expected_weights)
    assert not list(tmp_path.rglob("*.partial"))
    assert list_checkpoint_steps(tmp_path) == [2, 3]
    run_training(tmp_path, SIX_STEP_RECIPE)
    assert_runs_identical(completed_run, tmp_path)


@pytest.mark.slow
def test_failed_export_is_repeated_from_checkpoint(completed_run, tmp_path, monkeypatch):
    def fail_export(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    train_until_signal(tmp_path, step=5)
    with monkeypatch.context() as patch, pytest.raises(DiskFullError, match="No space left"):
        patch.setattr(PipelineExporter, "export_pipeline", fail_export)
        run_training(tmp_path, SIX_STEP_RECIPE)
    run_training(tmp_path, SIX_STEP_RECIPE)
    assert_runs_identical(completed_run, tmp_path)


def test_missing_model_is_exported_again(completed_run, run_copy):
    shutil.rmtree(run_copy / "model")
    run_training(run_copy, SIX_STEP_RECIPE)
    assert_runs_identical(completed_run, run_copy)
    assert (run_copy / "model" / "model_index.json").exists()


def test_transient_save_failure_loses_no_step(tmp_path, monkeypatch):
    pending_errors = [OSError(errno.EIO, "Input/output error")]
    original_commit = CheckpointManager._commit_checkpoint

    def fail_first_commit(*arguments):
        if pending_errors:
            raise pending_errors.pop()
        original_commit(*arguments)

    monkeypatch.setattr(CheckpointManager, "_commit_checkpoint", fail_first_commit)
    with pytest.raises(OSError, match=r"cannot save step 2 .*Input/output error") as raised:
        run_training(tmp_path, SIX_STEP_RECIPE)
    assert not isinstance(raised.value, DiskFullError)
    assert list_checkpoint_steps(tmp_path) == [len(read_metrics(tmp_path))]


def test_insufficient_disk_space_fails_before_first_step(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(DiskFullError, match=r"takes .* GB, but the disk .* has 0.0001 GB free"):
        run_training(tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_out_of_memory_finishes_pending_save_and_starts_no_other(tmp_path, monkeypatch):
    def fail_allocation(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has 1 GiB")

    fail_next_step = call_at_step(
        3, lambda: monkeypatch.setattr(FlowMatchingObjective, "__call__", fail_allocation)
    )
    with pytest.raises(OutOfMemoryError, match="allocate 2 GiB: lower --memory-gb"):
        run_training(tmp_path, SIX_STEP_RECIPE, fail_next_step)
    assert list_checkpoint_steps(tmp_path) == [2]


def test_out_of_memory_in_model_construction_is_translated(run_cli, monkeypatch):
    def fail_allocation(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("optica.training.trainer.build_model", fail_allocation)
    result = run_cli("train tiny --output run")
    assert result.exit_code == 1
    assert "CUDA out of memory: lower --memory-gb" in result.stderr


@pytest.mark.slow
def test_worker_timeout_saves_completed_steps(tmp_path, monkeypatch):
    original_read_sample = SyntheticSource.read_sample
    timeout_seconds = 3

    def stall_in_second_step(self, spec):
        if spec.sample_index == QUICK_RECIPE.batch_size:
            time.sleep(2 * timeout_seconds)
        return original_read_sample(self, spec)

    monkeypatch.setattr(SyntheticSource, "read_sample", stall_in_second_step)
    monkeypatch.setattr(dataloader, "_WORKER_TIMEOUT_SECONDS", timeout_seconds)
    with pytest.raises(WorkerError, match="cannot read the data: DataLoader timed out"):
        run_training(tmp_path, workers=1)
    assert list_checkpoint_steps(tmp_path) == [1]


def test_worker_killed_outside_data_loader_raises_worker_error(tmp_path):
    existing_children = set(multiprocessing.active_children())

    def kill_worker():
        [worker] = set(multiprocessing.active_children()) - existing_children
        worker.kill()
        time.sleep(30)  # DataLoader's SIGCHLD handler interrupts this

    with pytest.raises(WorkerError, match=r"DataLoader worker .* is killed"):
        run_training(tmp_path, on_step=call_at_step(1, kill_worker), workers=1)
    assert list_checkpoint_steps(tmp_path) == []


def test_second_run_cannot_write_to_locked_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(output_directory, "LOCK_TIMEOUT_SECONDS", 0)
    errors = []

    def start_second_run():
        with pytest.raises(ValueError, match="another command is writing") as raised:
            run_training(tmp_path)
        errors.append(raised.value)

    run_training(tmp_path, on_step=call_at_step(2, start_second_run))
    assert len(errors) == 1


def test_run_rejects_directory_with_other_files(run_copy, tmp_path):
    with pytest.raises(ValueError, match="is not empty"):
        run_training(tmp_path)
    assert not (tmp_path / ".lock").exists()


def test_repeated_nonfinite_steps_stop_run_and_are_not_saved(tmp_path, monkeypatch):
    original_build_row = BatchBuilder._build_row

    def inject_nan_in_even_steps(self, spec, sample):
        if spec.sample_index % 6 == 4:
            sample = sample._replace(latents=sample.latents * torch.nan)
        return original_build_row(self, spec, sample)

    monkeypatch.setattr(BatchBuilder, "_build_row", inject_nan_in_even_steps)
    recipe = replace(SIX_STEP_RECIPE, steps=20, max_skipped=3)
    train_until_signal(tmp_path, recipe)
    with pytest.raises(TrainingDivergedError, match="3 of the last 6 steps"):
        run_training(tmp_path, recipe)
    skipped_clips = [line.get("skipped") for line in read_metrics(tmp_path)]
    assert skipped_clips == [None, ["scene 4"], None, ["scene 10"], None, ["scene 16"]]
    tensors = load_latest_checkpoint(tmp_path) | load_exported_weights(tmp_path)
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    assert list_checkpoint_steps(tmp_path) == [3, 5]
    assert tensors["step/proj_out.bias"] == 3


@pytest.mark.slow
def test_repeated_divergence_keeps_last_valid_checkpoint(tmp_path):
    stable_recipe = replace(
        CONSTANT_LR_RECIPE, steps=2, save_every=4, keep_checkpoints=1, max_skipped=5
    )
    run_training(tmp_path, stable_recipe)
    expected_weights = load_exported_weights(tmp_path)
    diverging_recipe = apply_overrides(
        stable_recipe, {"steps": 50, "optimizer": {"learning_rate": 1e30}}
    )
    for _ in range(2):
        with pytest.raises(TrainingDivergedError, match="not finite"):
            run_training(tmp_path, diverging_recipe, accept_changes=True)
        assert list_checkpoint_steps(tmp_path) == [2]
        assert_exported_weights_equal(tmp_path, expected_weights)
    metrics = run_training(tmp_path, replace(stable_recipe, steps=5), accept_changes=True)
    assert len(metrics) == 5
    assert not any("skipped" in line for line in metrics)


def test_run_of_format_version_1_resumes(tmp_path):
    run_directory = shutil.copytree(FIXTURES_DIRECTORY / "run-1", tmp_path / "run")
    recipe = load_recipe(str(run_directory / "recipe.yaml"), {"steps": 5})
    metrics = run_training(run_directory, recipe, data=FIXTURES_DIRECTORY / "dataset-1")
    # The losses of five uninterrupted steps, in the release that stored the run.
    expected = [0.536377, 0.526197, 0.516004, 0.508421, 0.518646]
    assert [line["loss"] for line in metrics] == pytest.approx(expected, rel=1e-4)
    assert list_checkpoint_steps(run_directory) == [2, 5]
