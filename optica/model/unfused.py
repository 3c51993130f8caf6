"""The fused ops' arithmetic around a modified layer, which is called as a module.

Activations are (B, P, T, D). Convs get channels-first inputs, as torch defines them.
"""

import torch
from torch import Tensor, nn

from optica.model.layout import PassLayout
from optica.ops.precision import disable_autocast, upcast_to_float32
from optica.ops.rope import Rope


def call_patch_embedding(conv: nn.Module, latents: Tensor, temporal_patch: int) -> Tensor:
    """Call `conv` on `latents`, and return (B, positions, T, temporal_patch x D)."""
    x = conv(latents)  # (B, D, frames, grid height, grid width)
    return x.flatten(3).unflatten(2, (-1, temporal_patch)).permute(0, 2, 4, 3, 1).flatten(3)


def call_spatial_conv(conv: nn.Module, x: Tensor, grid: tuple[int, int]) -> Tensor:
    """Call `conv` on `x` as (B x P, D, height, width) images, and return (B, P, T, channels)."""
    images = x.reshape(-1, *grid, x.shape[3]).permute(0, 3, 1, 2)
    return conv(images).permute(0, 2, 3, 1).reshape(*x.shape[:3], -1)


def call_temporal_conv(conv: nn.Module, windows: Tensor) -> Tensor:
    """Call `conv` on each slot's window in `windows`, (B, P, 3, T, D), and return (B, P, T, D)."""
    output = conv(windows.flatten(0, 1).permute(0, 3, 1, 2))  # (B x P, D, 1, T)
    return output[:, :, 0].mT.unflatten(0, windows.shape[:2])


def apply_rope(x: Tensor, rope: Rope) -> Tensor:
    """Rotate each head of a query or a key that is already normalized."""
    with disable_autocast(x.device):
        heads = upcast_to_float32(x).unflatten(-1, (-1, rope.head_dim))
        return rope.apply_rotation(heads).flatten(-2).to(x.dtype)


def compute_linear_states(k: Tensor, v: Tensor, layout: PassLayout, key_floor: float) -> Tensor:
    """Return what `linear_state` does, (B, S, H, d + 1, d), for a `k` that is normalized."""

    def split_segments(x: Tensor) -> tuple[Tensor, ...]:
        heads = upcast_to_float32(x).unflatten(-1, (-1, layout.rope.head_dim))
        return heads.split(layout.segment_table.lengths, 1)

    features = k.relu()
    rotated_features = apply_rope(features, layout.rope)
    segments = zip(*map(split_segments, (features, rotated_features, v)), strict=True)
    states = []
    with disable_autocast(k.device):
        for key, rotated_key, value in segments:
            numerator = torch.einsum("bpthe,bpthc->bhec", value, rotated_key)
            denominator = (key + key_floor).sum((1, 2))
            states.append(torch.cat([numerator, denominator[:, :, None]], dim=2))
    return torch.stack(states, dim=1)
