"""btprep/Backtrader-v0: backtrader fills the orders and keeps the account, and may run the user's own strategy."""

from functools import partial
from typing import Any

import backtrader as bt
import numpy as np

from btprep.data.aligning import Bars
from btprep.envs.settings import EnvSettings
from btprep.envs.stepping import MakeStrategy, SteppedCerebro
from btprep.envs.strategies import Readings, reward_of
from btprep.envs.trading import TradingEnv
from btprep.errors import ConfigError
from btprep.market.broker import open_accounts
from btprep.market.cerebro import Clerk
from btprep.market.reel import Reel
from btprep.market.rewards import rewards
from btprep.market.tape import Tape
from btprep.timers import timer


class BacktraderEnv(TradingEnv):
    """`strategy` is a subclass of `bt.Strategy`. It may have `get_observation` and `get_reward`, called at each bar."""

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
        """That of the latest episode."""
        return self._backtrader.strategy

    def _engine(self, settings: EnvSettings, reel: Reel) -> "Backtrader":
        self._backtrader = Backtrader(settings, reel, self._strategy, self._tables.columns)
        return self._backtrader


class Backtrader:
    """The engine of one account. Each episode has a new Cerebro, since one keeps every order that it has seen."""

    def __init__(self, settings: EnvSettings, reel: Reel, strategy: MakeStrategy | None, taken: list[str]) -> None:
        self._market, self._reel, self._make_strategy = settings.market, reel, strategy
        self._readings = Readings(settings.rows, len(reel.tapes[0].views), taken)
        self._cerebro: SteppedCerebro | None = None
        self.strategy: bt.Strategy | None = None
        self.account, self.spans, self._lead_in = open_accounts(self._market, 1, reel.assets), reel.spans, 0
        if strategy:
            self._meet_strategy(settings)

    @property
    def columns(self) -> list[str]:
        return self._readings.names

    def window(self) -> np.ndarray | None:
        return self._readings.window()

    def open(self, which: np.ndarray, rows: np.ndarray) -> None:
        self.close()
        tape, offset = self._reel.locate(rows[0])
        start, market = rows.item() - offset, self._market
        stop = min(start + market.episode_bars + market.decide_every + 1, len(tape))
        first = _lead_in_from(tape, start, self._lead_in) if self._lead_in else start
        with timer("backtrader"):
            self._cerebro = cerebro = SteppedCerebro(market, tape, range(first, stop), self._make_strategy)
            self.strategy, self._clerk = cerebro.strategy, Clerk(cerebro.strategy, market, tape)
            while cerebro.row < start:
                cerebro.cancel_orders()  # an episode starts flat, whatever the strategy did before it
                cerebro.advance()
                if start - cerebro.row < self._readings.rows:
                    self._readings.take(cerebro.strategy)
        self.account = self._clerk.account

    def trade(self, which: np.ndarray, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        cerebro, before = self._cerebro, self.account
        assert cerebro is not None
        with timer("backtrader"):
            self._clerk.order(cerebro.row, positions)
            cerebro.advance()
            fill = self._clerk.settle(cerebro.row)
            self._readings.take(cerebro.strategy)
            own_reward = reward_of(cerebro.strategy)
        if cerebro.asked_to_stop:
            self._clerk.account = self._clerk.account._replace(halted=np.ones((1, 1), bool))
        self.account = self._clerk.account
        return rewards(self._market, before, self.account, fill) if own_reward is None else np.array([own_reward])

    def close(self) -> None:
        cerebro, self._cerebro = self._cerebro, None
        if cerebro:
            cerebro.stop()

    def _meet_strategy(self, settings: EnvSettings) -> None:
        """Only a strategy that has run can tell how many bars it needs, and what it observes."""
        tape = max(self._reel.tapes, key=len)
        probe = SteppedCerebro(self._market, tape, range(len(tape)), self._make_strategy)
        self._lead_in = max(settings.warmup, probe.warmup + settings.rows - 1)
        self.spans = [
            range(max(span.start, span.stop - len(tape) + _first_ready(tape, self._lead_in)), span.stop)
            for tape, span in zip(self._reel.tapes, self.spans, strict=True)
        ]
        if hasattr(probe.strategy, "get_observation") and (span := max(self.spans, key=len)):
            self.open(np.ones(1, bool), np.array([span.start]))
            self._cerebro = self.strategy = None  # it was no episode, so it is not stopped as one


def _first_ready(tape: Tape, bars: int) -> int:
    """The first row before which every asset has had this many bars of its own."""
    return max(int(np.searchsorted(present.cumsum(), bars + 1)) for present in tape.bars.present.T)


def _lead_in_from(tape: Tape, start: int, bars: int) -> int:
    """The last row from which every asset has this many bars of its own before its latest, as of the row `start`."""
    now = tape.times[start]
    earliest = min(own.index[own.index.searchsorted(now, "right") - 1 - bars] for own in tape.instruments.values())
    return int(tape.times.searchsorted(earliest))
