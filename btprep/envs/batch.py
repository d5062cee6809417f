"""B episodes side by side, on either engine. The Gymnasium classes only dress this in their interfaces."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from btprep.data.spacing import instants
from btprep.envs.actions import Actions
from btprep.envs.observations import Observation, Observer
from btprep.envs.placing import Placer, require_bars
from btprep.envs.settings import EnvSettings
from btprep.envs.simulator import Engine
from btprep.envs.tables import Tables
from btprep.errors import BtprepError
from btprep.market.episodes import is_over
from btprep.market.reel import Reel


class NoEpisode(BtprepError, ResetNeeded):
    pass


class Batch:
    def __init__(self, settings: EnvSettings, tables: Tables, make_engine: Callable[[Reel], Engine]) -> None:
        self._market, self._rendering = settings.market, bool(settings.render_mode)
        self._reel = reel = Reel(tables.tapes, max(settings.warmup, tables.warmup + settings.rows - 1))
        require_bars(self._market, reel, reel.spans)
        self.engine = make_engine(reel)
        self._placer = Placer(self._market, reel, self.engine.spans)
        self._observer = Observer(settings, tables, reel)
        self.columns = [*tables.columns, *self.engine.columns]
        self.observation_space = self._observer.space(len(self.columns))
        self.actions = Actions(self._market, self._observer.positions)

        count, self._times = len(self.engine.account.equity), instants(reel.times)
        self._rows, self._ends = np.zeros((2, count), np.int64)  # of each one's close, and the last that it can reach
        self._symbols = np.full(count, "", object)
        self._trails: list[list[np.ndarray]] = [[] for _ in range(count)]
        self._rngs: Sequence[np.random.Generator] = ()
        self._running = False
        self.over = np.zeros(count, bool)

    def reset(self, rngs: Sequence[np.random.Generator], options: Mapping[str, Any] | None, *, seeded: bool) -> None:
        row = self._placer.row_asked_for(options) if options else None
        self._rngs, self._running = rngs, False
        if seeded:
            self._rows[:] = 0  # or episodes that go in order would not repeat
        self._start(np.ones_like(self.over), row)
        self.over, self._running = np.zeros_like(self.over), True

    def step(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rewards, and which episodes terminated and were truncated. Those that were over start again instead."""
        if not self._running:
            raise NoEpisode("No episode is running: none has begun, or an error ended it. Call reset() first.")
        self._running, going, stride = False, ~self.over, self._market.decide_every
        reward = self._trade(going, positions)
        for _ in range(stride - 1):
            reward = reward + self._trade(going, positions)
        terminated, truncated = np.zeros((2, len(going)), bool)
        ended = is_over(self._market, self.engine.account)[:, 0] | (self._ends - self._rows < stride)
        if np.count_nonzero(ended):  # as are those that were over, which have not moved
            terminated = going & self.engine.account.halted[:, 0]
            truncated = going & ended & ~terminated
            reward = reward + self._liquidate(terminated, positions)
            if self.over.any():
                self._start(self.over)
        self.over, self._running = terminated | truncated, True
        return reward, terminated, truncated

    def observe(self) -> Observation:
        return self._observer(self._rows, self.engine.account, self.engine.window())

    def info(self) -> dict[str, np.ndarray]:
        account = self.engine.account
        return {
            "time": self._times[self._rows],
            "symbol": self._symbols.copy(),
            "equity": account.equity[:, 0].copy(),
            "target": account.target.copy(),
            "size": account.size.copy(),
        }

    def render(self) -> list[np.ndarray] | None:
        if not self._rendering:
            return None
        if not self._rngs:
            raise NoEpisode("There is no episode to draw yet. Call reset() first.")
        from btprep.envs.rendering import draw  # Matplotlib loads only for those who ask for it

        return [draw(self._reel, row, np.array(trail)) for row, trail in zip(self._rows, self._trails, strict=True)]

    def close(self) -> None:
        self._running = False
        self.engine.close()

    def _start(self, which: np.ndarray, row: int | None = None) -> None:
        for env in np.flatnonzero(which).tolist():
            self._rows[env] = self._placer.choose(self._rngs[env], env, self._rows[env]) if row is None else row
            self._symbols[env] = ", ".join(self._reel.locate(self._rows[env])[0].instruments)
            self._trails[env].clear()
        self._ends[which] = self._rows[which] + self._placer.room(self._rows[which])
        self.engine.open(which, self._rows)
        self._leave_trail(which)

    def _trade(self, which: np.ndarray, positions: np.ndarray) -> np.ndarray:
        reward = self.engine.trade(which, self._rows, positions)
        self._rows += which
        self._leave_trail(which)
        return reward

    def _liquidate(self, halted: np.ndarray, positions: np.ndarray) -> np.ndarray | float:
        """A halted account orders nothing but its exit. The last step pays for the bars that this takes."""
        until = self._rows.copy()
        for env in np.flatnonzero(halted & self.engine.account.size.any(axis=1)).tolist():
            until[env] += self._bars_to_leave(env)
        return sum((self._trade(self._rows < until, positions) for _ in range((until - self._rows).max())), 0.0)

    def _bars_to_leave(self, env: int) -> int:
        """Until each asset that is held has had a bar. It does not wait for one that has none left in the episode."""
        account, row = self.engine.account, self._rows[env]
        left = self._market.episode_bars + self._market.decide_every - int(account.age[env, 0])
        ahead = self._reel.bars.present[row + 1 : min(row + left, self._ends[env]) + 1, account.size[env] != 0]
        return int(ahead.argmax(axis=0).max()) + 1 if len(ahead) else 0

    def _leave_trail(self, which: np.ndarray) -> None:
        if self._rendering:
            for env in np.flatnonzero(which):
                self._trails[env].append(np.r_[self.engine.account.equity[env], self.engine.account.size[env]])
