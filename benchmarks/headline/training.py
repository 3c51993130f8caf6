"""Time the first steps of the real `optica train`, on one GPU."""

import statistics
import tempfile
from contextlib import suppress
from typing import Any
from unittest import mock

import torch

from benchmarks.headline.context import JobContext
from benchmarks.headline.inputs import DATASET_DIRECTORY, RECIPE_FILE
from optica import cli
from optica.config.recipe import Recipe
from optica.model.transformer import OpticaTransformer
from optica.training import trainer
from optica.training.metrics import MetricsCallback, StepMetrics

_BATCH_SIZE = 2
_STEP_COUNT = 3  # the first compiles and autotunes, and is not counted


class _LastStepFinished(BaseException):
    """Ends the command without the checkpoint that the trainer writes after an error."""


def measure_training(context: JobContext, fp8: bool) -> None:
    """Report the throughput, MFU and memory that `optica train` logs.

    The command starts without the GPU lock. It counts FLOPs and memory on meta tensors and
    initializes the weights on the host, and acquires the lock before it moves them to the GPU.
    """
    build_model = trainer.build_model
    train = trainer.Trainer.train
    steps: list[StepMetrics] = []
    row: dict[str, Any] = {"batch_size": _BATCH_SIZE}

    def build_model_then_lock(
        recipe: Recipe, device: torch.device, world_size: int, checkpointed_block_count: int
    ) -> OpticaTransformer:
        row["checkpointed_blocks"] = checkpointed_block_count
        # `apply_float8` selects its implementation by the device, and moves nothing to it.
        with mock.patch.object(OpticaTransformer, "to"):
            model = build_model(recipe, device, world_size, checkpointed_block_count)
        context.acquire_gpu_lock()
        return model.to(device)

    def train_and_report(self: trainer.Trainer, on_step: MetricsCallback) -> None:
        def report_step(metrics: StepMetrics) -> None:
            on_step(metrics)
            steps.append(metrics)
            if len(steps) > 1:
                name = "training/fp8" if fp8 else "training/default"
                context.write_row(name, row | _summarize_steps(steps))
            if len(steps) == _STEP_COUNT:
                raise _LastStepFinished

        train(self, report_step)

    with (
        tempfile.TemporaryDirectory(dir=context.input_directory) as run_directory,
        mock.patch.object(trainer, "build_model", build_model_then_lock),
        mock.patch.object(trainer.Trainer, "train", train_and_report),
        suppress(_LastStepFinished),
    ):
        arguments = ["train", str(context.input_directory / RECIPE_FILE)]
        arguments += ["--data", str(context.input_directory / DATASET_DIRECTORY)]
        arguments += ["--output", run_directory, "--device", context.device_name]
        arguments += ["--batch-size", str(_BATCH_SIZE), *(["--fp8"] if fp8 else [])]
        cli.main(arguments)
    if len(steps) < _STEP_COUNT:
        raise SystemExit(f"optica train ended after {len(steps)} of {_STEP_COUNT} steps")


def _summarize_steps(steps: list[StepMetrics]) -> dict[str, Any]:
    """Return the medians of the steps after the first, and every step's metrics."""
    if any("skipped" in step for step in steps):  # such a step omits the optimizer
        return {"failure": "a step had a non-finite gradient norm", "steps": steps}
    medians = {
        key: statistics.median(step[key] for step in steps[1:])
        for key in ("samples_per_second", "mfu", "memory_gb")
        if key in steps[-1]
    }
    return medians | {"seconds": _BATCH_SIZE / medians["samples_per_second"], "steps": steps}
