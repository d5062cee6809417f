"""Nested timers and gauges. Each thread has its own stack of open timers, and a recording merges them into one tree."""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ContextDecorator, contextmanager
from time import perf_counter
from typing import Any, ParamSpec, TypeVar

__all__ = ["Recording", "carry", "gauge", "merge", "record", "timer", "walk"]

FORMAT = 1

P = ParamSpec("P")
R = TypeVar("R")
Path = tuple[str, ...]


class Recording:
    """The timers and gauges of one `record` block. It holds a row for each path, however many threads come and go."""

    def __init__(self) -> None:
        self._timers: dict[Path, tuple[float, float, int, bool]] = {}  # total, self, count, parallel
        self._gauges: dict[str, dict[str, float]] = {}
        self._lock = threading.Lock()
        self._started = perf_counter()
        self._ended: float | None = None
        self.listener: Callable[[str, bool], None] | None = None  # called with a timer's name, and True as it opens

    def summary(self) -> dict[str, Any]:
        """Gather the gauges, and the tree of the timers that have ended. Times are in seconds.

        Returns:
            A dict that is ready for JSON, with `format`, `seconds`, `gauges` and `timers`.
        """
        with self._lock:
            timers, gauges = dict(self._timers), {name: dict(values) for name, values in self._gauges.items()}
        tree: dict[str, Any] = {}
        for path, (total, own, count, parallel) in timers.items():
            _node_at(tree, path).update(total=total, self=own, count=count, parallel=parallel)
        seconds = (self._ended or perf_counter()) - self._started
        return {"format": FORMAT, "seconds": seconds, "timers": tree, "gauges": gauges}

    def _add_time(self, path: Path, total: float, own: float, count: int, parallel: bool) -> None:
        with self._lock:
            old = self._timers.get(path, (0.0, 0.0, 0, False))
            self._timers[path] = old[0] + total, old[1] + own, old[2] + count, old[3] or parallel

    def _add_gauge(self, name: str, new: Mapping[str, float]) -> None:
        with self._lock:
            old = self._gauges.get(name, {**new, "count": 0})
            count = old["count"] + new["count"]
            self._gauges[name] = {
                "last": new["last"],
                "mean": old["mean"] + (new["mean"] - old["mean"]) * new["count"] / count,
                "min": min(old["min"], new["min"]),
                "max": max(old["max"], new["max"]),
                "count": count,
            }

    def _add_summary(self, summary: Mapping[str, Any], under: Path, parallel: bool) -> None:
        for path, node in walk(summary["timers"], under):
            self._add_time(path, node["total"], node["self"], node["count"], parallel or node["parallel"])
        for name, values in summary["gauges"].items():
            self._add_gauge(name, values)


class _Frame:
    """An open timer, or the root of a thread's timers. Only its own thread changes it."""

    __slots__ = ("below", "inner", "parallel", "path", "recording", "started")

    def __init__(self, recording: Recording | None, path: Path, parallel: bool) -> None:
        self.recording, self.path, self.parallel = recording, path, parallel
        self.below = _stack.top
        self.inner = 0.0  # seconds that this thread spent in timers within this one
        self.started = perf_counter()


class _Stack(threading.local):
    """Each thread's innermost open timer."""

    top: _Frame | None = None


_stack = _Stack()
_open_to_all: list[Recording] = []


