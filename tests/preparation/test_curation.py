"""Curation: frame scores, shot segmentation, thresholds, deduplication and balancing."""

import os
import random

import av
import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter

from optica.data.io.probe import probe_media
from optica.preparation.curation import deduplication
from optica.preparation.curation.deduplication import (
    ImageEmbedder,
    assign_clusters,
    compute_cluster_size_limit,
)
from optica.preparation.curation.frame_metrics import ScoringTask, score_segment
from optica.preparation.curation.segmentation import split_into_clips
from tests.utils.video_fixtures import (
    make_panning_frames,
    make_prepared_dataset,
    read_report_rows,
    read_verdicts,
    save_video,
)

FRAME_SIZE = (128, 192)


def blur_frames(frames, radius=5):
    blur = ImageFilter.GaussianBlur(radius)
    return np.stack([np.array(Image.fromarray(frame).filter(blur)) for frame in frames])


def add_luma_noise(frames, noise_std):
    noise = np.random.default_rng(0).normal(0, noise_std, (*frames.shape[:3], 1))
    return (frames + noise).clip(0, 255).astype(np.uint8)


def make_shots(*frame_counts):
    return [make_panning_frames(seed, count, FRAME_SIZE) for seed, count in enumerate(frame_counts)]


def make_curated_dataset(root, options=None, **curation):
    return make_prepared_dataset(
        root, options, curate=True, curation=curation, video={"frames": 16}
    )


class MeanColorEmbedder:
    """An embedder that returns the direction of a frame's mean color from gray."""

    identity = "mean color"

    def __init__(self, name_or_path, device):
        pass

    def __call__(self, frames):
        return F.normalize(frames.float().mean((1, 2)) - 128).half().numpy()


