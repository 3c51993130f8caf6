"""Gemma 2 runs without attention soft-capping, and embeddings cached with it are never mixed in."""

import json
from contextlib import contextmanager

import pytest
import torch
import transformers
from safetensors.torch import load_file

from optica.encoders import load_text_encoder
from optica.encoders.text import PretrainedTextEncoder
from tests.utils.common import compute_relative_error
from tests.utils.training_runs import run_training
from tests.utils.transformers_fixtures import RED_BALL_TOKEN_IDS, save_gemma
from tests.utils.video_fixtures import (
    make_panning_frames,
    make_prepared_dataset,
    make_tiny_recipe,
    save_video,
)


@pytest.fixture
def gemma_directory(tmp_path):
    """A model whose attention logits exceed the cap, so that soft-capping has an effect."""
    save_gemma(tmp_path / "gemma", initializer_range=1.0, attn_logit_softcapping=0.5)
    save_video(tmp_path / "videos" / "a.mp4", make_panning_frames(0, 12), "a red ball")
    return str(tmp_path / "gemma")


def load_eager_gemma(directory, **config_changes):
    return transformers.AutoModel.from_pretrained(
        directory, attn_implementation="eager", **config_changes
    )


@contextmanager
def encode_as_0_5_0(directory):
    """Apply soft-capping and record no embedding variant, as 0.5.0 does on transformers 5.27."""
    original_init = PretrainedTextEncoder.__init__

    def init_with_softcapping(self, *args, **kwargs):
        original_init(self, *args, **kwargs)
        self._model = load_eager_gemma(directory)
        self.embedding_variant = None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PretrainedTextEncoder, "__init__", init_with_softcapping)
        yield


def read_embedding(dataset, caption):
    return load_file(dataset.directory / caption.shard)[caption.key + "text"]


def train_until(root, step_count):
    changes = {"steps": step_count, "batch_size": 1, "optimizer": {"decay_share": 0}}
    run_recipe = make_tiny_recipe(text_encoder=str(root / "gemma"), **changes)
    return run_training(root / "run", run_recipe, data=root / "data")


def read_accepted_changes(root):
    return json.loads((root / "run" / "run.json").read_text())["accepted"]


@torch.no_grad()
def test_embeddings_ignore_transformers_softcapping_default(gemma_directory):
    uncapped_model = load_eager_gemma(gemma_directory, attn_logit_softcapping=None)
    expected = uncapped_model(RED_BALL_TOKEN_IDS).last_hidden_state[0]
    softcapped = load_eager_gemma(gemma_directory)(RED_BALL_TOKEN_IDS).last_hidden_state[0]
    assert compute_relative_error(softcapped, expected) > 0.01
    assert (
        compute_relative_error(load_text_encoder(gemma_directory).encode("a red ball"), expected)
        < 1e-5
    )


def test_prepare_reencodes_softcapped_captions(gemma_directory, tmp_path):
    with encode_as_0_5_0(gemma_directory):
        old_dataset = make_prepared_dataset(tmp_path, text_encoder=gemma_directory)
    old_clip = old_dataset[0]
    old_embedding = read_embedding(old_dataset, old_clip.captions[0]).clone()
    save_video(tmp_path / "videos" / "b.mp4", make_panning_frames(1, 12), "a ball")
    dataset = make_prepared_dataset(tmp_path, text_encoder=gemma_directory)

    encoder = load_text_encoder(gemma_directory)
    captions = [clip.captions[0] for clip in dataset]
    assert [caption.text for caption in captions] == ["a red ball", "a ball"]
    for caption in captions:
        assert torch.equal(read_embedding(dataset, caption), encoder.encode(caption.text))
    assert dataset[0].shard == old_clip.shard
    assert dataset[0].key == old_clip.key
    # A run that is training on the old table still finds its tensors.
    assert torch.equal(read_embedding(dataset, old_clip.captions[0]), old_embedding)

    pruned_dataset = make_prepared_dataset(tmp_path, {"prune": True}, text_encoder=gemma_directory)
    assert [clip.captions[0] for clip in pruned_dataset] == captions
    assert not (dataset.directory / old_clip.captions[0].shard).exists()


@pytest.mark.slow
def test_resumed_0_5_0_run_records_switch_of_cache(gemma_directory, tmp_path, caplog):
    with encode_as_0_5_0(gemma_directory):
        make_prepared_dataset(tmp_path, text_encoder=gemma_directory)
        train_until(tmp_path, 1)
    caplog.clear()
    assert len(train_until(tmp_path, 2)) == 2
    assert "soft-capping" in caplog.text
    assert "`optica prepare` again" in caplog.text
    assert read_accepted_changes(tmp_path) == []

    make_prepared_dataset(tmp_path, text_encoder=gemma_directory)
    train_until(tmp_path, 3)
    caplog.clear()
    assert len(train_until(tmp_path, 4)) == 4
    assert "soft-capping" not in caplog.text
    [change] = read_accepted_changes(tmp_path)
    assert "after step 2" in change
    assert "soft-capping" in change


@pytest.mark.slow
def test_resumed_0_5_0_run_records_switch_on_index_only_dataset(gemma_directory, tmp_path):
    make_prepared_dataset(tmp_path, {"index_only": True})
    with encode_as_0_5_0(gemma_directory):
        train_until(tmp_path, 1)
    assert len(train_until(tmp_path, 2)) == 2
    [change] = read_accepted_changes(tmp_path)
    assert "soft-capping" in change


@pytest.mark.slow
def test_resume_rejects_switch_to_softcapped_cache(gemma_directory, tmp_path):
    make_prepared_dataset(tmp_path, text_encoder=gemma_directory)
    train_until(tmp_path, 1)
    (tmp_path / "data").rename(tmp_path / "uncapped")
    with encode_as_0_5_0(gemma_directory):
        make_prepared_dataset(tmp_path, text_encoder=gemma_directory)
    with pytest.raises(ValueError, match="change its embedding_variant"):
        train_until(tmp_path, 2)
