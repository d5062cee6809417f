"""A backtest from end to end: check the bars, cache the features, run an engine on each account, and make results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from btprep.data.bars import with_history
from btprep.data.instruments import Instruments, as_instruments, is_lone
from btprep.data.schema import fraction_covered
from btprep.errors import DataError, warn
from btprep.evaluation.accounting import ENGINES, require_engine, result_of, result_of_run
from btprep.evaluation.audit import Audit, compare
from btprep.evaluation.look_ahead import BarChecks
from btprep.evaluation.record import deferred
from btprep.evaluation.result import Each, Found, Result
from btprep.market import Market
from btprep.market.panels import Panel, available_columns
from btprep.market.state import Accounts, Ledger, traded_symbols
from btprep.simulation.cache import FeatureCache, panels_for, require_columns
from btprep.simulation.positions import Asked, PositionSimulator, can_skip_bars
from btprep.simulation.rollout import Engines
from btprep.strategies.strategy import StrategyProtocol

MOST_PLAIN_STEPS = 3500  # fewer than for targets, as TensorFlow is loaded already and a rule is often run again


class Backtester:
    """Backtests of one strategy in one market. They share their compiled loops."""

    def __init__(self, strategy: StrategyProtocol, market: Market) -> None:
        self.strategy, self.market, self.engines = strategy, market, Engines(strategy, market)

    def __call__(self, bars: Instruments, history: Any, engine: str) -> Each[Result]:
        """Backtest each account on the `bars`. Any `history` only warms up the features."""
        require_engine(engine)
        return self.for_each_account(bars, history, partial(self._checked_result, engine))

    def audit(self, bars: Instruments, history: Any) -> Each[Audit]:
        """Backtest each account in both engines, and compare the two."""

        def both(cache: FeatureCache, panel: Panel, rows: range) -> Audit:
            return compare(*(self._checked_result(engine, cache, panel, rows) for engine in ENGINES))

        return self.for_each_account(bars, history, both)

    def require_tradable(self, bars: Instruments, history: Any) -> None:
        """Raise any error that a backtest would have for these bars, without trading them."""
        self.for_each_account(bars, history, lambda *_: None)

    def for_each_account(
        self, bars: Instruments, history: Any, work: Callable[[FeatureCache, Panel, range], Found]
    ) -> Each[Found]:
        """Call `work` for each account, with the features, its panel, and the rows of the cache that it trades."""
        if not any(len(bars[symbol]) for symbol in traded_symbols(self.market, bars)):
            raise DataError("There are no bars to trade. Hold some out with split(bars, test=0.2).")
        series = self.joined(bars, history)
        panels = panels_for(self.strategy, self.market, series)
        cache, found = FeatureCache(self.strategy, series, self.market, panels), {}
        for panel, span in zip(cache.data.panels, cache.data.spans, strict=True):
            starts = [bars[symbol].index[0] for symbol in panel.instruments if len(bars.get(symbol, ()))]
            count = min(int((panel.times >= min(starts)).sum()), len(span)) if starts else 0
            if count:
                found[tuple(panel.instruments)] = work(cache, panel, span[-count:])
        if not found:
            raise DataError(
                f"The features and encoder need {self.strategy.warmup} bars before the first decision, but there are "
                f"only {max(map(len, cache.data.frames))} bars in all. "
                "Supply more bars, or earlier ones as history."
            )
        traded = [symbol for symbols in found for symbol in symbols]
        if left_out := [symbol for symbol in traded_symbols(self.market, bars) if symbol not in traded]:
            warn(f"Left out {', '.join(left_out)}, with no bars to trade after the warm-up.")
        return Accounts(self.market, traded).by_account(list(found.values()))

    def joined(self, bars: Instruments, history: Any) -> Instruments:
        """Put any history in front of the bars."""
        if history is None or not len(history):
            return bars
        history = as_instruments(history)
        if is_lone(history) != is_lone(bars):
            raise DataError("Of the history and the bars, only one is a dict of symbols. Give both in the same form.")
        shared = {symbol: history[symbol] for symbol in bars if symbol in history and len(history[symbol])}
        require_columns(self.strategy.columns, available_columns(self.market, bars | shared))
        joined = bars | {symbol: with_history(earlier, bars[symbol]) for symbol, earlier in shared.items()}
        return as_instruments(joined)  # a bad tick may show only beside the history

    def result(self, engine: str, cache: FeatureCache, panel: Panel, rows: range) -> Result:
        """Backtest one account over these rows of the cache."""
        if engine == "backtrader":
            return self.result_from(panel, self.engines.backtrader(cache, panel, rows))
        market, signal, bars = self.market, self.strategy.signal, panel.at(np.s_[len(panel) - len(rows) :])
        if not (signal and can_skip_bars(market, bars)):
            return self.result_from(panel, self.engines.simulator(cache, rows))
        position = cache.segments(np.array([rows.start]), len(rows), [signal])[signal][0, :, :, 0].T
        asked = Asked(position, np.zeros(position.shape, bool))
        run = PositionSimulator(market, bars, MOST_PLAIN_STEPS // len(cache.data.panels))(asked)
        return self._with_trained_on(result_of_run(market, panel, run))

    def _checked_result(self, engine: str, cache: FeatureCache, panel: Panel, rows: range) -> Result:
        """Backtest one account, and attach any signs of look-ahead and any caveats about its bars."""
        return BarChecks(self.market, panel, self.strategy.columns_read).attach(self.result(engine, cache, panel, rows))

    def result_from(self, panel: Panel, ledger: Ledger) -> Result:
        """Make the result of a ledger that ends with the panel, and refuse a position that is NaN."""
        targets = ledger.position if self.market.sizing else ledger.after.target  # a sizer's fault has its own error
        if (failed := np.isnan(targets).any(axis=1)).any():
            raise DataError(
                f"The policy's output is nan at {panel.times[failed.argmax() - len(targets)].isoformat()}. Its "
                "features are finite, so look at its preprocessor, its encoder or its decide method."
            )
        return self._with_trained_on(result_of(self.market, panel, ledger))

    def _with_trained_on(self, result: Result) -> Result:
        known = self.strategy.learnt_from

        def covered() -> float:
            return fraction_covered(known, result.closes.where(result.opens.notna()))

        return result._with(trained_on=deferred(covered)) if known else result
