"""Worker processes: fresh interpreters that answer pickled requests over their standard input and output.

`multiprocessing` would import the user's script again in each worker, and with it TensorFlow and any unguarded call.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

import cloudpickle
import psutil

CONNECTION_LOST = (EOFError, OSError, pickle.UnpicklingError)  # what a pipe raises once its worker has died


class Connection(NamedTuple):
    """One end of a two-way pipe of pickled messages."""

    reader: IO[bytes]
    writer: IO[bytes]

    def send(self, message: object) -> None:
        cloudpickle.dump(message, self.writer)
        self.writer.flush()

    def receive(self) -> Any:
        return pickle.load(self.reader)

    def close(self) -> None:
        self.reader.close()
        with suppress(OSError):  # it may hold half a message
            self.writer.close()


def start_worker(
    main: Callable[[], None], *, env: Mapping[str, str] | None = None, new_session: bool = False
) -> tuple[subprocess.Popen, Connection]:
    """Run the module-level function `main` in a new interpreter, with this one's import path and `env` added.

    Ctrl-C reaches every process of a terminal, but the parent decides when its workers end. So the worker ignores it,
    or with `new_session` leaves the terminal altogether.
    """
    code = "" if new_session else "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    code += f"from {main.__module__} import {main.__name__} as main; main()"
    process: Any = subprocess.Popen(
        [sys.executable, "-P", "-c", code],  # -P, or files in the current folder would hide modules
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **(env or {}), "PYTHONPATH": os.pathsep.join(str(x or os.curdir) for x in sys.path)},
        start_new_session=new_session,
    )
    return process, Connection(process.stdout, process.stdin)


@contextmanager
def connect_to_parent() -> Iterator[Connection]:
    """Give a worker its end of the pipe. The block ends quietly when the parent hangs up or dies."""
    parent = Connection(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that what the user's code reads is no part of a request
    os.dup2(2, 1)  # and what it prints, of a reply
    with suppress(EOFError, BrokenPipeError):
        yield parent
    parent.close()  # not after any other error, whose traceback must be printed before the parent reacts


def usable_cores() -> int:
    """Count the CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()
