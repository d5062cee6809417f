"""Finds which column is which: from the user's options, then by name, then by place and by values."""

import itertools
import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from btprep.data.io.format import Columns, Format
from btprep.data.io.inference import MAX_CANDIDATES, fit_prices, fit_volume, tracks
from btprep.data.io.keys import find_key
from btprep.data.io.options import NUMBER_ROLES, ReadOptions, option
from btprep.data.io.table import WORDED, Table, encoding_hint, is_blank, is_number, to_numbers
from btprep.data.io.times import (
    is_clock,
    is_date_apart,
    is_stamp,
    is_written_date,
    read_clock,
    read_times,
    zone_in_name,
)
from btprep.data.names import (
    PRICES,
    bookkeeping_role,
    date_part,
    identifier,
    is_clock_name,
    is_index_name,
    is_time_name,
    names_a_size,
    names_an_end,
    names_another_thing,
    names_another_time,
    names_no_price,
    names_prices,
    quote_side,
    ranked_role,
)
from btprep.errors import DataError, listed, quoted, suggest

_TICKER = re.compile(r"[A-Z\d^][A-Z\d./=:_-]*")
_FRACTION = re.compile(r"\d+\.\d*[1-9]\d*")
_SHORT_NUMBER = re.compile(r"\d{1,6}(?:\.0)?")  # such as 013000: a time of day, or a spreadsheet's day number
_EXAMPLE: dict[str, str | int] = {"open": 2, "high": 3, "low": 4, "close": 5}


class UnclearColumns(DataError):
    """Raised when neither names nor values show which column is which. Each may be one symbol's closes."""


