"""Whether rows make sense as bars. A faulty row is refused or, if the user chose so, dropped and reported."""

import datetime as dt
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api.internals import create_dataframe_from_blocks

from btprep.data import bar_rules
from btprep.data.bar_rules import COLUMNS, Judgement
from btprep.data.io.options import ReadOptions, ReadReport, find_zone, option
from btprep.data.io.parse import Rows
from btprep.data.io.table import is_number
from btprep.data.io.times import read_zone, to_utc
from btprep.data.names import BOOKKEEPING, EVENTS, PRICES, bookkeeping_role
from btprep.errors import DataError, counted, listed

_RELABEL = f"The columns may be mislabelled: say which is which, as with {option('columns', {'high': 3, 'low': 4})}."
_AT_ONCE = 2**15


@dataclass
class Part:
    """Sound bars of one instrument, with the table and the line that each came from."""

    times: np.ndarray
    """In UTC if there is a `zone`, which is the one that they were written in."""
    values: dict[str, np.ndarray]
    tables: np.ndarray
    lines: np.ndarray
    zone: dt.tzinfo | None
    given: list[str]
    """The columns that the table itself had."""
    name: str

    def __getitem__(self, rows: np.ndarray | slice) -> "Part":
        values = {name: column[rows] for name, column in self.values.items()}
        return Part(self.times[rows], values, self.tables[rows], self.lines[rows], self.zone, self.given, self.name)

    @property
    def origin(self) -> str:
        return self.tables[0].origin

    @property
    def index(self) -> pd.DatetimeIndex:
        dtype = "datetime64[us, UTC]" if self.zone else "datetime64[us]"
        return pd.DatetimeIndex(self.times.view(np.int64), dtype=dtype, name="time", copy=False)

    def frame(self) -> pd.DataFrame:
        """Return the bars as a DataFrame, with no copy, and several times faster than its constructor would."""
        blocks = [(np.require(x, None, ["C", "W"])[None], np.array([at])) for at, x in enumerate(self.values.values())]
        return create_dataframe_from_blocks(blocks, self.index, pd.Index(list(self.values), dtype="str"))

    def where(self, row: int) -> str:
        return self.tables[row].at(self.lines[row])


def validate(rows: Rows, options: ReadOptions, report: ReadReport, daily: bool, early: bool = False) -> Part:
    """Return the sound rows as bars, in the table's order.

    `daily` bars keep their local times, and others with a zone are put in UTC. With `early`, a time that comes twice
    as the clocks go back is taken for the first of the two.
    """
    checks = _Checks(rows, options, report)
    checks.check_times()
    checks.drop_unpriced()
    given = list(rows.values)
    checks.fill_in()
    if not _are_plainly_sound(rows.values):
        checks.check_names()
        checks.check_values()
    checks.check_open_and_close()
    zone = None if daily else checks.move_to_utc(early)
    if daily:
        _keep_local_days(rows, options)
    values = {name: rows.values[name] for name in (*COLUMNS, *rows.values)}
    tables = np.broadcast_to(np.array(rows.table), len(rows.lines))
    return Part(rows.times.wall, values, tables, rows.lines, zone, given, rows.name)


def _are_plainly_sound(values: dict[str, np.ndarray]) -> bool:
    """Return whether no row needs a closer look. They are judged some at a time, which keeps the work in the cache."""
    for start in range(0, len(values["close"]), _AT_ONCE):
        some = {name: column[start : start + _AT_ONCE] for name, column in values.items()}
        within = all(((some[name] >= some["low"]) & (some[name] <= some["high"])).all() for name in ("open", "close"))
        if not within or not all(each.sound.all() for each in bar_rules.judge(some)):
            return False
    return True


