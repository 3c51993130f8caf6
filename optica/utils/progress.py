"""The progress reporting interface of long-running operations. `optica.cli.console` draws it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol


class ProgressCallback(Protocol):
    """A function that reports completed work."""

    def __call__(self, note: str = "", by: int = 1) -> None:
        """Advance the count `by` items, and show `note` beside it."""


class ProgressFactory(Protocol):
    """A function that opens a progress display, such as `show_progress_bar`."""

    def __call__(
        self, label: str, total: int, visible: bool = True, completed: int = 0
    ) -> AbstractContextManager[ProgressCallback]:
        """Return a context manager that yields the display's callback.

        Args:
            label: The name of the operation.
            total: The number of items.
            visible: False suppresses the display, as on ranks other than 0.
            completed: The number of items that were completed before a resume.
        """


@contextmanager
def ignore_progress(
    label: str, total: int, visible: bool = True, completed: int = 0
) -> Iterator[ProgressCallback]:
    """Yield a callback that does nothing. This is the default `ProgressFactory`."""

    def ignore_update(note: str = "", by: int = 1) -> None:
        pass

    yield ignore_update
