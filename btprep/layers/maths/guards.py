"""Pointwise functions whose gradients stay finite where the plain ones fail.

Each hides the bad points from the inner function too, since a gradient of 0 times infinity is NaN.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from btprep.layers.maths.shapes import origin


def divide(a: tf.Tensor, b: tf.Tensor, otherwise: float | tf.Tensor = 0.0) -> tf.Tensor:
    """Return a / b, or `otherwise` where b is 0. There is no epsilon, so the result does not depend on the units."""
    zero = tf.abs(b) < _smallest(b)
    return tf.where(zero, constant(otherwise, b), a / tf.where(zero, constant(1, b), b))


def root(variance: tf.Tensor) -> tf.Tensor:
    """Return the square root, or 0 for anything that is not above 0."""
    zero = variance < _smallest(variance)
    return tf.where(zero, constant(0, variance), tf.sqrt(tf.where(zero, constant(1, variance), variance)))


def log(x: tf.Tensor) -> tf.Tensor:
    """Return the natural logarithm, or NaN for 0 and below."""
    positive = x > 0
    return tf.where(positive, tf.math.log(tf.where(positive, x, constant(1, x))), constant(np.nan, x))


def exp(x: tf.Tensor) -> tf.Tensor:
    """Return e ** x, or NaN where that would overflow."""
    fits = x <= np.floor(np.log(np.finfo(x.dtype.as_numpy_dtype).max))
    return tf.where(fits, tf.exp(tf.where(fits, x, constant(0, x))), constant(np.nan, x))


def power(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Return a ** b. A fractional power of a negative number is NaN, and 0 ** b is 0 unless b is 0."""
    zero = tf.equal(a, 0) & tf.not_equal(b, 0)
    undefined = (a < 0) & tf.not_equal(b, tf.round(b))
    result = tf.pow(tf.where(zero | undefined, constant(1, a), a), b)
    return tf.where(zero, constant(0, a), tf.where(undefined, constant(np.nan, a), result))


@tf.custom_gradient
def finite_gradient(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """Return x unchanged, but replace a gradient that is not finite with 0."""

    def backward(gradient: tf.Tensor) -> tf.Tensor:
        gradient = tf.convert_to_tensor(gradient)
        return tf.where(tf.math.is_finite(gradient), gradient, constant(0, gradient))

    return tf.identity(x), backward


def rounded(x: tf.Tensor) -> tf.Tensor:
    """Return x through a `where` that the compiler cannot remove, which forces x to be rounded.

    XLA fuses a product into the subtraction after it and skips the rounding, so that a * b - a * b is not 0.
    A flat series would then seem to move, and a z-score would blow that up to full size.
    """
    source = origin(x)
    if not tf.is_symbolic_tensor(source) or source.op.type == "Placeholder":
        return x
    return tf.where(tf.math.is_finite(x), x, x + x)


def constant(value: float | np.ndarray | tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Convert `value` to the dtype of `like`. `tf.cast` would round a Python number to float32 on the way."""
    return tf.convert_to_tensor(value, like.dtype)


def _smallest(x: tf.Tensor) -> float:
    """Return the size below which a number's square underflows, and with it the gradient of a division."""
    return float(np.finfo(x.dtype.as_numpy_dtype).tiny) ** 0.5
