"""Exponential averages, seeded as TA-Lib seeds them: with the plain mean of the first `period` values."""

import math
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from btprep.layers.maths.guards import constant
from btprep.layers.maths.scans import decaying_sum
from btprep.layers.maths.shapes import delay, overwrite, previous, row_numbers

FORGOTTEN = 1e-7


class Age(NamedTuple):
    """How many usable rows came before a chunk. It is negative while the input is still warming up."""

    rows: tf.Tensor  # [B, 1, C]
    least: int  # a bound on it that is known when tracing

    def after(self, warmup: int) -> "Age":
        """The age of a series that begins `warmup` rows later."""
        return Age(self.rows - warmup, self.least - warmup)


Average: TypeAlias = tuple[tf.Tensor, tf.Tensor]  # the last row seen and its distance from the average, [B, 1, C] each


def gap(x: tf.Tensor, state: Average, age: Age, period: int, decay: float | tf.Tensor) -> tuple[tf.Tensor, Average]:
    """x - m, where m[n] = decay * m[n - 1] + (1 - decay) * x[n], and m is the running mean for `period` rows.

    The gap is driven by the changes in x alone, so it keeps its precision at any price and is exactly 0 on a flat one.
    """
    last, first_gap = state
    decay = constant(decay, x)
    young = x[:, : period - age.least]  # no later row of a chunk can be part of the seed
    changes, ages = young - previous(young, last), age.rows + row_numbers(young)
    seeds = _gap_from_running_mean(changes, first_gap, ages)
    head = tf.where(ages < period, seeds - decay * previous(seeds, first_gap), decay * changes)
    gaps = decaying_sum(overwrite(decay * (x - delay(x, 1)), head), decay, first_gap)
    return gaps, (x[:, -1:], gaps[:, -1:])


def _gap_from_running_mean(changes: tf.Tensor, first_gap: tf.Tensor, ages: tf.Tensor) -> tf.Tensor:
    """(n + 1) * gap[n] = n * gap[n - 1] + n * change[n]."""
    terms = tf.where(ages > 0, ages * changes, constant(0, changes))
    return (tf.maximum(ages[:, :1], 0) * first_gap + tf.cumsum(terms, axis=1)) / tf.maximum(ages + 1, 1)


def ema_decay(period: float | tf.Tensor) -> float | tf.Tensor:
    return (period - 1) / (period + 1)


def memory(decay: float, margin: float = 1) -> int:
    """The rows after which a disturbance is forgotten, even if what follows magnifies it by `margin`."""
    return math.ceil(math.log(FORGOTTEN / margin) / math.log(decay)) if decay else 0
