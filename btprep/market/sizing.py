"""The sizers that a market's settings stand for, which turn the positions that a strategy asks for into weights.

They run in two stages. `allocators` divide the account among its assets, and a change in what they give is a new order.
`risk_sizers` then scale and cap those weights. A sizer changes only the weights that are being chosen at this close.
"""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

from btprep.errors import ConfigError
from btprep.market.accounts import count_assets
from btprep.market.parts import Sizer
from btprep.market.settings import Market
from btprep.market.state import RISK_SUMS, RISKED, Account, Array, Bar, total

DUST = 1e-12  # of a weight: what rounding leaves of one that should be 0, or adds to one that has not changed
TINY = 1e-30  # keeps a ratio finite where nothing is asked for
RISK_MEMORY = 0.5  # years: the mean age of the returns that a portfolio's volatility is measured from
WARY_BARS = 10  # over about so many, that measure takes over from the worst case
MOST_SURGE = 4.0  # times its usual size, beyond which a portfolio's signal holds no more
SOFTMAX_SCALE = 10.0  # A position of 1 then takes 98% beside 500 of 0, and 500 positions of -1 leave 98% in cash.
LEAST_RISK = 0.01  # of the volatility that a portfolio would have if its assets were independent


class Scaling(Sizer):
    """A sizer that multiplies the weights, and with them the full position that the band is a fraction of."""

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
        return _room(xp, self._leverage, weights, bar) / self._leverage * odds / (total(xp, odds) + xp.exp(-top))


class Neutral(Sizer):
    """Takes their mean off the weights that are chosen."""

    def __call__(self, xp: ModuleType, weights: Array, account: Account, bar: Bar) -> Array:
        return weights - 1 / _count(xp, bar.choosing, weights) * total(xp, _chosen(xp, weights, bar))


class NeutralOverall(Sizer):
    """Has the weights that are chosen offset those that cannot change, such as of an asset on holiday."""

    def __call__(self, xp: ModuleType, weights: Array, account: Account, bar: Bar) -> Array:
        return weights - 1 / _count(xp, bar.choosing, weights) * total(xp, weights - _chosen(xp, weights, bar))


class MaxLeverage(Sizer):
    """Scales the chosen weights down until the gross exposure, with those that cannot change, is within a cap."""

    def __init__(self, most: float, legs: int = 1) -> None:
        self._most = most * legs  # each leg of a pair carries the whole position's weight

    def __call__(self, xp: ModuleType, weights: Array, account: Account, bar: Bar) -> Array:
        return weights * _to_fit(xp, self._most, weights, bar)


class ScaledToFit(Scaling):
    """The same cap as a way to allocate, so that it also sets the size of a full position."""

    name = "allocation"

    def __init__(self, most: float) -> None:
        self._most = most

    def factor(self, xp: ModuleType, weights: Array, account: Account, bar: Bar) -> Array:
        return _to_fit(xp, self._most, weights, bar)


class MaxWeight(Sizer):
    def __init__(self, most: float) -> None:
        self._most = most

    def __call__(self, xp: ModuleType, weights: Array, account: Account, bar: Bar) -> Array:
        return clipped(xp, weights, -self._most, self._most)


class AssetVolatility(Scaling):
    """Multiplies each weight by the target volatility over the asset's own, which `make_bar` has worked out."""

    def factor(self, xp: ModuleType, weights: Array, account: Account, bar: Bar) -> Array:
        return bar.sizing


class AccountVolatility(Scaling):
    """Multiplies all the weights by the target volatility over that which they have had, before this factor.

    The account keeps running sums of one shadow portfolio's returns, so the cost is linear in the assets. Until there
    are enough of those, the assets are taken to move as one.
    """

    def __init__(self, target: float) -> None:
        self._target = target

    def factor(self, xp: ModuleType, weights: Array, account: Account, bar: Bar) -> Array:
        _, variance = self._variances(xp, account, bar)
        return xp.where(variance > 0, self._target / xp.sqrt(xp.maximum(variance, TINY)), xp.ones_like(variance))

    def is_held_back(self, xp: ModuleType, account: Account, bar: Bar) -> Array:
        """Tell where the factor is less than the measured volatility calls for, to keep it within reason."""
        measured, used = self._variances(xp, account, bar)
        return used > measured * (1 + 1e-9)

    def measured(self, xp: ModuleType, account: Account, weights: Array, bar: Bar) -> Account:
        """Add this bar's return to the running sums, and remember the `weights` that will earn the next.

        Bars on which nothing was held say nothing of risk, and are left out.
        """
        held, old = account.working[RISKED], [account.working[name] for name in RISK_SUMS]
        squares, usual, years, confidence = old
        earned = total(xp, held * (bar.close / (bar.last_close * bar.ratio) - 1))
        independent = total(xp, _own_volatilities(xp, self._target, held, bar) ** 2)
        span = bar.years[..., :1]
        kept = xp.exp(-span / RISK_MEMORY)
        new = (
            kept * squares + earned**2,
            kept * usual + independent * span,
            kept * years + span,
            confidence + (1 - confidence) / WARY_BARS,
        )
        sums = (xp.where(independent > 0, *pair) for pair in zip(new, old, strict=True))
        return account.remembering({RISKED: weights, **dict(zip(RISK_SUMS, sums, strict=True))})

    def _variances(self, xp: ModuleType, account: Account, bar: Bar) -> tuple[Array, Array]:
        """The yearly variance of the weights as it is measured, and as it is used."""
        squares, usual, years, confidence = (account.working[name] for name in RISK_SUMS)
        risks = _own_volatilities(xp, self._target, account.working[RISKED], bar)
        independent, worst_case = total(xp, risks * risks), (1 - confidence) * total(xp, risks) ** 2
        measured = squares / xp.maximum(years, TINY)
        surge = xp.maximum(independent * years / xp.maximum(usual, TINY) / MOST_SURGE**2, 1.0)
        bounded = xp.maximum(measured * surge, LEAST_RISK**2 * independent)
        return confidence * measured + worst_case, confidence * bounded + worst_case


