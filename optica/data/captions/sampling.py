"""Random selection among a clip's captions, weighted by their length."""

import numpy as np

CaptionProbabilities = tuple[float, float, float]  # of a short, a medium and a long caption


def sample_caption_index(
    caption_count: int, probabilities: CaptionProbabilities, rng: np.random.Generator
) -> int:
    """Sample an index into captions that are sorted by length.

    Each third of the index range has one of `probabilities`, and is uniform within itself.
    """
    quantile = np.interp(rng.random(), np.cumsum([0, *probabilities]), [0, 1 / 3, 2 / 3, 1])
    return min(int(quantile * caption_count), caption_count - 1)
