"""Cross attention to the prompts during generation, fused with the RMSNorm of the queries."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optica.ops import autotune, launch
from optica.ops.autotune import TileConfig
from optica.ops.backend import get_backend
from optica.ops.launch import make_contiguous_aligned
from optica.ops.normalization import RMS_EPS, compute_inverse_rms, launch_inverse_rms
from optica.ops.op import Op, register_torch_op
from optica.ops.precision import upcast_to_float32
from optica.ops.sample_inputs import SampleInputFactory
from optica.ops.sdpa import run_sdpa
from optica.ops.shapes import check_rank, check_shape, raise_shape_error

# BLOCK_K counts text tokens. Each launch replaces BLOCK_CHANNELS with the padded head dim.
_TILES = (
    TileConfig(BLOCK_TOKENS=64, BLOCK_CHANNELS=128, BLOCK_K=64, num_warps=4, num_stages=2),
    TileConfig(BLOCK_TOKENS=128, BLOCK_CHANNELS=128, BLOCK_K=64, num_warps=8, num_stages=3),
)
# One program computes its tokens' RMS and then attends with each head, while they may still be in
# the L2 cache. That saves a launch and a pass over q, but leaves fewer programs to fill the GPU.
_FUSED_RMS_TILE = _TILES[0]._replace(num_stages=3)
FUSED_RMS_VARIANT = f"{_FUSED_RMS_TILE.name} fused RMS"
_MIN_DOT_SIZE = 16  # of each dimension of a `tl.dot`
_SAMPLE_PADDING_TOKENS = 3


def _check_shapes(q: Tensor, keys: Tensor, values: Tensor | None, mask: Tensor) -> None:
    axes = ("batch", "length", "heads", "head_dim")
    batch_size, text_length, num_heads, head_dim = check_rank("keys", keys, axes)
    width = num_heads * head_dim
    query_batch_size, _, _, query_width = check_rank("q", q)
    if (query_batch_size, query_width) != (batch_size, width):
        raise_shape_error("q", q, f"({batch_size}, slots, tokens, {width}) to match keys")
    check_shape("values", values, (batch_size, text_length, num_heads, head_dim))
    check_shape("mask", mask, (batch_size, text_length))


def _run_reference(q: Tensor, keys: Tensor, values: Tensor | None, mask: Tensor) -> Tensor:
    """Normalize `q` by its RMS, and compute softmax attention to each row's L text tokens.

    Args:
        q: (B, P, T, D).
        keys: (B, L, H, d), multiplied by the weight of the RMSNorm of `q`.
        values: (B, L, H, d), or None to get the attention probabilities.
        mask: (B, L), true for the tokens to attend to. It must be true for each first token.

    Returns:
        (B, P, T, D), or without `values` the probabilities, (B, P, T, H * L).
    """
    batch_size, _, num_heads, head_dim = keys.shape
    inverse_rms = compute_inverse_rms(q)
    if values is not None:
        queries = (q * inverse_rms).to(q.dtype).view(batch_size, -1, num_heads, head_dim)
        return run_sdpa(queries, keys, values, mask).reshape(q.shape)
    logits = torch.matmul(
        upcast_to_float32(q).reshape(batch_size, -1, num_heads, head_dim).transpose(1, 2),
        upcast_to_float32(keys).permute(0, 2, 3, 1),
    )
    logits.mul_(inverse_rms.view(batch_size, 1, -1, 1) * head_dim**-0.5)
    logits.masked_fill_(~mask[:, None, None], -torch.inf)
    return logits.softmax(-1).to(q.dtype).transpose(1, 2).reshape(*q.shape[:3], -1)


def _allocate_output(q: Tensor, keys: Tensor, values: Tensor | None, *_: object) -> Tensor:
    text_length, num_heads, head_dim = keys.shape[1:]
    channels_per_head = text_length if values is None else head_dim
    return q.new_empty(*q.shape[:3], num_heads * channels_per_head)


def _pad_to_dot_size(size: int) -> int:
    return max(_MIN_DOT_SIZE, launch.round_up_to_power_of_two(size))


@register_torch_op("text_attention", fake=_allocate_output)
def _forward_op(q: Tensor, keys: Tensor, values: Tensor | None, mask: Tensor) -> Tensor:
    """Run the fastest of the Triton tiles and SDPA."""
    batch_size, text_length, num_heads, head_dim = keys.shape
    query_count = q.shape[1:3].numel()  # of one batch row
    q = make_contiguous_aligned(q)
    keys = make_contiguous_aligned(keys)
    values = make_contiguous_aligned(values)

    def launch_tile(tile: TileConfig, fuse_rms: bool = False) -> Tensor:
        output = _allocate_output(q, keys, values)
        tile = tile._replace(BLOCK_CHANNELS=_pad_to_dot_size(head_dim))
        if values is None:
            tile = tile._replace(BLOCK_K=_pad_to_dot_size(text_length))
        gemm_count = 1 if values is None else 2
        tile_count = batch_size * math.ceil(query_count / tile.BLOCK_TOKENS)
        launch.launch_triton(
            "text_attention",
            tile_count if fuse_rms else tile_count * num_heads,
            q,
            None if fuse_rms else launch_inverse_rms(q),
            keys,
            values,
            mask.contiguous(),
            output,
            query_count,
            num_heads,
            text_length,
            RMS_EPS,
            HEAD_DIM=head_dim,
            **tile._asdict(),
            flops=gemm_count * 2 * q.numel() * text_length,
        )
        return output

    variants = {tile.name: partial(launch_tile, tile) for tile in _TILES}
    variants[FUSED_RMS_VARIANT] = partial(launch_tile, _FUSED_RMS_TILE, fuse_rms=True)
    if get_backend() == "auto" and values is not None:
        variants["SDPA"] = partial(_run_reference, q, keys, values, mask)
    # The prompts determine the batch size, so it is bucketed by power of two.
    sizes = (batch_size.bit_length(), query_count, text_length, num_heads, head_dim)
    problem_key = ("text_attention", *sizes, values is None)
    variant_name = autotune.choose_variant(problem_key, variants, q.device)
    return variants[variant_name]().contiguous()


def _get_requirements(
    q: Tensor, keys: Tensor, values: Tensor | None, mask: Tensor
) -> dict[str, bool]:
    _, text_length, _, head_dim = keys.shape
    return {
        **launch.get_triton_requirements(q),
        "a head dim that is a multiple of 8, up to 128": head_dim in range(8, 129, 8),
        "at most 128 text tokens if values is None": values is not None or text_length <= 128,
    }


def _get_specialization(q: Tensor, keys: Tensor, *_: object) -> dict[str, int]:
    return {"head_dim": keys.shape[3], "text_length": keys.shape[1]}


def _build_sample_inputs(factory: SampleInputFactory) -> tuple[Any, ...]:
    shape = factory.shape
    text_shape = (shape.batch_size, shape.text_length, shape.num_heads, shape.head_dim)
    keys, values = factory.sample_normal(2, *text_shape)
    # Each row has more padding than the one before, to expose a mixed-up mask.
    padding_lengths = _SAMPLE_PADDING_TOKENS + torch.arange(shape.batch_size, device=factory.device)
    unmasked_lengths = (shape.text_length - padding_lengths).clamp_min(1)
    mask = torch.arange(shape.text_length, device=factory.device) < unmasked_lengths[:, None]
    # The model folds a short prompt's values into its output projection.
    has_values = shape.text_length > shape.head_dim
    return factory.sample_activation(), keys, values if has_values else None, mask


text_attention = Op(
    name="text_attention",
    reference=_run_reference,
    kernel=_forward_op,
    check_shapes=_check_shapes,
    get_requirements=_get_requirements,
    build_sample_inputs=_build_sample_inputs,
    get_specialization=_get_specialization,
    differentiable=False,
    variants=(*(tile.name for tile in _TILES), FUSED_RMS_VARIANT),
)
