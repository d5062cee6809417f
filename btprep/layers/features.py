"""Feature expressions as one Keras layer, `Features`, and as a table, `compute_features`.

After those come helpers that find the columns an expression reads, and warnings about input that a network would learn
badly from.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from btprep.errors import BtprepWarning, ConfigError
from btprep.layers.base import RESERVED, STOCK, CausalLayer, Channel, State, Step, as_saved, is_stock, stateful
from btprep.layers.causality import refuse_look_ahead
from btprep.layers.expressions.program import (
    Program,
    available_columns,
    blank_warmup,
    gather,
    initial_state,
    refuse_non_finite,
    run,
    series,
    table,
)
from btprep.layers.expressions.syntax import columns_in, parse, parse_all
from btprep.layers.maths.shapes import Size, origin, size
from btprep.layers.scaling import Standardiser

SAMPLE_BARS = 8_192
LARGEST = 20.0  # root mean square
SMALLEST = 0.01  # standard deviation
MOST_NAMED = 5


@keras.saving.register_keras_serializable(package="btprep")
class Features(CausalLayer):
    """Computes feature expressions: raw bars `[B, N, len(columns)]` to their channels, side by side.

    A column called "time" holds each bar's start in epoch seconds.
    """

    def __init__(self, expressions: str | Sequence[str], columns: Sequence[str], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.columns = _checked_columns(columns)
        self._program = Program(expressions, list(self.columns), self.compute_dtype)
        self.expressions = list(self._program.texts)
        self.stages = [node.layer for node in self._program.nodes if node.layer]
        for layer in self.stages:
            layer.dtype_policy = self.dtype_policy
        self._checked = False
        self._chosen_lead_in: int | None = None  # set by a ForecastData that is told to use less than the lookback

    @property
    def stock_functions(self) -> list[str]:
        """The functions that it takes from btprep, of those whose names a user's own layer may have instead."""
        used = self._program.functions_used.items()
        return sorted(name for name, kind in used if name not in RESERVED and kind is STOCK.get(name))

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | ({"stock_functions": self.stock_functions} if self.stock_functions else {})
        return config if self._chosen_lead_in is None else config | {"chosen_lead_in": self._chosen_lead_in}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Features":
        config = dict(config)
        lead_in = config.pop("chosen_lead_in", None)
        with as_saved(config.pop("stock_functions", ())):
            features = super().from_config(config)
        features._chosen_lead_in = lead_in
        return features

    @property
    def channel_names(self) -> list[str]:
        return self._program.names

    def channels_of(self, expression: str) -> list[int]:
        """Which of its channels come from one of its `expressions`."""
        sources = [text for text, node in zip(self.expressions, self._program.outputs, strict=True) for _ in node.names]
        return [channel for channel, text in enumerate(sources) if text == expression]

    @property
    def columns_read(self) -> list[str]:
        """Those of its `columns` that the expressions use."""
        return [name for name in self.columns if name in self._program.columns_read]

    @property
    def warmup(self) -> int:
        return max(self._program.warmups)

    @property
    def lookback(self) -> float:
        return max(node.lookback for node in self._program.outputs)

    def build(self, input_shape: Sequence[int | None]) -> None:
        super().build(input_shape)
        for node in self._program.nodes:
            if node.layer and not node.layer.built:
                node.layer.build((None, None, len(node.layer._input_warmups)))
        self._program.split = self._program.cut()  # only now does a user's own layer show its weights

    def initial_state(self, batch_size: Size) -> State:
        self._ensure_built()
        return initial_state(self._program.nodes, batch_size, self.compute_dtype)

    @stateful
    def step(self, x: tf.Tensor, state: State) -> Step:
        values, state = run(self._program.nodes, {self._program.source: x}, state)
        return gather(self._program.outputs, values), state

    def call(self, x: tf.Tensor) -> tf.Tensor:
        warn_of_float32(x)
        warn_of_no_lead_in(x, self.warmup, self.lookback if self._chosen_lead_in is None else self._chosen_lead_in)
        x = tf.cast(x, self.compute_dtype)
        values, _ = run(self._program.nodes, {self._program.source: x}, self.initial_state(size(x, 0)))
        if tf.executing_eagerly() and np.isfinite(x).all():
            refuse_non_finite(self._program, values, range(x.shape[1]))
        return gather(self._program.outputs, values)

    @property
    def fitted(self) -> bool:
        """Whether `adapt` has nothing left to do."""
        return not self._unfitted()

    def adapt(self, bars: pd.DataFrame | list[pd.DataFrame]) -> None:
        """Fits the standardisers that are not yet fitted. Give it training bars only, of one instrument or more."""
        for node in self._unfitted():
            frames = bars if isinstance(bars, list) else [bars]
            node.layer.adapt(np.concatenate([series(self._program, node.inputs[0], x) for x in frames])[None])

    def precompute(self, bars: pd.DataFrame) -> np.ndarray:
        """Computes all that no trainable weight affects, float64 `[N, K]`, to be cached and passed to `finish`."""
        self._ensure_usable()
        return table(self._program, self._program.split.cached, bars)

    def precompute_step(self, x: tf.Tensor, state: State) -> Step:
        """`precompute` for rows that arrive a few at a time, `[B, n, K]`. The state is that of `step`."""
        with tf.init_scope():
            self._ensure_usable()
        values, state = run(self._program.nodes, {self._program.source: x}, state)
        return gather(self._program.split.cached, values), state

    def finish(self, segment: tf.Tensor) -> tf.Tensor:
        """Rows of `precompute`, `[B, n, K]`, to the channels. They equal a full pass from row `lead_in` on."""
        self._ensure_built()
        cached, live, _ = self._program.split
        if not live:
            return segment
        pieces = tf.split(tf.cast(segment, self.compute_dtype), [node.width for node in cached], axis=2)
        state = initial_state(live, size(segment, 0), self.compute_dtype)
        values, _ = run(live, dict(zip(cached, pieces, strict=True)), state)
        return gather(self._program.outputs, values)

    @property
    def lead_in(self) -> int:
        """The leading rows of a segment that `finish` needs. It is 0 when nothing is trainable."""
        return self._program.split.lead_in

    def _channels(self, width: int) -> list[Channel]:
        return [Channel(tuple(range(width)), warmup) for warmup in self._program.warmups]

    def _ensure_built(self) -> None:
        if not self.built:
            with tf.init_scope():
                self.build((None, None, len(self.columns)))

    def _unfitted(self) -> list[Any]:
        self._ensure_built()
        return [node for node in self._program.nodes if isinstance(node.layer, Standardiser) and not node.layer.fitted]

    def _ensure_usable(self) -> None:
        """Refuses an unfitted standardiser, and a user's layer that looks ahead."""
        if unfitted := self._unfitted():
            raise ConfigError(f"{unfitted[0].names[0]} is not fitted yet. Call features.adapt(training_bars) first.")
        if not self._checked:
            for layer in self.stages:
                if not is_stock(type(layer)):
                    refuse_look_ahead(layer)
            self._checked = True


