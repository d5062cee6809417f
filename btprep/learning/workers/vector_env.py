"""Gymnasium environments that step together, in this process or in a worker process. It loads no TensorFlow."""

import math
import pickle
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np

from btprep import timers
from btprep._runtime.processes import CONNECTION_LOST, WorkerProcess, connect_to_parent
from btprep.errors import ConfigError, DataError, TrainingError
from btprep.learning.workers.spaces import EnvObservation, Spaces
from btprep.timers import timer

MakeEnv = Callable[[], gym.Env]


class TimeStep(NamedTuple):
    """The observations of B environments, with the reward and flags of the step that led to them."""

    view: EnvObservation
    history: np.ndarray | None  # the rows before the view's, whenever an episode starts that has any
    start: np.ndarray
    final: np.ndarray  # the episode has ended, so the next step ignores its action and starts another
    reward: np.ndarray
    terminated: np.ndarray


class VectorEnv:
    """Steps the environments numbered `indices` together. Unlike Gymnasium's, it says which one raised an error."""

    def __init__(self, make_env: MakeEnv, spaces: Spaces, indices: range, stopping: threading.Event) -> None:
        self._make_env, self._spaces, self._indices, self._stopping = make_env, spaces, indices, stopping
        self._envs: list[gym.Env] = []
        self._closing = ExitStack()
        self._observations: list[Any] = [None] * len(indices)
        self._ended = np.zeros(len(indices), bool)

    def open(self) -> None:
        """Make the environments."""
        self._each(np.ones_like(self._ended), lambda _: self._add(self._make_env()))

    def reset(self, seeds: Sequence[int | None]) -> TimeStep:
        return self._advance(np.ones_like(self._ended), seeds, actions=())

    def step(self, chosen: np.ndarray) -> TimeStep:
        return self._advance(self._ended, [None] * len(chosen), self._spaces.actions(chosen))

    def close(self) -> None:
        self._closing.close()

    def _add(self, env: gym.Env) -> None:
        self._closing.callback(env.close)
        self._spaces.prepare(env)
        self._envs.append(env)

    def _advance(self, start: np.ndarray, seeds: Sequence[int | None], actions: Sequence[Any]) -> TimeStep:
        """Reset the environments marked in `start`, and step the others."""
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
        return TimeStep(self._spaces.view(self._observations), history, start, self._ended, reward, terminated)

    def _each(self, marked: np.ndarray, work: Callable[[int], None]) -> None:
        """Call `work` with each marked row, unless training is stopping."""
        for row in np.flatnonzero(marked).tolist():
            if self._stopping.is_set():
                raise CancelledError
            try:
                work(row)
            except Exception as error:
                error.add_note(f"Raised by environment {self._indices[row]}.")
                raise


class SubprocVectorEnv:
    """A `VectorEnv` in a worker process. `pickled` comes from `for_children`."""

    def __init__(self, pickled: bytes, indices: range) -> None:
        self._pickled, self._indices = pickled, indices
        self._process = WorkerProcess(serve)

    def open(self) -> None:
        self._ask("open", self._pickled, self._indices)

    def reset(self, seeds: Sequence[int | None]) -> TimeStep:
        return self._ask("reset", seeds)

    def step(self, chosen: np.ndarray) -> TimeStep:
        return self._ask("step", chosen)

    def close(self) -> None:
        self._process.communicate()  # at the end of its input, it closes its environments and exits

    def kill(self) -> None:
        self._process.kill()

    @timer("waiting")
    def _ask(self, *request: Any) -> Any:
        """Call a method in the worker, take over its timers, and return its result or raise its error."""
        try:
            answer, summary = self._process.ask(request)
        except CONNECTION_LOST:
            raise TrainingError(
                f"The process of environments {self._indices[0]} to {self._indices[-1]} ended with status "
                f"{self._process.wait()}. To look into it, train without processes=True."
            ) from None
        timers.merge(summary)
        if isinstance(answer, Exception):
            raise answer
        return answer


def each_new(make_env: MakeEnv) -> MakeEnv:
    """Wrap `make_env` to refuse an environment returned twice, whose copies would step it in turn, unnoticed."""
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


def for_children(make_env: MakeEnv, spaces: Spaces, spec_id: str) -> bytes:
    """Pickle all that a worker needs, with the registration of `spec_id`, which the user's script may have made."""
    try:
        return cloudpickle.dumps((make_env, spaces, gym.registry.get(spec_id)))
    except Exception as error:  # whatever the user's objects raise
        raise ConfigError(
            f"The function that makes the environment cannot be sent to a process: {error}. Open files, locks and "
            "connections inside it, or leave out processes=True."
        ) from error


def serve() -> None:
    """Run a worker: answer the parent's requests until it stops asking, or dies."""
    with connect_to_parent() as (receive, send), ExitStack() as stack:
        while True:
            method, *arguments = receive()
            with timers.record() as recording:
                try:
                    if method == "open":
                        vector_env, arguments = stack.enter_context(closing(_vector_env_from(*arguments))), []
                    answer = getattr(vector_env, method)(*arguments)
                except Exception as error:
                    answer = _portable(error)
            send((answer, recording.summary()))


def _vector_env_from(pickled: bytes, indices: range) -> VectorEnv:
    make_env, spaces, spec = pickle.loads(pickled)
    if spec:
        gym.registry.setdefault(spec.id, spec)
    return VectorEnv(each_new(make_env), spaces, indices, threading.Event())


def _portable(error: Exception) -> Exception:
    """Return the error with its traceback as a note, or its text alone if it cannot be pickled."""
    error.add_note("In its process:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
    try:
        return pickle.loads(cloudpickle.dumps(error))
    except Exception:  # whatever the user's class raises
        return TrainingError("".join(traceback.format_exception_only(error)).rstrip())
