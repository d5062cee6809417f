"""The built-in sizers, which turn the positions that a strategy asks for into portfolio weights.

Sizers run in two stages. The `allocators` divide the account among its assets, and a change in their output places a
new order. The `risk_sizers` then scale and cap the weights. A sizer can change a weight only where `bar.choosing` is
true. Elsewhere the weight is called standing, and keeps its last value.
"""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

from btprep.errors import ConfigError
from btprep.market.parts import Sizer
from btprep.market.settings import Market
from btprep.market.state import RISK_SUMS, RISK_WEIGHTS, Account, Array, Bar, count_assets, total

DUST = 1e-12  # a relative change in a weight that is smaller than this is rounding error
TINY = 1e-30  # guards against division by 0 where nothing is asked for
RISK_MEAN_AGE = 0.5  # years, of the returns in a portfolio's volatility estimate
CONFIDENCE_BARS = 10  # the estimate takes over from the worst case over about this many bars
MAX_SURGE = 4.0  # a signal beyond this multiple of its usual size gets no larger a position
SOFTMAX_SCALE = 10.0  # A position of 1 then takes 98% beside 500 of 0, and 500 positions of -1 leave 98% in cash.
MIN_RISK = 0.01  # floor on the estimate, as a fraction of the volatility with independent assets


class Scaling(Sizer):
    """A sizer that multiplies the weights by a factor. The no-trade band is scaled by the same factor."""

    def factor(self, xp: ModuleType, weights: Array, account: Account, bar: Bar) -> Array:
        raise NotImplementedError

    def __call__(self, xp: ModuleType, weights: Array, account: Account, bar: Bar) -> Array:
        return weights * self.factor(xp, weights, account, bar)


class Allocation(Scaling):
    """Applies the leverage, and for an equal allocation divides it among the positions that are in the universe."""

    def __init__(self, market: Market) -> None:
        self._market = market

    def factor(self, xp: ModuleType, weights: Array, account: Account, bar: Bar) -> Array:
        market = self._market
        if market.weighted:
            return market.leverage
        if market.portfolio and bar.has("member") and not market.fixed_universe:
            return market.leverage / _count(xp, bar.member, weights)
        return unit_target(market, count_assets(weights))


class Softmax(Sizer):
    """Gives each asset exp(score) / (1 + sum(exp(score))), where score = SOFTMAX_SCALE * position. The rest is cash.

    The weights that cannot change are set aside first. `Allocation` applies the leverage afterwards.
    """

    name = "allocation"

    def __init__(self, leverage: float) -> None:
        self._leverage = leverage

    def __call__(self, xp: ModuleType, weights: Array, account: Account, bar: Bar) -> Array:
        scores = SOFTMAX_SCALE * _chosen(xp, weights, bar)
        top = xp.maximum(xp.max(scores, axis=-1, keepdims=True), 0.0)
        odds = _chosen(xp, xp.exp(scores - top), bar)
        return _headroom(xp, self._leverage, weights, bar) / self._leverage * odds / (total(xp, odds) + xp.exp(-top))


class Neutral(Sizer):
    """Subtracts the mean from the weights being chosen, so that they sum to 0."""

    def __call__(self, xp: ModuleType, weights: Array, account: Account, bar: Bar) -> Array:
        return weights - 1 / _count(xp, bar.choosing, weights) * total(xp, _chosen(xp, weights, bar))


class NeutralOverall(Sizer):
    """Shifts the weights being chosen to offset the standing ones, such as that of an asset on holiday."""

    def __call__(self, xp: ModuleType, weights: Array, account: Account, bar: Bar) -> Array:
        return weights - 1 / _count(xp, bar.choosing, weights) * total(xp, weights - _chosen(xp, weights, bar))


class MaxLeverage(Sizer):
    """Scales down the weights being chosen until the gross exposure, standing weights included, is within a cap."""

    def __init__(self, cap: float, legs: int = 1) -> None:
        self._most = cap * legs  # each leg of a pair carries the whole position's weight

    def __call__(self, xp: ModuleType, weights: Array, account: Account, bar: Bar) -> Array:
        return weights * _fit_factor(xp, self._most, weights, bar)


