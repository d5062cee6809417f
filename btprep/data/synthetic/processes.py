"""Markets whose best strategy is known, for checking that an agent learns what is there and nothing else.

Each gives bars that open at the last close, so a decision earns exactly the next bar's return. Rates and volatilities
are per bar. All take the number of `bars` and the `price` to start from or revert to, and the random ones a `seed`.

The first ones give minute bars as one DataFrame, as `read_bars` does. Those from `trend` on have faint edges: they give
hourly bars with heavy tails, and with them the true expected return. Their `strength` is about its standard deviation,
as a share of `volatility`.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from btprep.errors import ConfigError

__all__ = [
    "Planted",
    "autocorrelated",
    "cointegrated",
    "factor",
    "geometric_brownian",
    "heavy_tails",
    "nothing",
    "order_flow",
    "ornstein_uhlenbeck",
    "random_walk",
    "regime",
    "regime_switching",
    "reversal",
    "sine",
    "trend",
    "zigzag",
]

MAX_BARS = 50_000_000
LARGEST_LOG = np.log(np.finfo(float).max)


def autocorrelated(
    bars: int = 100_000, *, correlation: float = 0.3, volatility: float = 0.001, price: float = 100.0, seed: int = 0
) -> pd.DataFrame:
    """Make bars whose log returns have the lag-one `correlation` and the standard deviation `volatility`.

    Without costs, the best rule holds the sign of `correlation` times the last return.
    """
    _check_sizes(bars, volatility=volatility, price=price)
    if not -1 < correlation < 1:
        raise ConfigError(f"correlation is {correlation}, but must lie between -1 and 1. Try 0.3 or -0.3.")
    return _bars_from_returns(
        _autoregressive(np.random.default_rng(seed).normal(0, volatility, bars), correlation), price
    )


def random_walk(bars: int = 100_000, *, volatility: float = 0.001, price: float = 100.0, seed: int = 0) -> pd.DataFrame:
    """Make bars with independent log returns of standard deviation `volatility`: there is nothing to find."""
    return autocorrelated(bars, correlation=0, volatility=volatility, price=price, seed=seed)


def sine(bars: int = 10_000, *, period: float = 256, amplitude: float = 0.01, price: float = 100.0) -> pd.DataFrame:
    """Make bars whose log price swings by `amplitude` to either side, once every `period` bars."""
    _check_sizes(bars, period=period, amplitude=amplitude, price=price)
    return _bars_from_log_prices(price, amplitude * np.sin(2 * np.pi * np.arange(bars + 1) / period))


def geometric_brownian(
    bars: int = 100_000, *, drift: float = 0.0, volatility: float = 0.001, price: float = 100.0, seed: int = 0
) -> pd.DataFrame:
    """Make bars with independent returns, whose expected price grows by a factor of exp(`drift`) with each bar."""
    _check_sizes(bars, volatility=volatility, price=price)
    return _bars_from_returns(np.random.default_rng(seed).normal(drift - volatility**2 / 2, volatility, bars), price)


def ornstein_uhlenbeck(
    bars: int = 100_000, *, half_life: float = 20, deviation: float = 0.005, price: float = 100.0, seed: int = 0
) -> pd.DataFrame:
    """Make bars whose log price reverts to log(`price`).

    It strays by a standard `deviation`, and is half way back in `half_life` bars.
    """
    _check_sizes(bars, half_life=half_life, deviation=deviation, price=price)
    return _bars_from_log_prices(price, _mean_reverting(np.random.default_rng(seed), bars, half_life, deviation))


def regime_switching(
    bars: int = 100_000,
    *,
    drifts: Sequence[float] = (0.0002, -0.0002),
    volatilities: Sequence[float] = (0.001, 0.002),
    duration: float = 200,
    price: float = 100.0,
    seed: int = 0,
) -> pd.DataFrame:
    """Make bars whose log returns have the mean (`drifts`) and deviation (`volatilities`) of a hidden regime.

    A regime lasts `duration` bars on average, and any of the others is as likely to follow it.
    """
    if not len(drifts) == len(volatilities) >= 2:
        raise ConfigError(
            f"There are {len(drifts)} drifts and {len(volatilities)} volatilities, but there must be one of each for "
            "each of two or more regimes."
        )
    _check_sizes(bars, price=price, **{f"volatilities[{n}]": size for n, size in enumerate(volatilities)})
    if not duration >= 1:
        raise ConfigError(f"duration is {duration}, but a regime lasts at least 1 bar.")
    rng = np.random.default_rng(seed)
    regimes = np.cumsum((rng.random(bars) < 1 / duration) * rng.integers(1, len(drifts), bars)) % len(drifts)
    return _bars_from_returns(rng.normal(np.take(drifts, regimes), np.take(volatilities, regimes)), price)


def heavy_tails(
    bars: int = 100_000, *, degrees: float = 3, volatility: float = 0.001, price: float = 100.0, seed: int = 0
) -> pd.DataFrame:
    """Make bars with independent Student's t log returns. Fewer `degrees` give larger jumps at one `volatility`."""
    _check_sizes(bars, volatility=volatility, price=price)
    if not 2 < degrees < np.inf:
        raise ConfigError(f"degrees is {degrees}, but must be a number above 2, or the variance is infinite. Try 3.")
    return _bars_from_returns(
        np.random.default_rng(seed).standard_t(degrees, bars) * volatility * np.sqrt(1 - 2 / degrees), price
    )