class _Checks:
    """The checks of one symbol's rows. Each may refuse the table, or drop or mend some of the rows."""

    def __init__(self, rows: Rows, options: ReadOptions, report: ReadReport) -> None:
        self.rows, self.options, self.report, self.table = rows, options, report, rows.table
        self.whose = f" for {rows.symbol!r}" if rows.symbol else ""
        self.ranged = [name for name in ("open", "close") if {name, "high", "low"} <= rows.values.keys()]

    def check_times(self) -> None:
        fault = (
            "is not a date or time that btprep can read. Mend it, "
            f"or say how times are written, as with {option('date_format', '%d/%m/%Y %H:%M')}."
        )
        unread = np.isnat(self.rows.times.wall)
        self._reject(unread, "with an unreadable time", lambda row: f"{self.rows.stamp(row)} {fault}")

    def drop_unpriced(self) -> None:
        """Drop the rows and the columns that have no prices. The close of quotes is the middle of bid and ask."""
        values, times = self.rows.values, self.rows.times.wall
        if self.options.resample and self.rows.columns.numbers.keys() == {"close", "ask"}:
            step = -1 if times[0] > times[-1] else 1  # a side that is blank has not changed
            bid, ask = (pd.Series(values.pop(x)[::step]).ffill().to_numpy()[::step] for x in ("close", "ask"))
            middle = np.where(np.minimum(bid, ask) <= 0, 0, (bid + ask) / 2)
            values |= {"close": middle, "spread": np.maximum(ask - bid, 0), "ask": ask}
        blanks = {name: np.isnan(values[name]) for name in (*PRICES, "raw_close") if name in values}
        for name in [name for name, blank in blanks.items() if blank.all() and name != "close"]:
            del values[name]
        self._drop(np.logical_and.reduce(list(blanks.values())), "with no prices")

    def fill_in(self) -> None:
        """Fill in what is missing from the same bar, never from a later one."""
        values = self.rows.values
        if absent := [name for name in COLUMNS if name not in values and self.options.columns.get(name) != ""]:
            self._warn_of_stand_ins(absent)
        prices = [values[name] for name in PRICES if name in values]
        if "open" not in values:
            values["open"] = values["close"].copy()
        if "high" not in values:
            values["high"] = np.max(prices, axis=0)
        if "low" not in values:
            values["low"] = np.min(prices, axis=0)
        values.setdefault("volume", np.zeros(len(values["close"])))

    def check_names(self) -> None:
        """Refuse prices that mostly contradict their names."""
        high, low = self.rows.values["high"], self.rows.values["low"]
        if (below := high < low).sum() > max(1, len(below) / 3):
            raise DataError(f"{self._at(below)}: {self._inverted(int(below.argmax()))}")
        for name in () if {"high", "low"} <= self.options.columns.keys() else self.ranged:
            outside = bar_rules.is_outside(self.rows.values[name], low, high) & ~below
            if bar_rules.look_mislabelled(outside, low, high):
                share = f"as in {outside.sum():,} of {len(outside):,} bars"
                raise DataError(f"{self._outside(name, outside)}, {share}. {_RELABEL}")

    def check_open_and_close(self) -> None:
        """Refuse an open and a close that look swapped, which would pass every other check and show the future."""
        opens, close = self.rows.values["open"], self.rows.values["close"]
        order, at = np.argsort(self.rows.times.wall[: bar_rules.SAMPLE]), self.rows.columns.numbers
        confirmed = {"open", "close"} <= self.options.columns.keys()
        fewest = 4 if self.rows.columns.by_position else bar_rules.FEWEST_TO_SWAP
        if not confirmed and len(order) >= fewest and bar_rules.look_swapped(opens[order], close[order]):
            swapped, kept = ({"open": at[x] + 1, "close": at[y] + 1} for x, y in [("close", "open"), ("open", "close")])
            raise DataError(
                f"{self.table.origin}: open and close look swapped{self.whose}, as each close is near the open before "
                f"it. If so, set {option('columns', swapped)}. If not, set {option('columns', kept)}."
            )

    def check_values(self) -> None:
        """Apply the rules of a bar. An open or a close may lie just outside its range, as a settlement price can."""
        values, unjudged = self.rows.values, () if self.options.adjusted else set(BOOKKEEPING) - {"raw_close"}
        judged = [name for name in values if bookkeeping_role(name) not in unjudged]
        while fault := next((x for x in bar_rules.judge({x: values[x] for x in judged}) if not x.sound.all()), None):
            self._reject(~fault.sound, f"with an unusable {fault.column}", lambda row: self._explain(row, fault))
        for name in self.ranged:
            outside = bar_rules.is_outside(values[name], values["low"], values["high"])
            if self.options.bad_bars == "drop":
                self._drop(outside, f"whose {name} is outside its range")
            elif outside.any():
                self.report.warnings.append(
                    f"{self._outside(name, outside)}. Kept {counted(outside.sum(), 'such bar')} as written; "
                    f"to drop, set {option('bad_bars', 'drop')}."
                )

    def move_to_utc(self, early: bool) -> dt.tzinfo | None:
        """Move times that have a zone to UTC, and return the zone that they were written in."""
        times, given = self.rows.times, find_zone(self.options.timezone)
        headed = read_zone(self.rows.columns.zone)  # "EST" there may well mean New York, so the option comes first
        default = headed if headed is dt.UTC else given or headed
        masks = {name: mask for code, name in enumerate(times.names) if (mask := times.zones == code).any()}
        if list(masks) == [""] and default is None:
            return None
        if list(masks) == ["UTC"]:
            return dt.UTC
        utc, zone = np.empty_like(times.wall), None
        for name, mask in masks.items():
            if (zone := read_zone(name, given) or default) is None:
                problem = "a zone that is unknown or has several meanings" if name else "no zone, while other times do"
                raise DataError(
                    f"{self._at(mask)}: {self.rows.stamp(mask.argmax())} names {problem}. "
                    f"Give it, as with {option('timezone', 'America/Chicago')}."
                )
            utc[mask] = to_utc(times.wall[mask], zone, name, early)
        times.wall = utc
        fault = (
            "is skipped or repeated by a change of the clocks. If the file's "
            f"clock never changes, give its offset, as with {option('timezone', 'UTC-05:00')}."
        )
        reason = "at a time that a change of the clocks skips or repeats"
        self._reject(np.isnat(utc), reason, lambda row: f"{self.rows.stamp(row)} {fault}")
        return zone

    def _at(self, mask: np.ndarray) -> str:
        return self.table.at(self.rows.lines[mask.argmax()])

    def _reject(self, mask: np.ndarray, reason: str, explain: Callable[[int], str]) -> None:
        """Refuse or drop the rows in `mask`, as the option bad_bars says. `explain` says what is wrong with a row."""
        if mask.any() and (self.options.bad_bars == "refuse" or mask.all()):
            like = f" and {mask.sum() - 1:,} more like it" if mask.sum() > 1 else ""
            way_out = "" if mask.all() else f" To drop this row{like}, set {option('bad_bars', 'drop')}."
            raise DataError(f"{self._at(mask)}: {explain(int(mask.argmax()))}{way_out}")
        self._drop(mask, reason)

    def _drop(self, mask: np.ndarray, reason: str) -> None:
        if mask.all():
            raise DataError(f"{self.table.origin} has only rows {reason}{self.whose}.")
        if mask.any():
            self.report.drop(int(mask.sum()), reason, self._at(mask))
            _move_events(self.rows, mask)
            self.rows.keep(~mask)

    def _explain(self, row: int, fault: Judgement) -> str:
        name, decimal = fault.column, self.rows.decimal
        if fault.rule == bar_rules.RANGE_RULE:
            return self._inverted(row)
        cell = self.rows.cell(row, name)
        text = f"{name} is {cell} at {self.rows.stamp(row)}{self.whose}, but {fault.rule}."
        if np.isinf(self.rows.values[name][row]) and is_number(cell[1:-1]):
            other = option("decimal", "," if decimal == "." else ".")
            return f"{text} The decimal mark was read as {decimal!r}; the other is {other}."
        if not text.isascii():
            return f"{text} If the file is in another encoding, name it, as with {option('encoding', 'utf-8')}."
        if bookkeeping_role(name) in ("adj_close", *EVENTS):
            return f"{text} To leave the prices as they are, set {option('adjusted', False)}."
        return text

    def _inverted(self, row: int) -> str:
        return f"high {self.rows.cell(row, 'high')} is below low {self.rows.cell(row, 'low')}. {_RELABEL}"

    def _outside(self, name: str, mask: np.ndarray) -> str:
        price, low, high = (f"'{self.rows.values[each][mask.argmax()]:.12g}'" for each in (name, "low", "high"))
        return f"{self._at(mask)}: {name} {price} is not between low {low} and high {high}"

    def _warn_of_stand_ins(self, absent: list[str]) -> None:
        """Warn of a missing column if the table has other prices than the close, or an unused one that could be it."""
        values, at = self.rows.values, self.rows.columns.numbers
        spare = [x for x in at if x not in (*COLUMNS, "fx", "ask") and not bookkeeping_role(x)]
        known = {name: np.isfinite(values[name]) for name in spare}
        spare = [name for name in spare if known[name].any() and values[name][known[name]].min() >= 0]
        moving = [name for name in spare if known[name].sum() == 1 or np.ptp(values[name][known[name]])]
        ratios = {name: values["close"][known[name]] / values[name][known[name]].clip(1e-100) for name in moving}
        near = [name for name in moving if 0.5 < np.median(ratios[name]) < 2]
        prices_matter = len(at.keys() & PRICES) > 1 or (near and not self.options.resample)
        if missing := [name for name in absent if (spare if name == "volume" else prices_matter)]:
            spare = spare if "volume" in missing else near
            results = {"volume": "every volume is 0"} | dict.fromkeys(PRICES, "each bar's other prices stand in")
            self.report.warnings.append(
                f"{self.table.origin} has no {' or '.join(missing)}, so "
                f"{' and '.join(dict.fromkeys(map(results.__getitem__, missing)))}. "
                + (f"It has {listed([self.table.label(at[name]) for name in spare])} left over. " if spare else "")
                + f"Name the column, as with {option('columns', {missing[-1]: at[spare[0]] + 1 if spare else 2})}, "
                "or give an empty name if there is none."
            )


