"""Threads for the user's environments, whose steps nothing can interrupt."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from queue import SimpleQueue
from typing import Any

from btprep import timers
from btprep.waiting import POLL_SECONDS


class Lane:
    """Runs jobs in order. It is a daemon, so that a step that never returns cannot keep the program from ending."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future, Callable[[], Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="btprep-environments", daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[], Any]) -> Future:
        outcome: Future = Future()
        self._jobs.put((outcome, timers.carry(work)))
        return outcome

    def end(self) -> None:
        """Its thread stops after the jobs that it has."""
        self._jobs.put(None)

    def join(self) -> None:
        while self._thread.is_alive():
            self._thread.join(POLL_SECONDS)

    def _run(self) -> None:
        for outcome, work in iter(self._jobs.get, None):
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)


def result_of(outcome: Future, stopping: threading.Event) -> Any:
    while wait([outcome], POLL_SECONDS).not_done:
        if stopping.is_set():
            raise CancelledError
    return outcome.result()
