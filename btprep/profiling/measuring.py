"""Measures the time and peak memory of each stage in short runs of training, through the stages' timers."""

import ctypes
import platform
import threading
import time
import tracemalloc
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self, TypeVar

import psutil

from btprep import timers
from btprep.errors import BtprepWarning
from btprep.learning.agent_state import AgentState
from btprep.learning.preparation import AgentSpec

SAMPLE_SECONDS = 0.001
FUSED = "rollout", "inference", "update"  # the timers round the compiled calls
TIMED: tuple[str, ...] = "preprocessing", "compiling", "starting episodes", "rewards", "sampling"
TIMED += "environment", "backtrader", "strategy"
# Direct's stages. Those of its rounds are listed by the names of their timers.
DIRECT_SETUP = "preprocessing", "compiling"
DIRECT_ROUND = {"regression": "regression", "learn": "gradient", "test": "held-out test"}

T = TypeVar("T")


class Usage(NamedTuple):
    """The time and peak memory of some work."""

    seconds: float = 0.0
    peak: int = 0  # bytes


class SetupCosts(NamedTuple):
    """The measurements of the first rounds of training: one-off times, peak memory, and the gauges' values."""

    seconds: dict[str, float]  # of the stages that come before training is under way
    peaks: dict[str, int]  # of every stage that has a timer
    gauges: Mapping[str, Any]


class RoundTimes(NamedTuple):
    """The mean seconds of a round of training, in all and by stage."""

    seconds: float
    stages: dict[str, float]


def build(agent: AgentState, bars: Any) -> dict[str, float]:
    """Check the policy, make its weights, and return the seconds by stage.

    Preprocessing has not reached its true speed yet, so its time is counted as "other".
    """
    with timers.record(all_threads=False) as recording:
        agent.fit(bars, 0)
    summary = recording.summary()
    compiling = _by_stage(summary)["compiling"]
    return {"compiling": compiling, "other": summary["seconds"] - compiling}


def measure_setup(agent: AgentState, bars: Any, building: Mapping[str, float]) -> SetupCosts:
    """Train one round that compiles and one whose memory is traced. The agent must do one thing at a time."""
    summaries = []

    def after_round(_: object) -> None:
        summaries.append(_summary_so_far(agent))
        release_free_memory()
        peaks.trace()

    release_free_memory()
    with timers.record(all_threads=False) as recording, PeakMemory(_stage_of) as peaks:
        recording.listener = peaks
        agent.fit(bars, 2 * steps_in_a_round(agent.spec), callbacks=[after_round])
    # A function first runs as it is compiled. What that run needs belongs to the stages within it.
    peaks.bytes["compiling"] = max(peaks.bytes["compiling"] - peaks.bytes["fused"], 0)
    first = _by_stage(summaries[0])
    once = {name: first[name] + building.get(name, 0) for name in ("preprocessing", "starting episodes", "compiling")}
    return SetupCosts({**building, **once}, peaks.bytes, summaries[-1]["gauges"])


def time_rounds(agent: AgentState, bars: Any, count: int) -> RoundTimes:
    """Time `count` rounds, with no memory tracing, after one that compiles."""
    summaries = []
    steps = (count + 1) * steps_in_a_round(agent.spec)
    agent.fit(bars, steps, callbacks=[lambda _: summaries.append(_summary_so_far(agent))])
    first, last = summaries[0], summaries[-1]
    before, after = _by_stage(first), _by_stage(last)
    stages = {name: max(after[name] - before[name], 0) / count for name in after}
    return RoundTimes((last["seconds"] - first["seconds"]) / count, stages)


class _StopFit(Exception):
    """Ends a fit that has run for the rounds that were asked for."""


def measure_direct(
    agent: AgentState, bars: Any, rounds: int, building: Mapping[str, float]
) -> tuple[SetupCosts, RoundTimes]:
    """Time up to `rounds` rounds of a fit by `Direct`, whose stages are separate calls and so need no timing apart."""

    def stop_in_time(_: object) -> None:
        if len(agent.curve) == rounds:
            raise _StopFit

    release_free_memory()
    with timers.record(all_threads=False) as recording, PeakMemory(_direct_stage_of) as peaks:
        recording.listener = peaks
        with suppress(_StopFit), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "On held-out blocks", BtprepWarning)  # the copy will never trade
            agent.fit(bars, None, callbacks=[stop_in_time])
    summary, seconds, count = recording.summary(), defaultdict[str, float](float), len(agent.curve)
    for path, node in timers.walk(summary["timers"]):
        seconds[_direct_stage_of(path)] += node["self"]
    each = {stage: seconds[stage] / count for stage in DIRECT_ROUND.values() if seconds[stage]}
    once = {stage: seconds[stage] for stage in DIRECT_SETUP}
    once["other"] = summary["seconds"] - sum(once.values()) - count * sum(each.values())
    setup = SetupCosts({stage: x + building.get(stage, 0) for stage, x in once.items()}, peaks.bytes, {})
    return setup, RoundTimes(sum(each.values()), each)


