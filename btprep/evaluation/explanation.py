"""Permutation importance of a strategy's features, and the response of its position to each feature."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from btprep.data.instruments import Instruments, Universe, by_symbol
from btprep.evaluation.backtest import Backtester
from btprep.evaluation.record import targets_of
from btprep.evaluation.result import Result
from btprep.evaluation.statistics import sharpe_ratio
from btprep.layers import Features
from btprep.market.panels import Panel
from btprep.simulation.cache import FeatureCache
from btprep.strategies.strategy import Input

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SHUFFLE_BLOCKS = 20  # few and long, so a shuffled feature changes as often as before, and costs as much to trade
QUANTILES = 10
MAX_BARS, MAX_CURVES, LONGEST_NAME = 20, 6, 60  # in a plot


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """How much a strategy depends on each of its features, as `Agent.explain` measured it.

    Attributes:
        sharpe: the net Sharpe ratio with nothing shuffled. Over several accounts it is their mean.
        importance: by feature expression, largest first: how far that ratio falls when the feature is shuffled in
            blocks of time.
        responses: by feature expression: for each tenth of each `channel`'s values, their mean `value` and `target`.
    """

    sharpe: float
    importance: pd.Series
    responses: dict[str, pd.DataFrame]

    def plot(self) -> "Figure":
        """Draw the importance of each feature, over the responses to the most important.

        Returns:
            The Matplotlib figure.
        """
        from matplotlib import pyplot

        names = self.importance.index[:MAX_CURVES]
        rows, columns = math.ceil(len(names) / 3), min(len(names), 3)
        heights = 1 + 0.25 * min(len(self.importance), MAX_BARS), 2.2 * rows
        figure = pyplot.figure(figsize=(9, sum(heights)), layout="constrained")
        top, bottom = figure.subfigures(2, height_ratios=heights, squeeze=False)[:, 0]
        draw_importance(top.subplots(), self.importance)
        for place, name in enumerate(names, 1):
            axes = bottom.add_subplot(rows, columns, place)
            draw_response(axes, self.responses[name])
            axes.set_xlabel(_shortened(name, LONGEST_NAME // 2), parse_math=False, fontsize="small")
        return figure

    def __repr__(self) -> str:
        table = self.importance.to_string(float_format="{:+.2f}".format, header=False)
        return f"The net Sharpe ratio is {self.sharpe:.2f}. When one feature is shuffled, it falls by:\n{table}"


def draw_importance(axes: "Axes", importance: pd.Series, **style: Any) -> None:
    shown = importance.iloc[:MAX_BARS][::-1]
    axes.barh(range(len(shown)), shown, **style)
    axes.set_yticks(range(len(shown)), [_shortened(name, LONGEST_NAME) for name in shown.index], parse_math=False)
    axes.axvline(0, color="grey", linewidth=0.8)
    axes.set_xlabel("fall in the net Sharpe ratio when shuffled")


def draw_response(axes: "Axes", response: pd.DataFrame) -> None:
    """Draw a line for each channel of one feature."""
    for _, points in response.groupby("channel", sort=False):
        axes.plot(points["value"], points["target"], marker=".")
    axes.set_ylabel("mean target")


class _Run(NamedTuple):
    """The features, the panel and the rows on which one account is backtested."""

    cache: FeatureCache
    panel: Panel
    rows: range


def explain(
    backtester: Backtester, bars: Instruments, history: Any, repeats: int, most_bars: int | None = None
) -> Explanation:
    """Backtest `repeats` times with each feature shuffled. `most_bars` limits each account to its last bars."""
    if any(each.features.lead_in for each in backtester.strategy.inputs.values()):
        backtester = _with_frozen_features(backtester)
    accounts = by_symbol(backtester.for_each_account(bars, history, _Run))
    runs = [run._replace(rows=run.rows[-(most_bars or 0) :]) for run in accounts.values()]
    cache, inputs = runs[0].cache, backtester.strategy.inputs
    layers = {name: each.explained for name, each in inputs.items() if each.explained}
    tables = {name: _channels(layer, cache.universe) for name, layer in layers.items()}
    traded = {symbol: len(run.rows) for run in runs for symbol in run.panel.instruments}

    def results(cache: FeatureCache) -> list[Result]:
        return [backtester.result("simulator", cache, run.panel, run.rows) for run in runs]

    def shuffled(expression: str, seed: int) -> FeatureCache:
        def values(name: str) -> list[np.ndarray]:
            own = layers[name].channels_of(expression)
            channels = {symbol: _shuffled(x, own, traded.get(symbol, 0), seed) for symbol, x in tables[name].items()}
            return list(inputs[name].from_explained(cache.universe, channels).values())

        return cache.replaced({name: values(name) for name in layers if expression in layers[name].expressions})

    plain = results(cache)
    sharpe, expressions = sharpe_ratio(plain), dict.fromkeys(text for x in layers.values() for text in x.expressions)
    falls = {x: sharpe - np.mean([sharpe_ratio(results(shuffled(x, n))) for n in range(repeats)]) for x in expressions}
    importance = pd.Series(falls, name="importance").rename_axis("feature").sort_values(ascending=False, kind="stable")
    targets = {
        symbol: target
        for run, result in zip(runs, plain, strict=True)
        for symbol, (_, target) in zip(run.panel.instruments, targets_of(result).items(), strict=False)
    }
    responses = {
        text: _response([(x.iloc[:, layer.channels_of(text)], targets.get(s)) for s, x in tables[name].items()], layer)
        for name, layer in layers.items()
        for text in layer.expressions
    }
    return Explanation(sharpe, importance, {name: responses[name] for name in importance.index})


def _channels(layer: Features, universe: Universe) -> Instruments:
    return {symbol: x.fillna(0) for symbol, x in layer.tables_of(universe).items()}


def _shuffled(table: pd.DataFrame, channels: Sequence[int], rows: int, seed: int) -> np.ndarray:
    """Return the table's values with the last `rows` of these channels shuffled in blocks. No block stays in place."""
    values, first = table.to_numpy(copy=True), max(len(table) - rows, 0)
    blocks = np.array_split(np.arange(first, len(table)), SHUFFLE_BLOCKS)
    cycle = np.random.default_rng(seed).permutation(SHUFFLE_BLOCKS)
    sources = np.roll(cycle, 1)[np.argsort(cycle)]
    values[first:, channels] = values[np.concatenate([blocks[source] for source in sources])][:, channels]
    return values


