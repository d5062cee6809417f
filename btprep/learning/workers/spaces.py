"""Adapts an environment's observations and actions for a policy. Worker processes use it without TensorFlow."""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, flatdim, flatten, flatten_space

from btprep.errors import ConfigError
from btprep.market import Market
from btprep.market.observation import ACCOUNT_SERIES

BAR_KEYS = "bars", "time", "account", "in_hours", "present"
MAX_COLUMNS = 4_096
MAX_SCALED = 64  # columns scaled by their bounds, each of which takes an expression of its own
WIDEST_BOUND = 1e6  # a larger bound counts as unbounded


class EnvObservation(NamedTuple):
    """The observations of B environments."""

    rows: np.ndarray  # [B, A, n, C] float64, the rows that are new at this step
    account: np.ndarray  # [B, A, SEEN]
    forced: np.ndarray  # [B, A]
    in_hours: np.ndarray  # [B, A]


class FlatSpaces:
    """The spaces of any environment: an observation is one row of named columns."""

    market = None

    def __init__(self, env: gym.Env) -> None:
        self._observations, self._actions = env.observation_space, env.action_space
        self.choices, self.action_size = _count_actions(self._actions)
        self.columns = _name_columns(self._observations)

    def prepare(self, env: gym.Env) -> None:
        """Check an environment's spaces, before its first reset."""
        _require_same_spaces((env.observation_space, env.action_space), (self._observations, self._actions))

    def view(self, observations: Sequence[Any]) -> EnvObservation:
        rows = np.array([self._row(observation) for observation in observations], np.float64)
        account, free = np.zeros((len(rows), 1, 1 + len(ACCOUNT_SERIES)), np.float32), np.ones((len(rows), 1), bool)
        return EnvObservation(rows[:, None, None], account, ~free, free)

    def history(self, observations: Sequence[Any]) -> None:
        return None

    def blank(self) -> Any:
        """Return a placeholder observation of the right shape."""
        return deepcopy(self._observations).sample()

    def actions(self, chosen: np.ndarray) -> Sequence[Any]:
        return _to_env_actions(self._actions, chosen)

    def plain_features(self) -> list[str]:
        """Return expressions that bring each column to about unit scale, by its bounds or by a signed log."""
        if len(self.columns) > MAX_SCALED:
            return ['signed_log(col("*"))']
        flat: Any = flatten_space(self._observations)
        return list(map(_scaled, self.columns, flat.low.astype(float), flat.high.astype(float)))

    def _row(self, observation: Any) -> Any:
        row: Any = flatten(self._observations, observation)
        if len(row) != len(self.columns):
            raise ConfigError(
                f"An observation has {len(row)} numbers, but the space {self._observations} has {len(self.columns)}. "
                "Correct the environment's observation_space."
            )
        return row


class BarSpaces:
    """The spaces of btprep's own environments: an observation is the account, and a window of raw bars.

    The window is widened to hold `warmup` bars before the newest, so an episode begins as a backtest does.
    """

    action_size = None

    def __init__(self, env: gym.Env, warmup: int = 0) -> None:
        inner: Any = env.unwrapped
        self.market, self.choices, self.columns = inner.market, inner.market.choices, [*inner.columns, "time"]
        self._window = max(warmup, self.market.decide_every) + 1
        inner.widen(self._window)
        self._observations, self._actions = inner.observation_space, env.action_space

    def prepare(self, env: gym.Env) -> None:
        inner: Any = env.unwrapped
        inner.widen(self._window)
        _require_same_spaces((inner.observation_space, env.action_space), (self._observations, self._actions))

    def view(self, observations: Sequence[Any]) -> EnvObservation:
        account, in_hours, present = (np.stack([x[key] for x in observations]) for key in BAR_KEYS[2:])
        rows = self._rows(observations, np.s_[-self.market.decide_every :])
        return EnvObservation(rows, account.reshape(*present.shape, -1), (in_hours & present) == 0, in_hours != 0)

    def history(self, observations: Sequence[Any]) -> np.ndarray:
        """Return the rows of the window that come before those of `view`."""
        return self._rows(observations, np.s_[: -self.market.decide_every])

    def blank(self) -> Any:
        return {key: np.ones(space.shape, space.dtype) for key, space in self._observations.items()}

    def actions(self, chosen: np.ndarray) -> Sequence[Any]:
        return _to_env_actions(self._actions, chosen)

    def _rows(self, observations: Sequence[Any], part: slice) -> np.ndarray:
        bars = np.stack([x["bars"][..., part, :] for x in observations])
        bars, time = bars.reshape(len(bars), -1, *bars.shape[-2:]), np.stack([x["time"][part] for x in observations])
        return np.concatenate([bars, np.broadcast_to(time[:, None, :, None], (*bars.shape[:3], 1))], axis=-1)


