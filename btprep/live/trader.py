"""A trained agent that is given one bar at a time."""

import math
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from btprep.data.instruments import NAMELESS, Bars, all_times, as_instruments
from btprep.errors import ConfigError, RunError
from btprep.live import feed
from btprep.live.feed import FeedValidator
from btprep.live.saving import Header, Saved, actions_of, identity, read_state, write_state
from btprep.live.state import Book, State, flat
from btprep.live.step import CompiledStep, compiled_step_for
from btprep.live.symbols import symbols_to_trade
from btprep.market import Market, hours
from btprep.strategies.policies import Policy

if TYPE_CHECKING:
    from btprep.data.schema import DataSchema


class Trader:
    """Makes the decisions of a backtest, one bar at a time and at a constant cost. Get one from `agent.live()`.

    A call that raises an error changes nothing. For several symbols, numbers come and go as `{symbol: number}`.
    """

    def __init__(
        self,
        policy: Policy,
        market: Market,
        schema: "DataSchema | None",
        state: str | PathLike | None = None,
        *,
        symbols: Sequence[str] | None = None,
        take_over: "Trader | str | PathLike | None" = None,
    ) -> None:
        self._policy, self._market = policy, market
        self.validator = FeedValidator(policy, market, require_trained(schema), symbols)
        self._state: np.ndarray | None = None  # until its first bar
        if state is not None and take_over is not None:
            raise ConfigError("A state has an account of its own, so give either state or take_over.")
        if state is not None:
            self._restore(Path(state))
        elif take_over is not None:
            self._take_over(take_over._saved() if isinstance(take_over, Trader) else read_state(Path(take_over)))

    @property
    def time(self) -> pd.Timestamp | None:
        """Of the account's last bar."""
        seconds = self._book().time.item() if self._compiled_step else -math.inf
        return None if math.isinf(seconds) else self.validator.timestamp(seconds)

    @property
    def equity(self) -> Any:
        """At the last close."""
        return self._by_account(self._book().account.equity) if self._compiled_step else self._market.cash

    @property
    def held(self) -> Any:
        """The units held at the last close."""
        return self._by_symbol(self._book().account.size) if self._compiled_step else 0.0

    @property
    def wanted(self) -> Any:
        """The units to hold from the next open. The order to place is this less `held`."""
        return self._by_symbol(self._book().account.ordered) if self._compiled_step else 0.0

    @property
    def halted(self) -> Any:
        """Whether ruin or a limit has ended trading."""
        return self._by_account(self._book().account.halted) if self._compiled_step else False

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
        validator.compiled = compiled
        return self

    def step(self, bar: Any, *, units: Any = None, equity: Any = None, entry: Any = None) -> Any:
        """The target position at the close of `bar`, as a fraction of equity, or None during the warm-up.

        `bar` is a row of bars, a dict with "time" and the columns, or `{symbol: bar}` for those that have one.
        To decide from a real account in place of the paper one, give the `units` that it holds and its `equity` at
        this close. `entry` is their average price, which is otherwise estimated from the opens.
        """
        validator, bars = self.validator, feed.by_symbol(bar)
        time, trained = feed.time_of(bars), validator.schema.symbols
        compiled = validator.find_step(trained if set(bars) <= set(trained) else bars)
        placed = validator.place(compiled.layout, bars)
        table = feed.table_of(compiled.layout, placed, validator.schema.absent)
        unreported = units is None and equity is None and entry is None
        report = compiled.stepper.no_report if unreported else feed.report_of(compiled.layout, units, equity, entry)
        validator.check_time(compiled.layout, time, placed)
        state, targets = compiled.step(self._state_on(compiled), time, table, self._in_hours(time), report)
        validator.warn_of_oddities(time, table[0])  # a warning may be an error, so nothing has changed yet
        validator.note(compiled.layout, time, placed)
        validator.compiled, self._state = compiled, state
        return self._chosen(targets, compiled.layout.traded)

    def save(self, path: str | PathLike) -> None:
        """Write its state, for `agent.live(path)`. A crash leaves either the old file or the new one."""
        write_state(Path(path), self._saved())

    @property
    def _compiled_step(self) -> CompiledStep | None:
        return self.validator.compiled

    def _state_on(self, compiled: CompiledStep) -> np.ndarray:
        return compiled.opening if self._state is None else self._state

    def _in_hours(self, time: pd.Timestamp) -> bool:
        sessions, size = self._market.hours, self.validator.schema.bar_seconds
        return not sessions or hours.may_hold(sessions, np.array([time.timestamp()]), size).item()

    def _chosen(self, targets: np.ndarray, traded: tuple[str, ...]) -> Any:
        chosen = [None if math.isnan(target) else target for target in targets.tolist()]
        if self._market.pair or traded == (NAMELESS,):
            return chosen[0]
        waiting = self._market.portfolio and chosen[0] is None
        return None if waiting else dict(zip(traded, chosen, strict=True))

    def _saved(self) -> Saved:
        header = Header(
            agent=identity(self._policy, self._market),
            traded=self._compiled_step.layout.traded if self._compiled_step else (),
            pair=bool(self._market.pair),
            actions=actions_of(self._market),
            zoned=self.validator.zoned,
            names=self.validator.names,
        )
        if not self._compiled_step:
            return Saved(header, None, np.zeros(0))
        return Saved(header, self._book(), self._state_on(self._compiled_step)[self._compiled_step.books.size :])

    def _restore(self, path: Path) -> None:
        saved = read_state(path)
        foreign = RunError(
            f"The state in {path} belongs to another agent, or to this one before it was trained further. To carry "
            "on with its account alone, give it as take_over (--take-over), and warm up on recent bars."
        )
        if saved.header.agent != identity(self._policy, self._market):
            raise foreign
        self._take_over(saved)
        if compiled := self._compiled_step:
            state = np.concatenate([self._state_on(compiled)[: compiled.books.size], saved.mind])
            if state.shape != compiled.opening.shape:
                raise foreign
            self._state, self.validator.seen = state, compiled.stepper.packing.read(state).mind.time.item()

    def _take_over(self, saved: Saved) -> None:
        header, book, _ = saved
        self.validator.zoned, self.validator.names = header.zoned, header.names
        if book is None:
            return
        traded = header.traded
        own = symbols_to_trade(self._market, self.validator.asked, traded)
        compiled = compiled_step_for(self._policy, self._market, traded)
        fresh = compiled.stepper.opening
        if own != traded or header.pair != bool(self._market.pair) or book.close.shape != fresh.book.close.shape:
            raise RunError(
                f"The account to go on from holds {', '.join(traded) or 'one instrument'}, and this agent trades other "
                "symbols or holds them in another way. Give the same symbols, or start a new trader."
            )
        if header.actions != actions_of(self._market):
            book = book._replace(last_action=fresh.book.last_action)
        if header.zoned is not None:
            hours.check_zones(self._market.hours, header.zoned)
        self.validator.compiled, self._state = compiled, flat(State(book, fresh.mind))

    def _book(self) -> Book:
        assert self._compiled_step
        return self._compiled_step.books.read(self._state_on(self._compiled_step))

    def _by_symbol(self, values: np.ndarray) -> Any:
        assert self._compiled_step
        found = dict(zip(self._compiled_step.layout.traded, values.ravel().tolist(), strict=True))
        return found.get(NAMELESS, found)

    def _by_account(self, values: np.ndarray) -> Any:
        return values.item() if self._market.portfolio or self._market.pair else self._by_symbol(values)


def require_trained(schema: "DataSchema | None") -> "DataSchema":
    if schema is None:
        raise RunError("The agent has not been fitted to any bars, so it cannot trade them. Call fit(bars) first.")
    return schema
