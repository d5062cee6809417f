"""Ctrl-C: waits that it can interrupt, and blocks that it cannot."""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

POLL_SECONDS = 0.1  # on Windows, a wait without a timeout cannot be interrupted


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
    """Delay any Ctrl-C in the block until its end."""
    if threading.current_thread() is not threading.main_thread():  # which alone is ever interrupted
        yield
        return
    pressed = []
    usual = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if pressed:
        signal.raise_signal(signal.SIGINT)
