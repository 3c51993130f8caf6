"""The interface of a per-frame quality scorer."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

# From uint8 (F, H, W, 3) frames and their prompt to (F,) scores.
type ScoreFunction = Callable[[Tensor, str], Tensor]


class FrameScorer(Protocol):
    """A named `ScoreFunction`."""

    name: str  # part of the result cache's key, so scorers that differ must have different names

    def __call__(self, frames: Tensor, prompt: str) -> Tensor:
        """Score uint8 (F, H, W, 3) frames from 0 to 1, as (F,) on the CPU. Higher is better."""
