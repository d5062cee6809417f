"""A trained agent that is given one bar at a time."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from btprep.data.bar_rules import COLUMNS
from btprep.data.instruments import Bars, Instruments, all_times, as_given, as_instruments, of_symbol
from btprep.data.names import PRICES
from btprep.data.spacing import epoch_seconds
from btprep.errors import ConfigError, DataError, RunError, counted
from btprep.live import inputs
from btprep.live.doubts import CLOSE, JUMPED, bears_out, explain, is_jump
from btprep.live.feed import BARS_TO_JUDGE, Feed, Rows, warn
from btprep.live.journal import Journal, StepBars
from btprep.live.levels import NAMES, positions, resting_levels
from btprep.live.model import CHUNK, LiveInputs, RefusedBar, StepFunction, TradingModel
from btprep.live.ranges import DriftWatch
from btprep.live.recent import RecentBars, rows_of
from btprep.live.saving import Header, HeldBack, Notes, SavedState, StoredState, actions_of, read_state, write_state
from btprep.live.state import Doubts, LiveAccount, after_split, resumed, rewound, taken_over, withdrawn, without_latest
from btprep.live.symbols import SymbolLayout, symbols_to_trade, tables_of
from btprep.market import hours

Frames = Mapping[int, pd.DataFrame]  # bars by their row of the table


class Trader:
    """Makes the decisions of a backtest, one bar at a time and at a constant cost. Get one from `agent.live()`.

    It keeps the weights that its agent had when it was made.
    A call that raises an error changes nothing. For several symbols, numbers come and go as `{symbol: number}`.

    Example:
        trader = agent.live().warm_up(train)
        for bar in test[:10].itertuples():
            print(trader.step(bar), trader.order)
        trader.save("trader.state")
    """

    def __init__(
        self,
        model: TradingModel,
        state: str | PathLike | None = None,
        *,
        symbols: Sequence[str] | None = None,
        take_over: "Trader | str | PathLike | None" = None,
        journal: str | PathLike | None = None,
        all_closed: bool = False,
    ) -> None:
        self.model, self._market, self._asked = model, model.market, symbols
        self.feed, self.notes = Feed(model, all_closed), Notes()
        self._drift = DriftWatch(self.feed.schema.ranges)
        self._step: StepFunction | None = None  # until the first bars or a state show which symbols there are
        self._state = np.zeros(0)
        self._unpacked: tuple[np.ndarray | None, Any] = None, None  # a state, and its account
        self._held_back: HeldBack | None = None
        self._halts_told = 0
        if state is not None and take_over is not None:
            raise ConfigError("A state has an account of its own, so give either state or take_over.")
        if state is not None:
            self._restore(Path(state))
        elif take_over is not None:
            self._take_over(take_over._saved() if isinstance(take_over, Trader) else read_state(Path(take_over)))
        self._journal = None if journal is None else Journal(Path(journal), model.identity)

    @property
    def time(self) -> pd.Timestamp | None:
        """The time of the account's last bar, or None before its first."""
        seconds = self._live.time.item() if self._step else -math.inf
        return None if math.isinf(seconds) else self.feed.timestamp(seconds)

    @property
    def equity(self) -> Any:
        """The account's value at the last close."""
        return self._by_account(self._live.account.equity) if self._step else self._market.cash

    @property
    def held(self) -> Any:
        """The units held at the last close."""
        return self._units("held")

    @property
    def wanted(self) -> Any:
        """The units to hold from the next open."""
        return self._units("wanted")

    @property
    def order(self) -> Any:
        """The units to buy at the next open, or to sell if negative.

        It is `wanted` less `held`, and less any earlier order that has had no bar to fill on.
        """
        return self._units("order")

    @property
    def levels(self) -> Any:
        """What to rest at the broker over the next bar, as a dict whose values are None where there is nothing.

        `limit` is the price of `order`. `stop` and `take_profit` each close the position of `exit_units`, and one
        cancels the other. For a position that has yet to be filled, they are measured from the limit or the last close.
        """
        if not self._step:
            return dict.fromkeys(NAMES)
        found = resting_levels(np, self._market, *self._account())
        rows = np.stack([found[name].ravel() for name in NAMES], axis=1).tolist()
        levels = [{name: x if math.isfinite(x) else None for name, x in zip(NAMES, row, strict=True)} for row in rows]
        return self._step.layout.shown.by_asset(levels)

    @property
    def halted(self) -> Any:
        """Whether ruin or a limit has ended trading."""
        return self._by_account(self._live.account.halted) if self._step else False

    @property
    def doubted(self) -> list[str]:
        """The symbols whose latest bar was not believed, and which so have no order. A lone instrument's is ""."""
        return [self._step.layout.symbols[at] for at in np.flatnonzero(self._account()[1].reason)] if self._step else []

    @property
    def may_repeat(self) -> bool:
        """Whether the last step doubted a bar, so that its bars may be given again."""
        return self._held_back is not None

    def warm_up(self, history: Bars) -> "Trader":
        """Take in earlier bars without deciding on them. An account that is already trading holds through them.

        Args:
            history: a DataFrame of bars, or `{symbol: DataFrame}`.

        Returns:
            This trader.
        """
        instruments = self.feed.closed_bars(as_instruments(history))
        step = self._step_for(instruments)
        layout, frames = step.layout, self._checked_series(step.layout, instruments)
        if not frames:
            self._begin(step)
            return self
        times, rows = all_times(frames.values()), _rows(frames)
        self.feed.revisions(layout, frames)
        self.feed.check(layout, times[0], {})
        state = self._warmed(step, self._state_on(step), frames)
        # Where only the latest rows were kept, the others would count as a hole.
        self.feed.warn_of_oddities(layout, times[-1], {at: x for at, x in rows.items() if len(x) == len(frames[at])})
        halts = self._tell_of_halts(step, state)
        if self._journal:
            self._journal.add_history(layout, frames)
        self._begin(step)
        self.feed.record(layout, times[-BARS_TO_JUDGE:], rows)
        self._state, self._held_back, self._halts_told = state, None, halts
        return self

    def unseen(self, bars: Bars) -> Bars:
        """Pick out the bars of a download that are new to the trader and have closed.

        The others are compared with what it was given before. A revised bar gets a warning, and bars that are restated
        for a split raise a DataError.

        Args:
            bars: a DataFrame, or `{symbol: DataFrame}`, which may overlap what it has had.

        Returns:
            The new bars, in the form that they came in.

        Example:
            trader = agent.live().warm_up(train)
            for bar in trader.unseen(bars[: len(train) + 10]).itertuples():
                trader.step(bar)
        """
        instruments = as_instruments(bars)
        new = self.feed.new_bars(self.feed.closed_bars(instruments))
        self.compare(instruments)
        return as_given(new)

    def compare(self, instruments: Instruments) -> None:
        """Compare bars that have come again with those that it was given, as `unseen` does, with no other check.

        Args:
            instruments: `{symbol: DataFrame}`.
        """
        if self._step:
            frames = self._step.layout.place(instruments)
            self.feed.revise(self._step.layout, frames)
            self._mend_doubted(self._step.layout, frames)

    def step(
        self,
        bar: Any,
        *,
        units: Any = None,
        equity: Any = None,
        entry: Any = None,
        confirm: bool | Collection[str] = False,
    ) -> Any:
        """Take in a bar that has just closed, and decide what to hold from the next open.

        It decides from an account on paper, unless it is given the `units` and `equity` of a real one.
        A price that jumps, or units that show a split, get a warning and no order: see `doubted`. Such a bar may be
        given again, mended or confirmed.

        Args:
            bar: a row of bars, a dict with "time" and the columns, or `{symbol: bar}` for those that have one.
            units: the units that the real account holds at this close. Negative is short.
            equity: its value at this close, in money.
            entry: the average price paid for those units. By default it is estimated from the opens.
            confirm: true to believe this bar whatever its prices, or the symbols to believe.

        Returns:
            The target position as a fraction of equity, or None during the warm-up and for a bar that is still
            forming. `order` has the units to trade.

        Raises:
            DataError: if the bar is repeated, out of order, in the future or unusable. The next bar can still follow.
        """
        bars, trained = inputs.bars_by_symbol(bar), self.feed.schema.symbols
        time, step = inputs.time_of(bars), self._step_for(trained if set(bars) <= set(trained) else bars)
        layout, state = step.layout, self._state_on(step)
        table = inputs.table_of(layout, layout.place(bars), self.feed.schema.absent)
        real = not (units is None and equity is None and entry is None)
        report = self._report(step, units, equity, entry) if real else layout.no_report
        again = self._held_back if time.timestamp() == self.feed.seen else None
        self.feed.check(layout, time, _rows_at(time.timestamp(), _given(table)), again is not None)

        if again:
            table = np.where(np.isnan(table[:, CLOSE, None]), again.table, table)
            state, report = self._rewound(step, again), report if real else again.report
        elif self.feed.is_forming(time):
            self._change_account(without_latest)
            return None
        return self._decide(
            step, LiveInputs(state, time.timestamp(), table, self._in_hours(time), report), time, confirm
        )

    def restate(self, history: Bars) -> "Trader":
        """Go on from bars that the feed has revised, or restated for a split. The features start again on them.

        After a split, the units and their entry price are converted, so that each position keeps its value.

        Args:
            history: bars that outlast the warm-up and reach the trader's last. Any later ones are left for `step`.

        Returns:
            This trader.
        """
        instruments, step, feed, last = as_instruments(history), self._step, self.feed, self.time
        if not step or last is None:
            return self
        layout, end = step.layout, max(last.timestamp(), feed.seen)
        frames = self._checked_series(
            layout, {name: x[epoch_seconds(x.index) <= end] for name, x in instruments.items()}
        )
        self._require_last_bars(layout, frames)
        ratios, state = np.ones(len(layout.symbols)), self._state
        for at, revision in feed.revisions(layout, frames, splits_allowed=True).items():
            ratios[at] = revision.ratio
        if self._held_back:  # the doubted bar is left for `step` too
            earlier = {at: x[epoch_seconds(x.index) < feed.seen] for at, x in frames.items()}
            frames, state = {at: x for at, x in earlier.items() if len(x)}, self._rewound(step, self._held_back)
        times = self._require_warm_up(frames)
        before = after_split(step.unpack(state), ratios[layout.accounts])
        state = self._warmed(
            step, step.pack(before._replace(features=step.unpack(step.initial_state).features)), frames
        )
        if self._journal and math.isinf(feed.seen):  # it has just taken over, so these are its first bars
            self._journal.add_history(layout, frames)
        elif self._journal and (ratios != 1).any():
            self._journal.add_restatement(layout, times[-1], ratios)
        for at in np.flatnonzero(ratios != 1).tolist():
            feed.recent.forget(layout.symbols[at])
        feed.record(layout, times[-BARS_TO_JUDGE:], _rows(frames))
        self._state, self._held_back = state, None
        return self

    def resume(self) -> "Trader":
        """Trade again after a halt. Ruin and the market's limits are measured afresh, from the next equity.

        Returns:
            This trader.
        """
        self._change_account(functools.partial(resumed, self._market))
        self._halts_told = 0
        return self

    def save(self, path: str | PathLike, *, overwrite: bool = False) -> None:
        """Write its state, for `agent.live(path)`. A crash leaves either the old file or the new one.

        Args:
            path: the file to write.
            overwrite: whether to replace a file that is not a trader's state.
        """
        if self._journal:
            self._journal.sync()
        write_state(Path(path), self._saved(), overwrite)

    def withdraw(self) -> None:
        """Take back `order`, which you have not placed. The next step then orders whatever is still wanted."""
        self._change_account(withdrawn)

    def fix_symbols(self, symbols: Collection[str]) -> SymbolLayout:
        """Settle which symbols it trades, as its first bars would. Once they are settled, it changes nothing.

        Args:
            symbols: all that the feed has.

        Returns:
            The symbols that it trades and reads, and their columns.
        """
        self._begin(step := self._step_for(symbols))
        return step.layout

    @property
    def layout(self) -> SymbolLayout | None:
        """The symbols that it trades and reads, and their columns, or None until they are settled."""
        return self._step.layout if self._step else None

    def _step_for(self, symbols: Collection[str]) -> StepFunction:
        """Return its step function, or the one that it would have if its first bars had these symbols."""
        if self._step:
            return self._step
        step = self.model.step_for(symbols_to_trade(self._market, self._asked, symbols))
        step.layout = step.layout.as_named() if self._asked else step.layout
        return step

    def _begin(self, step: StepFunction, recent: Mapping[str, np.ndarray] = {}) -> None:
        """Keep to this step function from now on. `recent` has the latest bars of a trader that it goes on from."""
        if not self._step:
            layout = step.layout
            own = {layout.symbols[at]: x for name, x in recent.items() if (at := layout.find(name)) is not None}
            self._step, self._state, self.feed.recent = step, step.initial_state, RecentBars(own, len(layout.symbols))

    def _state_on(self, step: StepFunction) -> np.ndarray:
        return self._state if self._step else step.initial_state

    def _checked_series(self, layout: SymbolLayout, instruments: Instruments) -> Frames:
        frames = layout.place({symbol: x for symbol, x in instruments.items() if len(x)})
        self.feed.check_series(layout, frames)
        return frames

    def _warmed(self, step: StepFunction, state: np.ndarray, frames: Frames) -> np.ndarray:
        times = all_times(frames.values())
        for chunk in (times[start : start + CHUNK] for start in range(0, len(times), CHUNK)):
            seconds, tables = epoch_seconds(chunk), tables_of(step.layout, frames, chunk)
            state, taken = step.warm_up(state, seconds, tables)
            if taken < len(chunk):
                state = _confirming(step, state, True)
                raise _refusal(
                    step, chunk[taken], LiveInputs(state, seconds[taken], tables[taken], False, step.layout.no_report)
                )
        return state

    def _decide(
        self, step: StepFunction, given: LiveInputs, time: pd.Timestamp, confirm: bool | Collection[str]
    ) -> Any:
        layout, feed = step.layout, self.feed
        state, confirmed = self._with_confirmed(step, given)
        given = given._replace(state=_confirming(step, state, confirm) if confirm else state)
        if not (out := step(given)).sound:
            raise _refusal(step, time, given)
        bars = _given(given.table)
        doubted = {at: bars.pop(at) for at in np.flatnonzero(out.doubted).tolist()}
        earlier, rows = _rows_at(feed.seen, confirmed), _rows_at(given.time, bars)
        rows = earlier | {at: earlier.get(at, []) + own for at, own in rows.items()}

        # A warning may be an error, and the journal may fail, so nothing changes until they are done.
        feed.warn_of_oddities(layout, time, rows)
        for at, bar in doubted.items():
            last = step.unpack(state).features.latest[at, CLOSE]
            warn(explain(out.doubted[at], layout.symbols[at], time.isoformat(), bar[: len(PRICES)].tolist(), last))
        drifting = self._drift.check(layout, step.watched_names, time, out.watched)
        halts = self._tell_of_halts(step, out.state) if out.halts or self._halts_told else 0
        if self._journal:
            real = not np.isnan(given.report).all()
            entry = StepBars(bars, doubted, confirmed), out.targets, step.account(out.state), real
            self._journal.add_step(layout, time, *entry)
        self._begin(step)
        feed.record(layout, [time], rows)
        self._state, self._drift.drifting, self._halts_told = out.state, drifting, halts
        self._held_back = HeldBack(state, given.table, given.report) if doubted else None

        targets = [None if math.isnan(target) else target for target in out.targets.tolist()]
        return None if self._market.one_account and targets[0] is None else layout.shown.by_position(targets)

    def _with_confirmed(self, step: StepFunction, given: LiveInputs) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """Let the features have the last step's doubted bars after all, if these bear them out or they were mended.

        Return the state, and those bars. The account has been through that time without them, and stays as it is.
        """
        held = self._held_back
        if not held or given.time <= self.feed.seen:
            return given.state, {}
        now = step.unpack(given.state)
        last, reason = now.features.latest[:, CLOSE], now.doubts.reason
        mended = ~is_jump(held.table[:, : len(PRICES)], last[:, None]).any(axis=1) & ~np.isnan(held.table[:, CLOSE])
        believed = (reason == JUMPED) & (mended | bears_out(last, held.table[:, CLOSE], given.table[:, CLOSE]))
        if not believed.any():
            return given.state, {}
        table = np.where(((reason == 0) | believed)[:, None], held.table, np.nan)
        out = step(
            LiveInputs(_confirming(step, held.before, True), self.feed.seen, table, False, step.layout.no_report)
        )
        if not out.sound:
            return given.state, {}
        # A fall that bears the last one out is believed too, however much further it goes.
        doubts = now.doubts._replace(close=np.where(believed & ~mended, given.table[:, CLOSE], now.doubts.close))
        state = step.pack(now._replace(doubts=doubts, features=step.unpack(out.state).features))
        return state, {at: table[at] for at in np.flatnonzero(believed).tolist()}

    def _mend_doubted(self, layout: SymbolLayout, frames: Frames) -> None:
        """Note the values with which the last step's doubted bars have come again."""
        if held := self._held_back:
            table, time = held.table.copy(), self.feed.timestamp(self.feed.seen)
            for at in np.flatnonzero(self._account()[1].reason).tolist():
                if at in frames and time in frames[at].index:
                    again = frames[at].loc[time].reindex(layout.columns).to_numpy()
                    table[at] = np.where(np.isnan(again), table[at], again)
            self._held_back = held._replace(table=table)

    def _rewound(self, step: StepFunction, held: HeldBack) -> np.ndarray:
        return step.pack(rewound(step.unpack(held.before), step.unpack(self._state)))

    def _change_account(self, change: Callable[[LiveAccount], LiveAccount]) -> None:
        if self._step:
            state = self._step.unpack(self._state)
            self._state = self._step.pack(state._replace(live=change(state.live)))

    def _report(self, step: StepFunction, units: Any, equity: Any, entry: Any) -> np.ndarray:
        report = inputs.report_of(step.layout, units, equity, entry)
        nothing = report[1] == 0
        if nothing.any() and (nothing & ~step.account(self._state_on(step))[0].report.halted).any():
            raise DataError(inputs.NO_EQUITY)
        return report

    def _in_hours(self, time: pd.Timestamp) -> bool:
        if not (sessions := self._market.hours):
            return True
        size = self.feed.bar_seconds([time.timestamp()])
        return bool(size) and hours.may_hold(sessions, np.array([time.timestamp()]), size).item()

    def _require_last_bars(self, layout: SymbolLayout, frames: Frames) -> None:
        for at, symbol in enumerate(layout.symbols):
            last = self.feed.recent.last(symbol)
            if last and (at not in frames or last[0] not in epoch_seconds(frames[at].index)):
                raise DataError(
                    f"The restated history{of_symbol(symbol)} lacks the trader's last bar, at "
                    f"{self.feed.timestamp(last[0]).isoformat()}. Give one that reaches it, with the same stamps."
                )

    def _require_warm_up(self, frames: Frames) -> pd.DatetimeIndex:
        """Check that the features can start again on these bars, and return their times."""
        count, needed = len(all_times(frames.values())) if frames else 0, max(self.model.requirements.warmup, 1)
        if count < needed:
            raise DataError(
                f"The restated history has {counted(count, 'bar')} up to the trader's last, but the features need "
                f"{needed:,} to warm up. Give a longer one."
            )
        return all_times(frames.values())

    def _tell_of_halts(self, step: StepFunction, state: np.ndarray) -> int:
        """Warn if more accounts are halted than it has told of, and return 2 for each, or 1 if only on paper."""
        live, layout = step.account(state)[0], step.layout
        halted, on_paper = live.account.halted, live.real & live.account.halted & ~live.report.halted
        count = 2 * halted.sum().item() - on_paper.sum().item()
        for at in np.flatnonzero(halted) if count > self._halts_told else ():
            equity, stake, peak = (x[at].item() for x in (live.account.equity, live.stake, live.account.peak))
            whose = "" if self._market.one_account else of_symbol(layout.traded[at])
            way_out = "To trade again, call trader.resume() (--resume)."
            warn(
                f"Trading{whose} is halted by ruin or a limit, so the target stays 0. The equity is {equity:,.2f}, "
                f"from {stake:,.2f} at the start and {peak:,.2f} at its peak. "
                + ("That is only on paper, and the account's next report will settle it." if on_paper[at] else way_out)
            )
        return count

    def _saved(self) -> SavedState:
        step, feed, held = self._step, self.feed, self._held_back
        recent = feed.recent.whole_bars()
        header = Header(
            agent=self.model.identity,
            traded=step.layout.traded if step else (),
            pair=bool(self._market.pair),
            actions=actions_of(self._market),
            zoned=feed.zoned,
            first_times=feed.first_times,
            recent=tuple(recent),
            drifting=sorted(self._drift.drifting),
            **asdict(self.notes),
        )
        if not step:
            return SavedState(header)
        held = held and held._replace(before=_stored(step, held.before))
        return SavedState(header, _stored(step, self._state), list(recent.values()), held)

    def _restore(self, path: Path) -> None:
        saved = read_state(path)
        foreign = RunError(
            f"The state in {path} belongs to another agent, or to this one before it was trained further. To carry "
            "on with its account alone, give it as take_over (--take-over), and warm up on recent bars."
        )
        if saved.header.agent != self.model.identity:
            raise foreign
        self._take_over(saved)
        self._drift.drifting = frozenset(saved.header.drifting)
        if (step := self._step) and saved.state:
            try:
                self._state = self._packed(step, saved.state)
                held = saved.held_back
                self._held_back = held and held._replace(before=self._packed(step, held.before))
            except ValueError:
                raise foreign from None
            self.feed.seen = step.unpack(self._state).features.time.item()

    def _take_over(self, saved: SavedState) -> None:
        header, market = saved.header, self._market
        self.feed.zoned, self.notes = header.zoned, Notes(header.names, header.undelivered)
        self.feed.learn_size(header.first_times)
        if not saved.state:
            return
        traded, live = header.traded, saved.state.live
        mismatch = RunError(
            f"The account to go on from holds {', '.join(traded) or 'one instrument'}, and this agent trades other "
            "symbols or holds them in another way. Give the same symbols, or start a new trader."
        )
        if symbols_to_trade(market, self._asked, traded) != traded or header.pair != bool(market.pair):
            raise mismatch
        step = self._step_for(traded)
        if live.close.shape != step.layout.accounts.shape:
            raise mismatch
        if header.zoned is not None:
            hours.check_zones(market.hours, header.zoned)
        shared = saved.state.shared if header.actions == actions_of(market) else {}
        self._begin(step, saved.recent_bars())
        self._state = self._packed(step, StoredState(live, None, shared, None))

    def _packed(self, step: StepFunction, stored: StoredState) -> np.ndarray:
        fresh = step.unpack(step.initial_state)
        state = fresh._replace(live=taken_over(self._market, stored.live), doubts=stored.doubts or fresh.doubts)
        return step.pack(step.with_memory(state, stored.shared, stored.own))

    def _account(self) -> tuple[LiveAccount, Doubts]:
        assert self._step
        if self._unpacked[0] is not self._state:
            self._unpacked = self._state, self._step.account(self._state)
        return self._unpacked[1]

    @property
    def _live(self) -> LiveAccount:
        return self._account()[0]

    def _units(self, name: str) -> Any:
        if not self._step:
            return 0.0
        return self._step.layout.shown.by_asset(positions(np, *self._account())[name].ravel().tolist())

    def _by_account(self, values: np.ndarray) -> Any:
        assert self._step
        return self._step.layout.shown.by_account(values.ravel().tolist())


