"""Tells open, high, low, close and volume apart by their values, where names do not."""

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd

from btprep.data.names import PRICES

MIN_BARS = 4
MAX_CANDIDATES = 30
_MAX_ROWS = 5_000
_MARGIN = 1.5  # how much better than the next a reading must fit


class _Reading(NamedTuple):
    gap: float  # the mean distance from a close to the next open
    width: float  # the mean distance from low to high
    prices: dict[str, int]


def fit_prices(values: pd.DataFrame, known: dict[str, int]) -> list[dict[str, int]]:
    """The ways to complete the `known` columns to an open, high, low and close. None is clearly better than another.

    `values` are one instrument's columns in order of time. A high is above the other three and a low below them,
    and an open is nearer to the close before it than that bar's open is to the next close.
    """
    recent = values.tail(_MAX_ROWS).where(lambda x: np.isfinite(x) & (x > 0))
    recent = recent.loc[:, recent.count() > recent.count().max() / 2].dropna()
    if len(recent) < MIN_BARS or not set(known.values()) <= set(recent):
        return []
    x = {at: column.to_numpy() for at, column in recent.items()}
    above = {(a, b) for a, b in itertools.permutations(x, 2) if np.mean(x[a] >= x[b]) >= 0.97}
    choices = {
        role: [known[role]] if role in known else [at for at in x if at not in known.values()] for role in PRICES
    }
    readings = {}
    for o, c in itertools.product(choices["open"], choices["close"]):
        gap, backwards = np.abs(x[o][1:] - x[c][:-1]).mean(), np.abs(x[c][1:] - x[o][:-1]).mean()
        if gap >= backwards * (0.9 if len(recent) > 200 else 0.6) and not {"open", "close"} <= known.keys():
            continue
        # Beside a named close, the other columns are as likely to be bands around it, which are wider than bars.
        widest = np.abs(np.diff(x[c])).mean() * (5 if list(known) == ["close"] else 30)
        highs = [h for h in choices["high"] if {(h, o), (h, c)} <= above]
        lows = [low for low in choices["low"] if {(o, low), (c, low)} <= above]
        for four in itertools.product([o], highs[:4], lows[:4], [c]):
            if len(set(four)) == 4 and (width := (x[four[1]] - x[four[2]]).mean()) <= widest:
                same = b"".join(x[at].tobytes() for at in four)  # equal columns make one reading
                readings.setdefault(same, _Reading(gap, width, dict(zip(PRICES, four, strict=True))))
    ranked = sorted(readings.values(), key=lambda reading: reading[:2])
    return [reading.prices for reading in ranked if reading is ranked[0] or _is_rival(reading, ranked[0])]


def fit_volume(values: pd.DataFrame, close: pd.Series) -> int | None:
    """The column that could be the volume, if only one could. A turnover, which is it times the price, could not."""
    values = values.where(np.isfinite)
    could = [at for at, x in values.items() if x.min() >= 0 and x.diff().nunique() > 1 and not tracks(x, close)]
    could = [at for at in could if not any(tracks(values[at] / values[b], close, 0.01) for b in could if b != at)]
    return could[0] if len(could) == 1 else None


def tracks(values: pd.Series, close: pd.Series, tolerance: float = 0.03) -> bool:
    """Whether the values are prices too: a steady share of the close."""
    steady = (values / close).pct_change().abs().iloc[1:] < tolerance
    return bool(steady.mean() > 0.8 and values.nunique() > 1)


def _is_rival(reading: _Reading, best: _Reading) -> bool:
    # A column of previous closes leaves no gap at all, so that alone does not make it the open.
    doubtful_open = best.gap == 0 and reading.prices["close"] == best.prices["close"]
    return (reading.gap <= best.gap * _MARGIN or doubtful_open) and reading.width <= best.width * _MARGIN
