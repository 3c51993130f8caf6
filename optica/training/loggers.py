"""Metric loggers: always metrics.jsonl, and optionally TensorBoard and Weights & Biases."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from optica.errors import ConfigError
from optica.training.checkpoint.run_manifest import RunManifest
from optica.training.metrics import MetricsCallback, StepMetrics
from optica.training.options import TrainerOptions

METRICS_FILE = "metrics.jsonl"


@contextmanager
def open_loggers(
    run_directory: Path, manifest: RunManifest, completed_steps: int, options: TrainerOptions
) -> Iterator[list[MetricsCallback]]:
    """Open the loggers that `options` enables, and yield a callback for each.

    Args:
        run_directory: The run's output directory.
        manifest: Gives the id and the config of the Weights & Biases run.
        completed_steps: The step that the run resumes after. Logs of later steps are discarded.
        options: Selects TensorBoard and Weights & Biases.
    """
    with ExitStack() as stack:
        callbacks = [_create_jsonl_logger(run_directory / METRICS_FILE, completed_steps)]
        if options.tensorboard:
            tensorboard = _open_tensorboard(run_directory / "tensorboard", completed_steps)
            callbacks.append(stack.enter_context(tensorboard))
        if options.wandb:
            wandb = _open_wandb(run_directory, manifest, options.wandb)
            callbacks.append(stack.enter_context(wandb))
        yield callbacks


def flatten_metrics(metrics: StepMetrics) -> dict[str, float]:
    """Return the finite scalars of `metrics`: one for each sigma bin, and a count for "skipped"."""
    scalars: dict[str, Any] = {}
    for name, value in _replace_nonfinite(metrics).items():
        if name.endswith("_by_sigma"):
            for bin_index, mean in enumerate(value):
                scalars[f"{name}/{bin_index / len(value):.1f}"] = mean
        elif name == "skipped":
            scalars[name] = len(value)
        else:
            scalars[name] = value
    return {name: value for name, value in scalars.items() if value is not None}


def _create_jsonl_logger(path: Path, completed_steps: int) -> MetricsCallback:
    path.touch()
    # Each step has one line, and a full disk may have left the last one incomplete.
    with path.open("rb") as file:
        lines = islice(file, completed_steps)
        valid_bytes = sum(len(line) for line in lines if _is_valid_line(line, completed_steps))
    os.truncate(path, valid_bytes)

    def log_metrics(metrics: StepMetrics) -> None:
        with path.open("a") as file:
            print(json.dumps(_replace_nonfinite(metrics)), file=file)

    return log_metrics


def _is_valid_line(line: bytes, completed_steps: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= completed_steps
    except ValueError:
        return False


def _replace_nonfinite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None at any depth."""
    if isinstance(value, dict):
        return {name: _replace_nonfinite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_replace_nonfinite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


@contextmanager
def _open_tensorboard(log_directory: Path, completed_steps: int) -> Iterator[MetricsCallback]:
    from torch.utils.tensorboard import SummaryWriter

    with closing(SummaryWriter(log_directory, purge_step=completed_steps + 1)) as writer:

        def log_metrics(metrics: StepMetrics) -> None:
            for name, value in flatten_metrics(metrics).items():
                if name != "step":
                    writer.add_scalar(name, value, metrics["step"])

        yield log_metrics


@contextmanager
def _open_wandb(
    run_directory: Path, manifest: RunManifest, project_path: str
) -> Iterator[MetricsCallback]:
    import wandb

    entity, _, project = project_path.rpartition("/")
    try:
        run = wandb.init(
            entity=entity or None,
            project=project,
            dir=run_directory,
            id=manifest.id,
            name=run_directory.resolve().name,
            resume="allow",
        )
    except wandb.Error as error:
        raise ConfigError(f"--wandb {project_path}: {error}") from None
    with run:
        run.config.update(asdict(manifest.recipe), allow_val_change=True)
        run.define_metric("*", step_metric="step")  # W&B's own step cannot decrease on a resume
        yield lambda metrics: run.log(flatten_metrics(metrics))
