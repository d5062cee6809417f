"""Bars from a stream of text that is still being written, read by the rules of a file as each line ends.

The first bar settles the layout and the columns. Nothing is sorted, and what the lines so far leave open is refused.
"""

import codecs
import datetime as dt
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from btprep.data.io.checks import CheckedBars
from btprep.data.io.columns import Columns
from btprep.data.io.delimited import MAX_LINE, TextTable, refuse_unreadable
from btprep.data.io.files import encoding_of
from btprep.data.io.layout import SEARCHED_LINES, could_be_bar, split_line
from btprep.data.io.options import ReadOptions, ReadReport, option
from btprep.data.io.rows import column_groups, read_rows
from btprep.data.io.table import find_decimal, shows_decimal, with_names
from btprep.data.io.times import ORDERS, AmbiguousDateOrder
from btprep.data.names import EVENTS, folded, standard_names
from btprep.errors import DataError

ORIGIN = "Standard input"
_FIGURES = re.compile(r"(?<![^\W\d])\d+\W+\d")  # two numbers side by side, which no header has

Lines = dict[int, str]  # by line number


class Line(NamedTuple):
    """One bar from a line of the stream. A table with symbols side by side has several on a line."""

    number: int
    symbol: str  # empty if the table names none
    time: pd.Timestamp
    values: dict[str, float]


