"""A trader's journal: a line of JSON for each time, with its bars and any decision and order. Lines are only added.

A trader that starts again from an earlier state writes some times again, and the later lines stand.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pandas as pd

from btprep.data.adjusting import rescaled
from btprep.data.instruments import all_times
from btprep.errors import RunError, counted, warn
from btprep.live.stepper import Stepper
from btprep.live.symbols import Frames, SymbolLayout

FORMAT = 2
FIRST_KEY = "btprep_journal"  # of the first line, which has the format
DIGITS = 12  # how much of an agent's digest each line holds

Entry = dict[str, Any]


class StepBars(NamedTuple):
    """The bars of one step, each by its row of the table. A line of the journal has them under these names."""

    bars: Mapping[int, np.ndarray]  # that were believed
    doubted: Mapping[int, np.ndarray]
    confirmed: Mapping[int, np.ndarray]  # doubted in the step before, and now believed


class Journal:
    """Adds one agent's lines to the file at `path`, which is made if absent."""

    def __init__(self, path: Path, agent: str) -> None:
        self._path, self._agent = path, agent[:DIGITS]
        self._add([])

    def add_history(self, stepper: Stepper, frames: Frames) -> None:
        """Add bars that the `stepper` has just taken in with no decisions."""
        self._add(self._entry(time, bars=bars) for time, bars in _history(stepper, frames))

    def add_step(self, stepper: Stepper, time: pd.Timestamp, bars: StepBars, targets: np.ndarray, real: bool) -> None:
        """Add the bars of one time, what was decided at their close, and the account, which is `real` or on paper."""
        layout = stepper.layout

        def named(holders: Iterable[int], values: np.ndarray) -> dict[str, float]:
            return _known([layout.symbols[at] for at in holders], values)

        given = {name: _bars(stepper, rows) for name, rows in bars._asdict().items() if rows or name == "bars"}
        equity = stepper.live.account.equity
        decided = {"target": named(layout.position_rows, targets), "equity": named(layout.accounts[:, 0], equity)}
        decided |= {name: named(range(len(layout.traded)), x) for name, x in stepper.positions.items()}
        self._add([self._entry(time, **given, **decided, real=real)])

    def add_restatement(self, layout: SymbolLayout, time: pd.Timestamp, traded: np.ndarray, seen: np.ndarray) -> None:
        """Add the ratios by which each symbol's prices change after `time`: as `traded`, and as features see them."""
        self._add([self._entry(time, restated=_known(layout.symbols, traded), rebased=_known(layout.symbols, seen))])

    def add_symbol(self, stepper: Stepper, time: pd.Timestamp, frames: Frames) -> None:
        """Add the history of a symbol that joins after the bar at `time`."""
        self._add([self._entry(time, added={_iso(when): bars for when, bars in _history(stepper, frames)})])

    def remove_symbol(self, time: pd.Timestamp, symbol: str) -> None:
        self._add([self._entry(time, removed=symbol)])

    def sync(self) -> None:
        """Flush the journal to the disk, so that it is never behind a saved state."""
        with self._opened() as file:
            os.fsync(file.fileno())

    def _entry(self, time: pd.Timestamp, **fields: Any) -> Entry:
        return {"time": _iso(time), "agent": self._agent, **fields}

    def _add(self, entries: Iterable[Entry]) -> None:
        with self._opened() as file:
            file.writelines(json.dumps(entry).encode() + b"\n" for entry in entries)

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        """Open the file, ready for a new line. This is done each time, so it can be moved aside while a trader runs."""
        try:
            if not self._path.is_file():
                if self._path.exists():
                    raise RunError(f"Cannot keep a journal in {self._path}: it is a folder, a device or a pipe.")
                self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a+b") as file:
                if file.tell():
                    file.seek(0)
                    _check_format(self._path, file.readline(100))
                    file.seek(-1, os.SEEK_END)
                    file.write(b"" if file.read(1) == b"\n" else b"\n")  # a kill has cut the last line short
                else:
                    file.write(json.dumps({FIRST_KEY: FORMAT}).encode() + b"\n")
                yield file
        except OSError as error:
            raise RunError(
                f"Cannot write {self._path}: {error.strerror}. Choose another place, or make room."
            ) from error


def read_journal(path: Path) -> list[Entry]:
    """Return the lines that no later one supersedes, with `time` as a Timestamp. Warn of any that is damaged."""
    try:
        first, *lines = path.read_bytes().splitlines() or [b""]
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror}. Name the file that a trader kept.") from error
    _check_format(path, first)
    entries: list[Entry] = []
    damaged = []
    for number, line in enumerate(lines, 2):
        try:
            entry = json.loads(line)
            entry |= {"time": pd.Timestamp(entry["time"]), "agent": entry["agent"]}
            _drop_superseded(entries, entry)
            if "confirmed" in entry and entries and "doubted" in entries[-1]:
                entries[-1]["bars"] |= entry["confirmed"]
        except (ValueError, LookupError, TypeError):
            damaged.append(number)
        else:
            entries.append(entry)
    if damaged:
        warn(f"Left out {counted(len(damaged), 'damaged line')} of {path}, the first at line {damaged[0]:,}.")
    return entries


def _drop_superseded(entries: list[Entry], new: Entry) -> None:
    """Drop the last lines, if the same agent has gone back to before them.

    A line with no bars follows its time's bar. Of those, only a restatement must not count twice.
    """

    def is_superseded(old: Entry) -> bool:
        if old["time"] != new["time"]:
            return old["time"] > new["time"]
        return "bars" in new or ("restated" in new and "restated" in old)

    while entries and entries[-1]["agent"] == new["agent"] and is_superseded(entries[-1]):
        entries.pop()


def _check_format(path: Path, first_line: bytes) -> None:
    try:
        newer = json.loads(first_line)[FIRST_KEY] > FORMAT
    except (ValueError, LookupError, TypeError):
        raise RunError(f"{path} is not a trader's journal. Name another file.") from None
    if newer:
        raise RunError(f"The journal in {path} was written by a newer btprep. Upgrade to use it.")


def _iso(time: pd.Timestamp) -> str:
    return (time if time.tz is None else time.tz_convert("UTC")).isoformat()


def _history(stepper: Stepper, frames: Frames) -> Iterator[tuple[pd.Timestamp, dict[str, dict[str, float]]]]:
    fields = stepper.layout.fields
    rows = {at: dict(zip(x.index, x.reindex(columns=fields).to_numpy(), strict=True)) for at, x in frames.items()}
    for time in all_times(frames.values()) if frames else ():
        yield time, _bars(stepper, {at: own[time] for at, own in rows.items() if time in own})


def _bars(stepper: Stepper, rows: Mapping[int, np.ndarray]) -> dict[str, dict[str, float]]:
    """Name some rows of a table, with their prices on the scale of the features, so that they make one series."""
    layout, bars = stepper.layout, {}
    for at, row in rows.items():
        bars[layout.symbols[at]] = bar = _known(layout.fields, row)
        if (factor := stepper.state.adjustments.factor[at].item()) != 1:
            bar.setdefault("raw_close", bar["close"])
            bar |= rescaled(bar, factor)
    return bars


def _known(names: Iterable[str], values: np.ndarray) -> dict[str, float]:
    """Name the values, and leave out the blanks, which JSON cannot hold."""
    return {name: x for name, x in zip(names, values.ravel().tolist(), strict=True) if not math.isnan(x)}
