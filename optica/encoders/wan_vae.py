"""The Wan2.1 VAE, rebuilt for inference from the weights of diffusers' `AutoencoderKLWan`.

Layers exchange a `DeferredSum` of (F, H, W, C), so that a conv's bias, a shortcut and the next norm
are one kernel.

On a clip's first frame, a causal 3-D conv reads zeros at every temporal kernel offset but the last,
and the convs that resample time are skipped. In image mode every frame is a first frame, so the
network is 2-D. In video mode the first frame is a pass of its own, and a `ConvCache` carries each
causal conv's last input frames from one chunk of the clip to the next.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optica.encoders.wan_checkpoint import WAN_DEFAULT_CONFIG
from optica.errors import CheckpointError
from optica.ops.norm_silu import L2_NORM_EPS, DeferredSum, norm_silu
from optica.utils.modified_layers import check_unmodified, record_spec

ConvCache = dict[nn.Module, Tensor]  # each causal conv's last input frames, (F, H, W, C)

_TEMPORAL_KERNEL_SIZE = 3
_CUDNN_CHANNEL_MULTIPLE = 64
# The statistics of the released VAE's latents, which identify its latent space.
_RELEASED_STATISTICS = {key: WAN_DEFAULT_CONFIG[key] for key in ("latents_mean", "latents_std")}
_STATISTICS_TOLERANCE = 1e-3


def has_released_statistics(config: Mapping[str, Any]) -> bool:
    """Return whether an `AutoencoderKLWan` config has the latent statistics of Wan2.1's VAE."""
    for key, released_values in _RELEASED_STATISTICS.items():
        values = config.get(key, released_values)  # they are also diffusers' defaults
        if not isinstance(values, list | tuple) or len(values) != len(released_values):
            return False
        for value, released_value in zip(values, released_values, strict=True):
            is_number = isinstance(value, int | float)
            if not is_number or not abs(value - released_value) <= _STATISTICS_TOLERANCE:
                return False
    return True


def build_networks(vae: Any, video_mode: bool) -> tuple["WanNetwork", "WanNetwork"]:
    """Return the encoder, which outputs the posterior's moments, and the decoder.

    Args:
        vae: An `AutoencoderKLWan`. Only its weights are read, so no layer may be modified.
        video_mode: Whether to compress time, instead of processing each frame independently.
    """
    if vae.config.is_residual or vae.config.patch_size is not None:
        raise CheckpointError("this is a Wan2.2 VAE, and only Wan2.1's is supported")
    with torch.device("meta"):
        spec = record_spec(type(vae).from_config(vae.config))
    for name in ("encoder", "quant_conv", "post_quant_conv", "decoder"):
        action = f"fold the Wan VAE's {name}"
        check_unmodified(getattr(vae, name), spec.children[name], action=action)

    encoder_layers = [vae.encoder.conv_in, *vae.encoder.down_blocks, *_list_mid_layers(vae.encoder)]
    encoder = _convert_network(encoder_layers, vae.encoder, video_mode)
    encoder.append(_convert_conv(vae.quant_conv, video_mode))

    decoder_layers = [vae.post_quant_conv, vae.decoder.conv_in, *_list_mid_layers(vae.decoder)]
    for block in vae.decoder.up_blocks:
        decoder_layers += [*block.resnets, *(block.upsamplers or [])]
    return encoder, _convert_network(decoder_layers, vae.decoder, video_mode)


def pad_for_cudnn(network: nn.Module) -> None:
    """Zero-pad the input channels of the residual blocks' 3-D convs to a multiple of 64, in place.

    At 96 channels cuDNN falls back to an Ampere kernel, which on an H100 takes 1.7 times as long as
    the Hopper kernel does at 128.
    """
    for block in network.modules():
        if not isinstance(block, ResidualBlock):
            continue
        for layer in (block.norm_conv1, block.norm_conv2):
            padding = -len(layer.weight) % _CUDNN_CHANNEL_MULTIPLE
            if isinstance(layer.conv, CausalConv) and padding:
                layer.weight = nn.Parameter(F.pad(layer.weight, (0, padding)))
                conv_weight = F.pad(layer.conv.weight, (0, 0, 0, 0, 0, 0, 0, padding))
                layer.conv = CausalConv(conv_weight, layer.conv.bias)


def fold_nearest_upsampling(weight: Tensor) -> Tensor:
    """Convert a conv's `weight`, (out, in, 3, 3), to the (in, out, 4, 4) one of `Upsample`."""
    summed_weight = F.avg_pool2d(F.pad(weight, (1, 1, 1, 1)), 2, stride=1, divisor_override=1)
    return summed_weight.flip(2, 3).transpose(0, 1)


def _list_mid_layers(network: Any) -> list[nn.Module]:
    first_resnet, second_resnet = network.mid_block.resnets
    (attention,) = network.mid_block.attentions
    return [first_resnet, attention, second_resnet]