def cointegrated(
    bars: int = 100_000,
    *,
    ratio: float = 2.0,
    half_life: float = 20,
    deviation: float = 0.01,
    volatility: float = 0.001,
    price: float = 100.0,
    seed: int = 0,
) -> dict[str, pd.DataFrame]:
    """Make a dict of two cointegrated symbols, "a" and "b".

    b is a random walk, and a - `ratio` * b moves as the price of `ornstein_uhlenbeck` does.

    So the spread to trade is that of `Market(pair=("a", "b"), hedge_ratio=ratio)`, and it reverts to `price`.
    """
    _check_sizes(bars, ratio=ratio, half_life=half_life, deviation=deviation, volatility=volatility, price=price)
    rng = np.random.default_rng(seed)
    walk, spread = (
        np.cumsum(np.r_[0, rng.normal(0, volatility, bars)]),
        _mean_reverting(rng, bars, half_life, deviation),
    )
    return {
        "a": _bars_from_log_prices(price, np.logaddexp(np.log(ratio) + walk, spread)),
        "b": _bars_from_log_prices(price, walk),
    }


class Planted(NamedTuple):
    """Bars with a known edge."""

    bars: pd.DataFrame
    expected: pd.Series
    """At each close, the mean of the next bar's return given all the bars so far. No strategy can know more."""


