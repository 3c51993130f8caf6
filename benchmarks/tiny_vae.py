"""Measure the tiny autoencoder on a CPU: its round-trip PSNR, and its speed against Wan's VAE.

Usage: python -m benchmarks.tiny_vae [--vae tiny|PATH] [--speed] [VIDEO ...]
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import get_args

import torch

from optica.config.encoding import WAN_VIDEO_COMPRESSION, FrameSize, VAEDtype, VAEMode
from optica.data import read_video
from optica.encoders import load_vae
from optica.evaluation.diagnostics import compute_psnr

FRAME_SIZE: FrameSize = (192, 336)
TIMED_FRAME_SIZE: FrameSize = (96, 160)
MAX_FRAME_COUNT = 17
TIMED_LATENT_COUNTS: dict[VAEMode, int] = {"video": 3, "image": 2}
TIMED_RUN_COUNT = 2


def print_round_trip_psnr(vae_name: str, video_paths: list[Path], dtype_name: str) -> None:
    """Encode and decode the first frames of each video, in each mode."""
    dtype = getattr(torch, dtype_name)
    vaes = {mode: load_vae(vae_name, dtype, mode=mode) for mode in get_args(VAEMode)}
    for path in video_paths:
        frames = read_video(path, size=FRAME_SIZE)[:MAX_FRAME_COUNT]
        latent_count = WAN_VIDEO_COMPRESSION.count_latent_frames(len(frames))
        frames = frames[: WAN_VIDEO_COMPRESSION.count_pixel_frames(latent_count)]
        for mode, vae in vaes.items():
            psnr = compute_psnr(vae.decode(vae.encode(frames)), frames)
            print(f"{path.name}, {len(frames)} frames, {mode} mode, {dtype_name}: {psnr:.1f} dB")


def print_decoding_times(vae_name: str, dtype_name: str) -> None:
    """Print the least CPU time of interleaved runs. Wan's VAE has random weights at full size."""
    from diffusers import AutoencoderKLWan

    dtype = getattr(torch, dtype_name)
    latent_size = [side // WAN_VIDEO_COMPRESSION.spatial_factor for side in TIMED_FRAME_SIZE]
    with tempfile.TemporaryDirectory() as wan_directory:
        AutoencoderKLWan().save_pretrained(wan_directory)
        for mode, latent_count in TIMED_LATENT_COUNTS.items():
            vaes = [load_vae(name, dtype, mode=mode) for name in (wan_directory, vae_name)]
            latents = torch.randn(vaes[0].channels, latent_count, *latent_size)
            seconds = [float("inf")] * len(vaes)
            for _ in range(TIMED_RUN_COUNT):
                for index, vae in enumerate(vaes):
                    start_seconds = time.process_time()
                    frame_count = len(vae.decode(latents))
                    seconds[index] = min(seconds[index], time.process_time() - start_seconds)
            wan_seconds, tiny_seconds = seconds
            print(
                f"decoding {frame_count} frames, {mode} mode, {dtype_name}: Wan {wan_seconds:.2f} "
                f"CPU-seconds, tiny {tiny_seconds:.2f}, {wan_seconds / tiny_seconds:.1f}x"
            )


def main() -> None:
    """Run the measurements that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*", type=Path, help="videos for the round-trip PSNR")
    parser.add_argument("--vae", default="tiny", help="the tiny autoencoder, or its file")
    parser.add_argument("--vae-dtype", choices=get_args(VAEDtype), default="float32")
    parser.add_argument("--speed", action="store_true", help="time the two decoders")
    arguments = parser.parse_args()
    if not arguments.videos and not arguments.speed:
        parser.error("pass a video or --speed")
    print_round_trip_psnr(arguments.vae, arguments.videos, arguments.vae_dtype)
    if arguments.speed:
        print_decoding_times(arguments.vae, arguments.vae_dtype)


if __name__ == "__main__":
    main()
