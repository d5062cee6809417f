"""Keeps actors from reading the weights while they change."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from btprep.timers import timer
from btprep.waiting import POLL_SECONDS


class Gate:
    """Many threads may read at once, or one may write. A writer that is waiting holds back new readers."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._readers, self._shut = 0, False

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._shut)
            self._readers += 1
        try:
            yield
        finally:
            with self._changed:
                self._readers -= 1
                self._changed.notify_all()

    @timer("waiting")
    def shut(self) -> None:
        """Return once nobody is reading. However it ends, call `open` afterwards."""
        with self._changed:
            self._shut = True
            while self._readers:
                self._changed.wait(POLL_SECONDS)

    def open(self) -> None:
        with self._changed:
            self._shut = False
            self._changed.notify_all()
