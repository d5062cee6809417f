"""The fast path for stepping a single Trading-v0, which is how most libraries use it."""

from collections.abc import Callable
from operator import methodcaller
from typing import Any

import numpy as np
import optree

from btprep.envs.batch import Engine, EpisodeBatch, Simulator
from btprep.envs.settings import EnvSettings
from btprep.envs.spaces import EnvTables, Observation
from btprep.market import scalars
from btprep.market.broker import settle
from btprep.market.episodes import is_over
from btprep.market.orders import order
from btprep.market.panels import MarketData
from btprep.market.rewards import named_reward
from btprep.market.state import Account, Bar, rows_of


class SingleEpisode(EpisodeBatch):
    """A batch of one that takes the steps within an episode on NumPy scalars, by the same rules.

    The batch's arrays go stale meanwhile, and are brought up to date before its own `reset` or `step`.
    """

    def __init__(self, settings: EnvSettings, tables: EnvTables, make_engine: Callable[[MarketData], Engine]) -> None:
        super().__init__(settings, tables, make_engine)
        market = self._market
        unusual = market.one_account or market.costs or market.sizing or callable(market.reward) or self._rendering
        self._simulator = self.engine if isinstance(self.engine, Simulator) and not unusual else None
        self._scalar_state: tuple[int, Account, Bar] | None = None

    def step_within_episode(self, action: Any) -> tuple[Observation, float, bool, bool, dict] | None:
        """Step as `gym.Env.step` does. Return None, with no change, if `step` is needed, as at an episode's end."""
        if not (self._simulator and self._running):
            return None
        market, bar_at = self._market, self._simulator.scalar_bar
        if not (state := self._scalar_state):
            state = int(self._rows[0]), rows_of(self.engine.account, (0, 0)), bar_at(self._rows[0])
        row, account, bar = state
        if self._ends[0] - row < 2 * market.decide_every:
            return None
        position, reward = self.actions.position(action), 0.0
        for _ in range(market.decide_every):
            before, ordered = account, order(scalars, market, account, position, bar)
            account = settle(scalars, market, ordered, bar := bar_at(row := row + 1)).after
            reward += float(named_reward(market, before, account))
        if is_over(market, account):
            return None
        self._scalar_state = row, account, bar
        info = {"time": self._times[row], "symbol": self._symbols[0], "equity": account.equity}
        info["target"], info["size"] = np.array([account.target]), np.array([account.size])
        return self._observer.of_scalars(row, account, bar), reward, False, False, info

    def reset(self, *arguments: Any, **options: Any) -> None:
        self._sync_arrays()
        super().reset(*arguments, **options)

    def step(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self._sync_arrays()
        return super().step(positions)

    def _sync_arrays(self) -> None:
        if self._scalar_state:
            (self._rows[0], account, _), self._scalar_state = self._scalar_state, None
            self.engine.account = optree.tree_map(methodcaller("reshape", 1, 1), account)
