"""The op `softmax_inputs`: RMSNorm and RoPE of queries and keys, and the KV cache write."""

from typing import Any

import torch
from torch import Tensor

from optica.errors import KernelError
from optica.ops import launch
from optica.ops.launch import make_contiguous_aligned
from optica.ops.nested import needs_gradients
from optica.ops.normalization import RMS_EPS, normalize_and_split_heads
from optica.ops.op import Op, make_fake_like_inputs, register_backward, register_torch_op
from optica.ops.precision import UnscaledProduct
from optica.ops.rope import Rope
from optica.ops.sample_inputs import SampleInputFactory
from optica.ops.shapes import check_product_scales, check_shape

_BLOCK_OVERHEAD_TOKENS = 4  # the cost of a backward thread block's partial sum


def _check_shapes(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    rope: Rope,
    cache: Tensor | None,
) -> None:
    shape = rope.check_activation("q", q)
    check_shape("k", k, shape)
    check_shape("v", v, shape)
    check_shape("q_weight", q_weight, (shape[3],))
    check_shape("k_weight", k_weight, (shape[3],))
    check_shape("cache", cache, (2, *shape))


def _normalize_and_rotate(x: Tensor, weight: Tensor, rope: Rope) -> Tensor:
    rotated = rope.apply_rotation(normalize_and_split_heads(x, weight, rope.head_dim))
    return rotated.flatten(-2).to(x.dtype)


def _run_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    rope: Rope,
    cache: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply RMSNorm and RoPE to `q` and `k`.

    Args:
        q: (B, P, T, D).
        k: (B, P, T, D).
        v: (B, P, T, D), which is not transformed.
        q_weight: (D,), the RMSNorm weight of `q`.
        k_weight: (D,), the RMSNorm weight of `k`.
        rope: The rotations of the P slots.
        cache: A (2, B, P, T, D) view of the KV cache, into which the new k and v are written.

    Returns:
        q, k and v, each (B, P, T, D). With `cache`, k and v are views of it.
    """
    q = _normalize_and_rotate(q, q_weight, rope)
    k = _normalize_and_rotate(k, k_weight, rope)
    if cache is None:
        return q, k, v
    return q, cache[0].copy_(k), cache[1].copy_(v)


def _launch_forward(
    activations: list[Tensor],
    weights: list[Tensor],
    scales: list[Tensor],
    rope_table: Tensor,
    grid: list[int],
    k_out: Tensor,
    v_out: Tensor | None,
) -> Tensor:
    """Write `k_out` and `v_out`, and return q.

    Args:
        activations: q and k, and v if there is a `v_out`.
        weights: The RMSNorm weights of q and k.
        scales: The row scales and the column scales of each activation, or none.
    """
    (q, k, *optional_v), token_stride = launch.make_tokens_aligned(*activations)
    q_out = k_out.new_empty(k_out.shape)
    launch.launch_cuda(
        "softmax_inputs_scaled" if scales else "softmax_inputs",
        *launch.make_scales_aligned(*scales),
        q,
        k,
        optional_v[0] if optional_v else None,
        *map(make_contiguous_aligned, weights),
        rope_table,
        q_out,
        k_out,
        v_out,
        k_out.stride(0),
        launch.pack_head_sizes(k_out, rope_table, grid),
        token_stride,
        RMS_EPS,
    )
    return q_out


@register_torch_op("softmax_inputs_into", fake=make_fake_like_inputs(1), mutates_args=["cache"])
def _forward_into_cache_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    rope_table: Tensor,
    grid: list[int],
    cache: Tensor,
    scales: list[Tensor],
) -> Tensor:
    if not launch.is_aligned(cache):
        raise KernelError(
            "the softmax_inputs kernel needs a cache whose rows are 16-byte aligned, got "
            f"storage_offset={cache.storage_offset()} and strides={cache.stride()}"
        )
    inputs = ([q, k, v], [q_weight, k_weight], scales, rope_table, grid)
    return _launch_forward(*inputs, k_out=cache[0], v_out=cache[1])


@register_torch_op("softmax_inputs", fake=make_fake_like_inputs(2))
def _forward_op(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, rope_table: Tensor, grid: list[int]
) -> tuple[Tensor, Tensor]:
    k_out = k.new_empty(k.shape)
    q_out = _launch_forward([q, k], [q_weight, k_weight], [], rope_table, grid, k_out, v_out=None)
    return q_out, k_out


@register_torch_op("softmax_inputs_backward", fake=make_fake_like_inputs(2))
def _backward_op(
    x: Tensor, weight: Tensor, rope_table: Tensor, grid: list[int], d_out: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x`, which is q or k, and of its RMSNorm weight."""
    batch_size, slot_count, token_count, width = x.shape
    occupancy = launch.get_occupancy("softmax_inputs_backward", x.device, width)
    split_count = launch.choose_split_count(
        batch_size, slot_count * token_count, _BLOCK_OVERHEAD_TOKENS, x.device, occupancy
    )
    d_x = x.new_empty(x.shape)
    partial_sums = x.new_empty(batch_size * split_count, width, dtype=torch.float32)
    launch.launch_cuda(
        "softmax_inputs_backward",
        *map(make_contiguous_aligned, (x, d_out, weight)),
        rope_table,
        d_x,
        partial_sums,
        launch.pack_head_sizes(x, rope_table, grid),
        split_count,
        RMS_EPS,
    )
    return d_x, partial_sums.sum(0).to(weight.dtype)


