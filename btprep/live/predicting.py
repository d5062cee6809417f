"""What `btprep predict` does: bars from files or a pipe go through a trader, and each time gets an answer."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from btprep.data.instruments import ONE_INSTRUMENT, Instruments, all_times, as_instruments
from btprep.data.io.files import find_files, open_table
from btprep.data.io.options import ReadOptions, option
from btprep.data.io.pipe import ORIGIN, Line, Pipe
from btprep.data.io.reader import read_series
from btprep.data.io.rows import column_groups
from btprep.data.io.table import Table, with_names
from btprep.data.names import PRICES
from btprep.data.spacing import epoch_seconds
from btprep.errors import DataError
from btprep.live.feed import FeedValidator
from btprep.live.step import RefusedBar
from btprep.live.trader import Trader

BATCH = 1024  # bars of a file from one save to the next


class Moment(NamedTuple):
    """The bars of one time, by symbol."""

    where: str  # to put before an error
    time: pd.Timestamp
    bars: dict[str, dict[str, float]]


@dataclass(frozen=True)
class Predictor:
    """Feeds a `trader`, gives each answer to `write` as a line of JSON, and saves its `state` as it goes."""

    trader: Trader
    state: Path | None
    options: ReadOptions
    skip_seen: bool
    write: Callable[[str], None]
    warn: Callable[[str], None]

    @property
    def _validator(self) -> FeedValidator:
        return self.trader.validator

    def catch_up(self, files: list[str]) -> None:
        """Warm up on those of the bars that are new to the trader, so that one command serves every restart."""
        history, tables = self._read(files, names=())
        self.trader.warm_up({symbol: x[epoch_seconds(x.index) > self._validator.seen] for symbol, x in history.items()})
        self._validator.names = self._validator.names or _header_of(tables)

    def run_files(self, files: list[str]) -> None:
        """Answer each bar of some files. Stand-ins for absent columns are left out, for the trader to judge."""
        instruments, tables = self._read(files, self._validator.names)
        layout = self._validator.fix_symbols(instruments)
        self._validator.check_series(layout, instruments)
        self._validator.names = _header_of(tables) or self._validator.names
        given = {name for table in tables for x in column_groups(table, self.options).values() for name in x.numbers}
        given |= set(PRICES if self.options.resample else ())  # a bar made of trades has all four
        wanted = {symbol: x for symbol, x in instruments.items() if layout.find(symbol) is not None}
        moments = _moments({symbol: x[[name for name in x if name in given]] for symbol, x in wanted.items()})
        self._run(iter(lambda: list(islice(moments, BATCH)), []))

    def run_pipe(self, chunks: Iterable[bytes]) -> None:
        pipe = Pipe(self.options, self.warn, self._validator.names)

        def batches() -> Iterator[list[Line]]:
            for lines in pipe.read(chunks):
                self._validator.names = pipe.names
                yield lines

        gathered = self._by_time(batches()) if self.options.all_symbols else _one_by_one(batches())
        self._run([_joined(lines, self._early) for lines in batch] for batch in gathered)

    @property
    def _early(self) -> pd.Timedelta:
        """From a bar's written time back to its start. One bar cannot show its size, so it is that of training."""
        if self.options.resample:  # the reader moves the rows, before it merges them
            return pd.Timedelta(0)
        if self.options.times_at_end and not self._validator.schema.bar_seconds:
            raise DataError(
                "times_at_end needs the size of the bars, but the agent has met none. Backtest it once on bars of "
                "that size, and save it again."
            )
        return pd.Timedelta(seconds=self._validator.schema.bar_seconds * self.options.times_at_end)

    def _read(self, files: list[str], names: Sequence[str]) -> tuple[Instruments, list[Table]]:
        options = self.options.model_copy(update={"times_at_end": False})
        series, report = read_series(files, self.options if options.resample else options, names)
        for message in dict.fromkeys(report.warnings):
            self.warn(message)
        tables = [with_names(open_table(path, options), names, options) for path in find_files(files)]
        shifted = {symbol: bars.set_axis(bars.index - self._early) for symbol, bars in series.items()}
        return as_instruments(shifted if options.all_symbols else shifted.popitem()[1]), tables

    def _run(self, batches: Iterable[list[Moment]]) -> None:
        """Answer each batch. The state is saved first, so it is never behind an answer that may have been acted on."""
        self._save()
        latest = -math.inf
        for batch in batches:
            answers = []
            try:
                for moment in batch:
                    latest = max(latest, moment.time.timestamp())
                    answers += self._answer(moment)
            finally:
                if answers:
                    self._save()
                    self._deliver(answers)
        if self.skip_seen and -math.inf < latest < self._validator.seen:
            self.warn(f"Every bar was passed over, since the state is already at {self.trader.time}.")

    def _deliver(self, answers: list[str]) -> None:
        try:
            for answer in answers:
                self.write(answer)
        except OSError:
            if self.state:
                self.warn(
                    f"Not every answer could be written, but the state has had their bars. The last: {answers[-1]}"
                )
            raise

    def _answer(self, moment: Moment) -> list[str]:
        trader, time = self.trader, moment.time
        seen = self._validator.has_seen(time)
        if seen and self.skip_seen:
            return []
        try:
            target = trader.step({symbol: bar | {"time": time} for symbol, bar in moment.bars.items()})
        except RefusedBar as error:
            if self.options.bad_bars == "drop":
                self.warn(f"{moment.where}{error} It was dropped.")
                return []
            way_out = "--skip-seen" if seen else "--bad-bars drop"
            raise DataError(f"{moment.where}{error} To pass over such bars, use {way_out}.") from None
        return [
            json.dumps({"time": time.isoformat(), "target": target, "wanted": trader.wanted, "equity": trader.equity})
        ]

    def _by_time(self, batches: Iterable[list[Line]]) -> Iterator[list[list[Line]]]:
        """A time is answered once every symbol's bar for it has come, or else at the next time's first, or the end."""
        layout = self._validator.fix_symbols(self._validator.schema.named_symbols)
        waiting: dict[int, Line] = {}
        for batch in batches:
            whole: list[list[Line]] = []
            for line in batch:
                for at in self._validator.place(layout, {line.symbol: line}):
                    if at in waiting or any(other.time != line.time for other in waiting.values()):
                        whole, waiting = [*whole, [*waiting.values()]], {}
                    waiting[at] = line
                    if len(waiting) == len(layout.symbols):
                        whole, waiting = [*whole, [*waiting.values()]], {}
            yield whole
        yield [[*waiting.values()]] if waiting else []

    def _save(self) -> None:
        if self.state:
            self.trader.save(self.state)


