"""ModelConfig's limits, its parameter count and its division of a video into chunks."""

import itertools
import random
from dataclasses import fields, replace

import pytest

from optica import ModelConfig, OpticaTransformer
from tests.utils import sana_fixtures
from tests.utils.common import SMALL_CONFIG, create_random_model

UNLIMITED_TYPES = ("bool", "Literal")
NUMERIC_FIELDS = [
    field.name for field in fields(ModelConfig) if field.type.__name__ not in UNLIMITED_TYPES
]


@pytest.mark.parametrize("value", [10**15, -1, float("nan"), float("inf")])
@pytest.mark.parametrize("name", NUMERIC_FIELDS)
def test_each_numeric_field_rejects_value_outside_its_range(name, value):
    default = getattr(SMALL_CONFIG, name)
    entry = (*default[:-1], value) if isinstance(default, tuple) else value
    with pytest.raises(ValueError, match=rf"{name} must be from \S+ to \S+, not {value}"):
        replace(SMALL_CONFIG, **{name: entry})


@pytest.mark.parametrize(
    "fields_by_name, message",
    [
        ({"temporal_conv": "centered"}, "temporal_conv must be causal or centred"),
        ({"prediction_type": "noise"}, "prediction_type must be x0 or velocity"),
        ({"first_chunk_size": "rest"}, "first_chunk_size must be .* not 'rest'"),
        ({"softmax_layers": (0,) * 257}, "at most 256 entries, not 257"),
        ({"num_attention_heads": 512}, "parameters, and the limit is 100,000,000,000"),
    ],
)
def test_invalid_config_is_rejected(fields_by_name, message):
    with pytest.raises(ValueError, match=message):
        ModelConfig(**fields_by_name)


def test_config_of_largest_public_video_models_is_accepted():
    config = ModelConfig(num_layers=60, num_attention_heads=48, attention_head_dim=128, mlp_ratio=4)
    assert config.parameter_count > 50e9


@pytest.mark.parametrize("seed", range(10))
def test_parameter_count_equals_built_model(seed):
    rng = random.Random(seed)
    size_fields = (
        "num_layers",
        "num_attention_heads",
        "in_channels",
        "out_channels",
        "caption_channels",
    )
    config = ModelConfig(
        **{name: rng.randint(1, 5) for name in size_fields},
        attention_head_dim=rng.choice([6, 16]),
        mlp_ratio=rng.uniform(1, 4),
        patch_size=(1, rng.randint(1, 3), rng.randint(1, 3)),
        temporal_patch=rng.randint(1, 3),
        attention_bias=rng.random() < 0.5,
        residual_head=rng.random() < 0.5,
        softmax_layers=(0,),
    )
    parameters = OpticaTransformer.create_on_meta(config).parameters()
    assert config.parameter_count == sum(parameter.numel() for parameter in parameters)


def test_oversized_config_file_is_rejected_before_model_is_built(tmp_path, monkeypatch):
    create_random_model().save_pretrained(tmp_path)
    sana_fixtures.update_json_file(tmp_path / "config.json", num_layers=100_000)
    monkeypatch.setattr(
        OpticaTransformer, "__init__", lambda *_: pytest.fail("the model was built")
    )
    with pytest.raises(ValueError, match=r"config\.json: num_layers .* to 256, not 100000"):
        OpticaTransformer.from_pretrained(tmp_path)


def test_oversized_flag_is_rejected_before_model_is_built(run_cli, monkeypatch):
    monkeypatch.setattr(
        OpticaTransformer, "__init__", lambda *_: pytest.fail("the model was built")
    )
    result = run_cli("train tiny --out run --model.num-layers 100000")
    assert result.exit_code != 0
    assert "num_layers must be from 1 to 256, not 100000" in result.stderr


@pytest.mark.parametrize(
    "chunk_size, first_chunk_size", [(None, None), *itertools.product([1, 2, 5], [None, 1, 3])]
)
def test_chunks_cover_each_position_once(chunk_size, first_chunk_size):
    config = ModelConfig(chunk_size=chunk_size, first_chunk_size=first_chunk_size)
    for position_count in range(1, 12):
        chunks = config.list_chunks(position_count)
        assert list(itertools.chain(*chunks)) == list(range(position_count))
        max_first_length = first_chunk_size or chunk_size or position_count
        assert len(chunks[0]) == min(position_count, max_first_length)
        assert all(len(chunk) == chunk_size for chunk in chunks[1:-1])
        assert len(chunks[-1]) > 0


@pytest.mark.parametrize(
    "position_count, expected_lengths",
    [(1, [1]), (9, [9]), (19, [19]), (20, [10, 10]), (21, [11, 10]), (39, [19, 10, 10])],
)
def test_first_chunk_absorbs_remainder(position_count, expected_lengths):
    config = ModelConfig(chunk_size=10, first_chunk_size="remainder")
    assert [len(chunk) for chunk in config.list_chunks(position_count)] == expected_lengths
