"""The clips in each step's batch, as a pure function of the seed and the step."""

from collections.abc import Sequence

import numpy as np

from optica.config.encoding import VAECompression
from optica.config.recipe import Recipe
from optica.data.buckets import AspectBucket
from optica.data.sources import SampleSpec
from optica.utils.rng import RngStream


class BucketBatchSampler:
    """A batch sampler with random access, so that a resumed run needs no sampler state.

    Steps cycle through the recipe's `windows`, and a shorter window gets a proportionally larger
    batch. Each cycle uses one aspect bucket, and buckets are used in proportion to their clip
    counts. Within a bucket, each epoch is a new permutation of its clips.
    """

    def __init__(
        self, recipe: Recipe, buckets: Sequence[AspectBucket], compression: VAECompression
    ) -> None:
        self._seed = recipe.seed
        self._buckets = buckets
        self._image_conditioning_probability = recipe.image_share
        self._temporal_patch = recipe.model.temporal_patch
        max_frame_count = compression.count_latent_frames(recipe.video.frames)
        self._frame_counts = [
            min(compression.count_latent_frames(window), max_frame_count)
            for window in recipe.windows or [recipe.video.frames]
        ]
        self._batch_sizes = [
            recipe.batch_size * max_frame_count // frame_count for frame_count in self._frame_counts
        ]
        # By bucket index: its latest epoch, and that epoch's permutation.
        self._permutations: dict[int, tuple[int, np.ndarray]] = {}

    def get_batch_specs(self, step_index: int) -> list[SampleSpec]:
        """Return the global batch of `step_index`, which counts from 0."""
        cycle_index, window_index = divmod(step_index, len(self._batch_sizes))
        bucket_index, bucket_cycle_index = self._select_bucket(cycle_index)
        bucket = self._buckets[bucket_index]
        frame_count = 1 if bucket.is_still else self._frame_counts[window_index]
        rng = np.random.default_rng([self._seed, step_index, RngStream.IMAGE_CONDITIONING])
        is_image_conditioned = (
            frame_count > self._temporal_patch
            and rng.random() < self._image_conditioning_probability
        )
        samples_per_cycle = sum(self._batch_sizes)
        start = sum(self._batch_sizes[:window_index])
        return [
            SampleSpec(
                seed=self._seed,
                sample_index=cycle_index * samples_per_cycle + offset,
                bucket=bucket,
                clip_index=self._get_clip_index(
                    bucket_index, bucket_cycle_index * samples_per_cycle + offset
                ),
                latent_frame_count=frame_count,
                is_image_conditioned=is_image_conditioned,
            )
            for offset in range(start, start + self._batch_sizes[window_index])
        ]

    def _select_bucket(self, cycle_index: int) -> tuple[int, int]:
        """Return the cycle's bucket index, and the number of earlier cycles that used that bucket.

        The first bucket takes its fraction of the cycles, evenly spaced. The remaining buckets
        divide the remaining cycles in the same way.
        """
        remaining_clips = sum(len(bucket.clip_indices) for bucket in self._buckets)
        for bucket_index, bucket in enumerate(self._buckets):
            clip_count = len(bucket.clip_indices)
            cycles_before = _divide_rounded(cycle_index * clip_count, remaining_clips)
            cycles_after = _divide_rounded((cycle_index + 1) * clip_count, remaining_clips)
            if cycles_after > cycles_before:
                return bucket_index, cycles_before
            cycle_index -= cycles_before
            remaining_clips -= clip_count
        raise AssertionError("the last bucket takes every remaining cycle")

    def _get_clip_index(self, bucket_index: int, bucket_sample_index: int) -> int:
        clip_indices = self._buckets[bucket_index].clip_indices
        epoch, index_in_epoch = divmod(bucket_sample_index, len(clip_indices))
        cached = self._permutations.get(bucket_index)
        if cached is not None and cached[0] == epoch:
            permutation = cached[1]
        else:
            rng = np.random.default_rng([self._seed, epoch, RngStream.EPOCH_ORDER, bucket_index])
            permutation = rng.permutation(np.arange(len(clip_indices), dtype=np.int32))
            self._permutations[bucket_index] = (epoch, permutation)
        return clip_indices[permutation[index_in_epoch]]


def _divide_rounded(numerator: int, denominator: int) -> int:
    return (numerator + denominator // 2) // denominator
