"""The tiny autoencoder without folds or a cache: each layer in turn, on a complete clip."""

import torch
import torch.nn.functional as F


def run_conv(weights, name, x, stride=1):
    weight = weights[f"{name}.weight"]
    return F.conv2d(x, weight, weights.get(f"{name}.bias"), stride, padding=weight.shape[2] // 2)


def run_memory_blocks(weights, network, first_index, x):
    for index in range(first_index, first_index + 3):
        name = f"{network}.{index}.conv"
        previous = torch.cat([torch.zeros_like(x[:1]), x[:-1]])
        hidden = run_conv(weights, f"{name}.0", torch.cat([x, previous], dim=1)).relu()
        hidden = run_conv(weights, f"{name}.2", hidden).relu()
        x = (run_conv(weights, f"{name}.4", hidden) + x).relu()
    return x


def encode_clip(weights, pixels):
    """Map `pixels`, (F, 3, H, W) in [0, 1], to latents, (f, 16, H / 8, W / 8)."""
    x = torch.cat([pixels, pixels[-1:].repeat(-len(pixels) % 4, 1, 1, 1)])
    x = run_conv(weights, "encoder.0", x).relu()
    for index, frames_per_output in ((2, 2), (7, 2), (12, 1)):
        x = x.reshape(-1, frames_per_output * 64, *x.shape[2:])
        x = run_conv(weights, f"encoder.{index}.conv", x)
        x = run_conv(weights, f"encoder.{index + 1}", x, stride=2)
        x = run_memory_blocks(weights, "encoder", index + 2, x)
    return run_conv(weights, "encoder.17", x)


def decode_clip(weights, latents):
    """Map `latents`, (f, 16, h, w), to pixels, (4 f - 3, 3, 8 h, 8 w) in [0, 1]."""
    x = run_conv(weights, "decoder.1", 3 * torch.tanh(latents / 3)).relu()
    for index, width in ((3, 256), (9, 128), (15, 64)):
        x = F.interpolate(run_memory_blocks(weights, "decoder", index, x), scale_factor=2)
        x = run_conv(weights, f"decoder.{index + 4}.conv", x).reshape(-1, width, *x.shape[2:])
        x = run_conv(weights, f"decoder.{index + 5}", x)
    return run_conv(weights, "decoder.22", x.relu()).clamp(0, 1)[3:]
