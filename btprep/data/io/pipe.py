"""Reads bars from a stream of text that is still being written, by the rules of a file as each line ends.

The first bar settles the layout and the columns. Nothing is sorted, and what the lines so far leave open is refused.
"""

import datetime as dt
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from btprep.data.io.delimited import Block, TextTable, plain_text, refuse_unreadable
from btprep.data.io.format import Format, Layout, recall, updated
from btprep.data.io.layout import SEARCHED_LINES, could_be_bar, find_layout
from btprep.data.io.options import ReadOptions, ReadReport, option
from btprep.data.io.parse import Rows, parse
from btprep.data.io.sniff import sniff
from btprep.data.io.times import AmbiguousDateOrder
from btprep.data.io.validate import validate
from btprep.data.names import announced_names, folded
from btprep.errors import DataError, quoted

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

    `known` and `daily` are as for `read_series`. `formats` are those to keep for the next stream.
    """

    def __init__(
        self, options: ReadOptions, warn: Callable[[str], None], known: Sequence[Format] = (), daily: bool = False
    ) -> None:
        self.formats, self._options, self._warn = tuple(known), options, warn
        self._daily = daily and not options.utc_days
        self._layout: Layout | None = None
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
            waiting |= lines
            has_bars = self._layout or any(could_be_bar(line, self._options) for line in lines.values())
            if has_bars or len(waiting) > SEARCHED_LINES:
                yield from self._read(self._below_header(waiting))
                waiting = {}
        if any(map(_FIGURES.search, waiting.values())):  # to be refused: only a header may come without bars
            yield from self._read(self._below_header(waiting))

    def _below_header(self, lines: Lines) -> Lines:
        self._layout = self._layout or find_layout(lines.values(), ORIGIN, self._options, "")
        return {number: line for number, line in lines.items() if number >= self._layout.first_line}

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
        if not self._layout or not "".join(lines.values()).strip(f' "{self._layout.separator}'):
            return []
        options, texts, report = self._options, dict(sorted(self._latest.values())) | lines, ReadReport()
        block = Block(list(texts), "\n".join([*texts.values(), ""]).encode())
        table = TextTable(lambda: [block], ORIGIN, self._layout, options.date_format)
        known = recall(self.formats, self._layout)
        found = sniff(table, options, known, report.warnings)
        if not known.groups and len(table.sample) < 3 and "volume" not in options.columns:
            _refuse_doubtful_volume(found, table.at(min(texts)))
        wanted = [rows for rows in parse(table, found, options, report) if self._is_wanted(rows.symbol)]
        parts = {rows.symbol: validate(rows, self._daily, early=True) for rows in wanted}
        self.formats = updated(self.formats, [found])
        self._latest |= {symbol: (int(part.lines[-1]), texts[part.lines[-1]]) for symbol, part in parts.items()}
        self._say(report)
        bars = [(bar, part) for part in parts.values() for bar in _bars(part)]
        return sorted((self._in_order(bar, part) for bar, part in bars if bar.number in lines), key=lambda x: x.number)

    def _in_order(self, bar: Line, part: Rows) -> Line:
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

    def _is_wanted(self, symbol: str) -> bool:
        return not (symbol and self._options.symbol) or folded(symbol) == folded(self._options.symbol)

    def _say(self, report: ReadReport) -> None:
        """Warn of every dropped row, and give each other kind of warning once."""
        for message in report.warnings:
            kind = re.sub(r"[\d.,]+|s\b", "", message)
            if message.startswith("Dropped") or kind not in self._said:
                self._said.add(kind)
                self._warn(message)


def _lines(chunks: Iterable[bytes], options: ReadOptions, warn: Callable[[str], None]) -> Iterator[Lines]:
    """Yield the lines that each chunk completes, and at the end any that has no line end."""
    rest, number, recent = "", 1, deque[str](maxlen=10)
    for text in plain_text(chunks, options.encoding):
        refuse_unreadable(rest.encode() + text, ORIGIN, number)
        *whole, rest = (rest + text.decode()).split("\n")
        if whole:
            yield dict(enumerate(whole, number))
        number += len(whole)
        recent.extend(filter(_FIGURES.search, whole))
    if rest.strip() and number > 1:
        doubt = f"{ORIGIN} ended within line {number}, so its last number may be cut short"
        if _extent(rest) < min(map(_extent, recent), default=(0, 0)):
            raise DataError(f"{doubt}: {quoted(rest)}. Send it again, whole and with a line end.")
        warn(f"{doubt}. It is no shorter than the lines before it, and is read as it stands.")
    yield {number: rest}


def _extent(line: str) -> tuple[int, int]:
    """Return the number of a line's cells and the length of the last. Cutting a line makes that pair smaller."""
    cells = re.split(r"[,;|\s]", line.strip())
    return len(cells), len(cells[-1])


def _bars(part: Rows) -> Iterator[Line]:
    """Yield the bars as they were traded, with only the columns that the input has and no stand-ins for the rest."""
    names = announced_names(part.given, part.options.adjusted)
    rows = np.transpose([part.values[name] for name in part.given]).tolist()
    for number, time, values in zip(part.lines.tolist(), part.index, rows, strict=True):
        yield Line(number, part.symbol, time, dict(zip(names, values, strict=True)))


def _refuse_doubtful_volume(found: Format, where: str) -> None:
    """Refuse unnamed columns in which the volume may be an adjusted close. Only a run of bars tells them apart."""
    for columns in found.groups.values():
        if columns.by_position and max(columns.numbers.values()) > (volume := columns.numbers.get("volume", np.inf)):
            raise DataError(
                f"{where} has no header, and one line cannot show which number is the volume. Begin "
                f"with a header, or say which it is, as with {option('columns', {'volume': int(volume) + 1})}."
            )
