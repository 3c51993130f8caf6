"""Emulated CUDA graphs: torch's ops are captured once, and replayed without the calling code.

As on a GPU, capture modifies no tensor, a replay uses the captured addresses, all graphs share one
memory pool, and reading a value on the host is an error.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_HOST_SYNC_OPS = {
    aten._local_scalar_dense,
    aten.equal,
    aten.is_nonzero,
    aten.item,
    aten.lift_fresh,  # a host-to-device copy
    aten.masked_select,  # the output's shape depends on the data
    aten.nonzero,
}


class ForbidHostSyncMode(TorchDispatchMode):
    """A dispatch mode that fails on any op that would synchronize the host with a GPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.overloadpacket not in _HOST_SYNC_OPS, f"{func} would synchronize with the GPU"
        return self.run_op(func, args, kwargs or {})

    def run_op(self, func, args, kwargs):
        return func(*args, **kwargs)


def _list_tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class _CaptureMode(ForbidHostSyncMode):
    def __init__(self):
        super().__init__()
        self.captured_ops = []

    def run_op(self, func, args, kwargs):
        mutated_tensors = [
            args[index] if index < len(args) else kwargs[argument.name]
            for index, argument in enumerate(func._schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        original_values = [tensor.clone() for tensor in mutated_tensors]
        output = func(*args, **kwargs)
        for tensor, original_value in zip(mutated_tensors, original_values, strict=True):
            tensor.copy_(original_value)
        # An alias keeps the captured address even if its tensor later gets other storage.
        aliases = tree_map_only(torch.Tensor, lambda tensor: tensor.detach(), (args, kwargs))
        self.captured_ops.append((func, *aliases, _list_tensors(output)))
        return output


class EmulatedGraphCapturer:
    """The CPU counterpart of the capturer in optica.generation.cuda_graphs."""

    def __init__(self):
        self._results = []

    def capture(self, function):
        """Capture `function`, and return a replay function and the tensor that it writes."""
        with _CaptureMode() as capture_mode:
            result = function()
        self._results.append(result)

        def replay_graph():
            for func, args, kwargs, captured_outputs in capture_mode.captured_ops:
                outputs = _list_tensors(func(*args, **kwargs))
                for captured_output, output in zip(captured_outputs, outputs, strict=True):
                    if captured_output.data_ptr() != output.data_ptr():
                        captured_output.copy_(output)
            # In a shared memory pool, a replay may overwrite the result of any other graph.
            for other_result in self._results:
                if other_result is not result:
                    other_result.fill_(torch.nan)

        return replay_graph, result
