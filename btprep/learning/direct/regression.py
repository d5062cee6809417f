"""`Direct` in closed form: screen a `SparsePolicy`'s terms, weigh the best, and choose a band that suits the costs.

It is plain NumPy, so it compiles nothing. Axes: T times, A positions, C channels, K terms on the shortlist, M members.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from btprep.learning.direct.selection import Evidence, Prior, posterior_weights
from btprep.strategies.policies.terms import Terms

CHUNK_ROWS = 4096  # at a time, so that the work stays in the processor's cache
ALIKE = 2  # of a group of terms that look alike, on a shortlist
SHORTLIST, LEAST_T = 16, 2.5  # terms of each family that a fit looks at closely, if they have this t-statistic alone
# The prior chance that an effect is a plain feature, a pair, a tail, or a window of each clock.
PLAIN, PAIR, TAIL, WINDOW = 0.55, 0.2, 0.15, 0.05
SLOW = 0.1  # A feature that loses more of its memory in a step is left out of the ridge: its noise is costly to trade.
CANCELLED = 0.02  # of the variance that a term's returns would have if the positions were independent
CHANGED = 1.0  # in standard errors. A term whose weight moved less over the blocks is constant for the members.
NEGLIGIBLE = 0.03  # of the score's spread. A term that adds less is dropped.
SAMPLE_ROWS, SAMPLE_POSITIONS = 32_768, 32  # on which the band is chosen
BANDS = np.array([0.002, 0.05, 0.1, 0.17, 0.25, 0.35, 0.5, 0.65, 0.8, 1.0, 1.25])  # as multiples of the score's spread
HOLDING_PERIODS = 0, 4, 32  # in steps. A term that fades within the holding period counts for less.
# The spread of the score is REACH + CONVICTION * r ** 2, where r is the forecast's correlation with the next return.
# So a faint forecast sizes the position in proportion, and one that is strong enough holds a full position.
REACH, CONVICTION = 0.4, 40.0


class Outcomes(NamedTuple):
    """The features at each decision, and what followed. Everything is 0 where there was no decision to make."""

    features: np.ndarray  # [T, A, C]
    returns: np.ndarray  # [T, A] of holding a position until the next decision, in units of its volatility
    sizes: np.ndarray  # [T, A] what the head multiplies a score by, for its risk
    cost: float  # of trading, in the same units as the returns


class Solution(NamedTuple):
    """The weights of the shortlisted terms, as the policy's cell takes them."""

    chosen: np.ndarray  # [K] the terms' numbers
    weights: np.ndarray  # [K] from all the bars
    of_members: np.ndarray  # [M, K] each from the current blocks but that member's own
    band: float
    importance: np.ndarray  # [K] the signed spread that each term adds to the score, as a fraction of the score's
    current: np.ndarray  # [M] bool: the edge that is traded now held in that block too
    expected_t: float  # the gross t-statistic over those blocks that the posterior expects, with luck allowed for
    slope: float  # the return that the posterior expects for a score of 1, in units of volatility