def _stored(step: StepFunction, packed: np.ndarray) -> StoredState:
    state = step.unpack(packed)
    return StoredState(state.live, state.doubts, *step.memory(state))


def _confirming(step: StepFunction, packed: np.ndarray, symbols: bool | Collection[str]) -> np.ndarray:
    """Return the state in which the next bars of these symbols, or of all, are believed."""
    state, layout = step.unpack(packed), step.layout
    names = [symbols] if isinstance(symbols, str) else layout.symbols if isinstance(symbols, bool) else symbols
    confirmed = np.isin(range(len(layout.symbols)), [at for at in map(layout.find, names) if at is not None])
    return step.pack(state._replace(doubts=state.doubts._replace(confirmed=confirmed)))


def _refusal(step: StepFunction, time: pd.Timestamp, given: LiveInputs) -> RefusedBar:
    return RefusedBar(f"The bar at {time.isoformat()} is refused. {step.fault(given)}")


def _given(table: np.ndarray) -> dict[int, np.ndarray]:
    """Pick out the rows of a table that have a bar."""
    return {at: row for at, row in enumerate(table) if not math.isnan(row[CLOSE])}


def _rows_at(time: float, bars: Mapping[int, np.ndarray]) -> dict[int, list[list[float]]]:
    return {at: [[time, *bar[: len(COLUMNS)].tolist()]] for at, bar in bars.items()}


def _rows(frames: Frames) -> Rows:
    return {at: rows_of(x).tolist() for at, x in frames.items()}