def steps_in_a_round(spec: AgentSpec) -> int:
    return spec.workers.envs * spec.algorithm.unroll


def usage_of(work: Callable[[], T]) -> tuple[T, Usage]:
    """Call `work`, and return its result with the time and memory that it took."""
    release_free_memory()
    with PeakMemory(lambda _: "work") as peaks:
        began = time.perf_counter()
        outcome = work()
        peaks.flush()
        return outcome, Usage(time.perf_counter() - began, peaks.bytes["work"])


class PeakMemory:
    """A timer listener that keeps, in `bytes`, the most that memory grew in each stage.

    `stage_of` names the stage from the timers that are open.

    Memory belongs to the process, so stages must not run at the same time. TensorFlow keeps no count of its memory on a
    CPU, so a thread samples the resident size. After `trace`, Python's and NumPy's blocks are also counted exactly.
    """

    def __init__(self, stage_of: Callable[[Sequence[str]], str]) -> None:
        self.bytes = defaultdict[str, int](int)
        self._stage_of, self._open = stage_of, list[str]()
        self._process, self._lock, self._done = psutil.Process(), threading.Lock(), threading.Event()
        self._sampler = threading.Thread(target=self._sample, name="btprep-memory")
        self._started_tracing = False
        self._restart()

    def __enter__(self) -> Self:
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._sampler.join()
        if self._started_tracing:
            tracemalloc.stop()

    def __call__(self, name: str, opening: bool) -> None:
        self.flush()
        with self._lock:
            if opening:
                self._open.append(name)
            else:
                del self._open[-1 - self._open[::-1].index(name)]

    def flush(self) -> None:
        """Attribute the growth in memory since the last call to the current stage."""
        with self._lock:
            resident = max(self._highest, self._resident()) - self._resident_before
            traced = tracemalloc.get_traced_memory()[1] - self._traced_before
            stage = self._stage_of(self._open)
            self.bytes[stage] = max(self.bytes[stage], resident, traced)
            self._restart()

    def trace(self) -> None:
        """Start tracemalloc. It slows Python several times over, so use it after compiling, and never while timing."""
        if not tracemalloc.is_tracing():
            self._started_tracing = True
            tracemalloc.start()

    def _restart(self) -> None:
        tracemalloc.reset_peak()
        self._traced_before = tracemalloc.get_traced_memory()[0]
        self._resident_before = self._highest = self._resident()

    def _resident(self) -> int:
        return self._process.memory_info().rss

    def _sample(self) -> None:
        while not self._done.wait(SAMPLE_SECONDS):
            with self._lock:
                self._highest = max(self._highest, self._resident())


def release_free_memory() -> None:
    """Return freed memory to the system. glibc keeps it, and a stage that reused it would seem to need none."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _summary_so_far(agent: AgentState) -> dict[str, Any]:
    assert agent.recording is not None  # a fit sets it before its first round
    return agent.recording.summary()


def _by_stage(summary: Mapping[str, Any]) -> defaultdict[str, float]:
    """Sum a timer summary's seconds by stage, over all threads. What lies outside every stage is "other"."""
    timed = sum(node["total"] for node in summary["timers"].values() if not node["parallel"])
    seconds = defaultdict(float, other=summary["seconds"] - timed)
    for path, node in timers.walk(summary["timers"]):
        seconds["waiting" if path[-1] == "waiting" else _stage_of(path)] += node["self"]
    return seconds


def _stage_of(path: Sequence[str]) -> str:
    """Return the innermost stage among nested timers, so a user's own timers count towards their stage."""
    stage = next((name for name in reversed(path) if name in TIMED or name in FUSED), "other")
    if stage == "backtrader" and "starting episodes" in path:
        return "starting episodes"
    return "fused" if stage in FUSED else stage


def _direct_stage_of(path: Sequence[str]) -> str:
    name = next((name for name in reversed(path) if name in DIRECT_SETUP or name in DIRECT_ROUND), "other")
    return DIRECT_ROUND.get(name, name)
