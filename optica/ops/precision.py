"""Dtype handling that the ops share: upcasting, autocast and FP8 tensors."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn


def upcast_to_float32(x: Tensor) -> Tensor:
    """Return `x` in float32, or unchanged if it is float64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return autocast's dtype on `device`, or None if autocast is disabled there."""
    if device.type == "meta" or not torch.is_autocast_enabled(device.type):
        return None
    return torch.get_autocast_dtype(device.type)


def disable_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Return a context manager that disables autocast on `device`, which may be the meta device."""
    if get_autocast_dtype(device) is None:
        return nullcontext()
    return torch.autocast(device.type, enabled=False)


class QuantizedTensor(NamedTuple):
    """The FP8 representation, `values * scales`, of a tensor of `dtype`."""

    values: Tensor  # (..., K) FP8
    scales: Tensor  # (..., 1) float32
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        """The shape of `values`."""
        return self.values.shape

    def get_op_arguments(self) -> tuple[Tensor, Tensor]:
        """Return the values as uint8, since opcheck cannot compare FP8 inputs, and the scales."""
        return self.values.view(torch.uint8), self.scales

    def dequantize(self) -> Tensor:
        """Return `values * scales`, in the dtype of `scales`."""
        return self.values.to(self.scales.dtype) * self.scales


class UnscaledProduct(NamedTuple):
    """The output of an FP8 GEMM, whose scales are left to the kernel that reads it.

    The values reach 448 x 448 x in_features, which bfloat16's exponent range holds. Its rounding
    error is relative, so they are as precise as a scaled output.
    """

    values: Tensor  # (..., N)
    row_scales: Tensor  # (..., 1) float32, positive
    column_scales: Tensor  # (N,) float32

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of `values`."""
        return self.values.dtype

    def apply_scales(self) -> Tensor:
        """Return the GEMM's result, in the dtype of `values`."""
        return (self.values * self.row_scales * self.column_scales).to(self.dtype)

    def chunk_columns(self, count: int) -> list["UnscaledProduct"]:
        """Split the columns into `count` views of equal width."""
        chunks = zip(self.values.chunk(count, -1), self.column_scales.chunk(count), strict=True)
        return [UnscaledProduct(values, self.row_scales, scales) for values, scales in chunks]


GemmOperand = Tensor | QuantizedTensor


def slice_operand(x: GemmOperand, select: Callable[[Tensor], Tensor]) -> GemmOperand:
    """Apply `select`, which must not change the last dimension, to `x` and to any scales."""
    if isinstance(x, QuantizedTensor):
        return QuantizedTensor(select(x.values), select(x.scales), x.dtype)
    return select(x)