def _convert_network(layers: list[Any], network: Any, video_mode: bool) -> "WanNetwork":
    """Convert `layers`, followed by the output norm and conv of diffusers' `network`."""
    converted = WanNetwork()
    for layer in layers:
        converted.extend(_convert_layer(layer, video_mode))
    converted.append(NormConv(network.norm_out, _convert_conv(network.conv_out, video_mode)))
    return converted


def _convert_layer(layer: Any, video_mode: bool) -> list[nn.Module]:
    match type(layer).__name__:
        case "WanResidualBlock":
            return [ResidualBlock(layer, video_mode)]
        case "WanAttentionBlock":
            return [PixelAttention(layer)]
        case "WanResample":
            return _convert_resample(layer, video_mode)
        case _:
            return [_convert_conv(layer, video_mode)]


def _convert_resample(layer: Any, video_mode: bool) -> list[nn.Module]:
    spatial_conv = layer.resample[1]
    time_conv = getattr(layer, "time_conv", None) if video_mode else None
    if "up" in layer.mode:
        upsample = Upsample(spatial_conv.weight, spatial_conv.bias)
        if time_conv is None:
            return [upsample]
        return [TimeUpsample(time_conv.weight, time_conv.bias), upsample]
    downsample = Downsample(spatial_conv.weight, spatial_conv.bias)
    if time_conv is None:
        return [downsample]
    return [downsample, TimeDownsample(time_conv.weight, time_conv.bias)]


def _convert_conv(layer: Any, video_mode: bool) -> "FrameConv":
    if video_mode and layer.weight.shape[2] > 1:
        return CausalConv(layer.weight, layer.bias)
    return FrameConv(layer.weight[:, :, -1], layer.bias)


def _convert_norm_weight(gamma: Tensor) -> nn.Parameter:
    """Scale an RMSNorm's `gamma` so that it applies to an L2-normalized vector."""
    return nn.Parameter(torch.flatten(gamma) * len(gamma) ** 0.5)


class WanNetwork(nn.ModuleList):
    """The encoder or the decoder, as a sequence of layers."""

    def forward(self, images: Tensor, conv_cache: ConvCache) -> Tensor:
        """Run the layers on `images`, (F, C, H, W). The output has the same axes."""
        x = DeferredSum(images.permute(0, 2, 3, 1))
        for layer in self:
            x = layer(x, conv_cache)
        return x.compute_sum().permute(0, 3, 1, 2)


