"""Whether rows make sense as bars. A faulty row is refused or, if the user chose so, dropped and reported."""

import datetime as dt
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from btprep.data import bar_rules
from btprep.data.bar_rules import COLUMNS
from btprep.data.io.options import ReadOptions, ReadReport, find_zone, option
from btprep.data.io.rows import Rows
from btprep.data.io.table import is_number
from btprep.data.io.times import read_zone, zone_in_name
from btprep.data.names import EVENTS, PRICES, bookkeeping_role, names_an_end
from btprep.errors import DataError, counted, listed

_RELABEL = f"The columns may be mislabelled: say which is which, as with {option('columns', {'high': 3, 'low': 4})}."


class CheckedBars:
    """One symbol's sound `bars` from one table, still in the table's order.

    Making it runs the checks in turn. Each may refuse the table, or drop or mend some of the rows. With `early`, a
    time that comes twice as the clocks go back is taken for the first of the two.
    """

    def __init__(self, rows: Rows, options: ReadOptions, report: ReadReport, *, early: bool = False) -> None:
        self.rows, self.options, self.report, self.table = rows, options, report, rows.table
        self.zone: dt.tzinfo | None = None  # that the times were written in
        self._check_times()
        if rows.columns.ask is not None:
            self._take_middle()
        self._drop_unpriced()
        for name in rows.values.columns.intersection(PRICES):
            self._check_price(name)
        self._check_range()
        self._check_volume()
        self._check_bookkeeping()
        self._blank_unreadable_extras()
        self._warn_of_stand_ins()
        index = self._settle_zones(early)
        self.bars, self.lines = _complete(rows.values).set_axis(index), rows.values.index
        self.given = list(rows.values)  # the columns that the table itself had
        self.has_one_price = len(set(self.given) & set(PRICES)) == 1
        self._check_open_and_close()

    def _drop(self, mask: np.ndarray, reason: str) -> None:
        if mask.all():
            whose = f" for {self.rows.symbol!r}" if self.rows.symbol else ""
            raise DataError(f"{self.table.origin} has only rows {reason}{whose}.")
        if mask.any():
            self.report.drop(int(mask.sum()), reason, self.table.at(self.rows.line(mask)))
            self._move_events(mask)
            self.rows.drop(mask)

    def _reject(self, mask: np.ndarray, reason: str, explain: Callable[[int], str]) -> None:
        """Refuse or drop the rows in `mask`, as the option bad_bars says. `explain` says what is wrong with a line."""
        if mask.any() and (self.options.bad_bars == "refuse" or mask.all()):
            line, others = self.rows.line(mask), int(mask.sum()) - 1
            like = f" and {others:,} more like it" if others else ""
            way_out = "" if mask.all() else f" To drop this row{like}, set {option('bad_bars', 'drop')}."
            raise DataError(f"{self.table.at(line)}: {explain(line)}{way_out}")
        self._drop(mask, reason)

    def _check_times(self) -> None:
        self._reject(
            np.isnat(self.rows.times.wall),
            "with an unreadable time",
            lambda line: (
                f"{self.rows.stamp(line)} is not a date or time that btprep can read. Mend it, "
                f"or say how times are written, as with {option('date_format', '%d/%m/%Y %H:%M')}."
            ),
        )
        name = self.table.names[self.rows.columns.date]
        if names_an_end(name) and not self.options.times_at_end:
            self.report.warnings.append(
                f"{self.table.origin}: {name!r} was read as each bar's start. If it is the end, "
                f"set {option('times_at_end')}."
            )

    def _take_middle(self) -> None:
        """Make the close the middle of the bid and the ask. A side that is blank has not changed."""
        step = -1 if self.rows.times.wall[0] > self.rows.times.wall[-1] else 1
        sides = self.rows.values[["close", "ask"]].iloc[::step].ffill().iloc[::step]
        middle = sides.mean(axis=1, skipna=False).mask((sides <= 0).any(axis=1), 0)
        spread = (sides["ask"] - sides["close"]).clip(lower=0)
        self.rows.values = self.rows.values.drop(columns="ask").assign(close=middle, spread=spread, ask=sides["ask"])

    def _drop_unpriced(self) -> None:
        blanks = {name: np.isnan(self.rows[name]) for name in self.rows.values.columns.intersection(PRICES)}
        self._drop(np.logical_and.reduce(list(blanks.values())), "with no prices")
        empty = [name for name, blank in blanks.items() if blank.all() and name != "close"]
        self.rows.values = self.rows.values.drop(columns=empty)

    def _move_events(self, dropped: np.ndarray) -> None:
        """Move a dividend or a split from a row that is dropped to the next bar, and a delisting to the bar before."""
        times = self.rows.times.wall
        for name in [name for name in self.rows.values if bookkeeping_role(name) in (*EVENTS, "delisting_return")]:
            role, values = bookkeeping_role(name), self.rows[name].copy()
            happened = {"dividend": values > 0, "split": (values > 0) & (values != 1)}.get(role or "", values >= -1)
            for row in np.flatnonzero(dropped & happened & np.isfinite(values)):
                side = times >= times[row] if role in EVENTS else times <= times[row]
                if len(bars := np.flatnonzero(side & ~dropped)):
                    bar = bars[abs(times[bars] - times[row]).argmin()]
                    values[bar] = values[row] + (np.nan_to_num(values[bar]) if role == "dividend" else 0)
            self.rows.values[name] = values

    def _warn_of_stand_ins(self) -> None:
        """Warn of a missing column if the table has other prices than the close, or an unused one that could be it."""
        values, at = self.rows.values, self.rows.columns.numbers
        absent = [name for name in COLUMNS if name not in values and self.options.columns.get(name) != ""]
        spare = [
            name
            for name in values
            if absent and name not in (*COLUMNS, "fx") and not bookkeeping_role(name) and values[name].min() >= 0
        ]
        spare = [name for name in spare if self.rows.columns.ask is None]
        near = [name for name in spare if 0.5 < (values[name] / values["close"]).median() < 2]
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

    def _check_price(self, name: str) -> None:
        self._reject(
            ~bar_rules.is_price(self.rows[name]),
            f"whose {name} is not a positive number",
            lambda line: self._explain_value(
                line, name, bar_rules.NEGATIVE_RULE if self.rows.values[name][line] < 0 else bar_rules.PRICE_RULE
            ),
        )

    def _explain_value(self, line: int, name: str, rule: str) -> str:
        whose = f" for {self.rows.symbol!r}" if self.rows.symbol else ""
        fault = f"{name} is {self.rows.cell(line, name)} at {self.rows.stamp(line)}{whose}, but {rule}."
        columns = self.rows.columns
        if np.isinf(self.rows.values[name][line]) and is_number(self.table.cell(line, columns.numbers[name])):
            other = "," if columns.decimal == "." else "."
            return f"{fault} The decimal mark was read as {columns.decimal!r}; the other is {option('decimal', other)}."
        if not fault.isascii():
            return f"{fault} If the file is in another encoding, name it, as with {option('encoding', 'utf-8')}."
        return fault

    def _check_range(self) -> None:
        if not {"high", "low"} <= set(self.rows.values):
            return

        def inverted(line: int) -> str:
            return f"high {self.rows.cell(line, 'high')} is below low {self.rows.cell(line, 'low')}. {_RELABEL}"

        below = self.rows["high"] < self.rows["low"]
        if below.sum() > max(1, len(below) / 3):
            raise DataError(f"{self.table.at(self.rows.line(below))}: {inverted(self.rows.line(below))}")
        self._reject(below, "whose high is below its low", inverted)
        for name in self.rows.values.columns.intersection(["open", "close"]):
            self._check_within_range(name)

    def _check_within_range(self, name: str) -> None:
        """Check that a price lies between the low and the high.

        Real data has a few bars where it does not, as when the close is a settlement price. Many mean wrong names.
        """
        price, high, low = self.rows[name], self.rows["high"], self.rows["low"]
        outside = (price > high) | (price < low)
        if outside.any():
            outside = bar_rules.is_outside(price, low, high)
        if not (count := int(outside.sum())):
            return
        line = self.rows.line(outside)
        cells = {each: self.rows.cell(line, each) for each in (name, "low", "high")}
        fault = (
            f"{self.table.at(line)}: {name} {cells[name]} is not between low {cells['low']} and high {cells['high']}"
        )
        confirmed = {"high", "low"} <= self.options.columns.keys()
        if not confirmed and bar_rules.look_mislabelled(outside, low, high):
            raise DataError(f"{fault}, as in {count:,} of {len(price):,} bars. {_RELABEL}")
        wild = bar_rules.is_wild(price, low, high)
        if self.options.bad_bars == "drop" or wild.any():
            self._reject(
                outside if self.options.bad_bars == "drop" else wild,
                f"whose {name} is outside its range",
                lambda line: self._explain_value(line, name, bar_rules.WILD_RULE),
            )
        else:
            self.report.warnings.append(
                f"{fault}. Kept {counted(count, 'such bar')} as written; to drop, set {option('bad_bars', 'drop')}."
            )

    def _check_volume(self) -> None:
        if "volume" not in self.rows.values:
            return
        blank = np.isnan(self.rows["volume"]) | (self.rows["volume"] == -1)  # Interactive Brokers' blank
        if blank.any():
            self.rows.values["volume"] = np.where(blank, 0.0, self.rows["volume"])
            where = self.table.at(self.rows.line(blank))
            self.report.warnings.append(f"Read {counted(int(blank.sum()), 'blank volume')} as 0, from {where}.")
        self._reject(
            ~bar_rules.is_volume(self.rows["volume"]),
            "with an unusable volume",
            lambda line: self._explain_value(line, "volume", bar_rules.VOLUME_RULE),
        )

    def _blank_unreadable_extras(self) -> None:
        for name in self.rows.values.columns.difference(COLUMNS):
            if (unreadable := np.isinf(self.rows[name])).any():
                line = self.rows.line(unreadable)
                self.rows.values[name] = np.where(unreadable, np.nan, self.rows[name])
                self.report.warnings.append(
                    f"{self.table.at(line)}: {name} is {self.rows.cell(line, name)}, which is not a number. "
                    f"Left {counted(int(unreadable.sum()), 'such cell')} blank."
                )

    def _check_bookkeeping(self) -> None:
        if "raw_close" in self.rows.values:
            self._check_price("raw_close")
        for name in self.rows.values if self.options.adjusted else ():
            role = bookkeeping_role(name)
            if role in bar_rules.BOOKKEEPING_RULES:
                least, rule = bar_rules.BOOKKEEPING_RULES[role]
                faulty = (self.rows[name] < least) | (np.isinf(self.rows[name]) & (role in EVENTS))
                rule += f". To leave the prices as they are, set {option('adjusted', False)}"
                self._reject(faulty, f"with an unusable {role}", partial(self._explain_value, name=name, rule=rule))

    def _settle_zones(self, early: bool) -> pd.DatetimeIndex:
        """Return the times as an index, converted to UTC if they have a zone."""
        times, columns = self.rows.times, self.rows.columns
        heading = " ".join(self.table.names[at] for at in (columns.date, columns.clock) if at is not None)
        headed = read_zone(zone_in_name(heading))  # "EST" there may well mean New York, so the option comes first
        default = headed if headed is dt.UTC else find_zone(self.options.timezone) or headed
        masks = {name: mask for name in times.zones.categories if (mask := times.zones == name).any()}
        if list(masks) == [""] and default is None:
            return pd.DatetimeIndex(times.wall, name="time", copy=False)
        if list(masks) == ["UTC"]:
            return pd.DatetimeIndex(times.wall.view(np.int64), dtype="datetime64[us, UTC]", name="time", copy=False)
        utc = np.empty_like(times.wall)
        for name, mask in masks.items():
            if (zone := read_zone(name) or default) is None:
                line = self.rows.line(mask)
                problem = "a zone that is unknown or has several meanings" if name else "no zone, while other times do"
                raise DataError(
                    f"{self.table.at(line)}: {self.rows.stamp(line)} names {problem}. "
                    f"Give it, as with {option('timezone', 'America/Chicago')}."
                )
            utc[mask], self.zone = _to_utc(times.wall[mask], zone, early), zone
        times.wall = utc
        self._reject(
            np.isnat(utc),
            "at a time that a change of the clocks skips or repeats",
            lambda line: (
                f"{self.rows.stamp(line)} is skipped or repeated by a change of the clocks. If the file's "
                f"clock never changes, give its offset, as with {option('timezone', 'UTC-05:00')}."
            ),
        )
        return pd.DatetimeIndex(self.rows.times.wall, name="time").tz_localize("UTC")

    def _check_open_and_close(self) -> None:
        """Detect a swapped open and close, which would pass every other check and show the future.

        A bar should open near the last close.
        """
        some = self.bars.iloc[:1000].sort_index()
        if len(some) < (4 if self.rows.columns.by_position else 20):
            return
        if not bar_rules.look_swapped(some["open"].to_numpy(), some["close"].to_numpy()):
            return
        at = self.rows.columns.numbers
        fault = (
            f"{self.table.origin}: open and close look swapped, as each close is near the open before it. "
            f"If so, set {option('columns', {'open': at['close'] + 1, 'close': at['open'] + 1})}."
        )
        if self.rows.columns.by_position:
            raise DataError(f"{fault} If not, name the four prices with that option.")
        self.report.warnings.append(fault)


def _to_utc(wall: np.ndarray, zone: dt.tzinfo, early: bool) -> np.ndarray:
    """Convert local times to UTC.

    Where the clocks change they are NaT, unless the order of the rows shows which of two equal times is the earlier.
    """
    step = -1 if wall[0] > wall[-1] else 1
    index = pd.DatetimeIndex(wall[::step])
    try:
        local = index.tz_localize(zone, ambiguous=early or "infer", nonexistent="NaT")
    except ValueError:
        local = index.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    return local.tz_convert(None).to_numpy()[::step]


def _complete(values: pd.DataFrame) -> pd.DataFrame:
    """Return all five columns, in order. What is missing comes from the same bar, never from a later one."""
    if "open" not in values:
        values = values.assign(open=values["close"])
    if "high" not in values:
        values = values.assign(high=values.filter(PRICES).max(axis=1))
    if "low" not in values:
        values = values.assign(low=values.filter(PRICES).min(axis=1))
    if "volume" not in values:
        values = values.assign(volume=0.0)
    return values[[*COLUMNS, *values.columns.difference(COLUMNS, sort=False)]]
