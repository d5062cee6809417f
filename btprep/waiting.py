"""Waits that Ctrl-C can interrupt."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

POLL_SECONDS = 0.1  # on Windows, a wait without a timeout cannot be interrupted


def on_daemon_thread(work: Callable[[], Any], name: str) -> Any:
    """For work that ignores Ctrl-C. An interrupt abandons the thread."""
    outcome: Future = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    while not outcome.done():
        wait([outcome], timeout=POLL_SECONDS)
    thread.join()
    return outcome.result()
