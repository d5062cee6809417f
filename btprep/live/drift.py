"""Noticing that a feature has left the range that it had in training."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
import tensorflow as tf

from btprep.data.instruments import Instruments, of_symbol
from btprep.data.schema import DataSchema
from btprep.errors import BtprepWarning, DataError
from btprep.live.symbols import SymbolLayout
from btprep.market import Market
from btprep.market.orders import is_forced
from btprep.simulation.cache import FeatureCache
from btprep.strategies.strategy import Input, Strategy

MARGIN = 0.25  # of a range's width. New bars set small records by chance alone.
ROWS = 65_536  # of features at a time
_MEMBER = re.compile(r"member \d+, ")  # how an ensemble begins the names of its inputs

Drifting = frozenset[tuple[int, int]]  # positions and channels


def watched_inputs(strategy: Strategy) -> dict[str, Input]:
    """The features that the user wrote. Those inside a model are inputs of their own, so that a step shows them."""
    return {
        name if each.explained is each.features else f"{name}, as written": Input(each.explained)
        for name, each in strategy.inputs.items()
        if each.explained
    }


def range_names(inputs: Mapping[str, Input]) -> list[str]:
    """Name each channel as `DataSchema.ranges` does: after its member of an ensemble, if it belongs to one."""
    return [
        "".join(_MEMBER.findall(name)) + channel
        for name, each in inputs.items()
        for channel in each.features.channel_names
    ]


def pooled_schema(own: DataSchema | None, members: Sequence[DataSchema | None]) -> DataSchema | None:
    """Return an ensemble's schema, or else its first member's, with the ranges that each member had in training."""
    if not (schema := own or next(filter(None, members), None)):
        return None
    ranges = {f"member {n}, {name}": x for n, each in enumerate(members) if each for name, x in each.ranges.items()}
    return schema.model_copy(update={"ranges": dict(own.ranges if own else {}) | ranges})


class _Watched(Strategy):
    """What a `FeatureCache` needs of a strategy, for its watched features alone."""

    def __init__(self, strategy: Strategy) -> None:
        self.inputs = watched_inputs(strategy)


def with_ranges(
    schema: DataSchema, earlier: DataSchema | None, strategy: Strategy, market: Market, bars: Instruments
) -> DataSchema:
    """The schema with each feature's range: over the `bars` on which a position is chosen, and as it was `earlier`."""
    ranges = dict(earlier.ranges if earlier else {})
    with suppress(DataError):  # an environment may add columns that its bars lack, and such a policy cannot go live
        for name, values in _channels(_Watched(strategy), market, bars):  # type: ignore[abstract]
            ends = [values.min(), values.max(), *ranges.get(name, ())]
            ranges[name] = float(min(ends)), float(max(ends))
    return schema.model_copy(update={"ranges": {name: x for name, x in ranges.items() if np.isfinite(x).all()}})


def _channels(watched: Strategy, market: Market, bars: Instruments) -> Iterator[tuple[str, np.ndarray]]:
    """Each channel's name and values, a part at a time."""
    if not (bars and watched.inputs):
        return
    cache = FeatureCache(watched, bars, market)
    for rows in (span[at : at + ROWS] for span in cache.data.spans for at in range(0, len(span), ROWS)):
        first = np.array([rows.start])
        choosing = ~is_forced(market, cache.bars(first, len(rows)))[0].T  # [P, N]
        for name, segment in cache.segments(first, len(rows)).items() if choosing.any() else ():
            each = watched.inputs[name]
            values = each.finish(tf.constant(segment[0])).numpy()[choosing]
            yield from zip(range_names({name: each}), values.T, strict=True)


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
            found = [self._ranges.get(name) or self._ranges.get(_MEMBER.sub("", name)) for name in names]
            low, high = np.array([x or (-np.inf, np.inf) for x in found]).reshape(-1, 2).T
            margin = MARGIN * (high - low) + 1e-9 * np.maximum(abs(low), abs(high))
            self._bounds = np.array([low, high, low - margin, high + margin])
        low, high, floor, ceiling = self._bounds
        beyond = (values < floor) | (values > ceiling)
        if not (self.drifting or beyond.any()):
            return self.drifting
        left = [(row, at) for row, at in np.argwhere(beyond).tolist() if (row, at) not in self.drifting]
        if left:
            (row, at), more = left[0], f" So it is with {len(left) - 1:,} more." if left[1:] else ""
            warnings.warn(
                f"The feature {names[at]!r}{of_symbol(layout.symbols[layout.owners[row]])} is {values[row, at]:.4g} at "
                f"{time.isoformat()}, but lay between {low[at]:.4g} and {high[at]:.4g} in training.{more} The agent "
                "has learnt nothing about such bars. Check the feed, and if it is right, train on newer bars.",
                BtprepWarning,
                stacklevel=3,
            )
        within = (values >= low) & (values <= high)
        return frozenset([*left, *(each for each in self.drifting if not within[each])])
