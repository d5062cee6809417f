"""Gymnasium environments that step together. Worker processes use this, without TensorFlow."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from btprep.errors import ConfigError, DataError
from btprep.timers import timer
from btprep.workers.spaces import Spaces, View

MakeEnv = Callable[[], gym.Env]


class Arrival(NamedTuple):
    """Where B environments stand, and what the step that led there gave."""

    view: View
    history: np.ndarray | None  # the rows before the view's, whenever an episode starts that has any
    start: np.ndarray
    final: np.ndarray  # the episode has ended, so the next step ignores its action and starts another
    reward: np.ndarray
    terminated: np.ndarray


def each_new(make_env: MakeEnv) -> MakeEnv:
    """`make_env`, held to giving another environment each time. Copies of one would step it in turn, unnoticed."""
    made: dict[int, gym.Env] = {}  # it holds them, so that no id is used again

    def make() -> gym.Env:
        env = make_env()
        if id(env.unwrapped) in made:
            raise ConfigError(
                f"The function returned the same {env.unwrapped} twice, but each environment needs episodes of its "
                "own. Make it inside the function, as in lambda: gymnasium.make(...)."
            )
        made[id(env.unwrapped)] = env.unwrapped
        return env

    return make


class Herd:
    """The environments numbered `indices`. Unlike a vector environment, it says which of them raised an error."""

    def __init__(self, make_env: MakeEnv, spaces: Spaces, indices: range, stopping: threading.Event) -> None:
        self._make_env, self._spaces, self._indices, self._stopping = make_env, spaces, indices, stopping
        self._envs: list[gym.Env] = []
        self._closing = ExitStack()
        self._observations: list[Any] = [None] * len(indices)
        self._ended = np.zeros(len(indices), bool)

    def open(self) -> None:
        self._each(np.ones_like(self._ended), lambda _: self._add(self._make_env()))

    def reset(self, seeds: Sequence[int | None]) -> Arrival:
        return self._advance(np.ones_like(self._ended), seeds, actions=())

    def step(self, chosen: np.ndarray) -> Arrival:
        return self._advance(self._ended, [None] * len(chosen), self._spaces.actions(chosen))

    def close(self) -> None:
        self._closing.close()

    def _add(self, env: gym.Env) -> None:
        self._closing.callback(env.close)
        self._spaces.prepare(env)
        self._envs.append(env)

    def _advance(self, start: np.ndarray, seeds: Sequence[int | None], actions: Sequence[Any]) -> Arrival:
        reward, (terminated, truncated) = np.zeros(len(start)), np.zeros((2, len(start)), bool)

        def reset(row: int) -> None:
            self._observations[row], _ = self._envs[row].reset(seed=seeds[row])

        def step(row: int) -> None:
            self._observations[row], paid, terminated[row], truncated[row], _ = self._envs[row].step(actions[row])
            reward[row] = paid.item() if isinstance(paid, np.ndarray) else paid  # a Box(1) action often gives one
            if not math.isfinite(reward[row]):
                raise DataError(f"The environment gave a reward of {reward[row]}. Every reward must be finite.")

        history = None
        with timer("environment"):
            self._each(~start, step)
        if start.any():
            with timer("starting episodes"):
                self._each(start, reset)
                history = self._spaces.history(self._observations)
        self._ended = terminated | truncated
        return Arrival(self._spaces.view(self._observations), history, start, self._ended, reward, terminated)

    def _each(self, marked: np.ndarray, work: Callable[[int], None]) -> None:
        for row in np.flatnonzero(marked).tolist():
            if self._stopping.is_set():
                raise CancelledError
            try:
                work(row)
            except Exception as error:
                error.add_note(f"Raised by environment {self._indices[row]}.")
                raise
