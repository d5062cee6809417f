"""The `Trader`, which gives an agent one bar at a time."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from btprep.data.calendar import DAY, Stamps, like_last_day
from btprep.data.instruments import (
    Bars,
    Instruments,
    all_times,
    as_given,
    as_instruments,
    by_symbol,
    is_lone,
    of_symbol,
)
from btprep.data.names import PRICES
from btprep.errors import ConfigError, DataError, RunError, suggest, warn
from btprep.live import inputs
from btprep.live.doubts import CLOSE, explain
from btprep.live.drift import DriftWatch
from btprep.live.feed import BARS_TO_JUDGE, Feed
from btprep.live.journal import Journal, StepBars
from btprep.live.levels import NAMES, resting_levels
from btprep.live.model import TradingModel
from btprep.live.recent import RecentBars, latest_rows, rows_at
from btprep.live.saving import (
    Header,
    Notes,
    SavedState,
    StoredState,
    actions_of,
    from_stored,
    read_state,
    to_stored,
    write_state,
)
from btprep.live.state import LiveAccount, hide_orders, resume_account, withdraw_orders
from btprep.live.stepper import Stepped, Stepper
from btprep.live.symbols import Frames, SymbolLayout, symbols_to_trade
from btprep.market import hours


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
        if state is not None and take_over is not None:
            raise ConfigError("A state has an account of its own, so give either state or take_over.")
        saved = None if state is None else read_state(Path(state))
        if saved and saved.header.agent != model.identity:
            model = model.released() or model
        self.model, self._market, self._asked = model, model.market, symbols
        self.feed, self.notes = Feed(model, all_closed), Notes()
        self._drift = DriftWatch(self.feed.schema.ranges)
        self._stepper: Stepper | None = None  # None until the first bars or a state show which symbols there are
        self._added: tuple[str, ...] = ()
        self._halts_warned = 0
        if symbols and model.symbols:
            model.step_for(tuple(symbols))  # an export refuses symbols that it was not made for
        if saved:
            self._restore(saved, state)
        elif take_over is not None:
            self._take_over(take_over._saved() if isinstance(take_over, Trader) else read_state(Path(take_over)))
        self._journal = None if journal is None else Journal(Path(journal), model.identity)

    @property
    def time(self) -> pd.Timestamp | None:
        """The time of the account's last bar, or None before its first."""
        seconds = self._stepper.live.time.item() if self._stepper else -math.inf
        return None if math.isinf(seconds) else self.feed.timestamp(seconds)

    @property
    def equity(self) -> Any:
        """The account's value at the last close."""
        return _of_account(self._stepper, "equity") if self._stepper else self._market.cash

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
        if not (stepper := self._stepper):
            return dict.fromkeys(NAMES)
        found = resting_levels(np, self._market, *stepper.account)
        rows = np.stack([found[name].ravel() for name in NAMES], axis=1).tolist()
        levels = [{name: x if math.isfinite(x) else None for name, x in zip(NAMES, row, strict=True)} for row in rows]
        return stepper.shown(stepper.layout.labels.by_asset(levels))

    @property
    def halted(self) -> Any:
        """Whether ruin or a limit has ended trading."""
        return _of_account(self._stepper, "halted") if self._stepper else False

    @property
    def doubted(self) -> list[str]:
        """The symbols whose latest bar was not believed, and which so have no order. A lone instrument's is ""."""
        stepper = self._stepper
        return [stepper.layout.symbols[at] for at in np.flatnonzero(stepper.account[1].reason)] if stepper else []

    def warm_up(self, history: Bars) -> "Trader":
        """Take in earlier bars without deciding on them. An account that is already trading holds through them.

        Args:
            history: a DataFrame of bars, or `{symbol: DataFrame}`.

        Returns:
            This trader.
        """
        instruments = self.feed.closed_bars(self._instruments(history))
        stepper = self._stepper_for(instruments)
        layout, frames = stepper.layout, self._checked_series(stepper.layout, instruments)
        if not frames:
            self._keep(stepper)
            return self
        times, rows = all_times(frames.values()), latest_rows(frames)
        self.feed.refuse_splits(layout, self.feed.revisions(layout, frames))
        self.feed.check(layout, times[0], {})
        stepper = stepper.prepare_for(frames, self.feed.last_times(layout, frames), {}).warm_up(frames)
        # Where only the latest rows were kept, the others would count as a hole.
        self.feed.warn_of_oddities(layout, times[-1], {at: x for at, x in rows.items() if len(x) == len(frames[at])})
        halts = self._warn_of_halts(stepper)
        if self._journal:
            self._journal.add_history(stepper, frames)
        self._keep(stepper)
        self.feed.record(layout, times[-BARS_TO_JUDGE:], rows)
        self._halts_warned = halts
        return self

    def unseen(self, bars: Bars) -> Bars:
        """Pick out the bars of a download that are new to the trader and have closed.

        The others are compared with what it was given before. A revised bar gets a warning, and bars that are restated
        for a split which no new bar announces raise a DataError.

        Args:
            bars: a DataFrame, or `{symbol: DataFrame}`, which may overlap what it has had.

        Returns:
            The new bars, in the form that they came in.

        Example:
            trader = agent.live().warm_up(train)
            for bar in trader.unseen(bars[: len(train) + 10]).itertuples():
                trader.step(bar)
        """
        instruments = self._instruments(bars)
        new = self.feed.new_bars(self.feed.closed_bars(instruments))
        given = {name: x for name, x in by_symbol(bars).items() if isinstance(x.index, pd.DatetimeIndex)}
        dated = {name: x.set_axis(self._restamp(x.index)) for name, x in given.items()}
        self._compare(instruments, instruments | dated)
        return as_given(new)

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
        time = self._restamp(inputs.time_of(bars))
        stepper = self._stepper or self._stepper_for(trained if set(bars) <= set(trained) else bars)
        layout, seconds = stepper.layout, time.timestamp()
        again = stepper.held_back if seconds == self.feed.seen else None
        table = inputs.table_of(layout, layout.place(bars), self.feed.schema.absent)
        real = not (units is None and equity is None and entry is None)
        report = _report(stepper, units, equity, entry) if real else layout.no_report
        repeated = inputs.bars_in(table) if seconds <= self.feed.seen else {}
        self.feed.check(layout, time, rows_at(layout, seconds, repeated), again is not None)
        if again:
            table = np.where(np.isnan(table[:, CLOSE, None]), again.table, table)
            stepper, report = stepper.rewind(), report if real else again.report
        elif self.feed.is_forming(time):
            self._change_account(hide_orders)
            return None
        stepped = stepper.decide(time, table, self._in_hours(time), report, confirm)
        self._accept(stepped, time, table, real=real or bool(again and not np.isnan(report).all()))

        targets = [None if math.isnan(target) else target for target in stepped.outputs.targets.tolist()]
        if self._market.one_account and targets[0] is None:
            return None
        return stepped.stepper.shown(layout.labels.by_position(targets))

    def add(self, symbol: str, history: Bars | None = None) -> "Trader":
        """Trade one more symbol, from its next bar on. The step is compiled again.

        Args:
            symbol: its name.
            history: its earlier bars to warm up on, of which any after the trader's last are left for `step`. If the
                features read other symbols, give `{symbol: DataFrame}` with those too.

        Returns:
            This trader.
        """
        old = self._require_symbols("added")
        if symbol in old.layout.traded and symbol not in old.layout.removed:
            raise ConfigError(f"The trader trades {symbol!r} already.")
        if not isinstance(symbol, str) or not symbol:
            raise ConfigError(f"A symbol is a name, not {symbol!r:.80}.")
        removed = [name for name in old.layout.removed if name != symbol]
        fresh = self._new_stepper(tuple(dict.fromkeys([*old.layout.traded, symbol])), removed)
        layout, at = fresh.layout, fresh.layout.traded.index(symbol)
        if history is not None and not isinstance(history, Mapping):
            history = {symbol: history}
        given = {} if history is None else self._instruments(history)
        given = {name: x for name, x in given.items() if layout.find(name) is not None}
        frames = self._checked_series(layout, inputs.until(given, self.feed.seen))
        for bars in frames.values():
            self.feed.check(layout, bars.index[-1], {}, again=True)
        if at in frames and (lacking := sorted(layout.referenced - set(frames))):
            raise DataError(
                f"The features read {layout.symbols[lacking[0]]}, so {symbol} cannot warm up without its bars. Give "
                "the history as {symbol: DataFrame}."
            )
        stepper, own = old.add_symbol(fresh, symbol, frames), {at: frames[at]} if at in frames else {}
        if self._journal:
            self._journal.add_symbol(stepper, self.feed.timestamp(self.feed.seen), own)
        self.feed.record(layout, [self.feed.timestamp(self.feed.seen)], latest_rows(own))
        self._stepper, self._added = stepper, tuple(dict.fromkeys([*self._added, symbol]))
        return self

    def remove(self, symbol: str) -> "Trader":
        """Stop trading a symbol, and pass over its bars. The next step orders the sale of whatever is held.

        On paper, it is sold at its last close. Once none is held, it is left out of `held`, `order` and the rest.

        Args:
            symbol: its name.

        Returns:
            This trader.
        """
        stepper = self._require_symbols("removed")
        traded = [name for name in stepper.layout.traded if name not in stepper.layout.removed]
        if symbol not in traded:
            raise ConfigError(f"The trader does not trade {symbol!r}. {suggest(str(symbol), traded)}")
        if self._journal:
            self._journal.remove_symbol(self.feed.timestamp(self.feed.seen), symbol)
        self._stepper = stepper.remove_symbol(symbol)
        self.feed.recent.forget(symbol)
        return self

    def restate(self, history: Bars) -> "Trader":
        """Go on from bars that the feed has revised, or restated for a split. The features start again on them.

        After a split, the units and their entry price are converted, so that each position keeps its value.

        Args:
            history: bars that outlast the warm-up and reach the trader's last. Any later ones are left for `step`.

        Returns:
            This trader.
        """
        instruments, stepper, feed, last = self._instruments(history), self._stepper, self.feed, self.time
        if not stepper or last is None:
            return self
        layout = stepper.layout
        frames = self._checked_series(layout, inputs.until(instruments, max(last.timestamp(), feed.seen)))
        feed.require_last_bars(layout, frames)
        ratios = np.ones(len(layout.symbols))
        for at, revision in feed.revisions(layout, frames).items():
            ratios[at] = revision.ratio
        if stepper.held_back:  # the doubted bar is left for `step` too
            frames, stepper = inputs.until(frames, np.nextafter(feed.seen, -np.inf)), stepper.rewind()
        times, after = feed.require_warm_up(frames), stepper.restate(ratios, frames)
        rebased = ratios * stepper.scales / after.scales
        if self._journal and math.isinf(feed.seen):  # it has just taken over, so these are its first bars
            self._journal.add_history(after, frames)
        elif self._journal and ((ratios != 1) | (rebased != 1)).any():
            self._journal.add_restatement(layout, times[-1], ratios, rebased)
        for at in np.flatnonzero(ratios != 1).tolist():
            feed.recent.forget(layout.symbols[at])
        feed.record(layout, times[-BARS_TO_JUDGE:], latest_rows(frames))
        self._stepper = after
        return self

    def resume(self) -> "Trader":
        """Trade again after a halt. Ruin and the market's limits are measured afresh, from the next equity.

        Returns:
            This trader.
        """
        self._change_account(functools.partial(resume_account, self._market))
        self._halts_warned = 0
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

    # `btprep predict` and `AgentStrategy` also use the members from here to `_withdraw`.

    @property
    def _layout(self) -> SymbolLayout | None:
        return self._stepper.layout if self._stepper else None

    @property
    def _may_repeat(self) -> bool:
        """Whether the last step doubted a bar, so that its bars may be given again."""
        return bool(self._stepper and self._stepper.held_back)

    def _fix_symbols(self, symbols: Collection[str]) -> SymbolLayout:
        """Choose the symbols to trade as if these were the first bars' symbols, unless that is done already."""
        self._keep(stepper := self._stepper_for(symbols))
        return stepper.layout

    def _compare(self, instruments: Instruments, announcing: Instruments | None = None) -> None:
        """Check a download for revisions of earlier bars. `announcing` is the same, with all its columns of events."""
        if stepper := self._stepper:
            layout, frames = stepper.layout, stepper.layout.place(instruments)
            restatements = self.feed.revise(layout, frames, layout.place(announcing or instruments))
            stepper = stepper.prepare_for(frames, self.feed.last_times(layout, frames), restatements)
            self._stepper = stepper.revise_doubted(frames)

    def _restamp(self, times: Stamps) -> Stamps:
        """Give bars of a day or more the last bar's time of day, so that none is lost or repeated."""
        return like_last_day(times, self.time) if self.feed.schema.bar_seconds >= DAY else times

    def _withdraw(self) -> None:
        """Take back a real account's `order`, which never reached its owner."""
        self._change_account(withdraw_orders)

    def _instruments(self, bars: Any) -> Instruments:
        return {symbol: x.set_axis(self._restamp(x.index)) for symbol, x in as_instruments(bars).items()}

    def _stepper_for(self, symbols: Collection[str]) -> Stepper:
        """Return the trader's stepper, or else a new one for first bars that have these symbols."""
        return self._stepper or self._new_stepper(self._symbols_for(symbols))

    def _symbols_for(self, given: Collection[str]) -> tuple[str, ...]:
        return self.model.symbols or symbols_to_trade(self._market, self._asked, given)

    def _new_stepper(self, traded: tuple[str, ...], removed: Collection[str] = ()) -> Stepper:
        step = self.model.step_for(traded)
        return Stepper(step, step.layout.for_trader(bool(self._asked), removed), step.states.initial)

    def _keep(self, stepper: Stepper, recent: Mapping[str, np.ndarray] = {}) -> None:
        """Make this the trader's stepper. For the first one, `recent` has the latest bars of any earlier trader."""
        if not self._stepper:
            layout = stepper.layout
            own = {layout.symbols[at]: x for name, x in recent.items() if (at := layout.find(name)) is not None}
            self.feed.recent = RecentBars(own, len(layout.symbols))
        self._stepper = stepper

    def _require_symbols(self, change: str) -> Stepper:
        """Return the stepper, if the trader is one in which a symbol can be added or removed."""
        if not self._stepper or math.isinf(self.feed.seen):
            raise ConfigError(f"A symbol can be {change} once the trader has had bars. Warm it up first.")
        if self._market.pair or is_lone(self._stepper.layout.traded):
            raise ConfigError(f"A symbol can be {change} only among several, and this trader has a pair or no symbols.")
        return self._stepper

    def _checked_series(self, layout: SymbolLayout, instruments: Instruments) -> Frames:
        frames = layout.place({symbol: x for symbol, x in instruments.items() if len(x)})
        self.feed.check_series(layout, frames)
        return frames

    def _accept(self, stepped: Stepped, time: pd.Timestamp, table: np.ndarray, real: bool) -> None:
        """Give the warnings of a step and journal it, and only then keep it, since either of those may raise."""
        (stepper, out, confirmed), feed, bars = stepped, self.feed, inputs.bars_in(table)
        layout, doubted = stepper.layout, {at: bars.pop(at) for at in out.doubted.nonzero()[0].tolist()}
        earlier, rows = rows_at(layout, feed.seen, confirmed), rows_at(layout, time.timestamp(), bars)
        rows = earlier | {at: earlier.get(at, []) + own for at, own in rows.items()}
        feed.warn_of_oddities(layout, time, rows)
        for at, bar in doubted.items():
            last = stepper.state.features.latest[at, CLOSE] * bar[CLOSE] / stepper.state.doubts.close[at]
            warn(explain(out.doubted[at], layout.symbols[at], time.isoformat(), bar[: len(PRICES)].tolist(), last))
        drifting = self._drift.check(layout, stepper.step.watched_names, time, out.watched)
        halts = self._warn_of_halts(stepper) if out.halts or self._halts_warned else 0
        if self._journal:
            self._journal.add_step(stepper, time, StepBars(bars, doubted, confirmed), out.targets, real)
        self._keep(stepper)
        feed.record(layout, [time], rows)
        self._drift.drifting, self._halts_warned = drifting, halts

    def _change_account(self, change: Callable[[LiveAccount], LiveAccount]) -> None:
        if self._stepper:
            self._stepper = self._stepper.with_account(change)

    def _in_hours(self, time: pd.Timestamp) -> bool:
        if not (sessions := self._market.hours):
            return True
        size = self.feed.bar_seconds([time.timestamp()])
        return bool(size) and hours.may_hold(sessions, np.array([time.timestamp()]), size).item()

    def _warn_of_halts(self, stepper: Stepper) -> int:
        """Warn of any new halt. Return a count of the halts, with 2 for a real one and 1 for one on paper."""
        live, layout = stepper.live, stepper.layout
        halted, on_paper = live.account.halted, live.real & live.account.halted & ~live.report.halted
        count = 2 * halted.sum().item() - on_paper.sum().item()
        for at in np.flatnonzero(halted) if count > self._halts_warned else ():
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
        stepper, feed = self._stepper, self.feed
        recent = feed.recent.whole_bars()
        header = Header(
            agent=self.model.identity,
            traded=stepper.layout.traded if stepper else (),
            pair=bool(self._market.pair),
            actions=actions_of(self._market),
            zoned=feed.zoned,
            first_times=feed.first_times,
            recent=tuple(recent),
            drifting=sorted(self._drift.drifting),
            added=self._added,
            **vars(self.notes),
        )
        if not stepper:
            return SavedState(header)
        step, held = stepper.step, stepper.held_back
        held = held and held._replace(before=to_stored(step, held.before))
        return SavedState(header, to_stored(step, stepper.packed), list(recent.values()), held)

    def _restore(self, saved: SavedState, path: object) -> None:
        """Go on from a state that the same agent saved."""
        foreign = RunError(
            f"The state in {path} belongs to another agent, or to this one before it was trained further. To carry "
            "on with its account alone, give it as take_over (--take-over), and warm up on recent bars."
        )
        if saved.header.agent != self.model.identity:
            raise foreign
        self._take_over(saved)
        self._drift.drifting = frozenset(saved.header.drifting)
        if (stepper := self._stepper) and saved.state:
            packed, held = functools.partial(from_stored, stepper.step, self._market), saved.held_back
            try:
                held = held and held._replace(before=packed(held.before))
                self._stepper = replace(stepper, packed=packed(saved.state), held_back=held)
            except ValueError:
                raise foreign from None
            self.feed.seen = self._stepper.state.features.time.item()

    def _take_over(self, saved: SavedState) -> None:
        """Go on with the account of any agent's state. The features and the strategy start afresh."""
        header, market = saved.header, self._market
        self.feed.zoned, self.notes, self._added = header.zoned, Notes(header.formats, header.undelivered), header.added
        self.feed.learn_size(header.first_times)
        if not saved.state:
            return
        traded, live = header.traded, saved.state.live
        removed = [name for name, gone in zip(traded, live.removed.flat, strict=True) if gone]
        mismatch = RunError(
            f"The account to go on from holds {', '.join(traded) or 'one instrument'}, and this agent trades other "
            "symbols or holds them in another way. Give the same symbols, or start a new trader."
        )
        expected = self._symbols_for(traded)
        lasting = [[name for name in each if name not in {*header.added, *removed}] for each in (expected, traded)]
        if lasting[0] != lasting[1] or header.pair != bool(market.pair):
            raise mismatch
        stepper = self._new_stepper(traded, removed)
        if (traded, live.close.shape) != (stepper.layout.traded, stepper.layout.accounts.shape):
            raise mismatch
        if header.zoned is not None:
            hours.check_zones(market.hours, header.zoned)
        shared = saved.state.shared if header.actions == actions_of(market) else {}
        account = StoredState(live, None, None, shared, None)
        self._keep(replace(stepper, packed=from_stored(stepper.step, market, account)), saved.recent_bars())

    def _units(self, name: str) -> Any:
        if not (stepper := self._stepper):
            return 0.0
        units = stepper.positions[name].ravel().tolist()
        return stepper.shown(stepper.layout.labels.by_asset(units))


def _of_account(stepper: Stepper, name: str) -> Any:
    values = getattr(stepper.live.account, name).ravel().tolist()
    return stepper.shown(stepper.layout.labels.by_account(values))


def _report(stepper: Stepper, units: Any, equity: Any, entry: Any) -> np.ndarray:
    """Check a real account, and lay it out for a step. An equity of 0 is refused, unless the account is halted."""
    report = inputs.report_of(stepper.layout, units, equity, entry)
    if (nothing := report[1] == 0).any() and (nothing & ~stepper.live.report.halted).any():
        raise DataError(inputs.NO_EQUITY)
    return report