class Pipe:
    """Reads bars from a stream of text, as each line ends.

    `names` are those of an earlier input, and stand in if this one has as many columns and no header.
    """

    def __init__(self, options: ReadOptions, warn: Callable[[str], None], names: Sequence[str] = ()) -> None:
        self.names, self._options, self._warn = tuple(names), options, warn
        self._table: _StreamTable | None = None
        self._groups: dict[str, Columns] = {}
        self._latest: dict[str, tuple[int, str]] = {}  # each symbol's last sound line
        self._recent: dict[str, list[pd.Timestamp]] = {}  # each symbol's last two times
        self._said: set[str] = set()

    def read(self, chunks: Iterable[bytes]) -> Iterator[list[Line]]:
        """Yield each chunk's bars without waiting for the next. Those before a faulty line come before its error."""
        if self._options.resample:
            raise DataError(
                f"{ORIGIN} is answered line by line, so it cannot be resampled. Read a file or, if the lines are "
                f"finished bars of that size, set {option('resample', '')}."
            )
        waiting: Lines = {}
        for lines in _lines(chunks, self._options, self._warn):
            if self._table:
                yield from self._read(lines)
                continue
            waiting |= lines
            if len(waiting) > SEARCHED_LINES or any(could_be_bar(line, self._options) for line in lines.values()):
                yield from self._read(self._open(waiting))
                waiting = {}
        if any(map(_FIGURES.search, waiting.values())):  # to be refused: only a header may come without bars
            yield from self._read(self._open(waiting))

    def _open(self, lines: Lines) -> Lines:
        """Settle the layout, and return the lines from the first bar on."""
        table = _StreamTable("\n".join(lines.values()).encode(), ORIGIN, self._options)
        self._groups = column_groups(with_names(table, self.names, self._options), self._options)
        for columns in () if "volume" in self._options.columns else self._groups.values():
            _refuse_doubtful_volume(table, columns)
        self._table, self.names = table, tuple(table.names) if any(table.names) else self.names
        return {number: line for number, line in lines.items() if number >= table.facts["first_line"]}

    def _read(self, lines: Lines) -> Iterator[list[Line]]:
        """Parse the lines together, which is far faster, and halve them on an error until the faulty one is alone."""
        try:
            bars = self._parse(lines)
        except DataError as error:
            if len(lines) == 1 or isinstance(error, AmbiguousDateOrder):
                raise
            items = list(lines.items())
            for half in (items[: len(items) // 2], items[len(items) // 2 :]):
                yield from self._read(dict(half))
        else:
            yield bars

    def _parse(self, lines: Lines) -> list[Line]:
        """Parse lines into bars.

        The last sound lines are read again, so that a note or a faulty bar is judged among bars, as in a file.
        """
        assert self._table
        texts, report = dict(sorted(self._latest.values())) | lines, ReadReport()
        if not self._table.hold(texts):
            return []
        self._settle_decimal(self._table)
        found = [x for x in read_rows(self._table, self._options, report, self._groups) if self._is_wanted(x.symbol)]
        parts = [(rows.symbol, CheckedBars(rows, self._options, report, early=True)) for rows in found]
        for rows in found:
            days = pd.DatetimeIndex(rows.times.wall).dropna()
            if rows.times.spelling in ORDERS and (days.day != days.month).any():
                self._settle(date_order=rows.times.spelling)
        self._latest |= {symbol: (part.lines[-1], texts[part.lines[-1]]) for symbol, part in parts}
        self._say(report)
        bars = [self._in_order(x, part) for symbol, part in parts for x in _bars(symbol, part) if x.number in lines]
        return sorted(bars, key=lambda bar: bar.number)

    def _in_order(self, bar: Line, part: CheckedBars) -> Line:
        """Move a bar to the second pass of an hour that the clocks repeat, if its first is already over.

        The last time over again is a bar sent twice, unless bars are an hour apart, or may be.
        """
        recent = self._recent.get(bar.symbol, [])
        hourly = len(recent) < 2 or recent[1] - recent[0] >= pd.Timedelta(hours=1)
        if recent and part.zone and (bar.time < recent[-1] or (bar.time == recent[-1] and hourly)):
            second = bar.time.to_pydatetime().astimezone(part.zone).replace(fold=1)
            bar = bar._replace(time=pd.Timestamp(second.astimezone(dt.UTC)))
        self._recent[bar.symbol] = sorted({*recent, bar.time})[-2:]
        return bar

    def _settle_decimal(self, table: "_StreamTable") -> None:
        """Find the decimal mark of the lines at hand. Whole numbers show none, so it stays open until a cell does."""
        if self._options.decimal == "auto":
            numbers = [at for columns in self._groups.values() for at in columns.numbers.values()]
            decimal = find_decimal(table, numbers)
            for columns in self._groups.values():
                columns.decimal = decimal
            if any(shows_decimal(row[at]) for row in table.sample.values() for at in numbers):
                self._settle(decimal=decimal)

    def _is_wanted(self, symbol: str) -> bool:
        return not (symbol and self._options.symbol) or folded(symbol) == folded(self._options.symbol)

    def _settle(self, **options: str) -> None:
        """Fix options that were "auto" for the rest of the stream."""
        self._options = self._options.model_copy(update=options)

    def _say(self, report: ReadReport) -> None:
        """Warn of every dropped row, and give each other kind of warning once."""
        for message in report.warnings:
            kind = re.sub(r"[\d.,]+|s\b", "", message)
            if message.startswith("Dropped") or kind not in self._said:
                self._said.add(kind)
                self._warn(message)


class _StreamTable(TextTable):
    """A table whose layout comes from its first lines, and whose rows are whichever it was last told to hold."""

    def hold(self, lines: Lines) -> bool:
        """Make these lines the table's rows, and return whether any has a cell."""
        rows = {number: split_line(line, self._separator) for number, line in lines.items()}
        self.sample = {number: self._fitted(number, row) for number, row in rows.items() if any(row)}
        return bool(self.sample)

    def cells(self, numbers: Collection[int], decimal: str) -> pd.DataFrame:
        return pd.DataFrame(list(self.sample.values()), list(self.sample), dtype="str")

    def rows(self, lines: Collection[int]) -> Iterator[tuple[int, list[str]]]:
        return ((line, self.sample[line]) for line in sorted(lines))


def _lines(chunks: Iterable[bytes], options: ReadOptions, warn: Callable[[str], None]) -> Iterator[Lines]:
    """The lines that each chunk completes."""
    chunks = iter(chunks)
    first, rest, number, returned = next(chunks, b""), "", 1, False
    whole_lines = re.split(rb"(?<=\n)[^\n\0]+$", first)[0]  # a chunk may end within a character
    texts = codecs.iterdecode(itertools.chain([first], chunks), encoding_of(whole_lines, options), "replace")
    for text in itertools.chain(texts, [None]):
        if text is None and rest.strip("\x1a \t") and number > 1:
            warn(f"{ORIGIN} ended within line {number}. It is read as it stands, but its last number may be cut short.")
        text = "\r" if text is None else text
        # A line is answered at its carriage return, so the line feed may be in the next chunk.
        *whole, rest = re.split(r"\r\n|\r|\n", rest + (text.removeprefix("\n") if returned else text))
        returned = text.endswith("\r")
        refuse_unreadable("\n".join([*whole, rest[: MAX_LINE + 1]]).encode(), ORIGIN, number)
        if whole:
            yield {number + at: line.strip("\ufeff\x1a") for at, line in enumerate(whole)}
        number += len(whole)


def _bars(symbol: str, part: CheckedBars) -> Iterator[Line]:
    """Yield the bars with only the columns that the input has, and no stand-ins for the rest."""
    rows = part.bars[part.given].to_numpy().tolist()
    names = announced_names(part.given, part.options)
    for number, time, values in zip(part.lines, part.bars.index, rows, strict=True):
        yield Line(number, symbol, time, dict(zip(names, values, strict=True)))


def announced_names(names: Sequence[str], options: ReadOptions) -> list[str]:
    """Return the names of a feed's columns for a trader, which applies those called `dividend` and `split`."""
    renamed = standard_names(names) if options.adjusted else {name: f"announced_{name}" for name in EVENTS}
    return [renamed.get(name, name) for name in names]


def _refuse_doubtful_volume(table: TextTable, columns: Columns) -> None:
    """Refuse unnamed columns in which the volume may be an adjusted close. Only a run of bars tells them apart."""
    later = [at for at in columns.numbers.values() if at > columns.numbers.get("volume", np.inf)]
    if columns.by_position and later and len(table.sample) < 3:
        at = columns.numbers
        raise DataError(
            f"{table.at(min(table.sample))} has no header, and one line cannot show which number is the volume. Begin "
            f"with a header, or say which it is, as with {option('columns', {'volume': at['volume'] + 1})}."
        )
