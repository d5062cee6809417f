"""Worker processes: fresh interpreters that answer pickled requests over their standard input and output.

`multiprocessing` would import the user's script again in each worker, and with it TensorFlow and any unguarded call.
loky does not, but it leaves two helper processes running after Ctrl-C, and a step through it takes half as long again.
"""

import os
import pickle
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from subprocess import PIPE, Popen
from typing import IO, Any

import cloudpickle

WINDOWS = os.name == "nt"
CONNECTION_LOST = (EOFError, OSError, pickle.UnpicklingError)  # what a pipe raises once its worker has died
_IGNORE_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "


class WorkerProcess(Popen):
    """Runs the module-level function `main` in a new interpreter, with this one's import path and `env` added.

    Ctrl-C reaches every process of a terminal, but the parent decides when its workers end. So the worker ignores it,
    or with `new_session` leaves the terminal altogether, where the system has sessions.
    """

    stdin: IO[bytes]
    stdout: IO[bytes]

    def __init__(self, main: Callable[[], None], env: Mapping[str, str] = {}, *, new_session: bool = False) -> None:
        new_session = new_session and not WINDOWS
        code = ("" if new_session else _IGNORE_CTRL_C) + f"from {main.__module__} import {main.__name__} as f; f()"
        command = [sys.executable, "-P", "-c", code]  # -P, or files in the current folder would hide modules
        env = {**os.environ, **env, "PYTHONPATH": os.pathsep.join(str(x or os.curdir) for x in sys.path)}
        super().__init__(command, stdin=PIPE, stdout=PIPE, env=env, start_new_session=new_session)

    def ask(self, *messages: object) -> Any:
        """Send the messages and wait for one reply. Raises one of CONNECTION_LOST if the worker has died."""
        for message in messages:
            _send(self.stdin, message)
        return pickle.load(self.stdout)


@contextmanager
def connect_to_parent() -> Iterator[tuple[Callable[[], Any], Callable[[object], None]]]:
    """Give a worker its `receive` and `send`. The block ends quietly when the parent hangs up or dies."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that what the user's code reads is no part of a request
    os.dup2(2, 1)  # and what it prints, of a reply
    with suppress(EOFError, BrokenPipeError):
        yield partial(pickle.load, requests), partial(_send, replies)
    with suppress(BrokenPipeError), requests:  # not after other errors, which must print before the parent reacts
        replies.close()


def as_typed(*words: object) -> str:
    """Join the words of a command, quoted as this system's shell needs them."""
    return (subprocess.list2cmdline if WINDOWS else shlex.join)(list(map(str, words)))


def _send(pipe: IO[bytes], message: object) -> None:
    cloudpickle.dump(message, pipe)
    pipe.flush()
