"""Image and video conditioning. The encoded input becomes the start of the video's history."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optica.config.encoding import FrameSize, VAECompression
from optica.config.generation import GenerationConfig, VideoShape, count_positions
from optica.config.model import ModelConfig
from optica.encoders import VAE
from optica.errors import ConfigError
from optica.generation.events import ChunkDenoised, RolloutEvent
from optica.generation.timeline import Timeline


@dataclass(frozen=True)
class ConditioningPrefix:
    """The clean latents that precede the generated chunks, and the timeline of both.

    Attributes:
        timeline: The chunks of the prefix and of the generated video.
        latents: (B, C, latent frames, H, W), or None for text-to-video.
        output_frame_count: How many of the prefix's last pixel frames start the output: 1 for an
            image, and 0 for a video.
    """

    timeline: Timeline
    latents: Tensor | None = None
    output_frame_count: int = 0

    def get_output_frame_index(self, position: int, compression: VAECompression) -> int:
        """Return the index in the output video of the first pixel frame of `position`."""
        temporal_patch = self.timeline.config.temporal_patch

        def count_frames(position_count: int) -> int:
            return max(0, compression.count_pixel_frames(position_count * temporal_patch))

        prefix_frame_count = count_frames(self.timeline.prefix_length)
        return count_frames(position) - prefix_frame_count + self.output_frame_count


def create_conditioning_prefix(
    *,
    image: Any,
    video: Any,
    window: int | None,
    anchor: bool,
    batch_size: int,
    shape: VideoShape,
    model_config: ModelConfig,
    vae: VAE,
    defaults: GenerationConfig,
) -> ConditioningPrefix:
    """Encode a request's image or video, and lay out its chunks and its attention window.

    Args:
        image, video, window, anchor: As in `OpticaPipeline.stream`.
        batch_size: The number of videos to generate.
        shape: The output's shape, in pixel frames.
        model_config: The transformer's config.
        vae: Encodes the image or the video.
        defaults: What the model was trained on, which gives the default window.
    """
    if image is not None and video is not None:
        raise ConfigError("pass image or video, not both")
    window_frames = defaults.get_nearest_trained_shape(shape).frames if window is None else window
    if not isinstance(window_frames, int):
        raise ConfigError(f"window must be an integer number of frames, not {window!r}")
    window_length = count_positions(window_frames, model_config, vae.compression)

    if image is not None:
        _check_image_conditioning_supported(model_config, defaults)
        prefix = _encode_image_prefix(image, batch_size, shape, model_config, vae)
    elif video is not None:
        prefix = _encode_video_prefix(video, batch_size, shape, model_config, vae, window_length)
    else:
        position_count = count_positions(shape.frames, model_config, vae.compression)
        prefix = ConditioningPrefix(Timeline.from_position_count(model_config, position_count))

    min_window_length = prefix.timeline.get_min_window_length(anchor)
    if window is not None and window_length < min_window_length:
        min_latent_frames = min_window_length * model_config.temporal_patch
        min_frames = vae.compression.count_pixel_frames(min_latent_frames)
        raise ConfigError(f"window must be at least {min_frames} frames, not {window}")
    timeline = prefix.timeline.with_window(max(window_length, min_window_length), anchor)
    return replace(prefix, timeline=timeline)


def prepend_prefix_latents(
    prefix: ConditioningPrefix, events: Iterator[RolloutEvent], compression: VAECompression
) -> tuple[Iterator[RolloutEvent], int]:
    """Put the part of the prefix that the VAE must decode before a rollout's events.

    Returns:
        The events, and the number of leading decoded frames to drop from the output.
    """
    latents = prefix.latents
    if latents is None:
        return events, 0
    if compression.temporal_factor == 1:  # each frame decodes independently of the earlier ones
        latents = latents[:, :, latents.shape[2] - prefix.output_frame_count :]
    if latents.shape[2] == 0:
        return events, 0
    decoded_frame_count = compression.count_pixel_frames(latents.shape[2])
    dropped_frame_count = decoded_frame_count - prefix.output_frame_count
    return chain([ChunkDenoised(latents)], events), dropped_frame_count


def _check_image_conditioning_supported(config: ModelConfig, defaults: GenerationConfig) -> None:
    first_chunk_is_one_frame = config.temporal_patch * config.get_first_chunk_length(1) == 1
    if not defaults.from_image and not first_chunk_is_one_frame:
        raise ConfigError(
            "this model was not trained to start from an image: see the recipe `image-to-video`"
        )


def _encode_image_prefix(
    images: Any, batch_size: int, shape: VideoShape, config: ModelConfig, vae: VAE
) -> ConditioningPrefix:
    """Encode each image as a first chunk of one position, whose latent frames are all equal."""
    if shape.frames < 2:
        raise ConfigError(
            f"num_frames must be at least 2 with an image, which is the first frame, "
            f"not {shape.frames}"
        )
    clips = [
        _to_uint8_tensor("image", image, shape.size)[None]
        for image in _to_batch("image", images, batch_size)
    ]
    latents = _encode_clips(clips, batch_size, vae).expand(-1, -1, config.temporal_patch, -1, -1)
    frames_per_position = vae.compression.temporal_factor * config.temporal_patch
    generated_length = math.ceil((shape.frames - 1) / frames_per_position)
    timeline = Timeline(config, 1 + generated_length, first_chunk_length=1, prefix_length=1)
    return ConditioningPrefix(timeline, latents, output_frame_count=1)


def _encode_video_prefix(
    videos: Any,
    batch_size: int,
    shape: VideoShape,
    config: ModelConfig,
    vae: VAE,
    window_length: int,
) -> ConditioningPrefix:
    """Encode as many complete chunks from each video's end as fit in `window_length` positions."""
    compression = vae.compression
    clips = [
        _to_uint8_tensor("video", video, shape.size)
        for video in _to_batch("video", videos, batch_size)
    ]
    frame_count = min(map(len, clips))
    min_length = config.get_first_chunk_length(0)
    available_length = count_positions(frame_count, config, compression)
    max_length = min(available_length, max(window_length, min_length))
    first_chunk_length = config.get_first_chunk_length(max_length)
    if max_length < first_chunk_length:
        min_frame_count = compression.count_pixel_frames(min_length * config.temporal_patch)
        raise ConfigError(
            f"video has {frame_count} frames, but this model requires at least {min_frame_count}"
        )
    chunk_size = config.chunk_size or max_length
    prefix_length = max_length - (max_length - first_chunk_length) % chunk_size
    prefix_frame_count = compression.count_pixel_frames(prefix_length * config.temporal_patch)
    latents = _encode_clips([clip[-prefix_frame_count:] for clip in clips], batch_size, vae)

    frames_per_position = compression.temporal_factor * config.temporal_patch
    generated_length = math.ceil(shape.frames / frames_per_position)
    timeline = Timeline(
        config,
        position_count=prefix_length + generated_length,
        first_chunk_length=first_chunk_length,
        prefix_length=prefix_length,
    )
    return ConditioningPrefix(timeline, latents)