Spaces = FlatSpaces | BarSpaces


def spaces_of(env: gym.Env, warmup: int = 0) -> Spaces:
    """Return `BarSpaces` for a btprep environment that shows raw bars in its own spaces, or else `FlatSpaces`."""
    return BarSpaces(env, warmup) if _shows_bars(env) else FlatSpaces(env)


def _shows_bars(env: Any) -> bool:
    inner, seen = env.unwrapped, env.observation_space
    if not isinstance(getattr(inner, "market", None), Market) or env.action_space != inner.action_space:
        return False
    if not all(isinstance(space, Dict) and set(space) == set(BAR_KEYS) for space in (seen, inner.observation_space)):
        return False
    # Only the ranks of the spaces are compared, since a wrapper may have kept them from before the window widened.
    return all(len(seen[key].shape) == len(inner.observation_space[key].shape) for key in BAR_KEYS)


def _require_same_spaces(spaces: tuple[gym.Space, gym.Space], first: tuple[gym.Space, gym.Space]) -> None:
    if spaces != first:
        raise ConfigError(f"An environment has the spaces {spaces}, but the first had {first}. Make them all alike.")


def _to_env_actions(space: Any, chosen: np.ndarray) -> Sequence[Any]:
    """Convert the head's actions, [B, size], to the environment's. For a Box, -1 to 1 spans the bounds."""
    chosen = chosen.reshape(-1, *space.shape)
    if not isinstance(space, Box):
        return list(space.start + chosen) if space.shape else (space.start + chosen).tolist()
    fraction = (chosen.astype(np.float64) + 1) / 2
    return list(np.clip(space.low * (1 - fraction) + space.high * fraction, space.low, space.high).astype(space.dtype))


def _count_actions(space: gym.Space) -> tuple[int | None, int]:
    """Return the number of choices, or None for continuous actions, and how many numbers make one action."""
    if isinstance(space, Discrete):
        return int(space.n), 1
    if not isinstance(space, Box) or not np.issubdtype(space.dtype, np.floating) or not space.low.size:
        raise ConfigError(
            f"The action space is {space}, but must be Discrete, or a Box of floats. Map one of those to it with "
            "gymnasium.wrappers.TransformAction."
        )
    if not space.is_bounded():
        raise ConfigError(
            f"The action space is {space}, but a Box needs finite bounds. Give it some, and leave out ClipAction: "
            "the agent keeps within them."
        )
    return None, space.low.size


def _name_columns(space: gym.Space) -> list[str]:
    parts = list(_parts(space))
    if not 0 < (count := sum(size for _, size in parts)) <= MAX_COLUMNS:
        raise ConfigError(
            f"An observation has {count:,} numbers, but must have 1 to {MAX_COLUMNS:,}. Shrink it with a wrapper, "
            "such as gymnasium.wrappers.TransformObservation."
        )
    names = [name if size == 1 else f"{name}_{index}" for name, size in parts for index in range(size)]
    name, uses = Counter(names).most_common(1)[0]
    if uses > 1:
        raise ConfigError(f"Two numbers of an observation would both be the column {name!r}. Rename a key.")
    return names


def _parts(space: gym.Space, path: tuple[str, ...] = ()) -> Iterator[tuple[str, int]]:
    """Yield the name and the size of each part of a space, in the order in which Gymnasium flattens them."""
    if isinstance(space, Dict):
        for key, part in space.items():
            yield from _parts(part, (*path, str(key)))
    elif isinstance(space, Tuple):
        for index, part in enumerate(space):
            yield from _parts(part, (*(path or ["obs"]), str(index)))
    elif isinstance(space, Box | Discrete | MultiBinary | MultiDiscrete):
        yield "_".join(path) or "obs", flatdim(space)
    else:
        raise ConfigError(
            f"The observations hold {space}, but can only be Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or "
            "Tuple of those. Turn it into numbers with gymnasium.wrappers.TransformObservation."
        )


def _scaled(name: str, low: float, high: float) -> str:
    column = f"col({name!r})"
    if (low, high) == (0, 1):  # as one-hot columns are
        return column
    if -WIDEST_BOUND <= low < high <= WIDEST_BOUND:
        return f"({column} - {(high + low) / 2:.7g}) / {(high - low) / 2:.7g}"
    return f"signed_log({column})"
