"""Softmax attention with both GEMMs in FP8, which reads an FP8 KV cache in place."""

import functools
import logging
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from optica.ops import autotune, launch
from optica.ops.autotune import TileConfig
from optica.ops.backend import get_backend
from optica.ops.flash_attention import launch_flash_attention
from optica.ops.op import Op, make_fake_like_inputs, register_torch_op
from optica.ops.precision import FP8, upcast_to_float32
from optica.ops.quantized_kv import (
    SCALE_BLOCK_TOKENS,
    QuantizedKV,
    check_quantized_kv,
    compute_power_of_two_scales,
    get_quantized_kv_requirements,
    launch_dequantize_kv,
    sample_quantized_kv,
)
from optica.ops.sample_inputs import SampleInputFactory
from optica.ops.sdpa import compute_attention
from optica.ops.shapes import check_rank, check_shape

# A tile of keys is requested at the end of an iteration, so it takes three stages to prefetch one.
# Only the first tile fits Ada's shared memory.
_TILES = (
    TileConfig(BLOCK_TOKENS=64, BLOCK_CHANNELS=128, BLOCK_K=64, num_warps=4, num_stages=3),
    TileConfig(BLOCK_TOKENS=64, BLOCK_CHANNELS=128, BLOCK_K=128, num_warps=4, num_stages=3),
    TileConfig(BLOCK_TOKENS=128, BLOCK_CHANNELS=128, BLOCK_K=128, num_warps=8, num_stages=3),
)
BFLOAT16_VARIANT = "dequantized to bf16"
# The bfloat16 variant rounds neither the queries nor the weights. It differs from a tile by 4% on
# normal inputs, and by more as the logits grow. An indexing error gives about 100%.
_MAX_VARIANT_ERROR = 0.2
_MAX_WEIGHT = 256
_MAX_REFERENCE_LOGITS = 2**24  # the number that the reference holds at a time

log = logging.getLogger(__name__)


def _check_shapes(q: Tensor, kv: QuantizedKV) -> None:
    check_quantized_kv("kv", kv)
    batch_size, _, token_count, width = kv.activation_shape
    slot_count = check_rank("q", q)[1]
    check_shape("q", q, (batch_size, slot_count, token_count, width))


def _round_to_fp8(x: Tensor) -> Tensor:
    """Round `x` to FP8 in its own dtype. float64, the checks' exact result, is not rounded."""
    return x if x.dtype == torch.float64 else x.to(FP8).to(x.dtype)


def _run_reference(q: Tensor, kv: QuantizedKV) -> Tensor:
    """Compute unmasked softmax attention, with the queries and the weights rounded to FP8.

    Each head's queries share a scale. The kernel has one for each tile, which rounds identically
    except for subnormals. The weights are rounded relative to their row's maximum, for which the
    kernel has a running maximum, and are normalized by their unrounded sum.

    Args:
        q: (B, P, T, D).
        kv: The keys and values of any number of positions of T tokens.

    Returns:
        (B, P, T, D).
    """
    batch_size, _, num_heads, _, head_dim = kv.keys.shape

    def split_heads(x: Tensor) -> Tensor:
        return x.reshape(batch_size, -1, num_heads, head_dim).transpose(1, 2).contiguous()

    keys, values = map(split_heads, kv.dequantize())
    queries = split_heads(upcast_to_float32(q))
    query_scales = compute_power_of_two_scales(queries.abs().amax((2, 3), keepdim=True))
    queries = _round_to_fp8(queries / query_scales) * (query_scales * head_dim**-0.5)

    outputs = []
    tile_length = math.ceil(_MAX_REFERENCE_LOGITS / keys.shape[:3].numel())
    for query_tile in queries.split(tile_length, dim=2):
        logits = query_tile @ keys.mT
        weights = (logits - logits.amax(-1, keepdim=True)).exp() * _MAX_WEIGHT
        outputs.append(_round_to_fp8(weights) @ values / weights.sum(-1, keepdim=True))
    return torch.cat(outputs, dim=2).transpose(1, 2).reshape(q.shape).to(q.dtype)


