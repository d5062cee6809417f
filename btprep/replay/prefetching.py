"""`prefetch`, which draws the next batches on a thread while the learner works."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

from btprep import timers
from btprep._runtime.interrupts import POLL_SECONDS
from btprep._runtime.settings import check_counts
from btprep.errors import ConfigError

MAX_DEPTH = 1000

T = TypeVar("T")


@contextmanager
def prefetch(draw: Callable[[], T], depth: int = 2) -> Iterator[Iterator[T]]:
    """Draw batches ahead on a thread, for the length of a `with` block.

    Args:
        draw: makes one batch. An error that it raises is raised in that batch's place.
        depth: the most batches to draw ahead.

    Yields:
        An endless iterator of the batches.
    """
    check_counts(depth=depth)
    if depth > MAX_DEPTH:
        raise ConfigError(f"depth is {depth:,}, but may be at most {MAX_DEPTH:,}. Two batches are usually enough.")
    executor, draw = ThreadPoolExecutor(1, thread_name_prefix="btprep-prefetch"), timers.carry(draw)

    def batches() -> Iterator[T]:
        while True:
            with timers.timer("waiting"):
                while not ahead[0].done():
                    wait([ahead[0]], POLL_SECONDS)
            ahead.append(executor.submit(draw))
            yield ahead.popleft().result()

    try:
        ahead = deque(executor.submit(draw) for _ in range(depth))
        yield batches()
    finally:
        executor.shutdown(cancel_futures=True)
