"""What an agent remembers of its training bars, to notice when new ones are of another kind."""

import warnings
from collections.abc import Collection, Iterable
from typing import Self

import pandas as pd

from btprep.data.aligning import FEWEST_TO_JUDGE
from btprep.data.bars import absent_columns
from btprep.data.spacing import bar_size, in_words
from btprep.errors import BtprepWarning, DataError
from btprep.settings import Settings


class Familiar(Settings):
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

    def compare(self, frames: Collection[pd.DataFrame], read: Collection[str]) -> None:
        """`read` are the columns that the features use."""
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
