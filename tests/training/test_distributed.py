"""Training on several processes over gloo, against a single process.

The docs' figure for random kills comes from `OPTICA_KILLS=20 pytest -s -k killed_at_random`.
"""

import errno
import os
import random
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch

from optica.config.parsing import apply_overrides, flatten_dict
from optica.data.synthetic import SyntheticSource
from optica.distributed.context import DistributedContext
from optica.errors import DataError
from optica.generation.serialization import BUNDLED_MODEL
from optica.model.embeddings import TimeEmbedding
from optica.recipes.loading import load_recipe
from optica.training.loggers import flatten_metrics
from optica.training.objectives import flow_matching
from optica.training.objectives.flow_matching import BatchBuilder
from optica.training.options import TrainerOptions
from optica.training.training_data import load_training_data
from tests.utils.common import compute_relative_error
from tests.utils.training_runs import (
    QUICK_RECIPE,
    assert_runs_identical,
    build_train_command,
    list_checkpoint_steps,
    load_exported_weights,
    load_latest_checkpoint,
    read_losses,
    read_metrics,
    run_on_ranks,
    run_training,
    start_ranks,
    wait_until,
)

pytestmark = pytest.mark.distributed

CPU = torch.device("cpu")
TOLERANCE = 1e-4
# With the default eps, Adam's update from a nearly zero gradient would amplify rounding errors.
LARGE_EPS_RECIPE = apply_overrides(
    QUICK_RECIPE, {"optimizer": {"eps": 1e-4}, "batch_size": 4, "micro_batch_size": 1}
)
SIX_STEP_RECIPE = replace(LARGE_EPS_RECIPE, steps=6)


def assert_runs_close(expected_directory, actual_directory):
    """Compare the metrics, and the tensors of each kind (weights, each moment, the EMA)."""
    lines = zip(read_metrics(expected_directory), read_metrics(actual_directory), strict=True)
    for expected_line, actual_line in lines:
        expected_scalars = pytest.approx(flatten_metrics(expected_line), rel=TOLERANCE)
        assert flatten_metrics(actual_line) == expected_scalars
    for load_tensors in (load_exported_weights, load_latest_checkpoint):
        expected = load_tensors(expected_directory)
        actual = load_tensors(actual_directory)
        assert actual.keys() == expected.keys()
        for prefix in {name.rpartition("/")[0] for name in expected}:
            names = [name for name in expected if name.startswith(prefix)]
            expected_values = torch.cat([expected[name].flatten() for name in names])
            actual_values = torch.cat([actual[name].flatten() for name in names])
            assert compute_relative_error(actual_values, expected_values) < TOLERANCE, prefix


@pytest.mark.parametrize(
    "world_size, overrides",
    [
        (2, {"optimizer": {"muon_learning_rate": None}}),
        (2, {"batch_size": 3, "ema_decay": 0.9, "checkpoint_blocks": True, "sample_every": 2}),
        (2, {"batch_size": 1, "model": {"free_branch": False}}),
        (3, {"micro_batch_size": None, "batch_size": 5, "windows": [2, 4]}),
        (4, {"shard_ranks": 2, "batch_size": 8}),
    ],
    ids=lambda value: ", ".join(flatten_dict(value)) if isinstance(value, dict) else value,
)
def test_fsdp_matches_single_process(world_size, overrides, tmp_path):
    recipe = apply_overrides(LARGE_EPS_RECIPE, overrides)
    run_training(tmp_path / "single", recipe)
    output = run_on_ranks(world_size, tmp_path / "sharded", recipe)
    assert "Warning" not in output
    assert_runs_close(tmp_path / "single", tmp_path / "sharded")
    expected_video_count = 4 if "sample_every" in overrides else 0
    assert len(list(tmp_path.glob("sharded/samples/*.mp4"))) == expected_video_count


def list_prompt_dropouts(recipe, distributed):
    """Return for each step whether the rank's first micro-batch has only the empty prompt."""
    data = load_training_data(recipe, TrainerOptions(), CPU, distributed)
    empty_prompt = data.encoders.text_encoder.encode("", negative=True)
    assert len(empty_prompt) == 1
    builder = BatchBuilder(data.recipe, empty_prompt, CPU)
    dropouts = []
    for step_index in range(recipe.steps):
        micro_batch = next(data.dataloader.iter_micro_batches(step_index))
        dropouts.append(builder.build_batch(micro_batch.samples).text.shape[1] == 1)
    return dropouts


