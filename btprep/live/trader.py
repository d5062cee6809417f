"""A trained agent that is given one bar at a time."""

import math
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from btprep.data.instruments import Bars, all_times, as_instruments
from btprep.data.schema import DataSchema
from btprep.data.spacing import epoch_seconds
from btprep.errors import ConfigError, RunError
from btprep.live import feed
from btprep.live.feed import FeedValidator
from btprep.live.saving import Header, SavedState, actions_of, identity, read_state, write_state
from btprep.live.state import LiveAccount, LiveState
from btprep.live.step import CompiledStep, compiled_step_for
from btprep.live.symbols import symbols_to_trade
from btprep.market import Market, hours
from btprep.market.accounts import Accounts
from btprep.strategies.strategy import Strategy


class Trader:
    """Makes the decisions of a backtest, one bar at a time and at a constant cost. Get one from `agent.live()`.

    A call that raises an error changes nothing. For several symbols, numbers come and go as `{symbol: number}`.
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
    ) -> None:
        self._strategy, self._market = strategy, market
        self.validator = FeedValidator(strategy, market, schema, symbols)
        self._state: np.ndarray | None = None  # until its first bar
        if state is not None and take_over is not None:
            raise ConfigError("A state has an account of its own, so give either state or take_over.")
        if state is not None:
            self._restore(Path(state))
        elif take_over is not None:
            self._take_over(take_over._saved() if isinstance(take_over, Trader) else read_state(Path(take_over)))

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
        """The units to hold from the next open. The order to place is this less `held`."""
        return self._by_asset(self._account().account.ordered) if self._compiled_step else 0.0

    @property
    def halted(self) -> Any:
        """Whether ruin or a limit has ended trading."""
        return self._by_account(self._account().account.halted) if self._compiled_step else False

    def warm_up(self, history: Bars) -> "Trader":
        """Take in earlier bars without deciding on them. An account that is already trading holds through them."""
        validator, instruments = self.validator, as_instruments(history)
        compiled = validator.find_step(instruments)
        if frames := validator.check_series(compiled.layout, instruments):
            times = all_times(frames.values())
            first, last = ([at for at, x in frames.items() if x.index[end] == times[end]] for end in (0, -1))
            validator.check_time(compiled.layout, times[0], first)
            self._state = compiled.warm_up(self._state_on(compiled), frames, times)
            validator.note(compiled.layout, times[-1], last)
            validator.learn_size(epoch_seconds(times[-feed.BARS_TO_JUDGE :]).tolist())
        validator.compiled = compiled
        return self

    def step(self, bar: Any, *, units: Any = None, equity: Any = None, entry: Any = None) -> Any:
        """The target position at the close of `bar`, as a fraction of equity, or None during the warm-up.

        `bar` is a row of bars, a dict with "time" and the columns, or `{symbol: bar}` for those that have one.
        To decide from a real account in place of the paper one, give the `units` that it holds and its `equity` at
        this close. `entry` is their average price, which is otherwise estimated from the opens.
        """
        validator, bars = self.validator, feed.bars_by_symbol(bar)
        time, trained = feed.time_of(bars), validator.schema.symbols
        compiled = validator.find_step(trained if set(bars) <= set(trained) else bars)
        placed = validator.place(compiled.layout, bars)
        table = feed.table_of(compiled.layout, placed, validator.schema.absent)
        unreported = units is None and equity is None and entry is None
        report = compiled.graph.no_report if unreported else feed.report_of(compiled.layout, units, equity, entry)
        validator.check_time(compiled.layout, time, placed)
        state, targets, _ = compiled.step(self._state_on(compiled), time, table, self._in_hours(time), report)
        validator.warn_of_oddities(time, table[0])  # a warning may be an error, so nothing has changed yet
        validator.note(compiled.layout, time, placed)
        validator.learn_size([validator.seen])
        validator.compiled, self._state = compiled, state
        return self._by_position(targets)

    def save(self, path: str | PathLike) -> None:
        """Write its state, for `agent.live(path)`. A crash leaves either the old file or the new one."""
        write_state(Path(path), self._saved())

    @property
    def _compiled_step(self) -> CompiledStep | None:
        return self.validator.compiled

    def _state_on(self, compiled: CompiledStep) -> np.ndarray:
        return compiled.initial_state if self._state is None else self._state

    def _in_hours(self, time: pd.Timestamp) -> bool:
        if not (sessions := self._market.hours):
            return True
        size = self.validator.bar_seconds([time.timestamp()])
        return bool(size) and hours.may_hold(sessions, np.array([time.timestamp()]), size).item()

    def _saved(self) -> SavedState:
        header = Header(
            agent=identity(self._strategy, self._market),
            traded=self._compiled_step.layout.traded if self._compiled_step else (),
            pair=bool(self._market.pair),
            actions=actions_of(self._market),
            zoned=self.validator.zoned,
            names=self.validator.names,
            first_times=self.validator.first_times,
        )
        if not (compiled := self._compiled_step):
            return SavedState(header)
        return SavedState.of(header, compiled.graph.states.unpack(self._state_on(compiled)), self._strategy)

    def _restore(self, path: Path) -> None:
        saved = read_state(path)
        foreign = RunError(
            f"The state in {path} belongs to another agent, or to this one before it was trained further. To carry "
            "on with its account alone, give it as take_over (--take-over), and warm up on recent bars."
        )
        if saved.header.agent != identity(self._strategy, self._market):
            raise foreign
        self._take_over(saved)
        if compiled := self._compiled_step:
            states = compiled.graph.states
            if not (state := saved.with_private_part(states.unpack(self._state), self._strategy)):
                raise foreign
            self._state, self.validator.seen = states.pack(state), state.features.time.item()

    def _take_over(self, saved: SavedState) -> None:
        header, live, market = saved.header, saved.live, self._market
        self.validator.zoned, self.validator.names = header.zoned, header.names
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
        self.validator.compiled = compiled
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

    def _by_position(self, targets: np.ndarray) -> Any:
        """None for an account that is warming up."""
        chosen = [None if math.isnan(target) else target for target in targets.tolist()]
        return None if self._market.one_account and chosen[0] is None else self._shown.by_position(chosen)
