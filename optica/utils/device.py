"""Device selection, the default dtype, and device properties."""

import os

import torch

from optica.errors import ConfigError

_MIN_FP8_CAPABILITY = (8, 9)  # Ada


def resolve_device(name: torch.device | str | None = None) -> torch.device:
    """Return the named device. By default it is the GPU if there is one, and otherwise the CPU.

    Raises:
        ConfigError: `name` is not a device, or is a GPU that this process cannot see.
    """
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ConfigError(f"{name!r} is not a device: try cpu, cuda or cuda:1") from None
    gpu_count = torch.cuda.device_count()
    if device.type == "cuda" and (device.index or 0) >= gpu_count:
        raise ConfigError(
            f"device {device} is not available, since torch sees {gpu_count} GPUs: "
            "`optica doctor` shows the installed software"
        )
    return device


def get_default_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 for a GPU, and float32 for any other device."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def get_total_memory_bytes(device: torch.device) -> int:
    """Return the capacity of a GPU's memory, or of the host's RAM for any other device."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_fp8_support(device: torch.device) -> None:
    """Raise a ConfigError if `device` is a GPU without FP8 tensor cores.

    A CPU is accepted. It emulates FP8 rounding, with no speedup, so that the error can be measured.
    """
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _MIN_FP8_CAPABILITY:
        raise ConfigError(
            f"FP8 needs an Ada or Hopper GPU or later, not {torch.cuda.get_device_name(device)}"
        )


def create_generator(device: torch.device, seed: int) -> torch.Generator | None:
    """Return a seeded generator, or None for the meta device, which has no generator."""
    if device.type == "meta":
        return None
    return torch.Generator(device).manual_seed(seed)
