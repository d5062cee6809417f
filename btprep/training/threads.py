"""TensorFlow's thread count changes the order of its sums, so a run records it and asks for it again."""

import os
import warnings

import psutil
import tensorflow as tf

from btprep.errors import BtprepWarning


def tensorflow_threads() -> int:
    chosen = tf.config.threading.get_intra_op_parallelism_threads() or int(os.getenv("TF_NUM_INTRAOP_THREADS") or 0)
    return chosen or (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count())


def ask_for_threads(count: int | None) -> None:
    """It works only until TensorFlow's first operation. After that, `warn_of_other_threads` tells the user."""
    try:
        if count not in (None, tensorflow_threads()):
            tf.config.threading.set_intra_op_parallelism_threads(count)
    except RuntimeError:
        return


def warn_of_other_threads(count: int | None) -> None:
    if count not in (None, tensorflow_threads()):
        warnings.warn(
            f"The agent has tensorflow_threads={count}, but TensorFlow has already started with "
            f"{tensorflow_threads()}, so the weights will not repeat exactly. To repeat them, set "
            f"TF_NUM_INTRAOP_THREADS={count} before starting Python.",
            BtprepWarning,
            stacklevel=3,
        )
