"""A step's losses, averaged over its micro-batches and ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optica.distributed.context import DistributedContext
from optica.flow.loss import LOSS_PREFIX, LossOutput
from optica.training.dataloader import MicroBatch

SIGMA_BIN_COUNT = 10

StepMetrics = dict[str, Any]  # one line of metrics.jsonl
MetricsCallback = Callable[[StepMetrics], None]


class _MicroBatchLosses(NamedTuple):
    values: dict[str, Tensor]  # detached
    sigma: Tensor | None
    clip_names: list[str]
    loss_weight: float


class LossAccumulator:
    """The losses of one step. Nothing is copied from the device until the step is fully queued."""

    def __init__(self, distributed: DistributedContext) -> None:
        self._distributed = distributed
        self._micro_batches: list[_MicroBatchLosses] = []

    def add_micro_batch(self, output: LossOutput, micro_batch: MicroBatch) -> None:
        """Record the objective's `output` on `micro_batch`, without synchronizing the device."""
        losses = _MicroBatchLosses(
            values={name: value.detach() for name, value in output.values.items()},
            sigma=output.sigma,
            clip_names=[sample.name for _, sample in micro_batch.samples],
            loss_weight=micro_batch.loss_weight,
        )
        self._micro_batches.append(losses)

    def compute_means(self) -> StepMetrics:
        """Average each value over the global batch. This is a collective.

        Returns:
            "loss", the mean of each value, and, if the objective adds noise, `<name>_by_sigma`: a
            list of its means in equal bins of sigma, with None for a bin that has no frame.
        """
        first = self._micro_batches[0]
        histograms = self._distributed.all_reduce_sum(self._build_histograms())
        means = {}
        means_by_sigma = {}
        for name, histogram in zip(first.values, histograms, strict=True):
            totals, weights = histogram
            means[name] = float(totals.sum() / weights.sum())
            if first.sigma is not None:
                means_by_sigma[f"{name}_by_sigma"] = [
                    total / weight if weight else None for total, weight in histogram.T.tolist()
                ]
        loss = sum(mean for name, mean in means.items() if name.startswith(LOSS_PREFIX))
        return {"loss": loss, **means, **means_by_sigma}

    def find_nonfinite_clips(self) -> list[str]:
        """Return the names of the clips with a non-finite loss. This is a collective.

        If every loss is finite, the gradient overflowed for an unknown clip, so all are returned.
        """
        local_clips: list[tuple[str, bool]] = []
        for losses in self._micro_batches:
            is_finite = torch.cat(list(losses.values.values()), dim=1).isfinite().all(dim=1)
            local_clips += zip(losses.clip_names, is_finite.tolist(), strict=True)
        clips_by_rank = self._distributed.all_gather_object(local_clips)
        clips = [clip for rank_clips in clips_by_rank for clip in rank_clips]
        nonfinite_names = {name for name, is_finite in clips if not is_finite}
        return sorted(nonfinite_names or {name for name, _ in clips})

    def _build_histograms(self) -> Tensor:
        """Return (values, 2, bins): this rank's weighted sum and total weight in each sigma bin."""
        value_count = len(self._micro_batches[0].values)
        histograms = torch.zeros(value_count, 2, SIGMA_BIN_COUNT, dtype=torch.float64)
        for losses in self._micro_batches:
            for (totals, weights), value in zip(histograms, losses.values.values(), strict=True):
                if losses.sigma is None:
                    sigma = torch.zeros(value.shape)
                else:
                    sigma = losses.sigma[:, -value.shape[1] :]
                bins = (sigma * SIGMA_BIN_COUNT).long().clamp_max(SIGMA_BIN_COUNT - 1).flatten()
                frame_weight = losses.loss_weight / len(bins)
                totals += frame_weight * bins.bincount(value.cpu().flatten(), SIGMA_BIN_COUNT)
                weights += frame_weight * bins.bincount(minlength=SIGMA_BIN_COUNT)
        return histograms