def solve(terms: Terms, outcomes: Outcomes, edges: np.ndarray, gap: int) -> Solution:
    """Fit on all the times, and again without each of the blocks between `edges` and `gap` times on either side."""
    cuts = np.unique(np.clip([edges - gap, edges, edges + gap], 0, edges[-1]))
    starts, slices = cuts[:-1], list(pairwise(cuts))
    apart = (starts < edges[:-1, None] - gap) | (starts >= edges[1:, None] + gap)
    learns = np.concatenate([np.ones_like(apart[:1]), apart])  # [1 + M, slices]
    in_block = (starts >= edges[:-1, None]) & (starts < edges[1:, None])

    counts = np.count_nonzero(outcomes.sizes, axis=1)
    returns = outcomes.returns / np.sqrt(np.maximum(counts, 1), dtype=np.float32)[:, None]  # so each time counts alike
    listed = _shortlists(terms, outcomes.features, returns, slices, learns)
    (chosen,) = np.nonzero(listed.any(axis=0))
    by_slice = _evidence(terms, chosen, outcomes.features, returns, slices)
    sample = _Sample(terms, chosen, outcomes)
    prior = _prior(terms, chosen, sample)
    # A term that is the same for every position of a neutral portfolio earns only rounding errors.
    least_variance = CANCELLED * sample.spreads**2 * np.sum(returns**2, dtype=float)
    has_risk = np.einsum("skk->k", by_slice.products) > least_variance
    by_slice = Evidence(by_slice.sums * has_risk, by_slice.products * np.outer(has_risk, has_risk))

    def fit(own: np.ndarray, allowed: np.ndarray, may_change: np.ndarray | bool = True) -> np.ndarray:
        evidence = Evidence(*(np.tensordot(in_block * own, x, 1) for x in by_slice))
        return posterior_weights(evidence, Prior(prior.chances * allowed[chosen], prior.ridge, may_change))

    history = fit(learns[0], listed[0])
    along = np.tensordot(in_block, by_slice.products @ history[-1], 1)  # [M, K]
    earned = along @ history[-1]  # in each block, if the present edge had held
    current = np.abs((history - history[-1]) @ along.sum(axis=0)) <= earned.sum()
    gain = earned.sum() / max(np.sqrt(counts).sum(), 1)  # what one position is expected to earn in a step

    # A member that lacks one of the last blocks would take a poor spell in the other for the end of the edge.
    changed = np.ptp(history, axis=0) * np.sqrt(np.einsum("skk->k", by_slice.products)) > CHANGED
    of_members = map(partial(fit, may_change=changed), learns[1:] & in_block[current].any(axis=0), listed[1:])
    weights = np.stack([history[-1], *(x[-1] for x in of_members)])
    weights *= np.abs(weights) * sample.spreads > NEGLIGIBLE * sample.spread_of(weights.T)[:, None]
    discounts, band, captured = sample.best_way_to_trade(weights[0], gain, outcomes.cost)
    weights *= discounts
    spreads, reach = sample.spread_of(weights.T), sample.reach(history[-1], gain)
    weights *= np.divide(reach, spreads, out=np.zeros_like(spreads), where=spreads > 0)[:, None]
    importance, expected_t = weights[0] * sample.spreads / reach, captured * max(earned[current].sum(), 0) ** 0.5
    slope = float(gain / (sample.spread_of(history[-1]) or 1) / reach)
    return Solution(chosen, weights[0], weights[1:], band, importance, current, float(expected_t), slope)


