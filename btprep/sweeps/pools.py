"""Pools of workers that run a sweep's trials: processes on this machine, or Ray.

The standard process pool will not do: it runs the user's script again in each worker, and when one worker dies, as from
lack of memory, it fails the work of all.
"""

import importlib.util
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import Any, Protocol, Self
from urllib.parse import urlsplit

import psutil

from btprep._runtime.interrupts import uninterrupted
from btprep._runtime.limits import free_memory, usable_cores
from btprep._runtime.processes import CONNECTION_LOST, WorkerProcess, connect_to_parent
from btprep.errors import ConfigError, TrainingError

# TensorFlow's thread count changes its sums, so every worker has one thread, on any machine. Trials fill the cores.
ENVIRONMENT = {
    "TF_NUM_INTRAOP_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "KERAS_BACKEND": "tensorflow",
}

BYTES_PER_WORKER = 1_500_000_000  # a worker peaks at 1.2 to 1.4 GB
MAX_GROWTH = 10**9  # TensorFlow never frees what it has compiled, so a worker that has grown by this is replaced

LOCAL = "local"  # Ray's own name for an instance that it is to start
RETRIES = 3
TASKS_PER_WORKER = 16  # Ray cannot replace a worker for its size, as `MAX_GROWTH` does, but can for its age
SECONDS_TO_ANSWER, SECONDS_TO_END = 10, 3
QUIETLY = {"log_to_driver": False, "logging_level": logging.ERROR}  # Ray prints its workers' lines on standard output


class Pool(Protocol):
    """Runs tasks on workers. It is opened with a `shared` object, which it sends to each worker or machine once."""

    def submit(self, task: Callable[..., Any], /, *args: Any) -> Future:
        """Have a worker call `task(shared, *args)`. The future holds an error if the worker was lost."""


