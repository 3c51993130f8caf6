"""Captions are sampled with the probability of their length class."""

from collections import Counter

import numpy as np
import pytest

from optica.data.captions.sampling import sample_caption_index

SAMPLE_COUNT = 5000


@pytest.mark.parametrize(
    "expected", [[1], [0.25, 0.75], [0.1, 0.3, 0.6], [0.05, 0.05, 0.15, 0.15, 0.3, 0.3]]
)
def test_caption_frequencies_match_probabilities(expected):
    rng = np.random.default_rng(0)
    caption_count = len(expected)
    counts = Counter(
        sample_caption_index(caption_count, (0.1, 0.3, 0.6), rng) for _ in range(SAMPLE_COUNT)
    )
    frequencies = [counts[index] / SAMPLE_COUNT for index in range(caption_count)]
    assert frequencies == pytest.approx(expected, abs=0.02)
