"""The division of a video into chunks.

Lengths here are in positions. A position is one token's extent in time: `temporal_patch` latent
frames.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from optica.config.model import ModelConfig
from optica.model.kv_cache import AttentionWindow


@dataclass(frozen=True)
class Timeline:
    """A video's chunks: those of its conditioning prefix, and then those to generate.

    Attributes:
        config: The model's config, which gives the chunk size.
        position_count: The total length, including the prefix.
        first_chunk_length: The first chunk's length, which may differ from the chunk size.
        prefix_length: The length of the conditioning prefix, which ends at a chunk boundary.
        window: The sliding attention window, or None if the video fits in it.
    """

    config: ModelConfig
    position_count: int
    first_chunk_length: int
    prefix_length: int = 0
    window: AttentionWindow | None = None

    @classmethod
    def from_position_count(cls, config: ModelConfig, position_count: int) -> Self:
        """Create the timeline of a video that has no conditioning prefix."""
        return cls(config, position_count, config.get_first_chunk_length(position_count))

    def with_window(self, window_length: int, anchor: bool) -> Self:
        """Return a copy in which a chunk and its history cover at most `window_length`."""
        if window_length >= self.position_count:
            return replace(self, window=None)
        return replace(self, window=AttentionWindow(window_length, anchor))

    def get_min_window_length(self, anchor: bool) -> int:
        """Return the shortest valid window, which is the full video for a bidirectional model."""
        if self.config.chunk_size is None:
            return self.position_count
        return AttentionWindow.get_min_position_count(
            self.config.chunk_size, self.first_chunk_length, anchor
        )

    @property
    def max_attended_length(self) -> int:
        """The maximum length of a chunk and its history, which sizes the KV cache."""
        return self.position_count if self.window is None else self.window.position_count

    @property
    def generated_frame_count(self) -> int:
        """The number of latent frames after the prefix."""
        return (self.position_count - self.prefix_length) * self.config.temporal_patch

    @property
    def generated_chunk_count(self) -> int:
        """The number of chunks after the prefix."""
        later_chunk_count = len(self._get_later_chunk_starts())
        return later_chunk_count if self.prefix_length > 0 else later_chunk_count + 1

    @property
    def last_chunk_start(self) -> int:
        """The first position of the last chunk."""
        starts = self._get_later_chunk_starts()
        return starts[-1] if starts else 0

    def iterate_chunks(self) -> Iterator[range]:
        """Yield each chunk's positions, including the chunks of the prefix."""
        return self.config.iterate_chunks(self.position_count, self.first_chunk_length)

    def iterate_generated_frame_counts(self) -> Iterator[int]:
        """Yield the number of latent frames in each chunk after the prefix."""
        for chunk in self.iterate_chunks():
            if chunk.start >= self.prefix_length:
                yield len(chunk) * self.config.temporal_patch

    def _get_later_chunk_starts(self) -> range:
        """Return the start of each generated chunk that has a history, in constant time."""
        first_start = self.prefix_length or self.first_chunk_length
        return range(first_start, self.position_count, self.config.chunk_size or 1)
