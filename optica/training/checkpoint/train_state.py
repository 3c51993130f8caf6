"""The contents of a checkpoint, and the weights that are exported from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from optica.distributed.fsdp import gather_full_tensor
from optica.training.optimizer import ExponentialMovingAverage, TrainingOptimizer
from optica.training.transforms.lora import get_checkpoint_name, merge_lora_weights


@dataclass
class TrainingProgress:
    """The `progress` of checkpoint.json. The field names are stored keys.

    Attributes:
        step: The number of completed steps, including skipped ones.
        seconds: The training time up to that step.
        skipped: The steps, from 1, that had a non-finite gradient norm and updated nothing.
    """

    step: int = 0
    seconds: float = 0
    skipped: list[int] = field(default_factory=list)


def get_named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the model's parameters by their names in a checkpoint."""
    return {get_checkpoint_name(name): parameter for name, parameter in model.named_parameters()}


def collect_checkpoint_tensors(
    parameters: Mapping[str, nn.Parameter],
    optimizer: TrainingOptimizer,
    ema: ExponentialMovingAverage,
) -> dict[str, Tensor]:
    """Return the weights, the optimizer state and the EMA by their keys in a checkpoint.

    The tensors are not copies, so loading a checkpoint into them restores the run.
    """
    weights = {f"weight/{name}": parameter.detach() for name, parameter in parameters.items()}
    averages = {f"average/{name}": average for name, average in ema.averages.items()}
    return weights | optimizer.get_state_tensors() | averages


@torch.no_grad()
def export_state_dict(
    parameters: Mapping[str, nn.Parameter], ema: ExponentialMovingAverage, is_receiver: bool = True
) -> dict[str, Tensor]:
    """Return a CPU copy of the weights to generate with: unsharded, the EMA, with LoRA merged.

    This is a collective. The result is empty on a rank where `is_receiver` is False.
    """
    state_dict = {}
    for name, parameter in parameters.items():
        tensor = gather_full_tensor(ema.averages.get(name, parameter))
        if is_receiver:
            state_dict[name] = tensor.to("cpu", copy=True)
    return merge_lora_weights(state_dict)
