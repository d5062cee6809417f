"""Checks the times of a trader's bars: which have closed, which may come next, and which have been revised."""

import math
import time as clock
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from btprep.data.bar_rules import COLUMNS
from btprep.data.calendar import DAY, GAP, TradingCalendar, bar_size, epoch_seconds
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
from btprep.errors import DataError, counted, warn
from btprep.live.doubts import RESTATE
from btprep.live.events import explained_ratio
from btprep.live.model import RefusedBar, TradingModel
from btprep.live.recent import RecentBars, Revision, Rows, rows_of
from btprep.live.symbols import TIME, Frames, SymbolLayout
from btprep.market import hours

BARS_TO_JUDGE = 32  # enough to learn the size of the bars, or to notice that it differs from training
LONG_GAP_SECONDS, LONG_GAP_BARS = 12 * DAY, 5  # a gap longer than both gets a warning, whatever the calendar says
CLOCK_SKEW = 2.0  # seconds before its end at which a bar counts as closed, or a twentieth of a bar if that is less
MOST_AHEAD = 60.0  # seconds by which a bar's start may be ahead of this machine's clock
FURTHEST_ZONE = 14 * 3600.0  # seconds by which a time with no zone may be ahead of UTC


class Feed:
    """The times and the latest values of the bars that a trader has had. Only `record` and `revise` change it."""

    def __init__(self, model: TradingModel, all_closed: bool) -> None:
        """Start with no bars. If the model has no schema, the size of the bars is learnt from their times."""
        self._model, self._hours = model, model.market.hours
        zoned = any(hours.read_session(text).zone for text in self._hours)
        self.schema = model.schema or DataSchema(bar_seconds=0, zoned=zoned, absent=())
        self.all_closed = all_closed
        self.historical = False  # if so, as in a Cerebro's backtest, its bars may have any dates
        self.first_times: tuple[float, ...] = ()  # in epoch seconds, kept only to learn that size
        self.seen = -math.inf  # the last bar's time, in epoch seconds
        self.zoned: bool | None = None
        self.recent = RecentBars({})
        self._side_by_side = model.market.one_account or model.requirements.cross_sectional
        self._starts: dict[str, float] = {}  # of the last bar of each asset, if they are side by side
        self._first_bars: dict[float, list[float]] = {}  # by time, to compare with the bars of training

    def timestamp(self, seconds: float) -> pd.Timestamp:
        return _timestamp(seconds, bool(self.zoned))

    def has_seen(self, time: pd.Timestamp) -> bool:
        return time.timestamp() <= self.seen and (time.tz is not None) == self.zoned

    def new_bars(self, instruments: Instruments) -> Instruments:
        """Pick out the bars after the last one seen. If the zones disagree, keep all for `check` to refuse."""
        return {
            symbol: x[epoch_seconds(x.index) > self.seen] if (x.index.tz is not None) == self.zoned else x
            for symbol, x in instruments.items()
        }

    def bar_seconds(self, later: Sequence[float]) -> float:
        """Return the size of the bars once those at the `later` times have come, or 0 if it is not yet known."""
        if self._model.schema or len(self.first_times) == BARS_TO_JUDGE:
            return self.schema.bar_seconds
        times = pd.to_datetime(sorted({*self.first_times, *later})[-BARS_TO_JUDGE:], unit="s").round("us")
        return bar_size(pd.DataFrame(index=times)).total_seconds() if len(times) > 1 else 0.0

    def horizon(self, zoned: bool) -> float:
        """Return the latest time at which a bar can have started, in epoch seconds."""
        return math.inf if self.historical else clock.time() + MOST_AHEAD + FURTHEST_ZONE * (not zoned)

    def refuse_future(self, time: pd.Timestamp) -> None:
        if time.timestamp() > self.horizon(time.tz is not None):
            now = _timestamp(clock.time() // 1, zoned=True)
            raise RefusedBar(
                f"The bar at {time.isoformat()} starts in the future: it is {now.isoformat()} now. Check its date, "
                "the zone of the feed's times, and this machine's clock."
            )

    def forming_until(self, time: pd.Timestamp, fetched: Sequence[float] = (), size: float = 0.0) -> float | None:
        """Return when the bar at `time` closes, if it is known not to have: now, or when it was `fetched`.

        Within a day, a time with no zone does not show that. For a longer bar, both clocks must say that it is over.
        """
        size = size or self.bar_seconds([time.timestamp()])
        if time.tz is None and size < DAY:
            return None
        return self._end_if_open(time, size, fetched, earliest=-math.inf)

    def is_forming(self, time: pd.Timestamp, fetched: Sequence[float] = (), size: float = 0.0) -> bool:
        """Whether the bar at `time` is still forming and must be held back. If so, warn of that."""
        if end := self.forming_until(time, fetched, size):
            closes = _timestamp(end, time.tz is not None)
            warn(
                f"The bar at {time.isoformat()} is held back, as it was still forming when it was fetched. Fetch it "
                f"again from {closes.isoformat()}. If it has closed, set {option('all_closed')}."
            )
        return bool(end)

    def closed_bars(self, instruments: Instruments, fetched: Sequence[float] = ()) -> Instruments:
        """Leave out the new bars that are still forming, and refuse any from the future."""
        ends = {time for x in instruments.values() for time in x.index[-2:] if not self.has_seen(time)}
        if not ends:
            return instruments
        self.refuse_future(max(ends))
        longest = epoch_seconds(max(instruments.values(), key=len).index[-BARS_TO_JUDGE:])
        size = self.bar_seconds(longest[longest > self.seen].tolist())
        forming = [time for time in ends if self.is_forming(time, fetched, size)]
        return {symbol: x[x.index < min(forming)] for symbol, x in instruments.items()} if forming else instruments

    def check_series(self, layout: SymbolLayout, frames: Frames) -> None:
        """Make a backtest's checks of many bars at once."""
        if traded := {layout.symbols[at]: x for at, x in frames.items() if at < len(layout.traded)}:
            if self._model.schema:
                self.schema.compare(traded.values(), self._model.requirements.columns_read)
            if self._side_by_side:
                try:
                    require_same_starts(traded)
                except DataError as error:
                    warn(str(error))

    def check(self, layout: SymbolLayout, time: pd.Timestamp, rows: Rows, again: bool = False) -> None:
        """Refuse bars that start at this time, unless they can come next or are the last ones given `again`."""
        zoned = time.tz is not None
        if self.zoned is None:
            hours.check_zones(self._hours, zoned)
            if not zoned and (error := self._model.requirements.zone_error):
                raise DataError(error)
        elif zoned != self.zoned:
            raise DataError(
                f"The time {time.isoformat()} has {'a' if zoned else 'no'} zone, unlike the trader's earlier bars. "
                "Write every time the same way."
            )
        self.refuse_future(time)
        if self.has_seen(time) and not again:
            last = self.timestamp(self.seen).isoformat()
            problem = "has been seen already" if time.timestamp() == self.seen else f"is before the last, at {last}"
            found = {at: self.recent.compare(layout.symbols[at], np.array(x), PRICES) for at, x in rows.items()}
            revisions = {at: revision for at, revision in found.items() if revision}
            self.refuse_splits(layout, revisions)
            changes = "".join(f", and {self._describe(revision)}" for revision in revisions.values())
            raise RefusedBar(f"The bar at {time.isoformat()} {problem}{changes}. Give each closed bar once, in order.")

    def revisions(self, layout: SymbolLayout, frames: Frames) -> dict[int, Revision]:
        """Find how these bars differ from those seen before at the same times."""
        found = {}
        for at, bars in frames.items():
            symbol = layout.symbols[at]
            if (last := self.recent.last(symbol)) and (bars.index.tz is not None) == self.zoned:
                again = bars[: np.searchsorted(epoch_seconds(bars.index), last[0], side="right")]
                if revision := self.recent.compare(symbol, rows_of(again), {*PRICES, *layout.required_columns[at]}):
                    found[at] = revision
        return found

    def refuse_splits(self, layout: SymbolLayout, revisions: Mapping[int, Revision]) -> None:
        """Raise a DataError if a revision has changed the scale of the prices."""
        for at, revision in revisions.items():
            if revision.ratio != 1:
                raise DataError(
                    f"The bars{of_symbol(layout.symbols[at])} that the trader has had now come at {revision.ratio:.6g} "
                    f"times their prices, as after a split: {self._describe(revision)}. To carry the account over, "
                    f"with {1 / revision.ratio:.6g} units for each, give the restated history to {RESTATE}."
                )

    def require_last_bars(self, layout: SymbolLayout, frames: Frames) -> None:
        """Check that a restated history reaches each symbol's last bar."""
        for at, symbol in enumerate(layout.symbols):
            last = self.recent.last(symbol)
            if last and (at not in frames or last[0] not in epoch_seconds(frames[at].index)):
                raise DataError(
                    f"The restated history{of_symbol(symbol)} lacks the trader's last bar, at "
                    f"{self.timestamp(last[0]).isoformat()}. Give one that reaches it, with the same stamps."
                )

    def require_warm_up(self, frames: Frames) -> pd.DatetimeIndex:
        """Check that the features can start again on these bars, and return their times."""
        times = all_times(frames.values()) if frames else ()
        if len(times) < (needed := max(self._model.requirements.warmup, 1)):
            raise DataError(
                f"The restated history has {counted(len(times), 'bar')} up to the trader's last, but the features "
                f"need {needed:,} to warm up. Give a longer one."
            )
        return times

    def last_times(self, layout: SymbolLayout, rows: Iterable[int]) -> dict[int, float]:
        """Return the time of the features' last bar, for each of these rows of the table that has had one."""
        lasts = {at: self.recent.last(layout.symbols[at]) for at in rows}
        return {at: last[0] for at, last in lasts.items() if last and last[0] <= self.seen}

    def revise(self, layout: SymbolLayout, frames: Frames, announcing: Frames) -> dict[int, float]:
        """Warn of bars that have come again with other values, and remember those, so as to warn only once.

        Return the ratios of the histories that are restated for events which new bars of `announcing` tell of.
        """
        revisions, restatements = self.revisions(layout, frames), {}
        for at, time in self.last_times(layout, set(revisions) & set(announcing)).items():
            revision, later = revisions[at], announcing[at][epoch_seconds(announcing[at].index) > time]
            if revision.times[-1] != time:
                continue
            if (ratio := explained_ratio(revision.after / revision.before, revision.before, later)) != 1:
                restatements[at] = ratio
                del revisions[at]
        self.refuse_splits(layout, revisions)
        for at, revision in revisions.items():
            warn(
                f"{counted(len(revision.times), 'bar')}{of_symbol(layout.symbols[at])} came again with other values: "
                f"{self._describe(revision)}. What was decided stands, and the features keep the old values unless you "
                f"give the revised history to {RESTATE}."
            )
        for at, revision in revisions.items():
            revised = frames[at][np.isin(epoch_seconds(frames[at].index), revision.times)]
            self.recent.add(layout.symbols[at], rows_of(revised).tolist())
        for at in restatements:
            last, rows = self.recent.of(layout.symbols[at])[-1, 0], rows_of(frames[at])
            self.recent.forget(layout.symbols[at])
            self.recent.add(layout.symbols[at], rows[rows[:, 0] <= last].tolist())
        return restatements

    def warn_of_oddities(self, layout: SymbolLayout, time: pd.Timestamp, rows: Rows) -> None:
        """Warn of bars up to `time` that may be forming, follow a hole, or are of another kind than in training."""
        if time.tz is None and self._end_if_open(time, self.schema.bar_seconds, (), earliest=time.timestamp()):
            warn(
                f"The bar at {time.isoformat()} may still be forming, but is taken as closed, since its time has no "
                f"zone. Give one, as with {option('timezone', 'UTC')}. If it has closed, set {option('all_closed')}."
            )
        for at, own in rows.items():
            self._warn_of_holes(layout.symbols[at], own)
        if self._starts:
            self._warn_of_overlap({layout.symbols[at]: x[0][0] for at, x in rows.items() if at < len(layout.traded)})
        if len(self._first_bars) == BARS_TO_JUDGE - 1 and 0 in rows and self._model.schema:
            first = self._first_bars | {rows[0][-1][0]: rows[0][-1][1:]}
            frame = pd.DataFrame(list(first.values()), list(map(self.timestamp, first)), COLUMNS)
            self.schema.compare([frame], {TIME} & {*self._model.requirements.columns_read})

    def record(self, layout: SymbolLayout, times: Sequence[pd.Timestamp], rows: Rows) -> None:
        """Note that these bars have been taken. `times` are the latest of all their times."""
        self.seen, self.zoned = times[-1].timestamp(), times[-1].tz is not None
        for at, own in rows.items():
            self.recent.add(layout.symbols[at], own)
            if self._side_by_side and at < len(layout.traded):
                self._starts[layout.symbols[at]] = own[-1][0]
        if len(self._first_bars) < BARS_TO_JUDGE and len(times) == 1 and 0 in rows:
            self._first_bars[rows[0][-1][0]] = rows[0][-1][1:]
        self.learn_size([time.timestamp() for time in times])

    def learn_size(self, later: Sequence[float]) -> None:
        """Note the times of bars that have been taken, until there are enough to know their size."""
        if not self._model.schema and len(self.first_times) < BARS_TO_JUDGE:
            self.schema = self.schema.model_copy(update={"bar_seconds": self.bar_seconds(later)})
            self.first_times = tuple(sorted({*self.first_times, *later})[-BARS_TO_JUDGE:])

    def _end_if_open(self, time: pd.Timestamp, size: float, fetched: Sequence[float], earliest: float) -> float | None:
        """Return when the bar closes, if it is open at some moment from `earliest`: now, or when it was `fetched`.

        A time with no zone may be in UTC or on this machine's clock. The end of the market's hours closes a bar.
        """
        if self.all_closed or self.historical or not size:
            return None
        start, now = time.timestamp(), clock.time()
        end, skew = start + size, min(CLOCK_SKEW, size / 20)
        moments = [now, *(x for x in fetched if x >= start)]  # a file from before its bars has a made-up time
        if time.tz is None:
            moments += [x + clock.localtime(x).tm_gmtoff for x in moments if x < end + DAY]
        moments = [x + skew for x in moments if earliest <= x + skew < end]
        if moments and self._hours:
            closing = hours.ends(self._hours, np.array([end - 1e-3])).item()
            end = closing if start < closing < end else end
        return end if any(moment < end for moment in moments) else None

    def _describe(self, revision: Revision) -> str:
        time = self.timestamp(revision.times[-1]).isoformat()
        return f"the {revision.column} at {time} was {revision.before:.10g} and is {revision.after:.10g}"

    def _warn_of_holes(self, symbol: str, rows: Sequence[list[float]]) -> None:
        last, size = self.recent.last(symbol), self.schema.bar_seconds
        if not (last and size) or last[0] > self.seen:  # an agent that has taken over is still warming up
            return
        for before, after in pairwise([last[0], *(row[0] for row in rows)]):
            if after - before <= GAP * size:
                continue
            calendar = self._calendar(symbol)
            count = calendar.missing(np.array([before]), np.array([after]), size).item() if calendar else 0
            long = after - before > max(LONG_GAP_SECONDS, LONG_GAP_BARS * size)
            if count or long:
                missing = f", with {counted(count, 'bar')} missing" if count else ""
                warn(
                    f"The bar{of_symbol(symbol)} at {self.timestamp(after).isoformat()} comes {'long ' * long}after "
                    f"the last, at {self.timestamp(before).isoformat()}{missing}. The features take it for the very "
                    "next, and no earlier bar can follow it."
                )

    def _calendar(self, symbol: str) -> TradingCalendar | None:
        """Return the calendar of training, or else the one that the symbol's recent bars show."""
        calendars = self.schema.calendars if self.schema.zoned == self.zoned else {}
        if symbol in calendars or (len(calendars) == 1 and is_lone([symbol, *calendars])):
            return calendars.get(symbol) or next(iter(calendars.values()))
        times = self.recent.of(symbol)[:, 0]
        return TradingCalendar.of(times, self.schema.bar_seconds) if len(times) >= FEWEST_TO_JUDGE else None

    def _warn_of_overlap(self, starts: Mapping[str, float]) -> None:
        """Warn if one asset's bar opens during another's. A backtest refuses that, but a trader must go on."""
        last, start = max(self._starts.items(), key=lambda item: item[1])
        next_start = min(starts.values(), default=math.inf)
        symbols = [symbol for symbol, time in starts.items() if time == next_start]
        early = 0 < next_start - start < SHORTEST_BAR * self.schema.bar_seconds
        if early and all(self._starts.get(symbol) != start for symbol in symbols):
            warn(
                f"A bar of {symbols[0]} opens during that of {last}, so they cannot be set side by side. Give bars of "
                "one period the same time, in one step."
            )


def _timestamp(seconds: float, zoned: bool) -> pd.Timestamp:
    return pd.Timestamp(round(seconds * 1e6), unit="us", tz="UTC" if zoned else None)
