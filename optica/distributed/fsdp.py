"""FSDP2 and HSDP: each rank holds a shard of every fp32 weight, and all-gathers a block to run it.

The DTensor helpers also accept plain tensors, so that callers need no single-process branch.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from optica.errors import ConfigError


def resolve_shard_count(shard_ranks: int | None, world_size: int) -> int:
    """Return the number of ranks that shard one replica: `shard_ranks`, at most `world_size`.

    Raises:
        ConfigError: The result does not divide `world_size`.
    """
    shard_count = min(shard_ranks or world_size, world_size)
    if world_size % shard_count != 0:
        raise ConfigError(f"shard_ranks is {shard_count}, which must divide the {world_size} ranks")
    return shard_count


def apply_fsdp(
    modules: Sequence[nn.Module],
    world_size: int,
    shard_count: int,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Shard `modules` in place with FSDP2.

    Args:
        modules: The modules that are all-gathered one at a time. The last is the root.
        world_size: The number of ranks.
        shard_count: The number of consecutive ranks that hold one replica. Below `world_size` it
            enables HSDP. If it is the number of GPUs per node, only the gradient all-reduce
            crosses nodes.
        dtype: The dtype of the all-gathered weights. Gradients are reduced in fp32.
        device: This rank's device.
    """
    if shard_count < world_size:
        mesh_shape = (world_size // shard_count, shard_count)
        mesh = init_device_mesh(device.type, mesh_shape, mesh_dim_names=("replicate", "shard"))
    else:
        mesh = init_device_mesh(device.type, (world_size,), mesh_dim_names=("shard",))
    # Inputs keep their dtype: in bf16 a sigma of 0.994 would become 0.992.
    policy = MixedPrecisionPolicy(
        param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
    )
    for module in modules:
        fully_shard(module, mesh=mesh, mp_policy=policy)


def set_gradient_sync(model: nn.Module, enabled: bool) -> None:
    """Set whether the next backward pass all-reduces gradients across HSDP replicas.

    With gradient accumulation, only the last micro-batch of a step needs it.
    """
    if isinstance(model, FSDPModule):
        model.set_requires_all_reduce(enabled)


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """All-gather the shards of `tensor`. This is a collective."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def get_local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard of `tensor` as a plain tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def is_primary_replica(tensor: Tensor, rank: int) -> bool:
    """Return whether `rank` holds values of `tensor` that no lower rank holds."""
    if not isinstance(tensor, DTensor):
        return rank == 0
    return rank < tensor.device_mesh.size(-1) and tensor.to_local().numel() > 0


def shard_like(full_tensor: Tensor, reference: Tensor) -> Tensor:
    """Shard a tensor that is equal on every rank like `reference`, without communication."""
    if not isinstance(reference, DTensor):
        return full_tensor
    return distribute_tensor(
        full_tensor, reference.device_mesh, reference.placements, src_data_rank=None
    )
