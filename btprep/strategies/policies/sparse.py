"""`SparsePolicy`, the small policy that `Direct` picks, and the features that it takes when given none."""

import keyword
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from btprep._runtime.graphs import matmul
from btprep.data.instruments import Instruments, borrowable
from btprep.data.names import PRICES
from btprep.market import Market
from btprep.market.accounts import traded_symbols
from btprep.strategies.policies.policy import Policy
from btprep.strategies.policies.settings import FEATURES
from btprep.strategies.policies.streams import Stream

HORIZONS = 7
SHORTEST_SPAN, LONGEST_SPAN = 32, 729  # bounds on the longest horizon, which is a twentieth of the bars


@keras.saving.register_keras_serializable(package="btprep")
class LastBar(keras.layers.Layer):
    """The encoder that encodes nothing: it hands on the newest row of features."""

    window = 1

    def call(self, windows: tf.Tensor) -> tf.Tensor:
        return windows[:, -1]

    def encode_series(self, series: tf.Tensor) -> tf.Tensor:
        return series


class InteractionCell(keras.layers.Layer):
    """sum over i of x[i] * (linear[i] + sum over j of tanh(x[j]) * pairs[j, i]): [B, C] -> [B, 1].

    Any input can turn any other's weight up or down. The output is linear in the weights, so they can start at 0, an L1
    penalty selects among them as in the lasso, and the mean of several cells is the cell with their mean weights.
    """

    state_size = ()

    def build(self, x_shape: tuple[Any, ...]) -> None:
        self.linear = self.add_weight((x_shape[-1],), "zeros", name="linear")
        self.pairs = self.add_weight((x_shape[-1], x_shape[-1]), "zeros", name="pairs")

    def call(self, x: tf.Tensor, states: Sequence[tf.Tensor], training: bool = False) -> tuple[tf.Tensor, tuple]:
        return tf.reduce_sum(x * (self.linear + matmul(tf.tanh(x), self.pairs)), axis=-1, keepdims=True), ()


@keras.saving.register_keras_serializable(package="btprep")
class SparsePolicy(Policy):
    """A `Policy` for faint edges: a weighted sum of its features and of their pairs, most of whose weights stay at 0.

    It has no memory, and by default no view of the account. It is what `Direct` trains unless given another.

    Args:
        features: expressions over the bars' columns. By default they are made from the first bars that it meets:
            returns over several horizons, volatility, and every other column that varies.
        encoder: any Keras layer from `[B, W, C]` to `[B, D]`. By default it sees the last bar's features alone.
        **settings: the other arguments of `Policy`.

    Example:
        bp.Agent(bp.SparsePolicy(["volscale(returns(close, [1, 5, 20]), 60)"]), algorithm=bp.Direct())
    """

    def __init__(self, features: Sequence[str] | None = None, encoder: keras.Layer | None = None, **settings: Any):
        if encoder is None and not settings.keys() & {"streams", "window"}:
            encoder = LastBar()
        super().__init__(features, encoder, **{"account": (), **settings})

    def make_cells(self, units: Sequence[int], encoding_width: int) -> Sequence[keras.Layer]:
        return [InteractionCell()]

    def choose_features(self, market: Market, bars: Instruments) -> None:
        for stream in self.streams.values():
            if isinstance(stream, Stream) and stream.expressions == FEATURES:
                stream.expressions = tuple(default_features(market, bars))


def default_features(market: Market, bars: Instruments) -> list[str]:
    """Expressions of unit scale for what the market trades.

    They are the returns over horizons from one bar up, in units of volatility; how volatility stands against its usual
    level; and every other column that varies. A pair's returns are its spread's, and a neutral portfolio's are each
    asset's less the mean of all.
    """
    symbols = traded_symbols(market, bars)
    frames = [bars[symbol] for symbol in symbols[:: market.legs]]
    count, returns = max(map(len, frames)), "log_returns(close)"
    longest, usual = np.clip(count // 20, SHORTEST_SPAN, LONGEST_SPAN), int(np.clip(count // 50, 32, 256))
    if market.pair:
        other = _column(next(name for name, of in borrowable(bars).items() if of == (symbols[1], "close")))
        returns = f"diff(close) - ({market.hedge_ratio}) * diff({other})"
    if market.neutral:
        returns = f"cs_demean({returns})"
    scaled = f"clip(volscale({returns}, {usual}), -5, 5)"
    horizons = np.geomspace(1, longest, HORIZONS).round().astype(int)[1:]
    prices = *PRICES, "adj_close"  # which a live feed lacks, and which each dividend restates
    shared = [name for name in frames[0] if name not in prices and all(name in frame for frame in frames)]
    return [
        scaled,
        *(f"ema({scaled}, {period}) * {period**0.5:.3g}" for period in horizons),
        f"(ema(abs({scaled}), {usual // 8}) - 0.75) * 4",
        *filter(None, (_scale_free(name, [frame[name] for frame in frames], usual) for name in shared)),
    ]


def _scale_free(name: str, columns: Sequence[pd.Series], period: int) -> str | None:
    """An expression of unit scale for a column, unless it never changes.

    A column that keeps to one level is standardised. One that drifts, as a price does, or that has another level in
    each instrument, is measured against its own recent past.
    """
    known = [column.dropna().to_numpy(float) for column in columns]
    if not any(len(x) > period and np.ptp(x) for x in known):
        return None
    parts = [part for x in known if len(x) > period for part in np.array_split(x, 3)]
    spreads = [part.std() for part in parts]
    steady = np.std([part.mean() for part in parts]) < 0.5 * np.mean(spreads) and max(spreads) < 3 * min(spreads)
    column, filled = _column(name), "ffill({})" if any(x.hasnans for x in columns) else "{}"
    scaled = filled.format(f"standardise({column})") if steady else f"ewzscore({filled.format(column)}, {period})"
    return f"clip({scaled}, -4, 4)"


def _column(name: str) -> str:
    plain = all(part.isidentifier() and not keyword.iskeyword(part) for part in name.split("."))
    return name if plain else f"col({name!r})"
