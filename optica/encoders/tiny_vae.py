"""The networks of the tiny autoencoder for Wan2.1's latents, folded for inference.

The architecture and the released weights, taew2_1, are by Ollin Boer Bohan
(github.com/madebyollin/taehv). The encoder turns 4 frames into a latent frame, and the decoder
turns it into 4, of which it drops a clip's first 3. An image is a clip of one frame.

Layers exchange (F, H, W, C). With an empty `ConvCache`, F counts independent clips, each at its
first time step. That is how image mode batches frames. After that, F counts time steps of one clip,
or again the clips at one time step.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optica.encoders.wan_vae import ConvCache, fold_nearest_upsampling
from optica.ops.conv_relu import compute_conv_relu

StateDict = Mapping[str, Tensor]

LATENT_CHANNELS = 16
BLOCKS_PER_STAGE = 3
_RGB_CHANNELS = 3
_LATENT_BOUND = 3  # the decoder limits its input to this, with a tanh


def _create_parameter(tensor: Tensor) -> nn.Parameter:
    memory_format = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
    return nn.Parameter(tensor.clone(memory_format=memory_format), requires_grad=False)


def _get_conv(weights: StateDict, name: str) -> tuple[Tensor, Tensor]:
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


def _fold_pointwise_conv(weights: StateDict, network: str, index: int) -> list[Tensor]:
    """Fold the 1x1 conv at `index` into the 3x3 conv after it. Neither has a bias.

    Returns:
        A 3x3 weight for each frame that the 1x1 conv reads (in the encoder) or writes.
    """
    pointwise = weights[f"{network}.{index}.conv.weight"].flatten(1)
    spatial = weights[f"{network}.{index + 1}.weight"]
    frame_axis = 1 if network == "encoder" else 0
    return [
        torch.einsum("omhw,mi->oihw", spatial, matrix)
        for matrix in pointwise.split(spatial.shape[1], dim=frame_axis)
    ]


def _interleave_frames(even_frames: Tensor, odd_frames: Tensor) -> Tensor:
    return torch.stack([even_frames, odd_frames], dim=1).flatten(0, 1)


class LinearConv(nn.Module):
    """A conv without an activation."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, stride: int = 1, padding: int = 1
    ) -> None:
        super().__init__()
        self.weight = _create_parameter(weight)
        self.bias = None if bias is None else _create_parameter(bias)
        self.stride = stride
        self.padding = padding

    def forward(self, x: Tensor) -> Tensor:
        """Convolve each frame of `x`, (F, H, W, C)."""
        output = F.conv2d(x.permute(0, 3, 1, 2), self.weight, self.bias, self.stride, self.padding)
        return output.permute(0, 2, 3, 1)


class ConvReLU(nn.Module):
    """A conv with a padding of 1, and its epilogue."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = _create_parameter(weight)
        self.bias = _create_parameter(bias)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return ReLU(conv(x) + bias + residual) for each frame of `x`, (F, H, W, C)."""
        return compute_conv_relu(x, self.weight, self.bias, residual)


class TinyUpsample(nn.Module):
    """Nearest-neighbor 2x upsampling followed by a 3x3 conv, as one transposed 4x4 conv."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = _create_parameter(fold_nearest_upsampling(weight))

    def forward(self, x: Tensor) -> Tensor:
        """Map `x`, (F, H, W, C), to (F, 2 H, 2 W, out_channels)."""
        output = F.conv_transpose2d(x.permute(0, 3, 1, 2), self.weight, stride=2, padding=1)
        return output.permute(0, 2, 3, 1)


class MemoryBlock(nn.Module):
    """A residual block whose first conv also reads the block's input of the previous time step."""

    def __init__(self, weights: StateDict, name: str) -> None:
        super().__init__()
        weight, bias = _get_conv(weights, f"{name}.conv.0")
        self.first_step_conv1 = ConvReLU(weight[:, : len(weight)], bias)  # the other half reads 0
        self.conv1 = ConvReLU(weight, bias)
        self.conv2 = ConvReLU(*_get_conv(weights, f"{name}.conv.2"))
        self.conv3 = ConvReLU(*_get_conv(weights, f"{name}.conv.4"))

    def forward(self, x: Tensor, past: Tensor | None) -> Tensor:
        """Run the block on `x`. `past` is the time step before it, or None at the first one."""
        if past is None:
            hidden = self.first_step_conv1(x)
        else:
            memory = past if len(past) == len(x) else torch.cat([past, x[: -len(past)]])
            hidden = self.conv1(torch.cat([x, memory], dim=-1))
        return self.conv3(self.conv2(hidden), x)


