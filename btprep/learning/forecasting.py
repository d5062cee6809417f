"""`forecast`: out-of-sample scores from any estimator with scikit-learn's `fit` and `predict`, walked forward."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from btprep._runtime.progress import count_jobs
from btprep._runtime.settings import check_counts
from btprep.data.folds import Fold, walking_folds
from btprep.data.instruments import Bars, Instruments, Universe, all_times, as_instruments, cross_asset_columns, is_lone
from btprep.data.splitting import Date
from btprep.errors import ConfigError, DataError
from btprep.evaluation.look_ahead import refuse_leaking_columns
from btprep.layers.features import features_for, one_channel
from btprep.layers.labels import LabelColumn, Target, as_target
from btprep.market import Market
from btprep.market.panels import members_of


def forecast(
    estimator: Any,
    bars: Bars,
    features: str | Sequence[str],
    target: str | Target,
    start: Date | None = None,
    *,
    every: int | str = "1Y",
    window: int | str | None = None,
    horizon: int | None = None,
    universe: str | None = None,
    trusted: Sequence[str] = (),
    progress: bool = True,
) -> pd.Series | pd.DataFrame:
    """Score each bar with a model that was fitted only on earlier ones, and refit it as time goes on.

    One model learns from all the symbols together. No label that it learns from reaches into the bars that it scores.

    Args:
        estimator: anything with `fit(X, y)` and `predict(X)`, which are given NumPy arrays. Each fit is of a new copy.
        bars: a DataFrame, or `{symbol: DataFrame}`.
        features: expressions over the bars' columns.
        target: a label such as `btprep.layers.ForwardReturn()`, or an expression, whose value `horizon` bars later is
            the label.
        start: the date of the first bar to score. The default is after `window`, or else half way.
        every: how long each fit scores: a duration such as "1Y" or "3M", or a number of bars.
        window: how much of the past each fit learns from, in the same form. The default is all of it.
        horizon: how many bars ahead a label looks. It is 1 by default, and must be given for a `LabelColumn`.
        universe: a column or an expression, as for `Market`. Where it is 0, an asset is not learnt from, not scored,
            and left out of cross-sections.
        trusted: columns that the features may read, though they foretell returns well enough to look like a leak.
        progress: whether to show a progress bar on standard error.

    Returns:
        The scores by the time of the bar at whose close each is made: a Series, or for several symbols a DataFrame with
        a column for each, as `backtest` and `judge_signal` take them. A bar that is missing or warming up has NaN.

    Example:
        class LeastSquares:
            def fit(self, x, y):
                self.weights = np.linalg.lstsq(x, y)[0]

            def predict(self, x):
                return x @ self.weights

        features = ["volscale(returns(close, [1, 5]), 64)"]
        scores = bp.forecast(LeastSquares(), bars, features, bp.layers.ForwardReturn(), every=len(bars) // 4)
        print(bp.backtest(np.sign(scores), bars).verdict())
    """
    if isinstance(estimator, type) or not all(callable(getattr(estimator, x, None)) for x in ("fit", "predict")):
        raise ConfigError(f"estimator must be an object with fit and predict, as Ridge() is, not {estimator!r:.200}.")
    instruments, label = as_instruments(bars), copy.deepcopy(as_target(target))
    if isinstance(label, LabelColumn) and horizon is None:
        raise ConfigError("Say how many bars ahead the column's labels look, as in horizon=10, so that none can leak.")
    horizon = 1 if horizon is None else horizon
    check_counts(horizon=horizon)
    times = all_times(instruments.values())
    folds = walking_folds(times, start, every, window)
    table = _Dataset(instruments, features, label, horizon, folds[0], Market(trusted=trusted, universe=universe))
    scores = np.full((len(times), len(instruments)), np.nan)
    with count_jobs("fits", 0, len(folds), shown=progress) as advance:
        for fold in folds:
            model, rows = copy.deepcopy(estimator), table.test_rows(fold)
            if rows.any():
                model.fit(*table.training_set(fold))
                predicted = np.ravel(model.predict(table.x[rows]))
                scores[times.get_indexer(table.times[rows]), table.symbols[rows]] = predicted
            advance("")
    found = pd.DataFrame(scores, times, list(instruments)).loc[folds[0].test.first :]
    return found.iloc[:, 0].rename("score") if is_lone(instruments) else found


class _Dataset:
    """The features, labels and times of every symbol's bars past their warm-up, concatenated."""

    def __init__(
        self,
        bars: Instruments,
        expressions: str | Sequence[str],
        target: Target,
        horizon: int,
        first: Fold,
        market: Market,
    ) -> None:
        features = features_for(bars, expressions, cross_asset_columns(bars))
        if isinstance(target, LabelColumn) and target.name in features.columns_read:
            raise ConfigError(f"The features read {target.name!r}, which is the label. Leave it out of them.")
        refuse_leaking_columns(market, bars, features.columns_read)
        members, training = members_of(market.universe, bars, one_channel), first.train.cut(bars)
        features.adapt(replace(Universe.side_by_side(training, features.columns), members=members))
        target.adapt(Universe(training, training, members))
        values = features.tables_of(replace(Universe.side_by_side(bars, features.columns), members=members))
        x = np.concatenate([values[symbol].reindex(frame.index) for symbol, frame in bars.items()])
        labels = target.compute_each(Universe(bars, bars, members), horizon)
        y = np.concatenate([labels[symbol] for symbol in bars])
        if y.shape[1] != 1:
            raise ConfigError(f"The target gives {y.shape[1]} labels a bar, but a score is one number. Pick one.")
        ready, indexes = ~np.isnan(x).any(axis=1), [frame.index for frame in bars.values()]
        ready &= np.concatenate([frame.index.isin(members.get(symbol, frame.index)) for symbol, frame in bars.items()])
        ends = [pd.Series(index).shift(-horizon) for index in indexes]  # each label's last bar
        self.x, self._y = x[ready], y[ready, 0]
        self.times, self._ends = indexes[0].append(indexes[1:])[ready], pd.DatetimeIndex(pd.concat(ends))[ready]
        self.symbols = np.repeat(np.arange(len(bars)), list(map(len, indexes)))[ready]

    def training_set(self, fold: Fold) -> tuple[np.ndarray, np.ndarray]:
        rows = (self.times >= fold.train.first) & (self._ends <= fold.train.last) & ~np.isnan(self._y)
        if not rows.any():
            raise DataError(
                f"No bar before {fold.test.first.isoformat()} has both its features and its label. Start later, or "
                "shorten the horizon or the longest period."
            )
        return self.x[rows], self._y[rows]

    def test_rows(self, fold: Fold) -> np.ndarray:
        return (self.times >= fold.test.first) & (self.times <= fold.test.last)
