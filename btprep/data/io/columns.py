"""Finds which column is which: from the user's options, then by name, then by content."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from btprep.data.io.options import NUMBER_ROLES, ROLES, ReadOptions, option
from btprep.data.io.table import Table, find_decimal, is_blank, is_number, to_numbers
from btprep.data.io.times import Times, is_clock, is_stamp, read_clock, read_times
from btprep.data.names import (
    PRICES,
    identifier,
    is_clock_name,
    is_index_name,
    is_time_name,
    names_another_time,
    names_prices,
    ranked_role,
)
from btprep.errors import DataError, listed, quoted, suggest

_EXAMPLE: dict[str, str | int] = {"open": 2, "high": 3, "low": 4, "close": 5}


@dataclass(frozen=True)
class Columns:
    """Where a table has its times, symbol and numbers, as positions from 0, and how they are written."""

    date: int
    clock: int | None
    symbol: int | None
    numbers: dict[str, int]
    """By their names in the bars."""
    decimal: str
    counted_dates: bool
    """Whether the dates are written as plain numbers."""
    by_position: bool
    """Whether the prices had no names, and were taken to be in the usual order."""

    @property
    def numeric(self) -> set[int]:
        """The positions of all the columns that are read as numbers."""
        return {*self.numbers.values(), *[self.date] * self.counted_dates}

    def times(self, cells: pd.DataFrame, table: Table, options: ReadOptions) -> Times:
        dates = pd.Series(to_numbers(cells[self.date], self.decimal)) if self.counted_dates else cells[self.date]
        return read_times(dates, cells.get(self.clock), table, options)


def find_columns(table: Table, positions: list[int], options: ReadOptions) -> Columns:
    """Work out the meaning of the table's columns at these positions."""
    return _ColumnFinder(table, positions, options).find()


