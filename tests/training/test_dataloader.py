"""The batch sampler and the data loader."""

import json
import random
import shutil
from collections import Counter
from itertools import accumulate, pairwise
from types import SimpleNamespace

import psutil
import pytest
import torch

from optica.config.encoding import VAECompression
from optica.data import read_video
from optica.data.buckets import AspectBucket
from optica.data.sources import EncodedSample
from optica.distributed.context import DistributedContext
from optica.encoders import load_vae
from optica.encoders.text import HashTextEncoder
from optica.encoders.vae import IdentityVAE
from optica.recipes.encoders import RecipeEncoders
from optica.training.dataloader import TrainingDataLoader
from optica.training.sampler import BucketBatchSampler
from tests.utils import sana_fixtures
from tests.utils.common import compute_relative_error
from tests.utils.video_fixtures import (
    TINY_RECIPE_FLAGS,
    decode_identity_latents,
    load_step_samples,
    make_data_loader,
    make_panning_frames,
    make_prepared_dataset,
    make_tiny_recipe,
    save_video,
)

CAPTIONS = ["a cat that sits in the sun", "a cat", "a cat that sits"]
TRAIN_COMMAND = (
    f"train {TINY_RECIPE_FLAGS.removeprefix('--recipe')} --steps 3 --batch-size 2 --data data"
)


@pytest.fixture
def video_directory(tmp_path):
    directory = tmp_path / "videos"
    sizes = {"a.mp4": (64, 96), "b.mp4": (64, 112), "c.mp4": (96, 64)}
    for seed, (name, size) in enumerate(sizes.items()):
        save_video(directory / name, make_panning_frames(seed, 30, size, speed=4), rate=25, g=8)
    (directory / "captions.json").write_text(json.dumps(dict.fromkeys(sizes, CAPTIONS)))
    return directory


def create_buckets(clip_counts):
    bounds = pairwise(accumulate(clip_counts, initial=0))
    return [
        AspectBucket((8, 8 * (index + 1)), range(start, stop))
        for index, (start, stop) in enumerate(bounds)
    ]


def create_sampler(buckets, **recipe_overrides):
    return BucketBatchSampler(make_tiny_recipe(**recipe_overrides), buckets, VAECompression(1))


def list_clip_indices(sampler, step_indices):
    return [spec.clip_index for step in step_indices for spec in sampler.get_batch_specs(step)]


def find_window_starts(window, video):
    """Return each frame index at which `video` contains `window`."""
    starts = range(len(video) - len(window) + 1)
    return [start for start in starts if torch.equal(video[start : start + len(window)], window)]


def test_each_epoch_is_new_permutation_of_clips():
    buckets = create_buckets([12, 4])
    sampler = create_sampler(buckets, batch_size=2)
    first_epoch = list_clip_indices(sampler, range(8))
    second_epoch = list_clip_indices(sampler, range(8, 16))
    assert sorted(first_epoch) == list(range(16))
    assert sorted(second_epoch) == list(range(16))
    assert first_epoch != second_epoch
    assert list_clip_indices(create_sampler(buckets, batch_size=2, seed=1), range(8)) != first_epoch


@pytest.mark.parametrize("step_indices", [range(4), range(4, 8)], ids=["epoch 0", "epoch 1"])
def test_two_ranks_partition_each_epoch(step_indices):
    source = SimpleNamespace(
        buckets=create_buckets([16]),
        read_sample=lambda _: EncodedSample(torch.ones(1), torch.ones(1)),
    )
    encoders = RecipeEncoders(IdentityVAE(), None, None)
    recipe = make_tiny_recipe(batch_size=4)
    clip_indices = []
    for rank in range(2):
        loader = TrainingDataLoader(
            recipe, source, encoders, distributed=DistributedContext(rank, 2)
        )
        samples = [pair for step in step_indices for pair in load_step_samples(loader, step)]
        assert len(samples) == 8
        clip_indices += [spec.clip_index for spec, _ in samples]
    assert sorted(clip_indices) == list(range(16))


@pytest.mark.parametrize("seed", range(10))
def test_sampler_uses_one_bucket_per_step_in_proportion_to_size(seed):
    rng = random.Random(seed)
    clip_counts = [rng.choice([1, 5, 40, 300]) for _ in range(rng.randint(1, 5))]
    overrides = {"batch_size": rng.randint(1, 4), "windows": rng.choice([[], [2, 8]])}
    buckets = create_buckets(clip_counts)
    sampler = create_sampler(buckets, **overrides)
    batches = [sampler.get_batch_specs(step_index) for step_index in range(300)]
    specs = [spec for batch in batches for spec in batch]
    assert [spec.sample_index for spec in specs] == list(range(len(specs)))
    assert all(spec.bucket == batch[0].bucket for batch in batches for spec in batch)
    assert all(spec.clip_index in spec.bucket.clip_indices for spec in specs)

    step_counts = Counter(batch[0].bucket for batch in batches)
    use_counts = Counter(spec.clip_index for spec in specs)
    for bucket in buckets:
        expected_step_count = 300 * len(bucket.clip_indices) / sum(clip_counts)
        assert step_counts[bucket] == pytest.approx(expected_step_count, abs=4)
        bucket_use_counts = [use_counts[clip_index] for clip_index in bucket.clip_indices]
        assert max(bucket_use_counts) - min(bucket_use_counts) <= 1

    new_sampler = create_sampler(buckets, **overrides)
    for step_index in rng.sample(range(300), 30):
        assert new_sampler.get_batch_specs(step_index) == batches[step_index]


