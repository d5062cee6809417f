"""Measures a fit by `Direct`, whose stages are separate calls and so can be timed as they run."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from btprep import timers
from btprep.errors import BtprepWarning
from btprep.learning.trainer import Progress
from btprep.profiling.measuring import PeakMemory, RoundTimes, SetupCosts, Trainable, Usage, release_free_memory
from btprep.profiling.result import Profile, stage_table

ONCE = {"preprocessing": "preprocessing", "compiling": "compiling"}  # stages, by the names of their timers
EACH_ROUND = {"regression": "regression", "learn": "gradient", "test": "held-out test"}
NO_CAP = 2**62


class _StopFit(Exception):
    """Ends a fit that has run for the rounds that were asked for."""


def profile_direct(
    agent: Trainable, bars: Any, rounds: int, reading: Usage | None, building: dict[str, float]
) -> Profile:
    """Fit a built copy of an agent for at most so many rounds. `building` has the seconds that it took to build."""
    steps: list[int] = []

    def count(progress: Progress) -> None:
        steps.append(progress.steps)
        if len(steps) == rounds:
            raise _StopFit

    release_free_memory()
    with timers.record(all_threads=False) as recording, PeakMemory(_stage_of) as peaks, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "On held-out blocks", BtprepWarning)  # the copy will never trade
        recording.listener = peaks
        with suppress(_StopFit):
            agent.fit(bars, NO_CAP, callbacks=[count], progress=False)
    summary, seconds = recording.summary(), defaultdict[str, float](float)
    for path, node in timers.walk(summary["timers"]):
        seconds[_stage_of(path)] += node["self"]
    each = {stage: seconds[stage] / len(steps) for stage in EACH_ROUND.values() if seconds[stage]}
    once = {stage: seconds[stage] for stage in ONCE.values()}
    once["other"] = summary["seconds"] - sum(once.values()) - len(steps) * sum(each.values())
    setup = SetupCosts({stage: x + building.get(stage, 0) for stage, x in once.items()}, peaks.bytes, {})
    table = stage_table(reading, setup, RoundTimes(sum(each.values()), each), fused={})
    return Profile(table[table["once"] + table["per_round"] > 0], steps[-1] // len(steps), sum(each.values()), 0.0)


def _stage_of(path: Sequence[str]) -> str:
    return next((stage for name in reversed(path) if (stage := (ONCE | EACH_ROUND).get(name))), "other")