class MemoryStage(nn.Module):
    """The memory blocks of one resolution."""

    def __init__(self, weights: StateDict, network: str, first_index: int) -> None:
        super().__init__()
        indices = range(first_index, first_index + BLOCKS_PER_STAGE)
        self.blocks = nn.ModuleList(MemoryBlock(weights, f"{network}.{index}") for index in indices)

    def forward(
        self, x: Tensor, conv_cache: ConvCache, update_cache_only: bool = False
    ) -> Tensor | None:
        """Run the blocks, and store each one's last input in `conv_cache`.

        With `update_cache_only`, the last block does not run, and the result is None.
        """
        for index, block in enumerate(self.blocks):
            past = conv_cache.get(block)
            is_one_step = past is None or len(past) == len(x)
            conv_cache[block] = x if is_one_step else x[-1:].clone()
            if update_cache_only and index == len(self.blocks) - 1:
                return None
            x = block(x, past)
        return x


class PixelHead(nn.Module):
    """The decoder's last upsampling, 3x3 conv, ReLU and conv to RGB, for one output frame.

    Both convs run at half the output's resolution, on 2x2 patches of pixels as channels. So the
    first is an ordinary conv, whose ReLU can be fused, and only RGB values are rearranged. Its
    patch (i, j) holds the rows 2i - 1 and 2i, and the columns 2j - 1 and 2j. It reads 2x2 inputs,
    and 2x2 such patches give the output's rows 2i and 2i + 1, and its columns 2j and 2j + 1.
    """

    def __init__(self, weight: Tensor, rgb_weight: Tensor, rgb_bias: Tensor) -> None:
        super().__init__()
        # (out, in, 4, 4) by offset in the upsampled frame, where an input is at every second one.
        summed_weight = fold_nearest_upsampling(weight).transpose(0, 1).flip(2, 3)
        phases = [(row, column) for row in range(2) for column in range(2)]
        patch_weight = torch.cat(
            [summed_weight[:, :, 1 - row :: 2, 1 - column :: 2] for row, column in phases]
        )
        self.conv = ConvReLU(patch_weight, patch_weight.new_zeros(len(patch_weight)))

        # Each output pixel's 3x3 weight, within the 4x4 pixels of four patches.
        shifted_weight = torch.cat(
            [F.pad(rgb_weight, (column, 1 - column, row, 1 - row)) for row, column in phases]
        )
        rgb_patch_weight = torch.cat(
            [shifted_weight[:, :, row::2, column::2] for row, column in phases], dim=1
        )
        # The stored weights give pixels in [0, 1], and the `VAE` protocol's are in [-1, 1].
        self.to_rgb = LinearConv(
            2 * rgb_patch_weight, 2 * rgb_bias.repeat(len(phases)) - 1, padding=0
        )

    def forward(self, x: Tensor) -> Tensor:
        """Map `x`, (F, H, W, C), to unclamped pixels, (F, 2 H, 2 W, 3)."""
        patches = self.conv(x)
        # The pixels outside the frame are the second conv's zero padding.
        pixels = patches.unflatten(3, (2, 2, -1))
        pixels[:, 0, :, 0].zero_()
        pixels[:, -1, :, 1].zero_()
        pixels[:, :, 0, :, 0].zero_()
        pixels[:, :, -1, :, 1].zero_()
        rgb_patches = self.to_rgb(patches).unflatten(3, (2, 2, _RGB_CHANNELS))
        frame_count, height, width, _ = x.shape
        return rgb_patches.transpose(2, 3).reshape(frame_count, 2 * height, 2 * width, -1)