class ScaledToFit(Scaling):
    """The "scaled" allocation. It caps the gross exposure as `MaxLeverage` does, and scales the band too."""

    name = "allocation"

    def __init__(self, cap: float) -> None:
        self._most = cap

    def factor(self, xp: ModuleType, weights: Array, account: Account, bar: Bar) -> Array:
        return _fit_factor(xp, self._most, weights, bar)


class MaxWeight(Sizer):
    """Clips each weight, long or short, to a cap."""

    def __init__(self, cap: float) -> None:
        self._most = cap

    def __call__(self, xp: ModuleType, weights: Array, account: Account, bar: Bar) -> Array:
        return clip_keeping_nan(xp, weights, -self._most, self._most)


class AssetVolatility(Scaling):
    """Multiplies each weight by target volatility / the asset's volatility, which is `bar.sizing`."""

    def factor(self, xp: ModuleType, weights: Array, account: Account, bar: Bar) -> Array:
        return bar.sizing


class AccountVolatility(Scaling):
    """Multiplies all the weights by target volatility / the realised volatility of the unscaled portfolio.

    The account keeps running sums of the unscaled portfolio's returns, so the cost is linear in the number of assets.
    Until there are enough returns, the assets are assumed to be perfectly correlated.
    """

    def __init__(self, target: float) -> None:
        self._target = target

    def factor(self, xp: ModuleType, weights: Array, account: Account, bar: Bar) -> Array:
        _, variance = self._variances(xp, account, bar)
        return xp.where(variance > 0, self._target / xp.sqrt(xp.maximum(variance, TINY)), xp.ones_like(variance))

    def is_bounded(self, xp: ModuleType, account: Account, bar: Bar) -> Array:
        """Return where MAX_SURGE or MIN_RISK makes the factor smaller than the measured volatility calls for."""
        measured, used = self._variances(xp, account, bar)
        return used > measured * (1 + 1e-9)

    def update(self, xp: ModuleType, account: Account, weights: Array, bar: Bar) -> Account:
        """Add this bar's return to the running sums, and remember the `weights` that will earn the next.

        Bars on which nothing was held say nothing of risk, and are left out.
        """
        held, old = account.working[RISK_WEIGHTS], [account.working[name] for name in RISK_SUMS]
        squares, usual, years, confidence = old
        earned = total(xp, held * (bar.close / (bar.last_close * bar.ratio) - 1))
        independent = total(xp, _own_volatilities(xp, self._target, held, bar) ** 2)
        span = bar.years[..., :1]
        kept = xp.exp(-span / RISK_MEAN_AGE)
        new = (
            kept * squares + earned**2,
            kept * usual + independent * span,
            kept * years + span,
            confidence + (1 - confidence) / CONFIDENCE_BARS,
        )
        sums = (xp.where(independent > 0, *pair) for pair in zip(new, old, strict=True))
        return account.with_working({RISK_WEIGHTS: weights, **dict(zip(RISK_SUMS, sums, strict=True))})

    def _variances(self, xp: ModuleType, account: Account, bar: Bar) -> tuple[Array, Array]:
        """Return the yearly variance of the unscaled portfolio: as measured, and within MAX_SURGE and MIN_RISK."""
        squares, usual, years, confidence = (account.working[name] for name in RISK_SUMS)
        risks = _own_volatilities(xp, self._target, account.working[RISK_WEIGHTS], bar)
        independent, worst_case = total(xp, risks * risks), (1 - confidence) * total(xp, risks) ** 2
        measured = squares / xp.maximum(years, TINY)
        surge = xp.maximum(independent * years / xp.maximum(usual, TINY) / MAX_SURGE**2, 1.0)
        bounded = xp.maximum(measured * surge, MIN_RISK**2 * independent)
        return confidence * measured + worst_case, confidence * bounded + worst_case


class SizerStep(NamedTuple):
    """One sizer's input and output. `full` is the weight that a position of 1 has been scaled to so far."""

    sizer: Sizer
    given: Array
    weights: Array
    full: Array