def _compute_gradients(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    rope_table: Tensor,
    grid: list[int],
    d_q_out: Tensor,
    d_k_out: Tensor,
) -> tuple[Tensor, ...]:
    d_q, d_q_weight = _backward_op(q, q_weight, rope_table, grid, d_q_out)
    d_k, d_k_weight = _backward_op(k, k_weight, rope_table, grid, d_k_out)
    return d_q, d_k, d_q_weight, d_k_weight


register_backward(_forward_op, _compute_gradients)


def _run_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    rope: Rope,
    cache: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    grid = list(rope.grid)
    if cache is None:
        q, k = _forward_op(q, k, q_weight, k_weight, rope.table, grid)
        return q, k, v
    q = _forward_into_cache_op(q, k, v, q_weight, k_weight, rope.table, grid, cache, [])
    return q, cache[0], cache[1]


def _get_requirements(*args: Any) -> dict[str, bool]:
    q, *_, rope, cache = args
    requirements = {
        "a head dim that is a multiple of 8": rope.head_dim % 8 == 0,
        **launch.get_tokenwise_requirements(q),
    }
    if cache is not None:
        is_cache_supported = cache.dtype == q.dtype and cache[0, 0].is_contiguous()
        requirements["cache=None if an input requires gradients"] = not needs_gradients(args)
        requirements["a bfloat16 cache that is contiguous per batch index"] = is_cache_supported
    return requirements


def _get_specialization(*args: Any) -> dict[str, int]:
    *_, rope, _cache = args
    return {"head_dim": rope.head_dim}


def _build_sample_inputs(factory: SampleInputFactory) -> tuple[Any, ...]:
    shape = factory.shape
    # The op writes to a view of a longer cache, which is not contiguous.
    full_cache = factory.sample_normal(
        2, shape.batch_size, shape.slot_count + 1, shape.token_count, shape.width
    )
    cache = None if factory.training else full_cache[:, :, 1:]
    q, k, v = (factory.sample_activation() for _ in range(3))
    q_weight = factory.sample_norm_weight()
    k_weight = factory.sample_norm_weight()
    return q, k, v, q_weight, k_weight, factory.build_rope(), cache


softmax_inputs = Op(
    name="softmax_inputs",
    reference=_run_reference,
    kernel=_run_kernel,
    check_shapes=_check_shapes,
    get_requirements=_get_requirements,
    build_sample_inputs=_build_sample_inputs,
    get_specialization=_get_specialization,
)


# The same op on the unscaled output of an FP8 GEMM


def _check_scaled_shapes(
    q: UnscaledProduct, k: UnscaledProduct, v: UnscaledProduct, *args: Any
) -> None:
    _check_shapes(q.values, k.values, v.values, *args)
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_product_scales(name, x)


def _run_scaled_reference(
    q: UnscaledProduct, k: UnscaledProduct, v: UnscaledProduct, *args: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return _run_reference(q.apply_scales(), k.apply_scales(), v.apply_scales(), *args)


def _run_scaled_kernel(
    q: UnscaledProduct, k: UnscaledProduct, v: UnscaledProduct, *args: Any
) -> tuple[Tensor, Tensor, Tensor]:
    q_weight, k_weight, rope, cache = args
    if cache is None:  # v must be written too, to apply its scales
        cache = q.values.new_empty(2, *q.values.shape)
    scales = [tensor for x in (q, k, v) for tensor in (x.row_scales, x.column_scales)]
    q_out = _forward_into_cache_op(
        q.values, k.values, v.values, q_weight, k_weight, rope.table, list(rope.grid), cache, scales
    )
    return q_out, cache[0], cache[1]


def _build_scaled_inputs(factory: SampleInputFactory) -> tuple[Any, ...]:
    q, k, v = factory.sample_unscaled_products(3)
    return q, k, v, *_build_sample_inputs(factory)[3:]


softmax_inputs_scaled = Op(
    name="softmax_inputs_scaled",
    reference=_run_scaled_reference,
    kernel=_run_scaled_kernel,
    check_shapes=_check_scaled_shapes,
    get_requirements=lambda q, *args: _get_requirements(q.values, *args),
    build_sample_inputs=_build_scaled_inputs,
    get_specialization=_get_specialization,
    differentiable=False,
)
