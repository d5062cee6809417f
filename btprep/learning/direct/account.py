"""The market's smooth rules along a whole sequence at once, so that net returns can be differentiated cheaply.

The simulator's loop is their slow twin. Here equity is taken to stay at the starting cash, a short's interest is on the
last close, and lots, the band, stops, limits and the common factor of a portfolio's volatility target are left out. The
rest is the market's own sizers, broker and costs.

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
from btprep.market.broker import gross_profit, restated
from btprep.market.costs import amounts, charge, risk_free_return
from btprep.market.exits import slipped
from btprep.market.orders import allocate, is_due, is_forced, units_for
from btprep.market.sizing import risk_sizers, run
from btprep.market.state import Account, Bar, Fill, first_leg, open_accounts, total
from btprep.strategies.policies.heads import Aim, middle_and_half

ROUNDING_WIDTH = 0.15  # of the step between two positions


def follow(market: Market, output: Aim, bars: Bar) -> tf.Tensor:
    """Return the actions [B, T, P] that start at the first aim, and then trade only to the edge of the band.

    `bars` are [B, T, A]. An action equals the edge that it last met, so the loop only finds when that was, and needs
    no gradient.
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
    return forward_filled(met, (actions == low) | (actions == high) | (tf.range(low.shape[1]) == 0)[:, None])


def smooth_positions(actions: tf.Tensor, positions: Sequence[float], discrete: bool) -> tf.Tensor:
    """Turn actions into float64 positions. If they are `discrete`, sigmoids stand in for the rounding."""
    middle, half = middle_and_half(positions)
    position = middle + half * actions
    if discrete:
        position = min(positions) + sum(
            (high - low) * tf.sigmoid((position - (low + high) / 2) / (ROUNDING_WIDTH * (high - low)))
            for low, high in pairwise(sorted(positions))
        )
    return tf.cast(position, tf.float64)


def gains_and_costs(market: Market, positions: tf.Tensor, bars: Bar) -> tuple[tf.Tensor, tf.Tensor]:
    """Return what follows each decision up to the next, as fractions of equity: the gross gain and the costs, [B, T].

    `positions` are [B, T, P], and `bars` [B, T * decide_every + 1, A]. The account starts flat. What its equity would
    have earned as cash counts as a cost, so that the two differ by the excess return.
    """
    stride, bars = market.decide_every, bars.without("lot")
    now, following = take(bars, np.s_[:, :-1]), take(bars, np.s_[:, 1:])
    nothing = tf.zeros_like(now.close)
    opening = open_accounts(market, 1)._replace(working={})
    account = opening._replace(target=nothing, ordered=nothing, size=nothing)

    target, due = _targets(market, account, tf.repeat(positions, stride, axis=1), now)
    # A stock's units are carried as they would be with no split or dividend. A future's contracts stand.
    scale, later_scale = (tnp.where(x.futures != 0, 1.0, x.scale) for x in (now, following))
    units = forward_filled(units_for(tnp, market, target * market.cash, now) * scale, due)
    if market.one_account or bars.has("tradable"):  # otherwise every bar fills
        units = forward_filled(units, following.can_fill)
    size = kept = units / later_scale
    held = tf.concat([nothing[:, :1], size[:, :-1]], axis=1)
    if bars.has("listed"):
        held, kept = tnp.where(now.listed, held, 0), tnp.where(following.listed, size, 0)
        size = tnp.where(now.listed | following.listed, size, 0)

    cash = market.cash - total(tnp, now.value(held, now.close))
    before = restated(tnp, account._replace(size=held, entry=now.close, cash=cash), following)
    fills = {"market": slipped(tnp, size - before.size, following.open, following)}
    if bars.has("listed"):
        fills["delisting"] = Fill(kept - size, *[following.close * following.recovery] * 2)
    paid = sum(amounts(charge(tnp, market, before, fills, following)), nothing)
    if bars.has("cash_rate"):
        paid += market.cash * risk_free_return(tnp, following) / nothing.shape[-1]
    gain = gross_profit(tnp, held, now, kept, fills, following)
    return _by_decision(gain / market.cash, stride), _by_decision(paid / market.cash, stride)


def _targets(market: Market, account: Account, positions: tf.Tensor, bars: Bar) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the target at each close [B, N, A], and a mask of where it is ordered afresh."""
    nothing, rows = account.target, np.arange(positions.shape[1])[:, None]
    free = ~is_forced(market, bars)
    choosing = free & (rows % market.decide_every == 0)

    def standing(weights: tf.Tensor, chosen: tf.Tensor) -> tf.Tensor:
        if not (market.one_account or market.hours or market.period or market.decide_every > 1 or bars.has("member")):
            return weights  # it chooses at every bar
        return forward_filled(tf.where(bars.in_hours, weights, nothing), chosen | ~bars.in_hours)

    asked = allocate(tnp, market, account, positions, nothing, bars.plus(choosing=bars.in_hours))[-1].weights
    target = asked = standing(asked, choosing)
    if sizers := risk_sizers(market, account):
        target = standing(list(run(tnp, sizers, asked, nothing, account, bars.plus(choosing=free)))[-1].weights, free)
    changed, resized = ((x != delay(x, 1)) | (rows == 0) for x in (asked, target))
    return target, is_due(tnp, market, bars.without("band"), changed, resized, choosing, rows)


def forward_filled(x: tf.Tensor, marks: tf.Tensor) -> tf.Tensor:
    """Forward-fill x [B, N, C] from its marked rows. It is 0 before the first."""
    latest = running_max(tf.where(tf.broadcast_to(marks, x.shape), tf.range(1, x.shape[1] + 1)[:, None], 0))
    return tf.where(latest > 0, take_rows(x, tf.maximum(latest - 1, 0)), tf.zeros_like(x))


def running_max(x: tf.Tensor) -> tf.Tensor:
    """Return the cumulative maximum of x [B, N, C], which must not be negative."""
    for level in range((x.shape[1] - 1).bit_length()):
        x = tf.maximum(x, delay(x, 2**level))
    return x


def _by_decision(x: tf.Tensor, stride: int) -> tf.Tensor:
    """Sum over the assets and each decision's bars, [B, T * stride, A] -> [B, T]."""
    return tf.reduce_sum(tf.reshape(x, [x.shape[0], x.shape[1] // stride, -1]), axis=-1)
