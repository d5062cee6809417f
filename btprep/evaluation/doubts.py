"""Checks a backtest's bars and targets for look-ahead and unannounced splits, and attaches the findings."""

from collections.abc import Collection, Iterator
from fractions import Fraction
from functools import cached_property
from typing import TypeVar

import numpy as np
import pandas as pd

from btprep.data.adjusting import likely_splits
from btprep.data.instruments import of_symbol
from btprep.errors import listed
from btprep.evaluation import look_ahead
from btprep.evaluation.record import BacktestRecord, deferred
from btprep.evaluation.wording import time_format
from btprep.market import Market
from btprep.market.panels import Panel

Record = TypeVar("Record", bound=BacktestRecord)


class Doubts:
    """Examines one account's bars, for a strategy that reads these `columns` of them."""

    def __init__(self, market: Market, panel: Panel, columns: Collection[str]) -> None:
        self._market, self._panel, self._columns = market, panel, columns

    def attach(self, result: Record, targets: np.ndarray | None = None, label: str = "") -> Record:
        """Return the result with its `look_ahead` and `caveats`.

        `targets` were made elsewhere, for each of the panel's frames in turn, and `label` follows "The targets".
        """
        leaks = (*self._leaks_in_bars, *self._leaks_in_targets(result, targets, label))
        return result._with(look_ahead=leaks, caveats=deferred(lambda: tuple(self._caveats(result))))

    @cached_property
    def _detector(self) -> look_ahead.LeakDetector:
        return look_ahead.LeakDetector(self._panel.frames)

    @cached_property
    def _leaks_in_bars(self) -> list[str]:
        market = self._market
        read = [*self._columns, *look_ahead.read_by(market)]
        in_columns = look_ahead.in_columns(market, self._detector, read) if look_ahead.extra_columns(read) else ()
        return [*look_ahead.in_tradable(market), *in_columns]

    def _leaks_in_targets(self, result: BacktestRecord, given: np.ndarray | None, label: str) -> Iterator[str]:
        """Test targets that were made elsewhere, or from extra columns, which may leak only once they are combined."""
        market, extra = self._market, look_ahead.extra_columns(self._columns)
        if given is not None:
            label = label or ("" if market.one_account else of_symbol(*self._panel.instruments))
            yield from look_ahead.in_targets(market, self._detector, given, label)
        elif extra and not (self._leaks_in_bars or result.trained_on or market.trusted or market.pair):
            chosen = zip(result.frame.filter(regex="^target").items(), self._panel.frames, strict=True)
            targets = np.concatenate([x.reindex(frame.index) for (_, x), frame in chosen])
            yield from look_ahead.in_targets(market, self._detector, targets, f", made from {listed(extra)},")

    @cached_property
    def _splits(self) -> list[tuple[int, str, pd.Timestamp, float]]:
        """The likely splits that no column announces: (asset index, symbol, first bar after the split, ratio)."""
        each = enumerate(self._panel.instruments.items())
        return [(n, symbol, at, ratio) for n, (symbol, bars) in each for at, ratio in likely_splits(bars).items()]

    def _caveats(self, result: BacktestRecord) -> Iterator[str]:
        times = result.frame.index
        for asset, symbol, time, ratio in self._splits:
            if (row := times.get_indexer([time])[0]) > 0 and result.exposures.iloc[row - 1, asset]:
                new, old = Fraction(ratio).limit_denominator(10_000).as_integer_ratio()
                yield (
                    f"A position was held through what looks like a {new}:{old} split"
                    f"{of_symbol(symbol)} at {time_format(times)(time)}, which counted as a real move. If it was a "
                    "split, give the bars an adjusted close or a column of splits."
                )
        if self._market.trusted:
            yield f"The market trusts {listed(list(self._market.trusted))} not to look ahead, so that was not checked."
