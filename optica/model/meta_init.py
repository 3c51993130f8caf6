"""Construction of modules on the meta device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_RANDOM_INITIALIZERS = (nn.init.kaiming_uniform_, nn.init.uniform_, Tensor.uniform_)


@contextmanager
def build_on_meta() -> Iterator[None]:
    """Create this thread's new tensors on the meta device, and skip their random initialization.

    It has no effect there, but its Python implementation imports sympy, which takes half a second.
    """
    with torch.device("meta"), _SkipRandomInitialization():
        yield


class _SkipRandomInitialization(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function in _RANDOM_INITIALIZERS:
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs)
