"""One episode over all the bars, taking the most likely action at each."""

import numpy as np
import pandas as pd

from btprep.data import as_bars
from btprep.data.history import with_history
from btprep.errors import ConfigError, DataError, suggest
from btprep.evaluation.engines import Engines
from btprep.evaluation.readout import Readout
from btprep.evaluation.result import Result
from btprep.layers import compute_features
from btprep.market import Market
from btprep.market.broker import Bar, open_accounts, trade
from btprep.policies import Policy
from btprep.policies.sources import IndexedSource, require_columns


class Backtester:
    def __init__(self, policy: Policy, market: Market) -> None:
        self.policy, self.market = policy, market
        self._engines = Engines(policy, market)

    def __call__(self, bars: pd.DataFrame, history: pd.DataFrame | None, engine: str) -> Result:
        engines = {"simulator": self._engines.simulator, "backtrader": self._engines.backtrader}
        if engine not in engines:
            raise ConfigError(f"There is no engine {engine!r}. {suggest(engine, engines)}")
        series, first = self._lay_out(bars, history)
        log = engines[engine](IndexedSource(self.policy, series), first)
        fills = log.iloc[:-1].set_axis(log.index[1:])  # an order fills on the next bar, so the last one never does
        ruined = fills.index[fills["ruined"]]
        frame = log[["target", "equity"]].assign(
            close=series["close"].iloc[first:], buy_and_hold=self._buy_and_hold(series.iloc[first:])
        )
        trades = fills.loc[fills["size"] != 0, ["size", "price", "fee", "target"]]
        return Result(frame, trades, ruined_at=ruined[0] if len(ruined) else None)

    def read_out(self, bars: pd.DataFrame, history: pd.DataFrame | None) -> Readout:
        series, first = self._lay_out(bars, history)
        source, streams = IndexedSource(self.policy, series), self.policy.market_streams()
        features = {name: compute_features(series, stream.features).iloc[first:] for name, stream in streams.items()}
        decisions = self._engines.decisions(source, first)
        return Readout(features, self._engines.encodings(source, first), decisions.iloc[:, :-1], decisions["value"])

    def _lay_out(self, bars: pd.DataFrame, history: pd.DataFrame | None) -> tuple[pd.DataFrame, int]:
        """One series, and the row of its first decision."""
        if not len(bars):
            raise DataError("There are no bars to trade. Hold some out with split(bars, test=0.2).")
        series = bars if history is None or not len(history) else self._join(as_bars(history), bars)
        first = max(self.policy.warmup, len(series) - len(bars))
        if first >= len(series):
            raise DataError(
                f"The features and encoder need {self.policy.warmup} bars before the first decision, but there are "
                f"only {len(series)} bars in all. Supply more bars, or earlier ones as history."
            )
        return series, first

    def _buy_and_hold(self, bars: pd.DataFrame) -> np.ndarray:
        closes, start = bars["close"].to_numpy(), open_accounts(self.market, 1)
        second = Bar(*bars[list(Bar._fields)].iloc[:2].iloc[-1])
        account, _ = trade(np, self.market, start, np.ones((1, 1)), closes[0], second)
        return np.r_[self.market.cash, account.cash.item() + account.size.item() * closes[1:]]

    def _join(self, history: pd.DataFrame, bars: pd.DataFrame) -> pd.DataFrame:
        for part in (history, bars):
            require_columns(self.policy, part)
        return with_history(history, bars)
