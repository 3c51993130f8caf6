"""The Triton kernel of `optica.ops.norm_silu`."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["pixel_count"])
def norm_silu(
    x: tl.tensor,
    bias: tl.tensor,
    shortcut: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    total_output: tl.tensor,
    pixel_count: tl.int32,
    eps: tl.float32,
    IN_CHANNELS: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Process BLOCK_PIXELS pixels. It is memory-bound: each tensor is read or written once."""
    pixel = (tl.program_id(0).to(tl.int64) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS))[:, None]
    channel = tl.arange(0, BLOCK_CHANNELS)[None, :]
    offsets = pixel * IN_CHANNELS + channel
    input_mask = (pixel < pixel_count) & (channel < IN_CHANNELS)
    total = tl.load(x + offsets, input_mask, other=0.0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, channel < IN_CHANNELS, other=0.0).to(tl.float32)
    if shortcut is not None:
        total += tl.load(shortcut + offsets, input_mask, other=0.0).to(tl.float32)
    if total_output is not None:
        tl.store(total_output + offsets, total.to(tl.bfloat16), input_mask)
    inverse_norm = 1 / tl.maximum(tl.sqrt(tl.sum(total * total, 1)), eps)
    normalized = total * inverse_norm[:, None]
    normalized *= tl.load(weight + channel, channel < IN_CHANNELS, other=0.0).to(tl.float32)
    output_mask = (pixel < pixel_count) & (channel < OUT_CHANNELS)
    activated = (normalized * tl.sigmoid(normalized)).to(tl.bfloat16)
    tl.store(output + pixel * OUT_CHANNELS + channel, activated, output_mask)
