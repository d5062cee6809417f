"""Where a training episode starts, and when it ends."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from btprep.errors import DataError
from btprep.market.settings import Market
from btprep.market.state import Account, Array

GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples modulo 1 are evenly spread, however many there are
HALVINGS = 4  # how often a "recent" start's weight halves, from the last bar back to the first


def is_over(market: Market, account: Account) -> Array:
    """Return whether this close is the episode's final observation: [B, 1]."""
    return account.halted | (account.age >= market.episode_bars)


class EpisodeStarts:
    """Chooses the rows at which episodes start. Each is followed by `length` bars of its span, with no long gap."""

    def __init__(self, market: Market, times: pd.DatetimeIndex, spans: Sequence[range], length: int) -> None:
        self._order = market.episodes
        continues = np.zeros(len(times), bool)
        for span in spans:
            continues[span.start : max(span.stop - 1, 0)] = True
        if market.max_gap:
            short = times[1:] - times[:-1] <= pd.Timedelta(market.max_gap)
            if continues.any() and not short[continues[:-1]].any():
                raise DataError(f"max_gap={market.max_gap!r} is shorter than one bar. Lengthen it, or leave it out.")
            continues[:-1] &= short
        self._stops = np.flatnonzero(~continues)
        self._rows = np.flatnonzero(self.room(np.arange(len(times))) >= length)
        if not len(self._rows):
            raise DataError(
                f"An episode needs {length + 1} bars in a row, after the warm-up"
                + (f" and with no step longer than max_gap={market.max_gap!r}" if market.max_gap else "")
                + ", but there is no such stretch. Allow longer gaps, take fewer bars at a time, or supply more bars."
            )
        if self._order == "recent":
            moments = times.asi8[self._rows]
            self._weights = np.cumsum(0.5 ** (HALVINGS * (moments.max() - moments) / max(np.ptp(moments), 1)))

    def room(self, rows: np.ndarray) -> np.ndarray:
        """Return how many more bars an episode can run for, from each of `rows`."""
        return self._stops[np.searchsorted(self._stops, rows)] - rows

    def spread(self, first: int, count: int, offset: float) -> np.ndarray:
        """Return terms `first` to `first + count` of a sequence of starts that covers the rows evenly."""
        fractions = (offset + GOLDEN_RATIO * np.arange(first, first + count)) % 1
        if self._order == "recent":
            return self._rows[np.searchsorted(self._weights, fractions * self._weights[-1])]
        return self._rows[(fractions * len(self._rows)).astype(int)]

    def choose(self, rng: np.random.Generator, env: int, last: int) -> int:
        """Return a start for environment number `env`. `last` is the row where its last episode ended, or 0."""
        index: int | np.integer
        if self._order == "random":
            index = rng.integers(len(self._rows))
        elif self._order == "recent":
            index = np.searchsorted(self._weights, rng.random() * self._weights[-1])
        else:
            index = np.searchsorted(self._rows, last) if last else int(env * GOLDEN_RATIO % 1 * len(self._rows))
        return int(self._rows[index % len(self._rows)])
