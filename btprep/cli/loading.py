"""Loads bars, jobs and agents for the commands. TensorFlow comes last, so that a mistake is reported sooner."""

import gc
import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from btprep._runtime.plugins import Named, run_file
from btprep.cli.terminal import say
from btprep.errors import DataError

if TYPE_CHECKING:
    from btprep.agent import Agent
    from btprep.cli.jobs import Job
    from btprep.data.instruments import Bars


def plan_job(
    data: list[str] | None, config: Path | None, reading: dict[str, Any], fee: float | None = None, **flags: Any
) -> "Job":
    """Make a job from a command's arguments. Flags override the config file."""
    from btprep.cli.jobs import Job, absolute
    from btprep.config import Config, read_config

    given = read_config(config).model_dump(exclude_unset=True) if config else {}
    given |= {key: value for key, value in flags.items() if value is not None}
    if fee is not None:
        given["market"] = given.get("market", {}) | {"fee": fee}
    return Job(files=absolute(data or []), config=Config(**given | {"data": given.get("data", {}) | reading}))


def read_like_run(
    run: Path | None, data: list[str], start: str | None, reading: dict[str, Any], market: dict[str, Any] | None = None
) -> "tuple[Bars | None, Bars]":
    """Read bars with any run's options. Return the history, if `start` leaves one, and the bars to trade.

    `market` is a config's table, for when there is no run.
    """
    from btprep.cli.jobs import inherited_formats, inherited_options, read_for_market
    from btprep.data.instruments import all_times, as_instruments, count_bars
    from btprep.data.splitting import split_at
    from btprep.storage.folder import read_manifest

    if run:
        options = merge_options(inherited_options(run, data), reading)
        bars = read_for_market(data, options, read_manifest(run)["market"], inherited_formats(run, data))
    else:
        bars = read_for_market(data, reading, market or {})
    history, traded = split_at(bars, start) if start else (None, bars)
    if not count_bars(traded):
        last = all_times(as_instruments(bars).values())[-1]
        raise DataError(f"--start {start} is after the last bar, at {last.isoformat()}. Start earlier.")
    return history, traded


def merge_options(inherited: dict[str, Any], reading: dict[str, Any]) -> dict[str, Any]:
    """Override a run's reading options with the flags, and tell the user of those that still apply."""
    from btprep.cli.jobs import OLD_DEFAULTS

    chosen = {key: value for key, value in inherited.items() if OLD_DEFAULTS.get(key) != value}
    if standing := [f"{key}={value}" for key, value in chosen.items() if key not in reading]:
        say(f"Reading with the run's options: {', '.join(standing)}.")
    return inherited | reading


def load_agent(run: Path, code: Path | None) -> "Agent":
    own = load_code(code)
    from btprep.agent import load

    return load(run, own)


def load_code(path: Path | None) -> Named:
    """Import TensorFlow, then run the user's file, if there is one, and return what it defines."""
    load_tensorflow()
    return run_file(path) if path else {}


def load_tensorflow() -> None:
    """Import TensorFlow, and btprep with it, while the garbage collector is off.

    TensorFlow makes a million lasting objects, and searching them over and over is a fifth of its import's time.
    """
    if "tensorflow" not in sys.modules:
        gc.disable()
        try:
            importlib.import_module("btprep.agent")
            gc.freeze()
        finally:
            gc.enable()