def compute_features(bars: pd.DataFrame, expressions: str | Sequence[str] | Features) -> pd.DataFrame:
    """The features of `bars` as a float64 table, with one column for each channel and NaN during its warm-up.

    Pass a `Features` layer in place of expressions to see it with its fitted and trained weights.
    """
    features = expressions if isinstance(expressions, Features) else features_for(bars, expressions)
    if features is not expressions and not features.fitted:
        warnings.warn(
            "standardise was fitted on all of these bars, so early rows reflect later ones. "
            "To fit it on the training bars alone, adapt a Features layer and pass that.",
            BtprepWarning,
            stacklevel=2,
        )
        features.adapt(bars)
    features._ensure_usable()
    program = features._program
    values = blank_warmup(table(program, program.outputs, bars), program.warmups)
    return pd.DataFrame(values, bars.index, features.channel_names, copy=False)


def one_channel(bars: pd.DataFrame, expression: str) -> np.ndarray:
    """An expression that stands for a number at each bar, such as a hedge ratio: `[N]`, NaN during its warm-up."""
    features = features_for(bars, expression)
    if len(features.channel_names) != 1 or not features.fitted or features.weights:
        raise ConfigError(
            f"{expression!r} must give one number at each bar, and have nothing to fit or learn. "
            "Use one period, and zscore in place of standardise."
        )
    return compute_features(bars, features).to_numpy()[:, 0]


