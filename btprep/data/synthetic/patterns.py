"""Markets with faint edges of less plain kinds, with real highs and lows, heavy tails and clustered volatility.

Their `strength` is a fraction of the volatility at each close, which wanders around `volatility`.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from btprep.data.synthetic.paths import autoregressive, check_assets, check_sizes
from btprep.data.synthetic.planted import Planted
from btprep.errors import ConfigError

STEPS = 6  # within a bar
SPREAD_OF_VOLATILITY = 0.35  # of its logarithm
LOWEST = 0.2  # of its open, that a bar may fall to
COLUMN_HALF_LIFE = 48


class Noise(NamedTuple):
    """A market before its edge is planted."""

    volatility: np.ndarray  # [N]
    path: np.ndarray  # [N, STEPS] within each bar, from its open, in units of that volatility

    @classmethod
    def draw(cls, rng: np.random.Generator, bars: int, volatility: float, half_life: float = 100) -> "Noise":
        """Draw bars whose returns follow Student's t with 5 degrees of freedom."""
        check_sizes(bars, volatility=volatility)
        level = SPREAD_OF_VOLATILITY * (_wandering(rng, bars, half_life) - SPREAD_OF_VOLATILITY)
        tails = np.sqrt(3 / rng.chisquare(5, (bars, 1)) / STEPS)
        return cls(volatility * np.exp(level), np.cumsum(tails * rng.standard_normal((bars, STEPS)), axis=1))

    def move(self, period: int) -> np.ndarray:
        """Return the move over the last `period` bars, at unit scale."""
        return _sum(self.path[:, -1], period)

    def planted(self, signal: np.ndarray, price: float, freq: str = "h", **columns: np.ndarray) -> Planted:
        """Make bars whose next return has a mean of `signal` times the volatility at each close."""
        check_sizes(len(signal), price=price)
        expected = signal * self.volatility
        drift = np.r_[0, expected[:-1]][:, None] * np.arange(1, STEPS + 1) / STEPS
        levels = np.maximum(1 + self.volatility[:, None] * self.path + drift, LOWEST)
        closes = price * np.cumprod(levels[:, -1])
        opens = np.r_[price, closes[:-1]]
        times = pd.date_range("2000-01-03", periods=len(closes), freq=freq, name="time")
        prices = np.column_stack([opens, opens[:, None] * levels[:, :-1], closes])
        bars = {"open": opens, "high": prices.max(axis=1), "low": prices.min(axis=1), "close": closes, "volume": 1.0}
        return Planted(pd.DataFrame(bars | columns, times), pd.Series(expected, times, name="expected"))


def _wandering(rng: np.random.Generator, bars: int, half_life: float = COLUMN_HALF_LIFE) -> np.ndarray:
    return autoregressive(rng.standard_normal(bars), 0.5 ** (1 / half_life))


def _sum(x: np.ndarray, period: int) -> np.ndarray:
    if not isinstance(period, int | np.integer) or period < 1:
        raise ConfigError(f"period is {period!r}, but must be a whole number of bars, 1 or more.")
    return pd.Series(x).rolling(period, min_periods=1).sum().to_numpy() / period**0.5


