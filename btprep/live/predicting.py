"""The work of `btprep predict`: bars from files or a pipe go through a trader, and each time gets an answer."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd

from btprep.data.adjusting import as_traded
from btprep.data.calendar import DAY, epoch_seconds
from btprep.data.instruments import ONE_INSTRUMENT, Instruments, all_times, as_given, by_symbol, is_lone, of_symbol
from btprep.data.io.format import Format
from btprep.data.io.options import ReadOptions, option
from btprep.data.io.pipe import ORIGIN, Line, Pipe
from btprep.data.names import PRICES, identifier
from btprep.errors import ConfigError, DataError, counted, quoted, suggest, warn
from btprep.live.doubts import CLOSE, confirms_jump
from btprep.live.downloads import Download, offset_to_start, read_download
from btprep.live.inputs import frames_of
from btprep.live.model import RefusedBar
from btprep.live.trader import Trader
from btprep.market.state import rests_orders

BATCH = 1024  # bars of a file from one save to the next
SHOWN = "wanted", "equity", "held", "order", "halted"  # of the trader, in each answer

Figure: TypeAlias = float | dict[str, float] | str  # text is the name of a column
BarsBySymbol: TypeAlias = Mapping[str, Mapping[str, float]]  # those of one time


class Moment(NamedTuple):
    """The bars of one time, by symbol."""

    where: str  # to put before an error
    time: pd.Timestamp
    bars: dict[str, dict[str, float]]
    last: bool = False  # whether it is the last of the input so far
    confirmed_jumps: Collection[str] = ()  # the symbols whose jump to this bar their next one confirms


@dataclass(frozen=True)
class RealAccount:
    """Says where to find the `units`, `equity` and any `entry` of a real account: in numbers, or in columns."""

    figures: Mapping[str, Figure]

    @classmethod
    def from_flags(cls, **flags: str | None) -> Self | None:
        figures = {name: _parse_figure(name, text) for name, text in flags.items() if text is not None}
        if figures and not {"units", "equity"} <= figures.keys():
            raise ConfigError("A real account needs both --units and --equity, as a position is one over the other.")
        return cls(figures) if figures else None

    @property
    def is_for_last_bar(self) -> bool:
        """Whether any figure is a number, which can be true only of the last bar."""
        return not all(isinstance(figure, str) for figure in self.figures.values())

    def at(self, bars: BarsBySymbol, held: Any, one_account: bool) -> dict[str, Any]:
        """Return the account's arguments for the step on these bars, or none if their cells are blank.

        `held` has the trader's own units, which stand in for a symbol that has no bar.
        """
        held = by_symbol(held)
        cells = {name: _column_values(name, x, bars, held) for name, x in self.figures.items() if isinstance(x, str)}
        needed = [x for name in ("units", "equity") for x in cells.get(name, {}).values()]
        if needed and all(map(math.isnan, needed)):
            return {}
        found: dict[str, Any] = dict(self.figures)
        for name, own in cells.items():
            found[name] = (held if name == "units" else dict.fromkeys(held, math.nan)) | own
        if one_account and "equity" in cells:
            found["equity"] = next((x for x in cells["equity"].values() if not math.isnan(x)), math.nan)
        return found


@dataclass
class Predictor:
    """Feeds a `trader`, gives each answer to `write` as a line of JSON, and saves its `state` as it goes."""

    trader: Trader
    state: Path | None
    options: ReadOptions
    skip_seen: bool
    write: Callable[[str], None]
    account: RealAccount | None = None
    confirm: bool = False  # whether to believe the last bar, whatever its prices

    def restate(self, files: list[str]) -> None:
        """Call `Trader.restate`, unless the trader is past these bars and agrees with them, as on a second run."""
        feed, history = self.trader.feed, self._read(files, known=())
        if layout := self.trader._layout:
            if history.end < feed.seen and not feed.revisions(layout, layout.place(history.instruments)):
                warn("The bars of --restate end before the trader's last, and change none that it remembers.")
            else:
                self.trader.restate(history.instruments)

    def change_symbols(self, add: Sequence[str], remove: Sequence[str], sources: Sequence[list[str]]) -> None:
        """Add and remove symbols, unless that is done already. Each of the `sources` is some files with history."""
        if not (layout := self.trader._layout):  # its first bars will settle them
            return
        for symbol in [symbol for symbol in remove if symbol not in layout.removed]:
            self.trader.remove(symbol)
        if new := [symbol for symbol in add if symbol not in layout.traded or symbol in layout.removed]:
            downloads = [self._read(files, self.trader.notes.formats).instruments for files in sources if files]
            for symbol in new:
                if not (history := next((bars for bars in downloads if symbol in bars), None)):
                    warn(f"No file has earlier bars of {symbol}, so it warms up on those to come.")
                self.trader.add(symbol, history)

    def catch_up(self, files: list[str]) -> None:
        """Warm up on those of the bars that are new to the trader, so that one command serves every restart."""
        feed, notes = self.trader.feed, self.trader.notes
        history = self._read(files, known=())
        new = feed.closed_bars(feed.new_bars(history.instruments), history.written)
        if any(map(len, new.values())):
            self._compare(history.instruments, files)
        self.trader.warm_up(new)
        notes.formats = notes.formats or tuple(Format(names=x.names) for x in history.formats if any(x.names))

    def run_files(self, files: list[str]) -> None:
        """Answer each bar of some files. Stand-ins for absent columns are left out, for the trader to judge."""
        trader, feed = self.trader, self.trader.feed
        download = self._read(files, trader.notes.formats)
        layout = trader._fix_symbols(download.instruments)
        feed.check_series(layout, layout.place(download.instruments))
        instruments = feed.closed_bars(download.instruments, download.written)
        self._compare(download.instruments, files)
        trader.notes.formats = download.formats
        if self.skip_seen and (last := trader.time) and feed.seen < last.timestamp():  # it has taken over
            earlier = {symbol: x[epoch_seconds(x.index) <= last.timestamp()] for symbol, x in instruments.items()}
            trader.warm_up(feed.new_bars(earlier))
        given = download.given | set(PRICES if self.options.resample else ())  # a bar made of trades has all four
        if "adj_close" in given or "raw_close" in given or self.options.adjusted is False:
            given.add("raw_close")
        else:  # events and rolls are applied bar by bar, as this download may begin with one
            instruments = {symbol: as_traded(x) for symbol, x in instruments.items()}
        wanted = {
            symbol: x[[name for name in x if name in given]]
            for symbol, x in instruments.items()
            if layout.find(symbol) in layout.active
        }
        self._run(_batched(_moments(wanted, self._confirmed_jumps(wanted))))

    def run_pipe(self, chunks: Iterable[bytes]) -> None:
        """Answer each bar of a stream of text, as it arrives."""
        pipe = Pipe(self.options, warn, self.trader.notes.formats, daily=self.trader.feed.schema.bar_seconds >= DAY)

        def batches() -> Iterator[list[Line]]:
            for lines in pipe.read(chunks):
                self.trader.notes.formats = pipe.formats
                yield lines

        gathered = self._by_time(batches()) if self.options.all_symbols else _one_by_one(batches())
        moments = self._closed(list(map(self._moment_of, batch)) for batch in gathered)
        if self.account and self.account.is_for_last_bar:
            moments = iter([list(chain.from_iterable(moments))])
        self._run(chain.from_iterable(map(_batched, moments)), compare=True)

    def _moment_of(self, lines: list[Line]) -> Moment:
        time = self.trader._restamp(lines[0].time - offset_to_start(self.options, self.trader.feed.schema.bar_seconds))
        return Moment(f"{ORIGIN}, line {lines[0].number}: ", time, {line.symbol: line.values for line in lines})

    def _read(self, files: list[str], known: Sequence[Format]) -> Download:
        download = self._read_quietly(files, known, self.options)
        for message in download.warnings:
            warn(message)
        return download

    def _read_quietly(self, files: list[str], known: Sequence[Format], options: ReadOptions) -> Download:
        """Read some files. With --bad-bars drop, leave out bars in the future."""
        feed = self.trader.feed
        download = read_download(files, options, known, feed.schema.bar_seconds, self.trader.time)
        for symbol, bars in download.instruments.items() if options.bad_bars == "drop" else ():
            if (future := epoch_seconds(bars.index) > feed.horizon(bars.index.tz is not None)).any():
                dropped = f"Dropped {counted(future.sum(), 'bar')} in the future, from {bars.index[future][0]}."
                download.warnings.append(dropped)
                download.instruments[symbol] = bars[~future]
        return download

    def _compare(self, instruments: Instruments, files: list[str]) -> None:
        """Check the bars of some files for revisions of those that the trader has had."""
        try:
            self.trader._compare(instruments)
        except DataError:  # the reader drops a split that the prices do not show, as in a history restated for it
            if self.options.adjusted is False:
                raise
            options = self.options.model_copy(update={"adjusted": False})
            plain = self._read_quietly(files, self.trader.notes.formats, options)
            announcing = {
                symbol: x.rename(columns=lambda name: name.removeprefix("announced_"))
                for symbol, x in plain.instruments.items()
            }
            self.trader._compare(instruments, announcing)

    def _confirmed_jumps(self, instruments: Instruments) -> dict[pd.Timestamp, list[str]]:
        """Find the jumps that a later bar of the same download confirms already, as symbols by time."""
        found: dict[pd.Timestamp, list[str]] = {}
        for symbol, bars in instruments.items():
            last, closes = self.trader.feed.recent.last(symbol), bars["close"].to_numpy()
            earlier = np.r_[last[1 + CLOSE] if last else np.nan, closes][: len(closes) - 1]
            for time in bars.index[:-1][confirms_jump(earlier, closes[:-1], closes[1:])] if len(bars) else ():
                found.setdefault(time, []).append(symbol)
        return found

    def _closed(self, batches: Iterable[list[Moment]]) -> Iterator[list[Moment]]:
        """Hold back a bar that is forming, until it comes again after its close, or a later one does."""
        feed, waiting = self.trader.feed, dict[pd.Timestamp, Moment]()
        for batch in batches:
            closed: list[Moment] = []
            for moment in batch:
                time = moment.time
                if feed.has_seen(time) or time.timestamp() > feed.horizon(time.tz is not None):
                    closed.append(moment)  # to be passed over or refused
                    continue
                waiting.pop(time, None)
                over = [x for x in waiting if x.timestamp() < time.timestamp() and not feed.forming_until(x)]
                closed += map(waiting.pop, over)
                if feed.is_forming(time):
                    waiting[time] = moment
                else:
                    closed.append(moment)
            yield closed

    def _run(self, batches: Iterable[list[Moment]], compare: bool = False) -> None:
        """Answer each batch. With `compare`, check the bars that are passed over for revisions too."""
        if again := list(map(json.loads, self.trader.notes.undelivered)):
            warn(
                f"The last run stopped while it printed {counted(len(again), 'answer')}, from {again[0]['time']} to "
                f"{again[-1]['time']}, so they come again. Do not place an order twice."
            )
        self._save()
        if not self.account:
            self._deliver(again)
            again = []
        latest, new_account = -math.inf, self.trader.time is None and bool(self.state or self.account)
        for batch in batches:
            answers: list[dict[str, Any]] = []
            latest = max([latest, *(moment.time.timestamp() for moment in batch)])
            try:
                for moment in self._to_answer(batch, compare):
                    self._answer(moment, answers)
                if new_account and len(decided := list(filter(self._decides_on_paper, answers))) > 1:
                    new_account = False  # so that it is said once
                    warn(
                        f"A new account trades every bar on paper, from {decided[0]['time']} on. To start flat at the "
                        "latest bar, begin a new state and give the earlier bars as --history."
                    )
            except Exception:  # not Ctrl-C, which may come between a step and its answer: that batch is done again
                self._deliver(answers, superseded=again)
                raise
            self._deliver(answers, superseded=again)
            again = [] if answers else again
        self._deliver(self._still_due(again))
        if self.skip_seen and -math.inf < latest < self.trader.feed.seen:
            warn(f"Every bar was passed over, since the state is already at {self.trader.time}.")

    def _still_due(self, again: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Cut the orders of a real account's undelivered answers down to what its units now show to be unfilled."""
        units = self.account and self.account.figures["units"]
        if not again or again[-1]["order"] is None or not isinstance(units, float | dict):
            return again
        last = again[-1]
        order, wanted = by_symbol(last["order"]), by_symbol(last["wanted"])
        now = units if isinstance(units, dict) else dict.fromkeys(order, units)
        due = {
            name: float(np.clip(wanted[name] - now.get(name, wanted[name]), min(x, 0), max(x, 0)))
            for name, x in order.items()
        }
        return [*again[:-1], last | {"order": as_given(due)}]

    def _decides_on_paper(self, answer: Mapping[str, Any]) -> bool:
        decides = any(target is not None for target in by_symbol(answer["target"]).values())
        return decides and (self.account is None or answer["order"] is None)

    def _to_answer(self, batch: list[Moment], compare: bool) -> Iterator[Moment]:
        """Yield the moments to answer. Those passed over are compared first, so that a split is found in time."""
        for seen, moments in groupby(batch, self._is_passed_over):
            if not seen:
                yield from moments
            elif compare:
                self.trader._compare(frames_of({moment.time: moment.bars for moment in moments}))

    def _is_passed_over(self, moment: Moment) -> bool:
        if not (self.skip_seen and self.trader.feed.has_seen(moment.time)):
            return False
        return not (self.confirm and moment.last and moment.time == self.trader.time and self.trader._may_repeat)

    def _deliver(self, answers: list[dict[str, Any]], superseded: Sequence[dict[str, Any]] = ()) -> None:
        """Print the answers, after any earlier ones whose orders they replace.

        The state is saved with them before they are printed, so a kill neither loses nor changes one.
        """
        if not answers:
            return
        notes, printed = self.trader.notes, 0
        notes.undelivered = tuple(map(json.dumps, [*(x | {"order": None} for x in superseded), *answers]))
        self._save()
        try:
            for line in notes.undelivered:
                self.write(line)
                printed += 1
        finally:
            notes.undelivered = notes.undelivered[printed:]
            self._save()

    def _answer(self, moment: Moment, answers: list[dict[str, Any]]) -> None:
        """Step the trader, and add its answer to those that are yet to be printed."""
        trader, time, real = self.trader, moment.time, self._account_at(moment)
        seen, confirm = trader.feed.has_seen(time), self.confirm and moment.last
        bars = {symbol: bar | {"time": time} for symbol, bar in moment.bars.items()}
        try:
            target = trader.step(bars, **real, confirm=confirm or (() if real else moment.confirmed_jumps))
        except RefusedBar as error:
            if self.options.bad_bars == "drop":
                warn(f"{moment.where}{error} It was dropped.")
                return
            way_out = "--skip-seen" if seen else "--bad-bars drop"
            raise DataError(f"{moment.where}{error} To pass over such bars, use {way_out}.") from None
        self.confirm &= not confirm
        answer = {"time": time.isoformat(), "target": target} | {name: getattr(trader, name) for name in SHOWN}
        answer |= {"levels": trader.levels} if rests_orders(trader.model.market) else {}
        answer |= {"doubted": doubted} if (doubted := trader.doubted) else {}
        if self.account and not (real and moment.last):  # its bar has gone by, and the last answer has all that is due
            trader._withdraw()
            answer["order"] = None
        answers.append(answer)

    def _account_at(self, moment: Moment) -> dict[str, Any]:
        """Return the real account at this bar's close as arguments of `step`, or none if it is not known."""
        if not self.account or (self.account.is_for_last_bar and not moment.last):
            return {}
        self.trader._fix_symbols(moment.bars)
        return self.account.at(moment.bars, self.trader.held, self.trader.model.market.one_account)

    def _by_time(self, batches: Iterable[list[Line]]) -> Iterator[list[list[Line]]]:
        """Group the lines by time. A group ends once every symbol's bar has come, or else at the next time's first."""
        layout = self.trader._fix_symbols(self.trader.feed.schema.named_symbols)
        waiting: dict[int, Line] = {}
        for batch in batches:
            whole: list[list[Line]] = []
            for line in batch:
                for at in layout.place({line.symbol: line}):
                    if at in waiting or any(other.time != line.time for other in waiting.values()):
                        whole, waiting = [*whole, [*waiting.values()]], {}
                    waiting[at] = line
                    if len(waiting) == len(layout.active):
                        whole, waiting = [*whole, [*waiting.values()]], {}
            yield whole
        yield [[*waiting.values()]] if waiting else []

    def _save(self) -> None:
        if self.state:
            self.trader.save(self.state)


