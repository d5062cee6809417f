"""Warnings for the two silent ways in which a Keras model spoils its features. Both come when a call is traced."""

import math
import warnings

import tensorflow as tf

from btprep.errors import BtprepWarning
from btprep.layers.maths.shapes import origin


def warn_of_float32(x: tf.Tensor) -> None:
    """Keras casts arrays down in `fit` and `predict`, and a float64 Input casts them back, so the graph must tell."""
    x = origin(x)
    if tf.is_symbolic_tensor(x) and x.op.type == "Cast":
        x = min(x, x.op.inputs[0], key=lambda each: each.dtype.size)
    if x.dtype.is_floating and x.dtype != tf.float64:
        warnings.warn(
            f"The bars reached Features as {x.dtype.name}, which rounds off small moves and times. Keras does this to "
            'arrays in fit, evaluate and predict, and at an Input without dtype="float64". '
            "Use a float64 Input, and feed it from btprep.layers.ForecastData or any tf.data.Dataset.",
            BtprepWarning,
            stacklevel=2,
        )


def warn_of_no_lead_in(x: tf.Tensor, warmup: int, lookback: float) -> None:
    """A single series may be a short history. A batch of them, or a model's input, is a set of windows."""
    rows = x.shape[1]
    needed = warmup if x.shape[0] == 1 or math.isinf(lookback) else lookback
    if rows is not None and rows <= needed:
        warnings.warn(
            f"Features was given {rows} bars, but needs {needed} before its first proper row, so it is all warm-up. "
            "Cut each window with a lead-in of features.lookback bars, as btprep.layers.ForecastData does.",
            BtprepWarning,
            stacklevel=2,
        )
