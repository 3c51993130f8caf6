"""Opening and validating prepared datasets, including those of earlier format versions."""

import hashlib
import os
import pickle
import shutil
from dataclasses import replace

import pytest
import torch

from optica.config.encoding import PromptConfig
from optica.data import read_video
from optica.data.dataset import PreparedDataset
from optica.data.manifest import DatasetEncoding, DatasetManifest
from optica.encoders.text import HashTextEncoder
from optica.encoders.vae import IdentityVAE
from optica.errors import DataError
from tests.utils.common import FIXTURES_DIRECTORY
from tests.utils.video_fixtures import (
    decode_identity_latents,
    load_step_samples,
    make_data_loader,
    make_prepared_dataset,
    read_stored_latents,
)

# The encoding of the fixtures dataset-1 and dataset-2.
FIXTURE_ENCODING = DatasetEncoding(vae="pixels", text_encoder="words", height=8, width=8, fps=4)
# The recipe and the video's modification time of the fixture dataset-1-parts.
MULTI_CLIP_OVERRIDES = {
    "video": {"frames": 2, "fps": 32, "height": 8, "width": 8},
    "clips": {"frames": 20},
}
ORIGINAL_MTIME = 1_000_000_000


def open_fixture_dataset(version):
    return PreparedDataset(FIXTURES_DIRECTORY / f"dataset-{version}")


def concatenate_latents(dataset):
    return torch.cat([read_stored_latents(dataset, clip) for clip in dataset], dim=1)


@pytest.mark.parametrize("version, digest", [(1, "d4b4df8dd6fe1b62"), (2, "116a997742562a17")])
def test_stored_dataset_opens_after_pickling(version, digest):
    dataset = pickle.loads(pickle.dumps(open_fixture_dataset(version)))
    dataset.check_compatibility(FIXTURE_ENCODING, frame_count=8)
    [(_, sample)] = load_step_samples(make_data_loader(dataset), step=0)
    # Compare with a digest, because decoding the video again would depend on FFmpeg's version.
    frames = decode_identity_latents(sample.latents)
    assert frames.shape == (8, 8, 8, 3)
    assert hashlib.sha256(frames.numpy().tobytes()).hexdigest().startswith(digest)
    assert torch.equal(sample.text_embedding, HashTextEncoder().encode("a yellow disc"))


@pytest.mark.parametrize("mtime", [ORIGINAL_MTIME, ORIGINAL_MTIME + 1])
def test_v1_migration_encodes_only_changed_video(mtime, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES_DIRECTORY / "dataset-1-parts", tmp_path / "data")
    v1_dataset = PreparedDataset(tmp_path / "data")
    expected = concatenate_latents(v1_dataset)
    video_path = tmp_path / "videos" / "a.mp4"
    video_path.parent.mkdir()
    shutil.copy(FIXTURES_DIRECTORY / "video_edge_cases" / "bt709.mp4", video_path)
    os.utime(video_path, (mtime, mtime))
    video_path.with_suffix(".txt").write_text("another caption")
    # An index-only run in between neither uses nor removes the version 1 latents.
    index_only = make_prepared_dataset(tmp_path, {"index_only": True}, **MULTI_CLIP_OVERRIDES)
    assert not index_only.has_latents

    # The negation distinguishes newly encoded latents from migrated ones.
    original_encode = IdentityVAE.encode
    monkeypatch.setattr(IdentityVAE, "encode", lambda *args: -original_encode(*args))
    if mtime != ORIGINAL_MTIME:
        expected = IdentityVAE().encode(read_video(video_path, fps=32, size=(8, 8))).half()
    migrated = make_prepared_dataset(tmp_path, {"prune": True}, **MULTI_CLIP_OVERRIDES)
    assert len(v1_dataset) == 2
    assert len(migrated) == 3
    assert migrated.manifest.format_version == 2
    assert torch.equal(concatenate_latents(migrated), expected)
    assert not (tmp_path / "data" / "clips").exists()


def test_truncated_clip_table_is_rejected(tmp_path):
    directory = shutil.copytree(FIXTURES_DIRECTORY / "dataset-2", tmp_path / "data")
    os.truncate(directory / "clips.sqlite", 5000)
    with pytest.raises(DataError, match=r"cannot read .*clips\.sqlite.*`optica prepare` again"):
        PreparedDataset(directory)


def test_newer_format_version_is_rejected(tmp_path):
    directory = shutil.copytree(FIXTURES_DIRECTORY / "dataset-2", tmp_path / "data")
    DatasetManifest.read(directory)._replace(format_version=3).write(directory)
    with pytest.raises(ValueError, match="upgrade Optica"):
        PreparedDataset(directory)


def test_encoder_is_compared_by_fingerprint_if_stored():
    moved_vae = replace(FIXTURE_ENCODING, vae="elsewhere", identities={"vae": "pixels"})
    open_fixture_dataset(2).check_compatibility(moved_vae, frame_count=8)
    # Version 1 stored no fingerprints, so the names are compared.
    with pytest.raises(DataError, match="with vae pixels, and the recipe has elsewhere"):
        open_fixture_dataset(1).check_compatibility(moved_vae, frame_count=8)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"identities": {"vae": "3"}}, "another vae than"),
        ({"wording": PromptConfig(instruction="say: ")}, "another wording than"),
        ({"vae_mode": "video"}, "vae_mode image"),
        ({"fps": 8}, "fps 4"),
    ],
)
def test_encoding_mismatch_names_field(changes, message):
    encoding = replace(FIXTURE_ENCODING, **changes)
    with pytest.raises(DataError, match=f"prepared with {message}"):
        open_fixture_dataset(2).check_compatibility(encoding, frame_count=8)


def test_window_longer_than_shortest_clip_is_rejected():
    with pytest.raises(DataError, match="has 8 latent frames, and the recipe requires 40"):
        open_fixture_dataset(2).check_compatibility(FIXTURE_ENCODING, frame_count=40)