def _to_batch(name: str, value: Any, batch_size: int) -> Sequence[Any]:
    batch = value if isinstance(value, list | tuple) else [value]
    if len(batch) not in (1, batch_size):
        raise ConfigError(
            f"{name} must have one entry, or one for each generated video ({batch_size}), "
            f"not {len(batch)}. Pass a video as one array, not as a list of frames"
        )
    return batch


def _to_uint8_tensor(name: str, value: Any, size: FrameSize) -> Tensor:
    """Convert an "image" to (H, W, 3), or a "video" to (F, H, W, 3). Resize only a PIL image."""
    from PIL import Image, ImageOps

    height, width = size
    if isinstance(value, Image.Image):
        value = np.array(ImageOps.fit(value.convert("RGB"), (width, height)))
    expected = f"({height}, {width}, 3)" if name == "image" else f"(F, {height}, {width}, 3)"
    expected_ndim = 3 if name == "image" else 4
    hint = f"`optica.data.read_{name}` reads a file at that size"
    if not isinstance(value, Tensor | np.ndarray):
        raise ConfigError(
            f"{name} must be a uint8 {expected} array, not a {type(value).__name__}: {hint}"
        )
    frames = value if isinstance(value, Tensor) else torch.tensor(np.ascontiguousarray(value))
    has_expected_shape = frames.ndim == expected_ndim and frames.shape[-3:] == (height, width, 3)
    if frames.dtype != torch.uint8 or not has_expected_shape:
        raise ConfigError(
            f"{name} must be uint8 {expected}, not {frames.dtype} {tuple(frames.shape)}: {hint}"
        )
    return frames


def _encode_clips(clips: Sequence[Tensor], batch_size: int, vae: VAE) -> Tensor:
    """Encode 1 or `batch_size` clips to (batch_size, C, latent frames, H, W)."""
    return torch.stack([vae.encode(clip) for clip in clips]).expand(batch_size, -1, -1, -1, -1)
