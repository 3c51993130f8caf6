"""The backend flag, which selects between each op's reference and its kernel."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from optica.errors import ConfigError
from optica.ops.tracing import assume_constant_result

BACKENDS = ("auto", "reference", "kernels", "plain")

# A global, not a ContextVar: torch.compile must guard on it, and autograd's threads read it when
# activation checkpointing recomputes a block.
_backend_override: str | None = None


@assume_constant_result
def _get_default_backend() -> str:
    return os.environ.get("OPTICA_BACKEND") or "auto"


def _check_backend(parameter: str, backend: str) -> None:
    if backend not in BACKENDS:
        raise ConfigError(f"{parameter} must be one of {', '.join(BACKENDS)}, got {backend!r}")


def get_backend() -> str:
    """Return the backend of the innermost `use_backend`, else `OPTICA_BACKEND`, else "auto"."""
    if _backend_override is not None:
        return _backend_override
    backend = _get_default_backend()
    _check_backend("OPTICA_BACKEND", backend)
    return backend


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Select how ops run, on all threads of the process, until the context exits.

    Args:
        name: "auto" runs a kernel on a GPU wherever one supports the call. "reference" never runs
            a kernel. "kernels" always does, and raises `KernelError` for an unsupported call.
            "plain" is the benchmarks' baseline: the references, without the model's optimizations.

    Raises:
        ConfigError: If `name` is none of these.
    """
    global _backend_override
    _check_backend("backend", name)
    previous_override = _backend_override
    _backend_override = name
    try:
        yield
    finally:
        _backend_override = previous_override


def is_plain_backend() -> bool:
    """Return whether the model must run as the unoptimized baseline."""
    return get_backend() == "plain"


def should_use_kernels(x: Tensor) -> bool:
    """Return whether the backend selects kernels for the device of `x`."""
    backend = get_backend()
    return backend == "kernels" or (backend == "auto" and _is_on_gpu(x))


def _is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda or x.is_meta  # the cost counter traces the GPU's path on meta tensors