def drift(
    bars: int = 50_000,
    *,
    strength: float = 0.022,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars that rise steadily, and have no other edge.

    Args:
        bars: how many bars to make.
        strength: the size of the expected return, as a fraction of the volatility. It may be negative.
        volatility: the usual standard deviation of a bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        A `Planted`: hourly bars, and the true expected return at each close.
    """
    noise = Noise.draw(np.random.default_rng(seed), bars, volatility)
    return noise.planted(strength * volatility / noise.volatility, price)


def interaction(
    bars: int = 50_000,
    *,
    strength: float = 0.045,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars with columns "x0" to "x5". The product of the first two predicts the return, and none does alone.

    Args:
        bars: how many bars to make.
        strength: the size of the expected return, as a fraction of the volatility. It may be negative.
        volatility: the usual standard deviation of a bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        A `Planted`: hourly bars, and the true expected return at each close.
    """
    rng = np.random.default_rng(seed)
    noise = Noise.draw(rng, bars, volatility)
    columns = {f"x{number}": _wandering(rng, bars) for number in range(6)}
    return noise.planted(strength * columns["x0"] * columns["x1"], price, "h", **columns)


def threshold(
    bars: int = 50_000,
    *,
    period: int = 24,
    cut: float = 2.0,
    strength: float = 0.2,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars on which a large move is partly given back. A smaller one says nothing.

    Args:
        bars: how many bars to make.
        period: the bars over which a move is measured.
        cut: the standard deviations beyond which it is large.
        strength: the size of the expected return, as a fraction of the volatility. It may be negative.
        volatility: the usual standard deviation of a bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        A `Planted`: hourly bars, and the true expected return at each close.
    """
    noise = Noise.draw(np.random.default_rng(seed), bars, volatility)
    move = noise.move(period)
    return noise.planted(-strength * np.sign(move) * (np.abs(move) > cut), price)


def candle(
    bars: int = 50_000,
    *,
    period: int = 3,
    wick: float = 0.65,
    strength: float = 0.1,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars that rise after a hammer, which has a long lower wick, and fall after a shooting star.

    Args:
        bars: how many bars to make.
        period: the bars for which a candle has its effect.
        wick: the fraction of a bar's range from which a wick is long.
        strength: the size of the expected return, as a fraction of the volatility. It may be negative.
        volatility: the usual standard deviation of a bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        A `Planted`: hourly bars, and the true expected return at each close.
    """
    noise = Noise.draw(np.random.default_rng(seed), bars, volatility)
    high, low, close = np.maximum(noise.path.max(axis=1), 0), np.minimum(noise.path.min(axis=1), 0), noise.path[:, -1]
    lower, upper = (np.minimum(close, 0) - low) / (high - low), (high - np.maximum(close, 0)) / (high - low)
    return noise.planted(strength * period**0.5 * _sum(1.0 * (lower > wick) - (upper > wick), period), price)


def time_of_day(
    bars: int = 50_000,
    *,
    rising: tuple[int, int] = (8, 12),
    falling: tuple[int, int] = (14, 18),
    strength: float = 0.09,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars that rise in some hours of each day, and fall in others.

    Args:
        bars: how many bars to make.
        rising: the hours at which the rise starts and ends.
        falling: the same for the fall.
        strength: the size of the expected return, as a fraction of the volatility. It may be negative.
        volatility: the usual standard deviation of a bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        A `Planted`: hourly bars, and the true expected return at each close.
    """
    noise = Noise.draw(np.random.default_rng(seed), bars, volatility)
    up, down = ((np.arange(bars) + 1 - start) % 24 < (end - start) % 24 for start, end in (rising, falling))
    return noise.planted(strength * (1.0 * up - down), price)


def lead_lag(
    bars: int = 50_000,
    *,
    period: int = 12,
    strength: float = 0.05,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars of two symbols, of which "follower" catches up with the moves of "leader".

    Args:
        bars: how many bars to make.
        period: the leader's bars that the follower has yet to catch up with.
        strength: the size of the expected return, as a fraction of the volatility. It may be negative.
        volatility: the usual standard deviation of a bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        A `Planted`: `{symbol: bars}`, and the follower's true expected return at each close.
    """
    rng = np.random.default_rng(seed)
    noise = Noise.draw(rng, bars, volatility)
    leader = Noise.draw(rng, bars, volatility)
    follower, expected = noise.planted(strength * leader.move(period), price)
    return Planted({"follower": follower, "leader": leader.planted(np.zeros(bars), price).bars}, expected)


def chain(
    bars: int = 5_000,
    *,
    assets: int = 12,
    strength: float = 0.1,
    volatility: float = 0.015,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make daily bars of symbols "s0" and on, each of which follows one other's move a bar later.

    Which follows which is drawn from the seed. No asset's own past says anything of its next return.

    Args:
        bars: how many bars to make.
        assets: how many symbols there are, 2 or more.
        strength: the size of the expected return, as a fraction of the volatility. It may be negative.
        volatility: the usual standard deviation of a bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        A `Planted`: `{symbol: bars}`, and the true expected returns with a column for each symbol.
    """
    check_sizes(bars, volatility=volatility)
    check_assets(assets, bars, fewest=2)
    rng = np.random.default_rng(seed)
    noises, ring = [Noise.draw(rng, bars, volatility) for _ in range(assets)], rng.permutation(assets)
    leaders = np.roll(ring, 1)[ring.argsort()]
    return _together([x.planted(strength * noises[leaders[at]].move(1), price, "B") for at, x in enumerate(noises)])


def _together(assets: list[Planted]) -> Planted:
    """Join some assets' bars and expected returns, under the symbols "s0" and on."""
    symbols, (frames, means) = [f"s{number}" for number in range(len(assets))], zip(*assets, strict=True)
    return Planted(dict(zip(symbols, frames, strict=True)), pd.concat(means, axis=1, keys=symbols))


def flip(
    bars: int = 50_000,
    *,
    at: int = 24_000,
    strength: float = 0.04,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars with a column "x0" that predicts the return, and from one bar on does so with the opposite sign.

    Args:
        bars: how many bars to make.
        at: the number of that bar.
        strength: the size of the expected return, as a fraction of the volatility. It may be negative.
        volatility: the usual standard deviation of a bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        A `Planted`: hourly bars, and the true expected return at each close.
    """
    rng = np.random.default_rng(seed)
    noise = Noise.draw(rng, bars, volatility)
    column = _wandering(rng, bars)
    return noise.planted(strength * column * np.where(np.arange(bars) < at, 1, -1), price, x0=column)


def decay(
    bars: int = 50_000,
    *,
    gone: int = 25_000,
    strength: float = 0.09,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars with a column "x0" that predicts the return less and less, until it says nothing.

    Args:
        bars: how many bars to make.
        gone: the number of the bar from which there is no edge.
        strength: the size of the expected return, as a fraction of the volatility. It may be negative.
        volatility: the usual standard deviation of a bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        A `Planted`: hourly bars, and the true expected return at each close.
    """
    check_sizes(bars, gone=gone)
    rng = np.random.default_rng(seed)
    noise = Noise.draw(rng, bars, volatility)
    column = _wandering(rng, bars)
    return noise.planted(strength * column * np.maximum(1 - np.arange(bars) / gone, 0), price, x0=column)


def shared(
    bars: int = 3_000,
    *,
    assets: int = 30,
    period: int = 60,
    correlation: float = 0.09,
    strength: float = 0.035,
    volatility: float = 0.03,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make daily bars of symbols "s0" and on, whose moves are correlated and all have the same weak momentum.

    Args:
        bars: how many bars to make.
        assets: how many symbols there are.
        period: the bars over which a move is measured.
        correlation: of any two symbols' returns, from 0 to 1.
        strength: the size of the expected return, as a fraction of the volatility. It may be negative.
        volatility: the usual standard deviation of the last symbol's return. The first has a tenth of it.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        A `Planted`: `{symbol: bars}`, and the true expected returns with a column for each symbol.
    """
    check_sizes(bars, volatility=volatility)
    check_assets(assets, bars, fewest=1)
    if not 0 <= correlation <= 1:
        raise ConfigError(f"correlation is {correlation}, but must be from 0 to 1.")
    rng = np.random.default_rng(seed)
    common, made = Noise.draw(rng, bars, volatility).path, []
    for usual in np.geomspace(volatility / 10, volatility, assets):
        own = Noise.draw(rng, bars, usual, half_life=30)
        noise = own._replace(path=correlation**0.5 * common + (1 - correlation) ** 0.5 * own.path)
        made.append(noise.planted(strength * noise.move(period), price, "B"))
    return _together(made)
