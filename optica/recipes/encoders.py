"""Load the encoders that a recipe names, and derive the shapes that depend on them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from optica.config.encoding import FrameSize, VAECompression
from optica.config.generation import (
    GenerationConfig,
    VideoShape,
    check_frame_count,
    round_up_frame_count,
)
from optica.config.model import ModelConfig
from optica.config.recipe import Recipe
from optica.data.buckets import AspectBucket, compute_bucket_sizes
from optica.data.manifest import DatasetEncoding
from optica.encoders import VAE, TextEncoder, load_text_encoder, load_vae
from optica.encoders.vae import TINY_VAE_NAME
from optica.errors import add_error_context, check_multiple
from optica.utils.device import get_default_dtype
from optica.utils.filesystem import to_local_path
from optica.utils.hub import canonicalize_model_name

# The key in run.json's `identities` of a run that trains on its text encoder's `embedding_variant`.
EMBEDDING_VARIANT_KEY = "embedding_variant"
_BUILT_IN_ENCODER_NAMES = ("pixels", "words")


class RecipeEncoders(NamedTuple):
    """The frozen encoders of a recipe."""

    vae: VAE
    text_encoder: TextEncoder
    teacher_vae: VAE | None  # the VAE of the image model, in the align stage

    @classmethod
    def from_recipe(
        cls, recipe: Recipe, device: torch.device, dtype: torch.dtype | None = None
    ) -> "RecipeEncoders":
        """Load the encoders, and check the recipe's shapes before the slow text encoder loads.

        Args:
            recipe: The recipe that names the encoders.
            device: The device of every encoder.
            dtype: The dtype of every encoder. By default the VAEs use `recipe.vae_dtype`, and the
                text encoder uses the default dtype of `device`.
        """
        vae_dtype = dtype or getattr(torch, recipe.vae_dtype)
        with add_error_context("vae"):
            vae = load_vae(recipe.vae, dtype=vae_dtype, device=device, mode=recipe.vae_mode)
        check_recipe_shapes(recipe, vae.compression)

        teacher_vae = None
        if recipe.teacher and recipe.stage == "align":
            with add_error_context("teacher"):
                teacher_vae = load_vae(recipe.teacher, dtype=vae_dtype, device=device)
            teacher_factor = teacher_vae.compression.spatial_factor
            check_multiple("for the teacher's VAE, height", recipe.video.height, teacher_factor)
            check_multiple("for the teacher's VAE, width", recipe.video.width, teacher_factor)

        with add_error_context("text_encoder"):
            text_encoder = load_text_encoder(
                recipe.text_encoder,
                dtype=dtype or get_default_dtype(device),
                device=device,
                prompt_config=recipe.wording,
            )
        return cls(vae=vae, text_encoder=text_encoder, teacher_vae=teacher_vae)

    def with_encoder_channels(self, config: ModelConfig) -> ModelConfig:
        """Return a copy of `config` with the latent and text channels of these encoders."""
        return replace(
            config,
            in_channels=self.vae.channels,
            out_channels=self.vae.channels,
            caption_channels=self.text_encoder.channels,
        )

    def list_bucket_sizes(self, recipe: Recipe) -> list[FrameSize]:
        """Return the aspect ratio buckets' sizes, which divide into tokens and teacher latents."""
        teacher_factor = self.teacher_vae.compression.spatial_factor if self.teacher_vae else 1
        spatial_factor = self.vae.compression.spatial_factor
        _, patch_height, patch_width = recipe.model.patch_size
        height_multiple = math.lcm(patch_height * spatial_factor, teacher_factor)
        width_multiple = math.lcm(patch_width * spatial_factor, teacher_factor)
        return compute_bucket_sizes(
            recipe.video.size, recipe.clips.aspects, multiple=(height_multiple, width_multiple)
        )

    def get_dataset_encoding(self, recipe: Recipe) -> DatasetEncoding:
        """Return the encoding that a cached dataset must have for `recipe` to train on it."""
        fingerprints = {"vae": self.vae.identity, "text_encoder": self.text_encoder.identity}
        if self.teacher_vae is not None:
            fingerprints["teacher"] = self.teacher_vae.identity
        encoder_names = {
            field_name: _canonicalize_encoder_name(field_name, getattr(recipe, field_name))
            for field_name in fingerprints
        }
        return DatasetEncoding(
            **encoder_names,
            height=recipe.video.height,
            width=recipe.video.width,
            fps=recipe.video.fps,
            vae_mode=recipe.vae_mode,
            wording=recipe.wording,
            identities=fingerprints,
        )


def build_generation_config(
    recipe: Recipe, encoders: RecipeEncoders, buckets: Sequence[AspectBucket] = ()
) -> GenerationConfig:
    """Return the generation defaults of a model that `recipe` trains on `buckets`.

    The default size is the recipe's. If no clip has that size, it is the most common one. Buckets
    of still images count only in a dataset without videos.
    """
    video_buckets = [bucket for bucket in buckets if not bucket.is_still]
    clip_counts = Counter[FrameSize]()
    for bucket in video_buckets or buckets:
        clip_counts[bucket.size] += len(bucket.clip_indices)

    video = _get_training_shape(recipe, encoders.vae.compression)
    if clip_counts and video.size not in clip_counts:
        height, width = max(clip_counts, key=lambda size: clip_counts[size])
        video = replace(video, height=height, width=width)
    has_only_stills = len(buckets) > 0 and not video_buckets
    return GenerationConfig(
        video=video,
        sampling=recipe.sampling,
        other_sizes=tuple(size for size in clip_counts if size != video.size),
        from_image=recipe.image_share > 0 and not has_only_stills,
    )


def check_recipe_shapes(recipe: Recipe, compression: VAECompression) -> None:
    """Raise a ConfigError unless `recipe.video` and each of `recipe.windows` divide into tokens."""
    _get_training_shape(recipe, compression).check_divisibility(recipe.model, compression)
    for frame_count in recipe.windows:
        check_frame_count("each of windows", frame_count, recipe.model, compression)


def _get_training_shape(recipe: Recipe, compression: VAECompression) -> VideoShape:
    """Return `recipe.video`, with a single image repeated to fill one position."""
    if recipe.video.frames > 1:
        return recipe.video
    return replace(recipe.video, frames=round_up_frame_count(1, recipe.model, compression))


def _canonicalize_encoder_name(field_name: str, name: str) -> str:
    if name in _BUILT_IN_ENCODER_NAMES or (field_name == "vae" and name == TINY_VAE_NAME):
        return name
    path = to_local_path(name)
    return str(path.absolute()) if path.is_file() else canonicalize_model_name(name)
