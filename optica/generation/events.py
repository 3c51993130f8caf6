"""The events with which a rollout reports its progress."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class StepQueued:
    """A denoising step was queued on the device. A consumer can now poll its asynchronous work.

    Attributes:
        is_computed: For each video, false if the step cache replaced the model's prediction.
        is_guided: Whether the step ran a pass on the negative prompts.
    """

    is_computed: tuple[bool, ...] = ()
    is_guided: bool = False


@dataclass(frozen=True)
class ChunkDenoised:
    """A chunk's last step was queued. Work on the current stream can read `latents`."""

    latents: Tensor  # (B, C, latent frames, H, W)


RolloutEvent = StepQueued | ChunkDenoised


def iterate_chunk_latents(events: Iterator[RolloutEvent]) -> Iterator[Tensor]:
    """Yield the latents of each denoised chunk, and skip the other events."""
    for event in events:
        if isinstance(event, ChunkDenoised):
            yield event.latents
