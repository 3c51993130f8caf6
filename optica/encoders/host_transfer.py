"""An asynchronous copy of decoded images to the CPU, so that the GPU never waits for the host."""

import torch
from torch import Tensor

from optica.errors import NonFiniteOutputError


class AsyncFrameTransfer:
    """The conversion of images to frames, and their copy to the CPU.

    The constructor enqueues both on the current stream, and does not synchronize.

    Args:
        images: (..., 3, H, W), in about [-1, 1].
        as_float: Whether the frames are unrounded fp32 in [0, 1] instead of uint8.
    """

    def __init__(self, images: Tensor, as_float: bool = False) -> None:
        pixels = (images.float() * 127.5).add_(127.5).clamp_(0, 255).movedim(-3, -1)
        frames = (pixels.div_(255) if as_float else pixels.round_().byte()).contiguous()
        self._frames = frames.to("cpu", non_blocking=True)
        self._is_finite = images.isfinite().all().to("cpu", non_blocking=True)
        device_module = torch.get_device_module(images.device)
        self._copy_event = device_module.Event()
        self._copy_event.record(device_module.current_stream(images.device))

    def is_ready(self) -> bool:
        """Return whether `wait_for_frames` would return without blocking."""
        return self._copy_event.query()

    def wait_for_frames(self) -> Tensor:
        """Block until the copy is complete, and return the (..., H, W, 3) frames.

        Raises:
            NonFiniteOutputError: The images had a NaN or an infinity, which the cast to uint8 would
                otherwise turn into a plausible black frame.
        """
        self._copy_event.synchronize()
        if not self._is_finite:
            raise NonFiniteOutputError(
                "the model produced values that are not finite: check its weights"
            )
        return self._frames.clone()  # out of pinned memory, which the next chunk can then reuse
