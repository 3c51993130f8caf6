"""The check that rejects a request before it allocates more memory than a device has."""

import torch

from optica.errors import ConfigError
from optica.utils.device import get_total_memory_bytes


def check_memory_capacity(
    required_bytes: int, device: torch.device, *, purpose: str, hint: str
) -> None:
    """Raise a ConfigError unless `required_bytes` is less than the total memory of `device`.

    Free memory is not considered, so a request that passes can still run out of memory.

    Args:
        required_bytes: A lower bound on the memory that the request needs.
        device: A GPU, or the CPU for host memory.
        purpose: The subject of the message, such as "holding 4 x 80 frames at 480x832".
        hint: A sentence that names the parameters to reduce.
    """
    total_bytes = get_total_memory_bytes(device)
    if required_bytes >= total_bytes:
        raise ConfigError(
            f"{purpose} requires {required_bytes / 1e9:,.1f} GB, but {device} has "
            f"{total_bytes / 1e9:,.1f} GB. {hint}"
        )