def default_jobs() -> int:
    """Choose how many trials run at once: one for each core, as far as the memory goes."""
    return max(min(usable_cores(), free_memory() // BYTES_PER_WORKER), 1)


class LocalPool:
    """A pool of `jobs` processes, each kept busy by a thread. Use it in a `with` block, whose end kills them."""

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
                    worker.kill()
            self._threads.shutdown()
            for worker in self._workers.values():
                worker.close()

    def submit(self, task: Callable[..., Any], /, *args: Any) -> Future:
        return self._threads.submit(lambda: self._own_worker().call(task, args))

    def _own_worker(self) -> "_Worker":
        """Return this thread's worker, starting one if it has none that is alive."""
        with self._lock:
            if self._closed:
                raise TrainingError("The sweep has stopped.")
            worker = self._workers.get(threading.get_ident())
            if worker is None or worker.poll() is not None:
                worker = self._workers[threading.get_ident()] = _Worker(self._shared)
            return worker


class _Worker(WorkerProcess):
    """One worker process. It is sent `shared` with its first task, and closed once it has grown by MAX_GROWTH."""

    def __init__(self, shared: object) -> None:
        super().__init__(serve, ENVIRONMENT, new_session=True)
        self._unsent, self._first_size = [(os.getpid(), shared)], 0

    def call(self, task: Callable[..., Any], args: tuple) -> Any:
        try:
            reply, size = self.ask(*self._unsent, (task, args))
        except CONNECTION_LOST:
            self.close()
            raise TrainingError(
                f"Its worker process ended with status {self.returncode}. If memory ran out, use fewer jobs."
            ) from None
        self._unsent, self._first_size = [], self._first_size or size
        if size > self._first_size + MAX_GROWTH:
            self.close()
        return reply

    def close(self) -> None:
        self.kill()
        self.wait()
        self.stdout.close()
        with suppress(OSError):  # it may hold half a message
            self.stdin.close()


def serve() -> None:
    """Run a worker: call each task that arrives, and reply with its result and this process's size."""
    with connect_to_parent() as (receive, send):
        pid, shared = receive()
        threading.Thread(target=_exit_with, args=[psutil.Process(pid)], daemon=True).start()
        while True:
            task, args = receive()
            reply = task(shared, *args)
            sys.stdout.flush()
            send((reply, psutil.Process().memory_info().rss))


def _exit_with(parent: psutil.Process) -> None:
    """End this process when its parent ends, since a sweep that is killed cannot end its workers."""
    parent.wait()
    os._exit(1)


class RayPool:
    """A pool on Ray, which places each task and runs it again if its worker or node is lost."""

    def __init__(self, ray: Any, shared: object) -> None:
        self._ray, self._shared = ray, ray.put(shared)
        # A task that asks for more memory than any node has would wait for ever.
        offers = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        memory = min(BYTES_PER_WORKER, max((int(x.get("memory", 0)) for x in offers), default=BYTES_PER_WORKER))
        needs = {"num_cpus": 1, "memory": memory, "runtime_env": {"env_vars": ENVIRONMENT}}
        self._call = ray.remote(max_retries=RETRIES, max_calls=TASKS_PER_WORKER, **needs)(_call)
        self._unfinished: dict[Future, Any] = {}

    def submit(self, task: Callable[..., Any], /, *args: Any) -> Future:
        reference = self._call.remote(task, self._shared, *args)
        future = reference.future()
        self._unfinished[future] = reference
        future.add_done_callback(self._unfinished.pop)
        return future

    def close(self) -> None:
        """Cancel the unfinished tasks, as the end of the session would."""
        for reference in list(self._unfinished.values()):
            self._ray.cancel(reference, force=True)


@contextmanager
def ray_pool(shared: object, address: str, jobs: int) -> Iterator[RayPool]:
    """Open a pool on Ray at `address`. A session that the user has opened is used as it is, and left open."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    if ray.is_initialized():
        with closing(RayPool(ray, shared)) as pool:
            yield pool
    else:
        with _start_ray(ray, jobs) if address == LOCAL else _join_ray(ray, address):
            yield RayPool(ray, shared)


def require_ray() -> None:
    if not importlib.util.find_spec("ray"):
        raise ConfigError(
            "Ray is not installed. Install it with: pip install 'ray>=2.59'. Or leave ray out, and the trials run "
            "in processes on this machine."
        )


@contextmanager
def _start_ray(ray: Any, jobs: int) -> Iterator[None]:
    """Run Ray on this machine for the block.

    Ray's workers are killed at the end, as its shutdown leaves them to end in their own time.
    """
    others, daemons = psutil.Process().children(), []
    try:
        with uninterrupted():  # until it has started, Ray cannot stop its processes
            ray.init(LOCAL, num_cpus=jobs, include_dashboard=False, **QUIETLY)
            daemons = [child for child in psutil.Process().children() if child not in others]
        yield
    finally:
        with uninterrupted():
            workers = [x for daemon in daemons if daemon.is_running() for x in daemon.children(recursive=True)]
            ray.shutdown(wait_for_processes=True)
            for worker in workers:
                with suppress(psutil.NoSuchProcess):
                    worker.kill()
            psutil.wait_procs(workers, SECONDS_TO_END)


@contextmanager
def _join_ray(ray: Any, address: str) -> Iterator[None]:
    """Connect to the Ray cluster at `address` for the block."""
    try:
        _check_reachable(address)
        ray.init(address, **QUIETLY)
    except (OSError, ImportError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise ConfigError(
            f"Cannot join the Ray cluster at {address}: {str(error).strip().rstrip('.')}. Run the sweep on one of the "
            "cluster's machines, with its token, and give the address that `ray start --head` printed."
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Raise an OSError if nothing listens at `address`, where Ray would wait for many minutes."""
    where = urlsplit(address if "://" in address else f"//{address}")
    if where.port:
        socket.create_connection((where.hostname, where.port), SECONDS_TO_ANSWER).close()


def _call(task: Callable[..., Any], *args: Any) -> Any:
    return task(*args)
