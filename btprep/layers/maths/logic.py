"""Comparisons and logic on floats. Results are 1 or 0, or NaN where an operand is not finite, and have no gradient."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

ROUNDING = 8  # times the type's precision: about 2e-15 of a float64

COMPARISONS: dict[str, Callable[[tf.Tensor, float], tf.Tensor]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": tf.equal,
    "!=": tf.not_equal,
}


def true(x: tf.Tensor) -> tf.Tensor:
    """Return where x is not 0, as booleans. A blank counts as true."""
    return tf.not_equal(x, 0)


def keep_blanks(y: tf.Tensor, *operands: tf.Tensor) -> tf.Tensor:
    """Return y, with NaN wherever an operand is not finite.

    It also gives each operand a gradient of 0, which an optimiser takes better than none at all.
    """
    for x in operands:
        y = tf.where(tf.math.is_finite(x), y, x + np.nan)
    return y


def side(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Return 1 where a is above b, -1 where it is below, and 0 where they differ by no more than rounding.

    Prices move in ticks, so a price and its average often tie. The average's last digit depends on where its chunk
    began, and would break the tie one way in a backtest and the other way live.
    """
    margin = tf.maximum(slack(a), slack(b))
    return keep_blanks(tf.cast(a - b > margin, a.dtype) - tf.cast(b - a > margin, a.dtype), a, b)


def slack(x: tf.Tensor) -> tf.Tensor:
    """Return how far rounding may have moved x."""
    return ROUNDING * float(np.finfo(x.dtype.as_numpy_dtype).eps) * tf.abs(x)


def compare(symbols: Sequence[str], operands: Sequence[tf.Tensor]) -> tf.Tensor:
    """Evaluate a chain such as a < b <= c, which holds where each of its links does."""
    sides = [side(a, b) for a, b in itertools.pairwise(operands)]
    links = [COMPARISONS[symbol](each, 0.0) for symbol, each in zip(symbols, sides, strict=True)]
    return _as_number(functools.reduce(operator.and_, links), *sides)


def both(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return _as_number(true(a) & true(b), a, b)


def either(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return _as_number(true(a) | true(b), a, b)


def negate(x: tf.Tensor) -> tf.Tensor:
    return _as_number(~true(x), x)


def sign(x: tf.Tensor) -> tf.Tensor:
    return keep_blanks(tf.stop_gradient(tf.sign(x)), x)


def _as_number(holds: tf.Tensor, *operands: tf.Tensor) -> tf.Tensor:
    return keep_blanks(tf.cast(holds, operands[0].dtype), *operands)