def needs_symbols(trader: Trader, asked: Sequence[str] | None) -> bool:
    """Whether a trader's bars must come by symbol."""
    if trader._layout:
        return not is_lone(trader._layout.traded)
    market = trader.model.market
    return bool(
        asked or trader.model.symbols or market.one_account or market.symbols or trader.model.requirements.reads_others
    )


def _batched(moments: Iterable[Moment]) -> Iterator[list[Moment]]:
    """Cut the moments into batches, and mark the last moment."""
    marked = (x._replace(last=after is None) for x, after in pairwise(chain(moments, [None])) if x)
    return iter(lambda: list(islice(marked, BATCH)), [])


def _moments(instruments: Instruments, confirmed_jumps: Mapping[pd.Timestamp, Collection[str]]) -> Iterator[Moment]:
    """Yield the instruments' bars one time after another, without holding them all as dicts."""
    if not instruments:
        return
    rows = {symbol: bars.itertuples(name=None) for symbol, bars in instruments.items()}
    names = {symbol: list(bars.columns) for symbol, bars in instruments.items()}
    upcoming = {symbol: next(own, None) for symbol, own in rows.items()}
    for time in all_times(instruments.values()):
        due = {symbol: row[1:] for symbol, row in upcoming.items() if row and row[0] == time}
        upcoming |= {symbol: next(rows[symbol], None) for symbol in due}
        bars = {symbol: dict(zip(names[symbol], row, strict=True)) for symbol, row in due.items()}
        yield Moment("", time, bars, confirmed_jumps=confirmed_jumps.get(time, ()))


