"""The ranks that torchrun started: their devices, process groups and control-plane collectives."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from optica.errors import ConfigError, OpticaError
from optica.utils.device import resolve_device

_GLOO_TIMEOUT = timedelta(days=7)  # a rank may wait for the others to finish all their tasks
_NCCL_TIMEOUT = timedelta(hours=1)  # in training, a rank that is silent for longer has hung


def get_rank_and_world_size() -> tuple[int, int]:
    """Return this process's global rank and the number of ranks, or (0, 1) without torchrun."""
    if not dist.is_torchelastic_launched():
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def get_local_world_size() -> int:
    """Return the number of ranks on this node."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def get_cpu_count_per_rank() -> int:
    """Return the CPUs in this process's affinity mask, divided among the node's ranks."""
    return max(1, len(os.sched_getaffinity(0)) // get_local_world_size())


def get_local_device(device_name: str | None) -> torch.device:
    """Resolve `--device`. Under torchrun, select GPU `LOCAL_RANK` and make it the current one."""
    device = resolve_device(device_name)
    _, world_size = get_rank_and_world_size()
    if device.type == "cuda" and world_size > 1:
        if device.index is not None:
            raise ConfigError(
                f"--device must be cuda or cpu under torchrun, not {device}: "
                "each rank uses the GPU of its LOCAL_RANK"
            )
        device = resolve_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    return device


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank, and collectives on CPU tensors and Python objects.

    Every rank must call the same collectives in the same order. With one rank they do not
    communicate, so the same code runs without torchrun.
    """

    rank: int = 0
    world_size: int = 1
    group: dist.ProcessGroup | None = None  # uses gloo, so that no collective waits for a GPU
    timeout: timedelta = _GLOO_TIMEOUT

    def with_new_process_group(self) -> "DistributedContext":
        """Return a context of the same ranks in a new gloo group, for use on another thread."""
        if self.world_size == 1:
            return self
        group: Any = dist.new_group(backend="gloo", timeout=self.timeout)
        return replace(self, group=group)

    @contextmanager
    def suppress_nonzero_rank_warnings(self) -> Iterator[None]:
        """Log warnings only on rank 0, for a block whose warnings are the same on every rank."""
        logger = logging.getLogger("optica")
        previous_level = logger.level
        if self.rank != 0:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            logger.setLevel(previous_level)

    def barrier(self) -> None:
        """Block until every rank has called this method."""
        if self.world_size > 1:
            dist.barrier(group=self.group)

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sum a CPU tensor over all ranks in place, and return it."""
        if self.world_size > 1:
            dist.all_reduce(values, group=self.group)
        return values

    def all_reduce_any(self, condition: object) -> bool:
        """Return whether `condition` is truthy on at least one rank."""
        flag = torch.tensor(1 if condition else 0)
        return bool(self.all_reduce_sum(flag))

    def all_gather_object[Value](self, value: Value) -> list[Value]:
        """Return every rank's picklable `value`, in rank order."""
        values_by_rank = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values_by_rank, value, group=self.group)
        return values_by_rank

    def run_and_all_gather[Result](self, function: Callable[[], Result]) -> list[Result]:
        """Call `function` on every rank, and return the results in rank order.

        If it raises an `OpticaError` or an `OSError` on any rank, every rank raises the error of
        the lowest such rank.
        """
        result_or_error: Any
        try:
            result_or_error = function()
        except (OpticaError, OSError) as error:
            result_or_error = error
        results_by_rank = self.all_gather_object(result_or_error)
        for result in results_by_rank:
            if isinstance(result, Exception):
                raise result
        return results_by_rank

    def run_on_rank_zero[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on rank 0 after a barrier, and return its result on every rank.

        An `OpticaError` or an `OSError` from `function` is raised on every rank.
        """
        self.barrier()
        results_by_rank: list[Any] = self.run_and_all_gather(
            lambda: function() if self.rank == 0 else None
        )
        return results_by_rank[0]

    @contextmanager
    def enter_on_rank_zero(self, context: AbstractContextManager[None]) -> Iterator[None]:
        """Hold `context` on rank 0 for the block. An error on entry is raised on every rank."""
        with ExitStack() as stack:
            self.run_on_rank_zero(lambda: stack.enter_context(context))
            yield


SINGLE_PROCESS = DistributedContext()


@contextmanager
def init_distributed(use_nccl: bool = False) -> Iterator[DistributedContext]:
    """Initialize torch.distributed for training, data preparation or evaluation.

    Args:
        use_nccl: Whether the default process group, which FSDP2 uses, runs on NCCL instead of
            gloo. The context's own collectives always run on gloo.

    Yields:
        The context of this rank, which is `SINGLE_PROCESS` without torchrun.
    """
    rank, world_size = get_rank_and_world_size()
    if world_size == 1:
        yield SINGLE_PROCESS
        return
    timeout = _NCCL_TIMEOUT if use_nccl else _GLOO_TIMEOUT
    # After an error, destroying the group would make NCCL wait for ranks that are inside a step.
    with (
        _init_process_group(use_nccl=use_nccl, timeout=timeout, destroy_on_error=False),
        warnings.catch_warnings(),
    ):
        # Sharded blocks return views, which is safe because nothing modifies them in place.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        context = DistributedContext(rank=rank, world_size=world_size, timeout=timeout)
        yield context.with_new_process_group()


@contextmanager
def init_guidance_parallel(
    device_name: str | None,
) -> Iterator[tuple[torch.device, dist.ProcessGroup | None]]:
    """Initialize classifier-free guidance parallelism: one rank per prompt and negative prompt.

    Yields:
        This rank's device, and the process group of both ranks, or None in a single process.
    """
    _, world_size = get_rank_and_world_size()
    if world_size > 2:
        raise ConfigError(
            f"one video is generated on 1 or 2 ranks, not {world_size}: use --nproc-per-node 2, "
            "or pass --prompts to distribute several videos"
        )
    device = get_local_device(device_name)
    if world_size == 1:
        yield device, None
        return
    with _init_process_group(use_nccl=device.type == "cuda", timeout=None, destroy_on_error=True):
        yield device, dist.group.WORLD


@contextmanager
def _init_process_group(
    *, use_nccl: bool, timeout: timedelta | None, destroy_on_error: bool
) -> Iterator[None]:
    """Create the default process group for the block. A `timeout` of None is torch's default."""
    dist.init_process_group("nccl" if use_nccl else "gloo", timeout=timeout)
    try:
        yield
    except BaseException:
        if destroy_on_error:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