def _header_of(tables: list[Table]) -> tuple[str, ...]:
    return tuple(tables[-1].names) if any(tables[-1].names) else ()


def _moments(instruments: Instruments) -> Iterator[Moment]:
    rows = {symbol: bars.itertuples(name=None) for symbol, bars in instruments.items()}
    names = {symbol: list(bars.columns) for symbol, bars in instruments.items()}
    upcoming = {symbol: next(own, None) for symbol, own in rows.items()}
    for time in all_times(instruments.values()):
        due = {symbol: row[1:] for symbol, row in upcoming.items() if row and row[0] == time}
        upcoming |= {symbol: next(rows[symbol], None) for symbol in due}
        yield Moment("", time, {symbol: dict(zip(names[symbol], row, strict=True)) for symbol, row in due.items()})


def _one_by_one(batches: Iterable[list[Line]]) -> Iterator[list[list[Line]]]:
    """The bars of a lone instrument."""
    first = None
    for batch in batches:
        for line in batch:
            first = first or line.symbol
            if line.symbol not in ("", first):
                raise DataError(
                    f"{ORIGIN}, line {line.number} has the symbol {line.symbol!r}, after {first!r}. Pick one, as with "
                    f"{option('symbol', first)}, or name those to trade with --symbols."
                )
        yield [[line._replace(symbol=ONE_INSTRUMENT[0])] for line in batch]


def _joined(lines: list[Line], early: pd.Timedelta) -> Moment:
    bars = {line.symbol: line.values for line in lines}
    return Moment(f"{ORIGIN}, line {lines[0].number}: ", lines[0].time - early, bars)