class _ColumnFinder:
    """Gives each role a column, one role after another, judging by the table's sample of rows."""

    def __init__(self, table: Table, positions: list[int], options: ReadOptions) -> None:
        self.table, self.options, self.names = table, options, table.names
        self.cells = {at: [row[at] for row in table.sample.values() if not is_blank(row[at])] for at in positions}
        self.roles = {role: self._locate(role, column) for role, column in options.columns.items()}
        self.headerless = not any(self.names[at] for at in positions if self._mostly(is_number, at))

    def find(self) -> Columns:
        date, clock = self._take_times()
        self._take_symbol()
        numeric = [at for at in self.cells if at not in (date, clock, self.roles["symbol"]) and self._is_data(at)]
        decimal = self.options.decimal if self.options.decimal != "auto" else find_decimal(self.table, numeric)
        for role in (*PRICES, "adj_close"):
            self._take_by_name(role)
        by_position = self.headerless and self.roles["close"] is None
        if by_position:
            self._take_by_position([at for at in numeric if at > date] or numeric, decimal)
        self._take_volume(decimal)
        self._require_close(numeric)
        numbers = {role: at for role in NUMBER_ROLES if (at := self.roles[role]) is not None}
        numbers |= self._extras([at for at in numeric if not self._is_bookkeeping(at, date)])
        counted = self._mostly(is_number, date) and "%" not in self.options.date_format
        return Columns(date, clock, self.roles["symbol"], numbers, decimal, counted, by_position)

    def _locate(self, role: str, column: str | int) -> int | None:
        """The position of a column that the user named. An empty name says that there is none."""
        if column == "":
            return None
        for spelling in (str, identifier):
            for at in self.cells:
                if isinstance(column, str) and self.names[at] and spelling(self.names[at]) == spelling(column):
                    return at
        if str(column).isdecimal() and int(column) - 1 in self.cells:
            return int(column) - 1
        names = [name for name in self.names if name]
        hint = suggest(str(column), names) if names else f"Give a number from 1 to {len(self.names)}."
        raise DataError(f"{self.table.origin} has no column {column!r} to use as {role}. {hint}")

    def _free(self) -> list[int]:
        """The columns that have no role yet."""
        return [at for at in self.cells if at not in self.roles.values()]

    def _mostly(self, test: Callable[[str], object], at: int) -> bool:
        """Whether over half of some cells from the column pass the test."""
        cells = self.cells[at][:: len(self.cells[at]) // 30 + 1]
        return sum(bool(test(cell)) for cell in cells) > len(cells) / 2

    def _is_data(self, at: int) -> bool:
        """Whether the column holds numbers other than times. One that is blank so far may have some further on."""
        if at not in self.roles.values() and is_time_name(self.names[at]) and self._mostly(is_stamp, at):
            return False
        return self._mostly(is_number, at) if self.cells[at] else bool(self.names[at])

    def _values(self, at: int, decimal: str) -> np.ndarray:
        return to_numbers(pd.Series([row[at] for row in self.table.sample.values()], dtype="str"), decimal)

    def _take_times(self) -> tuple[int, int | None]:
        date, clock = self.roles.get("date"), self.roles.get("time")
        if date is None and clock is not None and self._holds_dates(clock):
            date, clock = clock, None
        elif date is None:
            date = self._best_date()
        if "time" not in self.roles:
            clock = self._clock_for(date)
        self.roles |= {"date": date, "time": clock}
        return date, clock

    def _holds_dates(self, at: int) -> bool:
        return self._mostly(lambda cell: is_stamp(cell, self.options.date_format), at)

    def _best_date(self) -> int:
        """Choose the column of dates: of several, the one that marks the bar's start and tells the most bars apart."""
        dated = [at for at in self._free() if self._holds_dates(at)]
        sure = [at for at in dated if is_time_name(self.names[at]) or not self._mostly(is_number, at)]
        sure = [at for at in sure if not self._is_clock_beside_date(at, dated)]
        candidates = sure or [at for at in dated if is_index_name(self.names[at])][:1]
        candidates = candidates or [at for at in self._free() if is_time_name(self.names[at]) and self.cells[at]]
        if not candidates:
            raise DataError(
                f"{self.table.origin} has no column of dates among {self._listing()}. "
                f"Name it, as with {option('columns', {'date': 1})}, and give date_format if it is unusual."
            )

        def merit(at: int) -> tuple[bool, int]:
            clock = self._clock_for(at)
            stamps = {(row[at], clock is not None and row[clock]) for row in self.table.sample.values()}
            return not names_another_time(self.names[at]), len(stamps)

        return max(candidates, key=merit)

    def _is_clock_beside_date(self, at: int, dated: list[int]) -> bool:
        """Whether the column is a time such as 013000, which could pass for a spreadsheet's day number."""
        short = [each for each in dated if self._mostly(_is_short_number, each)]
        return at in short and short != dated

    def _clock_for(self, date: int) -> int | None:
        """Find the column with the time of day, if the dates lack one."""
        if self._mostly(lambda cell: re.search(r"(?<!\d)(?!00:00)\d\d?:\d\d|\d{9}", cell[:16]), date):
            return None
        for at in sorted(self._free(), key=lambda at: abs(at - date - 0.5)):
            named = is_clock_name(self.names[at])
            if at != date and (named or abs(at - date) == 1 or not self.names[at]) and self._mostly(is_clock, at):
                return at
            if at != date and self._mostly(_is_short_number, at) and (named or self._spells_clock(at, date)):
                return at
        return None

    def _spells_clock(self, at: int, date: int) -> bool:
        """Whether an unnamed column holds times such as 093000. Only its place and shape tell those from prices."""
        cells, after = self.cells[at], self.cells.get(at + 1, [])
        if self.names[at] or at != date + 1 or not after or not all(cell.isdecimal() for cell in cells):
            return False
        padded = any(cell.startswith("0") for cell in cells)
        days_repeat = len(set(self.cells[date])) < len(cells) / 2
        return (padded or days_repeat) and all(read_clock(cell.zfill(6)) for cell in cells)

    def _named(self, role: str) -> list[tuple[int, int]]:
        """(rank, position) of the free columns whose names suggest the role, best first."""
        found = ((ranked_role(self.names[at]), at) for at in self._free())
        return sorted((ranked[1], at) for ranked, at in found if ranked and ranked[0] == role)

    def _take_symbol(self) -> None:
        candidates = [at for _, at in self._named("symbol") if self.cells[at]]
        if not candidates:  # by content: capitals, in a column that has no name or is called "Name"
            unnamed = [at for at in self._free() if identifier(self.names[at]) in ("", "name")]
            candidates = [at for at in unnamed if self._mostly(re.compile(r"\^?[A-Z][\w./=:-]*$").match, at)]
        self.roles.setdefault("symbol", next(iter(candidates), None))

    def _take_by_name(self, role: str) -> None:
        named = self._named(role)
        if role not in self.roles and len(named) > 1 and named[0][0] == named[1][0]:
            rivals = [at for rank, at in named if rank == named[0][0]]
            raise DataError(
                f"{self.table.origin}: the {role} could be any of {listed([self.names[at] for at in rivals])}. "
                f"Choose by name or number, as with {option('columns', {role: rivals[0] + 1})}."
            )
        self.roles.setdefault(role, named[0][1] if named else None)

    def _take_by_position(self, numeric: list[int], decimal: str) -> None:
        free = [at for at in numeric if at in self._free()]
        if len(free) < 4 or any(self.roles[role] is not None for role in PRICES):
            return
        self.roles |= dict(zip(PRICES, free, strict=False))
        rest = free[4:]
        if len(rest) > 1 and _tracks_close(self._values(rest[0], decimal), self._values(free[3], decimal)):
            rest = rest[1:]  # an adjusted close or an average price comes before the volume
        self.roles.setdefault("volume", next(iter(rest), None))

    def _take_volume(self, decimal: str) -> None:
        """Choose the best-named volume that is not all zero, as MetaTrader's real volume is for currencies."""
        named = [at for _, at in self._named("volume")]
        traded = [at for at in named if (self._values(at, decimal) > 0).any()]
        self.roles.setdefault("volume", next(iter(traded + named), None))

    def _require_close(self, numeric: list[int]) -> None:
        if len(numeric) > 2 and not (self.headerless or self.options.columns or names_prices(self.names)):
            self.roles["close"] = None
        if self.roles["close"] is not None:
            return
        free = [at for at in numeric if at in self._free() and self.cells[at] and not self._counts_rows(at)]
        if self.roles["adj_close"] is not None:
            self.roles["close"] = self.roles["adj_close"]
        elif len(free) == 1 and all(self.roles[role] is None for role in PRICES):
            self.roles["close"] = free[0]
        else:
            example = _EXAMPLE if len(free) > 3 else {"close": free[0] + 1 if free else 2}
            raise DataError(
                f"{self.table.origin}: none of {self._listing()} is clearly the close. "
                f"Say which column is which, by name or number, as with {option('columns', example)}. "
                f"If each holds one symbol's closes, set symbol (--symbol) or {option('all_symbols')}."
            )

    def _counts_rows(self, at: int) -> bool:
        return at == 0 and is_index_name(self.names[at])

    def _is_bookkeeping(self, at: int, date: int) -> bool:
        """Whether the column is a saved row number, or an unnamed epoch for the bar's end."""
        row = next(iter(self.table.sample.values()))
        ends = len(row[at]) == len(row[date]) >= 10 and row[at][:3] == row[date][:3] and row[at].isdecimal()
        return is_index_name(self.names[at]) and (at < date or ends)

    def _extras(self, numeric: list[int]) -> dict[str, int]:
        """Name the columns of numbers that have no role."""
        extras: dict[str, int] = {}
        for at in numeric:
            name = identifier(self.names[at]) or f"column_{at + 1}"
            if at in self._free() and name not in ROLES and not (name.startswith("unnamed_") and not self.cells[at]):
                extras[f"{name}_{at + 1}" if name in extras else name] = at
        return extras

    def _listing(self) -> str:
        if any(self.names):
            return f"the columns {listed([self.table.label(at) for at in self.cells])}"
        line, row = next(iter(self.table.sample.items()))
        return f"the unnamed columns (line {line} is {quoted(', '.join(row))})"


def _is_short_number(cell: str) -> bool:
    return bool(re.fullmatch(r"\d{1,6}(?:\.0)?", cell))


def _tracks_close(values: np.ndarray, close: np.ndarray) -> bool:
    """Whether the values are prices too: a steady share of the close."""
    with np.errstate(all="ignore"):
        share = values / close
        steady = np.abs(share[1:] / share[:-1] - 1) < 0.03
    return bool(len(steady) and steady.mean() > 0.8 and np.ptp(values) > 0 and 0.001 < share[0] < 1.1)
