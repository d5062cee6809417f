"""Minute bars from the textbook processes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from btprep.data.synthetic.paths import autoregressive, bars_from_log_prices, bars_from_returns, check_sizes
from btprep.errors import ConfigError


def autocorrelated(
    bars: int = 100_000, *, correlation: float = 0.3, volatility: float = 0.001, price: float = 100.0, seed: int = 0
) -> pd.DataFrame:
    """Make bars whose log returns have the lag-one `correlation` and the standard deviation `volatility`.

    Without costs, the best rule holds the sign of `correlation` times the last return.

    Args:
        bars: how many bars to make.
        correlation: the correlation of each log return with the next, between -1 and 1.
        volatility: the standard deviation of each bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        Minute bars, as `read_bars` gives them.
    """
    check_sizes(bars, volatility=volatility, price=price)
    if not -1 < correlation < 1:
        raise ConfigError(f"correlation is {correlation}, but must lie between -1 and 1. Try 0.3 or -0.3.")
    shocks = np.random.default_rng(seed).normal(0, volatility, bars)
    return bars_from_returns(autoregressive(shocks, correlation), price)


def random_walk(bars: int = 100_000, *, volatility: float = 0.001, price: float = 100.0, seed: int = 0) -> pd.DataFrame:
    """Make bars with independent log returns of standard deviation `volatility`: there is nothing to find.

    Args:
        bars: how many bars to make.
        volatility: the standard deviation of each bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        Minute bars, as `read_bars` gives them.
    """
    return autocorrelated(bars, correlation=0, volatility=volatility, price=price, seed=seed)


def sine(bars: int = 10_000, *, period: float = 256, amplitude: float = 0.01, price: float = 100.0) -> pd.DataFrame:
    """Make bars whose log price swings by `amplitude` to either side, once every `period` bars.

    Args:
        bars: how many bars to make.
        period: the bars in one cycle.
        amplitude: how far the log price swings. 0.01 is about 1%.
        price: the price that it swings about.

    Returns:
        Minute bars, as `read_bars` gives them.
    """
    check_sizes(bars, period=period, amplitude=amplitude, price=price)
    return bars_from_log_prices(price, amplitude * np.sin(2 * np.pi * np.arange(bars + 1) / period))


def geometric_brownian(
    bars: int = 100_000, *, drift: float = 0.0, volatility: float = 0.001, price: float = 100.0, seed: int = 0
) -> pd.DataFrame:
    """Make bars with independent returns, whose expected price grows by a factor of exp(`drift`) with each bar.

    Args:
        bars: how many bars to make.
        drift: the growth rate for each bar. 0.0001 is about 0.01%.
        volatility: the standard deviation of each bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        Minute bars, as `read_bars` gives them.
    """
    check_sizes(bars, volatility=volatility, price=price)
    return bars_from_returns(np.random.default_rng(seed).normal(drift - volatility**2 / 2, volatility, bars), price)


def ornstein_uhlenbeck(
    bars: int = 100_000,
    *,
    half_life: float = 20,
    deviation: float = 0.005,
    degrees: float | None = None,
    price: float = 100.0,
    seed: int = 0,
) -> pd.DataFrame:
    """Make bars whose log price reverts to a level.

    Args:
        bars: how many bars to make.
        half_life: the bars in which it is drawn half way back.
        deviation: the standard deviation of the log price.
        degrees: the degrees of freedom of Student's t shocks, above 2. With None they are normal.
        price: the price that it reverts to.
        seed: the same seed gives the same bars.

    Returns:
        Minute bars, as `read_bars` gives them.
    """
    check_sizes(bars, half_life=half_life, deviation=deviation, price=price)
    logs = _mean_reverting(np.random.default_rng(seed), bars, half_life, deviation, degrees)
    return bars_from_log_prices(price, logs)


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

    Args:
        bars: how many bars to make.
        drifts: each regime's mean log return for a bar.
        volatilities: each regime's standard deviation of that return.
        duration: the bars that a regime lasts, on average.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        Minute bars, as `read_bars` gives them.
    """
    if not len(drifts) == len(volatilities) >= 2:
        raise ConfigError(
            f"There are {len(drifts)} drifts and {len(volatilities)} volatilities, but there must be one of each for "
            "each of two or more regimes."
        )
    check_sizes(bars, price=price, **{f"volatilities[{n}]": size for n, size in enumerate(volatilities)})
    if not duration >= 1:
        raise ConfigError(f"duration is {duration}, but a regime lasts at least 1 bar.")
    rng = np.random.default_rng(seed)
    regimes = np.cumsum((rng.random(bars) < 1 / duration) * rng.integers(1, len(drifts), bars)) % len(drifts)
    return bars_from_returns(rng.normal(np.take(drifts, regimes), np.take(volatilities, regimes)), price)


def heavy_tails(
    bars: int = 100_000, *, degrees: float = 3, volatility: float = 0.001, price: float = 100.0, seed: int = 0
) -> pd.DataFrame:
    """Make bars with independent Student's t log returns. Fewer `degrees` give larger jumps at one `volatility`.

    Args:
        bars: how many bars to make.
        degrees: the degrees of freedom of Student's t, above 2.
        volatility: the standard deviation of each bar's return. 0.001 is 0.1%.
        price: the price to start from.
        seed: the same seed gives the same bars.

    Returns:
        Minute bars, as `read_bars` gives them.
    """
    check_sizes(bars, volatility=volatility, price=price)
    return bars_from_returns(_student(np.random.default_rng(seed), bars, degrees, volatility), price)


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

    Args:
        bars: how many bars to make.
        ratio: the units of b in the spread for each unit of a.
        half_life: the bars in which the spread is drawn half way back.
        deviation: the standard deviation of the spread's logarithm.
        volatility: the standard deviation of each of b's log returns.
        price: what b starts from, and the spread reverts to.
        seed: the same seed gives the same bars.

    Returns:
        `{"a": bars, "b": bars}`, of minute bars.
    """
    check_sizes(bars, ratio=ratio, half_life=half_life, deviation=deviation, volatility=volatility, price=price)
    rng = np.random.default_rng(seed)
    walk = np.cumsum(np.r_[0, rng.normal(0, volatility, bars)])
    spread = _mean_reverting(rng, bars, half_life, deviation)
    return {
        "a": bars_from_log_prices(price, np.logaddexp(np.log(ratio) + walk, spread)),
        "b": bars_from_log_prices(price, walk),
    }


def _mean_reverting(
    rng: np.random.Generator, bars: int, half_life: float, deviation: float, degrees: float | None = None
) -> np.ndarray:
    shocks = rng.normal(0, deviation, bars + 1) if degrees is None else _student(rng, bars + 1, degrees, deviation)
    return autoregressive(shocks, 0.5 ** (1 / half_life))


def _student(rng: np.random.Generator, count: int, degrees: float, deviation: float) -> np.ndarray:
    if not 2 < degrees < np.inf:
        raise ConfigError(f"degrees is {degrees}, but must be a number above 2, or the variance is infinite. Try 3.")
    return rng.standard_t(degrees, count) * deviation * np.sqrt(1 - 2 / degrees)
