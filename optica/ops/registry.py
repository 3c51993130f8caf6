"""The list of all ops, from which the tests, `optica doctor` and `optica bench` take cases."""

import importlib
import pkgutil
from typing import Any

import optica.ops
from optica.ops.op import Op


def _discover_ops() -> list[Op[..., Any]]:
    """Import every module of `optica.ops`, and return its module-level ops, sorted by name."""
    ops: set[Op[..., Any]] = set()
    for module_info in pkgutil.iter_modules(optica.ops.__path__, prefix="optica.ops."):
        module = importlib.import_module(module_info.name)
        ops.update(value for value in vars(module).values() if isinstance(value, Op))
    return sorted(ops, key=lambda op: op.name)


OPS = _discover_ops()


def list_op_passes() -> list[tuple[Op[..., Any], bool]]:
    """List `(op, gradients)` for every forward pass, and then for every backward pass."""
    forward_passes = [(op, False) for op in OPS]
    backward_passes = [(op, True) for op in OPS if op.differentiable]
    return forward_passes + backward_passes


def format_pass_name(op: Op[..., Any], gradients: bool) -> str:
    """Return the op's name, followed by "backward" if `gradients` is true."""
    return f"{op.name} backward" if gradients else op.name
