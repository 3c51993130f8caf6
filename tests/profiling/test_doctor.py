"""`optica doctor`."""

import dataclasses
import re

import pytest
import torch

from optica.ops import registry
from optica.ops.gated_conv import gated_conv
from optica.ops.sample_inputs import OpShape
from optica.profiling import doctor


@pytest.fixture
def small_checked_shapes(monkeypatch):
    monkeypatch.setattr(doctor, "CHECKED_SHAPES", [OpShape()])


def test_doctor_reports_versions_without_gpu(run_cli):
    result = run_cli("doctor --device cpu")
    assert result.exit_code == 0
    assert torch.__version__.split("+")[0] in result.stdout
    assert "No kernel was checked" in result.stdout
    assert "need a CUDA GPU" in result.stdout


def test_doctor_checks_every_kernel(run_cli, device, small_checked_shapes):
    result = run_cli("doctor")
    assert result.exit_code == 0
    assert len(re.findall(r" ok ", result.stdout)) == len(registry.list_op_passes())


def test_doctor_continues_after_incorrect_kernel_and_fails(
    run_cli, device, small_checked_shapes, monkeypatch
):
    def run_nan_kernel(*args):
        return gated_conv.kernel(*args) * torch.nan

    faulty_op = dataclasses.replace(gated_conv, kernel=run_nan_kernel)
    monkeypatch.setattr(registry, "OPS", [faulty_op, gated_conv])
    result = run_cli("doctor")
    assert result.exit_code == 1
    assert "FAILED: the result has NaN" in result.stdout
    assert len(re.findall(r" ok ", result.stdout)) == 2
    assert "gated_conv backward failed" in result.stderr
