"""The cost counter: FLOPs, bytes, launches and peak memory of the GPU's path, on meta tensors."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from optica.ops.launch import observe_meta_launches
from optica.ops.nested import list_tensors
from optica.ops.op import TORCH_OP_BODIES
from optica.ops.precision import FP8
from optica.profiling.gpu_monitor import PeakRates

aten = torch.ops.aten
_OPS_WITHOUT_LAUNCH = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    aten._unsafe_view,
    aten.lift_fresh,
}
# These overwrite their first argument, or use only its shape.
_OPS_THAT_DO_NOT_READ_SELF = {
    aten.copy_,
    aten.fill_,
    aten.zero_,
    aten.zeros_like,
    aten.ones_like,
    aten.new_zeros,
    aten.new_full,
    aten.new_ones,
}


class KernelLaunch(NamedTuple):
    """The cost of one kernel launch."""

    flops: int  # of GEMMs and convolutions
    fp8: bool
    bytes: int  # with each operand read once or written once


@dataclass
class CountedCost:
    """The launches of a computation, in order, and its peak memory."""

    launches: list[KernelLaunch] = field(default_factory=list)
    peak_bytes: int = 0  # of the tensors that were allocated while counting

    @property
    def flops(self) -> int:
        """The total FLOPs of GEMMs and convolutions."""
        return sum(launch.flops for launch in self.launches)

    @property
    def bytes(self) -> int:
        """The total memory traffic."""
        return sum(launch.bytes for launch in self.launches)

    def estimate_roofline_seconds(self, peak_rates: PeakRates) -> float:
        """Return the time if each launch ran at its compute or bandwidth limit, with no gaps."""
        return sum(_estimate_launch_seconds(launch, peak_rates) for launch in self.launches)


def _estimate_launch_seconds(launch: KernelLaunch, peak_rates: PeakRates) -> float:
    flops_per_second = peak_rates.fp8_flops if launch.fp8 else peak_rates.flops
    return max(launch.flops / flops_per_second, launch.bytes / peak_rates.bytes)


@contextmanager
def count_costs() -> Iterator[CountedCost]:
    """Count this thread's operations on meta tensors, into the `CountedCost` that is yielded."""
    counter = _CostCounterMode()
    with observe_meta_launches(counter.record_launch), _FusedFunctionMode(), counter:
        yield counter.cost


def count_call_costs(function: Callable[[], object]) -> CountedCost:
    """Call `function`, and return the cost of its operations on meta tensors."""
    with count_costs() as cost:
        function()
    return cost


class _FusedFunctionMode(TorchFunctionMode):
    """Counts SDPA and RMSNorm as the one kernel that each is on a GPU.

    On meta tensors, torch decomposes both before they reach a `TorchDispatchMode`.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            return _run_fused_attention(*args, **kwargs)
        if func is F.rms_norm:
            return _run_fused_rms_norm(*args, **kwargs)
        if func is Tensor.backward:
            return self._run_backward(*args, **kwargs)
        return func(*args, **kwargs)

    def _run_backward(self, output: Tensor, gradient: Tensor | None = None, **options: Any) -> None:
        """Run `output.backward()` with this mode active, for blocks that checkpointing recomputes.

        torch deactivates a mode while its handler runs. A gradient edge is not a tensor, so
        passing one does not call the handler again.
        """
        if gradient is None:
            gradient = torch.ones_like(output)
        output_edge = get_gradient_edge(output)
        with self:
            torch.autograd.backward([output_edge], [gradient], **options)


def _run_fused_attention(query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
    return aten._scaled_dot_product_flash_attention(query, key, value)[0]


def _run_fused_rms_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: Any = None
) -> Tensor:
    return F.layer_norm(x, normalized_shape, weight)  # one launch, with the same memory traffic


class _CostCounterMode(TorchDispatchMode):
    """Records a `KernelLaunch` for each ATen op, and tracks the memory that is allocated."""

    def __init__(self) -> None:
        super().__init__()
        self.cost = CountedCost()
        self._allocated_bytes = 0

    def record_launch(self, operands: Sequence[Any], flops: int) -> None:
        tensors = _list_meta_tensors(operands)
        byte_count = sum(map(_count_bytes, tensors))
        if byte_count:
            self.cost.launches.append(KernelLaunch(flops, tensors[0].dtype == FP8, byte_count))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.name()
        if name in TORCH_OP_BODIES:
            with self:  # count the op's launches, and any copies that it makes
                return TORCH_OP_BODIES[name](*args, **kwargs)
        # In inference mode, a composite op such as `linear` arrives before it is decomposed.
        composite_key = torch._C.DispatchKey.CompositeImplicitAutograd
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, composite_key):
            with self:
                return func._op_dk(composite_key, *args, **kwargs)

        op = func.overloadpacket
        output = func(*args, **kwargs)
        if op is aten.convolution and args[0].ndim == 4 and args[0].stride(1) == 1:
            # cuDNN preserves the channels-last format, but the meta kernel does not.
            output = output.contiguous(memory_format=torch.channels_last)
        self._track_new_storages(output, arguments=[args, list(kwargs.values())])
        if not (func.is_view or op in _OPS_WITHOUT_LAUNCH or torch.Tag.inplace_view in func.tags):
            keyword_inputs = [value for key, value in kwargs.items() if key != "out"]
            inputs = _list_meta_tensors([args, keyword_inputs])
            if op in _OPS_THAT_DO_NOT_READ_SELF:
                inputs = inputs[1:]
            self.record_launch([inputs, output], _count_flops(op, args, kwargs, output))
        return output

    def _track_new_storages(self, output: Any, arguments: Any) -> None:
        argument_storages = {
            id(tensor.untyped_storage()) for tensor in _list_meta_tensors(arguments)
        }
        for tensor in _list_meta_tensors(output):
            storage = tensor.untyped_storage()
            if id(storage) not in argument_storages:
                self._add_allocated_bytes(storage.nbytes())
                weakref.finalize(storage, self._add_allocated_bytes, -storage.nbytes())

    def _add_allocated_bytes(self, byte_count: int) -> None:
        self._allocated_bytes += byte_count
        self.cost.peak_bytes = max(self.cost.peak_bytes, self._allocated_bytes)


def _list_meta_tensors(value: Any) -> list[Tensor]:
    return [tensor for tensor in list_tensors(value) if tensor.is_meta]


def _count_bytes(tensor: Tensor) -> int:
    """Return the size of `tensor`, in which a broadcast dimension has a length of 1."""
    if not tensor.numel():
        return 0
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return torch.Size(sizes).numel() * tensor.itemsize


def _count_flops(op: Any, args: Any, kwargs: Any, output: Any) -> int:
    if op is aten.convolution_backward:  # torch's formula ignores the groups of a depthwise conv
        d_out, _, weight, *_, output_mask = args
        gradient_count = sum(output_mask[:2])  # of the input and the weight
        return 2 * d_out.numel() * weight[0].numel() * gradient_count
    formula = flop_registry.get(aten.baddbmm if op is aten.baddbmm_ else op)
    return formula(*args, **kwargs, out_val=output) if formula else 0
