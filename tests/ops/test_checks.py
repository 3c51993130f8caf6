"""The tolerance check, `compare`."""

import pytest
import torch

from optica.errors import KernelError
from optica.ops.checks import compare


@pytest.fixture
def exact():
    return torch.randn(100_000, dtype=torch.float64)


def test_compare_accepts_error_equal_to_reference(exact):
    errors = compare(exact.bfloat16(), exact.bfloat16(), exact)
    assert errors.kernel == errors.reference
    assert 1e-3 < errors.kernel < 2e-3


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "corrupted_names",
    [["actual"], ["reference"], ["exact"], ["actual", "reference", "exact"]],
    ids="+".join,
)
def test_compare_rejects_non_finite_values(exact, corrupted_names, value):
    tensors = {"actual": exact.bfloat16(), "reference": exact.bfloat16(), "exact": exact}
    for name in corrupted_names:
        tensors[name][7] = value
    with pytest.raises(KernelError, match="NaN or infinite"):
        compare(**tensors)


def test_compare_rejects_small_uniform_error(exact):
    with pytest.raises(KernelError, match="relative error"):
        compare((exact * 1.004).bfloat16(), exact.bfloat16(), exact)


def test_compare_rejects_one_incorrect_element(exact):
    actual = exact.bfloat16()
    actual[7] += 0.25
    with pytest.raises(KernelError, match="largest error"):
        compare(actual, exact.bfloat16(), exact)


@pytest.mark.parametrize(
    "convert", [torch.Tensor.float, lambda exact: exact.bfloat16()[None]], ids=["dtype", "shape"]
)
def test_compare_rejects_different_dtype_or_shape(exact, convert):
    with pytest.raises(KernelError, match=r"expected torch\.bfloat16"):
        compare(convert(exact), exact.bfloat16(), exact)
