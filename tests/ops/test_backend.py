"""Dispatch between an op's reference and its kernel, and the first-use check."""

import dataclasses
import sys

import pytest
import torch

from optica.errors import ConfigError, KernelError
from optica.ops import launch
from optica.ops.backend import get_backend, use_backend
from optica.ops.gated_conv import gated_conv
from optica.ops.linear_attention import linear_state
from optica.ops.nested import list_tensors, map_tensors
from optica.ops.op import make_sample_inputs
from optica.ops.registry import OPS
from optica.ops.sample_inputs import OpShape
from optica.ops.text_attention import text_attention
from optica.utils.device import check_fp8_support


@pytest.fixture
def auto_backend_device(device, monkeypatch):
    """Select the "auto" backend, and make it treat the CUDA emulator as a GPU."""
    monkeypatch.setattr("optica.ops.backend._is_on_gpu", lambda x: True)
    with use_backend("auto"):
        yield device


def test_auto_backend_runs_kernel_and_checks_it_once(auto_backend_device, caplog):
    token_counts = []

    def record_call(x, *rest):
        token_counts.append(x.shape[2])
        return gated_conv.kernel(x, *rest)

    op = dataclasses.replace(gated_conv, kernel=record_call)
    args = make_sample_inputs(op, OpShape(grid=(2, 2)), auto_backend_device)
    op(*args)
    op(*args)
    assert token_counts == [OpShape().token_count, 4, 4]
    assert not caplog.records


def test_first_use_check_rejects_incorrect_forward_on_every_call(auto_backend_device):
    op = dataclasses.replace(gated_conv, kernel=lambda *args: 1.02 * gated_conv.kernel(*args))
    for _ in range(2):
        with pytest.raises(KernelError, match=r"gated_conv kernel failed its check.*optica doctor"):
            op(*make_sample_inputs(op, OpShape(), auto_backend_device))


def test_first_use_check_rejects_incorrect_backward(auto_backend_device):
    def run_with_scaled_gradient(x, *rest):
        return gated_conv.kernel(x + (x - x.detach()) / 16, *rest)

    op = dataclasses.replace(gated_conv, kernel=run_with_scaled_gradient)
    x, *rest = make_sample_inputs(op, OpShape(), auto_backend_device)
    op(x, *rest)
    with torch.enable_grad(), pytest.raises(KernelError, match="failed its check"):
        op(x.requires_grad_(), *rest)


@pytest.mark.parametrize(
    "head_dim, dtype, reason",
    [
        (16, torch.bfloat16, "a head dim among"),
        (32, torch.float32, "take bfloat16, not torch.float32"),
    ],
    ids=["head dim", "dtype"],
)
def test_unsupported_call_falls_back_to_reference_and_warns_once(
    head_dim, dtype, reason, auto_backend_device, caplog
):
    k, *rest = make_sample_inputs(linear_state, OpShape(head_dim=head_dim), auto_backend_device)
    args = (k.to(dtype), *rest)
    with torch.enable_grad():
        for _ in range(2):
            assert torch.equal(linear_state(*args), linear_state.reference(*args))
        with use_backend("kernels"), pytest.raises(KernelError, match=reason):
            linear_state(*args)
    [message] = caplog.messages
    assert reason in message


def test_forward_only_op_falls_back_to_reference_for_gradients(auto_backend_device, caplog):
    q, *rest = make_sample_inputs(text_attention, OpShape(), auto_backend_device)
    with torch.enable_grad():
        assert text_attention(q.requires_grad_(), *rest).requires_grad
    assert "no backward pass" in caplog.text


def test_fp8_error_names_unsupported_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    with pytest.raises(ConfigError, match=r"FP8 needs .* not A100"):
        check_fp8_support(torch.device("cuda"))


def test_missing_extension_error_includes_build_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "optica._C", None)
    monkeypatch.setattr(launch, "get_import_error", launch.get_import_error.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    reason = launch.get_unavailable_reason(torch.device("cuda"))
    assert "Put nvcc (CUDA 12.4 or later) on PATH" in reason


def test_auto_backend_does_not_warn_on_cpu(caplog):
    gated_conv(*make_sample_inputs(gated_conv, OpShape()))
    assert not caplog.records


def test_kernels_backend_raises_on_cpu(monkeypatch):
    monkeypatch.setenv("OPTICA_BACKEND", "kernels")
    with pytest.raises(KernelError, match=r"shape \(1, 2, 21, 144\).*need a CUDA GPU"):
        gated_conv(*make_sample_inputs(gated_conv, OpShape()))


def test_unknown_backend_variable_is_rejected(monkeypatch):
    monkeypatch.setenv("OPTICA_BACKEND", "fast")
    with pytest.raises(ConfigError, match=r"OPTICA_BACKEND .* auto, reference, kernels.*'fast'"):
        gated_conv(*make_sample_inputs(gated_conv, OpShape()))


def test_use_backend_rejects_unknown_name_and_keeps_current_backend():
    with use_backend("reference"):
        with pytest.raises(ConfigError, match="got 'fast'"), use_backend("fast"):
            pass
        assert get_backend() == "reference"


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_kernel_outputs_on_meta_tensors_match_reference_shapes(op):
    args = make_sample_inputs(op, OpShape(batch_size=2))
    with use_backend("kernels"):
        meta_outputs = list_tensors(op(*map_tensors(args, lambda tensor: tensor.to("meta"))))
    for actual, expected in zip(meta_outputs, list_tensors(op.reference(*args)), strict=True):
        assert actual.shape == expected.shape
        assert actual.dtype == expected.dtype


def test_linear_state_ignores_autocast():
    args = make_sample_inputs(linear_state, OpShape())
    with torch.autocast("cpu", torch.bfloat16):
        states = linear_state(*args)
    assert torch.equal(states, linear_state(*args))
