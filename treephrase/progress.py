"""Progress reporting for long jobs, and the default thread count. The library itself prints nothing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treephrase.errors import ValidationError

Advance = Callable[[int], object]
"""A callback that takes the number of units of work completed since its previous call."""


class Progress:
    """A progress listener that ignores all events. Subclass it to display them."""

    @contextmanager
    def task(self, name: str, total: int | None = None) -> Iterator[Advance]:
        """Enclose one job in a context.

        Args:
            name: The job's label.
            total: The number of units of work, if it is known.

        Yields:
            A callback, which the job calls with the number of units that it has just completed.
        """
        yield lambda units: None

    def note(self, message: str) -> None:
        """Receive `message`, one line of information for the user."""


SILENT = Progress()


def resolve_thread_count(threads: int | None) -> int:
    """Return the number of threads to use.

    Args:
        threads: The requested number, or None for one per CPU that this process may use.

    Raises:
        ValidationError: `threads` is less than 1.
    """
    if threads is not None and threads < 1:
        raise ValidationError(f"`threads` must be at least 1, got {threads}")
    return threads or os.process_cpu_count() or 1
