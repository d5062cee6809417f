"""Detects a process that was forked after TensorFlow had started, where any call to TensorFlow could hang."""

import os

from btprep._runtime.internals import tensorflow_has_started
from btprep.errors import RunError

_forked = False


def refuse_if_forked() -> None:
    """Raise a RunError if TensorFlow's threads stayed behind in a parent process."""
    if _forked:
        raise RunError(
            "This process was forked after TensorFlow had started, so it would hang. Start processes with spawn, as "
            'in multiprocessing.get_context("spawn").Pool(), or use btprep.sweep.'
        )


def _after_fork() -> None:
    global _forked
    _forked = tensorflow_has_started()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_after_fork)
