"""Warns when a live feature leaves the range that it had in training."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from btprep.data.instruments import of_symbol
from btprep.data.schema import MEMBER
from btprep.errors import warn
from btprep.live.symbols import SymbolLayout

MARGIN = 0.25  # as a fraction of a range's width, since new bars set small records by chance alone

Drifting = frozenset[tuple[int, int]]  # positions and channels


class DriftWatch:
    """Warns when a feature passes its range by a margin, and again only after it has been back within that range."""

    def __init__(self, ranges: Mapping[str, tuple[float, float]]) -> None:
        self._ranges = ranges
        self._bounds: np.ndarray | None = None  # for each channel: its range, and the same with the margin
        self.drifting: Drifting = frozenset()

    def check(self, layout: SymbolLayout, names: Sequence[str], time: pd.Timestamp, values: np.ndarray) -> Drifting:
        """Warn of the `values` [V, len(names)] that have just left their ranges, and return all that are outside."""
        if self._bounds is None:
            # An ensemble that 0.2.0 saved has its ranges under the channels' own names.
            found = [self._ranges.get(name) or self._ranges.get(MEMBER.sub("", name)) for name in names]
            low, high = np.array([x or (-np.inf, np.inf) for x in found]).reshape(-1, 2).T
            margin = MARGIN * (high - low) + 1e-6 * np.maximum(abs(low), abs(high))
            self._bounds = np.array([low, high, low - margin, high + margin])
        low, high, floor, ceiling = self._bounds
        beyond = (values < floor) | (values > ceiling)
        if not (self.drifting or beyond.any()):
            return self.drifting
        left = [(row, at) for row, at in np.argwhere(beyond).tolist() if (row, at) not in self.drifting]
        if left:
            (row, at), more = left[0], f" So it is with {len(left) - 1:,} more." if left[1:] else ""
            symbol = layout.symbols[layout.position_rows[row]]
            warn(
                f"The feature {names[at]!r}{of_symbol(symbol)} is {values[row, at]:.4g} at "
                f"{time.isoformat()}, but lay between {low[at]:.4g} and {high[at]:.4g} in training.{more} The agent "
                "has learnt nothing about such bars. Check the feed, and if it is right, train on newer bars."
            )
        within = (values >= low) & (values <= high)
        return frozenset([*left, *(each for each in self.drifting if not within[each])])
