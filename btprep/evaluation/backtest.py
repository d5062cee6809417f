"""A backtest from end to end: check the bars, cache the features, run an engine on each account, and make results."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from typing import Any, TypeAlias, TypeVar

import numpy as np

from btprep._runtime.compiling import cores
from btprep.data.bars import with_history
from btprep.data.instruments import Instruments, as_instruments, is_lone
from btprep.data.schema import share_covered
from btprep.errors import BtprepWarning, ConfigError, DataError, suggest
from btprep.evaluation.accounting import result_of
from btprep.evaluation.audit import Audit, compare
from btprep.evaluation.doubts import Doubts
from btprep.evaluation.result import Result
from btprep.market import Market
from btprep.market.accounts import Accounts, traded_symbols
from btprep.market.panels import Panel, available_columns
from btprep.market.state import Ledger
from btprep.simulation.cache import FeatureCache, require_columns
from btprep.simulation.rollout import Engines
from btprep.strategies.strategy import Strategy

BATCH = 10  # backtests that the simulator runs side by side

Found = TypeVar("Found")
Each: TypeAlias = Found | dict[str, Found]  # by symbol, for several instruments that are traded one at a time


class Backtester:
    """Backtests of one strategy in one market. They share their compiled loops."""

    def __init__(self, strategy: Strategy, market: Market) -> None:
        self.strategy, self.market, self.engines = strategy, market, Engines(strategy, market)

    def __call__(self, bars: Instruments, history: Any, engine: str) -> Each[Result]:
        self._engine(engine)  # refuse a wrong name before the features are worked out
        return self.for_each_account(bars, history, lambda *where: self._examined(engine, *where))

    def audit(self, bars: Instruments, history: Any) -> Each[Audit]:
        def both(*where: Any) -> Audit:
            return compare(self._examined("simulator", *where), self._examined("backtrader", *where))

        return self.for_each_account(bars, history, both)

    def require_tradable(self, bars: Instruments, history: Any) -> None:
        self.for_each_account(bars, history, lambda *_: None)

    def for_each_account(
        self, bars: Instruments, history: Any, work: Callable[[FeatureCache, Panel, range], Found]
    ) -> Each[Found]:
        """Do the work on each account's panel, over the rows that are to be traded."""
        if not any(len(bars[symbol]) for symbol in traded_symbols(self.market, bars)):
            raise DataError("There are no bars to trade. Hold some out with split(bars, test=0.2).")
        series = bars if history is None or not len(history) else self._join(as_instruments(history), bars)
        cache, found = FeatureCache(self.strategy, series, self.market), {}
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
            message = f"Left out {', '.join(left_out)}, with no bars to trade after the warm-up."
            warnings.warn(message, BtprepWarning, stacklevel=4)
        return Accounts(self.market, traded).by_account(list(found.values()))

    def result(self, engine: str, cache: FeatureCache, panel: Panel, rows: range) -> Result:
        """One account's backtest over those rows of the cache."""
        return self._result_of(panel, self._engine(engine)(cache, panel, rows))

    def results(self, engine: str, caches: Sequence[FeatureCache], panel: Panel, rows: range) -> list[Result]:
        """`result` for each of some caches of the same bars. The simulator takes them in batches, on every core."""
        if engine != "simulator":
            return [self.result(engine, cache, panel, rows) for cache in caches]

        def of_batch(start: int) -> list[Result]:
            some = caches[start : start + BATCH]
            filled = [*some, *[some[-1]] * (BATCH - len(some))]  # one size of batch compiles once
            return [self._result_of(panel, x) for x in self.engines.side_by_side(filled, rows)[: len(some)]]

        first = of_batch(0)  # alone, since it may have to compile
        with ThreadPoolExecutor(cores(), "btprep-backtest") as pool:
            return [*first, *chain.from_iterable(pool.map(of_batch, range(BATCH, len(caches), BATCH)))]

    def _examined(self, engine: str, cache: FeatureCache, panel: Panel, rows: range) -> Result:
        """`result`, with whatever the bars say against it."""
        return Doubts(self.market, panel, self.strategy.columns_read).attach(self.result(engine, cache, panel, rows))

    def _engine(self, name: str) -> Callable[[FeatureCache, Panel, range], Ledger]:
        by_name = {"simulator": self.engines.simulator, "backtrader": self.engines.backtrader}
        if name not in by_name:
            raise ConfigError(f"There is no engine {name!r}. {suggest(name, by_name)}")
        return by_name[name]

    def _result_of(self, panel: Panel, ledger: Ledger) -> Result:
        targets = ledger.after.target
        for row in np.flatnonzero(np.isnan(targets).any(axis=1))[:1]:
            raise DataError(
                f"The policy's output is nan at {panel.times[row - len(targets)].isoformat()}. Its features are "
                "finite, so look at its preprocessor and its encoder."
            )
        result = result_of(self.market, panel, ledger)
        own_closes = result.closes.where(result.opens.notna())
        return replace(result, trained_on=share_covered(self.strategy.learnt_from, own_closes))

    def _join(self, history: Instruments, bars: Instruments) -> Instruments:
        if is_lone(history) != is_lone(bars):
            raise DataError("Of the history and the bars, only one is a dict of symbols. Give both in the same form.")
        shared = {symbol: history[symbol] for symbol in bars if symbol in history and len(history[symbol])}
        require_columns(self.strategy.columns, available_columns(self.market, bars | shared))
        return bars | {symbol: with_history(earlier, bars[symbol]) for symbol, earlier in shared.items()}
