"""Keeps a trader's latest bars, to notice a feed that revises them or restates them for a split."""

from collections import deque
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pandas as pd

from btprep.data.adjusting import as_traded, is_split
from btprep.data.bar_rules import COLUMNS
from btprep.data.calendar import epoch_seconds
from btprep.data.names import PRICES
from btprep.live.doubts import CLOSE
from btprep.live.symbols import Frames, SymbolLayout

KEPT, FEWEST_KEPT = 2_048, 64  # bars kept in all, and at least for each instrument
SAME = 1e-6  # the fraction of a value that float32, or fewer digits, may round off
LATEST = 16  # how many of the bars that came again are used to judge a split's ratio

Rows = Mapping[int, list[list[float]]]  # bars by their row of the table, each as `RecentBars` holds it


class Revision(NamedTuple):
    """How an instrument's bars differ from those that it had at the same times."""

    times: np.ndarray  # of the bars that differ, in epoch seconds
    column: str  # one that differs in the last of those bars, with its two values below
    before: float
    after: float
    ratio: float  # by which the latest bars were all scaled, as for a split; or 1


class RecentBars:
    """Each symbol's latest bars, as rows of epoch seconds and the five `COLUMNS` as traded. NaN is unknown."""

    def __init__(self, rows: Mapping[str, np.ndarray], instruments: int = 1) -> None:
        self._length = max(KEPT // instruments, FEWEST_KEPT)
        self._rows = {symbol: deque(x.tolist(), self._length) for symbol, x in rows.items()}

    def of(self, symbol: str) -> np.ndarray:
        return np.array(self._rows.get(symbol, ())).reshape(-1, 1 + len(COLUMNS))

    def whole_bars(self) -> dict[str, np.ndarray]:
        """Return each symbol's rows to be saved, unless one close is all that is known of it."""
        return {symbol: self.of(symbol) for symbol, rows in self._rows.items() if len(rows) > 1 or rows[0][1] > 0}

    def last(self, symbol: str) -> list[float] | None:
        return rows[-1] if (rows := self._rows.get(symbol)) else None

    def add(self, symbol: str, rows: list[list[float]]) -> None:
        """Keep these rows, whose times rise, in place of any that have the same times."""
        kept = self._rows.get(symbol) or self._rows.setdefault(symbol, deque(maxlen=self._length))
        if kept and rows[0][0] <= kept[-1][0]:
            rows = sorted({row[0]: row for row in [*kept, *rows]}.values())
            kept.clear()
        kept.extend(rows)

    def forget(self, symbol: str) -> None:
        self._rows.pop(symbol, None)

    def compare(self, symbol: str, rows: np.ndarray, columns: Collection[str]) -> Revision | None:
        """Find how these `columns` of the rows differ from the kept ones, or return None if they do not."""
        kept = self.of(symbol)
        times, ours, theirs = np.intersect1d(kept[:, 0], rows[:, 0], assume_unique=True, return_indices=True)
        before, after = kept[ours, 1:], rows[theirs, 1:]
        differs = (np.abs(after - before) > SAME * before) & np.isin(COLUMNS, list(columns))
        (changed,) = np.nonzero(differs.any(axis=1))
        if not len(changed):
            return None
        row = changed[-1]
        at = CLOSE if differs[row, CLOSE] else differs[row].argmax()
        ratios = after[-LATEST:, : len(PRICES)] / before[-LATEST:, : len(PRICES)]
        return Revision(times[changed], COLUMNS[at], before[row, at], after[row, at], _common_ratio(ratios))


def rows_of(bars: pd.DataFrame) -> np.ndarray:
    """Return the last of these bars, in the form in which `RecentBars` holds them."""
    return np.column_stack([epoch_seconds(bars.index[-KEPT:]), as_traded(bars[-KEPT:]).reindex(columns=COLUMNS)])


def rows_at(layout: SymbolLayout, time: float, bars: Mapping[int, np.ndarray]) -> dict[int, list[list[float]]]:
    """Turn rows of a table into those of `RecentBars`, which has the traded prices."""
    raw, rows = layout.fields.index("raw_close"), {}
    for at, bar in bars.items():
        *prices, volume = bar[: len(COLUMNS)].tolist()
        scale = bar.item(raw) / prices[CLOSE] if bar.item(raw) > 0 < prices[CLOSE] else 1.0
        rows[at] = [[time, *(price * scale for price in prices), volume / scale]]
    return rows


def latest_rows(frames: Frames) -> Rows:
    return {at: rows_of(x).tolist() for at, x in frames.items()}


def _common_ratio(ratios: np.ndarray) -> float:
    """Return the ratio that most of these have, snapped to a simple fraction, or 1 if that is no split."""
    logs = np.log(ratios[~np.isnan(ratios)])
    usual = np.median(logs) if len(logs) else 0.0
    agreeing = np.abs(logs - usual) <= min(abs(usual) / 10, 0.01)  # prices are rounded to a tick
    if not is_split(np.exp(usual), "history" if len(logs) > 1 else "price") or agreeing.mean() <= 0.75:
        return 1.0
    size = float(np.exp(abs(usual)))
    simple = Fraction(size).limit_denominator(20 if size < 1.2 else 4)
    size = float(simple) if abs(simple / size - 1) < 0.002 else size
    return size if usual > 0 else 1 / size
