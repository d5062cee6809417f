"""Which bars a trader can take next, and what to say of a feed that runs ahead, skips bars or changes its mind."""

import math
import sys
import time as clock
import traceback
import warnings
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from typing import TypeVar

import numpy as np
import pandas as pd

from btprep.data.bar_rules import COLUMNS
from btprep.data.holes import GAP, TradingCalendar
from btprep.data.instruments import (
    FEWEST_TO_JUDGE,
    SHORTEST_BAR,
    Instruments,
    all_times,
    is_lone,
    of_symbol,
    require_same_starts,
)
from btprep.data.io.options import option
from btprep.data.names import PRICES
from btprep.data.schema import DataSchema
from btprep.data.spacing import bar_size, epoch_seconds
from btprep.errors import BtprepWarning, DataError, counted
from btprep.layers.base import TIME
from btprep.live.inputs import frames_of
from btprep.live.recent import RecentBars, Revision, rows_of
from btprep.live.step import CompiledStep, RefusedBar, compiled_step_for
from btprep.live.symbols import SymbolLayout, symbols_to_trade
from btprep.market import Market, hours
from btprep.strategies.strategy import Strategy

BARS_TO_JUDGE = 32  # to notice that they are of another size than in training
LONG_GAP_SECONDS, LONG_GAP_BARS = 12 * hours.DAY, 5  # a gap that passes both is told of, whatever the calendar says
CLOCK_SKEW = 2.0  # seconds by which a feed's clock may be ahead, or a twentieth of a bar if that is less
JUMP = 1.9  # from a close to the next open, which is taken for a split

RESTATE = "trader.restate(bars) (--restate FILE)"

Given = TypeVar("Given")


