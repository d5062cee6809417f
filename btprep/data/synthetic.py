"""Markets whose best strategy is known, for checking that an agent learns what is there and nothing else.

Each gives minute bars that open at the last close, so a decision earns exactly the next bar's return.
"""

import numpy as np
import pandas as pd

from btprep.errors import ConfigError

__all__ = ["autocorrelated", "random_walk", "sine"]

MAX_BARS = 50_000_000


def autocorrelated(
    bars: int = 100_000, *, correlation: float = 0.3, volatility: float = 0.001, price: float = 100.0, seed: int = 0
) -> pd.DataFrame:
    """Log returns with the given lag-one correlation and standard deviation.

    Without costs, the best rule holds the sign of `correlation` times the last return.
    """
    _check_sizes(bars, volatility=volatility, price=price)
    if not -1 < correlation < 1:
        raise ConfigError(f"correlation is {correlation}, but must lie between -1 and 1. Try 0.3 or -0.3.")
    returns = np.random.default_rng(seed).normal(0, volatility, bars)
    returns[1:] *= np.sqrt(1 - correlation**2)
    for lag in 2 ** np.arange(int(bars).bit_length()):  # r[n] += c * r[n - 1], by doubling in place of a loop over bars
        returns[lag:] += correlation**lag * returns[:-lag]
    return _bars_along(price * np.exp(np.cumsum(np.r_[0, returns])))


def random_walk(bars: int = 100_000, *, volatility: float = 0.001, price: float = 100.0, seed: int = 0) -> pd.DataFrame:
    """Independent log returns: there is nothing to find."""
    return autocorrelated(bars, correlation=0, volatility=volatility, price=price, seed=seed)


def sine(bars: int = 10_000, *, period: float = 256, amplitude: float = 0.01, price: float = 100.0) -> pd.DataFrame:
    """A log price that swings by `amplitude` to either side, once every `period` bars."""
    _check_sizes(bars, period=period, amplitude=amplitude, price=price)
    return _bars_along(price * np.exp(amplitude * np.sin(2 * np.pi * np.arange(bars + 1) / period)))


def _check_sizes(bars: int, **sizes: float) -> None:
    if not isinstance(bars, int | np.integer) or not 1 <= bars <= MAX_BARS:
        raise ConfigError(f"bars is {bars!r}, but must be a whole number from 1 to {MAX_BARS:,}.")
    for name, size in sizes.items():
        if not 0 < size < np.inf:
            raise ConfigError(f"{name} is {size}, but must be a positive number.")


def _bars_along(path: np.ndarray) -> pd.DataFrame:
    opens, closes = path[:-1], path[1:]
    prices = {"open": opens, "high": np.maximum(opens, closes), "low": np.minimum(opens, closes), "close": closes}
    times = pd.date_range("2020-01-01", periods=len(closes), freq="min", name="time")
    return pd.DataFrame({**prices, "volume": 0.0}, index=times)
