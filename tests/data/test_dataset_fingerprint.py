"""A dataset's fingerprint covers every clip, and matches the one that release 0.5.0 stored."""

import json
import random
import shutil
import sqlite3
from contextlib import closing

import pytest
from PIL import Image

from optica.data.clip_table import CLIP_TABLE_SCHEMA, store_summary
from optica.data.dataset import PreparedDataset
from optica.data.manifest import DatasetManifest
from optica.evaluation.clips import DatasetClips
from tests.utils.common import FIXTURES_DIRECTORY
from tests.utils.training_runs import run_training
from tests.utils.video_fixtures import (
    make_panning_frames,
    make_prepared_dataset,
    make_tiny_recipe,
    save_video,
)

SHORT_CLIPS = {"video": {"frames": 2, "height": 16, "width": 16}, "clips": {"frames": 2}}


def prepare_index(root):
    return make_prepared_dataset(root, {"index_only": True}, **SHORT_CLIPS)


def train_until(root, step_count):
    run_recipe = make_tiny_recipe(
        **SHORT_CLIPS, steps=step_count, batch_size=1, optimizer={"decay_share": 0}
    )
    return run_training(root / "run", run_recipe, data=root / "data")


def execute_sql(directory, statement, *values):
    with closing(sqlite3.connect(directory / "clips.sqlite")) as connection, connection:
        connection.execute(statement, values)


@pytest.fixture
def large_dataset(tmp_path):
    """3,000 clips, so release 0.5.0 sampled the even rows. Row 1 is the only clip of b.mp4."""
    for name, clip_count in {"a": 1, "b": 1, "c": 2998}.items():
        frames = make_panning_frames(0, 2 * clip_count, (16, 16), speed=0)
        save_video(tmp_path / "videos" / f"{name}.mp4", frames, preset="ultrafast")
    dataset = prepare_index(tmp_path)
    assert (len(dataset), dataset[1].video) == (3000, "b.mp4")
    return dataset


@pytest.mark.slow
def test_changed_caption_invalidates_evaluation_and_resume(large_dataset, tmp_path):
    def get_evaluation_key():
        return DatasetClips(tmp_path / "data", count=2, seed=0, frame_count=2, fps=16).identity

    original_key = get_evaluation_key()
    train_until(tmp_path, 1)
    prepare_index(tmp_path)
    assert get_evaluation_key() == original_key
    (tmp_path / "videos" / "b.txt").write_text("another caption")
    prepare_index(tmp_path)
    assert get_evaluation_key() != original_key
    with pytest.raises(ValueError, match="change its data from fingerprint"):
        train_until(tmp_path, 2)


@pytest.mark.parametrize("index_only", [False, True])
def test_same_size_file_replacement_changes_fingerprint(index_only, tmp_path):
    videos = tmp_path / "videos"
    videos.mkdir()
    (videos / "a.txt").write_text("a square")
    fingerprints = set()
    for color in ("red", "blue"):
        Image.new("RGB", (24, 16), color).save(videos / "a.bmp")
        fingerprints.add(
            make_prepared_dataset(tmp_path, {"index_only": index_only}).read_fingerprint()
        )
    assert len(fingerprints) == 2


def test_stored_fingerprint_is_read_without_table_scan(large_dataset):
    expected = large_dataset.read_fingerprint()
    execute_sql(large_dataset.directory, "UPDATE clips SET captions = 'not JSON'")
    assert PreparedDataset(large_dataset.directory).read_fingerprint() == expected


@pytest.mark.slow
def test_0_5_0_run_resumes_with_full_fingerprint(large_dataset, tmp_path):
    train_until(tmp_path, 1)
    execute_sql(large_dataset.directory, "DROP TABLE fingerprint")
    manifest_path = tmp_path / "run" / "run.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["identities"]["data"] = manifest["identities"]["data"].split("-")[0]
    manifest_path.write_text(json.dumps(manifest))
    assert len(train_until(tmp_path, 2)) == 2

    shutil.copytree(tmp_path / "run", tmp_path / "resumed")
    prepare_index(tmp_path)  # which stores the fingerprint, and changes no clip
    assert len(train_until(tmp_path, 3)) == 3
    assert json.loads(manifest_path.read_text())["accepted"] == []

    shutil.copytree(tmp_path / "resumed", tmp_path / "run", dirs_exist_ok=True)
    (tmp_path / "videos" / "b.txt").write_text("another caption")
    prepare_index(tmp_path)
    with pytest.raises(ValueError, match="change its data from fingerprint"):
        train_until(tmp_path, 4)


def write_table_of_0_5_0(directory, row_count):
    DatasetManifest("videos").write(directory)
    captions = json.dumps([["the longer caption", None, "2/"], ["短い", None, "1/"]])
    rows = [(row, f"{row}.mp4", 100 + row, captions) for row in range(row_count)]
    with closing(sqlite3.connect(directory / "clips.sqlite")) as connection, connection:
        connection.executescript(CLIP_TABLE_SCHEMA)
        connection.executemany(
            "INSERT INTO clips VALUES (?, ?, ?, 0, 8, 0, 1.5, NULL, '', ?)", rows
        )
        store_summary(connection, fps=16, sizes=None)


def test_first_hash_matches_0_5_0_fingerprint(tmp_path):
    write_table_of_0_5_0(tmp_path, row_count=5000)
    directories = FIXTURES_DIRECTORY / "dataset-1", FIXTURES_DIRECTORY / "dataset-2", tmp_path
    first_hashes = [
        PreparedDataset(directory).read_fingerprint().split("-")[0] for directory in directories
    ]
    assert first_hashes == ["398b782a79824b694f1d", "fb02332f7f1a0a845327", "6996bd1c02da269418df"]


def test_edit_to_any_column_changes_fingerprint(tmp_path):
    write_table_of_0_5_0(tmp_path, row_count=5000)
    rng = random.Random(0)
    edits = {"video": "x.mp4", "bytes": 1, "start": 1, "frames": 9, "still": 1, "aspect": 2.0}
    edits |= {"key": "digest/", "captions": '[["x", null, "3/"]]'}
    fingerprints = {PreparedDataset(tmp_path).read_fingerprint()}
    for column, value in edits.items():
        row = rng.randrange(5000)
        execute_sql(tmp_path, f"UPDATE clips SET {column} = ? WHERE id = ?", value, row)
        fingerprints.add(PreparedDataset(tmp_path).read_fingerprint())
    assert len(fingerprints) == 1 + len(edits)