def _one_by_one(batches: Iterable[list[Line]]) -> Iterator[list[list[Line]]]:
    """Make a group of each line, for a lone instrument. Refuse a second symbol."""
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


def _column_values(flag: str, column: str, bars: BarsBySymbol, traded: Mapping[str, float]) -> dict[str, float]:
    name = identifier(column)
    for symbol, bar in bars.items():
        if symbol in traded and name not in bar:
            raise DataError(
                f"--{flag} is {quoted(column)}, which is neither a number nor a column of the bars{of_symbol(symbol)}. "
                f"{suggest(name, bar)}"
            )
    return {symbol: bar[name] for symbol, bar in bars.items() if symbol in traded}


def _parse_figure(flag: str, text: str) -> Figure:
    """Read "12.5", "eth=2,btc=-1" or the name of a column."""
    if not text.strip():
        raise ConfigError(f"--{flag} is empty, as if the broker had not answered. Give a number or a column's name.")
    try:
        if "=" not in text:
            return float(text)
        return {symbol.strip(): float(number) for symbol, _, number in (x.rpartition("=") for x in text.split(","))}
    except ValueError:
        if "=" in text:
            raise ConfigError(f"--{flag} cannot be {quoted(text)}. Write pairs such as eth=2,btc=-0.5.") from None
        return text
