"""The record that an agent keeps of its training bars, to notice bars of another kind and bars that it has seen."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Self

import numpy as np
import pandas as pd

from btprep._runtime.settings import Settings
from btprep.data.bars import absent_columns
from btprep.data.calendar import HOUR, TradingCalendar, bar_size, epoch_seconds, in_words
from btprep.data.instruments import FEWEST_TO_JUDGE, is_lone
from btprep.data.names import BOOKKEEPING
from btprep.errors import DataError, warn

MEMBER = re.compile(r"member \d+, ")  # how an ensemble begins the names of its inputs, and so those in `ranges`
MARKS = 128  # the closes that a fingerprint samples
MOST_MISSES = 4  # fingerprints that do not match, after which the search ends
ALIKE = 0.1  # the usual gap between two series' moves, as a fraction of the usual move, below which they are one
FEWEST_FOUND = 3  # marks whose closes turn up the same time apart, to show that the bars were restamped
MOST_FOUND = 2_000  # bars with one mark's close, beyond which it shows nothing
FEWEST_TO_TRACK = 8  # marks, to tell that longer bars follow the same path


class DataSchema(Settings):
    """The kind of bars that an agent was trained on. Runs save these fields."""

    bar_seconds: float
    zoned: bool
    absent: tuple[str, ...]
    """The standard columns that held nothing of their own."""
    symbols: tuple[str, ...] = ()
    """The symbols that the agent last trained to trade."""
    calendars: Mapping[str, TradingCalendar] = {}
    """When each symbol had bars. Earlier runs have none."""
    ranges: Mapping[str, tuple[float, float]] = {}
    """The least and the greatest value of each feature in training. Earlier runs have none."""
    bookkeeping: tuple[str, ...] = ()
    """The columns of dividends, splits, traded prices, contracts, delistings and spreads that all of the bars had."""

    @classmethod
    def of(cls, frames: Iterable[pd.DataFrame], symbols: Iterable[str] = ()) -> Self:
        """Describe the `frames`, which are those of the `symbols` if any are named."""
        frames, symbols = list(frames), tuple(symbols)
        longest, *others = sorted(frames, key=len, reverse=True)
        judged = [longest, *(bars for bars in others if len(bars) >= FEWEST_TO_JUDGE)]
        size = bar_size(longest).total_seconds()
        named = {symbol: bars for symbol, bars in zip(symbols, frames, strict=False) if len(bars) >= FEWEST_TO_JUDGE}
        return cls(
            bar_seconds=size,
            zoned=longest.index.tz is not None,
            absent=tuple(dict.fromkeys(name for bars in judged for name in _absent(bars))),
            symbols=symbols,
            bookkeeping=tuple(name for name in (*BOOKKEEPING, "spread", "ask") if all(name in x for x in frames)),
            calendars={symbol: TradingCalendar.of(epoch_seconds(x.index), size) for symbol, x in named.items()},
        )

    @property
    def named_symbols(self) -> tuple[str, ...]:
        """The `symbols`, or none if the agent was trained on a lone DataFrame."""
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
            warn(f"The agent was trained on bars of {before}, but these are {now} apart. Its periods count bars.")
        if "time" in read and new.zoned != self.zoned:
            warn("The policy reads the time, but of these bars and its training bars only one set has a time zone.")


def _absent(bars: pd.DataFrame) -> list[str]:
    absent = absent_columns(bars)
    return absent if "open" in absent else [name for name in absent if name == "volume"]  # bars need no wicks


class DataFingerprint(Settings):
    """A few of an instrument's closes, the first and last among them, by which its bars can be recognised."""

    times: tuple[float, ...]
    closes: tuple[float, ...]

    @classmethod
    def of(cls, bars: pd.DataFrame) -> Self:
        marks = bars.iloc[np.unique(np.linspace(0, len(bars) - 1, MARKS).round().astype(int))]
        return cls(times=epoch_seconds(marks.index).tolist(), closes=marks["close"].tolist())

    def covers(self, times: np.ndarray, closes: np.ndarray, ranked: np.ndarray) -> np.ndarray:
        """Mark the bars that this fingerprint was taken from, even if they were restamped, resampled or adjusted.

        `ranked` is `np.argsort(closes)`.
        """
        marks = np.array(self.times)
        for moved in (*self._restamped(times, closes, ranked), marks):
            shared = (moved >= times[0]) & (moved <= times[-1])
            if _are_one_series(moved[shared], np.log(self.closes)[shared], times, closes):
                # A bar that was merged from the first or the last few is stamped outside them.
                reach = np.median(np.diff(times[:MARKS])) - 1e-6 if shared.sum() > 1 and len(times) > 1 else 0
                return (times >= moved[0] - reach) & (times <= moved[-1] + reach)
        return np.zeros(len(times), bool)

    def _restamped(self, times: np.ndarray, closes: np.ndarray, ranked: np.ndarray) -> list[np.ndarray]:
        """Return the marks' times among these bars, if the same closes turn up there at one clear offset."""
        marks, own = np.array(self.times), np.array(self.closes)
        first, last = (np.searchsorted(closes, own * (1 + x), sorter=ranked) for x in (-1e-12, 1e-12))
        (found,) = np.nonzero((last > first) & (last - first <= MOST_FOUND))
        if len(found) < FEWEST_FOUND:
            return []
        whose = np.repeat(found, (last - first)[found])
        offsets = (times[np.concatenate([ranked[first[at] : last[at]] for at in found])] - marks[whose]).round(3)
        values, counts = np.unique(offsets, return_counts=True)
        apart = np.abs(values - values[counts.argmax()])
        agreeing = np.isin(apart, (0, HOUR)) & (counts >= FEWEST_FOUND)  # a zone has two offsets in a year
        if not agreeing.any() or counts[~agreeing].max(initial=0) > counts.max() / 2:  # as on a sine wave
            return []
        kept = np.isin(offsets, values[agreeing])
        nearest = np.interp(np.arange(len(marks)), whose[kept], np.arange(kept.sum())).round().astype(int)
        return [marks + offsets[kept][nearest]]


