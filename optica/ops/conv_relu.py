"""A 2-D conv on channels-last frames, with the fastest variant of its epilogue."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from optica.ops import autotune
from optica.ops.backend import get_backend, should_use_kernels
from optica.ops.bias_relu import bias_relu

TORCH_VARIANT = "torch epilogue"  # a kernel each for the conv, the bias, the residual and the ReLU
TRITON_VARIANT = "Triton epilogue"  # the conv, and `bias_relu`
CUDNN_VARIANT = "cuDNN epilogue"  # one kernel, for a conv with a residual

Epilogue = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def compute_conv_relu(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None) -> Tensor:
    """Compute ReLU(conv(x) + bias + residual), with a stride and a zero padding of 1.

    There is no backward pass. cuDNN's fused ReLU may turn a NaN into zero, so a caller cannot rely
    on a NaN to reach the output.

    Args:
        x: (F, H, W, in_channels).
        weight: (out_channels, in_channels, kernel height, kernel width), in channels-last format.
        bias: (out_channels,).
        residual: None, or a tensor of the output's shape.

    Returns:
        (F, output height, output width, out_channels).
    """
    arguments = (x, weight, bias, residual)
    # Only bf16 has a Triton kernel. fp32 is a VAE's default, so it is not reported as a fallback.
    has_triton_variant = should_use_kernels(x) and x.dtype == torch.bfloat16
    variants = {}
    if not (has_triton_variant and get_backend() == "kernels"):
        variants[TORCH_VARIANT] = partial(_run_conv_and_epilogue, bias_relu.reference, *arguments)
    if has_triton_variant:
        variants[TRITON_VARIANT] = partial(_run_conv_and_epilogue, bias_relu, *arguments)
    # Without a residual, torch gives cuDNN the uninitialized output as one, with a scale of 0. A
    # stale NaN in it could reach the result, and autotuning's single comparison could miss that.
    if residual is not None and should_use_kernels(x) and _has_cudnn(x.device):
        variants[CUDNN_VARIANT] = partial(_run_fused_conv, x, weight, bias, residual)
    problem_key = ("conv_relu", *x.shape, *weight.shape, x.dtype, residual is None)
    return variants[autotune.choose_variant(problem_key, variants, x.device)]()


def _has_cudnn(device: torch.device) -> bool:
    return device.type == "cuda" and torch.backends.cudnn.enabled


def _run_conv_and_epilogue(
    epilogue: Epilogue, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None
) -> Tensor:
    output = F.conv2d(x.permute(0, 3, 1, 2), weight, padding=1)
    return epilogue(output.permute(0, 2, 3, 1), bias, residual)


def _run_fused_conv(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    output = torch.cudnn_convolution_add_relu(
        x.permute(0, 3, 1, 2),
        weight,
        z=residual.permute(0, 3, 1, 2),
        alpha=1,
        bias=bias,
        stride=(1, 1),
        padding=(1, 1),
        dilation=(1, 1),
        groups=1,
    )
    return output.permute(0, 2, 3, 1)
