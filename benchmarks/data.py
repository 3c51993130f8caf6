"""Measure data preparation and loading. docs/performance.md has the method and the results.

python benchmarks/data.py prepare VIDEOS --copies 10 --recipe small
python benchmarks/data.py index --clips 15000000
python benchmarks/data.py loader VIDEOS --clips 200
python benchmarks/data.py duplicates --clips 100000
"""

import json
import multiprocessing
import os
import sqlite3
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path
from statistics import mean, median

import numpy as np
import psutil
import torch

from optica.cli.arguments import add_recipe_arguments, load_recipe_from_arguments
from optica.config.encoding import VAECompression
from optica.config.recipe import Recipe
from optica.data.captions.discovery import MediaScanner
from optica.data.clip_table import CLIP_TABLE_FILE, CLIP_TABLE_SCHEMA, store_summary
from optica.data.dataset import PreparedDataset
from optica.data.io.probe import probe_media
from optica.data.io.timing import count_resampled_frames
from optica.data.io.window_reader import iterate_window_frames, read_window
from optica.data.manifest import DatasetEncoding, DatasetManifest
from optica.data.sources import ClipWindowSource
from optica.distributed.context import get_cpu_count_per_rank
from optica.encoders.text import HashTextEncoder
from optica.encoders.vae import IdentityVAE
from optica.preparation.curation.deduplication import assign_clusters
from optica.preparation.encode import encode_latents
from optica.preparation.pipeline import PreparationOptions, prepare_dataset
from optica.preparation.shards import ShardWriter
from optica.profiling.gpu_monitor import PLANNING_GPUS
from optica.recipes.encoders import RecipeEncoders
from optica.training.dataloader import TrainingDataLoader
from optica.utils.device import resolve_device

LATENT_SHAPE = (96, 16, 60, 104)  # of a 480p clip under Wan2.1's VAE
TEXT_SHAPE = (200, 2304)  # of a long caption under Gemma 2
BUCKET_SIZES = [(480, 832), (832, 480), (624, 624)]
FPS = 16
WINDOW_FRAMES = 80
CLIPS_PER_SHARD = 13
EMBEDDING_SIZE = 384
SAMPLE_FLOPS = 0.99e15  # of training on one 480p sample
# The best case on an H100: FLOPs only, at its measured peak rate.
MIN_SAMPLE_SECONDS = SAMPLE_FLOPS / PLANNING_GPUS["H100"].peak_rates.flops


def time_call(function: Callable[[], object]) -> float:
    """Return the wall-clock seconds of one call."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def write_distinct_copies(source_directory: Path, copy_count: int, output_directory: Path) -> None:
    """Copy each video `copy_count` times, such that no two copies share cached latents."""
    output_directory.mkdir()
    for index, entry in enumerate(list(MediaScanner(source_directory)) * copy_count):
        path = output_directory / f"{index}{Path(entry.name).suffix}"
        free_box = b"\0\0\0\x0cfree" + index.to_bytes(4)  # an MP4 box that decoders skip
        path.write_bytes((source_directory / entry.name).read_bytes() + free_box)
        path.with_suffix(".txt").write_text(f"{entry.captions[0]} {index}")


def _decode_video(path: Path, frame_count: int, *, fps: int, size: tuple[int, int]) -> None:
    for _ in iterate_window_frames(path, fps, size, 0, frame_count):
        pass


def _list_usable_videos(directory: Path, recipe: Recipe) -> list[tuple[Path, int]]:
    """Return (path, frame count) of the videos that are long enough for `recipe`."""
    videos = []
    for entry in MediaScanner(directory):
        path = directory / entry.name
        frame_count = count_resampled_frames(probe_media(path).seconds or 0, recipe.video.fps)
        if frame_count >= recipe.video.frames:
            videos.append((path, frame_count))
    # Largest first, so that the workers finish together.
    return sorted(videos, key=lambda video: video[0].stat().st_size, reverse=True)


def measure_prepare(arguments: Namespace, scratch_directory: Path) -> None:
    """Compare `optica prepare` with only decoding, and with only encoding."""
    recipe = load_recipe_from_arguments(arguments)
    worker_count = get_cpu_count_per_rank()
    video_directory = scratch_directory / "videos"
    write_distinct_copies(arguments.videos, arguments.copies, video_directory)
    videos = _list_usable_videos(video_directory, recipe)
    encoders = RecipeEncoders.from_recipe(recipe, resolve_device())
    max_frames = 2 * (recipe.clips.frames or recipe.video.frames)
    random_frames = torch.randint(256, (max_frames, *recipe.video.size, 3)).byte()

    def run_preparation(dataset_directory: Path) -> None:
        options = PreparationOptions(workers=worker_count)
        prepare_dataset(video_directory, dataset_directory, recipe, options)

    def decode_videos() -> None:
        decode_video = partial(_decode_video, fps=recipe.video.fps, size=recipe.video.size)
        with multiprocessing.get_context("fork").Pool(worker_count) as pool:
            pool.starmap(decode_video, videos, chunksize=1)

    def encode_clips(dataset: PreparedDataset) -> None:
        for clip in dataset:
            frame_count = encoders.vae.compression.count_pixel_frames(clip.frames)
            encode_latents(encoders.vae, random_frames[:frame_count]).cpu()
        for caption in {caption.text for clip in dataset for caption in clip.captions}:
            encoders.text_encoder.encode(caption).cpu()

    prepare_times = []
    decode_times = []
    encode_times = []
    for round_index in range(arguments.rounds):
        dataset_directory = scratch_directory / f"data{round_index}"
        prepare_times.append(time_call(partial(run_preparation, dataset_directory)))
        decode_times.append(time_call(decode_videos))
        encode_times.append(time_call(partial(encode_clips, PreparedDataset(dataset_directory))))
    rerun_seconds = time_call(partial(run_preparation, dataset_directory))

    video_seconds = sum(frame_count for _, frame_count in videos) / recipe.video.fps
    efficiency = max(median(decode_times), median(encode_times)) / median(prepare_times)
    print(
        f"{len(videos)} videos, {video_seconds:.0f} s: decoding {median(decode_times):.2f} s, "
        f"encoding {median(encode_times):.2f} s, preparing {median(prepare_times):.2f} s, which is "
        f"{efficiency:.0%} of the slower stage's throughput. Rerun: {rerun_seconds:.2f} s"
    )


def _write_random_shards(directory: Path, clip_count: int) -> list[tuple[str, str]]:
    """Write random tensors for `clip_count` clips, and return each clip's shard and key prefix."""
    locations = []
    for indices in batched(range(clip_count), CLIPS_PER_SHARD):
        existing_shards = set(directory.glob("shards/*"))
        tensors = {f"{index}/latents": torch.randn(LATENT_SHAPE).half() for index in indices}
        tensors |= {f"{index}/text": torch.randn(TEXT_SHAPE).bfloat16() for index in indices}
        with ShardWriter(directory) as shard_writer:
            shard_writer.add_tensors(tensors)
        [shard_path] = set(directory.glob("shards/*")) - existing_shards
        locations += [(f"shards/{shard_path.name}", f"{index}/") for index in indices]
    return locations