def test_fsdp_matches_single_process_when_one_rank_has_empty_prompt(tmp_path):
    recipe = replace(LARGE_EPS_RECIPE, batch_size=2, prompt_dropout=0.5)
    dropouts_by_rank = [list_prompt_dropouts(recipe, DistributedContext(r, 2)) for r in range(2)]
    assert {(True, False), (False, True)} <= set(zip(*dropouts_by_rank, strict=True))
    run_training(tmp_path / "single", recipe)
    run_on_ranks(2, tmp_path / "sharded", recipe)
    assert_runs_close(tmp_path / "single", tmp_path / "sharded")


@pytest.mark.parametrize(
    "recipe_name, frame_count, overrides", [("lora", 4, {"lora_rank": 1}), ("adapt", 1, {})]
)
def test_fsdp_matches_single_process_with_frozen_parameters(
    recipe_name, frame_count, overrides, tmp_path
):
    common_overrides = {
        "init": str(BUNDLED_MODEL),
        "scenes": True,
        "steps": 3,
        "batch_size": 2,
        "video": {"frames": frame_count, "height": 16, "width": 16},
        "optimizer": {"eps": 1e-4},
    }
    recipe = load_recipe(recipe_name, common_overrides | overrides)
    run_training(tmp_path / "single", recipe)
    run_on_ranks(2, tmp_path / "sharded", recipe)
    assert_runs_close(tmp_path / "single", tmp_path / "sharded")


def test_checkpoint_resumes_at_other_world_size(tmp_path):
    recipe = apply_overrides(SIX_STEP_RECIPE, {"ema_decay": 0.9, "optimizer": {"decay_share": 0}})
    run_training(tmp_path / "uninterrupted", recipe)
    run_directory = tmp_path / "resumed"
    run_on_ranks(2, run_directory, replace(recipe, steps=2))
    run_training(run_directory, replace(recipe, steps=4))
    assert "after step 4" in run_on_ranks(3, run_directory, recipe)
    assert_runs_close(tmp_path / "uninterrupted", run_directory)


@pytest.fixture(scope="module")
def single_process_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("single")
    run_training(run_directory, SIX_STEP_RECIPE)
    return run_directory


def enable_bf16_and_check_dtypes():
    flow_matching.AUTOCAST_DEVICES.add("cpu")
    original_forward = TimeEmbedding.forward

    def check_dtypes_and_forward(self, sigma):
        assert self.linear.weight.dtype == torch.bfloat16
        assert sigma.dtype == torch.float32
        assert not torch.equal(sigma, sigma.bfloat16().float())
        return original_forward(self, sigma)

    TimeEmbedding.forward = check_dtypes_and_forward


def test_fsdp_computes_in_bf16_with_fp32_sigma_and_weights(single_process_run, tmp_path):
    run_directory = tmp_path / "run"
    run_on_ranks(2, run_directory, SIX_STEP_RECIPE, patch=enable_bf16_and_check_dtypes)
    losses = read_losses(run_directory)
    expected = read_losses(single_process_run)
    assert losses != expected
    assert losses == pytest.approx(expected, rel=0.02)
    weight = load_latest_checkpoint(run_directory)["weight/proj_out.weight"]
    assert not torch.equal(weight, weight.bfloat16().float())


def inject_slow_fsync():
    original_fsync = os.fsync

    def sleep_and_fsync(descriptor):
        time.sleep(0.1)
        original_fsync(descriptor)

    os.fsync = sleep_and_fsync


def count_logged_steps(run_directory):
    path = run_directory / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def is_saving_checkpoint(run_directory):
    return any(run_directory.glob("checkpoints/.*.partial"))


def start_and_kill_run(run_directory, recipe, kill_index, rng):
    """Kill the ranks during start-up, a save, a step and a save, for successive `kill_index`."""
    kill_during_save = kill_index % 2 == 1
    initial_step_count = count_logged_steps(run_directory)
    patch = inject_slow_fsync if kill_during_save else None
    with start_ranks(2, run_directory, recipe, patch=patch) as processes:
        if kill_index % 4 == 0:
            wait_until((run_directory / "run.json").exists)
            time.sleep(rng.uniform(0, 0.5 if kill_index else 0.02))
        else:
            wait_until(lambda: count_logged_steps(run_directory) > initial_step_count)
            if kill_during_save:
                wait_until(lambda: is_saving_checkpoint(run_directory))
            else:
                time.sleep(rng.uniform(0, 0.1))
        assert all(process.is_alive() for process in processes)


def test_run_killed_at_random_matches_uninterrupted_run(tmp_path):
    kill_count = int(os.environ.get("OPTICA_KILLS", 4))
    rng = random.Random(0)
    recipe = replace(LARGE_EPS_RECIPE, steps=4 * kill_count, save_every=2, ema_decay=0.9)
    run_on_ranks(2, tmp_path / "uninterrupted", recipe)
    run_directory = tmp_path / "killed"
    kill_points = []
    for kill_index in range(kill_count):
        start_and_kill_run(run_directory, recipe, kill_index, rng)
        kill_points.append((count_logged_steps(run_directory), is_saving_checkpoint(run_directory)))
    print(f"The steps completed at each kill, and whether it interrupted a save: {kill_points}")
    run_on_ranks(2, run_directory, recipe)
    assert_runs_identical(tmp_path / "uninterrupted", run_directory)
    assert any(was_saving for _, was_saving in kill_points)
    assert not list(run_directory.rglob("*.partial"))


