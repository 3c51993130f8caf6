"""The weights of a Wan2.1 VAE in diffusers' format, read without the slow import of diffusers.

The modules here hold parameters and have no forward pass. Their class and attribute names are those
of diffusers, so that `wan_vae.build_networks` accepts either.
"""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import nn

from optica.errors import CheckpointError
from optica.utils.filesystem import read_json
from optica.utils.safetensors_io import (
    DIFFUSERS_WEIGHTS_NAME,
    check_tensor_shapes,
    list_weight_files,
    open_safetensors,
    read_headers,
)

# diffusers' defaults for the keys that a config may omit. They are the released model's values.
WAN_DEFAULT_CONFIG: Mapping[str, Any] = {
    "base_dim": 96,
    "decoder_base_dim": None,
    "z_dim": 16,
    "dim_mult": [1, 2, 4, 4],
    "num_res_blocks": 2,
    "attn_scales": [],
    "temperal_downsample": [False, True, True],
    "is_residual": False,
    "in_channels": 3,
    "out_channels": 3,
    "patch_size": None,
    "latents_mean": [
        *(-0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508),
        *(0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921),
    ],
    "latents_std": [
        *(2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743),
        *(3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.916),
    ],
}

_CAUSAL_KERNEL = (3, 3, 3)
_POINTWISE_KERNEL = (1, 1, 1)
_TEMPORAL_KERNEL = (3, 1, 1)


def load_wan_checkpoint(directory: Path) -> "AutoencoderKLWan":
    """Read the VAE in `directory`, in fp32 on the CPU.

    Raises:
        CheckpointError: It is not Wan2.1's, or its tensors do not match its config.
    """
    config = SimpleNamespace(**{**WAN_DEFAULT_CONFIG, **read_json(directory / "config.json")})
    if config.is_residual or config.patch_size is not None:
        raise CheckpointError(f"{directory} holds a Wan2.2 VAE, and only Wan2.1's is supported")
    try:
        model = AutoencoderKLWan(config)
    except (IndexError, TypeError) as error:
        raise CheckpointError(f"{directory} has an invalid config.json: {error}") from error
    weights_path = directory / DIFFUSERS_WEIGHTS_NAME
    shapes = {key: header.shape for key, header in read_headers(weights_path).items()}
    check_tensor_shapes(directory, shapes, model.state_dict())
    state_dict = {}
    for path in list_weight_files(weights_path):
        with open_safetensors(path) as file:
            for key in file.keys():  # noqa: SIM118
                state_dict[key] = file.get_tensor(key).to(torch.float32, copy=True)
    model.load_state_dict(state_dict, assign=True)
    return model


def _create_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"))


class _Conv(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, kernel_size: tuple[int, ...]) -> None:
        super().__init__()
        self.weight = _create_parameter(out_channels, in_channels, *kernel_size)
        self.bias = _create_parameter(out_channels)


class _Norm(nn.Module):
    def __init__(self, channels: int, broadcast_axis_count: int = 3) -> None:
        super().__init__()
        self.gamma = _create_parameter(channels, *[1] * broadcast_axis_count)


class WanResidualBlock(nn.Module):
    """The weights of `wan_vae.ResidualBlock`."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.norm1 = _Norm(in_channels)
        self.conv1 = _Conv(in_channels, out_channels, _CAUSAL_KERNEL)
        self.norm2 = _Norm(out_channels)
        self.conv2 = _Conv(out_channels, out_channels, _CAUSAL_KERNEL)
        self.conv_shortcut: nn.Module = nn.Identity()
        if in_channels != out_channels:
            self.conv_shortcut = _Conv(in_channels, out_channels, _POINTWISE_KERNEL)


class WanAttentionBlock(nn.Module):
    """The weights of `wan_vae.PixelAttention`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = _Norm(channels, broadcast_axis_count=2)
        self.to_qkv = _Conv(channels, 3 * channels, (1, 1))
        self.proj = _Conv(channels, channels, (1, 1))


class WanResample(nn.Module):
    """The weights of a spatial resampling by 2, and of an optional temporal one."""

    def __init__(self, channels: int, *, is_upsample: bool, is_temporal: bool) -> None:
        super().__init__()
        self.mode = "upsample" if is_upsample else "downsample"
        spatial_channels = channels // 2 if is_upsample else channels
        self.resample = nn.ModuleList([nn.Identity(), _Conv(channels, spatial_channels, (3, 3))])
        if is_temporal:
            temporal_channels = 2 * channels if is_upsample else channels
            self.time_conv = _Conv(channels, temporal_channels, _TEMPORAL_KERNEL)


class _MidBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.attentions = nn.ModuleList([WanAttentionBlock(channels)])
        self.resnets = nn.ModuleList(WanResidualBlock(channels, channels) for _ in range(2))


class _Encoder(nn.Module):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        widths = [config.base_dim * factor for factor in (1, *config.dim_mult)]
        self.conv_in = _Conv(config.in_channels, widths[0], _CAUSAL_KERNEL)
        self.down_blocks = nn.ModuleList()
        for level, (input_width, width) in enumerate(pairwise(widths)):
            for index in range(config.num_res_blocks):
                self.down_blocks.append(WanResidualBlock(width if index else input_width, width))
                if 0.5**level in config.attn_scales:
                    self.down_blocks.append(WanAttentionBlock(width))
            if level < len(config.dim_mult) - 1:
                is_temporal = config.temperal_downsample[level]
                self.down_blocks.append(
                    WanResample(width, is_upsample=False, is_temporal=is_temporal)
                )
        self.mid_block = _MidBlock(widths[-1])
        self.norm_out = _Norm(widths[-1])
        self.conv_out = _Conv(widths[-1], 2 * config.z_dim, _CAUSAL_KERNEL)


class _UpBlock(nn.Module):
    def __init__(self, input_width: int, width: int, block_count: int) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(
            WanResidualBlock(width if index else input_width, width) for index in range(block_count)
        )
        self.upsamplers = nn.ModuleList()


class _Decoder(nn.Module):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        base_width = config.decoder_base_dim or config.base_dim
        widths = [base_width * factor for factor in reversed(config.dim_mult)]
        self.conv_in = _Conv(config.z_dim, widths[0], _CAUSAL_KERNEL)
        self.mid_block = _MidBlock(widths[0])
        self.up_blocks = nn.ModuleList()
        input_width = widths[0]
        for level, width in enumerate(widths):
            block = _UpBlock(input_width, width, block_count=config.num_res_blocks + 1)
            if level < len(widths) - 1:
                is_temporal = config.temperal_downsample[-1 - level]
                block.upsamplers.append(
                    WanResample(width, is_upsample=True, is_temporal=is_temporal)
                )
            self.up_blocks.append(block)
            input_width = width // 2
        self.norm_out = _Norm(widths[-1])
        self.conv_out = _Conv(widths[-1], config.out_channels, _CAUSAL_KERNEL)


class AutoencoderKLWan(nn.Module):
    """The weights of the VAE. They are on the meta device until a state dict is assigned."""

    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.config = config
        self.encoder = _Encoder(config)
        self.quant_conv = _Conv(2 * config.z_dim, 2 * config.z_dim, _POINTWISE_KERNEL)
        self.post_quant_conv = _Conv(config.z_dim, config.z_dim, _POINTWISE_KERNEL)
        self.decoder = _Decoder(config)

    @classmethod
    def from_config(cls, config: SimpleNamespace) -> Self:
        """Create the layers of `config`, as diffusers' method of this name does."""
        return cls(config)
