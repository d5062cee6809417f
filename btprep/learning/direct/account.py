"""The market's smooth rules along a whole sequence at once, so that net returns can be differentiated cheaply.

The simulator's loop is their slow twin. Here equity is taken to stay at 1, a short's interest is on the last close, and
lots, the band, stops and limits are left out. The rest is the broker's own arithmetic.

Axes: B sequences, T decisions, N bars, P positions, A assets.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.graphs import scan, swap_time, take
from btprep.layers.maths.shapes import delay
from btprep.layers.maths.shapes import take as take_rows
from btprep.market import Market
from btprep.market.accounts import first_leg
from btprep.market.broker import costs, worth
from btprep.market.exits import slipped
from btprep.market.orders import is_forced, sized, target_of, units_for
from btprep.market.state import Bar, open_accounts
from btprep.strategies.policies.heads import Aim, middle_and_half

ROUNDING_WIDTH = 0.15  # of the step between two positions


def follow(market: Market, output: Aim, bars: Bar) -> tf.Tensor:
    """The actions [B, T, P] that trade to the edge of the band, from a start at the first aim. `bars` are [B, T, A].

    An action is the edge that it last met. So the loop only finds out when that was, and needs no gradient.
    """

    def step(last: tf.Tensor, edges: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        action = tf.minimum(tf.maximum(last, edges[0]), edges[1])
        return action, action

    forced, unchosen = is_forced(market, bars), 2 * tf.cast(first_leg(market, bars.in_hours), output.aim.dtype)
    low = tf.where(forced, -unchosen, output.aim - output.band)  # free to stand on a missing bar, and 0 out of hours
    high = tf.where(forced, unchosen, output.aim + output.band)
    first, *edges = map(tf.stop_gradient, (output.aim[:, 0], low, high))
    actions = swap_time(scan(step, first, swap_time(tuple(edges)))[1])
    met = tf.where(actions == low, low, tf.where(actions == high, high, output.aim))
    return carried(met, (actions == low) | (actions == high) | (tf.range(low.shape[1]) == 0)[:, None])


def smooth_positions(actions: tf.Tensor, positions: Sequence[float], discrete: bool) -> tf.Tensor:
    """The float64 positions that actions stand for. Rounding becomes its mean over thresholds that are a little off."""
    middle, half = middle_and_half(positions)
    position = middle + half * actions
    if discrete:
        position = min(positions) + sum(
            (high - low) * tf.sigmoid((position - (low + high) / 2) / (ROUNDING_WIDTH * (high - low)))
            for low, high in pairwise(sorted(positions))
        )
    return tf.cast(position, tf.float64)


def gains_and_costs(market: Market, positions: tf.Tensor, bars: Bar) -> tuple[tf.Tensor, tf.Tensor]:
    """What follows each decision up to the next, as shares of equity: the gain before costs, and the costs, [B, T].

    `positions` are [B, T, P], and `bars` [B, T * decide_every + 1, A]. The account starts flat.
    """
    market, stride = market.model_copy(update={"lot": 0.0}), market.decide_every
    now, following = take(bars, np.s_[:, :-1]), take(bars, np.s_[:, 1:])
    nothing = tf.zeros_like(now.close)
    account = open_accounts(market, 1)._replace(target=nothing, working={})

    rows = np.arange(nothing.shape[1])[:, None]
    choosing = ~is_forced(market, now) & (rows % stride == 0)
    target = target_of(tnp, market, account, tf.repeat(positions, stride, axis=1), choosing)
    if market.one_account or market.hours or stride > 1:  # otherwise it chooses at every bar
        target = carried(tf.where(now.in_hours, target, nothing), choosing | ~now.in_hours)
    due = (target != delay(target, 1)) | (rows == 0)
    if market.rebalance:
        due |= rows % market.rebalance == 0
    elif market.target_volatility:
        due |= choosing
    size = carried(units_for(tnp, market, sized(target, now), now), due)
    if market.one_account or market.tradable:  # otherwise every bar fills
        size = carried(size, following.can_fill)

    before = delay(size, 1)
    fills = {"market": slipped(tnp, size - before, following.open, following)}
    paid = sum(costs(tnp, market, account._replace(size=before, entry=now.close), fills, following))
    gain = worth(market, before, following.open - now.close) + worth(market, size, following.close - following.open)
    return _by_decision(gain, stride), _by_decision(paid, stride)


def carried(x: tf.Tensor, marks: tf.Tensor) -> tf.Tensor:
    """x [B, N, C] at the latest marked row, or 0 until there is one."""
    latest = running_max(tf.where(tf.broadcast_to(marks, x.shape), tf.range(1, x.shape[1] + 1)[:, None], 0))
    return tf.where(latest > 0, take_rows(x, tf.maximum(latest - 1, 0)), tf.zeros_like(x))


def running_max(x: tf.Tensor) -> tf.Tensor:
    """The greatest of x [B, N, C] so far, which must not be negative."""
    for level in range((x.shape[1] - 1).bit_length()):
        x = tf.maximum(x, delay(x, 2**level))
    return x


def _by_decision(x: tf.Tensor, stride: int) -> tf.Tensor:
    """[B, T * stride, A] -> its sums [B, T]."""
    return tf.reduce_sum(tf.reshape(x, [x.shape[0], x.shape[1] // stride, -1]), axis=-1)
