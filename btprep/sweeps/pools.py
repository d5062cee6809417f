"""What a sweep asks of the place where its trials run, and worker processes on this machine.

The standard process pool will not do: it runs the user's script again in each worker, and when one worker dies, as
from lack of memory, it fails the work of all.
"""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, Self

import psutil

from btprep._runtime.interrupts import uninterrupted
from btprep._runtime.processes import CONNECTION_LOST, connect_to_parent, start_worker, usable_cores
from btprep.errors import TrainingError

# TensorFlow's thread count changes its sums, so every worker has one thread, on any machine. Trials fill the cores.
ENVIRONMENT = {
    "TF_NUM_INTRAOP_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "KERAS_BACKEND": "tensorflow",
}

BYTES_PER_WORKER = 10**9
MOST_GROWTH = 10**9  # TensorFlow never frees what it has compiled, so a worker that has grown by this is replaced


class Pool(Protocol):
    """It is opened with a `shared` object, which it sends to each worker or machine once."""

    def submit(self, task: Callable[..., Any], /, *args: Any) -> Future:
        """Have a worker call `task(shared, *args)`. The future holds an error if the worker was lost."""


def usual_jobs() -> int:
    """One for each core, as far as the memory goes."""
    return max(min(usable_cores(), psutil.virtual_memory().available // BYTES_PER_WORKER), 1)


class LocalPool:
    """Each of `jobs` threads keeps one worker busy. Use it in a `with` block, whose end ends the workers."""

    def __init__(self, shared: object, jobs: int) -> None:
        self._shared = shared
        self._threads = ThreadPoolExecutor(jobs, thread_name_prefix="btprep-sweep")
        self._workers: dict[int, _Worker] = {}
        self._lock, self._closed = threading.Lock(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with uninterrupted():
            self._threads.shutdown(wait=False, cancel_futures=True)
            with self._lock:
                self._closed = True
                for worker in self._workers.values():
                    worker.process.kill()
            self._threads.shutdown()
            for worker in self._workers.values():
                worker.close()

    def submit(self, task: Callable[..., Any], /, *args: Any) -> Future:
        return self._threads.submit(lambda: self._own_worker().call(task, args))

    def _own_worker(self) -> "_Worker":
        with self._lock:
            if self._closed:
                raise TrainingError("The sweep has stopped.")
            worker = self._workers.get(threading.get_ident())
            if worker is None or worker.process.poll() is not None:
                worker = self._workers[threading.get_ident()] = _Worker(self._shared)
            return worker


class _Worker:
    def __init__(self, shared: object) -> None:
        self.process, self._connection = start_worker(serve, env=ENVIRONMENT, new_session=True)
        self._unsent, self._first_size = [(os.getpid(), shared)], 0

    def call(self, task: Callable[..., Any], args: tuple) -> Any:
        try:
            while self._unsent:
                self._connection.send(self._unsent.pop())
            self._connection.send((task, args))
            reply, size = self._connection.receive()
        except CONNECTION_LOST:
            self.close()
            raise TrainingError(
                f"Its worker process ended with status {self.process.returncode}. If memory ran out, use fewer jobs."
            ) from None
        self._first_size = self._first_size or size
        if size > self._first_size + MOST_GROWTH:
            self.close()
        return reply

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._connection.close()


def serve() -> None:
    with connect_to_parent() as parent:
        pid, shared = parent.receive()
        threading.Thread(target=_end_with, args=[psutil.Process(pid)], daemon=True).start()
        while True:
            task, args = parent.receive()
            reply = task(shared, *args)
            sys.stdout.flush()
            parent.send((reply, psutil.Process().memory_info().rss))


def _end_with(parent: psutil.Process) -> None:
    """A sweep that is killed cannot end its workers."""
    parent.wait()
    os._exit(1)
