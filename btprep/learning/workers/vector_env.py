"""Gymnasium environments that step together. Worker processes use this, without TensorFlow.

The child is a fresh interpreter that runs `serve`. multiprocessing's would import the user's script again, and with it
TensorFlow and, unless it is guarded, the call of `fit`.
"""

import math
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, suppress
from subprocess import PIPE
from typing import Any, BinaryIO, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np

from btprep import timers
from btprep.errors import ConfigError, DataError, TrainingError
from btprep.learning.workers.spaces import Spaces, View
from btprep.timers import timer

MakeEnv = Callable[[], gym.Env]

# Ctrl-C reaches every process of a terminal, but the parent decides when its children end.
CHILD = f"import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); from {__name__} import serve; serve()"


class TimeStep(NamedTuple):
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


class VectorEnv:
    """The environments numbered `indices`. Unlike a vector environment, it says which of them raised an error."""

    def __init__(self, make_env: MakeEnv, spaces: Spaces, indices: range, stopping: threading.Event) -> None:
        self._make_env, self._spaces, self._indices, self._stopping = make_env, spaces, indices, stopping
        self._envs: list[gym.Env] = []
        self._closing = ExitStack()
        self._observations: list[Any] = [None] * len(indices)
        self._ended = np.zeros(len(indices), bool)

    def open(self) -> None:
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
        for row in np.flatnonzero(marked).tolist():
            if self._stopping.is_set():
                raise CancelledError
            try:
                work(row)
            except Exception as error:
                error.add_note(f"Raised by environment {self._indices[row]}.")
                raise


def for_children(make_env: MakeEnv, spaces: Spaces, spec_id: str) -> bytes:
    """All that a child needs. That includes the registration of `spec_id`, which the user's script may have made."""
    try:
        return cloudpickle.dumps((make_env, spaces, gym.registry.get(spec_id)))
    except Exception as error:  # whatever the user's objects raise
        raise ConfigError(
            f"The function that makes the environment cannot be sent to a process: {error}. Open files, locks and "
            "connections inside it, or leave out processes=True."
        ) from error


class SubprocVectorEnv:
    def __init__(self, pickled: bytes, indices: range) -> None:
        self._pickled, self._indices = pickled, indices
        paths = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        command = [sys.executable, "-P", "-c", CHILD]  # -P, or files in the current folder would hide modules
        self._child: Any = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=os.environ | paths)

    def open(self) -> None:
        self._ask("open", self._pickled, self._indices)

    def reset(self, seeds: Sequence[int | None]) -> TimeStep:
        return self._ask("reset", seeds)

    def step(self, chosen: np.ndarray) -> TimeStep:
        return self._ask("step", chosen)

    def close(self) -> None:
        self._child.communicate()  # at the end of its input, it closes its environments and exits

    def kill(self) -> None:
        self._child.kill()

    @timers.timer("waiting")
    def _ask(self, *request: Any) -> Any:
        try:
            _send(self._child.stdin, request)
            answer, summary = pickle.load(self._child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise TrainingError(
                f"The process of environments {self._indices[0]} to {self._indices[-1]} ended with status "
                f"{self._child.wait()}. To look into it, train without processes=True."
            ) from None
        timers.merge(summary)
        if isinstance(answer, Exception):
            raise answer
        return answer


def serve() -> None:
    """Answer the parent's requests until it stops asking, or dies."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that what an environment reads is no part of a request
    os.dup2(2, 1)  # and what it prints, of an answer
    with suppress(EOFError, BrokenPipeError), requests, answers, ExitStack() as stack:
        while True:
            method, *arguments = pickle.load(requests)
            with timers.record() as recording:
                try:
                    if method == "open":
                        vector_env, arguments = stack.enter_context(closing(_vector_env_from(*arguments))), []
                    answer = getattr(vector_env, method)(*arguments)
                except Exception as error:
                    answer = _portable(error)
            _send(answers, (answer, recording.summary()))


def _vector_env_from(pickled: bytes, indices: range) -> VectorEnv:
    make_env, spaces, spec = pickle.loads(pickled)
    if spec:
        gym.registry.setdefault(spec.id, spec)
    return VectorEnv(each_new(make_env), spaces, indices, threading.Event())


def _portable(error: Exception) -> Exception:
    """The error with its traceback as a note, or its text alone if it would not survive the journey."""
    error.add_note("In its process:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
    try:
        return pickle.loads(cloudpickle.dumps(error))
    except Exception:  # whatever the user's class raises
        return TrainingError("".join(traceback.format_exception_only(error)).rstrip())


def _send(pipe: BinaryIO, message: object) -> None:
    pipe.write(cloudpickle.dumps(message))
    pipe.flush()
