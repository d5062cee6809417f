"""TensorFlow's thread count changes the order of its sums, so a run records it and asks for it again."""

import warnings

import tensorflow as tf

from btprep.compiling import tensorflow_threads
from btprep.errors import BtprepWarning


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