def test_sigterm_to_torchrun_saves_checkpoint_and_exits(tmp_path):
    recipe = apply_overrides(LARGE_EPS_RECIPE, {"steps": 10_000, "optimizer": {"decay_share": 0}})
    run_directory = tmp_path / "run"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    arguments = build_train_command(run_directory, recipe, "--workers=1")
    command = [*launcher, "-m", "optica", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: count_logged_steps(run_directory) > 0)
        finally:
            process.send_signal(signal.SIGTERM)
        stdout, _ = process.communicate(timeout=60)
    [step] = list_checkpoint_steps(run_directory)
    assert stdout.count(f"Stopped after step {step}:") == 1
    run_training(tmp_path / "single", replace(recipe, steps=step))
    assert_runs_close(tmp_path / "single", run_directory)


def inject_nan_clip():
    original_build_row = BatchBuilder._build_row

    def build_row_with_nan(self, spec, sample):
        if spec.sample_index == 7:
            sample = sample._replace(latents=sample.latents * torch.nan)
        return original_build_row(self, spec, sample)

    BatchBuilder._build_row = build_row_with_nan


def test_nan_on_one_rank_skips_step_on_all_and_names_clip(tmp_path):
    run_directory = tmp_path / "run"
    output = run_on_ranks(2, run_directory, LARGE_EPS_RECIPE, patch=inject_nan_clip)
    assert output.count("step 2 is skipped") == 1
    assert output.count("'scene 7'") == 1
    metrics = read_metrics(run_directory)
    assert [line.get("skipped") for line in metrics] == [None, ["scene 7"], None, None]
    assert [line["loss"] is None for line in metrics] == [False, True, False, False]
    tensors = load_latest_checkpoint(run_directory)
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    assert tensors["step/proj_out.bias"] == 3


def test_divergence_on_one_rank_stops_all_without_saving(tmp_path):
    recipe = replace(LARGE_EPS_RECIPE, max_skipped=1)
    output = run_on_ranks(2, tmp_path / "run", recipe, patch=inject_nan_clip, exit_code=1)
    assert output.count("1 of the last 2 steps had gradients that were not finite") == 2
    assert "Traceback" not in output
    assert list_checkpoint_steps(tmp_path / "run") == []


def inject_unreadable_clip():
    original_read_sample = SyntheticSource.read_sample

    def read_sample_or_fail(self, spec):
        if spec.sample_index == 11:
            raise DataError("cannot read scene 11")
        return original_read_sample(self, spec)

    SyntheticSource.read_sample = read_sample_or_fail


def inject_full_shared_memory():
    original_read_sample = SyntheticSource.read_sample

    def fail_allocation(*_):
        raise RuntimeError("unable to allocate shared memory")

    def read_sample_and_fill_memory(self, spec):
        if spec.sample_index == 11:
            torch.UntypedStorage._share_fd_cpu_ = fail_allocation
        return original_read_sample(self, spec)

    SyntheticSource.read_sample = read_sample_and_fill_memory


def inject_full_disk_on_rank_1():
    original_fsync = os.fsync
    fsync_count = 0

    def fail_after_first_fsync(descriptor):
        nonlocal fsync_count
        fsync_count += 1
        if os.environ["RANK"] == "1" and fsync_count > 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        original_fsync(descriptor)

    os.fsync = fail_after_first_fsync


@pytest.mark.parametrize(
    "patch, save_every, expected_message",
    [
        (inject_unreadable_clip, 500, "scene 11"),
        (inject_full_shared_memory, 500, "/dev/shm"),
        (inject_full_disk_on_rank_1, 2, "No space left"),
    ],
)
def test_error_on_one_rank_stops_all_with_valid_checkpoint(
    patch, save_every, expected_message, single_process_run, tmp_path
):
    recipe = replace(SIX_STEP_RECIPE, save_every=save_every)
    run_directory = tmp_path / "run"
    output = run_on_ranks(2, run_directory, recipe, "--workers=1", patch=patch, exit_code=1)
    assert output.count(expected_message) == 2
    assert "Traceback" not in output
    assert [path.name for path in (run_directory / "checkpoints").iterdir()] == ["2"]
    run_training(run_directory, recipe)
    assert_runs_close(single_process_run, run_directory)
