"""Stop every rank at the same point after a signal or an error, between optimizer updates."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from optica.distributed.context import DistributedContext
from optica.errors import OpticaError, ShutdownRequested
from optica.utils.signals import handle_stop_signals


class ShutdownCoordinator:
    """A deferred stop: one rank records a reason, and all ranks raise it at the next check.

    Attributes:
        reason: The first signal or error on this rank, or None.
        raised_on_all_ranks: Whether `check_all_ranks` has raised, so collectives are still in step.
    """

    def __init__(self, context: DistributedContext) -> None:
        self._context = context
        self.reason: BaseException | None = None
        self.raised_on_all_ranks = False

    def capture_signals(self) -> AbstractContextManager[None]:
        """Record a stop signal as this rank's reason. A second Ctrl-C interrupts immediately."""

        def record_signal(signal_number: int) -> None:
            self._record_reason(ShutdownRequested(signal_number))

        return handle_stop_signals(record_signal)

    @contextmanager
    def capture_errors(self) -> Iterator[None]:
        """Defer an error that can occur on a single rank until the next check."""
        try:
            yield
        except (OpticaError, OSError, ShutdownRequested) as error:
            self._record_reason(error)

    def check_all_ranks(self) -> None:
        """Raise the reason of the lowest rank that has one, on every rank. This is a collective."""
        if self._context.all_reduce_any(self.reason is not None):
            self.raised_on_all_ranks = True
            reasons_by_rank = self._context.all_gather_object(self.reason)
            raise next(reason for reason in reasons_by_rank if reason is not None)

    def check_local_rank(self) -> None:
        """Raise this rank's reason without communication, to leave long single-rank work."""
        if self.reason is not None:
            raise self.reason

    def iterate_with_checks[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield `items`, and call `check_all_ranks` before each one.

        Every rank must have the same number of items, none of which may be None. An error in
        producing an item is raised on every rank.
        """
        iterator = iter(items)
        while True:
            item = None
            with self.capture_errors():
                item = next(iterator, None)
                if item is None:
                    return
            self.check_all_ranks()
            assert item is not None
            yield item

    def _record_reason(self, reason: BaseException) -> None:
        if self.reason is None:
            self.reason = reason
