"""btprep/Backtrader-v0: backtrader fills the orders and keeps the account, and may run the user's own strategy.

backtrader has no public way to advance one bar at a time without a thread, so this module calls its private methods.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import backtrader as bt
import numpy as np

from btprep.data.instruments import Bars
from btprep.envs.settings import EnvSettings
from btprep.envs.spaces import LARGEST
from btprep.envs.trading import TradingEnv
from btprep.errors import ConfigError
from btprep.market import Market, quick
from btprep.market.cerebro import BacktraderAdapter, make_cerebro
from btprep.market.orders import order
from btprep.market.panels import MarketData, Panel
from btprep.market.rewards import rewards
from btprep.market.state import open_accounts
from btprep.timers import timer

MakeStrategy = Callable[..., bt.Strategy]


class BacktraderEnv(TradingEnv):
    """A trading environment in which backtrader fills the orders.

    `strategy` is a subclass of `bt.Strategy`. It may have `get_observation` and `get_reward`, called at each bar.
    """

    def __init__(self, bars: Bars, strategy: MakeStrategy | None = None, **settings: Any) -> None:
        kind = strategy.func if isinstance(strategy, partial) else strategy
        if kind is not None and not (isinstance(kind, type) and issubclass(kind, bt.Strategy)):
            raise ConfigError(
                f"strategy is {strategy!r:.200}, but must be a subclass of bt.Strategy. To set its params, pass "
                "functools.partial(MyStrategy, period=14)."
            )
        self._strategy = strategy
        super().__init__(bars, **settings)

    @property
    def strategy(self) -> bt.Strategy | None:
        """The strategy instance of the latest episode."""
        return self._backtrader.strategy

    def _engine(self, settings: EnvSettings, market_data: MarketData) -> "BacktraderEngine":
        self._backtrader = BacktraderEngine(settings, market_data, self._strategy, self._tables.columns)
        return self._backtrader


class BacktraderEngine:
    """Runs one account's episodes in backtrader. Each has a new Cerebro, since one keeps every order it has seen."""

    def __init__(
        self, settings: EnvSettings, market_data: MarketData, strategy: MakeStrategy | None, taken: list[str]
    ) -> None:
        self._market, self._market_data, self._make_strategy = settings.market, market_data, strategy
        self._observations = ObservationWindow(settings.rows, len(market_data.panels[0].frames), taken)
        self._cerebro: SteppedCerebro | None = None
        self.strategy: bt.Strategy | None = None
        self.account = open_accounts(self._market, 1, market_data.assets)
        self.spans, self._lead_in = market_data.spans, 0
        if strategy:
            self._probe_strategy(settings)

    @property
    def columns(self) -> list[str]:
        return self._observations.names

    def window(self) -> np.ndarray | None:
        return self._observations.values

    def open(self, which: np.ndarray, rows: np.ndarray) -> None:
        """Start an episode at `rows[0]`, after running the strategy over the bars that it needs to warm up."""
        self.close()
        panel, offset = self._market_data.locate(rows[0])
        start, market = rows.item() - offset, self._market
        stop = min(start + market.episode_bars + market.decide_every + 1, len(panel))
        first = _lead_in_from(panel, start, self._lead_in) if self._lead_in else start
        with timer("backtrader"):
            self._cerebro = cerebro = SteppedCerebro(market, panel, range(first, stop), self._make_strategy)
            self.strategy, self._adapter = cerebro.strategy, BacktraderAdapter(cerebro.strategy, market, panel)
            while cerebro.row < start:
                cerebro.cancel_orders()  # an episode starts flat, whatever the strategy did before it
                cerebro.advance()
                if start - cerebro.row < self._observations.rows:
                    self._observations.collect(cerebro.strategy)
        self.account = self._adapter.account

    def trade(self, which: np.ndarray, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Order the positions, advance one bar, and return the reward."""
        cerebro, before = self._cerebro, self.account
        assert cerebro is not None
        with timer("backtrader"):
            self._adapter.submit(cerebro.row, order(quick, self._market, before, positions, self._market_data.at(rows)))
            cerebro.advance()
            entry = self._adapter.settle()
            self._observations.collect(cerebro.strategy)
            own_reward = reward_of(cerebro.strategy)
        if cerebro.asked_to_stop:
            self._adapter.account = self._adapter.account._replace(halted=np.ones((1, 1), bool))
        self.account = self._adapter.account
        return rewards(self._market, before, entry) if own_reward is None else np.array([own_reward])

    def close(self) -> None:
        cerebro, self._cerebro = self._cerebro, None
        if cerebro:
            cerebro.stop()

    def _probe_strategy(self, settings: EnvSettings) -> None:
        """Run the user's strategy once, which is the only way to learn how many bars it needs and what it observes."""
        panel = max(self._market_data.panels, key=len)
        probe = SteppedCerebro(self._market, panel, range(len(panel)), self._make_strategy)
        self._lead_in = max(settings.warmup, probe.warmup + settings.rows - 1)
        self.spans = [
            range(max(span.start, span.stop - len(panel) + _first_ready(panel, self._lead_in)), span.stop)
            for panel, span in zip(self._market_data.panels, self.spans, strict=True)
        ]
        if hasattr(probe.strategy, "get_observation") and (span := max(self.spans, key=len)):
            self.open(np.ones(1, bool), np.array([span.start]))
            self._cerebro = self.strategy = None  # this was not an episode, so skip the strategy's `stop`


def _first_ready(panel: Panel, bars: int) -> int:
    """Return the first row before which every asset has had this many bars of its own."""
    return max(int(np.searchsorted(present.cumsum(), bars + 1)) for present in panel.bars.present.T)


def _lead_in_from(panel: Panel, start: int, bars: int) -> int:
    """Return the row to run from so that, by the row `start`, every asset has had `bars` bars before its latest."""
    now = panel.times[start]
    earliest = min(own.index[own.index.searchsorted(now, "right") - 1 - bars] for own in panel.instruments.values())
    return int(panel.times.searchsorted(earliest))


class _SetUpDone(Exception):
    """Raised to leave `Cerebro.run` once it has set everything up, before its own loop begins."""


class SteppedCerebro:
    """A Cerebro that advances one bar at a time, when it is asked to.

    Nothing is preloaded, so a strategy cannot read a later bar, and an episode pays only for those it reaches.
    """

    def __init__(self, market: Market, panel: Panel, rows: range, strategy: MakeStrategy | None) -> None:
        self._cerebro = cerebro = make_cerebro(market, panel, rows)
        cerebro.addstrategy(strategy or bt.Strategy)
        cerebro._runnext = _stop_before_loop
        with suppress(_SetUpDone):
            cerebro.run(preload=False, runonce=False)
        (self.strategy,) = cerebro.runningstrats
        self._has_user_strategy = strategy is not None
        self._feeds = [cerebro.datasbyname.get(symbol) for symbol in panel.instruments]
        self._present, self.row = panel.bars.present, rows.start - 1
        for feed in cerebro.datas:  # as in Cerebro's own loop, or the broker could not value one that has yet to list
            feed.next(ticks=False)
            feed.rewind()

    @property
    def warmup(self) -> int:
        """The number of bars before all the strategy's indicators have a value."""
        return max(self.strategy._minperiods) - 1

    @property
    def asked_to_stop(self) -> bool:
        return self._cerebro._event_stop

    def advance(self) -> None:
        """Move to the close of the next row: its bars arrive, the broker fills orders, and the strategy runs."""
        self.row += 1
        for feed, present in zip(self._feeds, self._present[self.row].tolist(), strict=True):
            if present:
                feed.next(ticks=False)
                moved = feed
        if self._has_user_strategy:
            self._run_strategy(moved.datetime[0])
        else:  # a strategy that only places the agent's orders has no code to run, and no use for notices
            self._cerebro.broker.next()
            self._cerebro.broker.notifs.clear()

    def cancel_orders(self) -> None:
        for placed in self._cerebro.broker.get_orders_open():
            self._cerebro.broker.cancel(placed)

    def stop(self) -> None:
        self.strategy._stop()

    def _run_strategy(self, now: float) -> None:
        self._cerebro._check_timers([self.strategy], now, cheat=True)
        self._cerebro._brokernotify()
        with timer("strategy"):
            self._cerebro._check_timers([self.strategy], now)
            self.strategy._next()


def _stop_before_loop(_: object) -> None:
    raise _SetUpDone


class ObservationWindow:
    """Keeps the last `rows` results of a strategy's `get_observation`. The names in `taken` are not allowed."""

    def __init__(self, rows: int, positions: int, taken: Collection[str]) -> None:
        self.rows, self._positions, self._taken = rows, positions, taken
        self.names: list[str] = []
        self.values: np.ndarray | None = None  # [1, P, W, K]

    def collect(self, strategy: bt.Strategy) -> None:
        """Call the strategy's `get_observation`, if it has one, and append the checked values."""
        if not hasattr(strategy, "get_observation"):
            return
        with timer("strategy"):
            given = strategy.get_observation()
        if self.values is None:
            self.names = self._checked_names(given)
            self.values = np.zeros((1, self._positions, self.rows, len(self.names)))
        if not isinstance(given, Mapping) or given.keys() != set(self.names):
            raise ConfigError(
                f"get_observation() gave {given!r:.200} {_when(strategy)}, but must always give the names {self.names}."
            )
        self.values[:, :, :-1] = self.values[:, :, 1:]
        for column, name in enumerate(self.names):
            self.values[0, :, -1, column] = _numbers(given[name], self._positions, strategy, name)

    def _checked_names(self, given: Any) -> list[str]:
        if not (isinstance(given, Mapping) and given and all(isinstance(x, str) and x.isidentifier() for x in given)):
            raise ConfigError(
                f"get_observation() gave {given!r:.200}, but must give numbers by name, as in {{'rsi14': self.rsi[0]}}."
            )
        if taken := sorted(given.keys() & {*self._taken, "time"}):
            raise ConfigError(f"get_observation() gave {taken[0]!r}, but the observation has that already. Rename it.")
        return list(given)


def reward_of(strategy: bt.Strategy) -> float | None:
    """Return the checked result of the strategy's `get_reward`, or None if it has no such method."""
    if not hasattr(strategy, "get_reward"):
        return None
    with timer("strategy"):
        given = strategy.get_reward()
    return float(np.squeeze(_numbers(given, 1, strategy)))


def _numbers(given: Any, count: int, strategy: bt.Strategy, name: str | None = None) -> np.ndarray | float:
    """Check that `given` is one finite number, or `count` of them: the observation `name`, or else the reward."""
    if isinstance(given, float) and abs(given) <= LARGEST:
        return given
    what = f"get_observation()[{name!r}]" if name else "get_reward()"
    if isinstance(given, bt.LineRoot):
        raise ConfigError(f"{what} is a whole line of backtrader's. Take its present value, with [0].")
    values = np.asarray(given)
    if values.shape not in ((), (count,)) or values.dtype.kind not in "biuf" or not (np.abs(values) <= LARGEST).all():
        each = f", or one for each of the {count} assets" if count > 1 else ""
        raise ConfigError(f"{what} is {given!r:.200} {_when(strategy)}, but must be a finite number{each}.")
    return values


def _when(strategy: bt.Strategy) -> str:
    return f"at {strategy.datetime.datetime().isoformat()}"
