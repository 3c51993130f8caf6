"""The Triton kernel of `optica.ops.flash_attention`, for FP8 and for bfloat16 keys and values."""

import triton
import triton.language as tl

from optica.ops.triton.quantize_kv import compute_scale, invert_scale, permute_tokens

LOG2_E = tl.constexpr(1.4426950408889634)
# A row's largest weight is 2**8, so that FP8 holds weights down to 2**-17 of it.
LOG2_MAX_WEIGHT = tl.constexpr(8)


@triton.jit(
    do_not_specialize=[
        "scale_batch_stride",
        "query_count",
        "num_heads",
        "position_count",
        "token_count",
    ]
)
def flash_attention(
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    tail_keys: tl.tensor_descriptor,
    tail_values: tl.tensor_descriptor,
    scales: tl.tensor,
    q: tl.tensor_descriptor,
    output: tl.tensor_descriptor,
    scale_batch_stride: tl.int64,
    query_count: tl.int32,
    num_heads: tl.int32,
    position_count: tl.int32,
    token_count: tl.int32,
    HEAD_DIM: tl.constexpr,
    SCALE_BLOCK_TOKENS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Process one head of BLOCK_TOKENS queries, with online softmax. `scales` selects FP8.

    Softmax does not depend on the order of the keys. So one loop takes every position's complete
    tiles without a mask, and a second takes each position's remaining keys, in a smaller tile.
    """
    # Query tiles vary fastest, so that concurrent programs share their keys in the L2 cache.
    query_tiles = tl.cdiv(query_count, BLOCK_TOKENS)
    program = tl.program_id(0)
    head = program // query_tiles % num_heads
    batch_index = program // query_tiles // num_heads
    first_query = program % query_tiles * BLOCK_TOKENS
    query = q.load([batch_index, head, first_query, 0]).reshape(BLOCK_TOKENS, BLOCK_CHANNELS)
    query_scale = tl.full((), LOG2_E * HEAD_DIM**-0.5, tl.float32)
    if scales is not None:
        query = query.to(tl.float32)
        tile_scale = compute_scale(tl.max(tl.abs(query)))
        query = (query * invert_scale(tile_scale)).to(tl.float8e4nv)
        query_scale *= tile_scale
        scales += batch_index * scale_batch_stride

    # The unnormalized output is `accumulator * accumulator_scale`.
    accumulator = tl.zeros((BLOCK_TOKENS, BLOCK_CHANNELS), tl.float32)
    accumulator_scale = tl.full((), 1.0, tl.float32)
    max_logit = tl.full((BLOCK_TOKENS,), float("-inf"), tl.float32)
    weight_sum = tl.zeros((BLOCK_TOKENS,), tl.float32)
    state = (accumulator, accumulator_scale, max_logit, weight_sum)

    block_count = tl.cdiv(token_count, SCALE_BLOCK_TOKENS)
    if keys is not None:
        # One loop, so that prefetching continues across positions. Counters avoid a division.
        matrix_index = head
        start = 0
        for _ in range(position_count * (token_count // BLOCK_K)):
            scale_index = matrix_index * block_count + start // SCALE_BLOCK_TOKENS
            key, value = _load_tiles(keys, values, batch_index, matrix_index, start)
            state = _attend_to_tile(state, query, query_scale, key, value, scales, scale_index)
            is_last_tile = start + 2 * BLOCK_K > token_count
            matrix_index = tl.where(is_last_tile, matrix_index + num_heads, matrix_index)
            start = tl.where(is_last_tile, 0, start + BLOCK_K)
    if tail_keys is not None:
        tail_length = token_count % BLOCK_K
        for position in range(position_count):
            matrix_index = position * num_heads + head
            scale_index = (matrix_index + 1) * block_count - 1
            key, value = _load_tiles(tail_keys, tail_values, batch_index, matrix_index, 0)
            state = _attend_to_tile(
                state, query, query_scale, key, value, scales, scale_index, tail_length
            )

    accumulator, accumulator_scale, max_logit, weight_sum = state
    accumulator *= (accumulator_scale / weight_sum)[:, None]
    output_tile = accumulator.to(tl.bfloat16).reshape(1, 1, BLOCK_TOKENS, BLOCK_CHANNELS)
    output.store([batch_index, head, first_query, 0], output_tile)


@triton.jit
def _load_tiles(
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    batch_index: tl.int32,
    matrix_index: tl.int32,
    start: tl.int32,
) -> tl.tuple:
    """Load (keys, channels) tiles from the token `start`. Elements out of bounds are zero."""
    key_count: tl.constexpr = keys.block_shape[2]
    channel_count: tl.constexpr = keys.block_shape[3]
    key = keys.load([batch_index, matrix_index, start, 0]).reshape(key_count, channel_count)
    if key.dtype.is_fp8():
        value = values.load([batch_index, matrix_index, 0, start])
        value = value.reshape(channel_count, key_count).T
    else:
        value = values.load([batch_index, matrix_index, start, 0])
        value = value.reshape(key_count, channel_count)
    return key, value


@triton.jit
def _attend_to_tile(
    state: tl.tuple,
    query: tl.tensor,
    query_scale: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    scales: tl.tensor,
    scale_index: tl.int32,
    key_count: tl.int32 = None,
) -> tl.tuple:
    """Return the online softmax's `state` after one more tile, of which `key_count` keys count."""
    accumulator, accumulator_scale, max_logit, weight_sum = state
    logit_scale = query_scale
    if scales is not None:
        logit_scale *= tl.load(scales + 2 * scale_index)
        value_scale = tl.load(scales + 2 * scale_index + 1)

    products = tl.dot(query, key.T)
    if key_count is not None:
        is_attended = tl.arange(0, key.shape[0]) < key_count
        products = tl.where(is_attended[None, :], products, float("-inf"))
    new_max_logit = tl.maximum(max_logit, tl.max(products, 1) * logit_scale)
    logit_offset = LOG2_MAX_WEIGHT - new_max_logit
    weights = tl.exp2(products * logit_scale + logit_offset[:, None])
    correction = tl.exp2(max_logit - new_max_logit)
    weight_sum = weight_sum * correction + tl.sum(weights, 1)

    if scales is not None:
        # Hopper's FP8 tensor cores accumulate with about 14 bits, and would drop the terms of a
        # long sum. So each tile's GEMM starts from zero, and its result is added in float32.
        tile_output = tl.dot(permute_tokens(weights.to(tl.float8e4nv)), value)
        correction *= accumulator_scale * invert_scale(value_scale)
        accumulator = tl.fma(accumulator, correction[:, None], tile_output)
        accumulator_scale = value_scale
    else:
        accumulator = tl.dot(weights.to(tl.bfloat16), value, accumulator * correction[:, None])
    return accumulator, accumulator_scale, new_max_logit, weight_sum