class ColumnFinder:
    """Gives roles to the columns with these `names`, one role after another, judging by the table's sample of rows.

    Making one finds the `columns` of the times. `with_key` and `with_numbers` add the rest. They may need the whole
    table, so they are told the `spelling` of its numbers and dates.
    """

    def __init__(self, table: Table, names: dict[int, str], options: ReadOptions) -> None:
        self.table, self.options, self.names = table, options, names
        self.cells = {at: [row[at] for row in table.sample.values() if not is_blank(row[at])] for at in names}
        self.roles = {role: self._locate(role, column) for role, column in options.columns.items()}
        self.headerless = not any(names[at] for at in names if self._mostly(is_number, at))
        self.garbled = encoding_hint("".join(names.values()), table.layout.encoding)  # for messages, or empty
        self.notes: list[str] = []  # what the user should be told of the choices
        self.date_parts: list[int] = []  # the year, month, day and so on, if each has a column
        self.columns, self.spelling = self._take_times(), Format()
        taken = (*self.columns.times, self._take_symbol())
        self.data = [at for at in names if at not in taken and self._is_data(at)]
        worded = [at for at in self.data if bookkeeping_role(names[at]) in WORDED] + [self.roles.get(x) for x in WORDED]
        self.numeric = [at for at in self.data if at not in worded] + [*self.columns.date] * self.columns.counted

    def with_key(self, spelling: Format) -> Columns:
        """Return the columns of the times, and those that name each row's instrument."""
        self.spelling, numeric = spelling, spelling.numeric
        key = [at for at in [self.roles["symbol"]] if at is not None]
        free = [at for at in self._free() if self.cells[at] and "symbol" not in self.options.columns]
        dated = [at for at in free if self._mostly(is_written_date, at) or self._mostly(is_clock, at)]
        texts = [at for at in free if at not in (*numeric, *dated) and bookkeeping_role(self.names[at]) != "split"]
        texts.sort(key=lambda at: not self._mostly(_TICKER.fullmatch, at))
        whole = [at for at in free if at in numeric and all(re.fullmatch(r"\d+(\.0)?", x) for x in self.cells[at])]
        whole = [at for at in whole if not (ranked_role(name := self.names[at]) or names_a_size(name))]
        if texts or dated or whole:
            key = find_key(self._bars(), self.columns.times, key, texts, whole + dated)
        self.data = [at for at in self.data if at not in key]
        self.columns = self.columns.model_copy(update={"key": tuple(key)})
        if key and (clock := self.columns.clock) is not None and self._hour_is_a_feature(clock):
            self.roles["time"], self.data = None, sorted([*self.data, clock])
            self.columns = self.columns.model_copy(update={"clock": None})
        return self.columns

    def with_numbers(self, spelling: Format) -> Columns:
        """Return the columns with the prices, the volume and the other numbers added."""
        self.spelling, data = spelling, self.data
        for role in (*PRICES, "adj_close"):
            self._take_by_name(role)
        after_date = [at for at in data if at > self.columns.date[0]] or data
        ask = self._take_ticks(after_date if self.headerless else data) if self.options.resample else None
        by_position = self.headerless and self.roles["close"] is None and self._take_by_position(after_date)
        self._take_volume()
        named = self.headerless or ask is not None or self.options.columns or names_prices(list(self.names.values()))
        if len(data) > 2 and not named:
            self.roles["close"] = None  # a lone C is more likely a symbol
        data = [at for at in data if not self._only_numbers_rows(at)]
        if not self.headerless:
            self._take_by_values([at for at in self._free(data) if not names_another_thing(self.names[at])])
        self._require_close(data)
        numbers = {role: at for role in NUMBER_ROLES if (at := self.roles.get(role)) is not None}
        numbers = numbers | self._extras(data) if ask is None else {"close": numbers["close"], "ask": ask}
        return self.columns.model_copy(update={"numbers": numbers, "by_position": by_position})

    def _locate(self, role: str, column: str | int) -> int | None:
        """Return the position of a column that the user named. An empty name says that there is none."""
        if column == "":
            return None
        for spelling in (str, identifier):
            for at in self.cells:
                if isinstance(column, str) and self.names[at] and spelling(self.names[at]) == spelling(column):
                    return at
        if str(column).isdecimal() and int(column) - 1 in self.cells:
            return int(column) - 1
        names = list(filter(None, self.names.values()))
        hint = suggest(str(column), names) if names else f"Give a number from 1 to {len(self.names)}."
        raise DataError(f"{self.table.origin} has no column {column!r} to use as {role}. {hint}")

    def _free(self, among: list[int] | None = None) -> list[int]:
        """List the columns that have no role yet."""
        taken = {*self.roles.values(), *self.date_parts}
        return [at for at in (self.cells if among is None else among) if at not in taken]

    def _mostly(self, test: Callable[[str], object], at: int) -> bool:
        """Return whether over half of some cells from the column pass the test."""
        cells = self.cells[at][:: len(self.cells[at]) // 30 + 1]
        return sum(bool(test(cell)) for cell in cells) > len(cells) / 2

    def _is_data(self, at: int) -> bool:
        """Return whether the column holds numbers other than times. One that is blank so far may have some later."""
        if bookkeeping_role(self.names[at]) in WORDED:
            return True
        if at not in self.roles.values() and is_time_name(self.names[at]) and self._mostly(is_stamp, at):
            return False
        return self._mostly(is_number, at) if self.cells[at] else bool(self.names[at])

    def _sampled(self, at: int) -> pd.Series:
        return pd.Series(to_numbers(pd.Series([row[at] for row in self.table.sample.values()]), self.spelling.decimal))

    def _take_times(self) -> Columns:
        """Find the columns of the date and the time of day."""
        date, clock = self.roles.get("date"), self.roles.get("time")
        if date is None and clock is not None and self._holds_dates(clock):
            date, clock = clock, None
        elif date is None:
            date = self._best_date()
            self._refuse_ends(self.names[date])
        if "time" not in self.roles:
            clock = self._clock_for(date) if len(self.date_parts) < 4 else None
        self.roles |= {"date": date, "time": clock}
        counted = self._mostly(is_number, date) and "%" not in self.options.date_format
        zone = zone_in_name(" ".join(self.names[at] for at in (date, clock) if at is not None))
        return Columns(date=self.date_parts or [date], clock=clock, counted=counted, zone=zone)

    def _refuse_ends(self, name: str) -> None:
        """Refuse times that seem to mark each bar's end. Taken for starts, they would misplace every bar by one."""
        if names_an_end(name) and "times_at_end" not in self.options.model_fields_set:
            raise DataError(
                f"{self.table.origin}: {name!r} seems to be each bar's end, but a bar's time is its start. If it is "
                f"the end, set {option('times_at_end')}. If it is the start, set {option('columns', {'date': name})}."
            )

    def _holds_dates(self, at: int) -> bool:
        return self._mostly(lambda cell: is_stamp(cell, self.options.date_format), at)

    def _best_date(self) -> int:
        """Choose the column of dates: of several, the one that marks the bar's start and tells the most bars apart."""
        dated = [at for at in self._free() if self._holds_dates(at)]
        sure = [at for at in dated if is_time_name(self.names[at]) or not self._mostly(is_number, at)]
        candidates = sure or [at for at in dated if is_index_name(self.names[at])][:1]
        if all(self._mostly(_SHORT_NUMBER.fullmatch, at) for at in candidates) and (parts := self._find_date_parts()):
            self.date_parts = parts
            return parts[0]
        candidates = candidates or [at for at in self._free() if is_time_name(self.names[at]) and self.cells[at]]
        candidates = candidates or [at for at in dated if self._counts_time(at)]
        if not candidates:
            raise DataError(
                f"{self.table.origin} has no column of dates among {self._listing()}. "
                f"Name it, as with {option('columns', {'date': 1})}, and give date_format if it is unusual."
                + self.garbled
            )

        def merit(at: int) -> tuple[bool, bool, int]:
            clock = self._clock_for(at)
            stamps = {(row[at], clock is not None and row[clock]) for row in self.table.sample.values()}
            return not names_another_time(self.names[at]), not self._mostly(_SHORT_NUMBER.fullmatch, at), len(stamps)

        best = max(candidates, key=merit)
        epochs = [at for at in candidates if self._mostly(re.compile(r"(?!19|20)\d{9}").match, at)]
        written = [at for at in candidates if not self._mostly(is_number, at)]
        rivals = [at for at in (written if best in epochs else epochs * (best in written)) if merit(at) == merit(best)]
        if rivals:
            self.notes.append(
                f"{self.table.origin} has both epochs, which are in UTC, and written dates. The times are from "
                f"{self.table.label(best)!r}; for those of {self.table.label(rivals[0])!r}, "
                f"set {option('columns', {'date': self.names[rivals[0]] or rivals[0] + 1})}."
            )
        return best

    def _find_date_parts(self) -> list[int]:
        """Find the columns of the year, month, day and any smaller parts: by name, or else in that order."""
        named = {date_part(self.names[at]): at for at in reversed(self._free()) if self._mostly(is_number, at)}
        parts = [named[part] for part in itertools.takewhile(named.__contains__, range(6))]
        if len(parts) >= 3:
            return parts
        row = next(iter(self.table.sample.values()))
        years = [at for at in self._free()[:5] if len(row[at]) == 4 and is_date_apart(row[at : at + 3])]
        return [years[0] + part for part in range(3)] if years else []

    def _counts_time(self, at: int) -> bool:
        """Return whether the column holds long numbers that are all dates or run one way, as volumes do not."""
        if len(self.cells[at]) < 3 or not all(re.fullmatch(r"(?:19|20)\d{6}|\d{10,19}", x) for x in self.cells[at]):
            return False
        numbers = list(map(int, self.cells[at]))
        return sorted(numbers) in (numbers, numbers[::-1]) or all(map(is_written_date, self.cells[at]))

    def _clock_for(self, date: int) -> int | None:
        """Find the column with the time of day, if the dates lack one."""
        if self._mostly(lambda cell: re.search(r"(?<!\d)(?!00:00)\d\d?:\d\d|\d{9}", cell[:16]), date):
            return None
        days = self.cells[date]
        days_may_repeat = len(set(days)) < len(days) or (len(days) == 1 and self.table.layout.separator)
        for at in sorted(self._free(), key=lambda at: abs(at - date - 0.5)):
            named = is_clock_name(self.names[at])
            if at != date and (named or abs(at - date) == 1 or not self.names[at]) and self._mostly(is_clock, at):
                return at
            if date_part(self.names[at]) is not None and not (days_may_repeat or self.date_parts):
                continue  # beside dates that tell the bars apart, an hour is a feature
            if at != date and self._mostly(_SHORT_NUMBER.fullmatch, at) and (named or self._spells_clock(at, date)):
                return at
        return None

    def _hour_is_a_feature(self, at: int) -> bool:
        """Return whether a number named as an hour is no time, since each instrument's dates tell its bars apart."""
        if date_part(self.names[at]) is None or "time" in self.options.columns or not self._mostly(is_number, at):
            return False
        days = self._bars()[[*self.columns.date, *self.columns.key]]
        return len(days.drop_duplicates(self.columns.date)) > 1 and not days.duplicated().any()

    def _spells_clock(self, at: int, date: int) -> bool:
        """Return whether an unnamed column holds times such as 093000, which only place and shape tell from prices."""
        cells, after = self.cells[at], self.cells.get(at + 1, [])
        if self.names[at] or at != date + 1 or not after or not all(cell.isdecimal() for cell in cells):
            return False
        padded = any(cell.startswith("0") for cell in cells)
        days_repeat = len(set(self.cells[date])) < len(cells) / 2
        return (padded or days_repeat) and all(read_clock(cell.zfill(6)) for cell in cells)

    def _named(self, role: str) -> list[tuple[int, int]]:
        """List the (rank, position) of the free columns whose names suggest the role, best first."""
        found = ((ranked_role(self.names[at]), at) for at in self._free())
        return sorted((ranked[1], at) for ranked, at in found if ranked and ranked[0] == role)

    def _take_symbol(self) -> int | None:
        named = [at for _, at in self._named("symbol") if self.cells[at]]
        candidates = [at for at in named if not self._mostly(_FRACTION.fullmatch, at)]
        if not candidates:  # by content: capitals, in a column that has no name or is called "Name"
            unnamed = [at for at in self._free() if identifier(self.names[at]) in ("", "name")]
            candidates = [at for at in unnamed if self._mostly(re.compile(r"\^?[A-Z][\w./=:-]*").fullmatch, at)]
        return self.roles.setdefault("symbol", next(iter(candidates), None))

    def _take_by_name(self, role: str) -> None:
        named = self._named(role)
        if role not in self.roles and len(named) > 1 and named[0][0] == named[1][0]:
            rivals = [at for rank, at in named if rank == named[0][0]]
            raise UnclearColumns(
                f"{self.table.origin}: the {role} could be any of {listed([self.names[at] for at in rivals])}. "
                f"Choose by name or number, as with {option('columns', {role: rivals[0] + 1})}."
            )
        self.roles.setdefault(role, named[0][1] if named else None)

    def _take_ticks(self, numeric: list[int]) -> int | None:
        """Take the price and size of trades, or the bid of quotes. For quotes, return where the ask is."""
        free, close = [at for at in self._free(numeric) if self.cells[at]], self.roles["close"]
        if any(self.roles[role] is not None for role in ("open", "high", "low")) or (self.headerless and free[3:]):
            return None
        sides = {quote_side(self.names[at]): at for at in free}
        if self.headerless and close is None and len(free) > 1:
            if (self._sampled(free[1]) / self._sampled(free[0])).between(1, 1.05).mean() > 0.9:
                sides = {"bid": free[0], "ask": free[1]}
            else:
                self.roles = {"volume": free[1]} | self.roles | {"close": free[0]}
        traded = (close is not None and self.cells[close]) or "close" in self.options.columns
        if {"bid", "ask"} <= sides.keys() and not traded:
            self.roles = {"volume": None} | self.roles | {"close": sides["bid"]}
            return sides["ask"]
        if not self._named("volume"):
            self.roles.setdefault("volume", next((at for at in free if names_a_size(self.names[at])), None))
        return None

    def _take_by_position(self, numeric: list[int]) -> bool:
        """Take unnamed columns for the prices and the volume, and return whether they are in the usual order."""
        free = self._free(numeric)
        if len(free) < 4 or any(self.roles[role] is not None for role in PRICES):
            return False
        opens, high, low, close, *rest = map(self._sampled, free[:6])
        if len(rest) > 1 and tracks(rest[0], close) and 0.001 < rest[0][0] / close[0] < 1.1:
            del free[4]  # an adjusted close or an average price comes before the volume
        self.roles.setdefault("volume", next(iter(free[4:]), None))
        usual = ((high >= np.maximum(opens, close)) & (low <= np.minimum(opens, close))).mean() > 0.5
        if not usual and self._take_by_values(free[:4]):
            return False
        self.roles |= dict(zip(PRICES, free, strict=False))
        return True

    def _take_volume(self) -> None:
        """Choose the best-named volume that is not all zero, as MetaTrader's real volume is for currencies."""
        named = [at for _, at in self._named("volume")]
        traded = [at for at in named if (self._sampled(at) > 0).any()]
        self.roles.setdefault("volume", next(iter(traded + named), None))

    def _take_by_values(self, free: list[int]) -> bool:
        """Complete the four prices from these columns if their values allow just one way, and say what was taken."""
        known = {role: at for role in PRICES if (at := self.roles[role]) is not None}
        if "close" in known:  # beside it, a name with a number is an indicator's
            free = [at for at in free if not re.search(r"\d", self.names[at])]
        declined = any(self.options.columns.get(role) == "" for role in PRICES)
        if not 0 < 4 - len(known) <= len(free) <= MAX_CANDIDATES or declined or self.garbled:
            return False
        values = self._one_series([*known.values(), *free])
        readings = fit_prices(values, known)
        if len(readings) > 1:
            first, second = (option("columns", {role: at + 1 for role, at in x.items()}) for x in readings[:2])
            raise UnclearColumns(
                f"{self.table.origin}: the values of {self._listing()} fit more than one reading. "
                f"Choose one, such as {first} or {second}."
            )
        if not readings:
            return False
        taken = {role: at for role, at in readings[0].items() if role not in known}
        if len(taken) > 1 and self.roles["volume"] is None and "volume" not in self.options.columns:
            volume = fit_volume(values.drop(columns=list(readings[0].values())), values[readings[0]["close"]])
            taken |= {} if volume is None else {"volume": volume}
        self.roles |= taken
        self.notes.append(
            f"{self.table.origin}: by their values, took "
            + ", ".join(f"{self.table.label(at)!r} for the {role}" for role, at in taken.items())
            + f". To confirm or change that, set {option('columns', {role: at + 1 for role, at in taken.items()})}."
        )
        return True

    def _bars(self) -> pd.DataFrame:
        """Return the table's cells, without the rows that have no date or no number, as a footer has."""
        numeric, decimal = self.spelling.numeric, self.spelling.decimal
        cells = self.table.cells(numeric, decimal)
        numbered = [np.isfinite(to_numbers(cells[at], decimal)) for at in self.data[:8] if at in numeric]
        kept = np.any(numbered, axis=0) & (dates := cells[self.columns.date[0]]).notna() & (dates != "")
        return cells if kept.all() else cells[kept]

    def _one_series(self, positions: list[int]) -> pd.DataFrame:
        """Return the numbers in these columns, for the rows of one instrument in order of time."""
        cells, decimal = self._bars(), self.spelling.decimal
        for at in self.columns.key:
            cells = cells[cells[at] == cells[at].mode()[0]]
        times = read_times(cells, self.columns, decimal, self.spelling.date_order, self.options.date_format)[0]
        values = pd.DataFrame({at: to_numbers(cells[at], decimal) for at in positions}, times)
        return values[values.index.notna()].sort_index().reset_index(drop=True)

    def _require_close(self, numeric: list[int]) -> None:
        """With no close yet, take an adjusted close or a lone column for it, or else refuse the table."""
        close = self.roles["close"]
        quoted_only = any(map(quote_side, self.names.values())) and (close is None or not self.cells[close])
        if close is not None and not quoted_only:
            return
        free = [at for at in self._free(numeric) if self.cells[at] and (at or not is_index_name(self.names[at]))]
        if free and all(names_no_price(self.names[at]) for at in free) and self.roles["adj_close"] is None:
            raise DataError(
                f"{self.table.origin} has no prices among {self._listing()}. Merge it into a table of bars or, if a "
                f"column is the close after all, name it, as with {option('columns', {'close': free[0] + 1})}."
            )
        free = [at for at in free if not bookkeeping_role(self.names[at])]
        if self.roles["adj_close"] is not None:
            self.roles["close"] = self.roles["adj_close"]
        elif len(free) == 1 and all(self.roles[role] is None for role in PRICES):
            self.roles["close"] = free[0]
        else:
            example = _EXAMPLE if len(free) > 3 else {"close": free[0] + 1 if free else 2}
            hint = f" If each holds one symbol's closes, set symbol (--symbol) or {option('all_symbols')}."
            if quoted_only or (self.headerless and len(free) in (2, 3)):
                hint = f" If these are single trades or quotes, make bars of them with {option('resample', '1min')}."
            raise UnclearColumns(
                f"{self.table.origin}: none of {self._listing()} is clearly the close. Say which column is which, "
                f"by name or number, as with {option('columns', example)}.{self.garbled or hint}"
            )

    def _only_numbers_rows(self, at: int) -> bool:
        """Return whether the column is a saved row number, or an unnamed epoch for the bar's end."""
        row, date = next(iter(self.table.sample.values())), self.columns.date[0]
        ends = len(row[at]) == len(row[date]) >= 10 and row[at][:3] == row[date][:3] and row[at].isdecimal()
        return is_index_name(self.names[at]) and (at < date or ends)

    def _extras(self, numeric: list[int]) -> dict[str, int]:
        """Name the columns of numbers that have no role."""
        extras: dict[str, int] = {}
        for at in numeric:
            name = identifier(self.names[at]) or f"column_{at + 1}"
            spoken_for = name in self.roles or bookkeeping_role(name) in self.options.columns
            if at in self._free() and not spoken_for and not (name.startswith("unnamed_") and not self.cells[at]):
                extras[f"{name}_{at + 1}" if name in extras else name] = at
        return extras

    def _listing(self) -> str:
        if any(self.names.values()):
            return f"the columns {listed([self.table.label(at) for at in self.cells])}"
        line, row = next(iter(self.table.sample.items()))
        return f"the unnamed columns (line {line} is {quoted(', '.join(row))})"
