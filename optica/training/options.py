"""The options of a training command that are not recipe fields."""

from dataclasses import dataclass
from pathlib import Path

DATASET_OPTIONS = ("data", "validation")


@dataclass(frozen=True)
class TrainerOptions:
    """Each field is the command-line flag of the same name.

    Attributes:
        data: A dataset from `optica prepare`, or None to train on the recipe's synthetic scenes.
        validation: A held-out dataset for the validation loss.
        workers: The number of data loader processes for each rank. 0 reads in this process.
        tensorboard: Whether to log to TensorBoard.
        wandb: The Weights & Biases project to log to, as `[ENTITY/]PROJECT`.
        accept_changes: Whether to resume although the recipe or the data has changed.
    """

    data: Path | None = None
    validation: Path | None = None
    workers: int = 0
    tensorboard: bool = False
    wandb: str | None = None
    accept_changes: bool = False
