"""A dataset for which Optica 0.5.0 decoded wrong frames. tests/fixtures/README.md describes it."""

import os
import shutil

import pytest

from optica.data.dataset import PreparedDataset
from optica.preparation import probe
from optica.preparation.curation import frame_metrics
from tests.utils.common import FIXTURES_DIRECTORY
from tests.utils.video_fixtures import (
    decode_identity_latents,
    get_frame_numbers,
    load_step_samples,
    make_data_loader,
    make_prepared_dataset,
    read_stored_latents,
)

VIDEO = {"frames": 8, "height": 8, "width": 8}
CURATION = dict.fromkeys(["cut_ratio", "min_sharpness", "min_motion", "min_quality", "embedder"])
RECIPE = {"video": VIDEO, "curate": True, "curation": CURATION, "clips": {"aspects": []}}
PREPARED_MTIME = 1_000_000_000


@pytest.fixture
def old_dataset(tmp_path):
    shutil.copytree(FIXTURES_DIRECTORY / "dataset-2-misread", tmp_path, dirs_exist_ok=True)
    for path in (tmp_path / "videos").iterdir():
        os.utime(path, (PREPARED_MTIME, PREPARED_MTIME))
    return PreparedDataset(tmp_path / "data")


def get_frames_by_video(dataset):
    return {
        clip.video: decode_identity_latents(read_stored_latents(dataset, clip)) for clip in dataset
    }


def record_names(monkeypatch, module, function_name):
    """Return a list of the file names that the worker function is called with."""
    names = []
    function = getattr(module, function_name)

    def record_name(video_directory, fps, task):
        names.append(task.name)
        return function(video_directory, fps, task)

    monkeypatch.setattr(module, function_name, record_name)
    return names


def test_old_dataset_trains_as_stored(old_dataset):
    frames = get_frames_by_video(old_dataset)
    assert len(frames["extra.webm"]) == 10
    assert len(frames["animated.webp"]) == 1
    assert frames["alpha.webm"][:, 4, 7].max() <= 2
    assert len(load_step_samples(make_data_loader(old_dataset, batch_size=3, **RECIPE), 0)) == 3


def test_prepare_reprocesses_only_misread_files(
    old_dataset, tmp_path, pop_encoder_calls, monkeypatch
):
    scored_names = record_names(monkeypatch, frame_metrics, "score_segment")
    frames = get_frames_by_video(make_prepared_dataset(tmp_path, **RECIPE))
    assert frames["alpha.webm"][:, 4, 7].min() >= 253
    for name in ("animated.webp", "exact.mp4", "extra.webm"):
        assert get_frame_numbers(frames[name]) == [0, 1, 2, 3, 4, 5, 6, 7, 0]
    assert sorted(scored_names) == ["alpha.webm", "animated.webp", "extra.webm"]
    assert pop_encoder_calls() == (3, [])
    # A run that opened the old index still finds its tensors.
    assert len(get_frames_by_video(old_dataset)["extra.webm"]) == 10


def test_old_files_are_probed_again_once(old_dataset, tmp_path, monkeypatch):
    probed_names = record_names(monkeypatch, probe, "_probe_file")
    for _ in range(2):
        make_prepared_dataset(tmp_path, **RECIPE)
    assert sorted(probed_names) == ["alpha.webm", "animated.webp", "exact.mp4", "extra.webm"]


def test_version_1_latents_of_misread_file_are_not_migrated(
    tmp_path, pop_encoder_calls, monkeypatch
):
    monkeypatch.setattr("optica.data.io.probe._is_decoding_revised", lambda *_: True)
    shutil.copytree(FIXTURES_DIRECTORY / "dataset-1-parts", tmp_path / "data")
    video_directory = tmp_path / "videos"
    video_directory.mkdir()
    shutil.copy(FIXTURES_DIRECTORY / "video_edge_cases" / "bt709.mp4", video_directory / "a.mp4")
    os.utime(video_directory / "a.mp4", (PREPARED_MTIME, PREPARED_MTIME))
    (video_directory / "a.txt").write_text("a")
    make_prepared_dataset(tmp_path, video=VIDEO | {"frames": 2, "fps": 32}, clips={"frames": 20})
    assert pop_encoder_calls() == (3, ["a"])