def allocators(market: Market) -> list[Sizer]:
    """List the sizers of the first stage, in order."""
    sizers: list[Sizer] = [Softmax(market.leverage)] if market.allocation == "softmax" else []
    sizers += [Allocation(market), Neutral()] if market.neutral else [Allocation(market)]
    if market.allocation_in_force == "scaled":
        sizers.append(ScaledToFit(market.leverage * max(map(abs, market.positions))))
    return [*sizers, NeutralOverall()] if market.neutral else sizers


def risk_sizers(market: Market, account: Account) -> list[Sizer]:
    """List the sizers of the second stage, in order."""
    sizers: list[Sizer] = []
    if wanted := market.target_volatility:
        sizers += [AssetVolatility()]
        sizers += [AccountVolatility(wanted)] if RISK_WEIGHTS in account.working else []
    sizers += market.sizing
    sizers += [MaxWeight(market.max_weight)] if market.max_weight else []
    return [*sizers, MaxLeverage(market.max_leverage, market.legs)] if market.max_leverage else sizers


def run(
    xp: ModuleType, sizers: Sequence[Sizer], weights: Array, standing: Array, account: Account, bar: Bar
) -> Iterator[SizerStep]:
    """Run the sizers in turn. Where `bar.choosing` is false, the weight is `standing` before and after each sizer."""
    weights, full = xp.where(bar.choosing, weights, standing), 1.0
    for sizer in sizers:
        if isinstance(sizer, Scaling):
            factor = sizer.factor(xp, weights, account, bar)
            new, full = weights * factor, full * factor
        elif (new := sizer(xp, weights, account, bar)) is None:
            raise ConfigError(f"{sizer!r:.200} returned nothing, but must return the weights to hold.")
        given, weights = weights, xp.where(bar.choosing, new, standing)
        yield SizerStep(sizer, given, weights, full)


def limited(xp: ModuleType, market: Market, position: Array) -> Array:
    """Clip positions to `position_range`."""
    return clip_keeping_nan(xp, position, *position_range(market))


def position_range(market: Market) -> tuple[float, float]:
    """Return the lowest and highest position allowed. The range includes 0, and limits only the sign of weights."""
    low, high = min(0.0, *market.positions), max(0.0, *market.positions)
    if market.allocation == "softmax":
        return -float("inf"), float("inf")
    return (low and -float("inf"), high and float("inf")) if market.weighted else (low, high)


def unit_target(market: Market, assets: int) -> float:
    """Return the fraction of equity that a position of 1 takes when equity is divided equally among the assets."""
    return market.leverage / (assets // market.legs)


def clip_keeping_nan(xp: ModuleType, x: Array, low: float, high: float) -> Array:
    """Clip to a range. XLA's minimum and maximum may drop a NaN, which is how a failed policy is detected."""
    nothing = xp.zeros_like(x)
    return xp.where(x < nothing + low, nothing + low, xp.where(x > nothing + high, nothing + high, x))


def _chosen(xp: ModuleType, x: Array, bar: Bar) -> Array:
    return xp.where(bar.choosing, x, xp.zeros_like(x))


def _count(xp: ModuleType, mask: Array, like: Array) -> Array:
    """Count the assets where `mask` is true, with a floor of 1."""
    return xp.maximum(total(xp, xp.where(mask, xp.ones_like(like), xp.zeros_like(like))), 1.0)


def _headroom(xp: ModuleType, cap: float, weights: Array, bar: Bar) -> Array:
    """Return the gross exposure that the standing weights leave under the cap."""
    room = cap - total(xp, abs(weights - _chosen(xp, weights, bar)))
    return xp.where(room > DUST * cap, room, xp.zeros_like(room))


def _fit_factor(xp: ModuleType, cap: float, weights: Array, bar: Bar) -> Array:
    room, gross = _headroom(xp, cap, weights, bar), total(xp, abs(_chosen(xp, weights, bar)))
    return xp.where(gross > room, room / xp.maximum(gross, TINY), xp.ones_like(room))


def _own_volatilities(xp: ModuleType, target: float, weights: Array, bar: Bar) -> Array:
    """Return the yearly volatility that each weight would give the account if it were held alone."""
    return xp.where(bar.sizing > 0, abs(weights) * target / xp.maximum(bar.sizing, TINY), xp.zeros_like(weights))
