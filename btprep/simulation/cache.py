"""A strategy's features on some bars, worked out once and then handed out a segment at a time."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Self

import numpy as np
import pandas as pd

from btprep.data.instruments import Bars, Instruments, Universe, as_instruments, of_symbol
from btprep.errors import DataError
from btprep.layers.features import one_channel
from btprep.market import Market
from btprep.market.panels import MarketData, Panel, available_columns, make_panels, universe_of
from btprep.market.state import Bar
from btprep.strategies.strategy import Input, StrategyProtocol
from btprep.timers import timer


class FeatureCache:
    """The market's `data`, with every feature that has no trainable weight upstream. Both share their row numbers."""

    @timer("preprocessing")
    def __init__(self, strategy: StrategyProtocol, bars: Bars, market: Market, panels: Sequence[Panel] = ()) -> None:
        """Compute the features. A caller that already has the result of `panels_for` passes it as `panels`."""
        self.data = data = MarketData(panels or panels_for(strategy, market, as_instruments(bars)), strategy.warmup)
        self.stride, self._inputs = strategy.stride, strategy.inputs
        self.universe = universe_of(data.panels)
        self._cached = {name: data.lay_along(_evaluated(each, self.universe)) for name, each in self._inputs.items()}

    def replaced(self, values: Mapping[str, Sequence[np.ndarray]]) -> Self:
        """Return a copy in which some inputs have other values, given as a table for each of the data's `frames`."""
        other = copy.copy(self)
        laid = {name: self.data.lay_along(tables).astype(self._inputs[name].dtype) for name, tables in values.items()}
        other._cached = self._cached | laid
        return other

    def until(self, last: pd.Timestamp, warmup: int) -> Self:
        """Return the cache of the bars up to this time. Nothing in it depends on a later bar, so it is only cut."""
        panels = [panel.until(last) for panel in self.data.panels]
        rows = np.flatnonzero(self.data.times <= last)
        other = copy.copy(self)
        other.data = MarketData(panels, warmup)
        other.universe = universe_of(other.data.panels)
        other._cached = {name: x[rows] for name, x in self._cached.items()}
        return other

    def seen_by(self, strategy: StrategyProtocol) -> Self:
        """Return a view of the same values, for a strategy whose inputs have some of the same names and features."""
        other = copy.copy(self)
        other.stride, other._inputs = strategy.stride, strategy.inputs
        return other

    def segments(self, first: np.ndarray, steps: int, names: Collection[str] = ()) -> dict[str, np.ndarray]:
        """Cut the rows [B, P, context + bars, K] that encode `steps` decisions from each of the rows `first` [B].

        There is a segment for each input in `names`, or by default for every input.
        """

        def segment(name: str) -> np.ndarray:
            context = self._inputs[name].context
            rows = self._rows(first - context, context + (steps - 1) * self.stride + 1)
            return self._cached[name].take(rows, axis=0).swapaxes(1, 2)

        return {name: segment(name) for name in names or self._inputs}

    def bars(self, first: np.ndarray, count: int) -> Bar:
        """Cut the market's bars, [B, count, A], from each of the rows `first` [B]."""
        return self.data.at(self._rows(first, count))

    def _rows(self, first: np.ndarray, count: int) -> np.ndarray:
        """Number `count` rows from each of `first`. Past the end the last repeats, so that chunks keep their shape."""
        return np.minimum(first[:, None] + np.arange(count), len(self.data) - 1)


def panels_for(strategy: StrategyProtocol, market: Market, instruments: Instruments) -> list[Panel]:
    """Make a panel for each account from checked bars, with the columns that the strategy reads."""
    require_columns(strategy.columns, available_columns(market, instruments))
    return make_panels(market, instruments, strategy.columns, one_channel)


def require_columns(needed: Collection[str], available: Collection[str]) -> None:
    """Raise a DataError for the first column that the policy reads and the bars lack."""
    missing = [name for name in needed if name not in available]
    if missing and "." in missing[0]:
        raise DataError(
            f"The policy reads {missing[0]!r}, a column of another instrument, which these bars lack. "
            "Pass it beside them, under the symbol that it had in training."
        )
    if missing:
        raise DataError(
            f"The policy reads the column {missing[0]!r}, but these bars have only "
            f"{', '.join(name for name in available if '.' not in name)}. "
            "Check its spelling, or use bars with the columns that it was trained on."
        )


def _evaluated(wanted: Input, universe: Universe) -> list[np.ndarray]:
    """Compute an input's cached features for each frame, and refuse any that is too large for a network."""
    features, tables = wanted.features, wanted.features.evaluate(universe, "cached")
    if wanted.symbols:
        tables = {symbol: values * wanted.symbol_number(symbol) for symbol, values in tables.items()}
    for symbol, values in tables.items():
        if not features.lead_in and max(values.max(initial=0), -values.min(initial=0)) > wanted.largest:
            row, channel = np.argwhere(np.abs(values) > wanted.largest)[0]
            raise DataError(
                f"The feature {features.channel_names[channel]!r}{of_symbol(symbol)} is {values[row, channel]:.3g} at "
                f"{universe.frames[symbol].index[row].isoformat()}, too large for a network. Bound it, as in "
                "clip(..., -10, 10)."
            )
    return [np.ascontiguousarray(tables.pop(symbol), wanted.dtype) for symbol in universe.frames]
