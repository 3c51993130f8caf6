"""A model's fingerprint covers every value, and matches the one that release 0.5.0 stored."""

import json
import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from optica.encoders import load_text_encoder
from optica.encoders.fingerprint import fingerprint_model
from optica.evaluation.scorers.vlm import VlmScorer
from optica.generation.serialization import BUNDLED_MODEL
from optica.preparation.curation.deduplication import ImageEmbedder
from optica.utils.safetensors_io import DIFFUSERS_WEIGHTS_NAME
from tests.utils.sana_fixtures import update_json_file
from tests.utils.transformers_fixtures import (
    CPU,
    edit_last_value,
    save_dinov2,
    save_gemma,
    save_llava,
    save_tokenizer,
)
from tests.utils.video_fixtures import make_panning_frames, make_prepared_dataset, save_video

GENERATE_COMMAND = "generate --prompts prompts.txt --model model --out out --frames 2 --steps 1"


@pytest.fixture
def fingerprint_tensors(tmp_path):
    (tmp_path / "config.json").write_text("{}")

    def save_and_fingerprint(tensors):
        save_file(tensors, tmp_path / "model.safetensors")
        return fingerprint_model(tmp_path / "model.safetensors")

    return save_and_fingerprint


@pytest.fixture
def model_directory(tmp_path):
    (tmp_path / "prompts.txt").write_text("a red ball")
    ignore = shutil.ignore_patterns("distilled")
    return shutil.copytree(BUNDLED_MODEL, tmp_path / "model", ignore=ignore)


@pytest.mark.parametrize("seed", range(8))
def test_fingerprint_detects_edit_to_any_value(seed, fingerprint_tensors):
    rng = random.Random(seed)
    shape = [rng.randint(2, 30) for _ in range(1 + seed % 4)]
    tensors = {"weight": torch.randn(shape), "scalar": torch.tensor(2.0), "empty": torch.ones(0)}
    original = fingerprint_tensors(tensors)
    tensors["weight"].view(-1)[rng.randrange(tensors["weight"].numel())] += 1
    assert fingerprint_tensors(tensors) != original


def test_fingerprint_detects_edit_at_end_of_large_tensor(fingerprint_tensors):
    weight = torch.zeros(2049, 2048, dtype=torch.bfloat16)
    original = fingerprint_tensors({"weight": weight})
    weight[-1, -1] = 1
    assert fingerprint_tensors({"weight": weight}) != original


def test_fingerprint_ignores_common_key_prefix(fingerprint_tensors):
    tensors = {"q": torch.randn(4, 4), "k": torch.randn(4, 4)}
    prefixed_tensors = {f"model.{key}": tensor for key, tensor in tensors.items()}
    assert fingerprint_tensors(prefixed_tensors) == fingerprint_tensors(tensors)


def test_fingerprint_detects_swapped_tensors(fingerprint_tensors):
    q = torch.randn(4, 4)
    k = torch.randn(4, 4)
    assert fingerprint_tensors({"q": k, "k": q}) != fingerprint_tensors({"q": q, "k": k})


def test_fingerprint_value_is_pinned(tmp_path):
    """Stored datasets and runs depend on it."""
    (tmp_path / "config.json").write_text('{"z_dim": 16, "_diffusers_version": "1"}')
    weights_path = tmp_path / "model.safetensors"
    save_file({"a": torch.arange(900.0).view(3, 300) / 7, "b": torch.tensor(2.0)}, weights_path)
    assert fingerprint_model(weights_path, [1, 2]) == "4e5b8a75e1154b2028b0-36bb5b94fd3062f5886a"


def test_text_encoder_identity_covers_vocabulary(tmp_path):
    save_gemma(tmp_path)
    identities = set()
    for last_word in ("cat", "dog"):
        save_tokenizer(tmp_path, words=("a", "red", "ball", last_word))
        identities.add(load_text_encoder(tmp_path).identity)
    assert len(identities) == 2


def test_scorer_name_covers_weights(tmp_path):
    save_llava(tmp_path)
    original = VlmScorer(str(tmp_path), CPU).name
    edit_last_value(tmp_path)
    assert VlmScorer(str(tmp_path), CPU).name != original


@pytest.mark.slow
def test_edited_weights_invalidate_evaluation_cache(run_cli, model_directory):
    command = "evaluate model --clips 2 --frames 2 --height 16 --width 16 --steps 1 --device cpu"
    for _ in range(2):
        assert run_cli(command).exit_code == 0
        edit_last_value(model_directory / "transformer", DIFFUSERS_WEIGHTS_NAME)
    assert len(list(Path("evaluation/measured").glob("*/0.json"))) == 2


@pytest.mark.parametrize("component", ["transformer", "text_encoder"])
def test_batch_resume_rejects_edited_model(component, run_cli, model_directory):
    assert run_cli(GENERATE_COMMAND).exit_code == 0
    if component == "transformer":
        edit_last_value(model_directory / "transformer", DIFFUSERS_WEIGHTS_NAME)
    else:
        update_json_file(model_directory / "text_encoder" / "config.json", vocabulary=["ball"])
    result = run_cli(GENERATE_COMMAND)
    assert result.exit_code == 1
    assert "have weights" in result.stderr


def test_batch_resume_accepts_0_5_0_fingerprint(run_cli, model_directory):
    run_cli(GENERATE_COMMAND)
    settings_path = Path("out/settings.json")
    fingerprint = fingerprint_model(model_directory / "transformer" / DIFFUSERS_WEIGHTS_NAME)
    sampled_hash, _ = fingerprint.split("-")
    update_json_file(settings_path, weights=sampled_hash)
    assert "1 already existed" in run_cli(GENERATE_COMMAND).stdout


def test_prepare_accepts_0_5_0_fingerprints(tmp_path, monkeypatch):
    save_video(tmp_path / "videos" / "a.mp4", make_panning_frames(0, 12))
    save_gemma(tmp_path / "gemma", attn_logit_softcapping=None)
    save_dinov2(tmp_path / "dinov2")
    recipe_changes = {"text_encoder": str(tmp_path / "gemma"), "curate": True}
    recipe_changes["curation"] = {"embedder": str(tmp_path / "dinov2")}
    make_prepared_dataset(tmp_path, **recipe_changes)
    index_path = tmp_path / "data" / "index.json"
    index = json.loads(index_path.read_text())
    identities = index["encoding"]["identities"]
    identities["text_encoder"] = identities["text_encoder"].split("-")[0]
    index_path.write_text(json.dumps(index))
    with closing(sqlite3.connect(tmp_path / "data" / "ledger.sqlite")) as database, database:
        database.execute("UPDATE measures SET embedder = substr(embedder, 1, 20)")

    monkeypatch.setattr(
        ImageEmbedder, "__call__", lambda *_: pytest.fail("a video was scored again")
    )
    assert len(make_prepared_dataset(tmp_path, **recipe_changes)) == 1
    edit_last_value(tmp_path / "gemma")
    with pytest.raises(ValueError, match="another text_encoder"):
        make_prepared_dataset(tmp_path, **recipe_changes)
