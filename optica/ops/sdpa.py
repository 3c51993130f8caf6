"""Softmax attention, by the fastest of SDPA's backends, flash-attn and a Triton kernel."""

import functools
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from optica.ops import autotune, launch
from optica.ops.autotune import TileConfig
from optica.ops.backend import should_use_kernels
from optica.ops.flash_attention import launch_flash_attention
from optica.ops.nested import needs_gradients
from optica.ops.shapes import check_rank, check_shape

# cuDNN, which torch prefers on Hopper, builds a plan for each new shape in each process. Every
# chunk and every prompt length is a new shape, and only long sequences amortize that time.
CUDNN_MIN_TOKENS = 4096
_NON_CUDNN_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_FLASH_ATTN_MODULES = ("flash_attn_interface", "flash_attn")  # FlashAttention 3 and 2
_TRITON_TILE = TileConfig(
    BLOCK_TOKENS=128, BLOCK_CHANNELS=128, BLOCK_K=128, num_warps=8, num_stages=3
)
_AXES = ("batch", "tokens", "heads", "head_dim")

AttentionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> None:
    batch_size, _, num_heads, head_dim = check_rank("q", q, _AXES)
    key_count = check_rank("k", k, _AXES)[1]
    check_shape("k", k, (batch_size, key_count, num_heads, head_dim))
    check_shape("v", v, (batch_size, key_count, num_heads, head_dim))
    check_shape("mask", mask, (batch_size, key_count))


def compute_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Compute unmasked softmax attention with the autotuned variant. No input is copied.

    Args:
        q: (B, queries, H, d).
        k: (B, keys, H, d).
        v: (B, keys, H, d).

    Returns:
        (B, queries, H, d).
    """
    if torch.compiler.is_compiling() or not should_use_kernels(q) or q.dtype != torch.bfloat16:
        return run_sdpa(q, k, v)
    _check_shapes(q, k, v)
    gradients = needs_gradients((q, k, v))
    use_triton = not gradients and is_triton_attention_supported(q)
    variants = get_attention_variants(_is_short(q, k), use_triton)

    def run_trial(attention: AttentionFunction) -> Tensor:
        if not gradients:
            return attention(q, k, v)
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in (q, k, v)]
            _, _, d_v = torch.autograd.grad(attention(*inputs), inputs, grad_outputs=q.detach())
            return d_v

    # Lengths are bucketed by power of two, so that a video's chunks need few autotuning runs.
    batch_size, query_count, num_heads, head_dim = q.shape
    length_buckets = (query_count.bit_length(), k.shape[1].bit_length())
    problem_key = ("attention", batch_size, *length_buckets, num_heads, head_dim, gradients)
    trials = {name: functools.partial(run_trial, variant) for name, variant in variants.items()}
    variant_name = autotune.choose_variant(problem_key, trials, q.device)
    return variants[variant_name](q, k, v)


def run_sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, backend: SDPBackend | None = None
) -> Tensor:
    """Compute softmax attention with torch's `scaled_dot_product_attention`.

    Args:
        q: (B, queries, H, d).
        k: (B, keys, H, d).
        v: (B, keys, H, d).
        mask: (B, keys), true for the keys to attend to.
        backend: The SDPA backend. By default torch chooses, but not cuDNN for short sequences.

    Returns:
        (B, queries, H, d).
    """
    _check_shapes(q, k, v, mask)
    backend_context: AbstractContextManager[object]
    if backend is not None:
        backend_context = sdpa_kernel(backend)
    elif _is_short(q, k) and not q.is_cpu:
        backend_context = sdpa_kernel(_NON_CUDNN_BACKENDS)
    else:
        backend_context = nullcontext()
    with backend_context:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        mask = None if mask is None else mask[:, None, None]
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2)


def is_triton_attention_supported(q: Tensor) -> bool:
    """Return whether `run_triton_attention` suits the device and the head dim of `q`."""
    has_tma = launch.get_unavailable_reason(q.device, launch.HOPPER) is None
    has_triton = all(launch.get_triton_requirements(q).values())
    return has_tma and has_triton and q.shape[3] in range(16, 129, 16)


def run_triton_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Compute what `compute_attention` does with the Triton kernel, which has no backward pass."""
    return launch_flash_attention(q, k.transpose(1, 2), v.transpose(1, 2), None, _TRITON_TILE)


def get_attention_variants(
    is_short: bool, use_triton: bool = False
) -> dict[str, AttentionFunction]:
    """Return the implementations to autotune.

    Args:
        is_short: Whether to omit the explicit SDPA backends and the Triton kernel, whose planning
            and compilation a short sequence would not amortize.
        use_triton: Whether the Triton kernel supports the call.
    """
    variants: dict[str, AttentionFunction] = {"SDPA": run_sdpa}
    if not is_short:
        variants["SDPA cuDNN"] = functools.partial(run_sdpa, backend=SDPBackend.CUDNN_ATTENTION)
        variants["SDPA flash"] = functools.partial(run_sdpa, backend=SDPBackend.FLASH_ATTENTION)
        if use_triton:
            variants["Triton"] = run_triton_attention
    for module_name, function_or_error in import_flash_attn().items():
        if callable(function_or_error):
            variants[module_name] = function_or_error
    return variants


@functools.cache
def import_flash_attn() -> dict[str, AttentionFunction | str]:
    """Map each flash-attn module to its function or its import error. Untested on a GPU."""
    results: dict[str, AttentionFunction | str] = {}
    for module_name in _FLASH_ATTN_MODULES:
        try:
            results[module_name] = importlib.import_module(module_name).flash_attn_func
        except Exception as error:  # a build for another torch version can raise any type
            is_absent = isinstance(error, ModuleNotFoundError) and error.name == module_name
            results[module_name] = "not installed" if is_absent else f"does not import: {error}"
    return results


def _is_short(q: Tensor, k: Tensor) -> bool:
    return min(q.shape[1], k.shape[1]) < CUDNN_MIN_TOKENS
