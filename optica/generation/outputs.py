"""A pipeline's output types, and the conversion of a rollout to them."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optica.config.generation import VideoShape
from optica.encoders import VAE
from optica.generation.async_decode import decode_async
from optica.generation.conditioning import ConditioningPrefix, prepend_prefix_latents
from optica.generation.events import RolloutEvent, iterate_chunk_latents

OutputType = Literal["uint8", "pil", "np", "pt", "latent"]  # all but the first are diffusers'

_BYTES_PER_PIXEL = {"uint8": 3, "pil": 4, "np": 12, "pt": 12}


class PipelineOutput(NamedTuple):
    """The result of calling an `OpticaPipeline`.

    Attributes:
        frames: A batch of videos. As in diffusers, `frames[0]` is the first video. Its type
            depends on `output_type`:

            - "uint8": a (B, F, H, W, 3) uint8 tensor on the CPU.
            - "pil": a list of F PIL images for each video.
            - "np": a (B, F, H, W, 3) fp32 array in [0, 1].
            - "pt": a (B, F, 3, H, W) fp32 tensor in [0, 1], on the CPU.
            - "latent": (B, C, latent frames, H, W) normalized latents on the model's device,
              without those of a conditioning image or video.
        fps: The frame rate that the model was trained on.
    """

    frames: Any
    fps: int


def iterate_output_chunks(
    events: Iterator[RolloutEvent],
    *,
    prefix: ConditioningPrefix,
    frame_count: int,
    vae: VAE,
    device: torch.device,
    output_type: OutputType,
) -> Iterator[Any]:
    """Convert a rollout to batched chunks of `output_type`, of `frame_count` frames in total."""
    if output_type == "latent":
        return iterate_chunk_latents(events)
    events, start = prepend_prefix_latents(prefix, events, vae.compression)
    chunks = decode_async(events, vae, device, as_float=output_type in ("np", "pt"))
    chunks = slice_frames(chunks, start, start + frame_count)
    return (_convert_frames(chunk, output_type) for chunk in chunks)


def slice_frames(chunks: Iterator[Tensor], start: int, stop: int) -> Iterator[Tensor]:
    """Yield the parts of consecutive (B, F, ...) chunks that are in frames `start` to `stop`."""
    offset = 0
    for chunk in chunks:
        selected = chunk[:, max(start - offset, 0) : max(stop - offset, 0)]
        if selected.shape[1] > 0:
            yield selected
        offset += chunk.shape[1]


def concatenate_chunks(chunks: list[Any], output_type: OutputType) -> Any:
    """Concatenate batched chunks of `output_type` along time."""
    match output_type:
        case "pil":
            return [list(chain(*video_chunks)) for video_chunks in zip(*chunks, strict=True)]
        case "np":
            return np.concatenate(chunks, axis=1)
        case "latent":
            return torch.cat(chunks, dim=2)
        case _:
            return torch.cat(chunks, dim=1)


def compute_output_bytes(shape: VideoShape, vae: VAE, output_type: OutputType) -> int:
    """Return the size of one video of `shape` as `output_type`."""
    if output_type == "latent":
        latent_count = vae.channels * math.prod(shape.get_latent_shape(vae.compression))
        return latent_count * torch.float32.itemsize
    return _BYTES_PER_PIXEL[output_type] * shape.frames * shape.height * shape.width


def _convert_frames(videos: Tensor, output_type: OutputType) -> Any:
    """Convert (B, F, H, W, 3) frames, which already have the dtype of `output_type`."""
    match output_type:
        case "pil":
            from PIL import Image

            return [[Image.fromarray(frame) for frame in video] for video in videos.numpy()]
        case "np":
            return videos.numpy()
        case "pt":
            return videos.movedim(4, 2)
        case _:
            return videos
