"""What TensorFlow runs on: a GPU if there is one, and a number of threads, which a run records and restores."""

import functools
import os
from contextlib import suppress

import tensorflow as tf

from btprep._runtime.limits import visible_cores
from btprep.errors import warn


@functools.cache
def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def tensorflow_threads() -> int:
    """Count the threads that TensorFlow has for one operation. Their number changes the order of its sums."""
    chosen = tf.config.threading.get_intra_op_parallelism_threads() or int(os.getenv("TF_NUM_INTRAOP_THREADS") or 0)
    return chosen or visible_cores()


def cores() -> int:
    """Count the compiled calls that can usefully run at once. A GPU takes them one at a time."""
    return 1 if has_gpu() else tensorflow_threads()


def ask_for_threads(count: int | None) -> None:
    """Set TensorFlow's threads, unless it has started already. Then `warn_of_other_threads` tells the user."""
    if count not in (None, tensorflow_threads()):
        with suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(count)


def warn_of_other_threads(count: int | None) -> None:
    if count not in (None, tensorflow_threads()):
        warn(
            f"The agent has tensorflow_threads={count}, but TensorFlow has already started with "
            f"{tensorflow_threads()}, so the weights will not repeat exactly. To repeat them, set "
            f"TF_NUM_INTRAOP_THREADS={count} before starting Python."
        )