def _are_one_series(marks: np.ndarray, ours: np.ndarray, times: np.ndarray, closes: np.ndarray) -> bool:
    """Return whether these bars follow the log closes `ours`, at the times `marks`."""
    nearest = np.interp(marks, times, np.arange(len(times))).round().astype(int)
    theirs = np.log(closes[nearest])
    if len(ours) < 2:
        return np.allclose(ours, theirs, rtol=0, atol=1e-6)
    if np.median(np.abs(np.diff(ours - theirs))) <= ALIKE * np.median(np.abs(np.diff(ours))):
        return True
    # Longer bars lack most of the closes, but have one near each, by the measure of their own moves.
    around = np.log(closes[np.clip(nearest[:, None] + [-1, 0, 1], 0, len(closes) - 1)])
    move, distance = np.median(np.abs(np.diff(around))), np.median(np.abs(around - ours[:, None]).min(axis=1))
    return bool(len(ours) >= FEWEST_TO_TRACK and distance <= move / 2 and np.std(ours) >= 2 * move)


class FingerprintIndex:
    """Many fingerprints, of which an instrument's bars are compared in full with only the likeliest few."""

    def __init__(self, fingerprints: Collection[DataFingerprint]) -> None:
        self._all = list(fingerprints)
        times, closes = (np.concatenate([getattr(x, name) for x in self._all]) for name in ("times", "closes"))
        self._counts = np.array([len(x.times) for x in self._all])
        self._owners, self._logs = np.repeat(np.arange(len(self._all)), self._counts), np.log(closes)
        self._times, self._time_of = np.unique(times, return_inverse=True)  # assets mostly have the same
        self._rising, self._rising_owners = np.sort(closes), self._owners[np.argsort(closes)]

    def covers(self, times: np.ndarray, closes: np.ndarray) -> np.ndarray:
        """Mark the bars that any fingerprint covers. Two rankings are each searched until a few have missed."""
        ranked, covered, tried = np.argsort(closes), np.zeros(len(times), bool), dict[int, bool]()
        for unlikeness in (self._unlike_in_moves(times, closes), -self._closes_found(closes)):
            misses = 0
            for row in np.argsort(unlikeness, kind="stable"):
                if row not in tried:
                    found = self._all[row].covers(times, closes, ranked)
                    tried[row], covered = found.any(), covered | found
                if (misses := misses + (not tried[row])) == MOST_MISSES:
                    break
        return covered

    def _unlike_in_moves(self, times: np.ndarray, closes: np.ndarray) -> np.ndarray:
        """Return each fingerprint's relative error: how far these bars' moves between its marks are from its own."""
        shared = ((self._times >= times[0]) & (self._times <= times[-1]))[self._time_of]
        owners, ours = self._owners[shared], self._logs[shared]
        gaps = ours - np.interp(self._times, times, np.log(closes))[self._time_of[shared]]
        unlike, firsts = np.full(len(self._all), np.inf), np.flatnonzero(np.diff(owners, prepend=-1))
        if len(firsts):
            steps = np.abs(np.diff([ours, gaps], prepend=0))
            steps[:, firsts] = 0
            moves, errors = np.add.reduceat(steps, firsts, axis=1)
            unlike[owners[firsts]] = np.where(moves > 0, errors, np.abs(gaps[firsts])) / np.maximum(moves, 1e-6)
        return unlike

    def _closes_found(self, closes: np.ndarray) -> np.ndarray:
        """Return the fraction of each fingerprint's closes that are among these, at whatever time."""
        first, last = (np.searchsorted(self._rising, np.unique(closes) * (1 + x)) for x in (-1e-12, 1e-12))
        found = np.repeat(last - np.cumsum(last - first), last - first) + np.arange((last - first).sum())
        return np.bincount(self._rising_owners[found], minlength=len(self._all)) / self._counts


def with_fingerprints(known: Iterable[DataFingerprint], frames: Iterable[pd.DataFrame]) -> tuple[DataFingerprint, ...]:
    """Return the `known` fingerprints and then those of the frames, without repeats."""
    return tuple(dict.fromkeys([*known, *(DataFingerprint.of(bars) for bars in frames if len(bars))]))


def fraction_covered(fingerprints: Collection[DataFingerprint], closes: pd.DataFrame) -> float:
    """Return the fraction of the rows on which any asset's bar is fingerprinted. `closes` is NaN for no bar."""
    if not fingerprints or closes.empty:
        return 0.0
    times, covered = epoch_seconds(closes.index), np.zeros(len(closes), bool)
    index = FingerprintIndex(fingerprints)
    for column in closes.to_numpy().T:
        present = ~np.isnan(column)
        if not covered[present].all():
            covered[present] |= index.covers(times[present], column[present])
    return float(covered.mean())