def _response(parts: Sequence[tuple[pd.DataFrame, pd.Series | None]], layer: Features) -> pd.DataFrame:
    """Return the mean value and mean target in each quantile of each channel, past the warm-up."""
    points = pd.concat(
        table.iloc[layer.warmup :].join(target.rename(0), how="inner").melt(0, var_name="channel", value_name="value")
        for table, target in parts
        if target is not None
    ).rename(columns={0: "target"})
    by_channel = points.groupby("channel", sort=False)["value"]
    quantile = np.ceil(QUANTILES * by_channel.rank(pct=True)).to_numpy()  # equal values stay together
    means = points.groupby([points["channel"].to_numpy(), quantile])[["value", "target"]].mean()
    return means.droplevel(1).rename_axis("channel").reset_index()


class _FrozenFeatures:
    """Presents trainable features as fixed ones, so that all their channels are cached and can be shuffled."""

    lead_in = 0

    def __init__(self, features: Features) -> None:
        self._features, self.warmup = features, max(features.warmup, features.lead_in)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._features, name)

    def evaluate(self, universe: Universe, stage: str) -> dict[str, np.ndarray]:
        return {symbol: x.to_numpy() for symbol, x in _channels(self._features, universe).items()}

    def finish(self, segment: Any) -> Any:
        return segment


def _with_frozen_features(backtester: Backtester) -> Backtester:
    """Return a backtester of the same strategy, in which every trainable feature is cached as a fixed one."""

    def frozen(each: Input) -> Input:
        layer = each.features
        return each._replace(features=_FrozenFeatures(layer)) if isinstance(layer, Features) and layer.lead_in else each

    strategy = copy.copy(backtester.strategy)
    strategy.inputs = {name: frozen(each) for name, each in strategy.inputs.items()}
    return Backtester(strategy, backtester.market)


def _shortened(text: str, limit: int) -> str:
    """Shorten text in the middle, since nested expressions often differ only in their last numbers."""
    start = limit // 3
    return text if len(text) <= limit else f"{text[:start]}\N{HORIZONTAL ELLIPSIS}{text[start + 1 - limit :]}"
