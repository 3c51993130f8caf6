"""Discovery of the ops."""

import sys

import optica.ops
from optica.ops import registry

NEW_OP_SOURCE = """
import dataclasses

from optica.ops.gated_conv import gated_conv

new_op = dataclasses.replace(gated_conv, name="new_op")
"""


def test_registry_lists_each_op_once():
    names = [op.name for op in registry.OPS]
    assert names == sorted(set(names))
    assert {"linear_state", "softmax_inputs", "quantize", "temporal_conv_fp8"} <= set(names)


def test_registry_discovers_op_in_new_module(tmp_path, monkeypatch):
    (tmp_path / "new_op.py").write_text(NEW_OP_SOURCE)
    monkeypatch.setattr(optica.ops, "__path__", [*optica.ops.__path__, str(tmp_path)])
    try:
        discovered_ops = registry._discover_ops()
    finally:
        sys.modules.pop("optica.ops.new_op", None)
        vars(optica.ops).pop("new_op", None)
    assert [op.name for op in discovered_ops if op not in registry.OPS] == ["new_op"]
