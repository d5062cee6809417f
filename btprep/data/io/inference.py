"""Tells open, high, low, close and volume apart by their values, where names do not."""

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd

from btprep.data.names import PRICES

_MIN_BARS = 4
MAX_CANDIDATES = 30
_MAX_ROWS = 5_000
_MARGIN = 1.5  # how much better than the next a reading must fit


class _Reading(NamedTuple):
    gap: float  # the mean distance from a close to the next open
    width: float  # the mean distance from low to high
    prices: dict[str, int]


def fit_prices(values: pd.DataFrame, known: dict[str, int]) -> list[dict[str, int]]:
    """List the ways to complete the `known` columns to an open, high, low and close that fit about equally well.

    `values` are one instrument's columns in order of time. A high is above the other three and a low below them,
    and an open is nearer to the close before it than that bar's open is to the next close.
    """
    x = values.where(np.isfinite(values) & (values > 0)).tail(_MAX_ROWS)
    bars = x.count().max()
    free = [at for at in x if at not in known.values() and x[at].count() > bars / 2]
    if bars < _MIN_BARS:
        return []
    above = {(a, b) for a, b in itertools.permutations(x, 2) if (x[a] < x[b]).sum() <= 0.03 * bars}
    choices = {role: [known[role]] if role in known else free for role in PRICES}
    readings: dict[bytes, _Reading] = {}
    for o, c in itertools.product(choices["open"], choices["close"]):
        gap = (x[o] - x[c].shift()).abs().mean()
        # A known close needs no open, so one must also beat an average price, which lies midway between closes.
        further = (x[c] - x[o].shift(0 if "close" in known else 1)).abs().mean()
        one_sided = (o, c) in above or (c, o) in above  # as two instruments are, far more often than open and close
        fraction = 0.3 if one_sided else 0.6 if bars < 40 else 0.85
        if not (gap < fraction * further or {"open", "close"} <= known.keys()):
            continue
        # Likewise, what lies around a known close may be bands, which are wider than bars.
        widest = x[c].diff().abs().mean() * (6 if "close" in known and "high" not in known else 30)
        highs = [h for h in choices["high"] if {(h, o), (h, c)} <= above and (x[h] - x[c]).mean() <= widest]
        lows = [low for low in choices["low"] if {(o, low), (c, low)} <= above and (x[c] - x[low]).mean() <= widest]
        for four in itertools.product([o], highs[:4], lows[:4], [c]):
            if len(set(four)) == 4 and (width := (x[four[1]] - x[four[2]]).mean()) <= widest:
                same = x[list(four)].to_numpy().tobytes()  # equal columns make one reading
                readings.setdefault(same, _Reading(gap, width, dict(zip(PRICES, four, strict=True))))
    ranked = sorted(readings.values(), key=lambda reading: reading[:2])
    return [reading.prices for reading in ranked if reading is ranked[0] or _is_rival(reading, ranked[0])]


def fit_volume(values: pd.DataFrame, close: pd.Series) -> int | None:
    """Return the column that could be the volume, if only one could. A turnover (volume times price) could not."""
    values = values.where(np.isfinite)
    could = [at for at, x in values.items() if x.min() >= 0 and x.diff().nunique() > 1 and not tracks(x, close)]
    could = [at for at in could if not any(tracks(values[at] / values[b], close, 0.01) for b in could if b != at)]
    return could[0] if len(could) == 1 else None


def tracks(values: pd.Series, close: pd.Series, tolerance: float = 0.03) -> bool:
    """Return whether the values are prices too: a steady fraction of the close."""
    steady = (values / close).pct_change().abs().iloc[1:] < tolerance
    return bool(steady.mean() > 0.8 and values.nunique() > 1)


def _is_rival(reading: _Reading, best: _Reading) -> bool:
    # A column of previous closes leaves no gap at all, so that alone does not make it the open.
    doubtful_open = best.gap == 0 and reading.prices["close"] == best.prices["close"]
    return (reading.gap <= best.gap * _MARGIN or doubtful_open) and reading.width <= best.width * _MARGIN
