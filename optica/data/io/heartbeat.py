"""Progress signal from a decoding thread to the watchdog that enforces its stall timeout."""

from collections.abc import Callable
from contextvars import ContextVar

_listener: ContextVar[Callable[[], None] | None] = ContextVar("heartbeat_listener", default=None)


def set_heartbeat_listener(listener: Callable[[], None]) -> None:
    """Call `listener` on every later `send_heartbeat` of the current thread."""
    _listener.set(listener)


def send_heartbeat() -> None:
    """Report that a packet, a frame or a block of a file has been processed."""
    if listener := _listener.get():
        listener()
