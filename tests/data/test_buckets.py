"""The sizes of aspect ratio buckets, and the selection among them."""

import random

import pytest

from optica.config.encoding import find_nearest_size
from optica.data.buckets import compute_bucket_sizes

LANDSCAPE = (480, 832)
PORTRAIT = (832, 480)
SQUARE = (624, 624)


def test_default_buckets_add_portrait_and_square():
    sizes = compute_bucket_sizes(LANDSCAPE, aspect_ratios=None, multiple=(16, 16))
    assert sizes == [LANDSCAPE, PORTRAIT, SQUARE]


@pytest.mark.parametrize("aspect_ratios", [None, ()])
def test_square_base_size_has_one_bucket(aspect_ratios):
    assert compute_bucket_sizes((64, 64), aspect_ratios, multiple=(8, 8)) == [(64, 64)]


@pytest.mark.parametrize(
    "aspect_ratio, expected",
    [(2.4, LANDSCAPE), (4 / 3, LANDSCAPE), (1.1, SQUARE), (9 / 16, PORTRAIT)],
)
def test_nearest_bucket_is_selected(aspect_ratio, expected):
    assert find_nearest_size([LANDSCAPE, PORTRAIT, SQUARE], aspect_ratio) == expected


@pytest.mark.parametrize("seed", range(20))
def test_bucket_sizes_are_aligned_with_similar_area(seed):
    rng = random.Random(seed)
    height_multiple = rng.choice([8, 16])
    width_multiple = rng.choice([8, 16, 32])
    base_height = height_multiple * rng.randint(8, 40)
    base_width = width_multiple * rng.randint(8, 40)
    sizes = compute_bucket_sizes(
        (base_height, base_width),
        aspect_ratios=[2 ** rng.uniform(-1, 1) for _ in range(9)],
        multiple=(height_multiple, width_multiple),
    )
    assert sizes[0] == (base_height, base_width)
    assert len({width / height for height, width in sizes}) == len(sizes)
    for height, width in sizes:
        assert height % height_multiple == 0
        assert width % width_multiple == 0
        assert height * width == pytest.approx(base_height * base_width, rel=0.2)
