"""The flags that `optica train`, `optica distill` and `optica ablate` share."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from optica.cli.arguments import (
    add_device_argument,
    make_integer_parser,
    parse_local_path,
    parse_worker_count,
)
from optica.training.options import TrainerOptions

if TYPE_CHECKING:
    import torch

_MAX_DRY_RUN_RANKS = 2**20


def add_run_arguments(parser: ArgumentParser) -> None:
    """Add the flags that `run_training_command` reads."""
    parser.add_argument(
        "--output",
        "--out",
        dest="out",
        type=parse_local_path,
        metavar="RUN",
        help="the run's directory: a new one, or an existing run to resume",
    )
    add_trainer_arguments(parser)
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the estimated GPU memory and training time, without training",
    )
    parser.add_argument(
        "--ranks",
        type=make_integer_parser(1, _MAX_DRY_RUN_RANKS),
        metavar="N",
        help="the number of GPUs that --dry-run plans for (default: torchrun's world size, or 1)",
    )
    add_device_argument(parser)


def add_trainer_arguments(parser: ArgumentParser) -> None:
    """Add the flags that `get_trainer_options` reads."""
    parser.add_argument(
        "--data",
        type=parse_local_path,
        help="the training dataset, from `optica prepare` (default: the synthetic scenes of a "
        "recipe that has them)",
    )
    parser.add_argument(
        "--validation",
        type=parse_local_path,
        metavar="DATA",
        help="a held-out dataset from `optica prepare`, for the validation loss",
    )
    parser.add_argument(
        "--workers",
        type=parse_worker_count,
        metavar="N",
        help="the number of data loader processes for each rank (default: up to 8 on a GPU, and 0 "
        "on a CPU)",
    )
    parser.add_argument(
        "--tensorboard",
        action="store_true",
        help="also log the metrics to TensorBoard, in RUN/tensorboard",
    )
    parser.add_argument(
        "--wandb",
        metavar="[ENTITY/]PROJECT",
        help="also log the metrics to this Weights & Biases project",
    )
    parser.add_argument(
        "--accept-changes",
        action="store_true",
        help="resume although the recipe or the data differs from the run's, and record the change",
    )


def get_trainer_options(arguments: Namespace, device: "torch.device") -> TrainerOptions:
    """Return the parsed flags of `add_trainer_arguments`. `device` sets the default workers."""
    from optica.training.dataloader import get_default_worker_count

    worker_count = arguments.workers
    if worker_count is None:
        worker_count = get_default_worker_count(device)
    return TrainerOptions(
        data=arguments.data,
        validation=arguments.validation,
        workers=worker_count,
        tensorboard=arguments.tensorboard,
        wandb=arguments.wandb,
        accept_changes=arguments.accept_changes,
    )
