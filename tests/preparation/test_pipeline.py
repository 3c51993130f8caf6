"""`optica prepare` without curation: exclusions, incremental encoding, pruning and recovery."""

import os
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors import safe_open

from optica import OpticaPipeline
from optica.data import read_video
from optica.data.dataset import PreparedDataset
from optica.encoders import load_vae
from optica.encoders.vae import IdentityVAE
from optica.errors import DataError, DiskFullError
from optica.preparation.database import translate_database_errors
from tests.utils import sana_fixtures
from tests.utils.common import FIXTURES_DIRECTORY, compute_relative_error
from tests.utils.video_fixtures import (
    TINY_RECIPE_FLAGS,
    decode_identity_latents,
    load_step_samples,
    make_data_loader,
    make_panning_frames,
    make_prepared_dataset,
    read_report_rows,
    read_stored_latents,
    save_video,
)

CLIP_SIZE = (16, 24)  # of the tiny recipe
PREPARE_FLAGS = f"{TINY_RECIPE_FLAGS} --workers 0"


def count_cached_tensors(root):
    return sum(len(safe_open(path, "pt").keys()) for path in root.glob("data/shards/*"))


def read_all_latents(dataset):
    return [read_stored_latents(dataset, clip).clone() for clip in dataset]


@pytest.mark.parametrize("options", [{"workers": 2}, {"index_only": True}])
def test_unusable_files_are_excluded_with_reason(options, tmp_path):
    directory = tmp_path / "videos"
    save_video(directory / "valid.mp4", make_panning_frames(0, 12))
    save_video(directory / "uncaptioned.mp4", make_panning_frames(1, 12), caption="")
    for name in ("zero_bytes.mp4", "truncated.mkv", "too_short.mp4", "audio_only.mp4"):
        shutil.copy(FIXTURES_DIRECTORY / "video_edge_cases" / name, directory)
        (directory / name).with_suffix(".txt").write_text("a")
    os.mkfifo(directory / "fifo.mp4")
    (directory / "text.png").write_text("not an image")
    (directory / os.fsdecode(b"caf\xe9.mp4")).touch()
    (directory / "metadata.csv").write_text("file_name,text\nabsent.mp4,a")

    dataset = make_prepared_dataset(tmp_path, options)

    assert [(clip.video, clip.frames) for clip in dataset] == [("valid.mp4", 12)]
    expected_prefixes = {
        "valid.mp4": "kept",
        "uncaptioned.mp4": "no caption",
        "zero_bytes.mp4": "unreadable: the file is empty",
        "truncated.mkv": "unreadable: it is truncated",
        "too_short.mp4": "too short: it is too short: it has 2 frames",
        "audio_only.mp4": "unreadable: it has no video stream",
        "text.png": "unreadable: it is damaged",
        "caf\\udce9.mp4": "unreadable: the file name is not UTF-8",
        "fifo.mp4": "missing",
        "absent.mp4": "missing",
    }
    rows = {row["file"]: f"{row['verdict']}: {row['reason']}" for row in read_report_rows(tmp_path)}
    assert rows.keys() == expected_prefixes.keys()
    for name, prefix in expected_prefixes.items():
        assert rows[name].startswith(prefix)


def test_corrupt_packets_exclude_only_nearby_clips(tmp_path):
    path = save_video(tmp_path / "videos" / "a.mp4", make_panning_frames(0, 240, speed=4), g=20)
    content = bytearray(path.read_bytes())
    offset = content.index(b"moov") // 2
    content[offset : offset + 400] = b"\xff" * 400
    path.write_bytes(content)
    dataset = make_prepared_dataset(tmp_path, clips={"frames": 40})
    statuses = [row["verdict"] for row in read_report_rows(tmp_path)]
    assert 3 <= len(dataset) < 6
    assert statuses.count("kept") == len(dataset)
    assert set(statuses) == {"kept", "unreadable"}


