"""Config parsing and the shape arithmetic of the config dataclasses."""

import pytest

from optica.config.encoding import WAN_VIDEO_COMPRESSION, find_nearest_size
from optica.config.generation import (
    GenerationConfig,
    VideoShape,
    check_frame_count,
    round_up_frame_count,
)
from optica.config.model import ModelConfig
from optica.config.parsing import flatten_dict, merge_dicts, unflatten_dict
from optica.errors import ConfigError


def test_merge_dicts_is_recursive_and_does_not_mutate():
    base = {"video": {"height": 1, "width": 2}, "steps": 3}
    merged = merge_dicts(base, {"video": {"width": 4}, "steps": None})
    assert merged == {"video": {"height": 1, "width": 4}, "steps": None}
    assert base == {"video": {"height": 1, "width": 2}, "steps": 3}


def test_unflatten_dict_inverts_flatten_dict():
    nested = {"video": {"height": 1}, "windows": [2]}
    assert flatten_dict(nested) == {"video.height": 1, "windows": [2]}
    assert unflatten_dict(flatten_dict(nested)) == nested


@pytest.mark.parametrize(
    "aspect_ratio, expected", [(16 / 9, (480, 832)), (9 / 16, (832, 480)), (1.2, (624, 624))]
)
def test_find_nearest_size(aspect_ratio, expected):
    assert find_nearest_size([(480, 832), (832, 480), (624, 624)], aspect_ratio) == expected


def test_nearest_trained_shape_has_longest_length_and_nearest_aspect_ratio():
    config = GenerationConfig(longest=160, other_sizes=((832, 480),))
    actual = config.get_nearest_trained_shape(VideoShape(frames=8, height=64, width=32))
    assert actual == VideoShape(frames=160, height=832, width=480)


def test_round_up_frame_count_returns_next_valid_count():
    config = ModelConfig(temporal_patch=2)
    actual = [round_up_frame_count(count, config, WAN_VIDEO_COMPRESSION) for count in (1, 5, 6)]
    assert actual == [5, 5, 13]
    with pytest.raises(ConfigError, match="try 5 or 13"):
        check_frame_count("frames", 6, config, WAN_VIDEO_COMPRESSION)
