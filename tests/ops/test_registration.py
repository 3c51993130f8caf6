"""The kernels as torch ops: under opcheck, activation checkpointing and torch.compile."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from optica.ops.checks import make_grad_outputs, run_op_pass
from optica.ops.nested import map_tensors
from optica.ops.op import TORCH_OP_BODIES, make_sample_inputs
from optica.ops.registry import OPS, list_op_passes
from optica.ops.sample_inputs import OpShape
from tests.utils.common import parametrize_op_passes

SHAPE = OpShape(segment_lengths=(2, 1), grid=(2, 3), num_heads=1, head_dim=32, hidden_size=16)


def run_on_sample_inputs(function, op, gradients, device):
    args = make_sample_inputs(op, SHAPE, device, training=gradients)
    grad_outputs = make_grad_outputs(run_op_pass(op.reference, args)) if gradients else None
    return run_op_pass(function, args, grad_outputs)


class TorchOpCallRecorder(TorchDispatchMode):
    """Records the last arguments of each of Optica's torch ops."""

    def __init__(self):
        super().__init__()
        self.args_by_torch_op = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "optica":
            self.args_by_torch_op[func] = args
        return func(*args, **(kwargs or {}))


def record_torch_op_calls(op, gradients, device):
    with TorchOpCallRecorder() as recorder:
        run_on_sample_inputs(op.kernel, op, gradients, device)
    return recorder.args_by_torch_op


def clone_as_leaves(args, requires_grad):
    def clone_tensor(tensor):
        is_rope_table = tensor.ndim == 3
        is_differentiable = tensor.is_floating_point() and not is_rope_table
        return tensor.detach().clone().requires_grad_(requires_grad and is_differentiable)

    return map_tensors(args, clone_tensor)


@parametrize_op_passes(OPS)
def test_torch_ops_pass_opcheck(op, gradients, device):
    for torch_op, args in record_torch_op_calls(op, gradients, device).items():
        # The temporal conv's backward pass is registered on its placeholder op.
        has_backward = not torch_op.name().endswith(("backward", "::temporal_conv"))
        with torch.enable_grad():
            torch.library.opcheck(torch_op, clone_as_leaves(args, gradients and has_backward))


def test_sample_inputs_reach_every_torch_op(device):
    reached_names = {
        torch_op.name()
        for op, gradients in list_op_passes()
        for torch_op in record_torch_op_calls(op, gradients, device)
    }
    assert reached_names == set(TORCH_OP_BODIES)


@parametrize_op_passes(OPS)
def test_op_compiles_with_fullgraph(op, gradients, device):
    torch.compiler.reset()
    compiled_op = torch.compile(lambda *args: op(*args), fullgraph=True, backend="aot_eager")
    actual = run_on_sample_inputs(compiled_op, op, gradients, device)
    expected = run_on_sample_inputs(op.kernel, op, gradients, device)
    assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize("op", [op for op in OPS if op.differentiable], ids=lambda op: op.name)
def test_first_use_check_under_activation_checkpointing(op, device, monkeypatch):
    def run_checkpointed(*args):
        return checkpoint(op, *args, use_reentrant=False)

    monkeypatch.setattr(op, "_checked_uses", set())
    actual = run_on_sample_inputs(run_checkpointed, op, gradients=True, device=device)
    expected = run_on_sample_inputs(op.kernel, op, gradients=True, device=device)
    assert op._checked_uses
    assert all(map(torch.equal, actual, expected))
