"""The device of a GPU validation step: the GPU, or the CPU with the CUDA emulator."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import torch


@contextmanager
def use_kernel_device(emulate: bool) -> Iterator[torch.device]:
    """Yield a device on which the kernels run. With `emulate`, enter before importing Triton."""
    if not emulate:
        yield torch.device("cuda")
        return
    # Imported by name, so that mypy does not follow them into tests/.
    import_module("tests.cuda_emulator.triton_interpreter")
    emulator = import_module("tests.cuda_emulator")
    with emulator.use_emulated_kernels(emulator.load_extension(emulator.build_extension())):
        yield torch.device("cpu")
