"""A trained agent that is given one bar at a time."""

import math
import warnings
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from btprep._runtime.compiling import Snapshot
from btprep._runtime.packing import Packing
from btprep.data.bar_rules import COLUMNS
from btprep.data.instruments import Bars, all_times, as_given, as_instruments, of_symbol
from btprep.data.schema import DataSchema
from btprep.data.spacing import epoch_seconds
from btprep.errors import BtprepWarning, ConfigError, DataError, RunError
from btprep.evaluation.wording import strict
from btprep.live import inputs
from btprep.live.drift import DriftWatch
from btprep.live.feed import BARS_TO_JUDGE, FeedValidator
from btprep.live.journal import Journal
from btprep.live.levels import NAMES, resting_levels
from btprep.live.recent import rows_of
from btprep.live.saving import Header, SavedState, actions_of, identity, read_state, write_state
from btprep.live.settling import after_split, order_to_place, resumed, taken_over
from btprep.live.state import FeatureState, LiveAccount, LiveState
from btprep.live.step import CompiledStep, compiled_step_for
from btprep.live.symbols import SymbolLayout, symbols_to_trade
from btprep.market import Market, hours
from btprep.market.accounts import Accounts
from btprep.strategies.strategy import State, Strategy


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
        strategy: Strategy,
        market: Market,
        schema: DataSchema | None,
        state: str | PathLike | None = None,
        *,
        symbols: Sequence[str] | None = None,
        take_over: "Trader | str | PathLike | None" = None,
        journal: str | PathLike | None = None,
        all_closed: bool = False,
    ) -> None:
        self._strategy, self._market = strategy, market
        self._weights = Snapshot(x.value for layer in strategy.layers for x in layer.variables)
        self._identity = identity(strategy, market)
        self.validator = FeedValidator(strategy, market, schema, symbols, all_closed)
        self.undelivered: tuple[str, ...] = ()  # what `btprep predict` has yet to print, which is saved with the state
        self.run = ""  # and the digest of the run that it loaded
        self._drift = DriftWatch(self.validator.schema.ranges)
        self._state: np.ndarray | None = None  # until its first bar
        self._halts_told = 0
        if state is not None and take_over is not None:
            raise ConfigError("A state has an account of its own, so give either state or take_over.")
        if state is not None:
            self._restore(Path(state))
        elif take_over is not None:
            self._take_over(take_over._saved() if isinstance(take_over, Trader) else read_state(Path(take_over)))
        self._journal = None if journal is None else Journal(Path(journal), self._identity)

    @property
    def time(self) -> pd.Timestamp | None:
        """The time of the account's last bar, or None before its first."""
        seconds = self._account().time.item() if self._compiled_step else -math.inf
        return None if math.isinf(seconds) else self.validator.timestamp(seconds)

    @property
    def equity(self) -> Any:
        """The account's value at the last close."""
        return self._by_account(self._account().account.equity) if self._compiled_step else self._market.cash

    @property
    def held(self) -> Any:
        """The units held at the last close."""
        return self._by_asset(self._account().account.size) if self._compiled_step else 0.0

    @property
    def wanted(self) -> Any:
        """The units to hold from the next open."""
        return self._by_asset(self._account().account.ordered) if self._compiled_step else 0.0

    @property
    def order(self) -> Any:
        """The units to buy at the next open, or to sell if negative. It is `wanted` less `held`."""
        return self._by_asset(order_to_place(self._account().account)) if self._compiled_step else 0.0

    @property
    def levels(self) -> Any:
        """What to rest at the broker over the next bar, as a dict whose values are None where there is nothing.

        `limit` is the price of `order`. `stop` and `take_profit` each close the position of `exit_units`, and one
        cancels the other. For a position that has yet to be filled, they are measured from the limit or the last close.
        """
        if not self._compiled_step:
            return dict.fromkeys(NAMES)
        live = self._account()
        found = resting_levels(np, self._market, live.account, live.close)
        rows = np.stack([found[name].ravel() for name in NAMES], axis=1).tolist()
        return self._shown.by_asset([strict(dict(zip(NAMES, row, strict=True))) for row in rows])

    @property
    def halted(self) -> Any:
        """Whether ruin or a limit has ended trading."""
        return self._by_account(self._account().account.halted) if self._compiled_step else False

    def warm_up(self, history: Bars) -> "Trader":
        """Take in earlier bars without deciding on them. An account that is already trading holds through them.

        Args:
            history: a DataFrame of bars, or `{symbol: DataFrame}`.

        Returns:
            This trader.
        """
        validator, instruments = self.validator, self.validator.closed_bars(as_instruments(history))
        compiled = validator.find_step(instruments)
        layout = compiled.layout
        if not (frames := validator.check_series(layout, instruments)):
            validator.settle(compiled)
            return self
        times, rows = all_times(frames.values()), {at: rows_of(x).tolist() for at, x in frames.items()}
        validator.refuse_splits(layout, validator.revisions(layout, frames))
        validator.check_time(layout, times[0], [at for at, x in frames.items() if x.index[0] == times[0]])
        state = compiled.warm_up(self._weights, self._state_on(compiled), frames, times)
        validator.warn_if_open(times[-1])
        for at, own in rows.items():
            if len(own) == len(frames[at]):  # or those left out would count as a hole
                validator.warn_of_breaks(layout.symbols[at], own)
        halts = self._tell_of_halts(compiled, state)
        if self._journal:
            self._journal.add_history(layout, frames)
        validator.settle(compiled)
        validator.note(layout, times[-1], rows)
        validator.learn_size(epoch_seconds(times[-BARS_TO_JUDGE:]).tolist())
        self._state, self._halts_told = state, halts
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
        validator, instruments = self.validator, as_instruments(bars)
        if compiled := validator.compiled:
            validator.check_seen(compiled.layout, validator.place(compiled.layout, instruments))
        return as_given(validator.new_bars(validator.closed_bars(instruments)))

    def step(self, bar: Any, *, units: Any = None, equity: Any = None, entry: Any = None) -> Any:
        """Take in a bar that has just closed, and decide what to hold from the next open.

        It decides from an account on paper, unless it is given the `units` and `equity` of a real one.

        Args:
            bar: a row of bars, a dict with "time" and the columns, or `{symbol: bar}` for those that have one.
            units: the units that the real account holds at this close. Negative is short.
            equity: its value at this close, in money.
            entry: the average price paid for those units. By default it is estimated from the opens.

        Returns:
            The target position as a fraction of equity, or None during the warm-up. `order` has the units to trade.

        Raises:
            DataError: if the bar is repeated, out of order or unusable. The next bar can still follow.
        """
        validator, bars = self.validator, inputs.bars_by_symbol(bar)
        time, trained = inputs.time_of(bars), validator.schema.symbols
        compiled = validator.find_step(trained if set(bars) <= set(trained) else bars)
        layout = compiled.layout
        placed = validator.place(layout, bars)
        table = inputs.table_of(layout, placed, validator.schema.absent)
        real = not (units is None and equity is None and entry is None)
        report = self._report(compiled, units, equity, entry) if real else compiled.graph.no_report
        rows = {at: [time.timestamp(), *table[at, : len(COLUMNS)].tolist()] for at in placed}
        validator.check_time(layout, time, placed, rows)
        out = compiled.step(self._weights, self._state_on(compiled), time, table, self._in_hours(time), report)
        target = self._by_position(layout, out.targets)

        # A warning may be an error, and the journal may fail, so nothing changes until they are done.
        validator.warn_of_oddities(layout, time, rows)
        drifting = self._drift.check(layout, compiled.graph.watched_names, time, out.watched)
        halts = self._tell_of_halts(compiled, out.state) if out.halts or self._halts_told else 0
        if self._journal:
            account = compiled.accounts.unpack(out.state).account
            self._journal.add_step(layout, time, {at: table[at] for at in placed}, out.targets, account, real)
        validator.settle(compiled)
        validator.note(layout, time, {at: [row] for at, row in rows.items()})
        validator.learn_size([validator.seen])
        self._state, self._drift.drifting, self._halts_told = out.state, drifting, halts
        return target

    def restate(self, history: Bars) -> "Trader":
        """Go on from bars that the feed has revised, or restated for a split. The features start again on them.

        After a split, the units and their entry price are converted, so that each position keeps its value.

        Args:
            history: bars that outlast the warm-up and reach the trader's last. Any later ones are left for `step`.

        Returns:
            This trader.
        """
        validator, instruments = self.validator, as_instruments(history)
        if not (compiled := validator.compiled) or (last := self.time) is None:
            return self
        layout, states, end = compiled.layout, compiled.graph.states, max(last.timestamp(), validator.seen)
        seen = {symbol: x[epoch_seconds(x.index) <= end] for symbol, x in instruments.items()}
        frames = validator.check_series(layout, seen)
        validator.check_restated(layout, frames)
        times, ratios = all_times(frames.values()), np.ones(len(layout.symbols))
        for at, revision in validator.revisions(layout, frames).items():
            ratios[at] = revision.ratio
        before = after_split(states.unpack(self._state_on(compiled)), ratios[layout.accounts])
        state = states.pack(before._replace(features=compiled.graph.initial_state.features))
        state = compiled.warm_up(self._weights, state, frames, times)
        if self._journal and math.isinf(validator.seen):  # it has just taken over, so these are its first bars
            self._journal.add_history(layout, frames)
        elif self._journal and (ratios != 1).any():
            self._journal.add_restatement(layout, times[-1], ratios)
        for at in np.flatnonzero(ratios != 1).tolist():
            validator.recent.forget(layout.symbols[at])
        validator.note(layout, times[-1], {at: rows_of(x).tolist() for at, x in frames.items()})
        self._state = state
        return self

    def resume(self) -> "Trader":
        """Trade again after a halt. Ruin and the market's limits are measured afresh, from the next equity.

        Returns:
            This trader.
        """
        if compiled := self._compiled_step:
            state = compiled.graph.states.unpack(self._state_on(compiled))
            self._state = compiled.graph.states.pack(state._replace(live=resumed(self._market, state.live)))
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

    @property
    def _compiled_step(self) -> CompiledStep | None:
        return self.validator.compiled

    def _state_on(self, compiled: CompiledStep) -> np.ndarray:
        return compiled.initial_state if self._state is None else self._state

    def _report(self, compiled: CompiledStep, units: Any, equity: Any, entry: Any) -> np.ndarray:
        report = inputs.report_of(compiled.layout, units, equity, entry)
        nothing = report[1] == 0
        if nothing.any() and (nothing & ~compiled.accounts.unpack(self._state_on(compiled)).account.halted).any():
            raise DataError(inputs.NO_EQUITY)
        return report

    def _in_hours(self, time: pd.Timestamp) -> bool:
        if not (sessions := self._market.hours):
            return True
        size = self.validator.bar_seconds([time.timestamp()])
        return bool(size) and hours.may_hold(sessions, np.array([time.timestamp()]), size).item()

    def _tell_of_halts(self, compiled: CompiledStep, state: np.ndarray) -> int:
        """Warn if more accounts are halted than it has told of, and return how many are."""
        live, layout = compiled.accounts.unpack(state), compiled.layout
        halted = np.flatnonzero(live.account.halted)
        for at in halted if len(halted) > self._halts_told else ():
            equity, stake, peak = (x[at].item() for x in (live.account.equity, live.stake, live.account.peak))
            whose = "" if self._market.one_account else of_symbol(layout.traded[at])
            warnings.warn(
                f"Trading{whose} is halted by ruin or a limit, so the target stays 0. The equity is {equity:,.2f}, "
                f"from {stake:,.2f} at the start and {peak:,.2f} at its peak. To trade again, call trader.resume() "
                "(--resume).",
                BtprepWarning,
                stacklevel=3,
            )
        return len(halted)

    def _saved(self) -> SavedState:
        validator, compiled = self.validator, self._compiled_step
        recent = validator.recent.whole_bars()
        header = Header(
            agent=self._identity,
            traded=compiled.layout.traded if compiled else (),
            pair=bool(self._market.pair),
            actions=actions_of(self._market),
            zoned=validator.zoned,
            names=validator.names,
            first_times=validator.first_times,
            recent=tuple(recent),
            drifting=sorted(self._drift.drifting),
            undelivered=self.undelivered,
            run=self.run,
        )
        if not compiled:
            return SavedState(header)
        state = compiled.graph.states.unpack(self._state_on(compiled))
        transferable, private = (
            {name: state.strategy[name] for name in self._strategy.transferable},
            self._private(state),
        )
        return SavedState(header, state.live, transferable, Packing(private).pack(private), list(recent.values()))

    def _private(self, state: LiveState) -> tuple[FeatureState, State]:
        """The part of a state that no other agent can take over."""
        return state.features, {
            name: x for name, x in state.strategy.items() if name not in self._strategy.transferable
        }

    def _restore(self, path: Path) -> None:
        saved = read_state(path)
        foreign = RunError(
            f"The state in {path} belongs to another agent, or to this one before it was trained further. To carry "
            "on with its account alone, give it as take_over (--take-over), and warm up on recent bars."
        )
        if saved.header.agent != self._identity:
            raise foreign
        self._take_over(saved)
        self._drift.drifting = frozenset(saved.header.drifting)
        if compiled := self._compiled_step:
            states = compiled.graph.states
            state = states.unpack(self._state)
            packing = Packing(self._private(state))
            if saved.private.shape != (packing.size,):
                raise foreign
            features, of_strategy = packing.unpack(saved.private)
            self._state = states.pack(LiveState(state.live, features, state.strategy | of_strategy))
            self.validator.seen = features.time.item()

    def _take_over(self, saved: SavedState) -> None:
        header, live, market = saved.header, saved.live, self._market
        self.validator.zoned, self.validator.names = header.zoned, header.names
        self.undelivered = header.undelivered
        self.validator.learn_size(header.first_times)
        if live is None:
            return
        traded = header.traded
        mismatch = RunError(
            f"The account to go on from holds {', '.join(traded) or 'one instrument'}, and this agent trades other "
            "symbols or holds them in another way. Give the same symbols, or start a new trader."
        )
        if symbols_to_trade(market, self.validator.asked, traded) != traded or header.pair != bool(market.pair):
            raise mismatch
        compiled = compiled_step_for(self._strategy, market, traded)
        fresh = compiled.graph.initial_state
        if live.close.shape != fresh.live.close.shape:
            raise mismatch
        if header.zoned is not None:
            hours.check_zones(market.hours, header.zoned)
        offered = saved.transferable if header.actions == actions_of(market) else {}
        of_strategy = fresh.strategy | {name: offered[name] for name in self._strategy.transferable if name in offered}
        self.validator.settle(compiled, saved.recent_bars())
        live = taken_over(market, live)
        self._state = compiled.graph.states.pack(LiveState(live, fresh.features, of_strategy))

    def _account(self) -> LiveAccount:
        assert self._compiled_step
        return self._compiled_step.accounts.unpack(self._state_on(self._compiled_step))

    @property
    def _shown(self) -> Accounts:
        assert self._compiled_step
        return self._compiled_step.layout.shown

    def _by_asset(self, values: np.ndarray) -> Any:
        return self._shown.by_asset(values.ravel().tolist())

    def _by_account(self, values: np.ndarray) -> Any:
        return self._shown.by_account(values.ravel().tolist())

    def _by_position(self, layout: SymbolLayout, targets: np.ndarray) -> Any:
        """None for an account that is warming up."""
        chosen = [None if math.isnan(target) else target for target in targets.tolist()]
        return None if self._market.one_account and chosen[0] is None else layout.shown.by_position(chosen)
