"""The FP8 format of the KV cache, and the ops that write and read it."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from optica.errors import KernelError
from optica.ops import launch
from optica.ops.op import Op, register_torch_op
from optica.ops.precision import FP8, upcast_to_float32
from optica.ops.sample_inputs import SampleInputFactory
from optica.ops.shapes import check_rank, check_shape

SCALE_BLOCK_TOKENS = 128  # the number of a position's tokens that share a scale
_PERMUTED_GROUP_TOKENS = 16
_MIN_AMAX = 2.0**-40  # so that a block of zeros has a nonzero scale
_SCALED_AMAX_LIMIT = 256  # the largest power of two in FP8
_KEY_AXES = ("batch", "positions", "heads", "tokens", "head_dim")
_WARP_COUNT = 8


class QuantizedKV(NamedTuple):
    """Keys and values in FP8. No scale spans two positions, so each is written and moved alone.

    FP8 tensor cores need both operands contiguous along the reduction, so the values are
    transposed. Their tokens are also permuted in groups of 16, into the order in which a thread
    holds the attention weights, which then go from one GEMM to the next without leaving it.

    Attributes:
        keys: (B, P, H, T, d).
        values: (B, P, H, d, T padded with zeros to a multiple of 16).
        scales: (B, P, H, blocks, 2), of the keys and of the values in each block of
            `SCALE_BLOCK_TOKENS` tokens. They are powers of two, so scaling never rounds.
    """

    keys: Tensor
    values: Tensor
    scales: Tensor

    @classmethod
    def allocate_empty(
        cls, shape: tuple[int, ...], num_heads: int, dtype: torch.dtype, device: torch.device
    ) -> "QuantizedKV":
        """Return uninitialized storage for keys and values of `shape`, (B, P, T, D), and `dtype`.

        float64 is scaled but not rounded, because the checks use it as the exact result.
        """
        layouts = _list_layouts(shape, num_heads, dtype)
        return cls(*(torch.empty(size, dtype=dtype, device=device) for size, dtype in layouts))

    @staticmethod
    def compute_bytes(shape: tuple[int, ...], num_heads: int, dtype: torch.dtype) -> int:
        """Return the size of what `allocate` returns for these arguments."""
        layouts = _list_layouts(shape, num_heads, dtype)
        return sum(math.prod(size) * dtype.itemsize for size, dtype in layouts)

    @classmethod
    def from_op_arguments(cls, keys: Tensor, values: Tensor, scales: Tensor) -> "QuantizedKV":
        """Invert `get_op_arguments` for a kernel, which reads and writes the tensors in place."""
        for name, tensor in (("keys", keys), ("values", values)):
            if not launch.is_aligned(tensor):
                raise KernelError(
                    f"the kernels need FP8 {name} whose rows are 16-byte aligned, got "
                    f"storage_offset={tensor.storage_offset()} and strides={tensor.stride()}"
                )
        return cls(keys.view(FP8), values.view(FP8), scales)

    @property
    def activation_shape(self) -> tuple[int, int, int, int]:
        """(B, P, T, D), the shape of the keys and of the values before quantization."""
        batch_size, position_count, num_heads, token_count, head_dim = self.keys.shape
        return batch_size, position_count, token_count, num_heads * head_dim

    def get_op_arguments(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the three tensors with FP8 as uint8, since opcheck cannot compare FP8 inputs."""
        return self.keys.view(torch.uint8), self.values.view(torch.uint8), self.scales

    def narrow_positions(self, start: int, length: int) -> "QuantizedKV":
        """Return a view of `length` positions from `start`."""
        return QuantizedKV(*(tensor.narrow(1, start, length) for tensor in self))

    def dequantize(self) -> tuple[Tensor, Tensor]:
        """Return the keys and the values, each (B, P, T, D) in the dtype of `scales`."""
        token_count = self.keys.shape[3]
        dtype = self.scales.dtype
        groups = self.values.to(dtype).unflatten(-1, (-1, 4, 2, 2))
        values = groups.transpose(-3, -2).flatten(-4)[..., :token_count].mT
        scales = _expand_scales(self.scales, token_count)
        keys = self.keys.to(dtype) * scales[..., :1]
        values = values * scales[..., 1:]
        return keys.transpose(2, 3).flatten(3), values.transpose(2, 3).flatten(3)


