"""The Triton kernel of `optica.ops.quantized_kv.launch_dequantize_kv`."""

import triton
import triton.language as tl

from optica.ops.triton.quantize_kv import locate_block


@triton.jit(do_not_specialize=["scale_batch_stride", "position_count", "num_heads", "token_count"])
def dequantize_kv(
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    key_batch_stride: tl.int64,
    value_batch_stride: tl.int64,
    scale_batch_stride: tl.int64,
    position_count: tl.int32,
    num_heads: tl.int32,
    token_count: tl.int32,
    padded_token_count: tl.int32,
    HEAD_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Dequantize one head of one block of a position's keys and values."""
    block_count = tl.cdiv(token_count, BLOCK_TOKENS)
    batch_index, position, head, block = locate_block(position_count, num_heads, block_count)
    token = block * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    channel = tl.arange(0, BLOCK_CHANNELS)
    mask = (token < token_count)[:, None] & (channel < HEAD_DIM)[None, :]
    matrix_index = position * num_heads + head
    scales += batch_index * scale_batch_stride + (matrix_index * block_count + block) * 2

    keys += batch_index * key_batch_stride + matrix_index * token_count * HEAD_DIM
    key = tl.load(keys + token[:, None] * HEAD_DIM + channel, mask)
    values += batch_index * value_batch_stride + matrix_index * HEAD_DIM * padded_token_count
    value_mask = (channel < HEAD_DIM)[:, None] & (token < padded_token_count)[None, :]
    value = tl.load(values + channel[:, None] * padded_token_count + token, value_mask)
    groups = value.reshape(BLOCK_CHANNELS, BLOCK_TOKENS // 16, 4, 2, 2)
    value = groups.permute(0, 1, 3, 2, 4).reshape(BLOCK_CHANNELS, BLOCK_TOKENS).T

    first_row = (batch_index * position_count + position) * token_count
    first_offset = (first_row * num_heads + head) * HEAD_DIM
    offsets = token[:, None] * num_heads * HEAD_DIM + channel
    key = key.to(tl.float32) * tl.load(scales)
    tl.store(k + first_offset + offsets, key.to(tl.bfloat16), mask)
    value = value.to(tl.float32) * tl.load(scales + 1)
    tl.store(v + first_offset + offsets, value.to(tl.bfloat16), mask)
