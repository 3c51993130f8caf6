"""Helpers that write synthetic videos, prepare tiny datasets from them, and read those back."""

import csv
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import torch
from safetensors.torch import load_file

from optica.config.parsing import merge_dicts
from optica.data.dataset import PreparedDataset
from optica.data.sources import ClipWindowSource
from optica.encoders.text import HashTextEncoder
from optica.encoders.vae import IdentityVAE
from optica.preparation.pipeline import PreparationOptions, prepare_dataset
from optica.recipes.encoders import RecipeEncoders
from optica.recipes.loading import load_recipe
from optica.training.dataloader import TrainingDataLoader

TINY_RECIPE_FLAGS = (
    "--recipe small --video.frames 8 --video.height 16 --video.width 24 --windows []"
)
_TINY_RECIPE_FIELDS = {"video": {"frames": 8, "height": 16, "width": 24}, "windows": []}


def make_panning_frames(seed, frame_count, size=(64, 96), speed=1):
    """Return uint8 (F, H, W, 3) frames of random 16x16 tiles that pan `speed` pixels per frame."""
    height, width = size
    grid_shape = (height // 16 + 1, (width + speed * frame_count) // 16 + 1, 3)
    tile_colors = np.random.default_rng(seed).integers(256, size=grid_shape, dtype=np.uint8)
    texture = tile_colors.repeat(16, axis=0).repeat(16, axis=1)
    offsets = [speed * index for index in range(frame_count)]
    return np.stack([texture[:height, offset : offset + width] for offset in offsets])


def add_pixel_noise(frames, noise_std):
    """Add Gaussian noise to a uint8 tensor. `noise_std` is in 8-bit pixel values."""
    return (frames + noise_std * torch.randn(frames.shape)).clamp(0, 255).round().byte()


def save_video(path, frames, caption=None, codec="libx264", rate=16, **options):
    """Encode `frames` with the encoder `options`, and write a sidecar caption.

    The default caption is the stem of `path`. With `caption=""`, no sidecar is written.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        options = {"threads": "1", **{name: str(value) for name, value in options.items()}}
        stream = container.add_stream(codec, rate=Fraction(rate), options=options)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    if caption != "":
        path.with_suffix(".txt").write_text(caption or path.stem)
    return path


def save_transparent_video(path, codec="libvpx-vp9", frame_count=12, rate=16):
    """Write a 32x48 video whose left half is red and whose right half is transparent black."""
    rgba = np.zeros((32, 48, 4), np.uint8)
    rgba[:, :24] = (200, 0, 0, 255)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=rate, options={"auto-alt-ref": "0", "g": "8"})
        stream.codec_context.height, stream.codec_context.width = rgba.shape[:2]
        stream.codec_context.pix_fmt = "yuva420p"
        for _ in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgba, format="rgba")))
        container.mux(stream.encode(None))
    return path


def make_numbered_frames(frame_count):
    """Return uint8 (F, 16, 16, 3) gray frames, whose values `get_frame_numbers` decodes."""
    gray_values = 20 + 30 * (np.arange(frame_count) % 8)
    return np.broadcast_to(
        gray_values.astype(np.uint8).reshape(-1, 1, 1, 1), (frame_count, 16, 16, 3)
    )


def get_frame_numbers(video):
    """Return the index modulo 8 that each frame had in `make_numbered_frames`."""
    return ((video.float().mean((1, 2, 3)) - 20) / 30).round().int().tolist()


def make_tiny_recipe(**overrides):
    """Return the recipe of `TINY_RECIPE_FLAGS`, with nested `overrides`."""
    return load_recipe("small", merge_dicts(_TINY_RECIPE_FIELDS, overrides))


def make_prepared_dataset(root, options=None, **overrides):
    """Prepare root/videos into root/data. `options` has `PreparationOptions` fields."""
    prepare_dataset(
        root / "videos",
        root / "data",
        make_tiny_recipe(**overrides),
        PreparationOptions(**options or {}),
    )
    return PreparedDataset(root / "data")


def read_report_rows(root):
    """Return the rows of root/data/report.csv as dicts."""
    with (root / "data" / "report.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_verdicts(root):
    """Return the `verdict` column of the report, keyed by file name."""
    return {row["file"]: row["verdict"] for row in read_report_rows(root)}


def make_data_loader(dataset, workers=0, encoders=None, **overrides):
    """Return a data loader for the tiny recipe, with one micro-batch per step."""
    recipe = replace(make_tiny_recipe(**overrides), micro_batch_size=None)
    encoders = encoders or RecipeEncoders(IdentityVAE(), HashTextEncoder(), None)
    source = ClipWindowSource(
        dataset,
        sizes=encoders.list_bucket_sizes(recipe),
        compression=encoders.vae.compression,
        caption_probabilities=recipe.clips.caption_shares,
    )
    return TrainingDataLoader(recipe, source, encoders, workers)


def load_step_samples(loader, step):
    """Return the (`SampleSpec`, `EncodedSample`) pairs of one training step."""
    return [pair for micro_batch in loader.iter_micro_batches(step) for pair in micro_batch.samples]


def read_stored_latents(dataset, clip):
    """Return a clip's cached latents, as (C, frames, H, W)."""
    return load_file(dataset.directory / clip.shard)[clip.key + "latents"].transpose(0, 1)


def decode_identity_latents(latents):
    """Decode (C, F, H, W) latents of the `pixels` VAE to uint8 (F, H, W, 3) frames."""
    return IdentityVAE().decode(torch.as_tensor(latents))
