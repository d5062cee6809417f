"""Workers on Ray, which places each trial and runs it again if its worker or node is lost."""

import importlib.util
import logging
import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import psutil

from btprep._runtime.interrupts import uninterrupted
from btprep.errors import ConfigError
from btprep.sweeps.pools import ENVIRONMENT

LOCAL = "local"  # Ray's own name for an instance that it is to start
RETRIES = 3
SECONDS_TO_ANSWER, SECONDS_TO_END = 10, 3
QUIETLY = {"log_to_driver": False, "logging_level": logging.ERROR}  # Ray prints its workers' lines on standard output


def require_ray() -> None:
    if not importlib.util.find_spec("ray"):
        raise ConfigError(
            "Ray is not installed. Install it with: pip install 'btprep[ray]'. Or leave ray out, and the trials run "
            "in processes on this machine."
        )


class RayPool:
    def __init__(self, ray: Any, shared: object) -> None:
        self._ray, self._shared = ray, ray.put(shared)
        self._call = ray.remote(num_cpus=1, max_retries=RETRIES, runtime_env={"env_vars": ENVIRONMENT})(_call)
        self._unfinished: dict[Future, Any] = {}

    def submit(self, task: Callable[..., Any], /, *args: Any) -> Future:
        reference = self._call.remote(task, self._shared, *args)
        future = reference.future()
        self._unfinished[future] = reference
        future.add_done_callback(self._unfinished.pop)
        return future

    def close(self) -> None:
        """Cancel its tasks, as the end of the session would."""
        for reference in list(self._unfinished.values()):
            self._ray.cancel(reference, force=True)


@contextmanager
def ray_pool(shared: object, address: str, jobs: int) -> Iterator[RayPool]:
    """A session of Ray that the user has opened is used as it is, and left open."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    if ray.is_initialized():
        with closing(RayPool(ray, shared)) as pool:
            yield pool
    else:
        with _started(ray, jobs) if address == LOCAL else _joined(ray, address):
            yield RayPool(ray, shared)


@contextmanager
def _started(ray: Any, jobs: int) -> Iterator[None]:
    """Ray's shutdown leaves its workers to notice and end in their own time, so they are ended here."""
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
def _joined(ray: Any, address: str) -> Iterator[None]:
    try:
        _knock(address)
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


def _knock(address: str) -> None:
    """Ray would wait for many minutes at an address where nothing listens."""
    where = urlsplit(address if "://" in address else f"//{address}")
    if where.port:
        socket.create_connection((where.hostname, where.port), SECONDS_TO_ANSWER).close()


def _call(task: Callable[..., Any], *args: Any) -> Any:
    return task(*args)
