"""The Triton kernel of `optica.ops.text_attention`."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
RMS_BLOCK_CHANNELS = tl.constexpr(64)
RMS_STAGE_COUNT = tl.constexpr(6)  # so that 40 KB of loads are in flight


@triton.jit(do_not_specialize=["query_count", "num_heads"])
def text_attention(
    q: tl.tensor,
    inverse_rms: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    output: tl.tensor,
    query_count: tl.int32,
    num_heads: tl.int32,
    text_length: tl.int32,
    eps: tl.float32,
    HEAD_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Process BLOCK_TOKENS of a batch row's `query_count` queries.

    A program handles one head. Without `inverse_rms`, it computes that and handles every head.
    Without `values`, BLOCK_K covers the whole text.
    """
    tile = tl.program_id(0) if inverse_rms is None else tl.program_id(0) // num_heads
    tiles_per_row = tl.cdiv(query_count, BLOCK_TOKENS)
    batch_row = (tile // tiles_per_row).to(tl.int64)
    query_index = tile % tiles_per_row * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    token_mask = query_index < query_count
    token = batch_row * query_count + query_index
    text_offset = batch_row * text_length * num_heads * HEAD_DIM
    keys += text_offset
    mask += batch_row * text_length
    if values is not None:
        values += text_offset

    if inverse_rms is None:
        scale = _compute_inverse_rms(q, token, token_mask, num_heads * HEAD_DIM, eps, BLOCK_TOKENS)
        for index in range(num_heads):
            head = num_heads - 1 - index  # the channels that were read last are likeliest in L2
            _attend_with_head(
                q,
                scale,
                keys,
                values,
                mask,
                output,
                token,
                token_mask,
                head,
                num_heads,
                text_length,
                HEAD_DIM,
                BLOCK_TOKENS,
                BLOCK_CHANNELS,
                BLOCK_K,
            )
    else:
        scale = tl.load(inverse_rms + token, mask=token_mask, other=0.0)
        head = tl.program_id(0) % num_heads
        _attend_with_head(
            q,
            scale,
            keys,
            values,
            mask,
            output,
            token,
            token_mask,
            head,
            num_heads,
            text_length,
            HEAD_DIM,
            BLOCK_TOKENS,
            BLOCK_CHANNELS,
            BLOCK_K,
        )


@triton.jit
def _compute_inverse_rms(
    q: tl.tensor,
    token: tl.tensor,
    token_mask: tl.tensor,
    width: tl.int32,
    eps: tl.float32,
    BLOCK_TOKENS: tl.constexpr,
) -> tl.tensor:
    """Return 1 / RMS over the `width` channels of each of `token`."""
    square_sums = tl.zeros((BLOCK_TOKENS, RMS_BLOCK_CHANNELS), tl.float32)
    for start in tl.range(0, width, RMS_BLOCK_CHANNELS, num_stages=RMS_STAGE_COUNT):
        channel = start + tl.arange(0, RMS_BLOCK_CHANNELS)[None, :]
        in_bounds = token_mask[:, None] & (channel < width)
        x = tl.load(q + token[:, None] * width + channel, in_bounds, other=0.0).to(tl.float32)
        square_sums += x * x
    return tl.rsqrt(tl.sum(square_sums, 1) / width + eps)


@triton.jit
def _attend_with_head(
    q: tl.tensor,
    inverse_rms: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    output: tl.tensor,
    token: tl.tensor,
    token_mask: tl.tensor,
    head: tl.int32,
    num_heads: tl.int32,
    text_length: tl.int32,
    HEAD_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Store one head's result for each of `token`, given the text of their batch row."""
    channel = tl.arange(0, BLOCK_CHANNELS)
    row = (token * num_heads + head)[:, None]
    channel_mask = (channel < HEAD_DIM)[None, :]
    query = tl.load(
        q + row * HEAD_DIM + channel, mask=token_mask[:, None] & channel_mask, other=0.0
    )
    scale = inverse_rms * (LOG2_E * HEAD_DIM**-0.5)

    if values is None:
        key_index = tl.arange(0, BLOCK_K)
        key = _load_tile(keys, key_index, head, num_heads, text_length, HEAD_DIM, BLOCK_CHANNELS)
        logits = _compute_logits(query, scale, key, mask, key_index, text_length)
        weights = tl.exp2(logits - tl.max(logits, 1)[:, None])
        weights *= (1 / tl.sum(weights, 1))[:, None]
        output_mask = token_mask[:, None] & (key_index < text_length)[None, :]
        tl.store(output + row * text_length + key_index, weights.to(tl.bfloat16), mask=output_mask)
    else:
        # Online softmax, as in FlashAttention.
        max_logit = tl.full((BLOCK_TOKENS,), float("-inf"), tl.float32)
        weight_sum = tl.zeros((BLOCK_TOKENS,), tl.float32)
        accumulator = tl.zeros((BLOCK_TOKENS, BLOCK_CHANNELS), tl.float32)
        for start in range(0, text_length, BLOCK_K):
            key_index = start + tl.arange(0, BLOCK_K)
            key = _load_tile(
                keys, key_index, head, num_heads, text_length, HEAD_DIM, BLOCK_CHANNELS
            )
            logits = _compute_logits(query, scale, key, mask, key_index, text_length)
            new_max_logit = tl.maximum(max_logit, tl.max(logits, 1))
            weights = tl.exp2(logits - new_max_logit[:, None])
            correction = tl.exp2(max_logit - new_max_logit)
            value = _load_tile(
                values, key_index, head, num_heads, text_length, HEAD_DIM, BLOCK_CHANNELS
            )
            accumulator = tl.dot(weights.to(tl.bfloat16), value, accumulator * correction[:, None])
            max_logit = new_max_logit
            weight_sum = weight_sum * correction + tl.sum(weights, 1)
        accumulator *= (1 / weight_sum)[:, None]
        output_mask = token_mask[:, None] & channel_mask
        tl.store(output + row * HEAD_DIM + channel, accumulator.to(tl.bfloat16), mask=output_mask)


@triton.jit
def _load_tile(
    text: tl.tensor,
    key_index: tl.tensor,
    head: tl.int32,
    num_heads: tl.int32,
    text_length: tl.int32,
    HEAD_DIM: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Load one head of a tile of keys or values, padded with zeros."""
    channel = tl.arange(0, BLOCK_CHANNELS)[None, :]
    in_bounds = (key_index < text_length)[:, None] & (channel < HEAD_DIM)
    rows = text + (key_index[:, None] * num_heads + head) * HEAD_DIM
    return tl.load(rows + channel, in_bounds, other=0.0)


@triton.jit
def _compute_logits(
    query: tl.tensor,
    scale: tl.tensor,
    key: tl.tensor,
    mask: tl.tensor,
    key_index: tl.tensor,
    text_length: tl.int32,
) -> tl.tensor:
    """Return the base-2 logits, with -inf for masked and out-of-range keys."""
    is_attended = tl.load(mask + key_index, mask=key_index < text_length, other=0) != 0
    return tl.where(is_attended[None, :], tl.dot(query, key.T) * scale[:, None], float("-inf"))