class TinyDecoder(nn.Module):
    """The decoder. Each layer that doubles the frame rate is a pair, for even and odd frames."""

    def __init__(self, weights: StateDict) -> None:
        super().__init__()
        self.conv_in = ConvReLU(*_get_conv(weights, "decoder.1"))
        self.stage1 = MemoryStage(weights, "decoder", first_index=3)
        self.upsample1 = TinyUpsample(*_fold_pointwise_conv(weights, "decoder", 7))
        self.stage2 = MemoryStage(weights, "decoder", first_index=9)
        even_weight, odd_weight = _fold_pointwise_conv(weights, "decoder", 13)
        self.even_upsample2 = TinyUpsample(even_weight)
        self.odd_upsample2 = TinyUpsample(odd_weight)
        self.stage3 = MemoryStage(weights, "decoder", first_index=15)
        even_weight, odd_weight = _fold_pointwise_conv(weights, "decoder", 19)
        self.even_head = PixelHead(even_weight, *_get_conv(weights, "decoder.22"))
        self.odd_head = PixelHead(odd_weight, *_get_conv(weights, "decoder.22"))

    def forward(self, latents: Tensor, conv_cache: ConvCache) -> Tensor:
        """Decode normalized `latents`, (f, h, w, 16), to (F, 8 h, 8 w, 3) in [-1, 1].

        With an empty `conv_cache`, each latent frame starts a clip, and F is f. Otherwise they
        continue one clip, and F is 4 f.
        """
        is_clip_start = not conv_cache
        x = self.conv_in(_LATENT_BOUND * torch.tanh(latents / _LATENT_BOUND))
        x = self.upsample1(self.stage1(x, conv_cache))
        x = self.stage2(x, conv_cache)
        if is_clip_start:  # only the last of the 4 frames is kept
            self.stage3(self.even_upsample2(x), conv_cache, update_cache_only=True)
            x = self.stage3(self.odd_upsample2(x), conv_cache)
            return self.odd_head(x).clamp(-1, 1)
        x = _interleave_frames(self.even_upsample2(x), self.odd_upsample2(x))
        x = self.stage3(x, conv_cache)
        return _interleave_frames(self.even_head(x), self.odd_head(x)).clamp(-1, 1)


class FramePairConv(nn.Module):
    """A 3x3 conv with stride 2 on a pair of successive frames, which halves the frame rate."""

    def __init__(self, even_weight: Tensor, odd_weight: Tensor) -> None:
        super().__init__()
        self.even_conv = LinearConv(even_weight, stride=2)
        self.odd_conv = LinearConv(odd_weight, stride=2)

    def forward(self, even_frames: Tensor, odd_frames: Tensor) -> Tensor:
        """Map two of (F, H, W, C) to (F, H / 2, W / 2, C)."""
        return self.even_conv(even_frames) + self.odd_conv(odd_frames)


class TinyEncoder(nn.Module):
    """The encoder. In image mode, the frames that it would pair are equal, and it reads one."""

    def __init__(self, weights: StateDict, video_mode: bool) -> None:
        super().__init__()
        self.video_mode = video_mode
        self.conv_in = ConvReLU(*_get_conv(weights, "encoder.0"))
        even_weight, odd_weight = _fold_pointwise_conv(weights, "encoder", 2)
        self.downsample1: nn.Module
        if video_mode:
            self.downsample1 = FramePairConv(even_weight, odd_weight)
        else:
            self.downsample1 = LinearConv(even_weight + odd_weight, stride=2)
        self.stage1 = MemoryStage(weights, "encoder", first_index=4)
        self.downsample2 = FramePairConv(*_fold_pointwise_conv(weights, "encoder", 7))
        self.stage2 = MemoryStage(weights, "encoder", first_index=9)
        (weight,) = _fold_pointwise_conv(weights, "encoder", 12)
        self.downsample3 = LinearConv(weight, stride=2)
        self.stage3 = MemoryStage(weights, "encoder", first_index=14)
        self.conv_out = LinearConv(*_get_conv(weights, "encoder.17"))

    def forward(self, frames: Tensor, conv_cache: ConvCache) -> Tensor:
        """Encode `frames`, (F, H, W, 3) in [0, 1], to normalized latents, (f, H / 8, W / 8, 16).

        In image mode `conv_cache` must be empty, and f is F. In video mode f is F / 4, and must be
        1 if `conv_cache` is empty.
        """
        if self.video_mode:
            x = self.downsample1(self.conv_in(frames[0::2]), self.conv_in(frames[1::2]))
            time_steps = x.split(1)
        else:
            x = self.downsample1(self.conv_in(frames))
            time_steps = (x, x)
        if conv_cache:
            x = self.stage1(x, conv_cache)
            even_frames, odd_frames = x[0::2], x[1::2]
        else:
            even_frames, odd_frames = (self.stage1(step, conv_cache) for step in time_steps)
        x = self.stage2(self.downsample2(even_frames, odd_frames), conv_cache)
        x = self.stage3(self.downsample3(x), conv_cache)
        return self.conv_out(x)
