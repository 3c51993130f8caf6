"""Constants that are folded from weights in host memory, and that all of a model's videos share.

Recomputing one uploads its weights, so that happens only when their fingerprint changes.
"""

import copy
import math
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optica.ops.backend import get_backend
from optica.ops.nested import list_tensors
from optica.ops.precision import get_autocast_dtype

# Comparing all of a 2B model's weights would read over 3 GB of host memory at each prompt. A
# sample detects a dense update, such as the merge of an adapter.
SAMPLED_ELEMENT_COUNT = 128


class _Fingerprint(NamedTuple):
    """What is compared to detect a change to one parameter."""

    address: int
    version: int  # autograd's count of in-place writes, which misses those through `.data`
    sample: Tensor | None  # the bytes of evenly spaced elements. None unless in host memory

    @classmethod
    def from_parameter(cls, parameter: Tensor) -> "_Fingerprint":
        version = 0 if parameter.is_inference() else parameter._version
        sample = _sample_bytes(parameter) if parameter.is_cpu else None
        return cls(parameter.data_ptr(), version, sample)

    def is_equal_to(self, other: "_Fingerprint") -> bool:
        if (self.address, self.version) != (other.address, other.version):
            return False
        if self.sample is None or other.sample is None:
            return self.sample is other.sample
        return torch.equal(self.sample, other.sample)


class SharedConstant:
    """The result of `compute(*arguments)` on `device`, for layers with weights in host memory.

    Attributes:
        value: A tensor or a tuple of them. Their addresses never change.
    """

    def __init__(
        self, compute: Callable[..., Any], arguments: tuple[Any, ...], device: torch.device
    ) -> None:
        self.value: Any = None
        self._compute = compute
        self._arguments = arguments
        self._device = device
        self._fingerprints: list[_Fingerprint] | None = None
        self._lock = threading.Lock()

    def refresh(self) -> None:
        """Compute `value`, unless the weights are unchanged since the last time."""
        with self._lock:
            current = [_Fingerprint.from_parameter(x) for x in list_parameters(self._arguments)]
            previous = self._fingerprints
            if previous is not None and all(map(_Fingerprint.is_equal_to, previous, current)):
                return
            self._fingerprints = None  # in case the update fails midway
            new_value = self._compute(*_copy_layers_to_device(self._arguments, self._device))
            if self.value is None:
                self.value = new_value
            else:
                copy_tensors(self.value, new_value)
            if self._device.type == "cuda":  # another video may read it from another CUDA stream
                torch.cuda.current_stream(self._device).synchronize()
            self._fingerprints = current

    def mark_stale(self) -> None:
        """Make the next `refresh` recompute `value`."""
        with self._lock:
            self._fingerprints = None


class SharedConstantCache:
    """The shared constants of one model. It is safe to use from several threads."""

    def __init__(self) -> None:
        self._constants: dict[tuple[Any, ...], SharedConstant] = {}
        self._settings: tuple[Hashable, ...] = ()
        self._lock = threading.Lock()

    def get_or_compute(
        self, compute: Callable[..., Any], arguments: tuple[Any, ...], device: torch.device
    ) -> SharedConstant:
        """Return the up-to-date constant of `compute(*arguments)`, computed on `device`."""
        dtypes = tuple(parameter.dtype for parameter in list_parameters(arguments))
        settings = (device, get_backend(), get_autocast_dtype(device))
        key = (compute, arguments, dtypes)
        with self._lock:
            if settings != self._settings:
                self._constants = {}
                self._settings = settings
            constant = self._constants.setdefault(key, SharedConstant(compute, arguments, device))
        constant.refresh()
        return constant

    def discard_unused(self, model: nn.Module) -> None:
        """Free the constants whose layers were cast, moved to a GPU or removed from `model`."""
        layers = set(model.modules())

        def is_used(arguments: tuple[Any, ...], dtypes: tuple[torch.dtype, ...]) -> bool:
            parameters = list_parameters(arguments)
            return (
                layers.issuperset(_list_layers(arguments))
                and any(parameter.is_cpu for parameter in parameters)
                and tuple(parameter.dtype for parameter in parameters) == dtypes
            )

        with self._lock:
            self._constants = {
                key: constant for key, constant in self._constants.items() if is_used(*key[1:])
            }

    def clear(self) -> None:
        """Free every constant. A video in progress keeps its own, and recomputes them."""
        with self._lock:
            for constant in self._constants.values():
                constant.mark_stale()
            self._constants = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Copy or pickle as an empty cache, since a copy of the model has other weights."""
        return SharedConstantCache, ()


def list_parameters(arguments: tuple[Any, ...]) -> list[nn.Parameter]:
    """List the parameters of the modules in `arguments`, which may have nested tuples."""
    return [parameter for layer in _list_layers(arguments) for parameter in layer.parameters()]


def copy_tensors(destination: Any, source: Any) -> None:
    """Overwrite each tensor in the nested tuple `destination` with that of `source`."""
    for tensor, new_tensor in zip(list_tensors(destination), list_tensors(source), strict=True):
        tensor.copy_(new_tensor)


def _list_layers(argument: Any) -> list[nn.Module]:
    if isinstance(argument, tuple):
        return [layer for item in argument for layer in _list_layers(item)]
    return [argument] if isinstance(argument, nn.Module) else []


def _copy_layers_to_device(argument: Any, device: torch.device) -> Any:
    """Replace each module in `argument` with a shallow copy whose parameters are on `device`."""
    if type(argument) is tuple:
        return tuple(_copy_layers_to_device(item, device) for item in argument)
    if not isinstance(argument, nn.Module):
        return argument
    layer: Any = copy.copy(argument)
    layer._parameters = {
        name: None if parameter is None else parameter.detach().to(device)
        for name, parameter in argument._parameters.items()
    }
    layer._modules = {
        name: _copy_layers_to_device(child, device) for name, child in argument._modules.items()
    }
    return layer


def _sample_bytes(parameter: Tensor) -> Tensor:
    """Return a copy of about `SAMPLED_ELEMENT_COUNT` elements, as bytes, so that NaN equals NaN."""
    element_count = parameter.numel()
    stride = max(1, element_count // SAMPLED_ELEMENT_COUNT)
    while math.gcd(stride, element_count) != 1:  # or else it may visit only a few columns or taps
        stride += 1
    sample = parameter.detach().flatten()[::stride]
    return sample.clone(memory_format=torch.contiguous_format).view(torch.uint8)
