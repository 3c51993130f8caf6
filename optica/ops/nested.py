"""Traversal of the tensors in an op's nested arguments and results.

`torch.utils._pytree` is not used, because `list_tensors` runs on every op call and is several
times as fast as `tree_leaves`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def list_tensors(value: Any) -> list[Tensor]:
    """List the tensors in nested tuples and lists, in order.

    Dataclasses are skipped. They are lookup tables such as `Rope`, which have no gradients.
    """
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in list_tensors(item)]
    return []


def map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Return a copy of `value` with `function` applied to each tensor, in dataclasses too."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (tuple, list)):
        items = [map_tensors(item, function) for item in value]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        field_values = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return type(value)(*map_tensors(field_values, function))
    return value


def needs_gradients(args: tuple[Any, ...]) -> bool:
    """Return whether autograd records an op that is called with `args`."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in list_tensors(args))
