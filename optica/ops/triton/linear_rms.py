"""The Triton kernel of `optica.ops.linear_rms`."""

import triton
import triton.language as tl


# Only the divisibility of the widths matters, so all passes of one model share one compilation.
@triton.jit(do_not_specialize=["token_count", "program_count"])
def linear_rms(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    output: tl.tensor,
    square_sums: tl.tensor,
    token_count: tl.int32,
    in_features: tl.int32,
    out_features: tl.int32,
    rms_start: tl.int32,
    rms_stop: tl.int32,
    program_count: tl.int32,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute every `program_count`-th tile of a GEMM, and its rows' partial sums of squares.

    `square_sums` is (channel tiles, tokens), for the tiles that overlap [rms_start, rms_stop).
    """
    channel_tiles = tl.cdiv(out_features, BLOCK_CHANNELS)
    tile_count = tl.cdiv(token_count, BLOCK_TOKENS) * channel_tiles
    step_count = tl.cdiv(in_features, BLOCK_K)
    tl.assume(step_count > 0)  # or the epilogue is compiled a second time, for an empty sum
    # Flattening the two loops overlaps a tile's epilogue with the next tile's first loads.
    for tile in tl.range(tl.program_id(0), tile_count, program_count, flatten=True):
        # Channel tiles vary fastest, so that concurrent programs share their tokens in L2.
        first_token = tile // channel_tiles * BLOCK_TOKENS
        first_channel = tile % channel_tiles * BLOCK_CHANNELS
        accumulator = tl.zeros((BLOCK_TOKENS, BLOCK_CHANNELS), tl.float32)
        for step in range(step_count):
            x_tile = x.load([first_token, step * BLOCK_K])
            weight_tile = weight.load([first_channel, step * BLOCK_K])
            accumulator = tl.dot(x_tile, weight_tile.T, accumulator)

        token = first_token + tl.arange(0, BLOCK_TOKENS)
        channel = first_channel + tl.arange(0, BLOCK_CHANNELS)
        token_mask = token < token_count
        channel_mask = channel < out_features
        if x_scales is not None:
            accumulator *= tl.load(x_scales + token, mask=token_mask, other=0.0)[:, None]
            accumulator *= tl.load(weight_scales + channel, mask=channel_mask, other=0.0)[None, :]

        if first_channel < rms_stop and first_channel + BLOCK_CHANNELS > rms_start:
            is_included = (channel >= rms_start) & (channel < rms_stop)
            squares = tl.where(is_included[None, :], accumulator * accumulator, 0.0)
            sum_index = first_channel // BLOCK_CHANNELS - rms_start // BLOCK_CHANNELS
            sums = square_sums + sum_index.to(tl.int64) * token_count
            tl.store(sums + token, tl.sum(squares, 1), mask=token_mask)

        output_tile = output + first_token.to(tl.int64) * out_features
        offsets = tl.arange(0, BLOCK_TOKENS)[:, None] * out_features + channel[None, :]
        mask = token_mask[:, None] & channel_mask[None, :]
        tl.store(output_tile + offsets, accumulator.to(tl.bfloat16), mask=mask)