def test_clips_of_long_video_cover_every_frame(tmp_path, monkeypatch):
    monkeypatch.setattr("optica.preparation.encode.MAX_FRAMES_PER_TASK", 32)
    path = save_video(tmp_path / "videos" / "long.mp4", make_panning_frames(0, 153), rate=25, g=20)
    dataset = make_prepared_dataset(tmp_path, clips={"frames": None})
    assert len(dataset) == 10
    assert {clip.frames for clip in dataset} == {9, 10}
    frames = decode_identity_latents(torch.cat(read_all_latents(dataset), dim=1))
    assert torch.equal(frames, read_video(path, size=CLIP_SIZE))


def test_interrupted_run_resumes_with_remaining_clips(
    video_directory, tmp_path, pop_encoder_calls, monkeypatch
):
    encoded_clips = []
    encode_frames = IdentityVAE.encode

    def interrupt_fourth_clip(vae, frames):
        if len(encoded_clips) == 3:
            raise KeyboardInterrupt
        encoded_clips.append(frames)
        return encode_frames(vae, frames)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(IdentityVAE, "encode", interrupt_fourth_clip)
        make_prepared_dataset(tmp_path)
    with pytest.raises(DataError, match="run `optica prepare` to completion"):
        PreparedDataset(tmp_path / "data")
    pop_encoder_calls()
    save_video(video_directory / "g.mp4", make_panning_frames(7, 12))
    assert len(make_prepared_dataset(tmp_path)) == 7
    assert pop_encoder_calls() == (4, list("abcdefg"))


def test_only_changed_content_is_encoded_again(video_directory, tmp_path, pop_encoder_calls):
    make_prepared_dataset(tmp_path)
    pop_encoder_calls()
    (video_directory / "b.txt").write_text("changed")
    changed_path = save_video(video_directory / "c.mp4", make_panning_frames(8, 12))
    (video_directory / "d.mp4").rename(video_directory / "d.mov")
    dataset = make_prepared_dataset(tmp_path, {"prune": True})
    assert pop_encoder_calls() == (1, ["changed"])
    assert count_cached_tensors(tmp_path) == 12
    clip = next(clip for clip in dataset if clip.video == "c.mp4")
    frames = decode_identity_latents(read_stored_latents(dataset, clip))
    assert torch.equal(frames, read_video(changed_path, size=CLIP_SIZE))


def test_unused_tensors_are_deleted_only_by_prune(
    video_directory, tmp_path, pop_encoder_calls, run_cli
):
    save_video(tmp_path / "disk" / "g.mp4", make_panning_frames(7, 12))
    (video_directory / "mount").symlink_to(tmp_path / "disk")
    original_dataset = make_prepared_dataset(tmp_path)
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    (video_directory / "b.txt").write_text("changed")
    (video_directory / "c.mp4").unlink()
    command = f"prepare videos --output data {PREPARE_FLAGS}"
    stdout = run_cli(command).stdout
    assert "until --prune removes them: 2 clips and 3 captions" in stdout
    assert re.search("Excluded 'mount': .*link", stdout)
    assert len(make_prepared_dataset(tmp_path, {"index_only": True})) == 5
    assert len(load_step_samples(make_data_loader(original_dataset, batch_size=7), 0)) == 7
    with pytest.raises(DataError, match="prepared again while this run began"):
        load_step_samples(make_data_loader(original_dataset, workers=1), 0)

    (tmp_path / "unmounted").rename(tmp_path / "disk")
    pop_encoder_calls()
    assert "until --prune" in run_cli(f"{command} --prune --dry-run").stdout
    assert "Removed as unused: 1 clips and 2 captions" in run_cli(f"{command} --prune").stdout
    assert pop_encoder_calls() == (0, [])
    assert count_cached_tensors(tmp_path) == 12
    pruned_dataset = PreparedDataset(tmp_path / "data")
    assert len(load_step_samples(make_data_loader(pruned_dataset, batch_size=6), 0)) == 6