def _move_events(rows: Rows, dropped: np.ndarray) -> None:
    """Move a dividend or a split from a row that is dropped to the next bar, and a delisting to the bar before."""
    times = rows.times.wall
    for name in [name for name in rows.values if bookkeeping_role(name) in (*EVENTS, "delisting_return")]:
        role, values = bookkeeping_role(name) or "", rows.values[name].copy()
        happened = {"dividend": values > 0, "split": (values > 0) & (values != 1)}.get(role, values >= -1)
        for row in np.flatnonzero(dropped & happened & np.isfinite(values)):
            side = times >= times[row] if role in EVENTS else times <= times[row]
            if len(bars := np.flatnonzero(side & ~dropped)):
                bar = bars[abs(times[bars] - times[row]).argmin()]
                values[bar] = values[row] + (np.nan_to_num(values[bar]) if role == "dividend" else 0)
        rows.values[name] = values


def _keep_local_days(rows: Rows, options: ReadOptions) -> None:
    """Leave the times as they were written. Those in UTC move to their own zone, unless they are midnights."""
    times = rows.times
    in_utc = read_zone(times.names[times.zones[0]] or rows.columns.zone) is dt.UTC
    if zone := times.home or (in_utc and options.timezone and find_zone(options.timezone)):
        index = pd.DatetimeIndex(times.wall)
        if times.home or not index.is_normalized:
            times.wall = index.tz_localize("UTC").tz_convert(zone).tz_localize(None).to_numpy()
