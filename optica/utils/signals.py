"""The signals that request a graceful shutdown, in which a command saves its completed work."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def handle_stop_signals(on_signal: Callable[[int], None]) -> Iterator[None]:
    """Call `on_signal` with the number of each stop signal that arrives during the block.

    After the first signal, Ctrl-C raises KeyboardInterrupt immediately. Under nohup, SIGHUP stays
    ignored. Off the main thread, where Python cannot set handlers, this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle_signal(signal_number: int, _frame: object) -> None:
        on_signal(signal_number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal_numbers = set(STOP_SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal_numbers.discard(signal.SIGHUP)
    previous_handlers = {}
    for signal_number in signal_numbers:
        previous_handlers[signal_number] = signal.signal(signal_number, handle_signal)
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
