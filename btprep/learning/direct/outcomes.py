"""What followed each decision on the training bars, measured against its risk, as the regression takes it.

Axes: N rows of the cache, T times, P positions in an account, A positions in all the accounts.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from btprep._runtime.compiling import to_tensors
from btprep.learning.direct.account import gains_and_costs
from btprep.learning.direct.blocks import Blocks
from btprep.learning.direct.regression import Outcomes
from btprep.market import Market
from btprep.market.orders import is_forced
from btprep.market.panels import Panel
from btprep.market.state import first_leg
from btprep.strategies.policies.heads import size_for
from btprep.strategies.policies.policy import RISK

USUAL_QUANTILE = 0.25  # of the risk. A position of the usual size is for a calm asset, so that few are capped.
BUCKETS = 8  # of risk, over which its power is estimated
LARGEST_RETURN = 5.0  # in standard deviations
PROBES = 8  # sequences on which the cost of trading is measured


class Sizing(NamedTuple):
    """The numbers by which an `AimHead` sizes positions."""

    usual_risk: float
    risk_power: float


class ForwardReturns:
    """The return and the risk of each position after each row, where there is a decision to make."""

    def __init__(self, market: Market, blocks: Blocks, *, sized: bool) -> None:
        """`sized` says that the policy's head, and not the market, sizes positions by their risk."""
        self._market, self._blocks, cache = market, blocks, blocks.cache
        rows, stride = np.arange(len(cache.data)), cache.stride
        live = ~is_forced(market, cache.data.bars) & np.isin(rows, blocks.rows)[:, None]
        returns = np.concatenate([_returns(market, panel, stride) for panel in cache.data.panels]) * live
        if market.neutral:
            returns -= live * returns.sum(axis=1, keepdims=True) / np.maximum(live.sum(axis=1, keepdims=True), 1)
        risk = cache.segments(rows, 1, [RISK])[RISK][:, :, 0, 0]
        usual, power = _sizing(risk[live], returns[live])
        self.sizing = Sizing(usual, power if sized else 0.0)
        self._sizes = (size_for(np, risk, *self.sizing) * live).astype(np.float32)
        returns *= self._sizes if sized else np.maximum(risk / usual, 1e-3) ** -power * (risk > 0)
        typical = np.sqrt(np.mean(np.minimum(returns[live] ** 2, np.quantile(returns[live] ** 2, 0.999)))) or 1
        self._returns = np.clip(returns / typical, -LARGEST_RETURN, LARGEST_RETURN).astype(np.float32)

    def returns_at(self, rows: np.ndarray) -> np.ndarray:
        """Return what each position earned after these rows, in units of its volatility, [..., P]."""
        return self._returns.take(rows, axis=0, mode="clip")

    def outcomes(self, stream: str) -> Outcomes:
        """Set every account's decisions side by side in time, with the features of this stream."""
        blocks, data = self._blocks, self._blocks.cache.data
        grid = np.full((len(blocks.times), len(data.spans)), -1)
        accounts = np.searchsorted([x.stop for x in data.spans], blocks.rows, "right")
        grid[blocks.moment[blocks.rows], accounts] = blocks.rows
        grid = grid[:: blocks.cache.stride]  # row -1 is the last, after which nothing is decided
        features = blocks.cache.segments(grid.ravel() % len(data), 1, [stream])[stream]
        returns, sizes = (x[grid].reshape(len(grid), -1) for x in (self._returns, self._sizes))
        return Outcomes(features.reshape(*sizes.shape, -1), returns, sizes, self._cost())

    def _cost(self) -> float:
        """Trade at random under the market's own rules, and return the cost of a unit of risk that is traded."""
        blocks, stride = self._blocks, self._blocks.cache.stride
        first, ahead = blocks.starts.spread(0, PROBES, 0.5), stride * np.arange(blocks.unroll)
        rows, within = first[:, None] + ahead, ahead + stride <= blocks.starts.room(first)[:, None]
        returns, sizes = (x.take(rows, axis=0, mode="clip") for x in (self._returns, self._sizes))
        sides = np.random.default_rng(0).choice([-1.0, 1.0], sizes.shape) * (sizes > 0)
        bars = to_tensors(blocks.cache.bars(first, blocks.unroll * stride + 1))
        gain, cost = (x.numpy()[within] for x in gains_and_costs(self._market, tf.constant(sides * sizes), bars))
        earned = (sides * returns).sum(axis=2)[within]
        scale = np.linalg.norm(gain) * np.count_nonzero(sides[within])  # a random choice of side trades 1 on average
        return max(float(cost.sum() * np.linalg.norm(earned) / scale), 0.0) if scale else 0.0


def _returns(market: Market, panel: Panel, stride: int) -> np.ndarray:
    """Return what each position earns from the fill after each close to the next decision's fill, [N, P]."""

    def fills(symbol: str) -> np.ndarray:
        bars = panel.instruments[symbol]
        prices = np.append(bars["open"], bars["close"].iloc[-1] if len(bars) else 1.0)
        return prices[np.append(bars.index.searchsorted(panel.times[1:]), -1)]

    prices = np.stack(list(map(fills, panel.instruments)), axis=1)
    rows, last = np.arange(len(panel))[:, None], len(panel) - 1
    stands = is_forced(market, panel.bars) & first_leg(market, panel.bars.in_hours)  # as over a missing bar
    changes = np.minimum.accumulate(np.where(stands, last, rows)[::-1])[::-1]
    returns = np.take_along_axis(prices, changes[np.minimum(rows[:, 0] + stride, last)], axis=0) / prices - 1
    if market.legs == 1:
        return returns
    legs = panel.bars.value(panel.bars.hedge, panel.bars.close)
    return (legs * returns).sum(axis=1, keepdims=True) / np.abs(legs).sum(axis=1, keepdims=True)


def _sizing(risk: np.ndarray, returns: np.ndarray) -> Sizing:
    """Estimate how far the size of the next return follows the measured risk: a power of 1 if fully, and 0 if not."""
    order = np.argsort(risk)[np.count_nonzero(risk <= 0) :]
    if len(order) < BUCKETS:
        return Sizing(1.0, 0.0)
    buckets = np.array_split(order, BUCKETS)
    measured, realised = (np.array([abs(x[own]).mean() for own in buckets]) for x in (risk, returns))
    x, y = (np.log(each + 1e-300) for each in (measured, realised))
    slope = (x - x.mean()) @ y / (BUCKETS * x.var() + 1e-3)
    return Sizing(float(risk[order[int(USUAL_QUANTILE * len(order))]]), float(np.clip(slope, 0, 1)))
