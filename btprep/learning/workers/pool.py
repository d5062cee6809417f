"""The pool of actor threads. Each thread acts for one group: a contiguous range of the environments."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import chain, islice, pairwise
from typing import Annotated, Self

import numpy as np
import tensorflow as tf
from pydantic import Field

from btprep import timers
from btprep._docstrings import lists_its_fields
from btprep._runtime.graphs import Nest
from btprep._runtime.interrupts import POLL_SECONDS
from btprep._runtime.settings import Count, Settings
from btprep.learning.batches import Records
from btprep.learning.workers.actor import Actor

Threads = Annotated[Count, Field(le=1024)]

Round = list[Future]  # for each group: its environments after a rollout, and that rollout's records


@lists_its_fields
class Workers(Settings):
    """How many environments there are, and how many threads run them. A round takes one rollout from each."""

    envs: Count = 64
    """The environments, each with its own account, place in the bars and random stream."""
    threads: Threads = 2
    """The threads among which the environments are divided."""
    processes: bool = False
    """Step each thread's Gymnasium environments in a process of its own, for those that hold the GIL."""
    asynchronous: bool = False
    """Go on acting while the learner works. The weights then depend on timing, so a run no longer repeats."""
    staleness: Annotated[Count, Field(le=64)] = 1
    """If asynchronous, the most rounds of learning that may pass between an action and its being learnt from."""
    tensorflow_threads: Threads | None = None
    """TensorFlow's threads within an operation, which affect rounding. The default is one for each core."""

    @property
    def rounds_ahead(self) -> int:
        return self.staleness if self.asynchronous else 0


class ReadWriteLock:
    """Many threads may read at once, or one may write. A writer that is waiting holds back new readers."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._readers, self._writing = 0, False

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._writing)
            self._readers += 1
        try:
            yield
        finally:
            with self._changed:
                self._readers -= 1
                self._changed.notify_all()

    @timers.timer("waiting")
    def acquire_write(self) -> None:
        """Wait until no thread is reading. Call `release_write` afterwards, even if this raises."""
        with self._changed:
            self._writing = True
            while self._readers:
                self._changed.wait(POLL_SECONDS)

    def release_write(self) -> None:
        with self._changed:
            self._writing = False
            self._changed.notify_all()


def split_envs(envs: int, threads: int) -> list[range]:
    """Divide the environments into a contiguous group for each thread, as evenly as possible."""
    threads = min(threads, envs)
    return [range(*ends) for ends in pairwise(envs * n // threads for n in range(threads + 1))]


class ActorPool:
    """Runs a thread for each group. Leaving the `with` block sets `stopping` and joins the threads."""

    def __init__(self, actor: Actor, groups: Sequence[range], stopping: threading.Event) -> None:
        self._actor, self._groups, self._stopping = actor, groups, stopping
        self._threads = [ThreadPoolExecutor(1, thread_name_prefix="btprep-worker") for _ in groups]
        self._rounds_done = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.shutdown(wait=False, cancel_futures=True)
        for thread in self._threads:
            thread.shutdown()

    def rounds(self, envs: Nest, steps: range, ahead: int = 0) -> Iterator[tuple[Nest, Records]]:
        """Yield, for each of `steps`, the environments after one rollout each, and the records of those rollouts.

        While the caller holds a round, each thread may run up to `ahead` more. A worker's error is raised here.
        """
        for group in {len(group): group for group in self._groups}.values():
            # Compile on this thread, since a worker that waits for the compiler could not be joined.
            self._actor.warm_up(_slice_envs(envs, group), group)
        started = self._start(envs, steps)
        queue = deque(islice(started, ahead))
        for _ in steps:
            queue.extend(islice(started, 1))
            _wait_for_first(queue)
            yield tf.nest.map_structure(lambda *parts: np.concatenate(parts), *(x.result() for x in queue.popleft()))
            self._rounds_done += 1

    def _start(self, envs: Nest, steps: range) -> Iterator[Round]:
        """Submit the rounds lazily, one for each item that the caller takes."""
        last: Round = [
            thread.submit(lambda x: (x, None), _slice_envs(envs, group))
            for thread, group in zip(self._threads, self._groups, strict=True)
        ]
        for number, step in enumerate(steps):
            jobs, work = zip(self._threads, last, self._groups, strict=True), timers.carry(self._work)
            last = [thread.submit(work, before, group, step, number) for thread, before, group in jobs]
            yield last

    def _work(self, before: Future, group: range, step: int, number: int) -> tuple[Nest, Records]:
        envs, _ = before.result()
        timers.gauge("staleness", number - self._rounds_done)
        try:
            return self._actor.act(envs, group, step)
        except Exception as error:
            error.add_note(f"Raised in the worker for environments {group[0]} to {group[-1]}.")
            raise


@timers.timer("waiting")
def _wait_for_first(queue: deque[Round]) -> None:
    """Wait for the oldest round, but raise an error in any round at once."""
    while True:
        waiting = wait(queue[0], POLL_SECONDS, FIRST_EXCEPTION).not_done
        for future in chain(*queue):
            if future.done():
                future.result()
        if not waiting:
            return


def _slice_envs(envs: Nest, group: range) -> Nest:
    return tf.nest.map_structure(lambda x: x[group.start : group.stop], envs)
