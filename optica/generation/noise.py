"""Gaussian noise for sampling, from seeds or generators."""

import operator
from collections.abc import Iterable, Sequence

import torch
from torch import Generator, Tensor

from optica.errors import ConfigError
from optica.generation.timeline import Timeline

Seeds = int | Sequence[int] | None
Generators = Generator | Sequence[Generator] | None


def check_seed(seed: int) -> None:
    """Raise a ConfigError unless `seed` fits an unsigned 64-bit integer."""
    if not 0 <= seed < 2**64:
        raise ConfigError(f"seed must be from 0 to 2**64 - 1, not {seed}")


class NoiseSampler:
    """A source of noise with one generator for the batch, or one for each sample.

    Args:
        batch_size: The number of videos.
        seed: A seed for each video, or the first video's, from which the others count up.
        generator: An alternative to `seed`. With neither, torch's global CPU generator is used.
    """

    def __init__(
        self, batch_size: int, *, seed: Seeds = None, generator: Generators = None
    ) -> None:
        if seed is not None:
            if generator is not None:
                raise ConfigError("pass seed or generator, not both")
            seeds = seed if isinstance(seed, Sequence) else range(seed, seed + batch_size)
            generator = [_create_generator(sample_seed) for sample_seed in seeds]
        if isinstance(generator, Sequence) and len(generator) != batch_size:
            raise ConfigError(
                f"a batch of {batch_size} videos requires {batch_size} seeds or generators, "
                f"not {len(generator)}"
            )
        self._batch_size = batch_size
        self._generators = list(generator) if isinstance(generator, Sequence) else [generator]
        for value in self._generators:
            if not isinstance(value, Generator | None):
                raise ConfigError(
                    f"generator must be a torch.Generator or a list of them, not {value!r}"
                )

    def sample_frames(self, channels: int, frame_count: int, height: int, width: int) -> Tensor:
        """Sample (B, C, frames, H, W) noise, on the generators' device.

        The order is frame-major, so a longer video's noise starts with a shorter one's.
        """
        return self._sample_normal(frame_count, channels, height, width).transpose(1, 2)

    def sample_chunks(self, timeline: Timeline, shape: Sequence[int]) -> Iterable[Tensor]:
        """Sample the initial noise of each generated chunk. For a causal model, this is lazy.

        Args:
            timeline: The video's chunks.
            shape: (B, C, latent frames, H, W), of all generated chunks together.
        """
        _, channels, frame_count, height, width = shape
        if timeline.config.chunk_size is None:
            # Channel-major, as in diffusers, so that a seed gives the same video in both.
            return [self._sample_normal(channels, frame_count, height, width)]
        return (
            self.sample_frames(channels, chunk_frame_count, height, width)
            for chunk_frame_count in timeline.iterate_generated_frame_counts()
        )

    def _sample_normal(self, *sample_shape: int) -> Tensor:
        shape = (self._batch_size // len(self._generators), *sample_shape)
        batches = []
        for generator in self._generators:
            device = "cpu" if generator is None else generator.device
            batches.append(torch.randn(shape, generator=generator, device=device))
        return torch.cat(batches)


def split_into_chunks(noise: Tensor, timeline: Timeline) -> Sequence[Tensor]:
    """Split (B, C, latent frames, H, W) noise into a view for each generated chunk."""
    return noise.split(list(timeline.iterate_generated_frame_counts()), dim=2)


def _create_generator(seed: int) -> Generator:
    check_seed(seed)
    return Generator().manual_seed(operator.index(seed))
