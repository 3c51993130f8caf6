"""A step's FLOPs and memory, counted on meta tensors, and the activation checkpointing budget."""

import logging
import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from optica.config.model import ModelConfig
from optica.config.recipe import Recipe
from optica.distributed.fsdp import resolve_shard_count
from optica.errors import ConfigError, OutOfMemoryError
from optica.model.transformer import OpticaTransformer
from optica.ops.backend import get_backend, use_backend
from optica.ops.launch import get_unavailable_reason
from optica.profiling.cost_counter import CountedCost, count_costs
from optica.training.dataloader import get_micro_batch_size
from optica.training.model_setup import set_trainable_parameters
from optica.training.objectives.distillation import DistillationObjective
from optica.training.objectives.flow_matching import (
    TrainingBatch,
    compute_flow_matching_loss,
    get_compute_dtype,
)
from optica.training.transforms.activation_checkpointing import apply_activation_checkpointing
from optica.utils.device import get_total_memory_bytes

TEXT_TOKEN_COUNT = 128  # of the prompt in a counted pass
MEMORY_FRACTION = 0.85  # of a GPU. The rest is for the CUDA context, NCCL and fragmentation
OUT_OF_MEMORY_HINT = (
    "add --dry-run, with --ranks and --memory-gb, to list the flags that make it fit"
)

_FP32_BYTES = 4
_BF16_BYTES = 2
_ADAMW_MOMENT_COUNT = 2
# For each parameter of a block that FSDP2 is running. In bf16: its unsharded copy, the prefetched
# next block's, that block's all-gather buffer, and its gradient. In fp32: two gradient buffers.
_FSDP_BYTES_PER_BLOCK_PARAMETER = 4 * _BF16_BYTES + 2 * _FP32_BYTES
# The parameters outside the blocks stay unsharded, with a bf16 gradient and an fp32 buffer.
_FSDP_BYTES_PER_ROOT_PARAMETER = 2 * _BF16_BYTES + _FP32_BYTES

LatentShape = tuple[int, ...]  # of one sample: latent frames, height and width

log = logging.getLogger(__name__)


class MemoryEstimate(NamedTuple):
    """The peak memory of one rank, in bytes.

    Attributes:
        weights: The fp32 parameters.
        gradients: Their fp32 gradients.
        optimizer: The optimizer state and the EMA.
        buffers: The bf16 copies of the weights, FSDP2's buffers, and a distillation's teacher.
        activations: The peak of one micro-batch's forward and backward passes.
    """

    weights: int
    gradients: int
    optimizer: int
    buffers: int
    activations: int

    @property
    def total(self) -> int:
        """The sum of all fields."""
        return sum(self)


