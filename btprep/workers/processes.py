"""A herd in a process of its own.

The child is a fresh interpreter that runs `serve`. multiprocessing's would import the user's script again, and with it
TensorFlow and, unless it is guarded, the call of `fit`.
"""

import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from subprocess import PIPE
from typing import Any, BinaryIO

import cloudpickle
import gymnasium as gym
import numpy as np

from btprep import timers
from btprep.errors import ConfigError, TrainingError
from btprep.workers.herds import Arrival, Herd, MakeEnv, each_new
from btprep.workers.spaces import Spaces

# Ctrl-C reaches every process of a terminal, but the parent decides when its children end.
CHILD = f"import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); from {__name__} import serve; serve()"


def for_children(make_env: MakeEnv, spaces: Spaces, spec_id: str) -> bytes:
    """All that a child needs. That includes the registration of `spec_id`, which the user's script may have made."""
    try:
        return cloudpickle.dumps((make_env, spaces, gym.registry.get(spec_id)))
    except Exception as error:  # whatever the user's objects raise
        raise ConfigError(
            f"The function that makes the environment cannot be sent to a process: {error}. Open files, locks and "
            "connections inside it, or leave out processes=True."
        ) from error


class RemoteHerd:
    def __init__(self, pickled: bytes, indices: range) -> None:
        self._pickled, self._indices = pickled, indices
        paths = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        command = [sys.executable, "-P", "-c", CHILD]  # -P, or files in the current folder would hide modules
        self._child: Any = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=os.environ | paths)

    def open(self) -> None:
        self._ask("open", self._pickled, self._indices)

    def reset(self, seeds: Sequence[int | None]) -> Arrival:
        return self._ask("reset", seeds)

    def step(self, chosen: np.ndarray) -> Arrival:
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
                        herd, arguments = stack.enter_context(closing(_herd_from(*arguments))), []
                    answer = getattr(herd, method)(*arguments)
                except Exception as error:
                    answer = _portable(error)
            _send(answers, (answer, recording.summary()))


def _herd_from(pickled: bytes, indices: range) -> Herd:
    make_env, spaces, spec = pickle.loads(pickled)
    if spec:
        gym.registry.setdefault(spec.id, spec)
    return Herd(each_new(make_env), spaces, indices, threading.Event())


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
