"""Profiles copies of an agent: as it is, and with each scanned setting changed in turn."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from pydantic import Field

from btprep.data import read_bars
from btprep.data.aligning import as_instruments
from btprep.errors import ConfigError
from btprep.profiling.copies import windows_of
from btprep.profiling.peaks import Cost, cost_of
from btprep.profiling.result import Profile
from btprep.profiling.subjects import Subject
from btprep.settings import Count, Settings, Window
from btprep.training.environments import is_meant
from btprep.workers.settings import Threads

if TYPE_CHECKING:
    from btprep.agent import Agent

ROUNDS = 16  # at the defaults, one episode
AT_MOST = Field(max_length=32)


class Options(Settings, title="profile"):
    rounds: Annotated[Count, Field(le=10_000)] = ROUNDS
    window: Annotated[tuple[Window, ...], AT_MOST] = ()
    episode_bars: Annotated[tuple[Count, ...], AT_MOST] = ()
    threads: Annotated[tuple[Threads, ...], AT_MOST] = ()
    progress: bool = True


class Case(NamedTuple):
    """What one profile is of. Cases that differ only in their threads share a subject."""

    subject: Subject
    threads: int


def profile(
    agent: "Agent",
    bars: Any,
    *,
    rounds: int = ROUNDS,
    window: Sequence[int] = (),
    episode_bars: Sequence[int] = (),
    threads: Sequence[int] = (),
    progress: bool = True,
) -> Profile:
    """The time and peak memory of each stage of training. It trains copies, so the agent stays as it is.

    Args:
        bars: what `fit` takes, or price files to read.
        rounds: how many rounds of training to time.
        window, episode_bars, threads: values to scan. Each gets a profile of its own, with all else as it is.
        progress: whether to say on standard error which profile is being made.
    """
    options = Options(rounds=rounds, window=window, episode_bars=episode_bars, threads=threads, progress=progress)
    if is_meant(bars):
        return profile_read(agent, bars, None, options)
    read = read_bars if isinstance(bars, str | PathLike | list) else as_instruments
    return profile_read(agent, *cost_of(partial(read, bars)), options)


def profile_read(agent: "Agent", bars: Any, reading: Cost | None, options: Options) -> Profile:
    """`profile`, of bars that cost `reading` to read."""
    if callable(bars) and options.episode_bars:
        raise ConfigError(
            "episode_bars cannot be scanned, since an environment ends its own episodes. Profile a function that makes "
            "it with each length."
        )
    own = Case(Subject(agent, bars), agent.workers.threads)
    scans = _scans(agent, bars, own, options)  # before anything is timed, so that a bad value is refused at once
    labels = {case: f"{name} = {x:,}" for name, scan in scans.items() for x, case in scan.items() if case != own}
    found: dict[Case, Profile] = {}
    for case, label in ({own: "the agent as it is"} | labels).items():
        if options.progress:
            count = f" ({len(found) + 1} of {len(labels) + 1})" if labels else ""
            print(f"Profiling {label}{count}. Most of the wait is for compiling.", file=sys.stderr, flush=True)
        found[case] = case.subject.measure(case.threads, options.rounds, reading)
    return replace(found[own], scans={name: {x: found[scan[x]] for x in scan} for name, scan in scans.items() if scan})


def _scans(agent: "Agent", bars: Any, own: Case, options: Options) -> dict[str, dict[int, Case]]:
    def changed(**setting: int) -> Case:
        return own._replace(subject=Subject(agent, bars, **setting))

    windows, length = windows_of(own.subject.serial.policy), agent.market.episode_bars
    return {
        "window": {x: own if {x} == windows else changed(window=x) for x in options.window},
        "episode_bars": {x: own if x == length else changed(episode_bars=x) for x in options.episode_bars},
        "threads": {x: own._replace(threads=x) for x in options.threads},
    }
