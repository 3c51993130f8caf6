"""The tolerance check that every kernel must pass against its reference."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from optica.errors import KernelError
from optica.ops.nested import list_tensors, map_tensors
from optica.ops.normalization import TensorWithRms
from optica.ops.precision import UnscaledProduct, disable_autocast
from optica.utils.device import create_generator

# A kernel's L2 error may be this many times the reference's.
L2_FACTOR = 2
GRADIENT_FACTOR = 3
_FLOAT32_ERROR = 1e-6  # the tolerance for a result that the reference computes exactly


class RelativeErrors(NamedTuple):
    """Relative errors against the float64 result."""

    kernel: float
    reference: float


@runtime_checkable
class _Quantized(Protocol):
    """A result in FP8. A tensor has no `scales`, although it also has a `dequantize` method."""

    @property
    def scales(self) -> Tensor: ...

    def dequantize(self) -> Any: ...


class CheckableOp(Protocol):
    """The part of `Op` that a check needs. `Op` imports this module for its first-use check."""

    @property
    def reference(self) -> Callable[..., Any]:
        """The PyTorch implementation."""

    @property
    def kernel(self) -> Callable[..., Any]:
        """The fused implementation."""


def compare(
    actual: Tensor, reference: Tensor, exact: Tensor, factor: int = L2_FACTOR
) -> RelativeErrors:
    """Check that `actual` is about as close to `exact` as `reference` is.

    Args:
        actual: The result under test.
        reference: The reference's result, in the same shape and dtype.
        exact: The reference's result in float64.
        factor: The maximum ratio of the L2 errors of `actual` and `reference`. The ratio of their
            largest elementwise errors, which finds a local bug but varies more, may be twice this.

    Returns:
        The relative L2 errors of `actual` and `reference`.

    Raises:
        KernelError: If a ratio is exceeded, the shapes or dtypes differ, or a value is not finite.
    """
    if actual.shape != reference.shape or actual.dtype != reference.dtype:
        raise KernelError(
            f"got {actual.dtype} {tuple(actual.shape)}, "
            f"expected {reference.dtype} {tuple(reference.shape)}"
        )
    for name, tensor in (("result", actual), ("reference", reference), ("float64 result", exact)):
        if not tensor.isfinite().all():
            raise KernelError(f"the {name} has NaN or infinite values")

    def check_errors(norm_order: float, max_ratio: int, label: str) -> RelativeErrors:
        errors = RelativeErrors(
            kernel=_compute_relative_error(actual, exact, norm_order),
            reference=_compute_relative_error(reference, exact, norm_order),
        )
        if not errors.kernel <= max_ratio * errors.reference + _FLOAT32_ERROR:
            raise KernelError(
                f"the {label} error is {errors.kernel:.2e}, which exceeds {max_ratio} times the "
                f"reference's {errors.reference:.2e}"
            )
        return errors

    l2_errors = check_errors(2, factor, "relative")
    check_errors(torch.inf, 2 * factor, "largest")
    return l2_errors


def _compute_relative_error(actual: Tensor, exact: Tensor, norm_order: float) -> float:
    exact_norm = torch.linalg.vector_norm(exact, norm_order).clamp_min(1e-30)
    return (torch.linalg.vector_norm(actual.to(exact) - exact, norm_order) / exact_norm).item()


def run_op_pass(
    function: Callable[..., Any], args: tuple[Any, ...], grad_outputs: list[Tensor] | None = None
) -> list[Tensor]:
    """Run the forward pass of `function(*args)`, and with `grad_outputs` its backward pass too.

    Returns:
        The dequantized outputs, or with `grad_outputs` the gradient of every tensor in `args`.
    """
    inputs = list_tensors(args)
    with torch.set_grad_enabled(grad_outputs is not None), disable_autocast(inputs[0].device):
        if grad_outputs is None:
            return _dequantize_outputs(function(*args))
        for tensor in inputs:
            tensor.requires_grad_()
        outputs = list_tensors(function(*args))
        grad_outputs = [grad.to(output) for grad, output in zip(grad_outputs, outputs, strict=True)]
        return list(torch.autograd.grad(outputs, inputs, grad_outputs))


def _dequantize_outputs(result: Any) -> list[Tensor]:
    if isinstance(result, UnscaledProduct):
        return [result.apply_scales()]
    if isinstance(result, TensorWithRms):
        # An RMS averages out the reference's rounding errors, but not the truncation in a GPU's FP8
        # accumulator. So it is checked by its effect on the values.
        return [result.values, result.values * result.inverse_rms]
    outputs = [result] if isinstance(result, Tensor | _Quantized) else result
    return list_tensors(
        [output.dequantize() if isinstance(output, _Quantized) else output for output in outputs]
    )


def make_grad_outputs(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Sample a gradient for each output, in bfloat16 so that every dtype holds it exactly."""
    device = outputs[0].device
    generator = create_generator(device, 1)
    return [
        torch.empty(output.shape, dtype=torch.bfloat16, device=device).normal_(generator=generator)
        for output in outputs
    ]


def check_kernel(
    op: CheckableOp,
    args: tuple[Any, ...],
    device: torch.device | None = None,
    kernel: Callable[..., Any] | None = None,
    gradients: bool = False,
) -> RelativeErrors:
    """Check each output of an op's kernel with `compare`, and return the largest errors.

    Args:
        op: The op to check.
        args: Its arguments. The reference runs on their device.
        device: The kernel's device, if it is not that of `args`.
        kernel: A function to check instead of `op.kernel`.
        gradients: Whether to check the gradient of every input instead of the outputs.
    """

    def convert_args(convert: Callable[[Tensor], Tensor]) -> tuple[Any, ...]:
        return map_tensors(args, lambda tensor: convert(tensor.detach()))

    # Each run of the reference gets a copy of the arguments, since an op may write to a KV cache.
    grad_outputs = None
    if gradients:
        grad_outputs = make_grad_outputs(run_op_pass(op.reference, convert_args(torch.clone)))
    exact = run_op_pass(op.reference, convert_args(_upcast_to_float64), grad_outputs)
    reference = run_op_pass(op.reference, convert_args(torch.clone), grad_outputs)
    kernel_args = convert_args(lambda tensor: tensor.to(device))
    actual = run_op_pass(kernel or op.kernel, kernel_args, grad_outputs)
    factor = GRADIENT_FACTOR if gradients else L2_FACTOR
    return max(compare(*tensors, factor) for tensors in zip(actual, reference, exact, strict=True))


def _upcast_to_float64(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor
