"""The pretrained text encoders and the built-in hash encoder."""

import json

import pytest
import torch

from optica.encoders import load_text_encoder
from optica.encoders.text import HashTextEncoder
from tests.utils.common import compute_relative_error
from tests.utils.sana_fixtures import CORRUPTION_KINDS, corrupt_tensor, update_json_file
from tests.utils.transformers_fixtures import (
    RED_BALL_TOKEN_IDS,
    TEXT_MODEL_FACTORIES,
    save_tokenizer,
)


@pytest.fixture
def gemma_directory(tmp_path):
    """A directory with a model and no tokenizer."""
    TEXT_MODEL_FACTORIES["gemma2"]().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("model_name", TEXT_MODEL_FACTORIES)
@torch.no_grad()
def test_saved_encoder_returns_final_hidden_state(model_name, tmp_path):
    model = TEXT_MODEL_FACTORIES[model_name]().eval()
    model.save_pretrained(tmp_path / "original")
    save_tokenizer(tmp_path / "original")
    load_text_encoder(tmp_path / "original").save(tmp_path / "pipeline")
    encoder = load_text_encoder(tmp_path / "pipeline")
    base_model = model.encoder if "t5" in model_name else model.base_model
    expected = base_model(RED_BALL_TOKEN_IDS).last_hidden_state[0]
    assert compute_relative_error(encoder.encode("a red ball"), expected) < 1e-5
    assert encoder.channels == 16
    assert encoder.encode("").shape == (1, 16)


def test_empty_prompt_is_one_token_without_special_tokens(gemma_directory):
    save_tokenizer(gemma_directory, template="$A")
    assert len(load_text_encoder(gemma_directory).encode("")) == 1


@pytest.mark.parametrize("is_pretrained", [True, False], ids=["pretrained", "hash"])
def test_long_prompt_is_truncated_with_warning(is_pretrained, gemma_directory, caplog):
    save_tokenizer(gemma_directory)
    encoder = load_text_encoder(gemma_directory if is_pretrained else "words")
    assert len(encoder.encode("red " * 600)) == 512
    assert "601 tokens" in caplog.text


def test_load_rejects_missing_tokenizer(gemma_directory):
    with pytest.raises(ValueError, match="no tokenizer"):
        load_text_encoder(gemma_directory)


@pytest.mark.parametrize("corruption", CORRUPTION_KINDS)
def test_load_error_names_invalid_tensor(corruption, gemma_directory):
    save_tokenizer(gemma_directory)
    key = corrupt_tensor(gemma_directory, corruption, "model.norm.weight")
    with pytest.raises(ValueError, match=key.removeprefix("model.")):
        load_text_encoder(gemma_directory)


def test_shards_with_nonstandard_names_are_copied_and_fingerprinted(tmp_path):
    source_directory = tmp_path / "source"
    TEXT_MODEL_FACTORIES["gemma2"]().save_pretrained(source_directory, max_shard_size="1KB")
    save_tokenizer(source_directory)
    original_identity = load_text_encoder(source_directory).identity
    for path in source_directory.glob("model-*"):
        path.rename(path.with_name(path.name.replace("-of-", "_of_")))
    index_path = source_directory / "model.safetensors.index.json"
    index_path.write_text(index_path.read_text().replace("-of-", "_of_"))
    load_text_encoder(source_directory).save(tmp_path / "copy")
    assert load_text_encoder(tmp_path / "copy").identity == original_identity
    update_json_file(source_directory / "config.json", hidden_activation="relu")
    assert load_text_encoder(source_directory).identity != original_identity


def test_hash_encoder_embeddings_are_pinned():
    """Stored models and datasets depend on them. SHAKE128 of no bytes begins with 7f 9c."""
    start_embedding, red_embedding = HashTextEncoder().encode("Red!")
    assert "".join(str(int(x > 0)) for x in start_embedding[:16]) == f"{0x7F9C:016b}"
    assert torch.equal(red_embedding, HashTextEncoder().encode("a red ball")[2])
    assert not torch.equal(red_embedding, start_embedding)


def test_hash_encoder_stored_names_are_pinned(tmp_path):
    """Stored models and datasets depend on these strings, whatever the class is called."""
    load_text_encoder("words").save(tmp_path)
    config = json.loads((tmp_path / "text_encoder" / "config.json").read_text())
    assert config == {"_class_name": "Words", "vocabulary": None}
    assert load_text_encoder(tmp_path).identity == "words"


def test_hash_encoder_drops_unknown_words_with_warning(tmp_path, caplog):
    HashTextEncoder(["red", "ball"]).save(tmp_path)
    encoder = load_text_encoder(tmp_path)
    expected = encoder.encode("red ball")
    assert not caplog.records
    assert torch.equal(encoder.encode("red 猫 ball"), expected)
    assert '"猫"' in caplog.text
    assert "knows only: ball, red." in caplog.text
    assert "--model" in caplog.text
