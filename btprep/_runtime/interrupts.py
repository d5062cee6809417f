"""Ctrl-C and SIGTERM: waits that they can interrupt, and blocks that they cannot."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

POLL_SECONDS = 0.1  # on Windows, a wait without a timeout cannot be interrupted
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM  # schedulers and containers stop a job with the second
SECONDS_TO_STOP = 5


def on_daemon_thread(work: Callable[[], Any], name: str) -> Any:
    """Run `work`, which ignores Ctrl-C, on a thread and wait for its result. An interrupt abandons the thread."""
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


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay any Ctrl-C or SIGTERM in the block until its end."""
    received: list[int] = []
    with _handling(received.append):
        yield
    if received:
        signal.raise_signal(received[0])


@contextmanager
def stopping_gracefully() -> Iterator[list[int]]:
    """Turn Ctrl-C or SIGTERM into a KeyboardInterrupt, and ignore those just after it, while the work is saved.

    Yields the list of the signals that have interrupted.
    """
    received, ignore_until = [], 0.0

    def interrupt(number: int) -> None:
        nonlocal ignore_until
        if time.monotonic() > ignore_until:
            ignore_until = time.monotonic() + SECONDS_TO_STOP
            received.append(number)
            raise KeyboardInterrupt

    with _handling(interrupt):
        yield received


@contextmanager
def _handling(handler: Callable[[int], None]) -> Iterator[None]:
    """Give the stop signals to `handler` for the block. Only the main thread is ever interrupted."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda number, _: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)  # None if it was set outside Python