class FeedValidator:
    """Knows the bars that a trader has had, and so which it can take next: their symbols, times and kind.

    Its checks change nothing, so a refused bar leaves no trace.
    """

    def __init__(
        self,
        strategy: Strategy,
        market: Market,
        schema: DataSchema | None,
        asked: Sequence[str] | None,
        all_closed: bool = False,
    ) -> None:
        """With no `schema`, as for a rule that has met no bars, it learns their size from their times."""
        self.strategy, self.market, self.asked = strategy, market, asked
        zoned = any(hours.read_session(text).zone for text in market.hours)
        self.schema, self._trained = schema or DataSchema(bar_seconds=0, zoned=zoned, absent=()), schema is not None
        self.first_times: tuple[float, ...] = ()  # in epoch seconds, kept only to learn that size
        self.compiled: CompiledStep | None = None  # until the first bars or a state show which symbols there are
        self.seen = -math.inf  # the last bar's time, in epoch seconds
        self.zoned: bool | None = None
        self.names: tuple[str, ...] = ()  # the last header that `btprep predict` read
        self.all_closed = all_closed
        self.recent = RecentBars({})
        self._starts: dict[int, float] = {}  # of the last bar of each asset, if they are side by side
        self._first_bars: dict[pd.Timestamp, list[float]] = {}

    @property
    def one_account(self) -> bool:
        return self.market.one_account

    @property
    def _side_by_side(self) -> bool:
        """Whether the assets share an account, or are compared with each other."""
        return self.one_account or any(each.features.cross_sectional for each in self.strategy.inputs.values())

    @property
    def needs_symbols(self) -> bool:
        """Whether bars must come by symbol."""
        if self.compiled:
            return not is_lone(self.compiled.layout.traded)
        market, borrows = self.market, any("." in name for name in self.strategy.columns)
        return bool(self.asked or market.one_account or market.symbols or borrows)

    def find_step(self, symbols: Collection[str]) -> CompiledStep:
        """The trader's compiled step, or the one that it would have if its first bars had these symbols."""
        return self.compiled or compiled_step_for(
            self.strategy, self.market, symbols_to_trade(self.market, self.asked, symbols)
        )

    def fix_symbols(self, symbols: Collection[str]) -> SymbolLayout:
        """Settle the symbols, for a caller who knows them all before any bar."""
        compiled = self.find_step(symbols)
        self.settle(compiled)
        return compiled.layout

    def settle(self, compiled: CompiledStep, recent: Mapping[str, np.ndarray] | None = None) -> None:
        """Keep to this step from now on. `recent` has the latest bars of a trader that it goes on from."""
        if not self.compiled:
            layout = compiled.layout
            own = {layout.symbols[at]: x for name, x in (recent or {}).items() if (at := layout.find(name)) is not None}
            self.compiled, self.recent = compiled, RecentBars(own, len(layout.symbols))

    def place(self, layout: SymbolLayout, bars_by_symbol: Mapping[str, Given | None]) -> dict[int, Given]:
        """The bars by row of the table. As in a backtest, others are passed over only if those to trade were named."""
        placed: dict[int, Given] = {}
        for symbol, given in bars_by_symbol.items():
            if (at := layout.find(symbol)) is not None:
                placed |= {} if given is None else {at: given}
            elif is_lone([symbol, *layout.traded]):
                form = "without a symbol" if symbol else "as {symbol: bar}"
                raise DataError(f"This trader's first bars came {form}, so all must.")
            elif not (self.asked or self.market.named_symbols):
                raise DataError(
                    f"This trader trades {', '.join(layout.traded)}, and has no place for {symbol!r}. Name every "
                    "symbol from the start, with agent.live(symbols=[...]) or --symbols."
                )
        return placed

    def check_series(self, layout: SymbolLayout, instruments: Instruments) -> dict[int, pd.DataFrame]:
        """A backtest's checks of many bars at once. Returns those that it reads and that have bars, placed."""
        frames = self.place(layout, {symbol: x for symbol, x in instruments.items() if len(x)})
        if traded := {layout.symbols[at]: x for at, x in frames.items() if at < len(layout.traded)}:
            if self._trained:
                self.schema.compare(traded.values(), self.strategy.columns_read)
            if self._side_by_side:
                try:
                    require_same_starts(traded)
                except DataError as error:
                    warnings.warn(str(error), BtprepWarning, stacklevel=3)
        return frames

    def check_time(
        self, layout: SymbolLayout, time: pd.Timestamp, rows: Collection[int], values: Mapping[int, list[float]] = {}
    ) -> None:
        """Check that bars of these rows of the table can come next, at this time, with these `values` if known."""
        zoned = time.tz is not None
        if self.zoned is None:
            hours.check_zones(self.market.hours, zoned)
            for each in self.strategy.inputs.values():
                each.features.require_zone(zoned)
        elif zoned != self.zoned:
            raise DataError(
                f"The time {time.isoformat()} has {'a' if zoned else 'no'} zone, unlike the trader's earlier bars. "
                "Write every time the same way."
            )
        if self.has_seen(time):
            last = self.timestamp(self.seen).isoformat()
            problem = "has been seen already" if time.timestamp() == self.seen else f"is before the last, at {last}"
            revisions = {at: self.recent.compare(layout.symbols[at], np.array([x]), PRICES) for at, x in values.items()}
            revised = {at: revision for at, revision in revisions.items() if revision}
            self.refuse_splits(layout, revised)
            changes = "".join(f", and {self._change(revision)}" for revision in revised.values())
            raise RefusedBar(f"The bar at {time.isoformat()} {problem}{changes}. Give each closed bar once, in order.")
        if self._starts:
            self._check_start(layout, time, [at for at in rows if at < len(layout.traded)])

    def has_seen(self, time: pd.Timestamp) -> bool:
        return time.timestamp() <= self.seen and (time.tz is not None) == self.zoned

    def new_bars(self, instruments: Instruments) -> Instruments:
        """Those that it has not seen. Where the zones disagree that is all of them, for `check_time` to refuse."""
        return {
            symbol: x[epoch_seconds(x.index) > self.seen] if (x.index.tz is not None) == self.zoned else x
            for symbol, x in instruments.items()
        }

    def is_forming(self, time: pd.Timestamp, fetched: Sequence[float] = (), later: Sequence[float] = ()) -> bool:
        """Whether the bar at `time` is known not to have closed, now or when it was `fetched`. If so, it says so.

        `later` has the times of bars yet to be taken, for a trader that has to learn their size.
        """
        size = self.bar_seconds(later or [time.timestamp()])
        if time.tz is None or size >= hours.DAY or not (end := self._end_if_open(time, size, *fetched)):
            return False
        _warn(
            f"The bar at {time.isoformat()} is held back, as it was still forming when it was fetched. Fetch it again "
            f"from {_at(end, True).isoformat()}. If your feed sends only closed bars, set {option('all_closed')}."
        )
        return True

    def closed_bars(self, instruments: Instruments, fetched: Sequence[float] = ()) -> Instruments:
        """The bars, less those of the last time if they are new and still forming."""
        longest = max(instruments.values(), key=len)
        if not len(longest):
            return instruments
        last = max(x.index[-1] for x in instruments.values() if len(x))
        later = [x for x in epoch_seconds(longest.index[-BARS_TO_JUDGE:]).tolist() if x > self.seen]
        if self.has_seen(last) or not self.is_forming(last, fetched, later):
            return instruments
        return {symbol: x[x.index < last] for symbol, x in instruments.items()}

    def check_again(self, moments: Mapping[pd.Timestamp, Mapping[str, Mapping[str, float]]]) -> None:
        """`check_seen`, for bars that came a time at a time."""
        if self.compiled and moments:
            frames = frames_of(moments)
            self.check_seen(self.compiled.layout, self.place(self.compiled.layout, frames))

    def revisions(self, layout: SymbolLayout, frames: Mapping[int, pd.DataFrame]) -> dict[int, Revision]:
        """How these bars differ from those that it has had at the same times, by row of the table."""
        found = {}
        for at, bars in frames.items():
            symbol = layout.symbols[at]
            if (last := self.recent.last(symbol)) and (bars.index.tz is not None) == self.zoned:
                again = bars[: np.searchsorted(epoch_seconds(bars.index), last[0], side="right")]
                found[at] = self.recent.compare(symbol, rows_of(again), {*PRICES, *layout.needs[at]})
        return {at: revision for at, revision in found.items() if revision}

    def refuse_splits(self, layout: SymbolLayout, revisions: Mapping[int, Revision]) -> None:
        for at, revision in revisions.items():
            if revision.ratio != 1:
                raise DataError(
                    f"The bars{of_symbol(layout.symbols[at])} that the trader has had now come at {revision.ratio:.6g} "
                    f"times their prices, as after a split: {self._change(revision)}. To carry the account over, with "
                    f"{1 / revision.ratio:.6g} units for each, give the restated history to {RESTATE}."
                )

    def check_seen(self, layout: SymbolLayout, frames: Mapping[int, pd.DataFrame]) -> None:
        """Refuse bars that come again at another scale. Tell of any other change once, and remember the new values."""
        revisions = self.revisions(layout, frames)
        self.refuse_splits(layout, revisions)
        for at, revision in revisions.items():
            _warn(
                f"{counted(len(revision.times), 'bar')}{of_symbol(layout.symbols[at])} came again with other values: "
                f"{self._change(revision)}. What was decided stands, and the features keep the old values unless you "
                f"give the revised history to {RESTATE}."
            )
        for at, revision in revisions.items():
            revised = frames[at][np.isin(epoch_seconds(frames[at].index), revision.times)]
            self.recent.add(layout.symbols[at], rows_of(revised).tolist())

    def check_restated(self, layout: SymbolLayout, frames: Mapping[int, pd.DataFrame]) -> None:
        """Check that the features can start again on these bars, and be where they are now by the end of them."""
        for at, symbol in enumerate(layout.symbols):
            last, bars = self.recent.last(symbol), frames.get(at, ())
            if last and last[0] not in (epoch_seconds(frames[at].index[-1:]) if len(bars) else ()):
                raise DataError(
                    f"The restated history{of_symbol(symbol)} lacks the trader's last bar, at "
                    f"{self.timestamp(last[0]).isoformat()}. Give one that reaches it, with times written as before."
                )
        count, needed = len(all_times(frames.values())) if frames else 0, max(self.strategy.warmup, 1)
        if count < needed:
            raise DataError(
                f"The restated history has {counted(count, 'bar')} up to the trader's last, but the features need "
                f"{needed:,} to warm up. Give a longer one."
            )

    def warn_of_oddities(self, layout: SymbolLayout, time: pd.Timestamp, rows: Mapping[int, list[float]]) -> None:
        """Warn of bars that may be forming, follow a hole or a split, or are of another kind than in training."""
        self.warn_if_open(time)
        for at, row in rows.items():
            self.warn_of_breaks(layout.symbols[at], [row])
        if self._trained and len(self._first_bars) < BARS_TO_JUDGE and 0 in rows:
            self._first_bars[time if time.tz is None else time.tz_convert("UTC")] = rows[0][1:]
            if len(self._first_bars) == BARS_TO_JUDGE:
                frame = pd.DataFrame(list(self._first_bars.values()), list(self._first_bars), COLUMNS)
                self.schema.compare([frame], {TIME} & {*self.strategy.columns_read})

    def warn_if_open(self, time: pd.Timestamp) -> None:
        """A time with no zone may be in UTC or on this machine's clock, so either reading draws the warning."""
        size, now = self.schema.bar_seconds, clock.time()
        if abs(now - time.timestamp()) > size + hours.DAY:
            return
        local = [] if time.tz else [now + clock.localtime(now).tm_gmtoff]
        if self._end_if_open(time, size, *local):
            _warn(
                f"The bar at {time.isoformat()} may still be forming, but is taken as closed. Give each bar only once "
                f"it has closed. If you do, set {option('all_closed')}."
            )

    def warn_of_breaks(self, symbol: str, rows: Sequence[list[float]]) -> None:
        """Warn of holes and splits among a symbol's next bars, which are rows as `RecentBars` holds them."""
        last, size = self.recent.last(symbol), self.schema.bar_seconds
        if not last or last[0] > self.seen:  # an agent that has taken over is still warming up
            return
        for row in rows:
            if size and row[0] - last[0] > GAP * size:
                self._warn_of_hole(symbol, last[0], row[0])
            if not 1 / JUMP < row[1] / last[4] < JUMP:
                _warn(
                    f"The bar{of_symbol(symbol)} at {self.timestamp(row[0]).isoformat()} opens at {row[1]:g}, after a "
                    f"close of {last[4]:g}. If that is a split, the features and a paper account have taken it for a "
                    "real move. Start a new trader on prices that are adjusted for it."
                )
            last = row

    def note(self, layout: SymbolLayout, time: pd.Timestamp, rows: Mapping[int, list[list[float]]]) -> None:
        """Note that bars up to this time have been taken: for some rows of the table, as `RecentBars` holds them."""
        self.seen, self.zoned = time.timestamp(), time.tz is not None
        for at, own in rows.items():
            self.recent.add(layout.symbols[at], own)
            if self._side_by_side and at < len(layout.traded):
                self._starts[at] = own[-1][0]

    def bar_seconds(self, later: Sequence[float]) -> float:
        """The size of its bars once those at the `later` times have come, or 0 if that is not yet known."""
        if self._trained or len(self.first_times) == BARS_TO_JUDGE:
            return self.schema.bar_seconds
        times = pd.to_datetime([*self.first_times, *later][-BARS_TO_JUDGE:], unit="s").round("us")
        return bar_size(pd.DataFrame(index=times)).total_seconds() if len(times) > 1 else 0.0

    def learn_size(self, later: Sequence[float]) -> None:
        """Note the times of bars that have been taken, while it has too few to know their size."""
        if not self._trained and len(self.first_times) < BARS_TO_JUDGE:
            self.schema = self.schema.model_copy(update={"bar_seconds": self.bar_seconds(later)})
            self.first_times = (*self.first_times, *later)[-BARS_TO_JUDGE:]

    def timestamp(self, seconds: float) -> pd.Timestamp:
        return _at(seconds, bool(self.zoned))

    def _end_if_open(self, time: pd.Timestamp, size: float, *others: float) -> float | None:
        """When the bar closes, if it is open now or at any of the `others` moments. The end of the hours closes it."""
        start, skew = time.timestamp(), min(CLOCK_SKEW, size / 20)
        end = start + size
        moments = [x + skew for x in (clock.time(), *others) if start <= x + skew < end and not self.all_closed]
        if moments and self.market.hours:
            closing = hours.ends(self.market.hours, np.array([end - 1e-3])).item()
            end = closing if start < closing < end else end
        return end if any(moment < end for moment in moments) else None

    def _change(self, revision: Revision) -> str:
        time = self.timestamp(revision.times[-1]).isoformat()
        return f"the {revision.column} at {time} was {revision.before:.10g} and is {revision.after:.10g}"

    def _warn_of_hole(self, symbol: str, before: float, after: float) -> None:
        size, calendar = self.schema.bar_seconds, self._calendar(symbol)
        count = calendar.missing(np.array([before]), np.array([after]), size).item() if calendar else 0
        long = after - before > max(LONG_GAP_SECONDS, LONG_GAP_BARS * size)
        if count or long:
            missing = f", with {counted(count, 'bar')} missing" if count else ""
            _warn(
                f"The bar{of_symbol(symbol)} at {self.timestamp(after).isoformat()} comes {'long ' * long}after the "
                f"last, at {self.timestamp(before).isoformat()}{missing}. The features take it for the very next, and "
                "no earlier bar can follow it."
            )

    def _calendar(self, symbol: str) -> TradingCalendar | None:
        """That of training, or else what the symbol's recent bars show."""
        calendars = self.schema.calendars if self.schema.zoned == self.zoned else {}
        if symbol in calendars or (len(calendars) == 1 and is_lone([symbol, *calendars])):
            return calendars.get(symbol) or next(iter(calendars.values()))
        times = self.recent.of(symbol)[:, 0]
        return TradingCalendar.of(times, self.schema.bar_seconds) if len(times) >= FEWEST_TO_JUDGE else None

    def _check_start(self, layout: SymbolLayout, time: pd.Timestamp, assets: list[int]) -> None:
        """`require_same_starts`, for one time. It only warns, as a trader with positions should go on answering."""
        last, start = max(self._starts.items(), key=lambda item: item[1])
        early = time.timestamp() - start < SHORTEST_BAR * self.schema.bar_seconds
        if early and assets and all(self._starts.get(at) != start for at in assets):
            _warn(
                f"A bar of {layout.symbols[assets[0]]} opens during that of {layout.symbols[last]}, so they cannot "
                "be set side by side. Give bars of one period the same time, in one step."
            )


def _at(seconds: float, zoned: bool) -> pd.Timestamp:
    return pd.Timestamp(round(seconds * 1e6), unit="us", tz="UTC" if zoned else None)


def _warn(message: str) -> None:
    """Warn at the line that called the trader, however deep the check lies."""
    names = (frame.f_globals.get("__package__") for frame, _ in traceback.walk_stack(sys._getframe()))
    warnings.warn(message, BtprepWarning, stacklevel=1 + len(list(takewhile(lambda name: name == __package__, names))))