def test_window_starts_are_uniform_and_captions_follow_probabilities(video_directory, tmp_path):
    dataset = make_prepared_dataset(tmp_path)
    videos = [
        read_video(video_directory / clip.video, size=(24, 16) if clip.aspect < 1 else (16, 24))
        for clip in dataset
    ]
    loader = make_data_loader(dataset, batch_size=200)
    samples = [pair for step_index in range(3) for pair in load_step_samples(loader, step_index)]
    start_counts = Counter()
    for spec, sample in samples:
        window = decode_identity_latents(sample.latents)
        [start] = find_window_starts(window, videos[spec.clip_index])
        start_counts[start] += 1
    assert len(start_counts) == 13
    assert min(start_counts.values()) > 25
    assert max(start_counts.values()) < 70
    token_counts = Counter(len(sample.text_embedding) for _, sample in samples)
    fractions = [token_counts[length] / len(samples) for length in (3, 5, 8)]
    assert fractions == pytest.approx([0.1, 0.3, 0.6], abs=0.05)


@pytest.mark.parametrize("index_only, worker_count", [(False, 2), (True, 0), (True, 2)])
def test_samples_are_independent_of_workers_step_order_and_cache(
    index_only, worker_count, video_directory, tmp_path
):
    dataset = make_prepared_dataset(tmp_path)
    reference_loader = make_data_loader(dataset, batch_size=2)
    expected_batches = [load_step_samples(reference_loader, step_index) for step_index in range(4)]
    if index_only:
        shutil.copytree(video_directory, tmp_path / "index" / "videos")
        dataset = make_prepared_dataset(tmp_path / "index", {"index_only": True})
        assert not (dataset.directory / "shards").exists()
    loader = make_data_loader(dataset, worker_count, batch_size=2)
    for step_index in (2, 3, 0, 1):
        pairs = zip(
            load_step_samples(loader, step_index), expected_batches[step_index], strict=True
        )
        for (spec, sample), (expected_spec, expected_sample) in pairs:
            assert spec == expected_spec
            assert torch.equal(sample.text_embedding, expected_sample.text_embedding)
            assert torch.equal(sample.latents.half(), expected_sample.latents)


def test_large_batch_uses_few_file_descriptors(video_directory, tmp_path):
    initial_descriptor_count = psutil.Process().num_fds()
    loader = make_data_loader(make_prepared_dataset(tmp_path), 1, batch_size=100)
    samples = load_step_samples(loader, 0)
    assert len(samples) == 100
    assert psutil.Process().num_fds() < initial_descriptor_count + 40


@pytest.mark.slow
def test_video_vae_encodes_window_after_it_is_chosen(video_directory, tmp_path):
    sana_fixtures.create_wan_vae().save_pretrained(tmp_path / "vae")
    vae = load_vae(tmp_path / "vae", mode="video")
    overrides = {
        "video": {"frames": 9},
        "model": {"patch_size": [1, 1, 1]},
        "clips": {"aspects": []},
    }
    dataset = make_prepared_dataset(tmp_path, {"index_only": True}, **overrides)
    encoded_windows = []

    def record_and_encode(frames):
        encoded_windows.append(frames)
        return vae.encode(frames)

    recording_vae = SimpleNamespace(compression=vae.compression, encode=record_and_encode)
    encoders = RecipeEncoders(recording_vae, HashTextEncoder(), None)
    samples = load_step_samples(
        make_data_loader(dataset, 0, encoders, batch_size=3, **overrides), 0
    )
    starts = set()
    for (spec, sample), window in zip(samples, encoded_windows, strict=True):
        video = read_video(video_directory / dataset[spec.clip_index].video, size=(16, 24))
        assert len(window) == 9
        starts.update(find_window_starts(window, video))
        assert compute_relative_error(sample.latents, vae.encode(window)) < 1e-5
    assert len(starts) == 3


@pytest.fixture
def indexed_videos(video_directory, run_cli):
    """The directory of the videos that ./data indexes, with no cached latents."""
    command = f"prepare videos --out data {TINY_RECIPE_FLAGS} --index-only --vae no/such"
    assert run_cli(command).exit_code == 0
    return video_directory


@pytest.mark.parametrize(
    "flags, expected",
    [("--video.fps 8", "prepared with fps 16"), ("--video.frames 22", "has 20 frames")],
)
def test_index_rejects_incompatible_video_shape(flags, expected, indexed_videos, run_cli):
    assert expected in run_cli(f"{TRAIN_COMMAND} --output run {flags}").stderr


@pytest.mark.slow
def test_index_trains_at_other_size_and_replaces_changed_video(indexed_videos, run_cli):
    (indexed_videos / "a.mp4").write_bytes(b"changed")
    result = run_cli(f"{TRAIN_COMMAND} --output run --video.width 40 --workers 1")
    assert result.exit_code == 0
    assert "a.mp4: it has changed since it was prepared. Another clip" in result.stderr


def test_index_fails_when_bucket_has_no_readable_video(indexed_videos, run_cli):
    (indexed_videos / "a.mp4").write_bytes(b"changed")
    (indexed_videos / "b.mp4").unlink()
    result = run_cli(f"{TRAIN_COMMAND} --output run --workers 1")
    assert "20 consecutive videos could not" in result.stderr


def test_index_reports_moved_video_directory(indexed_videos, run_cli):
    indexed_videos.rename("elsewhere")
    assert "which does not exist" in run_cli(f"{TRAIN_COMMAND} --output run").stderr


def test_missing_shard_is_reported_without_traceback(video_directory, tmp_path, run_cli):
    shutil.rmtree(make_prepared_dataset(tmp_path).directory / "shards")
    result = run_cli(f"{TRAIN_COMMAND} --output run --workers 1")
    assert result.exit_code == 1
    assert "`optica prepare` again" in result.stderr
    assert "Traceback" not in result.stderr
