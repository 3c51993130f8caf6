"""The console output that `optica train` and `optica distill` share."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optica.cli.console import print_table, show_progress_bar
from optica.cli.training_arguments import get_trainer_options
from optica.config.recipe import Recipe
from optica.errors import ConfigError, ShutdownRequested
from optica.recipes.loading import read_recipe_source
from optica.training.resume import resolve_recipe, restore_dataset_options

if TYPE_CHECKING:
    from optica.training.trainer import Trainer

_NEXT_COMMAND_BY_STAGE = {
    "align": "`optica train adapt --init`",
    "adapt": "the video recipe's `optica train --init`",
}
_METRIC_FORMATS = {
    "loss": "loss {:.4f}",
    "cosine": "cosine {:.4f}",
    "samples_per_second": "{:.3g} samples/s",
    "mfu": "MFU {:.0%}",
}


def run_training_command(
    recipe_name: str, overrides: Mapping[str, Any], arguments: Namespace
) -> None:
    """Train with a progress bar, or print a dry run.

    Args:
        recipe_name: A built-in recipe or a YAML file.
        overrides: The recipe fields that the flags set.
        arguments: The parsed flags of `add_run_arguments`.
    """
    run_directory = arguments.out
    recipe_source = read_recipe_source(recipe_name)
    recipe = resolve_recipe(recipe_source, overrides, run_directory)
    if arguments.dry_run:
        _print_dry_run(recipe, arguments.ranks)
        return
    if run_directory is None:
        raise ConfigError("--output is required: it is the directory for the run")
    if arguments.ranks:
        raise ConfigError(
            f"--ranks {arguments.ranks} applies only to --dry-run: to train on several GPUs, "
            "launch with torchrun"
        )

    from optica.distributed.context import get_local_device, init_distributed
    from optica.training.trainer import create_trainer

    device = get_local_device(arguments.device)
    options = restore_dataset_options(get_trainer_options(arguments, device), run_directory)
    with (
        init_distributed(use_nccl=device.type == "cuda") as distributed,
        create_trainer(
            recipe, run_directory, device, options, distributed, recipe_source
        ) as trainer,
    ):
        _train_with_progress_bar(trainer, run_directory, is_rank_zero=distributed.rank == 0)


def _print_dry_run(recipe: Recipe, planned_world_size: int | None) -> None:
    from optica.distributed.context import get_rank_and_world_size
    from optica.training.dry_run import build_dry_run_report

    rank, world_size = get_rank_and_world_size()
    if rank == 0:
        report = build_dry_run_report(recipe, planned_world_size or world_size)
        title = "\n".join([*report.summary, ""])
        print_table(title, report.header, report.rows, ["", *report.notes])


def _train_with_progress_bar(trainer: "Trainer", run_directory: Path, is_rank_zero: bool) -> None:
    def print_once(line: str) -> None:
        if is_rank_zero:
            print(line, flush=True)

    total_steps = trainer.recipe.steps
    progress = trainer.progress
    model_directory = run_directory / "model"
    if progress.step == total_steps:
        print_once(
            f"{run_directory} has completed its {total_steps:,} steps, and its model is "
            f"{model_directory}"
        )
        return
    if progress.step:
        print_once(f"Resuming {run_directory} after step {progress.step:,}")
    try:
        with show_progress_bar(
            "Training", total_steps, visible=is_rank_zero, completed=progress.step
        ) as advance:
            trainer.train(on_step=lambda metrics: advance(_format_metrics(metrics)))
    except ShutdownRequested:
        print_once(f"Stopped after step {progress.step:,}: the same command resumes from there")
        raise
    if progress.skipped:
        metrics_path = run_directory / "metrics.jsonl"
        print_once(f"Steps skipped: {len(progress.skipped)}. {metrics_path} names their clips")
    next_command = _NEXT_COMMAND_BY_STAGE.get(trainer.recipe.stage, "`optica generate --model`")
    print_once(f"Wrote {model_directory}: pass it to {next_command}")


def _format_metrics(metrics: Mapping[str, Any]) -> str:
    return ", ".join(
        template.format(metrics[name])
        for name, template in _METRIC_FORMATS.items()
        if name in metrics
    )
