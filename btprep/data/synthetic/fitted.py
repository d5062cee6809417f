"""Markets made from the user's own bars: a fitted mean-reverting process, and a block bootstrap."""

import math
from typing import Any

import numpy as np
import pandas as pd

from btprep.data.bars import as_bars
from btprep.data.instruments import Bars, as_given, as_instruments
from btprep.data.names import PRICES
from btprep.errors import ConfigError, DataError

MIN_BARS = 30
DEGREES = 2 + np.geomspace(0.05, 200, 200)  # the degrees of freedom that a fit chooses among


def fit_ornstein_uhlenbeck(bars: pd.DataFrame) -> dict[str, float]:
    """Fit a mean-reverting process to the logarithm of some closes.

    A random walk also seems to revert, in about a tenth of its length, so trust only a half-life far shorter than that.

    Args:
        bars: a DataFrame of 30 or more bars.

    Returns:
        Arguments for `ornstein_uhlenbeck`. `half_life`, `deviation` and `price` are by least squares of each close on
        the one before. The shocks' `degrees` are the most likely, given their variance.

    Example:
        fit = bp.synthetic.fit_ornstein_uhlenbeck(bp.synthetic.ornstein_uhlenbeck(5_000))
        more = bp.synthetic.ornstein_uhlenbeck(100_000, **fit)
    """
    logs = np.log(as_bars(bars)["close"].to_numpy())
    if len(logs) < MIN_BARS or not np.ptp(logs[:-1]):
        raise DataError(f"A fit needs {MIN_BARS} or more closes that vary, but these are {len(logs):,}. Supply more.")
    then, now = logs[:-1] - logs[:-1].mean(), logs[1:] - logs[:-1].mean()
    slope = then @ now / (then @ then)
    if not 0 < slope < 0.5 ** (1 / len(logs)):
        raise DataError(
            f"Each log close is {slope:.6g} times the one before, so these bars do not revert to a level within "
            "their own length. Fit a spread or a ratio that does, or use block_bootstrap."
        )
    shocks = now - now.mean() - slope * then
    return {
        "half_life": math.log(0.5) / math.log(slope),
        "deviation": float(shocks.std() / np.sqrt(1 - slope**2)),
        "degrees": float(max(DEGREES, key=lambda degrees: _likelihood(shocks / (shocks.std() or 1), degrees))),
        "price": float(np.exp(logs[:-1].mean() + now.mean() / (1 - slope))),
    }


def _likelihood(shocks: np.ndarray, degrees: float) -> float:
    """Return the mean log density, less a constant, under Student's t with a variance of 1."""
    scale = math.lgamma((degrees + 1) / 2) - math.lgamma(degrees / 2) - math.log(degrees - 2) / 2
    return scale - (degrees + 1) / 2 * np.log1p(shocks**2 / (degrees - 2)).mean()


def block_bootstrap(bars: Bars, *, block: float = 20, seed: int = 0) -> Any:
    """Make another history on the same times, from runs of these bars: Politis and Romano's stationary bootstrap.

    Each bar keeps its volume, its other columns, and its prices relative to the close before it. The first bar stays
    as it is.

    Args:
        bars: a DataFrame, or `{symbol: DataFrame}`, which are drawn together and so stay as correlated as they were.
        block: the mean length of a run, in bars. What lasts longer than that is broken up.
        seed: the same seed gives the same bars.

    Returns:
        New bars, in the form that `bars` has.
    """
    instruments = as_instruments(bars)
    (first, times), *others = ((symbol, frame.index) for symbol, frame in instruments.items())
    if not isinstance(block, int | float | np.number) or not 1 <= block < np.inf:
        raise ConfigError(f"block is {block!r}, but must be a number of bars, 1 or more. Try 20.")
    if len(times) <= block:
        raise DataError(f"Runs of {block:g} bars need more than that, but there are {len(times):,}. Shorten the block.")
    if differing := [symbol for symbol, own in others if not own.equals(times)]:
        raise DataError(
            f"{first} and {differing[0]} are drawn together, but have other times. Keep the times that all share."
        )
    rng, count = np.random.default_rng(seed), len(times) - 1
    starts, steps = rng.integers(count, size=count), np.arange(count)
    began = np.maximum.accumulate(np.where(rng.random(count) <= 1 / block, steps, 0))
    rows = 1 + (starts[began] + steps - began) % count
    return as_given({symbol: _redrawn(frame, rows) for symbol, frame in instruments.items()})


def _redrawn(bars: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
    """Return the first bar and then the bars at `rows`, each scaled to follow from the close before it."""
    drawn, closes = bars.iloc[np.r_[0, rows]].set_axis(bars.index), bars["close"].to_numpy()
    scales = np.cumprod(np.r_[1, closes[np.r_[0, rows[:-1]]] / closes[rows - 1]])
    return drawn.assign(**{name: drawn[name] * scales for name in PRICES})