def _dequantize_heads(kv: QuantizedKV) -> list[Tensor]:
    """Return the keys and the values in bfloat16, each (B, keys, H, d)."""
    batch_size, _, num_heads, _, head_dim = kv.keys.shape
    return [x.view(batch_size, -1, num_heads, head_dim) for x in launch_dequantize_kv(kv)]


def _is_bfloat16_cache_faster(
    problem_key: Hashable, run_tile: Callable[[], Tensor], queries: Tensor, kv: QuantizedKV
) -> bool:
    """Time the fastest tile against attention to a bfloat16 cache, which dequantizes nothing."""
    get_heads = functools.cache(lambda: _dequantize_heads(kv))  # filled before any timed run
    variants = {"FP8": run_tile, "bf16 cache": lambda: compute_attention(queries, *get_heads())}
    fastest = autotune.choose_variant(problem_key, variants, queries.device, _MAX_VARIANT_ERROR)
    return fastest != "FP8"


@functools.cache
def _warn_once_of_slowdown(device: torch.device) -> None:
    log.warning(
        "fp8_attention=True halves the KV cache, but on %s it is slower than fp8_attention=False "
        "for at least one of this video's sequence lengths",
        device,
    )


@register_torch_op("fp8_attention", fake=make_fake_like_inputs(1))
def _forward_op(q: Tensor, keys: Tensor, values: Tensor, scales: Tensor) -> Tensor:
    """Run the fastest of the Triton tiles and bfloat16 attention to the dequantized cache."""
    kv = QuantizedKV.from_op_arguments(keys, values, scales)
    batch_size, position_count, num_heads, token_count, head_dim = keys.shape
    queries = q.reshape(batch_size, -1, num_heads, head_dim)

    variants: dict[str, Callable[[], Tensor]] = {}
    # The first variant is the one that the others must agree with. The cost counter, which cannot
    # time them, counts the FP8 kernel.
    compares_with_bfloat16 = get_backend() == "auto" and not q.is_meta
    if compares_with_bfloat16:
        variants[BFLOAT16_VARIANT] = lambda: compute_attention(queries, *_dequantize_heads(kv))
    operands = (queries, kv.keys.flatten(1, 2), kv.values.flatten(1, 2), scales)
    for tile in _TILES:
        variants[tile.name] = functools.partial(launch_flash_attention, *operands, tile)

    # The history's length is bucketed by power of two, so that a video needs few autotuning runs.
    problem_key = ("fp8_attention", *queries.shape, token_count, position_count.bit_length())
    variant_name = autotune.choose_variant(problem_key, variants, q.device, _MAX_VARIANT_ERROR)
    run_variant = variants[variant_name]
    if compares_with_bfloat16 and autotune.get_forced_variant() is None:
        is_dequantized = variant_name == BFLOAT16_VARIANT
        if is_dequantized or _is_bfloat16_cache_faster(problem_key, run_variant, queries, kv):
            _warn_once_of_slowdown(q.device)
    return run_variant().contiguous().view(q.shape)


def _get_specialization(q: Tensor, kv: QuantizedKV) -> dict[str, Any]:
    """Return the head dim, and a grid that has the same two kinds of tile as the call's."""
    *_, token_count, head_dim = kv.keys.shape
    checked_token_count = min(token_count, SCALE_BLOCK_TOKENS + token_count % SCALE_BLOCK_TOKENS)
    return {"head_dim": head_dim, "grid": (1, checked_token_count)}


def _build_sample_inputs(factory: SampleInputFactory) -> tuple[Tensor, QuantizedKV]:
    q = factory.sample_activation(slot_count=factory.shape.segment_lengths[0])
    return q, sample_quantized_kv(factory)


fp8_attention = Op(
    name="fp8_attention",
    reference=_run_reference,
    kernel=lambda q, kv: _forward_op(q, *kv.get_op_arguments()),
    check_shapes=_check_shapes,
    get_requirements=lambda q, kv: get_quantized_kv_requirements(kv),
    build_sample_inputs=_build_sample_inputs,
    get_specialization=_get_specialization,
    differentiable=False,
    variants=tuple(tile.name for tile in _TILES),
    capability=launch.ADA,
)
