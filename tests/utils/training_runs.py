"""Small training runs: in this process, or on forked ranks that start faster than torchrun's."""

import json
import multiprocessing
import os
import socket
import sys
import time
from contextlib import contextmanager

import torch
import torch.distributed.checkpoint as dcp

from optica import OpticaTransformer
from optica.cli import main
from optica.config.parsing import apply_overrides
from optica.recipes.loading import format_recipe_yaml
from optica.recipes.presets import RECIPES
from optica.training.options import TrainerOptions
from optica.training.trainer import create_trainer

QUICK_RECIPE = apply_overrides(
    RECIPES["tiny"],
    {
        "model": {"num_layers": 2, "num_attention_heads": 1, "softmax_layers": [1]},
        "video": {"frames": 4, "height": 16, "width": 16},
        "optimizer": {"warmup_steps": 1, "learning_rate": 0.01, "muon_learning_rate": 0.01},
        "windows": [],
        "steps": 4,
        "batch_size": 3,
        "stored_dtype": "float32",
    },
)
_MACHINE_DEPENDENT_METRICS = ("seconds", "samples_per_second", "memory_gb", "mfu", "watts")
# The fork server imports these once. Otherwise every rank of every test would.
_PRELOADED_MODULES = [__name__, "torch._dynamo", "rich.progress", "safetensors.torch", "yaml"]


def run_training(run_directory, recipe=QUICK_RECIPE, on_step=None, device="cpu", **options):
    """Train in this process with `TrainerOptions(**options)`, and return the run's metrics."""
    trainer_options = TrainerOptions(**options)
    with create_trainer(recipe, run_directory, torch.device(device), trainer_options) as trainer:
        trainer.train(on_step)
    return read_metrics(run_directory)


def call_at_step(step, action):
    """Return an `on_step` callback that calls `action` after `step`, which counts from 1."""

    def on_step(metrics):
        if metrics["step"] == step:
            action()

    return on_step


def read_metrics(run_directory):
    """Return each line of metrics.jsonl, without the times and the memory."""
    lines = (run_directory / "metrics.jsonl").read_text().splitlines()
    return [
        {name: value for name, value in metrics.items() if name not in _MACHINE_DEPENDENT_METRICS}
        for metrics in map(json.loads, lines)
    ]


def read_losses(run_directory):
    return [metrics["loss"] for metrics in read_metrics(run_directory)]


def load_exported_weights(run_directory):
    return OpticaTransformer.from_pretrained(run_directory / "model").state_dict()


def list_checkpoint_steps(run_directory):
    paths = (run_directory / "checkpoints").glob("*")
    return sorted(int(path.name) for path in paths if path.name.isdecimal())


def load_latest_checkpoint(run_directory):
    """Return the latest checkpoint's tensors, unsharded."""
    step = list_checkpoint_steps(run_directory)[-1]
    reader = dcp.HuggingFaceStorageReader(str(run_directory / "checkpoints" / str(step)))
    metadata_by_name = reader.read_metadata().state_dict_metadata
    tensors = {
        name: torch.full(metadata.size, torch.nan) for name, metadata in metadata_by_name.items()
    }
    dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors


def assert_runs_identical(expected_directory, actual_directory):
    """Compare the metrics, the exported weights and the latest checkpoints bit for bit."""
    assert read_metrics(actual_directory) == read_metrics(expected_directory)
    for load_tensors in (load_exported_weights, load_latest_checkpoint):
        actual = load_tensors(actual_directory)
        torch.testing.assert_close(actual, load_tensors(expected_directory), rtol=0, atol=0)


def build_train_command(run_directory, recipe, *flags):
    """Write `recipe` beside `run_directory`, and return the arguments that train it on the CPU."""
    recipe_path = run_directory.with_suffix(".yaml")
    recipe_path.write_text(format_recipe_yaml(recipe))
    arguments = ["train", recipe_path, "--output", run_directory, "--device", "cpu", *flags]
    return [str(argument) for argument in arguments]


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout_seconds} s"
        time.sleep(0.005)


def _run_rank(environment, arguments, patch, log_path):
    os.environ.update(environment)
    sys.stdout = sys.stderr = log_path.open("a", buffering=1)
    torch.set_num_threads(1)
    if patch:
        patch()
    sys.exit(main(arguments))


@contextmanager
def start_ranks(world_size, run_directory, recipe, *flags, patch=None):
    """Start `optica train` on each rank, yield the processes, and kill them when the block ends.

    `patch` is a module-level function that each rank calls first.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED_MODULES)
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    shared_environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "TORCHELASTIC_RUN_ID": "test",
    }
    arguments = build_train_command(run_directory, recipe, *flags)
    log_path = run_directory.with_suffix(".log")
    processes = []
    try:
        for rank in range(world_size):
            environment = shared_environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = context.Process(
                target=_run_rank, args=(environment, arguments, patch, log_path)
            )
            process.start()
            processes.append(process)
        yield processes
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def run_on_ranks(world_size, run_directory, recipe, *flags, patch=None, exit_code=0):
    """Train on `world_size` ranks, check each one's `exit_code`, and return their output."""
    with start_ranks(world_size, run_directory, recipe, *flags, patch=patch) as processes:
        wait_until(lambda: not any(process.is_alive() for process in processes))
    output = run_directory.with_suffix(".log").read_text()
    assert [process.exitcode for process in processes] == [exit_code] * world_size, output
    return output