class timer(ContextDecorator):
    """Times a block or a function, under whichever timer is open on this thread.

    Use it in `with`, or as a decorator. Outside `record` nothing is kept.

    Args:
        name: what the timer is called in the tree.

    Example:
        with bp.timers.record() as recording, bp.timers.timer("work"):
            sum(range(1000))
        print(recording.summary()["timers"]["work"]["total"])
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f'A timer\'s name is {name!r}, but must be text. As a decorator, write @timer("name").')
        self.name = name

    def __enter__(self) -> None:
        recording, path, parallel = _current_position()
        if recording and recording.listener:
            recording.listener(self.name, True)
        _stack.top = _Frame(recording, (*path, self.name), parallel)

    def __exit__(self, *_: object) -> None:
        frame = _stack.top
        assert frame is not None
        seconds = perf_counter() - frame.started
        _stack.top = frame.below
        if frame.below:
            frame.below.inner += seconds
        if frame.recording:
            frame.recording._add_time(frame.path, seconds, seconds - frame.inner, 1, frame.parallel)
            if frame.recording.listener:
                frame.recording.listener(self.name, False)


def gauge(name: str, value: float) -> None:
    """Record the current value of a quantity. The last, mean, least and greatest finite values are kept.

    Args:
        name: what the quantity is called, such as "queue".
        value: its value now.
    """
    recording, value = _current_position()[0], float(value)
    if recording and math.isfinite(value):
        recording._add_gauge(name, {"last": value, "mean": value, "min": value, "max": value, "count": 1})


@contextmanager
def record(all_threads: bool = True) -> Iterator[Recording]:
    """Collect the timers and gauges of a `with` block. An enclosing `record` gets them too.

    It covers this thread and those that `carry` brings in.

    Args:
        all_threads: also cover every thread that no other recording does. Their timers go under the root.

    Yields:
        The `Recording`.
    """
    outer, path, parallel = _current_position()
    recording = Recording()
    recording.listener = outer.listener if outer else None
    if all_threads:
        _open_to_all.append(recording)
    try:
        with _nested_under(recording, (), parallel=False):
            yield recording
    finally:
        recording._ended = perf_counter()
        if all_threads:
            _open_to_all.remove(recording)
        if outer:
            outer._add_summary(recording.summary(), path, parallel)


def carry(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function's timers, on any thread, nest under the timer that is open here and now.

    Args:
        function: what another thread will run.

    Returns:
        The function, wrapped.
    """
    recording, path, parallel = _current_position()
    home = threading.current_thread()

    @functools.wraps(function)
    def carried(*args: P.args, **kwargs: P.kwargs) -> R:
        with _nested_under(recording, path, parallel or threading.current_thread() is not home):
            return function(*args, **kwargs)

    return carried


def merge(summary: Mapping[str, Any], parallel: bool = True) -> None:
    """Add another recording's timers under the timer that is open here.

    Args:
        summary: that recording's summary, such as a worker process's.
        parallel: mark its timers as having run beside this thread's.
    """
    recording, path, within_parallel = _current_position()
    if recording:
        recording._add_summary(summary, path, parallel or within_parallel)


def walk(tree: Mapping[str, Any], under: Path = ()) -> Iterator[tuple[Path, Mapping[str, Any]]]:
    """Go through a tree of timers, parents first.

    Args:
        tree: a summary's `timers`.
        under: the names that each path begins with.

    Yields:
        Each timer's path, as a tuple of names, and its node.
    """
    for name, node in tree.items():
        yield (*under, name), node
        yield from walk(node["children"], (*under, name))


def _current_position() -> tuple[Recording | None, Path, bool]:
    """Return the recording and the path under which a timer would open here, and whether it would be parallel."""
    top = _stack.top
    if top:
        return top.recording, top.path, top.parallel
    return next(iter(_open_to_all[-1:]), None), (), True


@contextmanager
def _nested_under(recording: Recording | None, path: Path, parallel: bool) -> Iterator[None]:
    """Nest the block's timers under `path` in `recording`."""
    frame = _stack.top = _Frame(recording, path, parallel)
    try:
        yield
    finally:
        _stack.top = frame.below
        if frame.below:
            frame.below.inner += frame.inner


def _node_at(tree: dict[str, Any], path: Path) -> dict[str, Any]:
    """Find or make the node at `path`. A parent that is still open has no row yet, so it gets a count of 0."""
    for name in path:
        node = tree.setdefault(name, {"total": 0.0, "self": 0.0, "count": 0, "parallel": False, "children": {}})
        tree = node["children"]
    return node
