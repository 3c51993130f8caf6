"""Each rank's micro-batches, prefetched by worker processes."""

import itertools
import logging
import math
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from optica.config.recipe import Recipe
from optica.data.sources import EncodedSample, RawSample, SampleSource, SampleSpec
from optica.distributed.context import SINGLE_PROCESS, DistributedContext, get_cpu_count_per_rank
from optica.errors import DataError, OpticaError, WorkerError
from optica.recipes.encoders import RecipeEncoders
from optica.training.sampler import BucketBatchSampler
from optica.utils.signals import STOP_SIGNALS

_WORKER_TIMEOUT_SECONDS = 900  # for one micro-batch
_MAX_DEFAULT_WORKERS = 8

SampleList = list[tuple[SampleSpec, EncodedSample]]

log = logging.getLogger(__name__)


class MicroBatch(NamedTuple):
    """The samples of one forward and backward pass on one rank.

    Attributes:
        samples: Each sample's spec, with its latents and text embedding.
        loss_weight: Its fraction of the step's global batch. It is 0 for a padding micro-batch.
        is_last: Whether it is this rank's last in the step.
    """

    samples: SampleList
    loss_weight: float
    is_last: bool


class MicroBatchPlan(NamedTuple):
    """A micro-batch before its samples are read."""

    specs: list[SampleSpec]
    loss_weight: float


