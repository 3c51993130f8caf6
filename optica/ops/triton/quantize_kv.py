"""The Triton kernel of `optica.ops.quantized_kv.quantize_kv`."""

import triton
import triton.language as tl

MIN_AMAX = tl.constexpr(2.0**-40)
FLOAT32_EXPONENT_MASK = tl.constexpr(0x7F800000)


@triton.jit(do_not_specialize=["scale_batch_stride", "position_count", "num_heads", "token_count"])
def quantize_kv(
    k: tl.tensor,
    v: tl.tensor,
    k_token_stride: tl.int32,
    v_token_stride: tl.int32,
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
    """Quantize one head of one block of a position's keys and values."""
    block_count = tl.cdiv(token_count, BLOCK_TOKENS)
    batch_index, position, head, block = locate_block(position_count, num_heads, block_count)
    token = block * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    channel = tl.arange(0, BLOCK_CHANNELS)
    mask = (token < token_count)[:, None] & (channel < HEAD_DIM)[None, :]
    first_row = (batch_index * position_count + position) * token_count
    matrix_index = position * num_heads + head
    scales += batch_index * scale_batch_stride + (matrix_index * block_count + block) * 2

    k += first_row * k_token_stride + head * HEAD_DIM
    key = tl.load(k + token[:, None] * k_token_stride + channel, mask, other=0.0).to(tl.float32)
    key_scale = compute_scale(tl.max(tl.abs(key)))
    tl.store(scales, key_scale)
    keys += batch_index * key_batch_stride + matrix_index * token_count * HEAD_DIM
    key = (key * invert_scale(key_scale)).to(tl.float8e4nv)
    tl.store(keys + token[:, None] * HEAD_DIM + channel, key, mask)

    v += first_row * v_token_stride + head * HEAD_DIM
    value = tl.load(v + token[:, None] * v_token_stride + channel, mask, other=0.0).to(tl.float32)
    value_scale = compute_scale(tl.max(tl.abs(value)))
    tl.store(scales + 1, value_scale)
    values += batch_index * value_batch_stride + matrix_index * HEAD_DIM * padded_token_count
    value = permute_tokens((value * invert_scale(value_scale)).to(tl.float8e4nv).T)
    value_mask = (channel < HEAD_DIM)[:, None] & (token < padded_token_count)[None, :]
    tl.store(values + channel[:, None] * padded_token_count + token, value, value_mask)


@triton.jit
def locate_block(position_count: tl.int32, num_heads: tl.int32, block_count: tl.int32) -> tl.tuple:
    """Return this program's batch index, position, head and block of tokens."""
    # Heads vary fastest, since neighboring heads share cache lines of the bfloat16 tensors.
    program = tl.program_id(0)
    slot = program // num_heads // block_count
    batch_index = (slot // position_count).to(tl.int64)
    position = (slot % position_count).to(tl.int64)
    return batch_index, position, program % num_heads, program // num_heads % block_count


@triton.jit
def compute_scale(amax: tl.tensor) -> tl.tensor:
    """Return the power of two that divides `amax` into [128, 256)."""
    exponent_bits = tl.maximum(amax, MIN_AMAX).to(tl.int32, bitcast=True) & FLOAT32_EXPONENT_MASK
    return exponent_bits.to(tl.float32, bitcast=True) * (1 / 128)


@triton.jit
def invert_scale(scale: tl.tensor) -> tl.tensor:
    """Return 1 / `scale` for a power of two, exactly. A GPU's default division is approximate."""
    one_bits: tl.constexpr = 0x3F800000
    return (2 * one_bits - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def permute_tokens(x: tl.tensor) -> tl.tensor:
    """Permute each 16 columns of `x` to the order 0, 1, 8, 9, 2, 3, 10, 11 and so on."""
    groups = x.reshape(x.shape[0], x.shape[1] // 16, 2, 4, 2)
    return groups.permute(0, 1, 3, 2, 4).reshape(x.shape[0], x.shape[1])
