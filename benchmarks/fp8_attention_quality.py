"""Measure how FP8 attention changes the fp32 videos of a model of the Bounce dataset."""

import argparse
import random

import torch

from benchmarks.bundled_quality import ATTRIBUTE_COMBINATIONS, generate_videos, measure_quality
from optica import OpticaPipeline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="model directory or hub id (default: the bundled model)")
    parser.add_argument(
        "--prompt-count", type=int, default=24, help="a fixed random sample of the 72 prompts"
    )
    arguments = parser.parse_args()
    combinations = random.Random(0).sample(ATTRIBUTE_COMBINATIONS, arguments.prompt_count)
    frames = []
    for fp8_attention in (False, True):
        pipeline = OpticaPipeline.from_pretrained(
            arguments.model, dtype=torch.float32, fp8_attention=fp8_attention
        )
        videos = generate_videos(pipeline, combinations, batch_size=4)
        metrics = measure_quality(videos)._asdict()
        summary = ", ".join(f"{name} {value:.3g}" for name, value in metrics.items())
        print(f"fp8_attention={fp8_attention}: {summary}", flush=True)
        frames.append(torch.stack(list(videos.values())) / 255)
    psnrs = -10 * (frames[1] - frames[0]).square().flatten(1).mean(1).log10()
    print(
        f"PSNR between the runs: mean {psnrs.mean():.1f} dB, median {psnrs.median():.1f} dB, "
        f"minimum {psnrs.min():.1f} dB"
    )


if __name__ == "__main__":
    main()