def _get_value_and_scale_shapes(key_shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    *leading_sizes, token_count, head_dim = key_shape
    padded_token_count = token_count + -token_count % _PERMUTED_GROUP_TOKENS
    block_count = math.ceil(token_count / SCALE_BLOCK_TOKENS)
    return (*leading_sizes, head_dim, padded_token_count), (*leading_sizes, block_count, 2)


def _list_layouts(
    shape: tuple[int, ...], num_heads: int, dtype: torch.dtype
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """List the shape and dtype of the keys, values and scales of (B, P, T, D) activations."""
    batch_size, position_count, token_count, width = shape
    key_shape = (batch_size, position_count, num_heads, token_count, width // num_heads)
    value_shape, scale_shape = _get_value_and_scale_shapes(key_shape)
    storage_dtype = dtype if dtype == torch.float64 else FP8
    scale_dtype = torch.promote_types(dtype, torch.float32)
    return [(key_shape, storage_dtype), (value_shape, storage_dtype), (scale_shape, scale_dtype)]


def _expand_scales(scales: Tensor, token_count: int) -> Tensor:
    """Repeat (B, P, H, blocks, n) `scales` to (B, P, H, T, n)."""
    return scales.repeat_interleave(SCALE_BLOCK_TOKENS, dim=3)[:, :, :, :token_count]


def compute_power_of_two_scales(amax: Tensor) -> Tensor:
    """Return the power of two that divides each magnitude in `amax` into [128, 256)."""
    amax = amax.clamp_min(_MIN_AMAX)
    return amax / torch.frexp(amax).mantissa / _SCALED_AMAX_LIMIT  # exact, unlike a GPU's `pow`


def check_quantized_kv(name: str, kv: QuantizedKV) -> None:
    """Raise InputError unless the shapes of the three tensors of `kv` agree."""
    key_shape = check_rank(f"{name}.keys", kv.keys, _KEY_AXES)
    value_shape, scale_shape = _get_value_and_scale_shapes(key_shape)
    check_shape(f"{name}.values", kv.values, value_shape)
    check_shape(f"{name}.scales", kv.scales, scale_shape)


def get_quantized_kv_requirements(kv: QuantizedKV) -> dict[str, bool]:
    """Return what each kernel requires of `kv`, in the format of `Op.get_requirements`."""
    is_fp8 = kv.keys.dtype == kv.values.dtype == FP8 and kv.scales.dtype == torch.float32
    is_contiguous = all(tensor[0].is_contiguous() for tensor in kv)
    return {
        **launch.get_triton_requirements(kv.keys),
        "a head dim that is a multiple of 16, up to 128": kv.keys.shape[4] in range(16, 129, 16),
        "an FP8 cache that is contiguous per batch index": is_fp8 and is_contiguous,
    }


def _launch_for_each_block(name: str, kv: QuantizedKV, *arguments: Tensor | int) -> None:
    """Launch the Triton kernel `name` with a program for each pair of scales of `kv`."""
    _, position_count, num_heads, token_count, head_dim = kv.keys.shape
    launch.launch_triton(
        name,
        kv.scales.shape[:4].numel(),
        *arguments,
        *kv,
        *(tensor.stride(0) for tensor in kv),
        position_count,
        num_heads,
        token_count,
        kv.values.shape[4],
        HEAD_DIM=head_dim,
        BLOCK_TOKENS=SCALE_BLOCK_TOKENS,
        BLOCK_CHANNELS=launch.round_up_to_power_of_two(head_dim),
        num_warps=_WARP_COUNT,
    )


def _check_quantize_shapes(k: Tensor, v: Tensor, cache: QuantizedKV) -> None:
    check_quantized_kv("cache", cache)
    check_shape("k", k, cache.activation_shape)
    check_shape("v", v, cache.activation_shape)


def _run_quantize_reference(k: Tensor, v: Tensor, cache: QuantizedKV) -> QuantizedKV:
    """Quantize `k` and `v`, each (B, P, T, D), into `cache`, and return `cache`."""
    _, _, num_heads, token_count, _ = cache.keys.shape
    scaled_heads = []
    for index, x in enumerate((k, v)):
        heads = upcast_to_float32(x).unflatten(-1, (num_heads, -1)).transpose(2, 3)
        token_amax = F.pad(heads.abs().amax(-1), (0, -token_count % SCALE_BLOCK_TOKENS))
        block_amax = token_amax.unflatten(-1, (-1, SCALE_BLOCK_TOKENS)).amax(-1)
        scales = compute_power_of_two_scales(block_amax)
        cache.scales[..., index] = scales
        scaled_heads.append(heads / _expand_scales(scales[..., None], token_count))
    keys, values = scaled_heads
    padded_values = F.pad(values.mT, (0, -token_count % _PERMUTED_GROUP_TOKENS))
    cache.keys.copy_(keys)
    cache.values.copy_(padded_values.unflatten(-1, (-1, 2, 4, 2)).transpose(-3, -2).flatten(-4))
    return cache


def _make_aligned_rows(x: Tensor) -> Tensor:
    """Return (B, P, T, D) `x` as (tokens, D). A slice of a wider matrix is not copied."""
    rows = x.to(torch.bfloat16).flatten(0, 2)
    return rows if launch.is_aligned(rows) else launch.make_contiguous_aligned(rows)


@register_torch_op("quantize_kv", fake=lambda *_: None, mutates_args=["keys", "values", "scales"])
def _quantize_op(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, scales: Tensor) -> None:
    cache = QuantizedKV.from_op_arguments(keys, values, scales)
    k = _make_aligned_rows(k)
    v = _make_aligned_rows(v)
    _launch_for_each_block("quantize_kv", cache, k, v, k.stride(0), v.stride(0))


def _run_quantize_kernel(k: Tensor, v: Tensor, cache: QuantizedKV) -> QuantizedKV:
    _quantize_op(k, v, *cache.get_op_arguments())
    return cache


def _build_quantize_inputs(factory: SampleInputFactory) -> tuple[Tensor, Tensor, QuantizedKV]:
    k = factory.sample_activation()
    v = factory.sample_activation()
    batch_size, slot_count, token_count, width = k.shape
    # The op writes to a view of a longer cache, which is not contiguous.
    full_shape = (batch_size, slot_count + 1, token_count, width)
    full_cache = QuantizedKV.allocate_empty(full_shape, factory.shape.num_heads, k.dtype, k.device)
    for tensor in full_cache:
        tensor.fill_(torch.nan)
    return k, v, full_cache.narrow_positions(1, slot_count)


quantize_kv = Op(
    name="quantize_kv",
    reference=_run_quantize_reference,
    kernel=_run_quantize_kernel,
    check_shapes=_check_quantize_shapes,
    get_requirements=lambda k, v, cache: get_quantized_kv_requirements(cache),
    build_sample_inputs=_build_quantize_inputs,
    get_specialization=lambda k, v, cache: {"head_dim": cache.keys.shape[4]},
    differentiable=False,
    capability=launch.ADA,
)


def sample_quantized_kv(factory: SampleInputFactory) -> QuantizedKV:
    """Sample the keys and values of every slot, as a view of a longer cache."""
    return _run_quantize_reference(*_build_quantize_inputs(factory))


def launch_dequantize_kv(kv: QuantizedKV) -> tuple[Tensor, Tensor]:
    """Compute `kv.dequantize()` in bfloat16, which holds it exactly, with one Triton kernel."""
    k, v = kv.keys.new_empty(2, *kv.activation_shape, dtype=torch.bfloat16)
    _launch_for_each_block("dequantize_kv", kv, k, v)
    return k, v