@dataclass(frozen=True)
class TrainingCostModel:
    """The counted costs of training a recipe. It allocates no tensors, and needs no GPU.

    In every method, `shape` is a sample's `LatentShape`, and `checkpointed_block_count` is the
    number of blocks that use activation checkpointing.

    Attributes:
        recipe: A recipe whose model has the channel counts of its encoders.
        world_size: The number of ranks.
        dtype: The compute dtype.
        backend: The ops' backend, which determines the tensors that are saved for backward.
    """

    recipe: Recipe
    world_size: int
    dtype: torch.dtype = torch.bfloat16
    backend: str = "auto"

    @classmethod
    def for_device(
        cls, device: torch.device, recipe: Recipe, world_size: int
    ) -> "TrainingCostModel":
        """Return the cost model with the dtype and the backend that training on `device` uses."""
        backend = "reference" if get_unavailable_reason(device) else get_backend()
        return cls(recipe, world_size, dtype=get_compute_dtype(device), backend=backend)

    @property
    def micro_batch_size(self) -> int:
        """The number of samples in one pass of one rank."""
        recipe = self.recipe
        return get_micro_batch_size(recipe.batch_size, recipe.micro_batch_size, self.world_size)

    @property
    def micro_batch_count(self) -> int:
        """The number of gradient accumulation passes of each rank in a step."""
        return math.ceil(self.recipe.batch_size / (self.micro_batch_size * self.world_size))

    @property
    def parameter_count(self) -> int:
        """The number of parameters, including frozen ones and LoRA's."""
        return _count_parameters(self._meta_model)

    @property
    def checkpoint_bytes(self) -> int:
        """The size of a checkpoint: the weights, the optimizer state and the EMA."""
        return _FP32_BYTES * self.parameter_count + self._optimizer_bytes

    @property
    def teacher_bytes(self) -> int:
        """The size of a distillation's teacher, which is unsharded on every rank, or else 0."""
        if self.recipe.stage != "distill":
            return 0
        return self.dtype.itemsize * self.parameter_count

    def describe_idle_ranks(self) -> str | None:
        """Return a warning about the ranks with no sample in a step's last pass, if any."""
        batch_size = self.recipe.batch_size
        pass_count = self.micro_batch_count
        idle_count = pass_count * self.world_size - math.ceil(batch_size / self.micro_batch_size)
        if not idle_count:
            return None
        when = "in every step" if pass_count == 1 else f"in the last of {pass_count} passes"
        full_batch_size = pass_count * self.world_size * self.micro_batch_size
        return (
            f"{idle_count} of the {self.world_size} ranks are idle {when}, because batch_size is "
            f"{batch_size}. Use a number of ranks that divides it, or --batch-size "
            f"{full_batch_size}, which takes the same time per step"
        )

    def count_sample_flops(self, shape: LatentShape) -> float:
        """Return the FLOPs of one sample's forward and backward passes, with no recomputation."""
        cost = self.count_micro_batch_cost(shape, checkpointed_block_count=0)
        return cost.flops / self.micro_batch_size

    def count_micro_batch_cost(
        self, shape: LatentShape, checkpointed_block_count: int
    ) -> CountedCost:
        """Trace one micro-batch's forward and backward passes. The result is cached."""
        return _trace_micro_batch(self, shape, checkpointed_block_count)

    def estimate_memory(self, shape: LatentShape, checkpointed_block_count: int) -> MemoryEstimate:
        """Return one rank's peak memory, with the activations of a traced micro-batch."""
        cost = self.count_micro_batch_cost(shape, checkpointed_block_count)
        return self.estimate_model_memory()._replace(activations=cost.peak_bytes)

    def estimate_model_memory(self) -> MemoryEstimate:
        """Return one rank's memory with no activations, which needs no tracing."""
        model = self._meta_model
        if self.world_size > 1:
            block_parameter_count = _count_parameters(model.transformer_blocks[0])
            root_parameter_count = self.parameter_count - _count_parameters(
                model.transformer_blocks
            )
            buffer_bytes = (
                _FSDP_BYTES_PER_BLOCK_PARAMETER * block_parameter_count
                + _FSDP_BYTES_PER_ROOT_PARAMETER * root_parameter_count
            )
        elif self.dtype != torch.float32:
            buffer_bytes = _BF16_BYTES * self.parameter_count  # autocast's copies
        else:
            buffer_bytes = 0
        shard_count = resolve_shard_count(self.recipe.shard_ranks, self.world_size)
        return MemoryEstimate(
            weights=_FP32_BYTES * self.parameter_count // shard_count,
            gradients=_FP32_BYTES * _count_trainable_parameters(model) // shard_count,
            optimizer=self._optimizer_bytes // shard_count,
            buffers=buffer_bytes + self.teacher_bytes,
            activations=0,
        )

    def get_budget_bytes(self, available_bytes: float) -> float:
        """Return the recipe's `memory_gb` in bytes, or `available_bytes` if it is not set."""
        return 1e9 * self.recipe.memory_gb if self.recipe.memory_gb else available_bytes

    def choose_checkpointed_block_count(self, shape: LatentShape, budget_bytes: float) -> int:
        """Resolve the recipe's `checkpoint_blocks` to a count.

        "auto" gives the fewest blocks with which a rank fits `budget_bytes`, or all if none does.
        """
        block_count = self.recipe.model.num_layers
        if self.recipe.checkpoint_blocks != "auto":
            return block_count if self.recipe.checkpoint_blocks else 0

        def fits_budget(checkpointed_block_count: int) -> bool:
            return self.estimate_memory(shape, checkpointed_block_count).total <= budget_bytes

        if fits_budget(0):
            return 0
        return bisect_left(range(block_count), True, lo=1, key=fits_budget)

    @property
    def _optimizer_bytes(self) -> int:
        copy_count = _ADAMW_MOMENT_COUNT + 1 if self.recipe.ema_decay else _ADAMW_MOMENT_COUNT
        return _FP32_BYTES * copy_count * _count_trainable_parameters(self._meta_model)

    @cached_property
    def _meta_model(self) -> OpticaTransformer:
        return _create_meta_model(self.recipe, self.dtype)


