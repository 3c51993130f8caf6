"""Checks of the shapes of an op's arguments.

A reference would broadcast a wrong shape, and a kernel would read out of bounds. These checks run
on every call, so they format a message only on failure.
"""

from typing import NoReturn

from torch import Size, Tensor

from optica.errors import InputError
from optica.ops.precision import GemmOperand, QuantizedTensor, UnscaledProduct

ACTIVATION_AXES = ("batch", "slots", "tokens", "width")


def raise_shape_error(name: str, tensor: Tensor, expected: str) -> NoReturn:
    """Raise an InputError with the name, the expected shape and the actual shape of `tensor`."""
    raise InputError(f"{name} must have shape {expected}, got {tuple(tensor.shape)}")


def check_rank(name: str, tensor: Tensor, axes: tuple[str, ...] = ACTIVATION_AXES) -> Size:
    """Return the shape of `tensor`, which must have one dimension for each of `axes`."""
    shape = tensor.shape
    if len(shape) != len(axes):
        raise_shape_error(name, tensor, f"({', '.join(axes)})")
    return shape


def check_shape(name: str, tensor: Tensor | None, expected: tuple[int, ...]) -> None:
    """Raise InputError unless `tensor` is None or has exactly the shape `expected`."""
    if tensor is not None and tensor.shape != expected:
        raise_shape_error(name, tensor, str(tuple(expected)))


def check_operand(name: str, x: GemmOperand) -> Tensor:
    """Return the values of `x`. If it is quantized, it must have one scale for each row."""
    if not isinstance(x, QuantizedTensor):
        return x
    check_shape(f"{name}.scales", x.scales, (*x.values.shape[:-1], 1))
    return x.values


def check_product_scales(name: str, x: UnscaledProduct) -> None:
    """Raise InputError unless the activation `x` has one scale for each row and each column."""
    *row_shape, width = check_rank(name, x.values)
    check_shape(f"{name}.row_scales", x.row_scales, (*row_shape, 1))
    check_shape(f"{name}.column_scales", x.column_scales, (width,))
