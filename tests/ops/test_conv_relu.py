"""The variants of a conv's epilogue. The registry's tests also cover `bias_relu`."""

import pytest
import torch
import torch.nn.functional as F

from optica.errors import KernelError
from optica.ops import autotune, conv_relu
from optica.ops.backend import use_backend
from optica.ops.bias_relu import bias_relu
from optica.ops.checks import check_kernel, compare


def create_arguments(has_residual, device="cpu", dtype=torch.bfloat16):
    weight = (torch.randn(128, 64, 3, 3) / 24).to(memory_format=torch.channels_last)
    tensors = [torch.randn(2, 5, 7, 64), weight, torch.randn(128), torch.randn(2, 5, 7, 128)]
    x, weight, bias, residual = (tensor.to(device, dtype) for tensor in tensors)
    return x, weight, bias, residual if has_residual else None


def compute_expected(arguments, dtype):
    x, weight, bias, residual = (None if value is None else value.to(dtype) for value in arguments)
    output = F.conv2d(x.movedim(3, 1), weight, padding=1).movedim(1, 3) + bias
    return F.relu(output if residual is None else output + residual)


def check_variant(variant, arguments):
    with autotune.force_variant(variant):
        actual = conv_relu.compute_conv_relu(*arguments)
    reference = compute_expected(arguments, actual.dtype)
    compare(actual, reference, exact=compute_expected(arguments, torch.float64))
    assert actual.is_contiguous()


@pytest.mark.parametrize("channels", [64, 192, 256])
def test_bias_relu_without_residual(channels, device):
    x = torch.randn(2, 5, 7, channels, dtype=torch.bfloat16, device=device)
    check_kernel(bias_relu, (x, torch.randn_like(x[0, 0, 0]), None))


def test_bias_relu_kernel_rejects_unsupported_channel_count(device):
    x = torch.ones(1, 1, 2, 96, dtype=torch.bfloat16, device=device)
    with pytest.raises(KernelError, match="a multiple of 64"):
        bias_relu(x, x[0, 0, 0], None)


@pytest.mark.parametrize("has_residual", [False, True])
def test_triton_variant_matches_torch(has_residual, device):
    check_variant(conv_relu.TRITON_VARIANT, create_arguments(has_residual, device))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_cudnn_variant_matches_torch(dtype):
    check_variant(conv_relu.CUDNN_VARIANT, create_arguments(True, "cuda", dtype))


def test_cudnn_variant_arguments_match_op_schema(monkeypatch):
    """Run the cuDNN op through torch's dispatcher, with a CPU implementation."""
    residual_scales = []

    def run_conv_add_relu(x, weight, z, alpha, bias, stride, padding, dilation, groups):
        residual_scales.append(alpha)
        return (F.conv2d(x, weight, bias, stride, padding, dilation, groups) + alpha * z).relu()

    monkeypatch.setattr(conv_relu, "_has_cudnn", lambda device: True)
    with torch.library._scoped_library("aten", "IMPL") as library, use_backend("kernels"):
        library.impl("cudnn_convolution_add_relu", run_conv_add_relu, "CPU")
        check_variant(conv_relu.CUDNN_VARIANT, create_arguments(True, dtype=torch.float32))
    assert residual_scales == [1]


@pytest.mark.parametrize(
    "backend, dtype, has_residual, expected_variants",
    [
        ("auto", torch.bfloat16, True, ["torch", "Triton", "cuDNN"]),
        ("auto", torch.bfloat16, False, ["torch", "Triton"]),
        ("auto", torch.float32, True, ["torch", "cuDNN"]),
        ("kernels", torch.bfloat16, True, ["Triton", "cuDNN"]),
        ("reference", torch.bfloat16, True, ["torch"]),
    ],
)
def test_autotuning_candidates(backend, dtype, has_residual, expected_variants, monkeypatch):
    offered_variants = []

    def choose_first_variant(problem_key, variants, device):
        offered_variants.extend(variants)
        return offered_variants[0]

    monkeypatch.setattr(conv_relu, "_has_cudnn", lambda device: True)
    monkeypatch.setattr(autotune, "choose_variant", choose_first_variant)
    with use_backend(backend):
        conv_relu.compute_conv_relu(*create_arguments(has_residual, "meta", dtype))
    assert offered_variants == [f"{name} epilogue" for name in expected_variants]
