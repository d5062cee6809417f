"""What an agent remembers of its training bars, to notice bars of another kind and bars that it has learnt from."""

import warnings
from collections.abc import Collection, Iterable
from typing import Self

import numpy as np
import pandas as pd

from btprep._runtime.settings import Settings
from btprep.data.bars import absent_columns
from btprep.data.instruments import FEWEST_TO_JUDGE, is_lone
from btprep.data.spacing import bar_size, epoch_seconds, in_words
from btprep.errors import BtprepWarning, DataError

MARKS = 128
ALIKE = 0.1  # the usual gap between two series' moves, as a share of the usual move, below which they are one series


class DataSchema(Settings):
    """The kind of bars that an agent was trained on. Runs hold it under these names."""

    bar_seconds: float
    zoned: bool
    absent: tuple[str, ...]
    """The standard columns that held nothing of their own."""
    symbols: tuple[str, ...] = ()
    """Those that it last trained to trade."""

    @classmethod
    def of(cls, frames: Iterable[pd.DataFrame], symbols: Iterable[str] = ()) -> Self:
        longest, *others = sorted(frames, key=len, reverse=True)
        judged = [longest, *(bars for bars in others if len(bars) >= FEWEST_TO_JUDGE)]
        return cls(
            bar_seconds=bar_size(longest).total_seconds(),
            zoned=longest.index.tz is not None,
            absent=tuple(dict.fromkeys(name for bars in judged for name in _absent(bars))),
            symbols=tuple(symbols),
        )

    @property
    def named_symbols(self) -> tuple[str, ...]:
        """Its `symbols`, or none if it was trained on a lone DataFrame."""
        return () if is_lone(self.symbols) else self.symbols

    def compare(self, frames: Collection[pd.DataFrame], read: Collection[str]) -> None:
        """Refuse or warn of bars of another kind. `read` are the columns that the features use."""
        if max(map(len, frames)) < FEWEST_TO_JUDGE:
            return
        new = self.of(frames)
        lost = [name for name in new.absent if name in read and name not in self.absent]
        if lost and all(bars["close"].nunique() != 1 for bars in frames):  # a market that stood still lacks nothing
            raise DataError(
                f"The policy reads the column {lost[0]!r}, but these bars have no {lost[0]} of their own. "
                "Use bars with the columns that it was trained on."
            )
        if new.bar_seconds != self.bar_seconds:
            before, now = (in_words(pd.Timedelta(seconds=x.bar_seconds)) for x in (self, new))
            _warn(f"The agent was trained on bars of {before}, but these are {now} apart. Its periods count bars.")
        if "time" in read and new.zoned != self.zoned:
            _warn("The policy reads the time, but of these bars and its training bars only one set has a time zone.")


def _absent(bars: pd.DataFrame) -> list[str]:
    absent = absent_columns(bars)
    return absent if "open" in absent else [name for name in absent if name == "volume"]  # bars need no wicks


def _warn(message: str) -> None:
    warnings.warn(message, BtprepWarning, stacklevel=5)


class DataFingerprint(Settings):
    """A few of an instrument's closes, the first and last among them, by which its bars can be known again."""

    times: tuple[float, ...]
    closes: tuple[float, ...]

    @classmethod
    def of(cls, bars: pd.DataFrame) -> Self:
        marks = bars.iloc[np.unique(np.linspace(0, len(bars) - 1, MARKS).round().astype(int))]
        return cls(times=epoch_seconds(marks.index).tolist(), closes=marks["close"].tolist())

    def covers(self, times: np.ndarray, closes: np.ndarray) -> np.ndarray:
        """Which of these bars are among its own: those of the same period, unless their closes show otherwise.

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


def with_fingerprints(known: Iterable[DataFingerprint], frames: Iterable[pd.DataFrame]) -> tuple[DataFingerprint, ...]:
    """Those `known`, and then those of these bars, each once."""
    return tuple(dict.fromkeys([*known, *(DataFingerprint.of(bars) for bars in frames if len(bars))]))


def share_covered(fingerprints: Collection[DataFingerprint], closes: pd.DataFrame) -> float:
    """The share of the rows on which any asset's bar is a known one. `closes` is NaN where an asset has no bar."""
    times, covered = epoch_seconds(closes.index), np.zeros(len(closes), bool)
    for column in closes.dropna(axis=1, how="all").to_numpy().T:
        present = ~np.isnan(column)
        for fingerprint in fingerprints:
            covered[present] |= fingerprint.covers(times[present], column[present])
    return float(covered.mean()) if len(covered) else 0.0