@pytest.mark.parametrize("is_truncated", [True, False], ids=["truncated", "deleted"])
def test_lost_shard_is_encoded_again(is_truncated, video_directory, tmp_path, pop_encoder_calls):
    dataset = make_prepared_dataset(tmp_path)
    expected_latents = read_all_latents(dataset)
    shard_name = dataset[0].shard
    lost_clip_count = sum(clip.shard == shard_name for clip in dataset)
    if is_truncated:
        os.truncate(dataset.directory / shard_name, 3000)
    else:
        (dataset.directory / shard_name).unlink()
    pop_encoder_calls()
    dataset = make_prepared_dataset(tmp_path)
    assert pop_encoder_calls().clip_count == lost_clip_count
    torch.testing.assert_close(read_all_latents(dataset), expected_latents, rtol=0, atol=0)


def test_corrupt_database_is_rebuilt_without_encoding(video_directory, tmp_path, pop_encoder_calls):
    expected_latents = read_all_latents(make_prepared_dataset(tmp_path))
    database_path = tmp_path / "data" / "ledger.sqlite"
    database_path.write_bytes(b"x" * 5000)
    with pytest.raises(DataError, match=r"remove ledger\.sqlite"):
        make_prepared_dataset(tmp_path)
    database_path.unlink()
    pop_encoder_calls()
    dataset = make_prepared_dataset(tmp_path)
    assert pop_encoder_calls().clip_count == 0
    torch.testing.assert_close(read_all_latents(dataset), expected_latents, rtol=0, atol=0)


def test_full_database_raises_disk_full_error(tmp_path):
    with closing(sqlite3.connect(tmp_path / "small.sqlite")) as connection:
        connection.execute("PRAGMA max_page_count = 1")
        with pytest.raises(DiskFullError, match=tmp_path.name), translate_database_errors(tmp_path):
            connection.execute("CREATE TABLE clips (name)")


def test_prepare_restores_sqlite_temporary_directory(video_directory, tmp_path):
    make_prepared_dataset(tmp_path)
    with closing(sqlite3.connect(":memory:")) as connection:
        assert connection.execute("PRAGMA temp_store_directory").fetchall() == []


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("other --output data", "was prepared from"),
        ("videos --output videos", "not empty"),
        ("videos --output data --video.height 32", "with height 16, and the recipe has 32"),
        ("videos --output data --video.frames 40", "none of the 6 files can be used"),
        ("videos --output data --curation.min-motion 3", "pass --curate too"),
    ],
)
def test_incompatible_update_is_rejected_and_cache_survives(
    arguments, message, video_directory, tmp_path, run_cli, pop_encoder_calls
):
    make_prepared_dataset(tmp_path)
    (tmp_path / "data" / "ledger.sqlite").unlink()  # the checks must not depend on it
    save_video(tmp_path / "other" / "z.mp4", make_panning_frames(9, 12))
    result = run_cli(f"prepare {PREPARE_FLAGS} {arguments}")
    assert result.exit_code == 1
    assert message in result.stderr
    pop_encoder_calls()
    assert len(make_prepared_dataset(tmp_path)) == 6
    assert pop_encoder_calls() == (0, [])


def test_moved_video_directory_reuses_cache(video_directory, tmp_path, run_cli, pop_encoder_calls):
    make_prepared_dataset(tmp_path)
    (tmp_path / "data" / "ledger.sqlite").unlink()
    shutil.copytree(video_directory, "moved", copy_function=shutil.copyfile)
    pop_encoder_calls()
    assert run_cli(f"prepare moved --out data {TINY_RECIPE_FLAGS}").exit_code == 0
    assert pop_encoder_calls() == (0, [])
    assert PreparedDataset(tmp_path / "data").manifest.videos == str(tmp_path / "moved")


