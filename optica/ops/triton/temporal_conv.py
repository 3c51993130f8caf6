"""The Triton kernel of `optica.ops.temporal_conv`."""

import triton
import triton.language as tl


# Only the divisibility of `width` matters, so all passes of one model share one compilation.
@triton.jit(do_not_specialize=["slot_count", "output_count", "carry_count", "token_count"])
def temporal_conv(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    sources: tl.tensor,
    residual: tl.tensor,
    carry: tl.tensor,
    output: tl.tensor,
    slot_count: tl.int32,
    output_count: tl.int32,
    carry_count: tl.int32,
    token_count: tl.int32,
    width: tl.int32,
    SOURCES_PER_OUTPUT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute one output tile as a compute-bound GEMM. Each tap reads its source slot in place."""
    # Channel tiles vary fastest, so that concurrent programs share their tokens in the L2 cache.
    channel_tiles = tl.cdiv(width, BLOCK_CHANNELS)
    token_tiles = tl.cdiv(token_count, BLOCK_TOKENS)
    program = tl.program_id(0)
    channel = program % channel_tiles * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    token = program // channel_tiles % token_tiles * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    flat_output_index = (program // channel_tiles // token_tiles).to(tl.int64)
    batch_index = flat_output_index // output_count
    output_index = flat_output_index % output_count
    k = tl.arange(0, BLOCK_K)
    # Out-of-range rows and columns wrap around instead of being masked, and are not stored.
    input_offsets = (token % token_count)[:, None] * width + k[None, :]
    weight_offsets = (channel % width)[None, :] * 3 * width + k[:, None]

    accumulator = tl.zeros((BLOCK_TOKENS, BLOCK_CHANNELS), tl.float32)
    accumulator_scale = tl.full((BLOCK_TOKENS,), 1.0, tl.float32)
    for source_index in range(SOURCES_PER_OUTPUT):
        source = tl.load(sources + output_index * SOURCES_PER_OUTPUT + source_index)
        first_token = (batch_index * slot_count + tl.maximum(source, 0)) * token_count
        if x_scales is not None:
            # Each source token has its own FP8 scale, so the accumulator is rescaled to match it.
            scale = tl.where(
                source >= 0,
                tl.load(x_scales + first_token + token % token_count),
                accumulator_scale,
            )
            accumulator *= (accumulator_scale / scale)[:, None]
            accumulator_scale = scale
        source_slot = x + first_token * width
        tap_weight = weight + source_index % 3 * width
        for start in range(0, tl.where(source >= 0, width, 0), BLOCK_K):
            k_mask = k < width - start
            x_tile = tl.load(source_slot + input_offsets + start, mask=k_mask[None, :], other=0.0)
            weight_tile = tl.load(
                tap_weight + weight_offsets + start, mask=k_mask[:, None], other=0.0
            )
            accumulator = tl.dot(x_tile, weight_tile, accumulator)
    if x_scales is not None:
        accumulator *= (
            accumulator_scale[:, None] * tl.load(weight_scales + channel % width)[None, :]
        )

    offsets = token[:, None] * width + channel[None, :]
    mask = (token < token_count)[:, None] & (channel < width)[None, :]
    if residual is not None:  # noqa: SIM102, since only the outer condition is a constant
        if output_index < slot_count:
            term = residual + (batch_index * slot_count + output_index) * token_count * width
            accumulator += tl.load(term + offsets, mask=mask).to(tl.float32)
    if carry is not None:  # noqa: SIM102
        if output_index < carry_count:
            term = carry + (batch_index * 2 + output_index) * token_count * width
            accumulator += tl.load(term + offsets, mask=mask).to(tl.float32)
    output_slot = output + flat_output_index * token_count * width
    tl.store(output_slot + offsets, accumulator.to(tl.bfloat16), mask=mask)