def plan_activation_checkpointing(
    cost_model: TrainingCostModel, shape: LatentShape, device: torch.device, local_world_size: int
) -> int:
    """Return how many blocks use activation checkpointing. Call this before allocating the model.

    Args:
        cost_model: The costs of the recipe.
        shape: The largest latent shape in the data.
        device: This rank's device, whose memory is the default budget.
        local_world_size: The number of ranks on this node, which share its RAM on a CPU.

    Raises:
        ConfigError: The weights, gradients and optimizer state alone exceed the device's memory.
    """
    device_bytes = get_total_memory_bytes(device)
    memory = cost_model.estimate_model_memory()
    state_bytes = memory.weights + memory.gradients + memory.optimizer
    if state_bytes >= device_bytes:
        raise ConfigError(
            f"the model's weights, gradients and optimizer state take {state_bytes / 1e9:.1f} GB "
            f"on each rank, but {device} has {device_bytes / 1e9:.1f} GB: use a smaller model, "
            "--lora-rank, or more ranks"
        )
    if device.type == "cuda":
        # The teacher is already allocated, and the cost model counts it too.
        other_bytes = torch.cuda.memory_allocated(device) - cost_model.teacher_bytes
        available_bytes = MEMORY_FRACTION * device_bytes - other_bytes
    else:
        available_bytes = MEMORY_FRACTION * device_bytes / local_world_size
    budget_bytes = cost_model.get_budget_bytes(available_bytes)
    block_count = cost_model.choose_checkpointed_block_count(shape, budget_bytes)
    recipe = cost_model.recipe
    if recipe.checkpoint_blocks == "auto" and block_count == recipe.model.num_layers:
        required_bytes = cost_model.estimate_memory(shape, block_count).total
        if required_bytes > budget_bytes:
            log.warning(
                "a rank needs %.3g GB, but its memory budget is %.3g GB: %s",
                required_bytes / 1e9,
                budget_bytes / 1e9,
                OUT_OF_MEMORY_HINT,
            )
    return block_count


@contextmanager
def translate_out_of_memory() -> Iterator[None]:
    """Convert torch's OutOfMemoryError into Optica's, whose message names the flags to change."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        # The first two sentences give the failed allocation. The rest is allocator statistics.
        summary = ". ".join(str(error).split(". ")[:2])
        raise OutOfMemoryError(
            f"{summary}: lower --memory-gb. If every block already uses activation checkpointing, "
            f"{OUT_OF_MEMORY_HINT}"
        ) from None


@cache
def _trace_micro_batch(
    cost_model: TrainingCostModel, shape: LatentShape, checkpointed_block_count: int
) -> CountedCost:
    recipe = cost_model.recipe
    model = _create_meta_model(recipe, cost_model.dtype)
    teacher = _create_meta_model(recipe, cost_model.dtype) if recipe.stage == "distill" else None
    apply_activation_checkpointing(model, checkpointed_block_count)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(_discard_gradient)
    with use_backend(cost_model.backend), torch.enable_grad(), count_costs() as cost:
        batch = _create_meta_batch(model.config, shape, cost_model.micro_batch_size)
        if teacher is None:
            output = compute_flow_matching_loss(model, batch)
        else:
            # Distillation looks each sigma up in the teacher's grid, which needs real values.
            batch = batch._replace(sigma=torch.ones(batch.sigma.shape))
            objective = DistillationObjective(recipe, batch.text[0, :1], teacher)
            output = objective.compute_loss(model, batch)
        output.compute_total_loss().backward()
    return cost


def _discard_gradient(parameter: Tensor) -> None:
    """Keep a gradient out of the traced peak, since `MemoryEstimate.gradients` counts it."""
    parameter.grad = None


def _create_meta_model(recipe: Recipe, dtype: torch.dtype) -> OpticaTransformer:
    model = OpticaTransformer.create_on_meta(recipe.model)
    set_trainable_parameters(model, recipe)
    return model.to(dtype)


def _create_meta_batch(config: ModelConfig, shape: LatentShape, batch_size: int) -> TrainingBatch:
    frame_count, height, width = shape
    frame_count = max(frame_count, config.temporal_patch)  # an image fills one position
    with torch.device("meta"):
        clean, noise = torch.empty(2, batch_size, config.in_channels, frame_count, height, width)
        sigma = torch.empty(batch_size, frame_count // config.temporal_patch)
        text = torch.empty(batch_size, TEXT_TOKEN_COUNT, config.caption_channels)
    text_mask = torch.ones(batch_size, TEXT_TOKEN_COUNT, dtype=torch.bool)
    return TrainingBatch(clean=clean, noise=noise, sigma=sigma, text=text, text_mask=text_mask)


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _count_trainable_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
