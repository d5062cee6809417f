"""Recurrences along the bar axis, without a loop: scans first, and then the exponential averages built on them."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from btprep.layers.maths.guards import constant
from btprep.layers.maths.shapes import delay, overwrite, previous, row_numbers, size, take

BLOCK = 32
LEVELS = 6  # enough for a billion rows

FORGOTTEN = 1e-7


def decaying_sum(drive: tf.Tensor, decay: tf.Tensor, before: tf.Tensor) -> tf.Tensor:
    """Return y[n] = decay * y[n - 1] + drive[n], where y[-1] is `before`, [B, 1, C]. `decay` is [] or [C]."""
    if drive.shape[1] == 1:
        return decay * before + drive
    drive = tf.transpose(drive, [0, 2, 1])
    # In a product of matrices a NaN would reach earlier rows too, so it is taken out and put back.
    finite, rows = tf.math.is_finite(drive), tf.range(size(drive, 2))
    first_nan = tf.reduce_min(tf.where(finite, size(drive, 2), rows), axis=2, keepdims=True)
    y = _by_blocks(tf.where(finite, drive, constant(0, drive)), decay, tf.transpose(before, [0, 2, 1]), level=0)
    return tf.transpose(tf.where(rows < first_nan, y, constant(np.nan, y)), [0, 2, 1])


def _by_blocks(drive: tf.Tensor, decay: tf.Tensor, before: tf.Tensor, level: int) -> tf.Tensor:
    """Compute `decaying_sum` on [B, C, N]: a matmul within each block, then the same recurrence on the blocks' ends."""
    batch, channels, rows = size(drive, 0), drive.shape[1], size(drive, 2)
    count = (rows + BLOCK - 1) // BLOCK
    powers = decay[..., None] ** constant(np.arange(1.0, BLOCK + 1) * BLOCK**level, drive)
    distance = np.arange(BLOCK) - np.arange(BLOCK)[:, None]
    weights = tf.gather(powers, (distance - 1) % BLOCK, axis=len(decay.shape))
    weights = tf.where(distance > 0, weights, constant(np.eye(BLOCK), drive))
    shape = [batch, channels, count, BLOCK] if len(decay.shape) else [-1, BLOCK]
    blocks = tf.reshape(tf.pad(drive, [[0, 0], [0, 0], [0, count * BLOCK - rows]]), shape)
    y = tf.reshape(blocks @ weights, [batch, channels, count, BLOCK])
    if y.shape[2] != 1 and level + 1 < LEVELS:
        before = tf.concat([before, _by_blocks(y[..., -1], decay, before, level + 1)[..., :-1]], axis=2)
    return tf.reshape(y + before[..., None] * powers[..., None, :], [batch, channels, count * BLOCK])[..., :rows]


def latest(marks: tf.Tensor) -> tf.Tensor:
    """Return the index of the latest true row so far: bool [B, N, C] -> int32. Row 0 counts as true."""
    batch, rows, channels = (size(marks, axis) for axis in range(3))
    numbers = tf.tile(tf.range(rows), [batch * channels])
    flat = tf.cast(tf.reshape(tf.transpose(marks, [0, 2, 1]), [-1]) | tf.equal(numbers, 0), tf.int32)
    runs = tf.cumsum(flat) - 1  # each mark begins a run
    firsts = tf.math.unsorted_segment_sum(numbers * flat, runs, batch * rows * channels)
    return tf.transpose(tf.reshape(tf.gather(firsts, runs), [batch, channels, rows]), [0, 2, 1])


def carry_forward(x: tf.Tensor, marks: tf.Tensor, before: tf.Tensor) -> tf.Tensor:
    """Return x at the latest row where `marks` is true, or `before`, [B, 1, C], until there is one."""
    x = tf.where(marks, x, before)
    return x if x.shape[1] == 1 else take(x, latest(marks))


def within_runs(combine: Callable[..., tf.Tensor], x: tf.Tensor, firsts: tf.Tensor, longest: int) -> tf.Tensor:
    """Return the running sum or maximum of x, restarted at each of the rows `firsts`, [B, N, 1]."""
    ages = tf.range(size(x, 1))[:, None] - firsts
    for level in range((longest - 1).bit_length()):
        x = tf.where(ages >= 2**level, combine(x, delay(x, 2**level)), x)
    return x


class Age(NamedTuple):
    """How many usable rows came before a chunk. It is negative while the input is still warming up."""

    rows: tf.Tensor  # [B, 1, C]
    least: int  # a bound on it that is known when tracing

    def after(self, warmup: int) -> "Age":
        """Return the age of a series that begins `warmup` rows later."""
        return Age(self.rows - warmup, self.least - int(np.max(warmup)))


Average: TypeAlias = tuple[tf.Tensor, tf.Tensor]  # the last row seen and its distance from the average, [B, 1, C] each


def gap(x: tf.Tensor, state: Average, age: Age, period: int, decay: float | tf.Tensor) -> tuple[tf.Tensor, Average]:
    """Return x - m, where m[n] = decay * m[n - 1] + (1 - decay) * x[n]. For `period` rows, m is the running mean.

    The gap is driven by the changes in x alone, so it keeps its precision at any price and is exactly 0 on a flat one.
    """
    last, first_gap = state
    decay = constant(decay, x)
    if x.shape[1] == 1:  # as in a live step
        kept = tf.where(age.rows < period, age.rows / tf.maximum(age.rows + 1, 1), decay)
        gaps = tf.where(age.rows > 0, kept * (first_gap + (x - last)), constant(0, x))
        return gaps, (x, gaps)
    seed_rows = x[:, : int(np.max(period)) - age.least]  # no later row of a chunk can be part of the seed
    changes, ages = seed_rows - previous(seed_rows, last), age.rows + row_numbers(seed_rows)
    seeds = _gap_from_running_mean(changes, first_gap, ages)
    head = tf.where(ages < period, seeds - decay * previous(seeds, first_gap), decay * changes)
    gaps = decaying_sum(overwrite(decay * (x - delay(x, 1)), head), decay, first_gap)
    return gaps, (x[:, -1:], gaps[:, -1:])


def _gap_from_running_mean(changes: tf.Tensor, first_gap: tf.Tensor, ages: tf.Tensor) -> tf.Tensor:
    """Return x - its running mean, from (n + 1) * gap[n] = n * gap[n - 1] + n * change[n]."""
    terms = tf.where(ages > 0, ages * changes, constant(0, changes))
    return (tf.maximum(ages[:, :1], 0) * first_gap + tf.cumsum(terms, axis=1)) / tf.maximum(ages + 1, 1)


def ema_decay(period: float | tf.Tensor) -> float | tf.Tensor:
    """Return the fraction of an EMA that is kept from one bar to the next."""
    return (period - 1) / (period + 1)


def memory(decay: float, margin: float = 1) -> int:
    """Count the rows after which a disturbance is forgotten, even if later steps magnify it by `margin`."""
    return math.ceil(math.log(FORGOTTEN / margin) / math.log(decay)) if decay else 0