def _chunks(start: int, stop: int, positions: int) -> Iterator[slice]:
    step = max(CHUNK_ROWS // positions, 1)
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def _shortlists(
    terms: Terms, features: np.ndarray, returns: np.ndarray, slices: list[tuple[int, int]], learns: np.ndarray
) -> np.ndarray:
    """Mark the plain terms, and the best few of every other family on each fit's own slices: bool [1 + M, terms]."""
    totals = np.zeros((len(learns), 2, terms.count))
    for (start, stop), fits in zip(slices, learns.T, strict=True):
        for rows in _chunks(start, stop, features.shape[1]):
            moved = returns[rows] != 0
            totals[fits] += terms.sums(features[rows][moved], returns[rows][moved])
    t = np.abs(totals[:, 0]) / np.sqrt(totals[:, 1] + 1e-30)
    listed = np.ones(t.shape, bool)
    for group in terms.look_alikes:  # or the near copies of one strong term would fill the list
        t[:, group] *= (-t[:, group]).argsort().argsort() < ALIKE
    listed[:, terms.families[1].start :] = t[:, terms.families[1].start :] > LEAST_T
    for family in terms.families[1:3]:  # pairs and tails, which grow in number with the features
        own = t[:, family.start : family.stop]
        listed[:, family.start : family.stop] &= (-own).argsort().argsort() < SHORTLIST
    return listed


def _evidence(
    terms: Terms, chosen: np.ndarray, features: np.ndarray, returns: np.ndarray, slices: list[tuple[int, int]]
) -> Evidence:
    """Sum the terms' returns in each slice. Positions are added up before squaring, since they are correlated."""
    found = Evidence(np.zeros((len(slices), len(chosen))), np.zeros((len(slices), len(chosen), len(chosen))))
    for index, (start, stop) in enumerate(slices):
        for rows in _chunks(start, stop, features.shape[1]):
            x = features[rows]
            values = terms.values(x.reshape(-1, x.shape[2]), chosen).reshape(*x.shape[:2], -1)
            earned = np.einsum("ta,tak->tk", returns[rows], values).astype(float)
            found.sums[index] += earned.sum(axis=0)
            found.products[index] += earned.T @ earned
    return found


class _Sample:
    """The terms' values at the latest decisions. It holds no return, so what is chosen on it cannot fit their luck."""

    def __init__(self, terms: Terms, chosen: np.ndarray, outcomes: Outcomes) -> None:
        busiest = np.argsort(-np.count_nonzero(outcomes.sizes, axis=0), kind="stable")[:SAMPLE_POSITIONS]
        (times,) = np.nonzero(outcomes.sizes[:, busiest].any(axis=1))
        at = np.ix_(times[-(SAMPLE_ROWS // len(busiest)) :], busiest)
        self._sizes, x = outcomes.sizes[at], outcomes.features[at]
        self._live = live = self._sizes > 0
        self._values = terms.values(x.reshape(-1, x.shape[2]), chosen).reshape(*live.shape, -1)
        rows = self._values[live].astype(float)
        self.moments = rows.T @ rows / max(len(rows), 1)
        self.spreads = np.sqrt(np.diag(self.moments))
        steps = np.diff(self._values, axis=0)[live[1:] & live[:-1]]
        self.fading = (steps**2).sum(axis=0) / max(len(steps), 1) / (2 * self.spreads**2 + 1e-30)  # 1 - autocorrelation

    def spread_of(self, weights: np.ndarray) -> np.ndarray:
        """Return the root mean square of the score, for weights [K] or [K, n]."""
        return np.sqrt(np.maximum((weights * (self.moments @ weights)).sum(axis=0), 0))

    def reach(self, weights: np.ndarray, gain: float) -> float:
        """Return the spread that the score should have, for a forecast that earns `gain` in a step."""
        return REACH + CONVICTION * (gain / (self.spread_of(weights) or 1)) ** 2

    def best_way_to_trade(self, weights: np.ndarray, gain: float, cost: float) -> tuple[np.ndarray, float, float]:
        """Return the discount on each term, and the band, with the best net Sharpe ratio if the forecast is right.

        The third result is the fraction of the forecast's own gross Sharpe ratio that trading in that way captures.
        """
        discounts = 1 / (1 + np.outer(self.fading, HOLDING_PERIODS))
        if not (spread := self.spread_of(weights)):
            return discounts[:, 0], BANDS[0], 0.0
        forecast, reach = self._values @ (weights * gain / spread**2), self.reach(weights, gain)
        ways = weights[:, None] * discounts
        scores = self._values @ (ways * reach / self.spread_of(ways)).astype(np.float32)
        bands, sizes = BANDS * min(reach, 1), self._sizes[..., None, None]
        widths = sizes * bands.astype(np.float32)
        aims = (1 + widths) * np.tanh(sizes * scores[..., None])
        free = np.where(self._live, np.float32(0), np.inf)[..., None, None]
        held = _follow(aims - widths - free, aims + widths + free)
        per_risk = np.divide(1, self._sizes, out=np.zeros_like(self._sizes), where=self._live)
        gross = np.tensordot(per_risk * forecast.astype(np.float32), held, 2)
        net = gross - cost * np.tensordot(per_risk[1:], np.abs(np.diff(held, axis=0)), 2)
        risk = np.sqrt(np.tensordot(per_risk**2, held**2, 2))
        ratios = np.divide(net, risk, out=np.full_like(net, -np.inf), where=risk > 0)
        period, band = best = np.unravel_index(ratios.argmax(), ratios.shape)
        captured = gross[best] / (risk[best] * np.linalg.norm(forecast[self._live]) + 1e-30)
        return discounts[:, period], float(bands[band]), float(captured)


def _follow(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the positions that start flat, and at each step move only as far as they must to lie within the bounds."""
    held = np.zeros_like(low[0])
    for floor, ceiling in zip(low, high, strict=True):
        held = np.minimum(np.maximum(held, floor, out=floor), ceiling, out=floor)
    return low


def _prior(terms: Terms, chosen: np.ndarray, sample: _Sample) -> Prior:
    """Split one feature's prior among those that look alike, so that a bank of trends does not drown out a column."""
    plain, spreads = len(terms.families[0]), sample.spreads + 1e-30
    likeness = (sample.moments / spreads / spreads[:, None])[:plain, :plain] ** 2
    distinct = 1 / np.maximum(likeness.sum(axis=1), 1)
    chances = [PLAIN * distinct / distinct.sum()]
    for family, chance in zip(terms.families[1:], [PAIR, TAIL, *[WINDOW] * len(terms.clocks)], strict=True):
        chances.append(np.full(len(family), chance / len(family)))
    ridge = np.pad(distinct * (sample.fading[:plain] < SLOW), (0, len(chosen) - plain))
    ridge[[1 + channel for _, channels in terms.clocks for channel in channels]] = 0
    return Prior(np.concatenate(chances)[chosen], ridge)