def features_for(bars: pd.DataFrame, expressions: str | Sequence[str]) -> Features:
    """A layer over just those columns of `bars` that the expressions read."""
    return Features(expressions, columns_used(expressions, available_columns(bars)))


def check_expressions(expressions: str | Sequence[str]) -> None:
    """Refuses bad syntax, function names and periods, before the columns are known."""
    parse_all(expressions)


def columns_used(expressions: str | Sequence[str], available: Sequence[str]) -> list[str]:
    """Those of the `available` columns that the expressions read, in the same order.

    Constants read none, and are given the close or else the first column, by which to count the bars.
    """
    read = Program(expressions, list(available)).columns_read or {"close"} & set(available) or set(available[:1])
    return [name for name in available if name in read]


def columns_named(expression: str) -> list[str]:
    """The columns that an expression reads, for when there are no bars to look at. A pattern is taken as a name."""
    return list(dict.fromkeys(column.name for column in columns_in(parse(expression))))


def _checked_columns(columns: Sequence[str]) -> list[str]:
    names = [] if isinstance(columns, str) else list(columns)
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ConfigError(f'columns must list different names, such as ["close", "volume"], not {columns!r:.200}.')
    return names


def warn_of_float32(x: tf.Tensor) -> None:
    """Warns if the bars are float32, or have been on their way here."""
    # Keras casts arrays down in `fit` and `predict`, and a float64 Input casts them back, so the graph must tell.
    x = origin(x)
    if tf.is_symbolic_tensor(x) and x.op.type == "Cast":
        x = min(x, x.op.inputs[0], key=lambda each: each.dtype.size)
    if x.dtype.is_floating and x.dtype != tf.float64:
        warnings.warn(
            f"The bars reached Features as {x.dtype.name}, which rounds off small moves and times. Keras does this to "
            'arrays in fit, evaluate and predict, and at an Input without dtype="float64". '
            "Use a float64 Input, and feed it from btprep.layers.ForecastData or any tf.data.Dataset.",
            BtprepWarning,
            stacklevel=2,
        )


def warn_of_no_lead_in(x: tf.Tensor, warmup: int, lookback: float) -> None:
    """Warns if the input is so short that all of it is warm-up."""
    rows = x.shape[1]
    # A single series may be a short history. A batch of them, or a model's input, is a set of windows.
    needed = warmup if x.shape[0] == 1 or math.isinf(lookback) else lookback
    if rows is not None and rows <= needed:
        warnings.warn(
            f"Features was given {rows} bars, but needs {needed} before its first proper row, so it is all warm-up. "
            "Cut each window with a lead-in of features.lookback bars, as btprep.layers.ForecastData does.",
            BtprepWarning,
            stacklevel=2,
        )


def warn_of_bad_scales(features: Features, bars: pd.DataFrame) -> None:
    """One BtprepWarning for all the channels that are far from unit scale on the first bars."""
    sample = compute_features(bars.iloc[: features.warmup + SAMPLE_BARS], features).to_numpy()[features.warmup :]
    if len(sample) < 2:
        return
    described = zip(features.channel_names, map(_scale_fault, sample.T), strict=True)
    faults = [f"{name!r} {fault}" for name, fault in described if fault]
    if faults:
        more = f"; and {len(faults) - MOST_NAMED} more" if len(faults) > MOST_NAMED else ""
        warnings.warn(
            f"Badly scaled features: {'; '.join(faults[:MOST_NAMED])}{more}. A network learns best from values of "
            "about 1 in size. Wrap each in zscore(..., 256) or standardise(...), or divide it by its usual size.",
            BtprepWarning,
            stacklevel=2,
        )


def _scale_fault(values: np.ndarray) -> str | None:
    """What is wrong with a channel's scale, in words, if anything is."""
    if (magnitude := np.sqrt(np.mean(np.square(values)))) > LARGEST:
        return f"is about {magnitude:.3g} in size"
    if np.ptp(values) == 0:
        return f"is {values[0]:.3g} on all of the first {len(values):,} bars"
    if (spread := np.std(values)) < SMALLEST:
        return f"varies by only {spread:.2g}"
    return None
