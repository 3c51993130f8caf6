"""The launch of the Triton softmax attention kernel, which takes FP8 or bfloat16 keys and values.

It is an autotuning candidate of `optica.ops.fp8_attention` and of `optica.ops.sdpa`.
"""

import math

from torch import Tensor

from optica.ops import launch
from optica.ops.autotune import TileConfig
from optica.ops.launch import TiledTensor
from optica.ops.quantized_kv import SCALE_BLOCK_TOKENS

_MIN_DOT_SIZE = 32  # of the reduction dimension of a `tl.dot` in FP8


def _pad_to_dot_size(size: int) -> int:
    return max(_MIN_DOT_SIZE, launch.round_up_to_power_of_two(size))


def _make_aligned(tensor: Tensor) -> Tensor:
    if launch.is_aligned(tensor):
        return tensor
    return launch.make_contiguous_aligned(tensor, tensor.dtype)


def _tile_matrices(tensor: Tensor, tile_shape: tuple[int, int]) -> TiledTensor | None:
    """Tile the last two of the four dimensions of `tensor`. Return None if it is empty."""
    return TiledTensor(tensor, (1, 1, *tile_shape)) if tensor.numel() else None


def launch_flash_attention(
    q: Tensor, keys: Tensor, values: Tensor, scales: Tensor | None, tile: TileConfig
) -> Tensor:
    """Compute unmasked softmax attention to the keys of P positions of T tokens each.

    Args:
        q: (B, queries, H, d) in bfloat16.
        keys: (B, P * H, T, d).
        values: The same, or with `scales` as in `QuantizedKV`, (B, P * H, d, padded T).
        scales: Those of `QuantizedKV` if the keys and values are FP8, and otherwise None.
        tile: BLOCK_TOKENS counts queries, and BLOCK_K keys. It must divide `SCALE_BLOCK_TOKENS`.
            BLOCK_CHANNELS is replaced with the padded head dim.

    Returns:
        (B, queries, H, d).
    """
    batch_size, query_count, num_heads, head_dim = q.shape
    position_count = keys.shape[1] // num_heads
    token_count = keys.shape[2]
    q, keys, values = map(_make_aligned, (q, keys, values))
    output = q.new_empty(q.shape)
    tile = tile._replace(BLOCK_CHANNELS=_pad_to_dot_size(head_dim))

    def tile_tokens(tokens: slice, tile_length: int) -> tuple[TiledTensor | None, ...]:
        tile_shape = (tile_length, tile.BLOCK_CHANNELS)
        tiled_keys = _tile_matrices(keys[:, :, tokens], tile_shape)
        if scales is None:
            return tiled_keys, _tile_matrices(values[:, :, tokens], tile_shape)
        return tiled_keys, _tile_matrices(values[..., tokens], tile_shape[::-1])

    query_tile_shape = (tile.BLOCK_TOKENS, tile.BLOCK_CHANNELS)
    tail_length = token_count % tile.BLOCK_K
    tail_start = token_count - tail_length
    # In bfloat16, T is the length of the whole history. A fixed size avoids compiling for each.
    tail_tile_length = tile.BLOCK_K if scales is None else _pad_to_dot_size(tail_length)
    launch.launch_triton(
        "flash_attention",
        batch_size * num_heads * math.ceil(query_count / tile.BLOCK_TOKENS),
        *tile_tokens(slice(tail_start), tile.BLOCK_K),
        *tile_tokens(slice(tail_start, None), tail_tile_length),
        scales,
        _tile_matrices(q.transpose(1, 2), query_tile_shape),
        _tile_matrices(output.transpose(1, 2), query_tile_shape),
        0 if scales is None else scales.stride(0),
        query_count,
        num_heads,
        position_count,
        token_count,
        HEAD_DIM=head_dim,
        SCALE_BLOCK_TOKENS=SCALE_BLOCK_TOKENS,
        **tile._asdict(),
        enable_fp_fusion=True,
        flops=4 * q.numel() * position_count * token_count,
    )
    return output