def test_cache_size_is_estimated_before_encoding(
    video_directory, run_cli, pop_encoder_calls, monkeypatch
):
    command = f"prepare videos --output videos/data {PREPARE_FLAGS}"
    stdout = run_cli(f"{command} --dry-run").stdout
    assert [path.name for path in video_directory.glob("data/*.csv")] == ["dry-run.csv"]
    assert "Would write" in stdout
    assert pop_encoder_calls() == (0, [])
    estimate_match = re.search(r"6 clips and 6 captions, which take about (\S+) kB", stdout)
    estimated_bytes = 1000 * float(estimate_match[1])

    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(video_directory)._replace(free=int(estimated_bytes) // 2)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        assert run_cli(f"{command} --dry-run").exit_code == 0
        assert "the cache does not fit" in run_cli(command).stderr
        assert pop_encoder_calls() == (0, [])

    assert "6 of 6 videos" in run_cli(command).stdout
    actual_bytes = sum(path.stat().st_size for path in video_directory.glob("data/shards/*"))
    assert actual_bytes == pytest.approx(estimated_bytes, rel=0.02)


def test_non_finite_latents_exclude_clip(video_directory, tmp_path, monkeypatch):
    # Six clips, and then the retries of the two that failed. 1e6 overflows fp16.
    factors = iter([1, 1, torch.nan, 1e6, 1, 1, torch.nan, -1e6])
    encode_frames = IdentityVAE.encode
    monkeypatch.setattr(IdentityVAE, "encode", lambda *args: encode_frames(*args) * next(factors))
    assert [Path(clip.video).stem for clip in make_prepared_dataset(tmp_path)] == list("abef")
    assert "not finite" in read_report_rows(tmp_path)[2]["reason"]


BUCKET_FLAGS = f"{TINY_RECIPE_FLAGS} --video.height 16 --video.width 32"


@pytest.fixture
def bucketed_dataset(tmp_path, run_cli):
    """A dataset of three videos and one image, with different aspect ratios."""
    directory = tmp_path / "videos"
    for name, size in {"tall": (96, 64), "tall2": (96, 48), "square": (64, 64)}.items():
        save_video(directory / f"{name}.mp4", make_panning_frames(0, 12, size))
    Image.fromarray(make_panning_frames(1, 1)[0]).save(directory / "wide.png")
    (directory / "wide.txt").write_text("an image")
    stdout = run_cli(f"prepare videos --output data {BUCKET_FLAGS}").stdout
    assert "4 of 4 files, 2 s and 1 images" in stdout
    return PreparedDataset(tmp_path / "data")


def test_clips_are_cached_at_bucket_sizes(bucketed_dataset, tmp_path, run_cli):
    shapes = [latents.shape[1:] for latents in read_all_latents(bucketed_dataset)]
    assert shapes == [(12, 32, 16), (12, 32, 16), (12, 24, 24), (1, 16, 32)]
    run_cli(f"prepare videos --output data {BUCKET_FLAGS} --clips.aspects []")
    buckets = PreparedDataset(tmp_path / "data").list_buckets([])
    assert {bucket.size for bucket in buckets} == {(16, 32)}


@pytest.mark.slow
def test_trained_model_records_bucket_sizes(bucketed_dataset, run_cli):
    command = f"train {BUCKET_FLAGS.removeprefix('--recipe')} --data data --steps 4 --batch-size 2"
    assert run_cli(f"{command} --out run").exit_code == 0
    defaults = OpticaPipeline.from_pretrained("run/model").defaults
    assert defaults.video.size == (32, 16)
    assert defaults.other_sizes == ((24, 24),)
    result = run_cli(f"{command} --out rejected --model.patch-size [1,16,16]")
    assert "clips of 24x24, and this model" in result.stderr


def test_video_mode_encodes_each_window_separately(tmp_path):
    path = save_video(tmp_path / "videos" / "a.mp4", make_panning_frames(0, 32))
    vae_directory = str(tmp_path / "vae")
    sana_fixtures.create_wan_vae().save_pretrained(vae_directory)
    dataset = make_prepared_dataset(
        tmp_path,
        vae=vae_directory,
        vae_mode="video",
        video={"frames": 13},
        model={"temporal_patch": 1, "patch_size": [1, 1, 1]},
    )
    assert [(clip.start, clip.frames) for clip in dataset] == [(0, 4), (16, 4)]
    expected = load_vae(vae_directory, mode="video").encode(read_video(path, size=CLIP_SIZE)[16:29])
    assert compute_relative_error(read_stored_latents(dataset, dataset[1]), expected) < 1e-3
