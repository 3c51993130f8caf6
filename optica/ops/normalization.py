"""RMSNorm, for the references and for the kernels."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from optica.ops import launch
from optica.ops.precision import upcast_to_float32

RMS_EPS = 1e-5


class TensorWithRms(NamedTuple):
    """An activation whose producer has also computed the statistic of its RMSNorm."""

    values: Tensor  # (..., D)
    inverse_rms: Tensor  # (..., 1) float32

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of `values`."""
        return self.values.dtype


def compute_inverse_rms(x: Tensor) -> Tensor:
    """Return 1 / RMS of each token of the (..., D) `x`, as (..., 1) in at least float32."""
    l2_norm = torch.linalg.vector_norm(upcast_to_float32(x), dim=-1, keepdim=True)
    return (l2_norm.square() / x.shape[-1] + RMS_EPS).rsqrt()


def launch_inverse_rms(x: Tensor) -> Tensor:
    """Compute 1 / RMS of each token with a CUDA kernel, for kernels that read only one head.

    `x` is (..., D). The result is (...) in float32.
    """
    (x,), token_stride = launch.make_tokens_aligned(x)
    inverse_rms = x.new_empty(x.shape[:-1], dtype=torch.float32)
    sizes = (inverse_rms.numel(), x.shape[-1], token_stride)
    launch.launch_cuda("rms_scales", x, inverse_rms, *sizes, RMS_EPS)
    return inverse_rms


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    """Apply RMSNorm over the last dimension of `x`, and return the result in the dtype of `x`."""
    if x.is_cpu and not torch.is_grad_enabled():
        # On a CPU, F.rms_norm allocates three tensors of the size of x.
        return (x * compute_inverse_rms(x)).mul_(weight).to(x.dtype)
    return F.rms_norm(x, x.shape[-1:], weight.to(x.dtype), RMS_EPS)


def normalize_and_split_heads(x: Tensor, weight: Tensor, head_dim: int) -> Tensor:
    """Apply RMSNorm over all D channels of (..., D), and return (..., H, d) in at least float32."""
    return rms_norm(upcast_to_float32(x), weight).unflatten(-1, (-1, head_dim))
