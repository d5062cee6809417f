"""Knowing again the bars that a policy has learnt from, so that a test on them is not taken for a fair one."""

from collections.abc import Collection, Iterable
from typing import Self

import numpy as np
import pandas as pd

from btprep.data.spacing import epoch_seconds
from btprep.policies import Policy
from btprep.settings import Settings

MARKS = 128
ALIKE = 0.1  # the usual gap between two series' moves, as a share of the usual move, below which they are one series


class Sketch(Settings):
    """A few of an instrument's closes, the first and last among them."""

    times: tuple[float, ...]
    closes: tuple[float, ...]

    @classmethod
    def of(cls, bars: pd.DataFrame) -> Self:
        marks = bars.iloc[np.unique(np.linspace(0, len(bars) - 1, MARKS).round().astype(int))]
        return cls(times=epoch_seconds(marks.index).tolist(), closes=marks["close"].tolist())

    def covers(self, times: np.ndarray, closes: np.ndarray) -> np.ndarray:
        """Bars of the same period count as the same bars, unless their closes show that they are not.

        Moves are compared, not levels, as a later download may be adjusted for a dividend or stamped in another zone.
        """
        marks = np.array(self.times)
        shared = (marks >= times[0]) & (marks <= times[-1])
        nearest = np.interp(marks[shared], times, np.arange(len(times))).round().astype(int)
        ours, theirs = np.log(self.closes)[shared], np.log(closes[nearest])
        if len(ours) < 2:
            same = np.allclose(ours, theirs, rtol=0, atol=1e-6)
        else:
            same = bool(np.median(np.abs(np.diff(ours - theirs))) <= ALIKE * np.median(np.abs(np.diff(ours))))
        return (times >= marks[0]) & (times <= marks[-1]) & same


def note_learnt_from(policy: Policy, frames: Iterable[pd.DataFrame]) -> None:
    sketches = [Sketch.of(bars) for bars in frames if len(bars)]
    policy.learnt_from = tuple(dict.fromkeys([*policy.learnt_from, *sketches]))


def share_covered(sketches: Collection[Sketch], closes: pd.DataFrame) -> float:
    """The share of the rows on which any asset's bar is among those sketched. `closes` is NaN where one has no bar."""
    times, covered = epoch_seconds(closes.index), np.zeros(len(closes), bool)
    for column in closes.dropna(axis=1, how="all").to_numpy().T:
        present = ~np.isnan(column)
        for sketch in sketches:
            covered[present] |= sketch.covers(times[present], column[present])
    return float(covered.mean()) if len(covered) else 0.0
