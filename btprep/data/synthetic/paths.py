"""Helpers for the synthetic markets: checking their settings, and making bars from a path of prices."""

import numpy as np
import pandas as pd

from btprep.errors import ConfigError

MAX_BARS = 50_000_000
LARGEST_LOG = np.log(np.finfo(float).max)


def autoregressive(shocks: np.ndarray, correlation: float) -> np.ndarray:
    """Return an AR(1) series with this lag-one correlation, and the same variance as the independent `shocks`."""
    series = np.r_[shocks[:1], shocks[1:] * np.sqrt(1 - correlation**2)]
    for lag in 2 ** np.arange(len(series).bit_length()):  # x[n] += c * x[n - 1], by doubling in place of a loop
        series[lag:] += correlation**lag * series[:-lag]
    return series


def check_assets(assets: int, bars: int, *, fewest: int) -> None:
    """Refuse a count of assets that is too small, or that would make too many bars in all."""
    if not isinstance(assets, int | np.integer) or not fewest <= assets <= MAX_BARS // bars:
        raise ConfigError(f"assets is {assets!r}, but must be a whole number from {fewest} to {MAX_BARS // bars:,}.")


def check_sizes(bars: int, **sizes: float) -> None:
    if not isinstance(bars, int | np.integer) or not 1 <= bars <= MAX_BARS:
        raise ConfigError(f"bars is {bars!r}, but must be a whole number from 1 to {MAX_BARS:,}.")
    for name, size in sizes.items():
        if not 0 < size < np.inf:
            raise ConfigError(f"{name} is {size}, but must be a positive number.")


def bars_from_returns(log_returns: np.ndarray, price: float) -> pd.DataFrame:
    return bars_from_log_prices(price, np.cumsum(np.r_[0, log_returns]))


def bars_from_log_prices(price: float, logs: np.ndarray) -> pd.DataFrame:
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