class TrainingDataLoader:
    """A data loader whose batch at a step is independent of earlier steps, workers and ranks.

    Args:
        recipe: Gives the seed, the batch sizes and the windows.
        source: Reads samples, either cached as latents or as raw frames.
        encoders: Encode the samples that `source` returns as raw frames.
        worker_count: The number of processes that prefetch. 0 reads in this process.
        distributed: The ranks that divide each batch.
    """

    def __init__(
        self,
        recipe: Recipe,
        source: SampleSource,
        encoders: RecipeEncoders,
        worker_count: int = 0,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self._sampler = BucketBatchSampler(recipe, source.buckets, encoders.vae.compression)
        # A bound method would form a reference cycle with the DataLoader that calls it, and then
        # dropping this object would not stop the workers.
        self._plan_step = partial(_plan_step, self._sampler, recipe.micro_batch_size, distributed)
        self._dataset = _MicroBatchDataset(source)
        self._encoders = encoders
        self._worker_count = worker_count
        self._prefetcher: Iterator = iter(())
        self._prefetched_step_index: int | None = None  # of the prefetcher's next item
        self._logged_read_errors: set[str] = set()

    def get_batch_specs(self, step_index: int) -> list[SampleSpec]:
        """Return the global batch of `step_index`, which counts from 0, without reading it."""
        return self._sampler.get_batch_specs(step_index)

    def iter_micro_batches(self, step_index: int) -> Iterator[MicroBatch]:
        """Yield this rank's micro-batches of `step_index`, which counts from 0.

        Any order of steps works, but one that is not consecutive restarts the workers.

        Raises:
            DataError: A sample cannot be read.
            WorkerError: A worker exited, timed out, or could not allocate shared memory.
        """
        if step_index != self._prefetched_step_index:
            self._prefetcher = self._start_prefetching(step_index)
        # If the caller abandons this step, the prefetcher is left partway through it.
        self._prefetched_step_index = None
        plans = self._plan_step(step_index)
        for index, plan in enumerate(plans):
            samples = [self._encode_sample(sample) for sample in self._fetch_samples()]
            yield MicroBatch(
                samples=list(zip(plan.specs, samples, strict=True)),
                loss_weight=plan.loss_weight,
                is_last=index == len(plans) - 1,
            )
        self._prefetched_step_index = step_index + 1

    def close(self) -> None:
        """Stop the worker processes."""
        self._prefetcher = iter(())
        self._prefetched_step_index = None

    def _start_prefetching(self, first_step_index: int) -> Iterator:
        steps = map(self._plan_step, itertools.count(first_step_index))
        has_workers = self._worker_count > 0
        loader = DataLoader(
            self._dataset,
            batch_size=None,
            sampler=(plan.specs for plans in steps for plan in plans),
            num_workers=self._worker_count,
            # Python's default start method would import torch and the user's script in each worker.
            multiprocessing_context="fork" if has_workers else None,
            pin_memory=has_workers and torch.cuda.is_initialized(),
            timeout=_WORKER_TIMEOUT_SECONDS if has_workers else 0,
            worker_init_fn=_init_worker_signals,
            generator=torch.Generator(),  # otherwise it advances the global generator
        )
        return iter(loader)

    def _fetch_samples(self) -> list[RawSample | EncodedSample]:
        try:
            result = next(self._prefetcher)
        except RuntimeError as error:  # DataLoader's type for a worker that timed out or exited
            error_type = WorkerError if self._worker_count else DataError
            raise error_type(f"cannot read the data: {str(error).splitlines()[-1]}") from error
        if isinstance(result, OpticaError):
            raise result
        return result

    def _encode_sample(self, sample: RawSample | EncodedSample) -> EncodedSample:
        if isinstance(sample, EncodedSample):
            return sample
        for read_error in sorted(set(sample.read_errors) - self._logged_read_errors):
            self._logged_read_errors.add(read_error)
            log.warning("%s. Another clip is used instead", read_error)
        teacher_vae = self._encoders.teacher_vae
        teacher_latents = teacher_vae.encode(sample.frames) if teacher_vae else None
        text_embedding = self._encoders.text_encoder.encode(sample.caption)
        return EncodedSample(
            latents=self._encoders.vae.encode(sample.frames),
            text_embedding=text_embedding,
            teacher_latents=teacher_latents,
            caption=sample.caption,
            name=sample.name,
        )


@contextmanager
def translate_worker_exit() -> Iterator[None]:
    """Convert the report of a killed worker into a WorkerError.

    DataLoader raises it from a SIGCHLD handler, so it can interrupt any code on the main thread.
    """
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker"):
            raise
        raise WorkerError(f"cannot read the data: {error}") from error


def get_default_worker_count(device: torch.device) -> int:
    """Return the number of workers for each rank. On a CPU it is 0: training uses every core."""
    if device.type == "cpu":
        return 0
    return min(_MAX_DEFAULT_WORKERS, get_cpu_count_per_rank())


def get_micro_batch_size(batch_size: int, max_size: int | None, world_size: int) -> int:
    """Return one rank's part of `batch_size`, capped at the recipe's `micro_batch_size`."""
    return min(max_size or batch_size, math.ceil(batch_size / world_size))


def split_batch(
    specs: list[SampleSpec], max_size: int | None, distributed: DistributedContext
) -> list[MicroBatchPlan]:
    """Split a global batch into micro-batches of at most `max_size`, and return this rank's.

    FSDP2 needs every rank to run the same number of passes, so the list is padded with
    micro-batches whose loss weight is 0.
    """
    size = get_micro_batch_size(len(specs), max_size, distributed.world_size)
    plans = []
    for start in range(0, len(specs), size):
        micro_batch_specs = specs[start : start + size]
        plans.append(MicroBatchPlan(micro_batch_specs, len(micro_batch_specs) / len(specs)))
    while len(plans) % distributed.world_size:
        plans.append(MicroBatchPlan(specs[:1], loss_weight=0))
    return plans[distributed.rank :: distributed.world_size]


def _plan_step(
    sampler: BucketBatchSampler,
    max_size: int | None,
    distributed: DistributedContext,
    step_index: int,
) -> list[MicroBatchPlan]:
    return split_batch(sampler.get_batch_specs(step_index), max_size, distributed)


def _init_worker_signals(_worker_index: int) -> None:
    """Make a worker ignore stop signals, except from its parent.

    torchrun, Slurm and Ctrl-C signal the workers too, which would end a run before it saves.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def exit_on_parent_signal() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=exit_on_parent_signal, daemon=True).start()


class _MicroBatchDataset(Dataset):
    """A dataset that is indexed by a micro-batch's specs.

    It returns errors instead of raising them, since DataLoader adds a traceback to the message.
    """

    def __init__(self, source: SampleSource) -> None:
        self._source = source

    def __getitem__(self, specs: list[SampleSpec]) -> list[RawSample | EncodedSample] | OpticaError:
        try:
            samples = [self._source.read_sample(spec) for spec in specs]
        except OpticaError as error:
            return error
        if get_worker_info() is None:
            return samples
        # If this were left to the worker's queue, a failure would drop the item and hang the run.
        try:
            fields = [_move_to_shared_memory(field) for field in zip(*samples, strict=True)]
        except RuntimeError as error:
            return WorkerError(f"{error}: enlarge /dev/shm, or lower --workers")
        sample_type = type(samples[0])
        return [sample_type(*values) for values in zip(*fields, strict=True)]


def _move_to_shared_memory(values: Sequence[Any]) -> Sequence[Any]:
    """Pack tensors into one block of shared memory, and return other values unchanged.

    Each block holds a file descriptor, and a process may be limited to 1,024.
    """
    if not isinstance(values[0], Tensor):
        return values
    if len(values) == 1:
        return [values[0].share_memory_()]
    block = torch.cat([tensor.flatten() for tensor in values]).share_memory_()
    views = block.split([tensor.numel() for tensor in values])
    return [view.view(tensor.shape) for view, tensor in zip(views, values, strict=True)]