@pytest.fixture
def expected_statuses(tmp_path):
    """Write videos that each violate one threshold, with max_motion 25, and one that does not."""
    clean_frames = make_panning_frames(0, 20, FRAME_SIZE)
    frames_by_status = {
        "kept": clean_frames,
        "blurred": add_luma_noise(blur_frames(clean_frames), 1),
        "too still": add_luma_noise(clean_frames[:1].repeat(20, 0), 2),
        "too fast": make_panning_frames(1, 20, FRAME_SIZE, speed=3),
        "low quality": add_luma_noise(clean_frames, 25),
    }
    for status, frames in frames_by_status.items():
        save_video(tmp_path / "videos" / f"{status}.mp4", frames, crf=12)
    save_video(tmp_path / "videos" / "dark.mp4", clean_frames // 32)
    return {f"{status}.mp4": status for status in frames_by_status} | {"dark.mp4": "low quality"}


def test_each_threshold_excludes_matching_video(expected_statuses, tmp_path):
    make_curated_dataset(tmp_path, {"workers": 2}, max_motion=25, embedder=None)
    assert read_verdicts(tmp_path) == expected_statuses
    motion_by_file = {row["file"]: float(row["motion"]) for row in read_report_rows(tmp_path)}
    assert motion_by_file["kept.mp4"] == pytest.approx(100 * 16 / 128, rel=0.15)
    assert (tmp_path / "data" / "report.html").read_text().count("<img") == 6


def test_changed_threshold_decodes_only_newly_kept_clips(expected_statuses, tmp_path, monkeypatch):
    make_curated_dataset(tmp_path, max_motion=25, embedder=None)
    opened_names = []
    open_container = av.open

    def record_open(path, *args, **kwargs):
        opened_names.append(path.name)
        return open_container(path, *args, **kwargs)

    monkeypatch.setattr(av, "open", record_open)
    disabled = dict.fromkeys(
        ["cut_ratio", "min_sharpness", "min_motion", "min_quality", "embedder"]
    )
    assert len(make_curated_dataset(tmp_path, {"index_only": True}, **disabled)) == 6
    assert len(make_curated_dataset(tmp_path, max_motion=20, embedder=None)) == 1
    assert opened_names == []
    assert len(make_curated_dataset(tmp_path, embedder=None)) == 2
    assert opened_names == ["too fast.mp4"]


def test_clips_stay_within_shots_and_start_on_sharp_frame(tmp_path):
    shots = make_shots(24, 9, 30)
    shots[2][:5] = blur_frames(shots[2][:5], 2)
    save_video(tmp_path / "videos" / "film.mp4", np.concatenate(shots))
    dataset = make_curated_dataset(tmp_path, embedder=None)
    assert [(clip.start, clip.start + clip.frames) for clip in dataset] == [(0, 24), (38, 63)]
    assert [row["verdict"] for row in read_report_rows(tmp_path)] == ["kept", "short shot", "kept"]


@pytest.mark.parametrize("seed", range(20))
def test_split_into_clips_covers_shot_with_bounded_lengths(seed):
    rng = random.Random(seed)
    shot = range(7, rng.randint(7, 900))
    min_length = rng.randint(1, 90)
    target_length = rng.randint(1, 200)
    clips = split_into_clips(shot, min_length, target_length)
    expected_indices = list(shot) if len(shot) >= min_length else []
    assert [index for clip in clips for index in clip] == expected_indices
    for clip in clips:
        assert min_length <= len(clip) <= 2 * max(min_length, target_length)


def test_segment_scores_match_single_task(tmp_path):
    info = probe_media(save_video(tmp_path / "a.mp4", np.concatenate(make_shots(30, 21, 20)), g=10))
    opencv_thread_count = cv2.getNumThreads()

    def score_range(start_index, stop_index):
        task = ScoringTask(
            name="a.mp4",
            digest=info.digest,
            height=info.height,
            width=info.width,
            video_frame_count=71,
            start_index=start_index,
            stop_index=stop_index,
        )
        return score_segment(tmp_path, 16, task)

    expected = score_range(0, 71)
    segments = [score_range(0, 30), score_range(30, 52), score_range(52, 71)]
    assert np.flatnonzero(expected.frame_scores[:, 0]).tolist() == [30, 51]
    frame_scores = np.concatenate([segment.frame_scores for segment in segments])
    assert np.array_equal(frame_scores, expected.frame_scores)
    sampled_frames = torch.cat([segment.sampled_frames for segment in segments])
    assert torch.equal(sampled_frames, expected.sampled_frames)
    assert cv2.getNumThreads() == opencv_thread_count


@pytest.mark.parametrize("balance, excluded_count", [(0, 0), (0.15, 1), (0.9, 2)])
def test_duplicates_and_largest_concept_are_excluded(
    balance, excluded_count, tmp_path, monkeypatch
):
    monkeypatch.setattr("optica.preparation.pipeline.ImageEmbedder", MeanColorEmbedder)
    directory = tmp_path / "videos"
    texture = make_panning_frames(0, 16, FRAME_SIZE)[..., :1] // 2
    tints = {f"red{index}": (127, 32 + 6 * index, 60 - 6 * index) for index in range(5)}
    tints |= {"green": (32, 127, 32), "blue": (32, 32, 127)}
    for name, tint in tints.items():
        save_video(directory / f"{name}.mp4", texture + np.uint8(tint))
    save_video(directory / "a copy.mp4", blur_frames(texture + np.uint8(tints["blue"]), 1))
    Image.fromarray(texture[0] + np.uint8(tints["green"])).save(directory / "frame.png")
    (directory / "frame.txt").write_text("a frame")

    make_curated_dataset(tmp_path, duplicate_similarity=0.997, balance=balance, min_quality=None)

    excluded = {row["file"]: row for row in read_report_rows(tmp_path) if row["verdict"] != "kept"}
    assert excluded.pop("a copy.mp4")["reason"] == "it is a duplicate of blue.mp4"
    assert excluded.pop("frame.png")["reason"] == "it is a duplicate of green.mp4"
    assert len(excluded) == excluded_count
    for name, row in excluded.items():
        assert name.startswith("red")
        assert row["verdict"] == "common concept"


@pytest.mark.parametrize("seed", range(3))
def test_assign_clusters_matches_brute_force(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    centers = rng.normal(size=(150, 48))[rng.zipf(1.3, 900) % 150]
    noisy_centers = torch.tensor(centers + 0.2 * rng.normal(size=centers.shape))
    vectors = F.normalize(noisy_centers).half().numpy()
    representatives = []
    expected = []
    for index, cosines in enumerate(vectors.astype("f") @ vectors.astype("f").T):
        nearest = max(representatives, key=cosines.__getitem__, default=None)
        if nearest is not None and cosines[nearest] >= 0.95:
            expected.append(nearest)
        else:
            expected.append(index)
            representatives.append(index)
    assert 100 < len(representatives) < 500
    monkeypatch.setattr(deduplication, "_BATCH_SIZE", 128)
    assert assign_clusters(vectors.__getitem__, len(vectors), 0.95).tolist() == expected


def test_assign_clusters_finds_duplicates_with_approximate_search():
    originals = F.normalize(torch.randn(6000, 48))
    duplicates = F.normalize(originals[::10] + 0.02 * torch.randn(600, 48))
    vectors = torch.cat([originals, duplicates]).numpy()
    assignments = assign_clusters(vectors.__getitem__, len(vectors), 0.95)
    assert assignments.tolist() == [*range(6000), *range(0, 6000, 10)]


@pytest.mark.parametrize(
    "cluster_sizes, max_excluded_fraction, expected_limit",
    [
        ([900, 60, 10, 10, 10, 10], 0, 900),
        ([900, 60, 10, 10, 10, 10], 0.2, 700),
        ([900, 60, 10, 10, 10, 10], 1, 167),
        ([400], 0.5, 400),
        ([7, 7], 0.5, 7),
    ],
)
def test_cluster_size_limit(cluster_sizes, max_excluded_fraction, expected_limit):
    limit = compute_cluster_size_limit(np.array(cluster_sizes), max_excluded_fraction)
    assert limit == expected_limit


def test_changed_embedder_scores_videos_again(video_directory, tmp_path, monkeypatch):
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=1, patch_size=56)
    for name in ("first", "second"):
        Dinov2Model(config).save_pretrained(tmp_path / name)
    embedded_batches = []
    embed_frames = ImageEmbedder.__call__

    def record_batch(embedder, frames):
        embedded_batches.append(frames)
        return embed_frames(embedder, frames)

    monkeypatch.setattr(ImageEmbedder, "__call__", record_batch)
    for name, expected_total in (("first", 6), ("first", 6), ("second", 12)):
        make_prepared_dataset(tmp_path, curate=True, curation={"embedder": str(tmp_path / name)})
        assert len(embedded_batches) == expected_total


@pytest.mark.network
@pytest.mark.skipif(not os.environ.get("OPTICA_TEST_EVERYTHING"), reason="it downloads 90 MB")
def test_dinov2_detects_downscaled_duplicate(tmp_path):
    frames = make_panning_frames(0, 16, (256, 384), speed=2)
    save_video(tmp_path / "videos" / "original.mp4", frames)
    save_video(tmp_path / "videos" / "downscaled.mp4", frames[:, ::2, ::2])
    save_video(tmp_path / "videos" / "stripes.mp4", frames[:, :1].repeat(256, 1))
    make_curated_dataset(tmp_path, min_sharpness=None)
    statuses = read_verdicts(tmp_path)
    assert statuses.pop("stripes.mp4") == "kept"
    assert sorted(statuses.values()) == ["duplicate", "kept"]
