"""One episode over all the bars, taking the most likely action at each."""

import warnings
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pandas as pd

from btprep.data.bars import with_history
from btprep.data.instruments import NAMELESS, Instruments, as_instruments
from btprep.errors import BtprepWarning, ConfigError, DataError, suggest
from btprep.evaluation.audit import Audit, compare
from btprep.evaluation.result import Result, result_of
from btprep.layers import compute_features
from btprep.learning.readout import Readout
from btprep.market import Market
from btprep.market.panels import Panel, available_columns, traded_symbols
from btprep.simulation.cache import FeatureCache, require_columns
from btprep.simulation.engines import Engines
from btprep.strategies.policies import Policy

Found = TypeVar("Found")
Each: TypeAlias = Found | dict[str, Found]  # by symbol, for several instruments that are traded one at a time


def for_each(function: Callable[[Found], Any], found: Each[Found]) -> Any:
    return {symbol: function(x) for symbol, x in found.items()} if isinstance(found, dict) else function(found)


class Backtester:
    def __init__(self, policy: Policy, market: Market) -> None:
        self.policy, self.market = policy, market
        self._engines = Engines(policy, market)

    def __call__(self, bars: Instruments, history: Any, engine: str) -> Each[Result]:
        engines = {"simulator": self._engines.simulator, "backtrader": self._engines.backtrader}
        if engine not in engines:
            raise ConfigError(f"There is no engine {engine!r}. {suggest(engine, engines)}")
        return self._each(bars, history, lambda *where: result_of(self.market, where[1], engines[engine](*where)))

    def audit(self, bars: Instruments, history: Any) -> Each[Audit]:
        def both(source: FeatureCache, panel: Panel, rows: range) -> Audit:
            engines = self._engines.simulator, self._engines.backtrader
            return compare(*(result_of(self.market, panel, engine(source, panel, rows)) for engine in engines))

        return self._each(bars, history, both)

    def read_out(self, bars: Instruments, history: Any) -> Each[Readout]:
        return self._each(bars, history, self._read_out)

    def require_tradable(self, bars: Instruments, history: Any) -> None:
        self._each(bars, history, lambda *_: None)

    def _each(
        self, bars: Instruments, history: Any, work: Callable[[FeatureCache, Panel, range], Found]
    ) -> Each[Found]:
        """Do the work on each tape, over the rows that are to be traded."""
        if not any(len(bars[symbol]) for symbol in traded_symbols(self.market, bars)):
            raise DataError("There are no bars to trade. Hold some out with split(bars, test=0.2).")
        series = bars if history is None or not len(history) else self._join(as_instruments(history), bars)
        source, found = FeatureCache(self.policy, series, self.market), {}
        for panel, span in zip(source.panels, source.spans, strict=True):
            starts = [bars[symbol].index[0] for symbol in panel.instruments if len(bars.get(symbol, ()))]
            count = min(int((panel.times >= min(starts)).sum()), len(span)) if starts else 0
            if count:
                found[next(iter(panel.instruments))] = work(source, panel, span[-count:])
        if not found:
            raise DataError(
                f"The features and encoder need {self.policy.warmup} bars before the first decision, but there are "
                f"only {max(len(view) for panel in source.panels for view in panel.views)} bars in all. "
                "Supply more bars, or earlier ones as history."
            )
        if NAMELESS in bars or self.market.portfolio or self.market.pair:
            return found.popitem()[1]
        if left_out := [symbol for symbol in traded_symbols(self.market, bars) if symbol not in found]:
            message = f"Left out {', '.join(left_out)}, with no bars to trade after the warm-up."
            warnings.warn(message, BtprepWarning, stacklevel=4)
        return found

    def _join(self, history: Instruments, bars: Instruments) -> Instruments:
        if (NAMELESS in history) != (NAMELESS in bars):
            raise DataError("Of the history and the bars, only one is a dict of symbols. Give both in the same form.")
        shared = {symbol: history[symbol] for symbol in bars if symbol in history and len(history[symbol])}
        require_columns(self.policy, available_columns(self.market, bars | shared))
        return bars | {symbol: with_history(earlier, bars[symbol]) for symbol, earlier in shared.items()}

    def _read_out(self, source: FeatureCache, panel: Panel, rows: range) -> Readout:
        times = panel.times[len(panel) - len(rows) :: source.stride]

        def table(parts: list[pd.DataFrame]) -> pd.DataFrame:
            return pd.concat(parts, axis=1, keys=list(panel.instruments)) if self.market.portfolio else parts[0]

        features = {
            name: table([compute_features(view, stream.features).reindex(times) for view in panel.views])
            for name, stream in self.policy.market_streams().items()
        }
        encodings = {
            name: table([pd.DataFrame(x, times) for x in values.swapaxes(0, 1)])
            for name, values in self._engines.encodings(source, rows).items()
        }
        choices = self._engines.choices(source, rows)
        columns = choices.decision.table(self.market.positions)
        probabilities = [
            pd.DataFrame({name: np.where(forced, np.nan, x[:, asset]) for name, x in columns.items()}, times)
            for asset, forced in enumerate(choices.observation.forced.T)
        ]
        return Readout(
            features, encodings, table(probabilities), pd.Series(choices.decision.value, times, name="value")
        )
