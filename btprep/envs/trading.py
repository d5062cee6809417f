"""btprep/Trading-v0, as a single environment and as a vector environment."""

import math
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.seeding import np_random
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from btprep._runtime.settings import check_counts, require_memory
from btprep.data.instruments import Bars
from btprep.envs.batch import Engine, EpisodeBatch, NoEpisode, Simulator, SingleEpisode
from btprep.envs.settings import EnvSettings
from btprep.envs.spaces import Observation, make_tables
from btprep.errors import ConfigError
from btprep.market.panels import MarketData

METADATA = {"render_modes": ["rgb_array"], "render_fps": 10}
MAX_ENVS = 100_000
BYTES_A_NUMBER = 34  # float64 in two observations and in the space's two bounds, which have a mask each


class TradingEnv(gym.Env):
    """One account, which trades `bars` under the rules of `market`. The other settings are those of `EnvSettings`."""

    metadata = METADATA

    def __init__(self, bars: Bars, **settings: Any) -> None:
        self._settings = EnvSettings(**settings)
        self._tables = make_tables(bars, self._settings)
        self.market, self.bars = self._settings.market, self._tables.instruments
        self.features = None if self._settings.raw else self._settings.features
        self.render_mode = self._settings.render_mode
        self._set_up(self._settings)

    def widen(self, rows: int) -> None:
        """Observe at least this many bars, from the next `reset` on."""
        if rows > self.window:
            self.close()
            self._set_up(EnvSettings(**{**dict(self._settings), "window": rows}))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        self._batch.reset([self.np_random], options, seeded=seed is not None)
        return self._observation(), self._info()

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict]:
        if self._batch.over[0]:
            raise NoEpisode("The episode has ended, so there is no step to take. Call reset() to start another.")
        if found := self._batch.step_within_episode(action):
            return found
        reward, terminated, truncated = self._batch.step(self._batch.actions.positions(action, ()))
        return self._observation(), reward.item(), terminated.item(), truncated.item(), self._info()

    def render(self) -> Any:
        frames = self._batch.render()
        return frames and frames[0]

    def close(self) -> None:
        self._batch.close()

    def _set_up(self, settings: EnvSettings) -> None:
        self._batch = batch = SingleEpisode(settings, self._tables, partial(self._engine, settings))
        self.window, self.columns = settings.rows, batch.columns
        self.observation_space, self.action_space = batch.observation_space, batch.actions.space

    def _engine(self, settings: EnvSettings, market_data: MarketData) -> Engine:
        return Simulator(settings.market, market_data, 1)

    def _observation(self) -> Observation:
        seen = self._batch.observe()
        return {name: x[0] for name, x in seen.items()} if isinstance(seen, dict) else seen[0]

    def _info(self) -> dict[str, Any]:
        return {name: x[0] for name, x in self._batch.info().items()}


class TradingVectorEnv(VectorEnv):
    """`num_envs` accounts in one set of arrays. Each behaves as a `TradingEnv` does, and is reset on its next step."""

    metadata = METADATA | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(self, bars: Bars, num_envs: int = 1, *, max_episode_steps: int | None = None, **settings: Any) -> None:
        if not isinstance(num_envs, int | np.integer) or not 1 <= num_envs <= MAX_ENVS:
            raise ConfigError(f"num_envs is {num_envs!r}, but must be a whole number from 1 to {MAX_ENVS:,}.")
        given, max_steps = EnvSettings(**settings), math.inf
        if max_episode_steps is not None and max_episode_steps != -1:  # which `gym.make` takes for no limit
            check_counts(max_episode_steps=max_episode_steps)
            max_steps = max_episode_steps
        tables = make_tables(bars, given)
        numbers = num_envs * given.rows * (len(tables.panels[0].frames) * len(tables.columns) + 1)
        require_memory(BYTES_A_NUMBER * numbers, f"{num_envs:,} environments", "Use fewer, or a shorter window.")
        self._batch = batch = EpisodeBatch(given, tables, partial(Simulator, given.market, count=num_envs), max_steps)
        self.num_envs, self.render_mode = num_envs, given.render_mode
        self.market, self.window, self.columns = given.market, given.rows, batch.columns
        self.single_observation_space, self.single_action_space = batch.observation_space, batch.actions.space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._rngs = [np_random()[0] for _ in range(num_envs)]

    def reset(
        self, *, seed: int | list[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict]:
        """Reset all, or those in `options["reset_mask"]`. One seed stands for seed, seed + 1 and so on."""
        options = dict(options or {})
        which = np.asarray(options.pop("reset_mask", np.ones(self.num_envs, bool)))
        if which.dtype != bool or which.shape != (self.num_envs,):
            raise ConfigError(f"reset_mask is {which!r:.200}, but must be {self.num_envs} booleans, one for each.")
        if seed is not None:
            seeds = range(seed, seed + self.num_envs) if isinstance(seed, int | np.integer) else seed
            if len(seeds) != self.num_envs:
                raise ConfigError(f"There are {len(seeds)} seeds for {self.num_envs} environments. Give one for each.")
            super().reset(seed=seeds[0])
            self._rngs = [np_random(x)[0] if own else old for x, own, old in zip(seeds, which, self._rngs, strict=True)]
        self._batch.reset(self._rngs, options, seeded=seed is not None, which=which)
        return self._batch.observe(), self._info(which)

    def step(self, actions: Any) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, dict]:
        reward, terminated, truncated = self._batch.step(self._batch.actions.positions(actions, (self.num_envs,)))
        return self._batch.observe(), reward, terminated, truncated, self._info()

    def render(self) -> Any:
        frames = self._batch.render()
        return frames and tuple(frames)

    def _info(self, which: np.ndarray | bool = True) -> dict[str, np.ndarray]:
        """Return the info, with the mask that Gymnasium expects for each key."""
        info = self._batch.info()
        masks = np.full((len(info), self.num_envs), which)
        return info | {f"_{name}": masks[n] for n, name in enumerate(info)}
