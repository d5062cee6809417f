"""What `btprep predict` does: bars from files or a pipe go through a trader, and each time gets an answer."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from btprep.data.instruments import ONE_INSTRUMENT, Instruments, all_times, by_symbol
from btprep.data.io.options import ReadOptions, option
from btprep.data.io.pipe import ORIGIN, Line, Pipe
from btprep.data.io.rows import column_groups
from btprep.data.io.table import Table
from btprep.data.names import PRICES
from btprep.data.spacing import epoch_seconds
from btprep.errors import DataError, counted
from btprep.live.downloads import Download, back_to_start, read_download
from btprep.live.feed import FeedValidator
from btprep.live.levels import rests_orders
from btprep.live.real_account import RealAccount
from btprep.live.step import RefusedBar
from btprep.live.trader import Trader

BATCH = 1024  # bars of a file from one save to the next
SHOWN = "wanted", "equity", "held", "order", "halted"  # of the trader, in each answer


class Moment(NamedTuple):
    """The bars of one time, by symbol."""

    where: str  # to put before an error
    time: pd.Timestamp
    bars: dict[str, dict[str, float]]
    last: bool = False  # of the input, where that has been looked for


@dataclass(frozen=True)
class Predictor:
    """Feeds a `trader`, gives each answer to `write` as a line of JSON, and saves its `state` as it goes."""

    trader: Trader
    state: Path | None
    options: ReadOptions
    skip_seen: bool
    write: Callable[[str], None]
    warn: Callable[[str], None]
    account: RealAccount | None = None

    @property
    def _validator(self) -> FeedValidator:
        return self.trader.validator

    def restate(self, files: list[str]) -> None:
        """`Trader.restate`, unless the trader has gone beyond these bars and agrees with them, as on a second run."""
        validator, history = self._validator, self._read(files, names=()).instruments
        if compiled := validator.compiled:
            behind = all_times(history.values())[-1].timestamp() < validator.seen
            if behind and not validator.revisions(compiled.layout, validator.place(compiled.layout, history)):
                self.warn("The bars of --restate end before the trader's last, and change none that it remembers.")
            else:
                self.trader.restate(history)

    def catch_up(self, files: list[str]) -> None:
        """Warm up on those of the bars that are new to the trader, so that one command serves every restart."""
        validator, (history, tables, written) = self._validator, self._read(files, names=())
        new = validator.closed_bars(validator.new_bars(history), written)
        if (compiled := validator.compiled) and any(map(len, new.values())):
            placed = validator.place(compiled.layout, history)
            validator.refuse_splits(compiled.layout, validator.revisions(compiled.layout, placed))
        self.trader.warm_up(new)
        validator.names = validator.names or _header_of(tables)

    def run_files(self, files: list[str]) -> None:
        """Answer each bar of some files. Stand-ins for absent columns are left out, for the trader to judge."""
        validator, (instruments, tables, written) = self._validator, self._read(files, self._validator.names)
        layout = validator.fix_symbols(instruments)
        validator.check_seen(layout, validator.check_series(layout, instruments))
        validator.names = _header_of(tables) or validator.names
        given = {name for table in tables for x in column_groups(table, self.options).values() for name in x.numbers}
        given |= set(PRICES if self.options.resample else ())  # a bar made of trades has all four
        wanted = {symbol: x for symbol, x in instruments.items() if layout.find(symbol) is not None}
        wanted = validator.closed_bars(wanted, written) if wanted else wanted
        if self.skip_seen and (last := self.trader.time) and validator.seen < last.timestamp():  # it has taken over
            earlier = {symbol: x[epoch_seconds(x.index) <= last.timestamp()] for symbol, x in wanted.items()}
            self.trader.warm_up(validator.new_bars(earlier))
        self._run(
            _batched(_moments({symbol: x[[name for name in x if name in given]] for symbol, x in wanted.items()}))
        )

    def run_pipe(self, chunks: Iterable[bytes]) -> None:
        pipe = Pipe(self.options, self.warn, self._validator.names)

        def batches() -> Iterator[list[Line]]:
            for lines in pipe.read(chunks):
                self._validator.names = pipe.names
                yield lines

        gathered = self._by_time(batches()) if self.options.all_symbols else _one_by_one(batches())
        moments = self._closed([_joined(lines, self._early) for lines in batch] for batch in gathered)
        self._run(_batched(chain.from_iterable(moments)) if self.account and self.account.is_of_now else moments, True)

    @property
    def _early(self) -> pd.Timedelta:
        return back_to_start(self.options, self._validator.schema.bar_seconds)

    def _read(self, files: list[str], names: Sequence[str]) -> Download:
        return read_download(files, self.options, names, self._validator.schema.bar_seconds, self.warn)

    def _closed(self, batches: Iterable[list[Moment]]) -> Iterator[list[Moment]]:
        """Hold back a bar that is forming, until it comes again after its close, or a later one comes."""
        waiting: list[Moment] = []
        for batch in batches:
            closed: list[Moment] = []
            for moment in batch:
                if not waiting or moment.time >= waiting[0].time:
                    closed, waiting = closed + [x for x in waiting if x.time < moment.time], []
                if not self._validator.has_seen(moment.time) and self._validator.is_forming(moment.time):
                    waiting = [moment]
                else:
                    closed.append(moment)
            yield closed

    def _run(self, batches: Iterable[list[Moment]], compare: bool = False) -> None:
        """Answer each batch. With `compare`, the bars that are passed over have yet to be set against those it had."""
        if again := self.trader.undelivered:
            first, last = (json.loads(again[at])["time"] for at in (0, -1))
            self.warn(
                f"The last run stopped while it printed {counted(len(again), 'answer')}, from {first} to {last}, so "
                "they come again. Do not place an order twice."
            )
        self._save()
        self._deliver(list(map(json.loads, again)))
        latest, unwarned = -math.inf, self.trader.time is None and bool(self.state or self.account)
        for batch in batches:
            answers: list[dict[str, Any]] = []
            latest = max([latest, *(moment.time.timestamp() for moment in batch)])
            try:
                for moment in self._new(batch, compare):
                    answers += self._answer(moment)
                if unwarned and len(decided := [x for x in answers if _decides(x) and self._on_paper(x)]) > 1:
                    unwarned = False
                    self.warn(
                        f"A new account trades every bar on paper, from {decided[0]['time']} on. To start flat at the "
                        "latest bar, begin a new state and give the earlier bars as --history."
                    )
            except Exception:  # not Ctrl-C, which may come between a step and its answer: that batch is done again
                self._deliver(answers)
                raise
            self._deliver(answers)
        if self.skip_seen and -math.inf < latest < self._validator.seen:
            self.warn(f"Every bar was passed over, since the state is already at {self.trader.time}.")

    def _on_paper(self, answer: Mapping[str, Any]) -> bool:
        return self.account is None or answer["order"] is None

    def _new(self, batch: list[Moment], compare: bool) -> Iterator[Moment]:
        """The moments to answer. Those passed over are compared before the next is, so a split is found in time."""
        for seen, moments in groupby(batch, lambda x: self.skip_seen and self._validator.has_seen(x.time)):
            if not seen:
                yield from moments
            elif compare:
                self._validator.check_again({moment.time: moment.bars for moment in moments})

    def _deliver(self, answers: list[dict[str, Any]]) -> None:
        """The state is saved with the answers before they are printed, so a kill neither loses nor changes one."""
        if answers:
            self.trader.undelivered = tuple(map(json.dumps, answers))
            self._save()
            for line in self.trader.undelivered:
                self.write(line)
            self.trader.undelivered = ()
            self._save()

    def _answer(self, moment: Moment) -> list[dict[str, Any]]:
        trader, time, real = self.trader, moment.time, self._real(moment)
        seen = self._validator.has_seen(time)
        try:
            target = trader.step({symbol: bar | {"time": time} for symbol, bar in moment.bars.items()}, **real)
        except RefusedBar as error:
            if self.options.bad_bars == "drop":
                self.warn(f"{moment.where}{error} It was dropped.")
                return []
            way_out = "--skip-seen" if seen else "--bad-bars drop"
            raise DataError(f"{moment.where}{error} To pass over such bars, use {way_out}.") from None
        shown = {name: getattr(trader, name) for name in SHOWN}
        shown |= {"levels": trader.levels} if rests_orders(self._validator.market) else {}
        unplaced = {"order": None} if self.account and not real else {}  # it was made on paper, for a bar gone by
        return [{"time": time.isoformat(), "target": target} | shown | unplaced]

    def _real(self, moment: Moment) -> dict[str, Any]:
        """The real account at this bar's close, as arguments of `step`, if it is known."""
        if not self.account or (self.account.is_of_now and not moment.last):
            return {}
        self._validator.fix_symbols(moment.bars)
        return self.account.at(moment.bars, self.trader.held, self._validator.one_account)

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


def _decides(answer: Mapping[str, Any]) -> bool:
    return any(target is not None for target in by_symbol(answer["target"]).values())


def _batched(moments: Iterable[Moment]) -> Iterator[list[Moment]]:
    """In batches, with the last one marked."""
    marked = (x._replace(last=after is None) for x, after in pairwise(chain(moments, [None])) if x)
    return iter(lambda: list(islice(marked, BATCH)), [])


def _moments(instruments: Instruments) -> Iterator[Moment]:
    if not instruments:
        return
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
