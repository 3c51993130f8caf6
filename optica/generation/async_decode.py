"""VAE decoding of each chunk on a second CUDA stream, while the next chunk is denoised.

There is no thread. The host queues work ahead of the GPU, so the next chunk is already running
while the caller encodes or displays this one's frames.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from optica.encoders import VAE
from optica.encoders.host_transfer import AsyncFrameTransfer
from optica.generation.events import ChunkDenoised, RolloutEvent


def decode_async(
    events: Iterator[RolloutEvent], vae: VAE, device: torch.device, *, as_float: bool
) -> Iterator[Tensor]:
    """Decode a rollout's chunks, and yield their frames as soon as they reach the host.

    Args:
        events: The rollout. Each event is an opportunity to poll the pending transfer.
        vae: The decoder.
        device: The device of the latents and of the VAE.
        as_float: Whether the frames are fp32 in [0, 1], rather than uint8.

    Yields:
        (B, F, H, W, 3) frames on the CPU. The first latent frame is decoded separately, which
        minimizes the time to the first frame.
    """
    device_module = torch.get_device_module(device)
    decode_stream = _get_decode_stream(device)
    conv_cache_by_sample: dict[int, Any] = defaultdict(dict)

    def start_decoding(latents: Tensor) -> AsyncFrameTransfer:
        decode_stream.wait_stream(device_module.current_stream(device))
        with device_module.stream(decode_stream):
            videos = [
                vae.decode_on_device(sample, conv_cache_by_sample[index])
                for index, sample in enumerate(latents)
            ]
            batch = torch.stack(videos) if len(videos) > 1 else videos[0][None]
            return AsyncFrameTransfer(batch, as_float)

    transfer = None
    # This stays referenced until `transfer` completes. Otherwise the caching allocator could reuse
    # its memory on the main stream while the decode stream still reads it.
    latents = None
    for event in events:
        # Blocking at the end of a chunk keeps the host at most one chunk ahead of the device.
        if transfer is not None and (isinstance(event, ChunkDenoised) or transfer.is_ready()):
            yield transfer.wait_for_frames()
            transfer = None
        if not isinstance(event, ChunkDenoised):
            continue
        is_first_chunk = latents is None
        latents = event.latents
        if is_first_chunk:
            yield start_decoding(latents[:, :, :1]).wait_for_frames()
            latents = latents[:, :, 1:]
        if latents.shape[2] > 0:
            transfer = start_decoding(latents)
            if transfer.is_ready():  # always true on a CPU
                yield transfer.wait_for_frames()
                transfer = None
    if transfer is not None:
        yield transfer.wait_for_frames()


@functools.cache
def _get_decode_stream(device: torch.device) -> Any:
    """Return a high-priority stream. All videos share it, since torch caches memory per stream."""
    return torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else torch.cpu.Stream()