def write_synthetic_dataset(directory: Path, clip_count: int, stored_count: int) -> None:
    """Write a dataset of `clip_count` rows that share the tensors of `stored_count` clips.

    Each row has three captions, of 1,000 characters in total.
    """
    locations = _write_random_shards(directory, stored_count)
    captions = [
        json.dumps([["x" * length, *location] for length in (70, 280, 650)])
        for location in locations
    ]
    aspect_ratios = (9 / 16, 1, *[16 / 9] * 8) if clip_count > stored_count else (16 / 9,)
    rows = (
        (
            index,
            f"part{index // 1000}/{index}.mp4",
            aspect_ratios[len(aspect_ratios) * index // clip_count],
            *locations[index % stored_count],
            captions[index % stored_count],
        )
        for index in range(clip_count)
    )
    with closing(sqlite3.connect(directory / CLIP_TABLE_FILE)) as connection:
        connection.executescript(f"PRAGMA journal_mode = OFF; {CLIP_TABLE_SCHEMA}")
        connection.executemany("INSERT INTO clips VALUES (?, ?, 0, 0, 96, 0, ?, ?, ?, ?)", rows)
        store_summary(connection, FPS, BUCKET_SIZES)
        connection.commit()
    encoding = DatasetEncoding("pixels", "words", *BUCKET_SIZES[0], FPS)
    DatasetManifest("videos", encoding).write(directory)


def evict_from_page_cache(directory: Path) -> None:
    """Make the next read of each file in `directory` come from the disk."""
    os.sync()
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def create_dataloader(dataset: PreparedDataset) -> TrainingDataLoader:
    """Create a loader of one sample for each step, with one worker."""
    recipe = replace(Recipe(), batch_size=1)
    encoders = RecipeEncoders(IdentityVAE(), HashTextEncoder(), None)
    source = ClipWindowSource(dataset, BUCKET_SIZES, VAECompression(8), recipe.clips.caption_shares)
    return TrainingDataLoader(recipe, source, encoders, worker_count=1)


def load_steps(dataloader: TrainingDataLoader, steps: range) -> None:
    """Load and discard the samples of `steps`."""
    for step in steps:
        for _ in dataloader.iter_micro_batches(step):
            pass


def measure_index(arguments: Namespace, scratch_directory: Path) -> None:
    """Measure the startup time and the memory of a loader for a large clip table."""
    sample_count = 2000
    write_synthetic_dataset(scratch_directory, arguments.clips, stored_count=CLIPS_PER_SHARD)
    evict_from_page_cache(scratch_directory)
    start_time = time.perf_counter()
    dataloader = create_dataloader(PreparedDataset(scratch_directory))
    open_seconds = time.perf_counter() - start_time
    first_sample_seconds = time_call(partial(load_steps, dataloader, range(1)))
    load_steps(dataloader, range(sample_count))

    trainer_process = psutil.Process()
    [worker_process] = trainer_process.children()
    table_bytes = (scratch_directory / CLIP_TABLE_FILE).stat().st_size
    print(
        f"{arguments.clips:,} clips, {table_bytes / 1e9:.1f} GB: opening takes {open_seconds:.2f} s"
        f", and the first sample {first_sample_seconds:.2f} s. After {sample_count:,} samples, the "
        f"worker has {worker_process.memory_info().rss / 1e6:.0f} MB resident "
        f"({worker_process.memory_full_info().uss / 1e6:.0f} MB unshared), "
        f"and the trainer {trainer_process.memory_info().rss / 1e6:.0f} MB"
    )


def _print_sample_time(label: str, seconds: float) -> None:
    ratio = MIN_SAMPLE_SECONDS / seconds
    print(f"{label}: {1000 * seconds:.0f} ms per sample, {ratio:.1f}x an H100's best-case rate")


def measure_loader(arguments: Namespace, scratch_directory: Path) -> None:
    """Measure the time to load one sample from cached latents, and from each video file."""
    write_synthetic_dataset(scratch_directory, arguments.clips, stored_count=arguments.clips)
    dataset = PreparedDataset(scratch_directory)
    evict_from_page_cache(scratch_directory)
    timed_steps = range(1, arguments.clips)
    for label in ("Latents on disk", "Latents in the page cache"):
        dataloader = create_dataloader(dataset)
        load_steps(dataloader, range(1))
        seconds = time_call(partial(load_steps, dataloader, timed_steps))
        del dataloader  # stops its worker
        _print_sample_time(label, seconds / len(timed_steps))

    for entry in MediaScanner(arguments.videos):
        path = arguments.videos / entry.name
        media = probe_media(path)
        start_count = count_resampled_frames(media.seconds or 0, FPS) - WINDOW_FRAMES + 1
        if start_count <= 0:
            continue
        times = [
            time_call(partial(read_window, path, FPS, BUCKET_SIZES[0], start, WINDOW_FRAMES))
            for start in np.random.default_rng(0).choice(start_count, 5).tolist()
        ]
        _print_sample_time(f"Decoding {entry.name}, {media.height}x{media.width}", mean(times))


def measure_duplicates(arguments: Namespace, scratch_directory: Path) -> None:
    """Measure the time, recall and false positives of deduplication on synthetic embeddings.

    The embeddings cluster around 1,000 centers. The last tenth are duplicates, at a cosine
    similarity of about 0.97.
    """
    rng = np.random.default_rng(0)
    original_count = arguments.clips * 9 // 10

    def perturb_vectors(vectors: np.ndarray, noise_norm: float) -> np.ndarray:
        noise = rng.standard_normal(vectors.shape, np.float32)
        perturbed = vectors + noise_norm * noise / EMBEDDING_SIZE**0.5
        return perturbed / np.linalg.norm(perturbed, axis=1, keepdims=True)

    centers = perturb_vectors(np.zeros((1000, EMBEDDING_SIZE), np.float32), 1)
    originals = perturb_vectors(centers[rng.zipf(1.2, original_count) % len(centers)], 0.7)
    source_indices = rng.integers(original_count, size=arguments.clips - original_count)
    duplicates = perturb_vectors(originals[source_indices], 0.25)
    embeddings = np.concatenate([originals, duplicates]).astype(np.float16)

    start_time = time.perf_counter()
    cluster_indices = assign_clusters(embeddings.__getitem__, len(embeddings), 0.95)
    seconds = time.perf_counter() - start_time
    recall = (cluster_indices[original_count:] == source_indices).mean()
    false_positive_count = (cluster_indices[:original_count] != np.arange(original_count)).sum()
    print(
        f"{arguments.clips:,} clips: {seconds:.1f} s, {recall:.1%} of the duplicates found, "
        f"{false_positive_count} false positives"
    )


MEASUREMENTS = {
    "prepare": measure_prepare,
    "index": measure_index,
    "loader": measure_loader,
    "duplicates": measure_duplicates,
}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=MEASUREMENTS, help="what to measure")
    parser.add_argument("videos", type=Path, nargs="?", help="video directory (prepare and loader)")
    parser.add_argument("--recipe", default="small", help="recipe name or file (default: small)")
    parser.add_argument("--clips", type=int, default=100, help="synthetic clips (default: 100)")
    parser.add_argument("--copies", type=int, default=1, help="copies of each video (default: 1)")
    parser.add_argument("--rounds", type=int, default=3, help="timed repetitions (default: 3)")
    add_recipe_arguments(parser)
    arguments = parser.parse_args()
    if arguments.videos is None and arguments.measurement in ("prepare", "loader"):
        parser.error(f"{arguments.measurement} requires a video directory")
    with tempfile.TemporaryDirectory() as scratch_directory:
        MEASUREMENTS[arguments.measurement](arguments, Path(scratch_directory))


if __name__ == "__main__":
    main()