def trend(
    bars: int = 50_000,
    *,
    half_life: float = 60,
    strength: float = 0.03,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars whose returns persist: the next one's mean follows a moving average of those before."""
    _check_sizes(bars, half_life=half_life, volatility=volatility, price=price)
    rng = np.random.default_rng(seed)
    return _planted(rng, *_fed_back(_shocks(rng, bars), half_life, np.full(bars, strength)), volatility, price)


def reversal(
    bars: int = 50_000,
    *,
    half_life: float = 16,
    strength: float = 0.07,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars whose returns are given back, fast enough that fees take much of the gain."""
    return trend(bars, half_life=half_life, strength=-strength, volatility=volatility, price=price, seed=seed)


def factor(
    bars: int = 50_000,
    *,
    half_life: float = 24,
    strength: float = 0.04,
    columns: int = 12,
    useful: int = 7,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars with extra `columns`, "x0" and on. Number `useful` predicts the return, and the rest look the same."""
    _check_sizes(bars, half_life=half_life, volatility=volatility, price=price)
    if not 0 <= useful < columns:
        raise ConfigError(f"useful is {useful}, but the {columns} columns are numbered from 0. Choose one of them.")
    rng = np.random.default_rng(seed)
    extra = {f"x{n}": _wandering(x, half_life) for n, x in enumerate(rng.standard_normal((bars, columns)).T)}
    return _foretold(rng, strength * extra[f"x{useful}"], volatility, price, **extra)


def regime(
    bars: int = 50_000,
    *,
    half_life: float = 24,
    strength: float = 0.055,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars whose returns persist while the slow column "state" is positive, and revert while it is negative."""
    _check_sizes(bars, half_life=half_life, volatility=volatility, price=price)
    rng = np.random.default_rng(seed)
    state = _wandering(rng.standard_normal(bars), half_life=200)
    returns, expected = _fed_back(_shocks(rng, bars), half_life, strength * np.tanh(2 * state))
    return _planted(rng, returns, expected, volatility, price, state=state)


def nothing(bars: int = 50_000, *, volatility: float = 0.005, price: float = 100.0, seed: int = 0) -> Planted:
    """Make bars with clustered volatility and no edge. Whatever trades them loses its fees."""
    _check_sizes(bars, volatility=volatility, price=price)
    rng = np.random.default_rng(seed)
    scale = volatility * np.exp(0.4 * _wandering(rng.standard_normal(bars), half_life=100) - 0.16)
    return _planted(rng, _shocks(rng, bars), np.zeros(bars), scale, price)


def zigzag(
    bars: int = 50_000,
    *,
    duration: int = 12,
    strength: float = 0.1,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars that drift up for `duration` bars after three that zigzag, and down after three that run one way.

    A shape and its mirror image have the same effect, so no linear function of past returns sees it.
    """
    _check_sizes(bars, duration=duration, volatility=volatility, price=price)
    rng = np.random.default_rng(seed)
    returns, expected, signs, shapes = [], [0.0], deque([0] * 3, 3), deque[float](maxlen=duration)
    for shock in _shocks(rng, bars).tolist():
        returns.append(expected[-1] + shock)
        signs.append(1 if returns[-1] > 0 else -1)
        shapes.append(-signs[1] * (signs[0] + signs[2]) / 2)
        expected.append(strength * sum(shapes) / duration**0.5)
    return _planted(rng, np.array(returns), np.array(expected[1:]), volatility, price)


def order_flow(
    bars: int = 50_000,
    *,
    period: float = 48,
    strength: float = 0.05,
    volatility: float = 0.005,
    price: float = 100.0,
    seed: int = 0,
) -> Planted:
    """Make bars with a column "flow" of white noise, whose average `ema(flow, period)` predicts the return."""
    _check_sizes(bars, **{"period - 1": period - 1}, volatility=volatility, price=price)
    rng = np.random.default_rng(seed)
    flow = rng.standard_normal(bars)
    return _foretold(rng, strength * _autoregressive(flow, (period - 1) / (period + 1)), volatility, price, flow=flow)


def _shocks(rng: np.random.Generator, bars: int) -> np.ndarray:
    """Student's t with 5 degrees of freedom, and unit variance."""
    return rng.standard_t(5, bars) * 0.6**0.5


def _wandering(shocks: np.ndarray, half_life: float) -> np.ndarray:
    """An autoregressive series that starts from 0, and comes to have the spread of the `shocks`."""
    return _autoregressive(np.r_[0, shocks], 0.5 ** (1 / half_life))[1:]


def _fed_back(shocks: np.ndarray, half_life: float, strengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns whose mean is a strength times their own standardised moving average, and that mean at each close."""
    keep = 0.5 ** (1 / half_life)
    gain, level, returns, expected = (1 - keep**2) ** 0.5, 0.0, [], [0.0]
    if not (strongest := strengths.max()) < (limit := (1 - keep) / gain):
        raise ConfigError(
            f"strength is {strongest:.3g}, but with half_life={half_life} returns feed on themselves without bound "
            f"from {limit:.3g} on. Lower one of the two."
        )
    for shock, strength in zip(shocks.tolist(), strengths.tolist(), strict=True):
        returns.append(expected[-1] + shock)
        level = keep * level + gain * returns[-1]
        expected.append(strength * level)
    return np.array(returns), np.array(expected[1:])


def _foretold(
    rng: np.random.Generator, expected: np.ndarray, volatility: float, price: float, **columns: np.ndarray
) -> Planted:
    """Make hourly bars whose `expected` returns, in units of `volatility`, owe nothing to earlier returns."""
    returns = np.r_[0, expected[:-1]] + _shocks(rng, len(expected))
    return _planted(rng, returns, expected, volatility, price, **columns)


def _planted(
    rng: np.random.Generator,
    returns: np.ndarray,
    expected: np.ndarray,
    volatility: float | np.ndarray,
    price: float,
    **columns: np.ndarray,
) -> Planted:
    """Make hourly bars, with wicks and volume, from simple returns in units of `volatility`."""
    if not (worst := (volatility * returns).min()) > -1:
        raise ConfigError(f"A bar returns {worst:.0%}, but a price must stay above 0. Lower the volatility.")
    bars = _bars_from_returns(np.log1p(volatility * returns), price)
    wicks = np.exp(np.abs(rng.standard_normal((2, len(bars)))) * volatility * 0.4)
    volume = np.exp(rng.normal(6, 0.5, len(bars)))
    bars = bars.assign(high=bars["high"] * wicks[0], low=bars["low"] / wicks[1], volume=volume, **columns)
    bars.index = pd.date_range("2000-01-03", periods=len(bars), freq="h", name="time")
    return Planted(bars, pd.Series(volatility * expected, bars.index, name="expected"))


def _mean_reverting(rng: np.random.Generator, bars: int, half_life: float, deviation: float) -> np.ndarray:
    return _autoregressive(rng.normal(0, deviation, bars + 1), 0.5 ** (1 / half_life))


def _autoregressive(shocks: np.ndarray, correlation: float) -> np.ndarray:
    """A series with this lag-one correlation, and the same spread as the independent `shocks`."""
    series = np.r_[shocks[:1], shocks[1:] * np.sqrt(1 - correlation**2)]
    for lag in 2 ** np.arange(len(series).bit_length()):  # x[n] += c * x[n - 1], by doubling in place of a loop
        series[lag:] += correlation**lag * series[:-lag]
    return series


def _check_sizes(bars: int, **sizes: float) -> None:
    if not isinstance(bars, int | np.integer) or not 1 <= bars <= MAX_BARS:
        raise ConfigError(f"bars is {bars!r}, but must be a whole number from 1 to {MAX_BARS:,}.")
    for name, size in sizes.items():
        if not 0 < size < np.inf:
            raise ConfigError(f"{name} is {size}, but must be a positive number.")


def _bars_from_returns(log_returns: np.ndarray, price: float) -> pd.DataFrame:
    return _bars_from_log_prices(price, np.cumsum(np.r_[0, log_returns]))


def _bars_from_log_prices(price: float, logs: np.ndarray) -> pd.DataFrame:
    """Make minute bars from the logs of the first open and then of each close, as multiples of `price`."""
    if not (farthest := np.abs(logs + np.log(price)).max()) < LARGEST_LOG:
        raise ConfigError(
            f"The log of the price reaches {farthest:.3g} either way, which no float can hold. Drifts and "
            "volatilities are per bar: make them smaller, or ask for fewer bars."
        )
    path = price * np.exp(logs)
    opens, closes = path[:-1], path[1:]
    prices = {"open": opens, "high": np.maximum(opens, closes), "low": np.minimum(opens, closes), "close": closes}
    times = pd.date_range("2020-01-01", periods=len(closes), freq="min", name="time")
    return pd.DataFrame({**prices, "volume": 0.0}, index=times)