class Step(NamedTuple):
    """What a sizer was given and gave, and what a position of 1 has come to by then."""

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
        sizers += [AssetVolatility(), AccountVolatility(wanted)] if RISKED in account.working else [AssetVolatility()]
    sizers += market.sizing
    sizers += [MaxWeight(market.max_weight)] if market.max_weight else []
    return [*sizers, MaxLeverage(market.max_leverage, market.legs)] if market.max_leverage else sizers


def run(
    xp: ModuleType, sizers: Sequence[Sizer], weights: Array, standing: Array, account: Account, bar: Bar
) -> Iterator[Step]:
    """Run some sizers in turn. Where `bar.choosing` is false, each is shown the `standing` weight, which stays."""
    weights, full = xp.where(bar.choosing, weights, standing), 1.0
    for sizer in sizers:
        if isinstance(sizer, Scaling):
            factor = sizer.factor(xp, weights, account, bar)
            new, full = weights * factor, full * factor
        elif (new := sizer(xp, weights, account, bar)) is None:
            raise ConfigError(f"{sizer!r:.200} returned nothing, but must return the weights to hold.")
        given, weights = weights, xp.where(bar.choosing, new, standing)
        yield Step(sizer, given, weights, full)


def limited(xp: ModuleType, market: Market, position: Array) -> Array:
    """Limit positions to the range of the market's, which always includes 0. Weights are limited only in sign."""
    return clipped(xp, position, *position_range(market))


def position_range(market: Market) -> tuple[float, float]:
    """Return the lowest and the highest position that a strategy may take."""
    low, high = min(0.0, *market.positions), max(0.0, *market.positions)
    if market.allocation == "softmax":
        return -float("inf"), float("inf")
    return (low and -float("inf"), high and float("inf")) if market.weighted else (low, high)


def unit_target(market: Market, assets: int) -> float:
    """Return the fraction of equity that a position of 1 takes, if it is divided equally among so many assets."""
    return market.leverage / (assets // market.legs)


def clipped(xp: ModuleType, x: Array, low: float, high: float) -> Array:
    """Clip to a range. Unlike XLA's minimum and maximum, it surely keeps a NaN, by which a failed policy is known."""
    nothing = xp.zeros_like(x)
    return xp.where(x < nothing + low, nothing + low, xp.where(x > nothing + high, nothing + high, x))


def _chosen(xp: ModuleType, x: Array, bar: Bar) -> Array:
    return xp.where(bar.choosing, x, xp.zeros_like(x))


def _count(xp: ModuleType, marks: Array, like: Array) -> Array:
    """How many assets are marked, or 1 if none is."""
    return xp.maximum(total(xp, xp.where(marks, xp.ones_like(like), xp.zeros_like(like))), 1.0)


def _room(xp: ModuleType, most: float, weights: Array, bar: Bar) -> Array:
    """The gross exposure that is left beside the weights that cannot change."""
    room = most - total(xp, abs(weights - _chosen(xp, weights, bar)))
    return xp.where(room > DUST * most, room, xp.zeros_like(room))


def _to_fit(xp: ModuleType, most: float, weights: Array, bar: Bar) -> Array:
    room, gross = _room(xp, most, weights, bar), total(xp, abs(_chosen(xp, weights, bar)))
    return xp.where(gross > room, room / xp.maximum(gross, TINY), xp.ones_like(room))


def _own_volatilities(xp: ModuleType, target: float, weights: Array, bar: Bar) -> Array:
    """The yearly volatility that each weight would give the account on its own."""
    return xp.where(bar.sizing > 0, abs(weights) * target / xp.maximum(bar.sizing, TINY), xp.zeros_like(weights))