class FrameConv(nn.Module):
    """A 2-D conv on each frame, whose bias is deferred."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        memory_format = torch.channels_last if weight.ndim == 4 else torch.channels_last_3d
        self.weight = nn.Parameter(weight.clone(memory_format=memory_format))
        self.bias = nn.Parameter(bias)

    def forward(
        self, x: DeferredSum, conv_cache: ConvCache, includes_cache: bool = False
    ) -> DeferredSum:
        """Convolve `x`. With `includes_cache`, it already begins with this conv's cached frames."""
        frames = x.compute_sum()
        if self in conv_cache and not includes_cache:
            frames = torch.cat([conv_cache[self], frames])
        return self._convolve_frames(frames, conv_cache)

    def _convolve_frames(self, frames: Tensor, conv_cache: ConvCache) -> DeferredSum:
        """Convolve channels-last `frames`, which begin with this conv's cached frames."""
        output = self._convolve_images(frames.permute(0, 3, 1, 2))
        return DeferredSum(output.permute(0, 2, 3, 1), self.bias)

    def _convolve_images(self, images: Tensor) -> Tensor:
        return F.conv2d(images, self.weight, padding=self.weight.shape[2] // 2)


class Downsample(FrameConv):
    """A 3x3 conv with stride 2."""

    def _convolve_images(self, images: Tensor) -> Tensor:
        return F.conv2d(F.pad(images, (0, 1, 0, 1)), self.weight, stride=2)


class Upsample(FrameConv):
    """Nearest-neighbor 2x upsampling followed by a 3x3 conv, in 4 / 9 of the FLOPs.

    An output's nine kernel offsets fall on only four inputs. So each of the four output phases is a
    2x2 conv with summed weights, and together they are one transposed 4x4 conv.
    """

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__(fold_nearest_upsampling(weight), bias)

    def _convolve_images(self, images: Tensor) -> Tensor:
        return F.conv_transpose2d(images, self.weight, stride=2, padding=1)


class CausalConv(FrameConv):
    """A 3-D conv on each frame and the two before it."""

    temporal_stride = 1

    def _convolve_frames(self, frames: Tensor, conv_cache: ConvCache) -> DeferredSum:
        if self not in conv_cache:
            return self._convolve_first_frame(frames, conv_cache)
        cached_count = _TEMPORAL_KERNEL_SIZE - self.temporal_stride
        conv_cache[self] = frames[-cached_count:].clone()
        padding = self.weight.shape[3] // 2
        output = F.conv3d(
            frames[None].permute(0, 4, 1, 2, 3),
            self.weight,
            stride=(self.temporal_stride, 1, 1),
            padding=(0, padding, padding),
        )
        return DeferredSum(output[0].permute(1, 2, 3, 0), self.bias)

    def _convolve_first_frame(self, frame: Tensor, conv_cache: ConvCache) -> DeferredSum:
        conv_cache[self] = torch.cat([torch.zeros_like(frame), frame])
        return super()._convolve_frames(frame, conv_cache)

    def _convolve_images(self, images: Tensor) -> Tensor:
        return F.conv2d(images, self.weight[:, :, -1], padding=self.weight.shape[3] // 2)


class TimeDownsample(CausalConv):
    """A causal conv that halves the number of frames. A clip's first frame bypasses it."""

    temporal_stride = 2

    def _convolve_first_frame(self, frame: Tensor, conv_cache: ConvCache) -> DeferredSum:
        conv_cache[self] = frame
        return DeferredSum(frame)


class TimeUpsample(CausalConv):
    """A causal conv whose output channels are two frames. It never reads a clip's first frame."""

    def forward(
        self, x: DeferredSum, conv_cache: ConvCache, includes_cache: bool = False
    ) -> DeferredSum:
        """Double the number of frames in `x`, unless it is a clip's first frame."""
        if self not in conv_cache:
            conv_cache[self] = x.value.new_zeros(_TEMPORAL_KERNEL_SIZE - 1, *x.value.shape[1:])
            return x
        output = super().forward(x, conv_cache, includes_cache).compute_sum()
        frame_pairs = output.unflatten(3, (2, -1))
        return DeferredSum(frame_pairs.movedim(3, 1).flatten(0, 1))


class NormConv(nn.Module):
    """RMSNorm over the channels of each pixel, SiLU, and a conv."""

    def __init__(self, norm: Any, conv: FrameConv) -> None:
        super().__init__()
        self.weight = _convert_norm_weight(norm.gamma)
        self.conv = conv

    def forward(self, x: DeferredSum, conv_cache: ConvCache, return_input: bool = False) -> Any:
        """Return the conv's `DeferredSum`, paired with the sum of `x` if `return_input` is set."""
        # Only bf16 has a kernel. fp32 is the VAE's default, so it is not reported as a fallback.
        normalize = norm_silu if x.dtype == torch.bfloat16 else norm_silu.reference
        frames, input_sum = normalize(x, self.weight, return_input, conv_cache.get(self.conv))
        output = self.conv(DeferredSum(frames), conv_cache, includes_cache=self.conv in conv_cache)
        return (output, input_sum) if return_input else output


class ResidualBlock(nn.Module):
    """Two `NormConv` layers and a shortcut, which is a 1x1 conv if the channel count changes."""

    def __init__(self, block: Any, video_mode: bool) -> None:
        super().__init__()
        self.norm_conv1 = NormConv(block.norm1, _convert_conv(block.conv1, video_mode))
        self.norm_conv2 = NormConv(block.norm2, _convert_conv(block.conv2, video_mode))
        has_conv = not isinstance(block.conv_shortcut, nn.Identity)
        self.shortcut = _convert_conv(block.conv_shortcut, video_mode) if has_conv else None

    def forward(self, x: DeferredSum, conv_cache: ConvCache) -> DeferredSum:
        """Return the second conv's output, with the shortcut's addition deferred."""
        x, shortcut = self.norm_conv1(x, conv_cache, return_input=True)
        if self.shortcut is not None:
            shortcut = self.shortcut(DeferredSum(shortcut), conv_cache).compute_sum()
        return self.norm_conv2(x, conv_cache)._replace(shortcut=shortcut)


class PixelAttention(nn.Module):
    """Single-head self attention among the pixels of each frame."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.weight = _convert_norm_weight(block.norm.gamma)
        self.to_qkv = FrameConv(block.to_qkv.weight, block.to_qkv.bias)
        self.proj = FrameConv(block.proj.weight, block.proj.bias)

    def forward(self, x: DeferredSum, conv_cache: ConvCache) -> DeferredSum:
        """Return the attention's output, with the shortcut's addition deferred."""
        shortcut = x.compute_sum()
        normalized = DeferredSum(F.normalize(shortcut, dim=-1, eps=L2_NORM_EPS) * self.weight)
        qkv = self.to_qkv(normalized, conv_cache).compute_sum()
        q, k, v = qkv.flatten(1, 2)[:, None].chunk(3, dim=-1)
        attended = F.scaled_dot_product_attention(q, k, v).reshape(shortcut.shape)
        return self.proj(DeferredSum(attended), conv_cache)._replace(shortcut=shortcut)
