"""Measure the overhead of `optica train` over a bare loop. docs/performance.md has the results.

python benchmarks/training.py --recipe tiny --steps 40
torchrun --standalone --nproc-per-node 2 benchmarks/training.py --recipe tiny --batch-size 2
"""

import tempfile
import time
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch

from optica.cli.arguments import add_recipe_arguments, load_recipe_from_arguments
from optica.cli.console import show_progress_bar
from optica.config.recipe import Recipe
from optica.distributed.context import DistributedContext, get_local_device, init_distributed
from optica.training.model_setup import build_model
from optica.training.objectives.flow_matching import BatchBuilder, compute_flow_matching_loss
from optica.training.optimizer import build_optimizers
from optica.training.options import TrainerOptions
from optica.training.trainer import create_trainer
from optica.training.training_data import load_training_data


def time_bare_loop(
    recipe: Recipe, options: TrainerOptions, device: torch.device, distributed: DistributedContext
) -> float:
    """Return the seconds of forward, backward and optimizer steps on prebuilt batches."""
    data = load_training_data(recipe, options, device, distributed)
    negative_prompt_embeds = data.encoders.text_encoder.encode("", negative=True)
    builder = BatchBuilder(data.recipe, negative_prompt_embeds, device)
    batches_by_step = [
        [
            (builder.build_batch(micro_batch.samples), micro_batch.loss_weight)
            for micro_batch in data.dataloader.iter_micro_batches(step)
        ]
        for step in range(recipe.steps)
    ]
    checkpointed_block_count = None if recipe.checkpoint_blocks else 0  # None means all
    model = build_model(data.recipe, device, distributed.world_size, checkpointed_block_count)
    trainable_parameters = {
        name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
    }
    optimizers = build_optimizers(trainable_parameters, recipe.optimizer)

    start_time = time.perf_counter()
    for batches in batches_by_step:
        for batch, loss_weight in batches:
            loss = compute_flow_matching_loss(model, batch).compute_total_loss()
            (loss_weight * loss).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start_time


def time_trainer(
    recipe: Recipe, options: TrainerOptions, device: torch.device, distributed: DistributedContext
) -> float:
    """Return the seconds of `Trainer.train`.

    They include data loading, gradient clipping, metrics, the progress bar and one checkpoint.
    """
    with tempfile.TemporaryDirectory() as local_directory:
        output_directory = Path(distributed.all_gather_object(local_directory)[0])
        with create_trainer(recipe, output_directory, device, options, distributed) as trainer:
            start_time = time.perf_counter()
            with show_progress_bar("Training", recipe.steps, distributed.rank == 0) as advance:
                trainer.train(lambda _: advance())
            return time.perf_counter() - start_time


def print_overhead(bare_times: list[float], trainer_times: list[float], step_count: int) -> None:
    """Print the median step times, and the trainer's overhead over the rounds."""
    overheads = [
        trainer_seconds / bare_seconds - 1
        for bare_seconds, trainer_seconds in zip(bare_times, trainer_times, strict=True)
    ]
    print(
        f"A step takes {median(bare_times) / step_count:.4f} s in the bare loop and "
        f"{median(trainer_times) / step_count:.4f} s in the trainer. The median overhead is "
        f"{median(overheads):.1%}, with a range of {min(overheads):.1%} to {max(overheads):.1%}"
    )


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="tiny", help="recipe name or file (default: tiny)")
    parser.add_argument("--data", type=Path, help="prepared dataset, if the recipe needs one")
    parser.add_argument(
        "--rounds", type=int, default=5, help="timed rounds after one warm-up (default: 5)"
    )
    add_recipe_arguments(parser)
    parser.set_defaults(steps="40")
    arguments = parser.parse_args()
    recipe = load_recipe_from_arguments(arguments)
    # Both loops must use the same activation checkpointing, so the automatic setting becomes off.
    recipe = replace(recipe, checkpoint_blocks=bool(recipe.checkpoint_blocks))
    options = TrainerOptions(arguments.data)
    device = get_local_device(None)
    with init_distributed(device.type == "cuda") as distributed:
        bare_times = []
        trainer_times = []
        for _ in range(1 + arguments.rounds):
            bare_times.append(time_bare_loop(recipe, options, device, distributed))
            trainer_times.append(time_trainer(recipe, options, device, distributed))
        if distributed.rank == 0:
            print_overhead(bare_times[1:], trainer_times[1:], recipe.steps)


if __name__ == "__main__":
    main()
